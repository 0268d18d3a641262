"""Simulated cohorts with endpoints derived from a marker, and with distinct ones."""

import warnings

import numpy as np
import pandas as pd

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.design.endpoints import guard


def level_at(k, times, values, rule):
    """What reading ``k`` of a subject who entered at 0 must reach. NaN if it is the baseline."""
    if not (rule.plus or rule.times):
        return rule.threshold
    earlier = [(t, y) for t, y in zip(times[:k], values[:k], strict=True) if not np.isnan(y)]
    since = [y for t, y in earlier if t <= 0][-1:] + [y for t, y in earlier if t > 0]
    if not since:
        return np.nan
    reference = {"baseline": since[0], "nadir": min(since), "peak": max(since)}
    if rule.plus:
        return reference[rule.plus] + rule.threshold
    return reference[rule.times] * rule.threshold


def first_run(times, values, rule):
    """The positions of the first and last reading of the first run, by a plain loop."""
    run, sign = [], 1 if rule.direction == "above" else -1
    for k, (time, value) in enumerate(zip(times, values, strict=True)):
        if np.isnan(value) or time < 0:
            continue
        if not sign * value >= sign * level_at(k, times, values, rule) - 1e-12:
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


DAY = 1 / 365.25
#: How an analyst made the event, and the verdicts that the guard may reach.
DERIVATIONS = {
    "two readings of 4": {"refused"},
    "nadir + 2": {"refused"},
    "doubling from baseline": {"refused"},
    "40% fall from baseline": {"refused"},
    "rule or another cause": {"refused"},
    "7 days later": {"refused"},
    "0 to 30 days later": {"refused"},
    "1 day earlier": {"refused"},
    "start of the month": {"refused"},
    "midpoint": {"warned"},
    "by sex": {"refused"},
    "by a sex that is not recorded": {"warned", "refused"},
    "a strong hazard": {"silent"},
}


def quarterly(derivation, seed, n=300):
    """A cohort with the event "ev", made in one of the DERIVATIONS from quarterly readings of y."""
    rng, who = np.random.default_rng(seed), np.arange(n)
    time = np.arange(0, 8.01, 0.25) + np.c_[np.zeros(n), rng.uniform(-0.04, 0.04, (n, 32))]
    level, slope = rng.normal(0, 0.7, (n, 1)), rng.normal(0.1, 0.2, (n, 1))
    y = np.exp(level + slope * time + rng.normal(0, 0.2, time.shape))

    def first(qualifies):
        return np.where(qualifies, time, np.inf).min(axis=1)

    def strong_hazard():
        with np.errstate(invalid="ignore"):
            wait = np.log1p(3 * slope * rng.exponential(size=(n, 1)) / np.exp(3 * level - 5))
        return np.nan_to_num(wait / (3 * slope), nan=np.inf)[:, 0]

    two = first(np.c_[np.zeros(n, bool), (y[:, 1:] >= 4) & (y[:, :-1] >= 4)])
    by_sex = first(y >= np.where(who % 2, 4, 3)[:, None])
    event = {
        "two readings of 4": two,
        "nadir + 2": first(y >= np.minimum.accumulate(y, axis=1) + 2),
        "doubling from baseline": first(y >= 2 * y[:, :1]),
        "40% fall from baseline": first(y <= 0.6 * y[:, :1]),
        "rule or another cause": np.minimum(two, rng.exponential(100, n)),
        "7 days later": two + 7 * DAY,
        "0 to 30 days later": two + rng.uniform(0, 30, n) * DAY,
        "1 day earlier": two - DAY,
        "start of the month": np.floor(two * 12) / 12,
        "midpoint": first(y >= 4) - 0.125,
        "by sex": by_sex,
        "by a sex that is not recorded": by_sex,
        "a strong hazard": strong_hazard(),
    }[derivation].clip(DAY)
    end = np.minimum(event, rng.uniform(4, 8, n))
    status, kept = np.where(event == end, "ev", "censored"), time <= end[:, None]
    sex = {"sex": np.where(who % 2, "m", "f")} if derivation == "by sex" else {}
    return jm.Cohort(
        pd.DataFrame({"id": who, "time": end, "status": status, **sex}),
        pd.DataFrame({"id": np.nonzero(kept)[0], "time": time[kept], "y": y[kept]}),
        unit="years",
    )


Y_MODEL = jm.JointModel({"y": jm.Marker("log(y) ~ time", "time")}, {"ev": jm.Event("value(y)")})


def verdict(model, cohort):
    """Whether the guard "refused", "warned" or was "silent", and its words."""
    learnt = Design.learn(model, cohort)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            guard(*learnt)
        except jm.ModelError as error:
            return "refused", str(error)
    return ("warned", str(caught[0].message)) if caught else ("silent", "")
