"""The hidden event's likelihood, against closed forms and a hidden Markov model."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from likelihood.oracles import Point, forward, records
from numpy.testing import assert_allclose
from scipy import linalg

import mcicjm as jm

FLAT = jm.Exponential()
UNKNOWN = jm.Prior("Beta", alpha=8, beta=2)


def constant(cohort, rates=(0.2, 0.1), formula="1", values=(), **accuracy):
    accuracy = {"sensitivity": 0.75, "after_positive": "continue"} | accuracy
    events = {"ill": jm.HiddenEvent("1", FLAT, **accuracy), "death": jm.Event(formula, FLAT)}
    events |= {"other": jm.Event("1", FLAT)} if len(rates) > 2 else {}
    levels = {(name, "log_rate"): np.log(rate) for name, rate in zip(events, rates, strict=True)}
    return Point(jm.JointModel(events=events), cohort, levels | dict(values))


def exams(*results):
    return list(zip([1, 2, 4], results, "abc", strict=True))


VARIED = {
    "sensitivity": jm.By("kind", {"a": 0.6, "b": 0.9, "c": 0.75}),
    "specificity": 0.95,
    "prevalence": 0.1,
}
# From a 60-digit matrix exponential.
CLOSED_FORMS = [
    ((5, "censored", exams(0, 0, 0)), {}, -1.1603223859),
    ((4, "ill", exams(0, 0, 1)), {}, -1.9991543947),
    ((4.5, "death", exams(0, 0, 0)), {}, -3.4129074789),
    ((4, "ill", exams(0, 0, 1)), {"sensitivity": 1}, -1.9096329316),
    ((5, "censored", exams(0, 1, 0)), VARIED, -3.1194415147),
    ((4, "ill", exams(0, 0, 1)), {"sensitivity": 1, "rates": (500, 0.1)}, -1000.4),
    ((4, "ill", exams(0, 0, 1)), {"rates": (1e-20, 0.1)}, -45.9010547419),
]


@pytest.mark.parametrize("formula", ["1", "onset(ill)"])
@pytest.mark.parametrize(("record", "options", "expected"), CLOSED_FORMS)
def test_closed_forms(record, options, expected, formula):
    no_effect = {("death", formula): 0.0} if formula != "1" else {}
    point = constant(records([record]), formula=formula, values=no_effect, **options)
    assert_allclose(point.events(), expected, rtol=0, atol=1e-9)
    point.check_gradient()


def test_closed_form_with_delayed_entry():
    point = constant(records([(4.5, "other", [(2, 0), (4, 0)])], entry=1.5), (0.2, 0.1, 0.05))
    assert_allclose(point.events(), -3.8210731898, rtol=0, atol=1e-9)


def hidden_markov(record, entry, ratio, accuracy, prevalence):
    generator = np.array([[-0.2 - 0.1, 0.2], [0, -0.1 * ratio]])
    exit, status, rows = record
    mass = forward(
        lambda mass, a, b: mass @ linalg.expm(generator * (b - a)),
        entry,
        exit,
        [(time, result, *accuracy[kind]) for time, result, kind in rows],
        prevalence,
    )
    return np.log(mass @ ([0.1, 0.1 * ratio] if status == "death" else [1, 1]))


HISTORIES = [
    (5, "censored", []),
    (5, "censored", exams(0, 1, 0)),
    (4, "death", exams(0, 0, 0)),
    (3, "death", []),
    (4, "ill", exams(0, 1, 1)),
    (3, "death", [(0, 1, "a"), (2, 0, "b")]),
    (3, "censored", [(0, 0, "a"), (2, 1, "a"), (2, 0, "c"), (2, 0, "a")]),
    (6, "death", [(2, 0, "c"), (3, 1, "c"), (5, 0, "a")]),
    (0, "censored", []),
    (0, "death", [(0, 0, "a")]),
    (4, "death", [(1.5, 1, "b"), (3, 1, "a")]),
    (2, "death", []),
]
ENTRIES = [0] * 10 + [1.5, 2]


@pytest.mark.parametrize("ratio", [1, 4, 0.2])
@pytest.mark.parametrize("prevalence", [0.0, 0.15])
def test_equals_a_hidden_markov_model(ratio, prevalence):
    accuracy = {"a": (0.6, 0.9), "b": (0.85, 0.97), "c": (1, 1)}
    values = {("ill", "sensitivity[b]"): 0.85, ("ill", "specificity[a]"): 0.9}
    values |= {("ill", "prevalence"): prevalence}
    values |= {("death", "onset(ill)"): np.log(ratio)} if ratio != 1 else {}
    point = constant(
        records(HISTORIES, entry=ENTRIES),
        formula="1" if ratio == 1 else "onset(ill)",
        values=values,
        sensitivity=jm.By("kind", {"a": 0.6, "b": UNKNOWN, "c": 1}),
        specificity=jm.By("kind", {"c": 1, "a": UNKNOWN, "b": 0.97}),
        prevalence=prevalence and UNKNOWN,
    )
    expected = [
        hidden_markov(record, entry, ratio, accuracy, prevalence)
        for record, entry in zip(HISTORIES, ENTRIES, strict=True)
    ]
    assert_allclose(point.events(), expected, rtol=0, atol=1e-9)
    point.check_gradient()


@pytest.mark.parametrize("baseline", [FLAT, jm.Weibull(), jm.PSpline(), jm.PiecewiseConstant(2)])
def test_without_any_exam_the_hidden_event_drops_out(baseline):
    cohort = records([(5, "censored", []), (3, "death", [])], x=[0.3, 1.2])
    hidden = jm.HiddenEvent("x + x:time", baseline, sensitivity=0.7, prevalence=0.1)
    point = Point(jm.JointModel(events={"ill": hidden, "death": jm.Event("1", FLAT)}), cohort)
    log_rate = point.values["death", "log_rate"]
    assert_allclose(point.events(), [0, log_rate] - np.exp(log_rate) * np.array([5, 3]))
    point.check_gradient()


def test_intervals_are_ordinary_interval_censoring():
    left, right = np.array([0, 1, 2.5, 0.5]), np.array([2, 3, np.inf, 0.6])
    subjects = pd.DataFrame({"id": range(4), "left": left, "right": right})
    cohort = jm.Cohort.from_intervals(subjects, event="ill", left="left", right="right")
    model = jm.JointModel(events={"ill": jm.HiddenEvent("1", jm.Weibull(), sensitivity=1)})
    point = Point(model, cohort, {("ill", "log_rate"): np.log(0.3), ("ill", "shape"): 0.6})
    expected = np.log(np.exp(-0.3 * left**0.6) - np.exp(-0.3 * right**0.6))
    assert_allclose(point.events(), expected, rtol=0, atol=1e-12)
    point.check_gradient()


@pytest.mark.parametrize("onset", ["", " + onset(ill)"])
@pytest.mark.parametrize("after_positive", ["stop", "continue"])
def test_all_outcomes_sum_to_one(after_positive, onset):
    schedule, end = list(zip([0.5, 1.5, 2, 3.5], "abca", strict=True)), 4
    nodes, weights = np.polynomial.legendre.leggauss(10)
    rows, masses = [], []
    for count, (a, b) in enumerate(itertools.pairwise([0, 0.5, 1.5, 2, 3.5, end])):
        for results in itertools.product([0, 1], repeat=count):
            past = [(t, r, kind) for (t, kind), r in zip(schedule, results, strict=False)]
            if after_positive == "stop" and any(results):
                ends = [] if any(results[:-1]) else [(a, "ill", 1)]
            else:
                times = zip(a + (b - a) * (nodes + 1) / 2, weights * (b - a) / 2, strict=True)
                ends = [(t, cause, w) for t, w in times for cause in ("death", "other")]
                ends += [(end, "censored", 1)] * (b == end)
            rows += [(time, status, past) for time, status, _ in ends]
            masses += [weight for *_, weight in ends]
    events = {
        "ill": jm.HiddenEvent("sin(time)", FLAT, after_positive=after_positive, **VARIED),
        "death": jm.Event("time" + onset, FLAT),
        "other": jm.Event("I(time > 2) + I(time**2)" + onset, FLAT),
    }
    values = {("death", "onset(ill)"): 1.2, ("other", "onset(ill)"): -0.7} if onset else {}
    point = Point(jm.JointModel(events=events), records(rows), values, order=15)
    assert np.exp(point.events()) @ masses == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("formula", ["1", "onset(ill)"])
@pytest.mark.parametrize("rates", [(1e-200, 1e-200), (1e4, 0.1), (0.2, 1e4)])
def test_gradients_with_perfect_tests_and_extreme_hazards(rates, formula):
    rows = [(4, "death", [(0, 0), (1, 0), (1, 0), (4, 1), (4, 1)]), (2, "censored", [(2, 0)])]
    constant(records(rows), rates, formula, sensitivity=1).check_gradient()


def test_a_hazard_too_steep_for_the_panels_gives_no_chance_above_one():
    events = {
        "ill": jm.HiddenEvent("time", FLAT, sensitivity=1),
        "death": jm.Event("onset(ill)", FLAT),
    }
    values = {("ill", "time"): 8, ("death", "log_rate"): -4, ("death", "onset(ill)"): 1}
    point = Point(jm.JointModel(events=events), records([(4, "ill", [(4, 1)])]), values)
    assert -4 * np.exp(-3) < point.events()[0] < -4 * np.exp(-4)


def test_agrees_with_the_authors_likelihood():
    folder = Path(__file__).parents[1] / "reference" / "likelihood80"
    *tables, expected = (
        pd.read_csv(folder / f"{name}.csv")
        for name in ("subjects", "measurements", "exams", "expected")
    )
    spline = "ns(time, knots=[1.36, 2.96], boundary=[0, 12.48])"
    terms, baseline = ["log_psad", "value(psa)", "change(psa, 1)"], jm.PSpline(end=12.48)
    model = jm.JointModel(
        {"psa": jm.Marker(f"log2_psa ~ {spline} + age_c", spline, jm.StudentT(3))},
        {
            "progression": jm.HiddenEvent(" + ".join(terms), baseline, sensitivity=0.75),
            "treatment": jm.Event(" + ".join(terms), baseline),
        },
    )
    terms += [f"log_baseline[{k}]" for k in range(12)]
    names = ["Intercept", *(f"{spline}[{k}]" for k in range(3)), "age_c"]
    published = {
        "psa": "2.3536 0.2692 0.6240 1.0026 0.01552",
        "progression": "0.4143 0.1629 1.7889 -3.023 -2.575 -2.165 -1.868 -1.781 -1.866 -2.043 "
        "-2.260 -2.507 -2.741 -2.955 -3.147",
        "treatment": "0.2518 0.3992 2.2221 -5.129 -4.552 -4.264 -4.308 -4.474 -4.645 -4.803 "
        "-4.913 -5.113 -5.372 -5.661 -5.967",
    }
    values = {
        (owner, term): float(number)
        for owner, numbers in published.items()
        for term, number in zip(names if owner == "psa" else terms, numbers.split(), strict=True)
    }
    point = Point(model, jm.Cohort(*tables), values)
    point.effects = expected[["u0", "u1", "u2", "u3"]].to_numpy().T
    assert_allclose(point.events(), expected["event_log_likelihood"], rtol=0, atol=1e-4)
