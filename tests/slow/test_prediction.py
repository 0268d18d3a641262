"""Predictions against the hidden truth of simulated cohorts, and against JMbayes2."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm

pytestmark = pytest.mark.slow
LANDMARK, END, SENSITIVITY = 2.5, 8.0, 0.75
FEW = {"samples": 256}


@pytest.fixture(scope="module")
def study():
    """The fit, 5,000 subjects still followed at the landmark, and their true event times."""
    rng, fit, count = np.random.default_rng(11), jm.datasets.surveillance_truth(SENSITIVITY), 6500
    subjects = pd.DataFrame(
        {"age_c": rng.normal(0, 6.9, count), "log_psad": rng.normal(-2.27, 0.6, count)}
    )
    schedule = {"visits": np.arange(0, 2.6, 0.5), "exams": [1, 2], "censoring": LANDMARK}
    cohort, truth = jm.simulate(fit, subjects, **schedule, horizon=END, random_seed=rng)
    cohort = cohort.take(np.flatnonzero(cohort.status == "censored")[:5000])
    assert len(cohort) == 5000
    return fit, cohort, truth.loc[cohort.ids]


def check_calibration(name, predicted, happened):
    """In each tenth of the predictions, and over all, within 3.5 standard errors."""
    predicted, happened = np.asarray(predicted), np.asarray(happened)
    groups = [*np.array_split(predicted.argsort(), 10), slice(None)]
    scores = [
        (happened[g] - predicted[g]).sum() / np.sqrt(predicted[g] @ (1 - predicted[g]))
        for g in groups
    ]
    print(f"{name}: {predicted.mean():.4f} for {happened.mean():.4f}, z {np.round(scores, 1)}")
    assert np.abs(scores).max() < 3.5


def check_mean(name, predicted, values):
    error = np.std(values) / np.sqrt(len(values))
    print(f"{name}: {predicted:.4f} for {np.mean(values):.4f} (standard error {error:.4f})")
    assert abs(predicted - np.mean(values)) < 3.5 * error


def test_risks_are_calibrated(study):
    fit, cohort, truth = study
    onset, treatment = truth["progression"], truth["treatment"]
    table = jm.predict_risk(fit, cohort, times=[LANDMARK, 4, END], **FEW)
    risk = table.set_index(["event", "time"]).sort_index(kind="stable")["risk"]
    for time in (LANDMARK, 4, END):
        first = onset <= np.minimum(time, treatment)
        check_calibration(f"onset by {time}", risk["progression", time], first)
    check_calibration("treatment", risk["treatment", END], treatment <= np.minimum(END, onset))
    net = jm.predict_risk(fit, cohort, times=END, kind="net", **FEW)["risk"]
    check_calibration("net onset", net[::2], onset <= END)
    hidden = jm.undetected_risk(fit, cohort, **FEW)
    check_calibration("undetected", hidden["risk"], onset <= LANDMARK)
    ill = (onset <= LANDMARK).to_numpy()
    check_mean("its onset", hidden["onset"][ill].mean(), onset[ill])


def test_plans_match_direct_simulation(study):
    fit, cohort, truth = study
    options = {"threshold": 0.15, "exams": [3, 4, 6, 8], "min_gap": 1, "until": END}
    rng = np.random.default_rng(12)
    for name, plans in jm.plan_exams(fit, cohort, **options, **FEW).groupby("schedule"):
        exams, found = np.zeros(len(cohort)), np.full(len(cohort), np.nan)
        onset, treatment = truth["progression"].to_numpy(), truth["treatment"].to_numpy()
        for k, times in enumerate(plans["times"]):
            for time in (time for time in times if time < treatment[k]):
                exams[k] += 1
                if onset[k] <= time and rng.random() < SENSITIVITY:
                    found[k] = time
                    break
        detected = ~np.isnan(found)
        check_mean(f"{name}: exams", plans["expected_exams"].mean(), exams)
        delay = np.average(plans["delay"].fillna(0), weights=plans["detected"])
        check_mean(f"{name}: delay", delay, (found - onset)[detected])
        check_calibration(f"{name}: detected", plans["detected"], detected)
        left = ~detected & (onset <= END) & (treatment > END)
        check_calibration(f"{name}: undetected", plans["undetected"], left)


def test_the_interval_of_a_detected_onset_covers_it():
    cohort, truth = jm.datasets.simulate_surveillance(3000, random_seed=13)
    cohort = cohort.take(np.flatnonzero(cohort.status == "progression"))
    table = jm.undetected_risk(jm.datasets.surveillance_truth(), cohort, prob=0.8, samples=64)
    onset = truth.loc[cohort.ids, "progression"].to_numpy()
    check_mean("coverage", 0.8, (table["onset_lower"] <= onset) & (onset <= table["onset_upper"]))


def test_pbc_agrees_with_jmbayes2():
    cohort = jm.Cohort(*jm.datasets.load_pbc(), censored=["censored", "transplant"])
    model = jm.JointModel(
        {"bili": jm.Marker("log(bili) ~ time + female", random="time")},
        {"death": jm.Event("female + age_c + value(bili)")},
    )
    table = jm.predict_risk(model.fit(cohort, random_seed=1), cohort, 5, 8)
    found = table[table["state"] == "at risk"].set_index("id")["risk"]
    path = Path(__file__).parents[1] / "reference" / "pbc" / "risk_5_to_8.csv"
    difference = (found - pd.read_csv(path, index_col="id")["risk"]).abs()
    print(f"pbc: mean difference {difference.mean():.4f}, largest {difference.max():.4f}")
    assert difference.count() == len(found) == 202
    assert difference.mean() < 0.02
