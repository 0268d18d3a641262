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


PHOENIX = {"threshold": 2, "plus": "nadir"}
DOUBLING = {"threshold": 2, "times": "baseline"}
FALL = {"threshold": 0.6, "times": "baseline", "direction": "below"}


def relative(options, **more):
    return jm.Threshold("psa", **{"dating": "first", "consecutive": 1} | options | more)


@pytest.mark.parametrize(
    ("options", "values", "times", "time", "reference"),
    [
        (PHOENIX, [5, 0.3, 2.2, 2.3], (0, 6, 12, 18), 18, 0.3),
        (PHOENIX, [5, 4, 1, 2.9], (0, 6, 12, 18), np.nan, 1),
        (PHOENIX, [0.1, 1, 2.5, 3], (-9, -1, 6, 12), 12, 1),
        (PHOENIX, [3, 0.5, 2.6, 2.5], (0, 6, 6, 12), 12, 0.5),
        (PHOENIX, [3, "<0.1", 2.05, 2.1], (0, 6, 12, 18), 18, 0.1),
        (DOUBLING, [1, 2], (-1, 6), 6, 1),
        (DOUBLING, [1, 3, 5, 6], (-1, 0, 6, 12), 12, 3),
        (DOUBLING, [np.nan, 1, 0.2, 2], (0, 6, 12, 18), 18, 1),
        (DOUBLING, [1, 3, 3.9, 4], (0, 0, 6, 12), 12, 2),
        (DOUBLING, [0, 0, 1], (0, 6, 12), 12, 0),
        (DOUBLING, [1, ">1.5", ">2"], (0, 6, 12), 12, 1),
        (DOUBLING, [1], (-1,), np.nan, 1),
        (DOUBLING, [np.nan], (0,), np.nan, np.nan),
        (FALL, [9, 5.41, 5.4], (0, 6, 12), 12, 9),
        (FALL, np.array([9, 5.4], "float32"), (0, 6), 6, 9),
        (FALL, [">90", 55, 54], (0, 6, 12), 12, 90),
        (FALL, [0.07, "<0.05"], (0, 6), np.nan, 0.07),
        (FALL, ["<0.05", "<0.01"], (0, 6), np.nan, -np.inf),
        ({"threshold": -3, "plus": "peak", "direction": "below"}, [5, 8, 5], (0, 6, 12), 12, 8),
    ],
)
def test_what_baseline_and_nadir_are(options, values, times, time, reference):
    given = relative(options)
    row = jm.endpoint_table(one(values, times), given).iloc[0]
    np.testing.assert_allclose([row["time"], row[given.reference]], [time, reference])


@pytest.mark.parametrize("consecutive", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        PHOENIX | {"threshold": 0.05},
        DOUBLING,
        FALL | {"threshold": 0.9},
        {"threshold": 1.5, "times": "nadir", "window": 0.7},
        {"threshold": -0.01, "plus": "peak", "direction": "below"},
    ],
)
def test_relative_rules_against_a_plain_loop_on_any_clock(options, consecutive):
    subjects, visits = followed(np.random.default_rng(consecutive), 80, missed=0.3, digits=2)
    # Some have readings before entry, and some have none at it.
    visits = visits.assign(time=visits["time"] - 0.7 * (visits["id"] % 3 == 0))
    visits = visits[(visits["time"] != 0) | (visits["id"] % 3 == 1)]
    given, expected = relative(options, consecutive=consecutive), np.full((80, 2), np.nan)
    for id, own in visits.groupby("id"):
        if run := first_run(own["time"].to_numpy(), own["psa"].to_numpy(), given):
            expected[id] = own["time"].to_numpy()[list(run)]
    assert 3 < np.isfinite(expected[:, 0]).sum() < 80
    for start in (0, 60):
        shifted = (table.assign(time=table["time"] + start) for table in (subjects, visits))
        cohort = jm.Cohort(next(shifted).assign(entry=start), next(shifted), entry_time="entry")
        found = jm.endpoint_table(cohort, given)
        np.testing.assert_allclose(found[["time", "confirmed"]] - start, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FALL | {"direction": "above"}, "0.6 times the baseline is no level above it"),
        (FALL | {"threshold": 40}, "a fall of 40% is 0.6"),
        (FALL | {"threshold": -0.4}, "a fall of 40% is 0.6"),
        ({"threshold": 2, "plus": "baseline", "direction": "below"}, "a fall of 2 is -2"),
        (FALL | {"times": "nadir"}, 'a fall from the "baseline" or the "peak"'),
        (PHOENIX | {"times": "nadir"}, "not both"),
        (DOUBLING | {"times": 2}, "times must be"),
    ],
)
def test_a_relative_rule_must_be_a_change_in_its_direction(options, message):
    with pytest.raises(jm.ModelError, match=message):
        relative(options)


def test_a_multiple_of_a_logarithm_is_refused_with_a_remedy():
    logs = one(np.log([0.5, 0.9, 1.0]))
    with pytest.raises(jm.DataError, match="plus='baseline'"):
        jm.derive_endpoint(logs, relative(DOUBLING), "bcr")
    mended = relative({"threshold": np.log(2), "plus": "baseline"})
    assert outcome(jm.derive_endpoint(logs, mended, "bcr")) == ("bcr", 18)
