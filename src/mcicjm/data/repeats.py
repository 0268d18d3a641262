"""Visits and exams that are in a table more than once.

Each row counts as new evidence, so a copy makes the model too sure. Two equal assays or exams on
one day can be real, but more often a merge made them, and only the user can tell.
"""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from mcicjm.data.columns import repeats
from mcicjm.data.records import Rows

# What pandas, R, SAS and Stata call a row's number when they write it out.
_ROW_NUMBER = re.compile(r"unnamed: \d+|\.{3}1|index|level_0|_n_?|obs|row[ _.]?(n\w*|id)?", re.I)
# No marker is a different whole number in each of this many rows, with hardly a number skipped.
_ENOUGH_ROWS = 30


def tied(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The rows that share their subject and their time with another."""
    return pd.DataFrame({"subject": subject, "time": time}).duplicated(keep=False).to_numpy()


def find_copies(rows: Rows) -> tuple[np.ndarray, list[str]]:
    """The rows that repeat an earlier one, and the columns of row numbers that were passed over."""
    copies = tied(rows.subject, rows.time).copy()
    if not copies.any():
        return copies, []
    numbering = np.array([_numbers_rows(*column) for column in rows.others.items()], dtype=bool)
    keys = [key[copies] for key in (rows.subject, rows.time, rows.positive)]
    copies[copies.copy()] = repeats(keys, rows.others.loc[copies, ~numbering])
    return copies, list(rows.others.columns[numbering])


def _numbers_rows(name: object, values: pd.Series) -> bool:
    if values.dtype.kind not in "iuf" or values.isna().any() or not values.is_unique:
        return False
    numbers = values.to_numpy(dtype=float)
    counts = len(numbers) >= _ENOUGH_ROWS and np.ptp(numbers) < 1.25 * len(numbers)
    whole = (numbers == np.round(numbers)).all()
    return bool(whole and (counts or _ROW_NUMBER.fullmatch(str(name))))
