"""Gaussian summaries of what each case's readings say about its random effects.

Each reading gets the quadratic that best matches its log density over the current uncertainty
about its linear predictor (variational message passing). That needs only values of the density,
so it serves every family and assay limit, and it discounts outliers under heavy tails.
"""

from __future__ import annotations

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


class Messages:
    """One predictor's rows, and the current quadratic of each: linear x - precision x**2 / 2.

    ``precision`` is raised above the density's own ``curvature`` where a step would overshoot.
    """

    def __init__(self, rows: Rows, predictor: Predictor, share: np.ndarray, density: Any) -> None:
        self.rows, self.predictor, self._density = rows, predictor, density
        latent = any(predictor.latent_groups())
        self.basis = products(predictor.basis, rows.frame, fill=True) if latent else rows.basis
        self.share = np.ones(len(rows)) if rows.slot is None else share[rows.slot]
        self.weighted = self.basis * self.share
        self.precision = self.curvature = self.linear = np.zeros(len(rows))
        self._rate = 1.0

    def predict(self, features: np.ndarray) -> np.ndarray:
        return (features[self.predictor.rows][:, self.rows.frame.case] * self.basis).sum(axis=0)

    def refit(self, features: np.ndarray, spread: np.ndarray, *at: Any, noise: Any) -> None:
        """Match the density where the features have this mean and covariance."""
        case, rows, basis = self.rows.frame.case, self.predictor.rows, self.basis
        variance = sum(
            spread[:, a, b][case] * basis[i] * basis[j] * (2 - (i == j))
            for i, a in enumerate(rows)
            for j, b in enumerate(rows[: i + 1])
        )
        # Far from its peak a density such as Poisson's is nothing like a quadratic.
        mean, reach = self.predict(features), self.rows.outcome.family.reach
        sd = np.minimum(np.sqrt(np.maximum(variance, 0)), reach)
        trials = mean + self.rows.offset + sd * _POINTS[:, None]
        values = np.array([self._density(*at, trial, noise=noise)[0] for trial in trials])
        # No reading pulls its predictor further than this in one step.
        stride = 2 * reach if np.isfinite(reach) else np.abs(self.rows.limit - trials[2])
        with np.errstate(all="ignore"):
            slope = _WEIGHTS * _POINTS @ values / sd
            curvature = np.maximum(_WEIGHTS * (1 - _POINTS**2) @ values / sd**2, 0)
            precision = np.maximum(curvature, np.abs(slope) / np.maximum(stride, sd))
            usable = np.isfinite(slope + precision) & (sd > 1e-7 * np.abs(mean))
            new = np.where(usable, [precision, curvature, slope + precision * mean], 0)
        old = np.array([self.precision, self.curvature, self.linear])
        self.precision, self.curvature, self.linear = old + self._rate * (new - old)
        self._rate = 0.85

    def relaxed(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The quadratic with the true curvature that has the same slope at these features."""
        excess = self.precision - self.curvature
        return self.curvature, self.linear - excess * self.predict(features)


class Sites:
    """The sites of a cohort's cases. ``update`` improves them, and ``sites`` feeds ``pack_sites``.

    ``mean`` (effects, cases) and ``covariance`` (cases, effects, effects) describe the random
    effects under the sites and the precision ``prior``. ``quadratics`` are the precision and the
    linear term of the rows of each of the ``messages``. ``loadings`` turn effects into features.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.arrays, self.design = evaluator.arrays, evaluator.design
        graph, table = evaluator.graph, evaluator.arrays.table
        self._before = evaluator.function([graph.fixed, graph.covariates])
        completions = np.diff(visit_starts(table))
        share = 1 / np.repeat(completions, completions)
        self.messages = []
        for rows, predictors, _ in evaluator.density.readings:
            for k, predictor in enumerate(rows.outcome.predictors):
                if predictor.random and len(rows):
                    trial = pt.dvector()
                    varied = [trial if j == k else eta for j, eta in enumerate(predictors)]
                    density = evaluator.function([row_density(graph, rows, varied)], [trial])
                    self.messages.append(Messages(rows, predictor, share, density))
        size = len(self.design.effects)
        self.mean = np.zeros((size, len(table)))

    def update(
        self,
        parameters: np.ndarray,
        rounds: int,
        noise: Mapping[str, np.ndarray] | None = None,
        around: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """Go on from the current sites, or from ``around``: each case's mean and covariance."""
        if around:
            self.mean = around[0].T
        fixed, covariates = self._before(parameters, self.mean, noise=noise)
        loadings = np.zeros((fixed.shape[1], len(fixed), len(self.mean)))
        for predictor in self.design.predictors():
            for term in predictor.random_terms:
                weight = parameters[term.parameter] * covariates[term.covariate]
                loadings[:, term.target, term.latent] += weight
        inverse = np.linalg.inv(self.design.covariance_factor(parameters))
        self._fixed, self.loadings, self.prior = fixed, loadings, inverse.T @ inverse
        features = self.solve([(m.precision, m.linear) for m in self.messages])
        if around:
            self.mean, self.covariance = around[0].T, around[1]
            features = fixed + np.matvec(loadings, around[0]).T
        for _ in range(rounds):
            spread = loadings @ self.covariance @ loadings.mT
            for messages in self.messages:
                messages.refit(features, spread, parameters, self.mean, noise=noise)
            features = self.solve([(m.precision, m.linear) for m in self.messages])
        self.solve([m.relaxed(features) for m in self.messages])

    def solve(self, quadratics: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Make the sites from these, at the last update's parameters. Gives the mean features."""
        self.quadratics = quadratics
        fixed, loadings, prior = self._fixed, self.loadings, self.prior
        cases, size = loadings.shape[:2]
        quadratic, linear = np.zeros((cases, size, size)), np.zeros((cases, size, 1))
        for m, (own_precision, own_linear) in zip(self.messages, quadratics, strict=True):
            rows, starts = m.predictor.rows, m.rows.starts
            for i, a in enumerate(rows):
                linear[:, a, 0] += kernels.ragged_sum.run(m.weighted[i] * own_linear, starts)[0]
                weighted = m.weighted[i] * own_precision
                for j, b in enumerate(rows[: i + 1]):
                    quadratic[:, a, b] += kernels.ragged_sum.run(weighted * m.basis[j], starts)[0]
                    quadratic[:, b, a] = quadratic[:, a, b]
        cross, linear = loadings.mT @ quadratic, loadings.mT @ linear
        precision = cross @ loadings
        self.sites = np.concatenate([precision, cross, linear], axis=2)
        self.covariance = np.linalg.inv(precision + prior)
        self.mean = (self.covariance @ (linear - cross @ fixed.T[:, :, None]))[:, :, 0].T
        return fixed + (loadings @ self.mean.T[:, :, None])[:, :, 0].T
