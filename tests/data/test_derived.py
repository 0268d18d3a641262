"""Cohorts made from a cohort, and how a cohort is shown."""

import numpy as np
import pytest

from mcicjm.data import Cohort
from mcicjm.datasets.pbc import load_pbc
from mcicjm.errors import DataError


@pytest.fixture
def cohort(tables):
    return Cohort(*tables, unit="years")


def test_take(cohort):
    taken = cohort.take([2, 3, 1, 2])
    assert taken.ids.tolist() == [3, 10, 2, 3]
    assert taken.status.tolist() == ["progression", "censored", "death", "progression"]
    assert taken.column("subjects", "age").tolist() == [55, 65, 70, 55]
    assert taken.visit_subject.tolist() == [0, 2, 2, 3]
    assert taken.readings("psa").lower.tolist() == [6, 4, 5, 6]
    assert taken.exam_subject.tolist() == [0, 0, 3, 3]
    assert cohort.take([-1]).ids.tolist() == [10]
    assert cohort.take(cohort.exit_time > 3).ids.tolist() == [1, 3]
    assert len(cohort.take([])) == 0


def test_select(cohort):
    assert cohort.select([10, 2]).ids.tolist() == [2, 10]
    assert cohort.select("2").visit_time.tolist() == [0, 2]
    with pytest.raises(DataError, match="no subject with id 4"):
        cohort.select([1, 4])
    with pytest.raises(DataError, match="not True and False"):
        cohort.select(cohort.exit_time > 3)


def test_until(cohort):
    known = cohort.until(2)
    assert known.exit_time.tolist() == [2, 2, 2, 1]
    assert known.status.tolist() == ["censored", "death", "censored", "censored"]
    assert known.visit_time.tolist() == [-0.5, 1, 1, 0, 2]
    assert known.exam_time.tolist() == [1, 2, 2, 1]
    assert known.notes == ("Cut 2 measurements and 2 exams after the landmark.",)
    assert cohort.until([0, 9, np.inf, 0.5]).exit_time.tolist() == [0, 2, 5, 0.5]
    assert cohort.until(2 - 1e-15).status[1] == "death"
    for landmark in (-1, np.nan, [1, 2]):
        with pytest.raises(DataError, match="landmark must be"):
            cohort.until(landmark)


def test_stop_at_first_positive(cohort, assert_same):
    stopped = cohort.stop_at_first_positive("progression")
    assert stopped.exit_time.tolist() == [2, 2, 5, 1]
    assert stopped.status.tolist() == ["progression", "death", "progression", "censored"]
    assert stopped.exam_positive.tolist() == [False, False, True, False, True]
    assert stopped.notes == (
        "Stopped 1 subject at the first positive exam: cut 1 measurement and 1 exam, and "
        "replaced 1 status with 'progression' (censored: 1).",
    )
    again = stopped.stop_at_first_positive("progression")
    assert again.notes == stopped.notes
    assert_same(again, stopped)


def test_only_one_positive_is_left(subjects, exams):
    cohort = Cohort(subjects, exams=exams[2:].assign(time=1, positive=1), duplicates="keep")
    stopped = cohort.stop_at_first_positive("p")
    assert stopped.exam_subject.tolist() == [0, 2]


def test_a_positive_before_entry_is_refused(subjects, exams):
    cohort = Cohort(subjects.assign(start=[3, 0, 0, 0]), exams=exams, entry_time="start")
    with pytest.raises(DataError, match="end before it starts for id 1"):
        cohort.stop_at_first_positive("progression")
    assert cohort.until(1).entry_time.tolist() == [1, 0, 0, 0]


def test_in_unit(cohort, subjects):
    months = cohort.in_unit("month")
    assert months.unit == "months"
    assert months.exit_time.tolist() == [48, 24, 60, 12]
    assert months.exam_time.tolist() == [12, 24, 24, 42, 12, 60]
    assert months.in_unit("days").visit_time[1] == 365.25
    with pytest.raises(DataError, match="unit="):
        Cohort(subjects).in_unit("days")


def test_with_column(cohort):
    values = np.arange(7.0)
    changed = cohort.with_column("measurements", "psa", values)
    values[:] = 0
    assert changed.readings("psa").lower.tolist() == list(range(7))
    assert cohort.readings("psa").lower[0] == 1
    assert Cohort(cohort.subjects).with_column("subjects", "z", list("abab")).names("subjects") == [
        "age",
        "centre",
        "z",
    ]
    with pytest.raises(DataError, match="needs 4 values"):
        cohort.with_column("subjects", "z", [1])
    with pytest.raises(DataError, match="fixed meaning"):
        cohort.with_column("subjects", "time", [1] * 4)


def test_with_outcome(cohort):
    changed = cohort.with_outcome([1, 1, 9, 0], ["death", "censored", "death", "censored"])
    assert changed.status.tolist() == ["death", "censored", "death", "censored"]
    assert changed.visit_time.tolist() == [-0.5, 1, 1, 0, 4]
    assert changed.exam_time.tolist() == [1, 1, 5]


def test_describe(cohort):
    table = cohort.describe(by="centre")
    assert table.columns.tolist() == ["all", "a", "b"]
    assert table.loc["subjects", "n"].tolist() == ["4", "2", "2"]
    assert table.loc["status", "death, n (%)"].tolist() == ["1 (25.0%)", "1 (50.0%)", "0 (0.0%)"]
    assert table.loc["age", "median (IQR)"]["a"] == "67.5 (66.2 to 68.8)"
    assert table.loc["psa", "readings, n"].tolist() == ["6", "2", "4"]
    assert table.loc["psa", "first reading, median (IQR)"]["all"] == "4 (2.5 to 5)"
    assert cohort.describe(by="status").loc["exams", "n"].tolist() == ["6", "4", "0", "2"]
    with pytest.raises(DataError, match="one value for each subject"):
        cohort.describe(by="psa")


def test_printing(subjects):
    cohort = Cohort(subjects.assign(status="<b>", **{"<script>": 1}))
    assert "Cohort of 4 subjects" in repr(cohort)
    assert "<b>: 4" in repr(cohort)
    assert "&lt;b&gt;: 4" in cohort._repr_html_()
    assert "<script>" not in cohort._repr_html_()


def test_pbc():
    subjects, measurements = load_pbc()
    cohort = Cohort(subjects, measurements, unit="years")
    assert (len(cohort), len(cohort.visit_time)) == (312, 1945)
    counts = subjects["status"].value_counts().to_dict()
    assert counts == {"censored": 143, "death": 140, "transplant": 29}
    assert (subjects["female"].sum(), subjects["trt"].sum()) == (276, 158)
    assert subjects.loc[0, ["time", "age_c"]].tolist() == pytest.approx([400 / 365.25, 0.8765229])
    assert cohort.readings("bili").lower[:2].tolist() == [14.5, 21.3]
    assert cohort.visit_time[1] == 192 / 365.25
    assert measurements["ascites"].isna().sum() == 60
