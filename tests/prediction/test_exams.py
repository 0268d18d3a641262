"""Hidden disease, and the schedules that look for it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from prediction.cases import (
    EXAMS,
    NEGATIVES,
    READINGS,
    SENSITIVITY,
    Solution,
    constant,
    record,
    rich,
)
from results.handmade import with_draws

import mcicjm as jm
from mcicjm.design.entry import protocol_origin

MEASURES = ["expected_exams", "delay", "detected", "undetected"]
TARGETED = {"exam": {"type": "targeted"}}


def test_worked_example():
    plan = jm.plan_exams(constant(), record(NEGATIVES), 2.5, exams=[1, 2, 3, 4, 6]).iloc[0]
    assert plan["times"] == (3, 4, 6)
    assert_allclose(plan[MEASURES].tolist(), [2.134644, 1.058243, 0.431211, 0.045008], atol=1e-6)


def solved_plan(entry, wanted):
    solution, last = Solution(READINGS, EXAMS, 2.5, entry), 2.0
    times, risks, sums = [], [], np.zeros(3)
    for time in np.arange(2.5, 8.1, 0.5):
        healthy, ill, time_ill = solution.advance(time).totals[:3]
        if wanted(time, ill / (healthy + ill), time - last):
            sums += [healthy + ill, *np.multiply([time_ill, ill], SENSITIVITY["targeted"])]
            solution.examine("targeted")
            times, risks, last = [*times, time], [*risks, ill / (healthy + ill)], time
    return tuple(times), risks, [sums[0], sums[1] / sums[2], sums[2], solution.totals[1]]


@pytest.mark.parametrize(
    ("entry", "options", "wanted"),
    [
        (0, {"exams": [3, 5.5, 9]}, lambda time, risk, gap: time in (3, 5.5)),
        (0.6, {"exams": [4], "final_exam": True}, lambda time, risk, gap: time in (4, 8)),
        (0, {"threshold": 0.3}, lambda time, risk, gap: risk >= 0.3),
        (0, {"threshold": 0.1}, lambda time, risk, gap: risk >= 0.1),
        (0, {"threshold": 0.1, "min_gap": 1.5}, lambda time, risk, gap: risk >= 0.1 and gap >= 1.5),
    ],
)
def test_plans_solve_the_differential_equations(entry, options, wanted):
    patient = record(EXAMS, READINGS, 2.5, entry=entry)
    plan = jm.plan_exams(rich(), patient, until=8, every=0.5, **TARGETED, **options).iloc[0]
    times, risks, measures = solved_plan(entry, wanted)
    assert plan["times"] == times
    assert_allclose(plan["risks"], risks, atol=2e-4)
    assert_allclose(plan[MEASURES].tolist(), measures, atol=4e-4)


def test_a_plan_in_days_with_dates():
    start = pd.Timestamp("2020-01-01")
    subjects = pd.DataFrame({"id": [1], "start": start, "last": pd.Timestamp("2021-01-01")})
    plans = [
        jm.plan_exams(
            constant(unit="years"),
            jm.Cohort.from_dates(subjects, origin="start", last_seen="last", unit=unit),
            threshold=0.25,
            until=pd.Timestamp("2026-01-01"),
        ).iloc[0]
        for unit in ("years", "days")
    ]
    assert plans[0]["dates"] == plans[1]["dates"]
    assert plans[1]["dates"][0] == (start + pd.Timedelta(days=round(366 + 365.25 / 2))).date()
    assert plans[1]["delay"] == pytest.approx(365.25 * plans[0]["delay"])


def test_plans_do_not_depend_on_other_subjects():
    cohort, _ = jm.datasets.simulate_surveillance(6, random_seed=3)
    fit, options = jm.datasets.surveillance_truth(), {"threshold": 0.15, "until": 11, "samples": 64}
    together = jm.plan_exams(fit, cohort, **options).dropna(subset="ess")
    latest = together.loc[together["landmark"].idxmax()]
    alone = jm.plan_exams(fit, cohort.select(latest["id"]), **options).iloc[0]
    assert alone["times"] == latest["times"]
    assert_allclose(alone[MEASURES].tolist(), latest[MEASURES].tolist(), rtol=1e-9)


def test_frontier():
    fit, patient = constant(unit="years"), record(NEGATIVES, end=2.5, unit="years")
    table = jm.exam_frontier(fit, patient, until=9, min_gap=1).set_index("schedule")
    assert table["times"]["yearly"] == (3, 4, 5, 6, 7, 8, 9)
    assert table["times"]["years 1, 2, 4, 6, ..."] == (4, 6, 8, 9)
    assert all(times[-1] == 9 and min(np.diff([2, *times])) >= 1 for times in table["times"])
    for _, row in table.iterrows():
        no_worse = table[(table[MEASURES[:2]] <= row[MEASURES[:2]]).all(axis=1)]
        assert row["efficient"] == (no_worse["times"].nunique() == 1)
    assert table["best"].idxmax() == np.hypot(table["expected_exams"] - 1, table["delay"]).idxmin()
    for options in ({"max_delay": 1.1}, {"delay_weight": 5}):
        hurried = jm.exam_frontier(fit, patient, until=9, min_gap=1, **options).query("best")
        assert hurried["delay"].item() < table.query("best")["delay"].item()
    assert not jm.exam_frontier(fit, patient, until=9, max_delay=0.01)["best"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "threshold="),
        ({"threshold": 10}, "from 0 to 1"),
        ({"threshold": 0.1, "until": 1}, "before the landmark"),
        ({"threshold": 0.1, "every": 1e-4}, "Raise every="),
        ({"threshold": 0.1, "min_gap": -1}, "min_gap"),
        ({"threshold": 0.1, **TARGETED}, "No accuracy depends on 'type'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.plan_exams(constant(), record(NEGATIVES), **options)


def test_undetected_disease_and_its_mean_onset():
    found = jm.undetected_risk(rich(), record(EXAMS, READINGS, 2.5)).iloc[0]
    _, ill, time_ill = Solution(READINGS, EXAMS, 2.5).totals[:3]
    assert found["risk"] == pytest.approx(ill, abs=1e-4)
    assert found["onset"] == pytest.approx(2.5 - time_ill / ill, abs=5e-4)


def test_a_death_is_evidence_of_onset():
    solution = Solution(READINGS, EXAMS, 2.5)
    _, before, _, after, _ = solution.rates(2.5)
    healthy, ill = solution.state[0] @ before, solution.state[1] @ after
    found = jm.undetected_risk(rich(), record(EXAMS, READINGS, 2.5, status="death"), 4).iloc[0]
    assert (found["state"], found["time"]) == ("death", 2.5)
    assert found["risk"] == pytest.approx(ill / (healthy + ill), abs=2e-4)


def test_when_a_detected_event_began():
    patient = record([*NEGATIVES, (4, True)], end=4, status="onset")
    grid = np.arange(0.00005, 4, 0.0001)
    density = np.exp(-0.2 * grid) * 0.25 ** ((grid <= 1).astype(int) + (grid <= 2))
    below = density.cumsum() / density.sum()
    found = jm.undetected_risk(constant(), patient).iloc[0]
    assert found["risk"] == pytest.approx(1)
    assert found["onset"] == pytest.approx(grid @ density / density.sum())
    bounds = found[["onset_lower", "onset_upper"]].tolist()
    assert_allclose(bounds, np.interp([0.025, 0.975], below, grid), atol=1e-3)
    curve = jm.undetected_risk(constant(), patient, times=[0, 0.5, 2, 3.3, 4, 5])["risk"]
    expected = [*np.interp([0, 0.5, 2, 3.3, 4], grid + 0.00005, below), np.nan]
    assert_allclose(curve, expected, atol=1e-5)


def test_events_that_onset_does_not_change_are_those_that_it_changes_by_nothing():
    """The first have closed forms. The second are checked against differential equations."""
    patient, found = record(NEGATIVES, READINGS, end=2.5), []
    for more in ("", " + onset(onset)"):
        events = {
            "onset": jm.HiddenEvent("value(y)", jm.Weibull(), sensitivity=0.7, specificity=0.9),
            "death": jm.Event("value(y)" + more, jm.Exponential()),
            "surgery": jm.Event("1", jm.PiecewiseConstant([3.3])),
        }
        values = {
            ("y", "Intercept"): 0.0, ("y", "time"): 0.15, ("y", "sigma"): 0.5,
            ("random", "covariance"): 0.64, ("surgery", "log_rate"): [-3.0, -2.3],
            ("onset", "value(y)"): 0.7, ("onset", "log_rate"): -2.2, ("onset", "shape"): 1.3,
            ("death", "value(y)"): 0.4, ("death", "log_rate"): -2.0,
        } | ({("death", "onset(onset)"): 0.0} if more else {})  # fmt: skip
        fit = jm.JointModel({"y": jm.Marker("y ~ time")}, events).at(values, record(end=12))
        plans = jm.plan_exams(fit, patient, threshold=0.15, exams=[1, 3.5, 5], every=1, until=6)
        risks = jm.predict_risk(fit, patient, times=[4, 6], kind="observed", exams=[3, 5])
        rule = jm.Threshold("y", 1.0, dating="confirmation")
        crossing = jm.predict_crossing(fit, patient, times=[3, 4, 5], rule=rule)
        measures = plans[MEASURES].to_numpy()
        found.append(np.r_[measures.ravel(), risks["risk"], crossing["risk"]])
    assert found[0] == pytest.approx(found[1], abs=1e-5)


def test_undetected_risk_by_draw():
    rates = np.array([0.2, 0.5])
    fit = with_draws(constant(), {("onset", "log_rate"): np.log(rates)})
    table = jm.undetected_risk(fit, record(end=2), by_draw=True)
    assert list(table) == ["id", "time", "draw", "risk", "landmark", "state", "ess"]
    assert_allclose(table["risk"], 1 - np.exp(-2 * rates), atol=1e-6)
    table = jm.undetected_risk(fit, record(end=2), times=[1, 3], by_draw=True)
    assert_allclose(table["risk"], [*(1 - np.exp(-rates)), np.nan, np.nan], atol=1e-6)


def simulated_plan(done, plan, count=400_000):
    """Exams, delay and detection at an onset rate of 0.1 and a sensitivity of 0.75."""
    rng, times = np.random.default_rng(0), np.r_[done, plan]
    onset = rng.exponential(10, count)
    positive = (onset[:, None] <= times) & (rng.random((count, len(times))) < 0.75)
    kept = ~positive[:, : len(done)].any(axis=1)
    found, first = positive[kept].any(axis=1), positive[kept].argmax(axis=1)
    exams = np.where(found, first + 1 - len(done), len(plan))
    return [exams.mean(), (times[first] - onset[kept])[found].mean(), found.mean()]


@pytest.mark.parametrize(("done", "left"), [([1, 2], (4, 6, 8, 10)), ([1, 2, 4], (6, 8, 10))])
@pytest.mark.parametrize(("unit", "year"), [("years", 1), ("days", 365.25)])
def test_an_exam_due_at_the_landmark_counts_unless_it_is_recorded(done, left, unit, year):
    fit = constant(0.1, 1e-12, unit="years")
    patient = record([(time * year, False) for time in done], end=4 * year, unit=unit)
    exams = np.array([4, 6, 8, 10]) * year
    plan = jm.plan_exams(fit, patient, exams=exams).iloc[0]
    assert_allclose(plan["times"], np.multiply(left, year))
    measures = plan[MEASURES[:3]].to_numpy(float) / [1, year, 1]
    assert_allclose(measures, simulated_plan(done, left), rtol=0.006)

    risks = jm.predict_risk(
        fit, patient, times=np.r_[4, 5, 10] * year, kind="observed", exams=exams
    )
    at_once = simulated_plan(done, [4])[2] if 4 in left else 0
    assert_allclose(risks["risk"][:3], [at_once, at_once, plan["detected"]], atol=0.002)

    table = jm.exam_frontier(fit, patient, until=10 * year, min_gap=year).set_index("schedule")
    assert_allclose(table["times"]["years 1, 2, 4, 6, ..."], plan["times"])
    for times in table["times"]:
        assert np.diff([done[-1] * year, *times]).min() >= year * (1 - 1e-9)
    last = jm.plan_exams(fit, patient, threshold=1, until=4 * year, final_exam=True)["times"]
    assert last.item() == (4 * year,) * (4 in left)


def test_an_exam_at_the_landmark_starts_the_least_gap():
    options = {"threshold": 0.05, "min_gap": 1.5, "until": 7, "every": 0.5}
    plan = jm.plan_exams(constant(), record(NEGATIVES, end=4), **options)
    assert plan["times"].item() == (4, 5.5, 7)


def test_the_usual_schedules_count_from_entry():
    patient = record([(1.5, False)], end=2, entry=0.5, unit="years")
    table = jm.exam_frontier(constant(unit="years"), patient, until=7).set_index("schedule")
    assert table["times"]["years 1, 2, 4, 6, ..."] == (2.5, 4.5, 6.5, 7)


def test_a_fit_of_format_1_counts_the_usual_schedules_from_0():
    design = jm.fits.design_of(jm.load(Path(__file__).parents[1] / "fits" / "format1.nc"))
    assert protocol_origin(design, record(end=2, entry=0.5)).tolist() == [0]
