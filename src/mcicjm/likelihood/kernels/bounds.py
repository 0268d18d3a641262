"""What each kernel needs of its arrays, so as to stay inside them and to fill all of its results.

The kernels check nothing themselves. These checks look only at shapes and at arrays of positions,
so one of them serves every call with the same data.
"""

from __future__ import annotations

import numpy as np

from mcicjm.likelihood.kernels import hazards, parameters, products, recursion, survival, whitening
from mcicjm.likelihood.kernels.lanes import WIDTH
from mcicjm.likelihood.kernels.op import Arguments, Mismatch


def _shape(a: Arguments, names: str, *sizes: int | None) -> None:
    """Each of the named arrays has these sizes. None stands for any."""
    for name in names.split():
        found = getattr(a, name).shape
        if any(size not in (None, own) for size, own in zip(sizes, found, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            raise Mismatch(f"{name} has the shape {found}, where ({wanted}) is needed")


def _at_least(a: Arguments, name: str, rows: int) -> None:
    if len(getattr(a, name)) < rows:
        raise Mismatch(f"{name} needs {rows} or more rows")


def _within(name: str, positions: np.ndarray, stop: int, start: int = 0) -> None:
    if positions.size and not (start <= positions.min() and positions.max() < stop):
        raise Mismatch(f"{name} has positions outside {start} to {stop - 1}")


def _groups(a: Arguments, size: int | None, empty: bool = True) -> int:
    """``starts`` divides ``size`` items into groups, which may be ``empty``. Returns how many."""
    _at_least(a, "starts", 1)
    starts, falls = a.starts, np.less if empty else np.less_equal
    if starts[0] or size not in (None, starts[-1]) or falls(starts[1:], starts[:-1]).any():
        raise Mismatch(f"starts does not rise from 0 to {'its end' if size is None else size}")
    return len(starts) - 1


@parameters.affine.requires
def _affine(a: Arguments) -> None:
    _shape(a, "directions", len(a.values) + 1, None)


@parameters.affine_gradient.requires
def _affine_gradient(a: Arguments) -> None:
    _at_least(a, "directions", 1)
    _shape(a, "seed", a.directions.shape[1])


@parameters.covariance_root.requires
def _covariance_root(a: Arguments) -> None:
    _shape(a, "pairs", len(a.partials), 2)
    _within("sds", a.sds, len(a.parameters))
    _within("pairs", a.pairs, len(a.sds))


@parameters.covariance_root_gradient.requires
def _covariance_root_gradient(a: Arguments) -> None:
    _covariance_root(a)
    _shape(a, "lengths", len(a.pairs))
    _shape(a, "seed", len(a.sds), len(a.sds))


@products.combine.requires
def _combine(a: Arguments) -> None:
    _at_least(a, "terms", 1)
    _shape(a, "terms", None, 4)
    target, coefficient, covariate, latent = a.terms.T
    _within("terms", target, int(target[-1]) + 1)
    _within("terms", coefficient, len(a.coefficients))
    _within("terms", covariate, len(a.covariates))
    _within("terms", latent, len(a.latent), start=-1)
    if latent.max() >= 0:
        _shape(a, "latent", None, a.covariates.shape[1])


@products.combine_gradient.requires
def _combine_gradient(a: Arguments) -> None:
    _combine(a)
    _shape(a, "seed", int(a.terms[-1, 0]) + 1, a.covariates.shape[1])


@products.ragged_dot.requires
def _ragged_dot(a: Arguments) -> None:
    _shape(a, "basis", len(a.rows), None)
    _shape(a, "weights", None, _groups(a, a.basis.shape[1]))
    _within("rows", a.rows, len(a.weights))


@products.ragged_dot_gradient.requires
def _ragged_dot_gradient(a: Arguments) -> None:
    _ragged_dot(a)
    _shape(a, "seed", a.basis.shape[1])


@products.ragged_sum.requires
@products.ragged_logsumexp.requires
def _ragged_sum(a: Arguments) -> None:
    _groups(a, len(a.values))


@products.ragged_sum_gradient.requires
def _ragged_sum_gradient(a: Arguments) -> None:
    _shape(a, "seed", _groups(a, None))


@products.ragged_logsumexp_gradient.requires
def _ragged_logsumexp_gradient(a: Arguments) -> None:
    _shape(a, "seed", _groups(a, len(a.shares)))


@hazards.node_sum.requires
def _node_sum(a: Arguments) -> None:
    _at_least(a, "rows", 1)
    _within("rows", a.rows[:1], len(a.weights), start=-1)
    _within("rows", a.rows[1:], len(a.weights))
    _shape(a, "columns", None, len(a.rows) - 1, WIDTH)
    period = len(a.columns)
    copies = max(len(a.blocks) // max(period, 1), 1)
    _shape(a, "blocks", copies * period, 3)
    case, first, count = a.blocks.T
    _within("blocks", case, a.weights.shape[1])
    for positions in (first, count, first + count):
        _within("blocks", positions, len(a.coefficients) + 1)
    if (count.reshape(copies, period) != count[:period]).any():
        raise Mismatch("blocks does not repeat with the band")
    _shape(a, "band", count[:period].sum(), WIDTH)


@hazards.node_sum_gradient.requires
def _node_sum_gradient(a: Arguments) -> None:
    _node_sum(a)
    _shape(a, "seed", len(a.blocks), WIDTH)


@hazards.log_integral.requires
def _log_integral(a: Arguments) -> None:
    _shape(a, "log_values weights", len(a.weights), WIDTH)
    _groups(a, len(a.weights), empty=False)


@hazards.log_integral_gradient.requires
def _log_integral_gradient(a: Arguments) -> None:
    _shape(a, "terms", None, WIDTH)
    _shape(a, "sums seed end_seed", _groups(a, len(a.terms), empty=False))


def _linear_segments(a: Arguments) -> int:
    _node_sum(a)
    _within("rows", a.rows, len(a.weights))
    _shape(a, "blocks", len(a.columns), 3)
    return _groups(a, len(a.blocks), empty=False)


@hazards.linear_integral.requires
def _linear_integral(a: Arguments) -> None:
    _linear_segments(a)
    _shape(a, "node_weights", len(a.blocks), WIDTH)


@hazards.linear_integral_gradient.requires
def _linear_integral_gradient(a: Arguments) -> None:
    _shape(a, "sums seed end_seed", _linear_segments(a))
    _shape(a, "masses", len(a.blocks))
    _shape(a, "by_column", a.columns.size // WIDTH)
    _shape(a, "by_band", len(a.band))


def _whole_panels(a: Arguments, values: str) -> None:
    _shape(a, f"{values} weights", len(a.weights), WIDTH)
    blocks = max(len(a.reach) // WIDTH, 1)
    _shape(a, "reach", blocks * WIDTH, blocks * WIDTH)
    _groups(a, len(a.weights))
    if (a.starts % blocks).any():
        raise Mismatch("starts cuts through a panel")


@hazards.running_integral.requires
def _running_integral(a: Arguments) -> None:
    _whole_panels(a, "values")


@hazards.running_integral_gradient.requires
def _running_integral_gradient(a: Arguments) -> None:
    _whole_panels(a, "seed")


@recursion.onset_step_gradient.requires
def _onset_step_gradient(a: Arguments) -> None:
    _shape(a, "steps seed", 3, len(a.slopes))


def _examined_cases(a: Arguments) -> int:
    _at_least(a, "log_chances", 2)
    _shape(a, "results", None, 2)
    _within("results", a.results, len(a.log_chances))
    return _groups(a, len(a.results))


@recursion.two_state.requires
def _two_state(a: Arguments) -> None:
    _examined_cases(a)
    _shape(a, "steps", 3, len(a.results))


@recursion.two_state_gradient.requires
def _two_state_gradient(a: Arguments) -> None:
    _shape(a, "seed", len(a.results) + 2 * _examined_cases(a))


def _groups_of_lanes(a: Arguments) -> int:
    _at_least(a, "log_hazards", 2)
    _shape(a, "nodes", None, WIDTH)
    _within("nodes", a.nodes, a.log_hazards.shape[1])
    return _groups(a, len(a.nodes))


@survival.log_mean_survival.requires
def _log_mean_survival(a: Arguments) -> None:
    _groups_of_lanes(a)
    _shape(a, "weights", *a.nodes.shape)
    _shape(a, "rules", *survival.hermite_rules().shape)


@survival.log_mean_survival_gradient.requires
def _log_mean_survival_gradient(a: Arguments) -> None:
    _shape(a, "seed", WIDTH * _groups_of_lanes(a))
    _shape(a, "slopes", len(a.log_hazards), *a.nodes.shape)


def _sites(a: Arguments, by_effect_and_case: str) -> None:
    effects, cases = len(a.chol), a.fixed.shape[1]
    _shape(a, "chol", effects, effects)
    _shape(a, by_effect_and_case, effects, cases)
    _shape(a, "sites", -(-cases // WIDTH), effects * (effects + len(a.fixed) + 1), WIDTH)


@whitening.whiten.requires
def _whiten(a: Arguments) -> None:
    _sites(a, "z")


@whitening.whiten_gradient.requires
def _whiten_gradient(a: Arguments) -> None:
    _sites(a, "effects effects_seed")
    _shape(a, "density_seed", a.fixed.shape[1])
    _shape(a, "factors", len(a.sites), len(a.chol) * (len(a.chol) + 3) // 2, WIDTH)
