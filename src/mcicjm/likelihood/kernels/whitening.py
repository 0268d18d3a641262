"""The change of variables from standard-normal coordinates to each case's random effects.

A case's markers are summarised by a Gaussian site: a precision A, a linear term h, and a matrix B
that says how that term falls as the case's fixed coefficients c rise. With Q the precision of the
random effects and G G' = A + Q,

    u = inv(G') (inv(G) (h - B c) + z)

is exact for any site. A good one makes z nearly standard normal in the posterior. Eight cases are
solved at once, one in each lane.
"""

from __future__ import annotations

import numpy as np

from mcicjm.likelihood.kernels.elementary import log, sqrt
from mcicjm.likelihood.kernels.lanes import (
    WIDTH,
    load,
    load_first,
    spread,
    store,
    store_first,
    total,
)
from mcicjm.likelihood.kernels.op import Kernel, Matrix, Stack, Vector, helper


def pack_sites(sites: np.ndarray) -> np.ndarray:
    """Lay each case's matrix [A, B, h], shaped (cases, q, q + J + 1), out for ``whiten``."""
    sites = sites.reshape(len(sites), -1)
    padded = np.pad(sites, [(0, -len(sites) % WIDTH), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, WIDTH, sites.shape[1]).transpose(0, 2, 1))


@helper
def _invert(chol: Matrix) -> tuple[Matrix, Matrix]:
    """inv(L) and inv(L L') of a lower triangle."""
    q = len(chol)
    inverse, precision = np.zeros((q, q)), np.zeros((q, q))
    for i in range(q):
        for j in range(i + 1):
            value = 1.0 if i == j else 0.0
            for k in range(j, i):
                value -= chol[i, k] * inverse[k, j]
            inverse[i, j] = value / chol[i, i]
        for j in range(i + 1):
            for k in range(i + 1):
                precision[j, k] += inverse[i, j] * inverse[i, k]
    return inverse, precision


@helper
def _solve_lower(factors: Stack, at: int, q: int, work: Matrix) -> None:
    """Overwrite ``work`` with inv(G) work. G starts at ``at``, its diagonal held as reciprocals."""
    for i in range(q):
        row, value = at + i * (i + 1) // 2 * WIDTH, load(work, i * WIDTH)
        for k in range(i):
            value -= load(factors, row + k * WIDTH) * load(work, k * WIDTH)
        store(work, i * WIDTH, value * load(factors, row + i * WIDTH))


@helper
def _solve_upper(factors: Stack, at: int, q: int, work: Matrix) -> None:
    """Overwrite ``work`` with inv(G') work."""
    for i in range(q - 1, -1, -1):
        row = at + i * (i + 1) // 2 * WIDTH
        value = load(work, i * WIDTH) * load(factors, row + i * WIDTH)
        store(work, i * WIDTH, value)
        for k in range(i):
            store(work, k * WIDTH, load(work, k * WIDTH) - load(factors, row + k * WIDTH) * value)


@Kernel
def whiten(chol: Matrix, z: Matrix, fixed: Matrix, sites: Stack) -> tuple[Matrix, Vector, Stack]:
    """Random effects u, and per case their log prior density plus the log Jacobian.

    ``chol`` is the Cholesky factor of their covariance. The last result serves the gradient: per
    block of cases, the packed triangle of G and then inv(G) (h - B c).
    """
    q, n = z.shape
    triangle, width = q * (q + 1) // 2, q + len(fixed) + 1
    _, precision = _invert(chol)
    constant = -0.5 * q * np.log(2 * np.pi)
    for i in range(q):
        constant -= np.log(chol[i, i])
    effects, density = np.empty((q, n)), np.empty(n)
    factors, work = np.empty((len(sites), triangle + q, WIDTH)), np.empty((q, WIDTH))
    for block in range(len(sites)):
        case, at = block * WIDTH, block * (triangle + q) * WIDTH
        left, jacobian = n - case, spread(1.0)
        for i in range(q):
            site, row = (block * q + i) * width * WIDTH, at + i * (i + 1) // 2 * WIDTH
            for j in range(i + 1):
                other = at + j * (j + 1) // 2 * WIDTH
                value = load(sites, site + j * WIDTH) + precision[i, j]
                for k in range(j):
                    value -= load(factors, row + k * WIDTH) * load(factors, other + k * WIDTH)
                if j < i:
                    value = value * load(factors, other + j * WIDTH)
                else:
                    value = 1.0 / sqrt(value)
                    jacobian *= value
                store(factors, row + j * WIDTH, value)
            value = load(sites, site + (width - 1) * WIDTH)
            for j in range(len(fixed)):
                cross = load(sites, site + (q + j) * WIDTH)
                value -= cross * load_first(fixed, j * n + case, left)
            store(work, i * WIDTH, value)
        _solve_lower(factors, at, q, work)
        for i in range(q):
            value = load(work, i * WIDTH)
            store(factors, at + (triangle + i) * WIDTH, value)
            store(work, i * WIDTH, value + load_first(z, i * n + case, left))
        _solve_upper(factors, at, q, work)
        square = spread(0.0)
        for i in range(q):
            value = load(work, i * WIDTH)
            store_first(effects, i * n + case, value, left)
            pull = value * (0.5 * precision[i, i])
            for j in range(i):
                pull += load(work, j * WIDTH) * precision[i, j]
            square += value * pull
        store_first(density, case, log(jacobian) - square + constant, left)
    return effects, density, factors


@whiten.gradient("chol", "z", "fixed", of=2)
def whiten_gradient(
    chol: Matrix,
    fixed: Matrix,
    sites: Stack,
    effects: Matrix,
    density: Vector,
    factors: Stack,
    effects_seed: Matrix,
    density_seed: Vector,
) -> tuple[Matrix, Matrix, Matrix]:
    q, n = effects.shape
    triangle, width = q * (q + 1) // 2, q + len(fixed) + 1
    inverse, precision = _invert(chol)
    d_z, d_fixed = np.empty((q, n)), np.empty(fixed.shape)
    d_factor, d_precision = np.empty((triangle, WIDTH)), np.zeros((triangle, WIDTH))
    u, d_white, d_linear = np.empty((q, WIDTH)), np.empty((q, WIDTH)), np.empty((q, WIDTH))
    seed_total = spread(0.0)
    for block in range(len(sites)):
        case, at = block * WIDTH, block * (triangle + q) * WIDTH
        left = n - case
        seed = load_first(density_seed, case, left)
        seed_total += seed
        for i in range(q):
            store(u, i * WIDTH, load_first(effects, i * n + case, left))
        for i in range(q):
            pull = spread(0.0)
            for j in range(q):
                pull += load(u, j * WIDTH) * precision[i, j]
            store(d_white, i * WIDTH, load_first(effects_seed, i * n + case, left) - seed * pull)
        _solve_lower(factors, at, q, d_white)
        for i in range(q):
            store_first(d_z, i * n + case, load(d_white, i * WIDTH), left)
            store(d_linear, i * WIDTH, load(d_white, i * WIDTH))
        _solve_upper(factors, at, q, d_linear)
        for j in range(len(fixed)):
            value = spread(0.0)
            for i in range(q):
                cross = load(sites, ((block * q + i) * width + q + j) * WIDTH)
                value -= cross * load(d_linear, i * WIDTH)
            store_first(d_fixed, j * n + case, value, left)
        for i in range(q):
            row = i * (i + 1) // 2 * WIDTH
            for j in range(i + 1):
                value = seed * load(factors, at + row + i * WIDTH) if i == j else spread(0.0)
                value += load(u, i * WIDTH) * load(d_white, j * WIDTH)
                value += load(d_linear, i * WIDTH) * load(factors, at + (triangle + j) * WIDTH)
                store(d_factor, row + j * WIDTH, 0.0 - value)
        # The Cholesky recurrence run backwards, plus Q's own part in the prior density.
        for i in range(q - 1, -1, -1):
            row = i * (i + 1) // 2 * WIDTH
            for j in range(i, -1, -1):
                other = j * (j + 1) // 2 * WIDTH
                pivot = load(factors, at + other + j * WIDTH)
                value = load(d_factor, row + j * WIDTH) * pivot
                direct = seed * load(u, i * WIDTH) * load(u, j * WIDTH)
                if i == j:
                    value, direct = value * 0.5, direct * 0.5
                else:
                    change = value * load(factors, at + row + j * WIDTH)
                    store(d_factor, other + j * WIDTH, load(d_factor, other + j * WIDTH) - change)
                for k in range(0, j * WIDTH, WIDTH):
                    change = value * load(factors, at + other + k)
                    store(d_factor, row + k, load(d_factor, row + k) - change)
                    change = value * load(factors, at + row + k)
                    store(d_factor, other + k, load(d_factor, other + k) - change)
                entry = row + j * WIDTH
                store(d_precision, entry, load(d_precision, entry) + value - direct)
    # With S the gradient by Q's lower triangle plus its transpose, that by L is -Q S inv(L').
    product, d_chol = np.zeros((q, q)), np.zeros((q, q))
    for i in range(q):
        for j in range(i + 1):
            entry_total = total(load(d_precision, (i * (i + 1) // 2 + j) * WIDTH))
            for k in range(q):
                product[k, j] += precision[k, i] * entry_total
                product[k, i] += precision[k, j] * entry_total
    for i in range(q):
        for j in range(i + 1):
            for k in range(j + 1):
                d_chol[i, j] -= product[i, k] * inverse[j, k]
        d_chol[i, i] -= total(seed_total) / chol[i, i]
    return d_chol, d_z, d_fixed
