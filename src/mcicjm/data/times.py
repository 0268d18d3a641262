"""Units of time, and when two times count as the same."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mcicjm.errors import DataError, suggest

DAYS_IN = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}

# Relative differences that arithmetic, or storage in single precision, can cause.
ROUNDING = 1e-9
SINGLE_ROUNDING = 2.5e-7


def unit_name(unit: object) -> str:
    """The plural name of a unit given in the singular or the plural."""
    plural = str(unit).strip().lower().removesuffix("s") + "s"
    if plural not in DAYS_IN:
        raise DataError(f"unit={unit!r} is not a unit of time. {suggest(unit, DAYS_IN)}")
    return plural


def snap(times: ArrayLike, targets: ArrayLike, rounding: float = ROUNDING) -> np.ndarray:
    """The times, with any that differs from its target only by rounding set equal to it."""
    times, targets = np.asarray(times), np.asarray(targets)
    return np.where(np.isclose(times, targets, rtol=rounding, atol=1e-12), targets, times)
