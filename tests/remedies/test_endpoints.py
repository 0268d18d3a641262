"""Advice on endpoints that are rules on a marker, followed to the letter."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from remedies.following import FLAT, likelihood, option, refused, same
from threshold_cohorts import followed

import mcicjm as jm

RULE = jm.Threshold("psa", 0.2, dating="first")
RAW = jm.Cohort(*followed(np.random.default_rng(1), 60))
RIGHT = jm.derive_endpoint(RAW, RULE, "relapse", backdate=False)
MARKERS = {"psa": jm.Marker("log(psa) ~ time")}
DEATH = {"death": jm.Event("value(psa)", FLAT)}
DECLARED = jm.JointModel(MARKERS, DEATH, endpoints={"relapse": RULE})


def plain(cohort):
    """The same tables, with no memory of the rule."""
    return jm.Cohort(cohort.subjects, cohort.measurements)


@pytest.mark.parametrize("make", [lambda cohort: cohort, plain], ids=["derived", "by hand"])
def test_two_refusals_lead_from_a_hazard_to_the_endpoint(make):
    backdated = make(jm.derive_endpoint(RAW, RULE, "relapse"))
    hazard = jm.JointModel(MARKERS, DEATH | {"relapse": jm.Event("value(psa)", FLAT)})
    message = refused("Move 'relapse' from events=…distinct=True", hazard.prior_table, backdated)
    moved = jm.JointModel(MARKERS, DEATH, **option(message, "endpoints={"))
    message = refused("derive_endpoint(..., backdate=False)", moved.prior_table, backdated)
    whole = jm.derive_endpoint(
        RAW, moved.endpoints["relapse"], "relapse", **option(message, "backdate=")
    )
    same(whole, RIGHT)
    # The readings determine the endpoint, so it adds nothing to the likelihood.
    censored = jm.Cohort(RIGHT.subjects, RIGHT.measurements, censored="relapse")
    same(likelihood(moved, whole), likelihood(jm.JointModel(MARKERS, DEATH), censored))


@pytest.mark.parametrize(
    ("threshold", "words"),
    [(0.1, "Correct the rule, or let derive_endpoint"), (0.4, "Correct the rule or the status")],
)
def test_a_rule_that_does_not_give_the_statuses(threshold, words):
    rule = dataclasses.replace(RULE, threshold=threshold)
    other = dataclasses.replace(DECLARED, endpoints={"relapse": rule})
    refused(words, other.prior_table, plain(RIGHT))
    same(likelihood(DECLARED, plain(RIGHT)), likelihood(DECLARED, RIGHT))
    derived = jm.derive_endpoint(RAW, rule, "relapse", backdate=False)
    censored = jm.Cohort(derived.subjects, derived.measurements, censored="relapse")
    same(likelihood(other, derived), likelihood(jm.JointModel(MARKERS, DEATH), censored))


def one(readings, times=None, exams=None, status="censored"):
    times = range(len(readings)) if times is None else times
    visits = pd.DataFrame({"id": 1, "time": times, "psa": readings})
    return jm.Cohort(pd.DataFrame({"id": [1], "time": 9, "status": status}), visits, exams)


def date(cohort, rule=RULE):
    return jm.endpoint_table(cohort, rule)["time"].item()


def test_readings_that_leave_the_rule_open():
    readings = [0.1, "<0.3", 0.5, 0.6]
    refused("Make those readings NaN…or choose a threshold", date, one(readings))
    assert date(one([0.1, np.nan, 0.5, 0.6])) == 2
    assert date(one(readings), dataclasses.replace(RULE, threshold=0.4)) == 2
    tied = one([0.1, 0.1, 0.5, 0.6], [0, 1, 1, 2])
    refused("Keep one per time, or their mean", date, tied)
    assert date(one(tied.measurements.groupby("time").psa.mean().tolist())) == 1


def test_a_multiple_of_logarithms_is_a_difference():
    readings, doubling = (
        [0.5, 0.9, 1.1, 1.2],
        jm.Threshold("psa", 2, times="baseline", dating="first"),
    )
    message = refused("give its logarithm as the threshold", date, one(np.log(readings)), doubling)
    rule = jm.Threshold("psa", np.log(2), dating="first", **option(message, "plus="))
    assert date(one(np.log(readings)), rule) == date(one(readings), doubling) == 2


@pytest.mark.parametrize(
    ("bad", "words", "good", "readings"),
    [
        ({"threshold": 0.25, "times": "baseline"}, "A rise of 25% is 1.25", {"threshold": 1.25},
         [4, 4.9, 5, 5]),
        ({"threshold": 0.4, "times": "baseline"}, 'a fall of 40% is 0.6 with direction="below"',
         {"threshold": 0.6, "direction": "below"}, [5, 3.1, 3, 2]),
        ({"threshold": 2, "plus": "baseline", "direction": "below"}, "a fall of 2 is -2",
         {"threshold": -2}, [5, 3.1, 3, 2]),
        ({"threshold": 2, "plus": "peak"}, 'or the "nadir"', {"plus": "nadir"}, [5, 1, 3, 3]),
        ({"threshold": 2, "dating": None}, "(its first)", {"dating": "first"}, [1, 1, 2, 2]),
    ],
)  # fmt: skip
def test_the_examples_of_rules(bad, words, good, readings):
    options = {"dating": "first"} | bad
    refused(words, jm.Threshold, "psa", **options)
    assert date(one(readings), jm.Threshold("psa", **options | good)) == 2


def test_a_status_that_is_there_already():
    words = "records as they were before it. Only if that status is a different event"
    refused(words, jm.derive_endpoint, RIGHT, RULE, "relapse")
    other = one([0.1, 0.3, 0.4], status="relapse")
    refused(words, jm.derive_endpoint, other, RULE, "relapse")
    derived = jm.derive_endpoint(other, RULE, "rise")
    assert (*derived.status, *derived.exit_time) == ("rise", 1)


def test_interval_dating_beside_exams():
    new = one([0.1, 0.3, 0.4], exams=pd.DataFrame({"id": [1], "time": 0.5, "positive": False}))
    rule = dataclasses.replace(RULE, dating="interval")
    message = refused("from endpoint_table", jm.derive_endpoint, new, rule, "relapse")
    derived = jm.derive_endpoint(new, rule, "relapse", **option(message, "backdate="))
    assert (*derived.status, *derived.exit_time, *derived.exam_time) == ("relapse", 2, 0.5)
    assert jm.endpoint_table(new, rule)[["left", "time"]].to_numpy().tolist() == [[0, 1]]
