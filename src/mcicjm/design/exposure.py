"""Each event's crude history in a cohort: who was at risk when, and when it happened."""

from __future__ import annotations

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design.frames import Clock
from mcicjm.errors import DataError, first_few
from mcicjm.spec.axes import Exposure

# Times are coarse if two events share theirs more often than this, as on 12 equally common days.
_MOST_TIED, _FEWEST_EVENTS = 1 / 12, 15


def exposure_to(event: str, hidden: bool, cohort: Cohort, clock: Clock) -> Exposure:
    """A hidden event is taken to lie between its first positive exam and the exam before."""
    entry = cohort.entry_time
    if not hidden:
        times = cohort.exit_time[cohort.status == event]
        return Exposure(*clock, entry, cohort.watched_until(event), times, times)
    subject, time = cohort.exam_subject, cohort.exam_time
    found, healthy = np.full(len(cohort), np.inf), entry.copy()
    np.minimum.at(found, subject[cohort.exam_positive], time[cohort.exam_positive])
    before = time < found[subject]
    np.maximum.at(healthy, subject[before], time[before])
    ill = np.isfinite(found)
    exit = np.where(ill, (healthy + found) / 2, healthy)
    return Exposure(*clock, entry, exit, healthy[ill], found[ill])


def refuse_coarse_times(event: str, exposure: Exposure) -> None:
    """Refuse exact times that are mostly ties. A smooth baseline would grow a spike at each."""
    span, events = exposure.end - exposure.start, len(exposure.by)
    rounded = np.round((exposure.by - exposure.start) / span, 7)
    _, first, counts = np.unique(rounded, return_index=True, return_counts=True)
    if events < _FEWEST_EVENTS or counts @ (counts - 1) <= _MOST_TIED * events * (events - 1):
        return
    common = np.argsort(-counts, kind="stable")[:3]
    raise DataError(
        f"The times of {event!r} are heavily tied: {counts[common].sum()} of its {events} events "
        f"are at {first_few(np.sort(exposure.by[first[common]]).round(4).tolist())}, which no "
        "smooth baseline hazard can fit. If they are the visits or periods at which the event was "
        "noted, give each one's interval to Cohort.from_intervals, and fit "
        "HiddenEvent(..., sensitivity=1); for a second such event, draw each time uniformly from "
        "its interval. If they are exact, give the event a baseline that is constant between "
        "cuts of your choice, with PiecewiseConstant([...])."
    )
