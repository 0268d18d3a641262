"""What all curves over time share: their times, their size and their table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.design import Design
from mcicjm.design.extrapolation import (
    warn_after_follow_up,
    warn_before_follow_up,
    warn_outside_readings,
)
from mcicjm.errors import ModelError, suggest
from mcicjm.results.intervals import interval

GRID_POINTS = 101
MOST_NUMBERS = 5e7
_COLUMNS = {"event", "stratum", "marker", "profile", "time", "draw", "value", "risk", "kind"}
_COLUMNS |= {"hazard", "cumulative_hazard", "lower", "upper", "start"}


def read_times(times: ArrayLike, negative: bool = False) -> np.ndarray:
    """The distinct times in rising order. ``negative`` allows those before the origin."""
    try:
        given = np.atleast_1d(times)
    except ValueError:
        given = np.zeros(0)
    numbers = given.ndim == 1 and len(given) and given.dtype.kind in "iuf"
    if not (numbers and np.isfinite(given).all() and (negative or given.min() >= 0)):
        least = "" if negative else ", none below 0"
        raise ModelError(f"times must be one or more finite numbers{least}, as in [1, 2, 5].")
    return np.unique(given.astype(float))


def curve_times(design: Design, times: ArrayLike | None) -> np.ndarray:
    """The times asked for, with a warning outside the fitted follow-up, or else a grid over it."""
    if times is None:
        return np.linspace(*design.clock, GRID_POINTS)
    found = read_times(times)
    warn_before_follow_up(design, found)
    warn_after_follow_up(design, found)
    return found


def marker_times(
    design: Design, markers: Collection[str], times: ArrayLike | None
) -> dict[str, np.ndarray]:
    """By marker, the times asked for, with a warning outside its readings, or a grid over them."""
    if times is None:
        ranges = {name: design.read_between(name) for name in markers}
        # Readings that were all taken at one time leave only the follow-up to draw a curve over.
        return {
            name: np.linspace(*(ends if ends[0] < ends[1] else design.clock), GRID_POINTS)
            for name, ends in ranges.items()
        }
    found = read_times(times, negative=True)
    warn_outside_readings(design, markers, found)
    return dict.fromkeys(markers, found)


def choose(option: str, name: str | None, valid: Collection[str]) -> list[str]:
    """The one marker or event named, or all of them."""
    if not valid:
        raise ModelError(f"The model has no {option}.")
    if name is not None and not (isinstance(name, str) and name in valid):
        raise ModelError(f"The model has no {option} {name!r}. {suggest(name, valid)}")
    return list(valid) if name is None else [name]


def check_size(points: int, draws: int) -> None:
    if points * draws > MOST_NUMBERS:
        raise ModelError(
            f"{points:,} points at {draws:,} draws need about {points * draws * 24 / 1e9:.1f} GB. "
            "Ask for fewer times, profiles or subjects, or lower draws=."
        )


def profile_keys(profiles: pd.DataFrame, times: np.ndarray) -> dict[str, Any]:
    """The leading columns of a table with a row per profile and time."""
    keys = {"profile": profiles.index.repeat(len(times))}
    for name, values in profiles.items():
        keys[f"{name} (covariate)" if name in _COLUMNS else name] = values.array.repeat(len(times))
    return keys | {"time": np.tile(times, len(profiles))}


def curve_table(
    keys: Mapping[str, Any],
    values: np.ndarray,
    name: str,
    centre: Callable[..., np.ndarray],
    prob: float,
    by_draw: bool,
) -> pd.DataFrame:
    """Values shaped (draws, rows) as a centre with an interval, or as a row per draw."""
    if not by_draw:
        return pd.DataFrame({**keys, name: centre(values, axis=0), **interval(values, prob)})
    draws, rows = values.shape
    table = pd.DataFrame(keys, pd.RangeIndex(rows)).take(np.arange(rows).repeat(draws))
    columns = {"draw": np.tile(np.arange(draws), rows), name: values.T.ravel()}
    return table.assign(**columns).reset_index(drop=True)
