"""Plain interval-censored data, (left, right], restated as examinations.

An exact time t is the limit of a narrow interval: its density is P(t - w < onset <= t) / w. So it
becomes two exams a hundred-millionth of t apart, which the column ``exact_time`` marks, and the
likelihood divides by w.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.checking import Options, check_tables
from mcicjm.data.outcomes import CENSORED, event_name
from mcicjm.data.records import Records
from mcicjm.data.tables import Table
from mcicjm.data.times import snap
from mcicjm.errors import Problems

EXACT, NARROW = "exact_time", 1e-8


def records_from_intervals(
    subjects: Any, measurements: Any, event: str, left: str, right: str, options: Options
) -> Records:
    """A negative exam at each left end above 0, and a positive one at each finite right end."""
    roles, event = options.roles, event_name(event)
    required = [("left", left), ("right", right)]
    table = Table.open("subjects", subjects, roles.id, required, roles.outcome)
    start, end = _ends(table, left, right)
    exact = (start > 0) & (snap(end, start) == start)
    start, end = np.where(exact, start * (1 - NARROW), start), np.where(exact, start, end)
    negative, positive = start > 0, np.isfinite(end)
    exams = pd.DataFrame(
        {
            roles.id: np.concatenate([table.id.ids[negative], table.id.ids[positive]]),
            roles.time: np.concatenate([start[negative], end[positive]]),
            roles.result: np.repeat([False, True], [negative.sum(), positive.sum()]),
        }
    )
    if exact.any():
        exams[EXACT] = np.concatenate([exact[negative], exact[positive]])

    frame = table.frame.drop(columns=[x for x in (left, right) if x not in roles.of("subjects")])
    # A column that the user named and that is absent is a misspelling, for the checks to refuse.
    if roles.status not in table and roles.status == Options.status:
        if roles.exit in table and roles.exit not in (left, right):
            # Follow-up that goes on after the positive exam did not end in the event.
            exit = table[roles.exit].numbers()
            positive &= snap(end, exit) == exit
        elif options.exit_time is None:
            frame[roles.exit] = np.where(positive, end, start)
        frame[roles.status] = np.where(positive, event, CENSORED)
    records = check_tables(frame, measurements, exams, options)
    return replace(_reopened(records), notes=table.notes + records.notes)


def _reopened(records: Records) -> Records:
    """Part an exact time's two exams, if times in single precision have made them count as one."""
    exams = records.exams
    if EXACT not in exams.others:
        return records
    closed = exams.others[EXACT].to_numpy(bool) & (np.diff(exams.time, append=np.nan) == 0)
    time = np.where(closed & ~exams.positive, exams.time * (1 - NARROW), exams.time)
    return replace(records, exams=replace(exams, time=time))


def exact_widths(records: Records) -> np.ndarray:
    """For each subject, the width of the interval that stands for an exact time, or else NaN."""
    widths, exams = np.full(len(records.ids), np.nan), records.exams
    if EXACT in exams.others:
        gap, marked = np.diff(exams.time), (exams.others[EXACT] == 1).to_numpy(bool, na_value=False)
        pair = marked[1:] & (np.diff(exams.subject) == 0) & (np.diff(1 * exams.positive) == 1)
        pair &= (gap > 0) & (gap < 2 * NARROW * exams.time[1:])
        widths[exams.subject[1:][pair]] = gap[pair]
    return widths


def _ends(table: Table, left: str, right: str) -> tuple[np.ndarray, np.ndarray]:
    problems, ends = Problems(), []
    for name in (left, right):
        with problems.collect():
            ends.append(table[name].numbers(infinite=True))
    problems.raise_any()
    unknown = np.isnan(ends[0]) & np.isnan(ends[1])
    start = np.where(np.isnan(ends[0]) | np.isneginf(ends[0]), 0.0, ends[0])
    end = np.where(np.isnan(ends[1]), np.inf, ends[1])
    valid = (start >= 0) & np.isfinite(start)
    checks = [
        (unknown, f"and {right!r} are both missing", "Give at least one end of the interval."),
        (~valid, "is negative or infinite", "Give the time of the last negative exam, or 0."),
        (
            valid & (start > snap(end, start)),
            f"is after {right!r}",
            "Correct ends that are swapped. Only for a subject with no event, leave the right end "
            "empty.",
        ),
    ]
    for rows, problem, remedy in checks:
        with problems.collect():
            table[left].refuse(rows, problem, remedy)
    problems.raise_any()
    return start, end
