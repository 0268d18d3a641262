"""A cohort in which every number is one patient's own, and fits of it with made-up draws."""

import functools

import numpy as np
import pandas as pd
import xarray as xr

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.fits import make_fit
from mcicjm.fits.fingerprints import FINGERPRINT, fingerprints
from mcicjm.fits.format import EFFECTS, SUBJECTS, id_coordinate
from mcicjm.fits.totals import cohort_totals

N = 41  # odd, so that a median is somebody's
MODEL = jm.JointModel(
    {
        "y": jm.Marker("log(y) ~ ns(time, df=2) + center(age)", random="time"),
        "z": jm.Marker("z ~ dose", random="0"),
    },
    {
        "onset": jm.HiddenEvent("ns(age, df=2) + value(y)", jm.PSpline(6), sensitivity=0.8),
        "death": jm.Event("centre + scale(weight) + area(y)", jm.PiecewiseConstant(2)),
    },
)


def tables(seed=0):
    """Staggered entry by age, with an outlier in age, entry and exit, and own assay limits."""
    rng, ids = np.random.default_rng(seed), np.array([f"MRN-77{k:03}" for k in range(N)])
    entry, length = rng.uniform(50, 60, N), rng.uniform(2, 9, N)
    entry[0], length[1] = 44.123456, 21.654321
    subjects = pd.DataFrame(
        {
            "id": ids,
            "entry": entry,
            "time": entry + length,
            "status": np.resize(["censored", "onset", "death"], N),
            "age": np.r_[103.271828, rng.normal(62, 7, N - 1)],
            "weight": rng.normal(80, 12, N),
            "centre": np.resize(["north", "south"], N),
        }
    )
    who = np.arange(N).repeat(3)
    shares = np.tile([0, 0.4, 0.8], N) + rng.uniform(0, 0.1, 3 * N)
    visits = pd.DataFrame({"id": ids[who], "time": entry[who] + length[who] * shares})
    visits = visits.assign(y=rng.lognormal(1, 0.5, 3 * N), dose=rng.uniform(1, 9, 3 * N))
    visits = visits.assign(z=rng.normal(1, 0.5, 3 * N), limit=rng.uniform(1.2, 1.5, 3 * N))
    exams = pd.DataFrame(
        {
            "id": np.tile(ids, 2),
            "time": np.r_[entry + length * rng.uniform(0.3, 0.6, N), entry + length],
            "positive": np.r_[np.zeros(N, bool), subjects["status"] == "onset"],
        }
    )
    return subjects, visits, exams


def cohort(given=None, unit="years"):
    limits = {"y": {"lower": "limit"}}
    return jm.Cohort(*(given or tables()), entry_time="entry", unit=unit, limits=limits)


def fit_of(data, model=MODEL, seed=0, draws=60, every=4):
    """Two chains. A subject's random intercept and the fixed one add up to 1.1 at each draw."""
    design, seen = Design.learn(model, data)
    rng, layout = np.random.default_rng(seed), design.layout
    vectors = rng.normal(0.01, 0.001, (2, draws, len(layout)))
    vectors[..., :2] = 1, 0
    for (_, term), at in layout.position.items():
        vectors[..., at] += {"Intercept": 1.0, "sigma": 0.5}.get(term, -3.0 * ("log_" in term))
    names, kept = [effect.name for effect in design.effects], np.arange(0, draws, every)
    effects = rng.normal(0, 0.001, (2, len(kept), len(seen), len(names)))
    effects[..., 0] = 1.1 - vectors[:, kept, layout.position["y", "Intercept"], None]
    coords = {"chain": [0, 1], "draw": kept, "subject": id_coordinate(seen.ids), "effect": names}
    coords[FINGERPRINT] = "subject", fingerprints(design, seen)
    by_subject = xr.Dataset({EFFECTS: (("chain", "draw", "subject", "effect"), effects)}, coords)
    priors = model.prior_table(data).reset_index().to_numpy().tolist()
    return make_fit(design, vectors, {SUBJECTS: by_subject}, priors, cohort_totals(design, seen))


@functools.cache
def _fit(seed):
    return fit_of(cohort(), seed=seed)


def fit(seed=0):
    return _fit(seed).copy()
