"""From the plan of a study, as a cohort with nothing observed yet, to what it observes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.baseline_and_nadir import assay_range
from mcicjm.data.endpoints import end_records, replay
from mcicjm.data.outcomes import event_name
from mcicjm.data.rearranging import with_results
from mcicjm.design import Design
from mcicjm.simulation.event_times import EventTimes
from mcicjm.simulation.readings import Draw
from mcicjm.simulation.schedules import ATTENDED, SUBJECT, Entrants, due
from mcicjm.spec import Threshold


def planned_cohort(
    design: Design,
    entrants: Entrants,
    plans: Mapping[str, pd.DataFrame],
    columns: Mapping[str, str],
    end: np.ndarray,
    horizon: float,
) -> Cohort:
    """A cohort with every planned row, but no readings or results."""
    roles = entrants.roles

    def rows(name: str, until: np.ndarray, blank: Mapping[str, Any]) -> pd.DataFrame | None:
        if name not in plans:
            return None
        plan = plans[name]
        plan = plan[plan[roles.time].to_numpy() <= until[plan[SUBJECT]]]
        plan = plan[plan[ATTENDED]].drop(columns=ATTENDED) if name == "exams" else plan
        ids = entrants.ids(plan[SUBJECT].to_numpy())
        return plan.drop(columns=SUBJECT).assign(**{roles.id: ids}, **blank)

    given = {*entrants.frame.columns, *plans.get("visits", ())}
    absent = [item for item in design.incomplete if item.name not in given]
    baseline = {item.name: np.nan for item in absent if not item.per_visit}
    entrants = dataclasses.replace(entrants, frame=entrants.frame.assign(**baseline))
    blank = [*columns.values(), *(item.name for item in absent if item.per_visit)]
    # A step function shapes the true event times after censoring too.
    stepped = any(factor.paths for factor in design.factors())
    until = np.full(len(end), horizon) if stepped else end
    visits = rows("visits", until, dict.fromkeys(blank, np.nan))
    return entrants.cohort(visits, rows("exams", end, {roles.result: False}), horizon)


def fill_gaps(
    drawn: Draw, cohort: Cohort, columns: Mapping[str, str]
) -> tuple[Cohort, dict[str, np.ndarray]]:
    """The planned cohort with complete covariates, and the baseline ones that had gaps."""
    design, baseline = drawn.design, {}
    if design.incomplete:
        needed = design.needed({name: _due(cohort, name) for name in columns})
    for item in design.incomplete:
        if (values := drawn.fill_covariate(item, cohort, needed)) is not None:
            table = "measurements" if item.per_visit else "subjects"
            cohort = cohort.with_column(table, item.name, values)
            if not item.per_visit:
                baseline[item.name] = values
    return cohort, baseline


def _due(cohort: Cohort, marker: str) -> np.ndarray:
    """The visits at which a marker is scheduled, and which the subject attends."""
    flags = [cohort.column("measurements", name) == 1 for name in (due(marker), ATTENDED)]
    return np.logical_and.reduce(flags)


def follow(
    drawn: Draw,
    planned: Cohort,
    event_times: EventTimes,
    columns: Mapping[str, str],
    end: np.ndarray,
) -> tuple[Cohort, dict[str, np.ndarray]]:
    """The cohort up to its events or to censoring at ``end``, and the true event times."""
    design, rng, count = drawn.design, drawn.rng, len(planned)
    event, hidden = design.hidden_event, design.model.hidden
    levels = {name: rng.standard_exponential(count) for name in design.hazards}
    if hidden is not None:
        levels[hidden] *= rng.random(count) >= drawn.scalar(hidden, "prevalence")
    times = event_times(drawn.parameters, drawn.effects, levels)

    exact = {name: time for name, time in times.items() if name != hidden} | {CENSORED: end}
    candidates = np.array(list(exact.values()))
    exit, status = candidates.min(axis=0), np.array(list(exact), object)[candidates.argmin(axis=0)]
    if event is not None and hidden is not None:
        planned = with_results(planned, drawn.exam_results(planned, times[hidden]))
        subject, time = planned.exam_subject, planned.exam_time
        if event.after_positive != "continue":
            found = planned.exam_positive & (time <= exit[subject])
            np.minimum.at(exit, subject[found], time[found])
            status[subject[found]] = hidden
        # Exams at one time come in no particular order, so all of them are held.
        planned = planned.keeping(exams=time <= exit[subject])
    cohort = planned.with_outcome(exit, status)
    for name, column in columns.items():
        values = drawn.marker(name, column, cohort, _due(cohort, name))
        cohort = cohort.with_column("measurements", column, values)
    return cohort, times


def end_at(
    endpoints: Mapping[str, Threshold], cohort: Cohort, original: Cohort | None = None
) -> Cohort:
    """The cohort with each record cut at the reading that confirms an endpoint.

    If it replicates an ``original``, a baseline or nadir stops at that cohort's assay limits.
    """
    for name, rule in endpoints.items():
        reported = cohort
        if original is not None and rule.reference:
            limits = np.array(assay_range(original, rule.marker))[:, cohort.visit_subject]
            values = np.clip(cohort.readings(rule.marker).lower, *limits)
            reported = cohort.with_column("measurements", rule.marker, values)
        cohort = end_records(cohort, rule, replay(reported, rule), event_name(name), backdate=False)
    return cohort
