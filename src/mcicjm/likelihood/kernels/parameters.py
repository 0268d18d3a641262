"""Small maps from the sampler's variables to the parameters. As kernels they compile only once."""

from __future__ import annotations

import numpy as np

from mcicjm.likelihood.kernels.op import IndexTable, Indices, Kernel, Matrix, Vector


@Kernel
def affine(values: Vector, directions: Matrix) -> tuple[Vector]:
    """``values @ directions[:-1] + directions[-1]``."""
    result = np.empty(directions.shape[1])
    for k in range(len(result)):
        result[k] = directions[-1, k]
    for j in range(len(values)):
        for k in range(len(result)):
            result[k] += values[j] * directions[j, k]
    return (result,)


@affine.gradient("values")
def affine_gradient(directions: Matrix, seed: Vector) -> tuple[Vector]:
    d_values = np.empty(len(directions) - 1)
    for j in range(len(d_values)):
        slope = 0.0
        for k in range(len(seed)):
            slope += directions[j, k] * seed[k]
        d_values[j] = slope
    return (d_values,)


@Kernel
def covariance_root(
    parameters: Vector, partials: Vector, sds: Indices, pairs: IndexTable
) -> tuple[Matrix, Vector]:
    """The Cholesky factor with the SDs ``parameters[sds]`` and these partial correlations.

    ``partials`` are mapped from (0, 1) to (-1, 1), and sit at the (row, column) ``pairs``, in
    rising order of column. The second result is the length left in each pair's row before it.
    """
    root, lengths = np.zeros((len(sds), len(sds))), np.empty(len(pairs))
    for i in range(len(sds)):
        root[i, i] = parameters[sds[i]]
    for k in range(len(pairs)):
        i, share = pairs[k, 0], partials[k]
        lengths[k] = root[i, i]
        root[i, pairs[k, 1]] = lengths[k] * (2 * share - 1)
        root[i, i] = lengths[k] * 2 * np.sqrt(share * (1 - share))
    return root, lengths


@covariance_root.gradient("parameters", "partials")
def covariance_root_gradient(
    parameters: Vector,
    partials: Vector,
    sds: Indices,
    pairs: IndexTable,
    root: Matrix,
    lengths: Vector,
    seed: Matrix,
) -> tuple[Vector, Vector]:
    d_parameters, d_partials = np.zeros(len(parameters)), np.empty(len(pairs))
    for i in range(len(sds)):
        d_parameters[sds[i]] = seed[i, i]
    for k in range(len(pairs) - 1, -1, -1):
        sd, entry = sds[pairs[k, 0]], seed[pairs[k, 0], pairs[k, 1]]
        partial, rest = 2 * partials[k] - 1, 2 * np.sqrt(partials[k] * (1 - partials[k]))
        d_partials[k] = 2 * lengths[k] * (entry - d_parameters[sd] * partial / rest)
        d_parameters[sd] = entry * partial + d_parameters[sd] * rest
    return d_parameters, d_partials
