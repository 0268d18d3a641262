"""From the user's three tables to checked, sorted records, with every problem in one error."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.columns import Column, counted
from mcicjm.data.laboratory import widen
from mcicjm.data.limits import Limits, censoring_note, could_be_readings, parse_limits, read_marker
from mcicjm.data.outcomes import CENSORED, listed, read_results, read_status
from mcicjm.data.pauses import refuse_events_in_pauses
from mcicjm.data.records import TABLES, Records, Roles, Rows, tally
from mcicjm.data.repeats import find_copies
from mcicjm.data.tables import Table, is_single_precision, open_tables, pick, row_order
from mcicjm.data.times import ROUNDING, SINGLE_ROUNDING, snap, unit_name
from mcicjm.data.watches import if_any_early, read_watches, refuse_unwatched, watched_event
from mcicjm.errors import DataError, Problems, first_few, suggest

#: The column in which the library itself puts delayed entry.
ENTRY_TIME = "entry_time"


@dataclass(frozen=True)
class Options:
    """The keyword arguments of ``Cohort``, which documents them."""

    id: str = "id"
    time: str = "time"
    exit_time: str | None = None
    entry_time: str | None = None
    status: str = "status"
    result: str = "positive"
    censored: Any = CENSORED
    codes: Mapping[Any, str] | None = None
    unit: str | None = None
    after_exit: str = "refuse"
    missing_result: str = "refuse"
    limits: Mapping[str, Mapping[str, Any]] | None = None
    duplicates: str = "refuse"
    long: tuple[str, str] | None = None
    genuine: Any = ()

    def __post_init__(self) -> None:
        options = ("id", "time", "exit_time", "entry_time", "status", "result")
        check_names((option, getattr(self, option)) for option in options)
        if self.long is not None:
            if not isinstance(self.long, tuple | list) or len(self.long) != 2:
                raise DataError(
                    "long= names the columns of measurements that hold each result's test and its "
                    'value, as in long=("test", "value").'
                )
            check_names(("long", name) for name in self.long)

    @classmethod
    def given(cls, constructor: str, options: Mapping[str, Any], *without: str) -> Options:
        """From the ``**options`` of a constructor, which has no use for some."""
        valid = [field.name for field in fields(cls) if field.name not in without]
        for name in options.keys() - valid:
            raise DataError(f"{constructor} has no option {name!r}. {suggest(name, valid)}")
        return cls(**options)

    @property
    def required(self) -> dict[str, list[tuple[str, str]]]:
        """A column that the user named must exist, so that a misspelling is not an absence."""
        expects_status = self.status != Options.status or self.codes is not None
        named = {
            "exit_time": self.exit_time,
            "entry_time": self.entry_time,
            "status": self.status if expects_status else None,
        }
        return {
            "subjects": [(option, name) for option, name in named.items() if name is not None],
            "measurements": [("time", self.time), *(("long", x) for x in self.long or ())],
            "exams": [("time", self.time), ("result", self.result)],
        }

    @property
    def genuine_columns(self) -> tuple[str, ...] | bool:
        return self.genuine if isinstance(self.genuine, bool) else tuple(listed(self.genuine))

    @property
    def roles(self) -> Roles:
        exit = self.time if self.exit_time is None else self.exit_time
        return Roles(self.id, self.time, exit, self.entry_time, self.status, self.result)


def check_names(named: Iterable[tuple[str, Any]]) -> None:
    """Each column comes paired with the option that names it."""
    for option, column in named:
        if not isinstance(column, Hashable):
            raise DataError(f"{option}= takes the name of a column, not a {type(column).__name__}.")


def check_choice(option: str, value: Any, valid: tuple[str, ...]) -> None:
    if value not in valid:
        raise DataError(f"{option}={value!r} is not an option. {suggest(value, valid)}")


def check_tables(subjects: Any, measurements: Any, exams: Any, options: Options) -> Records:
    """Check the tables and sort them."""
    return _Checker(options).run(dict(zip(TABLES, (subjects, measurements, exams), strict=True)))


class _Checker:
    """Goes on after a problem wherever it can. What could not be read is None."""

    def __init__(self, options: Options) -> None:
        self.options, self.roles = options, options.roles
        self.problems = Problems()
        self.notes: list[str] = []
        self.rounding = ROUNDING
        self.limits: dict[str, Limits] = {}
        self.exit: np.ndarray | None = None
        self.status: np.ndarray | None = None
        self.watched: dict[str, np.ndarray] = {}

    def run(self, frames: dict[str, Any]) -> Records:
        options, roles = self.options, self.roles
        self._check_options()
        tables = open_tables(roles.id, frames, options.required, self.problems, roles.outcome)
        self.notes += [note for table in tables.values() for note in table.notes]
        subjects = tables.pop("subjects", None)
        if subjects is not None:
            self._read_subjects(subjects)
        read = {name: self._read_rows(table, subjects) for name, table in tables.items()}
        for option in ("limits", "long") if frames["measurements"] is None else ():
            if getattr(options, option):
                self.problems.add(f"{option}= needs the measurements table, which has the markers.")
        if options.long is None and "measurements" in tables:
            self._check_limits(tables["measurements"].__getitem__)
        elif subjects is not None and (visits := read.get("measurements")) is not None:
            with self.problems.collect():
                read["measurements"] = self._widened(visits, subjects.id.ids)
        self.problems.raise_any()
        assert subjects is not None

        order = subjects.order()
        visits, exams = (_sorted(read.get(name), order) for name in TABLES[1:])
        entry = self.entry[order]
        exit = _last_seen(entry, visits, exams) if self.exit is None else self.exit[order]
        records = Records(
            roles=roles,
            ids=_plain_index(subjects.id.values.iloc[order]),
            entry=entry,
            exit=exit,
            status=None if self.status is None else self.status[order],
            others=self._others(subjects).iloc[order].reset_index(drop=True).copy(),
            visits=visits,
            exams=exams,
            unit=None if options.unit is None else unit_name(options.unit),
            limits=self.limits,
            notes=tuple(self.notes),
            keeps_duplicates=options.duplicates == "keep",
            genuine=options.genuine_columns,
            watched=if_any_early({name: end[order] for name, end in self.watched.items()}, exit),
        )
        refuse_events_in_pauses(records)
        return records.noting(*_censoring_notes(records))

    def _widened(self, results: Rows, ids: np.ndarray) -> Rows:
        assert self.options.long is not None
        taken = self.roles.reserved("measurements")
        visits, self.limits = widen(results, ids, self.options.long, self.limits, taken)
        self._check_limits(partial(pick, "measurements", visits.others, ids=ids[visits.subject]))
        return visits

    def _check_limits(self, column: Callable[[str], Column]) -> None:
        for name, limits in self.limits.items():
            with self.problems.collect():
                read_marker(name, limits, column)

    def _check_options(self) -> None:
        options = self.options
        with self.problems.collect():
            check_choice("after_exit", options.after_exit, ("refuse", "drop"))
        with self.problems.collect():
            check_choice("missing_result", options.missing_result, ("refuse", "skip"))
        with self.problems.collect():
            check_choice("duplicates", options.duplicates, ("refuse", "drop", "keep"))
        with self.problems.collect():
            self.limits = parse_limits(options.limits)
        if options.unit is not None:
            with self.problems.collect():
                unit_name(options.unit)
        for table in TABLES:
            if len(set(names := self.roles.of(table))) < len(names):
                self.problems.add(
                    f"One column of {table} is named for two purposes: {names}. Give each its own."
                )

    def _others(self, table: Table) -> pd.DataFrame:
        fixed = self.roles.of(table.name)
        if table.name == "subjects":
            fixed += [name for name in table.frame if watched_event(name) is not None]
        return table.frame.loc[:, ~table.frame.columns.isin(fixed)]

    def _times(self, column: Column) -> np.ndarray:
        times = column.numbers()
        if is_single_precision(column):
            self.rounding = SINGLE_ROUNDING
        remedy = "Give the time, or remove the row."
        if (column.table, column.name) == ("subjects", self.roles.exit):
            remedy = (
                "Give the time of the event, or of the last contact for a subject with none. To "
                "leave out those with no event would inflate every risk."
            )
        with self.problems.collect():
            column.refuse(np.isnan(times), "is missing", remedy)
        return times

    def _read_subjects(self, subjects: Table) -> None:
        roles = self.roles
        self.entry = np.zeros(len(subjects.frame))
        with self.problems.collect():
            _ = subjects.keys
        if roles.entry is not None:
            with self.problems.collect():
                self.entry = self._times(subjects[roles.entry])
                subjects[roles.entry].refuse(
                    self.entry < 0, "is negative", "Use 0 for a subject followed from the origin."
                )
        elif ENTRY_TIME in subjects and roles.exit != ENTRY_TIME and roles.status in subjects:
            with self.problems.collect():
                self._unnamed_entry(subjects[ENTRY_TIME])
        if roles.exit in subjects:
            with self.problems.collect():
                column = subjects[roles.exit]
                self.exit = snap(self._times(column), self.entry, self.rounding)
                column.refuse(
                    self.exit < self.entry,
                    f"is before {roles.entry!r}" if roles.entry else "is negative",
                    "Follow-up cannot end before it starts. Correct the time or remove the row.",
                )
        if roles.status in subjects:
            if roles.exit not in subjects:
                self.problems.add(
                    f"subjects has a status but no column {roles.exit!r} for when follow-up "
                    f"ended. Name it with exit_time=. {suggest(roles.exit, subjects.frame.columns)}"
                )
            with self.problems.collect():
                options = self.options
                self.status = read_status(subjects[roles.status], options.censored, options.codes)
        with self.problems.collect():
            self.watched = read_watches(subjects, ignored=listed(self.options.censored))
            if self.status is not None and self.exit is not None:
                for name, end in self.watched.items():
                    self.watched[name] = snap(end, self.exit, self.rounding)
                refuse_unwatched(self.status, self.exit, self.watched, subjects.id.ids)

    def _unnamed_entry(self, column: Column) -> None:
        """A cohort's own table of subjects, read again, must not lose its delayed entry."""
        if column.is_numeric:
            column.refuse(
                column.numbers(infinite=True) > 0,
                "is above 0 but is not named as the time of entry",
                f'For delayed entry, pass entry_time="{ENTRY_TIME}". If everyone was at risk from '
                "time 0, give the column another name.",
            )

    def _read_rows(self, table: Table, subjects: Table | None) -> Rows | None:
        owners = times = results = None
        if subjects is not None:
            with self.problems.collect():
                owners = table.owners(subjects)
        with self.problems.collect():
            times = self._times(table[self.roles.time])
        keep = np.ones(len(table.frame), dtype=bool)
        if table.name == "exams":
            with self.problems.collect():
                results = read_results(table[self.roles.result])
                keep &= ~np.isnan(results)
        if times is not None and owners is not None:
            times = snap(times, self.entry[owners], self.rounding)
        if times is not None and owners is not None and self.exit is not None:
            times = snap(times, self.exit[owners], self.rounding)
            late = times > self.exit[owners]
            with self.problems.collect():
                self._after_exit(table, late & keep, owners, times)
            keep &= ~late
        if results is not None:
            with self.problems.collect():
                self._without_result(table, np.isnan(results), owners)
        if times is not None and table.name == "exams":
            times = snap(times, 0.0)
            with self.problems.collect():
                table[self.roles.time].refuse(
                    keep & (times < 0),
                    "is before time 0",
                    "The hidden event is counted from time 0: remove earlier exams, or move "
                    "the origin. If one of them found the event, leave out its subject.",
                )
        if owners is None or times is None or (table.name == "exams" and results is None):
            return None
        positive = np.zeros_like(keep) if results is None else results == 1
        rows = Rows(owners, times, positive, self._others(table))
        rows = rows if keep.all() else rows.take(keep)
        with self.problems.collect():
            return self._without_copies(table, keep, rows)
        return None

    def _without_copies(self, table: Table, kept: np.ndarray, rows: Rows) -> Rows:
        copies, numbering = find_copies(rows)
        if not copies.any():
            return rows
        alike = "equal to another in every column" + f" but {first_few(numbering)}" * bool(
            numbering
        )
        if self.options.duplicates not in ("drop", "keep"):
            raise DataError(
                f"{table.name} has {counted(copies.sum(), 'row')} {alike} (id "
                f"{first_few(table.id.ids[kept][copies])}), and each would count as new evidence. "
                'If they are copies, as a merge makes them, pass duplicates="drop". If they were '
                'taken separately and happen to agree, pass duplicates="keep".'
            )
        drop = self.options.duplicates == "drop"
        done = "Dropped" if drop else "Kept"
        self.notes.append(f"{done} {counted(copies.sum(), 'row')} of {table.name} {alike}.")
        return rows.take(~copies) if drop else rows

    def _after_exit(
        self, table: Table, late: np.ndarray, owners: np.ndarray, times: np.ndarray
    ) -> None:
        if late.any() and self.options.after_exit != "drop":
            assert self.exit is not None
            remedy = (
                "Check that the tables share one origin and one unit of time. To leave these rows "
                'out, pass after_exit="drop".'
            )
            if late.sum() >= 10 and np.nanmax(times) > 3 * self.exit.max():
                remedy = (
                    f"Its times run from {np.nanmin(times):.4g} to {np.nanmax(times):.4g}, but all "
                    f"follow-up ends by {self.exit.max():.4g}, so the tables seem to differ in "
                    "origin or unit of time. Convert one of them. Only if follow-up was cut short "
                    "on purpose should these rows be left out, with the option after_exit."
                )
            raise table[self.roles.time].error(late, "is after the end of follow-up", remedy)
        if late.any():
            self.notes.append(
                f"Dropped {counted(late.sum(), table.name.removesuffix('s'))} after the end of "
                f"follow-up, from {counted(len(set(owners[late])), 'subject')}."
            )

    def _without_result(self, exams: Table, empty: np.ndarray, owners: np.ndarray | None) -> None:
        if self.options.missing_result != "skip":
            exams[self.roles.result].refuse(
                empty,
                "is missing",
                "An exam with no result is not a negative. To leave such exams out, pass "
                'missing_result="skip".',
            )
        elif empty.any():
            note = f"Skipped {counted(empty.sum(), 'exam')} with no result"
            if self.status is not None and owners is not None:
                note += f", by the subject's status{tally(self.status[owners[empty]])}"
            self.notes.append(f"{note}.")


def _sorted(rows: Rows | None, subject_order: np.ndarray) -> Rows:
    if rows is None:
        return Rows.absent()
    rows = replace(rows, subject=np.argsort(subject_order)[rows.subject])
    keys = [rows.subject, rows.time, *([rows.positive] if rows.positive.any() else [])]
    rows = rows.take(row_order(keys, rows.others))
    return replace(rows, others=rows.others.copy())


def _plain_index(ids: pd.Series) -> pd.Index:
    if isinstance(ids.dtype, pd.CategoricalDtype):
        ids = ids.astype(ids.cat.categories.dtype)
    return pd.Index(ids, copy=True)


def _last_seen(entry: np.ndarray, visits: Rows, exams: Rows) -> np.ndarray:
    last = entry.copy()
    for rows in (visits, exams):
        np.maximum.at(last, rows.subject, rows.time)
    return last


def _censoring_notes(records: Records) -> list[str]:
    notes = []
    for name in records.names("measurements"):
        declared = name in records.limits
        # A column that cannot be read may be one that no model uses.
        with suppress(DataError):
            if declared or could_be_readings(records.column("measurements", name)):
                readings = records.readings(name)
                # With no exact value it is more likely a grouping, such as "<65" and ">=65".
                if readings.censored.any() and (declared or readings.exact.any()):
                    notes.append(censoring_note(name, readings))
    return notes
