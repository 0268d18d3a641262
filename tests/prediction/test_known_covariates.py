"""No subject whose covariates are known stops a call, and neither does a long grid of times."""

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm

VALUES = {
    ("y", "Intercept"): 0, ("y", "time"): 0.1, ("y", "sigma"): 1, ("random", "covariance"): [[1]],
    ("death", "value(y)"): 0, ("death", "log_rate"): np.log(0.1),
}  # fmt: skip
SUBJECTS = pd.DataFrame({"id": [1, 2, 3], "time": 6.0, "status": [0, 1, 0]})
VISITS = pd.DataFrame(
    {"id": np.repeat([1, 2, 3], 2), "time": [0.02, 3, 0, 3, 0, 3], "y": [0.0, 1, 2, 1, 0, -1]}
)


def fit_of(term, coefficient, cohort):
    event = jm.Event(f"{term} + value(y)", jm.Exponential())
    model = jm.JointModel({"y": jm.Marker("y ~ time")}, {"death": event})
    return model.at(VALUES | {("death", term): coefficient}, cohort)


@pytest.fixture(scope="module")
def stepped():
    visits = VISITS.assign(time=VISITS["time"].round(), dose=[0, 1, 0, 0, 1, 0])
    return fit_of("step(dose)", -1, jm.Cohort(SUBJECTS, visits))


def test_a_baseline_covariate_at_visits_that_all_follow_the_landmark():
    x = np.array([1.0, -1, 0.5])
    cohort = jm.Cohort(SUBJECTS, VISITS.assign(x=x.repeat(2)))
    fit, expected = fit_of("x", 0.3, cohort), 1 - np.exp(-0.5 * np.exp(0.3 * x))
    for own in (cohort, cohort.until(0), cohort.keeping(visits=np.zeros(6, bool))):
        np.testing.assert_allclose(jm.predict_risk(fit, own, 0, [5])["risk"], expected)
    assert jm.predict_risk(fit, cohort.until(0).select(1), 0, [5])["risk"][0] == pytest.approx(
        expected[0]
    )
    assert "x" not in cohort.until(0).subjects


def test_a_dose_in_subjects_needs_no_visit(stepped):
    patients = pd.DataFrame({"id": [1, 2], "dose": [1.0, 0]})
    expected = 1 - np.exp(-0.5 * np.exp([-1, 0]))
    for visits in (None, VISITS[:1]):
        risks = jm.predict_risk(stepped, jm.Cohort(patients, visits), 1, [6])["risk"]
        np.testing.assert_allclose(risks, expected)


def test_a_patient_with_no_visit_needs_no_column_of_visits():
    cohort = jm.Cohort(SUBJECTS, VISITS.assign(fasting=[0, 1, 1, 1, 0, 0]))
    events = {"death": jm.Event("random(y)", jm.Exponential())}
    model = jm.JointModel({"y": jm.Marker("y ~ time + fasting")}, events)
    values = {key: value for key, value in VALUES.items() if key[1] != "value(y)"}
    fit = model.at(values | {("y", "fasting"): 2, ("death", "random(y)"): 0}, cohort)
    table = jm.predict_marker(
        fit, jm.Cohort(pd.DataFrame({"id": [9]})), 0, [1], visit={"fasting": 1}
    )
    assert table["value"].item() == pytest.approx(2.1, abs=0.01)


def test_a_subject_who_has_yet_to_enter(stepped):
    visits = pd.DataFrame(
        {"id": [1, 1, 2, 2], "time": [0, 3, 2, 3.0], "y": 0.5, "dose": [0, 0, 0, 1]}
    )
    subjects = pd.DataFrame({"id": [1, 2], "entry": [0, 2.0]})
    cohort = jm.Cohort(subjects, visits, entry_time="entry")
    for predict, column in [(jm.predict_marker, "value"), (jm.predict_risk, "risk")]:
        both, alone = (predict(stepped, own, 1, [2.5]) for own in (cohort, cohort.select(1)))
        assert both["state"].tolist() == ["at risk", "not entered"]
        np.testing.assert_array_equal(both[column], [alone[column][0], np.nan])


@pytest.mark.parametrize(
    "call",
    [
        lambda fit, cohort, times: jm.predict_risk(fit, cohort, 2, times + 2),
        lambda fit, cohort, times: jm.predict_risk(
            fit, cohort, 2, times + 2, kind="observed", exams=[2.5, 3.7], by_draw=True
        ),
        lambda fit, cohort, times: jm.predict_marker(fit, cohort, 2, times + 1),
        lambda fit, cohort, times: jm.undetected_risk(fit, cohort, 2, times=times),
        lambda fit, cohort, times: jm.cumulative_incidence(fit, times=times),
    ],
)
def test_a_grid_in_pieces_gives_what_it_gives_whole(call, monkeypatch):
    cohort, fit = (
        jm.datasets.simulate_surveillance(4, random_seed=1)[0],
        jm.datasets.surveillance_truth(),
    )
    times = np.linspace(0.1, 2, 20)
    whole = call(fit, cohort, times)
    monkeypatch.setattr("mcicjm.likelihood.importance.ANSWERS", 1)
    monkeypatch.setattr("mcicjm.likelihood.importance.MOST_ANSWERS", 2048 * 45)
    pd.testing.assert_frame_equal(call(fit, cohort, times), whole, atol=1e-5, rtol=1e-5)
