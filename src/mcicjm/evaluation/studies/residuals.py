"""Residuals of readings and of events, given each subject's random effects.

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
from mcicjm.design import make_arrays
from mcicjm.design.variants import baseline_moves
from mcicjm.errors import DataError
from mcicjm.fits import design_of
from mcicjm.results.curves import choose
from mcicjm.results.draws import scalars
from mcicjm.results.sampled import draws_for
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
        A fit, and the fitted cohort or any other. Subjects whom the fit does not hold have their
        random effects drawn given their whole records.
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
    markers, cohort = choose("marker", marker, design.markers), design.conform(cohort)
    arrays = make_arrays(design, cohort, selection=False)
    fitted = draws_for(idata, cohort, draws, rng)
    at, evaluator, k = fitted.of(arrays), Evaluator(arrays), rng.integers(len(fitted.vectors))
    gaps, tables = [evaluator.graph.completed[name] for name in at.completed], []
    for name in markers:
        outcome, family = design.markers[name], design.markers[name].family
        readings = design.responses[name].read(family, arrays.table)
        slots = np.flatnonzero(readings.observed)
        frame = arrays.table.slots(slots)
        drawn, mean = fitted.rows_drawn(arrays, frame), 0.0
        trajectory = evaluator.function([evaluator.trajectory(name, frame)], gaps)
        rows = outcome.rows("exact", frame, np.zeros(0), np.zeros(0))
        # The draw behind the quantile residuals comes last, so that its values are left at hand.
        for j in np.roll(np.arange(len(at.vectors)), -k - 1):
            own, filled = drawn[j % len(drawn)], (values[j] for values in at.completed.values())
            eta = (trajectory(at.vectors[j], at.effects[j], *filled)[0] + rows.offset)[own]
            p = {
                term: scalars(design, name, term, at.vectors[j]) for term in family.parameters(1.0)
            }
            given = {column: by_row[own] for column, by_row in rows.columns.items()}
            expected = family.mean(eta, p | given)
            mean = mean + expected / len(at.vectors)
        lower, upper = readings.lower[slots[own]], readings.upper[slots[own]]
        observed = np.where(lower == upper, lower, np.nan)
        columns = {
            "id": cohort.ids[arrays.table.subject[frame.case[own]]],
            "marker": name,
            "time": np.asarray(frame.time)[own],
            "observed": observed,
            "fitted": mean,
            "residual": observed - mean,
            "drawn": expected,
            "quantile_residual": special.ndtri(_ranks(family, eta, p, given, lower, upper, rng)),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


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
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    event: str | None = None,
    draws: int | None = 200,
    random_seed: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Each subject's martingale residual for each event: events less cumulative hazard.

    For a hidden event, and for one whose hazard changes at its onset, that is averaged over the
    times of onset that the record leaves open. Under a true model the residuals have mean zero at
    every value of a baseline covariate, whether or not the model includes it.

    Parameters
    ----------
    idata, cohort
        A fit, and the fitted cohort or any other, as for ``marker_residuals``.
    event
        One event. By default, all.
    draws
        How many posterior draws to average over, or None for all.
    random_seed
        Sets the random effects of subjects whom the fit does not hold.

    Returns
    -------
    pandas.DataFrame
        The columns id, event, time (the end of follow-up for that event), status and residual.
    """
    from mcicjm.likelihood import Evaluator

    design, rng = design_of(idata), generator(random_seed)
    events = choose("event", event, design.hazards)
    if getattr(cohort, "status", "") is None:
        raise DataError("Residuals of events need each subject's status. Give it in subjects.")
    cohort = design.conform(cohort)
    arrays = make_arrays(design, cohort, selection=False)
    fitted = draws_for(idata, cohort, draws, rng)
    at, evaluator = fitted.of(arrays), Evaluator(arrays)
    gaps = [evaluator.graph.completed[name] for name in at.completed]
    log_likelihood = evaluator.function([evaluator.density.of_events()], gaps)
    cases, tables = fitted.rows_drawn(arrays, arrays.table.cases()), []
    for name in events:
        # The residual is the slope of the log-likelihood as the log hazard rises at all times.
        step = _STEP * baseline_moves(design, design.hazards[name])[0].sum(axis=0)
        total = np.zeros(len(cohort))
        for k, (vector, *rest) in enumerate(zip(*at[:2], *at.completed.values(), strict=True)):
            up, down = (log_likelihood(v, *rest)[0] for v in (vector + step, vector - step))
            total += (up - down)[cases[k % len(cases)]]
        end = cohort.exit_time if name == design.model.hidden else cohort.watched_until(name)
        keys = {"id": cohort.ids, "event": name, "time": end, "status": cohort.status}
        tables.append(pd.DataFrame(keys).assign(residual=total / (2 * _STEP * len(at.vectors))))
    return pd.concat(tables, ignore_index=True)
