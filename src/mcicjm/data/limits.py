"""Marker readings that are known only to lie below, above or between assay limits."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mcicjm.data.columns import NUMBER, Column, number
from mcicjm.data.times import SINGLE_ROUNDING
from mcicjm.errors import DataError, suggest

_BELOW = re.compile(rf"(?:<=?|≤)\s*({NUMBER})")
_ABOVE = re.compile(rf"(?:>=?|≥)\s*({NUMBER})")
_BRACKETS = re.compile(rf"[\[(]\s*({NUMBER})\s*[,;]\s*({NUMBER})\s*[\])]")
_FROM_TO = re.compile(rf"({NUMBER})\s*to\s*({NUMBER})", re.IGNORECASE)
_EXAMPLE = 'limits={"psa": {"lower": 0.05}} or {"psa": {"between": ("psa_min", "psa_max")}}'


@dataclass(frozen=True, eq=False)
class Readings:
    """A marker's readings as bounds, one pair per visit.

    Attributes
    ----------
    lower, upper : numpy.ndarray
        Equal for an exact value, and both NaN for a missing one. A reading below a limit has
        ``lower = -inf``, and one above a limit has ``upper = inf``.
    """

    lower: np.ndarray
    upper: np.ndarray

    @property
    def observed(self) -> np.ndarray:
        """Whether the visit has a reading, exact or censored."""
        return ~np.isnan(self.lower)

    @property
    def at_limit(self) -> np.ndarray:
        """Each reading as one number: a censored one at its upper bound, if that is finite."""
        return np.where(np.isfinite(self.upper), self.upper, self.lower)

    @property
    def exact(self) -> np.ndarray:
        """Whether the visit has a reading that is a single value."""
        return self.lower == self.upper

    @property
    def censored(self) -> np.ndarray:
        """Whether the visit has a reading that is known only by its bounds."""
        return self.lower < self.upper


@dataclass(frozen=True)
class Limits:
    """One marker's limits. Each is a number or the name of a column of measurements."""

    lower: str | float | None = None
    upper: str | float | None = None
    between: tuple[str | float, str | float] | None = None

    def columns(self) -> list[str]:
        return [x for x in (self.lower, self.upper, *(self.between or ())) if isinstance(x, str)]

    def renamed(self, prefix: str) -> Limits:
        """With this before the name of each column."""

        def own(limit: Any) -> Any:
            return prefix + limit if isinstance(limit, str) else limit

        between = self.between and (own(self.between[0]), own(self.between[1]))
        return Limits(own(self.lower), own(self.upper), between)


def parse_limits(limits: Any) -> dict[str, Limits]:
    """The ``limits=`` option, checked."""
    if limits is None:
        return {}
    if not isinstance(limits, Mapping) or not all(isinstance(x, Mapping) for x in limits.values()):
        raise DataError(f"limits= must give a dict for each marker, as in {_EXAMPLE}.")
    parsed = {}
    for marker, given in limits.items():
        valid = ("lower", "upper", "between")
        for key in given:
            if key not in valid:
                raise DataError(f"limits[{marker!r}] has no option {key!r}. {suggest(key, valid)}")
        lower, upper, between = (given.get(key) for key in valid)
        if between is not None and not (isinstance(between, tuple | list) and len(between) == 2):
            raise DataError(f"limits[{marker!r}]['between'] must be a pair, as in {_EXAMPLE}.")
        for limit in [x for x in (lower, upper) if x is not None] + list(between or ()):
            if not isinstance(limit, str) and number(limit) is None:
                raise DataError(
                    f"limits[{marker!r}] holds a {type(limit).__name__}. Each limit must be a "
                    "number or the name of a column of measurements."
                )
        parsed[marker] = Limits(lower, upper, None if between is None else tuple(between))
    return parsed


def _bounds(cell: Any) -> tuple[float, float] | None:
    """The bounds that one cell states, or None if it is not a reading."""
    if (value := number(cell)) is not None:
        return value, value
    text = str(cell).replace("\u2212", "-") if isinstance(cell, str) else ""
    if match := _BELOW.fullmatch(text):
        return -np.inf, float(match[1])
    if match := _ABOVE.fullmatch(text):
        return float(match[1]), np.inf
    if match := _BRACKETS.fullmatch(text) or _FROM_TO.fullmatch(text):
        return float(match[1]), float(match[2])
    return None


def could_be_readings(column: Column) -> bool:
    """Whether a column is text that starts like a marker's, which spares reading free text."""
    start = replace(column, values=column.values.iloc[:100])
    return column.values.dtype.kind in "OU" and all(map(_bounds, start.cells))


def _as_written(marker: Column) -> tuple[np.ndarray, np.ndarray]:
    if marker.is_numeric:
        values = marker.numbers(infinite=True)
        return values, values.copy()
    bounds = [_bounds(cell) for cell in marker.cells]
    marker.refuse_unread([pair is None for pair in bounds])
    lower, upper = marker.spread(bounds, (np.nan, np.nan), float).T.copy()
    return lower, upper


def read_marker(name: str, limits: Limits, column: Callable[[str], Column]) -> Readings:
    """The readings in a marker's column, under its limits. ``column`` finds a column by name."""
    marker = column(name)
    lower, upper = _as_written(marker)

    def per_row(limit: str | float | None) -> np.ndarray:
        if isinstance(limit, str):
            return column(limit).numbers(infinite=True)
        return np.full(len(lower), np.nan if limit is None else float(limit))

    if limits.between is not None:
        least, most = map(per_row, limits.between)
        least, most = (
            np.where(np.isnan(least), -np.inf, least),
            np.where(np.isnan(most), np.inf, most),
        )
        bounded = np.isnan(lower) & ((least > -np.inf) | (most < np.inf))
        lower[bounded], upper[bounded] = least[bounded], most[bounded]
    marker.refuse(
        np.isposinf(lower) | np.isneginf(upper),
        "is infinite",
        'Write a value beyond an assay limit as "<0.05" or ">1000", and a gap as NaN.',
    )
    marker.refuse(lower > upper, "has a lower bound above its upper bound", "Correct the bounds.")

    floor, ceiling = per_row(limits.lower), per_row(limits.upper)
    exact = lower == upper
    marker.refuse(
        exact & (floor >= ceiling),
        "has a lower limit that is not below its upper limit",
        "Correct limits=.",
    )
    # A limit and a reading stored in different precisions still count as equal.
    at_floor = np.isclose(lower, floor, rtol=SINGLE_ROUNDING, atol=0)
    at_ceiling = np.isclose(upper, ceiling, rtol=SINGLE_ROUNDING, atol=0)
    below, above = exact & (at_floor | (lower < floor)), exact & (at_ceiling | (upper > ceiling))
    lower[below], upper[below] = -np.inf, floor[below]
    lower[above], upper[above] = ceiling[above], np.inf
    lower.flags.writeable = upper.flags.writeable = False
    return Readings(lower, upper)


def censoring_note(name: str, readings: Readings) -> str:
    """A sentence that counts a marker's censored readings."""
    below, above = np.isneginf(readings.lower), np.isposinf(readings.upper)
    kinds = {
        "below a limit": below,
        "above a limit": above,
        "between limits": readings.censored & ~below & ~above,
    }
    counts = ", ".join(f"{rows.sum():,} {kind}" for kind, rows in kinds.items() if rows.any())
    return (
        f"Censored {readings.censored.sum():,} of {readings.observed.sum():,} readings of "
        f"{name!r}: {counts}."
    )
