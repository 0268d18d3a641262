"""Columns that have one value for each group of rows, as a baseline covariate has at visits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from mcicjm.data.columns import Column


class Constancy(NamedTuple):
    """How a column behaves within groups.

    Attributes
    ----------
    row
        For each group, a row that has a value, or else any of its rows, or -1 if it has none.
    known
        For each group, whether it has a value.
    differs
        The rows whose value is not that one.
    gaps
        The rows that are empty although their group has a value.
    """

    row: np.ndarray
    known: np.ndarray
    differs: np.ndarray
    gaps: np.ndarray

    @classmethod
    def of(cls, column: Column, group: np.ndarray, count: int) -> Constancy:
        codes = column.codes()
        row, rows = np.full(count, -1), np.arange(len(group))[::-1]
        for chosen in (rows, rows[codes[rows] >= 0]):
            row[group[chosen]] = chosen
        own, known = codes[row[group]], np.bincount(group[codes >= 0], minlength=count) > 0
        return cls(row, known, (codes != own) & (codes >= 0), (codes != own) & (codes < 0))

    @property
    def is_repeated(self) -> bool:
        """Whether each group has the same cell, or a gap, in all its rows."""
        return not (self.differs.any() or self.gaps.any())


def one_row_each(column: Column, constancy: Constancy) -> pd.Series:
    """Each group's value, in the column's own dtype."""
    return column.values.iloc[constancy.row].reset_index(drop=True)


def repeated_values(column: Column, group: np.ndarray, count: int) -> pd.Series | None:
    """Each group's one value. Any gap rules this out, because nothing is carried forward."""
    constancy = Constancy.of(column, group, count)
    return (
        one_row_each(column, constancy) if constancy.is_repeated and constancy.known.all() else None
    )
