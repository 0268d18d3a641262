"""Finding the table that a covariate lives in."""

from __future__ import annotations

import numpy as np
import pandas as pd

from mcicjm.data.records import Records
from mcicjm.data.tables import name_advice
from mcicjm.data.times import SINGLE_ROUNDING
from mcicjm.errors import DataError


def find_variable(records: Records, name: str) -> tuple[str, pd.Series]:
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
    values = column.numbers_or_labels()
    baseline = _constant_values(records, values)
    return ("measurements", values) if baseline is None else ("subjects", baseline)


def _constant_values(records: Records, values: pd.Series) -> pd.Series | None:
    """Each subject's one value. A gap rules this out, because nothing is carried forward."""
    subject = records.visits.subject
    first = np.flatnonzero(np.diff(subject, prepend=-1))
    if len(first) < len(records.ids) or values.isna().any():
        return None
    plain = (values if values.dtype == float else values.cat.codes).to_numpy()
    if (plain != plain[first][subject]).any():
        return None
    return values.iloc[first].reset_index(drop=True)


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
        return DataError(
            f"{name!r} is a column of exams. A covariate must be in subjects or in measurements."
        )
    names = [records.roles.time, *records.names("subjects"), *records.names("measurements")]
    advice = name_advice(name, names)
    return DataError(f"Neither subjects nor measurements has a column {name!r}. {advice}")
