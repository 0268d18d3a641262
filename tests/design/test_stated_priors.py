"""A prior that the user states owes nothing to the cohort."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.interpolate import BSpline

import mcicjm as jm
from mcicjm.design import Design, make_arrays, plan_priors

SPLINE, SMOOTHING = jm.PSpline(df=6, end=9), 0.2
KNOTS = np.array([0, 0, 0, 0, 3, 6, 9, 9, 9, 9])


@pytest.fixture
def cohorts(tables, cohort):
    """The second is smaller, older and shorter, with higher readings."""
    subjects, measurements, exams = (t[t["id"] <= 40].assign(time=t["time"] / 2) for t in tables)
    subjects = subjects.assign(age=subjects["age"] + 10)
    measurements = measurements.assign(psa=measurements["psa"] * 5)
    return cohort, jm.Cohort(subjects, measurements, exams, unit="years")


def linear_map(model, cohort):
    """The plan, its scalars, and the matrix that takes those and the wiggles to the parameters."""
    plan = plan_priors(make_arrays(*Design.learn(model, cohort)))
    sources = [source for source in plan.sources if source.moves]
    moves = [source.moves for source in sources] + [m for w in plan.wiggles for m in w.moves]
    matrix = np.zeros((len(moves) + 2, len(moves)))
    for column, move in enumerate(moves):
        matrix[list(move), column] = list(move.values())
    return plan, sources, matrix[2:]


def log_prior(model, cohort):
    """At three fixed vectors of parameters, given the smoothing SD. All priors must be normal."""
    _, sources, matrix = linear_map(model, cohort)
    mean, sd = np.zeros(len(matrix)), np.full(len(matrix), SMOOTHING)
    for k, source in enumerate(sources):
        mean[k], sd[k] = (source.unknown.prior.parameters[name] for name in ("mu", "sigma"))
    points = np.random.default_rng(0).uniform(0.1, 1, (len(matrix), 3))
    density = stats.norm(mean, sd).logpdf(np.linalg.solve(matrix, points).T)
    return density.sum(axis=1) - np.linalg.slogdet(matrix)[1]


@pytest.mark.parametrize(
    "baseline", [SPLINE, jm.Weibull(), jm.Exponential(), jm.PiecewiseConstant([1, 2])]
)
@pytest.mark.parametrize("hazard", ["age + value(psa)", "age + value(psa) + strata(sex)"])
def test_the_log_prior_is_the_same_on_two_cohorts(cohorts, model_of, baseline, hazard):
    keys = [s.key for s in linear_map(model_of(hazard=hazard, baseline=baseline), cohorts[0])[1]]
    priors = {key: jm.Prior("Normal", mu=k + 5, sigma=1) for k, key in enumerate(keys)}
    model = model_of(hazard=hazard, baseline=baseline, priors=priors)
    assert_allclose(*(log_prior(model, cohort) for cohort in cohorts), rtol=1e-9)

    del priors["psa", "Intercept"]
    model = model_of(hazard=hazard, baseline=baseline, priors=priors)
    assert not np.allclose(*(log_prior(model, cohort) for cohort in cohorts), rtol=1e-4)


@pytest.mark.parametrize("stated", [["level"], ["trend"], ["level", "trend"]])
def test_what_a_spline_prior_is_placed_on(cohort, model_of, stated):
    """A stated prior is on the least-squares line up to ``end``. A default stays where it was."""

    def readers(terms):
        priors = {("treatment", term): jm.Prior("Normal", mu=0, sigma=1) for term in terms}
        plan, sources, matrix = linear_map(model_of(baseline=SPLINE, priors=priors), cohort)
        return plan, dict(zip([s.key for s in sources], np.linalg.inv(matrix), strict=False))

    plan, expected = readers([])
    first = plan.layout.position["treatment", "log_baseline[0]"] - 2
    time = (np.arange(9000) + 0.5) / 1000
    rise, mean = np.polyfit(time / 9 - 0.5, BSpline(KNOTS, np.eye(6), 3)(time), 1)
    for term in stated:
        expected["treatment", term] = np.zeros(len(expected["treatment", term]))
        expected["treatment", term][first : first + 6] = {"level": mean, "trend": rise}[term]
    for key, found in readers(stated)[1].items():
        assert_allclose(found, expected[key], atol=1e-5, err_msg=str(key))


def test_a_spline_keeps_its_freedom_past_the_follow_up():
    """Wiggles that live only there are 0 at time 0, sometimes exactly."""
    rng, spline = np.random.default_rng(0), jm.PSpline(df=12, end=10)
    for _ in range(200):
        wiggles = spline.structure(0.0, np.sort(rng.uniform(0, 5, 400)), 30).wiggles
        assert np.linalg.matrix_rank(wiggles) == 10
