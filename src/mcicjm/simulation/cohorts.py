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

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.errors import DataError, ExtrapolationWarning, ModelError, first_few
from mcicjm.fits import design_of, parameter_draws
from mcicjm.simulation import schedules
from mcicjm.simulation.event_times import EventTimes
from mcicjm.simulation.follow_up import end_at, fill_gaps, follow, planned_cohort
from mcicjm.simulation.readings import Draw, as_reported, marker_columns, read_limits
from mcicjm.simulation.schedules import ATTENDED, SUBJECT, Entrants, due
from mcicjm.simulation.survivors import Survivors
from mcicjm.spec.base import is_number
from mcicjm.spec.seeds import generator

type Schedule = ArrayLike | pd.DataFrame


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
        The column of `subjects` with the time of delayed entry. Those who enter after the fit's
        start have the random effects of survivors, unless the model says ``selection=False``.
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

    plans = read_plans(design, visits, exams, columns, entrants)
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

    drawn = Draw.of(design, vectors[draw], len(entrants), rng)
    planned = planned_cohort(design, entrants, plans, columns, end, horizon)
    planned, filled = fill_gaps(drawn, planned, columns)
    drawn = Survivors(design, planned)(drawn)
    seen, times = follow(drawn, planned, EventTimes(design, planned, horizon), columns, end)
    if (readings := seen.measurements) is not None:
        for name, own in assay_limits.items():
            readings[columns[name]] = as_reported(readings[columns[name]], own, seen)
        readings = _without_missed(design, readings, columns)
    entrants = dataclasses.replace(entrants, frame=entrants.frame.assign(**filled))
    cohort = entrants.cohort(readings, seen.exams, seen.exit_time, seen.status)
    cohort = end_at(design.model.endpoints, cohort)
    if len(vectors) > 1 and (longest := cohort.exit_time.max()) > design.clock.end:
        warnings.warn(
            f"Follow-up is simulated up to time {longest:.4g}, but the fit saw none after "
            f"{design.clock.end:.4g}. Past that, splines of time go on as straight lines and a "
            "spline baseline hazard stays level. Censor earlier to avoid this.",
            ExtrapolationWarning,
            stacklevel=2,
        )
    effects = {effect.name: row for effect, row in zip(design.effects, drawn.effects, strict=True)}
    truth = pd.DataFrame(effects | times, index=cohort.ids.rename("id"))
    truth.attrs["draw"] = draw
    return Simulation(cohort, truth)


def _choose(draw: Any, count: int, rng: np.random.Generator) -> int:
    # Drawn in any case, so that naming the draw that a seed chose gives the same cohort.
    chosen = int(rng.random() * count)
    if draw is not None and not (isinstance(draw, Integral) and 0 <= int(draw) < count):
        raise ModelError(f"draw must be a whole number from 0 to {count - 1}, not {draw!r}.")
    return chosen if draw is None else int(draw)


def read_plans(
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


def _without_missed(
    design: Design, readings: pd.DataFrame, columns: Mapping[str, str]
) -> pd.DataFrame:
    """Without the missed visits, except where they give the value of a step function."""
    paths = sorted({name for factor in design.factors() for name in factor.paths} & {*readings})
    keep = readings[ATTENDED] | readings[paths].notna().any(axis=1)
    return readings[keep].drop(columns=[ATTENDED, *map(due, columns)])
