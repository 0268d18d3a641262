"""The other two ways of making a cohort."""

import numpy as np
import pandas as pd
import pytest

from mcicjm.data import Cohort
from mcicjm.errors import DataError

START = pd.Timestamp("2020-02-20")
nan = np.nan


def dates(*days):
    return pd.Series([pd.NaT if day is None else START + pd.Timedelta(days=day) for day in days])


@pytest.fixture
def dated():
    subjects = pd.DataFrame(
        {
            "id": [5, 4, 3, 2, 1],
            "diagnosis": dates(10, 0, 0, 0, 0),
            "seen": dates(110, 100, 100, 100, 100),
            "rx": dates(None, 50, 60, None, 30),
            "dod": dates(None, 80, 60, 120, None),
        }
    )
    measurements = pd.DataFrame({"id": [5, 5, 4, 4], "date": dates(0, 110, 50, 51), "psa": 1.0})
    exams = pd.DataFrame({"id": [5, 5, 1], "date": dates(30, 50, 30), "positive": [1, 0, 1]})
    return subjects, measurements, exams


def from_dates(tables, **options):
    defaults = {"events": {"treatment": "rx", "death": "dod"}, "unit": "days"}
    defaults["after_last_seen"] = "keep"
    return Cohort.from_dates(*tables, origin="diagnosis", last_seen="seen", **defaults | options)


def test_the_earliest_event_ends_follow_up(dated):
    cohort = from_dates(dated)
    assert cohort.exit_time.tolist() == [30, 120, 60, 50, 100]
    assert cohort.status.tolist() == ["treatment", "death", "treatment", "treatment", "censored"]
    assert cohort.visit_time.tolist() == [50, -10, 100]
    assert cohort.exam_time.tolist() == [30, 20, 40]
    assert list(pd.to_datetime(cohort.origin)) == dates(0, 0, 0, 0, 10).tolist()
    assert cohort.select(5).origin[0] == np.datetime64("2020-03-01")
    assert cohort.notes == (
        "Kept 1 event dated after 'seen' (death: 1); see after_last_seen=.",
        "1 subject had two events on the last day, and got the first in the order of hidden= "
        "and events= (treatment: 1).",
        "Cut 1 event after the event that ended follow-up.",
        "Cut 1 measurement after the event that ended follow-up (treatment: 1).",
    )
    assert from_dates(dated, unit="years").exit_time[0] == 30 / 365.25


def test_a_hidden_event_ends_follow_up_and_wins_a_tie(dated):
    cohort = from_dates(dated, hidden="progression")
    assert cohort.exit_time.tolist() == [30, 120, 60, 50, 20]
    assert cohort.status[[0, 4]].tolist() == ["progression"] * 2
    assert cohort.exam_positive.tolist() == [True, True]
    assert cohort.visit_time.tolist() == [50, -10]


def test_censoring_at_last_seen(dated):
    cohort = from_dates(dated, after_last_seen="censor")
    assert (cohort.exit_time[1], cohort.status[1]) == (100, "censored")


def test_a_row_after_last_seen_is_a_contradiction(dated):
    dated[0].loc[0, "seen"] = START + pd.Timedelta(days=20)
    with pytest.raises(DataError, match='after_exit="drop"'):
        from_dates(dated, hidden="progression")
    cohort = from_dates(dated, hidden="progression", after_exit="drop")
    assert (cohort.exit_time[4], cohort.status[4]) == (10, "censored")


def test_delayed_entry_and_an_event_that_nobody_had(dated):
    subjects = dated[0].assign(joined=dates(0, 5, 0, 0, 0), rx=nan, seen=dates(20, *[None] * 3, 9))
    cohort = from_dates([subjects], entry="joined")
    assert cohort.entry_time.tolist() == [0, 0, 0, 5, 0]
    assert cohort.exit_time.tolist() == [9, 120, 60, 80, 10]
    with pytest.raises(DataError, match=r'id 4\).*pass entry_time="entry_time"'):
        Cohort(cohort.subjects)
    assert Cohort(cohort.subjects, entry_time="entry_time").entry_time.tolist() == [0, 0, 0, 5, 0]


@pytest.mark.parametrize(
    "restate",
    [
        lambda x: x + pd.Timedelta(hours=23),
        lambda x: (x + pd.Timedelta(hours=23)).dt.tz_localize("America/New_York"),
        lambda x: x.dt.tz_localize("Asia/Tokyo").astype(object),
        lambda x: x.dt.date,
        lambda x: x.astype("category"),
    ],
)
def test_only_the_calendar_day_counts(dated, restate, assert_same):
    subjects, measurements, exams = dated
    restated = (
        subjects.assign(rx=restate(subjects["rx"])),
        measurements.assign(date=restate(measurements["date"])),
        exams,
    )
    assert_same(from_dates(restated), from_dates(dated))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"rx": "2020-03-01"}, {}, "pd.to_datetime"),
        ({"rx": 43900}, {}, "dates are needed"),
        ({"diagnosis": dates(0, 0, 0, 0, None)}, {}, r"missing, in 1 row \(id 1\)"),
        ({"seen": pd.NaT}, {}, r"missing, in 1 row \(id 5\)"),
        ({"rx": dates(5, 5, 5, 5, 5)}, {}, r"before 'diagnosis', in 1 row \(id 5\)"),
        (
            {"rx": START.tz_localize("UTC"), "dod": START.tz_localize("Asia/Tokyo")},
            {},
            "different time zones",
        ),
        ({}, {"hidden": "Death"}, "named twice"),
        ({}, {"events": {"censored": "rx"}}, "cannot name an event"),
        ({}, {"events": {"death": "dead"}}, "no column 'dead'"),
    ],
)
def test_refused_dates(dated, change, options, message):
    with pytest.raises(DataError, match=message):
        from_dates((dated[0].assign(**change), *dated[1:]), **options)


@pytest.fixture
def intervals():
    return pd.DataFrame(
        {"id": range(5), "left": [1, 0, nan, 2, 3], "right": [2, 1, 4, nan, np.inf]}
    )


def test_intervals(intervals):
    cohort = Cohort.from_intervals(intervals, event="onset")
    assert cohort.exam_subject.tolist() == [0, 0, 1, 2, 3, 4]
    assert cohort.exam_time.tolist() == [1, 2, 1, 4, 2, 3]
    assert cohort.exam_positive.tolist() == [False, True, True, True, False, False]
    assert cohort.exit_time.tolist() == [2, 1, 4, 2, 3]
    assert cohort.status.tolist() == ["onset"] * 3 + ["censored"] * 2


def test_intervals_keep_a_given_outcome(intervals):
    intervals["time"] = [2, 3, 4, 5, 6]
    status = ["onset", "censored", "onset", "censored", "censored"]
    assert Cohort.from_intervals(intervals, event="onset").status.tolist() == status
    status[3] = "death"
    cohort = Cohort.from_intervals(intervals.assign(status=status), event="onset")
    assert cohort.status.tolist() == status
    assert cohort.exit_time.tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [(2, 1, "is after 'right'"), (nan, nan, "both missing"), (-1, 1, "negative")],
)
def test_refused_intervals(left, right, message):
    with pytest.raises(DataError, match=message):
        Cohort.from_intervals(pd.DataFrame({"id": [1], "left": left, "right": right}), event="x")


def test_exams_may_have_a_date_column_of_their_own(dated):
    tables = *dated[:2], dated[2].rename(columns={"date": "biopsied"})
    with pytest.raises(DataError, match="exam_date="):
        from_dates(tables)
    assert from_dates(tables, exam_date="biopsied").exams.equals(from_dates(dated).exams)
    with pytest.raises(DataError, match="date= takes the name of a column, not a list"):
        from_dates(tables, date=["date", "biopsied"])
    with pytest.raises(DataError, match="id= takes the name of a column"):
        Cohort(dated[0], id=["id"])


def test_a_cohort_for_prediction_ends_at_each_last_row(dated):
    subjects = dated[0].assign(time=1.0, Status="alive")
    cohort = Cohort.from_dates(subjects, *dated[1:], origin="diagnosis", unit="days")
    assert cohort.status is None
    assert cohort.exit_time.tolist() == [30, 0, 0, 51, 100]
    assert cohort.select(5).origin[0] == np.datetime64("2020-03-01")
    assert [note.split(",")[0] for note in cohort.notes] == [
        "Ignored subjects['time']",
        "Ignored subjects['Status']",
    ]
    for outcome in [{"events": {"death": "dod"}}, {"hidden": "progression"}]:
        with pytest.raises(DataError, match="need last_seen="):
            Cohort.from_dates(*dated, origin="diagnosis", **outcome)
