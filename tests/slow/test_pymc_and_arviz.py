"""PyMC's sampler against ``fit``, and power-scaling against a fit with the scaled priors."""

import dataclasses

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from inference.shifts import cohort_of, level_model, shifted_tables
from numpy.testing import assert_allclose

import mcicjm as jm

pytestmark = pytest.mark.slow


def surveillance():
    return jm.datasets.surveillance_model(), jm.datasets.simulate_surveillance(500, random_seed=1)[
        0
    ]


def late_entry_and_two_modes():
    return level_model(), cohort_of(*shifted_tables(100, 5, late=True))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("study", [surveillance, late_entry_and_two_modes])
def test_pymc_at_its_defaults_gives_the_posterior_of_fit(study):
    model, cohort = study()
    fit = model.fit(cohort, random_seed=1, progress=False)
    sampled = pm.sample(model=model.build(cohort), chains=4, random_seed=1, progressbar=False)
    names = list(fit.posterior.data_vars)
    ours, theirs = (az.summary(draws, var_names=names, round_to="none") for draws in (fit, sampled))
    assert theirs.r_hat.max() < 1.01
    assert ((theirs["mean"] - ours["mean"]).abs() < 0.15 * ours.sd).all()
    assert_allclose(theirs.sd, ours.sd, rtol=0.1)


def test_weights_from_the_log_prior_give_the_posterior_under_squared_priors():
    """Each of these priors is sampled on another scale, and squares to one of its own kind."""

    def fit(power):
        priors = {
            ("death", "smoothing"): jm.Prior("Gamma", alpha=1 + power, beta=4 * power),
            ("random", "correlation"): jm.Prior("LKJ", eta=1 + 4 * power),
            ("random", "sd[bili:time]"): jm.Prior("HalfNormal", sigma=0.2 / power**0.5),
        }
        scaled = dataclasses.replace(model, priors=priors)
        return scaled.fit(cohort, draws=5000, random_seed=power, progress=False)

    cohort = jm.Cohort(*jm.datasets.load_pbc(), censored=["censored", "transplant"])
    cohort = cohort.select(cohort.ids[:40])
    markers = {"bili": jm.Marker("log(bili) ~ time", random="time")}
    model = jm.JointModel(markers, {"death": jm.Event("value(bili)")})
    plain, squared = fit(1), fit(2)
    keys = ["death: smoothing", "random: correlation", "random: sd[bili:time]"]
    weights = np.exp(plain.log_prior.priors.sel(prior_of=keys).sum("prior_of"))

    def quantities(idata):
        draws = idata.posterior
        bends = draws.death_log_baseline.diff("death_log_baseline_of", 2)
        roughness = np.log((bends**2).sum("death_log_baseline_of"))
        found = [roughness, draws.random_corr[..., 0], draws.random_sd[..., 1]]
        return xr.DataArray(np.stack(found, axis=2), dims=["chain", "draw", "quantity"])

    over, before, after = ("chain", "draw"), quantities(plain), quantities(squared)
    moved = (before.mean(over) - after.mean(over)) / after.std(over)
    missed = (before.weighted(weights).mean(over) - after.mean(over)) / after.std(over)
    print(moved.to_numpy(), missed.to_numpy())
    assert (abs(missed) < 0.05).all()
    assert (abs(moved[1:]) > 0.15).all()
