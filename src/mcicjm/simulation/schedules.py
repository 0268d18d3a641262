"""The plan of a study: who enters, when they are seen, and when follow-up stops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.additions import with_entry
from mcicjm.data.records import Roles
from mcicjm.data.tables import Table, as_pandas
from mcicjm.design import Design
from mcicjm.design.entry import lacks_entry
from mcicjm.design.extrapolation import warn_before_follow_up
from mcicjm.errors import DataError, ModelError, first_few, suggest
from mcicjm.spec.base import is_number

MOST_ROWS = 50_000_000
# Working columns of a schedule, under names that no table of a user has.
SUBJECT, REPEAT, ATTENDED = "\0subject", "\0repeat", "\0attended"


def due(marker: str) -> str:
    """The working column that says whether a visit has a reading of this marker."""
    return f"\0due {marker}"


@dataclass(frozen=True)
class Entrants:
    """The subjects in order of id, with no outcome yet.

    ``given`` is the user's table, and ``order`` its rows in order of id. ``history`` is how
    far back each subject attends the visits of a common schedule.
    """

    given: Table
    order: np.ndarray
    frame: pd.DataFrame
    entry: np.ndarray
    roles: Roles
    unit: str | None
    history: np.ndarray

    @classmethod
    def read(cls, design: Design, subjects: Any, entry_time: str | None) -> Entrants:
        roles = Roles(
            design.id_name, design.time_name, design.time_name, entry_time, "status", "positive"
        )
        unit, subjects = design.unit, as_pandas(subjects)
        if isinstance(subjects, Cohort):
            if entry_time is not None:
                raise ModelError("A Cohort has its own entry times. Leave out entry_time=.")
            if unit and subjects.unit not in (None, unit):
                raise DataError(
                    f"The cohort is in {subjects.unit}, but the fit is in {unit}. Convert it with "
                    f"cohort.in_unit({unit!r}), and give the schedules in {unit} too."
                )
            roles, unit = subjects.roles, unit or subjects.unit
            subjects = _baseline_table(design, subjects)
        elif isinstance(subjects, pd.DataFrame) and not _has(subjects, roles.id):
            subjects = subjects.assign(**{roles.id: np.arange(1, len(subjects) + 1)})
        given = Table.open("subjects", subjects, roles.id)
        order = given.order()
        frame = given.frame.drop(columns=[roles.exit, roles.status], errors="ignore")
        cohort = Cohort(frame, id=roles.id, time=roles.time, entry_time=roles.entry)
        frame, start = frame.iloc[order].reset_index(drop=True), design.clock.start
        if lacks_entry(design, cohort):
            cohort = with_entry(cohort, start)
            roles = replace(roles, entry=cohort.roles.entry)
            frame[roles.entry] = start
        entry = cohort.entry_time
        warn_before_follow_up(design, entry, "Entry at time")
        # Those who are followed from the start have a history, if the fit's subjects have one.
        first = min([start, *(design.read_between(marker)[0] for marker in design.markers)])
        history = np.where(entry == start, first, entry)
        return cls(given, order, frame, entry, roles, unit, history)

    def __len__(self) -> int:
        return len(self.order)

    def ids(self, rows: Any) -> Any:
        return self.frame[self.roles.id].array[rows]

    def cohort(
        self,
        visits: pd.DataFrame | None,
        exams: pd.DataFrame | None,
        exit: Any,
        status: Any = CENSORED,
    ) -> Cohort:
        """The cohort of these subjects, with this outcome."""
        roles, subjects = self.roles, self.frame.copy()
        subjects.insert(1, roles.exit, exit)
        subjects.insert(2, roles.status, status)
        return Cohort(
            subjects, visits, exams, id=roles.id, time=roles.time, exit_time=roles.exit,
            entry_time=roles.entry, status=roles.status, result=roles.result, unit=self.unit,
            duplicates="keep", genuine=True,
        )  # fmt: skip


def _has(frame: pd.DataFrame, name: str) -> bool:
    return name in [*frame.columns, *frame.index.names]


def _baseline_table(design: Design, cohort: Cohort) -> pd.DataFrame:
    """A cohort's subjects, with the baseline covariates that it keeps in its measurements."""
    frame = cohort.assume_watched().subjects
    for name in cohort.names("measurements"):
        if name in design.kinds and not design.kinds[name].per_visit and name not in frame:
            table, values = cohort.variable(name)
            if table == "subjects":
                frame[name] = values
    return frame


def read_schedule(name: str, schedule: Any, entrants: Entrants) -> pd.DataFrame:
    """A schedule with a row per subject and time, and its subject's position in place of the id."""
    roles, schedule = entrants.roles, as_pandas(schedule)
    if not isinstance(schedule, pd.DataFrame):
        try:
            times = np.atleast_1d(np.asarray(schedule))
            valid = times.ndim == 1 and times.dtype.kind in "iuf"
        except ValueError:
            valid = False
        if not valid:
            raise DataError(
                f"{name} must be a list of times, or a DataFrame with the column {roles.time!r}."
            )
        schedule = pd.DataFrame({roles.time: times})
    common = not _has(schedule, roles.id)
    if common and (size := len(schedule) * len(entrants)) > MOST_ROWS:
        raise DataError(
            f"{name} would have {size:,} rows, and at most {MOST_ROWS:,} are allowed. Use fewer "
            "times, or simulate the subjects in several calls."
        )
    framed = (
        schedule.assign(**{roles.id: "any"}) if common and _has(schedule, roles.time) else schedule
    )
    table = Table.open(name, framed, roles.id, [("time", roles.time)])
    times = table[roles.time].numbers()
    table[roles.time].refuse(np.isnan(times), "is missing", "Give the time, or remove the row.")
    frame = table.frame.drop(columns=roles.id).assign(**{roles.time: times})
    if common:
        rows = np.tile(np.argsort(times, kind="stable"), len(entrants))
        subject = np.repeat(np.arange(len(entrants)), len(times))
        earliest = entrants.history if name == "visits" else entrants.entry
        # Times below 0 are always history for those followed from 0. Late entrants skip ahead.
        begun = (times[rows] >= earliest[subject]) | (entrants.entry[subject] == 0)
        rows, subject = rows[begun], subject[begun]
    else:
        owners = np.argsort(entrants.order)[table.owners(entrants.given)]
        rows = np.lexsort((times, owners))
        subject = owners[rows]
    return frame.iloc[rows].reset_index(drop=True).assign(**{SUBJECT: subject})


def read_visits(visits: Any, columns: Mapping[str, str], entrants: Entrants) -> pd.DataFrame:
    """One table of visits that says which markers are due. ``columns`` has each one's column."""

    def read(schedule: Any, markers: list[str]) -> pd.DataFrame:
        frame = read_schedule("visits", schedule, entrants)
        for marker in markers:
            column = columns[marker]
            frame[due(marker)] = ~_empty(frame[column]) if column in frame else True
        return frame.drop(columns=list(columns.values()), errors="ignore")

    if not isinstance(visits, Mapping):
        return read(visits, list(columns))
    for name in visits.keys() - columns.keys():
        raise ModelError(f"visits= names {name!r}, which is no marker. {suggest(name, columns)}")
    if absent := [name for name in columns if name not in visits] or not visits:
        raise ModelError(
            f"visits= needs a schedule for each marker ({first_few(columns) or 'there are none'})"
            + ". Give [] for one that is never measured." * bool(absent)
        )
    keys = [SUBJECT, entrants.roles.time]
    frames = [read(visits[name], [name]) for name in columns]
    stacked = pd.concat(f.assign(**{REPEAT: f.groupby(keys).cumcount()}) for f in frames)
    flags = [due(name) for name in columns]
    stacked[flags] = stacked[flags].astype(float)
    groups = stacked.groupby([*keys, REPEAT])
    for name, counts in groups.nunique().items():
        if (counts > 1).any():
            raise DataError(f"The schedules in visits= give two values of {name!r} at one visit.")
    merged = groups.first().reset_index().drop(columns=REPEAT)
    merged[flags] = merged[flags] == 1
    return merged


def _empty(values: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(values):
        return values.isna()
    return values.isna() | (values.astype(str).str.strip() == "")


def per_schedule(option: str, value: Any, default: float, most: float) -> dict[str, float]:
    """An option that is one number, or one for the visits and one for the exams."""
    values = dict.fromkeys(["visits", "exams"], default)
    given = value if isinstance(value, Mapping) else dict.fromkeys(values, value)
    for key, number in given.items():
        if key not in values:
            raise ModelError(f"{option}= has no entry {key!r}. {suggest(key, values)}")
        if not (is_number(number) and 0 <= number <= most):
            limit = f"from 0 to {most:g}" if np.isfinite(most) else "of 0 or more"
            raise ModelError(f"{option} must be a number {limit}, not {number!r}.")
    return values | dict(given)


def attend(
    schedule: pd.DataFrame,
    entrants: Entrants,
    jitter: float,
    compliance: float,
    rng: np.random.Generator,
) -> tuple[pd.DataFrame, np.ndarray]:
    """The schedule at its actual times, and which rows are attended.

    A subject's rows at one time are one appointment. Those up to entry are kept, and on time.
    """
    subject, time = schedule[SUBJECT].to_numpy(), schedule[entrants.roles.time].to_numpy()
    first = (np.diff(subject, prepend=-1) != 0) | (np.diff(time, prepend=np.nan) != 0)
    appointment, entry = np.cumsum(first) - 1, entrants.entry[subject]
    attended = (rng.random(first.sum()) < compliance)[appointment] | (time <= entry)
    shift = jitter * rng.standard_normal(first.sum())[appointment]
    if jitter:
        time = np.where(time > entry, entry + np.abs(time + shift - entry), time)
    return schedule.assign(**{entrants.roles.time: time}), attended


def censoring_times(
    censoring: Any, entrants: Entrants, schedules: list[pd.DataFrame], rng: np.random.Generator
) -> np.ndarray:
    """When each subject's follow-up ends if nothing ends it before."""
    entry = entrants.entry
    if censoring is None:
        if not any(map(len, schedules)):
            raise ModelError("With no visits and no exams, censoring= must say when to stop.")
        end = entry.copy()
        for schedule in schedules:
            np.maximum.at(end, schedule[SUBJECT], schedule[entrants.roles.time].to_numpy())
    elif isinstance(censoring, str):
        end = entrants.given[censoring].numbers(infinite=True)[entrants.order]
    elif hasattr(censoring, "isf"):
        # Given that the subject is still there at entry.
        beyond = censoring.sf(entry) * (1 - rng.random(len(entry)))
        end = np.where(beyond > 0, np.maximum(censoring.isf(beyond), entry), np.nan)
    else:
        end = np.asarray(censoring)
        if end.dtype.kind not in "iuf" or end.shape not in ((), entry.shape):
            raise ModelError(
                "censoring must be a time, a column of subjects, one time for each of the "
                f"{len(entry)} subjects, or a distribution such as scipy.stats.uniform(0, 10)."
            )
        end = np.broadcast_to(end.astype(float), entry.shape)[entrants.order]
    if (wrong := ~(np.isfinite(end) & (end >= entry))).any():
        raise DataError(
            f"censoring gives id {first_few(entrants.ids(wrong))} no finite time at or after "
            "entry. It is on the clock of the schedules, and not a length of follow-up."
        )
    return end
