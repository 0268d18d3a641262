"""Finding the table that a covariate lives in."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from mcicjm.data.records import TABLES, Records
from mcicjm.data.tables import name_advice
from mcicjm.data.times import SINGLE_ROUNDING
from mcicjm.errors import DataError


def find_variable(records: Records, name: str, per_visit: bool = False) -> tuple[str, pd.Series]:
    """The table that holds a covariate, and its values there."""
    roles = records.roles
    if name in (roles.exit, roles.status):
        meaning = "when" if name == roles.exit else "how"
        raise DataError(
            f"{name!r} records {meaning} follow-up ended, so it cannot be a covariate: the model "
            "would use the outcome to predict itself. Remove it from the formula."
            + f" For a trend over time, write {roles.time!r} in its place."
            * (name == roles.exit)
        )
    if name == roles.id:
        raise DataError(
            f"{name!r} identifies the subjects, so it cannot be a covariate. Differences between "
            "subjects belong in the random effects."
        )
    if name == roles.time:
        return "measurements", pd.Series(records.visits.time, name=name, copy=True)
    if name == roles.entry:
        return "subjects", pd.Series(records.entry, name=name, copy=True)

    in_visits = name in records.names("measurements")
    if name in records.names("subjects"):
        values = records.column("subjects", name).numbers_or_labels()
        if in_visits:
            _check_agreement(records, name, values)
        return "subjects", values
    if not in_visits:
        raise _unknown(records, name)

    column = records.column("measurements", name)
    if name in records.limits:
        column.refuse(
            records.readings(name).censored,
            "is beyond an assay limit",
            "Such a value can be used only in a marker, not in a covariate.",
        )
    if per_visit or (baseline := records.constant(name)) is None:
        return "measurements", column.numbers_or_labels()
    return "subjects", replace(
        column, values=baseline, ids=records.ids.to_numpy()
    ).numbers_or_labels()


def _check_agreement(records: Records, name: str, baseline: pd.Series) -> None:
    column = records.column("measurements", name)
    at_visits = column.numbers_or_labels().to_numpy()
    expected = baseline.to_numpy()[records.visits.subject]
    if at_visits.dtype == expected.dtype == float:
        same = np.isclose(at_visits, expected, rtol=SINGLE_ROUNDING, atol=0)
    else:
        same = at_visits.astype(object) == expected.astype(object)
    column.refuse(
        ~same & pd.notna(at_visits) & pd.notna(expected),
        f"differs from subjects[{name!r}]",
        "A formula could mean either: rename or remove one of the two columns.",
    )


def _unknown(records: Records, name: str) -> DataError:
    if name in records.names("exams"):
        return DataError(f"{name!r} is a column of exams, and is needed here in subjects.")
    names = [records.roles.time, *(name for table in TABLES for name in records.names(table))]
    advice = name_advice(name, names)
    return DataError(f"Neither subjects nor measurements has a column {name!r}. {advice}")
