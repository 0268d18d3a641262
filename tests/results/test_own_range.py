"""Curves cover the range of the data, and warn outside it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mcicjm as jm

SUBJECTS = pd.DataFrame({"id": [1, 2], "entry": [60, 70], "time": [80, 75], "status": "censored"})
VISITS = pd.DataFrame(
    {"id": [1, 1, 1, 2], "time": [55, 64, 70, 72], "y": [1, 2, 2, 3], "z": [None, 1, 2, None]}
)


def fit(shape=1.5, subjects=SUBJECTS):
    markers = {name: jm.Marker(f"{name} ~ time", random="0") for name in "yz"}
    values = {(m, term): 0.01 for m in markers for term in ("Intercept", "time", "sigma")}
    values |= {("death", "log_rate"): -6, ("death", "shape"): shape}
    model = jm.JointModel(markers, {"death": jm.Event("1", jm.Weibull())})
    return model.at(values, jm.Cohort(subjects, VISITS, entry_time="entry"))


def test_default_times():
    ranges = jm.mean_trajectory(fit()).groupby("marker")["time"].agg(["min", "max"])
    assert ranges.to_numpy().tolist() == [[55, 72], [64, 70]]
    assert jm.baseline_hazard(fit())["time"].agg(["min", "max"]).tolist() == [60, 80]


@pytest.mark.parametrize("profile", [None, {}])
@pytest.mark.parametrize(("start", "shape"), [(60, 1.5), (1e-4, 0.3)])
def test_a_cumulative_hazard_counts_from_the_earliest_entry(profile, start, shape):
    own, times = fit(shape, SUBJECTS.assign(entry=[start, 70])), np.array([start / 1.01, 61, 80])
    table = jm.baseline_hazard(own, profile, times, cumulative=True)
    expected = np.exp(-6) * np.maximum(times**shape - start**shape, 0)
    assert_allclose(table["cumulative_hazard"], expected, rtol=1e-7)


def test_a_hazard_before_the_follow_up_warns():
    with pytest.warns(jm.ExtrapolationWarning, match="Time 5 is before the earliest entry"):
        table = jm.baseline_hazard(fit(), times=[5, 70])
    assert_allclose(table["hazard"], np.exp(-6) * 1.5 * np.sqrt([5, 70]))


@pytest.mark.parametrize("time", [55, 75])
def test_a_trajectory_outside_its_own_readings_warns(time):
    patient = jm.Cohort(SUBJECTS, VISITS, entry_time="entry").select(2)
    message = f"Time {time} is outside the fitted readings of 'z', which run from 64 to 70"
    with pytest.warns(jm.ExtrapolationWarning, match=message):
        jm.mean_trajectory(fit(), times=[65, time], marker="z")
    with pytest.warns(jm.ExtrapolationWarning, match=message):
        jm.predict_marker(fit(), patient, 72, [65, time], marker="z")
    with pytest.warns(jm.ExtrapolationWarning, match=message):
        jm.fitted_trajectories(fit(), patient, [65, time], marker="z")


def test_readings_before_entry_and_a_near_miss_do_not_warn():
    table = jm.mean_trajectory(fit(), times=[55, 72.5], marker="y")
    assert_allclose(table["value"], [0.56, 0.735])
