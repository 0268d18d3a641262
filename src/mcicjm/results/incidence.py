"""How often each event was seen, with no model."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data import CENSORED, Cohort
from mcicjm.design.model import require_cohort
from mcicjm.errors import DataError
from mcicjm.results.curves import read_times


def at_risk(cohort: Cohort, times: np.ndarray, event: str | None = None) -> np.ndarray:
    """How many were followed, or watched for an event, just before each time.

    The start of the clock counts those who entered then.
    """
    entry, exit = cohort.entry_time, cohort.exit_time
    end = exit if event is None else cohort.watched_until(event)
    at_once = (entry == entry.min()) | (entry == exit)
    entry, end = cohort.pauses.at_risk(np.where(at_once, np.nextafter(entry, -np.inf), entry), end)
    return np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(end), times)


def observed_incidence(cohort: Cohort, times: ArrayLike | None = None) -> pd.DataFrame:
    """The Aalen-Johansen estimate of each event's cumulative incidence.

    It allows for censoring, delayed entry and the other events. A hidden event counts when it was
    detected, so its curve lies below that of onset. Each event's hazard comes from the subjects
    who were still watched for it.

    Parameters
    ----------
    cohort
        A cohort with a status.
    times
        By default, the earliest entry and every time at which some follow-up ended.

    Returns
    -------
    pandas.DataFrame
        The columns event, time, risk and at_risk. The risk is empty once any of the events is no
        longer watched for in anybody.
    """
    require_cohort(cohort)
    if cohort.status is None or (cohort.status == CENSORED).all():
        raise DataError("The cohort has no events. Give each subject's status in subjects.")
    ends, end = np.unique(cohort.exit_time, return_inverse=True)
    grid = np.union1d(ends, cohort.entry_time.min()) if times is None else read_times(times)
    events = sorted(set(cohort.status) - {CENSORED})
    counts = np.array([np.bincount(end, cohort.status == event) for event in events])
    hazards = counts / np.maximum([at_risk(cohort, ends, event) for event in events], 1)
    # Tied events with risk sets of different sizes could take more than all who are left.
    hazards /= np.maximum(hazards.sum(axis=0), 1)
    event_free = np.r_[1.0, np.cumprod(1 - hazards.sum(axis=0))[:-1]]
    steps = np.pad((event_free * hazards).cumsum(axis=1), [(0, 0), (1, 0)])
    last = min(cohort.watched_until(event).max() for event in events)
    incidence = np.where(grid > last, np.nan, steps[:, np.searchsorted(ends, grid, "right")])
    return pd.DataFrame(
        {
            "event": np.repeat(events, len(grid)),
            "time": np.tile(grid, len(events)),
            "risk": incidence.ravel(),
            "at_risk": np.concatenate([at_risk(cohort, grid, event) for event in events]),
        }
    )
