"""The posterior of a few changes to a parameter vector, given a cohort and all else fixed.

The parameters are ``vector + x @ moves``, with a standard normal prior on x. The likelihood is the
marginal one: random effects and missing covariates are integrated out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.exposure import exposure_to
from mcicjm.errors import DataError

if TYPE_CHECKING:
    from mcicjm.likelihood.surface import Surface

_STEP, _MOST_STEPS, _MOST_ANCHORS = 1e-5, 300, 6
_CLOSE = 1e-3  # twice the rise in log density that is left when a search stops
NEAR_ANCHOR = 16  # the same, from the anchor: beyond that the subjects are sampled anew
NO_MODE = (
    "The fit cannot be brought to agree with this cohort. Check that its times, covariates and "
    "markers are in the units of the fit, which model_of(fit).columns lists."
)


class Mode(NamedTuple):
    """The most probable x, and there: the log density, and its curvature."""

    x: np.ndarray
    log_density: float
    precision: np.ndarray


class LogLikelihood(Protocol):
    def __call__(self, vector: np.ndarray, turn: int = 0, /) -> tuple[float, np.ndarray]:
        """Its value and gradient. ``turn`` chooses among sets of samples, as for ``Surface``."""


@dataclass(frozen=True)
class Changes:
    """The posterior of x. ``moves`` has a row for each of its elements, as long as ``vector``."""

    surface: LogLikelihood
    vector: np.ndarray
    moves: np.ndarray

    def __call__(self, x: np.ndarray, turn: int = 0) -> tuple[float, np.ndarray]:
        """The log posterior density up to a constant, and its gradient."""
        value, gradient = self.surface(self.vector + x @ self.moves, turn)
        if not np.isfinite(value + gradient.sum()):
            return -np.inf, np.zeros(len(x))
        return value - x @ x / 2, self.moves @ gradient - x

    def coupling(self, x: np.ndarray) -> np.ndarray:
        """The likelihood's second derivatives in x and the parameters, as (changes, layout)."""
        here = self.vector + x @ self.moves
        gradient = self.surface(here)[1]
        moved = np.array([self.surface(here + _STEP * move)[1] for move in self.moves])
        return (moved - gradient) / _STEP

    def precision(self, x: np.ndarray) -> np.ndarray:
        """The curvature at x. Where the likelihood bends upwards, its size is taken."""
        information = -self.coupling(x) @ self.moves.T
        sizes, axes = np.linalg.eigh((information + information.T) / 2)
        return (axes * (np.abs(sizes) + 1)) @ axes.T

    def mode(self, start: np.ndarray, guess: np.ndarray | None = None) -> Mode:
        """By BFGS from a ``guess`` at the curvature. A step is at most one prior SD long."""
        x, (value, gradient) = start, self(start)
        if not np.isfinite(value):
            raise DataError(NO_MODE)
        precision = self.precision(x) if guess is None else guess
        for _ in range(_MOST_STEPS):
            if (step := np.linalg.solve(precision, gradient)) @ gradient < _CLOSE:
                precision = self.precision(x)
                if (step := np.linalg.solve(precision, gradient)) @ gradient < 10 * _CLOSE:
                    return Mode(x + step, value + step @ gradient / 2, precision)
            step /= max(np.abs(step).max(), 1)
            while (found := self(x + step))[0] < value and np.abs(step).max() > 1e-12:
                step /= 2
            if (fall := gradient - found[1]) @ step > 0:
                expected = precision @ step
                precision = precision + np.outer(fall, fall) / (fall @ step)
                precision -= np.outer(expected, expected) / (expected @ step)
            x, (value, gradient) = x + step, found
        raise DataError(NO_MODE)


def settle(surface: Surface, moves: np.ndarray) -> tuple[Changes, Mode]:
    """The posterior of changes to the surface's anchor, and its mode.

    While the mode is far from where the subjects were sampled, they are sampled again there.
    """
    changes, x = Changes(surface, surface.anchor, moves), np.zeros(len(moves))
    for _ in range(_MOST_ANCHORS):
        mode = changes.mode(x)
        if (mode.x - x) @ mode.precision @ (mode.x - x) < NEAR_ANCHOR:
            return changes, mode
        x = mode.x
        changes = Changes(surface.anchored_at(changes.vector + x @ moves), changes.vector, moves)
    raise DataError(NO_MODE)


def event_times(design: Design, cohort: Cohort, event: str) -> np.ndarray:
    """When each event happened; for a hidden one, the middle of the interval that found it."""
    exposure = exposure_to(event, event == design.model.hidden, cohort, design.clock)
    return (exposure.after + exposure.by) / 2


def with_outcomes(design: Design, cohort: Cohort, purpose: str) -> Cohort:
    """The conformed cohort, which must say how follow-up ended. Its order is that of the ids."""
    if design.hazards and getattr(cohort, "status", "") is None:
        raise DataError(f"{purpose} needs each subject's status. Give it in subjects.")
    cohort = design.conform(cohort)
    return cohort.take(cohort.ids.argsort(kind="stable"))
