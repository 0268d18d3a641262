"""Delayed entry: those who enter late are the ones whom no event had taken by then.

The random effects are normal among those event-free at the earliest entry. With w(u) the chance of
staying so until a subject's own entry, an entrant's have the density phi(u) w(u) / E[w].
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor
from scipy import special
from scipy.stats import qmc

from mcicjm.design.quadrature import BLOCK, MOST_BYTES
from mcicjm.errors import ModelError
from mcicjm.likelihood import kernels
from mcicjm.likelihood.events import HazardGraph
from mcicjm.likelihood.graph import Graph

_ORDERS = {1: 31, 2: 13, 3: 8, 4: 5}  # of the product rule for hazards that are not linear
_SOBOL_POINTS = 512


@cache
def cubature(effects: int) -> tuple[np.ndarray, np.ndarray]:
    """Points shaped (effects, points), and their weights, for a mean over a standard normal."""
    if effects in _ORDERS:
        nodes, weights = special.roots_hermitenorm(_ORDERS[effects])
        grid = np.indices([len(nodes)] * effects).reshape(effects, -1)
        weights = (weights / weights.sum())[grid].prod(axis=0)
        kept = weights > 1e-7
        return nodes[grid][:, kept], weights[kept] / weights[kept].sum()
    half = special.ndtri(qmc.Sobol(effects, rng=0).random(_SOBOL_POINTS // 2)).T
    half = np.linalg.solve(np.linalg.cholesky(half @ half.T / half.shape[1]), half)
    return np.c_[half, -half], np.full(_SOBOL_POINTS, 1 / _SOBOL_POINTS)


def log_survival(graph: Graph, features: Tensor) -> list[Tensor]:
    """Per case, the terms of log w(u): one for each hazard that selects."""
    return [
        -pt.exp(HazardGraph(graph, name, features, nodes, "entry_").log_cumulative)
        for name, nodes in graph.arrays.timeline.before_entry.items()
    ]


def log_mean_survival(graph: Graph, root: Tensor) -> Tensor:
    """Per case, log E[w]. ``root`` times its transpose is the random effects' covariance."""
    design, nodes = graph.design, graph.arrays.timeline.before_entry
    size, cases = len(design.effects), len(graph.arrays.table)
    linear = not any(design.hazards[name].products for name in nodes)
    points, weights = (np.eye(size, size + 1, 1), None) if linear else cubature(size)
    copies, blocks = points.shape[1], np.concatenate([n.blocks[:, 0] for n in nodes.values()])
    if (needed := 80 * BLOCK * len(blocks) * copies) > MOST_BYTES:
        raise ModelError(
            f"Allowing for delayed entry would need about {needed / 1e9:,.0f} GB. Use fewer "
            "subjects or random effects, or links that are neither transformed nor multiplied."
        )
    mean, roots = _given_covariates(graph, root)
    shifts = (roots[:, :, None] * graph.data("probes", points)[:, :, None]).sum(axis=1)
    features = graph.features((mean[:, None] + shifts).reshape((size, -1)), copies)
    hazards = [
        HazardGraph(graph, name, features, own.repeated(copies, cases), "probes_", copies)
        for name, own in nodes.items()
    ]
    if weights is not None:
        cumulative = pt.add(0, *(pt.exp(hazard.log_cumulative) for hazard in hazards))
        terms = graph.data("probe_weights", np.log(weights)) - cumulative.reshape((copies, -1)).T
        starts = graph.data("case_probes", copies * np.arange(cases + 1))
        return kernels.ragged_logsumexp(terms.ravel(), starts)[0]
    values = pt.concatenate([hazard.log_hazard.reshape((copies, -1)) for hazard in hazards], axis=1)
    node_weights = np.concatenate([own.panels.weights.ravel() for own in nodes.values()])
    packed = kernels.pack_nodes(blocks.repeat(BLOCK), node_weights, cases)
    *layout, lanes = (graph.data(f"entry_layout{k}", array) for k, array in enumerate(packed))
    rules = graph.data("hermite_rules", kernels.hermite_rules())
    return kernels.log_mean_survival(values, *layout, rules)[0][lanes]


def _given_covariates(graph: Graph, root: Tensor) -> tuple[Tensor, Tensor]:
    """The random effects' mean (effects, cases) and root (effects, effects, cases or 1).

    They are conditional on the incomplete covariates that the effects predict, whose own models
    then describe the entrants. For a number that is exact. For a category the conditional
    distribution is not quite normal, and its first two moments are matched.
    """
    design = graph.design
    mean = graph.data("no_effects", np.zeros((len(design.effects), len(graph.arrays.table))))
    roots, at_start = root[:, :, None], np.linalg.inv(design.catalogue.effect_basis)
    for rows in graph.arrays.rows:
        outcome = rows.outcome
        if outcome.response is not None or not outcome.predictors[0].loadings:
            continue
        fixed, vectors, centres = graph.fixed_features(), [], []
        for predictor in outcome.predictors:
            name, own = repr(predictor.name), predictor.loadings
            places = predictor.loading_positions
            basis = graph.data(f"{name}_at_start", at_start[[x.effect for x in own]].T)
            vectors.append((basis * graph.parameters[graph.data(f"{name}_at", places)]).sum(axis=1))
            centres.append(fixed[graph.data(f"{name}_row", predictor.rows[0])])
        for k, vector in enumerate(vectors):
            etas = [
                c + (v[:, None] * mean).sum(axis=0) for c, v in zip(centres, vectors, strict=True)
            ]
            slopes = (vector[:, None, None] * roots).sum(axis=0)
            sd = pt.sqrt((slopes**2).sum(axis=0) + 1e-24)
            shift, scale = _moments(graph, rows, etas, k, sd)
            direction = (roots * (slopes / sd)).sum(axis=1)
            mean += direction * shift
            roots += direction[:, None] * (slopes / sd * (scale - 1))
    return mean, roots


def _moments(graph: Graph, rows: Any, etas: list[Tensor], k: int, sd: Tensor) -> tuple[Tensor, ...]:
    """The mean and SD of a standard normal z given the covariate, if predictor k has sd z added."""
    outcome = rows.outcome
    for gaps in graph.arrays.gaps:
        if gaps.rows.outcome is outcome:
            sigma = graph.scalar(outcome.name, "sigma")
            variance = sigma**2 + sd**2
            residual = graph.completed[gaps.item.name] - etas[0]
            return sd * residual / variance, sigma / pt.sqrt(variance)
    nodes, weights = (values[:, None] for values in special.roots_hermitenorm(12))
    varied = [eta + sd * nodes if j == k else eta for j, eta in enumerate(etas)]
    chances = weights * pt.exp(outcome.family.log_density(graph.of(rows, "lower"), varied, {}))
    whole, first, second = ((chances * nodes**power).sum(axis=0) for power in range(3))
    return first / whole, pt.sqrt(second / whole - (first / whole) ** 2 + 1e-12)
