"""Products and sums over each case's own rows."""

from __future__ import annotations

import numpy as np
from numba import uintp

from mcicjm.likelihood.kernels.elementary import exp, log
from mcicjm.likelihood.kernels.lanes import WIDTH, load_first, spread, store_first, total
from mcicjm.likelihood.kernels.op import IndexTable, Indices, Kernel, Matrix, Vector


@Kernel
def combine(
    coefficients: Vector, covariates: Matrix, latent: Matrix, terms: IndexTable
) -> tuple[Matrix]:
    """Per-case sums of coefficient x covariate x latent value.

    A row (target, a, w, f) of ``terms`` adds ``coefficients[a] * covariates[w] * latent[f]`` to
    row ``target`` of the result; f = -1 leaves the last factor out. Targets are in rising order.
    """
    n = covariates.shape[1]
    result = np.zeros((terms[-1, 0] + 1, n))
    for k in range(len(terms)):
        target, scale, w, f = terms[k, 0], coefficients[terms[k, 1]], terms[k, 2], terms[k, 3]
        if f < 0:
            for case in range(n):
                result[target, case] += scale * covariates[w, case]
        else:
            for case in range(n):
                result[target, case] += scale * covariates[w, case] * latent[f, case]
    return (result,)


@combine.gradient("coefficients", "covariates", "latent")
def combine_gradient(
    coefficients: Vector, covariates: Matrix, latent: Matrix, terms: IndexTable, seed: Matrix
) -> tuple[Vector, Matrix, Matrix]:
    n = covariates.shape[1]
    d_coefficients = np.zeros(len(coefficients))
    d_covariates, d_latent = np.zeros(covariates.shape), np.zeros(latent.shape)
    for k in range(len(terms)):
        scale, w, f = coefficients[terms[k, 1]], terms[k, 2] * n, terms[k, 3] * n
        summed = spread(0.0)
        for case in range(0, n, WIDTH):
            left = n - case
            slope = load_first(seed, terms[k, 0] * n + case, left)
            covariate = load_first(covariates, w + case, left)
            if f >= 0:
                before = load_first(d_latent, f + case, left)
                store_first(d_latent, f + case, before + slope * covariate * scale, left)
                slope = slope * load_first(latent, f + case, left)
            before = load_first(d_covariates, w + case, left)
            store_first(d_covariates, w + case, before + slope * scale, left)
            summed += slope * covariate
        d_coefficients[terms[k, 1]] += total(summed)
    return d_coefficients, d_covariates, d_latent


@Kernel
def ragged_dot(weights: Matrix, rows: Indices, basis: Matrix, starts: Indices) -> tuple[Vector]:
    """For each column of ``basis``, its product with ``weights[rows]`` of the case it is in."""
    size = basis.shape[1]
    result = np.empty(size)
    for case in range(len(starts) - 1):
        for at in range(starts[case], starts[case + 1], WIDTH):
            summed = spread(0.0)
            for j in range(len(rows)):
                summed += (
                    load_first(basis, j * size + at, size - at) * weights[uintp(rows[j]), case]
                )
            # Lanes past this case are wrong, and the next case overwrites them.
            store_first(result, at, summed, size - at)
    return (result,)


@ragged_dot.gradient("weights")
def ragged_dot_gradient(
    weights: Matrix, rows: Indices, basis: Matrix, starts: Indices, seed: Vector
) -> tuple[Matrix]:
    size = basis.shape[1]
    d_weights = np.zeros(weights.shape)
    for case in range(len(starts) - 1):
        end = starts[case + 1]
        for at in range(starts[case], end, WIDTH):
            slope = load_first(seed, at, end - at)
            for j in range(len(rows)):
                column = load_first(basis, j * size + at, end - at)
                d_weights[uintp(rows[j]), case] += total(slope * column)
    return (d_weights,)


@Kernel
def ragged_sum(values: Vector, starts: Indices) -> tuple[Vector]:
    """The sum of each group."""
    result = np.empty(len(starts) - 1)
    for group in range(len(result)):
        summed, end = spread(0.0), starts[group + 1]
        for at in range(starts[group], end, WIDTH):
            summed += load_first(values, at, end - at)
        result[group] = total(summed)
    return (result,)


@ragged_sum.gradient("values")
def ragged_sum_gradient(starts: Indices, seed: Vector) -> tuple[Vector]:
    size = starts[-1]
    d_values = np.empty(size)
    for group in range(len(seed)):
        for at in range(starts[group], starts[group + 1], WIDTH):
            store_first(d_values, at, spread(seed[group]), size - at)
    return (d_values,)


@Kernel
def ragged_logsumexp(values: Vector, starts: Indices) -> tuple[Vector, Vector]:
    """The log of each group's sum of exponentials, and each value's share of that sum."""
    groups = len(starts) - 1
    tops, sums, shares = np.empty(groups), np.empty(groups), np.empty(len(values))
    for group in range(groups):
        top = -1e308
        for at in range(starts[group], starts[group + 1]):
            top = max(top, values[at])
        for at in range(starts[group], starts[group + 1]):
            shares[at] = values[at] - top
        tops[group] = top
    for at in range(len(shares)):
        shares[at] = exp(shares[at])
    for group in range(groups):
        summed = 0.0
        for at in range(starts[group], starts[group + 1]):
            summed += shares[at]
        sums[group] = summed
        scale = 1 / summed if summed > 0 else 0.0
        for at in range(starts[group], starts[group + 1]):
            shares[at] *= scale
    for group in range(groups):
        tops[group] += log(sums[group])
    return tops, shares


@ragged_logsumexp.gradient("values")
def ragged_logsumexp_gradient(
    starts: Indices, result: Vector, shares: Vector, seed: Vector
) -> tuple[Vector]:
    d_values = np.empty(len(shares))
    for group in range(len(seed)):
        for at in range(starts[group], starts[group + 1]):
            d_values[at] = seed[group] * shares[at]
    return (d_values,)
