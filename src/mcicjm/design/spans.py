"""The stretches of time that a fit remembers, with ends that are no single subject's."""

from __future__ import annotations

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design.extrapolation import NEAR
from mcicjm.design.frames import Clock
from mcicjm.spec.blurring import FEWEST, above, below, highest_by_subject, is_shared


def learn_clock(cohort: Cohort) -> Clock:
    """From about the earliest entry to a little past the last exit."""
    exact = Clock.of(cohort)
    start = _earliest(cohort.entry_time, None, exact.span)
    return Clock(start, max(above(cohort.exit_time), exact.end))


def learn_read_between(time: np.ndarray, subject: np.ndarray, clock: Clock) -> tuple[float, float]:
    """The same for a marker's readings, which may begin before follow-up does."""
    first = _earliest(time, subject, clock.span)
    if time.min() >= clock.start:
        first = max(first, clock.start)
    return first, min(above(time, subject), clock.end)


def _earliest(time: np.ndarray, subject: np.ndarray | None, span: float) -> float:
    """The mean of the first four subjects' times, or their minimum rounded down if they are apart.

    Rounding down must stop at 0, where ``log(time)`` and a Weibull hazard do. The mean is preferred
    because it has no such limit, and so is the same on every clock.
    """
    firsts = 0.0 - highest_by_subject(-time, subject)
    if len(firsts) < FEWEST or is_shared(firsts[0], time, subject):
        return float(firsts[0])
    if (mean := float(firsts[:4].mean())) - firsts[0] <= NEAR * span:
        return mean
    return max(below(time, subject), 0.0 if firsts[0] >= 0 else -np.inf)
