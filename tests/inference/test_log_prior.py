"""The group that power-scaling reads holds each prior on the scale on which it is stated."""

import dataclasses

import arviz as az
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mcicjm as jm
from mcicjm.inference.log_prior import _log_lkj


def test_each_prior_is_on_its_stated_scale(model, cohort, quick):
    priors = {
        ("psa", "Intercept"): jm.Prior("Normal", mu=2, sigma=3),
        ("progression", "value(psa)"): jm.Prior("Normal", mu=0.1, sigma=0.5),
        ("psa", "sigma"): jm.Prior("HalfStudentT", nu=5, sigma=0.7),
        ("random", "sd[psa:time]"): jm.Prior("HalfStudentT", nu=3, sigma=0.2),
        ("random", "correlation"): jm.Prior("LKJ", eta=3),
    }
    fit = quick(dataclasses.replace(model, priors=priors), cohort)
    draws, found = fit.posterior, fit.log_prior.priors
    expected = {
        "psa: Intercept": stats.norm(2, 3).logpdf(draws.psa_coef.sel(psa_term="Intercept")),
        "progression: value(psa)": stats.norm(0.1, 0.5).logpdf(
            draws.progression_coef.sel(progression_term="value(psa)")
        ),
        "psa: sigma": np.log(2 * stats.t(5, scale=0.7).pdf(draws.psa_sigma)),
        "random: sd[psa:time]": np.log(2 * stats.t(3, scale=0.2).pdf(draws.random_sd[..., 1])),
        "random: correlation": stats.beta(3, 3, -1, 2).logpdf(draws.random_corr[..., 0]),
        "progression: sensitivity": np.log(1 / 0.4),
    }
    for key, values in expected.items():
        assert_allclose(found.sel(prior_of=key), values, rtol=1e-7, err_msg=key)
    assert list(found.prior_of) == [": ".join(key) for key in jm.prior_table(fit).index]


def test_lkj_is_the_density_of_the_matrix_and_not_of_its_partials():
    shares = np.random.default_rng(0).uniform(size=(20, 3))
    a, b, partial = 2 * shares.T - 1
    c = a * b + partial * np.sqrt((1 - a**2) * (1 - b**2))
    determinant = 1 + 2 * a * b * c - a**2 - b**2 - c**2
    # The 3 x 3 correlation matrices have the volume pi^2 / 2, and their mean determinant is 3 / 8.
    assert_allclose(np.exp(_log_lkj(shares, 1, np.array([1.5, 1.5, 1]))), 2 / np.pi**2)
    found = np.exp(_log_lkj(shares, 2, np.array([2.5, 2.5, 2])))
    assert_allclose(found, determinant / (3 / 8) * 2 / np.pi**2)


@pytest.mark.filterwarnings("ignore::mcicjm.DataWarning", "ignore:DataTree.ds is deprecated")
def test_power_scaling_finds_a_prior_in_conflict(model, cohort, quick, tmp_path):
    priors = {("psa", "time"): jm.Prior("Normal", mu=0.3, sigma=0.02)}
    jm.save(quick(dataclasses.replace(model, priors=priors), cohort, draws=200), tmp_path / "f.nc")
    scored = jm.with_log_likelihood(jm.load(tmp_path / "f.nc"), cohort, draws=200)
    for key, diagnosis in [("psa: time", "potential prior-data conflict"), ("psa: age_c", "✓")]:
        table = az.psense_summary(scored, ["psa_coef"], prior_coords={"prior_of": [key]})
        assert table.diagnosis["psa_coef[time]"] == diagnosis


def test_subjects_errors_do_not_add_up_in_the_likelihood_that_is_scaled(fit, cohort):
    """Were their samples the same, its error would grow with their number and not with its root."""
    first, second = (
        jm.with_log_likelihood(fit, cohort, draws=200, random_seed=seed).log_likelihood.outcomes
        for seed in (1, 2)
    )
    errors = (first - second).to_numpy().reshape(-1, len(cohort))
    assert errors.sum(axis=1).var() < 1.5 * errors.var(axis=0).sum()
