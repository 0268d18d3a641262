"""Cohorts in which some subjects' levels shift halfway through a dozen Student-t readings."""

import numpy as np
import pandas as pd

import mcicjm as jm

READINGS = 12


def shifted_tables(size, moved, seed=3, late=False):
    """The first ``moved`` subjects shift by 2.5. If ``late``, most enter after time 0."""
    rng = np.random.default_rng(seed)
    level = rng.normal(0, 1, 3 * size)
    end = rng.exponential(np.exp(2 - 0.8 * level))
    entry = rng.uniform(-0.5, 3, 3 * size).clip(0) * late
    level, end, entry = (values[end > entry][:size] for values in (level, end, entry))
    status, end = np.where(end < 6, "e", "censored"), np.minimum(end, 6)
    y = level[:, None] + 0.15 * rng.standard_t(3, (size, READINGS))
    y[:moved, READINGS // 2 :] += 2.5
    times = np.linspace(entry, end, READINGS, endpoint=False).T
    subjects = pd.DataFrame({"id": range(size), "time": end, "status": status})
    visits = {"id": np.repeat(range(size), READINGS), "time": times.ravel(), "y": y.ravel()}
    return subjects.assign(entry=entry) if late else subjects, pd.DataFrame(visits)


def cohort_of(subjects, visits):
    return jm.Cohort(subjects, visits, entry_time="entry" if "entry" in subjects else None)


def level_model(marker="1", hazard="value(y)", **options):
    markers = {"y": jm.Marker(f"y ~ {marker}", family=jm.StudentT(df=3))}
    return jm.JointModel(markers, {"e": jm.Event(hazard, jm.Exponential())}, **options)
