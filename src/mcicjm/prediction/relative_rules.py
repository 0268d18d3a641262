"""Forecasts of a rule whose threshold is relative to a baseline, a nadir or a peak.

Readings still to come may set the reference, noise included. Its possible values are reduced to a
grid for each subject, and the forecast sums over that grid. As in ``data.baseline_and_nadir``,
values are oriented so that high ones qualify.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from mcicjm.data.baseline_and_nadir import least_to_qualify
from mcicjm.design import Design
from mcicjm.design.frames import Frame
from mcicjm.prediction.confirmations import Visit, confirmations
from mcicjm.prediction.landmarks import Sampling
from mcicjm.prediction.markers import simulate_readings
from mcicjm.results.draws import scalars
from mcicjm.results.scales import undo
from mcicjm.spec import Gaussian, StudentT, Threshold

READINGS = 32  # simulated per sample and visit, for a family with no distribution function
PATHS = 2048  # of simulated readings, which place the grid
STEP = 0.25  # of the grid, in median differences between two readings of one trajectory
FEWEST_POINTS, MOST_POINTS = 8, 400
AT_ONCE = 65_536  # grid points times samples
T_CELLS, T_SCALE = 2048, 4.0  # Student's t is tabulated at even steps of z / (T_SCALE + |z|)


@dataclass(frozen=True)
class Outlook:
    """One subject's visits to come.

    Attributes
    ----------
    frame
        A row for each visit.
    eta, p
        The trajectory, and the family's parameters and columns, each shaped (visits, samples).
    draw
        The posterior draw of each sample.
    reference
        The baseline, nadir or peak so far, as reported. NaN before the first reading.
    limits
        The lowest and the highest reading that the assay reports.
    """

    frame: Frame
    eta: np.ndarray
    p: Mapping[str, np.ndarray]
    draw: np.ndarray
    reference: float
    limits: np.ndarray


class RelativeForecast:
    """Forecasts one rule on one marker, a subject at a time."""

    def __init__(self, design: Design, marker: str, rule: Threshold, sampling: Sampling) -> None:
        self._design, self._marker, self._rule, self._sampling = design, marker, rule, sampling
        self._family = design.markers[marker].family

    def __call__(self, ahead: Outlook, goes_on: np.ndarray, length: int) -> np.ndarray:
        """The chance of confirmation, shaped (visits, samples), from a run of this ``length``."""
        rule, known = self._rule, self._rule.sign * ahead.reference
        # How many of the visits can set the reference.
        setting = len(ahead.eta) if rule.moves else int(np.isnan(known))
        paths = [self._paths(ahead, max(setting, 1), stream) for stream in (0, 1)]
        grid = np.append(_grid(rule, paths[0], paths[1], known) if setting else [], known)
        # A reading is rounded to the nearest point, and the first one is sure to set a reference.
        edges = np.nan_to_num((grid[1:] + grid[:-1]) / 2, nan=np.inf, posinf=np.inf)
        typical = float(np.nanmedian(paths[0]))
        levels, sign = self._on_model_scale(
            ahead, np.r_[least_to_qualify(rule, grid), edges], typical
        )

        def visits(samples: slice) -> Iterator[Visit]:
            for k, own in enumerate(levels):
                own = own if k < setting else own[: len(grid)]
                below = self._below(ahead, k, samples, own[:, None], sign)
                yield Visit(1 - below[: len(grid)], below[len(grid) :] if k < setting else None)

        size = AT_ONCE // len(grid)
        blocks = [slice(start, start + size) for start in range(0, len(ahead.draw), size)]
        return np.hstack(
            [confirmations(visits(block), goes_on, length, rule.consecutive) for block in blocks]
        )

    def _simulate(
        self, ahead: Outlook, visit: int, samples: slice | np.ndarray, count: int, stream: int
    ) -> np.ndarray:
        """Readings on the model's scale, shaped (count, samples)."""
        eta = np.tile(ahead.eta[visit, samples], (1, 1, count, 1))
        p = {name: values[visit, samples][None, None] for name, values in ahead.p.items()}
        seed = [self._sampling.seed, visit + 1, stream]
        return simulate_readings(self._design, self._marker, eta, p, seed)[0, 0]

    def _paths(self, ahead: Outlook, visits: int, stream: int) -> np.ndarray:
        """Simulated readings as reported and oriented, shaped (visits, PATHS)."""
        # Every so-many-th of the Sobol points would cover only a part of the random effects.
        samples = np.random.default_rng(self._sampling.seed).integers(len(ahead.draw), size=PATHS)
        values = np.vstack([self._simulate(ahead, k, samples, 1, stream) for k in range(visits)])
        if (labels := self._family.labels()) is not None:
            values = np.array(labels, float)[values.astype(int)]
        else:
            frame = rows_of(ahead.frame, np.repeat(np.arange(visits), PATHS))
            values = undo(self._design, self._marker, self._rule.marker, values.ravel(), frame)
        return self._rule.sign * np.clip(values, *ahead.limits).reshape(visits, PATHS)

    def _on_model_scale(
        self, ahead: Outlook, levels: np.ndarray, typical: float
    ) -> tuple[np.ndarray, int]:
        """Oriented levels on the model's scale by visit, and the sign that orients that scale.

        A level that is below, or above, every possible report becomes infinite.
        """
        rule, visits = self._rule, len(ahead.eta)
        step = rule.sign * 1e-6 * (abs(typical) or 1.0)
        values = rule.sign * np.r_[levels, typical, typical + step]
        if (labels := self._family.labels()) is not None:
            ranks = np.searchsorted(labels, values[:-2], "left" if rule.sign > 0 else "right")
            return np.tile(rule.sign * (ranks - 0.5), (visits, 1)), rule.sign
        frame = rows_of(ahead.frame, np.repeat(np.arange(visits), len(values)))
        frame = frame.replace(given={**frame.given, rule.marker: np.tile(values, visits)})
        found = self._design.responses[self._marker].factor.raw(frame).reshape(visits, -1)
        found, centre, nearby = found[:, :-2], found[:, -2:-1], found[:, -1:]
        sign = rule.sign if (nearby > centre).all() else -rule.sign
        # Outside its range a transform has no value, or one on the wrong side, as 1 / y has.
        with np.errstate(invalid="ignore"):
            in_range = np.isfinite(levels) & (sign * (found - centre) * (levels - typical) >= 0)
        found = np.where(in_range, sign * found, np.where(levels > typical, np.inf, -np.inf))
        lowest, highest = np.sort(rule.sign * ahead.limits)
        return np.select([levels <= lowest, levels > highest], [-np.inf, np.inf], found), sign

    def _below(
        self, ahead: Outlook, visit: int, samples: slice, levels: np.ndarray, sign: int
    ) -> np.ndarray:
        """The chance of a reading below each of a column of levels, shaped (levels, samples)."""
        if type(self._family) not in (Gaussian, StudentT):
            readings = sign * self._simulate(ahead, visit, samples, READINGS, 2 + samples.start)
            return (readings[:, None] < levels).mean(axis=0)
        z = (levels - sign * ahead.eta[visit, samples]) / ahead.p["sigma"][visit, samples]
        if type(self._family) is Gaussian:
            return special.ndtr(z)
        z = np.clip(z, -1e12, 1e12)
        place = (z / (T_SCALE + abs(z)) + 1) * (T_CELLS / 2)
        cell = place.astype(int)
        index = cell + ahead.draw[samples] * (T_CELLS + 1)
        left, right = self._t_table[index], self._t_table[index + 1]
        return left + (place - cell) * (right - left)

    @functools.cached_property
    def _t_table(self) -> np.ndarray:
        """Each draw's distribution function, end to end. It is too slow to call for every level."""
        df = scalars(self._design, self._marker, "df", self._sampling.draws)
        steps = np.linspace(-1, 1, T_CELLS + 1)
        with np.errstate(divide="ignore"):
            return special.stdtr(df[:, None], T_SCALE * steps / (1 - abs(steps))).ravel()


def rows_of(frame: Frame, rows: np.ndarray) -> Frame:
    """Some rows of a frame of imagined visits."""
    assert frame.time is not None
    given = {name: values[rows] for name, values in frame.given.items()}
    return frame.replace(case=frame.case[rows], time=frame.time[rows], given=given)


def _grid(rule: Threshold, paths: np.ndarray, again: np.ndarray, known: float) -> np.ndarray:
    """Rising values below ``known`` for the reference, from two simulations of the same subjects.

    They span the readings that set a new low, at steps of a fraction of the noise, whose size may
    change along the scale. Whole numbers are all kept.
    """
    before = np.fmin.accumulate(np.vstack([np.full(PATHS, known), paths[:-1]]))
    sets = np.isfinite(paths) & ~(paths >= before)
    values, first = np.unique(paths[sets], return_index=True)
    if len(values) <= (MOST_POINTS if (values == values.round()).all() else FEWEST_POINTS):
        return values
    # Two readings at an assay limit are alike, and say nothing of the noise.
    apart = pd.Series(np.abs(values - again[sets][first])).replace(0, np.nan)
    noise = apart.rolling(31, min_periods=1, center=True).median().to_numpy()
    distance = np.r_[0, np.nancumsum(np.diff(values) / noise[1:])]
    count = int(np.clip(distance[-1] / STEP, FEWEST_POINTS, MOST_POINTS))
    grid = np.interp(np.linspace(0, distance[-1], count), distance, values)
    # Where the level passes an assay limit the chance of qualifying jumps, so a cell ends there.
    ends = np.array([np.nanmin(paths), np.nanmax(paths)])
    jumps = ends - rule.sign * rule.threshold if rule.plus else ends / rule.threshold
    beside = np.outer(jumps[(values[0] < jumps) & (jumps < values[-1])], [1 - 1e-5, 1 + 1e-5])
    return np.unique(np.append(grid, beside))
