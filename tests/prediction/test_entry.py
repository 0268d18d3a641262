"""Risks on the scale of age, where nobody is at risk from time 0."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import mcicjm as jm

STUDY = pd.DataFrame({"id": [1, 2], "entry": [60.0, 75], "time": [80.0, 90], "x": [0.0, 1]})
VISITS = pd.DataFrame({"id": "new", "time": [70.0, 72.0], "dose": [1.0, 1.0]})
NEW = pd.DataFrame({"id": ["new"], "x": 0.0})


def study(subjects=STUDY, visits=None):
    return jm.Cohort(subjects.assign(status="censored"), visits, entry_time="entry", unit="years")


def deaths(subjects=STUDY):
    """A rate of 0.03 up to age 70 and of 0.08 after it, doubled where x is 1."""
    model = jm.JointModel(events={"death": jm.Event("x", jm.PiecewiseConstant([70]))})
    values = {("death", "log_rate"): np.log([0.03, 0.08]), ("death", "x"): np.log(2)}
    return model.at(values, study(subjects))


def dementia(subjects=STUDY):
    event = jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)
    model = jm.JointModel(events={"dementia": event})
    return model.at({("dementia", "log_rate"): np.log(0.05)}, study(subjects))


@pytest.mark.parametrize(("start", "spent"), [(None, [0.3, 0.7]), (65, [0.15, 0.55])])
def test_incidence_counts_from_its_start(start, spent):
    table = jm.cumulative_incidence(deaths(), {"x": 0}, [70, 75], start=start)
    assert_allclose(table["risk"], -np.expm1(-np.array(spent)))
    assert (table["start"] == (start or 60)).all()
    expected = -np.expm1(-np.outer(spent, [1, 2])).mean(axis=1)
    for over, year in [(study(), 1), (study().in_unit("days"), 365.25), (jm.Cohort(STUDY), 1)]:
        options = {"times": [70 * year, 75 * year], "start": start and start * year}
        assert_allclose(jm.cumulative_incidence(deaths(), over=over, **options)["risk"], expected)


def test_the_default_times_of_an_incidence_run_from_its_start():
    for start in (None, 72):
        table = jm.cumulative_incidence(deaths(), start=start)
        assert table["time"].iloc[[0, -1]].tolist() == [start or 60, 90]
        assert table["risk"].iloc[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [2, 5]}, "within 5 of the start, give times=65"),
        ({"times": [65], "start": 70}, "before the start, 70"),
        ({"start": 95}, "not before the end"),
        ({"start": [65, 70]}, "one time"),
        ({"start": -1}, "one time"),
    ],
)
def test_refusals_of_a_start(options, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.cumulative_incidence(deaths(), **options)


def test_an_incidence_before_the_follow_up_warns():
    with pytest.warns(jm.ExtrapolationWarning, match="50 is before the earliest entry.*60"):
        early = jm.cumulative_incidence(deaths(), {"x": 0}, [70], start=50)
    assert_allclose(early["risk"], -np.expm1(-0.6))
    with pytest.warns(jm.ExtrapolationWarning, match="40 is before the earliest entry"):
        early = jm.cumulative_incidence(deaths(), {"x": 0}, [40, 70])
    assert_allclose(early["risk"], [0, -np.expm1(-0.3)])


def test_time_0_is_ordinary_when_the_first_entry_is_just_after_it():
    fit = dementia(STUDY.assign(entry=[0.003, 2], time=[8, 10]))
    for start, at_risk in [(None, 4.997), (0, 5)]:
        risks = jm.cumulative_incidence(fit, times=[0, 5], start=start)["risk"]
        assert_allclose(risks, [0, -np.expm1(-0.05 * at_risk)])
    assert_allclose(jm.undetected_risk(fit, jm.Cohort(NEW), 2)["risk"], -np.expm1(-0.1))
    assert_allclose(jm.baseline_hazard(fit, times=[0])["hazard"], 0.05)


ROUTES = {
    "undetected_risk": jm.undetected_risk,
    "predict_risk": lambda fit, new: jm.predict_risk(fit, new, horizons=1),
    "plan_exams": lambda fit, new: jm.plan_exams(fit, new, threshold=0.1),
    "held_out_score": jm.held_out_score,
    "score_risks": lambda fit, new: jm.score_risks(fit, new, 71, [72]),
    "score_exams": jm.score_exams,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_hidden_event_needs_the_entry(route):
    with pytest.raises(jm.DataError, match=r"states no entry.*time 60.*entry_time="):
        ROUTES[route](dementia(), jm.Cohort(NEW, VISITS))


def test_stating_the_entry_gives_the_right_risk():
    stated = jm.Cohort(NEW.assign(entry=70), VISITS, entry_time="entry")
    assert_allclose(jm.undetected_risk(dementia(), stated)["risk"], -np.expm1(-0.1))
    with pytest.warns(jm.ExtrapolationWarning, match="Entry at time 40 is before"):
        jm.undetected_risk(dementia(), jm.Cohort(NEW.assign(entry=40), VISITS, entry_time="entry"))


@pytest.mark.parametrize(
    ("times", "landmark", "state", "spent"),
    [
        ([70, 72], None, "at risk", 0.24),
        ([], None, "at risk", 0.7),
        ([], 65, "assumed at risk", 0.55),
        ([50, 55], 65, "assumed at risk", 0.55),
    ],
)
@pytest.mark.parametrize(("unit", "year"), [("years", 1), ("days", 365.25)])
def test_otherwise_a_subject_is_at_risk_from_the_start_of_the_fit(
    times, landmark, state, spent, unit, year
):
    new = jm.Cohort(NEW, pd.DataFrame({"id": "new", "time": np.multiply(times, year)}), unit=unit)
    found = jm.predict_risk(deaths(), new, landmark and landmark * year, 75 * year).iloc[0]
    assert (found["state"], found["risk"]) == (state, pytest.approx(-np.expm1(-spent)))


def test_a_record_on_another_clock_warns():
    new = jm.Cohort(NEW, VISITS.assign(time=[0.0, 2]))
    with pytest.warns(jm.ExtrapolationWarning, match="on the fit's clock"):
        jm.predict_risk(deaths(), new, horizons=1)


def test_a_held_out_likelihood_counts_from_the_start_of_the_fit():
    new = jm.Cohort(NEW.assign(time=75.0, status="death"))
    assert jm.held_out_score(deaths(), new).elpd == pytest.approx(np.log(0.08) - 0.7)


def test_a_step_that_is_first_recorded_after_the_start():
    doses = pd.DataFrame({"id": [1, 1, 2], "time": [60.0, 65, 75], "dose": [0, 1, 2]})
    model = jm.JointModel(events={"death": jm.Event("step(dose)", jm.Exponential())})
    fit = model.at({("death", "step(dose)"): 0.5, ("death", "log_rate"): -3}, study(visits=doses))
    new = jm.Cohort(NEW, VISITS.assign(dose=[1.0, 2.0]))
    assert_allclose(jm.predict_risk(fit, new, times=75)["risk"], -np.expm1(-3 * np.exp(-2)))
    standardised = jm.cumulative_incidence(fit, times=62, over=new)
    assert_allclose(standardised["risk"], -np.expm1(-2 * np.exp(-2.5)))


def test_simulated_subjects_with_no_entry_start_with_the_fit():
    subjects, options = pd.DataFrame({"x": np.zeros(200)}), {"censoring": 80, "random_seed": 1}
    found = jm.simulate(deaths(), subjects, **options).cohort.subjects
    stated = jm.simulate(
        deaths(), subjects.assign(entry_time=60.0), entry_time="entry_time", **options
    )
    assert_frame_equal(found, stated.cohort.subjects)
    assert (found["time"] > 60).all()
    with pytest.warns(jm.ExtrapolationWarning, match="Entry at time 0 is before"):
        jm.simulate(deaths(), subjects.assign(entry=0.0), entry_time="entry", **options)
