"""Gaussian summaries of what each case's readings say about its random effects.

Each reading gets the quadratic that best matches its log density over the current uncertainty
about its linear predictor (variational message passing). That needs only values of the density,
so it serves every family and assay limit, and it discounts outliers under heavy tails.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt

from mcicjm.design.formulas import products
from mcicjm.design.missing import visit_starts
from mcicjm.design.outcomes import Rows
from mcicjm.design.predictors import Predictor
from mcicjm.likelihood import kernels
from mcicjm.likelihood.density import row_density
from mcicjm.likelihood.evaluator import Evaluator

_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


@dataclasses.dataclass
class _Messages:
    """One predictor's rows, and the current quadratic of each: linear x - precision x**2 / 2."""

    rows: Rows
    predictor: Predictor
    basis: np.ndarray
    share: np.ndarray
    density: Any
    precision: np.ndarray
    linear: np.ndarray


class Sites:
    """The sites of a cohort's cases. ``update`` improves them, and ``packed`` feeds ``whiten``.

    ``mean`` (effects, cases) and ``covariance`` (cases, effects, effects) describe the random
    effects under the sites and their prior.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.arrays, self.design = evaluator.arrays, evaluator.design
        graph, table = evaluator.graph, evaluator.arrays.table
        self._before = evaluator.function([graph.fixed, graph.covariates])
        completions = np.diff(visit_starts(table))
        share = 1 / np.repeat(completions, completions)
        self._messages = []
        for rows, predictors, _ in evaluator.density.readings:
            for k, predictor in enumerate(rows.outcome.predictors):
                if predictor.random and len(rows):
                    trial = pt.dvector()
                    varied = [trial if j == k else eta for j, eta in enumerate(predictors)]
                    density = evaluator.function([row_density(graph, rows, varied)], [trial])
                    latent = any(predictor.latent_groups())
                    basis = (
                        products(predictor.basis, rows.frame, fill=True) if latent else rows.basis
                    )
                    own = np.ones(len(rows)) if rows.slot is None else share[rows.slot]
                    zeros = np.zeros(len(rows))
                    self._messages.append(
                        _Messages(rows, predictor, basis, own, density, zeros, zeros)
                    )
        size = len(self.design.effects)
        self.mean, self.covariance = (
            np.zeros((size, len(table))),
            np.zeros((len(table), size, size)),
        )
        self._rounds = 0

    def update(
        self, parameters: np.ndarray, rounds: int, noise: Mapping[str, np.ndarray] | None = None
    ) -> None:
        fixed, covariates = self._before(parameters, self.mean, noise=noise)
        loadings = np.zeros((fixed.shape[1], len(fixed), len(self.mean)))
        for predictor in self.design.predictors():
            for term in predictor.random_terms:
                weight = parameters[term.parameter] * covariates[term.covariate]
                loadings[:, term.target, term.latent] += weight
        inverse = np.linalg.inv(self.design.covariance_factor(parameters))
        self._solve(fixed, loadings, inverse.T @ inverse)
        for _ in range(rounds):
            features = fixed + (loadings @ self.mean.T[:, :, None])[:, :, 0].T
            spread = loadings @ self.covariance @ loadings.mT
            for messages in self._messages:
                self._refit(messages, features, spread, parameters, noise)
            self._rounds += 1
            self._solve(fixed, loadings, inverse.T @ inverse)

    def _refit(
        self, m: _Messages, features: np.ndarray, spread: np.ndarray, parameters: Any, noise: Any
    ) -> None:
        case, rows = m.rows.frame.case, m.predictor.rows
        mean = (features[rows][:, case] * m.basis).sum(axis=0)
        variance = sum(
            spread[:, a, b][case] * m.basis[i] * m.basis[j] * (2 - (i == j))
            for i, a in enumerate(rows)
            for j, b in enumerate(rows[: i + 1])
        )
        sd = np.sqrt(np.maximum(variance, 0))
        # Far from its peak a density such as Poisson's is nothing like a quadratic.
        reach = m.rows.outcome.family.reach
        sd = np.minimum(sd, reach)
        trials = mean + m.rows.offset + sd * _POINTS[:, None]
        values = np.array([m.density(parameters, self.mean, t, noise=noise)[0] for t in trials])
        with np.errstate(all="ignore"):
            slope = _WEIGHTS * _POINTS @ values / sd
            precision = np.maximum(_WEIGHTS * (1 - _POINTS**2) @ values / sd**2, 0)
            usable = np.isfinite(slope + precision) & (sd > 1e-7 * np.abs(mean))
        slope, precision = np.where(usable, slope, 0), np.where(usable, precision, 0)
        if np.isfinite(reach):
            precision = np.maximum(precision, np.abs(slope) / reach / 2)
        rate = 0.7 if self._rounds else 1.0
        m.precision = m.precision + rate * (precision - m.precision)
        m.linear = m.linear + rate * (slope + precision * mean - m.linear)

    def _solve(self, fixed: np.ndarray, loadings: np.ndarray, prior: np.ndarray) -> None:
        cases, size = loadings.shape[:2]
        quadratic, linear = np.zeros((cases, size, size)), np.zeros((cases, size, 1))
        for m in self._messages:
            rows, starts = m.predictor.rows, m.rows.starts
            weighted = m.basis * m.share
            for i, a in enumerate(rows):
                linear[:, a, 0] += kernels.ragged_sum.run(weighted[i] * m.linear, starts)[0]
                for j, b in enumerate(rows[: i + 1]):
                    terms = weighted[i] * m.precision * m.basis[j]
                    quadratic[:, a, b] += kernels.ragged_sum.run(terms, starts)[0]
                    quadratic[:, b, a] = quadratic[:, a, b]
        cross, linear = loadings.mT @ quadratic, loadings.mT @ linear
        precision = cross @ loadings
        self.packed = kernels.pack_sites(precision, cross, linear[:, :, 0])
        self.covariance = np.linalg.inv(precision + prior)
        self.mean = (self.covariance @ (linear - cross @ fixed.T[:, :, None]))[:, :, 0].T
