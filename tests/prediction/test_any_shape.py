"""A patient's numbers depend neither on the shape of the tables nor on who else is in them."""

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm

nan = np.nan
MARKER = {
    ("y", "Intercept"): 0, ("y", "time"): 0.1, ("y", "sigma"): 1, ("random", "covariance"): [[1]],
}  # fmt: skip
SUBJECTS = pd.DataFrame({"id": [1, 2, 3], "time": 6.0, "status": [0, 1, 0]})
VISITS = pd.DataFrame({"id": [1, 1, 2, 2, 3, 3], "time": [0.0, 3] * 3, "y": [0.0, 1, 2, 1, 0, -1]})
ID = pd.DataFrame({"id": [9]})


@pytest.fixture(scope="module")
def marker():
    return jm.JointModel({"y": jm.Marker("y ~ time")}).at(MARKER, jm.Cohort(SUBJECTS, VISITS))


def stepped(cohort):
    model = jm.JointModel(events={"death": jm.Event("step(dose, before=0)", jm.Exponential())})
    return model.at({("death", "step(dose, before=0)"): 1, ("death", "log_rate"): -2}, cohort)


@pytest.mark.parametrize(
    ("y", "positive"),
    [([4], [0]), ([4, 4], [nan, 0]), ([4, 4], [0, 0]), ([4, nan], [0, nan]), ([4, 5], [0, nan])],
)
def test_a_reading_in_the_row_of_an_exam(marker, y, positive):
    visits = pd.DataFrame({"id": 9, "time": range(len(y)), "y": y})
    merged = jm.Cohort.from_table(visits.assign(positive=positive))
    for landmark in (0, 1):
        found, right = (
            jm.predict_marker(marker, cohort, landmark, [2])
            for cohort in (merged, jm.Cohort(ID, visits))
        )
        np.testing.assert_allclose(found["value"], right["value"])


@pytest.mark.parametrize("rows", [1, 2])
def test_readings_in_episodes_that_happen_to_agree(marker, rows):
    episodes = pd.DataFrame({"id": 9, "start": [0, 1], "stop": [1, 2], "status": 0, "y": 4})[:rows]
    tidy = jm.Cohort(ID, episodes.rename(columns={"start": "time"})[["id", "time", "y"]])
    found, right = (
        jm.predict_marker(marker, cohort, 1, [2])["value"]
        for cohort in (jm.Cohort.from_episodes(episodes), tidy)
    )
    np.testing.assert_allclose(found, right)


@pytest.mark.parametrize("dose", [[1, 1], [1, nan]])
def test_a_dose_does_not_start_before_its_first_record(dose):
    fit = stepped(jm.Cohort(SUBJECTS, VISITS.assign(dose=[0, 1, 0, 0, 1, 0]), unit="years"))
    visits = pd.DataFrame({"id": 9, "time": [24.0, 36], "dose": dose})
    patient = jm.Cohort.from_table(visits, unit="months")
    for steps, hazard in [("hold", 4), ("recorded", 1 + 3 * np.e)]:
        risk = jm.predict_risk(fit, patient, 12, [60], steps=steps)["risk"].item()
        assert risk == pytest.approx(1 - np.exp(-np.exp(-2) * hazard))


def test_a_fit_to_a_merged_table_of_starts():
    merged = SUBJECTS.rename(columns={"time": "end"}).assign(time=[1.0, 2, 4], dose=[1, 1, 2])
    cohort = jm.Cohort.from_table(merged, exit_time="end")
    right = merged.eval("status * (dose - 2) - exp(-2) * time - exp(dose - 2) * (6 - time)")
    np.testing.assert_allclose(jm.held_out_score(stepped(cohort), cohort).elpd_i, right)


def test_a_gap_at_a_visit_is_not_filled_from_the_first():
    cohort = jm.Cohort(SUBJECTS, VISITS.assign(fasting=[0, 1, 1, 1, 0, 0]))
    model = jm.JointModel({"y": jm.Marker("y ~ time + fasting")})
    fit = model.at(MARKER | {("y", "fasting"): 2}, cohort)
    patient = jm.Cohort.from_table(VISITS[:2].assign(fasting=[1, nan]))
    with pytest.raises(jm.DataError, match=r"'fasting'.* missing"):
        jm.predict_marker(fit, patient, 3, [3], visit={"fasting": 1})


def test_an_exam_is_not_predicted_from_what_it_measured():
    exams = VISITS.assign(time=[2, 6.0] * 3, positive=[0, 0, 0, 1, 0, 0])
    event = jm.HiddenEvent("value(y)", jm.Exponential(), sensitivity=0.8)
    model = jm.JointModel({"y": jm.Marker("y ~ time")}, {"onset": event})
    values = MARKER | {("onset", "value(y)"): 1, ("onset", "log_rate"): -3}
    fit = model.at(values, jm.Cohort(SUBJECTS, None, exams))
    changed = exams.assign(y=exams["y"] + [0, 2, 0, 2, 2, 0])
    first, second = (
        jm.score_exams(fit, jm.Cohort(SUBJECTS, None, own))["risk"] for own in (exams, changed)
    )
    np.testing.assert_array_equal(first[:5], second[:5])
    assert second[5] > first[5]


@pytest.mark.parametrize(
    ("positive", "kind"), [([0, 0], ["mri", "mri"]), ([0, nan], ["mri", None])]
)
def test_a_patient_whose_exams_are_all_of_one_kind(positive, kind):
    exams = VISITS.assign(time=[2, 6.0] * 3, positive=[0, 0, 0, 1, 0, 0], kind=["mri", "us"] * 3)
    sensitivity = jm.By("kind", {"mri": 0.9, "us": 0.5})
    event = jm.HiddenEvent("1", jm.Exponential(), sensitivity=sensitivity)
    model = jm.JointModel(events={"onset": event})
    fit = model.at({("onset", "log_rate"): -1}, jm.Cohort(SUBJECTS, None, exams))
    table = pd.DataFrame({"id": 9, "time": [1, 2], "positive": positive, "kind": kind})
    healthy = np.exp(-np.exp(-1))
    missed = (1 - healthy) * 0.1
    found = jm.undetected_risk(fit, jm.Cohort.from_table(table), 1)["risk"].item()
    assert found == pytest.approx(missed / (missed + healthy))
