"""Advice on gaps in episodes, pooled tests, pauses, times of day and stray rows."""

import numpy as np
import pandas as pd
from remedies.following import (
    FLAT,
    M,
    S,
    cohort,
    likelihood,
    model,
    option,
    printed,
    refused,
    run,
    same,
)

import mcicjm as jm

EPISODES = pd.DataFrame(
    {
        "id": [1, 1, 1, 2, 2],
        "start": [0, 1, 2, 0, 1],
        "stop": [1, 2, 4, 1, 3],
        "status": [0, 0, 1, 0, 0],
        "dose": [1, np.nan, 0, 0, 2],
    }
)


def test_an_empty_cell_of_an_episode():
    own = jm.JointModel(events={"death": jm.Event("step(dose)", FLAT)})
    said = refused(
        "episodes['dose'] is missing…(id 1)", own.prior_table, jm.Cohort.from_episodes(EPISODES)
    )
    filled = EPISODES.assign(dose=run(printed(said, "episodes.groupby"), episodes=EPISODES))
    mended = jm.Cohort.from_episodes(filled)
    fit = own.at({("death", "step(dose)"): 1, ("death", "log_rate"): 0}, mended)
    same(jm.held_out_score(fit, mended).elpd_i, [-2 * np.e - 2, -1 - 2 * np.e**2])
    # A prediction from before the gap does not need it.
    risks = jm.predict_risk(fit, jm.Cohort.from_episodes(EPISODES), 0.5, [1], steps="hold")
    same(risks["risk"], 1 - np.exp([-np.e / 2, -0.5]))


def test_an_event_in_a_pause():
    visits = pd.DataFrame({"id": [1], "time": [1], "not_at_risk": [1]})
    subjects = pd.DataFrame({"id": [1, 2], "time": 4, "status": [1, 0]})
    refused("Give the time at which it was at risk again", jm.Cohort, subjects, visits)
    visits.loc[1] = 1, 3, 0
    mended = jm.Cohort(subjects, visits)
    fit = jm.JointModel(events={"death": jm.Event("1", FLAT)}).at(
        {("death", "log_rate"): 0}, mended
    )
    same(jm.held_out_score(fit, mended).elpd_i, [-2, -4])


def test_pooled_tests():
    long = M.assign(alp=100 * M["dose"]).melt(["id", "time"], ["y", "alp"], "test", "value")
    said = refused("would pool", model("log(value) ~ time").prior_table, cohort(S, long))
    widened = cohort(S, long, **option(said, "long="))
    same(likelihood(model(), widened), likelihood(model(), cohort()))


def test_a_table_of_another_type():
    refused("convert a dict with pd.DataFrame", cohort, S.to_dict("list"))
    same(cohort(pd.DataFrame(S.to_dict("list"))), cohort())


def test_a_date_with_no_time_of_day():
    admitted = pd.to_datetime(["2020-01-01 08:00", "2020-01-03 20:30"] * 3)
    table = pd.DataFrame({"id": range(6), "admitted": admitted, "left": admitted.normalize()})
    names = {"origin": "admitted", "last_seen": "left", "unit": "hours"}
    said = refused("no time of day", jm.Cohort.from_dates, table, **names)
    table["left"] += run(printed(said, "pd.Timedelta"))
    same(jm.Cohort.from_dates(table, **names).exit_time, np.tile([16, 3.5], 3) - 1 / 60)


def test_one_event_watched_twice():
    twice = S.assign(watched_until_death=S["time"], watched_until_Death=S["time"])
    refused("Keep one column", cohort, twice)
    same(cohort(twice.drop(columns="watched_until_Death")).watched_until("death"), S["time"])


def test_a_row_of_totals():
    totalled = pd.concat([S, S[:1].assign(id="Total")])
    refused("Remove that row", cohort, totalled)
    same(cohort(totalled[:-1]), cohort())
