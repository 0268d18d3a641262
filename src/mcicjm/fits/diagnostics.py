"""Whether a fit's draws can be trusted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from mcicjm.design import Design
from mcicjm.design.parameters import PriorPlan
from mcicjm.fits.format import design_of, parameter_draws
from mcicjm.runtime import importing

MOST_R_HAT, LEAST_ESS = 1.01, 400
_FEWEST_DRAWS = 4
# A prior holds a coefficient if it gives this share of its precision, or moves it by so many SDs.
_MOST_SHARE, _MOST_PULL = 0.25, 0.5


def mixing(draws: np.ndarray, tail: bool = True) -> dict[str, np.ndarray]:
    """Rank-normalised effective sample sizes and R-hat of draws shaped (chains, draws, k)."""
    with importing():
        import arviz_stats  # noqa: F401  Unlike the next line, it waits for another thread's import.
        from arviz_stats.base import array_stats

    found = dict.fromkeys(["ess_bulk", "ess_tail", "r_hat"], np.full(draws.shape[2], np.nan))
    if draws.shape[1] >= _FEWEST_DRAWS:
        draws = np.ascontiguousarray(draws.transpose(2, 0, 1))
        with np.errstate(invalid="ignore", divide="ignore"):
            found["ess_bulk"] = array_stats.ess(draws, method="bulk")
            if tail:
                found["ess_tail"] = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
            if draws.shape[1] > 1:
                found["r_hat"] = array_stats.rhat(draws)
    return found


def convergence_problems(idata: xr.DataTree) -> list[str]:
    """What is wrong with the draws, each with its remedy. Empty if nothing is."""
    design, posterior = design_of(idata), idata["posterior"].to_dataset()
    draws = parameter_draws(idata)
    names = [f"{p.submodel}: {p.term}" for p in design.layout.parameters]
    columns = [draws[:, :, 2:]]
    for name in posterior.data_vars.keys() - design.layout.variables().keys():
        values = posterior[name].to_numpy().reshape(*draws.shape[:2], -1).astype(float)
        if values.shape[2] <= 100:
            columns.append(values[:, :, np.ptp(values, axis=(0, 1)) > 0])
            names += [str(name)] * columns[-1].shape[2]
    found, problems = mixing(np.concatenate(columns, axis=2), tail=False), []
    r_hat, ess = found["r_hat"], found["ess_bulk"]
    more = f"Fit again with draws={max(4 * draws.shape[1], 1000)}"
    if len(draws) < 2 or draws.shape[1] < _FEWEST_DRAWS:
        problems.append(
            "R-hat needs two chains of several draws. Use the defaults to check convergence."
        )
    elif not (r_hat <= MOST_R_HAT).all():
        problems.append(
            f"The chains disagree (R-hat above {MOST_R_HAT}) on "
            f"{_worst(names, r_hat, r_hat - MOST_R_HAT, 3)}. "
            f"{more}; if that does not help, the data cannot support these terms."
        )
    if (ess < LEAST_ESS).any():
        problems.append(
            f"The effective sample size is below {LEAST_ESS} for "
            f"{_worst(names, ess, LEAST_ESS - ess, 0)}. {more}."
        )
    if (
        "sample_stats" in idata.children
        and (diverging := idata["sample_stats"]["diverging"].to_numpy()).any()
    ):
        problems.append(
            f"{diverging.sum()} of {diverging.size} draws diverged, so part of the posterior may "
            f"be missing{_near(names, np.concatenate(columns, axis=2), diverging)}. Give narrower "
            "priors= to weakly identified terms, or simplify the random effects."
        )
    return problems + _weak_effects(design, draws) if problems else []


def held_by_priors(plan: PriorPlan, draws: np.ndarray) -> list[str]:
    """The hazard coefficients that their default priors hold, by draws shaped (draws, layout).

    A normal prior's share of the posterior's precision is the posterior variance over its own.
    Without it, the mean would be larger by the factor 1 / (1 - share).
    """
    found = []
    for terms in filter(None, plan.hazard_terms):
        sources = [plan.sources[k] for k in terms]
        positions = [plan.layout.position[source.key] for source in sources]
        moves = [[source.moves.get(p, 0.0) for source in sources] for p in positions]
        values = np.linalg.solve(moves, draws[:, positions].T)
        for source, own in zip(sources, values, strict=True):
            if source.unknown.prior != source.default:
                continue
            share = min(own.var() / source.unknown.prior.parameters["sigma"] ** 2, 0.99)
            pull = abs(own.mean()) * share / (1 - share)
            if share > _MOST_SHARE or pull > _MOST_PULL * own.std():
                found.append(
                    f"{': '.join(source.key)} (the prior, {source.unknown.prior}, shrinks it by "
                    f"about {share:.0%})"
                )
    return found


def _worst(names: Sequence[str], values: np.ndarray, excess: np.ndarray, digits: int) -> str:
    excess = np.nan_to_num(excess, nan=np.inf)
    failing = [k for k in np.argsort(-excess) if excess[k] > 0]
    shown = ", ".join(f"{names[k]} ({values[k]:.{digits}f})" for k in failing[:6])
    return shown + f" and {len(failing) - 6} more" * (len(failing) > 6)


def _near(names: Sequence[str], draws: np.ndarray, diverging: np.ndarray) -> str:
    """The parameters whose divergent draws lie clearly in one tail."""
    ranks = draws.reshape(diverging.size, -1).argsort(axis=0).argsort(axis=0) / diverging.size
    shift = ranks[diverging.ravel()].mean(axis=0) - 0.5
    clear = [
        k
        for k in np.argsort(-np.abs(shift))[:3]
        if abs(shift[k]) > max(0.2, diverging.sum() ** -0.5)
    ]
    places = " and ".join(f"{names[k]} is {'high' if shift[k] > 0 else 'low'}" for k in clear)
    return f" (mostly where {places})" if clear else ""


def _weak_effects(design: Design, draws: np.ndarray) -> list[str]:
    low, middle = np.quantile(np.vstack(list(draws))[:, design.sds], [0.025, 0.5], axis=0)
    problems = []
    for effect, weak in zip(design.effects, low < 0.35 * middle, strict=True):
        if weak:
            linked = [
                f"{name}: {column.name}"
                for name, hazard in design.hazards.items()
                for column in hazard.columns
                if f"({effect.owner})" in column.name or f"({effect.owner}," in column.name
            ]
            problems.append(
                f"The SD of {effect.name} is weakly identified: it may be near 0"
                + f", and then the data cannot bound {', '.join(linked)}" * bool(linked)
                + ". Drop that effect or link, or give them informative priors."
            )
    return problems
