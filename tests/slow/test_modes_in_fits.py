"""Default fits of cohorts whose Student-t readings conflict, against exact posteriors."""

import numpy as np
import pymc as pm
import pytest
from inference.shifts import READINGS, cohort_of, level_model, shifted_tables
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mcicjm as jm
from mcicjm.fits import design_of, parameter_draws
from mcicjm.likelihood import interpret
from mcicjm.likelihood.importance import sample_subjects
from mcicjm.likelihood.replicas import Latent

pytestmark = pytest.mark.slow
SIZE, MOVED, GRID = 120, 18, np.linspace(-5, 6, 221)
PRIORS = {
    ("y", "Intercept"): jm.Prior("Normal", mu=0, sigma=3),
    ("y", "sigma"): jm.Prior("HalfNormal", sigma=3),
    ("e", "value(y)"): jm.Prior("Normal", mu=0, sigma=3),
    ("e", "log_rate"): jm.Prior("Normal", mu=0, sigma=3),
    ("random", "sd[y:Intercept]"): jm.Prior("HalfNormal", sigma=3),
}
MODEL = level_model(priors=PRIORS)


def exact(subjects, visits):
    """The parameters' means and SDs, and each level's posterior on the grid.

    The levels are integrated on the grid, and the parameters by quasi-random importance sampling.
    """
    squares = (visits.y.to_numpy().reshape(SIZE, READINGS, 1) - GRID) ** 2
    died, end = (subjects.status == "e").to_numpy()[:, None], subjects.time.to_numpy()[:, None]
    entry = subjects.get("entry", 0 * subjects.time).to_numpy()[:, None]

    def joint(point):
        mean, sigma, alpha, log_rate, sd = point
        log_hazard, prior = log_rate + alpha * GRID, stats.norm.logpdf(GRID, mean, sd)
        readings = -2 * np.log((1 + squares / (3 * sigma**2)).prod(axis=1))
        readings -= READINGS * np.log(sigma)
        entering = special.logsumexp(prior - entry * np.exp(log_hazard), axis=1, keepdims=True)
        return readings + prior + died * log_hazard - end * np.exp(log_hazard) - entering

    def marginal(by_level, point):
        return special.logsumexp(by_level, axis=1).sum() - point @ point / 18

    peak = optimize.minimize(lambda p: -marginal(joint(p), p), [0, 0.2, 0.8, -2, 1.1]).x
    steps = np.diag([1e-2, 1e-3, 1e-2, 1e-2, 1e-2])

    def second(a, b):
        corners = [(s * t, peak + s * a + t * b) for s in (1, -1) for t in (1, -1)]
        return sum(sign * marginal(joint(p), p) for sign, p in corners) / (4 * a.sum() * b.sum())

    root = np.linalg.cholesky(np.linalg.inv([[-second(a, b) for a in steps] for b in steps]))
    standard = stats.t(6).ppf(stats.qmc.Sobol(5, rng=0).random(2048))
    points, top = peak + standard @ root.T, marginal(joint(peak), peak)
    weights, levels = [], 0
    for point, z in zip(points, standard, strict=True):
        by_level = joint(point)
        weights.append(np.exp(marginal(by_level, point) - top - stats.t.logpdf(z, 6).sum()))
        levels += weights[-1] * special.softmax(by_level, axis=1)
    mean = np.average(points, axis=0, weights=weights)
    sd = np.sqrt(np.average((points - mean) ** 2, axis=0, weights=weights))
    return mean, sd, levels / sum(weights)


def assert_exact(fit, levels, tables):
    """``levels`` are draws of each subject's, shaped (draws, subjects)."""
    mean, sd, posterior = exact(*tables)
    table = jm.summary(fit).loc[list(PRIORS)]
    middle = tables[1].groupby("id").y.mean().to_numpy()[:MOVED]
    high = (posterior[:MOVED] * (middle[:, None] < GRID)).sum(axis=1)
    found = (levels[:, :MOVED] > middle).mean(axis=0)
    print(
        f"means within {(abs(table['mean'] - mean) / sd).max():.3f} SD, SDs within "
        f"{abs(table.sd / sd - 1).max():.1%}, modes' probabilities within "
        f"{abs(found - high).max():.3f}, levels within "
        f"{abs(levels.mean(axis=0) - posterior @ GRID).max():.3f}"
    )
    assert ((high > 0.1) & (high < 0.9)).sum() >= 3
    assert_allclose((table["mean"] - mean) / sd, 0, atol=0.08)
    assert_allclose(table.sd, sd, rtol=0.07)
    assert_allclose(found, high, atol=0.06)
    assert_allclose(levels.mean(axis=0), posterior @ GRID, atol=0.15)


def levels_of(fit):
    effects = fit.subject_draws.random_effects
    levels = effects + fit.posterior.y_coef.sel(draw=effects.draw)
    return levels.to_numpy().reshape(-1, SIZE)


@pytest.mark.parametrize("late", [False, True], ids=["from 0", "delayed entry"])
def test_against_a_grid(late):
    tables = shifted_tables(SIZE, MOVED, late=late)
    fit = MODEL.fit(cohort_of(*tables), random_seed=1, progress=False, cores=1)
    assert_exact(fit, levels_of(fit), tables)


def test_extend_sees_the_drawn_modes():
    def level(built):
        pm.Deterministic("level", built["y_coef"][0] + built["random_effects"][:, 0])

    tables = shifted_tables(SIZE, MOVED)
    fit = MODEL.fit(cohort_of(*tables), random_seed=2, progress=False, cores=1, extend=level)
    levels = fit.posterior["level"].to_numpy().reshape(-1, SIZE)
    assert_allclose(levels, levels_of(fit), atol=1e-12)
    assert_exact(fit, levels, tables)


def test_a_density_on_the_random_effects_names_the_subjects():
    def outside(built):
        pm.Normal("outside", built["random_effects"][:, 0], 3, observed=np.zeros(SIZE))

    cohort = cohort_of(*shifted_tables(SIZE, MOVED))
    with pytest.warns(jm.ConvergenceWarning, match=r"readings of id \d+, .* several modes"):
        MODEL.fit(cohort, random_seed=1, progress=False, cores=1, extend=outside)


def test_build_has_both_modes():
    built = MODEL.build(cohort_of(*shifted_tables(SIZE, MOVED)))
    effects = interpret(built.value_vars, built.replace_rvs_by_values([built["random_effects"]]))
    point = built.initial_point()
    low, high = (
        effects(*(point[v.name] + pick * (v.name == "case_pick") for v in built.value_vars))[0]
        for pick in (-4, 4)
    )
    moved = np.abs(high - low)[:, 0]
    assert (moved[:MOVED] > 2).sum() >= 6
    assert not moved[MOVED:].any()
    with built:
        pm.Normal("outside", built["random_effects"][:, 0], 3, observed=np.zeros(SIZE))
    slopes = interpret(built.value_vars, [built.dlogp()])
    assert np.isfinite(slopes(*(point[v.name] for v in built.value_vars))[0]).all()


def test_missing_covariates_against_importance_sampling():
    """Given the fit's parameters, the effects are those that predictions find by other means."""
    subjects, visits = shifted_tables(SIZE, MOVED)
    rng = np.random.default_rng(0)
    given = {"group": rng.integers(2, size=SIZE), "age": rng.normal(size=SIZE)}
    gaps = {name: np.where(rng.random(SIZE) < 0.3, np.nan, x) for name, x in given.items()}
    cohort = cohort_of(subjects.assign(**gaps), visits)
    model = level_model("group + age", "value(y) + group", missing="model")
    fit = model.fit(cohort, random_seed=1, progress=False, cores=1)
    design, draws = design_of(fit), np.concatenate(parameter_draws(fit))[::8]
    mean, sd = np.zeros((2, SIZE))
    for found in sample_subjects(design, design.conform(cohort), draws, Latent(1), samples=64):
        first, second = ((found.answers[0] ** k * found.weights).sum(2).mean(1) for k in (1, 2))
        mean[found.subjects], sd[found.subjects] = first, np.sqrt(second - first**2)
    assert (sd > 0.6).sum() >= 3
    assert_allclose((jm.random_effects(fit)["mean"] - mean) / sd, 0, atol=0.2)
