"""Markers' trajectories: at zero random effects, and those of the fitted subjects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.design import Arrays, Design, make_arrays
from mcicjm.design.frames import Frame
from mcicjm.errors import ModelError
from mcicjm.fits import design_of
from mcicjm.fits.totals import check_by_totals
from mcicjm.results.curves import check_size, choose, curve_table, marker_times, profile_keys
from mcicjm.results.draws import pick_draws
from mcicjm.results.fitted import Fitted, FittedDraws
from mcicjm.results.profiles import (
    Profiles,
    complete_profiles,
    family_columns,
    profile_cohort,
    variables_of,
)
from mcicjm.results.scales import Scale, check_scale, original_column, undo

_POINTS_PER_SUBJECT = 41
_NUMBERS_AT_ONCE = 1e7


def mean_trajectory(
    idata: xr.DataTree,
    profile: Profiles = None,
    times: ArrayLike | None = None,
    *,
    marker: str | None = None,
    scale: Scale = "mean",
    prob: float = 0.95,
    draws: int | None = 1000,
    by_draw: bool = False,
) -> pd.DataFrame:
    """Each marker's trajectory for a subject with stated covariates and zero random effects.

    On the link scale that is also the average over such subjects, had none of them left the
    study. It is not the average of those who remain. Nor, where the link is not the identity, is
    ``scale="mean"`` an average over subjects: it is the median subject's expected reading.

    Parameters
    ----------
    idata
        A fit.
    profile
        Covariates, as a dict, or several profiles as a dict of lists, a list of dicts or a
        DataFrame. One left out takes its mean in the fitted cohort, or its commonest label.
    times
        By default, a grid from each marker's first fitted reading to its last.
    marker
        One marker. By default, all.
    scale
        ``"mean"``: the expected value of the formula's left side, with the offset, such as a
        probability, or a logarithm for ``log(bili)``. ``"original"``: with that transform undone.
        ``"link"``: what ``value()`` passes to a hazard, without any offset.
    prob
        The probability inside the pointwise equal-tailed interval.
    draws
        How many posterior draws to use, or None for all.
    by_draw
        Whether to give a row per ``draw`` in place of the interval.

    Returns
    -------
    pandas.DataFrame
        The columns marker, profile, the covariates used, time, value, lower and upper. The value
        is the posterior mean, or the median where a transform is undone.

    Warns
    -----
    ExtrapolationWarning
        For times outside a marker's fitted readings, or past the fitted follow-up.
    """
    design, vectors = design_of(idata), pick_draws(idata, draws)
    markers, profiles = _markers(design, marker, scale), complete_profiles(design, profile)
    grids = marker_times(design, markers, times)
    every = np.unique(np.concatenate(list(grids.values())))
    check_size(sum(map(len, grids.values())) * len(profiles), max(len(vectors), 200))
    arrays = make_arrays(design, design.conform(profile_cohort(design, profiles, every)))
    frames = {
        name: arrays.table.slots(np.flatnonzero(np.isin(arrays.table.cohort.visit_time, grid)))
        for name, grid in grids.items()
    }
    effects = np.zeros((len(vectors), len(design.effects), len(profiles)))
    curves = _evaluate(arrays, frames, Fitted(vectors, effects, {}), scale)
    used = variables_of(factor for name in markers for factor in design.marker_factors(name))
    used += [column for name in markers for column in family_columns(design, name)]
    if scale == "original":
        used += [v for name in markers for v in design.responses[name].variables if v in profiles]
    shown, tables = profiles[list(dict.fromkeys(used))], []
    for name, grid in grids.items():
        keys = {"marker": name, **profile_keys(shown, grid)}
        tables.append(_table(arrays, keys, curves[name], scale, prob, by_draw))
    return pd.concat(tables, ignore_index=True)


def fitted_trajectories(
    idata: xr.DataTree,
    cohort: Cohort,
    times: ArrayLike | Literal["visits"] | None = None,
    *,
    marker: str | None = None,
    scale: Scale = "mean",
    prob: float = 0.95,
    draws: int | None = 1000,
    by_draw: bool = False,
) -> pd.DataFrame:
    """The trajectory of each fitted subject, given all the data of the fit.

    The interval is that of the trajectory, without a reading's noise. For new subjects, or to use
    only what was known at some time, see ``predict_marker``.

    Parameters
    ----------
    idata
        A fit that holds its subjects.
    cohort
        The fitted cohort, or some of it, as from ``cohort.select(ids)``.
    times
        Times for every subject, or ``"visits"`` for each one's own readings. By default, a grid
        over each one's follow-up, or the readings of a marker that has visit-level covariates.
    marker, scale, prob, draws, by_draw
        As for ``mean_trajectory``.

    Returns
    -------
    pandas.DataFrame
        The columns id, marker, time, value, lower and upper.
    """
    design = design_of(idata)
    markers, fitted = _markers(design, marker, scale), FittedDraws(idata, draws)
    cohort = design.conform(cohort)
    fitted.positions(cohort)
    at_visits = isinstance(times, str) and times == "visits"
    grid = None if at_visits or times is None else marker_times(design, markers, times)[markers[0]]
    by_visit = {name: _visit_covariates(design, name, scale) for name in markers}
    for name, covariates in by_visit.items():
        if covariates and grid is not None:
            raise ModelError(
                f"The trajectory of {name!r} depends on {covariates[0]!r}, which is known only at "
                'visits. Use times="visits", or choose another marker=.'
            )
    points = len(cohort) * (_POINTS_PER_SUBJECT if grid is None else len(grid))
    points = len(markers) * max(points, len(cohort.visit_time))
    check_size(points, len(fitted.vectors) if by_draw else 10)
    parts = int(np.clip(np.ceil(points * len(fitted.vectors) / _NUMBERS_AT_ONCE), 1, len(cohort)))

    tables: dict[str, list[pd.DataFrame]] = {name: [] for name in markers}
    for positions in np.array_split(np.arange(len(cohort)), parts):
        arrays = make_arrays(design, cohort.take(positions), selection=False)
        frames = {n: _frame(arrays, n, grid, at_visits or bool(by_visit[n])) for n in markers}
        curves = _evaluate(arrays, frames, fitted.of(arrays), scale)
        for name, frame in frames.items():
            # Where categories are missing, each draw has one of several rows for a point.
            rows = fitted.rows_drawn(arrays, frame)
            ids = arrays.table.cohort.ids[arrays.table.subject[frame.case[rows[0]]]]
            keys = {"id": ids, "marker": name, "time": np.asarray(frame.time)[rows[0]]}
            values = np.take_along_axis(curves[name], rows, axis=1)
            tables[name].append(_table(arrays, keys, values, scale, prob, by_draw))
    check_by_totals(idata, cohort)
    return pd.concat([table for name in markers for table in tables[name]], ignore_index=True)


def _markers(design: Design, marker: str | None, scale: str) -> list[str]:
    check_scale(scale)
    return choose("marker", marker, design.markers)


def _undone(arrays: Arrays, marker: str, scale: Scale) -> str | None:
    """The column whose transform this scale undoes, if there is one."""
    if scale != "original":
        return None
    return original_column(arrays.design, arrays.table.cohort, marker)


def _table(
    arrays: Arrays,
    keys: dict[str, Any],
    values: np.ndarray,
    scale: Scale,
    prob: float,
    by_draw: bool,
) -> pd.DataFrame:
    centre: Any = np.median if _undone(arrays, keys["marker"], scale) else np.mean
    return curve_table(keys, values, "value", centre, prob, by_draw)


def _visit_covariates(design: Design, marker: str, scale: Scale) -> Sequence[str]:
    """What a marker's curve needs that is known only at visits."""
    factors = [f for f in design.marker_factors(marker) if scale != "link" or f.wrapper != "offset"]
    columns = family_columns(design, marker) if scale != "link" else []
    varying = [c for c in columns if c not in design.kinds or design.kinds[c].per_visit]
    return [name for factor in factors for name in factor.visit_only] + varying


def _frame(arrays: Arrays, marker: str, times: np.ndarray | None, at_visits: bool) -> Frame:
    table, cohort, outcome = arrays.table, arrays.table.cohort, arrays.design.markers[marker]
    if at_visits:
        readings = arrays.design.responses[marker].read(outcome.family, table)
        return table.slots(np.flatnonzero(readings.observed))
    if times is None:
        first = cohort.entry_time.copy()
        np.minimum.at(first, cohort.visit_subject, cohort.visit_time)
        grid = np.linspace(first, cohort.exit_time, _POINTS_PER_SUBJECT, axis=1)[table.subject]
    else:
        grid = np.tile(times, (len(table), 1))
    return table.at(np.arange(len(table)).repeat(grid.shape[1]), grid.ravel())


def _evaluate(
    arrays: Arrays, frames: dict[str, Frame], at: Fitted, scale: Scale
) -> dict[str, np.ndarray]:
    """Each marker's curve on its frame, shaped (draws, rows)."""
    from mcicjm.likelihood import Evaluator

    design, evaluator = arrays.design, Evaluator(arrays)
    function = evaluator.function(
        [evaluator.trajectory(name, frame) for name, frame in frames.items()],
        [evaluator.graph.completed[name] for name in at.completed],
    )
    results = [function(*draw) for draw in zip(*at[:2], *at.completed.values(), strict=True)]
    curves = {name: np.array([result[k] for result in results]) for k, name in enumerate(frames)}
    if scale == "link":
        return curves
    for name, frame in frames.items():
        outcome, layout = design.markers[name], design.layout
        rows = outcome.rows("exact", frame, np.zeros(0), np.zeros(0))
        scalars = {
            term: layout.fixed[name, term]
            if (name, term) in layout.fixed
            else at.vectors[:, [layout.position[name, term]]]
            for term in outcome.family.parameters(1.0)
        }
        curves[name] = outcome.family.mean(curves[name] + rows.offset, {**scalars, **rows.columns})
        if column := _undone(arrays, name, scale):
            curves[name] = np.array([undo(design, name, column, v, frame) for v in curves[name]])
    return curves
