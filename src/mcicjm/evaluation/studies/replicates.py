"""The same study run again: whole records simulated on a cohort's own schedules.

A record that an event ended does not show the visits and exams that would have followed, nor when
it would have been censored. It borrows them from a subject who was still followed then, and so on
if an event ended that record too. For censoring times this is the reverse Kaplan-Meier estimate.
An event that went unwatched before the end of a record goes unrecorded in its replicate too.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mcicjm.data import Cohort, Readings
from mcicjm.data.pauses import NOT_AT_RISK
from mcicjm.data.rearranging import with_rows, with_watches
from mcicjm.design import Design
from mcicjm.design.exams import require_planned_exams
from mcicjm.design.frames import ranks_of, starts_of
from mcicjm.log import logger
from mcicjm.results.profiles import family_columns
from mcicjm.simulation.cohorts import read_plans
from mcicjm.simulation.event_times import EventTimes
from mcicjm.simulation.follow_up import end_at, fill_gaps, follow, planned_cohort
from mcicjm.simulation.readings import Draw, marker_columns
from mcicjm.simulation.schedules import ATTENDED, Entrants
from mcicjm.simulation.survivors import Survivors

# On a cumulative hazard. No check could show less, and finer panels must be built for each draw.
TOLERANCE = 1e-3


def read_markers(design: Design, cohort: Cohort) -> dict[str, Readings]:
    """Each marker's readings by visit, on the scale of its formula's left side."""
    table = design.table(cohort)
    return {n: r.read(design.markers[n].family, table) for n, r in design.responses.items()}


class _Recorded(EventTimes):
    """Event times as they would be recorded: infinite after the end of an event's watch."""

    def __init__(self, times: EventTimes, watches: Mapping[str, np.ndarray]) -> None:
        vars(self).update(vars(times))
        self._watches = watches

    def __call__(
        self, parameters: np.ndarray, effects: np.ndarray, levels: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        times = super().__call__(parameters, effects, levels)
        for name in times.keys() - {self._design.model.hidden}:
            times[name] = np.where(times[name] <= self._watches[name], times[name], np.inf)
        return times


class Replicator:
    """Simulates a conformed cohort's subjects anew. Each call takes a parameter vector.

    ``endings`` lists the statuses that end a simulated record.
    """

    def __init__(self, design: Design, cohort: Cohort) -> None:
        model, event = design.model, design.hidden_event
        if event is not None:
            require_planned_exams(cohort)
        entrants = Entrants.read(design, cohort.assume_watched(), None)
        cohort = cohort.take(entrants.order)
        statuses = np.full(len(cohort), None) if cohort.status is None else cohort.status
        # An endpoint that is nobody's status did not end follow-up in this study.
        self._endpoints = {name: rule for name, rule in model.endpoints.items() if name in statuses}
        goes_on = model.hidden if event and event.after_positive == "continue" else None
        self.endings = [name for name in [*model.events, *self._endpoints] if name != goes_on]
        self._design = design
        self._ended, self._cohort = np.isin(statuses, self.endings), cohort
        self._statuses = statuses
        self._watches = {n: cohort.watched_until(n) for n in [*model.events, *self._endpoints]}

        exams = cohort.exams if event else None
        exams = None if exams is None else exams.drop(columns=cohort.roles.result)
        self._columns = columns = marker_columns(design, set(entrants.frame.columns))
        plans = read_plans(design, _visit_plan(design, cohort), exams, columns, entrants)
        plans = {name: plan.assign(**{ATTENDED: True}) for name, plan in plans.items()}
        self._horizon = horizon = float(cohort.exit_time.max())
        self._plan = planned_cohort(design, entrants, plans, columns, cohort.exit_time, horizon)
        self._event_times = EventTimes(design, self._plan, horizon, TOLERANCE)
        self._survivors: Survivors | None = None
        paths = {NOT_AT_RISK, *(name for factor in design.factors() for name in factor.paths)}
        self._paths = paths & set(self._plan.names("measurements"))

    def __call__(self, vector: np.ndarray, rng: np.random.Generator) -> Cohort:
        design, plan = self._design, self._plan
        stretches, censoring = self._borrow(rng)
        rows, subject = self._extend(plan.exam_subject, plan.exam_time, stretches)
        plan = with_rows(plan, "exams", rows, subject)
        rows, subject = self._extend(plan.visit_subject, plan.visit_time, stretches)
        borrowed = subject != plan.visit_subject[rows]
        plan = with_rows(plan, "measurements", rows, subject)
        # As in a prediction, a step function keeps the subject's own last value.
        for name in self._paths:
            values = plan.column("measurements", name).mask(borrowed)
            plan = plan.with_column("measurements", name, values)
        drawn = Draw.of(design, vector, len(plan), rng)
        filled, _ = fill_gaps(drawn, plan, self._columns)
        times = self._event_times
        if filled is not plan:
            times = EventTimes(design, filled, self._horizon, TOLERANCE)
        if filled is not plan or self._survivors is None:
            self._survivors = Survivors(design, filled)
        drawn = self._survivors(drawn)
        watches = {name: _extend_watch(end, stretches) for name, end in self._watches.items()}
        cohort, _ = follow(drawn, filled, _Recorded(times, watches), self._columns, censoring)
        cohort = with_watches(cohort, watches)
        # What an endpoint cuts from a replicate is no news about the user's data.
        disabled, logger.disabled = logger.disabled, True
        try:
            return end_at(self._endpoints, cohort, self._cohort)
        finally:
            logger.disabled = disabled

    def _borrow(self, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        """The borrowed stretches as (subject, lender, start), and each subject's censoring time."""
        entry, exit = self._cohort.entry_time, self._cohort.exit_time
        # At one time events come first, so those censored then can lend their censoring.
        place = 2 * np.unique(exit, return_inverse=True)[1] + ~self._ended
        order, lender = np.argsort(place, kind="stable"), np.full(len(exit), -1)
        later, delayed = np.searchsorted(place[order], place, "right"), entry.any()
        early = {name: end for name, end in self._watches.items() if (end < exit).any()}
        for subject, share in zip(
            np.flatnonzero(self._ended), rng.random(self._ended.sum()), strict=True
        ):
            followed = order[later[subject] :]
            followed = followed[entry[followed] <= exit[subject]] if delayed else followed
            # An event at the clinic shows that the subject still attended, so its lender must too.
            if (watch := early.get(self._statuses[subject])) is not None:
                followed = followed[watch[followed] >= exit[subject]]
            if len(followed):
                lender[subject] = followed[int(share * len(followed))]
        last, stretches = np.arange(len(exit)), [(order[:0], order[:0], exit[:0])]
        while len(subjects := np.flatnonzero(lender[last] >= 0)):
            stretches.append((subjects, lender[last[subjects]], exit[last[subjects]]))
            last[subjects] = lender[last[subjects]]
        return [np.concatenate(part) for part in zip(*stretches, strict=True)], exit[last]

    def _extend(
        self, owner: np.ndarray, time: np.ndarray, stretches: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A schedule's rows with the borrowed ones added, and the subject of each."""
        cohort, (subjects, lenders, begin) = self._cohort, stretches
        starts = starts_of(owner, len(cohort))
        stretch, rank = ranks_of(np.diff(starts)[lenders])
        rows = starts[lenders[stretch]] + rank
        after = time[rows] > begin[stretch]
        rows = np.r_[np.arange(len(time)), rows[after]]
        subject = np.r_[owner, subjects[stretch[after]]]
        order = np.lexsort((time[rows], subject))
        rows, subject = rows[order], subject[order]

        def gaps(who: np.ndarray, when: np.ndarray) -> np.ndarray:
            first = np.diff(who, prepend=-1) != 0
            return when - np.where(first, cohort.entry_time[who], np.roll(when, 1))

        # A lender's appointment just after the subject's own is the same one, kept a little later.
        gap = gaps(subject, time[rows])
        repeated = (order >= len(time)) & (gap < gaps(owner, time)[rows] / 2)
        appointment = np.cumsum((gap != 0) | (np.diff(subject, prepend=-1) != 0))
        keep = ~np.isin(appointment, appointment[repeated])
        return rows[keep], subject[keep]


def _extend_watch(own: np.ndarray, stretches: list[np.ndarray]) -> np.ndarray:
    """Each subject's end of watch, moved on by the lenders who were watched as it borrowed."""
    (subjects, lenders, begin), end = stretches, own.copy()
    watched = own[lenders] > begin
    np.maximum.at(end, subjects[watched], own[lenders[watched]])
    return end


def _visit_plan(design: Design, cohort: Cohort) -> pd.DataFrame | None:
    """The visits with what changes between them, and a 1 wherever a marker was read."""
    frame, kinds = cohort.measurements, design.kinds
    if frame is None:
        return None
    constant = {name for name, kind in kinds.items() if not kind.per_visit}
    used = {*kinds, *(name for marker in design.markers for name in family_columns(design, marker))}
    used |= {name for response in design.responses.values() for name in response.variables}
    used.add(NOT_AT_RISK)
    varying = [name for name in cohort.names("measurements") if name in used - constant]
    columns = marker_columns(design, constant | set(cohort.names("subjects")))
    due = {
        columns[name]: np.where(readings.observed, 1.0, np.nan)
        for name, readings in read_markers(design, cohort).items()
    }
    plan = frame[[cohort.id_name, cohort.time_name, *varying]].assign(**due)
    return plan if len(plan.columns) > 2 else None
