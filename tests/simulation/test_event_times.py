"""Event times against closed forms, and against adaptive integration of hand-written hazards."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats
from scipy.interpolate import BSpline

import mcicjm as jm
from mcicjm.fits import design_of, parameter_draws
from mcicjm.simulation import event_times as inversion

N, HORIZON = 12, 8.0
RNG = np.random.default_rng(0)
SUBJECTS = pd.DataFrame(
    {
        "id": range(N),
        "time": HORIZON,
        "x": RNG.normal(size=N),
        "site": ["a", "b"] * (N // 2),
        "entry": np.r_[np.zeros(N // 2), RNG.uniform(0, 3, N // 2)],
    }
)
SWITCH = RNG.uniform(3, 6, N)
VISITS = pd.DataFrame(
    {
        "id": np.repeat(range(N), 2),
        "time": np.c_[np.zeros(N), SWITCH].ravel(),
        "dose": [0.0, 2.0] * N,
        "y": np.nan,
    }
)
COHORT = jm.Cohort(SUBJECTS.assign(status="censored"), VISITS, entry_time="entry")
EFFECTS = RNG.normal(size=(3, N)) * [[0.7], [0.2], [0.5]]
LEVELS = RNG.exponential(size=(2, N))
MARKER = {"y": jm.Marker("y ~ time + I(time**2)", random="time")}
MARKER_VALUES = {
    ("y", "Intercept"): -0.5,
    ("y", "time"): 0.4,
    ("y", "I(time ** 2)"): -0.03,
    ("y", "sigma"): 1.0,
    ("random", "sd[y:Intercept]"): 1.0,
    ("random", "sd[y:time]"): 1.0,
    ("random", "corr[y:Intercept, y:time]"): 0.0,
}


def m(i, t):
    return -0.5 + EFFECTS[0, i] + (0.4 + EFFECTS[1, i]) * t - 0.03 * t**2


def area(i, t):
    return (-0.5 + EFFECTS[0, i]) * t + (0.4 + EFFECTS[1, i]) * t**2 / 2 - 0.01 * t**3


def invert(events, values, levels=LEVELS, horizon=HORIZON):
    fit = jm.JointModel(MARKER, events).at(MARKER_VALUES | values, COHORT)
    design, vector = design_of(fit), parameter_draws(fit)[0, 0]
    effects, levels = EFFECTS[: len(design.effects)], dict(zip(events, levels, strict=False))
    return inversion.EventTimes(design, COHORT, horizon)(vector, effects, levels)


def by_quadrature(log_hazard, levels, breaks=lambda i: ()):
    def excess(t, i):
        entry = SUBJECTS.entry[i]
        points = [p for p in (2.0, SWITCH[i], *breaks(i)) if entry < p < t] or None
        total, _ = integrate.quad(
            lambda s: np.exp(log_hazard(i, s)), entry, t, points=points, epsabs=1e-10, epsrel=1e-10
        )
        return total - levels[i]

    return np.array(
        [
            optimize.brentq(excess, SUBJECTS.entry[i], HORIZON, args=(i,), xtol=1e-12)
            if excess(HORIZON, i) > 0
            else np.inf
            for i in range(N)
        ]
    )


@pytest.mark.parametrize("shape", [0.1, 0.5, 1.0, 1.4, 6.0])
def test_weibull_times_have_their_closed_form(shape):
    values = {("death", "log_rate"): -1.0, ("death", "shape"): shape, ("death", "x"): 0.5}
    found = invert({"death": jm.Event("x", jm.Weibull())}, values)["death"]
    exact = (SUBJECTS.entry**shape + LEVELS[0] / np.exp(-1 + 0.5 * SUBJECTS.x)) ** (1 / shape)
    assert np.isfinite(found).any()
    np.testing.assert_allclose(found, np.where(exact < HORIZON, exact, np.inf), rtol=1e-6)


TERMS = {
    "value(y)": m,
    "value(y, lag=2)": lambda i, t: m(i, t - 2),
    "slope(y)": lambda i, t: 0.4 + EFFECTS[1, i] - 0.06 * t,
    "change(y, 1.5)": lambda i, t: m(i, t) - m(i, t - 1.5),
    "area(y)": area,
    "average(y, 2)": lambda i, t: (area(i, t) - area(i, max(t - 2, 0))) / min(t, 2),
    "abs(value(y))": lambda i, t: abs(m(i, t)),
    "expit(value(y))": lambda i, t: special.expit(m(i, t)),
    "value(y):x": lambda i, t: m(i, t) * SUBJECTS.x[i],
    "x:I(time > 2)": lambda i, t: SUBJECTS.x[i] * (t > 2),
    "step(dose)": lambda i, t: 2.0 * (t > SWITCH[i]),
}


@pytest.mark.parametrize("term", TERMS)
def test_each_term_agrees_with_adaptive_integration(term):
    values = {("death", "log_rate"): -1.5, ("death", "shape"): 0.7, ("death", term): 0.8}
    found = invert({"death": jm.Event(term, jm.Weibull())}, values)["death"]

    def zeros(i):
        roots = np.roots([-0.03, 0.4 + EFFECTS[1, i], m(i, 0)])
        return roots[np.isreal(roots)].real

    expected = by_quadrature(
        lambda i, t: -1.5 + np.log(0.7 * t**-0.3) + 0.8 * TERMS[term](i, t), LEVELS[0], zeros
    )
    assert np.isfinite(expected).sum() >= 5
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_spline_and_piecewise_baselines_with_strata_frailty_and_offset():
    weights, rates = np.sin(np.arange(8)) - 2, {"a": [-2.0, -1.0], "b": [-0.5, -3.0]}
    events = {
        "death": jm.Event("random(y)", jm.PSpline(8, end=6.0), frailty=True),
        "relapse": jm.Event("strata(site) + offset(x)", jm.PiecewiseConstant([2.0])),
    }
    values = {
        ("death", "log_baseline"): weights,
        ("death", "random(y)"): [0.5, 2.0],
        ("random", "sd[death:frailty]"): 1.0,
        ("relapse", "log_rate"): [*rates["a"], *rates["b"]],
    }
    found = invert(events, values)
    spline = BSpline(np.r_[0, 0, 0, np.linspace(0, 6, 6), 6, 6, 6], weights, 3)
    shift = np.array([0.5, 2.0, 1.0]) @ EFFECTS
    death = by_quadrature(
        lambda i, t: spline(min(t, 6)) + shift[i], LEVELS[0], lambda i: np.linspace(0, 6, 6)
    )
    relapse = by_quadrature(
        lambda i, t: rates[SUBJECTS.site[i]][int(t > 2)] + SUBJECTS.x[i], LEVELS[1]
    )
    np.testing.assert_allclose(found["death"], death, rtol=1e-6)
    np.testing.assert_allclose(found["relapse"], relapse, rtol=1e-6)


@pytest.mark.parametrize("rise", [2.0, -1.5])
def test_a_hazard_changes_at_onset(rise):
    events = {
        "death": jm.Event("value(y) + onset(ill) + onset(ill):x", jm.Exponential()),
        "ill": jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.8),
    }
    values = {
        ("death", "log_rate"): -2.0,
        ("death", "value(y)"): 0.6,
        ("death", "onset(ill)"): rise,
        ("death", "onset(ill):x"): 0.5,
        ("ill", "log_rate"): np.log(0.2),
    }
    levels = LEVELS.copy()
    levels[1, [0, -1]] = 0  # ill at entry
    found = invert(events, values, levels)
    onset = (SUBJECTS.entry + levels[1] / 0.2).to_numpy()
    death = by_quadrature(
        lambda i, t: -2 + 0.6 * m(i, t) + (rise + 0.5 * SUBJECTS.x[i]) * (t > onset[i]),
        levels[0],
        lambda i: [onset[i]],
    )
    assert (death[np.isfinite(death)] > onset[np.isfinite(death)]).any()
    np.testing.assert_allclose(found["ill"], np.where(onset < HORIZON, onset, np.inf), rtol=1e-9)
    np.testing.assert_allclose(found["death"], death, rtol=1e-6)


def test_hazards_that_overflow_or_vanish_are_no_failure():
    events = {name: jm.Event("time", jm.Exponential()) for name in ("steep", "never")}
    values = {
        ("steep", "log_rate"): -400.0,
        ("steep", "time"): 300.0,
        ("never", "log_rate"): -800.0,
        ("never", "time"): 0.0,
    }
    found = invert(events, values)
    exact = np.logaddexp(np.log(300 * LEVELS[0]) + 400, 300 * SUBJECTS.entry) / 300
    np.testing.assert_allclose(found["steep"], exact, rtol=1e-6)
    assert np.isinf(found["never"]).all()


def test_chunks_change_nothing(monkeypatch):
    events = {"death": jm.Event("value(y) + step(dose)", jm.Exponential())}
    values = {("death", "log_rate"): -2, ("death", "value(y)"): 0.6, ("death", "step(dose)"): 0.3}
    whole = invert(events, values)["death"]
    monkeypatch.setattr(inversion, "PANELS_AT_ONCE", 20)
    np.testing.assert_allclose(invert(events, values)["death"], whole, rtol=1e-9)


def test_competing_events_end_follow_up_in_the_right_shares():
    model = jm.JointModel(events={name: jm.Event("1", jm.Exponential()) for name in "ab"})
    subjects = pd.DataFrame({"id": range(5000)})
    values = {("a", "log_rate"): np.log(0.002), ("b", "log_rate"): np.log(0.001)}
    cohort, truth = jm.simulate(
        model.at(values, jm.Cohort(subjects)), subjects, censoring=400, horizon=1e5, random_seed=1
    )
    assert stats.kstest(truth["a"], stats.expon(scale=500).cdf).pvalue > 0.01
    np.testing.assert_array_equal(cohort.exit_time, np.minimum(truth.min(axis=1), 400))
    none = np.exp(-1.2)
    counts = cohort.subjects.status.value_counts()[["a", "b", "censored"]]
    expected = 5000 * np.array([(1 - none) * 2 / 3, (1 - none) / 3, none])
    assert stats.chisquare(counts, expected).pvalue > 0.01


def test_absurd_hazards_end_at_once_and_in_the_right_order():
    subjects = pd.DataFrame({"id": range(400), "time": 5.0})
    model = jm.JointModel(events={name: jm.Event("1", jm.Exponential()) for name in "ab"})
    values = {("a", "log_rate"): 300.0, ("b", "log_rate"): 300 + np.log(3)}
    fit = model.at(values, jm.Cohort(subjects))
    cohort, truth = jm.simulate(fit, subjects, censoring=5, random_seed=0)
    assert (truth["a"] * np.exp(300)).mean() == pytest.approx(1, abs=0.15)
    assert (cohort.status == "b").mean() == pytest.approx(0.75, abs=0.07)
