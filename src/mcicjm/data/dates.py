"""Deriving times, the end of follow-up and the status from calendar dates."""

from __future__ import annotations

import datetime
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.checking import ENTRY_TIME, Options, check_choice, check_names, check_tables
from mcicjm.data.columns import DATE_AS_TEXT, Column, counted, number
from mcicjm.data.endings import Dates, Days, Ending, find_ending
from mcicjm.data.extremes import is_genuine, wild_values
from mcicjm.data.outcomes import CENSORED, event_name, read_results
from mcicjm.data.records import TABLES, Records, tally
from mcicjm.data.tables import Table, open_tables, respelt
from mcicjm.data.times import DAYS_IN, unit_name
from mcicjm.data.watches import OTHER_EVENTS, watch_column, watched_event
from mcicjm.errors import DataError, Problems, first_few, suggest

_FROM_NUMBERS = (
    'For a spreadsheet\'s day numbers, use pd.to_datetime(..., unit="D", origin="1899-12-30"); '
    'the origin is "1960-01-01" for those of SAS and Stata, and "1970-01-01" for those of R. '
    'For numbers such as 20240131, use pd.to_datetime(column.astype("Int64").astype("string"), '
    'format="%Y%m%d").'
)
# The first and last days of common date formats, and what people type for "never".
_PLACEHOLDERS = np.array(
    ["1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1901-01-01", "1904-01-01",
     "1960-01-01", "1970-01-01", "2099-01-01", "2099-12-31", "2100-01-01"],
    "datetime64[D]",
)  # fmt: skip
_EARLIEST, _LATEST, _DECADE = np.datetime64("1753-01-01"), np.datetime64("2262-01-01"), 3653


class _Calendar:
    """Reads dates as whole days, so that a sample at noon on the last day is not after it.

    If the times are to be in hours, it keeps the time of day.
    """

    def __init__(self, options: Options) -> None:
        self.by_hour, self.genuine = unit_name(options.unit) == "hours", options.genuine_columns
        self.whole: list[str] = []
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
            local = [self._without_zone(stamp).to_datetime64() for stamp in stamps]
            moments = column.spread(local, np.datetime64("NaT", "us"), "datetime64[us]")
        else:
            zones = [values.dt.tz]
            moments = self._without_zone(values.dt).to_numpy(dtype="datetime64[us]")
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
        elif (~gaps).sum() >= 5 and column.table != "closing":
            self.whole.append(str(column))
        numbers = np.where(gaps, np.nan, days.astype(np.int64))
        if not is_genuine(column.name, self.genuine):
            _refuse_placeholders(column, days, numbers)
        return numbers + self.by_hour * ((moments - days) / np.timedelta64(1, "D"))

    def _without_zone(self, moments: Any) -> Any:
        """Hours are those that passed, even when the clocks changed. Days are the local ones."""
        return (
            moments.tz_convert(None) if self.by_hour and moments.tz else moments.tz_localize(None)
        )

    def check_clocks(self) -> None:
        if self.by_hour and self.whole and self.with_clock:
            raise DataError(
                f"{', '.join(self.whole)} has no time of day, so in hours it would count as "
                f"midnight, before that day's rows of {self.with_clock[0]}. Give it one, as with "
                '+ pd.Timedelta(hours=23, minutes=59), or use unit="days".'
            )
        if len(self.zones) > 1:
            found = ", ".join(f"{column} in {zone}" for zone, column in self.zones.items())
            raise DataError(
                f"The dates are in different time zones ({found}), so their days may not match. "
                "If they are plain days, drop the zones with .dt.tz_localize(None). If they are "
                "moments with a time of day, bring them to the local zone with .dt.tz_convert."
            )


def _refuse_placeholders(column: Column, days: np.ndarray, numbers: np.ndarray) -> None:
    coded = np.isin(days, _PLACEHOLDERS)
    rest = numbers[~coded & ~np.isnan(numbers)]
    low, high = (rest.min(), rest.max()) if len(rest) else (np.inf, -np.inf)
    wrong = coded & ((numbers < low - _DECADE) | (numbers > high + _DECADE))
    # With no other dates to go by, these may well be somebody's birthday.
    wrong &= bool(len(rest)) | ~np.isin(days, np.array(["1960-01-01", "1970-01-01"], "M8[D]"))
    wrong |= (days <= _EARLIEST) | (days >= _LATEST)
    if len(rest):
        wrong |= wild_values(numbers - np.median(rest)) & (
            abs(numbers - np.median(rest)) > 3 * _DECADE
        )
    column.refuse(
        wrong,
        f"has what looks like a placeholder or a slip: {first_few(np.unique(days[wrong]), 3)}",
        "Correct it, or make it NaT if there is no such date. For an event, NaT says that it did "
        "not happen, so one on an unknown day needs your best date. If it is real, pass "
        f"genuine={[column.name]}.",
    )


def records_from_dates(frames: Mapping[str, Any], dates: Dates, options: Options) -> Records:
    """Turn dates into times and check the result as any other tables."""
    _check_arguments(dates)
    per_unit = DAYS_IN[unit_name(options.unit)]
    problems, calendar = Problems(), _Calendar(options)
    of_exams = [("exam_date", dates.exam_date), ("result", options.result)]
    required = [dates.subject_columns(), [("date", dates.date)], of_exams]
    check_names(pair for pairs in required for pair in pairs)
    tables = open_tables(options.id, frames, dict(zip(TABLES, required, strict=True)), problems)
    problems.raise_any()
    notes = [note for table in tables.values() for note in table.notes]
    subjects = tables.pop("subjects")

    days: dict[Any, np.ndarray] = {}
    row_days, owners = {}, {}
    for option, name in dates.subject_columns():
        with problems.collect():
            days[name] = calendar.days(subjects[name], complete=option in ("origin", "entry"))
    closing = {}
    for event, given in dates.closing.items():
        with problems.collect():
            closing[event] = _closing_days(subjects, event, given, calendar)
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
        calendar.check_clocks()
    problems.raise_any()
    if calendar.with_clock and not calendar.by_hour:
        notes.append(f"Ignored the time of day in {', '.join(calendar.with_clock)}.")

    origin = days[dates.origin]
    detected = np.full(len(origin), np.inf)
    if dates.hidden is not None:
        positive &= row_days["exams"] >= origin[owners["exams"]]
        np.minimum.at(detected, owners["exams"][positive], row_days["exams"][positive])
    unused = [name for name in subjects.frame if watched_event(name) is not None]
    unused = [name for name in unused if name not in days]
    notes += [f"Ignored subjects[{name!r}]: see closing=." for name in unused]
    if dates.last_seen is None and not dates.events:
        status, derived = np.full(len(origin), CENSORED), {}
        ending = Ending(np.full(len(origin), np.inf), status, np.zeros(len(origin), bool), {})
        outcome = _outcome_columns(subjects, options, days)
        notes += [f"Ignored subjects[{name!r}], as there is no last_seen=." for name in outcome]
        unused += outcome
    else:
        seen = days.get(dates.last_seen, np.full(len(origin), np.nan))
        if len(closing) == len(dates.events) > 0 and dates.hidden is None:
            # No event depends on the last contact, so the last row can stand for a missing one.
            last_row = origin.copy()
            for name in tables:
                np.maximum.at(last_row, owners[name], row_days[name])
            seen = np.where(np.isnan(seen), last_row, seen)
        ending = find_ending(subjects, dates, Days(days, closing, seen, detected), notes)
        derived = {options.time: (ending.day - origin) / per_unit, options.status: ending.status}
        # With no visits and no event but the registers', there is no clinic to keep watch.
        if closing and (tables or len(closing) < len(dates.events)):
            derived[watch_column(OTHER_EVENTS)] = (ending.watches[OTHER_EVENTS] - origin) / per_unit
        for event in map(event_name, closing):
            derived[watch_column(event)] = (ending.watches[event] - origin) / per_unit
    if dates.entry is not None:
        # Whoever entered before the origin was under observation from the origin on.
        derived[ENTRY_TIME] = np.maximum(days[dates.entry] - origin, 0) / per_unit
        options = replace(options, entry_time=ENTRY_TIME)
    timed = {"subjects": _restated(subjects, [*days, *unused], derived, notes)}
    for name, table in tables.items():
        owner = owners[name]
        times = {options.time: (row_days[name] - origin[owner]) / per_unit}
        # A row after last_seen contradicts it, and is left for after_exit= to decide.
        cut = (row_days[name] > ending.day[owner]) & ending.by_event[owner]
        if cut.any():
            notes.append(
                f"Cut {counted(cut.sum(), name.removesuffix('s'))} after the event that ended "
                f"follow-up{tally(ending.status[owner[cut]])}."
            )
        if closing:
            late = ~cut & (row_days[name] > ending.watches[OTHER_EVENTS][owner])
            with problems.collect():
                notes += _after_last_seen(table[dates.column_of(name)], late, dates, options)
            cut |= late
        timed[name] = _restated(table, [dates.column_of(name)], times, notes)[~cut]
    problems.raise_any()

    records = check_tables(
        timed["subjects"], timed.get("measurements"), timed.get("exams"), options
    )
    if dates.hidden is not None:
        records = records.stop_at_first_positive(event_name(dates.hidden))
    origin_dates = np.round(origin[subjects.order()] * 86_400).astype(np.int64).astype("M8[s]")
    return replace(records, notes=(*notes, *records.notes), origin=origin_dates)


def _closing_days(subjects: Table, event: str, given: Any, calendar: _Calendar) -> np.ndarray:
    """The last day on which a register would have recorded each subject's event."""
    if isinstance(given, str):
        subjects[given].refuse(
            subjects[given].missing,
            "is missing",
            f"closing= needs a date for everyone. From dates of emigration, make it with "
            f"subjects[{given!r}].fillna(last_day).clip(upper=last_day).",
        )
        return calendar.days(subjects[given])
    values = pd.Series([given]).repeat(len(subjects.frame))
    return calendar.days(Column("closing", event, values, subjects.id.ids), complete=True)


def _after_last_seen(column: Column, late: np.ndarray, dates: Dates, options: Options) -> list[str]:
    """Refuse, or count, the rows after the last contact of those whom a register follows on."""
    if options.after_exit != "drop":
        column.refuse(
            late,
            f"is after {dates.last_seen!r}",
            'Correct the date of last contact. To leave these rows out, pass after_exit="drop".',
        )
    dropped = counted(late.sum(), column.table.removesuffix("s"))
    return [f"Dropped {dropped} after {dates.last_seen!r}."] * bool(late.any())


def _check_arguments(dates: Dates) -> None:
    check_choice("after_last_seen", dates.after_last_seen, ("refuse", "keep", "censor"))
    if not isinstance(dates.events, Mapping):
        raise DataError('events= must map each event to its date column, as in {"death": "dod"}.')
    example = 'as in {"death": pd.Timestamp("2024-12-31")}'
    if not isinstance(dates.closing, Mapping):
        raise DataError(f"closing= must map events to their registers' last days, {example}.")
    for event, day in dates.closing.items():
        if event not in dates.events:
            raise DataError(
                f"closing= names {event!r}, which is not in events=. {suggest(event, dates.events)}"
            )
        is_date = isinstance(day, datetime.date | np.datetime64) and not pd.isna(day)
        if not (is_date or (isinstance(day, str) and not DATE_AS_TEXT.fullmatch(day))):
            raise DataError(
                f"closing[{event!r}] must be one date, {example}, or the name of a column of "
                "subjects."
            )
    given = [*dates.events, *([] if dates.hidden is None else [dates.hidden])]
    if len(given) > len(dates.closing) and dates.last_seen is None:
        raise DataError(
            "events= and hidden= need last_seen=, the date on which a subject with no event is "
            "censored, unless every event is in closing=. A cohort for prediction needs none of "
            "them."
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


def _restated(
    table: Table, dates: list[str], derived: dict[str, np.ndarray], notes: list[str]
) -> pd.DataFrame:
    """The table with the derived columns in place of its dates."""
    taken = [name for name in derived if name in table and name not in dates]
    notes += [f"Replaced {table.name}[{name!r}] with what the dates give." for name in taken]
    return table.frame.drop(columns=dates + taken).assign(**derived)
