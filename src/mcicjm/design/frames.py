"""A cohort's variables, read as the fitted model knows them, at visits or at any other times."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.episodes import refuse_empty_episodes
from mcicjm.data.ragged import ordered_key as ordered_key
from mcicjm.data.ragged import ranks_of as ranks_of
from mcicjm.data.ragged import starts_of as starts_of
from mcicjm.errors import DataError, ModelError, first_few


class Kind(NamedTuple):
    """What a fit remembers of a variable. ``levels`` is empty for a number."""

    per_visit: bool
    levels: tuple[str, ...]
    typical: float | str


class Clock(NamedTuple):
    """The time that a fit covers: from the earliest entry to the latest exit."""

    start: float
    end: float

    @classmethod
    def of(cls, cohort: Cohort) -> Clock:
        start, end = float(cohort.entry_time.min()), float(cohort.exit_time.max())
        return cls(start, end if end > start else start + 1)

    @property
    def span(self) -> float:
        return self.end - self.start


def label(value: Any) -> str:
    """A level's name, the same whether it came as 2, 2.0 or "2"."""
    return value if isinstance(value, str) else f"{float(value):.15g}"


@dataclass(frozen=True)
class Table:
    """The cases of a cohort and their visits.

    A case is a subject, or one completion of a subject's missing categories. Likewise a slot is a
    case's visit, or one completion of it. ``subject`` and ``visit`` lead back to the cohort's
    rows, and ``filled`` holds the completed variables by case or by slot.
    """

    cohort: Cohort
    time_name: str
    clock: Clock
    kinds: dict[str, Kind]
    subject: np.ndarray
    visit: np.ndarray
    visit_case: np.ndarray
    filled: Mapping[str, np.ndarray] = field(default_factory=dict)
    _read: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, cohort: Cohort, time_name: str, clock: Clock, kinds: dict[str, Kind]) -> Table:
        subjects, visits = np.arange(len(cohort)), np.arange(len(cohort.visit_time))
        return cls(cohort, time_name, clock, kinds, subjects, visits, cohort.visit_subject)

    def __len__(self) -> int:
        return len(self.subject)

    def ids(self, cases: np.ndarray) -> str:
        """The first few ids of these cases, for a message."""
        return first_few(self.cohort.ids[self.subject[cases]])

    def kind(self, name: str) -> Kind:
        """The variable's kind, learnt from this cohort if the model has not met it yet."""
        if name not in self.kinds:
            table, values = self.cohort.variable(name)
            if values.isna().all():
                raise DataError(f"The column {name!r} of {table} is empty. Leave it out.")
            if isinstance(values.dtype, pd.CategoricalDtype):
                levels, typical = tuple(values.cat.categories), values.mode()[0]
            else:
                levels, typical = (), float(values.mean())
            self.kinds[name] = Kind(table == "measurements", levels, typical)
        return self.kinds[name]

    def values(self, name: str) -> np.ndarray:
        """A variable by case or by slot: floats with NaN, or labels with None, for gaps."""
        if name in self.filled:
            return self.filled[name]
        if name not in self._read:
            self._read[name] = self._conform(name, self.kind(name))
        return self._read[name][self.visit if self.kinds[name].per_visit else self.subject]

    def by_subject(self, name: str) -> np.ndarray:
        """A column of subjects, even if the fit knows it as one that changes."""
        return self._conform(name, self.kind(name)._replace(per_visit=False))

    def _conform(self, name: str, kind: Kind) -> np.ndarray:
        if kind.per_visit and not len(self.cohort.visit_time):
            return np.zeros(0, object if kind.levels else float)
        table, series = self.cohort.variable(name, kind.per_visit)
        if table == "measurements" and not kind.per_visit:
            raise DataError(
                f"{name!r} had one value per subject in the fit, but here it is missing at some "
                "visits or changes between them. Give it as a column of subjects."
            )
        if kind.levels:
            codes, found = pd.factorize(series)
            known = {level.casefold(): level for level in kind.levels}
            if unseen := [value for value in map(label, found) if value.casefold() not in known]:
                raise unseen_levels(name, unseen, kind.levels)
            values = np.array([*(known[label(v).casefold()] for v in found), None], object)[codes]
        elif isinstance(series.dtype, pd.CategoricalDtype):
            raise DataError(
                f"{name!r} held numbers in the fit, but here {table} has the labels "
                f"{first_few(series.cat.categories)}. Code it as in the fit."
            )
        else:
            values = series.to_numpy(float)
        spread = table == "subjects" and kind.per_visit
        return values[self.cohort.visit_subject] if spread else values

    def cases(self) -> Frame:
        return Frame(self, np.arange(len(self)))

    def slots(self, chosen: np.ndarray | None = None) -> Frame:
        chosen = np.arange(len(self.visit)) if chosen is None else chosen
        time = self.cohort.visit_time[self.visit[chosen]]
        return Frame(self, self.visit_case[chosen], time, chosen)

    def at(self, case: np.ndarray, time: np.ndarray) -> Frame:
        return Frame(self, case, time)


def unseen_levels(name: str, unseen: Any, levels: Any) -> DataError:
    return DataError(
        f"{name!r} has the level(s) {first_few(unseen)}, which the fit has not seen. "
        f"Recode them as one of {first_few(levels, 20)} only if they mean the same. The fit says "
        "nothing of a new category: leave those subjects out, or fit a model without this term."
    )


@dataclass(frozen=True)
class Frame:
    """Rows on which to evaluate a formula: a case each, perhaps a time, perhaps a slot.

    ``step_time`` is where step functions are read, if not at ``time``. ``given`` overrides
    variables row by row.
    """

    table: Table
    case: np.ndarray
    time: np.ndarray | None = None
    slot: np.ndarray | None = None
    step_time: np.ndarray | None = None
    given: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.case)

    def replace(self, **changes: Any) -> Frame:
        return dataclasses.replace(self, **changes)

    def get(self, name: str) -> np.ndarray:
        if name in self.given:
            return self.given[name]
        if name == self.table.time_name:
            assert self.time is not None
            return self.time
        if not self.table.kind(name).per_visit:
            return self.table.values(name)[self.case]
        if self.slot is None:
            raise DataError(
                f"{name!r} is known only at visits, but is needed between them. "
                f"Write step({name}) in the formula to carry each value forward."
            )
        return self.table.values(name)[self.slot]

    def step(self, name: str, before: Any = None) -> np.ndarray:
        """The latest recorded value. Earlier times get ``before``, or else the first record."""
        table = self.table
        if name in self.given or not table.kind(name).per_visit:
            return self.get(name)
        case, time, values = records(table, name)
        first = starts_of(case, len(table))
        when = self.time if self.step_time is None else self.step_time
        assert when is not None
        after = np.searchsorted(ordered_key(case, time), ordered_key(self.case, when), "right")
        if before is not None:
            before = _as_level(name, before, table.kind(name).levels)
            return np.where(after > first[self.case], np.r_[values[:0], 0, values][after], before)
        begin = np.append(time, np.inf)[first[:-1]]
        late = (np.diff(first) == 0) | (begin > table.cohort.entry_time[table.subject])
        if late.any():
            raise DataError(
                f"step({name}) has no value at the start of follow-up for id {table.ids(late)}. "
                f"Add a row to measurements that gives {name!r} at entry. Or state in the model "
                f"what holds until the first record, as in step({name}, before=0): a number, a "
                "label in quotes, or a column of subjects."
            )
        return values[np.maximum(after - 1, first[self.case])]


def _as_level(name: str, before: Any, levels: tuple[str, ...]) -> np.ndarray:
    """The value of ``before=``, of the same kind as the records that follow it."""
    before = np.asarray(before)
    if (before.dtype.kind in "OU") != bool(levels):
        kind = (
            "labels, so before= must be one too, in quotes"
            if levels
            else "numbers, and before= must too"
        )
        raise ModelError(f"{name!r} holds {kind}.")
    return before.astype(object) if levels else before


def records(table: Table, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The case, time and value of each record of a variable. One in subjects has always held."""
    refuse_empty_episodes(table.cohort._records, name)
    if name in table.cohort.names("subjects") and name not in table.filled:
        values = table.by_subject(name)[table.subject]
        case, time = np.arange(len(table)), np.full(len(table), -np.inf)
    else:
        values, case, time = (
            table.values(name),
            table.visit_case,
            table.cohort.visit_time[table.visit],
        )
    known = ~pd.isna(values)
    case, time, values = case[known], time[known], values[known]
    clash = (np.diff(case) == 0) & (time[1:] == time[:-1]) & (values[1:] != values[:-1])
    if clash.any():
        raise DataError(
            f"step({name}) has two values at one time for id {table.ids(case[1:][clash])}. "
            "Keep one of them in measurements."
        )
    return case, time, values
