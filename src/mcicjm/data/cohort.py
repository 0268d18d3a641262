"""The cohort: subjects, measurements and examinations, checked and sorted."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data import description
from mcicjm.data.checking import Options, check_tables
from mcicjm.data.columns import Column
from mcicjm.data.dates import records_from_dates
from mcicjm.data.endings import Dates
from mcicjm.data.intervals import records_from_intervals
from mcicjm.data.limits import Readings
from mcicjm.data.outcomes import CENSORED, event_name, read_status
from mcicjm.data.records import Records, Roles, Rows
from mcicjm.data.selection import positions_of, read_positions, time_for_each
from mcicjm.data.times import unit_name
from mcicjm.data.variables import find_variable
from mcicjm.errors import DataError
from mcicjm.log import logger


class Cohort:
    """The data of a study, checked and sorted. A cohort never changes once it is made.

    Parameters
    ----------
    subjects : pandas.DataFrame
        One row per subject: id, end of follow-up, status and baseline covariates. A cohort for
        prediction needs no status, and then no end of follow-up: it is taken to be the subject's
        last measurement or exam. If events went unrecorded before that end, the time is in a
        column ``watched_until``, or ``watched_until_death`` and so on for a single event.
    measurements : pandas.DataFrame, optional
        One row per visit: id, time, a column per marker, and time-varying covariates.
    exams : pandas.DataFrame, optional
        One row per examination: id, time and result.
    id, time, status, result : str
        The names of those columns.
    exit_time : str, optional
        The column of `subjects` with the end of follow-up. By default it has the name `time`.
    entry_time : str, optional
        The column of `subjects` with the time of delayed entry. By default all enter at 0.
    censored : str or list of str
        The status, or statuses, to treat as censoring.
    codes : dict, optional
        The meaning of a numeric status, as in ``{0: "censored", 1: "transplant", 2: "death"}``.
        A status of only 0 and 1, or yes and no, needs none when there is one event.
    unit : {"days", "weeks", "months", "years"}, optional
        The unit of all times. A year is 365.25 days, and a month is a twelfth of that.
    after_exit : {"refuse", "drop"}
        What to do with measurements and exams after the end of follow-up.
    missing_result : {"refuse", "skip"}
        What to do with exams that have no result.
    duplicates : {"refuse", "drop", "keep"}
        What to do with a visit or exam that repeats another. Keep only those taken separately.
    limits : dict, optional
        Assay limits by marker, as in ``{"psa": {"lower": "lod", "upper": 1000}}``: each is a
        number or a column, and a reading at or beyond it is censored there. ``"between": (a, b)``
        names two columns that bound the reading in rows where the marker is empty. Readings
        written as ``"<0.05"`` need no entry.

    Raises
    ------
    DataError
        Listing every problem found, each with its remedy. Covariates and markers are checked
        when a model uses them, so other columns may hold anything.
    """

    __slots__ = ("_records",)

    def __init__(
        self,
        subjects: pd.DataFrame,
        measurements: pd.DataFrame | None = None,
        exams: pd.DataFrame | None = None,
        *,
        id: str = "id",
        time: str = "time",
        exit_time: str | None = None,
        entry_time: str | None = None,
        status: str = "status",
        result: str = "positive",
        censored: str | Iterable[str] = CENSORED,
        codes: Mapping[Any, str] | None = None,
        unit: str | None = None,
        after_exit: Literal["refuse", "drop"] = "refuse",
        missing_result: Literal["refuse", "skip"] = "refuse",
        duplicates: Literal["refuse", "drop", "keep"] = "refuse",
        limits: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        options = Options(
            id, time, exit_time, entry_time, status, result, censored, codes, unit,
            after_exit, missing_result, limits, duplicates,
        )  # fmt: skip
        self._records = _logged(check_tables(subjects, measurements, exams, options))

    @classmethod
    def _of(cls, records: Records) -> Self:
        cohort = cls.__new__(cls)
        cohort._records = records
        return cohort

    @classmethod
    def from_dates(
        cls,
        subjects: pd.DataFrame,
        measurements: pd.DataFrame | None = None,
        exams: pd.DataFrame | None = None,
        *,
        origin: str,
        events: Mapping[str, str] | None = None,
        last_seen: str | None = None,
        closing: Mapping[str, Any] | None = None,
        date: str = "date",
        exam_date: str | None = None,
        hidden: str | None = None,
        entry: str | None = None,
        unit: str = "years",
        after_last_seen: Literal["refuse", "keep", "censor"] = "refuse",
        id: str = "id",
        result: str = "positive",
        after_exit: Literal["refuse", "drop"] = "refuse",
        missing_result: Literal["refuse", "skip"] = "refuse",
        duplicates: Literal["refuse", "drop", "keep"] = "refuse",
        limits: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Self:
        """Make a cohort from calendar dates, counted in whole days.

        Follow-up ends at the earliest event, and later rows are cut and counted in `notes`.
        The derived columns are called ``time``, ``status`` and ``entry_time``.

        Parameters
        ----------
        subjects, measurements, exams : pandas.DataFrame
            As for `Cohort`, with dates in place of times and no status.
        origin : str
            The column of `subjects` with the date of time 0.
        events : dict, optional
            Each event's column of dates, empty for those who did not have it. Of two events on
            one day, the one listed first counts.
        last_seen : str, optional
            The column with the date of last contact, up to which events are known. With neither
            this nor `events`, the cohort is for prediction, and each record ends at its last row.
        closing : dict, optional
            For each event that comes from a register, the last day that the register covers: a
            date, or a column of `subjects`. Follow-up then runs on after `last_seen`, but only
            for these events.
        date : str
            The column of dates in `measurements`.
        exam_date : str, optional
            The column of dates in `exams`. By default it has the name `date`.
        hidden : str, optional
            The name of the event that exams detect. Follow-up then ends at the first positive
            exam, unless another event is on an earlier day. By default the record goes on.
        entry : str, optional
            The column with the date of delayed entry.
        unit : {"days", "weeks", "months", "years"}
            The unit of the derived times.
        after_last_seen : {"refuse", "keep", "censor"}
            What to do with any other event that is dated after `last_seen`. Keep it if, for those
            without it, `last_seen` is the last day on which it would have been heard of. Censor
            if `last_seen` is a cut-off. At a last visit, that drops every death between visits.
        after_exit : {"refuse", "drop"}
            What to do with rows after `last_seen`.
        id, result, missing_result, duplicates, limits
            As for `Cohort`.
        """
        frames = {"subjects": subjects, "measurements": measurements, "exams": exams}
        events = {} if events is None else events
        exam_date = date if exam_date is None else exam_date
        dates = Dates(
            origin, events, last_seen, date, exam_date, hidden, entry, after_last_seen,
            {} if closing is None else closing,
        )  # fmt: skip
        options = Options(
            id=id, result=result, unit=unit, after_exit=after_exit,
            missing_result=missing_result, limits=limits, duplicates=duplicates,
        )  # fmt: skip
        return cls._of(_logged(records_from_dates(frames, dates, options)))

    @classmethod
    def from_intervals(
        cls,
        subjects: pd.DataFrame,
        measurements: pd.DataFrame | None = None,
        *,
        event: str,
        left: str = "left",
        right: str = "right",
        id: str = "id",
        time: str = "time",
        exit_time: str | None = None,
        entry_time: str | None = None,
        status: str = "status",
        censored: str | Iterable[str] = CENSORED,
        codes: Mapping[Any, str] | None = None,
        unit: str | None = None,
        after_exit: Literal["refuse", "drop"] = "refuse",
        duplicates: Literal["refuse", "drop", "keep"] = "refuse",
        limits: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Self:
        """Make a cohort from intervals (left, right] in which an event happened.

        Each interval becomes a negative exam at its left end and a positive one at its right.

        Parameters
        ----------
        subjects, measurements : pandas.DataFrame
            As for `Cohort`. An end of follow-up and a status in `subjects` are kept; without
            them, follow-up ends at the last exam.
        event : str
            The name of the event.
        left, right : str
            The columns of `subjects` with the ends. `left` is 0 or empty when the first exam
            was positive, and `right` is empty or infinite when no exam was.
        id, time, exit_time, entry_time, status, censored, codes, unit
            As for `Cohort`.
        after_exit, duplicates, limits
            As for `Cohort`.
        """
        options = Options(
            id, time, exit_time, entry_time, status, censored=censored, codes=codes, unit=unit,
            after_exit=after_exit, limits=limits, duplicates=duplicates,
        )  # fmt: skip
        records = records_from_intervals(subjects, measurements, event, left, right, options)
        return cls._of(_logged(records))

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
    def watched_events(self) -> list[str]:
        """The events that have an end of watch of their own, such as a register's closing date."""
        return [event for event in self._records.watched if event]

    def watched_until(self, event: str) -> np.ndarray:
        """Up to when this event would have been recorded: for each subject, its exit or earlier."""
        return _read_only(self._records.watched_until(event))

    def assume_watched(self, until: ArrayLike = np.inf) -> Self:
        """The cohort with no unrecorded event up to a time, as a prediction from then assumes."""
        return self._of(self._records.assume_watched(time_for_each("until", until, len(self))))

    def names(self, table: str) -> list[str]:
        """The covariates and markers in ``"subjects"``, ``"measurements"`` or ``"exams"``."""
        return self._records.names(table)

    def column(self, table: str, name: str) -> pd.Series:
        """A column, checked: floats with NaN for gaps, or a Categorical of the labels in use."""
        return self._records.column(table, name).numbers_or_labels()

    def variable(self, name: str) -> tuple[str, pd.Series]:
        """Where a formula's variable lives, and its values as `column` gives them.

        A column of measurements that has one value per subject, repeated at every visit, is
        reported as a column of ``"subjects"``.
        """
        return find_variable(self._records, name)

    def readings(self, name: str) -> Readings:
        """A marker's readings as lower and upper bounds, one pair per visit."""
        return self._records.readings(name)

    def select(self, ids: Any) -> Self:
        """The cohort of one id or of several, in the cohort's own order."""
        return self.take(positions_of(ids, self._records.ids))

    def take(self, positions: ArrayLike) -> Self:
        """The subjects at these positions, in this order. A repeated position repeats its id."""
        return self._of(self._records.take(read_positions(positions, len(self))))

    def until(self, landmark: ArrayLike) -> Self:
        """What was known at a time, one for all or one each. Those still followed are censored."""
        return self._of(self._records.until(time_for_each("landmark", landmark, len(self))))

    def keeping(self, *, visits: Any = slice(None), exams: Any = slice(None)) -> Self:
        """The same subjects and outcomes, with only the visits and exams that masks select."""
        records = self._records
        visits, exams = records.visits.take(visits), records.exams.take(exams)
        return self._of(dataclasses.replace(records, visits=visits, exams=exams))

    def without_exams(self) -> Self:
        """The cohort with no exams, so that a day of detection can be fitted as an exact time."""
        return self._of(dataclasses.replace(self._records, exams=Rows.absent()))

    def stop_at_first_positive(self, event: str) -> Self:
        """End each record at its first positive exam, with `event` as the status."""
        stopped = self._records.stop_at_first_positive(event_name(event))
        return self._of(_logged(stopped, start=len(self.notes)))

    def in_unit(self, unit: str) -> Self:
        """The same cohort with all its times in another unit. Covariates stay as they are."""
        return self._of(self._records.in_unit(unit_name(unit)))

    def with_column(self, table: str, name: str, values: ArrayLike) -> Self:
        """Add or replace a column, by position. A replaced marker loses its ``limits=``."""
        return self._of(self._records.with_column(table, name, values))

    def with_outcome(self, exit_time: ArrayLike, status: ArrayLike | None) -> Self:
        """Replace the end of follow-up and the status, and cut the rows after the new end.

        A subject whose follow-up gets longer counts as watched for every event throughout.
        """
        records, labels = self._records, None
        if status is not None:
            values = pd.Series(np.broadcast_to(np.asarray(status, dtype=object), len(self)))
            labels = read_status(Column("subjects", "status", values, records.ids.to_numpy()))
        cut = records.with_outcome(time_for_each("exit_time", exit_time, len(self)), labels)
        return self._of(records.noting_cut(cut, "the new end of follow-up"))


def require_cohort(cohort: object) -> None:
    if not isinstance(cohort, Cohort):
        raise DataError(f"Expected a Cohort, not a {type(cohort).__name__}: put the tables in one.")
    if not len(cohort):
        raise DataError("The cohort has no subjects.")


def _logged(records: Records, start: int = 0) -> Records:
    for note in records.notes[start:]:
        logger.info(note)
    return records


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
