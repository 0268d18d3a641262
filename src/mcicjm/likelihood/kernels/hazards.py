"""Hazards at quadrature nodes, and their integrals.

Nodes come in blocks of eight. A panel is one block (seven nodes) or two (fifteen), and its last
lane, of weight zero, is the panel's right end. A segment is a run of panels.
"""

from __future__ import annotations

import numpy as np

from mcicjm.likelihood.kernels.elementary import exp, log
from mcicjm.likelihood.kernels.lanes import WIDTH, larger, largest, load, spread, store, total
from mcicjm.likelihood.kernels.op import IndexTable, Indices, Kernel, Matrix, Stack, Vector


@Kernel
def node_sum(
    weights: Matrix,
    coefficients: Vector,
    rows: Indices,
    columns: Stack,
    band: Matrix,
    blocks: IndexTable,
) -> tuple[Matrix]:
    """A linear predictor at every node.

    A row (case, first, count) of ``blocks`` gets ``weights[rows[0], case]`` (nothing if that row
    is -1), its ``columns`` times ``weights[rows[1:], case]``, and the next ``count`` rows of
    ``band`` times the ``coefficients`` from ``first`` on. The band holds the few baseline
    functions that are not zero on the block.
    """
    result = np.empty((len(blocks), WIDTH))
    column = entry = 0
    for block in range(len(blocks)):
        case, first = blocks[block, 0], blocks[block, 1]
        summed = spread(weights[rows[0], case] if rows[0] >= 0 else 0.0)
        for j in range(1, len(rows)):
            summed += load(columns, column) * weights[rows[j], case]
            column += WIDTH
        baseline = spread(0.0)
        for j in range(first, first + blocks[block, 2]):
            baseline += load(band, entry) * coefficients[j]
            entry += WIDTH
        store(result, block * WIDTH, summed + baseline)
    return (result,)


@node_sum.gradient("weights", "coefficients")
def node_sum_gradient(
    weights: Matrix,
    coefficients: Vector,
    rows: Indices,
    columns: Stack,
    band: Matrix,
    blocks: IndexTable,
    seed: Matrix,
) -> tuple[Matrix, Vector]:
    d_weights, by_lane = np.zeros(weights.shape), np.zeros((len(coefficients), WIDTH))
    column, entry = columns.size, band.size
    # Backwards, since the forward pass has just left the last blocks in the processor's cache.
    for block in range(len(blocks) - 1, -1, -1):
        case, first = blocks[block, 0], blocks[block, 1]
        slope = load(seed, block * WIDTH)
        if rows[0] >= 0:
            d_weights[rows[0], case] += total(slope)
        for j in range(len(rows) - 1, 0, -1):
            column -= WIDTH
            d_weights[rows[j], case] += total(slope * load(columns, column))
        for j in range(first + blocks[block, 2] - 1, first - 1, -1):
            entry -= WIDTH
            store(by_lane, j * WIDTH, load(by_lane, j * WIDTH) + slope * load(band, entry))
    d_coefficients = np.empty(len(coefficients))
    for j in range(len(coefficients)):
        d_coefficients[j] = total(load(by_lane, j * WIDTH))
    return d_weights, d_coefficients


@Kernel
def log_integral(
    log_values: Matrix, weights: Matrix, starts: Indices
) -> tuple[Vector, Vector, Matrix, Vector]:
    """Per segment, the log of the integral of exp(log_values), and the value at the right end.

    A segment of no length gives minus infinity. The last two results, the scaled terms of each
    sum and their totals, serve the gradient.
    """
    segments = len(starts) - 1
    result, ends, sums = np.empty(segments), np.empty(segments), np.empty(segments)
    terms = np.empty(log_values.shape)
    for segment in range(segments):
        first, last = starts[segment], starts[segment + 1]
        tops = load(log_values, first * WIDTH)
        for block in range(first + 1, last):
            tops = larger(tops, load(log_values, block * WIDTH))
        result[segment] = top = largest(tops)
        summed = spread(0.0)
        for at in range(first * WIDTH, last * WIDTH, WIDTH):
            scaled = exp(load(log_values, at) - top) * load(weights, at)
            store(terms, at, scaled)
            summed += scaled
        sums[segment], ends[segment] = total(summed), log_values[last - 1, WIDTH - 1]
    for segment in range(segments):
        result[segment] += log(sums[segment])
    return result, ends, terms, sums


@log_integral.gradient("log_values", of=2)
def log_integral_gradient(
    starts: Indices,
    result: Vector,
    ends: Vector,
    terms: Matrix,
    sums: Vector,
    seed: Vector,
    end_seed: Vector,
) -> tuple[Matrix]:
    d_values = np.empty(terms.shape)
    for segment in range(len(sums)):
        scale = seed[segment] / sums[segment] if sums[segment] > 0 else 0.0
        for block in range(starts[segment], starts[segment + 1]):
            store(d_values, block * WIDTH, load(terms, block * WIDTH) * scale)
        d_values[starts[segment + 1] - 1, WIDTH - 1] = end_seed[segment]
    return (d_values,)


@Kernel
def running_integral(
    values: Matrix, weights: Matrix, reach: Matrix, starts: Indices
) -> tuple[Matrix]:
    """The integral of ``values`` from the start of its segment to each node.

    ``reach[j, i]`` is the fraction of node j's weight that counts up to node i of the same panel.
    """
    size = len(reach)
    result = np.empty(values.shape)
    flat_values, flat_weights = values.ravel(), weights.ravel()
    for segment in range(len(starts) - 1):
        before = 0.0
        for panel in range(starts[segment] * WIDTH, starts[segment + 1] * WIDTH, size):
            for lane in range(0, size, WIDTH):
                summed = spread(before)
                for j in range(size - 1):
                    mass = flat_values[panel + j] * flat_weights[panel + j]
                    summed += load(reach, j * size + lane) * mass
                store(result, panel + lane, summed)
            before = result[(panel + size) // WIDTH - 1, WIDTH - 1]
    return (result,)


@running_integral.gradient("values")
def running_integral_gradient(
    weights: Matrix, reach: Matrix, starts: Indices, seed: Matrix
) -> tuple[Matrix]:
    size = len(reach)
    d_values = np.empty(seed.shape)
    flat_result, flat_weights = d_values.ravel(), weights.ravel()
    for segment in range(len(starts) - 1):
        later = 0.0
        for panel in range(starts[segment + 1] * WIDTH - size, starts[segment] * WIDTH - 1, -size):
            for j in range(size):
                summed = spread(0.0)
                for lane in range(0, size, WIDTH):
                    summed += load(reach, j * size + lane) * load(seed, panel + lane)
                flat_result[panel + j] = (total(summed) + later) * flat_weights[panel + j]
            for lane in range(0, size, WIDTH):
                later += total(load(seed, panel + lane))
    return (d_values,)
