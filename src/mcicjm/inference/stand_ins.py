"""A few subjects who stand in for all in the costly part of the selection term.

A fit needs only the sum over subjects of the log mean chance of lasting until entry. That is smooth
in their entry times and covariates, so a weighted sum over a hundred or so gives it as a quadrature
rule would. The rule is chosen at draws of the pre-fit, and checked at draws of the posterior.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from mcicjm.design import Arrays, make_arrays
from mcicjm.likelihood import Evaluator

TOLERANCE = 0.01  # on the SD of the whole cohort's error in log density, over the draws
_SIZES, _HELD_OUT, _CANDIDATES = (32, 64, 128, 256), 24, 2000


class StandIns(NamedTuple):
    """Positions in the cohort, and how many subjects each counts for."""

    subjects: np.ndarray
    weights: np.ndarray

    @classmethod
    def everyone(cls, arrays: Arrays) -> StandIns:
        return cls(np.arange(arrays.n_subjects), np.ones(arrays.n_subjects))

    def of(self, arrays: Arrays) -> Arrays:
        if len(self.subjects) == arrays.n_subjects:
            return arrays
        own = make_arrays(arrays.design, arrays.table.cohort.take(self.subjects))
        return own.with_quadrature(arrays.timeline.splits[self.subjects])

    def error(self, terms: np.ndarray) -> float:
        """Given all subjects' terms, shaped (draws, subjects). A constant error does no harm."""
        return float(np.std(terms[:, self.subjects] @ self.weights - terms.sum(axis=1)))


def entry_terms(arrays: Arrays) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    """What gives every subject's term at each of some parameter vectors."""
    evaluator = Evaluator(arrays)
    function = evaluator.function([evaluator.density.entry_mean()])
    effects = np.zeros((len(arrays.design.effects), arrays.n_subjects))
    return lambda vectors: np.array([function(vector, effects)[0] for vector in vectors])


def choose_stand_ins(arrays: Arrays, draw: Callable[[], np.ndarray]) -> StandIns:
    """The fewest that are accurate at parameter vectors from ``draw``, or else everyone."""
    evaluate = entry_terms(arrays)
    held_out, terms = evaluate([draw() for _ in range(_HELD_OUT)]), np.zeros((0, arrays.n_subjects))
    for size in _SIZES:
        if 2 * size > arrays.n_subjects:
            break
        terms = np.vstack([terms, evaluate([draw() for _ in range(2 * size - len(terms))])])
        if not np.isfinite(terms).all():
            break
        if (found := _matching(terms, size)).error(held_out) < TOLERANCE:
            return found
    return StandIns.everyone(arrays)


def _matching(terms: np.ndarray, size: int) -> StandIns:
    """Positive weights that match the sum in the ``size`` main ways in which the terms vary."""
    centred, count = terms - terms.mean(axis=0), terms.shape[1]
    unusual = np.argsort(-(centred**2).sum(axis=0))[: _CANDIDATES // 4]
    candidates = np.union1d(unusual, np.linspace(0, count - 1, _CANDIDATES).astype(int))
    patterns, strengths, _ = np.linalg.svd(centred[:, candidates], full_matrices=False)
    kept = np.flatnonzero(strengths > 1e-9 * strengths[0])[:size]
    rows = (patterns[:, kept] / strengths[kept]).T @ centred
    weights, _ = optimize.nnls(rows[:, candidates], rows.sum(axis=1), maxiter=50 * len(candidates))
    return StandIns(candidates[weights > 0], weights[weights > 0])
