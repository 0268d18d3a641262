import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from threshold_cohorts import derived_by_hand, followed, with_hazard

import mcicjm as jm
from mcicjm.design import Design, make_arrays
from mcicjm.errors import DataWarning
from mcicjm.fits import design_of, parameter_draws
from mcicjm.likelihood import Evaluator

RULE = jm.Threshold("psa", 0.2, dating="confirmation")


@pytest.fixture(scope="module")
def raw():
    return followed(np.random.default_rng(1), 200)


def correct(rule=RULE):
    return dataclasses.replace(with_hazard(), endpoints={"recurrence": rule})


@pytest.mark.parametrize("dating", ["confirmation", "first", "interval"])
@pytest.mark.parametrize("consecutive", [1, 2, 3])
def test_a_derived_endpoint_is_refused_with_its_rule(raw, dating, consecutive):
    rule = jm.Threshold("psa", 0.2, dating=dating, consecutive=consecutive)
    cohort = derived_by_hand(*raw, rule)
    with pytest.raises(jm.ModelError, match=r"endpoints=.*distinct=True") as refusal:
        with_hazard(rule).prior_table(cohort)
    if consecutive == 1 and dating == "first":
        rule = dataclasses.replace(rule, dating="confirmation")
    assert str(rule) in str(refusal.value)
    assert len(with_hazard(rule, distinct=True).prior_table(cohort))


@pytest.mark.parametrize("dating", ["confirmation", "first"])
def test_falling_markers_and_windows(raw, dating):
    rule = jm.Threshold("psa", 5, dating=dating, direction="below", window=0.75)
    cohort = derived_by_hand(raw[0], raw[1].assign(psa=1 / raw[1]["psa"]), rule)
    with pytest.raises(jm.ModelError, match=r"'psa', 5.0, .*'below', consecutive=2, window="):
        with_hazard(rule).prior_table(cohort)


def test_the_guard_runs_before_fit_and_build(raw):
    for call in (with_hazard(RULE).fit, with_hazard(RULE).build):
        with pytest.raises(jm.ModelError, match="counts them twice"):
            call(derived_by_hand(*raw, RULE))


def test_near_agreement_warns(raw):
    cohort = derived_by_hand(*raw, RULE)
    status = cohort.status.copy()
    status[np.flatnonzero(status == "recurrence")[:2]] = "censored"
    with pytest.warns(DataWarning, match="all but 2 of 200"):
        with_hazard(RULE).prior_table(cohort.with_outcome(cohort.exit_time, status))
    with pytest.warns(DataWarning, match="apart from its dates"):
        with_hazard(RULE).prior_table(cohort.with_outcome(cohort.exit_time + 0.2, cohort.status))


def test_a_declared_derivation_is_refused_however_few_the_events(raw):
    cohort = jm.derive_endpoint(jm.Cohort(*raw), RULE, "recurrence")
    few = np.concatenate([np.flatnonzero(cohort.status == s)[:3] for s in set(cohort.status)])
    with pytest.raises(jm.ModelError, match="was derived by Threshold"):
        with_hazard(RULE).prior_table(cohort.take(np.sort(few)))


def test_silent_on_distinct_events():
    strong = followed(np.random.default_rng(2), 200, link=2.0, at_visits=True)
    assert len(with_hazard().prior_table(jm.Cohort(*strong)))

    names = ("bili", "albumin", "protime", "platelet")
    markers = {name: jm.Marker(f"log({name}) ~ time") for name in names}
    markers["ascites"] = jm.Marker("ascites ~ time", family=jm.Bernoulli())
    model = jm.JointModel(markers, {"death": jm.Event("value(bili)"), "transplant": jm.Event()})
    assert len(model.prior_table(jm.Cohort(*jm.datasets.load_pbc())))

    folder = Path(__file__).parents[1] / "reference" / "surveillance500"
    tables = [pd.read_csv(folder / f"{name}.csv") for name in ("subjects", "measurements", "exams")]
    events = {"progression": jm.HiddenEvent(sensitivity=0.75), "treatment": jm.Event()}
    model = jm.JointModel({"psa": jm.Marker("log2_psa ~ time")}, events)
    assert len(model.prior_table(jm.Cohort(*tables)))


def test_an_endpoint_has_no_hazard_and_death_is_at_risk_until_confirmation(raw):
    rule = dataclasses.replace(RULE, dating="first")
    cohort = jm.derive_endpoint(jm.Cohort(*raw), rule, "recurrence", backdate=False)
    model = correct(rule)
    assert "recurrence" not in model.prior_table(cohort).index.get_level_values(0)
    values = {("psa", "coef"): [-3, 0.2], ("psa", "sigma"): 0.3, ("death", "value(psa)"): 0}
    values |= {("death", "log_rate"): np.log(0.05), ("random", "covariance"): np.eye(2)}
    idata = model.at(values, cohort)
    design = design_of(idata)
    assert design.model.endpoints == model.endpoints
    events = Evaluator(make_arrays(design, design.conform(cohort))).events
    (found,) = events(parameter_draws(idata)[0, 0], np.zeros((2, len(cohort))))
    by_hand = derived_by_hand(*raw, RULE)
    np.testing.assert_allclose(
        found, np.log(0.05) * (by_hand.status == "death") - 0.05 * by_hand.exit_time
    )


@pytest.mark.parametrize("dating", ["first", "interval"])
def test_backdated_records_are_refused(raw, dating):
    rule = dataclasses.replace(RULE, dating=dating)
    with pytest.raises(jm.DataError, match=r"before the reading that confirms.*backdate=False"):
        correct(rule).prior_table(derived_by_hand(*raw, rule))
    with pytest.raises(jm.DataError, match="backdate=False"):
        jm.JointModel(correct().markers).prior_table(
            jm.derive_endpoint(jm.Cohort(*raw), rule, "recurrence")
        )


@pytest.mark.parametrize(("threshold", "message"), [(0.1, "earlier than"), (50, "no readings")])
def test_the_status_is_checked_against_the_rule(raw, threshold, message):
    model = correct(dataclasses.replace(RULE, threshold=threshold))
    with pytest.raises(jm.DataError, match=message):
        model.prior_table(derived_by_hand(*raw, RULE))


def test_records_that_the_endpoint_did_not_end_are_used_whole(raw):
    cohort = jm.Cohort(*raw)
    np.testing.assert_array_equal(Design.learn(correct(), cohort)[1].exit_time, cohort.exit_time)


def test_the_rule_must_be_on_a_marker():
    with pytest.raises(jm.ModelError, match="not the response of any marker"):
        correct(jm.Threshold("log_psa", 0.2, dating="first"))
