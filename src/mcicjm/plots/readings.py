"""Drawing a marker's readings, with those beyond assay limits marked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mcicjm.data import Readings
from mcicjm.plots.drawing import GREY

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def heights(readings: Readings) -> np.ndarray:
    """Where each reading is drawn: at its value, at its limit, or halfway between its limits."""
    lower = np.where(np.isinf(readings.lower), readings.upper, readings.lower)
    return (lower + np.where(np.isinf(readings.upper), lower, readings.upper)) / 2


def _beyond(readings: Readings) -> list[tuple[str, str, np.ndarray]]:
    below, above = np.isinf(readings.lower), np.isinf(readings.upper)
    between = readings.censored & ~below & ~above
    return [("v", "below limit", below), ("^", "above limit", above), ("D", "in a range", between)]


def mark_limits(
    ax: Axes, time: np.ndarray, readings: Readings, rows: np.ndarray, **style: Any
) -> None:
    """Open symbols at those of the chosen rows that are known only by their limits."""
    height = heights(readings)
    for symbol, _, kind in _beyond(readings):
        if (own := kind & rows).any():
            ax.plot(time[own], height[own], symbol, markerfacecolor="none", **style)


def explain_limits(ax: Axes, readings: Readings, rows: np.ndarray) -> None:
    """A legend entry for each symbol that ``mark_limits`` uses at these rows."""
    for symbol, meaning, kind in _beyond(readings):
        if (kind & rows).any():
            ax.plot([], [], symbol, color=GREY, markerfacecolor="none", label=meaning)
