"""Plain interval-censored data, (left, right], restated as examinations."""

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


def records_from_intervals(
    subjects: Any, measurements: Any, event: str, left: str, right: str, options: Options
) -> Records:
    """A negative exam at each left end above 0, and a positive one at each finite right end."""
    roles, event = options.roles, event_name(event)
    required = [("left", left), ("right", right)]
    table = Table.open("subjects", subjects, roles.id, required, roles.outcome)
    start, end = _ends(table, left, right)
    negative, positive = start > 0, np.isfinite(end)
    exams = pd.DataFrame(
        {
            roles.id: np.concatenate([table.id.ids[negative], table.id.ids[positive]]),
            roles.time: np.concatenate([start[negative], end[positive]]),
            roles.result: np.repeat([False, True], [negative.sum(), positive.sum()]),
        }
    )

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
    return replace(records, notes=table.notes + records.notes)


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
            valid & (start > end),
            f"is after {right!r}",
            "Correct ends that are swapped. Only for a subject with no event, leave the right end "
            "empty.",
        ),
        (
            valid & (start > 0) & (snap(end, start) == start),
            f"equals {right!r}",
            "The interval (left, right] is then empty. Give the time of the last negative exam; "
            "events whose times are known exactly belong in the status column of a Cohort.",
        ),
    ]
    for rows, problem, remedy in checks:
        with problems.collect():
            table[left].refuse(rows, problem, remedy)
    problems.raise_any()
    return start, end
