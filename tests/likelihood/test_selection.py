"""Delayed entry, against integrals over the random effects done by brute force."""

import dataclasses

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
import study_designs as designs
from likelihood.oracles import Point
from numpy.testing import assert_allclose
from scipy import special, stats

import mcicjm as jm
from mcicjm.inference import stand_ins
from mcicjm.likelihood import kernels

FLAT, START = jm.Exponential(), 60.0
SUBJECTS = pd.DataFrame(
    {
        "id": range(5),
        "entry": START + np.array([0, 0.5, 3, 6, 9]),
        "time": START + np.array([4, 5, 4.5, 9, 10]),
        "status": ["death", "censored", "death", "censored", "death"],
        "x": [0.3, -1, 0.5, 1.2, 0],
        "c": [np.nan, 0.5, np.nan, 1.4, -1],
        "b": [1, 0, np.nan, 1, 0],
        "g": ["p", "q", "r", None, "q"],
    }
)
VISITS = pd.DataFrame(
    {
        "id": np.repeat(range(5), 2),
        "time": np.repeat(SUBJECTS.entry, 2) + np.tile([0, 1], 5),
        "y": [0.1, 0.4, -0.6, -0.2, 1.5, 1.1, 0.2, 0.9, 0.0, 1.0],
    }
)
EXAMS = pd.DataFrame({"id": [1, 3], "time": [START + 2, START + 8], "positive": False})
COHORT = jm.Cohort(SUBJECTS, VISITS, EXAMS, entry_time="entry")
MARKER = {"y": jm.Marker("y ~ time", random="time")}
# The marker is 0.1 (t - START) plus a level at START and a slope, which have this covariance.
COVARIANCE, SHIFT = np.array([[0.8, 0.03], [0.03, 0.04]]), np.array([[1, -START], [0, 1]])
VALUES = {
    ("y", "Intercept"): -0.1 * START,
    ("y", "time"): 0.1,
    ("y", "sigma"): 0.5,
    ("random", "covariance"): SHIFT @ COVARIANCE @ SHIFT.T,
    ("death", "log_rate"): np.log(0.06),
}
GRID = np.stack(np.meshgrid(*[np.linspace(-7, 7, 141)] * 2)).reshape(2, -1)
PRIOR, EFFECTS = special.softmax(-(GRID**2).sum(axis=0) / 2), np.linalg.cholesky(COVARIANCE) @ GRID


def cumulative(log_hazard, lower, upper, effects=EFFECTS):
    """The integral of a hazard that is a function of the marker, at each of the effects."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    time = (lower + (upper - lower) * (nodes + 1) / 2 - START)[:, None]
    marker = effects[0] + (0.1 + effects[1]) * time
    return (upper - lower) / 2 * weights @ np.exp(log_hazard(marker))


def entry_terms(point):
    return [point.run(term) for term in point.density.of_entry()]


@pytest.mark.parametrize(
    ("term", "transform", "tolerance"),
    [
        ("value(y)", lambda m: m, 5e-5),
        ("expit(value(y))", special.expit, 5e-5),
        ("square(value(y))", lambda m: -(m**2) / 4, 2e-3),
    ],
)
def test_an_entrants_effects_are_weighted_by_survival(term, transform, tolerance):
    model = jm.JointModel(MARKER, {"death": jm.Event(f"x + {term}", FLAT)})
    strength = -0.9 / 4 if "square" in term else 0.9
    point = Point(
        model, COHORT, VALUES | {("death", "x"): 0.5, ("death", term): strength}, splits=1
    )
    point.effects = SHIFT @ point.effects
    own, (survival, mean) = np.linalg.solve(SHIFT, point.effects), entry_terms(point)
    for i, row in SUBJECTS.iterrows():

        def log_hazard(marker, row=row):
            return np.log(0.06) + 0.5 * row.x + 0.9 * transform(marker)

        spent = cumulative(log_hazard, START, row.entry, own[:, [i]])
        assert survival[i] == pytest.approx(-spent[0], abs=1e-7)
        expected = np.log(PRIOR @ np.exp(-cumulative(log_hazard, START, row.entry)))
        assert -mean[i] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("prevalence", [0, 0.1])
def test_a_hidden_event_selects_too(prevalence):
    onset = jm.HiddenEvent("value(y)", FLAT, sensitivity=0.8, prevalence=prevalence)
    model = jm.JointModel(MARKER, {"ill": onset, "death": jm.Event("value(y)", FLAT)})
    values = {("death", "value(y)"): 0.9, ("ill", "value(y)"): -0.7, ("ill", "log_rate"): -2.0}
    mean = entry_terms(Point(model, COHORT, VALUES | values, splits=1))[-1]
    for i, entry in enumerate(SUBJECTS.entry):
        spent = cumulative(lambda m: np.log(0.06) + 0.9 * m, START, entry)
        spent += cumulative(lambda m: -2 - 0.7 * m, START, entry)
        assert -mean[i] == pytest.approx(np.log(PRIOR @ np.exp(-spent)), abs=5e-5)


@pytest.mark.parametrize(("name", "tolerance"), [("c", 5e-5), ("b", 1e-3), ("g", 1e-2)])
def test_a_covariate_that_the_effects_predict_is_conditioned_on(name, tolerance):
    """For a category, only two moments of the conditional distribution are matched."""
    model = jm.JointModel(MARKER, {"death": jm.Event(f"{name} + value(y)", FLAT)}, missing="model")
    owners = {"c": ["p(c)"], "b": ["p(b=1)"], "g": ["p(g=q)", "p(g=r)"]}[name]
    values = VALUES | {("death", "value(y)"): 0.9}
    for k, owner in enumerate(owners):
        values |= {(owner, "loading[y:Intercept]"): 0.8 - k, (owner, "loading[y:time]"): 2.0}
    point = Point(model, COHORT, values, splits=1)
    point.effects = SHIFT @ point.effects
    table, mean = point.arrays.table, entry_terms(point)[-1]
    etas = [point.values[o, "Intercept"] + [0.8 - k, 2.0] @ EFFECTS for k, o in enumerate(owners)]
    given = point.run(point.evaluator.graph.completed["c"]) if name == "c" else table.values(name)
    for case, value in enumerate(given):
        if name == "c":
            chance = stats.norm.pdf(value, etas[0], point.values["p(c)", "sigma"])
        else:
            level = "pqr".index(value) if name == "g" else int(value)
            chance = special.softmax([0 * etas[0], *etas], axis=0)[level]
        term = (f"g[T.{value}]", 1) if name == "g" else (name, value)
        rate = np.log(0.06) + point.values.get(("death", term[0]), 0.0) * term[1]
        entry = SUBJECTS.entry[table.subject[case]]
        survival = np.exp(-cumulative(lambda m, rate=rate: rate + 0.9 * m, START, entry))
        expected = np.log(np.average(survival, weights=PRIOR * chance))
        assert -mean[case] == pytest.approx(expected, abs=tolerance)


def test_the_marginal_likelihood_and_a_risk():
    """Through the public calls. Without the selection term they differ by far more."""
    model = jm.JointModel(MARKER, {"death": jm.Event("value(y)", FLAT)})
    fit = model.at(VALUES | {("death", "value(y)"): 0.9}, COHORT)

    def log_hazard(marker):
        return np.log(0.06) + 0.9 * marker

    scores, risks = [], []
    for i, row in SUBJECTS.iterrows():
        visits = VISITS[VISITS.id == i]
        time, y = (visits[name].to_numpy()[:, None] for name in ("time", "y"))
        marker = EFFECTS[0] + (0.1 + EFFECTS[1]) * (time - START)
        weights = PRIOR * stats.norm.pdf(y, marker, 0.5).prod(axis=0)
        weights *= np.exp(-cumulative(log_hazard, START, row.time))
        risks.append(1 - np.average(np.exp(-cumulative(log_hazard, row.time, 70)), weights=weights))
        if row.status == "death":
            weights *= np.exp(log_hazard(EFFECTS[0] + (0.1 + EFFECTS[1]) * (row.time - START)))
        scores.append(weights.sum() / (PRIOR @ np.exp(-cumulative(log_hazard, START, row.entry))))
    assert_allclose(jm.held_out_score(fit, COHORT).elpd_i, np.log(scores), atol=5e-3)
    found = jm.predict_risk(fit, COHORT.select([1, 3]), times=70).risk
    assert_allclose(found, np.array(risks)[[1, 3]], atol=2e-3)

    naive = dataclasses.replace(model, selection=False).at(
        VALUES | {("death", "value(y)"): 0.9}, COHORT
    )
    assert np.abs(jm.held_out_score(naive, COHORT).elpd_i - np.log(scores)).max() > 0.1


@pytest.mark.parametrize("hazard", ["x + value(y)", "c + b + value(y)", "expit(value(y))"])
def test_the_gradient(hazard):
    """It leaves out how the rule moves with the parameters, which is as small as its error."""
    events = {"death": jm.Event(hazard, jm.Weibull(), frailty=True)}
    shifted = SUBJECTS.assign(entry=SUBJECTS.entry - START, time=SUBJECTS.time - START)
    cohort = jm.Cohort(shifted, VISITS.assign(time=VISITS.time - START), entry_time="entry")
    point = Point(jm.JointModel(MARKER, events, missing="model"), cohort)
    evaluator, total = point.evaluator, pt.add(*point.density.of_entry()).sum()
    value, exact = evaluator.function([total]), point.run(pt.grad(total, evaluator.parameters))
    steps = 1e-5 * np.eye(len(point.vector))
    sides = [
        [value(point.vector + side * step, point.effects, noise=point.noise)[0] for step in steps]
        for side in (1, -1)
    ]
    assert_allclose(exact[2:], (np.subtract(*sides) / 2e-5)[2:], rtol=1e-3, atol=5e-4)


def test_the_kernel_on_hard_cases():
    """Up to three hazards with a level and a slope in any direction, and survival down to 1e-6."""
    rng, count = np.random.default_rng(0), 150
    blocks = rng.integers(1, 4, count)
    case, time = np.repeat(np.arange(count), blocks), np.linspace(0, 1, 8)
    sizes = rng.choice([0.05, 0.3, 0.7, 1.2], count)[case, None]
    level, trend = rng.normal(size=(2, 3, len(case), 1)) * sizes / 3**0.5
    slopes = level + trend * time
    logs = rng.uniform(-5, 1.5, count)[case, None] + rng.normal(size=(len(case), 1)) * time
    weights, starts = (
        np.tile(np.r_[np.full(7, 1 / 7), 0], (len(case), 1)),
        np.r_[0, blocks.cumsum()],
    )
    values = np.vstack([logs[None], logs + slopes]).reshape(4, -1)

    def run(cases):
        own = np.where(np.isin(case, cases)[:, None], weights, 0).ravel()
        *layout, lanes = kernels.pack_nodes(case.repeat(8), own, count)
        return kernels.log_mean_survival.run(values, *layout, kernels.hermite_rules())[0][lanes]

    found = run(np.arange(count))
    # No case depends on those in the other lanes, and one with no time before entry gives 0.
    assert_allclose(run(np.arange(0, count, 3)), found * (np.arange(count) % 3 == 0), atol=1e-13)
    axis = np.linspace(-9, 9, 61)
    grid = np.stack(np.meshgrid(axis, axis, axis)).reshape(3, -1)
    log_prior = special.log_softmax(-(grid**2).sum(axis=0) / 2)
    expected = [
        special.logsumexp(
            log_prior
            - (weights[own] * np.exp(logs[own])).ravel()
            @ np.exp(slopes[:, own].reshape(3, -1).T @ grid)
        )
        for own in map(slice, starts[:-1], starts[1:])
    ]
    assert_allclose(found, expected, atol=1e-4)


def test_simulated_entrants_are_survivors():
    model = jm.JointModel(MARKER, {"death": jm.Event("value(y)", FLAT)})
    fit = model.at(VALUES | {("death", "value(y)"): 1.5}, COHORT)
    subjects = pd.DataFrame({"entry": np.repeat([START, START + 9], 3000)})
    options = {"visits": [], "censoring": START + 10, "entry_time": "entry", "random_seed": 1}
    truth = jm.simulate(fit, subjects, **options).truth[["y:Intercept", "y:time"]].to_numpy()
    for own, entry in zip(
        np.split(np.linalg.solve(SHIFT, truth.T), 2, axis=1), (0, 9), strict=True
    ):
        weights = PRIOR * np.exp(
            -cumulative(lambda m: np.log(0.06) + 1.5 * m, START, START + entry)
        )
        sd = np.sqrt(np.diag(np.cov(EFFECTS, aweights=weights, ddof=0)))
        gap = own.mean(axis=1) - np.average(EFFECTS, axis=1, weights=weights)
        assert (np.abs(gap) < 3.5 * sd / 3000**0.5).all()
        assert_allclose(own.std(axis=1), sd, rtol=0.05)


def test_a_covariate_informs_the_effects_when_observed_and_not_when_set():
    model = jm.JointModel(MARKER, {"death": jm.Event("c + value(y)", FLAT)}, missing="model")
    values = {("death", "value(y)"): 0.9, ("death", "c"): 0, ("p(c)", "Intercept"): 0}
    values |= {("p(c)", "sigma"): 0.5, ("p(c)", "loading[y:Intercept]"): 1.0}
    fit = model.at(VALUES | values, COHORT)
    risk = 1 - np.exp(-cumulative(lambda m: np.log(0.06) + 0.9 * m, START, START + 5))
    given = PRIOR * stats.norm.pdf(1.5, EFFECTS[0], 0.5)
    patients = pd.DataFrame({"id": range(2000), "entry": START, "c": 1.5})
    patient = jm.Cohort(patients[:1], entry_time="entry")
    found = jm.predict_risk(fit, patient, times=START + 5).risk.item()
    assert found == pytest.approx(np.average(risk, weights=given), abs=3e-3)
    found = jm.cumulative_incidence(fit, {"c": 1.5}, [START + 5]).risk.item()
    assert found == pytest.approx(PRIOR @ risk, abs=3e-3)
    cohort, _ = jm.simulate(
        fit, patients, visits=[], censoring=START + 5, entry_time="entry", random_seed=1
    )
    assert np.mean(cohort.status == "death") == pytest.approx(
        np.average(risk, weights=given), abs=0.035
    )


def test_stand_ins_give_the_whole_cohorts_sum():
    cohort = jm.Cohort(*designs.PREVALENT.tables(np.random.default_rng(0), 400), entry_time="entry")
    model = jm.JointModel(MARKER, {"death": jm.Event("x + value(y)", jm.PSpline(start=0, end=11))})
    point, rng = Point(model, cohort), np.random.default_rng(1)

    def draw():
        return point.vector + np.r_[0, 0, rng.normal(0, 0.04, len(point.vector) - 2)]

    few, fresh = stand_ins.choose_stand_ins(point.arrays, draw), [draw() for _ in range(20)]
    assert len(few.subjects) <= 128
    whole = stand_ins.entry_terms(point.arrays)(fresh).sum(axis=1)
    assert whole.std() > 3
    assert np.std(stand_ins.entry_terms(few.of(point.arrays))(fresh) @ few.weights - whole) < 0.02


def test_a_covariate_with_no_effect_has_none_when_standardised():
    """Though it predicts an incomplete one, whose residual says something of the effects."""
    model = jm.JointModel(MARKER, {"death": jm.Event("x + c + value(y)", FLAT)}, missing="model")
    values = {("death", "value(y)"): 0.9, ("death", "c"): 0, ("death", "x"): 0, ("p(c)", "x"): 1}
    values |= {
        ("p(c)", "Intercept"): 0,
        ("p(c)", "sigma"): 0.5,
        ("p(c)", "loading[y:Intercept]"): 1,
    }
    fit = model.at(VALUES | values, COHORT)
    low, high = jm.cumulative_incidence(fit, {"x": [0, 1]}, [START + 5], over=COHORT).risk
    assert low == pytest.approx(high, abs=2e-3)
