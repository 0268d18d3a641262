"""What a cohort holds once it is checked, and the ways of cutting it down."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data.columns import Column, counted
from mcicjm.data.constants import repeated_values
from mcicjm.data.limits import Limits, Readings, read_marker
from mcicjm.data.outcomes import CENSORED
from mcicjm.data.ragged import rows_of
from mcicjm.data.tables import pick
from mcicjm.data.times import DAYS_IN, snap
from mcicjm.data.watches import (
    Watches,
    end_of_watch,
    event_key,
    if_any_early,
    watch_column,
    watched_event,
)
from mcicjm.errors import DataError, first_few, suggest

TABLES = ("subjects", "measurements", "exams")


@dataclass(frozen=True)
class Roles:
    """The names of the columns that have a fixed meaning."""

    id: str
    time: str
    exit: str
    entry: str | None
    status: str
    result: str

    @property
    def outcome(self) -> list[tuple[str, str]]:
        """The columns that subjects may lack, each after the option that names it."""
        return [("exit_time", self.exit), ("status", self.status)]

    def of(self, table: str) -> list[str]:
        """Those that the table holds."""
        return {
            "subjects": [self.id, *([self.entry] if self.entry else []), self.exit, self.status],
            "measurements": [self.id, self.time],
            "exams": [self.id, self.time, self.result],
        }[table]

    def reserved(self, table: str) -> set[str]:
        """Those that are no covariate or marker of the table, even if repeated in it."""
        return {self.time, *self.of("subjects"), *self.of(table)}


@dataclass(frozen=True, eq=False)
class Rows:
    """Visits or exams, sorted by subject and time. Visits are never positive."""

    subject: np.ndarray
    time: np.ndarray
    positive: np.ndarray
    others: pd.DataFrame
    given: bool = True

    @classmethod
    def absent(cls) -> Rows:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0, bool), pd.DataFrame(), False)

    @classmethod
    def at(cls, subject: np.ndarray, time: np.ndarray) -> Rows:
        """Sorted rows with no columns."""
        order, columns = np.lexsort((time, subject)), pd.DataFrame(index=range(len(time)))
        return cls(subject[order], time[order], np.zeros(len(time), bool), columns)

    def __len__(self) -> int:
        return len(self.time)

    def take(self, rows: np.ndarray) -> Rows:
        """The rows given by position or by a mask."""
        others = self.others.iloc[rows].reset_index(drop=True)
        return Rows(self.subject[rows], self.time[rows], self.positive[rows], others, self.given)

    def of_subjects(self, positions: np.ndarray) -> Rows:
        rows, subject = rows_of(self.subject, positions)
        return replace(self.take(rows), subject=subject)

    def up_to(self, end: np.ndarray) -> Rows:
        """The rows at or before each subject's end."""
        time = snap(self.time, end[self.subject])
        return replace(self, time=time).take(time <= end[self.subject])


@dataclass(frozen=True, eq=False)
class Lifted:
    """Columns of subjects that came from rows with times, for changing in none of these subjects.

    A model may yet need one where it stood: at ``rows``, and at each visit if ``at_visits``. One
    that some visits left empty is still in the measurements too.
    """

    names: tuple[str, ...] = ()
    rows: Rows = field(default_factory=Rows.absent)
    at_visits: bool = False


@dataclass(frozen=True, eq=False)
class Records:
    """The contents of a cohort. ``others`` holds the subjects' remaining columns, unread."""

    roles: Roles
    ids: pd.Index
    entry: np.ndarray
    exit: np.ndarray
    status: np.ndarray | None
    others: pd.DataFrame
    visits: Rows
    exams: Rows
    unit: str | None
    limits: Mapping[str, Limits]
    notes: tuple[str, ...] = ()
    origin: np.ndarray | None = None
    rules: Mapping[str, Any] = field(default_factory=dict)
    #: For events that may have gone unrecorded before the exit: when each subject's watch ended.
    watched: Watches = field(default_factory=dict)
    keeps_duplicates: bool = False
    #: The columns whose extreme values are not to be questioned, or True for all.
    genuine: tuple[str, ...] | bool = ()
    #: Each subject's value of the columns that all its visits repeated, before visits were cut.
    constants: Mapping[str, pd.Series] = field(default_factory=dict)
    lifted: Lifted = field(default_factory=Lifted)
    #: The measurements' columns that came from episodes, whose starts are ``lifted.rows``.
    of_episodes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> Records:
        return replace(self, notes=self.notes + notes)

    def watched_until(self, event: str) -> np.ndarray:
        if not self.watched:
            return self.exit
        end = end_of_watch(self.watched, event, self.exit)
        if self.status is not None:
            # Whoever is known to have had the event was watched for it until then.
            codes, labels = pd.factorize(self.status)
            had_it = np.array([event_key(label) == event_key(event) for label in labels], bool)
            end = np.where(had_it[codes], self.exit, end)
        return np.maximum(snap(end, self.entry), self.entry)

    def assume_watched(self, until: np.ndarray) -> Records:
        watched = {event: np.maximum(end, until) for event, end in self.watched.items()}
        return replace(self, watched=if_any_early(watched, self.exit))

    def frame(self, table: str) -> pd.DataFrame:
        """The columns of a table that have no fixed meaning."""
        if table not in TABLES:
            raise DataError(f"There is no table {table!r}. {suggest(table, TABLES)}")
        return self.others if table == "subjects" else self._rows(table).others

    def _rows(self, table: str) -> Rows:
        return self.visits if table == "measurements" else self.exams

    def names(self, table: str) -> list[str]:
        columns = dict.fromkeys(self.frame(table).columns)
        return [name for name in columns if name not in self.roles.reserved(table)]

    def column(self, table: str, name: str) -> Column:
        frame, ids = self.frame(table), self.ids.to_numpy()
        owners = ids if table == "subjects" else ids[self._rows(table).subject]
        return pick(table, frame, name, owners)

    def constant(self, name: str) -> pd.Series | None:
        """Each subject's one value of a column of measurements, if every visit repeats it."""
        if name in self.constants:
            return self.constants[name]
        column = self.column("measurements", name)
        return repeated_values(column, self.visits.subject, len(self.ids))

    def with_visits(self, visits: Rows) -> Records:
        """With fewer visits, or with more that lack some columns. No baseline covariate is lost."""
        seen = [np.bincount(rows.subject).astype(bool).sum() for rows in (visits, self.visits)]
        if len(visits) <= len(self.visits) and seen[0] == seen[1]:
            return replace(self, visits=visits)
        single = self.visits.others.columns.drop_duplicates(keep=False)
        found = {name: self.constant(name) for name in single}
        constants = {name: values for name, values in found.items() if values is not None}
        return replace(self, visits=visits, constants=constants)

    def readings(self, name: str) -> Readings:
        limits = self.limits.get(name, Limits())
        return read_marker(name, limits, lambda column: self.column("measurements", column))

    def tidy(self, table: str) -> pd.DataFrame | None:
        """A new frame under the user's column names, or None for a table that was not given."""
        if table == "subjects":
            entry = [self.entry] if self.roles.entry else []
            arrays = [self.ids, *entry, self.exit, self.status]
        elif (rows := self._rows(table)).given:
            arrays = [self.ids.take(rows.subject), rows.time, rows.positive]
        else:
            return None
        named = zip(self.roles.of(table), arrays, strict=False)
        fixed = pd.DataFrame({name: array for name, array in named if array is not None})
        for event in self.watched if table == "subjects" else ():
            fixed[watch_column(event)] = self.watched_until(event)
        return pd.concat([fixed, self.frame(table)], axis=1).copy()

    def take(self, positions: np.ndarray) -> Records:
        return replace(
            self,
            ids=self.ids.take(positions),
            entry=self.entry[positions],
            exit=self.exit[positions],
            status=None if self.status is None else self.status[positions],
            origin=None if self.origin is None else self.origin[positions],
            watched={event: end[positions] for event, end in self.watched.items()},
            others=self.others.iloc[positions].reset_index(drop=True),
            constants={name: values.iloc[positions] for name, values in self.constants.items()},
            visits=self.visits.of_subjects(positions),
            exams=self.exams.of_subjects(positions),
            lifted=replace(self.lifted, rows=self.lifted.rows.of_subjects(positions)),
        )

    def with_outcome(self, exit: np.ndarray, status: np.ndarray | None) -> Records:
        exit = snap(exit, self.entry)
        if (early := exit < self.entry).any():
            raise DataError(
                f"Follow-up would end before it starts for id {first_few(self.ids[early])}. "
                "Subjects whose event came before their entry were never at risk: remove them."
            )
        visits, exams = self.visits.up_to(exit), self.exams.up_to(exit)
        cut = replace(self.with_visits(visits), exit=exit, status=status, exams=exams)
        cut = replace(cut, lifted=replace(self.lifted, rows=self.lifted.rows.up_to(exit)))
        # To be followed for longer than the record shows is to be taken as free of every event.
        return cut.assume_watched(np.where(snap(exit, self.exit) > self.exit, exit, -np.inf))

    def rows_lost(self, cut: Records) -> str:
        visits, exams = len(self.visits) - len(cut.visits), len(self.exams) - len(cut.exams)
        return f"{counted(visits, 'measurement')} and {counted(exams, 'exam')}"

    def noting_cut(self, cut: Records, where: str) -> Records:
        """``cut``, with a note of the rows that it lacks, if any."""
        if len(cut.visits) + len(cut.exams) == len(self.visits) + len(self.exams):
            return cut
        return cut.noting(f"Cut {self.rows_lost(cut)} after {where}.")

    def until(self, landmark: np.ndarray) -> Records:
        goes_on = snap(self.exit, landmark) > landmark
        exit = np.where(goes_on, landmark, self.exit)
        status = None if self.status is None else np.where(goes_on, CENSORED, self.status)
        entered = replace(self, entry=np.minimum(self.entry, exit))
        return self.noting_cut(entered.with_outcome(exit, status), "the landmark")

    def stop_at_first_positive(self, event: str) -> Records:
        positives = np.flatnonzero(self.exams.positive)
        found, first = np.unique(self.exams.subject[positives], return_index=True)
        last_row = np.full(len(self.ids), len(self.exams))
        last_row[found] = positives[first]
        exit = self.exit.copy()
        exit[found] = self.exams.time[positives[first]]

        before = [CENSORED] * len(exit) if self.status is None else self.status
        status = np.array(
            [event if x.casefold() == event.casefold() else x for x in before], object
        )
        replaced = status[found] != event
        replaced_labels = status[found][replaced]
        status[found] = event

        # By row and not by time, so that a second positive at the same time goes too.
        exams = self.exams.take(np.arange(len(self.exams)) <= last_row[self.exams.subject])
        cut = replace(self, exams=exams).with_outcome(exit, status)
        repeated = np.bincount(self.exams.subject[positives], minlength=len(exit))[found] > 1
        changed = replaced | repeated | (exit[found] < self.exit[found])
        if not changed.any():
            return cut
        return cut.noting(
            f"Stopped {counted(int(changed.sum()), 'subject')} at the first positive exam: cut "
            f"{self.rows_lost(cut)}, and replaced {counted(len(replaced_labels), 'status')} "
            f"with {event!r}{tally(replaced_labels)}."
        )

    def in_unit(self, unit: str) -> Records:
        if self.unit is None:
            raise DataError(
                f"The cohort's times cannot be converted to {unit}, because their unit was not "
                "stated. Give it as Cohort(..., unit=)."
            )
        if unit == self.unit:
            return self
        old, new = DAYS_IN[self.unit], DAYS_IN[unit]
        visits, exams, stood = (
            replace(rows, time=rows.time * old / new)
            for rows in (self.visits, self.exams, self.lifted.rows)
        )
        return replace(
            self,
            unit=unit,
            rules={
                name: replace(rule, window=rule.window and rule.window * old / new)
                for name, rule in self.rules.items()
            },
            entry=self.entry * old / new,
            exit=self.exit * old / new,
            watched={event: end * old / new for event, end in self.watched.items()},
            visits=visits,
            exams=exams,
            lifted=replace(self.lifted, rows=stood),
        )

    def with_column(self, table: str, name: str, values: ArrayLike) -> Records:
        frame = self.frame(table).copy()
        is_watch = table == "subjects" and watched_event(name) is not None
        if is_watch or name in self.roles.reserved(table):
            raise DataError(f"{name!r} has a fixed meaning in {table}. Choose another name.")
        if np.shape(values) != (len(frame),):
            raise DataError(f"{table}[{name!r}] needs {len(frame)} values, one for each row.")
        frame[name] = pd.Series(values).reset_index(drop=True).copy()
        lifted = replace(self.lifted, names=tuple(x for x in self.lifted.names if x != name))
        if table == "subjects":
            return replace(self, others=frame, lifted=lifted)
        rows = replace(self._rows(table), others=frame)
        if table == "exams":
            return replace(self, exams=rows)
        limits = {marker: given for marker, given in self.limits.items() if marker != name}
        constants = {other: values for other, values in self.constants.items() if other != name}
        return replace(self, visits=rows, limits=limits, constants=constants, lifted=lifted)


def tally(labels: np.ndarray) -> str:
    """How often each label occurs, in parentheses after a space; nothing if there are none."""
    counts = zip(*np.unique(labels, return_counts=True), strict=True)
    text = ", ".join(f"{label}: {count:,}" for label, count in counts)
    return f" ({text})" if text else ""
