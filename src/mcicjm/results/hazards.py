"""Hazards over time: the baseline's, or those of a subject with stated covariates."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.design import Design, make_arrays
from mcicjm.design.hazards import Hazard
from mcicjm.design.quadrature import BLOCK, Segments, baseline_breaks, make_panels
from mcicjm.errors import ModelError
from mcicjm.fits import design_of
from mcicjm.results.curves import check_size, choose, curve_table, curve_times, profile_keys
from mcicjm.results.draws import pick_draws
from mcicjm.results.profiles import Profiles, complete_profiles, profile_cohort, variables_of

_ORDER, _PIECES = 15, 32  # of the quadrature, however few the times
_NODES_AT_ONCE = 2000


def baseline_hazard(
    idata: xr.DataTree,
    profile: Profiles = None,
    times: ArrayLike | None = None,
    *,
    event: str | None = None,
    cumulative: bool = False,
    prob: float = 0.95,
    draws: int | None = 1000,
    by_draw: bool = False,
) -> pd.DataFrame:
    """Each event's cause-specific hazard over time, per unit of time.

    Parameters
    ----------
    idata
        A fit.
    profile
        If None, the result is the baseline proper of each stratum: the hazard when every term of
        the formula is zero, the markers' values included. Otherwise it is the hazard of a subject
        with these covariates and zero random effects, whose markers follow ``mean_trajectory``.
        Give a dict, a list of dicts or a DataFrame; ``{}`` is the typical subject.
    times
        By default, a grid over the fitted follow-up.
    event
        One event. By default, all.
    cumulative
        Whether to integrate the hazard from the earliest entry in the fit, before which the result
        is 0. That is not a risk: see ``cumulative_incidence``.
    prob
        The probability inside the pointwise equal-tailed interval.
    draws
        How many posterior draws to use, or None for all.
    by_draw
        Whether to give a row per ``draw`` in place of the interval.

    Returns
    -------
    pandas.DataFrame
        The columns event, stratum (if any event has strata), profile and its covariates (if
        given), time, the posterior median as hazard or cumulative_hazard, lower and upper.
        A hazard with an ``onset()`` term is given as it is before the onset.

    Warns
    -----
    ExtrapolationWarning
        For times outside the fitted follow-up.
    """
    design, vectors = design_of(idata), pick_draws(idata, draws)
    hazards = [design.hazards[name] for name in choose("event", event, design.hazards)]
    grid, start = curve_times(design, times), design.clock.start
    singular = [h.name for h in hazards if not np.isfinite(h.baseline.basis(grid[:1])).all()]
    if singular and not cumulative:
        if times is not None:
            raise ModelError(
                f"The baseline hazard of {singular[0]!r} is not defined at time 0. "
                "Give times above 0."
            )
        grid = grid[1:]

    if profile is None:
        check_size(len(grid) * sum(len(h.suffixes) for h in hazards), len(vectors))
        values = {h.name: _of_strata(h, vectors, start, grid, cumulative) for h in hazards}
        strata = {h.name: np.arange(len(h.suffixes)) for h in hazards}
        keys = {h.name: {"time": np.tile(grid, len(h.suffixes))} for h in hazards}
    else:
        profiles = complete_profiles(design, profile)
        check_size(len(grid) * len(profiles) * len(design.hazards), max(len(vectors), 200))
        values, strata = _of_profiles(design, hazards, profiles, vectors, grid, cumulative)
        shown = profile_keys(profiles[_covariates(design, hazards)], grid)
        keys = {h.name: shown for h in hazards}

    tables, column = [], "cumulative_hazard" if cumulative else "hazard"
    for hazard in hazards:
        name = hazard.name
        labels = np.array([suffix[1:-1] for suffix in hazard.suffixes])[strata[name]]
        stratum = {"stratum": labels.repeat(len(grid))} if any(h.strata for h in hazards) else {}
        own = {"event": name, **stratum, **keys[name]}
        tables.append(curve_table(own, values[name], column, np.median, prob, by_draw))
    return pd.concat(tables, ignore_index=True)


def _covariates(design: Design, hazards: list[Hazard]) -> list[str]:
    """The covariates that these hazards depend on, directly or through a marker."""
    own = [factor for hazard in hazards for factor in hazard.formula.data_factors()]
    linked = [f for h in hazards for link in h.links for f in design.marker_factors(link.marker)]
    return variables_of([*own, *linked])


def _segments(
    start: float, times: np.ndarray, cases: int, cumulative: bool, singular: bool
) -> Segments:
    """Stretches from ``start`` that include one ending at each time, or the times as points."""
    lower = upper = times
    if cumulative:
        end = max(times[-1], start)
        upper = np.union1d(times, np.linspace(start, end, _PIECES + 1))
        if singular and end > 0:
            # No rule follows an infinite hazard from 0, but any does over a fourfold stretch.
            steps = 40 + np.log(end / min(times[times > 0], default=end)) / np.log(4)
            upper = np.union1d(upper, end / 4 ** np.arange(1, steps))
        upper = upper[upper >= start]
        lower = np.r_[start, upper[:-1]]
    return Segments(np.arange(cases).repeat(len(upper)), *np.tile([lower, upper], cases))


def _accumulate(integrals: np.ndarray, segments: Segments, times: np.ndarray) -> np.ndarray:
    """Running totals at the times, of one case's segments on the last axis. The first is empty."""
    ends = np.searchsorted(segments.upper[: integrals.shape[-1]], times)
    return integrals.cumsum(axis=-1)[..., ends]


def _of_strata(
    hazard: Hazard, vectors: np.ndarray, start: float, times: np.ndarray, cumulative: bool
) -> np.ndarray:
    """The baseline proper, shaped (draws, strata x times)."""
    baseline, size = hazard.baseline, len(hazard.baseline.names())
    weights = vectors[:, hazard.first_weight :][:, : size * len(hazard.suffixes)].reshape(-1, size)
    if not cumulative:
        return np.exp(baseline.log_hazard(times, weights)).reshape(len(vectors), -1)
    segments = _segments(start, times, 1, cumulative, baseline.warp > 1)
    breaks = [(np.zeros(1), np.array([jump])) for jump in baseline.jumps()]
    breaks += baseline_breaks(baseline, segments)
    width = baseline.panel_width()
    panels = make_panels(segments, breaks, width, baseline.warp, np.zeros(1, int), _ORDER)
    nodes = np.where(panels.weights > 0, panels.time, 1.0)
    integrals = np.empty((len(weights), len(nodes)))
    for rows in np.array_split(np.arange(len(nodes)), 1 + nodes.size // _NODES_AT_ONCE):
        rates = np.exp(baseline.log_hazard(nodes[rows].ravel(), weights))
        shape = (len(weights), *nodes[rows].shape)
        integrals[:, rows] = np.einsum("dpn,pn->dp", rates.reshape(shape), panels.weights[rows])
    by_segment = np.add.reduceat(integrals, panels.starts[:-1] // (nodes.shape[1] // BLOCK), axis=1)
    return _accumulate(by_segment, segments, times).reshape(len(vectors), -1)


def _of_profiles(
    design: Design,
    hazards: list[Hazard],
    profiles: pd.DataFrame,
    vectors: np.ndarray,
    times: np.ndarray,
    cumulative: bool,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By event: the curves, shaped (draws, profiles x times), and each profile's stratum."""
    from mcicjm.likelihood import Evaluator

    arrays = make_arrays(design, design.conform(profile_cohort(design, profiles)))
    singular = any(hazard.baseline.warp > 1 for hazard in design.hazards.values())
    segments = _segments(design.clock.start, times, len(profiles), cumulative, singular)
    evaluator = Evaluator(arrays)
    graphs = evaluator.hazards(segments, order=_ORDER if cumulative else 7)
    chosen = [graphs[hazard.name] for hazard in hazards]
    outputs = [graph.log_cumulative if cumulative else graph.log_at_end for graph in chosen]
    function, effects = evaluator.function(outputs), np.zeros((len(design.effects), len(profiles)))
    values = np.exp([function(vector, effects) for vector in vectors])
    if cumulative:
        values = _accumulate(values.reshape(*values.shape[:2], len(profiles), -1), segments, times)
    curves = {h.name: values[:, k].reshape(len(vectors), -1) for k, h in enumerate(hazards)}
    return curves, {hazard.name: hazard.stratum(arrays.table) for hazard in hazards}
