"""How often each event was seen, with no model."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data import CENSORED, Cohort
from mcicjm.design.model import require_cohort
from mcicjm.errors import DataError
from mcicjm.results.curves import read_times


def at_risk(cohort: Cohort, times: np.ndarray) -> np.ndarray:
    """How many were followed just before each time. Time 0 counts those who entered then."""
    entry, exit = cohort.entry_time, cohort.exit_time
    entry = np.where((entry == 0) | (entry == exit), np.nextafter(entry, -np.inf), entry)
    return np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(exit), times)


def observed_incidence(cohort: Cohort, times: ArrayLike | None = None) -> pd.DataFrame:
    """The Aalen-Johansen estimate of each event's cumulative incidence.

    It allows for censoring, delayed entry and the other events. A hidden event counts when it was
    detected, so its curve lies below that of onset.

    Parameters
    ----------
    cohort
        A cohort with a status.
    times
        By default, 0 and every time at which some follow-up ended.

    Returns
    -------
    pandas.DataFrame
        The columns event, time, risk (empty past the longest follow-up) and at_risk.
    """
    require_cohort(cohort)
    if cohort.status is None or (cohort.status == CENSORED).all():
        raise DataError("The cohort has no events. Give each subject's status in subjects.")
    ends, end = np.unique(cohort.exit_time, return_inverse=True)
    grid = np.union1d(ends, [0.0]) if times is None else read_times(times)
    events = sorted(set(cohort.status) - {CENSORED})
    counts = np.array([np.bincount(end, cohort.status == event) for event in events])
    hazards = counts / at_risk(cohort, ends)
    event_free = np.r_[1.0, np.cumprod(1 - hazards.sum(axis=0))[:-1]]
    steps = np.pad((event_free * hazards).cumsum(axis=1), [(0, 0), (1, 0)])
    incidence = np.where(grid > ends[-1], np.nan, steps[:, np.searchsorted(ends, grid, "right")])
    return pd.DataFrame(
        {
            "event": np.repeat(events, len(grid)),
            "time": np.tile(grid, len(events)),
            "risk": incidence.ravel(),
            "at_risk": np.tile(at_risk(cohort, grid), len(events)),
        }
    )
