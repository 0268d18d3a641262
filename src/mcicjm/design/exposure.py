"""Each event's crude history in a cohort: who was at risk when, and when it happened."""

from __future__ import annotations

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design.frames import Clock
from mcicjm.errors import DataError, first_few
from mcicjm.spec.axes import Exposure

# Events come in waves if so few bursts, each of so many or more, hold this share of them.
_MOST_WAVES, _LEAST_BURST, _SHARE = 6, 4, 3 / 4
_FEWEST_EVENTS = 15


def exposure_to(event: str, hidden: bool, cohort: Cohort, clock: Clock) -> Exposure:
    """A hidden event is taken to lie between its first positive exam and the exam before."""
    entry = cohort.entry_time
    if not hidden:
        times = cohort.exit_time[cohort.status == event]
        at_risk = cohort.pauses.at_risk(entry, cohort.watched_until(event))
        return Exposure(*clock, *at_risk, times, times)
    subject, time = cohort.exam_subject, cohort.exam_time
    found, healthy = np.full(len(cohort), np.inf), entry.copy()
    np.minimum.at(found, subject[cohort.exam_positive], time[cohort.exam_positive])
    before = time < found[subject]
    np.maximum.at(healthy, subject[before], time[before])
    # One that is found at entry is prevalent, and says nothing of the hazard.
    ill = np.isfinite(found) & (found > entry)
    exit = np.where(ill, (healthy + found) / 2, healthy)
    return Exposure(*clock, *cohort.pauses.at_risk(entry, exit), healthy[ill], found[ill])


def refuse_waves(event: str, exposure: Exposure) -> None:
    """Refuse exact times that come in a few bursts. A smooth baseline would grow a spike at each.

    A burst follows a stretch of time at risk with no event, and is at most a quarter as long.
    """
    times = np.sort(exposure.by)
    spent = exposure.time_at_risk(times)
    gaps = np.diff(spent, prepend=0)
    ends = np.searchsorted(spent, spent + gaps / 4, "right")
    sizes, bursts = (ends - np.arange(len(times))) * (gaps > 0), list[int]()
    for first in np.flatnonzero(sizes >= _LEAST_BURST):
        if not bursts or first >= ends[bursts[-1]]:
            bursts.append(int(first))
    largest = np.sort(np.array(sorted(bursts, key=lambda k: -sizes[k])[:_MOST_WAVES], int))
    if len(times) < _FEWEST_EVENTS or sizes[largest].sum() <= _SHARE * len(times):
        return
    where = times[largest + sizes[largest] // 2].round(2).tolist()
    raise DataError(
        f"The times of {event!r} are heavily tied: {sizes[largest].sum()} of its {len(times)} "
        f"events are at or near {first_few(where, _MOST_WAVES)}, which no "
        "smooth baseline hazard can fit. If they are the visits or periods at which the event was "
        "noted, give each one's interval to Cohort.from_intervals, and fit "
        "HiddenEvent(..., sensitivity=1); for a second such event, draw each time uniformly from "
        "its interval. If they are exact, give the event a baseline that is constant between "
        "cuts of your choice, with PiecewiseConstant([...])."
    )
