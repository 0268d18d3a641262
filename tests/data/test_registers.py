"""Events from a register, beside events that only the clinic knows of."""

import numpy as np
import pandas as pd
import pytest
import registers
from numpy.testing import assert_allclose

import mcicjm as jm

START = pd.Timestamp("2020-02-20")
CLOSING = START + pd.Timedelta(days=200)


def dates(*days):
    return START + pd.to_timedelta(pd.Series(days, dtype=float), "D")


@pytest.fixture
def dated():
    """Lost; died unseen; treated, then died; died after closing; seen after closing, and died."""
    return pd.DataFrame(
        {
            "id": [1, 2, 3, 4, 5],
            "start": START,
            "last_visit": dates(50, 60, 90, 100, 260),
            "treated": dates(None, None, 70, None, None),
            "died": dates(None, 120, 150, 230, 260),
        }
    )


def made(subjects, *rows, **options):
    defaults = {"closing": {"death": CLOSING}, "unit": "days"}
    return registers.cohort(subjects, *rows, **defaults | options)


def test_each_event_has_its_own_end_of_observation(dated):
    cohort = made(dated)
    assert cohort.exit_time.tolist() == [200, 120, 70, 200, 260]
    assert cohort.status.tolist() == ["censored", "death", "treatment", "censored", "censored"]
    assert cohort.watched_until("death").tolist() == [200, 120, 70, 200, 200]
    assert cohort.watched_until("Treatment").tolist() == [50, 60, 70, 100, 260]
    assert cohort.notes == (
        "Censored 2 events dated after closing= (death: 2).",
        "Cut 1 event after the event that ended follow-up.",
    )
    table = cohort.describe()["all"]
    assert table["follow-up for all but death, days"].item() == "70 (60 to 100)"
    assert "for death: median 200 days; ends early for 1" in repr(cohort)


def test_closing_may_be_a_column_and_needs_no_last_visit(dated):
    dated["left"] = dates(80, 100, None, None, None)
    options = {"events": {"death": "died"}, "closing": {"death": "left"}, "last_seen": None}
    with pytest.raises(jm.DataError, match=r"id 3, 4, 5.*fillna\(last_day\).clip"):
        made(dated, **options)
    dated["left"] = dated["left"].fillna(CLOSING).clip(upper=CLOSING)
    cohort = made(dated, **options)
    assert cohort.exit_time.tolist() == [80, 100, 150, 200, 200]
    assert (cohort.status == "death").tolist() == [False, False, True, False, False]
    assert not cohort.watched_events


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"closing": None}, r"'died'\] is after 'last_visit', in 2 rows \(id 2, 4\).*closing="),
        ({"closing": CLOSING}, "must map events"),
        ({"closing": {"dead": CLOSING}}, "not in events=. Did you mean 'death'"),
        ({"closing": {"death": "2020-12-31"}}, "pd.Timestamp"),
        ({"closing": {"death": 2020}}, "must be one date"),
        ({"closing": {"death": pd.NaT}}, "must be one date"),
        ({"closing": {"death": "left"}}, "no column 'left'"),
        ({"closing": {"death": pd.Timestamp("2002-12-31")}}, "before every 'start'"),
        ({"last_seen": None}, "need last_seen="),
    ],
)
def test_refusals(dated, options, message):
    with pytest.raises(jm.DataError, match=message):
        made(dated, **options)


def test_the_clinics_events_still_need_the_last_visit(dated):
    late = dated.assign(treated=dates(55, None, 70, None, None))
    with pytest.raises(jm.DataError, match=r"'treated'\] is after 'last_visit', in 1 row \(id 1"):
        made(late)
    kept, censored = (made(late, after_last_seen=how).select(1) for how in ("keep", "censor"))
    assert (kept.status[0], kept.exit_time[0]) == ("treatment", 55)
    assert (censored.status[0], censored.watched_until("treatment")[0]) == ("censored", 50)
    with pytest.raises(jm.DataError, match=r"'last_visit'\] is missing, in 1 row \(id 2\)"):
        made(dated.assign(last_visit=dates(50, None, None, 100, 260)))


def test_a_positive_exam_comes_before_a_death_and_rows_end_at_the_last_visit(dated):
    exams = pd.DataFrame({"id": [1, 2, 4], "date": dates(50, 60, 110), "positive": [0, 1, 1]})
    with pytest.raises(jm.DataError, match=r"is after 'last_visit', in 1 row \(id 4\)"):
        made(dated, None, exams, hidden="onset")
    cohort = made(dated, None, exams, hidden="onset", after_exit="drop")
    assert cohort.status[[0, 1, 3]].tolist() == ["censored", "onset", "censored"]
    assert cohort.exit_time[[0, 1, 3]].tolist() == [200, 60, 200]
    assert cohort.watched_until("onset")[0] == 50
    assert "Dropped 1 exam after 'last_visit'." in cohort.notes
    assert made(dated, None, exams, after_exit="drop").status[1] == "death"


def test_a_derived_endpoint_is_watched_only_at_the_clinic(dated):
    visits = pd.DataFrame({"id": [1, 2], "date": dates(50, 30), "psa": [1.0, 5.0]})
    rule = jm.Threshold("psa", 4, dating="first", consecutive=1)
    cohort = jm.derive_endpoint(made(dated, visits), rule, "relapse")
    assert cohort.watched_until("relapse")[:2].tolist() == [50, 30]
    assert cohort.watched_until("death")[:2].tolist() == [200, 30]


def test_the_watches_survive_the_tables_and_changes_to_the_cohort(dated):
    cohort = made(dated)
    again = jm.Cohort(cohort.subjects, unit="days")
    pd.testing.assert_frame_equal(again.subjects, cohort.subjects)
    assert again.names("subjects") == []
    watched = again.watched_until("treatment")
    assert watched.tolist() == [50, 60, 70, 100, 260]
    assert_allclose(again.in_unit("weeks").watched_until("treatment"), watched / 7)
    assert again.until(65).watched_until("treatment").tolist() == [50, 60, 65, 65, 65]
    longer = again.with_outcome([300, 120, 70, 200, 260], again.status)
    assert longer.watched_until("treatment").tolist() == [300, 60, 70, 100, 260]
    assert again.assume_watched(80).watched_until("treatment").tolist() == [80, 80, 70, 100, 260]
    assert jm.Cohort(cohort.subjects, censored="death").watched_events == []
    with pytest.raises(jm.DataError, match=r"id 2 has the status 'death'.*'watched_until_death'"):
        jm.Cohort(cohort.subjects.drop(columns="watched_until_death"))


def test_a_misspelt_watch_is_refused():
    subjects = pd.DataFrame({"id": [1, 2], "time": 3, "status": ["death", "censored"]})
    cohort = jm.Cohort(subjects.assign(watched_until_daeth=[3, 2]))
    with pytest.raises(jm.DataError, match="until when 'daeth' was recorded"):
        jm.JointModel(events={"death": jm.Event()}).prior_table(cohort)


def rate(cohort):
    return np.sum(cohort.status == "death") / cohort.watched_until("death").sum()


def test_each_remedy_gives_the_true_rate_where_it_applies():
    subjects = registers.tables(40_000, 0)
    died, last, end = subjects["died"], subjects["last_visit"], registers.date(10)
    due = (last + pd.Timedelta(days=185)).clip(upper=end)
    remedies = [
        (subjects, {"closing": {"death": end}}),
        (subjects.assign(due=due, died=died.where(died <= due)), {"closing": {"death": "due"}}),
        (subjects.assign(last_visit=last.where(died.notna(), end)), {"after_last_seen": "keep"}),
        (subjects.assign(last_visit=registers.date(6)), {"after_last_seen": "censor"}),
    ]
    for table, options in remedies:
        cohort = registers.cohort(table, events={"death": "died"}, **{"closing": None} | options)
        assert rate(cohort) == pytest.approx(0.04, rel=0.03)


def test_observed_incidence_uses_each_events_own_risk_set():
    table = jm.observed_incidence(registers.cohort(registers.tables(40_000, 1)), [5, 9.9])
    first = -np.expm1(-0.14 * np.array([5, 9.9]))
    assert_allclose(table["risk"], np.r_[first * 4 / 14, first * 10 / 14], atol=0.008)


def test_no_incidence_is_given_once_an_event_is_unwatched(dated):
    table = jm.observed_incidence(made(dated[:4]), [70, 120]).set_index("event")
    assert_allclose(table.loc["treatment", "risk"], [1 / 2, np.nan])
    assert_allclose(table.loc["death", "risk"], [0, np.nan])
    assert table["at_risk"].tolist() == [4, 3, 2, 0]
