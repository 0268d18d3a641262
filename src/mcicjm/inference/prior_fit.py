"""Draws of the priors alone, in the form of a fit."""

from __future__ import annotations

import numpy as np
import pymc as pm
import xarray as xr

from mcicjm.design import Arrays
from mcicjm.design.parameters import PriorPlan
from mcicjm.fits.format import make_fit
from mcicjm.inference import priors
from mcicjm.runtime import TURN


def sample_prior(arrays: Arrays, plan: PriorPlan, draws: int, seed: int) -> xr.DataTree:
    """One chain of independent draws. Nothing is compiled but the kernels."""
    design = arrays.design
    with TURN, pm.Model(model=None):
        parameters, _ = priors.add_parameters(plan, design)
        if design.effects:
            parameters = priors.add_covariance(plan, design, parameters).parameters
    vectors = priors.draw(parameters, draws, seed)
    return make_fit(design, np.reshape(vectors, (1, draws, -1)), priors=plan.rows())
