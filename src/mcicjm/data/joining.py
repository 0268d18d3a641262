"""Bringing columns into the measurements, from wherever else a cohort holds them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from mcicjm.data.records import Records, Rows


def join_visits(records: Records, more: Rows) -> Records:
    """Add sorted rows of other columns: to the visits at their times, or else as new visits."""
    sides = []
    for side, rows in enumerate([records.visits, more]):
        keys = pd.DataFrame({"subject": rows.subject, "time": rows.time})
        sides.append(
            keys.assign(repeat=keys.groupby(list(keys)).cumcount(), **{f"row{side}": keys.index})
        )
    joined = sides[0].merge(sides[1], "outer", ["subject", "time", "repeat"], sort=True)
    parts = [
        rows.others.reindex(joined[f"row{side}"].fillna(-1).astype(int)).reset_index(drop=True)
        for side, rows in enumerate([records.visits, more])
    ]
    subject, time = joined["subject"].to_numpy(np.int64), joined["time"].to_numpy(float)
    visits = Rows(subject, time, np.zeros(len(time), bool), pd.concat(parts, axis=1))
    return records.with_visits(visits)


def with_exam_columns(records: Records, names: Collection[str]) -> Records:
    """Those of these columns that only the exams have, as measurements at the exams' times."""
    elsewhere = {*records.names("subjects"), *records.names("measurements")}
    chosen = [name for name in records.names("exams") if name in names and name not in elsewhere]
    if not chosen:
        return records
    exams = replace(records.exams, others=records.exams.others[chosen])
    return join_visits(records, exams.take(exams.others.notna().any(axis=1).to_numpy()))


def with_marker(records: Records, response: Collection[str]) -> Records:
    """Put a marker's column back if it was taken for a baseline covariate, for never changing."""
    if any(
        name in records.names(table) for name in response for table in ("measurements", "exams")
    ):
        return records
    for name in response:
        if name in records.lifted and name in records.others:
            values = records.others[name].iloc[records.visits.subject]
            moved = records.with_column("measurements", name, values)
            return replace(moved, others=records.others.drop(columns=name))
    return records
