"""``simulate``: a whole cohort from one draw of a fit."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import CENSORED, Cohort, derive_endpoint
from mcicjm.design import Design
from mcicjm.errors import DataError, ExtrapolationWarning, ModelError, first_few
from mcicjm.fits import design_of, parameter_draws
from mcicjm.simulation import schedules
from mcicjm.simulation.event_times import event_times
from mcicjm.simulation.readings import Draw, as_reported, marker_columns, read_limits
from mcicjm.simulation.schedules import SUBJECT, Entrants, due
from mcicjm.spec.base import is_number
from mcicjm.spec.seeds import generator

type Schedule = ArrayLike | pd.DataFrame
ATTENDED = "\0attended"


class Simulation(NamedTuple):
    """A simulated cohort, and what its records hide.

    Attributes
    ----------
    cohort : Cohort
        What a study would observe.
    truth : pandas.DataFrame
        By id: each random effect, named as in ``"psa:Intercept"``, and each event's time, whether
        or not something else ended follow-up first. It is infinite if the event does not happen
        by the horizon, and the time of entry for an onset that is already there.
    """

    cohort: Cohort
    truth: pd.DataFrame


def simulate(
    idata: xr.DataTree,
    subjects: pd.DataFrame | Cohort,
    *,
    visits: Schedule | Mapping[str, Schedule] | None = None,
    exams: Schedule | None = None,
    censoring: Any = None,
    compliance: float | Mapping[str, float] = 1.0,
    jitter: float | Mapping[str, float] = 0.0,
    limits: Mapping[str, Mapping[str, Any]] | None = None,
    entry_time: str | None = None,
    horizon: float | None = None,
    draw: int | None = None,
    random_seed: int | np.random.Generator | None = None,
) -> Simulation:
    """Simulate new subjects with given covariates, from one draw of a fit's parameters.

    Follow-up ends at the first of censoring, an exact event, the reading that confirms an endpoint,
    and a positive exam (unless the model says ``after_positive="continue"``). All times count from
    time 0, in the fit's unit.

    Parameters
    ----------
    idata
        A fit. ``JointModel.at`` makes one from chosen parameters.
    subjects
        The baseline covariates. Without an id column, subjects are numbered from 1. Any end of
        follow-up and status are replaced. Gaps in a covariate that the fit models are filled
        with draws from that model.
    visits
        The times of the readings: a list for everyone, a DataFrame with a time column, or a dict
        with one of these for each marker. With an id column, a DataFrame gives each subject's own
        visits. Its other columns are covariates, trials or limits; if it has a marker's column,
        that marker is read only where the column is not empty.
    exams
        The times of the examinations, as a list or a DataFrame. A DataFrame can give their kinds.
    censoring
        When follow-up ends at the latest: a time, a column of `subjects`, an array in the order
        of `subjects`, or a distribution such as ``scipy.stats.uniform(0, 10)``. By default, at
        each subject's last scheduled visit or exam.
    compliance, jitter
        The chance that an appointment after entry is kept, and the SD of a normal error in its
        time. Each is a number, or a dict with the keys ``"visits"`` and ``"exams"``.
    limits
        Assay limits, as in ``{"psa": {"lower": 0.05}}``. Readings beyond them become ``"<0.05"``.
    entry_time
        The column of `subjects` with the time of delayed entry.
    horizon
        How far to follow the true event times. By default, to the latest censoring time.
    draw
        Which posterior draw to use, counted through the chains from 0. By default a random one.
    random_seed
        The same seed gives the same cohort.

    Returns
    -------
    Simulation
        The pair ``(cohort, truth)``. ``truth.attrs["draw"]`` is the draw that was used.

    Examples
    --------
    >>> cohort, truth = simulate(
    ...     idata, subjects, visits=np.arange(0, 10, 0.5), exams=[1, 2, 4, 6, 8], censoring=10
    ... )  # doctest: +SKIP
    """
    design, rng = design_of(idata), generator(random_seed)
    vectors = parameter_draws(idata).reshape(-1, len(design.layout))
    draw = _choose(draw, len(vectors), rng)
    entrants = Entrants.read(design, subjects, entry_time)
    columns = marker_columns(design, set(entrants.frame.columns))
    assay_limits = read_limits(design, limits, columns)
    hidden = design.model.hidden

    plans = _read_plans(design, visits, exams, columns, entrants)
    kept = schedules.per_schedule("compliance", compliance, 1.0, most=1.0)
    errors = schedules.per_schedule("jitter", jitter, 0.0, most=np.inf)
    for name, plan in plans.items():
        plan, attended = schedules.attend(plan, entrants, errors[name], kept[name], rng)
        plans[name] = plan.assign(**{ATTENDED: attended})
    end = schedules.censoring_times(censoring, entrants, list(plans.values()), rng)
    if horizon is not None and not (is_number(horizon) and end.max() <= horizon < np.inf):
        raise ModelError(
            f"horizon must be a time no earlier than the last censoring, {end.max():g}."
        )
    horizon = float(end.max() if horizon is None else horizon)

    noise = rng.standard_normal((len(design.effects), len(entrants)))
    drawn = Draw(design, vectors[draw], design.covariance_factor(vectors[draw]) @ noise, rng)
    entrants, planned = _planned_cohort(drawn, entrants, plans, columns, end, horizon)
    levels = {name: rng.standard_exponential(len(entrants)) for name in design.hazards}
    if hidden is not None:
        levels[hidden] *= rng.random(len(entrants)) >= drawn.scalar(hidden, "prevalence")
    times = event_times(design, planned, drawn.parameters, drawn.effects, levels, horizon)

    exit, status, results = _follow_up(drawn, planned, times, end)
    readings = None
    if "visits" in plans:
        seen = planned.with_outcome(exit, None)
        readings = _readings(drawn, seen, columns)
        for name, own in assay_limits.items():
            readings[columns[name]] = as_reported(readings[columns[name]], own, seen)
        readings = _without_missed(design, readings, columns)
    cohort = entrants.cohort(readings, results, exit, status)
    for name, rule in design.model.endpoints.items():
        cohort = derive_endpoint(cohort, rule, name, backdate=False)
    if len(vectors) > 1 and (longest := cohort.exit_time.max()) > design.horizon:
        warnings.warn(
            f"Follow-up is simulated up to time {longest:.4g}, but the fit saw none after "
            f"{design.horizon:.4g}. Past that, splines of time go on as straight lines and a "
            "spline baseline hazard stays level. Censor earlier to avoid this.",
            ExtrapolationWarning,
            stacklevel=2,
        )
    effects = {effect.name: row for effect, row in zip(design.effects, drawn.effects, strict=True)}
    truth = pd.DataFrame(effects | times, index=cohort.ids.rename(cohort.id_name))
    truth.attrs["draw"] = draw
    return Simulation(cohort, truth)


def _choose(draw: Any, count: int, rng: np.random.Generator) -> int:
    # Drawn in any case, so that naming the draw that a seed chose gives the same cohort.
    chosen = int(rng.random() * count)
    if draw is not None and not (isinstance(draw, Integral) and 0 <= int(draw) < count):
        raise ModelError(f"draw must be a whole number from 0 to {count - 1}, not {draw!r}.")
    return chosen if draw is None else int(draw)


def _read_plans(
    design: Design, visits: Any, exams: Any, columns: Mapping[str, str], entrants: Entrants
) -> dict[str, pd.DataFrame]:
    """The schedules that were given, as tables."""
    hidden, plans = design.model.hidden, {}
    if visits is not None:
        plans["visits"] = schedules.read_visits(visits, columns, entrants)
    elif columns:
        raise ModelError("The model has markers: give their times as visits=, or [] for none.")
    if exams is None:
        if hidden is not None:
            raise ModelError(f"Only exams find {hidden!r}: give their times as exams=, or [].")
        return plans
    if hidden is None:
        raise ModelError("The model has no HiddenEvent for exams to find. Leave out exams=.")
    plan = plans["exams"] = schedules.read_schedule("exams", exams, entrants)
    subject = plan[SUBJECT].to_numpy()
    if (early := plan[entrants.roles.time].to_numpy() < entrants.entry[subject]).any():
        raise DataError(
            f"exams has times before entry for id {first_few(entrants.ids(subject[early]))}. "
            "The model says nothing of them: remove those rows."
        )
    return plans


def _planned_cohort(
    drawn: Draw,
    entrants: Entrants,
    plans: Mapping[str, pd.DataFrame],
    columns: Mapping[str, str],
    end: np.ndarray,
    horizon: float,
) -> tuple[Entrants, Cohort]:
    """A cohort with every planned row and complete covariates, but no readings or results."""
    design, roles = drawn.design, entrants.roles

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
    cohort = entrants.cohort(visits, rows("exams", end, {roles.result: False}), horizon)

    if design.incomplete:
        needed = design.needed({name: _due(cohort, name) for name in columns})
    for item in design.incomplete:
        if (values := drawn.fill_covariate(item, cohort, needed)) is not None:
            table = "measurements" if item.per_visit else "subjects"
            cohort = cohort.with_column(table, item.name, values)
            if not item.per_visit:
                frame = entrants.frame.assign(**{item.name: values})
                entrants = dataclasses.replace(entrants, frame=frame)
    return entrants, cohort


def _due(cohort: Cohort, marker: str) -> np.ndarray:
    """The visits at which a marker is scheduled, and which the subject attends."""
    flags = [cohort.column("measurements", name) == 1 for name in (due(marker), ATTENDED)]
    return np.logical_and.reduce(flags)


def _follow_up(
    drawn: Draw, planned: Cohort, times: Mapping[str, np.ndarray], end: np.ndarray
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame | None]:
    """When and how each subject's follow-up ends, and the exams up to then."""
    event, hidden = drawn.design.hidden_event, drawn.design.model.hidden
    exact = {name: time for name, time in times.items() if name != hidden} | {CENSORED: end}
    candidates = np.array(list(exact.values()))
    exit, status = candidates.min(axis=0), np.array(list(exact), object)[candidates.argmin(axis=0)]
    exams = planned.exams
    if event is None or hidden is None or exams is None:
        return exit, status, None
    subject, positive = planned.exam_subject, drawn.exam_results(planned, times[hidden])
    # Exams at one time come in no particular order, so all of them are held.
    held = planned.exam_time <= exit[subject]
    if event.after_positive != "continue":
        found = held & positive
        np.minimum.at(exit, subject[found], planned.exam_time[found])
        status[subject[found]] = hidden
        held = planned.exam_time <= exit[subject]
    exams[exams.columns[2]] = positive
    return exit, status, exams[held]


def _readings(drawn: Draw, cohort: Cohort, columns: Mapping[str, str]) -> pd.DataFrame:
    for name, column in columns.items():
        values = drawn.marker(name, column, cohort, _due(cohort, name))
        cohort = cohort.with_column("measurements", column, values)
    return cohort.measurements


def _without_missed(
    design: Design, readings: pd.DataFrame, columns: Mapping[str, str]
) -> pd.DataFrame:
    """Without the missed visits, except where they give the value of a step function."""
    paths = sorted({name for factor in design.factors() for name in factor.paths} & {*readings})
    keep = readings[ATTENDED] | readings[paths].notna().any(axis=1)
    return readings[keep].drop(columns=[ATTENDED, *map(due, columns)])
