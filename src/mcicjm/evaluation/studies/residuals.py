"""Residuals of readings and of events, given each subject's fitted random effects.

A joint draw of the parameters and random effects is, under a true model, as good as the truth. So
residuals at a draw have their textbook distribution however informative the drop-out is.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from mcicjm.data import Cohort
from mcicjm.design import Design, make_arrays
from mcicjm.design.hazards import Hazard
from mcicjm.errors import DataError
from mcicjm.fits import design_of
from mcicjm.results import fitted_trajectories
from mcicjm.results.curves import choose
from mcicjm.results.draws import scalars
from mcicjm.results.fitted import FittedDraws
from mcicjm.spec import Family
from mcicjm.spec.seeds import generator

_COMPANIONS = 999  # simulated readings among which each one is ranked
_READINGS_AT_ONCE = 2000
_STEP = 1e-4  # in the log hazard


def marker_residuals(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    marker: str | None = None,
    draws: int | None = 200,
    random_seed: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Each reading's residual from its subject's fitted trajectory.

    Parameters
    ----------
    idata, cohort
        A fit that holds its subjects, and the fitted cohort or some of it.
    marker
        One marker. By default, all.
    draws
        How many posterior draws to use, or None for all.
    random_seed
        Chooses the draw behind the quantile residuals, and breaks ties among discrete or censored
        readings. A real pattern shows under every seed.

    Returns
    -------
    pandas.DataFrame
        The columns id, marker, time, observed (empty beyond an assay limit), fitted (the posterior
        mean of the expected reading) and residual, their difference. Then, at one posterior draw,
        the expected reading ``drawn`` and the ``quantile_residual``. Under a true model those are
        independent standard normals, for every family, and unrelated to time and to ``drawn``.
    """
    from mcicjm.likelihood import Evaluator

    design, rng = design_of(idata), generator(random_seed)
    markers, fitted = choose("marker", marker, design.markers), FittedDraws(idata, draws)
    means = fitted_trajectories(idata, cohort, "visits", marker=marker, draws=draws)
    arrays = make_arrays(design, design.conform(cohort))
    at, evaluator, k = fitted.of(arrays), Evaluator(arrays), rng.integers(len(fitted.vectors))
    gaps = {evaluator.graph.completed[name]: values[k] for name, values in at.completed.items()}
    columns = []
    for name in markers:
        outcome = design.markers[name]
        readings = design.responses[name].read(outcome.family, arrays.table)
        slots = np.flatnonzero(readings.observed)
        frame = arrays.table.slots(slots)
        own = fitted.rows_drawn(arrays, frame)
        own = own[k % len(own)]
        trajectory = evaluator.function([evaluator.trajectory(name, frame)], list(gaps))
        rows = outcome.rows("exact", frame, np.zeros(0), np.zeros(0))
        eta = (trajectory(at.vectors[k], at.effects[k], *gaps.values())[0] + rows.offset)[own]
        p = {t: scalars(design, name, t, at.vectors[k]) for t in outcome.family.parameters(1.0)}
        given = {column: by_row[own] for column, by_row in rows.columns.items()}
        lower, upper = readings.lower[slots[own]], readings.upper[slots[own]]
        shares = _ranks(outcome.family, eta, p, given, lower, upper, rng)
        observed = np.where(lower == upper, lower, np.nan)
        columns.append([observed, outcome.family.mean(eta, p | given), special.ndtri(shares)])
    observed, drawn, quantile = np.hstack(columns)
    return means[["id", "marker", "time"]].assign(
        observed=observed,
        fitted=means["value"],
        residual=observed - means["value"],
        drawn=drawn,
        quantile_residual=quantile,
    )


def _ranks(
    family: Family,
    eta: np.ndarray,
    p: dict[str, Any],
    columns: dict[str, np.ndarray],
    lower: np.ndarray,
    upper: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each reading's place among simulated ones, as a uniform number. Any family can simulate."""
    shares = np.empty(len(eta))
    for rows in np.array_split(np.arange(len(eta)), 1 + len(eta) // _READINGS_AT_ONCE):
        many = rows.repeat(_COMPANIONS)
        given = p | {name: values[many] for name, values in columns.items()}
        others = np.reshape(family.sample(rng, eta[many], given), (len(rows), _COMPANIONS))
        below = (others < lower[rows, None]).sum(axis=1)
        tied = (others <= upper[rows, None]).sum(axis=1) - below
        shares[rows] = (below + rng.random(len(rows)) * (tied + 1)) / (_COMPANIONS + 1)
    return shares


def event_residuals(
    idata: xr.DataTree, cohort: Cohort, *, event: str | None = None, draws: int | None = 200
) -> pd.DataFrame:
    """Each subject's martingale residual for each event: events less cumulative hazard.

    For a hidden event, and for one whose hazard changes at its onset, that is averaged over the
    times of onset that the record leaves open. Under a true model the residuals have mean zero at
    every value of a baseline covariate, whether or not the model includes it.

    Parameters
    ----------
    idata, cohort
        A fit that holds its subjects, and the fitted cohort or some of it.
    event
        One event. By default, all.
    draws
        How many posterior draws to average over, or None for all.

    Returns
    -------
    pandas.DataFrame
        The columns id, event, time (the end of follow-up for that event), status and residual.
    """
    from mcicjm.likelihood import Evaluator

    design, fitted = design_of(idata), FittedDraws(idata, draws)
    events = choose("event", event, design.hazards)
    if getattr(cohort, "status", "") is None:
        raise DataError("Residuals of events need each subject's status. Give it in subjects.")
    cohort = design.conform(cohort)
    arrays = make_arrays(design, cohort)
    at, evaluator = fitted.of(arrays), Evaluator(arrays)
    gaps = [evaluator.graph.completed[name] for name in at.completed]
    log_likelihood = evaluator.function([evaluator.density.of_events()], gaps)
    cases, tables = fitted.rows_drawn(arrays, arrays.table.cases()), []
    for name in events:
        # The residual is the slope of the log-likelihood as the log hazard rises at all times.
        step, total = _STEP * _rise(design, design.hazards[name]), np.zeros(len(cohort))
        for k, (vector, *rest) in enumerate(zip(*at[:2], *at.completed.values(), strict=True)):
            up, down = (log_likelihood(v, *rest)[0] for v in (vector + step, vector - step))
            total += (up - down)[cases[k % len(cases)]]
        end = cohort.exit_time if name == design.model.hidden else cohort.watched_until(name)
        keys = {"id": cohort.ids, "event": name, "time": end, "status": cohort.status}
        tables.append(pd.DataFrame(keys).assign(residual=total / (2 * _STEP * len(at.vectors))))
    return pd.concat(tables, ignore_index=True)


def _rise(design: Design, hazard: Hazard) -> np.ndarray:
    """The change in the parameters that adds one to a log hazard, in every stratum."""
    directions = hazard.baseline.structure(0.0, np.linspace(*design.clock, 200), 1).directions
    weights = np.tile(sum(d.level * d.weights for d in directions), len(hazard.suffixes))
    change = np.zeros(len(design.layout))
    change[hazard.first_weight :][: len(weights)] = weights
    return change
