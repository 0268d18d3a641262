"""Advice on tables of other shapes and on wild values keeps every event and all follow-up."""

import numpy as np
import pandas as pd
import pytest
from remedies.following import M, S, add, cohort, edit, model, option, refused, same, scores
from scipy import stats

import mcicjm as jm

LAST = ~M.id.duplicated(keep="last")
ENDS = M[["id"]].merge(S)
EPISODES = pd.DataFrame(
    {
        "id": M.id,
        "start": M.time,
        "stop": M.time.shift(-1).mask(LAST, ENDS.time),
        "status": ENDS.status.where(LAST, "censored"),
        "dose": M.dose,
    }
)
LENGTHS = EPISODES.stop - EPISODES.start
OUTCOMES, DOSES = S[["id", "time", "status"]], M[["id", "time", "dose"]]


def test_a_repeated_id_leads_to_the_constructor_for_its_shape():
    for options in ({}, {"exit_time": "stop", "entry_time": "start"}):
        refused("(start, stop] intervals, use Cohort.from_episodes", jm.Cohort, EPISODES, **options)
    rows = EPISODES.rename(columns={"start": "time"})
    refused("intervals, use Cohort.from_episodes", jm.Cohort.from_table, rows, exit_time="stop")
    same(jm.Cohort.from_episodes(EPISODES), jm.Cohort(OUTCOMES, DOSES))

    subjects = S.rename(columns={"time": "end"})
    refused("with the subject's outcome, use Cohort.from_table", jm.Cohort, subjects.merge(M))
    refused("end of follow-up in exit_time=", jm.Cohort.from_table, subjects.merge(M))
    found = jm.Cohort.from_table(subjects.merge(M), exit_time="end")
    same(found, jm.Cohort(subjects, M, exit_time="end"))


@pytest.mark.parametrize(
    ("words", "bad", "mend"),
    [
        ("keep it in the last row, and make it 0 or 'censored'",
         EPISODES.assign(status=ENDS.status),
         lambda t: t.assign(status=t.status.where(LAST, "censored"))),
        ("make the status of the earlier ones 0 or 'censored'", edit(EPISODES, 8, status="stroke"),
         lambda t: t.replace({"stroke": "censored"})),
        ("starts again at 0, count from one origin", EPISODES.assign(start=0, stop=LENGTHS),
         lambda t: t.assign(start=(end := t.groupby("id").stop.cumsum()) - t.stop, stop=end)),
        ("keep one row with the cause as its status",
         pd.concat([EPISODES.replace({cause: "censored"}) for cause in ("death", "onset")]),
         lambda t: t.sort_values("status").drop_duplicates(["id", "start"], keep="last")),
        ("Count the times from the earliest start",
         EPISODES.assign(start=M.time - 1, stop=EPISODES.stop - 1),
         lambda t: t.assign(start=t.start - t.start.min(), stop=t.stop - t.start.min())),
    ],
    ids=["final status", "earlier event", "gap times", "causes", "negative"],
)  # fmt: skip
def test_episodes_are_mended(words, bad, mend):
    refused(words, jm.Cohort.from_episodes, bad)
    same(jm.Cohort.from_episodes(mend(bad)), jm.Cohort(OUTCOMES, DOSES))


def test_a_column_of_both_episodes_and_measurements():
    visits = DOSES[::2]
    refused(
        "Drop it from episodes if…and from measurements if",
        jm.Cohort.from_episodes,
        EPISODES,
        visits,
    )
    same(
        jm.Cohort.from_episodes(EPISODES.drop(columns="dose"), visits), jm.Cohort(OUTCOMES, visits)
    )
    same(jm.Cohort.from_episodes(EPISODES, visits.drop(columns="dose")), jm.Cohort(OUTCOMES, DOSES))


def test_rows_after_the_exit():
    late = add(M, id=1, time=S.time[0] + 1, y=1)
    message = refused("To leave these rows out", cohort, S, late)
    same(cohort(S, late, **option(message, "after_exit=")), cohort())
    months = M.assign(time=M.time * 12)
    refused("differ in origin or unit of time. Convert one", cohort, S, months)
    in_months = cohort(S.assign(time=S.time * 12), months, None, unit="months")
    same(in_months.in_unit("years"), cohort(exams=None))


def test_a_placeholder_is_unknown_or_real():
    coded = add(M, id=1, time=0.1, y=999)
    message = refused("make it NaN if it is unknown", model().prior_table, cohort(S, coded))
    tables = (model().prior_table(cohort(S, t)) for t in (coded.replace({999: np.nan}), M))
    same(*tables)
    real = cohort(S, coded, None, **option(message, "genuine="))
    plain = jm.JointModel({"y": jm.Marker("y ~ 1", "0")})
    assert len(plain.prior_table(real)) == 2
    idata = plain.at({("y", "Intercept"): 0, ("y", "sigma"): 100}, real)
    same(scores(idata, real).sum(), stats.norm.logpdf(coded.y, 0, 100).sum())


def test_a_placeholder_among_the_dates_of_an_event():
    start = pd.Timestamp("2020-01-01")
    days = [pd.Timestamp(day) for day in ("2020-01-31", "1900-01-01", "2099-12-31")]
    table = pd.DataFrame(
        {"id": [1, 2, 3], "start": start, "seen": start + pd.Timedelta(days=90), "died": days}
    )
    options = {"origin": "start", "last_seen": "seen", "events": {"death": "died"}, "unit": "days"}
    refused("NaT says that it did not happen", jm.Cohort.from_dates, table, **options)
    table["died"] = [days[0], start + pd.Timedelta(days=45), pd.NaT]
    found = jm.Cohort.from_dates(table, **options)
    assert [*found.exit_time, *found.status] == [30, 45, 90, "death", "death", "censored"]
