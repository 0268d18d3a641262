"""Risks for subjects with no history: by profile, and averaged over a cohort."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.additions import with_entry
from mcicjm.data.cohort import require_cohort
from mcicjm.data.tables import as_pandas
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.design.entry import assume_entry
from mcicjm.design.extrapolation import before_start, warn_before_follow_up
from mcicjm.errors import ModelError
from mcicjm.fits import design_of
from mcicjm.prediction.landmarks import Landmarks, Sampling, time_scale
from mcicjm.prediction.risk import Kind, at_times, risk_question
from mcicjm.results.curves import check_size, curve_table, profile_keys, read_times
from mcicjm.results.profiles import (
    Profiles,
    complete_profiles,
    profile_cohort,
    typical_values,
    variables_of,
)
from mcicjm.spec.base import is_number

POINTS = 21
SAMPLES = 256  # per draw, over the subjects of one curve: its interval must not be their noise


def cumulative_incidence(
    idata: xr.DataTree,
    profile: Profiles = None,
    times: ArrayLike | None = None,
    *,
    start: float | None = None,
    over: Cohort | None = None,
    kind: Kind = "first",
    exams: ArrayLike | None = None,
    exam: Mapping[str, Any] | None = None,
    prob: float = 0.95,
    draws: int | None = 200,
    samples: int | None = None,
    by_draw: bool = False,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each event's risk among subjects event-free at a start, of whom only covariates are known.

    The random effects are averaged over, so the interval reflects the parameters alone.

    Parameters
    ----------
    idata
        A fit.
    profile
        Covariates, as a dict, or several profiles as a dict of lists, a list of dicts or a
        DataFrame. One left out takes its mean in the fitted cohort, or its commonest label.
    times
        When to give the risks, on the fit's clock. By default, a grid from `start` to the end of
        the fitted follow-up. A time before `start` has the risk at `start`.
    start
        The time from which the risks count, such as an age. By default, the earliest entry in the
        fit. They are those of subjects who enter then: free of every event, but for a hidden
        one's ``prevalence``.
    over
        A cohort to standardise over: covariates that `profile` leaves out are then each subject's
        own at entry, and the subjects' curves are averaged. Their readings, exams and outcomes
        are not used, and a missing covariate is averaged over its model. All start at `start`,
        whenever they entered. Times are then in this cohort's unit.
    kind, exams, exam, prob, draws, samples, by_draw, random_seed
        As for ``predict_risk``. Differences between profiles within a draw give contrasts.

    Returns
    -------
    pandas.DataFrame
        The columns event, profile, the covariates, time, risk, lower, upper, kind and start.

    Warns
    -----
    ExtrapolationWarning
        For a start or times outside the fitted follow-up.
    """
    design, profiles = design_of(idata), complete_profiles(design_of(idata), profile)
    if over is not None:
        require_cohort(over)
    scale = 1.0 if over is None else time_scale(design, over)
    start, times = incidence_times(design, start, times, scale)
    later = start * scale > design.clock.start
    if design.format == 1 and later and design.random_hazards():
        raise ModelError(
            "A fit of format 1 does not know whether its subjects entered late, which decides who "
            "is still at risk at start=. Fit the model again, or use predict_risk with a landmark."
        )
    if over is None:
        rows = range(len(profiles))
        stated = profiles.notna()
        cohorts = [profile_cohort(design, profiles.iloc[[k]], start=start) for k in rows]
    else:
        stated = _stated(profile, profiles)
        profiles = profiles.where(stated).loc[:, stated.any()]
        cohorts = [_at_entry(design, over, row.dropna(), start) for _, row in profiles.iterrows()]
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    least = SAMPLES // len(cohorts[0])
    if samples is None and least * len(sampling.draws) > 2048:
        sampling = dataclasses.replace(sampling, samples=least)

    curves = []
    for cohort, (_, is_set) in zip(cohorts, stated.iterrows(), strict=True):
        at = Landmarks.of(idata, cohort, start)
        grid, everyone = at.grid(times, None, past=True), np.arange(len(at))
        check_size(grid.shape[1] * len(profiles) * len(design.hazards), len(sampling.draws))
        own, totals = _setting(design, sampling, is_set.index[is_set]), []
        for piece in own.pieces(design, grid.shape[1], len(design.hazards) + 1):
            question, columns = risk_question(at, grid[:, piece], everyone, kind, exams, exam)
            parts = own.run(at, everyone, question, stagger=True)
            totals.append(sum(p.by_draw(at_times(question, p, columns)).sum(axis=2) for p in parts))
        curves.append(np.minimum(np.concatenate(totals, axis=1) / len(at), 1))
    keys, tables = profile_keys(profiles, grid[0]), []
    for name in design.hazards:
        values = np.vstack([curve[question.events.index(name)] for curve in curves]).T
        tables.append(curve_table({"event": name, **keys}, values, "risk", np.mean, prob, by_draw))
    return pd.concat(tables, ignore_index=True).assign(kind=kind, start=start)


def incidence_times(
    design: Design, start: Any, times: ArrayLike | None, scale: float = 1.0
) -> tuple[float, np.ndarray]:
    """The start and the times of a curve of risks, checked. The fit's are ``scale`` times them."""
    first, last = np.divide(design.clock, scale)
    if start is not None and not (is_number(start) and start >= 0):
        raise ModelError(f"start must be one time, 0 or more, not {start!r}.")
    begin = float(first if start is None else start)
    if times is None:
        if begin >= last:
            raise ModelError(
                f"start={begin:g} is not before the end of the fitted follow-up, {last:g}. Give an "
                "earlier start, or times= to extrapolate to."
            )
        return begin, np.linspace(begin, last, POINTS)
    grid = read_times(times)
    early = before_start(design, grid * scale) if start is None else snap(grid, begin) < begin
    if early.all():
        raise ModelError(
            f"Every time is before the start, {begin:g}. times= are on the fit's clock: for the "
            f"risk within {grid[-1]:g} of the start, give times={begin + grid[-1]:.12g}."
        )
    if start is None:
        warn_before_follow_up(design, grid * scale)
    return begin, grid


def _setting(design: Design, sampling: Sampling, names: Collection[str]) -> Sampling:
    """With these covariates set, not observed. They must then not move the random effects.

    They would through their own model's loadings, and through those of any that they predict.
    """
    draws, chosen = sampling.draws.copy(), set(names)
    for name, outcome in design.covariates.items():
        for predictor in outcome.predictors:
            if chosen & {name, *variables_of(predictor.factors())}:
                draws[:, predictor.loading_positions] = 0
    return dataclasses.replace(sampling, draws=draws)


def _stated(profile: Any, profiles: pd.DataFrame) -> pd.DataFrame:
    """Which covariates each profile states."""
    listed = profile if isinstance(profile, list | tuple) else [profile] * len(profiles)
    rows = [[row is not None and name in as_pandas(row) for name in profiles] for row in listed]
    return pd.DataFrame(rows, profiles.index, profiles.columns, dtype=bool)


def _at_entry(design: Design, cohort: Cohort, profile: pd.Series, start: float) -> Cohort:
    """New subjects at ``start``, with these subjects' covariates at entry, or the profile's."""
    id, time, unit = design.id_name, design.time_name, cohort.unit
    subjects = pd.DataFrame({id: cohort.ids, time: start})
    cohort = assume_entry(design, cohort.in_unit(design.unit) if unit and design.unit else cohort)
    used = {name for f in design.factors() for name in [*f.paths, *f.covariates]}
    only_at_visits = {name for f in design.factors() for name in f.visit_only}
    only_at_visits -= {name for f in design.factors() for name in f.paths}
    for name, typical in typical_values(design).items():
        if name in profile:
            subjects[name] = profile[name]
        elif name in only_at_visits or name not in used:
            subjects[name] = typical
        else:
            table, values = cohort.variable(name, design.kinds[name].per_visit)
            if table == "measurements":
                early = cohort.visit_time <= cohort.entry_time[cohort.visit_subject]
                values = values[early].groupby(cohort.visit_subject[early]).last()
            subjects[name] = values
    readings = [name for response in design.responses.values() for name in response.variables]
    blank = {name: np.nan for name in readings if name not in subjects}
    roles: dict[str, Any] = {"id": id, "time": time, "unit": unit, "genuine": cohort.genuine}
    roles |= {"status": "no status"} if "status" in subjects else {}
    return with_entry(Cohort(subjects, subjects[[id, time]].assign(**blank), **roles), start)
