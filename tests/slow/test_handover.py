"""Recalibration and the checks, over many cohorts. Run with -s to see the figures in the manual."""

import warnings

import numpy as np
import pandas as pd
import pytest
from evaluation import local_studies as study
from evaluation.test_hazard_checks import LINEAR, PROPORTIONAL
from scipy import stats

import mcicjm as jm
from mcicjm.fits import design_of, parameter_draws

pytestmark = pytest.mark.slow
KINDS = pytest.mark.parametrize("hidden", [False, True], ids=["exact", "hidden"])


def fitted(model, cohort, seed):
    with warnings.catch_warnings(action="ignore", category=jm.ConvergenceWarning):
        options = {"chains": 1, "tune": 100, "draws": 200, "target_accept": 0.8, "progress": False}
        return model.fit(cohort, random_seed=seed, **options)


def log_hazard(fit):
    """At year 3, with x at 0 and the marker at 1.5."""
    design, draws = design_of(fit), np.concatenate(parameter_draws(fit))
    hazard = design.hazards["ill"]
    weights = draws[:, hazard.first_weight :][:, : len(hazard.baseline.names())]
    baseline = hazard.baseline.log_hazard(np.array([3.0]), weights)[:, 0]
    return baseline + 1.5 * draws[:, design.layout.position["ill", "value(y)"]]


@KINDS
def test_a_doubled_hazard_is_recovered_with_honest_intervals(hidden):
    true, rows = np.log([2, 2 * study.RATE]) + np.array([0, 1.5 * study.LINK]), []
    for seed in range(40):
        fit = fitted(study.model(hidden, jm.PSpline(end=8)), study.cohort(300, seed, hidden), seed)
        cohort = study.cohort(150, 1000 + seed, hidden, study.doubled)
        local = jm.recalibrate(fit, cohort, random_seed=seed)
        ratio = np.log(local["recalibration"]["hazard_ratio"].to_numpy().ravel())
        errors = np.array([ratio, log_hazard(local)]) - true[:, None]
        low, high = np.quantile(errors, [0.025, 0.975], axis=1)
        rows.append([errors.mean(axis=1), errors.std(axis=1), (low < 0) & (high > 0)])
    error, sd, covered = np.transpose(rows, (1, 0, 2))
    print("bias", error.mean(0), "spread", error.std(0), "sd", sd.mean(0), "in", covered.sum(0))
    assert (np.abs(error.mean(axis=0)) < 3 * error.std(axis=0) / np.sqrt(40)).all()
    assert (covered.mean(axis=0) >= 0.875).all()
    assert error.std(axis=0) == pytest.approx(sd.mean(axis=0), rel=0.3)


def p_values(hidden, extra, seeds):
    cohorts = (study.cohort(300, seed, hidden, extra) for seed in seeds)
    tests = [jm.check_hazards(study.truth(c, hidden), c).tests["p_value"]["ill"] for c in cohorts]
    return pd.DataFrame(tests)


@KINDS
def test_size_of_the_checks_of_a_hazard(hidden):
    found = p_values(hidden, None, 1000 * (1 + hidden) + np.arange(150))
    print((found < 0.05).sum(), found.mean())
    assert ((found < 0.05).mean() <= 0.1).all()
    assert all(stats.kstest(found[test], "uniform").pvalue > 0.005 for test in found)


@KINDS
def test_power_of_the_checks_of_a_hazard(hidden):
    """The effect of x falls from 1 to 0 by year 6, and the link is 0.7 y - 0.2 (y - 1.5)**2."""
    fading = p_values(hidden, lambda t, x, y, arm: x * (0.5 - t / 6), range(200, 225))
    bent = p_values(hidden, lambda t, x, y, arm: -0.2 * (y - 1.5) ** 2, range(300, 325))
    print((fading < 0.05).sum(), (bent < 0.05).sum())
    assert (fading[PROPORTIONAL, "x"] < 0.05).mean() > 0.5
    assert (bent[LINEAR, "value(y)"] < 0.05).mean() > 0.4


def test_predictive_p_values_of_the_fitted_cohort_are_uniform_only_under_a_right_model():
    def check(model, cohort, seed):
        table = jm.predictive_check(fitted(model, cohort, seed), cohort, draws=20, random_seed=seed)
        return table.groupby("check")["p_value"].first()

    def rising(time, *_):
        return 0.5 * time - 1.5

    model = study.model(True, jm.PSpline(end=8))
    right = pd.DataFrame([check(model, study.cohort(200, k, True), k) for k in range(30)])
    wrong = [check(study.model(True), study.cohort(200, k, True, rising), k) for k in range(8)]
    wrong = pd.DataFrame(wrong)
    print(right.mean(), (right < 0.05).sum(), (right > 0.9).sum(), (wrong < 0.05).sum())
    assert right.mean().to_numpy() == pytest.approx(11 / 21, abs=3 * 0.29 / np.sqrt(30))
    assert (right < 0.05).to_numpy().mean() < 0.11
    assert (wrong["positivity"] < 0.05).mean() >= 0.5


def uniform_on_average(p_values):
    """Ranks among 21 have the mean 11 / 21 and the SD 0.29."""
    print(p_values.mean(), (p_values < 0.05).sum())
    return (abs(p_values.mean() - 11 / 21) < 3 * 0.29 / np.sqrt(len(p_values))).all()


def test_predictive_p_values_are_uniform_on_a_part_of_the_fitted_cohort():
    def check(seed):
        cohort = study.cohort(150, 500 + seed)
        fit = fitted(study.model(), cohort, seed)
        part = cohort.take(np.flatnonzero(cohort.subjects["arm"] != "a"))
        return by_check(fit, part, seed)

    found = pd.DataFrame(map(check, range(40)))
    assert uniform_on_average(found["default"])
    assert not uniform_on_average(found["new"])


def test_predictive_p_values_are_uniform_on_the_cohort_that_recalibrated_a_fit():
    sds = {("ill", "log_rate"): 0.15, ("ill", "value(y)"): 0.1, ("y", "Intercept"): 0.1}

    def check(seed):
        cohort, rng = (
            study.cohort(100, 700 + seed, extra=study.doubled),
            np.random.default_rng(seed),
        )
        estimates = {key: rng.normal(study.values()[key], sd) for key, sd in sds.items()}
        original = study.scattered(study.model().at(study.values() | estimates, cohort), sds, 40)
        return by_check(jm.recalibrate(original, cohort, random_seed=seed), cohort, seed)

    found = pd.DataFrame(map(check, range(100)))
    assert uniform_on_average(found["default"])
    assert not uniform_on_average(found["new"])


def by_check(fit, cohort, seed):
    """The p-values by default, and if the subjects are taken to be new."""
    tables = {
        name: jm.predictive_check(fit, cohort, draws=20, random_seed=seed, fitted=seen)
        for name, seen in {"default": None, "new": False}.items()
    }
    return pd.concat({name: t.groupby("check")["p_value"].first() for name, t in tables.items()})
