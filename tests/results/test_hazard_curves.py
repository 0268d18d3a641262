import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from results import handmade
from scipy.integrate import quad
from scipy.interpolate import BSpline

import mcicjm as jm

TIMES = np.array([0.01, 0.5, 2.0, 3.0, 9.5])
WEIGHTS = [-3.0, -1.0, -2.5, -0.5, -2.0, -4.0]
SPLINE = BSpline(np.r_[0, 0, 0, np.linspace(0, 10, 4), 10, 10, 10], WEIGHTS, 3)


def event_fit(formula, baseline, values, **options):
    model = jm.JointModel(events={"death": jm.Event(formula, baseline, **options)})
    keyed = {key if isinstance(key, tuple) else ("death", key): v for key, v in values.items()}
    return model.at(keyed, handmade.cohort())


def weibull(shape):
    return (
        jm.Weibull(),
        {"log_rate": -2, "shape": shape},
        np.exp(-2) * shape * TIMES ** (shape - 1),
        np.exp(-2) * TIMES**shape,
    )


BASELINES = {
    "exponential": (jm.Exponential(), {"log_rate": -2}, np.exp(-2), np.exp(-2) * TIMES),
    "falling weibull": weibull(0.3),
    "rising weibull": weibull(2.5),
    "piecewise": (
        jm.PiecewiseConstant([2, 5]),
        {"log_rate": np.log([1, 2, 4])},
        [1, 1, 1, 2, 4],
        [0.01, 0.5, 2, 4, 26],
    ),
    "spline": (
        jm.PSpline(df=6),
        {"log_baseline": WEIGHTS},
        np.exp(SPLINE(TIMES)),
        [quad(lambda s: np.exp(SPLINE(s)), 0, t, epsrel=1e-12)[0] for t in TIMES],
    ),
}


@pytest.mark.parametrize(("profile", "ratio"), [(None, 1), ({"age": 50}, np.exp(0.5))])
@pytest.mark.parametrize("name", BASELINES)
def test_every_baseline(name, profile, ratio):
    baseline, values, hazard, cumulative = BASELINES[name]
    fit = event_fit("age", baseline, values | {"age": 0.01})
    table = jm.baseline_hazard(fit, profile, TIMES)
    assert_allclose(table["hazard"] / ratio, hazard, rtol=1e-9)
    table = jm.baseline_hazard(fit, profile, [0, *TIMES], cumulative=True)
    assert_allclose(table["cumulative_hazard"] / ratio, [0, *cumulative], rtol=1e-6)


def test_a_profile_follows_its_marker():
    profiles = [{"age": 50, "arm": "NEW"}, {}]
    level = np.exp(-4 + np.array([[0.4 * 2.0], [0.4 * 2.1 - 0.7]]))
    table = jm.baseline_hazard(handmade.linear_fit(), profiles, TIMES)
    assert_allclose(table["hazard"], (level * np.exp(0.2 * TIMES)).ravel(), rtol=1e-9)
    shown = table[["profile", "arm", "age"]].drop_duplicates()
    assert shown.to_numpy().tolist() == [[0, "new", 50], [1, "old", 55]]
    table = jm.baseline_hazard(handmade.linear_fit(), profiles, TIMES, cumulative=True)
    expected = level * np.expm1(0.2 * TIMES) / 0.2
    assert_allclose(table["cumulative_hazard"], expected.ravel(), rtol=1e-9)


def test_strata_with_numeric_codes():
    values = {f"log_rate[{centre}]": np.log(centre) for centre in (1, 2, 7)}
    fit = event_fit("strata(centre)", jm.Exponential(), values)
    table = jm.baseline_hazard(fit, times=[1, 2], cumulative=True)
    assert table["stratum"].tolist() == list("112277")
    assert_allclose(table["cumulative_hazard"], [1, 2, 2, 4, 7, 14])
    table = jm.baseline_hazard(fit, [{"centre": 7}, {}], 1)
    assert table["stratum"].tolist() == ["7", "2"]  # the code nearest to the mean, 4.25
    assert_allclose(table["hazard"], [7, 2])


def test_frailty_is_zero_and_a_step_covariate_is_held():
    values = {"step(dose)": 0.5, "log_rate": -1, ("random", "covariance"): 4.0}
    fit = event_fit("step(dose)", jm.Exponential(), values, frailty=True)
    assert_allclose(jm.baseline_hazard(fit, {"dose": 4}, TIMES)["hazard"], np.e)


def test_hidden_event_and_a_hazard_before_its_onset():
    events = {
        "ill": jm.HiddenEvent("1", jm.Exponential(), sensitivity=jm.By("kind", {"a": 0.7})),
        "death": jm.Event("onset(ill)", jm.Exponential()),
    }
    exams = pd.DataFrame({"id": ["a"], "time": 1.0, "positive": 0, "kind": "a"})
    values = {("ill", "log_rate"): -1, ("death", "log_rate"): -2, ("death", "onset(ill)"): 3}
    fit = jm.JointModel(events=events).at(values, handmade.cohort(exams=exams))
    table = jm.baseline_hazard(fit, {}, 2)
    assert table["event"].tolist() == ["ill", "death"]
    assert_allclose(table["hazard"], np.exp([-1, -2]))
    assert jm.baseline_hazard(fit, times=2, event="death")["event"].tolist() == ["death"]


def test_interval_and_draws():
    logs = np.linspace(-5, -3, 41)
    fit = handmade.with_draws(handmade.linear_fit(), {("death", "log_rate"): logs})
    row = jm.baseline_hazard(fit, times=3, prob=0.5).iloc[0]
    assert row[["hazard", "lower", "upper"]].tolist() == pytest.approx(np.exp([-4, -4.5, -3.5]))
    table = jm.baseline_hazard(fit, times=[1, 3], cumulative=True, by_draw=True)
    assert_allclose(table["cumulative_hazard"], table["time"] * np.exp(logs[table["draw"]]))
    assert len(table) == 82


def test_past_the_follow_up_a_spline_stays_level_with_a_warning():
    fit = event_fit("1", jm.PSpline(df=6), {"log_baseline": WEIGHTS})
    with pytest.warns(jm.ExtrapolationWarning, match="Time 15 is past") as caught:
        table = jm.baseline_hazard(fit, times=[10, 15], cumulative=True)
    assert np.diff(table["cumulative_hazard"]) == pytest.approx(5 * np.exp(WEIGHTS[-1]))
    assert caught[0].filename == __file__


def test_a_weibull_hazard_is_not_given_at_zero():
    fit = event_fit("1", *weibull(0.3)[:2])
    assert jm.baseline_hazard(fit)["time"].min() > 0
    with pytest.raises(jm.ModelError, match="not defined at time 0"):
        jm.baseline_hazard(fit, times=[0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": "dead"}, "Did you mean 'death'"),
        ({"times": [-1, 2]}, "none below 0"),
        ({"times": [np.nan]}, "finite"),
        ({"times": []}, "one or more"),
        ({"times": np.linspace(0, 1, 10**6), "profile": {}}, "GB"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.baseline_hazard(handmade.linear_fit(), **options)
