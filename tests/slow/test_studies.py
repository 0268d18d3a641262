"""Sweeps and studies with real fits, in several processes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from small_study import run

import mcicjm as jm
from mcicjm.plots import sweeps as plots

pytestmark = pytest.mark.slow
PRIOR = jm.Prior("Uniform", lower=0.3, upper=1)


def model(sensitivity):
    event = jm.HiddenEvent("x", jm.Exponential(), sensitivity=sensitivity)
    return jm.JointModel(events={"onset": event})


def screened(n, exams, effect):
    x = np.random.default_rng(0).normal(size=n)
    subjects = pd.DataFrame({"id": range(n), "time": 6.0, "x": x})
    values = {("onset", "x"): effect, ("onset", "log_rate"): np.log(0.2)}
    truth = model(0.6).at(values, jm.Cohort(subjects))
    return jm.simulate(truth, subjects, exams=exams, random_seed=1).cohort, x


def test_a_study_does_not_depend_on_the_workers_and_its_intervals_cover():
    alone, shared = run(3), run(60, workers=2, max_r_hat=None)
    pd.testing.assert_frame_equal(shared.estimates[:12], alone.estimates, check_exact=True)
    right = shared.summary().loc["right"]
    assert (right["coverage"] > 0.86).all()
    assert (right["bias"].abs() < 3 * right["bias_se"]).all()


def test_a_sweep_finds_the_true_risk_under_the_true_sensitivity():
    cohort, x = screened(1000, [1, 1.1, 2, 2.1, 4, 4.1, 6], 0.5)
    options = {"times": [2], "random_seed": 1, "workers": 1, "chains": 2}
    sweep = jm.sweep_sensitivity(model(1), cohort, [0.6, 0.8, 1, PRIOR], **options)
    assert list(sweep.table()) == ["0.6", "0.8", "1", "Uniform(0.3, 1)"]
    risks, truth = sweep.risks.droplevel([1, 2]), np.mean(1 - np.exp(-0.4 * np.exp(0.5 * x)))
    assert risks.loc["0.6", "lower"] < truth < risks.loc["0.6", "upper"]
    assert risks.loc["1", "upper"] < truth
    # Exams repeated at once do tell the sensitivity.
    assert sweep.comparison.loc["1", "elpd_diff"] < -3 * sweep.comparison.loc["1", "dse"]
    for show in ("hazard_ratios", "risks", "baseline_hazard"):
        assert plots.sweep(sweep, show).has_data()
    plt.close("all")


# An unidentified sensitivity leaves a ridge, along which these short chains mix slowly.
@pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")
@pytest.mark.parametrize(
    ("exams", "words"),
    [([1, 2, 4, 6], "determined by the baseline"), ([1, 1.02, 3, 3.02, 6], "does not hang on")],
)
def test_only_the_design_of_the_study_identifies_the_sensitivity(exams, words):
    cohort, _ = screened(1500, exams, 0.0)
    options = {"draws": 400, "chains": 2, "target_accept": 0.9, "random_seed": 1, "progress": False}
    found = jm.check_sensitivity(model(PRIOR).fit(cohort, **options), cohort, **options)
    assert "The fit taught" in found.verdicts["sensitivity"]
    assert words in found.verdicts["sensitivity"]
