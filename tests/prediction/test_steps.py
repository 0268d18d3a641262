"""A step() covariate whose record goes on after the landmark."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import mcicjm as jm

SUBJECTS = pd.DataFrame({"id": [1, 2, 3], "time": [9.0, 9, 1.5]})
SUBJECTS["status"] = ["censored", "death", "death"]
VISITS = pd.DataFrame(
    {
        "id": [1, 1, 1, 1, 1, 2, 2, 3, 3],
        "time": [0, 1, 3, 4, 9, 0, 5, 0, 1],
        "dose": [0, 1, 5, np.nan, 2, 2, 2, 0, 3],
        "y": [0.2, 0.9, 2.0, 2.2, 3.0, 1.0, 1.5, 0.1, 1.4],
        "age": [1.0] * 5 + [2.0] * 2 + [3.0] * 2,
    }
)


def cohort(visits=VISITS, subjects=SUBJECTS, **options):
    return jm.Cohort(subjects, visits, **{"unit": "years"} | options)


def plain():
    model = jm.JointModel(events={"death": jm.Event("step(dose)", jm.Exponential())})
    return model.at({("death", "step(dose)"): 0.3, ("death", "log_rate"): -3}, cohort())


def joint(formula="y ~ time + age + step(dose)", hazard="value(y)"):
    events = {
        "death": jm.Event(hazard, jm.Exponential()),
        "onset": jm.HiddenEvent(hazard, jm.Exponential(), sensitivity=0.8),
    }
    values = {("y", "Intercept"): 0, ("y", "sigma"): 0.4, ("random", "covariance"): 0.25}
    values |= {("y", term): 0.2 for term in formula.split(" ~ ")[1].split(" + ")}
    values |= {(e, term): 0.3 for e in events for term in hazard.split(" + ")}
    values |= {(e, "log_rate"): -3 for e in events}
    return jm.JointModel({"y": jm.Marker(formula)}, events).at(values, cohort())


@pytest.mark.parametrize(("unit", "year"), [("years", 1), ("months", 12)])
def test_a_recorded_path_is_followed(unit, year):
    table = jm.predict_risk(plain(), cohort().in_unit(unit), 2 * year, [6 * year], steps="recorded")
    spent = np.exp(-3) * np.array([np.exp(0.3) + 3 * np.exp(1.5), 4 * np.exp(0.6), np.nan])
    assert_allclose(table["risk"], -np.expm1(-spent))


def test_a_path_of_labels_with_its_own_rows():
    def drugs(table):
        return table.assign(dose=table["dose"].map({0: "none", 1: "low", 2: "low", 5: "high"}))

    model = jm.JointModel(events={"death": jm.Event("step(dose)", jm.Exponential())})
    values = {("death", "step(dose)[T.low]"): 0.5, ("death", "step(dose)[T.none]"): 1.0}
    fit = model.at(values | {("death", "log_rate"): -3}, cohort(drugs(VISITS)))
    plan = pd.DataFrame({"id": "new", "time": [0, 4.0], "dose": ["none", "high"]})
    new = jm.Cohort(pd.DataFrame({"id": ["new"]}), plan)
    risk = jm.predict_risk(fit, new, 1, [6], steps="recorded")["risk"]
    assert_allclose(risk, -np.expm1(-3 * np.exp(-2) - 2 * np.exp(-3)))


def test_later_readings_and_outcomes_stay_unused():
    later = VISITS["time"] > 2
    # As a planner writes it: the later rows hold nothing but the dose.
    planned = VISITS.assign(y=VISITS["y"].mask(later), age=VISITS["age"].mask(later))
    ranged = VISITS.assign(y=planned["y"], low=np.where(later, 5, np.nan), high=later * 6.0)
    ranged["high"] = ranged["high"].where(later)
    unended = SUBJECTS.assign(status=["death", "censored", "death"])
    others = [cohort(planned, unended), cohort(ranged, limits={"y": {"between": ("low", "high")}})]
    for ask in (jm.predict_risk, jm.predict_marker):
        expected = ask(joint(), cohort(), 2, [2.5, 6], steps="recorded", samples=32)
        for other in others:
            found = ask(joint(), other, 2, [2.5, 6], steps="recorded", samples=32)
            assert_frame_equal(found, expected, rtol=1e-9)
    held = jm.predict_marker(joint(), cohort(), 2, [2.5, 6], steps="hold", samples=32)
    assert_allclose(expected["value"] - held["value"], [0, 0.2 * 4, 0, 0, 0, 0], atol=1e-9)


ASKS = {
    "risk": lambda *given, **more: jm.predict_risk(*given, [6], samples=16, **more)["risk"],
    "marker": lambda *given, **more: jm.predict_marker(*given, [6], samples=16, **more)["value"],
    "plan": lambda *given, **more: jm.plan_exams(*given, exams=[6], samples=16, **more)["detected"],
    "frontier": lambda *given, **more: jm.exam_frontier(*given, samples=16, **more)["detected"],
    "plot": lambda *given, **more: (
        jm.plots.patient(*given, ax=Figure().subplots(), **more).lines[0].get_ydata()
    ),
}


@pytest.mark.parametrize("name", ASKS)
def test_every_forecast_warns_unless_told_which_is_wanted(name):
    given = joint(), cohort().select(1), 2
    with pytest.warns(jm.DataWarning, match=r'step\(dose\) is held.*id 1.*steps="recorded"'):
        default = ASKS[name](*given)
    assert_allclose(ASKS[name](*given, steps="hold"), default)
    assert np.max(ASKS[name](*given, steps="recorded")) > np.max(default)


def test_no_warning_where_the_later_values_change_nothing():
    assert jm.predict_risk(plain(), cohort().select([2, 3]), 2, [6])["risk"].count() == 1
    assert jm.predict_risk(plain(), cohort(), 2, [2.9])["risk"].count() == 2
    elsewhere = joint("y ~ time", "value(y) + step(dose)")
    assert jm.predict_marker(elsewhere, cohort(), 2, [6], samples=16)["value"].count() == 3


def test_a_marker_in_step_is_a_reading_and_so_is_held():
    fit = joint("y ~ time", "step(y)")
    tables = [jm.predict_risk(fit, cohort(), 2, [6], steps=steps) for steps in (None, "recorded")]
    assert_frame_equal(*tables)


def test_a_covariate_on_the_left_side_of_a_marker_follows_its_plan():
    fit = joint("I(y + dose) ~ time", "step(dose)")
    complete = cohort(VISITS.ffill()).select(1)
    risk = jm.predict_risk(fit, complete, 2, [6], kind="net", steps="recorded")["risk"][0]
    assert risk == pytest.approx(-np.expm1(-np.exp(-3) * (np.exp(0.3) + 3 * np.exp(1.5))))


def test_scores_hold_the_value_in_silence():
    risks = jm.score_risks(plain(), cohort(), 2, [6])["risk"]
    assert_allclose(risks, -np.expm1(-4 * np.exp([-3 + 0.3, -3 + 0.6])))


def test_refusals():
    with pytest.raises(jm.ModelError, match="Did you mean 'recorded'"):
        jm.predict_risk(plain(), cohort(), 2, [6], steps="record")
    marker, event = jm.Marker("y ~ dose"), jm.Event("step(dose)", jm.Exponential())
    model = jm.JointModel({"y": marker}, {"death": event}, missing="model")
    keys = [p.key for p in jm.design.Design.learn(model, cohort())[0].layout.parameters]
    with pytest.raises(jm.ModelError, match="evidence as well as a plan"):
        jm.predict_risk(
            model.at(dict.fromkeys(keys, 0.1), cohort()), cohort(), 2, 6, steps="recorded"
        )
