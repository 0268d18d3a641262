"""The markers' submodels, estimated again from a cohort that the fit has not seen.

Each subject's trajectory is shrunk towards the population's. If that is another population's, those
with few readings, who left early, are pulled the wrong way. Trajectories then differ by outcome for
no real reason, which biases whatever is judged by them.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.errors import ConvergenceWarning, DataError
from mcicjm.evaluation.local.changes import NEAR_ANCHOR, Changes

if TYPE_CHECKING:
    from mcicjm.likelihood.surface import Surface

_SPREAD = 0.5  # the prior SD of a change in the random effects' spread, on the log scale
_COPIES, _MOST_ROUNDS = 8, 12
_NEAR_PER_SUBJECT = 0.1  # twice the gain in log-likelihood up to which the samples still serve


def refit_markers(
    design: Design,
    cohort: Cohort,
    vector: np.ndarray,
    seed: int,
    hazards: Sequence[np.ndarray] | None = None,
) -> np.ndarray:
    """``vector`` with the markers' parameters and random effects' covariance that suit a cohort.

    They maximise the likelihood of the readings, under a prior around ``vector`` that is worth
    about one subject. Given ``hazards``, the likelihood is that of the whole records. Each array
    there holds, as rows, the directions in which one event's hazard is estimated too.
    """
    from mcicjm.likelihood.surface import Surface

    if not design.markers:
        return vector
    layout, unit = design.layout, np.eye(len(design.layout))
    groups = [
        unit[[layout.position[member.key] for member in members]]
        for members in layout.variables().values()
        if members[0].submodel in design.markers
    ]
    near = max(NEAR_ANCHOR, _NEAR_PER_SUBJECT * len(cohort))
    for _ in range(_MOST_ROUNDS):
        surface = Surface(design, cohort, vector, seed, _COPIES, events=hazards is not None)
        scaled = [_per_subject(surface, own, len(cohort)) for own in [*groups, *(hazards or ())]]
        free = _FreeCovariance(surface)
        moves = linalg.block_diag(np.vstack(scaled), _SPREAD * np.eye(free.size))
        changes = Changes(free, np.r_[vector, np.zeros(free.size)], moves)
        try:
            mode = changes.mode(np.zeros(len(moves)))
        except DataError:
            break
        vector = free.parameters(changes.vector + mode.x @ moves)
        if 2 * mode.log_density < near:
            return vector
    warnings.warn(
        "The markers' submodels could not be fitted to this cohort, so the subjects' trajectories "
        "and the results may be biased. Check that its readings are in the units of the fit, which "
        "model_of(fit).columns lists.",
        ConvergenceWarning,
        stacklevel=2,
    )
    return vector


def _per_subject(surface: Surface, directions: np.ndarray, subjects: int) -> np.ndarray:
    """Uncorrelated combinations of the directions, each as long as one subject's standard error.

    Those about which the cohort says nothing, such as an absent category, are left out.
    """
    anchor = surface.anchor
    steps = 1e-6 * np.maximum(np.abs(directions) @ np.abs(anchor), 1e-3)
    moved = np.array([surface(anchor + step)[1] for step in steps[:, None] * directions])
    information = (surface(anchor)[1] - moved) / steps[:, None] @ directions.T / subjects
    known = np.abs(np.diag(information)) > 0
    scale = np.abs(np.diag(information)[known]) ** -0.5
    standard = information[np.ix_(known, known)] * np.outer(scale, scale)
    sizes, axes = np.linalg.eigh((standard + standard.T) / 2)
    kept = np.abs(sizes) > 1e-6
    return (axes[:, kept] / np.sqrt(np.abs(sizes[kept]))).T * scale @ directions[known]


class _FreeCovariance:
    """A surface whose vectors end with ``size`` more numbers, which change the covariance.

    Its Cholesky factor is the anchor's times a triangular matrix. The numbers are the logarithms of
    that one's diagonal, and then its other entries, so any values give a valid covariance.
    """

    def __init__(self, surface: Surface) -> None:
        self._surface, self._design = surface, surface.design
        self._root = self._design.covariance_factor(surface.anchor)
        self._pairs = tuple(np.array(self._design.pairs, int).reshape(-1, 2).T)
        self.size = len(self._root) + len(self._design.pairs)

    def _triangle(self, extended: np.ndarray) -> np.ndarray:
        logs, others = np.split(extended[len(self._design.layout) :], [len(self._root)])
        triangle = np.diag(np.exp(logs))
        triangle[self._pairs] = others
        return triangle

    def parameters(self, extended: np.ndarray) -> np.ndarray:
        """The ordinary vector, with the changed SDs and correlations in their places."""
        design, root = self._design, self._root @ self._triangle(extended)
        vector, sds = extended[: len(design.layout)].copy(), np.linalg.norm(root, axis=1)
        correlations = (root @ root.T / np.outer(sds, sds))[self._pairs]
        vector[design.sds] = sds
        vector[design.n_free :][: len(correlations)] = correlations
        return vector

    def __call__(self, extended: np.ndarray, turn: int = 0) -> tuple[float, np.ndarray]:
        vector, triangle = extended[: len(self._design.layout)], self._triangle(extended)
        value, gradient, by_root = self._surface.with_root(vector, self._root @ triangle, turn)
        by_entry = self._root.T @ by_root
        return value, np.r_[gradient, np.diag(by_entry * triangle), by_entry[self._pairs]]
