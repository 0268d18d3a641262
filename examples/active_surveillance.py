"""Prostate cancer under active surveillance, where a biopsy misses one progression in four.

Simulates a cohort, fits the joint model, and prints the hazard ratios beside the true ones.
"""

from pathlib import Path

import matplotlib.pyplot as plt

import mcicjm as jm

cohort, _ = jm.datasets.simulate_surveillance(500, sensitivity=0.75, random_seed=1)
truth = jm.datasets.surveillance_truth()
print(cohort, end="\n\n")

hazard = "log_psad + value(psa) + change(psa, 1)"
model = jm.JointModel(
    markers={
        "psa": jm.Marker(
            "log2_psa ~ ns(time, df=3) + age_c", random="ns(time, df=3)", family=jm.StudentT(df=3)
        )
    },
    events={
        "progression": jm.HiddenEvent(hazard, sensitivity=0.75),
        "treatment": jm.Event(hazard),
    },
)
idata = model.fit(cohort, random_seed=1)

ratios = jm.hazard_ratios(idata).assign(truth=jm.hazard_ratios(truth)["hazard_ratio"])
print(ratios.round(2))

output = Path("output")
output.mkdir(exist_ok=True)
fits = {"fitted": idata, "truth": truth}

figure, axes = plt.subplots(1, 3, figsize=(16, 5.5), layout="constrained")
jm.plots.trajectories(cohort, "log2_psa", by="status", ax=axes[0])
jm.plots.exams(cohort, ax=axes[1])
jm.plots.observed_incidence(cohort, ax=axes[2])
figure.savefig(output / "surveillance_cohort.png", dpi=120)

figure, axes = plt.subplots(2, 2, figsize=(12, 8), layout="constrained")
jm.plots.fitted_trajectories(idata, cohort, ax=axes[0, 0])
jm.plots.mean_trajectory(idata, {"age_c": [-10, 10]}, ax=axes[0, 1])
patient, times = {"age_c": 0, "log_psad": -2.3}, [t / 10 for t in range(101)]
jm.plots.baseline_hazard(fits, patient, times, ax=axes[1, 0])
jm.plots.forest(fits, ax=axes[1, 1])
figure.savefig(output / "surveillance_fit.png", dpi=120)
print(f"\nPlots are in {output.resolve()}")
