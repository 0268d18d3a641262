import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from threshold_cohorts import (
    DERIVATIONS,
    Y_MODEL,
    derived_by_hand,
    followed,
    quarterly,
    verdict,
    with_hazard,
)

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
    late = cohort.with_outcome(cohort.exit_time + 0.2, cohort.status)
    with pytest.warns(DataWarning, match="apart from its dates"):
        with_hazard(RULE).prior_table(late.take(range(70)))
    with pytest.raises(jm.ModelError, match="apart from its dates"):
        with_hazard(RULE).prior_table(late)


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_derivations_as_analysts_make_them(derivation):
    assert verdict(Y_MODEL, quarterly(derivation, 0))[0] in DERIVATIONS[derivation]


def remedy(words):
    """The endpoints= that a refusal spells out."""
    return eval(re.search(r"endpoints=(\{.*?\})", words)[1], {"Threshold": jm.Threshold})


@pytest.mark.parametrize(
    ("derivation", "threshold", "options"),
    [
        ("nadir + 2", 2, {"plus": "nadir"}),
        ("doubling from baseline", 2, {"times": "baseline"}),
        ("40% fall from baseline", 0.6, {"times": "baseline", "direction": "below"}),
    ],
)
@pytest.mark.parametrize("n", [300, 3000])
def test_the_remedy_is_the_rule_and_passes_the_status_check(derivation, threshold, options, n):
    cohort = quarterly(derivation, 1, n)
    endpoints = remedy(verdict(Y_MODEL, cohort)[1])
    rule = jm.Threshold("y", threshold, consecutive=1, dating="confirmation", **options)
    assert endpoints == {"ev": rule}
    assert verdict(jm.JointModel(Y_MODEL.markers, endpoints=endpoints), cohort)[0] == "silent"
    wrong = dataclasses.replace(rule, threshold=1.1 * threshold)
    with pytest.raises(jm.DataError, match="Correct the rule"):
        jm.JointModel(Y_MODEL.markers, endpoints={"ev": wrong}).prior_table(cohort)


def test_the_remedies_for_other_causes_and_for_groups():
    cohort = quarterly("rule or another cause", 2)
    endpoints = remedy(words := verdict(Y_MODEL, cohort)[1])
    assert endpoints == {"ev": jm.Threshold("y", 4, dating="confirmation")}
    unmet = jm.endpoint_table(cohort, endpoints["ev"])["state"] != "met"
    others = (cohort.status == "ev") & unmet
    assert f"other cases (id {cohort.ids[others][0]}, " in words
    split = cohort.with_outcome(cohort.exit_time, np.where(others, "other", cohort.status))
    model = jm.JointModel(Y_MODEL.markers, {"other": jm.Event("value(y)")}, endpoints=endpoints)
    assert verdict(model, split)[0] == "silent"

    cohort = quarterly("by sex", 2)
    words = verdict(Y_MODEL, cohort)[1]
    assert re.search(r"on 'sex': Threshold\('y', 3.0,.* for 'f'; Threshold\('y', 4.0,", words)
    censored = jm.Cohort(cohort.subjects, cohort.measurements, censored=["censored", "ev"])
    assert len(jm.JointModel(Y_MODEL.markers).prior_table(censored))


def test_a_count_that_is_zero_when_any_record_ends_is_no_rule():
    """Rows of recurrent events as a marker: 1 at each recurrence, and 0 at death or censoring."""
    rng = np.random.default_rng(4)
    rows = 1 + rng.poisson(1, 150)
    visits = pd.DataFrame({"id": np.repeat(range(150), rows)})
    visits["time"] = pd.Series(rng.exponential(size=len(visits))).groupby(visits["id"]).cumsum()
    visits["lesions"] = visits["id"].duplicated(keep="last").astype(int)
    subjects = visits.groupby("id", as_index=False)["time"].last()
    subjects["status"] = np.where(rng.random(150) < 0.8, "death", "censored")
    marker = jm.Marker("lesions ~ time", family=jm.Poisson())
    model = jm.JointModel({"lesions": marker}, {"death": jm.Event("value(lesions)")})
    assert verdict(model, jm.Cohort(subjects, visits)) == ("silent", "")


def test_a_rule_on_grades_is_named_by_their_values():
    cohort = quarterly("two readings of 4", 3)
    grade = np.digitize(cohort.readings("y").lower, [1, 2, 4]) + 1
    marker = jm.Marker("grade ~ time", family=jm.Ordinal())
    model = jm.JointModel({"grade": marker}, {"ev": jm.Event("value(grade)")})
    words = verdict(model, cohort.with_column("measurements", "grade", grade))[1]
    assert remedy(words) == {"ev": jm.Threshold("grade", 4, dating="confirmation")}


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
