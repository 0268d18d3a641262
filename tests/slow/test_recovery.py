"""Fits recover the parameters that their cohorts were simulated from."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mcicjm as jm

pytestmark = pytest.mark.slow


def subjects(n):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": range(n),
            "x": rng.normal(size=n),
            "treated": rng.integers(2, size=n),
            "site": rng.choice(["a", "b"], n),
        }
    )


def simulate(model, values, people, measurements=None, **plan):
    """The truth as a fit, and a cohort from it."""
    truth = model.at(values, jm.Cohort(people.assign(time=6.0), measurements))
    return truth, jm.simulate(truth, people, random_seed=1, **plan).cohort


def compare(idata, truth, told_from_zero=(), baseline=False):
    """Every estimate is within 3.5 posterior SDs, and the named ones are not just vague."""
    table = jm.summary(idata, baseline=baseline)
    table["truth"] = jm.summary(truth, baseline=baseline)["mean"]
    table["z"] = (table["mean"] - table["truth"]) / table["sd"]
    print(table.round(3).to_string())
    assert (table["z"].abs() < 3.5).all()
    for key in told_from_zero:
        assert abs(table.loc[key, "truth"]) > 2.5 * table.loc[key, "sd"], key
    return table


def short_fit(model, cohort):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.ConvergenceWarning)
        idata = model.fit(cohort, draws=400, chains=2, random_seed=1, progress=False)
    assert jm.summary(idata)["r_hat"].max() < 1.05
    return idata


def assert_converged(idata):
    table = jm.summary(idata)
    assert table["r_hat"].max() <= 1.01
    assert table["ess_bulk"].min() >= 400
    assert not idata["sample_stats"]["diverging"].any()


def test_every_family():
    families = {
        "normal": (jm.Gaussian(), {"sigma": 0.5}),
        "heavy": (jm.StudentT(), {"sigma": 0.5, "df": 4.0}),
        "sign": (jm.Bernoulli(), {}),
        "cores": (jm.Binomial("taken"), {}),
        "count": (jm.Poisson(), {}),
        "spread": (jm.NegativeBinomial(), {"dispersion": 0.5}),
        "skewed": (jm.Gamma(), {"shape": 3.0}),
        "share": (jm.Beta(), {"precision": 15.0}),
        "grade": (jm.Ordinal(["low", "middle", "high"]), {"threshold[middle|high]": 1.5}),
    }
    markers, values = {}, {}
    for name, (family, scalars) in families.items():
        offset = " + offset(log(taken))" * (name in ("count", "spread"))
        markers[name] = jm.Marker(f"{name} ~ time{offset}", family=family)
        values |= {(name, term): value for term, value in scalars.items()}
        values[name, "coef"] = [0.5, -0.3]
        values["random", f"sd[{name}:Intercept]"] = 1.5 if name in ("sign", "grade") else 0.7
    model = jm.JointModel(markers, correlated=False)
    visits = pd.DataFrame({"time": range(6), "taken": [2, 6, 3, 12, 4, 8]})
    truth, cohort = simulate(model, values, subjects(150), visits.assign(id=0), visits=visits)
    compare(short_fit(model, cohort), truth, [key for key in values if key[1] != "coef"])


LINE = {
    ("y", "coef"): [0.0, 0.1],
    ("y", "sigma"): 0.3,
    ("random", "covariance"): [[1.0, -0.05], [-0.05, 0.16]],
}
MARKER = {"y": jm.Marker("y ~ time", random="time")}


def test_every_link():
    effects = {
        ("a", "value(y)"): 0.4,
        ("a", "value(y):treated"): 0.6,
        ("b", "area(y)"): 0.3,
        ("b", "slope(y)"): -1.5,
        ("c", "average(y)"): -0.7,
        ("c", "change(y, 2)"): 0.8,
        ("d", "value(y, lag=1)"): -0.5,
        ("e", "expit(value(y))"): 2.5,
    }
    terms = {event: [term for own, term in effects if own == event] for event, _ in effects}
    events = {name: jm.Event(" + ".join(own), jm.Exponential()) for name, own in terms.items()}
    rates = {(name, "log_rate"): -4.3 if name == "e" else -3.0 for name in events}
    model, people = jm.JointModel(MARKER, events), subjects(700)
    truth, cohort = simulate(model, LINE | effects | rates, people, visits=np.arange(0, 6.1, 0.5))
    compare(short_fit(model, cohort), truth, effects)


def test_baselines_strata_changing_covariates_and_delayed_entry():
    n, rng = 1500, np.random.default_rng(2)
    events = {
        "a": jm.Event("x + x:I(time > 2) + strata(site)", jm.PiecewiseConstant([1.5, 3.0])),
        "b": jm.Event("step(dose) + treated:time", jm.Weibull()),
        "c": jm.Event("x", jm.PSpline(6, end=6.0)),
    }
    effects = {
        ("a", "x"): 0.8,
        ("a", "x:I(time > 2)"): -0.8,
        ("b", "step(dose)"): 0.7,
        ("b", "treated:time"): -0.25,
        ("b", "shape"): 1.4,
        ("c", "x"): -0.5,
    }
    rates = {
        ("a", "log_rate"): [-2.0, -3.0, -2.0, -3.0, -2.0, -2.5],
        ("b", "log_rate"): -3.0,
        ("c", "log_baseline"): [-3.0, -2.8, -2.3, -2.3, -2.7, -3.0],
    }
    doses = pd.DataFrame(
        {
            "id": np.repeat(range(n), 2),
            "time": np.c_[np.zeros(n), rng.uniform(0, 6, n)].ravel(),
            "dose": rng.integers(2, size=2 * n),
        }
    )
    people = subjects(n).assign(entry=rng.uniform(0, 3, n) * rng.integers(2, size=n))
    model, plan = jm.JointModel(events=events), {"entry_time": "entry", "censoring": 6}
    truth, cohort = simulate(model, effects | rates, people, doses, visits=doses, **plan)
    compare(short_fit(model, cohort), truth, effects, baseline=True)


def test_shared_effects_and_frailty():
    # With a constant baseline, nothing but the frailty can make the survivors' hazard fall.
    model = jm.JointModel(
        MARKER | {"z": jm.Marker("z ~ 1", random=jm.Shared("y"), family=jm.Bernoulli())},
        {"death": jm.Event("random(y)", jm.Exponential(), frailty=True)},
    )
    effects = {
        ("z", "loading[Intercept]"): 1.2,
        ("z", "loading[time]"): -1.0,
        ("death", "random(y)[Intercept]"): 0.6,
        ("death", "random(y)[time]"): 1.5,
        ("random", "sd[death:frailty]"): 1.0,
    }
    rest = {
        ("z", "Intercept"): -0.3,
        ("death", "log_rate"): -1.2,
        ("random", "covariance"): np.diag([1.0, 0.16, 1.0]),
    }
    truth, cohort = simulate(
        model, LINE | rest | effects, subjects(600), visits=np.arange(0, 6.1, 0.5)
    )
    compare(short_fit(model, cohort), truth, effects)


def test_an_onset_effect_with_a_marker():
    accuracy = {"sensitivity": 0.8, "specificity": 0.97, "after_positive": "continue"}
    prevalence = jm.Prior("Beta", alpha=1, beta=4)
    model = jm.JointModel(
        MARKER,
        {
            "ill": jm.HiddenEvent("value(y)", jm.Exponential(), prevalence=prevalence, **accuracy),
            "death": jm.Event("value(y) + onset(ill)", jm.Exponential()),
        },
    )
    effects = {
        ("ill", "value(y)"): 0.6,
        ("ill", "prevalence"): 0.1,
        ("death", "value(y)"): 0.4,
        ("death", "onset(ill)"): 1.5,
    }
    rates = {("ill", "log_rate"): -2.0, ("death", "log_rate"): -3.0}
    plan = {"visits": range(7), "exams": range(7)}
    truth, cohort = simulate(model, LINE | effects | rates, subjects(400), **plan)
    compare(short_fit(model, cohort), truth, effects)


def test_two_fifths_of_readings_below_the_limit():
    model = jm.JointModel(
        {"y": jm.Marker("log(psa) ~ time", random="time")},
        {"death": jm.Event("value(y)", jm.Exponential())},
    )
    values = LINE | {
        ("y", "coef"): [-3.1, 0.25],
        ("death", "value(y)"): 0.5,
        ("death", "log_rate"): -1.5,
    }
    plan = {"visits": np.arange(0, 6.1, 0.75), "limits": {"psa": {"lower": 0.05}}}
    truth, cohort = simulate(model, values, subjects(200), **plan)
    print("share below the limit", share := cohort.readings("psa").censored.mean())
    assert share >= 0.4
    idata = model.fit(cohort, random_seed=1, progress=False)
    compare(idata, truth, [("y", "time"), ("y", "sigma"), ("death", "value(y)")])
    assert_converged(idata)


def linked(random, family, values, n, visits):
    model = jm.JointModel(
        {"y": jm.Marker("y ~ time", random=random, family=family)},
        {"death": jm.Event("x + value(y)")},
    )
    values = values | {
        ("y", "coef"): [0.0, 0.2],
        ("death", "x"): 0.5,
        ("death", "value(y)"): 0.3,
        ("death", "log_baseline"): np.full(12, -2.3),
    }
    plan = {"visits": visits, "censoring": stats.uniform(3, 3)}
    return model, *simulate(model, values, subjects(n), **plan)


@pytest.mark.parametrize(
    ("random", "term", "sd"), [("1", "Intercept", 1), ("0 + time", "time", 0.4)]
)
def test_a_lone_random_effect_converges_by_default(random, term, sd):
    values = {("y", "sigma"): 0.5, ("random", f"sd[y:{term}]"): sd}
    model, truth, cohort = linked(random, jm.Gaussian(), values, 200, range(6))
    idata = model.fit(cohort, random_seed=1, progress=False)
    compare(idata, truth)
    assert_converged(idata)


def binary(sd):
    return linked("1", jm.Bernoulli(), {("random", "sd[y:Intercept]"): sd}, 300, [0, 0.5, 1])


def test_three_binary_readings_converge_by_default():
    model, truth, cohort = binary(sd=2.5)
    idata = model.fit(cohort, random_seed=1, progress=False)
    compare(idata, truth, [("death", "value(y)")])
    assert_converged(idata)


def test_three_binary_readings_with_little_spread_converge_or_say_what_is_weak():
    model, truth, cohort = binary(sd=0.7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jm.ConvergenceWarning)
        # The prior's share of the link's precision is about a quarter, just where that warns.
        warnings.filterwarnings("ignore", "A default prior.* is holding death", jm.DataWarning)
        idata = model.fit(cohort, random_seed=1, progress=False)
    print(message := "".join(str(warning.message) for warning in caught))
    compare(idata, truth)
    if caught:
        assert "The SD of y:Intercept is weakly identified" in message
        assert "death: value(y)" in message
    else:
        assert_converged(idata)
