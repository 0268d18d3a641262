"""The cohort behind format1_by_age.nc, and the questions whose answers format1_by_age.json holds.

Release 0.1.0 wrote both files.
"""

import numpy as np
import pandas as pd

import mcicjm as jm


def cohort():
    subject = np.arange(12)
    entry = 60 + 1.5 * subject
    subjects = pd.DataFrame(
        {
            "id": subject,
            "entry": entry,
            "time": entry + 3 + subject % 4,
            "status": np.where(subject % 3, "censored", "death"),
            "x": np.where(subject % 5, np.sin(subject), np.nan),
        }
    )
    visits = pd.DataFrame({"id": subject.repeat(3), "time": (entry[:, None] + [0, 1, 2]).ravel()})
    visits = visits.assign(y=np.cos(visits.id) + visits.time / 100, z=np.sin(visits.time))
    exams = pd.DataFrame({"id": subject, "time": entry + 2, "positive": False})
    return jm.Cohort(subjects, visits, exams, entry_time="entry")


def answers(fit):
    patients = cohort().select([4, 5])
    found = {
        "summary": jm.summary(fit, baseline=True)["mean"],
        "risk": jm.predict_risk(fit, patients, horizons=[1, 4]).risk,
        "marker": jm.predict_marker(fit, patients, horizons=2).value,
        "incidence": jm.cumulative_incidence(fit, {"x": 1}, [30, 70]).risk,
        "hazard": jm.baseline_hazard(fit, {}, [10, 70], cumulative=True).cumulative_hazard,
        "trajectory": jm.mean_trajectory(fit).value[::25],
        "score": jm.held_out_score(fit, cohort()).elpd_i,
        "simulated": jm.simulate(
            fit, cohort(), visits=[80], exams=[80], censoring=80, random_seed=1
        ).truth.clip(upper=99),
    }
    return {name: np.ravel(values).tolist() for name, values in found.items()}
