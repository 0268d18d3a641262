"""Small fits whose every number is chosen, so that answers can be worked out by hand."""

import numpy as np
import pandas as pd
import xarray as xr

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws

SUBJECTS = pd.DataFrame(
    {
        "id": ["a", "b", "c", "d"],
        "time": [10.0, 6.0, 4.0, 8.0],
        "status": ["censored", "death", "death", "censored"],
        "age": [40.0, 50.0, 60.0, 70.0],
        "arm": ["new", "old", "old", "old"],
        "centre": [1, 2, 7, 7],
    }
)
VISITS = pd.DataFrame(
    {
        "id": list("aaabbccd"),
        "time": [0.0, 1, 2, 0, 3, 0, 2, 0],
        "y": [1.0, 2, 3, 0, 1, 2, 2, 1],
        "sign": [0, 1, 1, 0, 0, 1, 0, 1],
        "dose": [1.0, 2, 2, 1, 3, 4, 1, 2],
    }
)
VALUES = {
    ("y", "Intercept"): 1.0,
    ("y", "time"): 0.5,
    ("y", "age"): 0.02,
    ("y", "sigma"): 0.3,
    ("death", "arm[T.old]"): -0.7,
    ("death", "value(y)"): 0.4,
    ("death", "log_rate"): -4.0,
    ("random", "covariance"): [[1.0, 0.1], [0.1, 0.25]],
}


def cohort(subjects=SUBJECTS, visits=VISITS, **options):
    return jm.Cohort(subjects, visits, **{"unit": "years"} | options)


def linear_fit(data=None):
    """y = 1 + t / 2 + age / 50, with the log hazard -4 - 0.7 old + 0.4 y."""
    model = jm.JointModel(
        {"y": jm.Marker("y ~ time + age", random="time")},
        {"death": jm.Event("arm + value(y)", jm.Exponential())},
    )
    return model.at(VALUES, cohort() if data is None else data)


def with_draws(fit, changes, subjects=None, chains=1):
    """The fit, repeated once per value in ``changes``, with draws per subject if given."""
    design, count = design_of(fit), len(next(iter(changes.values())))
    vectors = np.tile(parameter_draws(fit)[0], (count, 1))
    for key, values in changes.items():
        vectors[:, design.layout.position[key]] = values
    groups = {} if subjects is None else {"subject_draws": subjects}
    return make_fit(design, vectors.reshape(chains, count // chains, -1), groups)


def effects_of(fit, effects, draws):
    """The group of draws per subject, from effects shaped (draws, subjects, effects)."""
    names = [effect.name for effect in design_of(fit).effects]
    return xr.Dataset(
        {"random_effects": (("chain", "draw", "subject", "effect"), np.asarray(effects)[None])},
        {"chain": [0], "draw": draws, "subject": SUBJECTS["id"].tolist(), "effect": names},
    )


EFFECTS = np.random.default_rng(1).normal(size=(3, 4, 2))
INTERCEPTS = np.arange(6.0)


def thinned_fit():
    """Six draws of the intercept, with random effects kept at every second one."""
    fit = linear_fit()
    return with_draws(fit, {("y", "Intercept"): INTERCEPTS}, effects_of(fit, EFFECTS, [0, 2, 4]))
