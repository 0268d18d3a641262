"""Stretches of follow-up in which a subject was at risk of no event.

They are a column of the measurements: 1 from where a pause starts, and 0 from where it ends. So
they stay with a cohort's tables, however those are cut, saved or converted.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mcicjm.data.outcomes import CENSORED
from mcicjm.data.ragged import ordered_key, rows_of
from mcicjm.data.records import Records
from mcicjm.errors import DataError, first_few

NOT_AT_RISK = "not_at_risk"


class Pauses(NamedTuple):
    """Each is (start, stop], within its subject's follow-up. They are sorted and disjoint."""

    subject: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def of_subjects(self, positions: np.ndarray) -> Pauses:
        """Those of the subjects at these positions, which are numbered anew."""
        rows, subject = rows_of(self.subject, positions)
        return Pauses(subject, self.start[rows], self.stop[rows])

    def hold(self, subject: np.ndarray, time: np.ndarray) -> np.ndarray:
        """Whether each of these subjects is in a pause at its time."""
        key = ordered_key(subject, time)
        begun = np.searchsorted(ordered_key(self.subject, self.start), key)
        return begun > np.searchsorted(ordered_key(self.subject, self.stop), key)

    def at_risk(self, entry: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of what these pauses leave of each subject's (entry, end]."""
        early = self.start < end[self.subject]
        subject = np.r_[np.arange(len(entry)), self.subject[early]]
        starts = np.r_[entry, np.minimum(self.stop, end[self.subject])[early]]
        stops = np.r_[end, self.start[early]]
        return starts[np.lexsort((starts, subject))], stops[np.lexsort((stops, subject))]


def find_pauses(records: Records) -> Pauses:
    if NOT_AT_RISK not in records.visits.others:
        return Pauses(np.zeros(0, np.int64), np.zeros(0), np.zeros(0))
    column = records.column("measurements", NOT_AT_RISK)
    values = column.numbers()
    known = ~np.isnan(values)
    column.refuse(
        known & ~np.isin(values, (0, 1)),
        "is neither 1 nor 0",
        "A 1 starts a time in which the subject is at risk of no event, and a 0 ends it. If the "
        "column means something else, give it another name.",
    )
    subject, time = records.visits.subject[known], records.visits.time[known]
    last = np.diff(subject, append=-1) != 0
    start = np.maximum(time, records.entry[subject])
    stop = np.minimum(np.where(last, np.inf, np.roll(time, -1)), records.exit[subject])
    paused = (values[known] == 1) & (stop > start)
    return Pauses(subject[paused], start[paused], stop[paused])


def refuse_events_in_pauses(records: Records) -> None:
    paused = find_pauses(records).hold(np.arange(len(records.ids)), records.exit)
    if records.status is not None and (wrong := paused & (records.status != CENSORED)).any():
        raise DataError(
            f"Id {first_few(records.ids[wrong])} has an event at a time when it was not at risk, "
            f"by measurements[{NOT_AT_RISK!r}] or a hole between its episodes. Give the time at "
            "which it was at risk again, which must be before the event."
        )
