"""Baseline hazards. Each is a basis for the log hazard, with a default prior on its weights."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
from scipy import special

from mcicjm.errors import ModelError
from mcicjm.spec.axes import Axis, Exposure, choose_focus, line_and_wiggles, spline_basis
from mcicjm.spec.base import Spec, is_number
from mcicjm.spec.blurring import FEW, FEWEST, quantiles
from mcicjm.spec.priors import Prior, Unknown

LEVEL_SCALE = 3.0  # prior SD of the log hazard of an average subject, around the crude rate


@dataclass(frozen=True)
class Direction:
    """A scalar with a prior, and how it moves a baseline's weights.

    ``level`` is how much a rise of one in the log hazard at every time moves this scalar.
    If the scalar's meaning depends on the cohort, ``stated @ weights`` is a counterpart that does
    not, on which a user's prior is placed.
    """

    name: str
    unknown: Unknown
    weights: np.ndarray
    level: float = 0.0
    stated: np.ndarray | None = None


@dataclass(frozen=True)
class Structure:
    """A baseline's prior: free directions, plus wiggles that share one smoothing SD.

    ``information`` is roughly the data's precision for each column of ``wiggles``.
    """

    directions: Sequence[Direction]
    wiggles: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    information: np.ndarray = field(default_factory=lambda: np.zeros(0))
    smoothing: Prior | None = None

    def stating(self, names: Collection[str]) -> Structure:
        """With these directions' scalars made free of the cohort. The rest keep their meaning."""
        stated = {
            k: direction.stated
            for k, direction in enumerate(self.directions)
            if direction.name in names and direction.stated is not None
        }
        if not stated:
            return self
        line = np.stack([direction.weights for direction in self.directions], axis=1)
        # Each row reads one scalar off the weights. Only its own direction may move that scalar.
        scalars = np.linalg.inv(np.hstack([line, self.wiggles]))[: line.shape[1]]
        scalars[list(stated)] = list(stated.values())
        line = line @ np.linalg.inv(scalars @ line)
        directions = [
            dataclasses.replace(direction, weights=weights)
            for direction, weights in zip(self.directions, line.T, strict=True)
        ]
        wiggles = self.wiggles - line @ scalars @ self.wiggles
        return dataclasses.replace(self, directions=directions, wiggles=wiggles)


def _normal(mean: float, scale: float) -> Unknown:
    return Unknown(Prior("Normal", mu=mean, sigma=scale), lower=-math.inf)


class Baseline(Spec):
    """Base class of baseline hazards."""

    #: Panels are uniform in time ** (1 / warp). Above 1, that tames a singularity at zero.
    warp: ClassVar[int] = 1
    #: Whether ``summary`` lists its weights.
    reported: ClassVar[bool] = True
    #: Whether it learns a smooth shape from the events' times, which must then not be coarse.
    smooth: ClassVar[bool] = False

    def learn(self, exposure: Exposure) -> Baseline:
        """This baseline, with what it leaves to the data filled in."""
        return self

    def require_suited(self, exposure: Exposure) -> None:
        """Raise a ModelError if it cannot be fitted to such follow-up."""

    def names(self) -> list[str]:
        """The names of its weights."""
        raise NotImplementedError

    def basis(self, time: np.ndarray) -> np.ndarray:
        """The functions of time that the weights multiply, on a new last axis."""
        raise NotImplementedError

    def log_hazard(self, time: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The log baseline hazard, shaped (draws, times) for weights shaped (draws, weights)."""
        return weights @ self.basis(time).T

    def structure(self, log_rate: float, at_risk: np.ndarray, events: int) -> Structure:
        """Its prior, given the crude rate and times that stand evenly for the time at risk."""
        raise NotImplementedError

    def jumps(self) -> Sequence[float]:
        """The times at which it jumps or has a corner."""
        return ()

    def panel_axis(self) -> tuple[Axis, float] | None:
        """If it changes faster at some times: an axis, and the share of it for one panel."""
        return None

    def panel_width(self) -> float:
        """The longest stretch that one quadrature panel can follow."""
        return math.inf

    def complete(self, log_hazard: Any, panels: Any) -> Any:
        """Add, in PyTensor, any part of the log hazard that is not linear in the weights.

        ``panels`` has functions that give, per panel, ``lower()``, ``upper()``, the nodes'
        ``time()`` and ``weights()``, and the baseline's k-th ``weight(k)``.
        """
        return log_hazard


@dataclass(frozen=True)
class Exponential(Baseline):
    """A constant hazard, ``exp(log_rate)``."""

    def names(self) -> list[str]:
        return ["log_rate"]

    def basis(self, time: np.ndarray) -> np.ndarray:
        return np.ones((*time.shape, 1))

    def structure(self, log_rate: float, at_risk: np.ndarray, events: int) -> Structure:
        return Structure([Direction("log_rate", _normal(log_rate, LEVEL_SCALE), np.ones(1), 1.0)])


@dataclass(frozen=True)
class Weibull(Baseline):
    """The cumulative hazard ``exp(log_rate) * time ** shape``, so time 0 must mean something."""

    warp = 3
    smooth = True

    def require_suited(self, exposure: Exposure) -> None:
        if exposure.start > 30 * (exposure.end - exposure.start):
            raise ModelError(
                f"A Weibull hazard is a power of the time itself, which hardly changes from "
                f"{exposure.start:g} to {exposure.end:g}. Use the default baseline, or count all "
                "times from when the risk begins."
            )

    def names(self) -> list[str]:
        return ["log_rate", "shape"]

    def basis(self, time: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.stack([np.ones_like(time), np.log(time)], axis=-1)

    def log_hazard(self, time: np.ndarray, weights: np.ndarray) -> np.ndarray:
        log_rate, shape = weights[:, :1], weights[:, 1:]
        return log_rate + np.log(shape) + special.xlogy(shape - 1, time)

    def structure(self, log_rate: float, at_risk: np.ndarray, events: int) -> Structure:
        # The prior is on the cumulative hazard at a typical time, which no time unit changes.
        log_time = math.log(2 * at_risk.mean())
        level = _normal(log_rate + log_time, LEVEL_SCALE)
        # Far from time 0, as on the scale of age, it takes a high power to give the same rise.
        distance = at_risk.mean() / np.ptp(at_risk) if np.ptp(at_risk) else 0.0
        shape = Unknown(Prior("LogNormal", mu=0.0, sigma=1 + math.log(max(distance, 1))))
        return Structure(
            [
                Direction("log_rate", level, np.array([1.0, 0.0]), 1.0),
                Direction("shape", shape, np.array([-log_time, 1.0])),
            ]
        )

    def complete(self, log_hazard: Any, panels: Any) -> Any:
        """Also rescale each panel so that the baseline alone integrates to its closed form."""
        import pytensor.tensor as pt

        lower, upper, weights = panels.lower(), panels.upper(), panels.weights()
        shape, log_time = panels.weight(1), pt.log(panels.time())
        empty = pt.eq(upper, lower)
        ratio = pt.where(lower > 0, lower / upper, 1.0)
        exact = pt.where(lower > 0, -pt.expm1(shape * pt.log(ratio)), 1.0)
        relative = pt.exp((shape[:, None] - 1) * (log_time - log_time[:, -1, None]))
        summed = shape * pt.sum(weights / pt.where(empty, 1.0, upper)[:, None] * relative, axis=1)
        correction = pt.log(pt.where(empty, 1.0, exact) / pt.where(empty, 1.0, summed))
        extra = pt.log(shape)[:, None] - log_time + correction[:, None] * (weights > 0)
        return log_hazard + extra.reshape((-1, 8))


@dataclass(frozen=True)
class PiecewiseConstant(Baseline):
    """A hazard that is constant between cuts, each piece closed on the right.

    Parameters
    ----------
    cuts
        The times at which it may jump, or a number of pieces to hold about equally many
        events.
    """

    cuts: int | Sequence[float] = 5

    def check(self) -> None:
        if isinstance(self.cuts, tuple):
            valid = all(map(is_number, self.cuts)) and all(np.diff([0, *self.cuts]) > 0)
        else:
            valid = isinstance(self.cuts, int) and 0 < self.cuts <= 100
        self.require(valid, "cuts", "rising positive times, or a number of pieces up to 100")

    def learn(self, exposure: Exposure) -> Baseline:
        if not isinstance(self.cuts, int):
            return self
        start, end = exposure.start, exposure.end
        # Cuts among only a few events would give their times away.
        enough = len(exposure.by) >= (FEW if len(exposure.entry) >= FEWEST else 1)
        times = exposure.by if enough else np.array([start, end])
        cuts = np.unique(quantiles(times, np.arange(1, self.cuts) / self.cuts))
        return dataclasses.replace(self, cuts=cuts[(cuts > start) & (cuts < end)].tolist())

    def jumps(self) -> Sequence[float]:
        assert not isinstance(self.cuts, int)
        return self.cuts

    def names(self) -> list[str]:
        return [f"log_rate[{k}]" for k in range(len(self.jumps()) + 1)]

    def basis(self, time: np.ndarray) -> np.ndarray:
        return np.eye(len(self.names()))[np.searchsorted(self.jumps(), time)]

    def structure(self, log_rate: float, at_risk: np.ndarray, events: int) -> Structure:
        prior, names = _normal(log_rate, LEVEL_SCALE), self.names()
        pieces = zip(names, np.eye(len(names)), strict=True)
        return Structure([Direction(name, prior, weights, 1.0) for name, weights in pieces])


@dataclass(frozen=True)
class PSpline(Baseline):
    """A smooth log hazard: cubic B-splines, shrunk towards a line.

    The knots are evenly spaced, unless the events show a peak or fall too sharp for that, as just
    after surgery. They then crowd around it, and the line is one in that stretched time.

    Parameters
    ----------
    df
        The number of B-splines. It is lowered if the events' times lie on too coarse a grid.
    end
        The last knot; by default the latest exit, rounded up. Past it the hazard stays level.
        Stating it fixes the knots, which are then evenly spaced unless you give `focus`.
    start
        The first knot; by default about the earliest entry, or a step later if events are
        dated then. Before it the hazard stays level.
    focus
        A time and a width. The knots are then evenly spaced in ``asinh((t - time) / width)``.
    """

    df: int = 12
    end: float | None = None
    _: KW_ONLY
    start: float | None = None
    focus: tuple[float, float] | None = None
    reported = False
    smooth = True

    def check(self) -> None:
        self.require(isinstance(self.df, int) and 4 <= self.df <= 100, "df", "from 4 to 100")
        self.require(self.start is None or is_number(self.start), "start", "a time")
        valid = self.end is None or (is_number(self.end) and self.end > (self.start or 0))
        self.require(valid, "end", f"a time after the start, {self.start or 0:g}")
        if self.focus is not None:
            pair = isinstance(self.focus, tuple) and [*map(is_number, self.focus)] == [True] * 2
            self.require(pair and self.focus[1] > 0, "focus", "a time and a width above 0")

    def learn(self, exposure: Exposure) -> Baseline:
        usual = exposure.start if self.end else exposure.first_knot()
        start = usual if self.start is None else self.start
        learnt = dataclasses.replace(self, start=start, end=self.end or exposure.end)
        if self.end or self.focus:
            return learnt
        df = int(np.clip(3 + exposure.most_knots(), 4, self.df))
        return dataclasses.replace(learnt, df=df, focus=choose_focus(exposure, start, df))

    @property
    def axis(self) -> Axis:
        assert self.end is not None
        return Axis(self.start or 0.0, self.end, self.focus)

    def names(self) -> list[str]:
        return [f"log_baseline[{k}]" for k in range(self.df)]

    def basis(self, time: np.ndarray) -> np.ndarray:
        return spline_basis(self.df, self.axis.share(time))

    def jumps(self) -> Sequence[float]:
        return [*[self.axis.start] * (self.axis.start > 0), self.axis.end]

    def panel_axis(self) -> tuple[Axis, float] | None:
        if not self.focus:
            return None
        return self.axis, min(2.5 / (self.df - 3), 2 / self.axis.doublings())

    def panel_width(self) -> float:
        span = self.axis.end - self.axis.start
        return span if self.focus else 2.5 * span / (self.df - 3)

    def structure(self, log_rate: float, at_risk: np.ndarray, events: int) -> Structure:
        basis, (line, wiggles) = self.basis(at_risk), line_and_wiggles(self.df)
        line[:, 1] -= self.axis.share(at_risk).mean()
        # Over the time at risk, make the wiggles orthogonal to the line and to each other.
        wiggles -= line @ np.linalg.lstsq(basis @ line, basis @ wiggles)[0]
        _, sizes, rotation = np.linalg.svd(basis @ wiggles, full_matrices=False)
        wiggles = wiggles @ rotation.T
        wiggles *= np.where(wiggles[0] < 0, -1, 1)
        # The least-squares line from the first knot to the last: its mean and its rise.
        share = (np.arange(2000) + 0.5) / 2000
        mean, rise = np.linalg.lstsq(
            np.stack([np.ones_like(share), share - 0.5], axis=1), spline_basis(self.df, share)
        )[0]
        directions = [
            Direction("level", _normal(log_rate, LEVEL_SCALE), line[:, 0], 1.0, stated=mean),
            Direction("trend", _normal(0.0, 5.0), line[:, 1], stated=rise),
        ]
        return Structure(
            directions, wiggles, events * sizes**2 / len(at_risk), self.axis.smoothing()
        )
