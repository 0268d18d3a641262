"""What importance sampling gives: weighted samples, and their summaries."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Samples:
    """Weighted samples for some subjects of a cohort.

    Attributes
    ----------
    subjects
        Their positions in the cohort.
    weights
        Shaped (subjects, draws, samples), summing to one within each draw. Where categories are
        missing, the last axis runs over each sample's ``completions`` in turn.
    answers
        Those to the question, shaped (answers, subjects, draws, samples).
    log_likelihood, error, ess
        Shaped (subjects, draws): the marginal log-likelihood, its Monte Carlo standard error (as
        for independent samples, so on the safe side), and the effective sample size.
    """

    subjects: np.ndarray
    completions: int
    weights: np.ndarray
    answers: np.ndarray
    log_likelihood: np.ndarray
    error: np.ndarray
    ess: np.ndarray

    def by_draw(self, values: np.ndarray) -> np.ndarray:
        """The mean within each draw, of values that end in the axes of ``weights``."""
        return np.einsum("...nds,nds->...nd", values, self.weights)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.by_draw(values).mean(axis=-1)

    def quantiles(self, values: np.ndarray, levels: list[float]) -> np.ndarray:
        """Those over all draws and samples, with the levels on a new first axis."""
        count, draws, _ = self.weights.shape
        weights = self.weights.reshape(count, -1) / draws
        rows = np.arange(count)
        result = np.empty((len(levels), *values.shape[:-2]))
        for index in np.ndindex(values.shape[:-3]):
            own = values[index].reshape(count, -1)
            order = own.argsort(axis=1)
            below = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
            for k, level in enumerate(levels):
                # The margin keeps rounding from deciding between equally weighted draws.
                place = np.minimum((below < level - 1e-9).sum(axis=1), own.shape[1] - 1)
                result[k, *index] = own[rows, order[rows, place]]
        return result

    def only(self, chosen: np.ndarray) -> Samples:
        rest = (self.log_likelihood, self.error, self.ess)
        return Samples(
            self.subjects[chosen],
            self.completions,
            self.weights[chosen],
            self.answers[:, chosen],
            *(array[chosen] for array in rest),
        )
