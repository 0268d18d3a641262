"""Sampled posteriors against ones that are known exactly."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mcicjm as jm
from mcicjm.design import Design, make_arrays, plan_priors
from mcicjm.inference.priors import add_partial_correlations
from mcicjm.likelihood import kernels
from mcicjm.likelihood.graph import INTERPRETED


def pinned(value):
    return jm.Prior("Normal", mu=value, sigma=1e-5)


def assert_agrees(draws, mean, sd, effective=800):
    """Within four Monte Carlo errors of so many independent draws, which are on the first axes."""
    draws = np.reshape(np.asarray(draws), (-1, *np.shape(mean)))
    assert np.all(np.abs(draws.mean(axis=0) - mean) < 4 * sd / effective**0.5)
    assert_allclose(draws.std(axis=0), sd, rtol=4 / effective**0.5)


@pytest.fixture(scope="module")
def mixed():
    """A linear mixed model with known variances, so that all else is jointly normal."""
    rng = np.random.default_rng(5)
    visits = pd.DataFrame({"id": rng.integers(10, size=45), "time": rng.uniform(0, 4, 45)})
    visits["y"] = rng.normal(size=10)[visits.id] + 0.5 * visits.time + rng.normal(0, 0.4, 45)
    priors = {("y", term): jm.Prior("Normal", mu=0, sigma=2) for term in ("Intercept", "time")}
    priors |= {("y", "sigma"): pinned(0.4), ("random", "sd[y:Intercept]"): pinned(0.9)}
    model = jm.JointModel({"y": jm.Marker("y ~ time")}, priors=priors)
    design = np.c_[np.ones(45), visits.time, np.eye(11)[visits.id]]
    precision = design.T @ design / 0.4**2 + np.diag(np.r_[2.0, 2.0, [0.9] * 11] ** -2)
    cohort = jm.Cohort(pd.DataFrame({"id": range(11)}), visits)  # the last has no readings
    return model, cohort, precision, design.T @ visits.y / 0.4**2


def test_linear_mixed_model(mixed):
    model, cohort, precision, linear = mixed
    fit = model.fit(cohort, random_seed=1, progress=False)
    mean, sd = np.linalg.solve(precision, linear), np.sqrt(np.diag(np.linalg.inv(precision)))
    assert_agrees(fit.posterior.y_coef, mean[:2], sd[:2])
    assert_agrees(fit.subject_draws.random_effects, mean[2:], sd[2:])
    # A subject's draws belong to the parameters at the same chain and draw.
    effect = fit.subject_draws.random_effects.sel(subject=0).squeeze()
    intercept = fit.posterior.y_coef.sel(y_term="Intercept", draw=effect.draw)
    expected = np.linalg.inv(precision)[0, 2] / sd[0] / sd[2]
    assert_allclose(
        np.corrcoef(effect.values.ravel(), intercept.values.ravel())[0, 1], expected, atol=0.08
    )


def test_extend_adds_data_and_variables(mixed):
    model, cohort, precision, linear = mixed

    def another_study(built):
        bias = pm.Normal("bias", 0, 0.02)
        pm.Normal("estimate", built["y_coef"][1] + bias, 0.03, observed=0.3)
        pm.Deterministic("first", built["y_coef"][0] + built["random_effects"][0, 0])

    fit = model.fit(cohort, random_seed=1, progress=False, extend=another_study)
    slope = np.eye(13)[1] / (0.03**2 + 0.02**2)
    covariance = np.linalg.inv(precision + np.diag(slope))
    mean, first = covariance @ (linear + 0.3 * slope), np.eye(13)[0] + np.eye(13)[2]
    assert_agrees(fit.posterior.y_coef, mean[:2], np.sqrt(np.diag(covariance))[:2])
    assert_agrees(fit.posterior["first"], mean @ first, np.sqrt(first @ covariance @ first))
    assert fit.posterior.bias.mean() < 0
    assert jm.summary(fit).index[1] == ("y", "time")


def test_hidden_event_against_a_grid():
    """Exams at 1, 2 and 3 with a constant hazard, and a prior on the sensitivity."""
    found = np.repeat([1, 2, 3, 0], [14, 17, 9, 40])  # the exam that was positive
    end = np.where(found, found, 3)
    subjects = pd.DataFrame(
        {"id": range(80), "time": end, "status": np.where(found, "onset", "censored")}
    )
    exams = pd.DataFrame(
        [(i, t, t == found[i]) for i in range(80) for t in range(1, end[i] + 1)],
        columns=["id", "time", "positive"],
    )
    event = jm.HiddenEvent("1", jm.Exponential(), sensitivity=jm.Prior("Beta", alpha=6, beta=2))
    priors = {("onset", "log_rate"): jm.Prior("Normal", mu=-1, sigma=0.5)}
    fit = jm.JointModel(events={"onset": event}, priors=priors).fit(
        jm.Cohort(subjects, exams=exams), random_seed=1, progress=False
    )
    log_rate, rho = np.meshgrid(np.linspace(-3, 1.5, 400), np.linspace(0.001, 0.999, 400))
    onset = [np.exp(-np.exp(log_rate) * j) * -np.expm1(-np.exp(log_rate)) for j in range(3)]
    first = [sum(onset[j] * (1 - rho) ** (k - j) * rho for j in range(k + 1)) for k in range(3)]
    density = sum(
        n * np.log(p) for n, p in zip([14, 17, 9, 40], [*first, 1 - sum(first)], strict=True)
    )
    density += stats.norm(-1, 0.5).logpdf(log_rate) + stats.beta(6, 2).logpdf(rho)
    weights = special.softmax(density)
    for name, grid in [("onset_log_rate", log_rate), ("onset_sensitivity", rho)]:
        mean = np.sum(weights * grid)
        assert_agrees(fit.posterior[name], mean, np.sqrt(np.sum(weights * (grid - mean) ** 2)))


def test_imputed_values_follow_bayes_rule():
    """With every parameter known, a gap's posterior depends on its own subject alone."""
    rng = np.random.default_rng(2)
    subjects = pd.DataFrame({"id": range(12), "g": [np.nan] * 3 + [0, 1, 1] * 3})
    subjects["x"] = np.where([0, 0, 1, 1] + [0] * 8, np.nan, rng.normal(size=12))
    visits = pd.DataFrame({"id": np.repeat(range(12), 2), "time": [0.0, 1.0] * 12})
    visits["y"] = rng.normal(1, 1.5, 24)
    values = {("y", "Intercept"): 0, ("y", "g"): 2, ("y", "x"): 1, ("y", "sigma"): 0.5}
    values |= {("random", "sd[y:Intercept]"): 0.6, ("p(g=1)", "Intercept"): 0.4}
    values |= {("p(x)", "Intercept"): 0, ("p(x)", "sigma"): 1}
    model = jm.JointModel(
        {"y": jm.Marker("y ~ g + x")},
        priors={key: pinned(value) for key, value in values.items()},
        missing={"g": jm.Covariate("1"), "x": jm.Covariate("1")},
    )
    draws = model.fit(jm.Cohort(subjects, visits), random_seed=1, progress=False).subject_draws
    average, noise = visits.y.to_numpy().reshape(12, 2).mean(axis=1), 0.6**2 + 0.5**2 / 2
    variance = noise + subjects.x.isna()[:3]
    residual = average[:3] - subjects.x.fillna(0)[:3]
    chance = special.expit(0.4 + (residual**2 - (residual - 2) ** 2) / (2 * variance))
    assert list(draws.gap_0_subject) == [0, 1, 2]
    assert_allclose(draws.imputed_0.mean(["chain", "draw"]), chance, atol=0.06)
    assert list(draws.gap_1_subject) == [2, 3]
    shrink = 1 / (1 + noise)
    mean = shrink * (average[2:4] - 2 * np.array([chance[2], 0]))
    sd = np.sqrt(1 - shrink + (2 * shrink) ** 2 * np.array([chance[2] * (1 - chance[2]), 0]))
    assert_agrees(draws.imputed_1, mean, sd)


def test_correlations_are_lkj_within_blocks():
    """Under LKJ(eta) in K dimensions every correlation has variance 1 / (2 eta + K - 1)."""
    subjects, visits = jm.datasets.load_pbc()
    markers = {name: jm.Marker(f"{name} ~ time", "time") for name in ("bili", "ast", "albumin")}
    model = jm.JointModel(
        markers,
        correlated=[["bili", "albumin"]],
        priors={("random", "correlation"): jm.Prior("LKJ", eta=1.5)},
    )
    design, cohort = Design.learn(model, jm.Cohort(subjects, visits))
    with pm.Model():
        (partials,) = add_partial_correlations(plan_priors(make_arrays(design, cohort)), design)
    draws = pm.draw(partials.variable, 4000, random_seed=0, mode=INTERPRETED)
    roots = np.array(
        [kernels.covariance_root.run(np.ones(1), d, [0] * 6, design.pairs)[0] for d in draws]
    )
    block = np.array([0, 0, 1, 1, 0, 0])
    expected = (block[:, None] == block) / (2 + np.where(block, 2, 4))
    np.fill_diagonal(expected, 1)
    assert_allclose(np.mean((roots @ roots.mT) ** 2, axis=0), expected, rtol=0.07)


@pytest.mark.parametrize(
    "addition",
    [
        lambda built: pm.Normal("past_the_end", built["y_coef"][2], 1, observed=0.3),
        lambda built: pm.Potential("past_the_end", built["y_coef"][2]),
        lambda built: pm.Normal("too_few", built["random_effects"][:, 0], 1, observed=np.zeros(7)),
    ],
)
def test_slips_in_extend_are_refused(mixed, addition):
    with pytest.raises(jm.ModelError, match="extend= added cannot be evaluated"):
        mixed[0].fit(mixed[1], extend=addition, progress=False)


def test_vague_prior_and_added_variable_by_subject(mixed, tmp_path):
    """Gamma(0.001, 0.001) is nearly flat in log(sigma), with its median near 1e-300."""
    model, cohort, *_ = mixed
    priors = {**model.priors, ("y", "sigma"): jm.Prior("Gamma", alpha=0.001, beta=0.001)}
    fit = jm.JointModel(model.markers, priors=priors).fit(
        cohort,
        random_seed=1,
        progress=False,
        extend=lambda built: pm.Normal("copy", built["random_effects"][:, 0], 1),
    )
    visits = cohort.measurements
    design = np.c_[np.ones(45), visits.time, np.eye(11)[visits.id]] * np.r_[2.0, 2.0, [0.9] * 11]
    sigma = np.geomspace(0.15, 1.2, 200)
    covariances = design @ design.T + sigma[:, None, None] ** 2 * np.eye(45)
    weights = special.softmax(
        [stats.multivariate_normal(cov=c).logpdf(visits.y) for c in covariances]
    )
    mean = weights @ sigma
    assert_agrees(fit.posterior.y_sigma, mean, np.sqrt(weights @ (sigma - mean) ** 2))
    jm.save(fit, tmp_path / "shared.nc", subjects=False)
    assert "copy" in fit.posterior
    assert "copy" not in jm.load(tmp_path / "shared.nc").posterior


def test_half_normal_prior_against_a_grid(mixed):
    """It has a transform of its own. With noisy readings, the SD's posterior reaches down to 0."""
    model, cohort, *_ = mixed
    priors = {
        ("y", "sigma"): pinned(3.0),
        ("random", "sd[y:Intercept]"): jm.Prior("HalfNormal", sigma=1),
    }
    fit = jm.JointModel(model.markers, priors={**model.priors, **priors}).fit(
        cohort, random_seed=1, progress=False
    )
    visits, sd = cohort.measurements, np.arange(0.005, 5, 0.01)
    fixed, own = np.c_[np.ones(45), visits.time], np.eye(11)[visits.id]
    covariances = 4 * fixed @ fixed.T + 9 * np.eye(45) + sd[:, None, None] ** 2 * (own @ own.T)
    density = [stats.multivariate_normal(cov=c).logpdf(visits.y) for c in covariances]
    weights = special.softmax(density - sd**2 / 2)
    mean = weights @ sd
    assert_agrees(fit.posterior.random_sd[..., 0], mean, np.sqrt(weights @ (sd - mean) ** 2))
