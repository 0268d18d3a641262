import numpy as np
import pandas as pd
import pytest
from threshold_cohorts import first_run, followed

import mcicjm as jm


def one(values, times=(6, 12, 18, 21), end=30, status="censored"):
    return jm.Cohort(
        pd.DataFrame({"id": [1], "time": [end], "status": [status]}),
        pd.DataFrame({"id": 1, "time": times[: len(values)], "psa": values}),
    )


def rule(dating="confirmation", **options):
    return jm.Threshold("psa", 0.2, dating=dating, **options)


def outcome(cohort):
    return cohort.status[0], cohort.exit_time[0]


def test_the_three_datings():
    cohort = one([0.08, 0.13, 0.21, 0.24])
    assert outcome(jm.derive_endpoint(cohort, rule(), "bcr")) == ("bcr", 21)
    assert outcome(jm.derive_endpoint(cohort, rule("first"), "bcr")) == ("bcr", 18)
    assert outcome(jm.derive_endpoint(cohort, rule("first"), "bcr", backdate=False)) == ("bcr", 21)
    interval = jm.derive_endpoint(cohort, rule("interval"), "bcr")
    assert interval.exams.to_numpy().tolist() == [[1, 12, False], [1, 18, True]]
    assert "cut 1 measurement" in interval.notes[-1]
    row = jm.endpoint_table(cohort, rule("interval")).iloc[0]
    assert row.to_dict() == {"id": 1, "state": "met", "left": 12, "time": 18, "confirmed": 21}


@pytest.mark.parametrize(
    ("values", "options", "state"),
    [
        ([0.19, 0.22, 0.18], {}, "not met"),
        ([0.2, 0.2], {}, "met"),
        ([0.1, 0.3], {}, "pending"),
        ([0.1, 0.3], {"window": 6}, "not met"),
        ([0.3, np.nan, 0.3], {}, "met"),
        ([0.3, np.nan, 0.3], {"window": 6}, "not met"),
        ([0.3, np.nan, 0.3, 0.3], {"window": 6}, "met"),
        ([0.3, "<0.2", 0.3, 0.1], {}, "not met"),
        ([">0.2", ">100"], {}, "met"),
        (["<0.05", 0.2], {"direction": "below"}, "met"),
        ([0.1, "<0.5", 0.1], {}, "not met"),
        ([np.nan], {}, "not met"),
    ],
)
def test_states(values, options, state):
    assert jm.endpoint_table(one(values), rule(**options))["state"].item() == state


def test_single_precision_still_reaches_the_threshold():
    cohort = one(np.array([0.7, 0.7], "float32"))
    assert jm.endpoint_table(cohort, jm.Threshold("psa", 0.7, dating="first"))["time"].item() == 6


def test_a_pending_run_is_censored_before_it_only_when_backdating():
    cohort = one([0.1, 0.1, 0.3])
    assert outcome(jm.derive_endpoint(cohort, rule(), "bcr")) == ("censored", 30)
    assert outcome(jm.derive_endpoint(cohort, rule("first"), "bcr")) == ("censored", 12)
    assert jm.derive_endpoint(cohort, rule("first"), "bcr", backdate=False).exit_time == 30
    assert jm.derive_endpoint(cohort, rule("interval"), "bcr").exam_time.tolist() == [12]


@pytest.mark.parametrize(
    ("values", "end", "dating", "expected"),
    [
        ([0.1, 0.1, 0.3], 20, "first", ("death", 20)),
        ([0.1, 0.3, 0.3], 20, "confirmation", ("bcr", 18)),
        ([0.1, 0.3, 0.3], 18, "confirmation", ("death", 18)),
        ([0.1, 0.3, 0.3], 18, "first", ("bcr", 12)),
    ],
)
def test_other_events(values, end, dating, expected):
    cohort = one(values, end=end, status="death")
    assert outcome(jm.derive_endpoint(cohort, rule(dating), "bcr")) == expected


def test_readings_before_entry_do_not_count():
    cohort = one([9.0, 8.0, 0.1], times=(-2, -1, 3))
    assert jm.endpoint_table(cohort, rule())["state"].item() == "not met"


@pytest.mark.parametrize(
    ("cohort", "given", "message"),
    [
        (one([0.3, "<0.5", 0.3]), rule(), "both sides of the threshold"),
        (one([0.3, 0.1], times=(6, 6)), rule(), "two readings"),
        (one([0.3], status="BCR"), rule(), "already has the status"),
        (one([0.3]), jm.Threshold("pas", 0.2, dating="first"), "psa"),
        (one([0.3]), 0.2, "must be a Threshold"),
        (pd.DataFrame(), rule(), "Expected a Cohort"),
    ],
)
def test_refusals(cohort, given, message):
    with pytest.raises((jm.DataError, jm.ModelError), match=message):
        jm.derive_endpoint(cohort, given, "bcr")


@pytest.mark.parametrize("consecutive", [1, 2, 3])
@pytest.mark.parametrize("direction", ["above", "below"])
@pytest.mark.parametrize("window", [None, 0.7])
def test_against_a_plain_loop(consecutive, direction, window):
    subjects, visits = followed(np.random.default_rng(consecutive), 80, missed=0.3, digits=2)
    visits = visits[visits["id"] % 9 != 0]
    given = jm.Threshold(
        "psa", 0.08, dating="first", direction=direction, consecutive=consecutive, window=window
    )
    expected = np.full((80, 2), np.nan)
    for id, own in visits.groupby("id"):
        if run := first_run(own["time"].to_numpy(), own["psa"].to_numpy(), given):
            expected[id] = own["time"].to_numpy()[list(run)]
    found = jm.endpoint_table(jm.Cohort(subjects, visits), given)
    assert 10 < np.isfinite(expected[:, 0]).sum() < 80
    np.testing.assert_array_equal(found[["time", "confirmed"]], expected)
