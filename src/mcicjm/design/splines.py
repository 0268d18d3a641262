"""Natural cubic splines with the columns of R's ``ns``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mcicjm.errors import ModelError
from mcicjm.spec.base import is_number
from mcicjm.spec.blurring import above, below, quantiles


def learn_knots(
    x: np.ndarray,
    subject: np.ndarray,
    clock: Sequence[float] | None,
    df: Any = None,
    knots: Any = None,
    boundary: Any = None,
) -> dict[str, list[float]]:
    """The knots and boundary of ``ns`` with these options. ``clock`` is given if x is the time."""
    x, subject = x[np.isfinite(x)], subject[np.isfinite(x)]
    if boundary is None and clock is not None:
        start, end = clock
        boundary = below(x, subject) if x.min(initial=start) < start else start, end
    elif boundary is None:
        if len(x) < 2:
            raise ModelError(
                "it needs finite values that vary. Check for a logarithm of 0 or less."
            )
        boundary = below(x, subject), above(x, subject)
    if not _is_numbers(boundary) or len(boundary) != 2:
        raise ModelError("boundary must be two numbers, as in boundary=[0, 10].")
    if not (knots is None or is_number(knots) or _is_numbers(knots)):
        raise ModelError("knots must be numbers, as in knots=[1, 3].")
    if knots is None:
        if df not in range(1, 51):
            raise ModelError("give df= as a whole number from 1 to 50, or give knots=.")
        knots = choose_knots(x, int(df), boundary, subject)
    elif df not in (None, np.size(knots) + 1):
        raise ModelError("df must be one more than the number of knots. Leave it out.")
    return {"boundary": [float(end) for end in boundary], "knots": np.ravel(knots).tolist()}


def _is_numbers(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(map(is_number, values))


def choose_knots(
    values: np.ndarray, df: int, boundary: Sequence[float], subject: np.ndarray | None = None
) -> list[float]:
    """Interior knots at quantiles of the values between the boundary knots.

    If ``subject`` says whose the values are, the quantiles are blurred, as those of a fit must be.
    """
    low, high = boundary
    levels = np.arange(1, df) / df
    inside = np.flatnonzero((values >= low) & (values <= high))
    strictly = np.flatnonzero((values > low) & (values < high))
    distinct = strictly[np.unique(values[strictly], return_index=True)[1]]
    # Tied values, such as everyone's first visit at 0, can put two knots in one place.
    for pool in (inside, strictly, distinct):
        if len(pool) or df == 1:
            knots = np.quantile(values[pool], levels) if df > 1 else np.zeros(0)
            if subject is not None and df > 1 and np.all(np.diff([low, *knots, high]) > 0):
                knots = quantiles(values[pool], levels, subject[pool])
            if np.all(np.diff([low, *knots, high]) > 1e-9 * (high - low)):
                return knots.tolist()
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
