"""Simulated markers, covariates and exam results follow the model's distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mcicjm as jm
from mcicjm.design import make_arrays
from mcicjm.fits import design_of, parameter_draws
from mcicjm.likelihood import Evaluator

N = 1500
SUBJECTS = pd.DataFrame({"id": range(N), "x": np.random.default_rng(0).normal(size=N)})
LINE = {("y", "Intercept"): 0.3, ("y", "time"): 0.2, ("random", "sd[y:Intercept]"): 0.5}


def one_marker(formula, family=None, values=None, measurements=None):
    model = jm.JointModel({"y": jm.Marker(formula, family=family or jm.Gaussian())})
    values = {("y", "sigma"): 0.4} if values is None else values
    return model.at(LINE | values, jm.Cohort(SUBJECTS, measurements))


def trajectory(cohort, truth):
    return 0.3 + 0.2 * cohort.visit_time + truth["y:Intercept"].to_numpy()[cohort.visit_subject]


def visit_table(**columns):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"id": np.repeat(range(N), 2), "time": [0.0, 1.0] * N})
    return table.assign(**{name: rng.choice(values, 2 * N) for name, values in columns.items()})


FAMILIES = [
    (jm.Gaussian(), {"sigma": 0.4}, lambda eta, n: stats.norm(eta, 0.4)),
    (jm.StudentT(3), {"sigma": 0.4}, lambda eta, n: stats.t(3, eta, 0.4)),
    (jm.StudentT(), {"sigma": 0.4, "df": 2.0}, lambda eta, n: stats.t(2, eta, 0.4)),
    (jm.Bernoulli(), {}, lambda eta, n: stats.bernoulli(special.expit(eta))),
    (jm.Binomial("n"), {}, lambda eta, n: stats.binom(n, special.expit(eta))),
    (jm.Poisson(), {}, lambda eta, n: stats.poisson(np.exp(eta))),
    (
        jm.NegativeBinomial(),
        {"dispersion": 0.5},
        lambda eta, n: stats.nbinom(2, 2 / (2 + np.exp(eta))),
    ),
    (jm.Gamma(), {"shape": 3.0}, lambda eta, n: stats.gamma(3, scale=np.exp(eta) / 3)),
    (
        jm.Beta(),
        {"precision": 20.0},
        lambda eta, n: stats.beta(20 * special.expit(eta), 20 * special.expit(-eta)),
    ),
]


@pytest.mark.parametrize(("family", "values", "law"), FAMILIES, ids=[str(f[0]) for f in FAMILIES])
def test_readings_follow_their_family_around_the_trajectory_and_offset(family, values, law):
    visits = visit_table(n=[1, 2, 5])
    values = {("y", term): value for term, value in values.items()}
    fit = one_marker("y ~ time + offset(log(n))", family, values, visits.assign(y=np.nan))
    cohort, truth = jm.simulate(fit, SUBJECTS, visits=visits, random_seed=2)
    y, n = cohort.measurements.y, cohort.measurements.n
    law = law(trajectory(cohort, truth) + np.log(n), n)
    ranks = law.cdf(y)
    if hasattr(law.dist, "pmf"):
        ranks -= law.pmf(y) * np.random.default_rng(3).random(len(y))
    assert stats.kstest(ranks, "uniform").pvalue > 0.005


def test_proportions_that_round_to_one_stay_valid():
    fit = one_marker("y ~ time", jm.Beta(), {("y", "precision"): 0.05})
    y = jm.simulate(fit, SUBJECTS, visits=[0, 1], random_seed=1).cohort.measurements.y
    assert y.min() > 0
    assert 1 - 1e-15 < y.max() < 1


def test_ordinal_readings_get_their_labels():
    levels = ["none", "mild", "bad"]
    fit = one_marker("y ~ time", jm.Ordinal(levels), {("y", "threshold[mild|bad]"): 1.0})
    cohort, truth = jm.simulate(fit, SUBJECTS, visits=[0, 1], random_seed=1)
    above = [special.expit(trajectory(cohort, truth) - cut).sum() for cut in (0, 1)]
    counts = cohort.measurements.y.value_counts()[levels]
    assert stats.chisquare(counts, -np.diff([2 * N, *above, 0])).pvalue > 0.01


def test_a_compared_label_is_restored():
    seen = visit_table(sign=["large", "normal"])
    fit = one_marker('I(sign == "large") ~ time', jm.Bernoulli(), {}, seen)
    sign = jm.simulate(fit, SUBJECTS, visits=[0, 1], random_seed=1).cohort.measurements.sign
    plain = one_marker("y ~ time", jm.Bernoulli(), {})
    y = jm.simulate(plain, SUBJECTS, visits=[0, 1], random_seed=1).cohort.measurements.y
    assert sign.tolist() == np.where(y == 1, "large", "normal").tolist()


@pytest.mark.parametrize(
    ("left", "forward"),
    [
        ("log(y)", np.log),
        ("np.log2(y + 1)", lambda y: np.log2(y + 1)),
        ("logit(y / 100)", lambda y: special.logit(y / 100)),
        ("I(2 - 1 / y)", lambda y: 2 - 1 / y),
        ("I(-log10(y) * 3)", lambda y: -np.log10(y) * 3),
        ("I(x + log(y))", lambda y: SUBJECTS.x.to_numpy().repeat(2) + np.log(y)),
        ("standardize(y)", lambda y: (y - 2) / np.sqrt(2)),
    ],
)
def test_a_transformed_left_side_is_inverted(left, forward):
    seen = pd.DataFrame({"id": 0, "time": [0, 1], "y": [1.0, 3.0]})
    plain, changed = (
        jm.simulate(
            one_marker(f"{side} ~ time", measurements=seen), SUBJECTS, visits=[0, 1], random_seed=1
        ).cohort.measurements.y
        for side in ("y", left)
    )
    np.testing.assert_allclose(forward(changed), plain, atol=1e-9)


@pytest.mark.parametrize(
    ("left", "message"), [("sqrt(y)", "no value of 'y' gives"), ("abs(y)", "does not say what")]
)
def test_a_left_side_with_no_inverse_is_refused(left, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.simulate(one_marker(f"{left} ~ time"), SUBJECTS, visits=[0, 1], random_seed=1)


def test_shared_and_correlated_effects_give_the_likelihoods_trajectories():
    model = jm.JointModel(
        {
            "b": jm.Marker("b ~ time + a", random=jm.Shared("a")),
            "a": jm.Marker("a ~ time * x", random="time"),
        }
    )
    covariance = [[1.0, -0.3], [-0.3, 0.25]]
    values = {
        ("a", "coef"): [1.0, 0.5, -0.4, 0.2],
        ("b", "coef"): [0.0, 1.0, 0.7],
        ("b", "loading"): [2.0, -1.0],
        ("a", "sigma"): 0.5,
        ("b", "sigma"): 1e-9,
        ("random", "covariance"): covariance,
    }
    fit = model.at(values, jm.Cohort(SUBJECTS, visit_table(a=[0.0, 1.0], b=[0.0, 1.0])))
    cohort, truth = jm.simulate(fit, SUBJECTS, visits=[0, 1, 3], random_seed=1)
    np.testing.assert_allclose(truth.cov(), covariance, atol=0.08)
    u, rows = truth.to_numpy()[cohort.visit_subject].T, cohort.measurements
    expected = rows.time + 0.7 * rows.a + 2 * u[0] - u[1] * rows.time
    np.testing.assert_allclose(rows.b, expected, atol=1e-7)

    arrays = make_arrays(design_of(fit), cohort)
    evaluator = Evaluator(arrays)
    curve = evaluator.function([evaluator.trajectory("a", arrays.table.slots())])
    (mean,) = curve(parameter_draws(fit)[0, 0], truth.to_numpy().T.copy())
    assert stats.kstest((rows.a - mean) / 0.5, "norm").pvalue > 0.01


def test_a_label_that_changes_between_visits_beside_an_event():
    visits = visit_table(lab=["north", "south"]).assign(time=[1.0, 2.0] * N)
    model = jm.JointModel(
        {"y": jm.Marker("y ~ lab", random="0")}, {"death": jm.Event("1", jm.Exponential())}
    )
    values = {("y", "coef"): [0.0, 1.0], ("y", "sigma"): 1e-9, ("death", "log_rate"): -1.0}
    fit = model.at(values, jm.Cohort(SUBJECTS, visits.assign(y=1.0)))
    rows = jm.simulate(fit, SUBJECTS, visits=visits, random_seed=1).cohort.measurements
    np.testing.assert_allclose(rows.y, rows.lab == "south", atol=1e-7)
    with pytest.raises(jm.DataError, match="column 'lab'"):
        jm.simulate(fit, SUBJECTS, visits=[1, 2], random_seed=1)
    with pytest.raises(jm.DataError, match="'lab' is missing"):
        jm.simulate(fit, SUBJECTS, visits=visits.replace("south", None), random_seed=1)


@pytest.mark.parametrize(
    ("formulas", "message"),
    [
        (["a ~ b", "b ~ a"], "covariates of each other"),
        (["a ~ 1", "log(a) ~ 1"], "for the marker 'second'"),
        (["a ~ 1", "b ~ step(a)"], r"for step\(\)"),
    ],
)
def test_markers_that_cannot_be_drawn_in_turn_are_refused(formulas, message):
    markers = {n: jm.Marker(f, "0") for n, f in zip(["first", "second"], formulas, strict=True)}
    model = jm.JointModel(markers)
    cohort = jm.Cohort(SUBJECTS, visit_table(a=[1.0, 2.0, 3.0], b=[1.0, 2.0, 3.0]))
    fit = model.at(dict.fromkeys(model.prior_table(cohort).index, 1.0), cohort)
    with pytest.raises(jm.ModelError, match=message):
        jm.simulate(fit, SUBJECTS, visits=[0, 1])


def test_readings_beyond_limits_are_reported_as_a_laboratory_would():
    fit, visits = one_marker("log(y) ~ time"), visit_table(lod=[0.5, 1.0])
    exact = jm.simulate(fit, SUBJECTS, visits=visits, random_seed=1).cohort.measurements
    limits = {"y": {"lower": "lod", "upper": 3}}
    cohort, _ = jm.simulate(fit, SUBJECTS, visits=visits, limits=limits, random_seed=1)
    readings = jm.Cohort(cohort.subjects, cohort.measurements).readings("y")
    below, above = exact.y <= exact.lod, exact.y >= 3
    assert min(below.sum(), above.sum()) > 100
    np.testing.assert_array_equal(readings.lower, np.where(below, -np.inf, exact.y.clip(upper=3)))
    np.testing.assert_array_equal(readings.upper, np.where(above, np.inf, exact.y.clip(exact.lod)))


def test_an_endpoint_ends_follow_up_at_its_confirming_reading():
    rule = jm.Threshold("y", 1.2, consecutive=2, dating="confirmation")
    markers, values = {"y": jm.Marker("y ~ time")}, LINE | {("y", "sigma"): 0.4}
    model = jm.JointModel(markers, endpoints={"recurrence": rule})
    options = {"visits": range(6), "random_seed": 1}
    cohort, _ = jm.simulate(model.at(values, jm.Cohort(SUBJECTS)), SUBJECTS, **options)
    whole, _ = jm.simulate(one_marker("y ~ time"), SUBJECTS, **options)
    high = whole.measurements.y.to_numpy().reshape(N, 6) >= 1.2
    twice = high[:, 1:] & high[:, :-1]
    np.testing.assert_array_equal(cohort.status == "recurrence", twice.any(axis=1))
    np.testing.assert_array_equal(cohort.exit_time, np.where(twice.any(1), twice.argmax(1) + 1, 5))
    assert len(model.prior_table(cohort))


def test_gaps_in_modelled_covariates_are_drawn_from_their_models():
    rng = np.random.default_rng(1)
    subjects = SUBJECTS.assign(
        chol=np.where(np.arange(N) < 10, rng.uniform(1, 2, N), np.nan),
        arm=np.where(np.arange(N) < 10, np.resize(["a", "b", "c"], N), None),
    )
    model = jm.JointModel(
        {"y": jm.Marker("y ~ log(chol) + arm + dose", random="0")},
        {"death": jm.Event("log(chol)", jm.Exponential())},
        missing={
            "chol": jm.Covariate("x"),
            "arm": jm.Covariate("1"),
            "dose": jm.Covariate("time"),
        },
    )
    values = {
        ("y", "coef"): [0.0, 1.0, 10.0, 20.0, 2.0],
        ("y", "sigma"): 1e-9,
        ("death", "log_rate"): 0.0,
        ("death", "log(chol)"): -1.0,
        ("p(chol)", "coef"): [1.0, 0.5],
        ("p(chol)", "sigma"): 0.3,
        ("p(arm=b)", "Intercept"): np.log(2),
        ("p(arm=c)", "Intercept"): np.log(3),
        ("p(dose)", "coef"): [1.0, -1.0],
        ("p(dose)", "sigma"): 0.2,
        ("random", "sd[p(dose):Intercept]"): 1.0,
    }
    seen = visit_table(y=[0.0, 1.0], dose=[0.0, 1.0, 2.0, np.nan])
    fit = model.at(values, jm.Cohort(subjects, seen))
    cohort, truth = jm.simulate(fit, subjects, visits=[0, 1], horizon=1e4, random_seed=1)
    filled, rows = cohort.subjects, cohort.measurements
    assert (
        filled[:10][["chol", "arm"]].values.tolist()
        == subjects[:10][["chol", "arm"]].values.tolist()
    )
    assert stats.kstest((np.log(filled.chol) - 1 - filled.x / 2)[10:] / 0.3, "norm").pvalue > 0.01
    counts = filled.arm[10:].value_counts()[["a", "b", "c"]]
    assert stats.chisquare(counts, (N - 10) * np.array([1, 2, 3]) / 6).pvalue > 0.01
    own = truth["p(dose):Intercept"].to_numpy()[cohort.visit_subject]
    assert stats.kstest((rows.dose - 1 + rows.time - own) / 0.2, "norm").pvalue > 0.01
    baseline = np.log(filled.chol) + filled.arm.map({"a": 0, "b": 10, "c": 20}).astype(float)
    np.testing.assert_allclose(
        rows.y, baseline[cohort.visit_subject].values + 2 * rows.dose, 0, 1e-7
    )
    assert stats.kstest(truth.death.to_numpy() / filled.chol, "expon").pvalue > 0.01


def hidden(**options):
    events = {
        "onset": jm.HiddenEvent("1", jm.Exponential(), **options),
        "death": jm.Event("1", jm.Exponential()),
    }
    values = {("onset", "log_rate"): np.log(0.2), ("death", "log_rate"): np.log(0.1)}
    model = jm.JointModel(events=events)
    return model, model.at(values, jm.Cohort(SUBJECTS))


def test_exam_results_follow_the_accuracy_of_their_kind():
    model, fit = hidden(
        sensitivity=jm.By("kind", {"plain": 0.6, "guided": 0.9}),
        specificity=jm.By("kind", {"guided": 1.0, "plain": 0.8}),
        prevalence=0.25,
        after_positive="continue",
    )
    exams = pd.DataFrame({"time": [0, 1, 2, 4], "kind": ["plain", "guided"] * 2})
    cohort, truth = jm.simulate(fit, SUBJECTS, exams=exams, censoring=5, random_seed=1)
    assert stats.binomtest((truth.onset == 0).sum(), N, 0.25).pvalue > 0.01
    assert set(cohort.status) == {"censored", "death"}
    ill = truth.onset.to_numpy()[cohort.exam_subject] <= cohort.exam_time
    chances = {("plain", 1): 0.6, ("guided", 1): 0.9, ("plain", 0): 0.2, ("guided", 0): 0.0}
    for key, results in cohort.exams.groupby(["kind", ill]).positive:
        assert stats.binomtest(results.sum(), len(results), chances[key]).pvalue > 0.005
    assert len(model.prior_table(cohort))


def test_records_are_as_frequent_as_the_closed_form_says():
    model, fit = hidden(sensitivity=0.75)
    subjects = pd.DataFrame({"id": range(20_000)})
    cohort, _ = jm.simulate(fit, subjects, exams=[1, 2, 4], censoring=5, random_seed=1)
    records = cohort.subjects
    for status, time, log_chance in [("censored", 5, -1.1603223859), ("onset", 4, -1.9991543947)]:
        count = ((records.status == status) & (records.time == time)).sum()
        assert stats.binomtest(count, len(records), np.exp(log_chance)).pvalue > 0.01
    assert len(model.prior_table(cohort))
