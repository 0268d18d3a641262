"""Bringing columns into the measurements, from wherever else a cohort holds them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from mcicjm.data.pauses import NOT_AT_RISK, find_pauses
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


def with_lifted(records: Records, names: Collection[str]) -> Records:
    """Put those of these columns that were taken for baseline covariates back at their times."""
    lifted = records.lifted
    for name in (name for name in lifted.names if name in names and name in records.others):
        values, visits, rows = records.others[name], records.visits, lifted.rows
        if name not in visits.others:
            if lifted.at_visits:
                rows = Rows.at(np.r_[visits.subject, rows.subject], np.r_[visits.time, rows.time])
            column = values.iloc[rows.subject].reset_index(drop=True).to_frame()
            records = join_visits(records, replace(rows, others=column))
        records = replace(records, others=records.others.drop(columns=name))
    return records


def with_exam_kind(records: Records, name: str) -> Records:
    """Give the exams a column that was taken for a baseline covariate, for being in every row."""
    if name not in records.lifted.names or name in {*records.visits.others, *records.exams.others}:
        return records
    return records.with_column("exams", name, records.others[name].iloc[records.exams.subject])


def with_marker(records: Records, response: Collection[str]) -> Records:
    """Put a marker's column back if it was taken for a baseline covariate, for never changing."""
    timed = {*records.names("measurements"), *records.names("exams")}
    lifted = [name for name in response if name in records.lifted.names and name in records.others]
    if timed.intersection(response).difference(lifted):
        return records
    return with_lifted(records, sorted(lifted, key=lambda name: name not in timed)[:1])


def with_pauses_of(records: Records, whole: Records) -> Records:
    """Records that lost some visits, with the time not at risk that those visits marked."""
    if np.array_equal(find_pauses(records), find_pauses(whole)):
        return records
    marks = replace(whole.visits, others=whole.visits.others[[NOT_AT_RISK]])
    visits = replace(records.visits, others=records.visits.others.drop(columns=NOT_AT_RISK))
    marked = marks.others[NOT_AT_RISK].notna().to_numpy()
    return join_visits(replace(records, visits=visits), marks.take(marked))
