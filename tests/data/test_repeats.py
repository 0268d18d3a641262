"""Visits and exams that are in a table more than once."""

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm

SUBJECTS = pd.DataFrame({"id": [1, 2], "time": 4.0, "status": "censored"})
VISITS = pd.DataFrame({"id": [1, 1, 1, 2], "time": 1.0, "psa": [4.0, 4.0, 5.0, 4.0]})
START = pd.Timestamp("2020-01-01")


def from_dates(visits, **options):
    visits = visits.assign(time=START + pd.to_timedelta(visits["time"], "D"))
    subjects = SUBJECTS[["id"]].assign(start=START)
    return jm.Cohort.from_dates(subjects, visits, origin="start", date="time", **options)


def from_intervals(visits, **options):
    subjects = SUBJECTS[["id"]].assign(left=2, right=3)
    return jm.Cohort.from_intervals(subjects, visits, event="onset", **options)


def plain(visits, **options):
    return jm.Cohort(SUBJECTS, visits, **options)


@pytest.mark.parametrize("make", [plain, from_dates, from_intervals])
def test_identical_rows_are_refused_dropped_or_kept(make):
    with pytest.raises(jm.DataError, match=r'1 row equal.*\(id 1\).*duplicates="drop".*"keep"'):
        make(VISITS)
    kept, dropped = make(VISITS, duplicates="keep"), make(VISITS, duplicates="drop")
    assert kept.measurements["psa"].tolist() == [4, 4, 5, 4]
    assert kept.notes[0].startswith("Kept 1 row of measurements equal to another")
    assert dropped.measurements["psa"].tolist() == [4, 5, 4]
    assert dropped.notes[0].startswith("Dropped 1 row of measurements equal to another")
    with pytest.raises(jm.DataError, match="duplicates='first' is not an option"):
        make(VISITS, duplicates="first")


def test_a_row_number_does_not_tell_rows_apart():
    long = pd.DataFrame({"id": 1, "time": np.repeat(np.arange(20) / 10, 2), "psa": 1.0})
    for visits in (VISITS.reset_index(), long.assign(record=np.arange(40) + 100)):
        with pytest.raises(jm.DataError, match=r"in every column but '(index|record)'"):
            plain(visits)
    assert len(plain(VISITS.assign(psa=[4, 5, 6, 7]), duplicates="drop").measurements) == 4
    assert len(plain(long.assign(psa=7 * np.arange(40)), duplicates="drop").measurements) == 40


def test_copied_exams_never_count_twice_unasked():
    model = jm.JointModel({}, {"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.75)})
    fit = model.at({("onset", "log_rate"): np.log(0.1)}, jm.Cohort(SUBJECTS))
    exams = pd.DataFrame({"id": 1, "time": np.repeat([1.0, 2, 4], 2), "positive": False})

    def risk(exams, **options):
        return jm.undetected_risk(fit, jm.Cohort(SUBJECTS[:1], None, exams, **options))["risk"][0]

    def expected(missed):
        ill = -np.diff(np.exp(-0.1 * np.array([0, 1, 2, 4]))) @ missed ** np.array([3, 2, 1])
        return pytest.approx(ill / (ill + np.exp(-0.4)))

    assert risk(exams, duplicates="drop") == expected(0.25)
    assert risk(exams, duplicates="keep") == expected(0.25**2)
    for table in (exams, exams.assign(drug=["a", "b"] * 3)):
        with pytest.raises(jm.DataError, match='duplicates="drop"'):
            risk(table)


def test_a_model_refuses_readings_that_only_an_unused_column_tells_apart():
    def at(visits, formula="psa ~ 1", **values):
        values = {("psa", k): v for k, v in (values | {"Intercept": 4.0, "sigma": 1.0}).items()}
        return jm.JointModel({"psa": jm.Marker(formula, "0")}).at(values, plain(visits))

    replicates = VISITS.assign(tube=[1, 2, 3, 1])
    merged = replicates.drop(index=2)
    with pytest.raises(jm.DataError, match="id 1 has the same reading of 'psa' more than once"):
        at(merged)
    for fit in (at(replicates), at(merged, "psa ~ tube", tube=0.0)):
        assert jm.summary(fit).loc[("psa", "Intercept"), "mean"] == 4


def test_a_simulation_may_repeat_an_exam_at_once():
    model = jm.JointModel({}, {"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.5)})
    fit = model.at({("onset", "log_rate"): -2.0}, jm.Cohort(SUBJECTS))
    subjects = pd.DataFrame({"id": range(60)})
    cohort = jm.simulate(fit, subjects, exams=[1, 1, 3, 3], random_seed=0).cohort
    assert np.sum(cohort.exam_time == 1) == 120
    assert set(jm.predictive_check(fit, cohort, draws=20)["check"]) == {"positivity", "incidence"}
