"""One case for each mode of the random effects that a sampler could not reach from the others.

A case with several modes is copied, and each copy k gets the site of one mode, and so its own map
T_k from the whitened coordinates z to the random effects u. The copies share z. With any weights
r_k(u) that sum to one at every u, and p the posterior,

    the sum over k of p(T_k z) |T_k'| r_k(T_k z)

is an exact density for z: draw k by its share of that sum, and T_k z is a draw of p. Here r_k is
mode k's share of a mixture of normals, so each copy keeps to its own mode, and z has just one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design import Arrays
from mcicjm.design.copies import copy_cases
from mcicjm.design.frames import starts_of
from mcicjm.design.missing import members
from mcicjm.likelihood import kernels
from mcicjm.likelihood.evaluator import Evaluator
from mcicjm.likelihood.graph import Graph
from mcicjm.likelihood.rivals import Rivals
from mcicjm.likelihood.sites import Sites

# A chain goes from one place to another about once in R draws, where R is the integral of the peak
# density over the density, along the line between them, in SDs. So a default fit finds the mass
# beyond with a relative error of about sqrt(R / DRAWS). At worst, each of its CHAINS never moves.
DRAWS, CHAINS, FREE = 2000, 4, 50.0  # up to an R of FREE, two places are one mode
# Cases are split if that leaves any mode's probability off by MATTERS. Then it costs little to
# split off every mode that is off by INCLUDED, which allows for other values of the parameters.
MATTERS, INCLUDED, LEAST_MASS = 0.02, 0.005, 0.001
_ALONG = (np.arange(8) + 0.5) / 8


class Split(NamedTuple):
    """``arrays`` and ``sites`` of the copies, whose cases in the plain arrays are ``source``.

    ``heights`` are the log densities at the modes. ``rulers`` turn the random effects, the fixed
    features and a 1 into the standardised distance from a mode, which so follows the fixed effects.
    """

    source: np.ndarray
    arrays: Arrays
    sites: np.ndarray
    heights: np.ndarray
    rulers: np.ndarray

    @property
    def copies(self) -> np.ndarray:
        """The cases that are one of several."""
        return np.flatnonzero(np.bincount(self.source)[self.source] > 1)

    def log_weights(self, graph: Graph, effects: Tensor) -> Tensor:
        """Per case, log r_k at its own random effects."""
        copies = self.copies
        pair, mode = members(starts_of(self.source, self.source[-1] + 1), self.source[copies])
        at = pt.concatenate([effects, graph.fixed])[:, graph.data("mode_case", copies[pair])]
        rulers = self.rulers[mode].transpose(1, 2, 0)
        distance = (graph.data("mode_rulers", rulers[:, :-1]) * at).sum(axis=1)
        distance += graph.data("mode_origins", rulers[:, -1])
        scores = graph.data("mode_heights", self.heights[mode]) - (distance**2).sum(axis=0) / 2
        starts = graph.data("mode_pairs", starts_of(pair, len(copies)))
        own = scores[graph.data("own_mode", np.flatnonzero(mode == copies[pair]))]
        whole = graph.data("unsplit", np.zeros(len(self.source)))
        places = graph.data("mode_copies", copies)
        return pt.inc_subtensor(whole[places], own - kernels.ragged_logsumexp(scores, starts)[0])


def split_modes(
    arrays: Arrays, sites: Sites, parameters: np.ndarray, noise: Mapping[str, np.ndarray]
) -> Split | None:
    """The split that a cohort needs, if any. Its ``sites`` at these values are left changed."""
    evaluator, own = Evaluator(arrays), (sites.mean.T, sites.covariance)
    density, precision = evaluator.density, sites.prior
    parts = evaluator.function(
        [density.of_readings(), density.of_events(), *density.entry_survival()]
    )

    def events(effects: np.ndarray) -> np.ndarray:
        return np.fmax(sum(parts(parameters, effects.T, noise=noise)[1:]), -1e300)

    def height(effects: np.ndarray) -> np.ndarray:
        prior = np.vecdot(effects @ precision, effects) / 2
        return np.fmax(sum(parts(parameters, effects.T, noise=noise)) - prior, -1e300)

    # On the axes (places, cases). The first place is the site's own, where the chains would start.
    log_mass, *places = Rivals(sites, parameters).places()
    log_mass += [events(mean) for mean in places[0]]
    mass = np.exp(log_mass - np.logaddexp.reduce(log_mass, axis=0).clip(-1e300))
    order = np.argsort(-mass, axis=0)[: (mass > LEAST_MASS).sum(axis=0).max()]
    ranked = order, np.arange(mass.shape[1])
    mean, covariance = (np.r_[[a], b[ranked]] for a, b in zip(own, places, strict=True))
    heights = np.array([height(place) for place in mean])
    mass = np.r_[np.ones((1, mass.shape[1])), mass[ranked]]
    error = _errors(mass, mean, covariance, heights, height)
    if not (error[1:] > MATTERS).any():
        return None
    source, place = np.nonzero(error.T > INCLUDED)
    arrays = copy_cases(arrays, source)
    split = Sites(Evaluator(arrays))
    split.update(parameters, 1, noise, around=(mean[place, source], covariance[place, source]))
    # With the site [A, B, h] and the covariance V, the mode is at V (h - B c).
    size = len(precision)
    rulers = split.sites.copy()
    rulers[:, :, :size] += precision
    rulers[:, :, -1] *= -1
    rulers = np.linalg.cholesky(split.covariance).mT @ rulers
    return Split(source, arrays, split.sites, heights[place, source], rulers)


def _errors(
    mass: np.ndarray,
    mean: np.ndarray,
    covariance: np.ndarray,
    heights: np.ndarray,
    height: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """The error in each place's probability, if only the places before it have their own cases."""
    error = np.sqrt(mass / CHAINS) * (mass > LEAST_MASS)
    for k in range(1, len(mass)):
        for j in range(k):
            if (both := (error[k] > INCLUDED) & (error[j] > INCLUDED)).any():
                gap, peak = (mean[k] - mean[j]), np.maximum(heights[j], heights[k])[both]
                depths = [peak - height(mean[j] + t * gap)[both] for t in _ALONG]
                scaled = np.linalg.solve(covariance[j, both], gap[both, :, None])[:, :, 0]
                length = np.sqrt(np.vecdot(scaled, gap[both]))
                wait = length * np.exp(np.minimum(depths, 100)).mean(axis=0)
                found = mass[k, both] * np.sqrt(wait / DRAWS) * (wait > FREE)
                error[k, both] = np.minimum(error[k, both], found)
    return error
