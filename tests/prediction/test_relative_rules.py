"""Forecasts of rules relative to a baseline, a nadir or a peak, against whole simulated records."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from prediction.cases import record
from results.handmade import with_draws
from scipy import special, stats

import mcicjm as jm

COUNT = 400_000
VISITS = np.array([3, 4, 5, 6.5, 7, 8])
READINGS = [(0, 3.0), (1, 2.1), (2, 2.9)]
MEAN, COVARIANCE = np.array([1.0, 0.0]), np.array([[0.25, 0.01], [0.01, 0.02]])


def rule(threshold, **options):
    return jm.Threshold("y", threshold, **{"dating": "confirmation", "consecutive": 1} | options)


def fit(left="log(y)", family=None, more=(("sigma", 0.25),), mean=MEAN, death=False):
    marker = jm.Marker(f"{left} ~ time", "time", family or jm.Gaussian())
    values = {("y", "coef"): mean, ("random", "covariance"): COVARIANCE}
    values |= {("y", name): value for name, value in more}
    if death:
        values |= {("death", "value(y)"): 0.8, ("death", "log_rate"): -3.5}
    events = {"death": jm.Event("value(y)", jm.Exponential())} if death else {}
    return jm.JointModel({"y": marker}, events).at(values, record(end=12))


def brute_force(given, readings, density, draw, mean=MEAN, death=False, limits=(-np.inf, np.inf)):
    """The risk by each visit: lines from the population, weighted by the record, and replayed."""
    rng = np.random.default_rng(7)
    a, b = rng.multivariate_normal(mean, COVARIANCE, 3 * COUNT).T

    def hazard(time):
        return death * np.exp(-3.5 + 0.8 * a) * np.expm1(0.8 * b * time) / (0.8 * b)

    weights = np.exp(-hazard(2))
    for time, y in readings:
        weights *= density(y, a + b * time)
    a, b = np.array([a, b])[:, rng.choice(len(a), COUNT, p=weights / weights.sum())]
    dies = hazard(2) + rng.standard_exponential(COUNT)

    reference, run, met, last, risks = None, 0, np.zeros(COUNT, bool), 0, []
    future = [(time, np.clip(draw(rng, a + b * time), *limits)) for time in VISITS]
    for time, y in [*readings, *future]:
        if reference is not None:
            level = reference + given.threshold if given.plus else reference * given.threshold
            if given.direction == "above":
                qualifies = (y >= level - 1e-9) & (y > reference)
            else:
                qualifies = (y <= level + 1e-9) & (y < reference)
            run = (run * (time - last <= (given.window or np.inf)) + 1) * qualifies
            met |= (run >= given.consecutive) & (hazard(time) < dies)
        update = {"nadir": np.minimum, "peak": np.maximum, "baseline": lambda first, _: first}
        reference = y if reference is None else update[given.plus or given.times](reference, y)
        last = time
        risks.append(met.mean())
    return risks[len(readings) :]


def lognormal(sigma=0.25):
    return (
        lambda y, eta: stats.norm.pdf(np.log(y), eta, sigma),
        lambda rng, eta: np.exp(rng.normal(eta, sigma)),
    )


def forecast(idata, given, readings, **options):
    patient = record(readings=readings, end=2)
    options = {"samples": 2**13} | options
    return jm.predict_crossing(idata, patient, times=VISITS, rule=given, **options)


@pytest.mark.parametrize("readings", [READINGS, []], ids=["with readings", "no baseline yet"])
@pytest.mark.parametrize(
    "given",
    [
        rule(2, plus="nadir"),
        rule(1.3, times="nadir", consecutive=2, window=1.2),
        rule(1.5, times="baseline", consecutive=2),
        rule(0.6, times="baseline", direction="below"),
        rule(-1, plus="baseline", direction="below", consecutive=3),
        rule(0.6, times="peak", direction="below", consecutive=2),
    ],
    ids=str,
)
def test_against_simulated_records_with_a_competing_death(given, readings):
    expected = brute_force(given, readings, *lognormal(), death=True)
    assert 0.04 < expected[-1] < 0.9
    assert_allclose(forecast(fit(death=True), given, readings)["risk"], expected, atol=0.004)


def test_little_noise_and_a_wide_population():
    given = rule(1.05, times="nadir")
    found = forecast(fit(more=[("sigma", 0.02)]), given, [])
    assert_allclose(found["risk"], brute_force(given, [], *lognormal(0.02)), atol=0.004)


def grade_above(eta):
    return np.array([special.expit(eta - cut) for cut in (-np.inf, 0, 1.5, 3, np.inf)])


FAMILIES = {
    "Student's t": (
        {"family": jm.StudentT(3)},
        rule(1.8, times="nadir"),
        READINGS,
        lambda y, eta: stats.t.pdf(np.log(y), 3, eta, 0.25),
        lambda rng, eta: np.exp(eta + 0.25 * rng.standard_t(3, len(eta))),
    ),
    "a falling transform": (
        {"left": "I(-log(y))", "mean": -MEAN},
        rule(1, plus="nadir"),
        READINGS,
        lambda y, eta: stats.norm.pdf(-np.log(y), eta, 0.25),
        lambda rng, eta: np.exp(-rng.normal(eta, 0.25)),
    ),
    "a square root that reaches 0": (
        {"left": "sqrt(y)"},
        rule(-0.5, plus="peak", direction="below"),
        [(0, 0.3)],
        lambda y, eta: stats.norm.pdf(np.sqrt(y), eta, 0.25),
        lambda rng, eta: np.maximum(rng.normal(eta, 0.25), 0) ** 2,
    ),
    "counts": (
        {"left": "y", "family": jm.Poisson(), "more": ()},
        rule(3, times="nadir", consecutive=2),
        [(0, 3), (1, 2)],
        lambda y, eta: stats.poisson.pmf(y, np.exp(eta)),
        lambda rng, eta: rng.poisson(np.exp(eta)),
    ),
    "gamma": (
        {"left": "y", "family": jm.Gamma(), "more": [("shape", 12)]},
        rule(2, plus="nadir"),
        READINGS,
        lambda y, eta: stats.gamma.pdf(y, 12, scale=np.exp(eta) / 12),
        lambda rng, eta: rng.gamma(12, np.exp(eta) / 12),
    ),
    "grades": (
        {
            "left": "y",
            "family": jm.Ordinal([1, 2, 3, 4]),
            "more": [("threshold[2|3]", 1.5), ("threshold[3|4]", 3)],
        },
        rule(-2, plus="peak", direction="below"),
        [(0, 2)],
        lambda y, eta: grade_above(eta)[y - 1] - grade_above(eta)[y],
        lambda rng, eta: (rng.random(len(eta)) < grade_above(eta)).sum(axis=0),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_other_families_and_transforms(name):
    options, given, readings, density, draw = FAMILIES[name]
    expected = brute_force(given, readings, density, draw, options.get("mean", MEAN))
    assert 0.04 < expected[-1] < 0.9
    assert_allclose(forecast(fit(**options), given, readings)["risk"], expected, atol=0.004)


def test_a_nadir_stops_at_the_assay_limit():
    given, readings = rule(1.5, times="nadir"), [(0, 3.0), (2, 2.2)]
    free, limited = (
        brute_force(given, readings, *lognormal(), limits=(floor, np.inf)) for floor in (0, 2.0)
    )
    assert free[-1] > limited[-1] + 0.1
    limits = {"y": {"lower": 2.0}}
    assert_allclose(forecast(fit(), given, readings, limits=limits)["risk"], limited, atol=0.004)

    subjects = pd.DataFrame({"id": [1, 2], "time": 2})
    visits = pd.DataFrame({"id": [1, 1, 2], "time": [0, 2, 0], "y": [3.0, 2.2, "<2"]})
    stated = jm.Cohort(subjects[:1], visits[:2], limits=limits)
    for cohort, option, expected in [
        (jm.Cohort(subjects, visits), None, limited),
        (stated, None, limited),
        (stated, {}, free),
    ]:
        found = jm.predict_crossing(
            fit(), cohort, times=VISITS, rule=given, limits=option, samples=2**13
        )
        assert_allclose(found["risk"][: len(VISITS)], expected, atol=0.004)
    with pytest.raises(jm.ModelError, match="must be numbers"):
        forecast(fit(), given, readings, limits={"y": {"lower": "lod"}})


def test_a_known_baseline_is_a_fixed_threshold_and_so_are_the_intervals():
    idata = with_draws(fit(family=jm.StudentT(), more=[("sigma", 0.25), ("df", 4)]), {
        ("y", "df"): [2.5, 30], ("y", "sigma"): [0.2, 0.3]
    })  # fmt: skip
    options = {"dating": "interval", "consecutive": 2}
    relative = forecast(idata, rule(1.2, times="baseline", **options), READINGS, samples=256)
    fixed = forecast(idata, rule(3.6, **options), READINGS, samples=256)
    pd.testing.assert_frame_equal(relative, fixed, atol=1e-5)


def test_the_interval_holds_no_noise_of_simulation():
    model = jm.JointModel({"y": jm.Marker("y ~ 1", "0")})
    idata = model.at({("y", "Intercept"): 5.0, ("y", "sigma"): 1.0}, record(end=9))
    second = forecast(idata, rule(2, plus="nadir"), [], samples=None).iloc[1]
    assert_allclose(second[["risk", "lower", "upper"]].tolist(), stats.norm.sf(2**0.5), atol=0.002)


def test_subjects_do_not_affect_each_other_and_a_negative_multiple_is_refused():
    subjects = pd.DataFrame({"id": [1, 2, 3, 4], "time": [2, 3.5, 9, 2]})
    visits = pd.DataFrame({"id": [1, 1, 3, 4, 4], "time": [0, 2, 0, 0, 1], "y": [3, 2, 1, 1, 9.0]})
    cohort, given = jm.Cohort(subjects, visits), rule(2, plus="nadir")
    together = jm.predict_crossing(fit(), cohort, times=VISITS, rule=given)
    alone = jm.predict_crossing(fit(), cohort.select(2), times=VISITS, rule=given)
    assert_allclose(together.query("id == 2")["risk"], alone["risk"], atol=1e-9)
    assert together.groupby("id")["state"].last().tolist() == ["at risk", "at risk", "past", "met"]
    with pytest.raises(jm.DataError, match="below 0 for id 1"):
        forecast(fit("y"), rule(2, times="baseline"), [(0, -0.3)])


def test_a_visit_at_the_landmark_counts_unless_it_has_been_read():
    def risks(readings, times, given):
        patient = record(readings=readings, end=0)
        return jm.predict_crossing(fit(), patient, times=times, rule=given, samples=2**12)["risk"]

    fixed = rule(np.e)
    assert risks([], [0, 1], fixed)[0] == pytest.approx(0.5, abs=0.002)
    assert risks([(0, 2.0)], [0, 1], fixed)[0] == 0
    doubled = stats.norm.sf(np.log(2), 0, np.sqrt(2 * 0.25**2 + 16 * 0.02))
    assert_allclose(risks([], [0, 4], rule(2, times="baseline")), [0, doubled], atol=0.002)
    # An earlier reading informs the trajectory, but the visit at entry is the baseline.
    low = risks([(-0.01, 0.2)], [0, 0.01], rule(2, times="baseline"))
    assert_allclose(low, [0, stats.norm.sf(np.log(2), 0, np.sqrt(2) * 0.25)], atol=0.002)


def test_a_planned_dose():
    visits = pd.DataFrame({"id": 1, "time": [0, 3, 9], "y": [5, np.nan, 5], "dose": [0, 1, 1]})
    cohort = jm.Cohort(pd.DataFrame({"id": [1], "time": [9]}), visits)
    model = jm.JointModel({"y": jm.Marker("y ~ step(dose)", "0")})
    idata = model.at({("y", "coef"): [5, 2], ("y", "sigma"): 1}, cohort)
    asked = {"landmark": 2, "times": 4, "rule": rule(2, plus="nadir")}
    for steps, expected in [("recorded", 0.5), ("hold", stats.norm.sf(2))]:
        found = jm.predict_crossing(idata, cohort, steps=steps, **asked)
        assert found["risk"][0] == pytest.approx(expected, abs=1e-5)
    with pytest.warns(jm.DataWarning, match="dose"):
        jm.predict_crossing(idata, cohort, **asked)
