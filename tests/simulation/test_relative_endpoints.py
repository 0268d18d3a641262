"""Endpoints relative to a baseline or a nadir, in simulated cohorts and in predictive checks."""

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm
from mcicjm.simulation.follow_up import end_at

VISITS = np.arange(0, 4.1, 0.5)
RULE = jm.Threshold("y", 2, times="nadir", consecutive=1, dating="confirmation")


def fit(left="log(y)", sigma=0.3, rule=RULE):
    model = jm.JointModel({"y": jm.Marker(f"{left} ~ time")}, endpoints={"relapse": rule})
    values = {("y", "coef"): [0, -0.1], ("y", "sigma"): sigma, ("random", "covariance"): 0.25}
    return model.at(values, jm.Cohort(pd.DataFrame({"id": [1], "time": [4.0]})))


def simulate(idata, n, **options):
    return jm.simulate(idata, pd.DataFrame({"id": range(n)}), visits=VISITS, **options).cohort


@pytest.mark.parametrize("floor", [0, 0.7])
def test_the_share_who_relapse(floor):
    rng = np.random.default_rng(0)
    y = np.exp(rng.normal(0, 0.5, (10**5, 1)) + rng.normal(-0.1 * VISITS, 0.3, (10**5, 9)))
    y = np.maximum(y, floor)
    expected = (y >= 2 * np.minimum.accumulate(y, axis=1)).any(axis=1).mean()
    cohort = simulate(fit(), 5000, limits={"y": {"lower": floor}}, random_seed=1)
    assert (cohort.status == "relapse").mean() == pytest.approx(expected, abs=0.02)


def test_a_replicate_takes_the_limits_of_its_original():
    whole = fit(rule=jm.Threshold("y", 1e9, dating="first"))
    free = simulate(whole, 300, random_seed=2)
    reported = simulate(whole, 300, limits={"y": {"lower": 0.7}}, random_seed=2)
    expected = jm.derive_endpoint(reported, RULE, "relapse")
    assert (end_at({"relapse": RULE}, free).exit_time < expected.exit_time).sum() > 20
    found = end_at({"relapse": RULE}, free, reported)
    np.testing.assert_array_equal(found.exit_time, expected.exit_time)


def test_a_predictive_check_replays_the_rule():
    cohort = simulate(fit(), 300, random_seed=3)
    for sigma, fits in [(0.3, True), (0.2, False)]:
        table = jm.predictive_check(fit(sigma=sigma), cohort, draws=40)
        assert (table.query("name == 'relapse'")["p_value"].iloc[0] > 0.05) == fits


def test_a_model_that_draws_a_nadir_below_zero_can_still_be_simulated():
    cohort = simulate(fit("y"), 50, random_seed=4)
    last = cohort.measurements.groupby("id")["y"].last()
    assert (cohort.readings("y").lower < 0).any()
    assert (last[cohort.status == "relapse"] > 0).all()


def test_a_predictive_check_stops_a_nadir_at_the_assay_limit():
    cohort = simulate(fit(), 600, limits={"y": {"lower": 0.8}}, random_seed=5)
    last = jm.predictive_check(fit(), cohort, draws=40).query("name == 'relapse'").iloc[-1]
    assert last["lower"] <= last["observed"] <= last["upper"]
