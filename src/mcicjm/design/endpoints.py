"""Threshold endpoints in a model: checking declared ones, and finding undeclared ones.

An endpoint that a rule derives from a marker's readings adds nothing to their likelihood. Giving
it a hazard counts those readings twice.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mcicjm.data import Cohort, Readings
from mcicjm.data.endpoints import counting_rows, oriented, replay, within
from mcicjm.errors import DataWarning, ModelError, Problems, first_few
from mcicjm.spec import Threshold
from mcicjm.spec.rules import DIRECTIONS

if TYPE_CHECKING:
    from mcicjm.design.model import Design

LONGEST_RUN = 3
ENOUGH_TO_REFUSE = 10  # events, and stretches of readings without one
ENOUGH_TO_WARN = 5
NEARLY = 0.1  # subjects who disagree with a rule, per event
SAME_DATE = 0.1  # how late an event may be recorded, as a share of the usual gap between readings


def check_endpoint(name: str, rule: Threshold, cohort: Cohort, problems: Problems) -> None:
    """Refuse statuses that the rule does not give, and records cut before confirmation."""
    labelled = np.asarray(cohort.status == name)
    if not labelled.any():
        return  # The endpoint did not end follow-up, and whole records are as valid.
    runs = replay(cohort, rule)
    unconfirmed = labelled & ~runs.met
    backdated = unconfirmed & (runs.length > 0)
    cases = [
        (
            backdated,
            f"has the status {name!r}, but follow-up ends before the reading that confirms it. "
            "Records cut at a backdated time lose readings selected for their value, and the time "
            "in which the subject was known to be free of other events. Whatever the dating, end "
            "follow-up at confirmation and keep unfinished runs, as "
            "derive_endpoint(..., backdate=False) does.",
        ),
        (
            unconfirmed & ~backdated,
            f"has the status {name!r}, but no readings that meet {rule}. Correct the rule or the "
            "status; an event that has other causes too needs a status and an Event of its own.",
        ),
        (
            np.where(labelled, runs.latest, cohort.exit_time) > runs.confirmed,
            f"met {rule} earlier than its status and end of follow-up say. Correct the rule, or "
            f"let derive_endpoint(..., backdate=False) derive {name!r}.",
        ),
    ]
    for subjects, problem in cases:
        if subjects.any():
            problems.add(f"In subjects, id {first_few(cohort.ids[subjects])} {problem}")


@dataclass(frozen=True)
class Match:
    """A rule that nearly or wholly reproduces an event, as any threshold in ``span`` does."""

    rule: Threshold
    span: tuple[float, float]
    events: int
    disagreements: int
    on_the_dates: bool

    @property
    def is_exact(self) -> bool:
        return not self.disagreements and self.on_the_dates and self.events >= ENOUGH_TO_REFUSE


def guard(design: Design, cohort: Cohort) -> None:
    """Refuse each event that a rule on a marker reproduces, and warn if one nearly does."""
    model, problems, series = design.model, Problems(), dict(_series(design, cohort))
    for name, derived in cohort.rules.items():
        # A model of the markers alone ignores the status, but is still biased by backdating.
        if not model.events and not model.endpoints and derived.marker in series:
            check_endpoint(name, derived, cohort, problems)
    for name, event in model.events.items():
        if event.distinct:
            continue
        declared = {label.casefold(): rule for label, rule in cohort.rules.items()}
        if (rule := declared.get(name.casefold())) and rule.marker in series:
            problems.add(
                f"The event {name!r} was derived by {rule}. {_advice(name, rule)}", ModelError
            )
            continue
        times, seen_until = _event_times(cohort, name, hidden=name == model.hidden)
        found = [
            match
            for column, readings in series.items()
            for match in matches(cohort, column, readings, times, seen_until, name == model.hidden)
        ]
        if not found:
            continue
        best = min(found, key=lambda match: (not match.is_exact, match.disagreements))
        rule = best.rule
        if best.is_exact:
            problems.add(
                f"All {best.events} cases of the event {name!r}, and no others, are reproduced by "
                f"{rule}, or any threshold between {best.span[0]:.6g} and {best.span[1]:.6g}. "
                + _advice(name, rule),
                ModelError,
            )
        else:
            warnings.warn(
                f"The event {name!r} ({best.events} cases) agrees with {rule} for all but "
                f"{best.disagreements} of {len(cohort)} subjects"
                f"{'' if best.on_the_dates else ', apart from its dates'}. Check how it was "
                f"defined. {_advice(name, rule)}",
                DataWarning,
                stacklevel=4,
            )
    problems.raise_any()


def _advice(name: str, rule: Threshold) -> str:
    return (
        "A hazard for an endpoint that the readings define counts them twice, and its hazard "
        f"ratio only restates the rule. Move it from events= to endpoints={{{name!r}: "
        "Threshold(...)}, which fits the marker and keeps the other events' hazards. If it is "
        f"not defined from {rule.marker!r}, declare the event with distinct=True."
    )


def _series(design: Design, cohort: Cohort) -> Iterator[tuple[str, Readings]]:
    """The markers' readings: as reported where they are one column of numbers."""
    table = design.table(cohort)
    for name, response in design.responses.items():
        family = design.markers[name].family
        if not response.is_given(table):
            continue
        if len(response.variables) == 1 and family.labels() is None and not response.compares:
            yield response.variables[0], cohort.readings(response.variables[0])
        else:
            yield response.column or response.factor.code, response.read(family, table)


def _event_times(cohort: Cohort, name: str, hidden: bool) -> tuple[np.ndarray, np.ndarray]:
    """When each subject had the event (or NaN), and until when its absence is known."""
    if not hidden:
        return np.where(cohort.status == name, cohort.exit_time, np.nan), cohort.exit_time
    found, last = np.full(len(cohort), np.nan), np.full(len(cohort), -np.inf)
    positive = cohort.exam_positive
    np.fmin.at(found, cohort.exam_subject[positive], cohort.exam_time[positive])
    np.maximum.at(last, cohort.exam_subject, cohort.exam_time)
    return found, np.fmin(found, last)


def matches(
    cohort: Cohort,
    column: str,
    readings: Readings,
    times: np.ndarray,
    seen_until: np.ndarray,
    hidden: bool,
) -> Iterator[Match]:
    """The rules on one marker that come close to giving these event times, simplest first.

    A stretch of readings meets every threshold up to its minimum. So a subject agrees with the
    thresholds above its highest stretch without an event, up to the stretch at its event.
    """
    n, cases = len(cohort), np.flatnonzero(~np.isnan(times))
    rows = counting_rows(cohort, readings)
    rows = rows[cohort.visit_time[rows] <= seen_until[cohort.visit_subject[rows]]]
    subject, time = cohort.visit_subject[rows], cohort.visit_time[rows]
    gap = np.where(np.diff(subject, prepend=-1) == 0, np.diff(time, prepend=0), np.nan)
    if len(cases) < ENOUGH_TO_WARN or np.isnan(gap).all():
        return
    usual = float(np.nanmedian(gap))
    starts = np.flatnonzero(np.isnan(gap))
    # The reading at, or last before, each event.
    at = np.append(starts[1:], len(rows)) - 1
    at = at[~np.isnan(times[subject[at]])]
    if len(at) < (1 - NEARLY) * len(cases):
        return
    on_date = times[subject[at]] - time[at] <= SAME_DATE * usual

    for windowed, length, backdated, direction in itertools.product(
        (False, True), range(1, LONGEST_RUN + 1), (False, True), DIRECTIONS
    ):
        if (length == 1 and (windowed or backdated)) or (backdated and on_date.mean() < 1 - NEARLY):
            continue
        window = None
        if windowed:
            # Backdating cuts the runs away, so they cannot show how long a gap was allowed.
            inside = gap[np.maximum(at[:, None] - np.arange(length - 1), 0)]
            window = (
                1.25 * usual if backdated else float(np.fmax.reduce(inside, None, initial=usual))
            )
        linked = within(gap, window)
        value = oriented(readings, direction).lower[rows]
        least, whole = value, np.ones(len(rows), bool)
        for _ in range(length - 1):
            least, whole = np.minimum(value, np.roll(least, 1)), linked & np.roll(whole, 1)
        least = np.where(whole, least, -np.inf)
        if whole.sum() - whole[at].sum() < ENOUGH_TO_REFUSE:
            continue
        high = np.full(n, np.inf)
        high[cases] = -np.inf
        if backdated:
            # All that is left of the run is its first reading, and that the one before failed.
            high[subject[at]] = np.where(on_date, value[at], -np.inf)
            least[at] = np.where(linked[at], value[at - 1], -np.inf)
        else:
            high[subject[at]], least[at] = least[at], -np.inf
        low = np.full(n, -np.inf)
        low[subject[starts]] = np.maximum.reduceat(least, starts)
        agreeing, above, up_to = _best_thresholds(low, high)
        if n - agreeing <= NEARLY * len(cases) * (len(cases) >= ENOUGH_TO_REFUSE):
            sign = 1 if direction == "above" else -1
            rule = Threshold(
                column,
                sign * _roundest(above, up_to) + 0.0,
                dating="interval"
                if hidden and (backdated or length == 1)
                else "first"
                if backdated
                else "confirmation",
                direction=direction,
                consecutive=length,
                window=window,
            )
            span = (above, up_to) if sign > 0 else (-up_to, -above)
            yield Match(rule, span, len(cases), n - agreeing, bool(on_date.all()))


def _best_thresholds(low: np.ndarray, high: np.ndarray) -> tuple[int, float, float]:
    """The most intervals (low, high] that share a finite point, and what they share."""
    low, high = np.sort(low[low < high]), np.sort(high[low < high])
    candidates = high[np.isfinite(high)]
    if not len(candidates):
        return 0, -np.inf, np.inf
    opened = np.searchsorted(low, candidates)
    count = opened - np.searchsorted(high, candidates)
    best = count.argmax()
    return int(count[best]), float(low[opened[best] - 1]), float(candidates[best])


def _roundest(above: float, up_to: float) -> float:
    """The number in (above, up_to] with the fewest digits."""
    if above < 0 <= up_to:
        return 0.0
    if math.isfinite(above):
        for digits in range(-math.ceil(math.log10(max(abs(above), abs(up_to)))), 16):
            for value in (round(up_to, digits), round((above + up_to) / 2, digits)):
                if above < value <= up_to:
                    return value
    return up_to
