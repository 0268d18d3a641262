"""Student-t records with several modes, against sums over grids."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from prediction.cases import with_draws
from prediction.conflicts import HORIZON, Setting
from prediction.test_importance import log_likelihoods, sampled
from scipy import special, stats

import mcicjm as jm
from mcicjm.likelihood import mixtures, replicas
from mcicjm.likelihood.replicas import Latent

GRID = np.linspace(-8, 8, 1601)
NORMAL = stats.norm.pdf(GRID) * (GRID[1] - GRID[0])


def spread(*readings):
    """A record over four years."""
    return np.linspace(0, 4, len(readings[0])), *readings


TWO, SHIFT = spread([-1.2, 1.3]), spread([-1.0, -1.1, -0.9, 1.4, 1.5, 1.4])
AGREEING = spread([0.3, 0.4, 0.35, 0.3, 0.25, 0.4])
NOISE = np.random.default_rng(0).normal(0, 0.1, 20)
CONFLICTS = {
    "one effect": (
        Setting(),
        [TWO, SHIFT, ([2.0], [4.3]), spread(np.repeat([-1, 1.2], 10) + NOISE),
         spread([-1.2, 999, 1.3]), spread([-2, 0, 2])],
    ),
    "a tiny sigma": (Setting(sigma=0.02, df=4), [TWO, ([2.0], [-5.6]), spread([1, -1, 1, -1])]),
    "survival overturns the readings": (
        Setting(alpha=2.0), [spread([3.0, 3.1]), spread([2.5, 2.5, -1, 2.6, -1])],
    ),
    "a hidden event": (Setting(hidden=True, df=4), [TWO, SHIFT]),
    "an assay limit": (Setting(limit=-0.5), [spread([-1, -1, 1.6, 1.7]), spread([-1, 2.3])]),
    "a slope": (
        Setting(2),
        [spread([0, 0.1, 2.6]), spread([-1, 1.5, -1, 1.5]), spread([0, 0, 0, 2.6, 2.7, 2.6])],
    ),
    "two markers": (Setting(markers=2), [spread([-1.2, 1.3], [1.0, -1.4])]),
    "two markers with slopes": (
        Setting(2, 0.15, markers=2), [spread([0, 0.1, 2.6], [1.0, -1.4, 0.9])],
    ),
    "survival overturns one of two markers": (
        Setting(markers=2), [spread([4.6, 4.5], [3.5, 3.6]), spread([4, 4, 4, 0], [3.9, 4, 4, -1])],
    ),
    "four effects": (Setting(4), [spread([-1, 1.5, -1, 1.5])]),
}  # fmt: skip


@pytest.mark.parametrize(("setting", "records"), CONFLICTS.values(), ids=CONFLICTS)
def test_risk_and_likelihood_count_every_mode(setting, records):
    likelihoods, risks = np.transpose([setting.exact(record) for record in records])
    fit, cohort = setting.fit(), setting.cohort(records)
    assert_allclose(log_likelihoods(fit, cohort), likelihoods, atol=0.02)
    table = jm.predict_risk(with_draws(fit, 32, spread=0), cohort, horizons=HORIZON)
    assert_allclose(table["risk"], risks, atol=0.005)


def test_the_modes_follow_the_parameter_draw():
    """Far more than in a real posterior, the draws move the modes and swap their weights."""
    rng, records = np.random.default_rng(1), [TWO, SHIFT, ([2.0], [4.3])]
    settings = [
        Setting(sigma=0.05 * a, df=3 * b**2, sd=c, level=3 * np.log(d))
        for a, b, c, d in np.exp(rng.normal(0, 0.15, (12, 4)))
    ]
    vectors = np.concatenate([jm.fits.parameter_draws(s.fit()) for s in settings], axis=1)
    fit = jm.fits.make_fit(jm.fits.design_of(Setting().fit()), vectors)
    likelihoods, risks = np.transpose([[s.exact(r) for s in settings] for r in records], (2, 0, 1))
    assert np.ptp(risks, axis=1).min() > 0.1
    cohort = Setting().cohort(records)
    found = [part.log_likelihood[k] for part, k in sampled(fit, cohort, samples=1024)]
    assert_allclose(found, likelihoods, atol=0.02)
    table = jm.predict_risk(fit, cohort, horizons=HORIZON)
    assert_allclose(table["risk"], risks.mean(axis=1), atol=0.005)


def test_a_held_out_score_counts_every_mode():
    setting, records = Setting(), [TWO, SHIFT, AGREEING]
    score = jm.held_out_score(with_draws(setting.fit(), 64, spread=0), setting.cohort(records))
    assert_allclose(score.elpd_i, [setting.exact(record)[0] for record in records], atol=0.01)


def test_no_subject_depends_on_the_others_and_one_mode_is_sampled_as_ever(monkeypatch):
    setting = Setting(2)
    records = [SHIFT, AGREEING, spread([0, 0.1, 2.6]), spread(np.repeat([-1, 1.2], 10) + NOISE)]
    fit, cohort = with_draws(setting.fit(), 32), setting.cohort(records)
    together = jm.predict_risk(fit, cohort, horizons=HORIZON)["risk"]
    alone = [jm.predict_risk(fit, cohort.select(k), horizons=HORIZON)["risk"][0] for k in range(4)]
    assert_allclose(alone, together, rtol=1e-9)
    monkeypatch.setattr(mixtures, "MISSED", np.inf)
    single = jm.predict_risk(fit, cohort, horizons=HORIZON)["risk"]
    assert single[1] == pytest.approx(together[1], rel=1e-9)
    assert single[0] != pytest.approx(together[0], rel=1e-6)


def test_staggered_samples_keep_their_weights():
    setting, records = Setting(), [AGREEING, TWO, SHIFT]
    found = sampled(with_draws(setting.fit(), 8, spread=0), setting.cohort(records), stagger=True)
    estimates = [part.log_likelihood[k].mean() for part, k in found]
    assert_allclose(estimates, [setting.exact(record)[0] for record in records], atol=0.01)


def test_no_search_without_student_t_errors(monkeypatch):
    monkeypatch.setattr(replicas, "Rivals", None)
    cohort = Setting().cohort([TWO])
    values = {("y", "Intercept"): 0, ("y", "sigma"): 0.5, ("random", "covariance"): 1}
    fit = jm.JointModel({"y": jm.Marker("y ~ 1")}).at(values, cohort)
    expected = stats.multivariate_normal(cov=1 + 0.25 * np.eye(2)).logpdf(TWO[1])
    assert_allclose(log_likelihoods(fit, cohort), expected, atol=1e-3)


def of_readings(readings, means):
    return stats.t.pdf(np.reshape(readings, (-1, *[1] * means.ndim)), 3, means, 0.1).prod(axis=0)


VALUES = {("y", "Intercept"): 0, ("y", "sigma"): 0.1, ("random", "covariance"): 1}
T3 = jm.StudentT(df=3)


def test_missing_baseline_covariates():
    x, g, y = [np.nan, 0.5, np.nan, -1.0, 0.2], [1, np.nan, np.nan, 0, 1], SHIFT[1]
    visits = pd.DataFrame({"id": np.repeat(range(5), 6), "time": [*range(6)] * 5, "y": y * 5})
    cohort = jm.Cohort(pd.DataFrame({"id": range(5), "x": x, "g": g}), visits)
    missing = {"x": jm.Covariate("1"), "g": jm.Covariate("1")}
    model = jm.JointModel({"y": jm.Marker("y ~ x + g", family=T3)}, missing=missing)
    values = VALUES | {
        ("y", "x"): 1.5, ("y", "g"): -1.2, ("p(x)", "Intercept"): 0, ("p(x)", "sigma"): 1,
        ("p(g=1)", "Intercept"): 0,
    }  # fmt: skip
    expected = []
    for own_x, own_g in zip(x, g, strict=True):
        shift, sd = (0, np.sqrt(3.25)) if np.isnan(own_x) else (1.5 * own_x, 1)
        levels = [0, 1] if np.isnan(own_g) else [own_g]
        prior = sum(stats.norm.pdf(GRID, shift - 1.2 * level, sd) / 2 for level in levels)
        of_x = 1 if np.isnan(own_x) else stats.norm.pdf(own_x)
        expected.append(np.log(prior @ of_readings(y, GRID) * (GRID[1] - GRID[0]) * of_x))
    fit = model.at(values, cohort)
    together = log_likelihoods(fit, cohort)
    assert_allclose(together, expected, atol=0.02)
    assert_allclose(log_likelihoods(fit, cohort.select(1)), together[1], rtol=1e-9)


def test_covariates_missing_at_visits():
    y, w, f = [-1.0, -1.1, 1.4, 1.5, 0.2], [0.1, -0.2, 0.3, 0, np.nan], [0, np.nan, 1, 0, 0]
    visits = pd.DataFrame({"id": 1, "time": range(5), "y": y, "w": w, "f": f})
    cohort = jm.Cohort(pd.DataFrame({"id": [1]}), visits)
    missing = {name: jm.Covariate("1", random="0") for name in "wf"}
    model = jm.JointModel({"y": jm.Marker("y ~ w + f", family=T3)}, missing=missing)
    values = VALUES | {
        ("y", "w"): 0.5, ("y", "f"): 0.2, ("p(w)", "Intercept"): 0, ("p(w)", "sigma"): 1,
        ("p(f=1)", "Intercept"): 0,
    }  # fmt: skip
    known = np.array(y[:4]) - 0.5 * np.array(w[:4])
    joint = NORMAL * sum(of_readings(known - 0.2 * np.array([0, k, 1, 0]), GRID) for k in (0, 1))
    joint *= of_readings(y[4], GRID[:, None] + 0.5 * GRID) @ NORMAL
    expected = np.log(joint.sum() / 2**5) + stats.norm.logpdf(w[:4]).sum()
    assert_allclose(log_likelihoods(model.at(values, cohort), cohort), expected, atol=0.03)


def test_a_marker_of_another_family_shares_the_effect_and_a_subject_has_no_t_reading():
    y, b = [*TWO[1], np.nan, np.nan], [1, 0, 1, 1]
    visits = pd.DataFrame({"id": [1, 1, 2, 2], "time": [0, 1] * 2, "y": y, "b": b})
    cohort = jm.Cohort(pd.DataFrame({"id": [1, 2]}), visits)
    markers = {
        "b": jm.Marker("b ~ 1", jm.Shared("y"), jm.Bernoulli()),
        "y": jm.Marker("y ~ 1", family=T3),
    }
    values = VALUES | {("b", "Intercept"): 0.5, ("b", "loading[Intercept]"): 1.2}
    chance = special.expit(0.5 + 1.2 * GRID)
    joints = NORMAL * [of_readings(TWO[1], GRID) * chance * (1 - chance), chance**2]
    found = sampled(jm.JointModel(markers).at(values, cohort), cohort, Latent(1))
    for (part, k), joint in zip(found, joints, strict=True):
        assert part.log_likelihood[k, 0] == pytest.approx(np.log(joint.sum()), abs=0.01)
        assert part.mean(part.answers)[0, k] == pytest.approx(GRID @ joint / joint.sum(), abs=0.01)


def test_the_units_of_a_marker_do_not_matter():
    setting, records = Setting(), [TWO, SHIFT]
    scaled = dataclasses.replace(setting, sigma=100, sd=1000, alpha=0.0008)
    cohort = scaled.cohort([(times, 1000 * np.array(y)) for times, y in records])
    table = jm.predict_risk(scaled.fit(), cohort, horizons=HORIZON)
    assert_allclose(table["risk"], [setting.exact(record)[1] for record in records], atol=0.002)
