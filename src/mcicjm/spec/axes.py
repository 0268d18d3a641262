"""Where a spline baseline puts its knots: evenly in time, or closer together around one time."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from mcicjm.spec.blurring import is_shared, quantiles
from mcicjm.spec.priors import Prior

type Focus = tuple[float, float]

SMOOTHING = Prior("Gamma", alpha=2.0, beta=4.0)  # the SD of a P-spline's bends
_BINS_PER_KNOT, _MOST_DF = 8, 20
_FEWEST_EVENTS = 10
_BEND_SDS = 0.1 * 2.0 ** np.arange(7)


class Axis(NamedTuple):
    """Maps the time from ``start`` to ``end`` onto [0, 1], where the knots are evenly spaced.

    The map is linear, or with a ``focus`` of (centre, width) linear in
    asinh((time - centre) / width): even within that width, and logarithmic further out.
    """

    start: float
    end: float
    focus: Focus | None = None

    def _warp(self, time: np.ndarray | float) -> np.ndarray:
        time = np.asarray(time)
        return np.arcsinh((time - self.focus[0]) / self.focus[1]) if self.focus else time

    def share(self, time: np.ndarray) -> np.ndarray:
        low, high = self._warp(self.start), self._warp(self.end)
        return np.clip((self._warp(time) - low) / (high - low), 0, 1)

    def time(self, share: np.ndarray) -> np.ndarray:
        low, high = self._warp(self.start), self._warp(self.end)
        warped = low + share * (high - low)
        return self.focus[0] + self.focus[1] * np.sinh(warped) if self.focus else warped

    def doublings(self) -> float:
        """Roughly how many times the distance from the focus doubles along it."""
        return float(self._warp(self.end) - self._warp(self.start)) / np.log(2)

    def smoothing(self) -> Prior:
        """The prior of the bends' SD. A narrow focus packs more doublings between two knots."""
        stretch = max(self.doublings() / 3.1, 1) ** 1.5 if self.focus else 1.0
        return Prior("Gamma", alpha=2.0, beta=SMOOTHING.parameters["beta"] / stretch)


@dataclass(frozen=True)
class Exposure:
    """What a cohort shows of one event, without its covariates.

    Subjects are at risk from ``entry`` to ``exit``. Each event lies between ``after`` and ``by``,
    which are equal if it was seen exactly. ``start`` and ``end`` are those of the whole fit.
    """

    start: float
    end: float
    entry: np.ndarray
    exit: np.ndarray
    after: np.ndarray
    by: np.ndarray

    def time_at_risk(self, times: np.ndarray) -> np.ndarray:
        """The total up to each of these times."""
        return _ramps(self.entry, self.exit, np.ones(len(self.entry)), times)

    def times_at_risk(self, count: int) -> np.ndarray:
        """So many times, as dense as the number of subjects at risk."""
        edges = np.sort(np.r_[self.entry, self.exit])
        total = self.time_at_risk(edges)
        return np.interp((np.arange(count) + 0.5) / count * total[-1], total, edges)

    def resolution(self) -> float:
        """The step in which the events' times are recorded: about 0 if they are continuous."""
        gaps = np.diff(np.unique(self.by))
        gaps = gaps[gaps > 1e-7 * (self.end - self.start)]
        return float(gaps.min()) if len(gaps) else 0.0

    def first_knot(self) -> float:
        """The start, or a step later if events are dated at it.

        Those have no time at risk of their own, so a spline could rise without limit there. A
        hazard that is level over the first step cannot.
        """
        if not (self.by <= self.start).any():
            return self.start
        span, step = self.end - self.start, self.resolution()
        # Unless the times lie on a grid of that step, it may be one subject's time.
        if step and not (
            is_shared(self.start + step, self.by) or is_shared(step, np.diff(np.unique(self.by)))
        ):
            step = span * 2 ** np.ceil(np.log2(step / span) - 1e-6)
        return self.start + float(np.clip(step, span / 2000, span / 10))

    def most_knots(self) -> float:
        """How many stretches of follow-up exact times can tell apart, if they lie on a grid."""
        on_grid = (self.after == self.by).all() and 2 * len(np.unique(self.by)) < len(self.by) > 14
        step = self.resolution()
        return (self.end - self.start) / (1.5 * step) if on_grid and step else np.inf

    def events_by(self, times: np.ndarray) -> np.ndarray:
        """How many have happened, with each spread over the interval in which it may lie."""
        width = np.maximum(self.by - self.after, self.resolution())
        width = np.maximum(width, 1e-6 * (self.end - self.start))
        lower = np.maximum(self.by - width, self.start)
        return _ramps(lower, lower + width, 1 / width, times)


def _ramps(lower: np.ndarray, upper: np.ndarray, rate: np.ndarray, times: np.ndarray) -> np.ndarray:
    """At each time, the sum of functions that rise at ``rate`` from ``lower`` to ``upper``."""
    edges = np.r_[lower, upper]
    order = np.argsort(edges, kind="stable")
    slopes = np.cumsum(np.r_[rate, -rate][order])[:-1]
    return np.interp(times, edges[order], np.r_[0, np.cumsum(slopes * np.diff(edges[order]))])


def spline_basis(df: int, share: np.ndarray) -> np.ndarray:
    """Cubic B-splines on even knots over [0, 1], on a new last axis."""
    from scipy.interpolate import BSpline

    return BSpline(_knots(df), np.eye(df), 3)(share)


def _knots(df: int) -> np.ndarray:
    return np.pad(np.linspace(0, 1, df - 2), 3, mode="edge")


def line_and_wiggles(df: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights of ``spline_basis``, in columns: 1 and the share; and a unit bend at each knot."""
    points = np.convolve(_knots(df)[1:-1], np.ones(3) / 3, mode="valid")
    slopes = np.diff(np.eye(df), axis=0) / (df - 3) / np.diff(points)[:, None]
    # The slope is a random walk, so that the smoothing SD means the same for any df.
    wiggles = np.linalg.pinv(np.diff(slopes, axis=0)) * (9 / (df - 3)) ** 1.5
    return np.stack([np.ones(df), points], axis=1), wiggles


def choose_focus(exposure: Exposure, start: float, df: int) -> Focus | None:
    """The focus under which a P-spline of the crude hazard is most probable. None is even knots.

    Where most events come early, a wide focus at the start is favoured a little, and otherwise even
    knots are. It takes clear evidence to make a focus narrow, and more to put it elsewhere.
    """
    if len(exposure.by) < _FEWEST_EVENTS or not (exposure.exit > exposure.entry).any():
        return None
    span, df = exposure.end - start, min(df, _MOST_DF)
    centres = quantiles((exposure.after + exposure.by) / 2, np.arange(1, 20) / 20)
    at_start: list[Focus | None] = [None, *((start, span / 2**k) for k in range(1, 12))]
    medians = [Axis(start, exposure.end, own).share(np.median(centres)) for own in at_start[:3]]
    favoured = int(np.argmin(np.abs(np.subtract(medians, 0.5))))
    log_odds = {own: -min(abs(k - favoured), 3 if k else 1) for k, own in enumerate(at_start)}
    for centre, k in itertools.product([*centres, exposure.end], (3, 5, 7)):
        log_odds.setdefault((float(centre), span / 2**k), -6)
    axes = [Axis(start, exposure.end, focus) for focus in log_odds]
    log_prior = np.array(list(log_odds.values()), float)
    shares = np.linspace(0, 1, _BINS_PER_KNOT * (df - 3) + 1)
    edges = np.array([axis.time(shares) for axis in axes])
    # Knots closer than the recorded times would fit the rounding.
    too_fine = np.diff(edges[:, ::_BINS_PER_KNOT]).min(axis=1) < 2 * exposure.resolution()
    log_prior[1:][too_fine[1:]] = -np.inf
    edges[:, 0] = min(start, exposure.start)
    counts, times = np.diff(exposure.events_by(edges)), np.diff(exposure.time_at_risk(edges))
    basis = spline_basis(df, (shares[1:] + shares[:-1]) / 2)
    # The SDs are even in their logarithm, whose density under a Gamma(2, rate) this is.
    scaled = np.outer([axis.smoothing().parameters["beta"] for axis in axes], _BEND_SDS)
    evidence = _log_evidence(counts, times, basis) + 2 * np.log(scaled) - scaled
    return axes[int(np.argmax(special.logsumexp(evidence, axis=1) + log_prior))].focus


def _log_evidence(counts: np.ndarray, times: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """By row of binned events and times at risk, and by SD of the bends. It is Laplace's."""
    line, wiggles = line_and_wiggles(basis.shape[1])
    line = line @ [[3.0, -2.5], [0.0, 5.0]]
    columns = np.array([basis @ np.c_[line, sd * wiggles] for sd in _BEND_SDS])
    counts = np.where(times > 0, counts, 0)[:, None]
    expected = (times * counts.sum(axis=2) / times.sum(axis=1, keepdims=True)).clip(0)[:, None]
    weights = np.zeros((len(counts), *columns.shape[::2]))
    for _ in range(40):
        eta = np.einsum("sbk,ask->asb", columns, weights)
        mean = expected * np.exp(eta)
        curvature = columns.mT @ (mean[..., None] * columns) + np.eye(weights.shape[2])
        slope = np.einsum("sbk,asb->ask", columns, counts - mean) - weights
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        if (step * slope).sum(axis=2).max() < 1e-4:
            break
        rise = np.einsum("sbk,ask->asb", columns, step).max(axis=2, keepdims=True)
        weights += step / np.maximum(rise / 2, 1)
    fit = (counts * eta - mean).sum(axis=2) - (weights**2).sum(axis=2) / 2
    return fit - np.linalg.slogdet(curvature)[1] / 2
