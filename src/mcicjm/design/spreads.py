"""How much markers and columns vary, measured so that neither a wild value nor a trend counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mcicjm.design.formulas import INTERCEPT, Column
from mcicjm.design.outcomes import Outcome, Rows
from mcicjm.errors import DataError, first_few

# A value is wild if it lies this many times the 10% to 90% range outside it: 9 SDs, if normal.
_FENCE = 3.0


def is_ordinary(values: np.ndarray) -> np.ndarray:
    """Which values are not wild. If most are the same, the range is that of the others and it."""
    middle = np.median(values)
    others = values[values != middle]
    pool = others if 0 < len(others) < len(values) / 2 else values
    low, high = np.quantile(pool, [0.1, 0.9], method="nearest")
    low, high = min(low, middle), max(high, middle)
    return np.abs(values - (low + high) / 2) <= (0.5 + _FENCE) * (high - low)


def ordinary_rows(values: np.ndarray) -> np.ndarray:
    """Of columns shaped (columns, rows), the rows with no wild value, if they tell them apart."""
    kept = np.ones(values.shape[1], bool)
    for column in values:
        kept &= is_ordinary(column)
    if kept.all():
        return kept
    sd = values.std(axis=1)
    scaled = (values - values.mean(axis=1, keepdims=True))[sd > 0] / sd[sd > 0, None]
    ranks = [np.linalg.matrix_rank(covariance(own), 1e-13) for own in (scaled, scaled[:, kept])]
    return kept | (ranks[1] < ranks[0])


def covariance(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=1, keepdims=True)
    return centred @ centred.T / max(values.shape[1], 1)


def unique_spread(
    mean: np.ndarray, covariance: np.ndarray, names: Sequence[str], owner: str
) -> np.ndarray:
    """Each column's SD once the others are accounted for. Refuses collinear columns.

    A prior scaled by this stays weak for a column that others nearly explain, as in a polynomial
    or an interaction with an uncentred covariate.
    """
    sd = np.sqrt(np.maximum(np.diag(covariance), 0))
    if (constant := sd <= 1e-9 * np.abs(mean)).any():
        raise DataError(
            f"In the formula of {owner!r}, {first_few(np.array(names)[constant])} is the same in "
            "every row, so its effect cannot be estimated. Leave it out."
        )
    values, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    if len(values) and values[0] < 1e-11:
        involved = np.abs(vectors[:, values < 1e-11]).max(axis=1) > 1e-4
        raise DataError(
            f"In the formula of {owner!r}, the columns {first_few(np.array(names)[involved], 8)} "
            "are collinear, so their effects cannot be told apart. Leave one out, or center() a "
            "covariate that is far from 0 before taking its powers."
        )
    return sd / np.sqrt((vectors**2 / values).sum(axis=1))


def column_spreads(
    columns: Sequence[Column], values: np.ndarray, owner: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean (0 if there is no intercept), and its spread apart from the others."""
    values = values[:, ordinary_rows(values)]
    names, mean = [column.name for column in columns], values.mean(axis=1)
    if INTERCEPT not in names:
        second = values @ values.T / values.shape[1]
        return np.zeros_like(mean), unique_spread(0 * mean, second, names, owner)
    others = covariance(values[1:])
    spread = unique_spread(mean[1:], others, names[1:], owner)
    at_zero = 1 + mean[1:] @ np.linalg.solve(others, mean[1:])
    return mean, np.r_[at_zero**-0.5, spread]


@dataclass(frozen=True)
class RoughFit:
    """A least-squares fit of an outcome's fixed effects, on roughly the scale of its link.

    Attributes
    ----------
    centre, scale
        The mean and SD of the readings.
    coefficients
        Those of the columns given.
    about_mean, within
        The readings' SD about that mean trajectory, and about each subject's own distance from it.
    """

    centre: float
    scale: float
    coefficients: np.ndarray
    about_mean: float
    within: float

    @classmethod
    def of(cls, outcome: Outcome, groups: Sequence[Rows], columns: np.ndarray) -> RoughFit:
        y, offset = (np.concatenate([getattr(g, f) for g in groups]) for f in ("limit", "offset"))
        case = np.concatenate([rows.frame.case for rows in groups])
        given = {n: np.concatenate([g.columns[n] for g in groups]) for n in groups[0].columns}
        rough = outcome.family.rough_link(y) - offset
        kept = is_ordinary(rough) | (is_ordinary(y) & (np.mean(y == np.median(y)) > 0.5))
        given = {name: values[kept] for name, values in given.items()}
        centre, scale = outcome.family.spread(y[kept], offset[kept], given)
        rough = centre + scale * (rough - rough[kept].mean()) / (rough[kept].std() or 1)
        kept &= ordinary_rows(columns)
        sizes = np.abs(columns).max(axis=1, initial=1e-300)
        # Beside a strong trend, a reading may be wild only once that is taken out. But where most
        # readings are the same, or beyond a limit, all the others would seem so.
        exact = sum(len(rows) for rows in groups if rows.kind == "exact")
        varied = min(exact / len(y), np.mean(y != np.median(y))) > 0.5
        for _ in range(2):
            coefficients = np.linalg.lstsq(columns[:, kept].T / sizes, rough[kept])[0] / sizes
            residual = rough - coefficients @ columns
            kept &= is_ordinary(residual) | (not varied)
        residual, case = residual[kept], np.unique(case[kept], return_inverse=True)[1]
        within = residual - (np.bincount(case, residual) / np.bincount(case))[case]
        about_mean = max(float(residual.std()), 1e-3 * scale)
        return cls(centre, scale, coefficients, about_mean, max(within.std(), 0.01 * about_mean))
