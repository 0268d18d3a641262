"""Simulated cohorts with endpoints derived from a marker, and with distinct ones. NumPy only."""

import numpy as np
import pandas as pd

import mcicjm as jm


def first_run(times, values, rule):
    """The positions of the first and last reading of the first run, by a plain loop."""
    run = []
    for k, (time, value) in enumerate(zip(times, values, strict=True)):
        if np.isnan(value) or time < 0:
            continue
        if not (value >= rule.threshold if rule.direction == "above" else value <= rule.threshold):
            run = []
            continue
        too_late = run and rule.window and time - times[run[-1]] > rule.window + 1e-9
        run = [k] if too_late else [*run, k]
        if len(run) == rule.consecutive:
            return run[0], run[-1]
    return None


def followed(rng, n, *, noise=0.3, missed=0.1, jitter=0.03, link=0.0, at_visits=False, digits=3):
    """Tables of a rising log-linear marker, with deaths whose log hazard is ``link`` times it."""
    level, slope = rng.normal(-3, 0.7, n), rng.normal(0.25, 0.35, n)
    grid = np.arange(0, 8, 0.01)
    hazard = 0.05 * np.exp(link * (level[:, None] + slope[:, None] * grid + 2))
    death = (hazard.cumsum(axis=1) * 0.01 < rng.exponential(size=(n, 1))).sum(axis=1) * 0.01 + 0.01
    times = np.arange(0, 8.1, 0.5) + rng.normal(0, jitter, (n, 17)) * (np.arange(17) > 0)
    if at_visits:
        death = np.where(times >= death[:, None], times, 9).min(axis=1)
    end = np.minimum(death, rng.uniform(2, 7.5, n))
    psa = np.exp(level[:, None] + slope[:, None] * times + rng.normal(0, noise, times.shape))
    psa = np.maximum(psa.round(digits), 10.0**-digits)
    psa[(rng.random(psa.shape) < missed) & (times != end[:, None]) & (times > 0)] = np.nan
    who, visit = np.nonzero(times <= end[:, None])
    status = np.where(death == end, "death", "censored")
    return (
        pd.DataFrame({"id": range(n), "time": end, "status": status}),
        pd.DataFrame({"id": who, "time": times[who, visit], "psa": psa[who, visit]}),
    )


def derived_by_hand(subjects, visits, rule):
    """The cohort that an analyst would hand over, which does not say how it was made."""
    subjects, exams = subjects.copy(), []
    end, status = subjects["time"].to_numpy(copy=True), subjects["status"].to_numpy(object, True)
    for id, own in visits.dropna().groupby("id"):
        times = own["time"].to_numpy()
        if run := first_run(times, own["psa"].to_numpy(), rule):
            end[id], status[id] = times[run[rule.dating == "confirmation"]], "recurrence"
            exams += [(id, times[run[0] - 1], False)] * (run[0] > 0) + [(id, end[id], True)]
        else:
            exams.append((id, times[-1], False))
    exams = pd.DataFrame(exams, columns=["id", "time", "positive"])
    return jm.Cohort(
        subjects.assign(time=end, status=status),
        visits[visits["time"] <= end[visits["id"]]],
        exams if rule.dating == "interval" else None,
    )


def with_hazard(rule=None, **options):
    """A model that gives every status a hazard."""
    events = {"death": jm.Event("value(psa)", jm.Exponential())}
    if rule is not None and rule.dating == "interval":
        events["recurrence"] = jm.HiddenEvent(
            "value(psa)", jm.Exponential(), sensitivity=1, prevalence=0.01, **options
        )
    elif rule is not None:
        events["recurrence"] = jm.Event("value(psa)", jm.Exponential(), **options)
    return jm.JointModel({"psa": jm.Marker("log(psa) ~ time", random="time")}, events)
