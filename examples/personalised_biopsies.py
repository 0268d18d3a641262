"""When should this man have his next biopsy?

Fits a surveillance cohort, then follows a new patient: his risk as PSA values and negative
biopsies come in, and the schedule that best trades biopsies against a late diagnosis.
"""

from pathlib import Path

import pandas as pd

import mcicjm as jm

cohort, _ = jm.datasets.simulate_surveillance(500, sensitivity=0.75, random_seed=1)
idata = jm.datasets.surveillance_model(sensitivity=0.75).fit(cohort, random_seed=1)

log2_psa = [2.3, 2.2, 2.4, 2.3, 2.4, 2.3, 2.5, 2.4, 2.6, 2.6, 2.8, 2.9, 3.0]
patient = jm.Cohort(
    subjects=pd.DataFrame({"id": ["A"], "age_c": 3.0, "log_psad": -2.3}),
    measurements=pd.DataFrame(
        {"id": "A", "time": [visit / 4 for visit in range(13)], "log2_psa": log2_psa}
    ),
    exams=pd.DataFrame({"id": "A", "time": [1, 2], "positive": False}),
    unit="years",
)

print("The chance that he has already progressed, despite two negative biopsies:")
print(jm.undetected_risk(idata, patient)[["time", "risk", "lower", "upper"]].round(3))

print("\nThe chance that each event comes first:")
risks = jm.predict_risk(idata, patient, times=[5, 8])
print(risks[["event", "time", "risk", "lower", "upper"]].round(3))

print("\nSchedules to year 9, with a year or more between biopsies:")
schedules = jm.exam_frontier(idata, patient, until=9, min_gap=1)
columns = ["schedule", "times", "expected_exams", "delay", "undetected", "best"]
print(schedules[columns].round(2).to_string(index=False))
best = schedules[schedules["best"]].iloc[0]

output = Path("output")
output.mkdir(exist_ok=True)
panels = jm.plots.patient(idata, patient, landmark=[1, 2, 3], until=9)
panels[0].figure.savefig(output / "patient_updates.png", dpi=120)
ax = jm.plots.patient(idata, patient, until=9, exams=best["times"])
ax.figure.savefig(output / "patient_plan.png", dpi=120)
jm.plots.frontier(schedules).figure.savefig(output / "patient_frontier.png", dpi=120)
print(f"\nPlots are in {output.resolve()}")
