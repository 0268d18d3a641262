"""The chance that a run of qualifying readings is completed at each of a subject's next visits.

Given the random effects, readings are independent. So the length of the open run and the rule's
reference, if it has one, form a Markov chain. The reference takes one of a few rising values, and
starts at the last of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Visit(NamedTuple):
    """The chances for one reading, with the samples of the random effects on the last axis.

    Attributes
    ----------
    qualifies
        That it qualifies, with a row for each value of the reference.
    lowers
        That it sets the reference to each value but the last, or to a lower one. None if it cannot
        change the reference.
    """

    qualifies: np.ndarray
    lowers: np.ndarray | None = None


def confirmations(
    visits: Iterable[Visit], goes_on: np.ndarray, length: int, needed: int
) -> np.ndarray:
    """The chances, shaped (visits, samples), from an open run of this ``length``.

    ``goes_on`` says whether each visit comes soon enough after the one before to continue a run.
    """
    chances: list[np.ndarray] = []
    for (qualifies, lowers), in_time in zip(visits, goes_on, strict=True):
        if not chances:
            runs = np.zeros((needed, *qualifies.shape))
            runs[length, -1] = 1
        waiting = runs.sum(axis=0)
        if not in_time:
            runs[0], runs[1:] = waiting, 0
        chances.append((runs[-1] * qualifies).sum(axis=0))
        runs[1:] = runs[:-1] * qualifies
        runs[0] = waiting * (1 - qualifies)
        if lowers is not None:
            higher = waiting[:0:-1].cumsum(axis=0)[::-1]
            runs[0, 1:] -= waiting[1:] * lowers
            runs[0, :-1] += higher * np.diff(lowers, axis=0, prepend=0)
    return np.maximum(chances, 0)
