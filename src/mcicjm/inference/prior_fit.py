"""Draws of the priors alone, in the form of a fit."""

from __future__ import annotations

import numpy as np
import pymc as pm
import xarray as xr

from mcicjm.design import Arrays
from mcicjm.design.parameters import PriorPlan
from mcicjm.fits.format import make_fit
from mcicjm.inference import priors
from mcicjm.likelihood import kernels
from mcicjm.likelihood.graph import INTERPRETED


def sample_prior(arrays: Arrays, plan: PriorPlan, draws: int, seed: int) -> xr.DataTree:
    """One chain of independent draws. Nothing is compiled but the kernels."""
    design, pairs = arrays.design, np.array(arrays.design.pairs, int).reshape(-1, 2)
    with pm.Model():
        free, _ = priors.add_parameters(plan, design)
        outputs = [free]
        for partials in priors.add_partial_correlations(plan, design):
            root, _ = kernels.covariance_root(free, partials.variable, design.sds, pairs)
            factor = root / free[design.sds][:, None]
            outputs.append((factor[pairs[:, 0]] * factor[pairs[:, 1]]).sum(axis=1))
    drawn = pm.draw(outputs, draws, random_seed=seed, mode=INTERPRETED)
    vectors = np.hstack([np.reshape(part, (draws, -1)) for part in drawn])
    loadings, sds = np.array(design.loadings, int).reshape(-1, 2).T
    vectors = np.hstack([vectors, vectors[:, loadings] * vectors[:, sds]])
    return make_fit(design, vectors[None], priors=plan.rows())
