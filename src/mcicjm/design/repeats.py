"""Rows that differ in the user's table, but not in anything that a model reads.

A merge with a table of prescriptions, say, repeats each visit once for every drug.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.columns import repeats
from mcicjm.data.repeats import tied
from mcicjm.design.formulas import Formula
from mcicjm.errors import Problems, first_few
from mcicjm.spec import By, Description, HiddenEvent, Marker

_REMEDY = (
    "Each would count as new evidence. If they are copies, as a merge makes them, leave out the "
    'columns that the model does not use and make the cohort with duplicates="drop". If they were '
    'taken separately, make it with duplicates="keep".'
)


def check_repeats(model: Description, cohort: Cohort, problems: Problems) -> None:
    """Refuse readings and exams that are copies as far as this model can tell."""
    if cohort.keeps_duplicates:
        return
    if (rows := np.flatnonzero(tied(cohort.visit_subject, cohort.visit_time))).size:
        for name, marker in model.markers.items():
            if (copies := _copied_readings(name, marker, cohort, rows)).size:
                problems.add(
                    f"In measurements, id {first_few(cohort.ids[cohort.visit_subject[copies]])} "
                    f"has the same reading of {name!r} more than once at one time. {_REMEDY} If "
                    "the rows differ in another marker, empty the repeated cells."
                )
    if (rows := np.flatnonzero(tied(cohort.exam_subject, cohort.exam_time))).size:
        for event in model.events.values():
            if (
                isinstance(event, HiddenEvent)
                and (copies := _copied_exams(event, cohort, rows)).size
            ):
                problems.add(
                    f"In exams, id {first_few(cohort.ids[cohort.exam_subject[copies]])} has the "
                    f"same result more than once at one time. {_REMEDY} If they are parts of one "
                    "exam, such as a biopsy's cores, give it one row, positive if any part was."
                )


def _copied_readings(name: str, marker: Marker, cohort: Cohort, rows: np.ndarray) -> np.ndarray:
    formula = Formula(marker.formula, name, response=True)
    assert formula.response is not None
    factors = [formula.response, *formula.data_factors()]
    factors += Formula(marker.random, name).data_factors() if isinstance(marker.random, str) else []
    used = {variable for factor in factors for variable in factor.expression.variables}
    frame = _columns(cohort.measurements, used | {*marker.family.columns().values()}, rows)
    read = ~frame.filter(formula.response.expression.variables).isna().all(axis=1).to_numpy()
    keys = [cohort.visit_subject[rows[read]], cohort.visit_time[rows[read]]]
    copies = repeats(keys, frame[read])
    # Where other readings at one time differ, they are replicates, and some agree by chance.
    replicated = copies.sum() < repeats(keys, frame[read].iloc[:, :0]).sum()
    return rows[read][copies & (not replicated)]


def _copied_exams(event: HiddenEvent, cohort: Cohort, rows: np.ndarray) -> np.ndarray:
    kinds = {by.column for by in (event.sensitivity, event.specificity) if isinstance(by, By)}
    keys = [key[rows] for key in (cohort.exam_subject, cohort.exam_time, cohort.exam_positive)]
    return rows[repeats(keys, _columns(cohort.exams, kinds, rows))]


def _columns(table: pd.DataFrame | None, names: set, rows: np.ndarray) -> pd.DataFrame:
    assert table is not None
    return table.iloc[rows, table.columns.isin(names)]
