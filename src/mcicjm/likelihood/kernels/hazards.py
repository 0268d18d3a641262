"""Hazards at quadrature nodes, and their integrals.

Nodes come in blocks of eight. A panel is one block (seven nodes) or two (fifteen), and its last
lane, of weight zero, is the panel's right end. A segment is a run of panels.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import uintp

from mcicjm.likelihood.kernels.elementary import exp, log
from mcicjm.likelihood.kernels.lanes import (
    WIDTH,
    larger,
    largest,
    load,
    prefetch,
    spread,
    store,
    total,
)
from mcicjm.likelihood.kernels.op import IndexTable, Indices, Kernel, Matrix, Stack, Vector, helper

_RUN = 16  # blocks whose data fit in the fastest cache
_AHEAD = 80  # rows of the band that such a run usually has


@helper
def _block_sum(
    weights: Matrix,
    coefficients: Vector,
    rows: Indices,
    columns: Stack,
    band: Matrix,
    blocks: IndexTable,
    block: int,
    entry: int,
) -> Any:
    """One block of ``node_sum``, whose rows of the band begin at row ``entry``."""
    # Unsigned positions spare Numba's test for negative ones.
    case, first, width = uintp(blocks[uintp(block), 0]), blocks[uintp(block), 1], len(rows) - 1
    summed, baseline = spread(weights[uintp(rows[0]), case] if rows[0] >= 0 else 0.0), spread(0.0)
    for j in range(width):
        summed += load(columns, (block * width + j) * WIDTH) * weights[uintp(rows[j + 1]), case]
    for j in range(blocks[uintp(block), 2]):
        prefetch(band, (entry + j + _AHEAD) * WIDTH)
        baseline += load(band, (entry + j) * WIDTH) * coefficients[uintp(first + j)]
    return summed + baseline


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
    functions that are not zero on the block. ``blocks`` may be a whole number of times as long as
    ``columns``, which with the band then repeat.
    """
    result = np.empty((len(blocks), WIDTH))
    for start in range(0, len(blocks), max(len(columns), 1)):
        own, entry = blocks[start:], 0
        for block in range(len(columns)):
            summed = _block_sum(weights, coefficients, rows, columns, band, own, block, entry)
            store(result, (start + block) * WIDTH, summed)
            entry += own[block, 2]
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
    column = entry = left = 0
    # Backwards, since the forward pass has just left the last blocks in the processor's cache.
    for block in range(len(blocks) - 1, -1, -1):
        if not left:
            column, entry, left = columns.size, band.size, len(columns)
        left -= 1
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
    # Separate loops, so that no exponential has to wait for a largest value or hold up a sum.
    for segment in range(segments):
        first, last = starts[segment], starts[segment + 1]
        tops = load(log_values, first * WIDTH)
        for block in range(first + 1, last):
            tops = larger(tops, load(log_values, block * WIDTH))
        result[segment] = top = largest(tops)
        ends[segment] = log_values[last - 1, WIDTH - 1]
        for at in range(first * WIDTH, last * WIDTH, WIDTH):
            store(terms, at, load(log_values, at) - top)
    for at in range(0, terms.size, WIDTH):
        store(terms, at, exp(load(terms, at)) * load(weights, at))
    for segment in range(segments):
        summed = spread(0.0)
        for at in range(starts[segment] * WIDTH, starts[segment + 1] * WIDTH, WIDTH):
            summed += load(terms, at)
        sums[segment] = total(summed)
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
def linear_integral(
    weights: Matrix,
    coefficients: Vector,
    rows: Indices,
    columns: Stack,
    band: Matrix,
    blocks: IndexTable,
    node_weights: Matrix,
    starts: Indices,
) -> tuple[Vector, Vector, Vector, Vector, Vector, Vector]:
    """``log_integral`` of a ``node_sum``, for when the gradient will be wanted.

    While a block is in the processor's cache, its hazard is also integrated against each of its
    columns and rows of the band. The gradient then needs only those results, an eighth of the
    data, which keeps a large cohort from waiting on memory. Nothing is rescaled, so the log of an
    integral beyond the range of a float is infinite.
    """
    size, width = len(blocks), len(rows) - 1
    masses, last_values = np.empty(size), np.empty(size)
    by_column, by_band = np.empty(size * width), np.empty(len(band))
    terms, entry = np.empty((_RUN, WIDTH)), 0
    for start in range(0, size, _RUN):
        run, ahead = min(_RUN, size - start), entry
        for k in range(run):
            summed = _block_sum(
                weights, coefficients, rows, columns, band, blocks, start + k, ahead
            )
            store(terms, k * WIDTH, summed)
            last_values[uintp(start + k)] = terms[uintp(k), WIDTH - 1]
            ahead += blocks[uintp(start + k), 2]
        for k in range(run):
            at = (start + k) * WIDTH
            prefetch(node_weights, at + _RUN * WIDTH)
            store(terms, k * WIDTH, exp(load(terms, k * WIDTH)) * load(node_weights, at))
        for k in range(run):
            block, at, term = uintp(start + k), (start + k) * width, load(terms, k * WIDTH)
            masses[block] = total(term)
            for j in range(at, at + width):
                prefetch(columns, (j + _RUN * width) * WIDTH)
                by_column[uintp(j)] = total(term * load(columns, j * WIDTH))
            for j in range(entry, entry + blocks[block, 2]):
                by_band[uintp(j)] = total(term * load(band, j * WIDTH))
            entry += blocks[block, 2]
    segments = len(starts) - 1
    result, ends, sums = np.empty(segments), np.empty(segments), np.zeros(segments)
    for segment in range(segments):
        for block in range(starts[segment], starts[segment + 1]):
            sums[segment] += masses[block]
        ends[segment] = last_values[starts[segment + 1] - 1]
    for segment in range(segments):
        result[segment] = log(sums[segment])
    return result, ends, sums, masses, by_column, by_band


@linear_integral.gradient("weights", "coefficients", of=2)
def linear_integral_gradient(
    weights: Matrix,
    coefficients: Vector,
    rows: Indices,
    columns: Stack,
    band: Matrix,
    blocks: IndexTable,
    starts: Indices,
    result: Vector,
    ends: Vector,
    sums: Vector,
    masses: Vector,
    by_column: Vector,
    by_band: Vector,
    seed: Vector,
    end_seed: Vector,
) -> tuple[Matrix, Vector]:
    d_weights, d_coefficients = np.zeros(weights.shape), np.zeros(len(coefficients))
    width, entry = len(rows) - 1, 0
    for segment in range(len(sums)):
        scale = seed[segment] / sums[segment] if sums[segment] > 0 else 0.0
        last = starts[segment + 1] - 1
        case, end = uintp(blocks[uintp(last), 0]), end_seed[segment]
        for block in range(starts[segment], last + 1):
            first, count = blocks[uintp(block), 1], blocks[uintp(block), 2]
            d_weights[uintp(rows[0]), case] += scale * masses[uintp(block)]
            for j in range(width):
                d_weights[uintp(rows[j + 1]), case] += scale * by_column[uintp(block * width + j)]
            for j in range(count):
                d_coefficients[uintp(first + j)] += scale * by_band[uintp(entry + j)]
            entry += count
        if end:
            d_weights[rows[0], case] += end
            for j in range(width):
                d_weights[rows[j + 1], case] += end * columns[last, j, WIDTH - 1]
            for j in range(blocks[last, 2]):
                row = entry - blocks[last, 2] + j
                d_coefficients[blocks[last, 1] + j] += end * band[row, WIDTH - 1]
    return d_weights, d_coefficients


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
                    mass = flat_values[uintp(panel + j)] * flat_weights[uintp(panel + j)]
                    summed += load(reach, j * size + lane) * mass
                store(result, panel + lane, summed)
            before = result[(panel + size) // WIDTH - 1, WIDTH - 1]
    return (result,)


@running_integral.gradient("values")
def running_integral_gradient(
    weights: Matrix, reach: Matrix, starts: Indices, seed: Matrix
) -> tuple[Matrix]:
    size, turned = len(reach), reach.T.copy()
    d_values, flat_seed = np.empty(seed.shape), seed.ravel()
    for segment in range(len(starts) - 1):
        later = 0.0
        for panel in range(starts[segment + 1] * WIDTH - size, starts[segment] * WIDTH - 1, -size):
            own = 0.0
            for lane in range(0, size, WIDTH):
                summed = spread(later)
                for i in range(size):
                    summed += load(turned, i * size + lane) * flat_seed[uintp(panel + i)]
                store(d_values, panel + lane, summed * load(weights, panel + lane))
                own += total(load(seed, panel + lane))
            later += own
    return (d_values,)
