"""What a fit remembers of its data's magnitudes, to tell when another cohort is in other units.

A fit is shared, so it keeps only blurred quantiles, and none from fewer than 20 subjects.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.times import DAYS_IN
from mcicjm.design.extrapolation import warn
from mcicjm.errors import DataError, DataWarning
from mcicjm.spec.blurring import quantiles

if TYPE_CHECKING:
    from mcicjm.design.model import Design

FEWEST_SUBJECTS = 20
# How far outside a range is far, in widths of it: for one subject, and at least. For one, that is
# 5.8 SDs from a normal mean. In between it shrinks as the error of a median does.
FAR_FOR_ONE, _FAR = 1.25, 0.1
_OTHER_CLOCK = 3.0  # times the fit's span; the nearest two units, weeks and months, differ by 4.3
_NORMAL_95 = 1.645


class Range(NamedTuple):
    """A variable's 5th, 50th and 95th percentiles."""

    low: float
    middle: float
    high: float

    def excess(self, value: float) -> float:
        """How far outside a value lies, in widths. Skewed data are given the benefit of doubt."""
        low, middle, high = self
        plain = max(low - value, value - high) / (high - low)
        shift = 0.0 if low > 0 else (high - low) / 100 - low
        if (low <= 0 and high - middle < 2 * (middle - low)) or value + shift <= 0:
            return plain
        ratio = max((low + shift) / (value + shift), (value + shift) / (high + shift))
        logged = math.log(ratio) / math.log((high + shift) / (low + shift))
        return logged if low > 0 and ratio > 3 else min(logged, plain)


def _rounded(values: np.ndarray) -> Range:
    """To between a tenth and a hundredth of the width. A positive range keeps two figures."""
    digits = -math.floor(math.log10((values[2] - values[0]) / 10))
    least = [1 - math.floor(math.log10(value)) if values[0] > 0 else digits for value in values]
    return Range(
        *(round(float(v), max(digits, d)) + 0.0 for v, d in zip(values, least, strict=True))
    )


def numeric_columns(
    design: Design, cohort: Cohort, censored: bool = True
) -> Iterator[tuple[str, pd.Series]]:
    """Each numeric covariate and marker column that the cohort has, indexed by subject."""
    columns = {
        name: None
        for marker, response in design.responses.items()
        for name in response.variables
        if design.model.markers[marker].family.labels() is None
        and name in cohort.names("measurements")
    }
    covariates = [name for name, kind in design.kinds.items() if not kind.levels]
    for name in dict.fromkeys([*covariates, *columns]):
        try:
            if name in columns:
                readings, table = cohort.readings(name), "measurements"
                values = readings.at_limit
                values[readings.censored & (not censored)] = np.nan
            else:
                table, series = cohort.variable(name)
                values = series.to_numpy()
        except DataError:
            continue  # what reads the column for the model says what is wrong with it
        if values.dtype == float:
            subject = cohort.visit_subject if table == "measurements" else None
            yield name, pd.Series(values, subject).dropna()


def _percentiles(values: pd.Series) -> np.ndarray:
    return quantiles(values.to_numpy(), [0.05, 0.5, 0.95], values.index.to_numpy())


def learn_ranges(design: Design, cohort: Cohort) -> dict[str, Range]:
    """A repeated variable's also covers the first values, as a new patient may have no more."""
    found = {}
    for name, values in numeric_columns(design, cohort):
        if len(first := values.groupby(level=0).first()) >= FEWEST_SUBJECTS:
            both = np.array([_percentiles(own) for own in (values, first)])
            if both[:, 2].max() > both[:, 0].min():
                found[name] = _rounded(np.array([both[:, 0].min(), both[0, 1], both[:, 2].max()]))
    return found


def ranges_from_priors(design: Design, priors: list[list[str]]) -> dict[str, Range]:
    """For a fit of format 1, which kept means and no quantiles: those of a normal distribution.

    Its default priors give the SDs: 2.5 / SD for a hazard's term, 5 SD for a marker's intercept,
    and 5 SD of the marker / SD for a marker's term.
    """
    normal = re.compile(r"Normal\(mu=(\S+), sigma=(\S+)\)")
    found: dict[str, Range] = {}
    defaults = {
        (submodel, term): (float(match[1]), float(match[2]))
        for submodel, term, prior, _ in priors
        if (match := normal.fullmatch(prior)) and (submodel, term) not in design.model.priors
    }

    def add(name: str, mean: float, sd: float) -> None:
        found.setdefault(name, Range(mean - _NORMAL_95 * sd, mean, mean + _NORMAL_95 * sd))

    widths = dict.fromkeys(design.hazards, 2.5)
    for marker, response in design.responses.items():
        if (marker, "Intercept") in defaults:
            mean, widths[marker] = defaults[marker, "Intercept"]
            plain = type(design.markers[marker].family).__name__ in ("Gaussian", "StudentT")
            if plain and not design.markers[marker].offsets:
                add(response.factor.code, mean, widths[marker] / 5)
    for (submodel, term), (_, sigma) in defaults.items():
        for factor in design.factors():
            if factor.code == term and submodel in widths and "mean" in factor.memory:
                add(term, factor.memory["mean"], widths[submodel] / sigma)
    return dict(filter(None, (_of_column(design, code, own) for code, own in found.items())))


def _of_column(design: Design, code: str, own: Range) -> tuple[str, Range] | None:
    """The range of a term as that of its column, if the term is the column or its logarithm."""
    match = re.fullmatch(r"(?:(log|log2|log10)\((\w+)\)|(\w+))", code)
    if match is None or (name := match[2] or match[3]) == design.time_name:
        return None
    if match[1]:
        base = {"log": math.e, "log2": 2.0, "log10": 10.0}[match[1]]
        return name, _rounded(base ** np.array(own))
    if own.low < 0.2 * own.middle and own.middle > 0.15 * (own.high - own.low):
        # It may well be positive and skewed, so allow for a log-normal with these moments.
        sigma = math.sqrt(math.log1p(((own.high - own.middle) / _NORMAL_95 / own.middle) ** 2))
        own = Range(own.low, own.middle, max(own.high, own.middle * math.exp(_NORMAL_95 * sigma)))
    return name, _rounded(np.array(own))


def _is_imagined(cohort: Cohort) -> bool:
    """Profiles, whose values are chosen: they have visits, but no value at any, and no exam."""
    if not len(cohort.visit_time) or len(cohort.exam_time):
        return False
    visits = cohort.measurements
    assert visits is not None
    return bool(visits[cohort.names("measurements")].isna().all(axis=None))


def warn_of_other_units(design: Design, cohort: Cohort) -> None:
    """Warn of each variable whose median over the subjects is far outside the fitted range."""
    for name, values in numeric_columns(design, cohort) if design.ranges else ():
        if name not in design.ranges or not len(values):
            continue
        own, by_subject = design.ranges[name], values.groupby(level=0).median()
        # Copies of one patient, as for asking "what if", are no more evidence than one.
        median, count = float(by_subject.median()), by_subject.nunique()
        if own.excess(median) > max(FAR_FOR_ONE / count**0.5, _FAR) and not _is_imagined(cohort):
            warn(
                f"{name!r} is {'typically ' * (count > 1)}{median:.3g} here, far outside the "
                f"fitted data, most of which lay between {own.low:g} and {own.high:g}. "
                f"{_guess(name, own, median)} If the values are right, the fit has seen few like "
                "them, and its answers are extrapolations."
            )


def _guess(name: str, own: Range, value: float) -> str:
    """The change of unit that would best explain a value."""

    def times(ratio: float) -> str:
        size = max(ratio, 1 / ratio)
        power = 10 ** round(math.log10(size))
        size = power if 0.5 < size / power < 2 and power > 1 else float(f"{size:.2g}")
        return f"about {size:g} times too {'large' if ratio > 1 else 'small'}"

    logged = re.search(r"(?<![a-z])(?:log|ln)(2|10)?", name.casefold())
    if logged or own.low < 0:
        base = float(logged[1] or math.e) if logged else math.e
        exponent = (value - own.middle) * math.log(base)
        if value > 0 and own.excess(math.log(value, base)) < 0 and (logged or exponent > 10):
            return "Has its logarithm not been taken, or is it in another unit or not centred?"
        if logged and abs(exponent) < 25:
            return f"Is it the logarithm of values in another unit, {times(math.exp(exponent))}?"
        return "Is it in another unit, or not centred or transformed as in the fit?"
    if value <= 0 or own.middle <= 0:
        return "Is it in another unit, or centred or logged where the fit's was not?"
    return f"Is it in another unit, {times(value / own.middle)}?"


def usual_gap(cohort: Cohort) -> tuple[float, int]:
    """The median over subjects of their time between visits, and how many subjects have one."""
    subject, gaps = cohort.visit_subject, np.diff(cohort.visit_time)
    apart = (np.diff(subject) == 0) & (gaps > 0)
    own = pd.Series(gaps[apart]).groupby(subject[1:][apart]).median()
    return float(quantiles(own.to_numpy(), [0.5])[0]) if len(own) else math.nan, len(own)


def learn_pace(cohort: Cohort) -> float | None:
    """The usual time between visits: 0 if there is none, and None for too few subjects to tell."""
    if len(cohort) < FEWEST_SUBJECTS:
        return None
    gap, count = usual_gap(cohort)
    return float(f"{gap:.2g}") if count >= FEWEST_SUBJECTS else 0.0


def _other_clock(design: Design, cohort: Cohort) -> tuple[str, float] | None:
    """What shows that the times are in another unit, and their rough ratio to the fit's."""
    clock, ends = design.clock, cohort.exit_time
    gap, count = usual_gap(cohort)
    pace = gap / design.pace if design.pace else math.nan
    visits = f"visits are about {gap:.3g} apart, against {design.pace} in the fit"
    typical, longest = float(np.median(ends)), float(ends.max())
    reach = f"the fit's follow-up ends at {clock.end:.4g}"
    if typical > clock.start + _OTHER_CLOCK * clock.span:
        ratio = pace if pace > 2 else typical / (clock.start + clock.span / 2)
        return f"its typical record ends at {typical:.4g}, and {reach}", ratio
    if pace > _OTHER_CLOCK and (typical > clock.end or (count >= 5 and longest > 2 * clock.end)):
        return f"its {visits}, and records run to {longest:.4g} where {reach}", pace
    short = longest < clock.end / 10
    if short and pace < (1 / 8 if count >= 10 else 1 / 100):
        return f"its {visits}, and all records end by {longest:.4g} where {reach}", pace
    # An early landmark also gives short records, but most of them then end at that one time.
    events = 0 if cohort.status is None else int(np.sum(cohort.status != CENSORED))
    if short and not pace > 1 / 2 and typical < longest and events >= max(10, len(cohort) / 5):
        return f"its {events} events all come by {longest:.4g}, and {reach}", longest / clock.end
    return None


def check_time_unit(design: Design, cohort: Cohort) -> None:
    """Refuse a cohort whose times are plainly in another unit, unless it states its own."""
    if (design.unit and cohort.unit) or (design.pace is None and design.format > 1):
        return
    if (found := _other_clock(design, cohort)) is None or _is_imagined(cohort):
        return
    evidence, ratio = found
    message = f"The cohort seems to be in another unit of time than the fit: {evidence}."
    if cohort.unit:
        warn(f"{message} The fit states no unit, so nothing was converted.", DataWarning)
    elif design.unit:
        days = DAYS_IN[design.unit] / ratio
        unit = min(DAYS_IN, key=lambda name: abs(math.log(DAYS_IN[name] / days)))
        raise DataError(
            f"{message} The fit is in {design.unit}. State the cohort's own unit, as in "
            f"Cohort(..., unit={unit!r}) if that is what it is, and its times will be converted. "
            "They must also count from the same origin."
        )
    else:
        raise DataError(
            f"{message} The fit states no unit, so ask its authors, and convert every time in your "
            "tables to that unit and origin. If they are right as they are, say so by stating "
            "Cohort(..., unit=)."
        )
