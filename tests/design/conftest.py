import numpy as np
import pandas as pd
import pytest

import mcicjm as jm


@pytest.fixture
def tables():
    """Subjects, measurements and exams of a small surveillance study."""
    rng, n = np.random.default_rng(5), 60
    end = rng.uniform(1.5, 8, n)
    subjects = pd.DataFrame(
        {
            "id": np.arange(1, n + 1),
            "time": end,
            "status": np.resize(["censored", "progression", "treatment"], n),
            "age": rng.normal(62, 7, n),
            "year": rng.integers(2005, 2015, n),
            "sex": rng.choice(["f", "m"], n),
            "centre": rng.choice(["a", "b", "c"], n),
            "grade": rng.integers(1, 4, n),
        }
    )
    who = np.repeat(np.arange(n), 6)
    time = end[who] * np.tile(np.arange(6), n) / 6
    psa = np.exp(rng.normal(1, 0.5, n)[who] + 0.1 * time + rng.normal(0, 0.2, len(who)))
    measurements = pd.DataFrame(
        {"id": who + 1, "time": time, "psa": psa, "alk.phos": rng.normal(90, 9, len(who))}
    )
    exams = pd.DataFrame(
        {
            "id": np.tile(subjects["id"], 2),
            "time": np.r_[end / 2, end],
            "positive": np.r_[np.zeros(n, bool), subjects["status"] == "progression"],
        }
    )
    return subjects, measurements, exams


@pytest.fixture
def cohort(tables):
    return jm.Cohort(*tables, unit="years")


@pytest.fixture
def model_of():
    def make(marker="log(psa) ~ time + age", hazard="age + value(psa)", random="time", **options):
        exam = {"sensitivity": 0.75} | options.pop("exam", {})
        baseline = options.pop("baseline", jm.PSpline(df=5))
        events = {
            "progression": jm.HiddenEvent(hazard, baseline, **exam),
            "treatment": jm.Event(hazard, baseline),
        }
        return jm.JointModel({"psa": jm.Marker(marker, random=random)}, events, **options)

    return make
