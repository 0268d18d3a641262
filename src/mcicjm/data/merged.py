"""One table with a row per visit, in which each subject's outcome and covariates are repeated."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.checking import ENTRY_TIME, Options, check_tables
from mcicjm.data.columns import counted
from mcicjm.data.constants import Constancy, one_row_each
from mcicjm.data.limits import parse_limits
from mcicjm.data.pauses import NOT_AT_RISK
from mcicjm.data.records import Lifted, Records, Rows
from mcicjm.data.tables import Table, name_advice
from mcicjm.data.watches import watched_event
from mcicjm.errors import DataError, Problems, first_few


def records_from_table(frame: Any, exams: Any, options: Options) -> Records:
    """Divide the columns among the three tables, and check those."""
    roles = options.roles
    required = [*options.required["subjects"], *options.required["measurements"]]
    if exams is None and roles.result != Options.result:
        required.append(("result", roles.result))
    table = Table.open("visits", frame, roles.id, required, [("status", roles.status)])
    if roles.exit == roles.time and roles.status in table:
        raise DataError(
            f"visits has a status, so name the column with each subject's end of follow-up in "
            f"exit_time=. {roles.time!r} is the time of the visit. "
            + name_advice("exit_time", table.frame.columns.drop([roles.id, roles.time]))
        )
    subjects, lifted, copied = _subjects(table, options)
    rows = table.frame.drop(columns=subjects.columns.drop([roles.id, *copied]))
    notes = list(table.notes)
    if copied:
        notes.append(f"Took {first_few(copied, 20)} from each subject's first visit.")
    own = rows.columns.drop([roles.id, *copied])
    filled = pd.DataFrame({name: table[name].codes() >= 0 for name in own})
    # A subject with no visit has one row all the same, for its outcome.
    is_visit = filled.any(axis=1).to_numpy()
    only_exam = np.zeros(len(rows), bool)
    if exams is None and roles.result in table:
        is_exam, others = (
            filled[roles.result].to_numpy(),
            filled.drop(columns=roles.of("exams")[1:]),
        )
        of_rows = _of_rows(options)
        of_exams = [x for x in others if x not in of_rows and not np.any(others[x] > is_exam)]
        maybe = [name for name in copied if (table[name].missing | is_exam).all()]
        exams = rows.loc[is_exam, [*roles.of("exams"), *of_exams, *maybe]]
        # Where every row is an exam, nothing says which columns are the exams' alone.
        moved = of_exams if (is_visit & ~is_exam).any() else []
        rows = rows.drop(columns=[roles.result, *moved])
        is_read = others.drop(columns=moved).any(axis=1).to_numpy()
        is_read = np.logical_or.reduce([is_read, *(~table[name].missing for name in copied)])
        only_exam = is_exam & ~is_read
        is_visit = is_visit & ~only_exam
        notes.append(
            f"Took {counted(len(exams), 'row')} with a value of {roles.result!r} as exams."
        )
    records = check_tables(subjects, rows[is_visit], exams, options)
    ordered = Table.open("subjects", subjects, roles.id)
    owner = np.argsort(ordered.order())[table.owners(ordered)]
    stood = Rows.at(owner[only_exam], table[roles.time].numbers()[only_exam]).up_to(records.exit)
    names = tuple(name for name in records.names("subjects") if name in {*lifted, *copied})
    return replace(records, notes=(*notes, *records.notes), lifted=Lifted(names, stood, True))


def _of_rows(options: Options) -> set[str]:
    """The columns that belong to the visits, whatever they hold."""
    names = {options.time, options.result, NOT_AT_RISK, *(options.long or ())}
    for marker, limits in parse_limits(options.limits).items():
        names |= {marker, *limits.columns()}
    return names


def _subjects(table: Table, options: Options) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The subjects, the covariates that all their rows repeat, and those that some leave empty."""
    roles, of_rows = options.roles, _of_rows(options)
    subject, count = table.groups()
    time = table[roles.time].numbers()
    # A row with no time, as REDCap gives to the baseline form, is as early as any.
    earliest = ~(time > pd.Series(time).groupby(subject).transform("min").to_numpy())
    outcome = {*roles.of("subjects"), ENTRY_TIME} - {roles.time}
    outcome |= {name for name in table.frame if watched_event(name) is not None}

    baseline, lifted, copied, problems = {}, list[str](), list[str](), Problems()
    for name in (name for name in dict.fromkeys(table.frame) if name not in of_rows):
        with problems.collect():
            column = table[name]
            constancy = Constancy.of(column, subject, count)
            if name in outcome:
                column.refuse(
                    constancy.differs, "changes within a subject", _advice(roles.id, name)
                )
            elif (
                constancy.differs.any()
                or not np.isin(subject[constancy.gaps], subject[earliest & ~column.missing]).all()
            ):
                continue
            else:
                (copied if constancy.gaps.any() else lifted).append(name)
            baseline[name] = one_row_each(column, constancy)
    problems.raise_any()
    return pd.DataFrame(baseline), lifted, copied


def _advice(id: str, name: str) -> str:
    return (
        "If the rows are (start, stop] intervals, use Cohort.from_episodes. If each subject's "
        "latest row holds its true value, sort by time and repeat that with "
        f'visits.groupby({id!r})[{name!r}].transform("last").'
    )
