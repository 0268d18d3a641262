"""Cohorts as epidemiologists collect them, simulated in plain NumPy, with what is true of them."""

import numpy as np
import pandas as pd

import mcicjm as jm

LINE = {"y": jm.Marker("y ~ time", random="time")}


def death_times(rng, log_hazard, grid):
    """By inversion of a cumulative hazard on a grid. ``log_hazard`` gives a row per subject."""
    spent = np.cumsum(np.exp(log_hazard((grid[1:] + grid[:-1]) / 2)) * np.diff(grid), axis=1)
    levels = rng.standard_exponential(len(spent))
    pairs = zip(levels, spent, strict=True)
    return np.array([np.interp(level, np.r_[0, own], grid, right=np.inf) for level, own in pairs])


def risk_by(times, log_hazard, grid):
    spent = np.cumsum(np.exp(log_hazard((grid[1:] + grid[:-1]) / 2)) * np.diff(grid), axis=1)
    return 1 - np.interp(times, grid[1:], np.exp(-spent).mean(axis=0))


def tables(death, censoring, visits, readings, **columns):
    """Subjects and measurements, from arrays with a row per subject."""
    exit = np.minimum(death, censoring)
    status = np.where(death <= censoring, "death", "censored")
    subjects = pd.DataFrame({"id": range(len(exit)), "time": exit, "status": status, **columns})
    visits = np.broadcast_to(visits, readings.shape)
    seen = visits <= exit[:, None]
    measurements = {"id": np.nonzero(seen)[0], "time": visits[seen], "y": readings[seen]}
    return subjects, pd.DataFrame(measurements)


class LateEntry:
    """Only survivors enter. ``x`` raises the hazard, and has no effect on the marker."""

    model = jm.JointModel(
        {"y": jm.Marker("y ~ time + x", random="time")}, {"death": jm.Event("x + value(y)")}
    )

    def __init__(self, entries, follow_up, middle, slope, rate, ageing):
        self.entries, self.follow_up, self.middle = entries, follow_up, middle
        self.slope, self.rate, self.ageing = slope, rate, ageing
        self.grid = np.linspace(entries[0], entries[1] + follow_up, 301)

    def population(self, rng, x):
        level, slope = rng.normal(size=(2, len(x), 1))

        def marker(time):
            return level + self.slope * (1 + slope) * (time - self.middle)

        def log_hazard(time):
            baseline = np.log(self.rate) + self.ageing * (time - self.middle)
            return baseline + 0.7 * x[:, None] + 0.7 * marker(time)

        return marker, log_hazard

    def tables(self, rng, n=1000):
        x, entry = rng.integers(2, size=3 * n), rng.uniform(*self.entries, 3 * n)
        marker, log_hazard = self.population(rng, x)
        death = death_times(rng, log_hazard, self.grid)
        visits = entry[:, None] + np.arange(4) * self.follow_up / 4
        readings = marker(visits) + rng.normal(0, 0.5, visits.shape)
        own = np.flatnonzero(death > entry)[:n]
        entry = entry[own]
        return tables(
            death[own], entry + self.follow_up, visits[own], readings[own], entry=entry, x=x[own]
        )

    def risk(self, time):
        log_hazard = self.population(np.random.default_rng(0), np.zeros(40_000))[1]
        return risk_by(time, log_hazard, self.grid)


BY_AGE = LateEntry((65, 85), 8, middle=70, slope=0.05, rate=0.012, ageing=0.07)
PREVALENT = LateEntry((0, 6), 5, middle=0, slope=0.2, rate=0.07, ageing=0.0)
SURGERY_GRID = np.r_[np.linspace(0, 0.5, 201), np.linspace(0.52, 15, 300)]


def after_surgery(rng, n):
    """A marker, and a log hazard that falls 60-fold in the first months."""
    level, slope = rng.normal(size=(2, n, 1))

    def marker(time):
        return level + (0.05 + 0.1 * slope) * time

    def log_hazard(time):
        return np.log(1.6 * np.exp(-time / 0.05) + 0.025 * np.exp(0.05 * time)) + 0.5 * marker(time)

    return marker, log_hazard


def surgery_tables(rng, n=1000):
    marker, log_hazard = after_surgery(rng, n)
    visits = np.arange(0, 15, 1.5)
    readings = marker(visits) + rng.normal(0, 0.5, (n, len(visits)))
    death = death_times(rng, log_hazard, SURGERY_GRID)
    return tables(death, rng.uniform(3, 15, n), visits, readings, x=rng.normal(size=n))


def creatinine_tables(rng, n=300):
    """A log hazard ratio of 2.3 per unit, with t errors."""
    level, slope = rng.normal(size=(2, n, 1))

    def marker(time):
        return 1.2 + 0.3 * level + 0.03 * (1 + slope) * time

    death = death_times(
        rng, lambda t: np.log(0.03) + 2.3 * (marker(t) - 1.2), np.linspace(0, 8, 161)
    )
    readings = marker(np.arange(8)) + 0.08 * rng.standard_t(4, (n, 8))
    return tables(death, rng.uniform(3, 8, n), np.arange(8.0), readings, x=rng.normal(size=n))


def height_tables(rng, n=300):
    """Children grow 6 cm a year, and each cm above the mean lowers the log hazard by 0.2."""
    level, slope = rng.normal(size=(2, n, 1))

    def above(time):
        return 4 * level + 0.3 * slope * time

    death = death_times(rng, lambda t: np.log(0.008) - 0.2 * above(t), np.linspace(0, 14, 141))
    visits = np.arange(0.0, 14, 2)
    readings = 85 + 6 * visits + above(visits) + rng.normal(size=(n, len(visits)))
    return tables(death, rng.uniform(8, 14, n), visits, readings, x=rng.normal(size=n))


def confounded_tables(rng, n=700, binary=False):
    """``x`` drives the hazard and goes with the marker, which has no effect. 40% of it is lost."""
    x = 2.0 * rng.integers(2, size=(n, 1)) - 1 if binary else rng.normal(size=(n, 1))
    level, slope = rng.normal(size=(2, n, 1))
    visits = np.arange(8.0)
    readings = 0.7 * x + 0.51**0.5 * level + (0.05 + 0.1 * slope) * visits
    readings += rng.normal(0, 0.3, readings.shape)
    death = rng.standard_exponential(n) / (0.06 * np.exp(0.8 * x[:, 0]))
    known = np.where(rng.random(n) < 0.4, np.nan, x[:, 0])
    return tables(death, rng.uniform(4, 8, n), visits, readings, x=known)
