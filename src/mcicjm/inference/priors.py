"""A plan of priors as PyMC variables."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import log_exp_m1
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design import Design
from mcicjm.design.parameters import ONE, PriorPlan, Source
from mcicjm.errors import ModelError, Problems, suggest
from mcicjm.likelihood import kernels
from mcicjm.likelihood.graph import INTERPRETED, interpret
from mcicjm.runtime import TURN
from mcicjm.spec import Prior

_CHECK_DRAWS = 2000


@dataclass
class Coordinates:
    """A free variable, where it starts, and hints for the pre-fit.

    ``size`` is a plausible change on the sampler's scale. The pre-fit leaves ``held`` elements
    where they start, because the mode of a hierarchical scale says little. If it stands for
    ``sources``, its ``value`` is on the scale of their priors.
    """

    variable: Tensor
    start: np.ndarray
    size: np.ndarray
    held: np.ndarray
    value: Tensor
    sources: Sequence[Source] = ()


def data(name: str, value: Any) -> Tensor:
    return pm.Data(f"data_{name}".replace("/", "_"), value)


def distribution(prior: Prior) -> Any:
    """The PyMC class that a prior names."""
    known = {
        name: found
        for name, found in vars(pm.distributions.continuous).items()
        if isinstance(found, type) and issubclass(found, pm.Continuous) and hasattr(pm, name)
        if name not in ("Continuous", "Flat", "HalfFlat", "Interpolated")
    }
    if prior.distribution not in known:
        raise ModelError(
            f"There is no proper continuous distribution {prior.distribution!r} in PyMC. "
            + suggest(prior.distribution, known)
        )
    return known[prior.distribution]


def options_of(sources: Sequence[Source]) -> dict[str, np.ndarray]:
    """The parameters of these sources' priors, which are of one kind, as vectors."""
    given = [source.unknown.prior.parameters for source in sources]
    return {key: np.array([own[key] for own in given], float) for key in sorted(given[0])}


def draw(variable: Tensor, draws: int, seed: int) -> np.ndarray:
    """Random values, with nothing compiled."""
    with TURN:
        return pm.draw(variable, draws, random_seed=seed, mode=INTERPRETED)


@lru_cache(maxsize=256)
def prior_draws(prior: Prior) -> np.ndarray:
    """Seeded draws, which show a prior's range and that its parameters are valid."""
    given = prior.parameters
    if prior.distribution == "Normal" and given.keys() == {"mu", "sigma"} and given["sigma"] > 0:
        # Most priors are of this form, which needs no graph.
        noise = np.random.default_rng(0).normal(size=_CHECK_DRAWS // 2)
        return given["mu"] + given["sigma"] * np.r_[noise, -noise]
    kind = distribution(prior)
    # PyMC passes over names that it does not know, and would use its defaults in their place.
    accepted = inspect.signature(kind.dist).parameters.values()
    names = [p.name for p in accepted if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for name in given.keys() - set(names):
        raise ModelError(f"The prior {prior} has no parameter {name!r}. {suggest(name, names)}")
    try:
        variable = kind.dist(**prior.parameters, size=_CHECK_DRAWS)
        draws = draw(variable, 1, seed=0)
        (density,) = interpret([], [pm.logp(variable, draws)])()
    except (TypeError, ValueError, AssertionError, OverflowError) as error:
        reason = str(error).splitlines()[0]
        raise ModelError(
            f"The prior {prior} is not valid: {reason}. See pm.{kind.__name__}."
        ) from None
    if not np.isfinite(np.median(density)):
        raise ModelError(f"The prior {prior} has no density. Check its parameters.")
    return draws


def check_plan(plan: PriorPlan, design: Design) -> dict[Prior, np.ndarray]:
    """Refuse priors that cannot apply. Returns the draws that were checked."""
    problems, draws = Problems(), dict[Prior, np.ndarray]()
    for source in plan.sources:
        unknown = source.unknown
        with problems.collect():
            for prior in {unknown.prior, source.default or unknown.prior} - draws.keys():
                draws[prior] = prior_draws(prior)
            values = draws[unknown.prior]
            if np.mean((values < unknown.lower) | (values > unknown.upper)) > 0.001:
                raise ModelError(
                    f"The prior {unknown.prior} of {source.key} reaches outside its range, "
                    f"{unknown.lower:g} to {unknown.upper:g}. Choose one that stays inside, "
                    "such as a TruncatedNormal."
                )
    lkj = plan.correlation
    if lkj and (
        lkj.distribution != "LKJ" or [*lkj.parameters] != ["eta"] or lkj.parameters["eta"] <= 0
    ):
        problems.add(
            'The prior of the correlations must be Prior("LKJ", eta=...), with eta > 0.', ModelError
        )
    problems.raise_any()
    _check_informative(plan, design, draws)
    return draws


def _check_informative(plan: PriorPlan, design: Design, draws: dict[Prior, np.ndarray]) -> None:
    hidden, lowest = design.model.hidden, {"sensitivity": 1.0, "specificity": 1.0}
    values = {
        s.key: np.quantile(draws[s.unknown.prior], 0.01) for s in plan.sources if s.key[0] == hidden
    }
    for term in design.accuracy():
        if (option := term.partition("[")[0]) in lowest:
            lowest[option] = min(lowest[option], (values | design.layout.fixed)[str(hidden), term])
    if sum(lowest.values()) <= 1 and lowest["specificity"] < 1:
        raise ModelError(
            "Sensitivity plus specificity must be above 1, or a positive result is no sign of "
            f"{hidden!r}. Here they can be as low as {lowest['sensitivity']:.2f} and "
            f"{lowest['specificity']:.2f}. Raise the values, or narrow the priors."
        )


def _start_and_size(source: Source, draws: dict[Prior, np.ndarray]) -> tuple[float, float]:
    """The default prior knows the data's scale, so it decides unless the user's rules that out.

    A vague prior such as Gamma(0.01, 0.01) has its median and quartiles in absurd places.
    """
    given, usual = draws[source.unknown.prior], draws[source.default or source.unknown.prior]
    lowest, low, high, highest = np.quantile(given, [0.001, 0.05, 0.95, 0.999], method="nearest")
    below, start, above = np.quantile(usual, [0.3, 0.5, 0.7], method="nearest")
    if not lowest < start < highest:
        start = np.clip(start, low, high)
    return start, min(above - below, (highest - lowest) / 6)


def add_parameters(plan: PriorPlan, design: Design) -> tuple[Tensor, list[Coordinates]]:
    """Add a vector of free variables per kind of distribution. Returns the parameter vector."""
    draws = check_plan(plan, design)
    groups: dict[tuple[str, ...], list[Source]] = {}
    for source in plan.sources:
        prior = source.unknown.prior
        groups.setdefault((prior.distribution, *sorted(prior.parameters)), []).append(source)
    smoothing = {wiggles.smoothing for wiggles in plan.wiggles}
    coordinates, values = [], []
    for kind, sources in groups.items():
        name = "prior_" + "_".join(kind)
        pm.modelcontext(None).add_coord(f"{name}_of", [": ".join(source.key) for source in sources])
        start, size = np.array([_start_and_size(source, draws) for source in sources]).T
        options = options_of(sources)
        stored = {key: data(f"{name}_{key}", value) for key, value in options.items()}
        if kind == ("Normal", "mu", "sigma"):
            variable = pm.Normal(name, dims=f"{name}_of")
            values.append(stored["mu"] + stored["sigma"] * variable)
            start, size = (start - options["mu"]) / options["sigma"], size / options["sigma"]
        elif kind == ("HalfNormal", "sigma"):
            # A frailty's SD often has its posterior against zero. Its logarithm then has a long
            # tail and a wall, between which NUTS is slow. Softplus is linear above the knee.
            knee = data(f"{name}_knee", size / 4)
            variable = pm.HalfNormal(
                name, stored["sigma"] / knee, dims=f"{name}_of", default_transform=log_exp_m1
            )
            values.append(knee * variable)
            start, size = start / (size / 4), np.full(len(size), 4.0)
        else:
            variable = distribution(sources[0].unknown.prior)(name, **stored, dims=f"{name}_of")
            values.append(variable)
        held = np.array([source.key in smoothing for source in sources])
        coordinates.append(Coordinates(variable, start, size, held, values[-1], sources))
    sources = list(itertools.chain(*groups.values()))
    joined, moves = pt.concatenate(values), [source.moves for source in sources]
    if plan.wiggles:
        wiggles = _add_wiggles(plan, joined, [source.key for source in sources])
        joined = pt.concatenate([joined, wiggles.value])
        moves += [move for item in plan.wiggles for move in item.moves]
        coordinates.append(wiggles)
    directions = np.zeros((len(moves) + 1, design.n_free))
    for row, move in enumerate([*moves, {ONE: 1.0}]):
        directions[row, list(move)] = list(move.values())
    return kernels.affine(joined, data("directions", directions)), coordinates


def _add_wiggles(plan: PriorPlan, sources: Tensor, keys: Sequence[Any]) -> Coordinates:
    """Wiggles with a Normal(0, smoothing) prior, each divided by roughly its posterior SD.

    That is the centred form where the data are strong, and the non-centred where they are weak.
    """
    which = [keys.index(item.smoothing) for item in plan.wiggles for _ in item.moves]
    information = np.concatenate([item.information for item in plan.wiggles])
    smoothing = sources[data("smoothing_index", np.array(which))]
    width = pt.sqrt(1 + data("wiggle_information", information) * smoothing**2)
    pm.modelcontext(None).add_coord("wiggle", range(len(which)))
    variable = pm.Normal("wiggles", sigma=width, dims="wiggle")
    zeros = np.zeros(len(which))
    return Coordinates(variable, zeros, zeros + 1, zeros > 0, variable * smoothing / width)


class Covariance(NamedTuple):
    """``root`` is the Cholesky factor in the plan's basis; ``parameters`` is the whole layout."""

    root: Tensor
    parameters: Tensor
    coordinates: list[Coordinates]


def add_covariance(plan: PriorPlan, design: Design, free: Tensor) -> Covariance:
    """Add the correlations, and put the SDs and correlations in the formulas' terms."""
    coordinates = add_partial_correlations(plan, design)
    partials = coordinates[0].variable if coordinates else np.zeros(0)
    pairs = np.array(design.pairs, int).reshape(-1, 2)
    root, _ = kernels.covariance_root(
        free, partials, data("sd_positions", design.sds), data("pairs", pairs)
    )

    def lengths(rows: Tensor) -> Tensor:
        return pt.sqrt((rows**2).sum(axis=1))

    own = pt.as_tensor(plan.effect_basis) @ root
    factor, (rows, columns) = own / lengths(own)[:, None], pairs.T
    loadings, effects = np.array(design.loadings, int).reshape(-1, 2).T
    at_start = (
        pt.as_tensor(np.linalg.solve(design.catalogue.effect_basis, plan.effect_basis)) @ root
    )
    parts = [
        free[: design.n_free - len(design.sds)],
        lengths(own),
        (factor[rows] * factor[columns]).sum(axis=1),
        free[loadings] * lengths(at_start)[effects],
    ]
    return Covariance(root, pt.concatenate(parts), coordinates)


def lkj_shapes(plan: PriorPlan, design: Design) -> np.ndarray:
    """LKJ within each block: its partial correlations are independent betas, of these shapes."""
    assert plan.correlation is not None
    blocks = [effect.block for effect in design.effects]
    later = np.array([blocks[column + 1 :].count(blocks[column]) for _, column in design.pairs])
    return plan.correlation.parameters["eta"] + (later - 1) / 2


def add_partial_correlations(plan: PriorPlan, design: Design) -> list[Coordinates]:
    if plan.correlation is None:
        return []
    shape = data("lkj_shape", lkj_shapes(plan, design))
    pm.modelcontext(None).add_coord("pair", range(len(design.pairs)))
    variable = pm.Beta("partial_correlations", shape, shape, dims="pair")
    half = np.full(len(design.pairs), 0.5)
    return [Coordinates(variable, half, half / 4, half < 0, variable)]
