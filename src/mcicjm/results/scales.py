"""The scales on which a marker's trajectory is given."""

from __future__ import annotations

from typing import Literal

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.frames import Frame
from mcicjm.design.scales import solve
from mcicjm.errors import ModelError, suggest

type Scale = Literal["link", "mean", "original"]
SCALES = ("link", "mean", "original")


def check_scale(scale: str) -> None:
    if scale not in SCALES:
        raise ModelError(f"There is no scale {scale!r}. {suggest(scale, SCALES)}")


def original_column(design: Design, cohort: Cohort, marker: str) -> str | None:
    """The column behind a marker's transform, or None if there is nothing to undo."""
    response = design.responses[marker]
    if response.column or response.compares or design.markers[marker].family.labels():
        return None
    own = [name for name in response.variables if name not in cohort.names("subjects")]
    if len(own) != 1:
        raise ModelError(
            f"{response.factor.code!r} combines several readings, so it has no original scale. "
            'Use scale="mean".'
        )
    return own[0]


def undo(design: Design, marker: str, column: str, values: np.ndarray, frame: Frame) -> np.ndarray:
    """The values of ``column`` that give these of the formula's left side, one per row."""
    factor = design.responses[marker].factor

    def inverse(values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            found = solve(factor, factor.expression.tree, column, values, frame)
        again = factor.raw(frame.replace(given={**frame.given, column: found}))
        return np.where(np.isclose(again, values, rtol=1e-6, atol=1e-9), found, np.nan)

    # A normal error can take a square root below 0, which stands for the least possible reading.
    found = inverse(values)
    return np.where(np.isnan(found) & (values < 0), inverse(np.zeros_like(values)), found)
