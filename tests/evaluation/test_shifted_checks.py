"""Observed incidence, residuals and predictive checks do not depend on where the clock starts."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.design import Design

DAY = 1 / 365.25


def shifted_cohort(shift):
    """Half enter late. All times are multiples of 1/64, which a shift leaves exact."""
    rng, n = np.random.default_rng(7), 120
    entry = rng.integers(0, 128, n) / 64 * (np.arange(n) % 2)
    exit = entry + rng.integers(1, 400, n) / 64
    status = rng.choice(["censored", "death", "onset"], n)
    subjects = pd.DataFrame({"id": range(n), "entry": entry, "time": exit, "status": status})
    who = np.repeat(range(n), 6)
    visits = pd.DataFrame({"id": who, "time": entry[who] + np.tile(range(6), n)})
    visits = visits.assign(y=rng.normal(size=6 * n))[visits["time"] < exit[who]]
    exams = visits.loc[visits["time"] > entry[visits["id"]], ["id", "time"]].assign(positive=False)
    found = subjects.loc[status == "onset", ["id", "time"]].assign(positive=True)
    tables = subjects.assign(entry=entry + shift), visits, pd.concat([exams, found])
    return jm.Cohort(*(x.assign(time=x["time"] + shift) for x in tables), entry_time="entry")


@functools.cache
def results(shift):
    cohort = shifted_cohort(shift)
    events = {
        "onset": jm.HiddenEvent("value(y)", jm.Exponential(), sensitivity=0.8),
        "death": jm.Event("value(y)"),
    }
    model = jm.JointModel({"y": jm.Marker("y ~ time", "0")}, events)
    values = {("y", "Intercept"): -0.1 * shift, ("y", "time"): 0.1, ("y", "sigma"): 1.0}
    layout = Design.learn(model, cohort)[0].layout
    weights = [-2.3 for p in layout.parameters if p.term.startswith("log_baseline[")]
    values |= {("onset", "log_rate"): -2.0, ("death", "log_baseline"): weights}
    fit = model.at(values | {(name, "value(y)"): 0.5 for name in events}, cohort)
    check = jm.predictive_check(fit, cohort, draws=20)
    check.loc[check["check"].isin(["trend", "spread", "incidence"]), "x"] -= shift
    timed = jm.observed_incidence, jm.marker_residuals, jm.event_residuals
    tables = [timed[0](cohort), *(function(fit, cohort) for function in timed[1:])]
    return [check, *(table.assign(time=table["time"] - shift) for table in tables)]


@pytest.mark.parametrize("shift", [60, 2010])
def test_a_shift_changes_nothing(shift):
    for found, expected in zip(results(shift), results(0), strict=True):
        pd.testing.assert_frame_equal(found, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_days_stay_apart_on_a_clock_of_calendar_years(dtype):
    subjects = pd.DataFrame({"id": [1], "entry": 2024.0, "time": 2024 + 2 * DAY})
    visits = pd.DataFrame({"id": 1, "time": 2024 + np.arange(4) * DAY, "y": 1.0})
    tables = subjects.astype({"time": dtype}), visits.astype({"time": dtype})
    cohort = jm.Cohort(*tables, entry_time="entry", after_exit="drop")
    assert_allclose((cohort.visit_time - 2024) / DAY, [0, 1, 2], atol=0.05)
    assert len(cohort.until(2024 + 1.5 * DAY).visit_time) == 2


def test_an_exam_at_entry_but_for_rounding_is_at_entry():
    subjects = pd.DataFrame({"id": [1], "entry": 60.1 + 0.2, "time": 70.0})
    exams = pd.DataFrame({"id": [1], "time": 60.3, "positive": False})
    cohort = jm.Cohort(subjects, None, exams, entry_time="entry")
    assert cohort.exam_time[0] == cohort.entry_time[0] > 60.3
