"""The reference model against exact chances, numerical derivatives and simulated truth."""

import numpy as np
import pandas as pd
import pytest
import registers
from external_cohorts import LANDMARK, SCENARIOS, TIME, replicate
from numpy.testing import assert_allclose
from prediction.cases import constant, record

import mcicjm as jm
from mcicjm.evaluation.scores import estimates, judging
from mcicjm.evaluation.scores.later_records import gather
from mcicjm.evaluation.scores.reference import ReferenceModel, _Likelihood
from mcicjm.fits import design_of, make_fit, parameter_draws

RATES = {"treatment": 0.1, "death": 0.06, "onset": 0.2}


def three_events():
    """Onset doubles the hazard of death, and treatments go unrecorded after the last exam."""
    events = {
        "treatment": jm.Event("1", jm.Exponential()),
        "death": jm.Event("onset(onset)", jm.Exponential()),
        "onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.7),
    }
    values = {(name, "log_rate"): np.log(rate) for name, rate in RATES.items()}
    fit = jm.JointModel(events=events).at(values | {("death", "onset(onset)"): 0.7}, record(end=12))
    plan = {"exams": [2, 3.3, 5, 7], "censoring": np.linspace(1.2, 8, 150), "random_seed": 0}
    cohort, _ = jm.simulate(fit, pd.DataFrame(index=range(150)), **plan)
    table = cohort.subjects
    early = table["status"].isin(["death", "censored"]) & (table["id"] % 2 == 0)
    table["watched_until_treatment"] = table["time"] * np.where(early, 0.6, 1)
    return fit, jm.Cohort(table, None, cohort.exams)


def reference(scores, event):
    rows = scores[scores["event"] == event]
    records, time = gather(list(rows["record"])), rows["time"].iloc[0]
    risks, none = rows["risk"].to_numpy()[None], np.zeros((len(rows), 0))
    return ReferenceModel(records, event, risks, none, time, np.array([time]))


@pytest.mark.parametrize("kind", ["first", "overall"])
def test_at_the_true_hazards_the_chances_are_the_joint_model_s(kind):
    """From entry, since the level of onsets before a later landmark is no hazard of the fit."""
    fit, cohort = three_events()
    scores = jm.score_risks(fit, cohort, 0, 4.5, kind=kind)
    exact = jm.score_risks(fit, cohort, 0, 4.5, kind=kind, weights=fit)
    model = reference(scores, "death")
    model.levels = np.log(list(RATES.values()))
    found = _Likelihood(model, np.r_[0 * model.parameters[1:], 0.7])
    for event, rows in exact.groupby("event"):
        assert_allclose(found.chances(event)[0], rows["case"], atol=3e-3)


def test_the_gradient_is_that_of_the_likelihood():
    model = reference(jm.score_risks(*three_events(), 1, 4.5), "onset")
    point, direction = np.random.default_rng(0).normal(0, 0.3, (2, len(model.parameters)))
    above, below = (_Likelihood(model, point + h * direction).log_likelihood for h in (1e-6, -1e-6))
    slope = _Likelihood(model, point).scores().sum(axis=0) @ direction
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-6)


def test_a_subject_s_influence_is_what_leaving_it_out_does():
    scenario = SCENARIOS["hidden, right model"]
    scores = jm.score_risks(
        scenario.fit(), scenario.simulate(500, 0)[0], LANDMARK, TIME, samples=16
    )

    def auc(rows):
        return estimates.auc(rows["risk"].to_numpy(), judging.cases_of(rows))

    whole = auc(scores)
    some = np.argsort(whole.errors[: len(scores)])[[3, 20, -20, -4]]
    changes = [whole.value - auc(scores.drop(index=k)).value for k in some]
    assert_allclose(changes, whole.errors[some], rtol=0.25)


@pytest.mark.parametrize("name", ["useless marker", "hazard doubled"])
def test_a_wrong_model_is_not_flattered(name):
    table = replicate(SCENARIOS[f"hidden, {name}"], 1, n=2500)
    assert (abs(table["estimate"] - table["true"]) < 2 * table["se"]).all()


def test_doubt_about_the_sensitivity_widens_the_interval_by_what_it_changes():
    plan = {"exams": [1, 2, 4, 6], "censoring": 6, "random_seed": 1}
    cohort, _ = jm.simulate(constant(), pd.DataFrame(index=range(800)), **plan)
    prior = jm.Prior("Beta", alpha=15, beta=5)
    events = {"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=prior)}
    events["other"] = jm.Event("1", jm.Exponential())
    values = {("onset", "log_rate"): -1.6, ("other", "log_rate"): -2.3}
    one = jm.JointModel(events=events).at(values | {("onset", "sensitivity"): 0.75}, record(end=12))

    def observed(*sensitivities):
        vectors = np.tile(parameter_draws(one), (1, len(sensitivities), 1))
        vectors[0, :, design_of(one).layout.position["onset", "sensitivity"]] = sensitivities
        scores = jm.score_risks(make_fit(design_of(one), vectors), cohort, 0, 4)
        return jm.calibration(scores.query("event == 'onset'"), groups=1).iloc[0]

    sure, unsure = observed(0.75), observed(0.7, 0.8)
    change = (observed(0.7)["observed"] - observed(0.8)["observed"]) / 2
    assert unsure["se"] ** 2 - sure["se"] ** 2 == pytest.approx(change**2, rel=0.1)


def test_deaths_from_a_register_are_counted_under_a_wrong_model():
    """Every death comes after the last visit, so censoring there would leave none."""
    cohort = registers.cohort(registers.tables(3000, 2, death=0.15, lost=(0.1, 0.4)))
    model = jm.JointModel(events=dict.fromkeys(registers.EVENTS, jm.Event("1", jm.Exponential())))
    fit = model.at({("treatment", "log_rate"): -1, ("death", "log_rate"): -4}, record(end=12))
    found = jm.calibration(jm.score_risks(fit, cohort, 2.25, 7), groups=1).set_index("event")
    true = -np.expm1(-0.25 * 4.75) * pd.Series({"treatment": 0.4, "death": 0.6})
    assert (abs(found["observed"] - true) < 2.5 * found["se"]).all()


def test_dropout_that_follows_later_readings_needs_the_reference_model():
    scenario = SCENARIOS["exact, right model"]
    cohort, first = scenario.simulate(4000, 2, censoring=(8, 9))
    high = cohort.measurements.query("y > 1.5 and time > @LANDMARK and id % 4 > 0")
    cohort = cohort.until(high.groupby("id")["time"].min().reindex(cohort.ids).fillna(9))
    true = (first["event"][cohort.exit_time > LANDMARK] <= TIME).sum()
    plain, allowed = (
        jm.validate(scenario.fit(), cohort, LANDMARK, TIME, weights=x, samples=16)["cases"][0]
        for x in (None, "reference")
    )
    assert plain < 0.9 * true
    assert allowed == pytest.approx(true, rel=0.05)


def test_a_time_after_the_last_exam_is_undefined():
    plan = {"exams": [1, 2, 4], "censoring": 6, "random_seed": 2}
    cohort, _ = jm.simulate(constant(), pd.DataFrame(index=range(100)), **plan)
    table = jm.validate(constant(), cohort, 1.5, [4, 5]).query("measure == 'brier'")
    assert table.query("time == 5")["note"].str.contains("examined.*up to 4").all()
    assert (table["estimate"].notna() == (table["time"] == 4)).all()


def test_two_models_are_compared_on_the_same_cases_whichever_comes_first():
    scenario = SCENARIOS["hidden, right model"]
    cohort, fit = scenario.simulate(400, 3)[0], scenario.fit()
    event = jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.75)
    bare = jm.JointModel(events={"event": event}).at({("event", "log_rate"): -2.5}, cohort)
    right, blind = (jm.score_risks(x, cohort, LANDMARK, TIME, samples=16) for x in (fit, bare))
    forth, back = jm.accuracy(right, against=blind), jm.accuracy(blind, against=right)
    assert_allclose(forth["estimate"], -back["estimate"], atol=1e-6)
    assert forth["lower"][0] > 0.1
    trusting = jm.score_risks(bare, cohort, LANDMARK, TIME, weights=fit, samples=16)
    pd.testing.assert_frame_equal(jm.accuracy(right, against=trusting), forth)


def test_with_no_event_found_the_interval_counts_only_those_who_were_examined():
    scenario = SCENARIOS["hidden, right model"]
    cohort = scenario.simulate(300, 0)[0]
    cohort = cohort.take(np.flatnonzero(cohort.status == "censored"))
    table = jm.validate(scenario.fit(), cohort, LANDMARK, TIME, samples=16).set_index("measure")
    ratio, trials = table.loc["observed_expected"], 0.75 * np.sum(cohort.exam_time == 6)
    assert ratio["estimate"] == 0
    share = ratio["upper"] * ratio["expected"] / ratio["n"]
    assert share == pytest.approx(1.96**2 / (trials + 1.96**2), rel=1e-3)
