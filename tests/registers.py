"""Cohorts that a clinic loses, and whose deaths come from a register. Made without the library."""

import numpy as np
import pandas as pd

import mcicjm as jm

START, YEARS = pd.Timestamp("2005-01-01"), 10
EVENTS = {"treatment": "treated", "death": "died"}


def date(years):
    return START + pd.to_timedelta(np.round(np.asarray(years, float) * 365.25), "D")


def tables(n, seed, death=0.04, treatment=0.1, lost=(0.03, 0.15)):
    """The subjects. x affects only how soon the clinic loses them.

    Visits are half-yearly, and a treatment is learnt of at the next one.
    """
    rng = np.random.default_rng(seed)
    x = rng.integers(2, size=n)
    rates = {"death": death, "treatment": treatment, "lost": np.take(lost, x)}
    true = pd.DataFrame({name: rng.exponential(1 / rate, n) for name, rate in rates.items()})
    last = np.floor(2 * np.minimum(true[["death", "lost"]].min(axis=1), YEARS)) / 2
    subjects = pd.DataFrame({"id": range(n), "x": x, "start": START, "last_visit": date(last)})
    subjects["died"] = date(true["death"].where(true["death"] <= YEARS))
    subjects["treated"] = date(true["treatment"].where(true["treatment"] <= last))
    return subjects


def cohort(subjects, *rows, **options):
    defaults = {"events": EVENTS, "last_seen": "last_visit", "closing": {"death": date(YEARS)}}
    return jm.Cohort.from_dates(subjects, *rows, origin="start", **defaults | options)
