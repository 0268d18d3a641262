"""Every hazard term and baseline, against adaptive integration of the hazard written out."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from likelihood.oracles import Point, forward, integral, kolmogorov, records
from numpy.testing import assert_allclose
from scipy import interpolate, special

import mcicjm as jm
from mcicjm.design.splines import natural_spline

FLAT = jm.Exponential()
ROWS = [
    (3.3, "death", [(0, 0), (1, 0), (2.5, 1)]),
    (5.0, "censored", [(1.2, 0), (4, 0)]),
    (2.0, "death", []),
    (0.6, "death", [(0.6, 0)]),
    (4.2, "other", [(2, 1), (3, 0)]),
]
COLUMNS = {"x": [0.5, -1.2, 0.3, 2.0, 1.1], "g": list("ababb"), "entry": [0, 0.8, 0, 0, 1.5]}
DOSES = [
    {0: 1.0, 1.3: 2.0, 2.2: 0.5},
    {-0.5: 3.0, 0.4: 1.0, 3: 2.0},
    {0: 1.0, 2.0: 4.0},
    {0: 2.0},
    {1: 0.5, 2.7: 1.5},
]
VISITS = pd.DataFrame(
    [(i, t, dose, np.sin(i + t)) for i, own in enumerate(DOSES) for t, dose in own.items()],
    columns=["id", "time", "dose", "y"],
)
COHORT = records(ROWS, measurements=VISITS, **COLUMNS)
MARKER = "y ~ time * x + I(time**2)"


def subject(point, i):
    """One subject's covariates and trajectory: a polynomial, plus any effect of the dose."""
    beta, u, x = point.of("y"), point.effects[:, i], COLUMNS["x"][i]
    curve = np.polynomial.Polynomial(
        [
            beta["Intercept"] + beta["x"] * x + u[0],
            beta["time"] + beta["time:x"] * x + u[1],
            beta["I(time ** 2)"],
        ]
    )
    times, doses = list(DOSES[i]), list(DOSES[i].values())
    effect, antiderivative = beta.get("step(dose)", 0), curve.integ()

    def dose(t):
        return doses[max(np.searchsorted(times, t) - 1, 0)]

    def area(a, b):
        a, b = max(a, 0), max(b, 0)
        given = np.diff(np.clip([a, *times[1:], b], a, b)) @ doses
        return antiderivative(b) - antiderivative(a) + effect * given

    jumps = [t + shift for t in [0, *times, 1.7, 2] for shift in (0, 0.5, 1, 1.5)]
    return SimpleNamespace(
        x=x, b=COLUMNS["g"][i] == "b", u=u, dose=dose, area=area, slope=curve.deriv(), jumps=jumps,
        m=lambda t: curve(t) + effect * dose(t),
    )  # fmt: skip


def death_model(formula, baseline=FLAT, marker=MARKER, frailty=False):
    events = {"death": jm.Event(formula, baseline, frailty), "other": jm.Event("1", FLAT)}
    return jm.JointModel({"y": jm.Marker(marker, "time")}, events)


def expected_events(point, log_hazard, person=subject):
    found, other = [], point.values["other", "log_rate"]
    for i, ((exit, status, _), entry) in enumerate(zip(ROWS, COLUMNS["entry"], strict=True)):
        s = person(point, i)
        total = integral(lambda t, s=s: np.exp(log_hazard(s, t)), entry, exit, s.jumps)
        at_exit = {"death": log_hazard(s, exit), "other": other, "censored": 0}[status]
        found.append(at_exit - total - np.exp(other) * (exit - entry))
    return found


def spline(t, k):
    return natural_spline(np.array([float(t)]), [2], [0, 5])[0, k]


NS = "ns(time, knots=[2])"
TERMS = {
    "x + g": {"x": lambda s, t: s.x, "g[T.b]": lambda s, t: s.b},
    "value(y)": lambda s, t: s.m(t),
    "value(y, lag=1.5)": lambda s, t: s.m(t - 1.5),
    "change(y, 1)": lambda s, t: s.m(t) - s.m(t - 1),
    "change(y, 1, lag=0.5)": lambda s, t: s.m(t - 0.5) - s.m(t - 1.5),
    "slope(y)": lambda s, t: s.slope(t),
    "slope(y, lag=1)": lambda s, t: s.slope(t - 1),
    "area(y)": lambda s, t: s.area(0, t),
    "area(y, 1, lag=0.5)": lambda s, t: s.area(t - 1.5, t - 0.5),
    "average(y)": lambda s, t: s.area(0, t) / t,
    "average(y, 1)": lambda s, t: s.area(t - 1, t) / min(t, 1),
    "average(y, lag=1)": lambda s, t: s.area(0, t - 1) / (t - 1) if t > 1 else s.m(0),
    "exp(change(y, 1))": lambda s, t: np.exp(s.m(t) - s.m(t - 1)),
    "expit(value(y))": lambda s, t: special.expit(s.m(t)),
    "square(slope(y)):x": lambda s, t: s.slope(t) ** 2 * s.x,
    "value(y):slope(y):time": lambda s, t: s.m(t) * s.slope(t) * t,
    "value(y):g": {
        "value(y):g[a]": lambda s, t: s.m(t) * (not s.b),
        "value(y):g[b]": lambda s, t: s.m(t) * s.b,
    },
    "random(y)": {
        "random(y)[Intercept]": lambda s, t: s.u[0],
        "random(y)[time]": lambda s, t: s.u[1],
    },
    "random(y):x:time": {
        "random(y)[Intercept]:x:time": lambda s, t: s.u[0] * s.x * t,
        "random(y)[time]:x:time": lambda s, t: s.u[1] * s.x * t,
    },
    "random(y):value(y)": {
        "random(y)[Intercept]:value(y)": lambda s, t: s.u[0] * s.m(t),
        "random(y)[time]:value(y)": lambda s, t: s.u[1] * s.m(t),
    },
    f"value(y):{NS}": {
        f"value(y):{NS}[0]": lambda s, t: s.m(t) * spline(t, 0),
        f"value(y):{NS}[1]": lambda s, t: s.m(t) * spline(t, 1),
    },
    "x:I(time > 1.7)": lambda s, t: s.x * (t > 1.7),
    "value(y):I(time > 2)": lambda s, t: s.m(t) * (t > 2),
    "log(step(dose)):x": lambda s, t: np.log(s.dose(t)) * s.x,
    "step(dose):value(y)": lambda s, t: s.dose(t) * s.m(t),
}


@pytest.mark.parametrize(
    ("formula", "marker"),
    [(formula, MARKER) for formula in TERMS]
    + [(formula, MARKER + " + step(dose)") for formula in list(TERMS)[1:13]],
)
def test_each_term(formula, marker):
    terms = TERMS[formula] if isinstance(TERMS[formula], dict) else {formula: TERMS[formula]}
    point = Point(death_model(formula, marker=marker), COHORT, splits=2)
    alpha = point.of("death")
    assert set(alpha) == {"log_rate", *terms}

    def log_hazard(s, t):
        return alpha["log_rate"] + sum(alpha[name] * term(s, t) for name, term in terms.items())

    assert_allclose(point.events(), expected_events(point, log_hazard), rtol=0, atol=1e-7)


def test_gradient_of_all_terms_at_once():
    formula = " + ".join([*TERMS, "abs(value(y))", "strata(g)"])
    model = death_model(formula, jm.Weibull(), MARKER + " + step(dose)", frailty=True)
    small = {key: 0.01 for key in Point(model, COHORT).values if "(y" in key[1]}
    Point(model, COHORT, small).check_gradient()


def test_offsets_frailty_and_abs():
    formula = "offset(x) + offset(log(step(dose))) + abs(value(y))"
    point = Point(death_model(formula, frailty=True), COHORT, {("y", "Intercept"): -9})
    alpha = point.of("death")

    def log_hazard(s, t):
        linked = alpha["abs(value(y))"] * abs(s.m(t))
        return alpha["log_rate"] + s.x + np.log(s.dose(t)) + s.u[2] + linked

    assert_allclose(point.events(), expected_events(point, log_hazard), rtol=0, atol=1e-7)
    point.check_gradient()


@pytest.mark.parametrize("formula", ["offset(g)", f"offset({NS})"])
def test_an_offset_must_be_one_number(formula):
    with pytest.raises(jm.ModelError, match="one column of numbers"):
        Point(death_model(formula), COHORT)
    with pytest.raises(jm.ModelError, match="one column of numbers"):
        Point(death_model("1", marker=f"y ~ {formula}"), COHORT)


@pytest.mark.parametrize(
    ("term", "link", "value"),
    [
        ("I(time > 2)", "slope(y)", lambda t: 0),
        ("maximum(time - 2, 0)", "slope(y)", lambda t: t > 2),
        ("I(time > 2)", "area(y)", lambda t: max(t - 2, 0)),
        ("sqrt(time)", "area(y)", lambda t: t**1.5 / 1.5),
    ],
)
def test_links_to_a_trajectory_with_corners(term, link, value):
    """One subject dies at the very time of the corner."""
    events = death_model(link).events
    model = jm.JointModel({"y": jm.Marker(f"y ~ 0 + {term}", "0")}, events)
    cohort = records(ROWS, measurements=VISITS.query("time >= 0"), **COLUMNS)
    values = {("y", term): 1, ("death", link): 0.3, ("death", "log_rate"): -2}
    point = Point(model, cohort, values, splits=3)
    expected = expected_events(
        point, lambda s, t: -2 + 0.3 * value(t), lambda *_: SimpleNamespace(jumps=[2])
    )
    assert_allclose(point.events(), expected, rtol=0, atol=1e-6)


def log_baseline(baseline, w, t):
    if isinstance(baseline, jm.Weibull):
        return w[0] + np.log(w[1] * t ** (w[1] - 1))
    if isinstance(baseline, jm.PSpline):
        knots = [0] * 4 + [1, 2, 3] + [4] * 4
        return interpolate.splev(min(t, 4), (knots, w, 3))
    return w[0] if baseline == FLAT else w[int(t > 1.7) + int(t > 2)]


BASELINES = [FLAT, jm.Weibull(), jm.PiecewiseConstant([1.7, 2]), jm.PSpline(7, end=4)]


@pytest.mark.parametrize("baseline", BASELINES)
def test_each_baseline_in_strata(baseline):
    point = Point(death_model("value(y) + strata(g)", baseline), COHORT, splits=3, order=15)
    alpha = point.of("death")
    weights = [[v for term, v in alpha.items() if term.endswith(f"[{g}]")] for g in "ab"]

    def log_hazard(s, t):
        return log_baseline(baseline, weights[s.b], t) + alpha["value(y)"] * s.m(t)

    assert_allclose(point.events(), expected_events(point, log_hazard), rtol=0, atol=1e-7)
    point.check_gradient()
    times = np.array([0.3, 1.7, 1.9, 4.5])
    curve = baseline.log_hazard(times, np.array(weights))[1]
    assert_allclose(curve, [log_baseline(baseline, weights[1], t) for t in times])


@pytest.mark.parametrize("shape", [0.1, 0.5, 1, 2.5, 12])
def test_weibull_has_its_closed_form(shape):
    values = {("death", "shape"): shape, ("death", "log_rate"): -shape, ("other", "log_rate"): -99}
    point = Point(death_model("x + random(y)", jm.Weibull()), COHORT, values)
    linear = np.array(list(point.of("death").values())[:4]) @ [
        COLUMNS["x"],
        *point.effects,
        [1] * 5,
    ]
    exit, status, _ = map(np.array, zip(*[(*row[:2], 0) for row in ROWS], strict=True))
    expected = (status == "death") * (linear + np.log(shape * exit ** (shape - 1)))
    expected -= np.exp(linear) * (exit**shape - np.array(COLUMNS["entry"]) ** shape)
    assert_allclose(point.events(), expected - 99 * (status == "other"), rtol=1e-11)


@pytest.mark.parametrize("shape", [0.2, 0.6])
def test_a_singular_weibull_with_a_link(shape):
    model = death_model("value(y)", jm.Weibull())
    point = Point(model, COHORT, {("death", "shape"): shape}, splits=2)
    alpha = point.of("death")

    def log_hazard(s, t):
        return np.log(shape * t ** (shape - 1)) + alpha["log_rate"] + alpha["value(y)"] * s.m(t)

    assert_allclose(point.events(), expected_events(point, log_hazard), rtol=0, atol=1e-6)


def test_a_weibull_event_at_time_zero_is_refused():
    model = jm.JointModel(events={"death": jm.Event("1", jm.Weibull())})
    with pytest.raises(jm.DataError, match="at time 0"):
        Point(model, records([(0, "death", []), (2, "death", [])]))


@pytest.mark.parametrize("onset", [False, True])
def test_many_features_with_a_hidden_event(onset):
    accuracy = {"sensitivity": 0.7, "specificity": 0.9, "prevalence": 0.1}
    events = {
        "ill": jm.HiddenEvent(
            "value(y) + change(y, 1)", BASELINES[3], True, after_positive="continue", **accuracy
        ),
        "death": jm.Event("area(y) + step(dose)" + " + onset(ill) * x" * onset, jm.Weibull()),
        "other": jm.Event("expit(value(y))", BASELINES[2]),
    }
    model = jm.JointModel({"y": jm.Marker(MARKER + " + step(dose)", "time")}, events)
    values = {("death", "shape"): 0.6} | ({("death", "onset(ill)"): 1.3} if onset else {})
    point = Point(model, COHORT, values, splits=2)
    a, b, c = map(point.of, events)

    def expected(i):
        s, (exit, status, exams) = subject(point, i), ROWS[i]

        def ill(t):
            links = a["value(y)"] * s.m(t) + a["change(y, 1)"] * (s.m(t) - s.m(t - 1))
            return np.exp(log_baseline(BASELINES[3], list(a.values())[2:], t) + links + s.u[2])

        def death(t):
            linear = b["area(y)"] * s.area(0, t) + b["step(dose)"] * s.dose(t) + b.get("x", 0) * s.x
            effect = b["onset(ill)"] + b["onset(ill):x"] * s.x if onset else 0
            return 0.6 * t**-0.4 * np.exp(b["log_rate"] + linear + np.array([0, effect]))

        def other(t):
            link = c["expit(value(y))"] * special.expit(s.m(t))
            return np.exp(log_baseline(BASELINES[2], list(c.values())[1:], t) + link) * np.ones(2)

        advance = kolmogorov(ill, lambda t: death(t) + other(t), [*s.jumps, 4])
        mass = forward(advance, COLUMNS["entry"][i], exit, [(*e, 0.7, 0.9) for e in exams], 0.1)
        return np.log(mass @ {"death": death(exit), "other": other(exit)}.get(status, [1, 1]))

    assert_allclose(point.events(), [expected(i) for i in range(5)], rtol=0, atol=1e-6)
    point.check_gradient()


def test_other_subjects_change_nothing():
    model = death_model("average(y) + slope(y) + step(dose) + strata(g)", jm.Weibull())
    together = Point(model, COHORT)
    for i in range(len(ROWS)):
        alone = Point(model, COHORT, new=COHORT.select([i]))
        alone.effects = together.effects[:, [i]]
        assert_allclose(alone.events(), together.events()[i], rtol=1e-13)


@pytest.mark.parametrize("names", [("fixed", "feature"), ("y_exact", "b"), ("a", "a_panel")])
def test_no_name_of_an_event_changes_the_likelihood(names):
    def total(first, second):
        rename = {"death": first, "other": second, "censored": "censored"}
        rows = [(exit, rename[status], []) for exit, status, _ in ROWS]
        events = {first: jm.Event("value(y)", jm.Weibull()), second: jm.Event("x", FLAT)}
        model = jm.JointModel({"y": jm.Marker(MARKER)}, events)
        return Point(model, records(rows, measurements=VISITS, **COLUMNS)).total()

    assert total(*names) == total("death", "other")
