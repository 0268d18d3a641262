"""A proposal of several components, for a subject whose readings conflict under Student-t errors.

Every sample is weighted by the density of the whole mixture, whichever component it came from.
The weights then give each mode its mass afresh under every parameter draw, and the components'
shares of the samples affect precision alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from mcicjm.likelihood.proposals import (
    Proposals,
    effective_size,
    normalised,
    point_log_density,
    uniform_points,
)

# A subject gets a mixture if TRIAL samples show that its single proposal would miss this much mass.
MISSED, TRIAL = 0.002, 256
PILOTS = (1024, 2048, 2048, 4096, 4096)
_FIRST_STREAM = 20  # of the pilots' points, past those of the single proposals
_DF, _SCALE = 6.0, 0.93  # of each component's multivariate t
_DEFENSIVE = 0.04  # the share of the samples that ignores the Student-t readings
_NEGLIGIBLE = 1e-5  # a component's posterior mass
_AT_ONCE = 16_384  # samples
_RARE = 12.0  # posterior over proposal density, beyond which a draw's few samples fall short

#: Subjects and their samples give the joint log density, shaped (subjects, draws, samples).
type LogJoint = Callable[[np.ndarray, np.ndarray], np.ndarray]


class MixturePoints(NamedTuple):
    """Standard multivariate t points, and for each a uniform number that picks its component."""

    values: np.ndarray
    pick: np.ndarray


def mixture_points(seed: tuple[int, ...], sobol: int, size: int, count: int) -> MixturePoints:
    """As ``standard_points``. Every run of 2**k picks is spread evenly over (0, 1)."""
    pick, spread, *rest = uniform_points(seed, sobol + 2, size + 2, count)
    scale = _SCALE * np.sqrt(_DF / 2 / special.gammaincinv(_DF / 2, spread))
    return MixturePoints(special.ndtri(rest) * scale, pick)


class Proposed(NamedTuple):
    """Samples shaped (coordinates, samples), and their log density."""

    samples: np.ndarray
    log_density: np.ndarray


def _log_sum(logs: np.ndarray) -> np.ndarray:
    """``logsumexp`` down the first axis of finite values, without SciPy's cost per call."""
    top = logs.max(axis=0)
    return top + np.log(np.exp(logs - top).sum(axis=0))


@dataclass(frozen=True)
class Mixture:
    """One subject's ``components``, one to a row, and their ``shares`` of the samples.

    The last is defensive: it is as wide as the prior, which keeps the weights bounded.
    """

    components: Proposals
    shares: np.ndarray

    @classmethod
    def trial(cls, single: Proposals, others: Proposals) -> Mixture:
        """A subject's single proposal beside its rivals, of which the last is defensive."""
        count = len(others.centre)
        shares = np.r_[1, np.zeros(count)] * 0.25 + 0.75 / (count + 1)
        return cls(single.joined(others), shares)

    def _standardised(self, samples: np.ndarray) -> np.ndarray:
        """The samples as each component's points, shaped (components, coordinates, samples)."""
        return np.linalg.inv(self.components.factor) @ (samples - self.components.centre[..., None])

    def _log_parts(self, standard: np.ndarray) -> np.ndarray:
        """Each component's term in the mixture's density, at the standardised samples."""
        size, width = standard.shape[1], _DF * _SCALE**2
        constant = math.lgamma((_DF + size) / 2) - math.lgamma(_DF / 2)
        constant -= size / 2 * math.log(math.pi * width)
        tops = np.log(self.shares) - self.components.log_volume + constant
        squares = np.einsum("kcs,kcs->ks", standard, standard)
        return tops[:, None] - (_DF + size) / 2 * np.log1p(squares / width)

    def propose(self, points: MixturePoints) -> Proposed:
        size = self.components.centre.shape[1]
        chosen = np.searchsorted(self.shares.cumsum()[:-1], points.pick)
        samples = np.empty((size, len(chosen)))
        for k in range(len(self.shares)):
            own = np.flatnonzero(chosen == k)
            samples[:, own] = self.components.take([k]).place(points.values[:size, own])[0]
        pieces = np.array_split(samples, 1 + len(chosen) // _AT_ONCE, axis=1)
        logs = [_log_sum(self._log_parts(self._standardised(piece))) for piece in pieces]
        return Proposed(samples, np.concatenate(logs))

    def missed(self, proposed: Proposed, weights: np.ndarray) -> float:
        """The posterior mass that the first component would miss as a single proposal.

        ``weights`` are the samples' and sum to one.
        """
        single = self.components.take([0])
        standard = linalg.solve_triangular(
            single.factor[0], proposed.samples - single.centre.T, lower=True, check_finite=False
        )
        log_single = point_log_density(standard).sum(axis=0) - single.log_volume
        covered = _RARE * np.exp(log_single - proposed.log_density) / len(weights)
        return float(np.maximum(weights - covered, 0).sum())

    def adapted(self, proposed: Proposed, weights: np.ndarray) -> Mixture:
        """Each component matched to its part of the weighted samples: one step of EM."""
        standard = self._standardised(proposed.samples)
        log_parts = self._log_parts(standard) - proposed.log_density
        mass = np.exp(log_parts) @ weights
        kept = np.flatnonzero(mass > _NEGLIGIBLE)
        with np.errstate(divide="ignore"):
            log_weights = np.log(weights[None])
        components = self.components.take(kept).matched(
            standard[kept], log_weights, log_parts[kept]
        )
        # A small mode gets more than its due, since it may be larger under other parameters.
        shares = mass[kept] ** 0.7
        shares = np.r_[shares / shares.sum() * (1 - _DEFENSIVE), _DEFENSIVE]
        return Mixture(components.joined(self.components.take([-1])), shares)

    def overall(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and factor of one proposal that spans all components but the defensive."""
        centre, factor = self.components.centre[:-1], self.components.factor[:-1]
        shares = self.shares[:-1] / self.shares[:-1].sum()
        gaps = centre - shares @ centre
        covariance = np.einsum("k,kij->ij", shares, factor @ factor.mT) + gaps.T * shares @ gaps
        return shares @ centre, np.linalg.cholesky(covariance)


class Mixtures(dict[int, Mixture]):
    """The mixtures of those subjects who need one. Their samples are padded to ``size`` rows."""

    def __init__(self, seed: int, sobol: int, size: int) -> None:
        self._seed, self._sobol, self._size = seed, sobol, size

    def _points(self, stream: int, count: int) -> MixturePoints:
        return mixture_points((self._seed, stream), self._sobol, self._size, count)

    def propose(self, subjects: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples shaped (subjects, coordinates, count), and their log density."""
        samples = np.zeros((len(subjects), self._size, count))
        log_density = np.empty((len(subjects), count))
        if len(subjects):
            points = self._points(0, count)
            for row, subject in enumerate(subjects):
                own, log_density[row] = self[subject].propose(points)
                samples[row, : len(own)] = own
        return samples, log_density

    def _pilot(
        self, mixtures: Mapping[int, Mixture], stage: int, count: int, log_joint: LogJoint
    ) -> Iterator[tuple[int, Proposed, np.ndarray]]:
        """Each subject, its samples, and their weights, in which every draw counts alike."""
        if not mixtures:
            return
        points = self._points(_FIRST_STREAM + stage, count)
        proposed = [mixture.propose(points) for mixture in mixtures.values()]
        samples = np.zeros((len(proposed), self._size, count))
        for row, own in zip(samples, proposed, strict=True):
            row[: len(own.samples)] = own.samples
        found = log_joint(np.array(list(mixtures)), samples)
        for subject, own, logs in zip(mixtures, proposed, found, strict=True):
            log_weights = np.fmax(logs - own.log_density.reshape(logs.shape), -1e300)
            yield subject, own, normalised(log_weights).ravel() / len(logs)

    def learn(self, trials: Mapping[int, Mixture], log_joint: LogJoint) -> dict[int, float]:
        """Keep and improve the trial mixtures that are needed, and return their efficiency."""
        tried = self._pilot(trials, 0, TRIAL, log_joint)
        active = {
            s: trials[s] for s, own, weights in tried if trials[s].missed(own, weights) > MISSED
        }
        efficiency: dict[int, float] = {}
        for stage, count in enumerate(PILOTS, start=1):
            before, active = active, {}
            for subject, own, weights in self._pilot(before, stage, count, log_joint):
                found = float(effective_size(weights)) / count
                self[subject] = before[subject].adapted(own, weights)
                if stage == 1 or found < 0.25 or 1.2 * efficiency[subject] < found < 0.5:
                    active[subject] = self[subject]
                efficiency[subject] = found
        return efficiency
