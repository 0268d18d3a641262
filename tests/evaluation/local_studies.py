"""Cohorts with one marker and one event, exact or hidden, made without the library's simulator."""

import numpy as np
import pandas as pd

import mcicjm as jm
from mcicjm.fits import design_of, make_fit, parameter_draws

RATE, LINK, EFFECT, SIGMA, SDS = 0.05, 0.7, 0.5, 0.4, np.array([0.8, 0.15])
LEVEL, TREND, SENSITIVITY = 1.0, 0.1, 0.75
GRID = np.linspace(0, 8, 401)


def model(hidden=False, baseline=None, formula="x + value(y)", **options):
    baseline = baseline or jm.Exponential()
    event = jm.Event(formula, baseline)
    if hidden:
        event = jm.HiddenEvent(formula, baseline, sensitivity=SENSITIVITY)
    return jm.JointModel({"y": jm.Marker("y ~ time", "time")}, {"ill": event}, **options)


def values(**changes):
    return {
        ("y", "Intercept"): LEVEL,
        ("y", "time"): TREND,
        ("y", "sigma"): SIGMA,
        ("random", "covariance"): np.diag(SDS**2),
        ("ill", "log_rate"): np.log(RATE),
        ("ill", "x"): EFFECT,
        ("ill", "value(y)"): LINK,
    } | {("ill", term): value for term, value in changes.items()}


def truth(cohort, hidden=False):
    return model(hidden).at(values(), cohort)


def scattered(fit, sds, draws, seed=0):
    """A made-up posterior: independent normal errors on some parameters of a fit of one draw."""
    design, rng = design_of(fit), np.random.default_rng(seed)
    vectors = np.tile(parameter_draws(fit), (1, draws, 1))
    for key, sd in sds.items():
        vectors[0, :, design.layout.position[key]] += rng.normal(0, sd, draws)
    return make_fit(design, vectors)


def cohort(n, seed, hidden=False, extra=None, shift=0.0, sensitivity=SENSITIVITY, late=False):
    """``extra(time, x, marker, arm)`` adds to the log hazard, and ``shift`` to the readings.

    With ``late``, subjects enter at up to year 4, and only if they have had no event by then.
    """
    rng = np.random.default_rng(seed)
    x, effects, arm = rng.normal(size=(n, 1)), rng.normal(0, SDS, (n, 2)), rng.integers(3, size=n)
    marker = LEVEL + effects[:, :1] + (TREND + effects[:, 1:]) * GRID
    log_hazard = np.log(RATE) + EFFECT * x + LINK * marker
    hazard = np.exp(log_hazard + (extra(GRID, x, marker, arm[:, None]) if extra else 0))
    total = np.c_[np.zeros(n), ((hazard[:, 1:] + hazard[:, :-1]) * GRID[1] / 2).cumsum(axis=1)]
    marks = rng.exponential(size=n)
    onset = np.array(
        [np.interp(m, own, GRID, right=99) for m, own in zip(marks, total, strict=True)]
    )
    entry = rng.uniform(0, 4, n) * (np.arange(n) > 0) * late
    end, exams = rng.uniform(4.1, 8, n), None
    if hidden:
        times = np.arange(1.0, 8) + rng.uniform(-0.2, 0.2, (n, 7))
        found = (times > onset[:, None]) & (rng.random((n, 7)) < sensitivity)
        onset = np.where(found, times, 99).min(axis=1)
        who, k = np.nonzero(times <= np.minimum(onset, end)[:, None])
        exams = pd.DataFrame({"id": who, "time": times[who, k], "positive": found[who, k]})
    time, status = np.minimum(onset, end), np.where(onset <= end, "ill", "censored")
    subjects = {"id": range(n), "time": time, "status": status, "x": x[:, 0], "entry": entry}
    subjects = pd.DataFrame(subjects | {"arm": np.array(list("abc"))[arm]})[time > entry]
    who, k = np.nonzero(entry[:, None] + np.arange(8) < time[:, None])
    when = entry[who] + k
    y = (
        LEVEL
        + effects[who, 0]
        + (TREND + effects[who, 1]) * when
        + rng.normal(shift, SIGMA, len(k))
    )
    visits = pd.DataFrame({"id": who, "time": when, "y": y})
    return jm.Cohort(subjects, visits, exams, entry_time="entry" if late else None, unit="years")


def doubled(*_):
    return np.log(2)
