"""Warnings for answers at times that a fit's data do not reach. Times are in the fit's unit."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mcicjm.data.times import ROUNDING
from mcicjm.errors import ExtrapolationWarning

if TYPE_CHECKING:
    from mcicjm.design.model import Design

#: How far outside the data, as a share of the follow-up, still counts as inside them: a sample's
#: first entry or last reading seldom falls just on the edge of the study's plan.
NEAR = 0.05
_PACKAGE = str(Path(__file__).parents[1])


def warn(message: str, category: type[Warning] = ExtrapolationWarning) -> None:
    """A warning that points at the user's own call."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE,))


def before_start(design: Design, times: ArrayLike) -> np.ndarray:
    """Which times are materially before the fit's earliest entry."""
    return np.asarray(times) < design.clock.start - NEAR * design.clock.span


def warn_before_follow_up(design: Design, times: ArrayLike, what: str = "Time") -> None:
    if before_start(design, times).any():
        warn(
            f"{what} {np.ravel(times).min():g} is before the earliest entry in the fit, "
            f"{design.clock.start:g}, so the fit has seen no hazard there. Check that the times "
            "are on the fit's clock."
        )


def warn_after_follow_up(design: Design, times: ArrayLike) -> bool:
    """Returns whether it warned."""
    if late := bool((np.asarray(times) > design.clock.end * (1 + ROUNDING)).any()):
        warn(
            f"Time {np.ravel(times).max():g} is past the longest follow-up in the fit, "
            f"{design.clock.end:g}. There trajectories continue as their formulas do (a spline as "
            "a straight line), and a spline or piecewise baseline hazard stays level."
        )
    return late


def warn_outside_readings(design: Design, markers: Iterable[str], times: ArrayLike) -> None:
    """For trajectories, which the readings support before entry too, but not beyond their range."""
    if warn_after_follow_up(design, times):
        return
    times, near = np.ravel(times), NEAR * design.clock.span
    for marker in markers:
        first, last = design.read_between(marker)
        if (beyond := np.maximum(first - times, times - last)).max(initial=0) > near:
            warn(
                f"Time {times[beyond.argmax()]:g} is outside the fitted readings of {marker!r}, "
                f"which run from {first:g} to {last:g}. There the trajectory continues as its "
                "formula does (a spline as a straight line)."
            )
