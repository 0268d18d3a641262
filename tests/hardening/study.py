"""A small surveillance study, a model of it, and a fit whose draws are made up."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.fits import design_of, make_fit, parameter_draws
from mcicjm.fits.format import EFFECTS, SUBJECTS, id_coordinate
from mcicjm.fits.totals import cohort_totals

N = 12
RULE = jm.Threshold("psa", 4.0, dating="first")
SENSITIVITY = jm.Prior("Uniform", lower=0.5, upper=0.9)
DATES = {
    "origin": "diagnosis",
    "events": {"treatment": "treated"},
    "last_seen": "date",
    "hidden": "progression",
}


def tables(seed=0):
    """Subjects, measurements and exams in years, on whole days. Id 3 ends in treatment."""
    rng, ids = np.random.default_rng(seed), np.arange(1, N + 1)
    days = 12 * rng.integers(90, 180, N)
    days[0] = 12 * 190
    subjects = pd.DataFrame(
        {
            "id": ids,
            "time": days / 365.25,
            "status": np.resize(["censored", "progression", "treatment"], N),
            "age": rng.normal(62, 7, N).round(1),
            "sex": np.resize(["f", "m"], N),
        }
    )
    who = np.repeat(np.arange(N), 4)
    time = days[who] * np.tile(np.arange(4), N) / 4 / 365.25
    psa = np.exp(rng.normal(1, 0.4, N)[who] + 0.05 * time + rng.normal(0, 0.3, len(who)))
    measurements = pd.DataFrame({"id": ids[who], "time": time, "psa": psa.round(3)})
    exams = pd.DataFrame(
        {
            "id": np.tile(ids, 2),
            "time": np.r_[days / 3, days] / 365.25,
            "positive": np.r_[np.zeros(N, bool), subjects["status"] == "progression"],
        }
    )
    return subjects, measurements, exams


def model(per_year=1.0, baseline=None, hazard=None, **exam):
    hazard = hazard or f"sex + value(psa) + change(psa, {per_year})"
    return jm.JointModel(
        {"psa": jm.Marker("log(psa) ~ time + center(age)", random="time")},
        {
            "progression": jm.HiddenEvent(
                hazard, baseline or jm.Weibull(), **{"sensitivity": SENSITIVITY} | exam
            ),
            "treatment": jm.Event("age + value(psa)", jm.Exponential()),
        },
    )


def values(per_year=1.0):
    """The same process, whatever the unit of time."""
    return {
        ("psa", "Intercept"): 1.0,
        ("psa", "time"): 0.05 / per_year,
        ("psa", "center(age)"): 0.01,
        ("psa", "sigma"): 0.3,
        ("progression", "sex[T.m]"): 0.3,
        ("progression", "value(psa)"): 0.5,
        ("progression", f"change(psa, {per_year})"): 1.0,
        ("progression", "log_rate"): -2.8 - 1.2 * np.log(per_year),
        ("progression", "shape"): 1.2,
        ("progression", "sensitivity"): 0.7,
        ("treatment", "age"): 0.01,
        ("treatment", "value(psa)"): 0.4,
        ("treatment", "log_rate"): -3.5 - np.log(per_year),
        ("random", "covariance"): np.array([[0.16, 0.005], [0.005, 0.01]])
        / np.outer([1, per_year], [1, per_year]),
    }


def made_up_fit(cohort, draws=100):
    """All that a sampler would return, with draws scattered closely around ``values()``."""
    one, rng = model().at(values(), cohort), np.random.default_rng(1)
    design, vectors = design_of(one), np.tile(parameter_draws(one), (1, draws, 1))
    vectors[..., 2:] *= rng.normal(1, 0.01, vectors[..., 2:].shape)
    names = [effect.name for effect in design.effects]
    effects = rng.normal(0, 0.1, (1, draws, len(cohort), len(names)))
    by_subject = xr.Dataset(
        {EFFECTS: (("chain", "draw", "subject", "effect"), effects)},
        {"chain": [0], "draw": range(draws), "subject": id_coordinate(cohort.ids), "effect": names},
    )
    totals = cohort_totals(*Design.learn(model(), cohort))
    return make_fit(design, vectors, {SUBJECTS: by_subject}, totals=totals)


def changed(table, column, value, id=3):
    """The table with one subject's cells of a column replaced."""
    return table.assign(**{column: table[column].astype(object).mask(table["id"] == id, value)})


def dated(tables):
    """The same tables with calendar dates, for ``Cohort.from_dates(..., **DATES)``."""

    def origin(table):
        return pd.Timestamp("2010-01-01") + pd.to_timedelta(40 * table["id"], unit="D")

    def with_date(table):
        days = pd.to_timedelta((table["time"] * 365.25).round(), unit="D")
        return table.drop(columns="time").assign(date=origin(table) + days)

    subjects, measurements, exams = map(with_date, tables)
    treated = subjects["date"].where(subjects.pop("status") == "treatment")
    return subjects.assign(diagnosis=origin(subjects), treated=treated), measurements, exams


@dataclass(frozen=True)
class Case:
    """What a public function may be given.

    ``year`` is a year in the cohort's unit, and ``loo`` what ``jm.loo`` gave for the fit.
    """

    cohort: jm.Cohort
    fit: xr.DataTree
    model: jm.JointModel
    year: float = 1.0
    loo: object = None

    def one(self):
        """The cohort of the third subject. What has no such subject is passed on."""
        has_one = isinstance(self.cohort, jm.Cohort) and len(self.cohort)
        return self.cohort.take(2) if has_one else self.cohort
