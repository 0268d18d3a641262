"""Each prior's log density at the draws, which is what power-scaling raises to a power.

That depends on the scale of the density. So each is taken on the scale on which ``prior_table``
states it, and not on the sampler's. The normal distributions of random effects and of a spline's
wiggles are part of the model: only the priors of their SDs are here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special

from mcicjm.design.parameters import CORRELATION, Key, Source
from mcicjm.inference.graph import Posterior
from mcicjm.inference.priors import distribution, lkj_shapes, options_of
from mcicjm.likelihood import interpret

LOG_PRIOR = "log_prior"


def log_prior(posterior: Posterior, values: Sequence[np.ndarray], chains: int) -> xr.Dataset:
    """``values`` are those of each of its ``coordinates``, shaped (all draws, elements)."""
    plan, found = posterior.plan, dict[Key, np.ndarray]()
    for item, own in zip(posterior.coordinates, values, strict=True):
        if item.sources:
            keys = [source.key for source in item.sources]
            found |= dict(zip(keys, _log_densities(item.sources, own).T, strict=True))
    if plan.correlation is not None:
        eta, shapes = plan.correlation.parameters["eta"], lkj_shapes(plan, posterior.arrays.design)
        found[CORRELATION] = _log_lkj(values[-1], eta, shapes)
    keys = [(submodel, term) for submodel, term, *_ in plan.rows()]
    table = np.column_stack([found[key] for key in keys]).reshape(chains, -1, len(keys))
    labels = np.array([": ".join(key) for key in keys], object)
    return xr.Dataset({"priors": (("chain", "draw", "prior_of"), table)}, {"prior_of": labels})


def _log_densities(sources: Sequence[Source], values: np.ndarray) -> np.ndarray:
    variable = distribution(sources[0].unknown.prior).dist(**options_of(sources))
    return interpret([], [pm.logp(variable, values)])()[0]


def _log_lkj(shares: np.ndarray, eta: float, shapes: np.ndarray) -> np.ndarray:
    """That of the correlation matrix, whose determinant is the product of 1 - partial ** 2."""
    constant = special.betaln(shapes, shapes) + (2 * shapes - 1) * np.log(2)
    return (special.xlogy(eta - 1, 4 * shares * (1 - shares)) - constant).sum(axis=1)
