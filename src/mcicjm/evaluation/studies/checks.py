"""Predictive checks: what a cohort shows, against what its replicates show."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import CENSORED, Cohort, Readings
from mcicjm.design import Design, make_arrays
from mcicjm.design.frames import ranks_of
from mcicjm.errors import DataError, InputError, ModelError
from mcicjm.evaluation.local.changes import with_outcomes
from mcicjm.evaluation.local.modes import MODES, modes_of, was_recalibrated_on
from mcicjm.evaluation.studies.replicates import Replicator, read_markers
from mcicjm.fits import design_of
from mcicjm.fits.fingerprints import FINGERPRINT
from mcicjm.fits.format import SUBJECTS
from mcicjm.results import observed_incidence
from mcicjm.results.curves import curve_times
from mcicjm.results.draws import pick_draws
from mcicjm.results.fitted import FittedDraws
from mcicjm.results.intervals import interval
from mcicjm.results.sampled import was_fitted
from mcicjm.spec.seeds import generator

FEWEST_DRAWS = 20
FEWEST_BEHIND_A_POINT = 10  # readings, exams or subjects at risk
_TIME_BINS, _INCIDENCE_TIMES = 8, 20
_LEVELS = np.r_[0.005, 0.02, np.linspace(0.05, 0.95, 13), 0.98, 0.995]

#: By (check, name): where a statistic is taken, and its values in one cohort.
type Curves = dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]


def predictive_check(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    fitted: bool | None = None,
    prob: float = 0.95,
    draws: int | None = 100,
    random_seed: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Compare a cohort with replicates of it, simulated from the posterior or from the prior.

    Each replicate has the same subjects, covariates and schedules, with new random effects,
    readings, events and exam results. Its subjects therefore drop out as the model says they do.
    After an event, a subject's schedule and censoring are those of another who was still followed.
    So visits, exams and censoring must not depend on the readings; ``marker_residuals`` and
    ``event_residuals`` need no such assumption.

    Parameters
    ----------
    idata
        A fit, or draws from ``JointModel.sample_prior``.
    cohort
        The fitted cohort, a part of it, or another.
    fitted
        Whether all these subjects were among those that the fit was fitted to, or last
        recalibrated on. The p-values depend on it. A fit recognises that whole cohort, and a part
        of it if it holds its subjects' random effects. Say True for any other part.
    prob
        The probability inside the pointwise interval of the replicates.
    draws
        The number of replicates, each from another draw. A fit with fewer draws reuses them.
    random_seed
        Sets the replicates.

    Returns
    -------
    pandas.DataFrame
        The columns check, name (of the marker or event), x, observed, predicted (the replicates'
        median), lower, upper and p_value. That is one number for a whole curve: the share of
        replicates that lie at least as far from the others as the cohort does. For fitted
        subjects those replicates all come from one draw, chosen at random, which makes the p-value
        uniform under a right model. The checks are:

        - ``"distribution"``: the share of a marker's readings at or below x;
        - ``"trend"`` and ``"spread"``: their mean and SD around time x;
        - ``"positivity"``: the share positive at each subject's x-th exam;
        - ``"incidence"``: an event's Aalen-Johansen estimate at time x.

        Readings are on the scale of the formula's left side, with categories as ranks from 0.
        All are clipped at the tightest assay limits, and one between two bounds is at their middle.
        A point that fewer than ten replicates reach has no predicted, lower or upper.
    """
    design, vectors = design_of(idata), pick_draws(idata, draws)
    count = len(vectors) if draws is None else draws
    interval(np.zeros(1), prob)
    if count < FEWEST_DRAWS:
        raise ModelError(f"An interval needs {FEWEST_DRAWS} replicates or more. Raise draws=.")
    if not isinstance(fitted, bool | np.bool_ | None):
        raise ModelError(f"fitted must be True, False or None, not {fitted!r}.")
    cohort, rng = with_outcomes(design, cohort, "A check"), generator(random_seed)
    make_arrays(design, cohort)  # so that a fault of the cohort is not put down to the draws
    if len(vectors) > 1:
        curve_times(design, cohort.exit_time.max())  # warns of extrapolation
    replicator = Replicator(design, cohort)
    measure = _statistics(design, cohort, replicator.endings)
    if not (observed := measure(cohort)):
        raise DataError("The cohort has too few readings, exams and subjects to check anything.")
    turns = np.arange(count) % len(vectors)
    replicates = _replicate(replicator, measure, vectors[turns], rng)
    rivals = replicates
    if len(vectors) > 1 and (_has_seen(idata, cohort) if fitted is None else fitted):
        rivals = _replicate(replicator, measure, _as_if_true(idata, draws, rng)[turns], rng)
    tables = []
    for key, (x, seen) in observed.items():
        values, others = (np.array([own[key][1] for own in kind]) for kind in (replicates, rivals))
        columns = {"check": key[0], "name": key[1], "x": x, "observed": seen}
        own = pd.DataFrame(columns | _band(values, prob))
        tables.append(own.assign(p_value=_p_value(seen, others)))
    table = pd.concat(tables, ignore_index=True)
    table.attrs["unit"] = design.unit
    table.attrs["scales"] = {name: r.factor.code for name, r in design.responses.items()}
    return table


def _has_seen(idata: xr.DataTree, cohort: Cohort) -> bool:
    """Whether the fit can tell that it has learnt from all subjects of a conformed cohort."""
    if was_fitted(idata, cohort) or was_recalibrated_on(idata, cohort):
        return True
    # Ids alone may be anyone's, so it takes the fingerprints of the records.
    if SUBJECTS not in idata.children or FINGERPRINT not in idata[SUBJECTS].coords:
        return False
    try:
        FittedDraws(idata, 1).positions(cohort)
    except InputError:
        return False
    return True


def _as_if_true(idata: xr.DataTree, draws: int | None, rng: np.random.Generator) -> np.ndarray:
    """Parameter vectors among whose replicates a cohort that the fit has seen is just one more.

    The fit has moved towards that cohort, which so lies amid the replicates of all draws. But one
    draw stands to the cohort as the truth does, so all the vectors are that draw. A recalibrated
    fit has learnt only its changes here. They share one deviation from their modes, while the
    original's parameters, to which the cohort is new, still vary.
    """
    vectors = pick_draws(idata, draws)
    modes = pick_draws(modes_of(idata), draws) if MODES in idata.children else 0 * vectors
    return modes + (vectors - modes)[rng.integers(len(vectors))]


def _replicate(
    replicator: Replicator,
    measure: Callable[[Cohort], Curves],
    vectors: np.ndarray,
    rng: np.random.Generator,
) -> list[Curves]:
    replicates, failures = [], []
    for vector in vectors:
        try:
            replicates.append(measure(replicator(vector, rng)))
        except InputError as error:
            # Only the words are kept: a traceback would hold on to the whole simulation.
            failures.append(str(error))
            if len(failures) > max(len(replicates), FEWEST_DRAWS / 2):
                break
    if len(failures) > len(replicates):
        raise ModelError(f"Most draws give no cohort. The first: {failures[0]}")
    if failures:
        warnings.warn(
            f"{len(failures)} of {len(vectors)} draws give no cohort and are left out, so the "
            "intervals are too narrow. Under a prior, that means it is too wide. The first: "
            f"{failures[0]}",
            stacklevel=3,
        )
    return replicates


def _band(values: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    # A point is empty in a replicate where nobody was left to measure.
    replicates = pd.DataFrame(values)
    ends = {"predicted": 0.5, "lower": (1 - prob) / 2, "upper": (1 + prob) / 2}
    # From a handful of replicates, the interval would be narrowest just where least is known.
    enough = replicates.count() >= FEWEST_DRAWS / 2
    return {name: replicates.quantile(q).where(enough).to_numpy() for name, q in ends.items()}


def _p_value(seen: np.ndarray, values: np.ndarray) -> float:
    """The cohort is standardised along with its replicates, so that its rank among them is fair."""
    together = pd.DataFrame(np.vstack([seen, values]))
    distance = (((together - together.mean()) / together.std()) ** 2).mean(axis=1).fillna(0)
    return float((distance >= distance[0]).mean())


def _statistics(design: Design, cohort: Cohort, endings: list[str]) -> Callable[[Cohort], Curves]:
    """What measures any replicate at the points that this cohort sets."""
    markers = {
        name: _MarkerStatistics(readings, cohort.visit_time)
        for name, readings in read_markers(design, cohort).items()
        if readings.observed.sum() >= FEWEST_BEHIND_A_POINT
    }
    hidden = design.model.hidden
    exams = int((np.bincount(_exam_number(cohort)) >= FEWEST_BEHIND_A_POINT).sum())
    watched = np.min([cohort.exit_time, *map(cohort.watched_until, endings)], axis=0)
    late = np.sort(watched)[-min(FEWEST_BEHIND_A_POINT, (len(cohort) + 1) // 2)]
    times = np.linspace(cohort.entry_time.min(), late, _INCIDENCE_TIMES + 1)[1:]

    def measure(replicate: Cohort) -> Curves:
        curves: Curves = {}
        readings = read_markers(design, replicate)
        for name, statistics in markers.items():
            for check, x, values in statistics(readings[name], replicate.visit_time):
                curves[check, name] = x, values
        if hidden is not None and exams:
            shares = pd.Series(replicate.exam_positive).groupby(_exam_number(replicate)).mean()
            numbers = np.arange(exams)
            curves["positivity", hidden] = numbers + 1, shares.reindex(numbers).to_numpy(float)
        for name, values in _incidences(replicate, endings, times).items():
            curves["incidence", name] = times, values
        return curves

    return measure


def _exam_number(cohort: Cohort) -> np.ndarray:
    """Each exam's place among its subject's appointments, from 0."""
    subject, time = cohort.exam_subject, cohort.exam_time
    # Exams at one time are sorted by result, so they must share a number.
    new = (np.diff(subject, prepend=-1) != 0) | (np.diff(time, prepend=np.nan) != 0)
    return ranks_of(np.bincount(subject[new], minlength=len(cohort)))[1][np.cumsum(new) - 1]


def _incidences(cohort: Cohort, events: list[str], times: np.ndarray) -> dict[str, np.ndarray]:
    found = dict.fromkeys(events, np.zeros(len(times)))
    if events and np.isin(np.asarray(cohort.status), events).any():
        # Once nobody is followed, the estimate stays where it is.
        seen = set(np.asarray(cohort.status)) - {CENSORED}
        last = min(cohort.watched_until(event).max() for event in seen)
        reached, back = np.unique(np.minimum(times, last), return_inverse=True)
        for event, curve in observed_incidence(cohort, reached).groupby("event"):
            if event in found:
                found[str(event)] = curve["risk"].to_numpy()[back]
    return found


class _MarkerStatistics:
    """A marker's distribution and course, at values and times that the observed readings set."""

    def __init__(self, readings: Readings, time: np.ndarray) -> None:
        # Clipped at the tightest limits, a reading is known whether or not it was beyond its own.
        floor = readings.upper[np.isneginf(readings.lower)].max(initial=-np.inf)
        ceiling = readings.lower[np.isposinf(readings.upper)].min(initial=np.inf)
        self._limits = floor, ceiling
        values, time = self._values(readings), time[readings.observed]
        points = np.unique(np.quantile(values, _LEVELS, method="inverted_cdf"))
        self._points = points[points < values.max()] if points[0] < values.max() else points
        count = int(np.clip(len(time) // (2 * FEWEST_BEHIND_A_POINT), 1, _TIME_BINS))
        edges = np.unique(np.quantile(time, np.arange(1, count) / count, method="inverted_cdf"))
        self._edges = edges[edges < time.max()]
        self._times = pd.Series(time).groupby(np.searchsorted(self._edges, time)).mean()

    def _values(self, readings: Readings) -> np.ndarray:
        bounds = np.array([readings.lower, readings.upper])[:, readings.observed]
        return np.clip(bounds, *self._limits).mean(axis=0)

    def __call__(
        self, readings: Readings, time: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        values, time = self._values(readings), time[readings.observed]
        below = np.searchsorted(np.sort(values), self._points, "right")
        yield "distribution", self._points, below / (len(values) or np.nan)
        groups = pd.Series(values).groupby(np.searchsorted(self._edges, time))
        for check, by_bin in {"trend": groups.mean(), "spread": groups.std()}.items():
            yield check, self._times.to_numpy(), by_bin.reindex(self._times.index).to_numpy()
