"""Models that would run, but not mean what was written."""

import json

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm
from mcicjm.design import Design

EXACT = jm.JointModel(events={"onset": jm.Event("1", jm.Exponential())})


@pytest.fixture
def intervals():
    right = 4 * np.ceil(np.random.default_rng(0).exponential(2, 1000) / 4)
    subjects = pd.DataFrame({"id": range(1000), "left": right - 4, "right": right})
    return jm.Cohort.from_intervals(subjects, event="onset")


def test_intervals_are_not_fitted_as_exact_times(intervals):
    subjects, exams = intervals.subjects, intervals.exams
    indicator = jm.Cohort(subjects.assign(status=1), None, exams)
    some_exact = jm.Cohort(subjects, None, exams[exams["id"] >= 100])
    for cohort in (intervals, indicator, some_exact):
        with pytest.raises(jm.ModelError, match=r"dated at a positive.*HiddenEvent.*without_exams"):
            EXACT.prior_table(cohort)
    assert len(EXACT.prior_table(jm.Cohort(subjects, None, exams[exams["id"] < 100]))) == 1


@pytest.mark.parametrize("exact", [False, True])
def test_each_remedy_gives_its_own_likelihood(intervals, exact):
    hidden = jm.JointModel(events={"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)})
    model, cohort = (EXACT, intervals.without_exams()) if exact else (hidden, intervals)
    fit = jm.with_log_likelihood(model.at({("onset", "log_rate"): np.log(0.5)}, cohort), cohort)
    (found,) = fit["log_likelihood"].data_vars.values()
    expected = np.exp(-0.5 * cohort.exit_time) * (0.5 if exact else np.expm1(2))
    np.testing.assert_allclose(np.exp(found.to_numpy().ravel()), expected)


def learn(tables, marker="time", hazard="value(y)", random="1"):
    cohort = jm.Cohort(*tables[:2], censored=["censored", "progression"])
    markers = {"y": jm.Marker(f"psa ~ {marker}", random)}
    model = jm.JointModel(markers, {"treatment": jm.Event(hazard, jm.Exponential())})
    return Design.learn(model, cohort)[0]


@pytest.mark.parametrize(
    ("part", "formula", "remedy"),
    [
        ("hazard", "value(y) + value(y):value(y)", "square(value(y))"),
        ("hazard", "value(y) * value( y )", "square(value(y))"),
        ("hazard", "age * age", "I(age**2)"),
        ("hazard", "age:year:age", "I(age**2)"),
        ("hazard", "log(age) * (year + log(age))", "I(log(age)**2)"),
        ("marker", "time + time:time", "I(time**2)"),
        ("marker", "(time - 1)**2", "I(time**2)"),
        ("random", "time * time", "I(time**2)"),
    ],
)
def test_a_term_times_itself_is_refused_and_its_remedy_works(tables, part, formula, remedy):
    with pytest.raises(jm.ModelError, match="multiplied by itself") as raised:
        learn(tables, **{part: formula})
    assert f"write {remedy}." in str(raised.value)
    terms = [parameter.term for parameter in learn(tables, **{part: remedy}).layout.parameters]
    assert any(remedy.replace("**", " ** ") in term for term in terms)


@pytest.mark.parametrize("formula", ["I(value(y)**2)", "value(y)**2"])
def test_a_power_of_a_link_is_told_of_square(formula):
    with pytest.raises(jm.ModelError, match=r"square\(value\(y\)\)"):
        jm.JointModel({"y": jm.Marker("y ~ time")}, {"death": jm.Event(formula)})


def test_expansions_and_removals_stay(tables):
    for formula, size in {
        "(age + year + grade)**2": 6,
        "(age + year) * grade - grade:age": 4,
    }.items():
        assert (
            len(learn(tables, hazard=formula).layout)
            == len(learn(tables, hazard="1").layout) + size
        )


def test_a_saved_design_with_such_a_term_keeps_its_columns(tables):
    linear = learn(tables, hazard="age + value(y)")
    saved = linear.to_json().replace(json.dumps("age + value(y)"), json.dumps("age*age + value(y)"))
    assert "age*age" in saved
    assert Design.from_json(saved).layout.parameters == linear.layout.parameters
