"""The guard over many simulated cohorts: every derived endpoint is caught, no distinct one is."""

import numpy as np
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

pytestmark = pytest.mark.slow
COHORTS = 200


def tables(rng, **options):
    return followed(
        rng,
        int(rng.integers(30, 150)),
        noise=rng.uniform(0.05, 0.5),
        missed=rng.choice([0, 0.2]),
        jitter=rng.choice([0, 0.04]),
        digits=int(rng.choice([2, 3, 8])),
        **options,
    )


def about(event, model, cohort):
    found, words = verdict(model, cohort)
    return "refused another" if found == "refused" and f"event {event!r}" not in words else found


@pytest.mark.parametrize("dating", ["confirmation", "first", "interval"])
@pytest.mark.parametrize("consecutive", [1, 2, 3])
def test_every_derived_endpoint_is_refused(dating, consecutive):
    rng, verdicts = np.random.default_rng([consecutive, len(dating)]), []
    while len(verdicts) < COHORTS:
        subjects, visits = tables(rng)
        threshold, direction = rng.choice([0.1, 0.2, 0.4]), rng.choice(["above", "below"])
        if direction == "below":
            visits, threshold = visits.assign(psa=1 / visits["psa"]), 1 / threshold
        rule = jm.Threshold(
            "psa", threshold, dating=dating, direction=direction, consecutive=consecutive
        )
        cohort = derived_by_hand(subjects, visits, rule)
        if np.sum(cohort.status == "recurrence") >= 10:
            verdicts.append(about("recurrence", with_hazard(rule), cohort))
    assert set(verdicts) == {"refused"}


@pytest.mark.parametrize("kind", ["exact", "at visits", "hidden"])
def test_no_distinct_event_is_refused(kind):
    """Hazard ratios run up to 20 per unit of the log marker, whose SD is over 1."""
    rng, verdicts = np.random.default_rng(len(kind)), []
    while len(verdicts) < COHORTS:
        subjects, visits = tables(rng, link=rng.uniform(0.5, 3), at_visits=kind != "exact")
        model, exams = with_hazard(), None
        if kind == "hidden":
            ends = subjects.set_index("id").loc[visits["id"]]
            found = (ends["status"] == "death") & (ends["time"] == visits["time"].to_numpy())
            exams = visits[["id", "time"]].assign(positive=found.to_numpy())
            model = jm.JointModel(model.markers, {"death": jm.HiddenEvent(sensitivity=1)})
        if np.sum(subjects["status"] == "death") >= 10:
            verdicts.append(about("death", model, jm.Cohort(subjects, visits, exams)))
    print(kind, "warned:", verdicts.count("warned"))
    assert set(verdicts) <= {"silent", "warned"}
    assert verdicts.count("warned") <= 0.02 * COHORTS


@pytest.mark.parametrize("dating", ["confirmation", "first", "interval"])
def test_every_relative_endpoint_is_refused(dating):
    rng, verdicts = np.random.default_rng([9, len(dating)]), []
    changes = [(0.1, "plus", "nadir"), (2, "times", "nadir"), (2, "times", "baseline")]
    changes += [(0.05, "plus", "baseline"), (0.6, "times", "baseline"), (0.5, "times", "peak")]
    while len(verdicts) < COHORTS / 2:
        threshold, option, reference = changes[rng.integers(len(changes))]
        options = {"direction": "below" if option == "times" and threshold < 1 else "above"}
        options |= {option: reference, "consecutive": int(rng.integers(1, 4))}
        rule = jm.Threshold("psa", threshold, dating=dating, **options)
        cohort = derived_by_hand(*tables(rng), rule)
        if np.sum(cohort.status == "recurrence") >= 10:
            verdicts.append(about("recurrence", with_hazard(rule), cohort))
    assert set(verdicts) == {"refused"}


@pytest.mark.parametrize("derivation", DERIVATIONS)
def test_derivations_as_analysts_make_them(derivation):
    verdicts = [verdict(Y_MODEL, quarterly(derivation, seed))[0] for seed in range(100, 110)]
    assert set(verdicts) <= DERIVATIONS[derivation]
