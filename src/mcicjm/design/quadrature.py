"""Gauss-Kronrod panels over stretches of follow-up."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from mcicjm.data.pauses import Pauses
from mcicjm.design.frames import ordered_key, ranks_of
from mcicjm.design.links import Breaks
from mcicjm.errors import ModelError
from mcicjm.spec import Baseline

BLOCK = 8
MOST_BYTES = 8e9
# The positive nodes on [-1, 1]. The weights follow from them.
_NODES = {
    7: [0.4342437493468025580, 0.7745966692414833770, 0.9604912687080202834],
    15: [
        0.2077849550078984676, 0.4058451513773971669, 0.5860872354676911303,
        0.7415311855993944399, 0.8648644233597690728, 0.9491079123427585245,
        0.9914553711208126392,
    ],
}  # fmt: skip


class Rule(NamedTuple):
    """A rule on [0, 1], with the right end as one more node of weight zero.

    ``reach[j, i]`` is the fraction of node j's weight that counts in the integral up to node i.
    """

    nodes: np.ndarray
    weights: np.ndarray
    reach: np.ndarray


@cache
def rule(order: int) -> Rule:
    half = np.array(_NODES[order])
    nodes = np.r_[-half[::-1], 0.0, half]
    interpolants = np.linalg.inv(legendre.legvander(nodes, order - 1))
    integrals = legendre.legval(np.r_[nodes, 1.0], legendre.legint(interpolants, lbnd=-1)) / 2
    weights = integrals[:, -1]
    reach = np.vstack([integrals / weights[:, None], np.zeros(order + 1)])
    return Rule(np.r_[nodes + 1, 2.0] / 2, np.r_[weights, 0.0], reach)


class Segments(NamedTuple):
    """Stretches (lower, upper] that do not overlap, sorted by case and time."""

    case: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class Panels:
    """Panels, one row of nodes each. ``starts`` gives each segment's first block of eight."""

    case: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    time: np.ndarray
    weights: np.ndarray
    starts: np.ndarray
    reach: np.ndarray


def baseline_breaks(baseline: Baseline, segments: Segments, stretch: float = 1.0) -> Breaks:
    """Cuts that divide each segment evenly on the baseline's own axis, if it has one."""
    if (found := baseline.panel_axis()) is None:
        return []
    axis, width = found
    low, high = axis.share(segments.lower), axis.share(segments.upper)
    counts = np.maximum(np.ceil((high - low) / (stretch * width) - 1e-9), 1).astype(int)
    segment, rank = ranks_of(counts - 1)
    shares = low[segment] + (high - low)[segment] * (rank + 1) / counts[segment]
    return [(segments.case[segment], axis.time(shares))]


def make_panels(
    segments: Segments,
    breaks: Breaks,
    width: float,
    warp: int,
    splits: np.ndarray,
    order: int,
    numbers_per_node: int = 4,
    pauses: Pauses | None = None,
) -> Panels:
    """Cut segments at breaks and to at most ``width``, then halve each case's ``splits`` times.

    Refuses panels on which ``numbers_per_node`` floats a node would not fit in memory. A piece
    in one of its case's ``pauses`` shrinks to its start, so that nothing is integrated there.
    """
    segment, lower = np.arange(len(segments.case)), segments.lower
    if breaks and len(segment):
        keys = np.unique(np.concatenate([ordered_key(*pair) for pair in breaks]))
        home = np.searchsorted(ordered_key(segments.case, segments.lower), keys) - 1
        margin = 1e-10 * segments.upper[home]
        inside = (home >= 0) & (segments.case[home] == keys.real)
        inside &= (keys.imag > lower[home] + margin) & (keys.imag < segments.upper[home] - margin)
        pieces = np.sort(ordered_key(np.r_[segment, home[inside]], np.r_[lower, keys.imag[inside]]))
        segment, lower = pieces.real.astype(int), pieces.imag
    last = np.diff(segment, append=-1) != 0
    upper = np.where(last, segments.upper[segment], np.roll(lower, -1))
    if pauses is not None and len(pauses.subject):
        upper = np.where(pauses.hold(segments.case[segment], (lower + upper) / 2), lower, upper)
    counts = np.maximum(np.ceil((upper - lower) / width - 1e-9), 1)
    counts *= 2.0 ** (splits[segments.case[segment]] * (upper > lower))
    if (size := 8 * numbers_per_node * (order + 1) * counts.sum()) > MOST_BYTES:
        raise ModelError(
            f"Integrating the hazards over {counts.sum():,.0f} stretches of time, up to time "
            f"{upper.max():g}, would need about {size / 1e9:,.0f} GB. Use fewer subjects or times "
            "at once, a baseline with fewer terms, or fewer changes in step() covariates."
        )
    piece, rank = ranks_of(counts.astype(int))
    low, high = lower[piece] ** (1 / warp), upper[piece] ** (1 / warp)
    step = (high - low) / counts[piece]
    low = low + step * rank
    nodes, weights, reach = rule(order)
    warped = low[:, None] + step[:, None] * nodes
    time = warped**warp
    ends = time[:, -1].copy()
    # The hazard at an event is its limit from the left, whatever jumps at that very time.
    time[:, -1] *= 1 - 1e-13
    weights = weights * step[:, None] * warp * warped ** (warp - 1)
    starts = np.searchsorted(segment[piece], np.arange(len(segments.case) + 1))
    case = segments.case[segment[piece]]
    return Panels(case, low**warp, ends, time, weights, starts * (len(nodes) // BLOCK), reach)
