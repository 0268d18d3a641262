"""Signs that a cohort's tables do not mean what a model would take them to mean."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from mcicjm.data.cohort import Cohort, require_cohort
from mcicjm.data.columns import counted
from mcicjm.data.extremes import is_genuine, placeholders, wild_values
from mcicjm.data.limits import Readings
from mcicjm.data.outcomes import CENSORED
from mcicjm.data.records import TABLES
from mcicjm.data.times import DAYS_IN, snap
from mcicjm.errors import DataError, first_few

CONTINUOUS = 13  # distinct values from which a column counts as a measurement and not as codes
CLEAR = 3.9  # a z-score that chance passes once in 10,000 tests

_NOTHING = "The audit found nothing."


class Finding(NamedTuple):
    check: str
    table: str
    column: str
    subjects: int
    finding: str
    advice: str


class Findings(pd.DataFrame):
    """A DataFrame that prints its sentences whole."""

    def __repr__(self) -> str:
        if list(self.columns) != list(Finding._fields):
            return super().__repr__()
        blocks = [
            f"{row.table}[{row.column!r}]: {row.check} ({counted(row.subjects, 'subject')})\n"
            + textwrap.indent(textwrap.fill(f"{row.finding} {row.advice}", 86), "  ")
            for row in self.itertuples()
        ]
        return "\n".join(blocks) or _NOTHING

    def _repr_html_(self) -> str:
        if self.empty:
            return f"<p>{_NOTHING}</p>"
        return self.to_html(index=False, justify="left", classes="tex2jax_ignore mathjax_ignore")


def audit(cohort: Cohort) -> pd.DataFrame:
    """Look for features of the data that would mislead a model.

    The checks are: piles of identical low values, assay limits that change over time, jumps that
    look like a change of unit, visits that quicken as a marker rises (or falls), placeholders and
    wild values, tables on different clocks, events that nearly all fall on the day of a reading,
    positive exams followed by negative ones, and integer codes that look like categories. A
    finding is a question to put to the data's owner, and no finding is no proof.

    Returns
    -------
    pandas.DataFrame
        One row per finding: ``check``, ``table``, ``column``, the number of ``subjects``
        concerned, the ``finding`` and the ``advice``.
    """
    require_cohort(cohort)
    found: list[Finding] = []
    for name, readings in _markers(cohort):
        piled = np.isin(readings.lower, piles(readings)) & readings.exact
        found += pile_findings(cohort, name, readings)
        found += _changing_limits(cohort, name, readings, piled)
        found += _unit_jumps(cohort, name, readings, piled)
        found += _quickening_visits(cohort, name, readings)
        found += _extremes(
            cohort, "measurements", name, np.where(readings.exact, readings.lower, np.nan)
        )
    for name in cohort.names("subjects"):
        with suppress(DataError):
            if (values := cohort.column("subjects", name)).dtype == float:
                found += _extremes(cohort, "subjects", name, values.to_numpy())
    found += clock_findings(cohort)
    found += [*_events_at_readings(cohort), *_reversals(cohort), *_integer_codes(cohort)]
    return Findings(pd.DataFrame(found, columns=Finding._fields).astype({"subjects": int}))


def _markers(cohort: Cohort) -> Iterator[tuple[str, Readings]]:
    """The columns of measurements that are numbers and change within subjects."""
    for name in cohort.names("measurements"):
        # A column that cannot be read is refused if a model uses it.
        with suppress(DataError):
            readings = cohort.readings(name)
            value, subject = _value(readings), cohort.visit_subject[readings.observed]
            changes = (np.diff(value) != 0) & (np.diff(subject) == 0)
            if changes.any() and len(np.unique(value)) >= CONTINUOUS:
                yield name, readings


def _value(readings: Readings) -> np.ndarray:
    """The observed readings, with a censored one at its limit."""
    return readings.at_limit[readings.observed]


def _of_visits(cohort: Cohort, rows: np.ndarray) -> int:
    return len(np.unique(cohort.visit_subject[rows]))


def piles(readings: Readings) -> np.ndarray:
    """Low values that occur far more often than their neighbours, which rounding cannot explain."""
    values, counts = np.unique(readings.lower[readings.exact], return_counts=True)
    if len(values) < CONTINUOUS:
        return np.zeros(0)
    common = np.flatnonzero(counts >= max(10, 0.01 * counts.sum()))
    near = np.pad(counts, 4)[common[:, None] + np.array([0, 1, 2, 3, 5, 6, 7, 8])]
    # The second largest, since the largest may be another pile.
    piled = np.isin(np.arange(len(values)), common[counts[common] >= 5 * np.sort(near)[:, -2]])
    others_below = np.cumsum(counts * ~piled) / (counts * ~piled).sum()
    # A floor that holds most readings may have a few below it, as from a better assay.
    few_below = np.cumsum(counts * ~piled) <= 0.02 * counts.sum() + 0.05 * counts
    lowest_is_piled = (piled & few_below & (others_below < 1 / 3)).any()
    return values[piled & (others_below <= 0.5 * lowest_is_piled)]


def pile_findings(cohort: Cohort, name: str, readings: Readings) -> Iterator[Finding]:
    values = piles(readings)
    if len(values):
        rows = np.isin(readings.lower, values) & readings.exact
        yield Finding(
            "pile of low values",
            "measurements",
            name,
            _of_visits(cohort, rows),
            f"{rows.sum():,} of {readings.observed.sum():,} readings of {name!r} are exactly "
            f"{first_few(values.tolist())}.",
            "If that stands for a reading below an assay limit, write it as in '<0.05' or give "
            "Cohort(..., limits=). A substituted number biases the trajectory and its variance.",
        )


def _changing_limits(
    cohort: Cohort, name: str, readings: Readings, piled: np.ndarray
) -> Iterator[Finding]:
    time = cohort.visit_time
    clocks = {"follow-up": time}
    if cohort.origin is not None and cohort.unit is not None:
        days = cohort.origin.astype("datetime64[D]").astype(float)
        clocks["calendar"] = days[cohort.visit_subject] + time * DAYS_IN[cohort.unit]
    sides = {
        "lower": (np.isneginf(readings.lower) | piled, readings.upper),
        "upper": (np.isposinf(readings.upper), readings.lower),
    }
    for side, (rows, limit) in sides.items():
        if len(np.unique(limit[rows])) < 2:
            continue
        # Which limit is hit also depends on the marker's trend, so one limit per subject, as in
        # centres with their own assays, is not a change.
        subject, steps = cohort.visit_subject[rows], np.sign(np.diff(limit[rows]))
        net = np.bincount(subject[1:], steps * (np.diff(subject) == 0))
        scores = {"follow-up": net.sum() / max(np.sqrt(np.sum(net**2)), 1)}
        if "calendar" in clocks:
            ranks = pd.DataFrame({"limit": limit[rows], "date": clocks["calendar"][rows]}).rank()
            correlation = np.nan_to_num(ranks.corr().iloc[0, 1])
            scores["calendar"] = correlation * np.sqrt(_of_visits(cohort, rows))
        clock = max(scores, key=lambda key: abs(scores[key]))
        if abs(scores[clock]) > 3:
            yield Finding(
                "limit changes over time",
                "measurements",
                name,
                _of_visits(cohort, rows),
                f"The {side} limit {'rises' if scores[clock] > 0 else 'falls'} over {clock} time; "
                f"its values are {first_few(np.unique(limit[rows]).tolist())}.",
                "Each reading must carry its own limit. A new assay may also be calibrated "
                "differently: consider it as a covariate of the marker.",
            )


def _unit_jumps(
    cohort: Cohort, name: str, readings: Readings, piled: np.ndarray
) -> Iterator[Finding]:
    """Lasting steps, by a factor far beyond the usual change from one reading to the next."""
    rows = np.flatnonzero(readings.exact & ~piled & (readings.lower != 0))
    value, subject = readings.lower[rows], cohort.visit_subject[rows]
    same = np.diff(subject) == 0
    if len(rows) < 4 or (value < 0).any() or not same.any():
        return
    level, gap = np.log(value), np.diff(cohort.visit_time[rows])
    usual = np.quantile(np.abs(np.diff(level))[same], 0.68)
    before, after = np.sort([level[:-3], level[1:-2]], 0), np.sort([level[2:-1], level[3:]], 0)
    # Across a long gap, a steep trend is a jump too.
    eligible = (subject[:-3] == subject[3:]) & (gap[1:-1] <= 3 * np.median(gap[same]))
    least = max(4 * usual, np.log(2.5))
    for word, clearance in (("up", after[0] - before[1]), ("down", before[0] - after[1])):
        jumps = np.flatnonzero(eligible & (clearance > least))
        who = np.unique(subject[jumps])
        if len(who) >= max(3, 0.02 * len(np.unique(subject[:-3][eligible]))):
            factor = np.exp(np.median(np.abs(np.diff(level))[jumps + 1]))
            yield Finding(
                "jump like a change of unit",
                "measurements",
                name,
                len(who),
                f"Readings step {word} about {factor:.3g}-fold and stay there, for id "
                f"{first_few(cohort.ids[who])}; the usual step is {np.exp(usual):.2f}-fold.",
                "Check for a change of unit or assay, or a treatment that the model omits.",
            )


def _quickening_visits(cohort: Cohort, name: str, readings: Readings) -> Iterator[Finding]:
    """A log-rank test of the wait for the next reading, among readings taken at similar times."""
    subject, time = cohort.visit_subject[readings.observed], cohort.visit_time[readings.observed]
    returned = np.append(np.diff(subject) == 0, False)
    wait = np.where(returned, np.roll(time, -1), cohort.exit_time[subject]) - time
    edges = np.quantile(time, np.linspace(0, 1, min(len(time) // 50, 50) + 2))
    waits = pd.DataFrame(
        {
            "period": np.searchsorted(edges, time),
            "wait": np.round(wait / (np.ptp(time) or 1), 6),
            "returned": returned,
            "value": _value(readings),
        }
    )
    periods = waits.groupby("period")
    rank = (periods["value"].rank() - 0.5) / periods["value"].transform("size") - 0.5
    waits["step"] = returned / periods["wait"].rank(method="max", ascending=False)
    hazard = waits.groupby(["period", "wait"])["step"].sum().groupby("period").cumsum()
    expected = hazard.reindex(pd.MultiIndex.from_frame(waits[["period", "wait"]])).to_numpy()
    scores = np.bincount(subject, rank * (returned - expected))
    high, low = rank > 1 / 6, rank < -1 / 6
    if abs(scores.sum()) <= CLEAR * np.sqrt(np.sum(scores**2)) + 1e-6 or not (
        returned[high].any() and returned[low].any()
    ):
        return
    rates = [returned[third].sum() / expected[third].sum() for third in (high, low)]
    if max(rates) > 1.2 * min(rates):
        fast, slow = ("highest", "lowest") if rates[0] > rates[1] else ("lowest", "highest")
        yield Finding(
            "visits follow the marker",
            "measurements",
            name,
            len(np.unique(subject)),
            f"After the {fast} third of readings, the next comes at {max(rates) / min(rates):.2f} "
            f"times the rate that follows the {slow} third.",
            "That is harmless if visits were timed by recorded readings and this marker is in the "
            "model. It biases the fit if they were prompted by symptoms that were not recorded.",
        )


def _extremes(cohort: Cohort, table: str, name: str, values: np.ndarray) -> Iterator[Finding]:
    rows = placeholders(values) | wild_values(values)
    if rows.any() and not is_genuine(name, cohort.genuine):
        who = (
            np.unique(cohort.visit_subject[rows]) if table == "measurements" else rows.nonzero()[0]
        )
        yield Finding(
            "placeholder or wild value",
            table,
            name,
            len(who),
            f"Id {first_few(cohort.ids[who])} has {first_few(np.unique(values[rows]).tolist())}, "
            f"and the median is {np.nanmedian(values):.4g}.",
            f"Correct it, make it NaN, or say that it is real with Cohort(..., genuine={[name]}).",
        )


def clock_findings(cohort: Cohort) -> Iterator[Finding]:
    """Tables whose times all lie at the very start of follow-up, or long before it."""
    entry, length = cohort.entry_time, cohort.exit_time - cohort.entry_time
    tables = {
        "measurements": (cohort.visit_subject, cohort.visit_time),
        "exams": (cohort.exam_subject, cohort.exam_time),
    }
    for table, (subject, time) in tables.items():
        last = pd.Series(time).groupby(subject).max()
        who = last.index.to_numpy()
        reach, usual = last.to_numpy() - entry[who], np.median(length[who]) if len(who) else 0
        if len(who) < 10 or not usual or not np.ptp(time):
            continue
        followed = length[who] > 0
        # Weeks and months differ least, by a factor of 4.3.
        if reach.max() > 0 and (share := np.max(reach[followed] / length[who][followed])) < 0.24:
            seen = f"all lie in the first {max(share, 0.001):.1%} of their subjects' follow-up"
        elif np.quantile(reach, 0.9) < -usual / 2:
            seen = f"end typically {-np.median(reach):.3g} before their subjects' entry"
        else:
            continue
        yield Finding(
            "tables on two clocks",
            table,
            cohort.time_name,
            len(who),
            f"The times in {table} {seen}. They run from {time.min():.4g} to {time.max():.4g}, and "
            f"follow-up from {entry.min():.4g} to {cohort.exit_time.max():.4g}.",
            "If the tables differ in unit of time or in origin, convert one of them. Otherwise the "
            "fit rests on extrapolation over most of the follow-up.",
        )


def _events_at_readings(cohort: Cohort) -> Iterator[Finding]:
    """Events that are dated by the visits, unless exams or a derived rule account for that."""
    if cohort.status is None or (visits := cohort.measurements) is None:
        return
    has_reading = visits[cohort.names("measurements")].notna().any(axis=1).to_numpy()
    subject, time = cohort.visit_subject[has_reading], cohort.visit_time[has_reading]
    exit, day = cohort.exit_time, 1 / DAYS_IN[cohort.unit] if cohort.unit else 0.0
    gaps = np.diff(time)[(np.diff(subject) == 0) & (np.diff(time) > 0)]
    # Where readings are taken every day or two, any event falls on the day of one.
    if not len(gaps) or np.median(gaps) < 2.5 * day:
        return

    def at_exit(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
        close = exit[subject] - snap(time, exit[subject]) <= day / 2
        return np.bincount(subject[close], minlength=len(cohort)) > 0

    positive = cohort.exam_positive
    at_reading = at_exit(subject, time)
    at_exam = at_exit(cohort.exam_subject[positive], cohort.exam_time[positive])
    for event in sorted(set(cohort.status) - {CENSORED, *cohort.rules}):
        cases = (cohort.status == event) & ~at_exam
        count = int((cases & at_reading).sum())
        if count >= max(10, 0.9 * cases.sum()):
            yield Finding(
                "events on the day of a reading",
                "subjects",
                str(cohort.roles.status),
                count,
                f"{count:,} of {cases.sum():,} cases of {event!r} fall on the day of a reading.",
                "If a rule on the readings defines the event, declare it in endpoints= as a "
                "Threshold, with no hazard. If it is only found at visits, its time is not exact: "
                "give the visits as exams of a HiddenEvent. If the event prompted the reading, "
                "leave that reading out.",
            )


def _reversals(cohort: Cohort) -> Iterator[Finding]:
    subject, time, positive = cohort.exam_subject, cohort.exam_time, cohort.exam_positive
    first = np.full(len(cohort), np.inf)
    np.minimum.at(first, subject[positive], time[positive])
    who = np.unique(subject[~positive & (time >= first[subject])])
    if len(who):
        yield Finding(
            "positive, then negative",
            "exams",
            cohort._records.roles.result,
            len(who),
            f"{len(who):,} of {np.isfinite(first).sum():,} subjects with a positive exam have a "
            f"negative one at or after it (id {first_few(cohort.ids[who])}).",
            "Either the test errs, so that sensitivity or specificity is below 1, or the condition "
            "is reversible, which a HiddenEvent is not. See its after_positive= option.",
        )


def _integer_codes(cohort: Cohort) -> Iterator[Finding]:
    owners = {"subjects": np.arange(len(cohort)), "measurements": cohort.visit_subject}
    for table in TABLES[:2]:
        for name in cohort.names(table):
            with suppress(DataError):
                values = cohort.column(table, name)
                if values.dtype != float:
                    continue
                codes, counts = np.unique(values.dropna(), return_counts=True)
                # A count thins out towards its largest value, and codes seldom do.
                if (
                    2 < len(codes) < CONTINUOUS
                    and (codes == codes.round()).all()
                    and counts.sum() >= 5 * len(codes)
                    and (codes[0] != 0 or counts[-1] >= 0.03 * counts.sum())
                ):
                    yield Finding(
                        "integer codes",
                        table,
                        name,
                        len(np.unique(owners[table][values.notna()])),
                        f"The only values are {first_few(map(int, codes), CONTINUOUS)}.",
                        f"A formula takes them as amounts. For categories write C({name}), or as "
                        "a marker use the Ordinal family.",
                    )
