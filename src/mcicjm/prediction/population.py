"""Risks from the origin for subjects with no history: by profile, and averaged over a cohort."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.cohort import require_cohort
from mcicjm.design import Design
from mcicjm.fits import design_of
from mcicjm.prediction.landmarks import Landmarks, Sampling
from mcicjm.prediction.risk import Kind, at_times, risk_question
from mcicjm.results.curves import check_size, curve_table, profile_keys
from mcicjm.results.profiles import Profiles, complete_profiles, profile_cohort, typical_values

POINTS = 21
SAMPLES = 256  # per draw, over the subjects of one curve: its interval must not be their noise


def cumulative_incidence(
    idata: xr.DataTree,
    profile: Profiles = None,
    times: ArrayLike | None = None,
    *,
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
    """Each event's risk from time 0 among subjects of whom only the covariates are known.

    The random effects are averaged over, so the interval reflects the parameters alone.

    Parameters
    ----------
    idata
        A fit.
    profile
        Covariates, as a dict, or several profiles as a dict of lists, a list of dicts or a
        DataFrame. One left out takes its mean in the fitted cohort, or its commonest label.
    times
        By default, a grid over the fitted follow-up.
    over
        A cohort to standardise over: covariates that `profile` leaves out are then each subject's
        own at entry, and the subjects' curves are averaged. Their readings, exams and outcomes
        are not used, and a missing covariate is averaged over its model.
    kind, exams, exam, prob, draws, samples, by_draw, random_seed
        As for ``predict_risk``. Differences between profiles within a draw give contrasts.

    Returns
    -------
    pandas.DataFrame
        The columns event, profile, the covariates, time, risk, lower, upper and kind.
    """
    design, profiles = design_of(idata), complete_profiles(design_of(idata), profile)
    if over is None:
        cohorts = [profile_cohort(design, profiles.iloc[[k]]) for k in range(len(profiles))]
    else:
        require_cohort(over)
        stated = _stated(profile, profiles)
        profiles = profiles.where(stated).loc[:, stated.any()]
        cohorts = [_at_entry(design, over, row.dropna()) for _, row in profiles.iterrows()]
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    least = SAMPLES // len(cohorts[0])
    if samples is None and least * len(sampling.draws) > 2048:
        sampling = dataclasses.replace(sampling, samples=least)

    curves = []
    for cohort in cohorts:
        at = Landmarks.of(idata, cohort, 0)
        times = np.linspace(0, design.clock.end / at.scale, POINTS) if times is None else times
        grid, everyone = at.grid(times, None), np.arange(len(at))
        check_size(grid.shape[1] * len(profiles) * len(design.hazards), len(sampling.draws))
        question, columns = risk_question(at, grid, everyone, kind, exams, exam)
        parts = sampling.run(at, everyone, question, stagger=True)
        total = sum(part.by_draw(at_times(question, part, columns)).sum(axis=2) for part in parts)
        curves.append(np.minimum(total / len(at), 1))
    keys, tables = profile_keys(profiles, grid[0]), []
    for name in design.hazards:
        values = np.vstack([curve[question.events.index(name)] for curve in curves]).T
        tables.append(curve_table({"event": name, **keys}, values, "risk", np.mean, prob, by_draw))
    return pd.concat(tables, ignore_index=True).assign(kind=kind)


def _stated(profile: Any, profiles: pd.DataFrame) -> pd.DataFrame:
    """Which covariates each profile states."""
    listed = profile if isinstance(profile, list | tuple) else [profile] * len(profiles)
    rows = [[row is not None and name in row for name in profiles] for row in listed]
    return pd.DataFrame(rows, profiles.index, profiles.columns, dtype=bool)


def _at_entry(design: Design, cohort: Cohort, profile: pd.Series) -> Cohort:
    """New subjects at time 0, with these subjects' covariates at entry, or else the profile's."""
    id, time = design.id_name, design.time_name
    subjects = pd.DataFrame({id: cohort.ids, time: 0.0})
    used = {name for f in design.factors() for name in [*f.paths, *f.covariates]}
    only_at_visits = {name for f in design.factors() for name in f.visit_only}
    only_at_visits -= {name for f in design.factors() for name in f.paths}
    for name, typical in typical_values(design).items():
        if name in profile:
            subjects[name] = profile[name]
        elif name in only_at_visits or name not in used:
            subjects[name] = typical
        else:
            table, values = cohort.variable(name)
            if table == "measurements":
                early = cohort.visit_time <= cohort.entry_time[cohort.visit_subject]
                values = values[early].groupby(cohort.visit_subject[early]).last()
            subjects[name] = values
    readings = [name for response in design.responses.values() for name in response.variables]
    blank = {name: np.nan for name in readings if name not in subjects}
    roles: dict[str, Any] = {"id": id, "time": time, "unit": cohort.unit}
    roles |= {"status": "no status"} if "status" in subjects else {}
    return Cohort(subjects, subjects[[id, time]].assign(**blank), **roles)
