"""What a cohort shows of itself. The rest of ``Cohort`` makes cohorts and changes them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import description
from mcicjm.data.intervals import exact_widths
from mcicjm.data.limits import Readings
from mcicjm.data.pauses import Pauses, find_pauses
from mcicjm.data.records import Records, Roles
from mcicjm.data.variables import find_variable


class Contents:
    """Read-only views of checked records."""

    __slots__ = ("_records",)
    _records: Records

    def __len__(self) -> int:
        return len(self._records.ids)

    def __repr__(self) -> str:
        return description.as_text(self._records)

    def _repr_html_(self) -> str:
        return description.as_html(self._records)

    def describe(self, by: str | None = None) -> pd.DataFrame:
        """The descriptive table of a paper.

        Parameters
        ----------
        by : str, optional
            A baseline covariate, or the status column, whose groups each get a column.

        Returns
        -------
        pandas.DataFrame
            Text cells, indexed by variable and statistic, with the column ``"all"`` first.
            Percentages are of the subjects whose value is known.
        """
        return description.describe(self._records, by)

    @property
    def subjects(self) -> pd.DataFrame:
        """A sorted copy of the subjects, with the status as labels."""
        return self._records.tidy("subjects")

    @property
    def measurements(self) -> pd.DataFrame | None:
        """A sorted copy of the measurements, or None if there was no such table."""
        return self._records.tidy("measurements")

    @property
    def exams(self) -> pd.DataFrame | None:
        """A sorted copy of the exams with boolean results, or None if there was no such table."""
        return self._records.tidy("exams")

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences that count everything cut, dropped, skipped or censored."""
        return self._records.notes

    @property
    def rules(self) -> dict[str, Any]:
        """The rule behind each status that ``derive_endpoint`` gave."""
        return dict(self._records.rules)

    @property
    def unit(self) -> str | None:
        """The unit of time in the plural, if it was stated."""
        return self._records.unit

    @property
    def keeps_duplicates(self) -> bool:
        """Whether rows that repeat others were declared to be separate evidence."""
        return self._records.keeps_duplicates

    @property
    def genuine(self) -> tuple[str, ...] | bool:
        """The columns whose extreme values were declared to be real, or True for all."""
        return self._records.genuine

    @property
    def roles(self) -> Roles:
        """The names of the columns that have a fixed meaning."""
        return self._records.roles

    @property
    def id_name(self) -> str:
        """The name of the id column."""
        return self._records.roles.id

    @property
    def time_name(self) -> str:
        """The name of the time column of measurements and exams."""
        return self._records.roles.time

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids as given, in the order of every per-subject array."""
        return self._records.ids.copy(deep=True)

    @property
    def entry_time(self) -> np.ndarray:
        """When each subject's follow-up began."""
        return _read_only(self._records.entry)

    @property
    def exit_time(self) -> np.ndarray:
        """When each subject's follow-up ended."""
        return _read_only(self._records.exit)

    @property
    def status(self) -> np.ndarray | None:
        """How each subject's follow-up ended: ``"censored"`` or an event. None if not given."""
        return None if self._records.status is None else _read_only(self._records.status)

    @property
    def origin(self) -> np.ndarray | None:
        """The date of each subject's time 0, if the cohort was made from dates."""
        return None if self._records.origin is None else _read_only(self._records.origin)

    @property
    def visit_subject(self) -> np.ndarray:
        """For each visit, its subject's position in `ids`."""
        return _read_only(self._records.visits.subject)

    @property
    def visit_time(self) -> np.ndarray:
        """The time of each visit, ascending within each subject."""
        return _read_only(self._records.visits.time)

    @property
    def exam_subject(self) -> np.ndarray:
        """For each exam, its subject's position in `ids`."""
        return _read_only(self._records.exams.subject)

    @property
    def exam_time(self) -> np.ndarray:
        """The time of each exam, ascending within each subject, with negatives first in a tie."""
        return _read_only(self._records.exams.time)

    @property
    def exam_positive(self) -> np.ndarray:
        """Whether each exam was positive."""
        return _read_only(self._records.exams.positive)

    @property
    def exact_widths(self) -> np.ndarray:
        """For a subject whose hidden event has an exact time, the gap between its two exams."""
        return exact_widths(self._records)

    @property
    def watched_events(self) -> list[str]:
        """The events that have an end of watch of their own, such as a register's closing date."""
        return [event for event in self._records.watched if event]

    def watched_until(self, event: str) -> np.ndarray:
        """Up to when this event would have been recorded: for each subject, its exit or earlier."""
        return _read_only(self._records.watched_until(event))

    @property
    def pauses(self) -> Pauses:
        """The times between entry and exit at which a subject was at risk of no event."""
        return find_pauses(self._records)

    def names(self, table: str) -> list[str]:
        """The covariates and markers in ``"subjects"``, ``"measurements"`` or ``"exams"``."""
        return self._records.names(table)

    def column(self, table: str, name: str) -> pd.Series:
        """A column, checked: floats with NaN for gaps, or a Categorical of the labels in use."""
        return self._records.column(table, name).numbers_or_labels()

    def variable(self, name: str, per_visit: bool = False) -> tuple[str, pd.Series]:
        """Where a formula's variable lives, and its values as `column` gives them.

        A column of measurements that has one value per subject, repeated at every visit, is
        reported as a column of ``"subjects"``, unless it is known to be one that may change.
        """
        return find_variable(self._records, name, per_visit)

    def readings(self, name: str) -> Readings:
        """A marker's readings as lower and upper bounds, one pair per visit."""
        return self._records.readings(name)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
