"""Where else a subject's random effects may lie, when its readings have Student-t errors.

Such a reading is either believed or written off as an outlier, and each choice of readings to
believe puts the random effects somewhere else: at another mode, or along a ridge that an ignored
reading leaves free. This search lists those places as normal distributions. It fits subsets of a
marker's readings by reweighted least squares, and starts again from each good fit that is new.

It sees only the readings, at one parameter vector, and only roughly. ``mixtures.py`` and
``splitting.py`` weigh what it finds by the full likelihood, so a needless candidate costs time and
never accuracy.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# A case keeps up to MOST places that are within KEPT of its best in log mass. Its events may
# overturn their order, so a mode, or a place that ignores whole markers, is allowed SLACK more.
MOST, KEPT, SLACK = 24, 9.0, 30.0
ROUNDS, FOLLOWED = 6, 3.0  # so many places, if so near the best, start a further search
ALIKE = 4.0  # the symmetric Kullback-Leibler divergence below which two places are one
_MARGIN = 0.3  # of log mass, by which a place that is found again must be better to count as new
_AT_ONCE = 8192  # readings


class Readings(NamedTuple):
    """Student-t readings, with the arrays shaped (cases, readings) or, before padding, (readings,).

    A reading's trajectory is ``design @ effects``, in coordinates where the effects are standard
    normal without these readings. ``side`` is 1 if it is known only to be above ``value``, and -1
    if below. ``share`` is its part in the likelihood, and ``place`` its rank in time among the
    case's readings of its ``marker``.
    """

    design: np.ndarray
    value: np.ndarray
    side: np.ndarray
    scale: np.ndarray
    df: np.ndarray
    share: np.ndarray
    marker: np.ndarray
    place: np.ndarray


class Places(NamedTuple):
    """Normal distributions on the axes (cases, places), and rough logs of their posterior masses.

    A mass of ``-inf`` marks an empty place. ``slack`` is what is added to it to rank the place.
    """

    log_mass: np.ndarray
    slack: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    precision: np.ndarray


def find_places(readings: Readings, case: np.ndarray, start: np.ndarray) -> dict[int, Places]:
    """The places of each case that has readings. ``start`` is shaped (cases, effects).

    ``case`` says whose each reading is, and is sorted.
    """
    counts = np.bincount(case, minlength=len(start))
    firsts, widths, found = counts.cumsum() - counts, -(-counts // 4) * 4, {}
    for width in np.unique(widths[counts > 0]):
        alike = np.flatnonzero(widths == width)
        for cases in np.array_split(alike, min(len(alike), 1 + len(alike) * width // _AT_ONCE)):
            real = np.arange(width) < counts[cases, None]
            rows = firsts[cases, None] + np.arange(width) * real
            padded = Readings(*(field[rows] for field in readings))
            places = _search(padded._replace(share=padded.share * real), start[cases])
            for k, count in enumerate(np.isfinite(places.log_mass).sum(axis=1)):
                found[int(cases[k])] = Places(*(field[k, :count] for field in places))
    return found


def distinct(places: Places) -> tuple[np.ndarray, np.ndarray]:
    """Per case, the positions of its best places that are unlike each other, and which are real."""
    left, cases = places.log_mass + places.slack, np.arange(len(places.mean))
    left[left < places.log_mass.max(axis=1, keepdims=True) - KEPT] = -np.inf
    size = places.mean.shape[2]
    chosen, real = list[np.ndarray](), []
    while len(chosen) < MOST and np.isfinite(left).any():
        best = left.argmax(axis=1)
        chosen.append(best)
        real.append(np.isfinite(left[cases, best]))
        *_, mean, covariance, precision = (field[cases, best] for field in places)
        gap = places.mean - mean[:, None]
        apart = np.einsum("cpij,cij->cp", places.covariance, precision)
        apart += np.einsum("cpij,cij->cp", places.precision, covariance)
        pull = gap @ precision + np.einsum("cpij,cpj->cpi", places.precision, gap)
        left[(apart + (pull * gap).sum(axis=2)) / 2 - size < ALIKE] = -np.inf
        left[cases, best] = -np.inf
    return np.transpose(chosen), np.transpose(real)


class _Fits:
    """Reweighted least squares for many starts. Weights are shaped (cases, starts, readings)."""

    def __init__(self, readings: Readings) -> None:
        self.readings, design = readings, readings.design
        self.outer = (design[..., None] * design[..., None, :]).reshape(*design.shape[:2], -1)
        self.value, self.side = readings.value[:, None], readings.side[:, None]
        self.width = (readings.df * readings.scale**2)[:, None]
        # The power of the distance by which a reading's density, or its tail probability, falls.
        self.power = (readings.share * (readings.df + (readings.side == 0)))[:, None]
        real = readings.share > 0
        self.markers = [
            ((readings.marker == m) & real)[:, None] for m in np.unique(readings.marker)
        ]

    def residuals(self, mean: np.ndarray) -> np.ndarray:
        """Zero where the trajectory is beyond the limit that the reading is beyond."""
        residuals = self.value - mean @ self.readings.design.mT
        return residuals * (residuals * self.side >= 0) if self.side.any() else residuals

    def weights(self, mean: np.ndarray) -> np.ndarray:
        residuals = self.residuals(mean)
        weights = self.power / (self.width + residuals**2)
        return weights * ((residuals != 0) | (self.side == 0)) if self.side.any() else weights

    def _precision(self, weights: np.ndarray) -> np.ndarray:
        size = self.readings.design.shape[2]
        return (weights @ self.outer).reshape(*weights.shape[:2], size, size) + np.eye(size)

    def settle(self, weights: np.ndarray, used: np.ndarray, steps: int) -> np.ndarray:
        """The effects after these steps from these weights, if only ``used`` readings count."""
        for step in range(steps):
            weights = weights * used
            linear = (weights * self.value) @ self.readings.design
            mean = np.linalg.solve(self._precision(weights), linear[..., None])[..., 0]
            if step < steps - 1:
                weights = self.weights(mean)
        return mean

    def places(self, mean: np.ndarray, used: np.ndarray) -> Places:
        """The normals about these means. Their masses are variational lower bounds."""
        squares = self.residuals(mean) ** 2
        # An outlier pulls on the mean, but does not narrow the distribution.
        precision = self._precision(self.weights(mean) * used / (1 + squares / self.width))
        covariance = np.linalg.inv(precision)
        variance = covariance.reshape(*mean.shape[:2], -1) @ self.outer.mT
        misfit = self.power * np.log1p((squares + variance * (self.side == 0)) / self.width)
        prior = (mean**2).sum(axis=2) + np.linalg.trace(covariance)
        total = misfit.sum(axis=2) + prior + np.linalg.slogdet(precision)[1]
        whole = np.ones(total.shape, bool)
        for own in self.markers:
            whole &= (used | ~own).all(axis=2) | ~(used & own).any(axis=2)
        return Places(-total / 2, SLACK * whole, mean, covariance, precision)

    def neighbours(
        self, mean: np.ndarray, covariance: np.ndarray, used: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """New means from one place per case, each with the readings that it uses.

        One marker at a time is fitted to subsets of its readings, and from there to all of them.
        The last result says which cases have any readings of that marker.
        """
        readings, weights = self.readings, self.weights(mean)
        residuals = self.residuals(mean) / readings.scale[:, None]
        leverage = covariance.reshape(len(mean), 1, -1) @ self.outer.mT * weights * used
        for own in self.markers:
            count = own.sum(axis=2, keepdims=True)
            cuts = [0 * count, 0 * count + 1, count // 3, count // 2, count - count // 3, count - 1]
            early = readings.place[:, None] < np.concatenate(cuts, axis=1)
            outliers = _largest(np.abs(residuals) * own, 3)
            fresh = np.concatenate([early, ~early, residuals > 2, residuals < -2, outliers], axis=1)
            fewer = used & ~_largest(leverage * own, 3)
            subsets = np.where(own, np.concatenate([fresh, fewer], axis=1), used)
            believed = own & (np.arange(subsets.shape[1]) < fresh.shape[1])[:, None]
            found = self.settle(np.where(believed, self.power / self.width, weights), subsets, 3)
            yield found, subsets, count.ravel() > 0
            yield (
                self.settle(self.weights(found), subsets | own, 5),
                subsets | own,
                count.ravel() > 0,
            )


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """For values shaped (cases, 1, readings), masks of the largest, the next largest and so on."""
    order = np.argsort(-values[:, 0], axis=1, kind="stable")
    return order[:, :count, None] == np.arange(values.shape[2])


def _search(readings: Readings, start: np.ndarray) -> Places:
    fits, everything = _Fits(readings), np.ones_like(readings.share[:, None], bool)
    first = fits.places(fits.settle(fits.weights(start[:, None]), everything, 5), everything)
    # Beside the places go the readings that each uses, and whether it has yet to be a start.
    fields = [*first, everything, np.ones((len(start), 1), bool)]
    fields = [np.repeat(field, MOST, axis=1) for field in fields]
    log_mass, _, mean, covariance, _, used, waiting = fields
    log_mass[:, 1:] = -np.inf
    for _ in range(ROUNDS):
        due = waiting & (log_mass > log_mass.max(axis=1, keepdims=True) - FOLLOWED)
        if not len(cases := np.flatnonzero(due.any(axis=1))):
            break
        origin = cases[:, None], np.where(due, log_mass, -np.inf)[cases].argmax(axis=1)[:, None]
        waiting[origin] = False
        fits = _Fits(Readings(*(field[cases] for field in readings)))
        held = np.isfinite(log_mass[cases]).sum(axis=1).max()
        parts = [[field[cases, :held] for field in fields]]
        for found, subsets, real in fits.neighbours(mean[origin], covariance[origin], used[origin]):
            new = fits.places(found, subsets)
            new.log_mass[~real] = -np.inf
            parts.append(
                [new.log_mass - _MARGIN, *new[1:], subsets, np.ones(found.shape[:2], bool)]
            )
        pool = [np.concatenate(part, axis=1) for part in zip(*parts, strict=True)]
        chosen, real = distinct(Places(*pool[:-2]))
        pool[0][:, held:] += _MARGIN
        for field, pooled in zip(fields, pool, strict=True):
            field[cases, : real.shape[1]] = pooled[np.arange(len(cases))[:, None], chosen]
        real = np.pad(real, [(0, 0), (0, MOST - real.shape[1])])
        log_mass[cases] = np.where(real, log_mass[cases], -np.inf)
    return Places(*fields[:-2])
