"""The same study run again: whole records simulated on a cohort's own schedules.

A record that an event ended does not show the visits and exams that would have followed, nor when
it would have been censored. It borrows them from a subject who was still followed then, and so on
if an event ended that record too. For censoring times this is the reverse Kaplan-Meier estimate.
"""

from __future__ import annotations

import copy
import dataclasses

import numpy as np
import pandas as pd

from mcicjm.data import Cohort, Readings
from mcicjm.design import Design
from mcicjm.design.frames import ranks_of, starts_of
from mcicjm.fits.format import make_fit
from mcicjm.results.profiles import family_columns
from mcicjm.simulation import simulate
from mcicjm.simulation.readings import marker_columns


def read_markers(design: Design, cohort: Cohort) -> dict[str, Readings]:
    """Each marker's readings by visit, on the scale of its formula's left side."""
    table = design.table(cohort)
    return {n: r.read(design.markers[n].family, table) for n, r in design.responses.items()}


class Replicator:
    """Simulates a conformed cohort's subjects anew, from any of these parameter vectors.

    ``endings`` lists the statuses that end a simulated record.
    """

    def __init__(self, design: Design, vectors: np.ndarray, cohort: Cohort) -> None:
        model, event = design.model, design.hidden_event
        statuses = np.full(len(cohort), None) if cohort.status is None else cohort.status
        # An endpoint that is nobody's status did not end follow-up in this study.
        endpoints = {name: rule for name, rule in model.endpoints.items() if name in statuses}
        goes_on = model.hidden if event and event.after_positive == "continue" else None
        self.endings = [name for name in [*model.events, *endpoints] if name != goes_on]
        self._ended, self._cohort = np.isin(statuses, self.endings), cohort
        design = copy.copy(design)
        design.model = dataclasses.replace(model, endpoints=endpoints)
        self._fit = make_fit(design, vectors[None])
        self._visits = _visit_plan(design, cohort)
        self._exams = cohort.exams if event else None
        if self._exams is not None:
            self._exams = self._exams.drop(columns=self._exams.columns[2])
        self._paths = {name for factor in design.factors() for name in factor.paths}

    def __call__(self, draw: int, rng: np.random.Generator) -> Cohort:
        cohort = self._cohort
        stretches, censoring = self._borrow(rng)
        plans = {}
        if self._visits is not None:
            visits = self._extend(self._visits, cohort.visit_subject, cohort.visit_time, stretches)
            # As in a prediction, a step function keeps the subject's own last value.
            for name in self._paths & set(visits.columns):
                visits[name] = visits[name].mask(visits.index >= len(self._visits))
            plans["visits"] = visits
        if self._exams is not None:
            plans["exams"] = self._extend(
                self._exams, cohort.exam_subject, cohort.exam_time, stretches
            )
        return simulate(
            self._fit, cohort, **plans, censoring=censoring, draw=draw, random_seed=rng
        ).cohort

    def _borrow(self, rng: np.random.Generator) -> tuple[list[np.ndarray], np.ndarray]:
        """The borrowed stretches as (subject, lender, start), and each subject's censoring time."""
        entry, exit = self._cohort.entry_time, self._cohort.exit_time
        # At one time events come first, so those censored then can lend their censoring.
        place = 2 * np.unique(exit, return_inverse=True)[1] + ~self._ended
        order, lender = np.argsort(place, kind="stable"), np.full(len(exit), -1)
        later, delayed = np.searchsorted(place[order], place, "right"), entry.any()
        for subject, share in zip(
            np.flatnonzero(self._ended), rng.random(self._ended.sum()), strict=True
        ):
            followed = order[later[subject] :]
            followed = followed[entry[followed] <= exit[subject]] if delayed else followed
            if len(followed):
                lender[subject] = followed[int(share * len(followed))]
        last, stretches = np.arange(len(exit)), [(order[:0], order[:0], exit[:0])]
        while len(subjects := np.flatnonzero(lender[last] >= 0)):
            stretches.append((subjects, lender[last[subjects]], exit[last[subjects]]))
            last[subjects] = lender[last[subjects]]
        return [np.concatenate(part) for part in zip(*stretches, strict=True)], exit[last]

    def _extend(
        self, plan: pd.DataFrame, owner: np.ndarray, time: np.ndarray, stretches: list[np.ndarray]
    ) -> pd.DataFrame:
        """A schedule with the borrowed rows added. Their index continues that of the own rows."""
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
        extended = plan.iloc[rows[keep]].set_axis(order[keep])
        return extended.assign(**{cohort.id_name: cohort.ids.array[subject[keep]]})


def _visit_plan(design: Design, cohort: Cohort) -> pd.DataFrame | None:
    """The visits with what changes between them, and a 1 wherever a marker was read."""
    frame, kinds = cohort.measurements, design.kinds
    if frame is None:
        return None
    constant = {name for name, kind in kinds.items() if not kind.per_visit}
    used = {*kinds, *(name for marker in design.markers for name in family_columns(design, marker))}
    used |= {name for response in design.responses.values() for name in response.variables}
    varying = [name for name in cohort.names("measurements") if name in used - constant]
    columns = marker_columns(design, constant | set(cohort.names("subjects")))
    due = {
        columns[name]: np.where(readings.observed, 1.0, np.nan)
        for name, readings in read_markers(design, cohort).items()
    }
    plan = frame[[cohort.id_name, cohort.time_name, *varying]].assign(**due)
    return plan if len(plan.columns) > 2 else None
