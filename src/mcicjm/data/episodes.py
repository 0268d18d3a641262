"""Rows (start, stop], as for a Cox model with covariates that change."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.checking import ENTRY_TIME, Options, check_choice, check_names, check_tables
from mcicjm.data.columns import counted
from mcicjm.data.constants import Constancy, one_row_each
from mcicjm.data.joining import join_visits
from mcicjm.data.outcomes import CENSORED, read_status
from mcicjm.data.pauses import NOT_AT_RISK, refuse_events_in_pauses
from mcicjm.data.ragged import ordered_key
from mcicjm.data.records import Lifted, Records, Rows, tally
from mcicjm.data.tables import Table, is_single_precision
from mcicjm.data.times import ROUNDING, SINGLE_ROUNDING, snap
from mcicjm.errors import DataError, Problems, first_few


@dataclass(frozen=True)
class _Episodes:
    """The rows in order of subject and time, with their statuses as labels."""

    table: Table
    subject: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    status: np.ndarray

    def take(self, rows: np.ndarray) -> _Episodes:
        arrays = self.subject, self.start, self.stop, self.status
        return _Episodes(self.table.take(rows), *(values[rows] for values in arrays))

    @property
    def first(self) -> np.ndarray:
        return np.diff(self.subject, prepend=-1) != 0

    @property
    def last(self) -> np.ndarray:
        return np.diff(self.subject, append=-1) != 0

    @property
    def lasting(self) -> np.ndarray:
        """A row of no length is over before anything that it sets can have an effect."""
        return (self.stop > self.start) | self.last


def records_from_episodes(
    frames: tuple[Any, Any, Any], start: str, stop: str, after_event: str, options: Options
) -> Records:
    """Follow-up runs from a subject's first start to its last stop, with pauses in any holes."""
    check_choice("after_event", after_event, ("refuse", "drop"))
    rows, notes = _read(frames[0], start, stop, options), list[str]()
    rows = _up_to_first_event(rows, after_event, options.status, notes)
    table, roles, count = rows.table, options.roles, rows.subject[-1] + 1
    derived = {roles.id: table.id.values[rows.last], roles.exit: rows.stop[rows.last]}
    derived[roles.status] = rows.status[rows.last]
    if rows.start[rows.first].any():
        derived[ENTRY_TIME] = rows.start[rows.first]
        options = replace(options, entry_time=ENTRY_TIME)

    subjects, changing = (
        {name: pd.Series(x).reset_index(drop=True) for name, x in derived.items()},
        [],
    )
    for name in table.frame.columns.drop([roles.id, start, stop, roles.status]):
        constancy = Constancy.of(table[name], rows.subject, count)
        if name in (roles.exit, ENTRY_TIME):
            notes.append(f"Ignored episodes[{name!r}]: {start!r} and {stop!r} give the times.")
        elif constancy.is_repeated and name != NOT_AT_RISK:
            subjects[name] = one_row_each(table[name], constancy)
        else:
            changing.append(name)
    # The statuses are labels by now, which the user's codes might read a second time.
    options = replace(options, codes=None, censored=CENSORED)
    records = check_tables(pd.DataFrame(subjects), *frames[1:], options)
    measured = records.names("measurements")
    if both := [name for name in changing if name in measured]:
        raise DataError(
            f"{first_few(both)} changes between episodes, and is also a column of measurements. "
            "Drop it from episodes if it was measured and then carried forward, and from "
            "measurements if the episodes say when it changed."
        )
    # The records are in order of id, and the episodes in that of first appearance.
    place = np.argsort(Table.open("episodes", pd.DataFrame(subjects), roles.id).order())
    changes, holes = _changes(rows, changing)
    if holes:
        notes.append(f"Took {counted(holes, 'hole')} between episodes as time not at risk.")
    if len(changes.others.columns):
        changes = replace(changes, subject=place[changes.subject])
        records = join_visits(records, changes.take(np.lexsort((changes.time, changes.subject))))
        refuse_events_in_pauses(records)
    starts = Rows.at(place[rows.subject[rows.lasting]], rows.start[rows.lasting])
    lifted = Lifted(tuple(x for x in records.names("subjects") if x not in measured), starts)
    notes = [*table.notes, *notes, *records.notes]
    return replace(records, notes=tuple(notes), lifted=lifted, of_episodes=tuple(changing))


def refuse_empty_episodes(records: Records, name: str) -> None:
    """An empty cell of a visit is no change, but that of an episode is a value that is unknown."""
    if name not in records.of_episodes:
        return
    column, visits, starts = (
        records.column("measurements", name),
        records.visits,
        records.lifted.rows,
    )
    key, known = ordered_key(visits.subject, visits.time), ~column.missing
    begun = pd.Series(known).groupby(visits.subject).cummax().to_numpy()
    empty = (
        begun & np.isin(key, ordered_key(starts.subject, starts.time)) & ~np.isin(key, key[known])
    )
    replace(column, table="episodes").refuse(
        empty,
        "is missing",
        f"step({name}) needs its value in each episode. Give it, or a label such as 'unknown'. If "
        "an empty cell means no change, sort by start and fill them with "
        f"episodes.groupby({records.roles.id!r})[{name!r}].ffill().",
    )


def _read(frame: Any, start: str, stop: str, options: Options) -> _Episodes:
    required = [("start", start), ("stop", stop)]
    check_names(required)
    table = Table.open("episodes", frame, options.id, [*required, ("status", options.status)])
    subject, _ = table.groups()
    problems, times = Problems(), []
    for column in (table[start], table[stop]):
        with problems.collect():
            times.append(column.numbers())
            column.refuse(np.isnan(times[-1]), "is missing", "Give the time.")
            column.refuse(times[-1] < 0, "is negative", "Count the times from the earliest start.")
    with problems.collect():
        status = read_status(table[options.status], options.censored, options.codes)
    problems.raise_any()
    single = is_single_precision(table[start]) or is_single_precision(table[stop])
    rounding = SINGLE_ROUNDING if single else ROUNDING
    rows = _Episodes(table, subject, times[0], snap(times[1], times[0], rounding), status)
    rows = rows.take(np.lexsort((rows.status != CENSORED, rows.stop, rows.start, subject)))
    before = np.where(rows.first, -np.inf, np.roll(rows.stop, 1))
    rows = replace(rows, start=snap(rows.start, before, rounding))
    with problems.collect():
        rows.table[stop].refuse(
            rows.stop < rows.start, f"is before {start!r}", "Correct the times."
        )
    with problems.collect():
        rows.table[start].refuse(
            rows.start < before,
            f"is before the {stop!r} of the subject's previous row",
            "A subject's rows must not overlap. Exact copies go with .drop_duplicates(). If each "
            "row's clock starts again at 0, count from one origin. If each is repeated for several "
            "causes, keep one row with the cause as its status.",
        )
    problems.raise_any()
    return rows


def _up_to_first_event(rows: _Episodes, after_event: str, name: str, notes: list[str]) -> _Episodes:
    is_event = rows.status != CENSORED
    later = pd.Series(is_event).groupby(rows.subject).cumsum().to_numpy() > is_event
    if not later.any():
        return rows
    column, had_one = rows.table[name], np.isin(rows.subject, rows.subject[is_event])
    if is_event[had_one].all() and (after_event == "refuse" or later.sum() >= 5):
        raise column.error(
            later,
            "has an event in every row of the subjects who have one",
            "It must say what happened at that row's own stop. If it is the subject's final "
            "status, keep it in the last row, and make it 0 or 'censored' in the others.",
        )
    if after_event == "refuse":
        raise column.error(
            later,
            "has an event before the subject's last row",
            "Follow-up ends at an event, so recurrent events cannot be modelled. For the time to "
            'the first one, pass after_event="drop". To follow subjects on to a later event, such '
            "as death, make the status of the earlier ones 0 or 'censored'.",
        )
    notes.append(
        f"Dropped {counted(later.sum(), 'episode')} after a subject's first event"
        f"{tally(rows.status[later])}."
    )
    return rows.take(~later)


def _changes(rows: _Episodes, names: list[str]) -> tuple[Rows, int]:
    """These columns at each start, with a row more where a hole begins; and the count of holes."""
    hole = ~rows.last & (np.roll(rows.start, -1) > rows.stop)
    kept = rows.lasting
    subject, time = rows.subject[kept], rows.start[kept]
    values = rows.table.frame.loc[kept, names]
    if hole.any():
        pauses = pd.DataFrame({NOT_AT_RISK: np.ones(hole.sum())})
        values = pd.concat([values.assign(**{NOT_AT_RISK: values.get(NOT_AT_RISK, 0.0)}), pauses])
        subject, time = np.r_[subject, rows.subject[hole]], np.r_[time, rows.stop[hole]]
    changes = Rows(subject, time, np.zeros(len(time), bool), values.reset_index(drop=True))
    return changes, int(hole.sum())
