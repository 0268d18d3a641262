"""Event times, by inverting the cumulative hazards that the likelihood integrates.

On each quadrature panel, the polynomial through the hazard's nodes gives the cumulative hazard
anywhere inside it. Panels that bear on an event's time are split until that polynomial is accurate.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from mcicjm.data import CENSORED, Cohort
from mcicjm.design import Design, make_arrays
from mcicjm.design.frames import ranks_of, starts_of
from mcicjm.design.quadrature import Segments, rule
from mcicjm.errors import ModelError, first_few

ORDER = 15
TOLERANCE = 1e-7  # on one panel's integral, relative to the cumulative hazard at the event
MOST_ROUNDS = 100
SHORTEST = 1e-11  # panel that is still split, as a share of the case's follow-up
PANELS_AT_ONCE = 20_000
MOST_PANELS = 25 * PANELS_AT_ONCE  # after splitting
KEPT_CHUNKS = 10  # of subjects, whose graphs serve the next draw too
# An event comes at once under such a hazard, and sums of it do not overflow.
LARGEST_LOG_HAZARD = 500.0


class Curves(NamedTuple):
    """Panels in order of case and time, and on each the integral of every event's hazard.

    ``series`` is shaped (panels, events, terms). It holds Chebyshev coefficients in the panel's own
    coordinate, which runs from -1 to 1 and is linear in ``time ** (1 / warp)``.
    """

    case: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    series: np.ndarray

    def take(self, rows: np.ndarray) -> Curves:
        return Curves(*(values[rows] for values in self))

    def replacing(self, rows: np.ndarray, finer: Curves) -> Curves:
        joined = Curves(*map(np.concatenate, zip(self.take(~rows), finer, strict=True)))
        return joined.take(np.lexsort((joined.lower, joined.case)))


class CumulativeHazard:
    """One event's cumulative hazard from entry, for each of ``count`` cases."""

    def __init__(self, curves: Curves, event: int, count: int, warp: int) -> None:
        self.curves, self.series, self.warp = curves, curves.series[:, event], warp
        self.starts = starts_of(curves.case, count)
        self.low, self.high = curves.lower ** (1 / warp), curves.upper ** (1 / warp)
        # A row per case, so that one case's huge hazard costs the next no precision.
        case, rank = ranks_of(np.diff(self.starts))
        running = np.zeros((count, rank.max() + 2))
        running[case, rank + 1] = self.series.sum(axis=1)
        running = running.cumsum(axis=1)
        self.before, self.total = running[case, rank], running[:, -1]
        self.error = np.abs(self.series[:, -2:]).sum(axis=1)

    def _last_panel(self, begun: np.ndarray) -> np.ndarray:
        return self.starts[:-1] + np.maximum(np.add.reduceat(begun, self.starts[:-1]) - 1, 0)

    def at(self, time: np.ndarray) -> np.ndarray:
        """Its value at a time for each case, level after the last panel."""
        panel = self._last_panel(self.curves.lower < time[self.curves.case])
        low, width = self.low[panel], (self.high - self.low)[panel]
        share = np.clip((time ** (1 / self.warp) - low) / np.where(width > 0, width, 1), 0, 1)
        inside = chebyshev.chebval(2 * share - 1, self.series[panel].T, tensor=False)
        return self.before[panel] + inside * (share > 0)

    def inverse(self, level: np.ndarray) -> np.ndarray:
        """When it reaches a level for each case; infinity if it does not."""
        reached = level < self.total
        panel = self._last_panel(self.before < level[self.curves.case])[reached]
        series, rest = self.series[panel].T.copy(), level[reached] - self.before[panel]
        place = np.zeros(len(panel))
        for step in 0.5 ** np.arange(1, 41):
            place += np.where(chebyshev.chebval(place, series, tensor=False) < rest, step, -step)
        share = (place + 1) / 2
        # Bisection cannot tell apart the times under huge hazards, yet they decide which is first.
        slope = 2 * chebyshev.chebval(-1, chebyshev.chebder(series))
        np.divide(rest, slope, out=share, where=(share < 1e-9) & (slope > 1e8 * rest))
        time = np.full(len(level), np.inf)
        low, high = self.low[panel], self.high[panel]
        time[reached] = (low + (high - low) * share) ** self.warp
        return time

    def rough_panels(self, level: np.ndarray, time: np.ndarray, tolerance: float) -> np.ndarray:
        """The panels whose error could move ``time``, the inverse at ``level``."""
        case, lower = self.curves.case, self.curves.lower
        doubt = 100 * np.add.reduceat(self.error, self.starts[:-1])
        matters = (level < self.total + doubt)[case] & (lower <= time[case])
        wide = self.high - self.low > SHORTEST * self.high[self.starts[1:] - 1][case]
        return matters & (self.error > tolerance * level[case]) & wide


@cache
def _integrator() -> np.ndarray:
    """Takes a panel's weighted node values to the series of their running integral."""
    nodes, weights, _ = rule(ORDER)
    interpolants = np.linalg.inv(chebyshev.chebvander(2 * nodes[:-1] - 1, ORDER - 1))
    return (chebyshev.chebint(interpolants, lbnd=-1) / (2 * weights[:-1])).T


class EventTimes:
    """When a cohort's events happen, to any parameters and random effects."""

    def __init__(
        self, design: Design, cohort: Cohort, horizon: float, tolerance: float = TOLERANCE
    ) -> None:
        # Panels scale with the fitted follow-up, which a fit from chosen values may not have.
        design = copy.copy(design)
        design.clock = design.clock._replace(end=max(design.clock.end, horizon))
        widths = (hazard.panel_width(design.clock.span) for hazard in design.hazards.values())
        panels = (horizon - cohort.entry_time.min()) / min(widths, default=np.inf) + 1
        if panels > PANELS_AT_ONCE:
            raise ModelError(
                f"Following subjects to time {horizon:g} would take {panels:,.0f} quadrature "
                "panels each. Check that the schedules are in the fit's unit of time, or shorten "
                "censoring=."
            )
        if any(factor.paths for factor in design.factors()) or len(cohort.pauses.subject):
            panels += len(cohort.visit_time) / len(cohort)
        else:
            cohort = cohort.with_outcome(cohort.entry_time, CENSORED)
        chunks = min(int(len(cohort) * panels / PANELS_AT_ONCE) + 1, len(cohort))
        self._rows = np.array_split(np.arange(len(cohort)), chunks) if design.hazards else []
        self._design, self._cohort = design, cohort
        self._horizon, self._tolerance, self._kept = horizon, tolerance, dict[int, _Chunk]()

    def __call__(
        self, parameters: np.ndarray, effects: np.ndarray, levels: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """When each cumulative hazard reaches its ``levels``; infinity if after the horizon.

        A level of 0 means that the event is there at entry. ``effects`` has a column per subject.
        """
        times = {name: np.empty(len(self._cohort)) for name in self._design.hazards}
        for k, rows in enumerate(self._rows):
            chunk = self._kept.get(k) or _Chunk(
                self._design, self._cohort.take(rows), self._horizon
            )
            if k < KEPT_CHUNKS:
                self._kept[k] = chunk
            own = {name: level[rows] for name, level in levels.items()}
            point = parameters, np.ascontiguousarray(effects[:, rows])
            for name, time in chunk.invert(point, own, self._tolerance).items():
                times[name][rows] = time
        return times


class _Chunk:
    """Some subjects' hazards from entry to the horizon."""

    def __init__(self, design: Design, cohort: Cohort, horizon: float) -> None:
        from mcicjm.likelihood import Evaluator

        self._evaluator = Evaluator(make_arrays(design, cohort, selection=False))
        count = len(cohort)
        everything = Segments(np.arange(count), cohort.entry_time, np.full(count, horizon))
        self._coarse = self._curves(everything, splits=0)

    def _curves(self, segments: Segments, splits: int) -> Callable[..., tuple[Curves, Any]]:
        """What gives the curves over these segments, and how much onset raises each log hazard."""
        table = self._evaluator.arrays.table
        graphs = self._evaluator.hazards(segments, np.full(len(table), splits), ORDER)
        outputs = [x for graph in graphs.values() for x in (graph.log_hazard, graph.onset_effect)]
        function = self._evaluator.function(outputs)
        panels = next(iter(graphs.values())).nodes.panels

        def evaluate(*point: np.ndarray) -> tuple[Curves, dict[str, np.ndarray]]:
            values = function(*point)
            logs = np.stack([v.reshape(panels.time.shape)[:, :-1] for v in values[::2]], axis=1)
            if (wrong := np.isnan(logs).any(axis=(1, 2))).any():
                raise ModelError(
                    f"A hazard is not a number for id {table.ids(panels.case[wrong])}. "
                    "Check the parameters and those subjects' covariates for extreme values."
                )
            weighted = np.exp(np.minimum(logs, LARGEST_LOG_HAZARD)) * panels.weights[:, None, :-1]
            series = (weighted.reshape(-1, ORDER) @ _integrator()).reshape(*weighted.shape[:2], -1)
            curves = Curves(panels.case, panels.lower, panels.upper, series)
            return curves, dict(zip(graphs, values[1::2], strict=True))

        return evaluate

    def invert(
        self, point: Sequence[np.ndarray], levels: Mapping[str, np.ndarray], tolerance: float
    ) -> dict[str, np.ndarray]:
        design, cohort = self._evaluator.design, self._evaluator.arrays.table.cohort
        count, entry, hidden = len(cohort), cohort.entry_time, str(design.model.hidden)
        warp = max(hazard.baseline.warp for hazard in design.hazards.values())
        curves, rises = self._coarse(*point)
        onset_first = sorted(enumerate(design.hazards), key=lambda pair: pair[1] != hidden)
        for _ in range(MOST_ROUNDS):
            times: dict[str, np.ndarray] = {}
            rough = np.zeros(len(curves.case), bool)
            for event, name in onset_first:
                cumulative, level = CumulativeHazard(curves, event, count, warp), levels[name]
                if design.hazards[name].has_onset:
                    # What is left of the level at onset is used up at the changed rate.
                    spent = np.clip(cumulative.at(times[hidden]), 0, level)
                    rate = np.exp(np.clip(rises[name], -LARGEST_LOG_HAZARD, LARGEST_LOG_HAZARD))
                    ill = np.isfinite(times[hidden])
                    level = np.where(ill, spent + (level - spent) / rate, level)
                time = times[name] = np.where(level > 0, cumulative.inverse(level), entry)
                rough |= cumulative.rough_panels(level, time, tolerance) & (level > 0)[curves.case]
            if not rough.any():
                return times
            unsettled = curves.case[rough]
            if len(rough) + 8 * len(unsettled) > MOST_PANELS:
                break
            finer, _ = self._curves(Segments(*curves.take(rough)[:3]), splits=3)(*point)
            curves = curves.replacing(rough, finer)
        raise ModelError(
            f"The cumulative hazard of id {first_few(cohort.ids[unsettled])} could not be "
            "inverted: the hazard is too irregular. Check the parameters for extreme values."
        )
