"""The chance of no event, averaged over normal random effects that enter the log hazards linearly.

At node n the log hazard is a[n] + b[n] @ z, with z standard normal, and the chance is the mean of
exp(-H(z)) for H = sum(weight * exp(a + b @ z)). The b[n] of one case nearly lie along one or two
directions. Those get adaptive Gauss-Hermite rules, each as long as its SD needs. What is left of z
is so weak that only its effect on the mean of H counts.

The exact value depends on none of these choices, so the gradient takes them as given.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from scipy import special

from mcicjm.likelihood.kernels.elementary import exp
from mcicjm.likelihood.kernels.lanes import WIDTH, load, spread, store, total
from mcicjm.likelihood.kernels.op import Indices, Kernel, Matrix, Stack, Vector, helper

LONGEST_RULE, _MOST_POINTS = 64, 20_000
_NEGLIGIBLE = 2e-5  # the variance of H that the directions left out may cause
_CENTRE, _SCALE, _ORDER, _POINT = range(4)  # what is kept of each direction


@cache
def hermite_rules() -> np.ndarray:
    """For each order: the nodes z, and the log weights for an integral over dz / sqrt(2 pi)."""
    rules = np.zeros((LONGEST_RULE + 1, 2, LONGEST_RULE))
    for order in range(1, LONGEST_RULE + 1):
        nodes, weights = special.roots_hermitenorm(order)
        rules[order, :, :order] = nodes, np.log(weights / weights.sum()) + nodes**2 / 2
    return rules


@helper
def _find_directions(
    mass: Matrix, rest: Stack, size: int, moments: Matrix, axes: Matrix, along: Stack
) -> int:
    """Move the principal directions of the slopes from ``rest`` to ``along``. Returns their number.

    Each row of ``axes`` gets one, and its last row is scratch.
    """
    effects, plane = len(rest), mass.size
    summed = spread(0.0)
    for at in range(0, size, WIDTH):
        summed += load(mass, at)
    cumulative = total(summed)
    for rank in range(effects):
        trace, longest = 0.0, 0
        for i in range(effects):
            for j in range(i + 1):
                summed = spread(0.0)
                for at in range(0, size, WIDTH):
                    pair = load(rest, i * plane + at) * load(rest, j * plane + at)
                    summed += load(mass, at) * pair
                moments[i, j] = moments[j, i] = total(summed)
            trace += moments[i, i]
            longest = i if moments[i, i] > moments[longest, longest] else longest
        if rank and not trace * cumulative > _NEGLIGIBLE:
            return rank
        for i in range(effects):
            axes[rank, i] = 1.0 if i == longest else 0.0
        for _ in range(3 if trace > 1e-100 and rank < effects - 1 else int(trace > 1e-100)):
            length = 0.0
            for i in range(effects):
                value = 0.0
                for j in range(effects):
                    value += moments[i, j] * axes[rank, j]
                axes[effects, i] = value
                length += value * value
            length = 1 / np.sqrt(length)
            for i in range(effects):
                axes[rank, i] = axes[effects, i] * length
        for at in range(0, size, WIDTH):
            slope = spread(0.0)
            for i in range(effects):
                slope += load(rest, i * plane + at) * axes[rank, i]
            store(along, rank * plane + at, slope)
            for i in range(effects):
                store(rest, i * plane + at, load(rest, i * plane + at) - slope * axes[rank, i])
    return effects


@helper
def _choose_rules(
    mass: Matrix, along: Stack, size: int, rank: int, work: Matrix, plan: Matrix
) -> float:
    """Centre each direction's rule at the integrand's peak. Returns minus its log height there."""
    plane, depth = mass.size, 0.0
    for at in range(0, size, WIDTH):
        store(work, at, load(mass, at))
    for j in range(rank):
        plan[j, _CENTRE] = 0.0
    for _ in range(100):
        settled, points, depth = True, 1.0, 0.0
        for j in range(rank):
            zeroth = first = second = fourth = spread(0.0)
            for at in range(0, size, WIDTH):
                term, slope = load(work, at), load(along, j * plane + at)
                zeroth += term
                first += term * slope
                second += term * slope * slope
                fourth += term * (slope * slope) * (slope * slope)
            cumulative, curvature = total(zeroth), total(second)
            step = -(plan[j, _CENTRE] + total(first)) / (1 + curvature)
            depth += plan[j, _CENTRE] ** 2 / 2 + (cumulative if j == 0 else 0.0)
            plan[j, _CENTRE] += step
            plan[j, _SCALE] = 1 / np.sqrt(1 + curvature)
            # So many nodes integrate exp(-H exp(sd z)) to about 2e-5, whatever H is. Where
            # the nodes' slopes differ, the steeper ones decide.
            sd = np.sqrt(total(fourth) / curvature) if curvature > 0 else 0.0
            order = min(2.3 + 5.5 * sd + 2.5 * sd * sd, LONGEST_RULE, _MOST_POINTS / points)
            plan[j, _ORDER] = np.floor(order) if order > 1 else 1.0
            points *= plan[j, _ORDER]
            settled &= not abs(step) > 0.5 * plan[j, _SCALE]
            for at in range(0, size, WIDTH):
                store(work, at, load(work, at) * exp(load(along, j * plane + at) * step))
        if settled:
            break
    return depth


@helper
def _integrate(
    mass: Matrix,
    along: Stack,
    size: int,
    rank: int,
    plan: Matrix,
    depth: float,
    rules: Stack,
    work: Matrix,
    grown: Stack,
    line: Matrix,
    means: Stack,
) -> float:
    """The sum over the product rule, times exp(depth).

    ``means`` gets the same sum of each node's hazard, and then of that times each coordinate.
    """
    plane, order = mass.size, int(plan[0, _ORDER])
    for q in range(order):
        point = line[0, q] = plan[0, _CENTRE] + plan[0, _SCALE] * rules[order, 0, q]
        line[1, q] = rules[order, 1, q] - point * point / 2 + depth
        for at in range(0, size, WIDTH):
            store(grown, q * plane + at, exp(load(along, at) * point))
    for j in range(rank + 1):
        for at in range(0, size, WIDTH):
            store(means, j * plane + at, spread(0.0))
    others, result = 1, 0.0
    for j in range(1, rank):
        others *= int(plan[j, _ORDER])
    for index in range(others):
        log_weight, left = 0.0, index
        for j in range(1, rank):
            own = int(plan[j, _ORDER])
            left, q = (left // own, left % own) if j < rank - 1 else (0, left)
            point = plan[j, _POINT] = plan[j, _CENTRE] + plan[j, _SCALE] * rules[own, 0, q]
            log_weight += rules[own, 1, q] - point * point / 2
        for at in range(0, size, WIDTH):
            rise = spread(0.0)
            for j in range(1, rank):
                rise += load(along, j * plane + at) * plan[j, _POINT]
            store(work, at, load(mass, at) * exp(rise))
        for q in range(order):
            summed = spread(0.0)
            for at in range(0, size, WIDTH):
                summed += load(work, at) * load(grown, q * plane + at)
            line[2, q] = line[1, q] + log_weight - total(summed)
        for q in range(0, order, WIDTH):
            store(line, 2 * LONGEST_RULE + q, exp(load(line, 2 * LONGEST_RULE + q)))
        for q in range(order):
            result += line[2, q]
        for at in range(0, size, WIDTH):
            zeroth = first = spread(0.0)
            for q in range(order):
                if line[2, q] > 0:
                    term = load(grown, q * plane + at) * line[2, q]
                    zeroth += term
                    first += term * line[0, q]
            zeroth = zeroth * load(work, at)
            store(means, at, load(means, at) + zeroth)
            store(means, plane + at, load(means, plane + at) + first * load(work, at))
            for j in range(1, rank):
                place = (j + 1) * plane + at
                store(means, place, load(means, place) + zeroth * plan[j, _POINT])
    return result


@Kernel
def log_mean_survival(
    log_hazards: Stack, weights: Matrix, order: Indices, starts: Indices, rules: Stack
) -> tuple[Vector, Stack]:
    """Per case, the log of that mean; and its derivatives by ``log_hazards``.

    ``log_hazards`` holds the blocks of nodes at z = 0, and then at each unit vector. ``order``
    lists the blocks by case, from ``starts``. ``rules`` are the ``hermite_rules``.
    """
    effects, stride, most = len(log_hazards) - 1, weights.size, 1
    for case in range(len(starts) - 1):
        most = max(most, starts[case + 1] - starts[case])
    result, slopes = np.zeros(len(starts) - 1), np.zeros(log_hazards.shape)
    mass, work = np.empty((most, WIDTH)), np.empty((most, WIDTH))
    rest, along = np.empty((effects, most, WIDTH)), np.empty((effects, most, WIDTH))
    grown, means = np.empty((LONGEST_RULE, most, WIDTH)), np.empty((effects + 1, most, WIDTH))
    moments, axes = np.empty((effects, effects)), np.empty((effects + 1, effects))
    plan, line, plane = np.empty((effects, 4)), np.zeros((3, LONGEST_RULE)), most * WIDTH
    for case in range(len(result)):
        first, summed = starts[case], spread(0.0)
        size = (starts[case + 1] - first) * WIDTH
        for at in range(0, size, WIDTH):
            source = order[first + at // WIDTH] * WIDTH
            level = load(log_hazards, source)
            store(mass, at, exp(level) * load(weights, source))
            summed += load(mass, at)
            for i in range(effects):
                store(rest, i * plane + at, load(log_hazards, (i + 1) * stride + source) - level)
        if total(summed) == 0:
            continue
        rank = _find_directions(mass, rest, size, moments, axes, along)
        for at in range(0, size if rank < effects else 0, WIDTH):
            variance = spread(0.0)
            for i in range(effects):
                variance += load(rest, i * plane + at) * load(rest, i * plane + at)
            store(mass, at, load(mass, at) * exp(variance * 0.5))
        depth = _choose_rules(mass, along, size, rank, work, plan)
        chance = _integrate(mass, along, size, rank, plan, depth, rules, work, grown, line, means)
        volume = chance
        for j in range(rank):
            volume *= plan[j, _SCALE]
        result[case], scale = np.log(volume) - depth if volume > 0 else np.nan, -1 / chance
        for at in range(0, size, WIDTH):
            target = order[first + at // WIDTH] * WIDTH
            by_level = load(means, at) * scale
            for i in range(effects):
                by_slope = load(means, at) * load(rest, i * plane + at)
                for j in range(rank):
                    by_slope += load(means, (j + 1) * plane + at) * axes[j, i]
                store(slopes, (i + 1) * stride + target, by_slope * scale)
                by_level -= by_slope * scale
            store(slopes, target, by_level)
    return result, slopes


@log_mean_survival.gradient("log_hazards")
def log_mean_survival_gradient(
    order: Indices, starts: Indices, result: Vector, slopes: Stack, seed: Vector
) -> tuple[Stack]:
    d_values = np.empty(slopes.shape)
    for plane in range(0, slopes.size, slopes.size // len(slopes)):
        for case in range(len(seed)):
            for k in range(starts[case], starts[case + 1]):
                at = plane + order[k] * WIDTH
                store(d_values, at, load(slopes, at) * seed[case])
    return (d_values,)
