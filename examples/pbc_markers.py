"""Three markers and two causes in primary biliary cholangitis, with gaps in a covariate.

Real data. The liver makes both albumin and cholesterol, so cholesterol is a covariate of albumin.
It is missing at 821 visits, and is modelled inside the fit in place of dropping them.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import mcicjm as jm

subjects, visits = jm.datasets.load_pbc()
cohort = jm.Cohort(subjects, visits, unit="years")
print(f"Cholesterol is missing at {visits['chol'].isna().sum()} of {len(visits)} visits.")

# value(albumin) would need cholesterol between visits, so albumin acts through its random effects:
# how far a patient's level and trend lie from those expected at that cholesterol.
model = jm.JointModel(
    markers={
        "bili": jm.Marker("log(bili) ~ time + female", random="time"),
        "albumin": jm.Marker("albumin ~ time + log(chol)", random="time"),
        "hepato": jm.Marker("hepato ~ time", family=jm.Bernoulli()),
    },
    events={
        "death": jm.Event("age_c + value(bili) + random(albumin) + value(hepato)"),
        "transplant": jm.Event("age_c + value(bili)"),
    },
    missing="model",
)
idata = model.fit(cohort, random_seed=1)

per = {
    "value(bili)": np.log(2),
    "random(albumin)[Intercept]": -0.25,  # g/dl
    "random(albumin)[time]": -0.05,  # g/dl per year
}
print(jm.summary(idata).round(3).to_string(), end="\n\n")
print(jm.hazard_ratios(idata, per=per).round(2).to_string(), end="\n\n")
print(jm.imputed(idata).head().round(2))

output = Path("output")
output.mkdir(exist_ok=True)
figure, axes = plt.subplots(2, 3, figsize=(17, 9), layout="constrained")
jm.plots.trajectories(cohort, "bili", by="status", ax=axes[0, 0]).set_yscale("log")
jm.plots.observed_incidence(cohort, ax=axes[0, 1])
jm.plots.forest(idata, per=per, ax=axes[0, 2])
jm.plots.fitted_trajectories(idata, cohort, marker="bili", ax=axes[1, 0])
jm.plots.fitted_trajectories(idata, cohort, marker="albumin", ax=axes[1, 1])
jm.plots.mean_trajectory(idata, marker="hepato", ax=axes[1, 2])
figure.savefig(output / "pbc_markers.png", dpi=120)
print(f"\nPlots are in {output.resolve()}")
