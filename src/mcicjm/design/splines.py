"""Natural cubic splines with the columns of R's ``ns``."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mcicjm.errors import ModelError


def choose_knots(values: np.ndarray, df: int, boundary: Sequence[float]) -> list[float]:
    """Interior knots at quantiles of the values between the boundary knots."""
    low, high = boundary
    levels = np.arange(1, df) / df
    inside = values[(values >= low) & (values <= high)]
    strictly = inside[(inside > low) & (inside < high)]
    # Tied values, such as everyone's first visit at 0, can put two knots in one place.
    for pool in (inside, strictly, np.unique(strictly)):
        if len(pool) or df == 1:
            knots = np.quantile(pool, levels).tolist() if df > 1 else []
            if np.all(np.diff([low, *knots, high]) > 0):
                return knots
    raise ModelError(f"there are too few distinct values for df={df}. Lower df, or give knots=.")


def natural_spline(x: np.ndarray, knots: Sequence[float], boundary: Sequence[float]) -> np.ndarray:
    """The basis without an intercept, continued as straight lines past the boundary knots."""
    from scipy.interpolate import BSpline

    low, high = boundary
    if not np.all(np.diff([low, *knots, high]) > 0):
        raise ModelError(f"the knots must rise strictly between the boundary {low:g} and {high:g}.")
    sequence = np.r_[[low] * 4, knots, [high] * 4]
    identity = np.eye(len(knots) + 4)[:, 1:]
    curvature = BSpline(sequence, identity, 3)([low, high], 2)
    straight_ends = np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    spline = BSpline(sequence, identity @ straight_ends, 3)
    inside = np.clip(x, low, high)
    basis, outside = spline(inside), np.flatnonzero(x != inside)
    basis[outside] += spline(inside[outside], 1) * (x - inside)[outside, None]
    return basis
