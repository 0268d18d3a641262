"""The chance of no event, averaged over normal random effects that enter the log hazards linearly.

At node n the log hazard is a[n] + b[n] @ z, with z standard normal, and the chance is the mean of
exp(-H(z)) for H = sum(weight * exp(a + b @ z)). The b[n] of one case nearly lie along one or two
directions. Those get adaptive Gauss-Hermite rules, each as long as its SD needs. What is left of z
is so weak that only its effect on the mean of H counts.

The exact value depends on none of these choices, so the gradient takes them as given. Eight cases
are integrated at once, one in each lane, and each by its own rule.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numba import uintp
from scipy import special

from mcicjm.likelihood.kernels.elementary import exp, log, sqrt
from mcicjm.likelihood.kernels.lanes import WIDTH, larger, largest, load, spread, store
from mcicjm.likelihood.kernels.op import IndexTable, Indices, Kernel, Matrix, Stack, Vector, helper

LONGEST_RULE, _MOST_POINTS = 64, 20_000
_NEGLIGIBLE = 2e-5  # the variance of H that the directions left out may cause
_CENTRE, _SCALE, _SD = range(3)  # what is kept of each direction
_SETTLED = 0.5  # the squared Newton step, in SDs, after which a rule is near enough to the peak
_TINY = 1e-150


@cache
def hermite_rules() -> np.ndarray:
    """For each order: the nodes z, and the log weights for an integral over dz / sqrt(2 pi)."""
    rules = np.zeros((LONGEST_RULE + 1, 2, LONGEST_RULE))
    rules[:, 1] = -1e4  # past a rule's end
    for order in range(1, LONGEST_RULE + 1):
        nodes, weights = special.roots_hermitenorm(order)
        rules[order, :, :order] = nodes, np.log(weights / weights.sum()) + nodes**2 / 2
    return rules


@helper
def _find_directions(
    mass: Matrix, rest: Stack, size: int, moments: Stack, axes: Stack, along: Stack
) -> int:
    """Move the principal directions of the slopes from ``rest`` to ``along``. Returns their number.

    Each row of ``axes`` gets one, and its last row is scratch. A lane that needs fewer gets zeros.
    """
    effects, plane, scratch = len(rest), mass.size, len(rest) * len(rest) * WIDTH
    cumulative = spread(0.0)
    for at in range(0, size, WIDTH):
        cumulative += load(mass, at)
    for rank in range(effects):
        trace, row = spread(0.0), rank * effects * WIDTH
        for i in range(effects):
            for j in range(i + 1):
                summed = spread(0.0)
                for at in range(0, size, WIDTH):
                    pair = load(rest, i * plane + at) * load(rest, j * plane + at)
                    summed += load(mass, at) * pair
                store(moments, (i * effects + j) * WIDTH, summed)
                store(moments, (j * effects + i) * WIDTH, summed)
            trace += summed
        if rank and not largest(trace * cumulative) > _NEGLIGIBLE:
            return rank
        store(axes, scratch, trace * cumulative)
        for lane in range(WIDTH):
            longest, wanted = 0, axes[effects, 0, lane] > (_NEGLIGIBLE if rank else _TINY)
            for i in range(effects):
                if moments[i, i, lane] > moments[longest, longest, lane]:
                    longest = i
            for i in range(effects):
                axes[rank, i, lane] = 1.0 if wanted and i == longest else 0.0
        for _ in range(3 if rank < effects - 1 else 1):
            length = spread(1e-300)
            for i in range(effects):
                value = spread(0.0)
                for j in range(effects):
                    value += load(moments, (i * effects + j) * WIDTH) * load(axes, row + j * WIDTH)
                store(axes, scratch + i * WIDTH, value)
                length += value * value
            length = 1.0 / sqrt(length)
            for i in range(effects):
                store(axes, row + i * WIDTH, load(axes, scratch + i * WIDTH) * length)
        for at in range(0, size, WIDTH):
            slope = spread(0.0)
            for i in range(effects):
                slope += load(rest, i * plane + at) * load(axes, row + i * WIDTH)
            store(along, rank * plane + at, slope)
            for i in range(effects):
                part = slope * load(axes, row + i * WIDTH)
                store(rest, i * plane + at, load(rest, i * plane + at) - part)
    return effects


@helper
def _find_peak(mass: Matrix, along: Stack, size: int, rank: int, plan: Stack, flags: Vector) -> Any:
    """Newton's method for the integrand's peak. Returns minus its log height near there."""
    plane, depth, searching, damping = mass.size, spread(0.0), spread(1.0), 1.0
    sums = len(along) * 3 * WIDTH  # where the plan has room for each direction's three moments
    for at in range(0, rank * 3 * WIDTH, WIDTH):
        store(plan, at, spread(0.0))
    for attempt in range(100):
        reached = stride = spread(0.0)
        for at in range(sums, sums + rank * 3 * WIDTH, WIDTH):
            store(plan, at, spread(0.0))
        for at in range(0, size, WIDTH):
            term, rise = load(mass, at), spread(0.0)
            if attempt:
                for j in range(rank):
                    rise += load(along, j * plane + at) * load(plan, (3 * j + _CENTRE) * WIDTH)
                term = term * exp(rise)
            reached += term
            for j in range(rank):
                slope, row = load(along, j * plane + at), sums + 3 * j * WIDTH
                square = slope * slope
                store(plan, row, load(plan, row) + term * slope)
                store(plan, row + WIDTH, load(plan, row + WIDTH) + term * square)
                store(plan, row + 2 * WIDTH, load(plan, row + 2 * WIDTH) + term * square * square)
        for j in range(rank):
            row = 3 * j * WIDTH
            centre, curvature = load(plan, row + _CENTRE * WIDTH), load(plan, sums + row + WIDTH)
            scale = 1.0 / sqrt(curvature + 1.0)
            step = (0.0 - centre - load(plan, sums + row)) * scale * searching
            stride, reached = larger(stride, step * step), reached + centre * centre * 0.5
            store(plan, row + _CENTRE * WIDTH, centre + step * scale * damping)
            # Where the nodes' slopes differ, the steeper ones decide how long the rule must be.
            sd = sqrt(load(plan, sums + row + 2 * WIDTH) / (curvature + _TINY))
            for place, new in ((row + _SCALE * WIDTH, scale), (row + _SD * WIDTH, sd)):
                store(plan, place, load(plan, place) * (1.0 - searching) + new * searching)
        depth = depth * (1.0 - searching) + reached * searching
        if not largest(stride) > _SETTLED:
            break
        store(flags, 0, stride)
        for lane in range(WIDTH):
            flags[lane] = flags[lane] > _SETTLED
        searching, damping = load(flags, 0), 0.8
    return depth


@helper
def _place_rules(plan: Stack, rank: int, rules: Stack, orders: Indices, points: Stack) -> None:
    """Each direction's nodes, and then their log weights times the normal density."""
    for j in range(rank):
        orders[j] = 1
    for lane in range(WIDTH):
        count = 1.0
        for j in range(rank):
            # So many nodes integrate exp(-H exp(sd z)) to about 2e-5, whatever H is.
            sd = plan[j, _SD, lane]
            wanted = min(2.3 + 5.5 * sd + 2.5 * sd * sd, LONGEST_RULE, _MOST_POINTS / count)
            plan[j, _SD, lane] = order = int(wanted) if sd > 0 and wanted > 1 else 1
            orders[j], count = max(orders[j], order), count * order
    for j in range(rank):
        for lane in range(WIDTH):
            own = uintp(plan[j, _SD, lane])
            for q in range(uintp(orders[j])):
                points[2 * j, q, lane] = rules[own, 0, q]
                points[2 * j + 1, q, lane] = rules[own, 1, q]
        centre, scale = load(plan, (3 * j + _CENTRE) * WIDTH), load(plan, (3 * j + _SCALE) * WIDTH)
        for q in range(orders[j]):
            at = (2 * j * LONGEST_RULE + q) * WIDTH
            point, weight = centre + scale * load(points, at), at + LONGEST_RULE * WIDTH
            store(points, at, point)
            store(points, weight, load(points, weight) - point * point * 0.5)


@helper
def _integrate(
    mass: Matrix,
    along: Stack,
    size: int,
    rank: int,
    orders: Indices,
    points: Stack,
    depth: Any,
    grown: Stack,
    chosen: Matrix,
    means: Stack,
) -> Any:
    """The sum over the product of the rules, times exp(depth).

    ``means`` gets the same sum of each node's hazard, and then of that times each coordinate.
    """
    plane, order, rule = mass.size, orders[0], LONGEST_RULE * WIDTH
    work, chances = LONGEST_RULE * plane, len(along) * WIDTH  # spare rows of grown and chosen
    for q in range(order):
        for at in range(0, size, WIDTH):
            rise = 0.0 - larger(0.0 - load(along, at) * load(points, q * WIDTH), -300.0)
            store(grown, q * plane + at, exp(rise))
    for j in range(rank + 1):
        for at in range(0, size, WIDTH):
            store(means, j * plane + at, spread(0.0))
    others, result = 1, spread(0.0)
    for j in range(1, rank):
        others *= orders[j]
    for index in range(others):
        log_weight, left = depth, index
        for j in range(1, rank):
            left, q = (left // orders[j], left % orders[j]) if j < rank - 1 else (0, left)
            store(chosen, j * WIDTH, load(points, 2 * j * rule + q * WIDTH))
            log_weight += load(points, (2 * j + 1) * rule + q * WIDTH)
        for at in range(0, size, WIDTH):
            rise = spread(0.0)
            for j in range(1, rank):
                rise += load(along, j * plane + at) * load(chosen, j * WIDTH)
            store(grown, work + at, load(mass, at) * exp(rise) if rank > 1 else load(mass, at))
        for q in range(order):
            summed = log_weight + load(points, rule + q * WIDTH)
            for at in range(0, size, WIDTH):
                summed -= load(grown, work + at) * load(grown, q * plane + at)
            store(chosen, chances + q * WIDTH, summed)
        for at in range(chances, chances + order * WIDTH, WIDTH):
            store(chosen, at, exp(load(chosen, at)))
            result += load(chosen, at)
        for at in range(0, size, WIDTH):
            zeroth = first = spread(0.0)
            for q in range(order):
                term = load(grown, q * plane + at) * load(chosen, chances + q * WIDTH)
                zeroth += term
                first += term * load(points, q * WIDTH)
            zeroth, first = zeroth * load(grown, work + at), first * load(grown, work + at)
            store(means, at, load(means, at) + zeroth)
            store(means, plane + at, load(means, plane + at) + first)
            for j in range(1, rank):
                place = (j + 1) * plane + at
                store(means, place, load(means, place) + zeroth * load(chosen, j * WIDTH))
    return result


@Kernel
def log_mean_survival(
    log_hazards: Matrix, nodes: IndexTable, weights: Matrix, starts: Indices, rules: Stack
) -> tuple[Vector, Stack]:
    """Per lane, the log of that mean; and its derivatives, in the order of ``nodes``.

    The rows of ``log_hazards`` are at z = 0, and then at each unit vector. ``nodes`` has their
    columns by group of eight cases, from ``starts``. ``rules`` are the ``hermite_rules``.
    """
    effects, most = len(log_hazards) - 1, 1
    for group in range(len(starts) - 1):
        most = max(most, starts[group + 1] - starts[group])
    result, slopes = np.empty((len(starts) - 1) * WIDTH), np.empty((effects + 1, *nodes.shape))
    mass, flags, plane = np.empty((most, WIDTH)), np.empty(WIDTH), most * WIDTH
    rest, along = np.empty((effects, most, WIDTH)), np.empty((effects, most, WIDTH))
    grown, means = np.empty((LONGEST_RULE + 1, most, WIDTH)), np.empty((effects + 1, most, WIDTH))
    moments, axes = np.empty((effects, effects, WIDTH)), np.empty((effects + 1, effects, WIDTH))
    plan, orders = np.empty((2 * effects, 3, WIDTH)), np.empty(effects, np.int64)
    points = np.empty((2 * effects, LONGEST_RULE, WIDTH))
    chosen = np.empty((effects + LONGEST_RULE, WIDTH))
    for group in range(len(starts) - 1):
        first, size = starts[group] * WIDTH, (starts[group + 1] - starts[group]) * WIDTH
        for node in range(uintp(size // WIDTH)):
            for lane in range(uintp(WIDTH)):
                source = uintp(nodes[uintp(starts[group]) + node, lane])
                mass[node, lane] = level = log_hazards[0, source]
                for i in range(effects):
                    rest[uintp(i), node, lane] = log_hazards[uintp(i + 1), source] - level
        for at in range(0, size, WIDTH):
            store(mass, at, exp(load(mass, at)) * load(weights, first + at))
        rank = _find_directions(mass, rest, size, moments, axes, along)
        for at in range(0, size, WIDTH):
            variance = spread(0.0)
            for i in range(effects):
                variance += load(rest, i * plane + at) * load(rest, i * plane + at)
            if largest(variance) > 1e-20:
                store(mass, at, load(mass, at) * exp(variance * 0.5))
        depth = _find_peak(mass, along, size, rank, plan, flags)
        _place_rules(plan, rank, rules, orders, points)
        chance = _integrate(mass, along, size, rank, orders, points, depth, grown, chosen, means)
        volume, scale = chance, -1.0 / chance
        for j in range(rank):
            volume = volume * load(plan, (3 * j + _SCALE) * WIDTH)
        store(result, group * WIDTH, log(volume) - depth)
        for at in range(0, size, WIDTH):
            by_level = load(means, at) * scale
            for i in range(effects):
                by_slope = load(means, at) * load(rest, i * plane + at)
                for j in range(rank):
                    axis = load(axes, (j * effects + i) * WIDTH)
                    by_slope += load(means, (j + 1) * plane + at) * axis
                store(slopes, (i + 1) * nodes.size + first + at, by_slope * scale)
                by_level -= by_slope * scale
            store(slopes, first + at, by_level)
    return result, slopes


@log_mean_survival.gradient("log_hazards")
def log_mean_survival_gradient(
    log_hazards: Matrix,
    nodes: IndexTable,
    starts: Indices,
    result: Vector,
    slopes: Stack,
    seed: Vector,
) -> tuple[Matrix]:
    d_values = np.zeros(log_hazards.shape)
    for i in range(uintp(len(slopes))):
        for group in range(len(starts) - 1):
            for node in range(uintp(starts[group]), uintp(starts[group + 1])):
                for lane in range(uintp(WIDTH)):
                    slope = slopes[i, node, lane] * seed[uintp(group * WIDTH) + lane]
                    d_values[i, uintp(nodes[node, lane])] += slope
    return (d_values,)


def pack_nodes(case: np.ndarray, weights: np.ndarray, cases: int) -> tuple[np.ndarray, ...]:
    """Lay out nodes with these cases and weights: nodes, weights, starts, and each case's lane."""
    used = np.flatnonzero(weights > 0)
    used = used[np.argsort(case[used], kind="stable")]
    counts = np.bincount(case[used], minlength=cases)
    # Cases with equally many nodes go together, so that few lanes are idle.
    lanes = np.argsort(np.argsort(counts, kind="stable"))
    sizes = np.pad(np.sort(counts), (0, -cases % WIDTH)).reshape(-1, WIDTH).max(axis=1)
    starts = np.r_[0, np.cumsum(sizes)]
    group, lane = np.divmod(lanes[case[used]], WIDTH)
    row = starts[group] + np.arange(len(used)) - np.repeat(np.cumsum(counts) - counts, counts)
    nodes, packed = np.zeros((starts[-1], WIDTH), np.int64), np.zeros((starts[-1], WIDTH))
    nodes[row, lane], packed[row, lane] = used, weights[used]
    return nodes, packed, starts, lanes
