"""Deriving times, the end of follow-up and the status from calendar dates."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.checking import Options, check_choice, check_names, check_tables
from mcicjm.data.columns import Column, counted, number
from mcicjm.data.outcomes import CENSORED, event_name, read_results
from mcicjm.data.records import TABLES, Records, tally
from mcicjm.data.tables import Table, open_tables, respelt
from mcicjm.data.times import DAYS_IN, unit_name
from mcicjm.errors import DataError, Problems, first_few

ENTRY_TIME = "entry_time"
_FROM_NUMBERS = (
    'For a spreadsheet\'s day numbers, use pd.to_datetime(..., unit="D", origin="1899-12-30"); '
    'for numbers such as 20240131, format="%Y%m%d".'
)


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

    def subject_columns(self) -> list[tuple[str, str]]:
        named = [("origin", self.origin)]
        named += [] if self.last_seen is None else [("last_seen", self.last_seen)]
        named += [("events", column) for column in self.events.values()]
        return named + ([] if self.entry is None else [("entry", self.entry)])

    def column_of(self, table: str) -> str:
        return self.exam_date if table == "exams" else self.date


class _Calendar:
    """Reads dates as whole days, so that a sample at noon on the last day is not after it."""

    def __init__(self) -> None:
        self.zones: dict[str, str] = {}
        self.with_clock: list[str] = []

    def days(self, column: Column, *, complete: bool = False) -> np.ndarray:
        """Days since 1970 by the local calendar, with NaN for the gaps."""
        date_types = (datetime.date, np.datetime64)
        values = column.values
        if not pd.api.types.is_datetime64_any_dtype(values) or isinstance(
            values.dtype, pd.ArrowDtype
        ):
            others = [cell for cell in column.cells if not isinstance(cell, date_types)]
            column.refuse(
                column.spread([not isinstance(x, date_types) for x in column.cells], False, bool),
                f"holds text or numbers where dates are needed: {first_few(others, 3)}",
                "Convert it with pd.to_datetime, stating format= so that days and months cannot "
                "be confused." + f" {_FROM_NUMBERS}" * any(number(x) is not None for x in others),
            )
            stamps = [pd.Timestamp(cell) for cell in column.cells]
            zones = [stamp.tz for stamp in stamps]
            local = [stamp.tz_localize(None).to_datetime64() for stamp in stamps]
            moments = column.spread(local, np.datetime64("NaT", "us"), "datetime64[us]")
        else:
            zones = [values.dt.tz]
            moments = values.dt.tz_localize(None).to_numpy(dtype="datetime64[us]")
        self.zones |= {str(zone): str(column) for zone in zones if zone is not None}
        gaps = np.isnat(moments)
        if complete:
            column.refuse(gaps, "is missing", "Give the date, or remove the row.")
        # By default, pd.to_datetime takes a number for nanoseconds since 1970.
        seconds = np.abs(moments[~gaps].astype(np.int64)) / 1e6
        if 0 < seconds.max(initial=0) < 3600:
            raise column.error(
                ~gaps,
                "is at the start of 1 January 1970, which is what pd.to_datetime makes of numbers",
                _FROM_NUMBERS,
            )
        days = moments.astype("datetime64[D]")
        if (moments != days)[~gaps].any():
            self.with_clock.append(str(column))
        return np.where(gaps, np.nan, days.astype(np.int64))

    def check_zones(self) -> None:
        if len(self.zones) > 1:
            found = ", ".join(f"{column} in {zone}" for zone, column in self.zones.items())
            raise DataError(
                f"The dates are in different time zones ({found}), so their days may not match. "
                "Bring them to one with .dt.tz_convert."
            )


def records_from_dates(frames: Mapping[str, Any], dates: Dates, options: Options) -> Records:
    """Turn dates into times and check the result as any other tables."""
    _check_arguments(dates)
    per_unit = DAYS_IN[unit_name(options.unit)]
    problems, calendar = Problems(), _Calendar()
    of_exams = [("exam_date", dates.exam_date), ("result", options.result)]
    required = [dates.subject_columns(), [("date", dates.date)], of_exams]
    check_names(pair for pairs in required for pair in pairs)
    tables = open_tables(options.id, frames, dict(zip(TABLES, required, strict=True)), problems)
    problems.raise_any()
    notes = [note for table in tables.values() for note in table.notes]
    subjects = tables.pop("subjects")

    days, row_days, owners = {}, {}, {}
    for option, name in dates.subject_columns():
        with problems.collect():
            days[name] = calendar.days(subjects[name], complete=option in ("origin", "entry"))
    for name, table in tables.items():
        with problems.collect():
            row_days[name] = calendar.days(table[dates.column_of(name)], complete=True)
        with problems.collect():
            owners[name] = table.owners(subjects)
    if dates.hidden is not None:
        with problems.collect():
            if "exams" not in tables:
                raise DataError("hidden= needs the exams table, in which the event is found.")
            positive = read_results(tables["exams"][options.result]) == 1
    with problems.collect():
        calendar.check_zones()
    problems.raise_any()
    if calendar.with_clock:
        notes.append(f"Ignored the time of day in {', '.join(calendar.with_clock)}.")

    origin = days[dates.origin]
    detected = np.full(len(origin), np.inf)
    if dates.hidden is not None:
        positive &= row_days["exams"] >= origin[owners["exams"]]
        np.minimum.at(detected, owners["exams"][positive], row_days["exams"][positive])
    if dates.last_seen is None:
        end, status = np.full(len(origin), np.inf), np.full(len(origin), CENSORED)
        derived, unused = {}, _outcome_columns(subjects, options, days)
        notes += [f"Ignored subjects[{name!r}], as there is no last_seen=." for name in unused]
    else:
        end, status = _outcome(subjects, dates, days, detected, notes)
        derived, unused = {options.time: (end - origin) / per_unit, options.status: status}, []
    if dates.entry is not None:
        # Whoever entered before the origin was under observation from the origin on.
        derived[ENTRY_TIME] = np.maximum(days[dates.entry] - origin, 0) / per_unit
        options = replace(options, entry_time=ENTRY_TIME)
    timed = {"subjects": _restated(subjects, [*days, *unused], derived, notes)}
    for name, table in tables.items():
        owner = owners[name]
        times = {options.time: (row_days[name] - origin[owner]) / per_unit}
        # A row after last_seen contradicts it, and is left for after_exit= to decide.
        cut = (row_days[name] > end[owner]) & (status != CENSORED)[owner]
        timed[name] = _restated(table, [dates.column_of(name)], times, notes)[~cut]
        if cut.any():
            notes.append(
                f"Cut {counted(cut.sum(), name.removesuffix('s'))} after the event that ended "
                f"follow-up{tally(status[owner[cut]])}."
            )

    records = check_tables(
        timed["subjects"], timed.get("measurements"), timed.get("exams"), options
    )
    if dates.hidden is not None:
        records = records.stop_at_first_positive(event_name(dates.hidden))
    origin_dates = origin[subjects.order()].astype(np.int64).astype("datetime64[D]")
    return replace(records, notes=(*notes, *records.notes), origin=origin_dates.astype("M8[s]"))


def _check_arguments(dates: Dates) -> None:
    check_choice("after_last_seen", dates.after_last_seen, ("keep", "censor"))
    if not isinstance(dates.events, Mapping):
        raise DataError('events= must map each event to its date column, as in {"death": "dod"}.')
    given = [*dates.events, *([] if dates.hidden is None else [dates.hidden])]
    if given and dates.last_seen is None:
        raise DataError(
            "events= and hidden= need last_seen=, the date on which a subject with no event is "
            "censored. A cohort for prediction needs none of the three."
        )
    if len({event_name(name).casefold() for name in given}) < len(given):
        raise DataError(
            f"An event is named twice among {given}. The hidden event takes its date from the "
            "exams, so it belongs in hidden= and not in events=."
        )


def _outcome_columns(subjects: Table, options: Options, dated: Collection[str]) -> list[str]:
    """The columns that would be taken for an end of follow-up and a status."""
    found = [x for name in (options.time, options.status) for x in respelt(name, subjects.frame)]
    return [name for name in found if name not in dated]


def _outcome(
    subjects: Table,
    dates: Dates,
    days: dict[str, np.ndarray],
    detected: np.ndarray,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    """The day on which each subject's follow-up ended, and how."""
    assert dates.last_seen is not None
    last_seen, problems = days[dates.last_seen], Problems()
    # The first row stands for censoring, and is chosen only when no event has a date.
    labels = np.array([CENSORED, *map(event_name, dates.events)], dtype=object)
    when = np.array([np.full_like(last_seen, np.inf), *(days[x] for x in dates.events.values())])
    when[np.isnan(when)] = np.inf
    end, status = when.min(axis=0), labels[when.argmin(axis=0)]

    late = np.isfinite(end) & (end > last_seen)
    censored = late & (dates.after_last_seen == "censor") | np.isinf(end)
    end = np.where(censored, last_seen, end)
    # A tie goes to the exam: what happens on the day of a positive exam follows from it.
    found = np.isfinite(detected) & ~(detected > end)
    if (late := late & ~found).any():
        done = "Kept" if dates.after_last_seen == "keep" else "Censored"
        notes.append(
            f"{done} {counted(late.sum(), 'event')} dated after {dates.last_seen!r}"
            f"{tally(status[late])}; see after_last_seen=."
        )
    ties = ~censored & ((when == end).sum(axis=0) > 1) & ~found
    status[censored] = CENSORED
    if dates.hidden is not None:
        ties |= found & ~censored & (detected == end)
        end[found], status[found] = detected[found], event_name(dates.hidden)
    if ties.any():
        notes.append(
            f"{counted(ties.sum(), 'subject')} had two events on the last day, and got the first "
            f"in the order of hidden= and events={tally(status[ties])}."
        )
    if later := int((np.isfinite(when) & (when > end))[:, status != CENSORED].sum()):
        notes.append(f"Cut {counted(later, 'event')} after the event that ended follow-up.")

    with problems.collect():
        subjects[dates.last_seen].refuse(
            np.isnan(end), "is missing", "A subject with no event needs a date of last contact."
        )
    for name in dict.fromkeys([dates.last_seen, *dates.events.values()]):
        with problems.collect():
            subjects[name].refuse(
                days[name] < days[dates.origin],
                f"is before {dates.origin!r}",
                "Correct the date, or remove the subject.",
            )
    problems.raise_any()
    return end, status


def _restated(
    table: Table, dates: list[str], derived: dict[str, np.ndarray], notes: list[str]
) -> pd.DataFrame:
    """The table with the derived columns in place of its dates."""
    taken = [name for name in derived if name in table and name not in dates]
    notes += [f"Replaced {table.name}[{name!r}] with what the dates give." for name in taken]
    return table.frame.drop(columns=dates + taken).assign(**derived)
