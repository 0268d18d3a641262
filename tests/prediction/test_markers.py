"""Trajectories, future readings and threshold rules."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from prediction.cases import EXAMS, READINGS, Solution, record, rich
from results.handmade import with_draws
from scipy import stats

import mcicjm as jm

LINE = {("y", "Intercept"): 0.2, ("y", "time"): 0.1, ("y", "sigma"): 0.3}
COVARIANCE = np.array([[0.25, 0.02], [0.02, 0.01]])


def mixed(left="y", events=(), more=(), **options):
    model = jm.JointModel({"y": jm.Marker(f"{left} ~ time", "time")}, dict(events), **options)
    return model.at(LINE | {("random", "covariance"): COVARIANCE} | dict(more), record(end=12))


def conjugate(readings):
    """The posterior of a subject's intercept and slope."""
    time, y = np.transpose(readings)
    x = np.c_[np.ones(len(time)), time]
    covariance = np.linalg.inv(np.linalg.inv(COVARIANCE) + x.T @ x / 0.09)
    return [0.2, 0.1] + covariance @ x.T @ (y - x @ [0.2, 0.1]) / 0.09, covariance


@pytest.mark.parametrize(
    ("left", "forward", "back"),
    [
        ("y", np.positive, np.positive),
        ("log(y)", np.log, np.exp),
        ("I(-y)", np.negative, np.negative),
    ],
)
def test_a_gaussian_marker_has_its_closed_form(left, forward, back):
    readings = [(0, 1.1), (1, 1.9), (2, 1.6)]
    mean, covariance = conjugate([(time, forward(y)) for time, y in readings])
    x = np.c_[np.ones(3), [1, 4, 8]]
    variance = np.einsum("ij,jk,ik->i", x, covariance, x)
    for scale, undo in [("mean", np.positive), ("original", back)]:
        patient = record(readings=readings)
        table = jm.predict_marker(mixed(left), patient, times=[1, 4, 8], scale=scale, samples=2**15)
        assert_allclose(table["value"], undo(x @ mean), rtol=3e-3)
        for prefix, noise, tolerance in [("", 0, 0.005), ("reading_", 0.09, 0.03)]:
            bounds = np.sort(
                undo(stats.norm.interval(0.95, x @ mean, (variance + noise) ** 0.5)), 0
            )
            found = table[[f"{prefix}lower", f"{prefix}upper"]].T
            assert_allclose(found, bounds, rtol=tolerance, atol=tolerance)


def test_a_square_root_cannot_give_a_reading_below_zero():
    table = jm.predict_marker(
        mixed("sqrt(y)"), record(readings=[(0, 0.01)]), times=1, scale="original"
    )
    assert table["reading_lower"][0] == 0 < table["reading_upper"][0]


def test_the_events_inform_the_trajectory():
    solution = Solution(READINGS, EXAMS, 2.5)
    table = jm.predict_marker(rich(), record(EXAMS, READINGS, 2.5), times=4)
    assert table["value"][0] == pytest.approx(
        solution.state[:2].sum(0) @ solution.u + 0.6, abs=1e-3
    )


def test_trials_and_an_offset_at_future_visits():
    visits = pd.DataFrame({"id": 1, "time": [0, 1], "y": [1, 2], "n": [4, 6], "o": [0.0, 0.1]})
    cohort = jm.Cohort(pd.DataFrame({"id": [1]}), visits)
    model = jm.JointModel({"y": jm.Marker("y ~ offset(o)", "0", jm.Binomial("n"))})
    fit = model.at({("y", "Intercept"): -1.0}, cohort)
    table = jm.predict_marker(fit, cohort, times=1, visit={"n": 40, "o": 1.0})
    assert table["value"][0] == pytest.approx(20)
    assert_allclose(table[["reading_lower", "reading_upper"]].iloc[0], [14, 26], atol=1)


def test_worked_example_of_a_run():
    model = jm.JointModel({"y": jm.Marker("y ~ 1", "0")})
    fit = model.at({("y", "Intercept"): 0.2, ("y", "sigma"): 0.1}, record(end=9))
    rule = jm.Threshold("y", 0.2, dating="confirmation")
    table = jm.predict_crossing(fit, record(readings=[(0, 0.1)]), times=[1, 2, 3, 4, 5], rule=rule)
    assert_allclose(table["chance"], [0, 0.25, 0.125, 0.125, 0.09375], atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [{}, {"consecutive": 1, "threshold": 2.4}, {"consecutive": 3}, {"window": 1.2},
     {"direction": "below", "threshold": 1.4}],
)  # fmt: skip
def test_confirmation_matches_direct_simulation(options):
    rule = jm.Threshold(**{"marker": "y", "threshold": 1.8, "dating": "first"} | options)
    readings, visits = [(0, 1.1), (1, 1.5), (2, 1.9)], np.array([3, 4, 6, 6.5, 7])
    events = {"death": jm.Event("value(y)", jm.Exponential())}
    fit = mixed("log(y)", events, {("death", "value(y)"): 0.8, ("death", "log_rate"): -2.5})
    table = jm.predict_crossing(fit, record(readings=readings), times=visits, rule=rule)

    rng, count = np.random.default_rng(1), 400_000
    a, b = rng.multivariate_normal(*conjugate([(t, np.log(y)) for t, y in readings]), count).T
    level = rng.standard_exponential(count)

    def alive(time):
        return np.exp(-2.5 + 0.8 * a) * np.expm1(0.8 * b * time) / (0.8 * b) < level

    sign = 1 if rule.direction == "above" else -1
    run, met, last = np.full(count, int(sign * 1.9 >= sign * rule.threshold)), False, 2
    for visit, found in zip(visits, table["risk"], strict=True):
        reading = np.exp(a + b * visit + rng.normal(0, 0.3, count))
        run *= visit - last <= (rule.window or np.inf)
        run, last = (run + 1) * (sign * reading >= sign * rule.threshold), visit
        met = met | ((run >= rule.consecutive) & alive(visit))
        assert found == pytest.approx(met[alive(2)].mean(), abs=0.003)


def test_undetected_onset_hastens_the_competing_events():
    rule = jm.Threshold("y", -50, dating="confirmation", consecutive=4)
    table = jm.predict_crossing(rich(), record(EXAMS, READINGS, 2.5), times=[3, 6], rule=rule)
    alive = Solution(READINGS, EXAMS, 2.5).advance(6).totals[:2].sum()
    assert_allclose(table["risk"], [0, alive], atol=2e-4)


def test_a_rule_on_counts():
    model = jm.JointModel({"y": jm.Marker("y ~ 1", "0", jm.Poisson())})
    fit = model.at({("y", "Intercept"): np.log(3)}, record(end=9))
    rule = jm.Threshold("y", 3, dating="confirmation")
    table = jm.predict_crossing(fit, record(readings=[(0, 1)]), times=[1, 2, 3], rule=rule)
    p = stats.poisson.sf(2, 3)
    assert_allclose(table["chance"], [0, p**2, (1 - p) * p**2], atol=0.01)


def test_datings_and_those_who_have_met_the_rule():
    rule = jm.Threshold("y", 1, dating="interval", consecutive=3)
    fit = mixed(endpoints={"relapse": rule})
    patient = record(readings=[(0, 0.5), (0.7, 1.2), (2, 1.3), (3, 1.4)])
    table = jm.predict_crossing(fit, patient, 2.5, [1, 4, 5, 6, 7])
    assert_allclose(table["dated"], [np.nan, 0.7, 2, 4, 5])
    assert_allclose(table["left"], [np.nan, 0, 0.7, 2, 4])
    assert table["chance"][1] > 0.5
    assert table["chance"][2] == table["chance"][3] == 0
    met = jm.predict_crossing(fit, patient, times=5).iloc[0]
    assert met["state"] == "met"
    assert np.isnan(met["risk"])
    with pytest.raises(jm.ModelError, match="must be a Threshold"):
        jm.predict_crossing(mixed(), patient, times=5)


def test_crossing_by_draw():
    model = jm.JointModel({"y": jm.Marker("y ~ 1", "0")})
    fit = model.at({("y", "Intercept"): 0.2, ("y", "sigma"): 0.1}, record(end=9))
    fit = with_draws(fit, {("y", "Intercept"): [0.2, 0.3]})
    rule, patient = jm.Threshold("y", 0.2, dating="confirmation"), record(readings=[(1, 0.1)])
    table = jm.predict_crossing(fit, patient, 1, [0.5, 2, 3, 4], rule=rule, by_draw=True)
    assert list(table)[:5] == ["id", "time", "draw", "chance", "risk"]
    p = stats.norm.cdf([0, 1])
    assert_allclose(table["risk"], [np.nan, np.nan, 0, 0, *p**2, *(p**2 * (2 - p))], atol=1e-12)
