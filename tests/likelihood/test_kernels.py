"""Each kernel against plain NumPy or SciPy, and its gradient against finite differences."""

import pickle

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from mcicjm.likelihood import kernels
from mcicjm.likelihood.kernels import elementary

STARTS = np.array([0, 0, 3, 4, 23, 23, 31, 40, 41, 45, 47])  # empty, short and long groups
GROUP = np.repeat(np.arange(10), np.diff(STARTS))


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def check_gradient(function, values, rng):
    inputs = [pt.tensor(shape=(None,) * value.ndim) for value in values]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    results = pytensor.function(inputs, outputs, mode="FAST_COMPILE")(*values)
    cost = sum(
        (out * rng.normal(size=result.shape)).sum()
        for out, result in zip(outputs, results, strict=True)
    )
    both = pytensor.function(inputs, [cost, *pt.grad(cost, inputs)], mode="FAST_COMPILE")
    for k, gradient in enumerate(both(*values)[1:]):
        for _ in range(3):
            step = 1e-6 * rng.normal(size=values[k].shape)
            up, down = (
                [v + s * step if j == k else v for j, v in enumerate(values)] for s in (1, -1)
            )
            slope = (both(*up)[0] - both(*down)[0]) / 2
            assert_allclose(np.sum(gradient * step), slope, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_elementary_functions_match_numpy(name, rng):
    function = getattr(elementary, name)
    mapped = numba.njit(lambda values: np.array([function(x) for x in values]))
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 709.78, 709.8, -745.1, -746]
    magnitudes = 10 ** rng.uniform(-320, 308, 20000)
    values = np.r_[edges, magnitudes, -magnitudes, rng.uniform(-750, 750, 20000)]
    values = np.r_[values, rng.uniform(-1, 2, 20000), 1 + 1e-9 * rng.normal(size=100)]
    with np.errstate(all="ignore"):
        assert_allclose(mapped(values), getattr(np, name)(values), rtol=1e-15, atol=1e-323)


def test_combine(rng):
    theta, covariates, latent = (
        rng.normal(size=4),
        rng.normal(size=(3, 11)),
        rng.normal(size=(2, 11)),
    )
    terms = np.array([[0, 1, 0, -1], [0, 2, 1, 1], [2, 2, 2, 1], [2, 3, 1, 0]])
    (result,) = kernels.combine.run(theta, covariates, latent, terms)
    assert_allclose(result[0], theta[1] * covariates[0] + theta[2] * covariates[1] * latent[1])
    assert not result[1].any()
    check_gradient(lambda *v: kernels.combine(*v, terms), [theta, covariates, latent], rng)


def test_ragged_dot(rng):
    weights, basis, rows = rng.normal(size=(4, 10)), rng.normal(size=(2, 47)), np.array([3, 1])
    (result,) = kernels.ragged_dot.run(weights, rows, basis, STARTS)
    assert_allclose(result, (weights[rows][:, GROUP] * basis).sum(axis=0))
    check_gradient(lambda w: kernels.ragged_dot(w, rows, basis, STARTS), [weights], rng)


def test_ragged_sums(rng):
    values = rng.normal(size=47)
    assert_allclose(kernels.ragged_sum.run(values, STARTS)[0], np.bincount(GROUP, values))
    check_gradient(lambda v: kernels.ragged_sum(v, STARTS), [values], rng)
    starts = np.unique(STARTS)
    check_gradient(lambda v: kernels.ragged_logsumexp(v, starts)[0], [values], rng)
    values = np.where(np.arange(47) < 5, -np.inf, 1000 * values)
    expected = [special.logsumexp(part) for part in np.split(values, starts[1:-1])]
    result, shares = kernels.ragged_logsumexp.run(values, starts)
    assert_allclose(result, expected)
    assert not shares[:5].any()


def test_node_sum(rng):
    weights, theta, rows = rng.normal(size=(4, 2)), rng.normal(size=6), np.array([1, 3, 0])
    blocks = np.array([[0, 1, 3], [0, 2, 0], [1, 4, 2]])
    columns, band = rng.normal(size=(3, 2, 8)), rng.normal(size=(5, 8))
    expected = [weights[1, c] + weights[[3, 0], c] @ columns[b] for b, c in enumerate([0, 0, 1])]
    expected += np.array([theta[1:4] @ band[:3], np.zeros(8), theta[4:] @ band[3:]])
    assert_allclose(kernels.node_sum.run(weights, theta, rows, columns, band, blocks)[0], expected)
    check_gradient(
        lambda *v: kernels.node_sum(*v, rows, columns, band, blocks), [weights, theta], rng
    )


def test_log_integral(rng):
    values, weights = rng.normal(size=(6, 8)), rng.uniform(size=(6, 8)) * (np.arange(8) < 7)
    starts = np.array([0, 1, 4, 6])
    check_gradient(lambda v: kernels.log_integral(v, weights, starts)[:2], [values], rng)
    weights[0] = 0
    result, ends, *_ = kernels.log_integral.run(values - 2000, weights, starts)
    expected = np.log(np.add.reduceat((np.exp(values) * weights).sum(axis=1), [1, 4])) - 2000
    assert_allclose(result, [-np.inf, *expected], rtol=1e-14)
    assert_allclose(ends, values[[0, 3, 5], 7] - 2000)


def test_linear_integral(rng):
    starts = np.r_[0, 1, 2, 20, 21, 37]  # more blocks than the kernel takes at a time
    case = np.repeat([0, 0, 1, 2, 2], np.diff(starts))
    blocks = np.c_[case, rng.integers(0, 3, 37), rng.integers(0, 5, 37)]
    weights, theta, rows = rng.normal(size=(4, 3)), rng.normal(size=6), np.array([1, 3, 0])
    data = rows, rng.normal(size=(37, 2, 8)), rng.normal(size=(blocks[:, 2].sum(), 8)), blocks
    panels = rng.uniform(size=(37, 8)) * (np.arange(8) < 7), starts
    check_gradient(
        lambda *v: kernels.linear_integral(*v, *data, *panels)[:2], [weights, theta], rng
    )
    panels[0][1] = 0
    (values,) = kernels.node_sum.run(weights, theta, *data)
    result, ends, *_ = kernels.linear_integral.run(weights, theta, *data, *panels)
    sums = np.add.reduceat((np.exp(values) * panels[0]).sum(axis=1), starts[:-1])
    assert_allclose(np.exp(result), sums, rtol=1e-13)
    assert_allclose(ends, values[starts[1:] - 1, 7])


@pytest.mark.parametrize("size", [8, 16])
def test_running_integral_gradient(size, rng):
    reach = np.c_[rng.normal(size=(size, size - 1)), np.ones(size)]
    weights = (rng.uniform(size=(48 // size, size)) * (np.arange(size) < size - 1)).reshape(6, 8)
    check_gradient(
        lambda v: kernels.running_integral(v, weights, reach, np.array([0, 2, 6])),
        [rng.normal(size=(6, 8))],
        rng,
    )


def test_onset_step(rng):
    logs = np.r_[rng.uniform(-12, 3, 200), np.log(0.05)]
    steps, _ = kernels.onset_step.run(np.r_[logs, -2000, -np.inf, 2000])
    assert_allclose(steps[1, :-3], np.log(-np.expm1(-np.exp(logs))), rtol=1e-14, atol=3e-16)
    assert list(steps[1, -3:]) == [-2000, -np.inf, 0]
    check_gradient(lambda v: kernels.onset_step(v)[0], [logs], rng)


def test_two_state_is_a_product_of_transition_matrices(rng):
    steps, chances = -rng.uniform(size=(3, 47)), -rng.uniform(size=6)
    results = rng.integers(2, 6, size=(47, 2))
    (histories,) = kernels.two_state.run(steps, chances, results, STARTS)
    for case, part in enumerate(np.split(histories, (STARTS + 2 * np.arange(11))[1:-1])):
        mass = np.exp(chances[:2])
        for step in np.flatnonzero(case == GROUP):
            stay, onset, ill = np.exp(steps[:, step])
            mass = mass @ [[stay, onset], [0, ill]] * np.exp(chances[results[step]])
        assert_allclose([np.exp(part[-1]), np.exp(part[:-1]).sum()], mass)
    check_gradient(lambda *v: kernels.two_state(*v, results, STARTS), [steps, chances], rng)


@pytest.mark.parametrize("q", [1, 4])
def test_whiten(q, rng):
    n, root = 11, rng.normal(size=(11, q, 2))
    precision, cross, linear = root @ root.mT, rng.normal(size=(n, q, 3)), rng.normal(size=(n, q))
    chol = np.tril(0.4 * rng.normal(size=(q, q)), -1) + np.diag(rng.uniform(0.5, 2, q))
    z, fixed = rng.normal(size=(q, n)), rng.normal(size=(3, n))
    sites = kernels.pack_sites(np.dstack([precision, cross, linear]))
    effects, density, _ = kernels.whiten.run(chol, z, fixed, sites)
    for i in range(n):
        joint = precision[i] + np.linalg.inv(chol @ chol.T)
        factor = np.linalg.cholesky(joint)
        u = np.linalg.solve(joint, linear[i] - cross[i] @ fixed[:, i])
        u += np.linalg.solve(factor.T, z[:, i])
        assert_allclose(effects[:, i], u)
        prior = stats.multivariate_normal(cov=chol @ chol.T).logpdf(u)
        assert_allclose(density[i], prior - np.log(np.diag(factor)).sum())
    check_gradient(lambda c, *v: kernels.whiten(pt.tril(c), *v, sites)[:2], [chol, z, fixed], rng)


def test_affine(rng):
    values, directions = rng.normal(size=3), rng.normal(size=(4, 5))
    assert_allclose(kernels.affine.run(values, directions)[0], np.r_[values, 1] @ directions)
    check_gradient(lambda v: kernels.affine(v, directions), [values], rng)


def test_covariance_root(rng):
    scales, shares = rng.uniform(1, 2, 5), rng.uniform(size=3)
    sds, pairs = np.array([4, 0, 2, 1]), np.array([[1, 0], [3, 0], [3, 1]])
    root, _ = kernels.covariance_root.run(scales, shares, sds, pairs)
    a, b, partial = 2 * shares - 1
    c = a * b + partial * np.sqrt((1 - a**2) * (1 - b**2))
    correlation = np.array([[1, a, 0, b], [a, 1, 0, c], [0, 0, 1, 0], [b, c, 0, 1]])
    assert_allclose(root @ root.T, correlation * np.outer(scales[sds], scales[sds]))
    check_gradient(lambda *v: kernels.covariance_root(*v, sds, pairs)[0], [scales, shares], rng)


def test_kernels_pickle_by_name():
    assert pickle.loads(pickle.dumps(kernels.whiten)) is kernels.whiten
