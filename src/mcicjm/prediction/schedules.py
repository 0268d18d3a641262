"""Schedules of future examinations: what each costs in exams, and how late it finds disease."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.times import DAYS_IN, ROUNDING, snap
from mcicjm.design.entry import protocol_origin
from mcicjm.errors import ModelError
from mcicjm.prediction.exams import exam_accuracy
from mcicjm.prediction.landmarks import PAST, Landmarks, Sampling, check_rows
from mcicjm.prediction.steps import Steps
from mcicjm.spec.base import is_number

if TYPE_CHECKING:
    from mcicjm.likelihood.importance import Samples

type Schedules = ArrayLike | Mapping[str, ArrayLike] | None
THRESHOLDS = (0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7)
MOST_VISITS = 500
_MEASURES = ("expected_exams", "delay", "detected", "undetected")


@dataclass(frozen=True)
class _Plan:
    """A schedule over the steps: ``fixed`` exams, and those ``optional`` at a threshold."""

    name: str
    threshold: float
    fixed: np.ndarray
    optional: np.ndarray


def plan_exams(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    *,
    threshold: float | Sequence[float] | None = None,
    exams: Schedules = None,
    until: Any = None,
    every: float | None = None,
    min_gap: float = 0,
    final_exam: bool = False,
    exam: Mapping[str, Any] | None = None,
    steps: Steps = None,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each subject's future exams under a risk threshold or a fixed schedule, and what they yield.

    A plan assumes that results stay negative and that no new reading arrives: make it anew at each
    visit. A negative result lowers the risk, but not to zero unless the sensitivity is 1.

    Parameters
    ----------
    idata, cohort, landmark, exam, steps, draws, samples, random_seed
        As for ``predict_risk``.
    threshold
        Examine at the first visit at which the chance of undetected disease, for a subject still
        followed then, is at least this. Several thresholds give a row each.
    exams
        The times of a fixed schedule, or a dict of such schedules by name. Those from the
        landmark to `until` count, except one at the landmark that the record already has.
    until
        The horizon, counted from the origin. By default the last time in `exams`, or else the
        longest follow-up in the fit.
    every
        The time between the visits at which a threshold is checked, the first being the landmark.
        By default half a year, or about a twentieth of the fitted follow-up if no unit is stated.
    min_gap
        The least time from one exam, past or planned, to one that a threshold calls for. A fixed
        schedule is followed as it is given.
    final_exam
        Whether every schedule ends with an exam at `until`, as by default in ``exam_frontier``.

    Returns
    -------
    pandas.DataFrame
        A row per subject and schedule: id, schedule, threshold; the tuples ``times`` (and
        ``dates``) of the exams and ``risks`` of disease just before each; ``expected_exams``,
        since a positive result or another event ends the plan; ``delay``, the mean time from
        onset to detection among the cases detected; ``detected``, the chance of a true positive;
        ``undetected``, that of being followed at `until` with disease that was not found; and
        until, landmark, state and ess.

    Examples
    --------
    >>> plan_exams(idata, patient, threshold=0.1, min_gap=1, until=10)  # doctest: +SKIP
    """
    sampling = Sampling.of(idata, draws, samples, random_seed)
    at = Landmarks.of(idata, cohort, landmark, steps)
    fixed = _read_schedules(at, exams)
    return _plan_table(at, sampling, threshold, fixed, until, every, min_gap, final_exam, exam)


def _plan_table(
    at: Landmarks,
    sampling: Sampling,
    threshold: Any,
    fixed: Mapping[str, np.ndarray],
    until: Any,
    every: float | None,
    min_gap: float,
    final_exam: bool,
    exam: Mapping[str, Any] | None,
) -> pd.DataFrame:
    """The table of ``plan_exams``. Each ``fixed`` schedule is shaped (subjects, exams)."""
    accuracy = exam_accuracy(at.design, exam)(sampling.draws)
    thresholds = _read_thresholds(threshold)
    if not thresholds and not fixed:
        raise ModelError("Give a risk threshold=, as 0.1, or fixed exams=, as [3, 4, 6].")
    if not (is_number(min_gap) and min_gap >= 0):
        raise ModelError(f"min_gap must be a time of 0 or more, not {min_gap!r}.")
    end = _read_end(at, until, fixed)
    visits = _visits(at, end, every) if thresholds else np.zeros((len(at), 0))
    grid, plans = _lay_out(at, end, visits, thresholds, fixed, bool(final_exam), min_gap)
    check_rows(len(at) * len(plans))

    from mcicjm.likelihood.forecast import Course

    subjects = at.followed[end[at.followed] >= at.time[at.followed]]
    events, hidden, unit = list(at.design.hazards), at.design.model.hidden, at.design.clock.span
    lengths = np.diff(np.c_[at.time, grid]) * at.scale / unit
    # Schedules share many of their times, and nothing happens over a step of no length.
    moving = lengths[subjects].any(axis=0)
    moving[0] |= not moving.any()
    question = Course(at.ahead(grid, subjects)[:, moving], events, hidden, unit=unit)
    last = np.full(len(at), -np.inf)
    np.maximum.at(last, at.known.exam_subject, at.known.exam_time / at.scale)
    risks = np.full((len(at), len(plans), grid.shape[1]), np.nan)
    measures = np.full((len(at), len(plans), len(_MEASURES)), np.nan)
    ess = np.full(len(at), np.nan)
    for part in sampling.run(at, subjects, question):
        own = subjects[part.subjects]
        ess[own] = part.ess.sum(axis=1)
        for k, plan in enumerate(plans):
            steps = grid[own], lengths[own], plan.fixed[own], plan.optional[own]
            found = _follow(part, steps, moving, plan.threshold, last[own], min_gap, accuracy)
            risks[own, k], measures[own, k] = found
    measures[:, :, _MEASURES.index("delay")] *= unit / at.scale

    subject, plan_of = np.indices(risks.shape[:2]).reshape(2, -1)
    by_row, grid = risks.reshape(len(subject), -1), grid[subject]

    def at_exams(values: Any, kind: Any = float) -> list[tuple[Any, ...]]:
        return [
            tuple(map(kind, v[held])) for v, held in zip(values, ~np.isnan(by_row), strict=True)
        ]

    columns: dict[str, Any] = {
        "id": at.known.ids[subject],
        "schedule": [plans[k].name for k in plan_of],
        "threshold": [plans[k].threshold for k in plan_of],
        "times": at_exams(grid),
    }
    if (dates := at.dates(grid, subject[:, None])) is not None:
        columns["dates"] = at_exams(dates, lambda day: pd.Timestamp(day).date())
    columns["risks"] = at_exams(by_row)
    columns |= dict(zip(_MEASURES, measures.reshape(len(subject), -1).T, strict=True))
    state = at.state.copy()
    state[np.setdiff1d(at.followed, subjects)] = PAST
    rest = {"until": end, "landmark": at.time, "state": state, "ess": ess}
    table = pd.DataFrame(columns | {name: values[subject] for name, values in rest.items()})
    table.attrs["unit"] = at.unit or at.design.unit
    return table


def exam_frontier(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    *,
    threshold: Sequence[float] = THRESHOLDS,
    exams: Schedules = None,
    until: Any = None,
    every: float | None = None,
    min_gap: float = 0,
    final_exam: bool = True,
    exam: Mapping[str, Any] | None = None,
    steps: Steps = None,
    delay_weight: float | None = None,
    max_delay: float = math.inf,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """The trade between exams and delay over risk thresholds, beside fixed schedules.

    Parameters
    ----------
    idata, cohort, landmark, threshold, until, every, min_gap, exam, steps
        As for ``plan_exams``.
    exams
        Fixed schedules to compare. If the unit of time is stated, by default yearly exams, and
        exams at years 1, 2, 4, 6 and so on, counted from each subject's entry; ``{}`` for none.
    final_exam
        Whether every schedule ends with an exam at `until`. Unlike in ``plan_exams`` that is the
        default, since without one a sparse schedule's delay leaves out the cases it never finds.
    delay_weight
        How many exams one unit of time of delay is worth. By default one per year, or one per unit
        if no unit is stated.
    max_delay
        The longest expected delay that the best schedule may have.
    draws, samples, random_seed
        As for ``predict_risk``.

    Returns
    -------
    pandas.DataFrame
        That of ``plan_exams``, with three more columns. ``efficient``: no other schedule has both
        fewer exams and less delay. ``distance``: sqrt((exams - 1)**2 + (weight x delay)**2), from
        the ideal of one exam with no delay. ``best``: the nearest within `max_delay`, if any.
    """
    sampling = Sampling.of(idata, draws, samples, random_seed)
    at = Landmarks.of(idata, cohort, landmark, steps)
    year = _year(at)
    delay_weight = 1 / (year or 1) if delay_weight is None else delay_weight
    if not (is_number(delay_weight) and delay_weight >= 0):
        raise ModelError(f"delay_weight must be a number, 0 or more, not {delay_weight!r}.")
    if not ((is_number(max_delay) or max_delay == math.inf) and max_delay > 0):
        raise ModelError(f"max_delay must be a time above 0, not {max_delay!r}.")
    fixed = _read_schedules(at, exams)
    if exams is None and year:
        until = at.design.clock.end / at.scale if until is None else until
        fixed = _protocols(at, _read_end(at, until, {}), year)
    table = _plan_table(at, sampling, threshold, fixed, until, every, min_gap, final_exam, exam)
    count, delay = (table[name].to_numpy().reshape(len(at), -1, 1) for name in _MEASURES[:2])
    no_worse = (count.mT <= count) & (delay.mT <= delay)
    beaten = (no_worse & ((count.mT < count) | (delay.mT < delay))).any(axis=2)
    distance = np.hypot(count - 1, delay_weight * delay)[:, :, 0]
    allowed = np.where(delay[:, :, 0] <= max_delay, distance, np.inf)
    best = (np.arange(allowed.shape[1]) == allowed.argmin(axis=1)[:, None]) & (allowed < np.inf)
    efficient = ~beaten & ~np.isnan(distance)
    return table.assign(efficient=efficient.ravel(), distance=distance.ravel(), best=best.ravel())


def _follow(
    part: Samples,
    steps: tuple[np.ndarray, ...],
    moving: np.ndarray,
    threshold: float,
    last: np.ndarray,
    min_gap: float,
    accuracy: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Run a schedule. Gives the risk before each step's exam (NaN if none), and the measures."""
    from mcicjm.likelihood.forecast import Masses

    # With the weights inside the masses, every mean over draws and samples is a sum.
    weights = part.weights / part.weights.shape[1]
    masses = Masses(weights * (1 - part.answers[0]), weights * part.answers[0])
    time_ill = weights * part.answers[1]
    moves = iter(part.answers[2:].reshape(4, -1, *weights.shape).swapaxes(0, 1))
    risks, (exams, delay, detected) = np.full(steps[0].shape, np.nan), np.zeros((3, len(last)))

    def total(values: np.ndarray) -> np.ndarray:
        return values.sum(axis=(1, 2))

    for k, (time, length, fixed, optional) in enumerate(zip(*(s.T for s in steps), strict=True)):
        if moving[k]:
            stays_healthy, falls_ill, stays_ill, waited = next(moves)
            time_ill = (time_ill + masses.ill * length[:, None, None]) * stays_ill
            time_ill += masses.healthy * waited
            masses.advance(stays_healthy, falls_ill, stays_ill)
        ill = total(masses.ill)
        followed = ill + total(masses.healthy)
        risk = ill / np.where(followed > 0, followed, 1)
        gap = time - last
        rested = (gap > ROUNDING * time) & (gap >= min_gap - ROUNDING * time)
        if (held := fixed | (optional & rested & (risk >= threshold))).any():
            sensitivity = held[:, None, None] * accuracy[0][:, None]
            exams += held * followed
            detected += total(masses.ill * sensitivity)
            delay += total(time_ill * sensitivity)
            time_ill *= 1 - sensitivity
            masses.examine(sensitivity, 1 - held[:, None, None] * (1 - accuracy[1][:, None]))
            risks[held, k], last = risk[held], np.where(held, time, last)
    delay /= np.where(detected > 0, detected, np.nan)
    return risks, np.c_[exams, delay, detected, total(masses.ill)]


def _year(at: Landmarks) -> float | None:
    unit = at.unit or at.design.unit
    return DAYS_IN["years"] / DAYS_IN[unit] if unit else None


def _protocols(at: Landmarks, end: np.ndarray, year: float) -> dict[str, np.ndarray]:
    """Two usual fixed schedules, each long enough to reach the end."""
    origin = protocol_origin(at.design, at.known) / at.scale
    years = np.arange(1, min(max((end - origin).max() / year, 0), MOST_VISITS) + 2)
    named = {"yearly": years, "years 1, 2, 4, 6, ...": np.r_[1, years[1::2]]}
    return {name: origin[:, None] + year * counts for name, counts in named.items()}


def _read_thresholds(threshold: Any) -> list[float]:
    listed = list(threshold) if pd.api.types.is_list_like(threshold) else [threshold]
    if threshold is not None and not all(is_number(t) and 0 <= t <= 1 for t in listed):
        raise ModelError(f"threshold must be a risk from 0 to 1, as 0.1 is, not {threshold!r}.")
    return [] if threshold is None else sorted(set(map(float, listed)))


def _read_schedules(at: Landmarks, exams: Any) -> dict[str, np.ndarray]:
    named = exams if isinstance(exams, Mapping) else {"fixed": exams}
    return {
        str(name): at.read("exams", times) if np.size(times) else np.zeros((len(at), 0))
        for name, times in named.items()
        if exams is not None
    }


def _read_end(at: Landmarks, until: Any, fixed: Mapping[str, np.ndarray]) -> np.ndarray:
    end = np.full((len(at), 1), at.design.clock.end / at.scale)
    if until is not None:
        end = at.read("until", until)
    elif any(times.size for times in fixed.values()):
        end = np.hstack(list(fixed.values())).max(axis=1, keepdims=True)
    if end.shape[1] > 1:
        raise ModelError("until must be one time or date.")
    if (snap(end[:, 0], at.time) < at.time).all():
        raise ModelError(
            f"The plan would end at time {end.max():g}, before the landmark. until= and exams= "
            "count from the origin."
        )
    return snap(end[:, 0], at.time)


def _visits(at: Landmarks, end: np.ndarray, every: Any) -> np.ndarray:
    if every is None:
        year = _year(at)
        every = year / 2 if year else float(f"{at.design.clock.span / 20:.1g}")
    if not (is_number(every) and every > 0):
        raise ModelError(f"every must be a time above 0, not {every!r}.")
    if (count := (end - at.time).max() / every) > MOST_VISITS:
        raise ModelError(
            f"A visit every {every:g} gives {count:,.0f} visits, and at most {MOST_VISITS} are "
            "allowed. Raise every=, or lower until=."
        )
    return at.time[:, None] + every * np.arange(int(count + 1e-6) + 1)


def _lay_out(
    at: Landmarks,
    end: np.ndarray,
    visits: np.ndarray,
    thresholds: Sequence[float],
    fixed: Mapping[str, np.ndarray],
    final_exam: bool,
    min_gap: float,
) -> tuple[np.ndarray, list[_Plan]]:
    """The ends of the steps that all schedules share, and each schedule over those steps."""
    start, end = at.time[:, None], np.maximum(end, at.time)[:, None]
    parts = [snap(snap(times, start), end) for times in [visits, *fixed.values(), end]]
    owner = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
    times = np.hstack(parts)
    order = times.argsort(axis=1, kind="stable")
    times, owner = np.take_along_axis(times, order, axis=1), owner[order]
    to_come = at.to_come(times)
    final = (owner == len(parts) - 1) & final_exam & to_come
    # A visit too near a final exam cannot have one of its own.
    room = (times < end) & (end - times >= min_gap - ROUNDING * end) if final_exam else times <= end
    optional, never = (owner == 0) & room, np.zeros(times.shape, bool)
    plans = [_Plan(f"risk >= {100 * t:g}%", t, final, optional) for t in thresholds]
    for k, name in enumerate(fixed, start=1):
        own = (owner == k) & to_come & ((times < end) if final_exam else (times <= end))
        plans.append(_Plan(name, math.nan, own | final, never))
    return np.clip(times, start, end), plans
