"""Advice on dates, followed to the letter, gives the times that the days make."""

import numpy as np
import pandas as pd
import pytest
from remedies.following import add, edit, option, printed, refused, run, same, scores

import mcicjm as jm

START = pd.Timestamp("2020-03-01")


def day(days):
    return START + pd.to_timedelta(days, "D")


# 1 is censored, 2 is treated, and 3 dies 100 days after the last visit.
S = pd.DataFrame({"id": [1, 2, 3], "start": START, "seen": day([300, 200, 400])})
S = S.assign(treated=day([None, 200, None]), died=day([None, None, 500]))
M = pd.DataFrame({"id": [1, 2, 3], "date": day([1, 12, 40]), "y": 1.0})
E = pd.DataFrame({"id": [1, 3], "date": day([300, 100]), "positive": [True, False]})
BOTH = {"treatment": "treated", "death": "died"}
REGISTER = {"events": BOTH, "closing": {"death": day(900)}}


def cohort(subjects=S, measurements=M, exams=None, **options):
    usual = {"origin": "start", "last_seen": "seen", "events": {"treatment": "treated"}}
    return jm.Cohort.from_dates(subjects, measurements, exams, unit="days", **usual | options)


def outcomes(cohort):
    return list(zip(cohort.exit_time, cohort.status, strict=True))


@pytest.mark.parametrize(
    ("words", "origin"),
    [
        ('unit="D", origin="1899-12-30"', "1899-12-30"),
        ('"1960-01-01" for those of SAS and Stata', "1960-01-01"),
        ('"1970-01-01" for those of R', "1970-01-01"),
    ],
)
def test_day_numbers(words, origin):
    days = (M.date - pd.Timestamp(origin)).dt.days
    refused(words, cohort, S, M.assign(date=days))
    refused(f"1 January 1970…{words}", cohort, S, M.assign(date=pd.to_datetime(days)))
    dates = pd.to_datetime(days, unit="D", origin=origin)
    same(cohort(S, M.assign(date=dates)).visit_time, [1, 12, 40])


def test_dates_as_text_or_as_digits_with_gaps():
    text = M.date.dt.strftime("%d/%m/%Y")
    refused("pd.to_datetime, stating format=", cohort, S, M.assign(date=text))
    same(cohort(S, M.assign(date=pd.to_datetime(text, format="%d/%m/%Y"))), cohort())
    digits = S.treated.dt.strftime("%Y%m%d").astype(float)
    message = refused("such as 20240131", cohort, S.assign(treated=digits))
    dates = run(printed(message, "pd.to_datetime(column"), column=digits)
    same(cohort(S.assign(treated=dates)), cohort())


@pytest.mark.parametrize("dates", [M.date, M.date.astype(str)], ids=["dates", "text"])
def test_dates_given_as_times_go_to_from_dates(dates):
    visits = M.assign(date=dates)
    refused("Cohort.from_dates derives times", jm.Cohort, S, visits, time="date")
    same(cohort(S, visits.assign(date=pd.to_datetime(dates))).visit_time, [1, 12, 40])


def test_time_zones():
    subjects = S.assign(start=S.start.dt.tz_localize("America/New_York"))
    days = M.date.dt.tz_localize("UTC")
    message = refused(
        "If they are plain days, drop the zones", cohort, subjects, M.assign(date=days)
    )
    plain = run("days" + printed(message, ".dt.tz_localize"), days=days)
    same(cohort(subjects, M.assign(date=plain)).visit_time, [1, 12, 40])
    evenings = days + pd.Timedelta(hours=26)  # 9 or 10 in the evening in New York
    refused("to the local zone with .dt.tz_convert", cohort, subjects, M.assign(date=evenings))
    local = evenings.dt.tz_convert("America/New_York")
    same(cohort(subjects, M.assign(date=local)).visit_time, [1, 12, 40])


@pytest.mark.parametrize(
    ("words", "change", "first", "third"),
    [
        ('closing={"death": pd.Timestamp(...)}', {"closing": {"death": day(900)}}, 900, 500),
        ("in a column…name it in closing=", {"closing": {"death": "due"}}, 480, 500),
        ('after_last_seen="keep"', {"after_last_seen": "keep"}, 300, 500),
        ('after_last_seen="censor"', {"after_last_seen": "censor"}, 300, 400),
    ],
)
def test_a_death_after_the_last_visit(words, change, first, third):
    subjects = S.assign(due=S.seen + pd.Timedelta(days=180))
    refused(words, cohort, subjects, events=BOTH)
    last = (third, "death" if third == 500 else "censored")
    found = cohort(subjects, events=BOTH, **change)
    assert outcomes(found) == [(first, "censored"), (200, "treatment"), last]
    assert found.watched_until("treatment")[0] == 300


def test_a_closing_date_for_everyone_from_dates_of_emigration():
    subjects, options = S.assign(left=day([600, 1000, None])), {"closing": {"death": "left"}}
    message = refused("a date for everyone", cohort, subjects, events=BOTH, **options)
    subjects["left"] = run(
        printed(message, "subjects['left'].f"), subjects=subjects, last_day=day(900)
    )
    found = cohort(subjects, events=BOTH, **options)
    assert outcomes(found) == [(600, "censored"), (200, "treatment"), (500, "death")]


@pytest.mark.parametrize("closing", [day(900), {"death": "2024-12-31"}])
def test_the_example_of_closing(closing):
    message = refused('as in {"death": pd.Timestamp(', cohort, events=BOTH, closing=closing)
    found = cohort(events=BOTH, closing=run(printed(message, '{"death"')))
    same(found.exit_time, [(pd.Timestamp("2024-12-31") - START).days, 200, 500])


@pytest.mark.parametrize(
    ("words", "bad", "change"),
    [
        ("Give the date, or remove the row", {"measurements": add(M, id=1, y=2)},
         {"measurements": M}),
        ("a date of last contact", {"subjects": edit(S, 0, seen=pd.NaT)}, {"subjects": S}),
        ("Correct the date, or remove the subject",
         {"subjects": add(S, id=4, start=START, seen=day(-1))}, {"subjects": S}),
        ('as in {"death": "dod"}', {"events": "treated"}, {"events": {"treatment": "treated"}}),
        ("need last_seen=", {"last_seen": None}, {"last_seen": "seen"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_changed_option_or_table(words, bad, change):
    refused(words, cohort, **bad)
    found = cohort(**bad | change)
    assert outcomes(found) == [(300, "censored"), (200, "treatment"), (400, "censored")]
    same(found.visit_time, [1, 12, 40])


def test_a_visit_after_the_last_contact_of_a_subject_in_a_register():
    visits = add(M, id=1, date=day(350), y=2)
    message = refused("Correct the date of last contact", cohort, S, visits, **REGISTER)
    same(cohort(S, visits, **REGISTER, **option(message, "after_exit=")), cohort(**REGISTER))
    corrected = cohort(edit(S, 0, seen=day(350)), visits, **REGISTER)
    same(corrected.watched_until("treatment"), [350, 200, 400])
    same(corrected.visit_time, [1, 350, 12, 40])


def test_the_hidden_event_takes_its_date_from_the_exams():
    subjects, events = S.assign(found=day([300, None, None])), {"onset": "found"}
    refused("belongs in hidden= and not", cohort, subjects, M, E, hidden="onset", events=events)
    refused("hidden= needs the exams table", cohort, subjects, M, hidden="onset")
    found = cohort(subjects, M, E, hidden="onset")
    assert outcomes(found) == [(300, "onset"), (200, "treatment"), (400, "censored")]


def constant_hazards(*names):
    return jm.JointModel(events={name: jm.Event("1", jm.Exponential()) for name in names})


def test_a_status_that_the_model_lacks_is_censored():
    model = constant_hazards("death")
    message = refused("treat the status as censoring", model.prior_table, cohort(**REGISTER))
    found = cohort(**REGISTER, **option(message, "censored=["))
    assert outcomes(found) == [(900, "censored"), (200, "censored"), (500, "death")]
    idata = model.at({("death", "log_rate"): np.log(0.001)}, found)
    same(scores(idata, found), [-0.9, -0.2, np.log(0.001) - 0.5])


@pytest.mark.parametrize("subjects", [S, S.assign(died=pd.NaT)], ids=["deaths", "none"])
def test_a_register_of_an_event_that_the_model_lacks(subjects):
    whole, model = cohort(subjects, **REGISTER), constant_hazards("treatment")
    message = refused("add an event, or treat the status as censoring", model.prior_table, whole)
    treatment = [0, -6, 0] - np.exp(-6) * np.array([300, 200, 400])
    found = cohort(subjects, **REGISTER, **option(message, "censored=["))
    same(scores(model.at({("treatment", "log_rate"): -6}, found), found), treatment)

    rates = {("treatment", "log_rate"): -6, ("death", "log_rate"): -7}
    idata, died = constant_hazards("treatment", "death").at(rates, whole), subjects.died.notna()
    death = -7 * died - np.exp(-7) * np.where(died, 500, [900, 200, 900])
    same(scores(idata, whole), treatment + death)
