"""From the dates of events, last visits and registers: when and how each follow-up ended."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mcicjm.data.columns import counted
from mcicjm.data.outcomes import CENSORED, event_name
from mcicjm.data.records import tally
from mcicjm.data.tables import Table
from mcicjm.data.watches import OTHER_EVENTS
from mcicjm.errors import Problems


@dataclass(frozen=True)
class Dates:
    """The arguments of ``Cohort.from_dates`` that say what each date means."""

    origin: str
    events: Mapping[str, str]
    last_seen: str | None
    date: str
    exam_date: str
    hidden: str | None
    entry: str | None
    after_last_seen: str
    closing: Mapping[str, Any]

    def subject_columns(self) -> list[tuple[str, str]]:
        named = [("origin", self.origin)]
        named += [] if self.last_seen is None else [("last_seen", self.last_seen)]
        named += [("events", column) for column in self.events.values()]
        named += [("closing", x) for x in self.closing.values() if isinstance(x, str)]
        return named + ([] if self.entry is None else [("entry", self.entry)])

    def column_of(self, table: str) -> str:
        return self.exam_date if table == "exams" else self.date


class Days(NamedTuple):
    """Each subject's dates as day numbers.

    ``columns`` are those of subjects, and ``closing`` is by event. ``seen`` is the last contact.
    ``detected`` is the first positive exam, or infinity.
    """

    columns: Mapping[str, np.ndarray]
    closing: Mapping[str, np.ndarray]
    seen: np.ndarray
    detected: np.ndarray


class Ending(NamedTuple):
    """Each subject's last day and status, and the last day of each watch.

    ``by_event`` includes those whose follow-up was ended by an event that does not count.
    """

    day: np.ndarray
    status: np.ndarray
    by_event: np.ndarray
    watches: dict[str, np.ndarray]


def find_ending(subjects: Table, dates: Dates, days: Days, notes: list[str]) -> Ending:
    """Follow-up lasts as long as any event is watched, and ends at the first event.

    That event counts if it was itself still watched. If not, the subject is censored.
    """
    size = len(days.seen)
    # The first row stands for censoring, and is chosen only when no event has a date.
    labels = np.array([CENSORED, *map(event_name, dates.events)], dtype=object)
    when = np.array([np.full(size, np.inf), *(days.columns[x] for x in dates.events.values())])
    when[np.isnan(when)] = np.inf
    registered = np.array([False, *(name in days.closing for name in dates.events)])

    # An event at the clinic stands for a missing date of last contact, and so does a kept one.
    at_clinic, seen = when[~registered].min(axis=0), days.seen
    stands = np.isnan(seen) | ((at_clinic > seen) & (dates.after_last_seen != "censor"))
    seen = np.where(stands & np.isfinite(at_clinic), at_clinic, seen)
    seen = np.where(np.isnan(seen) & np.isfinite(days.detected), days.detected, seen)
    watch = np.array([seen, *(days.closing.get(name, seen) for name in dates.events)])

    first, last = when.min(axis=0), np.fmax.reduce(watch)
    counts = (when == first) & (when <= watch)
    status, end = labels[counts.argmax(axis=0)], np.minimum(first, last)
    # A tie goes to the exam: what happens on the day of a positive exam follows from it.
    found = (days.detected <= end) & (days.detected <= seen)
    ties = (counts.sum(axis=0) > 1) & ~found
    if dates.hidden is not None:
        ties |= found & (status != CENSORED) & (days.detected == end)

    problems, earliest = Problems(), when.argmin(axis=0)
    dated = np.isfinite(first) & ~found
    late = dated & ~registered[earliest] & (first > days.seen)
    if dates.after_last_seen == "refuse":
        for row, (name, column) in enumerate(dates.events.items(), start=1):
            with problems.collect():
                problem = f"is after {dates.last_seen!r}"
                subjects[column].refuse(late & (earliest == row), problem, _how_learnt(name, dates))
    elif late.any():
        done = "Kept" if dates.after_last_seen == "keep" else "Censored"
        notes.append(
            f"{done} {counted(late.sum(), 'event')} dated after {dates.last_seen!r}"
            f"{tally(labels[earliest[late]])}; see after_last_seen=."
        )
    if (closed := dated & registered[earliest] & (status == CENSORED)).any():
        notes.append(
            f"Censored {counted(closed.sum(), 'event')} dated after closing="
            f"{tally(labels[earliest[closed]])}."
        )
    if dates.hidden is not None:
        end[found], status[found] = days.detected[found], event_name(dates.hidden)
    if ties.any():
        notes.append(
            f"{counted(ties.sum(), 'subject')} had two events on the last day, and got the first "
            f"in the order of hidden= and events={tally(status[ties])}."
        )
    if later := int((np.isfinite(when) & (when > end))[:, status != CENSORED].sum()):
        notes.append(f"Cut {counted(later, 'event')} after the event that ended follow-up.")
    _check_order(subjects, dates, days, seen, problems)
    problems.raise_any()
    watches = {event_name(name): day for name, day in days.closing.items()}
    return Ending(end, status, found | (first <= last), {OTHER_EVENTS: seen} | watches)


def _how_learnt(event: str, dates: Dates) -> str:
    return (
        "Counting such events while everyone else is censored at the last visit inflates the "
        "risk, so say how they were learnt. (1) From a register that covers everyone: pass "
        f'closing={{"{event}": pd.Timestamp(...)}} with its last day. (2) Only up to a day that '
        "differs between subjects, such as when the next visit was due, or on emigration: put "
        "that day in a column, for those with and without the event, and name it in closing=. "
        f"(3) If, for everyone without the event, {dates.last_seen!r} already is the last day on "
        'which you would have heard of it: pass after_last_seen="keep". (4) If it is a cut-off '
        'that the event could not have moved: pass after_last_seen="censor". Never censor deaths '
        "at a last visit, which drops every death between visits."
    )


def _check_order(
    subjects: Table, dates: Dates, days: Days, seen: np.ndarray, problems: Problems
) -> None:
    origin = days.columns[dates.origin]
    if dates.last_seen is not None:
        with problems.collect():
            subjects[dates.last_seen].refuse(
                np.isnan(seen),
                "is missing",
                "A subject with no event needs a date of last contact."
                + " So does one with an event from a register." * bool(dates.closing),
            )
    for name in dict.fromkeys([dates.last_seen, *dates.events.values()]):
        if name is not None:
            with problems.collect():
                subjects[name].refuse(
                    days.columns[name] < origin,
                    f"is before {dates.origin!r}",
                    "Correct the date, or remove the subject.",
                )
    for name, closing in days.closing.items():
        if (closing < origin).all() and len(origin) > 1:
            problems.add(f"closing[{name!r}] is before every {dates.origin!r}. Correct the date.")
