"""Where importance samples are placed: one Sobol set, moved and stretched for each subject.

A subject's coordinates are its whitened random effects followed by the noise of its gaps. Whitening
accounts for the markers and for the parameter draw. What it misses (the events, a frailty, heavy
tails, gaps) is learnt here from pilot samples, as one affine map per subject.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

# Tukey's z exp(h z**2 / 2) has the tails of a t with 1 / h degrees of freedom, and needs no slow
# quantile function. Weights stay bounded, since the prior's tails are normal.
_TAIL, _SCALE = 0.08, 0.96
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Points(NamedTuple):
    """Standard points shaped (coordinates, samples), and each coordinate's log density."""

    values: np.ndarray
    log_density: np.ndarray


def uniform_points(seed: tuple[int, ...], sobol: int, size: int, count: int) -> np.ndarray:
    """``count`` points, scrambled Sobol in the first ``sobol`` of their ``size`` coordinates.

    A coordinate's values do not depend on ``size``, which other subjects' gaps can raise.
    """
    rng = np.random.default_rng(seed)
    uniform = np.zeros((0, count))
    if sobol:
        uniform = qmc.Sobol(sobol, rng=rng).random_base2((count - 1).bit_length())[:count].T
    uniform = np.vstack([uniform[:size], rng.random((max(size - sobol, 0), count))])
    return np.clip(uniform, 1e-9, 1 - 1e-9)


def standard_points(seed: tuple[int, ...], sobol: int, size: int, count: int) -> Points:
    """The ``uniform_points``, each coordinate made nearly normal with heavier tails."""
    normal = special.ndtri(uniform_points(seed, sobol, size, count))
    square = normal**2
    return Points(_SCALE * normal * np.exp(_TAIL * square / 2), _log_density(square))


def _log_density(square: np.ndarray) -> np.ndarray:
    """That of a standard point's coordinate, given the square of the normal that made it."""
    log_slope = math.log(_SCALE) + _TAIL * square / 2 + np.log1p(_TAIL * square)
    return -square / 2 - LOG_ROOT_TWO_PI - log_slope


def point_log_density(values: np.ndarray) -> np.ndarray:
    """The log density of a standard point's coordinate at any values."""
    return _log_density(special.wrightomega(np.log(_TAIL * (values / _SCALE) ** 2)) / _TAIL)


@dataclass
class Proposals:
    """Per subject, the map ``centre + factor @ point``, and which coordinates it has."""

    centre: np.ndarray
    factor: np.ndarray
    used: np.ndarray

    @classmethod
    def standard(cls, sizes: np.ndarray) -> Proposals:
        size = int(sizes.max())
        factor = np.tile(np.eye(size), (len(sizes), 1, 1))
        return cls(np.zeros((len(sizes), size)), factor, np.arange(size) < sizes[:, None])

    def take(self, subjects: np.ndarray | list[int]) -> Proposals:
        return Proposals(self.centre[subjects], self.factor[subjects], self.used[subjects])

    def put(self, subjects: np.ndarray, other: Proposals) -> None:
        self.centre[subjects], self.factor[subjects] = other.centre, other.factor

    def alone(self, subject: int) -> Proposals:
        """One subject's, with no coordinates but its own."""
        own, size = slice(subject, subject + 1), self.used[subject].sum()
        return Proposals(
            self.centre[own, :size], self.factor[own, :size, :size], self.used[own, :size]
        )

    def joined(self, other: Proposals) -> Proposals:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Proposals(*map(np.concatenate, pairs))

    @property
    def log_volume(self) -> np.ndarray:
        return np.log(np.diagonal(self.factor, axis1=1, axis2=2)).sum(axis=1)

    def place(self, points: np.ndarray) -> np.ndarray:
        """The samples, shaped (subjects, coordinates, samples)."""
        return self.factor @ points + self.centre[:, :, None]

    def log_density(self, points: Points) -> np.ndarray:
        """That of the samples, shaped (subjects, samples)."""
        return self.used.astype(float) @ points.log_density - self.log_volume[:, None]

    def matched(
        self, points: np.ndarray, log_weights: np.ndarray, log_parts: np.ndarray | float = 0.0
    ) -> Proposals:
        """The proposals with the mean and covariance of these weighted pilot samples.

        ``points`` are shared, or each proposal's own. Where the proposals are the components of a
        mixture, ``log_parts`` says how far each sample belongs to each.
        """
        size, count = points.shape[-2:]
        least = np.minimum(4 * self.used.sum(axis=1) + 8, count / 4)
        weights = normalised(log_weights + log_parts)
        # Where a few samples have all the weight, flatter weights move the proposal part way.
        for _ in range(20):
            if not (few := effective_size(weights) < least).any():
                break
            log_weights = np.where(few[:, None], 0.7 * log_weights, log_weights)
            weights = normalised(log_weights + log_parts)
        mean = np.matvec(points, weights) * self.used
        centred = (points - mean[:, :, None]) * self.used[:, :, None]
        covariance = (centred * weights[:, None]) @ centred.mT
        trust = (1 / (1 + self.used.sum(axis=1) / effective_size(weights)))[:, None, None]
        covariance = trust * covariance + np.eye(size) * (1 - trust * self.used[:, None])
        centre = self.centre + (self.factor @ mean[:, :, None])[:, :, 0]
        return Proposals(centre, self.factor @ np.linalg.cholesky(covariance), self.used)


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to one over the last axis."""
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def effective_size(weights: np.ndarray) -> np.ndarray:
    return 1 / np.einsum("...s,...s->...", weights, weights)
