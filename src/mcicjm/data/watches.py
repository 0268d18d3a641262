"""Up to when each event would have been recorded.

A register knows of deaths until it closes, and a clinic knows of treatments until the last visit.
An event's *watch* ends at that time. Its hazard counts only up to there, even if the subject is
followed for longer for another event.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mcicjm.data.outcomes import ANY_EVENT, CENSORED
from mcicjm.data.tables import Table
from mcicjm.data.times import snap
from mcicjm.errors import DataError, Problems, first_few

#: The key of the watch that holds for every event without one of its own.
OTHER_EVENTS = ""
_COLUMN = "watched_until"

#: By event, when each subject's watch ended.
type Watches = Mapping[str, np.ndarray]


def event_key(name: Any) -> str:
    return str(name).strip().casefold()


def watch_column(event: str) -> str:
    """The column of subjects that holds an event's watch."""
    return f"{_COLUMN}_{event}" if event else _COLUMN


def watched_event(column: Any) -> str | None:
    """The event whose watch a column of subjects holds, or None for any other column."""
    name = str(column).strip()
    if name.casefold() == _COLUMN or name.casefold().startswith(f"{_COLUMN}_"):
        return name[len(_COLUMN) + 1 :]
    return None


def end_of_watch(watches: Watches, event: str, exit: np.ndarray) -> np.ndarray:
    """An event's own watch, or else that of the other events, or else the exit."""
    ends = {event_key(name): end for name, end in watches.items()}
    end = ends.get(event_key(event), ends.get(OTHER_EVENTS, exit))
    return np.minimum(snap(end, exit), exit)


def if_any_early(watches: Watches, exit: np.ndarray) -> Watches:
    """The watches, or none if they all last to the exit."""
    early = any((snap(end, exit) < exit).any() for end in watches.values())
    return watches if early else {}


def read_watches(subjects: Table, ignored: Iterable[Any]) -> dict[str, np.ndarray]:
    """The watches in a table of subjects, but for those of events that count as censoring."""
    watches, problems = {}, Problems()
    events = {x: event for x in subjects.frame if (event := watched_event(x)) is not None}
    if len({*map(event_key, events.values())}) < len(events):
        raise DataError(f"subjects has one event twice among {first_few(events)}. Keep one column.")
    for name, event in events.items():
        if event_key(event) not in map(event_key, ignored):
            with problems.collect():
                watches[event] = subjects[name].numbers(infinite=True)
                subjects[name].refuse(
                    np.isnan(watches[event]),
                    "is missing",
                    "Give the last time at which the event would have been recorded. That is the "
                    "end of follow-up if it was looked for throughout.",
                )
    problems.raise_any()
    return watches


def refuse_unwatched(status: np.ndarray, exit: np.ndarray, watches: Watches, ids: Any) -> None:
    """Refuse events that were recorded at a time when nobody is said to have looked for them."""
    problems = Problems()
    for event in sorted(set(status) - {CENSORED}) if watches else ():
        names = list(watches) if event == ANY_EVENT else [event]
        end = np.max([end_of_watch(watches, name, exit) for name in names], axis=0)
        if (late := (status == event) & (end < exit)).any():
            own = event_key(event) in map(event_key, watches)
            problems.add(
                f"In subjects, id {first_few(ids[late])} has the status {event!r} at a time after "
                f"{watch_column(event * own)!r}. That column must give, for everyone and in the "
                "unit of the other times, the last time at which the event would have been "
                "recorded. An event after it is censored."
                + f" If {event!r} was watched for longer, add {watch_column(event)!r}."
                * (not own)
            )
    problems.raise_any()
