"""Layout, ids, times, status and exam results."""

import copy
import io
import logging
import pickle

import numpy as np
import pandas as pd
import pytest

from mcicjm.data import ANY_EVENT, Cohort
from mcicjm.errors import DataError


def test_arrays(tables):
    cohort = Cohort(*tables, unit="Year")
    assert len(cohort) == 4
    pd.testing.assert_index_equal(cohort.ids, pd.Index([1, 2, 3, 10], name="id"))
    assert cohort.exit_time.tolist() == [4, 2, 5, 1]
    assert cohort.entry_time.tolist() == [0, 0, 0, 0]
    assert cohort.status.tolist() == ["censored", "death", "progression", "censored"]
    assert cohort.visit_subject.tolist() == [0, 0, 0, 0, 1, 1, 2]
    assert cohort.visit_time.tolist() == [-0.5, 1, 1, 3, 0, 2, 4]
    assert cohort.exam_subject.tolist() == [0, 0, 0, 0, 2, 2]
    assert cohort.exam_positive.tolist() == [False, False, True, False, False, True]
    assert (cohort.unit, cohort.notes, cohort.origin) == ("years", (), None)
    assert [cohort.names(x) for x in ("subjects", "measurements", "exams")] == [
        ["age", "centre"],
        ["psa"],
        [],
    ]


def test_absent_and_empty_tables(subjects, measurements, exams):
    absent, empty = Cohort(subjects), Cohort(subjects, measurements[:0], exams[:0])
    assert (absent.exams, len(empty.exams)) == (None, 0)
    assert absent.measurements is None
    for cohort in (absent, empty):
        assert cohort.visit_subject.dtype == cohort.exam_subject.dtype == np.int64
        assert cohort.exam_positive.dtype == bool
        assert len(cohort.visit_time) == len(cohort.exam_time) == 0
        assert cohort.take([1, 1]).until(1).exit_time.tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(5))
def test_order_and_index_do_not_matter(tables, seed, assert_same):
    mixed = [
        table.sample(frac=1, random_state=seed)
        .sample(frac=1, axis=1, random_state=seed)
        .set_axis(["x"] * len(table))
        for table in tables
    ]
    assert_same(Cohort(*mixed), Cohort(*tables))


def test_id_and_time_in_the_index(tables, assert_same):
    assert_same(Cohort(*(x.set_index(["id", "time"]) for x in tables)), Cohort(*tables))
    assert_same(Cohort(*(x.set_index("id", drop=False) for x in tables)), Cohort(*tables))


def test_unused_columns_may_hold_anything(tables):
    def littered(table):
        junk = pd.DataFrame(
            {"lists": [[i] for i in range(len(table))], 7: np.inf, "when": pd.Timestamp("2020")}
        )
        return pd.concat([table, junk, junk], axis=1)

    cohort = Cohort(*map(littered, tables))
    assert cohort.column("subjects", "age").tolist() == [60, 70, 55, 65]
    assert cohort.describe().loc[("subjects", "n"), "all"] == "4"
    with pytest.raises(DataError, match="2 columns named 'lists'"):
        cohort.column("subjects", "lists")


def test_empty_rows_are_counted_and_ignored():
    cohort = Cohort(pd.read_csv(io.StringIO("id,time,status\n2,1,death\n,, \n1,3,censored\n,,\n")))
    pd.testing.assert_index_equal(cohort.ids, pd.Index([1, 2], name="id"))
    assert cohort.notes == ("Ignored 2 empty rows of subjects.",)


def test_nothing_is_shared_with_the_caller(tables, assert_same):
    before = copy.deepcopy(tables)
    cohort = Cohort(*tables)
    for table, original in zip(tables, before, strict=True):
        pd.testing.assert_frame_equal(table, original)
        table.iloc[0, 1] = 0.25
    tables[0].loc[0, "age"] = tables[1].loc[0, "psa"] = 0.0
    handed_out, column, ids = cohort.subjects, cohort.column("subjects", "age"), cohort.ids
    handed_out.loc[0, ["time", "age"]] = 0.0
    column.iloc[0] = 0.0
    ids.name = "other"
    assert_same(cohort, Cohort(*before))
    assert cohort.ids.name == "id"
    with pytest.raises(ValueError, match="read-only"):
        cohort.exit_time[0] = 1
    with pytest.raises(AttributeError):
        cohort.unit = "days"
    assert_same(pickle.loads(pickle.dumps(cohort)), cohort)


def test_tidy_tables_rebuild_the_cohort(subjects, measurements, exams, assert_same):
    names = {"id": "patient é", "time": "t", "positive": "biopsy"}
    subjects = subjects.rename(columns={"time": "end"}).assign(status=[0, 1, 2, 0], start=0.5)
    options = {
        "id": "patient é",
        "time": "t",
        "exit_time": "end",
        "entry_time": "start",
        "result": "biopsy",
        "codes": {0: "alive", 1: "death", 2: "progression"},
        "censored": "alive",
    }
    cohort = Cohort(*(x.rename(columns=names) for x in (subjects, measurements, exams)), **options)
    assert cohort.subjects["status"].tolist() == ["censored", "death", "progression", "censored"]
    assert cohort.entry_time.tolist() == [0.5] * 4
    assert_same(Cohort(cohort.subjects, cohort.measurements, cohort.exams, **options), cohort)


@pytest.mark.parametrize("dtype", [float, str, object, "category", "Int64", "string"])
def test_ids_match_by_value(subjects, measurements, dtype):
    cohort = Cohort(subjects, measurements.astype({"id": dtype}))
    assert cohort.ids[cohort.visit_subject].tolist() == [1, 1, 1, 1, 2, 2, 3]
    cohort = Cohort(subjects.astype({"id": dtype}), measurements)
    assert cohort.ids.is_monotonic_increasing
    assert [int(id) for id in cohort.ids[cohort.visit_subject]] == [1, 1, 1, 1, 2, 2, 3]


def test_ids_match_across_padding_and_unicode_forms():
    subjects = pd.DataFrame({"id": ["Zo\u00eb", "Al B"]})
    cohort = Cohort(subjects, pd.DataFrame({"id": ["Zoe\u0308 "], "time": [1]}))
    assert cohort.ids.tolist() == ["Al B", "Zo\u00eb"]
    assert cohort.visit_subject.tolist() == [1]


@pytest.mark.parametrize(
    ("table", "column", "values", "message"),
    [
        (0, "id", [1, 2, 3, 3], r"repeats an id, in 2 rows \(id 3\)"),
        (0, "id", ["001", "002", "003", "010"], "not in subjects.*leading zeros"),
        (0, "id", [1, 2, 3, None], "position 3"),
        (0, "id", [1, 2, 3, 1e17], "too long"),
        (0, "time", [4, 2, 5, -1], r"negative, in 1 row \(id 10\)"),
        (0, "time", [4, 2, 5, None], "is missing"),
        (0, "time", [4, 2, 5, np.inf], "infinite"),
        (0, "time", ["4,0", "2", "5", "1"], 'decimal=","'),
        (0, "time", ["2020-01-31"] * 4, "pd.to_datetime"),
        (0, "time", pd.to_datetime(["2020-01-31"] * 4), "from_dates"),
        (0, "time", pd.to_timedelta([9] * 4, unit="D"), "durations"),
        (0, "status", [0, 1, 2, 0], r"found: 0, 1, 2.*codes="),
        (0, "status", [1, 2, 2, 1], "codes="),
        (0, "status", ["censored", "1", "death", "death"], "codes="),
        (0, "status", ["death", " ", "death", "death"], r"missing, in 1 row \(id 2\)"),
        (1, "time", [0, 0, 0, 0, 0, 2.001, 0], r'\(id 2\).*after_exit="drop"'),
        (2, "time", [-1, 1, 1, 1, 1, 1], "before time 0"),
        (2, "positive", [0, 0, 1, 0, None, 1], 'missing_result="skip"'),
        (2, "positive", ["no"] * 5 + ["unclear"], "found: 'no', 'unclear'"),
        (2, "positive", [1, 1, 2, 1, 1, 2], "neither positive nor negative"),
    ],
)
def test_refused_columns(tables, table, column, values, message):
    tables[table][column] = values
    with pytest.raises(DataError, match=message):
        Cohort(*tables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"after_exit": "dorp"}, "Did you mean 'drop'"),
        ({"missing_result": "drop"}, "'refuse', 'skip'"),
        ({"unit": "decades"}, "'days', 'weeks'"),
        ({"status": "state"}, "no column 'state'.*status="),
        ({"exit_time": "end"}, "no column 'end'.*exit_time="),
        ({"entry_time": "age"}, "is before 'age'"),
        ({"entry_time": "time"}, "two purposes"),
        ({"codes": {0: "censored", 1: "death"}}, "does not name: 'progression'"),
        ({"codes": {"death": 1}}, "must map each code to a name"),
    ],
)
def test_refused_options(tables, options, message):
    with pytest.raises(DataError, match=message):
        Cohort(*tables, **options)


def test_refused_layouts(subjects):
    with pytest.raises(DataError, match="sep=';'"):
        Cohort(pd.read_csv(io.StringIO("id;time\n1;2\n")))
    with pytest.raises(DataError, match="must be a pandas, Polars or Arrow table, not str"):
        Cohort("subjects.csv")
    with pytest.raises(DataError, match="no rows"):
        Cohort(subjects[:0])
    with pytest.raises(DataError, match="a status but no column 'time'"):
        Cohort(subjects.drop(columns="time"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,time,Status\n1,2,death\n", "status=. Did you mean 'Status'"),
        ("id, time, status\n1, 2, death\n", "Did you mean ' time'.*str.strip"),
        ("Report,,\nid,time,status\n1,2,death\n", "skiprows="),
    ],
)
def test_a_header_that_is_nearly_right_is_not_an_absent_column(text, message):
    with pytest.raises(DataError, match=message):
        Cohort(pd.read_csv(io.StringIO(text)))


def test_one_error_lists_every_problem(subjects, measurements, exams):
    subjects["status"] = [0, 1, 2, 3]
    measurements.loc[0, "id"] = 99
    exams["positive"] = [0, 0, None, 0, 0, 1]
    exams.loc[0, "time"] = 50
    with pytest.raises(DataError) as caught:
        Cohort(subjects, measurements, exams, limits={"psa": {"lower": "lod"}})
    assert [problem.split()[0] for problem in caught.value.problems] == [
        "subjects['status']",
        "measurements['id']",
        "exams['time']",
        "exams['positive']",
        "measurements",
    ]


@pytest.mark.parametrize(
    "values", [[0, 1], [0.0, 1.0], [False, True], [" No", "YES"], ["0", "1.0"], ["false", "TRUE"]]
)
def test_indicators(values):
    subjects = pd.DataFrame({"id": [1, 2], "time": 1, "status": values})
    cohort = Cohort(subjects, exams=subjects.rename(columns={"status": "positive"}))
    assert cohort.status.tolist() == ["censored", ANY_EVENT]
    assert cohort.exam_positive.tolist() == [False, True]


def test_an_indicator_of_censoring_is_not_read_backwards():
    subjects = pd.DataFrame({"id": [1, 2], "time": 1, "CNSR": [0, 1]})
    with pytest.raises(DataError, match="whether 1 means censored"):
        Cohort(subjects, status="CNSR")
    assert Cohort(subjects, status="CNSR", censored=1).status.tolist() == [ANY_EVENT, "censored"]


def test_status_words(subjects):
    subjects["status"] = ["DEATH", " Death", "Lost ", "CENSORED"]
    cohort = Cohort(subjects, censored=["lost", "moved"])
    assert cohort.status.tolist() == ["Death", "Death", "censored", "censored"]


def test_dropped_and_skipped_rows_are_counted_and_logged_once(subjects, exams, caplog):
    exams["positive"] = ["neg", None, "POS ", "", None, "Positive"]
    measurements = pd.DataFrame({"id": [2, 2, 2], "time": [2, 3, 4]})
    with caplog.at_level(logging.INFO, logger="mcicjm"):
        cohort = Cohort(subjects, measurements, exams, after_exit="drop", missing_result="skip")
        cohort.take([0])
    assert cohort.visit_time.tolist() == [2]
    assert cohort.exam_positive.tolist() == [False, True, True]
    assert caplog.messages == [
        "Dropped 2 measurements after the end of follow-up, from 1 subject.",
        "Skipped 3 exams with no result, by the subject's status (censored: 2, progression: 1).",
    ]
    assert list(cohort.notes) == caplog.messages


@pytest.mark.parametrize("time", [0.1 + 0.2, 0.3 - 1e-15, np.float32(0.3)])
def test_rounding_does_not_break_a_tie_with_the_exit(time):
    exams = pd.DataFrame({"id": [1], "time": np.array([time]), "positive": [1]})
    assert Cohort(pd.DataFrame({"id": [1], "time": [0.3]}), exams=exams).exam_time[0] == 0.3


def test_a_cohort_for_prediction(subjects, measurements, exams):
    cohort = Cohort(subjects[["id", "age"]], measurements, exams)
    assert cohort.status is None
    assert cohort.exit_time.tolist() == [3.5, 2, 5, 0]
    assert Cohort(subjects[["id"]], measurements[:1]).exit_time.tolist() == [0, 0, 0, 0]
