"""How subjects, schedules and censoring are given, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws

SUBJECTS = pd.DataFrame({"id": ["c", "a", "b"], "x": [0.0, 1.0, 2.0], "end": [3.0, 1.0, 2.0]})
MANY = pd.DataFrame({"x": np.linspace(0, 1, 1000)})
MODEL = jm.JointModel(
    {"y": jm.Marker("y ~ x"), "z": jm.Marker("z ~ 1", random="0", family=jm.Poisson())},
    {"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)},
)
VALUES = {
    ("y", "coef"): [0.0, 1.0],
    ("y", "sigma"): 1.0,
    ("z", "Intercept"): 0.0,
    ("random", "sd[y:Intercept]"): 1.0,
    ("onset", "log_rate"): -50.0,
}
FIT = MODEL.at(VALUES, jm.Cohort(SUBJECTS.assign(time=4.0), unit="years"))


def simulate(subjects=SUBJECTS, fit=FIT, **options):
    return jm.simulate(
        fit, subjects, **{"visits": [0, 1, 2], "exams": [1], "random_seed": 1} | options
    )


def test_the_seed_fixes_the_cohort_whatever_the_order_of_the_rows():
    visits = pd.DataFrame({"id": ["a", "b", "a", "c"], "time": [1.0, 2.0, 0.5, 0.0]})
    before = visits.copy()
    first = simulate(visits=visits, jitter=0.1)
    again = simulate(SUBJECTS[::-1], visits=visits[::-1], jitter=0.1)
    assert_frame_equal(first.cohort.measurements, again.cohort.measurements)
    assert_frame_equal(first.truth, again.truth)
    assert not first.truth.equals(simulate(visits=visits, jitter=0.1, random_seed=2).truth)
    assert first.truth.index.tolist() == ["a", "b", "c"]
    assert first.truth.columns.tolist() == ["y:Intercept", "onset"]
    assert first.cohort.unit == "years"
    assert_frame_equal(visits, before)


@pytest.mark.parametrize(
    ("censoring", "expected"),
    [(None, [2, 2, 2]), (1.5, [1.5] * 3), ("end", [1, 2, 3]), ([3, 1, 2], [1, 2, 3])],
)
def test_censoring(censoring, expected):
    cohort, _ = simulate(censoring=censoring)
    assert cohort.exit_time.tolist() == expected
    assert np.bincount(cohort.visit_subject).tolist() == [min(int(t), 2) + 1 for t in expected]


def test_late_entrants_miss_earlier_appointments_and_are_censored_after_entry():
    subjects = MANY.assign(start=1.5)
    cohort, _ = simulate(subjects, entry_time="start", censoring=stats.uniform(0, 4))
    assert stats.kstest(cohort.exit_time, stats.uniform(1.5, 2.5).cdf).pvalue > 0.01
    assert set(cohort.visit_time) == {2}
    assert not len(cohort.exam_time)
    assert (simulate(cohort, censoring=3).cohort.entry_time == 1.5).all()


def test_each_marker_can_have_its_own_schedule():
    own = pd.DataFrame({"id": "a", "time": [1.0, 1.0, 1.5]})
    rows = simulate(visits={"y": [0, 1], "z": own}).cohort.measurements
    assert rows.y.notna().groupby(rows.id).sum().tolist() == [2, 2, 2]
    assert rows.dropna(subset="z")[["id", "time"]].values.tolist() == own.values.tolist()
    assert len(rows) == 8


def test_a_cohorts_own_tables_serve_as_schedules_under_its_own_names():
    subjects = pd.DataFrame({"pid": [7, 3], "last": [2.0, 3.0], "how": ["censored", "onset"]})
    visits = pd.DataFrame(
        {"pid": [3, 3, 7], "t": [0, 1, 0], "x": [1, 1, 5], "y": ["<1", "", "2"], "z": [None, 1, 2]}
    )
    exams = pd.DataFrame({"pid": [3], "t": [3.0], "found": ["yes"]})
    names = {"id": "pid", "time": "t", "exit_time": "last", "status": "how", "result": "found"}
    seen = jm.Cohort(subjects, visits, exams, **names)
    cohort, truth = simulate(seen, visits=seen.measurements, exams=seen.exams, censoring="last")
    assert cohort.subjects.to_dict("list") == {
        "pid": [3, 7], "last": [3, 2], "how": ["censored"] * 2, "x": [1, 5],
    }  # fmt: skip
    assert cohort.exams.to_dict("list") == {"pid": [3], "t": [3], "found": [False]}
    assert cohort.measurements[["y", "z"]].notna().values.tolist() == [[1, 0], [0, 1], [1, 1]]
    assert truth.index.name == "id"


def test_compliance_and_jitter_spare_the_visit_at_entry():
    cohort, _ = simulate(
        MANY, visits=[0, 1], censoring=3, compliance={"visits": 0.7, "exams": 0.2}, jitter=0.1
    )
    later = cohort.visit_time[cohort.visit_time != 0]
    assert len(cohort.visit_time) - len(later) == len(cohort) == 1000
    assert stats.binomtest(len(later), 1000, 0.7).pvalue > 0.01
    assert stats.binomtest(len(cohort.exam_time), 1000, 0.2).pvalue > 0.01
    assert stats.kstest(later, stats.norm(1, 0.1).cdf).pvalue > 0.01


def test_subjects_with_no_rows_stay():
    cohort, truth = simulate(visits=[], exams=[], censoring=1)
    assert len(cohort) == len(truth) == 3
    assert len(cohort.visit_time) == len(cohort.exam_time) == 0


def test_a_missed_visit_still_changes_a_step_function():
    doses = pd.DataFrame({"time": [0.0, 1.0], "dose": [0.0, 1.0]})
    model = jm.JointModel(
        {"y": jm.Marker("y ~ step(dose)", random="0")},
        {"death": jm.Event("value(y)", jm.Exponential())},
    )
    values = {
        ("y", "coef"): [0.0, 1.0],
        ("y", "sigma"): 1.0,
        ("death", "log_rate"): -40.0,
        ("death", "value(y)"): 40.0,
    }
    fit = model.at(values, jm.Cohort(SUBJECTS[:1], doses.assign(id="c", y=[0, 1])))
    cohort, truth = jm.simulate(fit, MANY, visits=doses, compliance=0, censoring=50, random_seed=1)
    assert stats.kstest(truth.death - 1, "expon").pvalue > 0.01
    assert cohort.measurements.dose.tolist() == [0, 1] * 1000
    assert cohort.measurements.y.notna().tolist() == [True, False] * 1000


def test_one_draw_serves_the_whole_cohort_and_extrapolation_warns():
    design = design_of(FIT)
    vectors = np.tile(parameter_draws(FIT), (2, 2, 1))
    vectors[:, :, design.layout.position["y", "Intercept"]] = [[0, 100], [200, 300]]
    fit, used = make_fit(design, vectors), set()
    for options in [{"random_seed": seed} for seed in range(4)] + [{"draw": 2}]:
        cohort, truth = simulate(fit=fit, **options)
        assert set(np.round(cohort.measurements.y / 100)) == {truth.attrs["draw"]}
        used.add(truth.attrs["draw"])
    assert truth.attrs["draw"] == 2
    assert len(used) > 1
    with pytest.warns(jm.ExtrapolationWarning, match="saw none after 4"):
        simulate(fit=fit, censoring=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"visits": None}, "give their times as visits="),
        ({"exams": None}, "give their times as exams="),
        ({"visits": "monthly"}, "must be a list of times"),
        ({"visits": [0, np.nan]}, "is missing"),
        ({"visits": {"y": [0]}}, "a schedule for each marker"),
        ({"visits": {"y": [0], "w": [0]}}, "'w', which is no marker"),
        ({"visits": pd.DataFrame({"t": [0]})}, "no column 'time'"),
        ({"visits": pd.DataFrame({"id": ["q"], "time": [0]})}, "not in subjects"),
        ({"subjects": MANY, "visits": np.arange(60_000)}, "60,000,000 rows"),
        ({"exams": [-1]}, "before entry"),
        ({"censoring": np.inf}, "no finite time"),
        ({"censoring": [1, 2]}, "one time for each of the 3"),
        ({"censoring": "stop"}, "no column 'stop'"),
        ({"censoring": 2, "entry_time": "end"}, "id 'c' no finite time at or after entry"),
        ({"visits": [], "exams": []}, "censoring= must say"),
        ({"horizon": 1}, "no earlier than the last censoring"),
        ({"compliance": 80}, "from 0 to 1"),
        ({"jitter": {"biopsies": 1}}, "no entry 'biopsies'"),
        ({"draw": 1}, "from 0 to 0"),
        ({"limits": {"z": {"lower": 1}}}, "cannot model assay limits"),
        ({"limits": {"y": {"lower": 2, "upper": 1}}}, "below its upper limit"),
        ({"subjects": SUBJECTS.drop(columns="x")}, "column 'x'"),
        ({"subjects": SUBJECTS.assign(x=[1, np.nan, 2])}, "'x' is missing"),
        ({"subjects": SUBJECTS.assign(id="a")}, "repeats an id"),
        ({"subjects": 100}, "must be a pandas, Polars or Arrow table"),
        ({"subjects": jm.Cohort(SUBJECTS, unit="days")}, "in_unit"),
        ({"fit": MODEL}, "Expected a fit"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises((jm.DataError, jm.ModelError), match=message):
        simulate(**options)
