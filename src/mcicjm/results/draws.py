"""The posterior draws that an answer is computed from."""

from __future__ import annotations

from numbers import Integral

import numpy as np
import xarray as xr

from mcicjm.design import Design
from mcicjm.errors import ModelError
from mcicjm.fits import parameter_draws


def spread_evenly(available: int, draws: int | None) -> np.ndarray:
    """The positions of at most ``draws`` among those available, evenly spaced. None takes all."""
    if draws is None:
        return np.arange(available)
    if isinstance(draws, bool) or not isinstance(draws, Integral) or draws < 1:
        raise ModelError(f"draws must be a whole number, 1 or more, or None, not {draws!r}.")
    count = min(int(draws), available)
    return (2 * np.arange(count) + 1) * available // (2 * count)


def pick_draws(idata: xr.DataTree, draws: int | None) -> np.ndarray:
    """At most ``draws`` parameter vectors, shaped (draws, layout).

    They are evenly spaced along the chains, so they need no seed and are nearly independent.
    """
    vectors = np.concatenate(parameter_draws(idata))
    return vectors[spread_evenly(len(vectors), draws)]


def scalars(design: Design, submodel: str, term: str, draws: np.ndarray) -> np.ndarray:
    """A parameter, fixed or not, in each of the vectors on the last axis."""
    if (submodel, term) in design.layout.fixed:
        return np.full(draws.shape[:-1], design.layout.fixed[submodel, term])
    return draws[..., design.layout.position[submodel, term]]
