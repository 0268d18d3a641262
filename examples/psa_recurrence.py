"""PSA after prostatectomy: two common shortcuts, held against a simulated truth.

The assay reports anything below 0.05 ng/mL as "<0.05", and recurrence is defined as two readings
in a row of 0.2 or more.

1. Replacing "<0.05" with half the limit distorts the trajectory and its variation.
2. Giving recurrence a hazard counts the readings twice. Its hazard ratio only restates the rule.
"""

import dataclasses
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import mcicjm as jm

LIMIT = 0.05
OUTPUT = Path("output")

rule = jm.Threshold("psa", 0.2, dating="confirmation", consecutive=2)
model = jm.JointModel(
    markers={"psa": jm.Marker("log(psa) ~ time", random="time")},
    events={"death": jm.Event("value(psa)", jm.Exponential())},
    endpoints={"recurrence": rule},
)
truth = {
    ("psa", "Intercept"): -4.2,
    ("psa", "time"): 0.55,
    ("psa", "sigma"): 0.5,
    ("random", "sd[psa:Intercept]"): 0.8,
    ("random", "sd[psa:time]"): 0.3,
    ("random", "corr[psa:Intercept, psa:time]"): 0.0,
    ("death", "value(psa)"): 0.5,
    ("death", "log_rate"): -1.8,
}

subjects = pd.DataFrame({"id": range(200)})
cohort, _ = jm.simulate(
    model.at(truth, jm.Cohort(subjects.assign(time=6.0), unit="years")),
    subjects,
    visits=np.arange(0, 6.1, 0.5),
    limits={"psa": {"lower": LIMIT}},
    random_seed=1,
)
print(cohort)

readings = cohort.readings("psa")
halved = cohort.with_column(
    "measurements", "psa", np.where(readings.censored, LIMIT / 2, readings.lower)
)
print("\nThe audit of the cohort with half the limit:", jm.audit(halved), sep="\n")

recurrence = jm.Event("value(psa)", jm.Exponential())
twice = dataclasses.replace(model, events={**model.events, "recurrence": recurrence}, endpoints={})
try:
    twice.fit(cohort)
except jm.ModelError as refusal:
    print("\nThe guard:", refusal, sep="\n")
# Only to show the damage: the declaration that lifts the guard is false here.
recurrence = dataclasses.replace(recurrence, distinct=True)
twice = dataclasses.replace(twice, events={**model.events, "recurrence": recurrence})

fits = {
    "correct": model.fit(cohort, random_seed=1),
    "half the limit": model.fit(halved, random_seed=1),
    "counted twice": twice.fit(cohort, random_seed=1),
}
summaries = {name: jm.summary(idata) for name, idata in fits.items()}
means = pd.DataFrame({name: table["mean"] for name, table in summaries.items()})
means.insert(0, "truth", pd.Series(truth))
print("\nPosterior means:", means.round(2).to_string(), sep="\n")
ratios = jm.hazard_ratios(fits["counted twice"])
print("\nHazard ratios when recurrence is counted twice:", ratios.round(2), sep="\n")

panels = {
    ("psa", "Intercept"): "log PSA at surgery",
    ("psa", "time"): "Yearly rise of log PSA",
    ("psa", "sigma"): "Residual SD",
    ("random", "sd[psa:Intercept]"): "SD of the level",
    ("death", "value(psa)"): "Log hazard ratio of death",
    ("recurrence", "value(psa)"): "Log hazard ratio of recurrence",
}
figure, axes = plt.subplots(2, 3, figsize=(10, 4.5), sharey=True, layout="constrained")
for ax, (key, title) in zip(axes.flat, panels.items(), strict=True):
    if key in truth:
        ax.axvline(truth[key], color="black", linestyle="--", linewidth=1)
    else:
        ax.text(0.5, 0.65, "No such hazard exists", ha="center", transform=ax.transAxes)
    for k, table in enumerate(summaries.values()):
        if key in table.index:
            ax.plot(table.loc[key, ["lower", "upper"]], [k, k], color=f"C{k}")
            ax.plot(table.loc[key, "mean"], k, "o", color=f"C{k}")
    ax.set(
        title=title, yticks=range(len(fits)), yticklabels=list(fits), ylim=(len(fits) - 0.5, -0.5)
    )
figure.suptitle("Posterior means and 95% intervals; the dashed line is the truth")
OUTPUT.mkdir(exist_ok=True)
figure.savefig(OUTPUT / "psa_recurrence.png", dpi=150)
print(f"\nSaved {OUTPUT / 'psa_recurrence.png'}")
