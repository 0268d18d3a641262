"""Who was a case: what every measure of accuracy reads, however it was worked out."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from mcicjm.design.splines import choose_knots, natural_spline
from mcicjm.errors import ModelError


class Cases:
    """Each row's chance of being a case, and its weight. Here both are taken as known.

    A row counts as ``ill`` cases and ``well`` controls. If the records cannot tell who is a case,
    ``note`` says why, and the values are NaN.
    """

    def __init__(self, case: np.ndarray, weight: np.ndarray, note: str = "") -> None:
        self.case, self.weight, self.note = case, weight, note
        self.ill, self.well = weight * case, weight * (1 - case)

    @staticmethod
    def unknown(count: int, note: str) -> Cases:
        return Cases(np.full(count, np.nan), np.full(count, np.nan), note)

    def trials(self, among: np.ndarray | bool) -> float:
        """How many subjects of known status these rows are worth, for when none is a case."""
        weight = self.weight * among
        return weight.sum() ** 2 / (weight @ weight)

    def errors(self, d_ill: np.ndarray, d_well: np.ndarray) -> np.ndarray:
        """Each measure's error as a sum of independent terms, whose squares add to its variance.

        The arguments are the derivatives by ``ill`` and ``well``, shaped (measures, rows).
        The result has a column for each row's influence. Any further columns are errors from
        outside the cohort, such as the doubt about an exam's sensitivity. A measure must not change
        if all weights are doubled.
        """
        return d_ill * self.ill + d_well * self.well


def log_odds(risk: np.ndarray) -> np.ndarray:
    """logit(risk), with risks kept a millionth away from 0 and 1."""
    return special.logit(risk.clip(1e-6, 1 - 1e-6))


def standardised(values: np.ndarray) -> np.ndarray:
    """With mean 0 and SD 1, or all 0 if they differ only by rounding."""
    spread = values.std()
    return (values - values.mean()) / spread if spread > 1e-8 else np.zeros(values.shape)


def curve_basis(values: np.ndarray, df: int, at: np.ndarray | None = None) -> np.ndarray:
    """A natural spline of the values: a straight line, and then bends that are orthogonal to it.

    Over the values each column has mean 0 and SD 1. Few distinct values give fewer columns.
    """
    at, distinct = values if at is None else at, len(np.unique(values.round(6)))
    both = np.r_[values, at]
    columns = [np.ones(len(both)), both][:distinct]
    for size in range(min(df, distinct - 1), 1, -1):
        boundary = np.quantile(values, [0.02, 0.98]).tolist()
        try:
            knots = choose_knots(values, size, boundary)
            columns = [columns[0], *natural_spline(both, knots, boundary).T]
        except ModelError:
            continue
        # The spline holds the line, which takes the place of its last column.
        columns = [columns[0], both, *columns[1:-1]]
        break
    matrix = np.column_stack(columns)
    triangle = np.linalg.qr(matrix[: len(values)], mode="r")
    triangle *= np.sign(np.diag(triangle))[:, None]
    return np.linalg.solve(triangle.T, matrix[len(values) :].T).T[:, 1:] * np.sqrt(len(values))


class Covariates:
    """What censoring may depend on, from a column for each covariate.

    Attributes
    ----------
    numbers
        The numeric columns, standardised.
    categories
        The rows of each combination of labels. With no labels, all rows are under "".
    """

    def __init__(self, values: np.ndarray) -> None:
        table = pd.DataFrame(values).infer_objects()
        numbers, self._labels = table.select_dtypes("number"), table.select_dtypes(exclude="number")
        columns = [standardised(column) for column in numbers.to_numpy(float).T]
        self.numbers = np.reshape(columns, (len(columns), len(table))).T
        names = pd.Series([", ".join(map(repr, row)) for row in self._labels.to_numpy()])
        self.categories = {str(name): rows for name, rows in names.groupby(names).indices.items()}

    def matrix(self) -> np.ndarray:
        """The numbers, and an indicator of each label."""
        indicators = [pd.get_dummies(column, dtype=float) for _, column in self._labels.items()]
        return np.hstack([self.numbers, *(own - own.mean() for own in indicators)])
