"""The posterior as a PyMC model for PyMC's own samplers, in the coordinates that ``fit`` samples.

Those samplers start each coordinate anywhere from -1 to 1. In prior SDs that is hundreds of
posterior SDs away, and a chain may never come back.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.continuous import FlatRV
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph import graph_replace, rewrite_graph
from pytensor.graph.rewriting.basic import in2out

from mcicjm.inference.prefit import Prefit
from mcicjm.likelihood.graph import shared

# Posterior SDs per unit. The pre-fit can be far off in one tail, as for a frailty's SD.
_UNIT = 0.5


class _UndrawnRV(FlatRV):
    @classmethod
    def rng_fn(cls, rng: np.random.Generator, size: Any) -> np.ndarray:
        return np.full(size, np.nan)


class _Flat(pm.Flat):
    """PyMC finds the shapes for a diagram by drawing values. NaN cannot pass for a prior's."""

    rv_op = _UndrawnRV()


def pymc_model(prefit: Prefit) -> pm.Model:
    """Its shapes are fixed and its data are not ``pm.Data``: the kernels were checked on these."""
    posterior, source = prefit.posterior, prefit.posterior.model
    results = [*source.deterministics, source["likelihood"]]
    lenient = in2out(local_check_parameter_to_ninf_switch)
    log_prior = rewrite_graph(source.logp(source.free_RVs), include=(), custom_rewrite=lenient)
    outputs: list[Any] = [*posterior.as_values(results), log_prior]
    with pm.Model(model=None) as model:
        for variable in [*posterior.local, *source.deterministics]:
            for dim in source.named_vars_to_dims.get(variable.name, ()):
                model.add_coord(dim, source.coords[dim])
        swaps = zip(prefit.density.values, _unconstrained(prefit), strict=True)
        found: Any = graph_replace(outputs, dict(swaps), strict=False)
        *values, likelihood, priors = found
        pm.Potential("priors", priors)
        pm.Potential("likelihood", likelihood)
        for variable, value in zip(source.deterministics, values, strict=True):
            dims = source.named_vars_to_dims.get(variable.name)
            pm.Deterministic(variable.name, value, dims=dims)
    return model


def _unconstrained(prefit: Prefit) -> list[Any]:
    """Add the free variables, and do to them what ``LogDensity.unpack`` does to a point."""
    density, source = prefit.density, prefit.posterior.model
    w = _UNIT * _Flat("population", shape=density.n_global)
    population = shared("centre", density.centre) + shared("rotation", density.rotation) @ w
    pulls = w @ shared("loadings", density.loadings)
    found, ends = [], np.cumsum(density.sizes)
    for variable, shape, end in zip(prefit.variables, density.shapes, ends, strict=True):
        start = end - np.prod(shape, dtype=int)
        if variable not in prefit.posterior.local:
            found.append(population[start:end].reshape(shape))
            continue
        value = _Flat(variable.name, shape=shape, dims=source.named_vars_to_dims[variable.name])
        if len(density.shifts):
            shifts = density.shifts[:, start - density.n_global : end - density.n_global]
            value += (pulls @ shared(f"{variable.name}_shifts", shifts.copy())).reshape(shape)
        found.append(value)
    return found
