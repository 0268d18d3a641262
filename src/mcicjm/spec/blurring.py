"""Extremes and quantiles that are no single subject's value.

A fit keeps its knots and its span of time, and is sent to other people. An exact maximum would be
the oldest patient's age, and an exact median someone else's. So each is blurred where it is learnt,
by rules that are stated in the data's own means and spreads: no unit or origin affects them.

``subject`` says whose each value is. By default each is another subject's.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

#: Fewer subjects than this are too few to hide one among.
FEW = 5
#: The extremes of fewer subjects than this cannot be hidden, and stay exact.
FEWEST = 10
#: A value that so many subjects have, such as the first visit at 0, is the study's and stays exact.
SHARED = 3
_SAME = 1e-9  # of the values' range
_STEPS = 1 / 20, 1 / 3  # the least and the largest, in SDs
_MARGIN = 0.2  # of a step


def _owners(values: np.ndarray, subject: np.ndarray | None) -> np.ndarray:
    return np.arange(len(values)) if subject is None else subject


def is_shared(value: float, values: np.ndarray, subject: np.ndarray | None = None) -> bool:
    same = np.abs(values - value) <= _SAME * np.ptp(values)
    return len(np.unique(_owners(values, subject)[same])) >= SHARED


def highest_by_subject(values: np.ndarray, subject: np.ndarray | None = None) -> np.ndarray:
    """Each subject's largest value, from the largest down."""
    order = np.argsort(-values, kind="stable")
    first = np.unique(_owners(values, subject)[order], return_index=True)[1]
    return values[order[np.sort(first)]]


def above(values: np.ndarray, subject: np.ndarray | None = None) -> float:
    """The maximum, rounded up to a grid whose step is about the spread of the highest few values.

    The grid starts at the mean of the top three subjects, and its step is their distance from the
    next three. So it is fine where many subjects are close together, and coarse around an outlier.
    """
    top = highest_by_subject(values, subject)
    if len(top) < FEWEST or is_shared(top[0], values, subject):
        return float(top[0])
    anchor = top[:SHARED].mean()
    step = np.clip(anchor - top[SHARED : 2 * SHARED].mean(), *np.multiply(_STEPS, values.std()))
    return float(anchor + step * np.ceil((top[0] - anchor) / step + _MARGIN - _SAME**0.5))


def below(values: np.ndarray, subject: np.ndarray | None = None) -> float:
    """The minimum, rounded down as ``above`` rounds up."""
    return 0.0 - above(-values, subject)


def quantiles(
    values: np.ndarray, levels: ArrayLike, subject: np.ndarray | None = None
) -> np.ndarray:
    """At rising levels, the mean of the values of about five subjects around each quantile."""
    shares, owners = np.asarray(levels, float), _owners(values, subject)
    exact, count = np.quantile(values, shares), len(np.unique(owners))
    if count < FEW:
        return exact
    # The window must also reach past a value that one subject has in many rows.
    repeats = np.unique(owners + 1j * values, return_counts=True)[1].max()
    half = min(max(FEW / 2 / count, 2 * repeats / len(values)), 0.5)
    low, high = np.clip([shares - half, shares + half], 0, 1)
    centre, edges = values.mean(), np.linspace(0, 1, len(values) + 1)
    area = np.r_[0, np.cumsum(np.sort(values) - centre)] / len(values)
    means = centre + (np.interp(high, edges, area) - np.interp(low, edges, area)) / (high - low)
    mixed = np.where([is_shared(value, values, owners) for value in exact], exact, means)
    return mixed if (np.diff(mixed) >= 0).all() else means
