"""Likelihoods, checks and scores of cohorts in which some events went unwatched."""

import numpy as np
import pandas as pd
import pytest
import registers
from numpy.testing import assert_allclose
from scipy import integrate

import mcicjm as jm
from mcicjm.evaluation.studies.replicates import Replicator
from mcicjm.fits import design_of, parameter_draws

RATES = {"treatment": 0.1, "death": 0.04}
LONG = jm.Cohort(pd.DataFrame({"id": [1], "time": 12.0}))


def chosen(rates=RATES, **more):
    events = {name: jm.Event("1", jm.Exponential()) for name in RATES} | more
    values = {(name, "log_rate"): np.log(rate) for name, rate in rates.items()}
    return jm.JointModel(events=events).at(values, LONG)


def log_likelihood(fit, cohort):
    (values,) = jm.with_log_likelihood(fit, cohort)["log_likelihood"].data_vars.values()
    return values.to_numpy().ravel()


def test_the_likelihood_and_residuals_have_their_closed_forms():
    subjects = registers.tables(200, 0)
    cohort, years = registers.cohort(subjects), {}
    for name in ("last_visit", "treated", "died"):
        years[name] = (subjects[name] - registers.START).dt.days.to_numpy() / 365.25
    exit = np.fmin.reduce([years["treated"], years["died"], np.full(200, 3652 / 365.25)])
    watched = {"treatment": np.minimum(exit, years["last_visit"]), "death": exit}
    had = {"treatment": years["treated"] == exit, "death": years["died"] == exit}
    had["death"] &= ~had["treatment"]
    expected = sum(had[k] * np.log(rate) - rate * watched[k] for k, rate in RATES.items())
    assert_allclose(log_likelihood(chosen(), cohort), expected, atol=1e-10)
    for name, rows in jm.event_residuals(chosen(), cohort).groupby("event"):
        assert_allclose(rows["residual"], had[name] - RATES[name] * watched[name], atol=1e-6)
        assert_allclose(rows["time"], watched[name])


def unseen_after(watch, exit, status):
    subjects = pd.DataFrame({"id": [1], "time": exit, "status": status})
    return subjects.assign(watched_until=watch, watched_until_death=exit)


def test_a_register_death_after_a_hidden_onset():
    exams = pd.DataFrame({"id": [1], "time": 2.0, "positive": False})
    cohort = jm.Cohort(unseen_after(2.0, 6.0, "death"), None, exams)
    onset = jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)
    changing, plain = jm.Event("onset(ill)", jm.Exponential()), jm.Event("1", jm.Exponential())
    model = jm.JointModel(events={"ill": onset, "treatment": plain, "death": changing})
    values = {(name, "log_rate"): np.log(rate) for name, rate in (RATES | {"ill": 0.2}).items()}
    fit = model.at(values | {("death", "onset(ill)"): np.log(3)}, cohort)
    ill = integrate.quad(lambda t: 0.2 * np.exp(-0.24 * t - 0.12 * (6 - t)) * 0.12, 2, 6)[0]
    expected = np.log(ill + 0.04 * np.exp(-0.24 * 6)) - 0.1 * 2
    assert_allclose(log_likelihood(fit, cohort), expected, atol=1e-7)

    model = jm.JointModel(events={"ill": onset, "treatment": changing, "death": plain})
    with pytest.raises(jm.DataError, match=r"'treatment' has an onset\(\) term.*id 1\."):
        model.prior_table(cohort)


def test_ending_follow_up_at_closing_allows_an_onset_term():
    subjects = pd.DataFrame({"id": [1], "time": 6.0, "status": "censored"})
    exams = pd.DataFrame({"id": 1, "time": [2.0, 6.0], "positive": False})
    cohort = jm.Cohort(subjects.assign(watched_until_death=4.0), None, exams)
    onset = jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)
    model = jm.JointModel(events={"ill": onset, "death": jm.Event("onset(ill)", jm.Exponential())})
    values = {("ill", "log_rate"): np.log(0.2), ("death", "log_rate"): np.log(0.04)}
    values["death", "onset(ill)"] = 0.0
    with pytest.raises(jm.DataError, match=r"cohort.until\(cohort.watched_until\('death'\)\)"):
        model.at(values, cohort)
    cohort = cohort.until(cohort.watched_until("death"))
    assert_allclose(log_likelihood(model.at(values, cohort), cohort), -0.2 * 2 - 0.04 * 4)


@pytest.mark.parametrize("status", ["death", "censored"])
def test_an_unrecorded_treatment_may_have_come_first(status):
    cohort = jm.Cohort(unseen_after(2.0, 6.0, status))
    scores = jm.score_risks(chosen(), cohort, [1, 3], [4, 8], weights=chosen()).set_index(
        ["landmark", "event"]
    )
    for landmark, since in {1: 2, 3: 3}.items():
        free = np.exp(-0.1 * (np.array([4, 6]) - since))
        later = -np.expm1(-0.14 * 2) * np.array([4 / 14, 10 / 14])
        death, treatment = later if status == "censored" else (1, 0)
        own = scores.sort_index().loc[landmark]
        assert_allclose(own.loc["death", "case"], [0, free[1] * death], atol=1e-9)
        assert_allclose(own.loc["treatment", "case"], 1 - free + [0, free[1] * treatment])
        spent = 0.1 * (since - landmark) + 0.04 * (4 - landmark)
        assert_allclose(own.loc["death", "log_score"].iloc[0], -spent)


def test_an_unrecorded_treatment_competes_with_a_hidden_onset():
    exams = pd.DataFrame({"id": [1], "time": 2.0, "positive": False})
    cohort = jm.Cohort(unseen_after(2.0, 6.0, "death"), None, exams)
    onset = jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)
    fit = chosen(RATES | {"ill": 0.2}, ill=onset)
    scores = jm.score_risks(fit, cohort, 1, 8, weights=fit)
    free = np.exp(-0.3 * 4)
    expected = {"ill": (1 - free) * 2 / 3, "treatment": (1 - free) / 3, "death": free}
    assert_allclose(scores["case"], scores["event"].map(expected), atol=2e-4)


def test_an_unrecorded_treatment_is_judged_from_the_whole_record():
    """A death says that the marker's level was high, which makes a treatment likelier too."""
    hazard = jm.Event("value(y)", jm.Exponential())
    model = jm.JointModel({"y": jm.Marker("y ~ 1")}, dict.fromkeys(RATES, hazard))
    values = {("y", "Intercept"): 0.0, ("y", "sigma"): 1.0, ("random", "covariance"): 1.0}
    values |= {(name, "log_rate"): np.log(rate) for name, rate in RATES.items()}
    fit = model.at(values | {(name, "value(y)"): 1.0 for name in RATES}, LONG)
    visits = pd.DataFrame({"id": [1], "time": 0.0, "y": 0.5})
    cohort = jm.Cohort(unseen_after(2.0, 6.0, "death"), visits)
    level = np.linspace(-7, 7, 2001)
    log_weight = level - (level**2 + (0.5 - level) ** 2) / 2 - (0.1 * 2 + 0.04 * 6) * np.exp(level)
    free = np.average(np.exp(-0.1 * 4 * np.exp(level)), weights=np.exp(log_weight))
    scores = jm.score_risks(fit, cohort, 1, 8, weights=fit, samples=4096)
    assert_allclose(scores["case"], [1 - free, free], atol=2e-3)


def test_the_share_of_cases_is_right_at_a_landmark_between_visits():
    subjects = registers.tables(3000, 2, death=0.15, lost=(0.1, 0.4))
    cohort = registers.cohort(subjects)
    scores = jm.score_risks(chosen(RATES | {"death": 0.15}), cohort, 2.25, 7)
    first = -np.expm1(-0.25 * 4.75)
    assert_allclose(scores.groupby("event")["case"].mean(), [first * 0.6, first * 0.4], atol=0.025)


def test_replicates_lose_their_subjects_as_the_clinic_did():
    cohort = registers.cohort(registers.tables(4000, 3, lost=(0.1, 0.3)))
    fit = chosen()
    vectors = parameter_draws(fit).reshape(1, -1)
    replicate = Replicator(design_of(fit), cohort)(vectors[0], np.random.default_rng(0))
    for name, rate in RATES.items():
        count, time = np.sum(replicate.status == name), replicate.watched_until(name).sum()
        assert count / time == pytest.approx(rate, rel=0.08)
        assert time == pytest.approx(cohort.watched_until(name).sum(), rel=0.1)


def test_predictive_checks_tell_the_right_rate_from_a_diluted_one():
    cohort = registers.cohort(registers.tables(1000, 4, lost=(0.1, 0.3)))
    diluted = np.sum(cohort.status == "treatment") / cohort.exit_time.sum()
    right, wrong = (
        jm.predictive_check(chosen(RATES | {"treatment": rate}), cohort, draws=30)
        for rate in (0.1, diluted)
    )
    assert right["p_value"].min() > 0.1
    assert wrong.query("name == 'treatment'")["p_value"].max() < 0.05


def test_a_landmark_past_a_watch_is_assumed_at_risk():
    hazard = jm.Event("1", jm.Exponential(), frailty=True)
    model = jm.JointModel(events={"treatment": hazard, "death": jm.Event("1", jm.Exponential())})
    values = {(name, "log_rate"): np.log(rate) for name, rate in RATES.items()}
    fit = model.at(values | {("random", "covariance"): 2.0}, LONG)
    lost, followed = (jm.Cohort(unseen_after(watch, 6.0, "censored")) for watch in (2.0, 6.0))
    for landmark, state in {2: "at risk", 5: "assumed at risk"}.items():
        found, expected = (jm.predict_risk(fit, x, landmark, 8) for x in (lost, followed))
        assert set(found["state"]) == {state}
        assert_allclose(found["risk"], expected["risk"])


def test_a_simulation_replaces_the_watches_with_the_rest_of_the_outcome():
    cohort = registers.cohort(registers.tables(200, 5))
    assert list(jm.simulate(chosen(), cohort, censoring=5, random_seed=0).cohort.subjects) == [
        "id", "time", "status", "x",
    ]  # fmt: skip
