"""A cohort's marginal log-likelihood as a smooth function of the parameters, with its gradient.

Each subject's unknowns z (whitened random effects, and the noise of gaps) are sampled once, from
their posterior at an anchor vector. At any other vector the subject's likelihood is then

    L(vector) / L(anchor) = mean over the samples of p(record, z | vector) / p(record, z | anchor).

Whitening follows the parameters, so that ratio hardly varies between samples and a few suffice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import Design, make_arrays
from mcicjm.likelihood import kernels, pt
from mcicjm.likelihood.density import Density
from mcicjm.likelihood.graph import Graph
from mcicjm.likelihood.importance import BLOCK, SubjectSampler, nan_as_impossible, run_in_passes
from mcicjm.likelihood.program import Program
from mcicjm.likelihood.proposals import LOG_ROOT_TWO_PI, normalised
from mcicjm.likelihood.replicas import Block, Question, Replicas, fit_sites
from mcicjm.likelihood.samples import Samples

POOL = 256  # weighted samples per subject, from which equally weighted ones are drawn
_ROWS_AT_ONCE, _POINTS = 300_000, 4000
_STEP = 1e-6


class Surface:
    """The log-likelihood of a conformed cohort near ``anchor``, less its value there.

    Each subject has ``sets`` separate sets of ``copies`` samples, and a call uses one set. Unless
    ``events``, the likelihood is that of the readings alone.
    """

    def __init__(
        self,
        design: Design,
        cohort: Cohort,
        anchor: np.ndarray,
        seed: int,
        copies: int,
        sets: int = 1,
        events: bool = True,
    ) -> None:
        self.design, self.anchor = design, anchor
        self._cohort, self._options = cohort, (seed, copies, sets, events)
        sampler = _Resampler(design, anchor, seed, copies, sets)
        for first in range(0, len(cohort), BLOCK):
            arrays = make_arrays(design, cohort.take(np.arange(len(cohort))[first:][:BLOCK]))
            block = Block(arrays, first, *fit_sites(arrays, anchor), Question(), events)
            list(sampler.sample(block))
        self._parts = sampler.parts

    def __call__(self, vector: np.ndarray, turn: int = 0) -> tuple[float, np.ndarray]:
        """The value, and the gradient with the random effects' covariance held fixed."""
        return self.with_root(vector, self.design.covariance_factor(vector), turn)[:2]

    def with_root(
        self, vector: np.ndarray, root: np.ndarray, turn: int = 0
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The value at this Cholesky factor of the covariance, and the gradient in each of both."""
        found = zip(*(part(vector, root, turn) for part in self._parts), strict=True)
        value, by_vector, by_root = (np.sum(own, axis=0) for own in found)
        return float(value), by_vector, by_root

    def anchored_at(self, anchor: np.ndarray) -> Surface:
        """The same likelihood, from samples that suit another vector."""
        return Surface(self.design, self._cohort, anchor, *self._options)

    def slopes(self, event: str, directions: np.ndarray) -> np.ndarray:
        """How much a unit step from the anchor in each direction adds to an event's log hazard.

        The result is shaped (directions, points). The points are times, subjects and random
        effects, each of which stands for an equal share of the expected events.
        """
        root = self.design.covariance_factor(self.anchor)
        functions = [part.log_hazard(event, root) for part in self._parts]

        def log_hazard(vector: np.ndarray) -> np.ndarray:
            return np.concatenate([function(vector) for function in functions])

        here = log_hazard(self.anchor)
        widths = np.concatenate([part.node_weights(event) for part in self._parts])
        expected = np.cumsum(np.where(widths > 0, np.exp(np.minimum(here, 700)), 0) * widths)
        points = np.searchsorted(expected, (np.arange(_POINTS) + 0.5) / _POINTS * expected[-1])
        moved = [log_hazard(self.anchor + _STEP * direction)[points] for direction in directions]
        return (np.reshape(moved, (-1, _POINTS)) - here[points]) / _STEP


class _Resampler(SubjectSampler):
    """Adapts each subject's proposal as usual, and then keeps equally weighted samples of it."""

    def __init__(
        self, design: Design, anchor: np.ndarray, seed: int, copies: int, sets: int
    ) -> None:
        super().__init__(design, anchor[None], Question(), seed, copies, stagger=False)
        self._copies, self._sets = (copies, sets) if self.sobol else (1, 1)
        self._rng = np.random.default_rng(seed)
        self.parts: list[_Part] = []

    def _sample_chunk(self, subjects: np.ndarray) -> Iterator[Samples]:
        if self.sobol:
            efficiency = np.zeros(len(self.ids))
            efficiency[subjects] = self._adapt(subjects)
            if self.block.rivals:
                self._mix(subjects, efficiency, self.block.rivals)
        arrays = self.block.arrays
        if arrays.design.hazards and (self.block.events or arrays.timeline.before_entry):
            self._refine(subjects)
        rows = np.cumsum(self.rows[subjects] * 2.0 ** self.splits[subjects]) * self._copies
        for own in np.split(subjects, np.flatnonzero(np.diff(rows // _ROWS_AT_ONCE)) + 1):
            replicas = Replicas(self.block, own, self._copies, self.splits)
            self.parts.append(_Part(self.block, replicas, *self._resample(replicas)))
        return iter(())

    def _resample(self, replicas: Replicas) -> tuple[np.ndarray, np.ndarray]:
        """Samples (sets, subjects, coordinates, copies), and their log density at the anchor."""
        subjects, rng = replicas.subjects, self._rng
        count, kept = POOL if self.sobol else 1, self._copies * self._sets
        points, proposals = self.points(0, count), self.proposals.take(subjects)
        log_proposal = proposals.log_density(points)
        # The points are shared. Mirrored at random, their errors cancel in the sum over subjects.
        signs = rng.choice([-1, 1], (len(subjects), len(points.values), 1))
        pool = proposals.place(signs * points.values)
        mixed = np.isin(subjects, list(self.mixtures))
        pool[mixed], log_proposal[mixed] = self.mixtures.propose(subjects[mixed], count)
        (log_joint,) = run_in_passes(replicas, self.typical, self.typical_chol, pool, answer=False)
        log_joint = np.logaddexp.reduce(
            nan_as_impossible(log_joint).reshape(len(pool), count, -1), axis=2
        )
        self._require_possible(subjects, log_joint.max(axis=1))
        # Equally spaced marks along this order put one sample of each set in each of its cells.
        order = _cell_order(pool)
        weights = np.take_along_axis(normalised(log_joint - log_proposal), order, axis=1)
        below = weights.cumsum(axis=1)
        marks = (np.arange(kept) + rng.random((len(pool), kept))) / kept * below[:, -1:]
        places = np.array(list(map(np.searchsorted, below, marks)))
        chosen = np.take_along_axis(order, places, axis=1).reshape(len(pool), self._copies, -1)
        chosen = rng.permuted(chosen, axis=2).transpose(2, 0, 1)
        samples = np.take_along_axis(pool[None], chosen[:, :, None], axis=3)
        return samples, np.take_along_axis(log_joint[None], chosen, axis=2)


def _cell_order(pool: np.ndarray) -> np.ndarray:
    """An order of each subject's samples in which neighbours lie close together.

    ``pool`` is shaped (subjects, coordinates, samples). The samples are halved at the median of one
    coordinate, each half at that of the next, and so on.
    """
    subjects, size, count = pool.shape
    order = np.tile(np.arange(count), (subjects, 1))
    for level in range(count.bit_length() - 1):
        values = np.take_along_axis(pool[:, level % size], order, axis=1)
        within = values.reshape(subjects, 2**level, -1).argsort(axis=2)
        order = np.take_along_axis(order.reshape(within.shape), within, axis=2).reshape(order.shape)
    return order


class _Part:
    """The graph of some subjects. Its cases run by copy, then subject, then completion."""

    def __init__(
        self, block: Block, replicas: Replicas, samples: np.ndarray, at_anchor: np.ndarray
    ) -> None:
        evaluator, completions = replicas.evaluator, replicas.completions
        graph, size = evaluator.graph, len(evaluator.design.effects)
        root, whitened, offset = pt.dmatrix("root"), pt.dmatrix("whitened"), pt.dvector("offset")
        self._inputs = [graph.parameters, root, whitened, offset, *evaluator.noise.values()]
        effects: Any = whitened
        log_ratio: Any = offset
        if size:
            effects, log_prior, _ = kernels.whiten(root, whitened, graph.fixed, replicas.sites)
            log_ratio += log_prior
        self._density = density = Density(graph, effects, root)
        log_ratio = pt.add(log_ratio, density.of_readings(), *density.entry_survival())
        if block.events:
            log_ratio += density.of_events()
        if graph.arrays.timeline.before_entry:
            log_ratio -= _entry_mean(block, replicas, density, root)
        count, each = len(replicas.subjects), replicas.copies * completions
        by_subject = log_ratio.reshape((replicas.copies, count, -1)).dimshuffle(1, 0, 2).ravel()
        sums = kernels.ragged_logsumexp(by_subject, each * np.arange(count + 1))[0]
        total = sums.sum() - count * np.log(replicas.copies)
        gradients: Any = pt.grad(total, [graph.parameters, root], disconnected_inputs="ignore")
        self._run = Program(self._inputs, [total, *gradients])

        self._sets = []
        for own, log_joint in zip(samples, at_anchor, strict=True):
            flat = own.transpose(1, 2, 0).reshape(own.shape[1], log_joint.size)
            constant, noises = -log_joint.T.ravel(), []
            for owner, coordinate in replicas.gaps.values():
                noises.append(noise := flat[coordinate, owner])
                constant -= np.bincount(owner, noise**2 / 2 + LOG_ROOT_TWO_PI, len(constant))
            by_case = flat[:size].repeat(completions, axis=1), constant.repeat(completions)
            self._sets.append([*by_case, *noises])

    def __call__(self, vector: np.ndarray, root: np.ndarray, turn: int) -> list[np.ndarray]:
        return self._run(vector, root, *self._sets[turn % len(self._sets)])

    def log_hazard(self, event: str, root: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A function from a parameter vector to an event's log hazard at every node."""
        run = Program(self._inputs, [self._density.events.hazards[event].log_hazard])
        return lambda vector: run(vector, root, *self._sets[0])[0].ravel()

    def node_weights(self, event: str) -> np.ndarray:
        """The time at risk that each node stands for."""
        panels = self._density.events.hazards[event].nodes.panels
        arrays = self._density.graph.arrays
        return panels.weights.ravel() * arrays.n_subjects / len(arrays.table)


def _entry_mean(block: Block, replicas: Replicas, density: Density, root: Any) -> Any:
    """The selection term's denominator by case. Without gaps, one copy serves for all."""
    if replicas.gaps or replicas.copies == 1:
        return density.entry_mean()
    once = make_arrays(block.arrays.design, block.arrays.table.cohort.take(replicas.subjects))
    once = once.with_quadrature(replicas.splits[: len(once.table)])
    effects = np.zeros((len(once.design.effects), len(once.table)))
    mean = Density(Graph(once, density.graph.parameters, {}), effects, root).entry_mean()
    return mean[np.tile(np.arange(len(once.table)), replicas.copies)]
