"""The random-effect step against sums over grids."""

import itertools

import numpy as np
import pandas as pd
import pytest
from likelihood.oracles import Point
from numpy.testing import assert_allclose
from prediction.cases import EXAMS, READINGS, Solution, record, rich, with_draws
from scipy import special, stats

import mcicjm as jm
from mcicjm.design import make_arrays
from mcicjm.likelihood import Evaluator, interpret
from mcicjm.likelihood.importance import sample_subjects
from mcicjm.likelihood.replicas import Latent

GRID = np.linspace(-7, 7, 281)
NORMAL = stats.norm.pdf(GRID) * (GRID[1] - GRID[0])


def sampled(fit, cohort, question=None, **options):
    """Each subject's part, and its place in that."""
    design, vectors = jm.fits.design_of(fit), jm.fits.parameter_draws(fit)[0]
    parts = sample_subjects(design, design.conform(cohort), vectors, question, **options)
    found = [(subject, part, k) for part in parts for k, subject in enumerate(part.subjects)]
    assert sorted(subject for subject, *_ in found) == list(range(len(cohort)))
    return [place for _, *place in sorted(found, key=lambda item: item[0])]


def log_likelihoods(fit, cohort, **options):
    return np.array([part.log_likelihood[k, 0] for part, k in sampled(fit, cohort, **options)])


def test_marginal_likelihood_with_and_without_the_events():
    patient, solution = record(EXAMS, READINGS, 2.5), Solution(READINGS, EXAMS, 2.5)
    ((part, _),) = sampled(rich(), patient)
    assert part.log_likelihood[0, 0] == pytest.approx(np.log(solution.likelihood), abs=1e-3)
    assert 1e-4 < part.error[0, 0] < 0.02
    assert part.ess[0, 0] > 0.8 * part.weights.shape[2]
    readings = log_likelihoods(rich(), patient, events=False)
    assert_allclose(readings, np.log(solution.weights.sum()), atol=1e-3)


def frailty(sd):
    model = jm.JointModel(events={"e": jm.Event("1", jm.Exponential(), frailty=True)})
    return model.at({("e", "log_rate"): 1.0, ("random", "covariance"): sd**2}, record(end=40))


@pytest.mark.parametrize("status", ["censored", "e"])
def test_a_frailty_of_which_only_the_event_tells(status):
    rate = np.exp(1 + 2.5 * GRID)
    joint = NORMAL * np.exp(-20 * rate) * rate ** (status == "e")
    ((part, _),) = sampled(frailty(2.5), record(end=20, status=status), Latent(1))
    assert part.log_likelihood[0, 0] == pytest.approx(np.log(joint.sum()), abs=2e-3)
    assert part.mean(part.answers)[0, 0] == pytest.approx(
        2.5 * GRID @ joint / joint.sum(), abs=5e-3
    )


def test_few_samples_in_each_of_many_draws_leave_little_bias():
    rate = np.exp(1 + 2.5 * GRID)
    expected = 1 - NORMAL @ np.exp(-40 * rate) / (NORMAL @ np.exp(-20 * rate))
    table = jm.predict_risk(with_draws(frailty(2.5), 256, spread=0), record(end=20), times=40)
    assert table["risk"][0] == pytest.approx(expected, abs=2e-3)


def test_two_modes_get_more_samples():
    model = jm.JointModel({"y": jm.Marker("y ~ 1", family=jm.StudentT(df=3))})
    values = {("y", "Intercept"): 0, ("y", "sigma"): 0.2, ("random", "covariance"): 1}
    readings = [[-1, -1, 1.2, 1.2], [0.5, 0.4, 0.6, 0.5], [2.5, 2.4, 2.6, -3]]
    visits = pd.DataFrame({"id": np.repeat([1, 2, 3], 4), "time": [0, 1, 2, 3] * 3})
    cohort = jm.Cohort(pd.DataFrame({"id": [1, 2, 3]}), visits.assign(y=np.ravel(readings)))
    found = sampled(with_draws(model.at(values, cohort), 128, spread=0), cohort, Latent(1))
    for (part, k), y in zip(found, readings, strict=True):
        joint = NORMAL * stats.t.pdf(np.c_[y], 3, GRID, 0.2).prod(axis=0)
        estimate = special.logsumexp(part.log_likelihood[k]) - np.log(128)
        assert estimate == pytest.approx(np.log(joint.sum()), abs=0.02)
        assert part.mean(part.answers)[0, k] == pytest.approx(GRID @ joint / joint.sum(), abs=0.02)
        assert part.ess[k].mean() >= 8
    assert found[0][0].weights.shape[2] > found[1][0].weights.shape[2] == 16


def test_assay_limits_and_a_shared_effect():
    visits = pd.DataFrame({"id": 1, "time": [0, 1, 2], "y": ["<-1", "<-1", "-0.8"], "b": [0, 0, 1]})
    cohort = jm.Cohort(pd.DataFrame({"id": [1], "time": 9.0, "status": "censored"}), visits)
    markers = {"y": jm.Marker("y ~ 1"), "b": jm.Marker("b ~ 1", jm.Shared("y"), jm.Bernoulli())}
    values = {
        ("y", "Intercept"): 0, ("y", "sigma"): 0.5, ("random", "covariance"): 1,
        ("b", "Intercept"): 0.3, ("b", "loading[Intercept]"): -1.5,
        ("e", "random(y)"): 0.8, ("e", "log_rate"): -1.5,
    }  # fmt: skip
    fit = jm.JointModel(markers, {"e": jm.Event("random(y)", jm.Exponential())}).at(values, cohort)
    chance, rate = special.expit(0.3 - 1.5 * GRID), np.exp(-1.5 + 0.8 * GRID)
    joint = NORMAL * stats.norm.cdf(-1, GRID, 0.5) ** 2 * stats.norm.pdf(-0.8, GRID, 0.5)
    joint *= chance * (1 - chance) ** 2 * np.exp(-2 * rate)
    expected = joint @ -np.expm1(-3 * rate) / joint.sum()
    assert jm.predict_risk(fit, cohort, 2, 5)["risk"][0] == pytest.approx(expected, abs=2e-4)


def test_missing_baseline_covariates():
    x, g = [0.5, np.nan, np.nan, -1.0, 2.0], [1, 0, np.nan, np.nan, 0]
    subjects = pd.DataFrame({"id": range(5), "time": 9.0, "status": "censored", "x": x, "g": g})
    y = np.array([1.0, 4.0, -2.0, 0.5, 3.0])
    cohort = jm.Cohort(subjects, pd.DataFrame({"id": range(5), "time": 0.0, "y": y}))
    model = jm.JointModel(
        {"y": jm.Marker("y ~ x + g")},
        {"e": jm.Event("x + g", jm.Exponential())},
        missing={"x": jm.Covariate("1"), "g": jm.Covariate("x")},
    )
    values = {
        ("y", "Intercept"): 0, ("y", "x"): 2, ("y", "g"): 1, ("y", "sigma"): 0.3,
        ("random", "covariance"): 0.16, ("p(x)", "Intercept"): 0, ("p(x)", "sigma"): 1,
        ("p(g=1)", "Intercept"): 0.2, ("p(g=1)", "x"): 0.7,
        ("e", "x"): 0.5, ("e", "g"): -0.6, ("e", "log_rate"): -2,
    }  # fmt: skip
    fit, totals, risks = model.at(values, cohort), [], []
    for own_x, own_g, reading in zip(x, g, y, strict=True):
        xs, prior = (GRID, NORMAL) if np.isnan(own_x) else (own_x, stats.norm.pdf(own_x))
        gs = np.c_[[0, 1] if np.isnan(own_g) else [own_g]]
        rate = np.exp(-2 + 0.5 * xs - 0.6 * gs)
        joint = prior * stats.bernoulli.pmf(gs, special.expit(0.2 + 0.7 * xs)) * np.exp(-2 * rate)
        joint = joint * stats.norm.pdf(reading, 2 * xs + gs, 0.5)
        totals.append(joint.sum())
        risks.append((joint * -np.expm1(-3 * rate)).sum() / joint.sum())
    assert_allclose(log_likelihoods(fit, cohort.until(2)), np.log(totals), atol=5e-3)
    together = jm.predict_risk(fit, cohort, 2, 5)["risk"]
    assert_allclose(together, risks, atol=5e-4)
    alone = [jm.predict_risk(fit, cohort.select(id), 2, 5)["risk"][0] for id in (0, 2, 3)]
    assert_allclose(alone, together[[0, 2, 3]], rtol=1e-9)


@pytest.fixture(scope="module")
def gaps_at_visits():
    visits = pd.DataFrame(
        {
            "id": [1] * 5 + [2] * 3,
            "time": [0, 1, 2, 3, 4, 0, 1, 2],
            "y": [0.5, 3.0, -2.0, 1.0, 2.0, 0.0, 1.0, 0.4],
            "w": [0.2, np.nan, np.nan, np.nan, np.nan, 0.1, np.nan, -0.3],
            "f": [0, 1, np.nan, 0, 1, 1, 0, np.nan],
        }
    )
    cohort = jm.Cohort(pd.DataFrame({"id": [1, 2]}), visits)
    missing = {"w": jm.Covariate("1"), "f": jm.Covariate("1", random="0")}
    values = {
        ("y", "Intercept"): 0, ("y", "w"): 1.5, ("y", "f"): 0.8, ("y", "sigma"): 0.4,
        ("p(w)", "Intercept"): 0, ("p(w)", "sigma"): 0.9, ("p(f=1)", "Intercept"): 0,
        ("random", "covariance"): np.diag([0.5, 0.3]),
    }  # fmt: skip
    return jm.JointModel({"y": jm.Marker("y ~ w + f")}, missing=missing).at(values, cohort), cohort


def test_covariates_missing_at_visits(gaps_at_visits):
    fit, cohort = gaps_at_visits
    expected = []
    for _, own in cohort.measurements.groupby("id"):
        n, seen = len(own), np.r_[np.ones(len(own), bool), own["w"].notna()]
        of_w = 0.3 + 0.81 * np.eye(n)
        covariance = np.block(
            [[0.5 + 0.16 * np.eye(n) + 2.25 * of_w, 1.5 * of_w], [1.5 * of_w, of_w]]
        )
        density = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).pdf
        fills = itertools.product(*([0, 1] if np.isnan(f) else [f] for f in own["f"]))
        total = sum(density(np.r_[own["y"] - 0.8 * np.array(f), own["w"]][seen]) for f in fills)
        expected.append(np.log(total / 2**n))
    together = log_likelihoods(fit, cohort)
    assert_allclose(together, expected, atol=0.02)
    assert_allclose(log_likelihoods(fit, cohort.select(2)), together[1], rtol=1e-9)


def test_a_forecast_needs_the_covariates_of_its_visits(gaps_at_visits):
    fit, cohort = gaps_at_visits
    with pytest.raises(jm.ModelError, match="known only at visits"):
        jm.predict_marker(fit, cohort, times=4)
    low, high = (
        jm.predict_marker(fit, cohort, times=4, visit={"w": w, "f": f})["value"]
        for w, f in [(0, 0), (2, 1)]
    )
    assert_allclose(high - low, 2 * 1.5 + 0.8)


@pytest.mark.parametrize(
    "family",
    [jm.StudentT(), jm.Bernoulli(), jm.Binomial(5), jm.NegativeBinomial(), jm.Gamma(), jm.Beta(),
     jm.Ordinal([0, 1, 2])],
    ids=lambda family: type(family).__name__,
)  # fmt: skip
def test_every_family(family):
    y = [0.2, 0.6, 0.7] if isinstance(family, jm.Gamma | jm.Beta) else [1, 0, 1]
    cohort = record(readings=list(enumerate(y)), end=3)
    events = {"e": jm.Event("exp(value(y))", jm.Weibull())}
    model = jm.JointModel({"y": jm.Marker("y ~ time", family=family)}, events)
    values = {("random", "sd[y:Intercept]"): 1.0, ("e", "exp(value(y))"): 0.1}
    point = Point(
        model,
        cohort,
        values | {("y", "threshold[1|2]"): 1.0} if family.labels() == (0, 1, 2) else values,
    )
    arrays = make_arrays(point.design, point.design.conform(cohort).take(np.zeros(len(GRID), int)))
    evaluator = Evaluator(arrays)
    total = [evaluator.density.of_readings() + evaluator.density.of_events()]
    (slow,) = interpret([evaluator.parameters, evaluator.effects], total)(point.vector, GRID[None])
    (quick,) = evaluator.function(total)(point.vector, GRID[None])
    assert_allclose(quick, slow, rtol=1e-12)
    expected = np.log(NORMAL @ np.nan_to_num(np.exp(slow)))
    assert_allclose(log_likelihoods(point.idata, cohort), expected, atol=2e-3)
    with pytest.warns(jm.ExtrapolationWarning, match="outside the fitted readings"):
        forecast = jm.predict_marker(point.idata, cohort, times=3).iloc[0]
    assert forecast["lower"] < forecast["value"] < forecast["upper"]
    assert forecast["reading_lower"] <= forecast["reading_upper"]
