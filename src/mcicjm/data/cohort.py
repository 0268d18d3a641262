"""The cohort: subjects, measurements and examinations, checked and sorted."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data.checking import Options, check_tables
from mcicjm.data.columns import Column
from mcicjm.data.contents import Contents
from mcicjm.data.dates import records_from_dates
from mcicjm.data.endings import Dates
from mcicjm.data.episodes import records_from_episodes
from mcicjm.data.intervals import records_from_intervals
from mcicjm.data.joining import with_pauses_of
from mcicjm.data.merged import records_from_table
from mcicjm.data.outcomes import CENSORED, event_name, read_status
from mcicjm.data.records import Records, Rows
from mcicjm.data.selection import positions_of, read_mask, read_positions, time_for_each
from mcicjm.data.times import unit_name
from mcicjm.errors import DataError
from mcicjm.log import logger


class Cohort(Contents):
    """The data of a study, checked and sorted. A cohort never changes once it is made.

    Parameters
    ----------
    subjects : pandas.DataFrame, or a Polars or Arrow table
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
    unit : {"hours", "days", "weeks", "months", "years"}, optional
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
    long : tuple of str, optional
        For `measurements` with a row per laboratory result, the columns with the name of the test
        and with its value. Each test becomes a column.
    genuine : str, list of str or True
        The columns whose extreme values are real. In others, a model refuses a placeholder such
        as 999, and a value that is wildly far from the rest.

    Raises
    ------
    DataError
        Listing every problem found, each with its remedy. Covariates and markers are checked
        when a model uses them, so other columns may hold anything.
    """

    __slots__ = ()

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
        long: tuple[str, str] | None = None,
        genuine: str | Iterable[str] | bool = (),
    ) -> None:
        options = Options(
            id, time, exit_time, entry_time, status, result, censored, codes, unit,
            after_exit, missing_result, limits, duplicates, long, genuine,
        )  # fmt: skip
        self._records = _logged(check_tables(subjects, measurements, exams, options))

    @classmethod
    def _of(cls, records: Records) -> Self:
        cohort = cls.__new__(cls)
        cohort._records = records
        return cohort

    @classmethod
    def from_table(
        cls, visits: pd.DataFrame, exams: pd.DataFrame | None = None, **options: Any
    ) -> Self:
        """Make a cohort from one merged table, with a row per visit.

        Parameters
        ----------
        visits : pandas.DataFrame
            The measurements, with each subject's end of follow-up, status and baseline covariates
            repeated in its rows, or given in the first. A subject with no visit has one row with
            no time. Rows with a value in the column `result` are exams.
        exams : pandas.DataFrame, optional
            The exams, if they are in a table of their own.
        **options
            As for `Cohort`. With a status, `exit_time` is needed, since `time` is the visit's.
        """
        records = records_from_table(visits, exams, Options.given("from_table", options))
        return cls._of(_logged(records))

    @classmethod
    def from_episodes(
        cls,
        episodes: pd.DataFrame,
        measurements: pd.DataFrame | None = None,
        exams: pd.DataFrame | None = None,
        *,
        start: str = "start",
        stop: str = "stop",
        status: str = "status",
        after_event: Literal["refuse", "drop"] = "refuse",
        **options: Any,
    ) -> Self:
        """Make a cohort from rows (start, stop], as for a Cox model with changing covariates.

        A subject enters at its first start and leaves at its last stop. It is not at risk in any
        hole between its rows. Columns that change become measurements at each start, for
        ``step()``, and the others are baseline covariates.

        Parameters
        ----------
        episodes : pandas.DataFrame
            Each row's id, start, stop and status, and the covariates that hold during it.
        measurements, exams : pandas.DataFrame, optional
            As for `Cohort`.
        start, stop, status : str
            The names of those columns. The status says what happened at the row's stop.
        after_event : {"refuse", "drop"}
            What to do with rows after a subject's first event.
        **options
            As for `Cohort`, without `entry_time` and `exit_time`.
        """
        given = Options.given(
            "from_episodes", options | {"status": status}, "entry_time", "exit_time"
        )
        frames = episodes, measurements, exams
        return cls._of(_logged(records_from_episodes(frames, start, stop, after_event, given)))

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
        censored: str | Iterable[str] = CENSORED,
        after_exit: Literal["refuse", "drop"] = "refuse",
        missing_result: Literal["refuse", "skip"] = "refuse",
        duplicates: Literal["refuse", "drop", "keep"] = "refuse",
        limits: Mapping[str, Mapping[str, Any]] | None = None,
        long: tuple[str, str] | None = None,
        genuine: str | Iterable[str] | bool = (),
    ) -> Self:
        """Make a cohort from calendar dates, counted in whole days unless `unit` is hours.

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
        unit : {"hours", "days", "weeks", "months", "years"}
            The unit of the derived times.
        after_last_seen : {"refuse", "keep", "censor"}
            What to do with any other event that is dated after `last_seen`. Keep it if, for those
            without it, `last_seen` is the last day on which it would have been heard of. Censor
            if `last_seen` is a cut-off. At a last visit, that drops every death between visits.
        after_exit : {"refuse", "drop"}
            What to do with rows after `last_seen`.
        id, result, censored, missing_result, duplicates, limits, long, genuine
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
            id=id, result=result, censored=censored, unit=unit, after_exit=after_exit,
            missing_result=missing_result, limits=limits, duplicates=duplicates, long=long,
            genuine=genuine,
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
        long: tuple[str, str] | None = None,
        genuine: str | Iterable[str] | bool = (),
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
            was positive, and `right` is empty or infinite when no exam was. Equal ends are an
            exact time.
        id, time, exit_time, entry_time, status, censored, codes, unit
            As for `Cohort`.
        after_exit, duplicates, limits, long, genuine
            As for `Cohort`.
        """
        options = Options(
            id, time, exit_time, entry_time, status, censored=censored, codes=codes, unit=unit,
            after_exit=after_exit, limits=limits, duplicates=duplicates, long=long, genuine=genuine,
        )  # fmt: skip
        records = records_from_intervals(subjects, measurements, event, left, right, options)
        return cls._of(_logged(records))

    def assume_watched(self, until: ArrayLike = np.inf) -> Self:
        """The cohort with no unrecorded event up to a time, as a prediction from then assumes."""
        return self._of(self._records.assume_watched(time_for_each("until", until, len(self))))

    def select(self, ids: Any) -> Self:
        """The cohort of one id or of several, in the cohort's own order."""
        return self.take(positions_of(ids, self._records.ids))

    def take(self, positions: ArrayLike) -> Self:
        """The subjects at these positions, in this order. A repeated position repeats its id."""
        return self._of(self._records.take(read_positions(positions, len(self))))

    def until(self, landmark: ArrayLike) -> Self:
        """What was known at a time, one for all or one each. Those still followed are censored."""
        return self._of(self._records.until(time_for_each("landmark", landmark, len(self))))

    def keeping(self, *, visits: ArrayLike | None = None, exams: ArrayLike | None = None) -> Self:
        """The same subjects, outcomes and time at risk, with the visits and exams masks select."""
        records = self._records
        kept_visits = records.visits.take(read_mask("visits", visits, len(records.visits)))
        kept_exams = records.exams.take(read_mask("exams", exams, len(records.exams)))
        kept = with_pauses_of(records.with_visits(kept_visits), records)
        return self._of(dataclasses.replace(kept, exams=kept_exams))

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
