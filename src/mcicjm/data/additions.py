"""What a model adds to a checked cohort: an entry that it lacks, and the plan after its end."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data.cohort import Cohort
from mcicjm.data.joining import with_exam_columns, with_marker
from mcicjm.data.records import TABLES, Rows


def with_entry(cohort: Cohort, entry: ArrayLike) -> Cohort:
    """The cohort with these stated times of entry. A record that ended earlier ends at entry."""
    records, name = cohort._records, cohort.roles.entry or "entry_time"
    taken = {column for table in TABLES for column in records.frame(table)}
    while not cohort.roles.entry and name in {*taken, *records.roles.of("subjects")}:
        name += "_"
    times, roles = np.full(len(cohort), entry, float), replace(records.roles, entry=name)
    exit = np.maximum(records.exit, times)
    return cohort._of(replace(records, roles=roles, entry=times, exit=exit))


def with_later_visits(
    cohort: Cohort, whole: Cohort, rows: np.ndarray, columns: Collection[str]
) -> Cohort:
    """A cohort that was cut from ``whole``, with these later visits back, but only these columns.

    The visits lie after the end of follow-up, which stays as it is.
    """
    records, own, later = cohort._records, cohort._records.visits, whole._records.visits.take(rows)
    subject, time = np.r_[own.subject, later.subject], np.r_[own.time, later.time]
    others = pd.concat([own.others, later.others], ignore_index=True)
    hidden = np.outer(np.arange(len(time)) >= len(own), ~others.columns.isin(columns))
    visits = Rows(subject, time, np.zeros(len(time), bool), others.mask(hidden))
    return cohort._of(records.with_visits(visits.take(np.argsort(subject, kind="stable"))))


def with_readings(cohort: Cohort, column: str) -> Cohort:
    """The cohort with a marker's column among its measurements, wherever it held that."""
    return cohort._of(with_exam_columns(with_marker(cohort._records, [column]), [column]))
