"""Tables of a fit's parameters."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.design.parameters import COEFFICIENTS, Key, prior_frame
from mcicjm.errors import ModelError, suggest
from mcicjm.fits import design_of, parameter_draws
from mcicjm.fits.diagnostics import mixing
from mcicjm.fits.format import DESIGN, PRIORS, attributes_of
from mcicjm.results.intervals import interval, moments
from mcicjm.spec.base import is_number


def summary(idata: xr.DataTree, *, prob: float = 0.95, baseline: bool = False) -> pd.DataFrame:
    """One row per quantity that a paper would report, on the scale of the user's data.

    Parameters
    ----------
    idata
        A fit.
    prob
        The probability inside the equal-tailed interval from ``lower`` to ``upper``.
    baseline
        Whether to list the weights of spline baselines too, as ``JointModel.at`` needs them.

    Returns
    -------
    pandas.DataFrame
        Indexed by (submodel, term), with the columns mean, sd, lower, upper, ess_bulk, ess_tail
        and r_hat. An event's terms are log hazard ratios.
    """
    design = design_of(idata)
    chosen = [p.key for p in design.layout.parameters if p.reported or baseline]
    order = [*design.markers, *design.hazards]
    chosen.sort(key=lambda key: order.index(key[0]) if key[0] in order else len(order))
    draws = parameter_draws(idata)[:, :, [design.layout.position[key] for key in chosen]]
    flat = draws.reshape(draws.shape[0] * draws.shape[1], len(chosen))
    index = pd.MultiIndex.from_tuples(chosen, names=["submodel", "term"])
    table = pd.DataFrame(moments(flat, prob) | mixing(draws), index)
    # So that JointModel.at puts these values on the knots that they belong to.
    table.attrs[DESIGN] = attributes_of(idata)[DESIGN]
    return table


def hazard_ratios(
    idata: xr.DataTree, *, per: Mapping[Any, float] | None = None, prob: float = 0.95
) -> pd.DataFrame:
    """The hazard ratio of each term of each event.

    Parameters
    ----------
    idata
        A fit.
    per
        The rise in a term that its ratio refers to, if not 1, keyed by term or by (event, term).
        For a doubling of a logged covariate, use ``{"log_psad": np.log(2)}``. An interaction
        that has no entry of its own is scaled by those of its factors.
    prob
        The probability inside the equal-tailed interval.

    Returns
    -------
    pandas.DataFrame
        Indexed by (event, term), with the posterior median ``hazard_ratio``, ``lower`` and
        ``upper``; and ``per``, if that was given.
    """
    design = design_of(idata)
    parameters = design.layout.parameters
    keys = [p.key for p in parameters if p.submodel in design.hazards and p.group == COEFFICIENTS]
    given = check_amounts(per, keys)
    amounts = np.array([_amount(given, key) for key in keys], float)
    draws = np.concatenate(parameter_draws(idata))[:, [design.layout.position[key] for key in keys]]
    logs = {"hazard_ratio": np.median(draws * amounts, axis=0), **interval(draws * amounts, prob)}
    index = pd.MultiIndex.from_tuples(keys, names=["event", "term"])
    with np.errstate(over="ignore"):
        table = pd.DataFrame({name: np.exp(values) for name, values in logs.items()}, index)
    return table.assign(per=amounts) if given else table


def _factors(term: str) -> list[str]:
    """The parts of a column's name between those colons that are in no brackets."""
    depth = np.cumsum([(c in "([") - (c in ")]") for c in term])
    cuts = [-1, *(k for k, c in enumerate(term) if c == ":" and not depth[k]), len(term)]
    return [term[a + 1 : b] for a, b in itertools.pairwise(cuts)]


def _amount(given: Mapping[Any, float], key: Key) -> float:
    event, term = key
    whole = given.get(key, given.get(term))
    parts = (given.get((event, factor), given.get(factor, 1.0)) for factor in _factors(term))
    return math.prod(parts) if whole is None else whole


def check_amounts(per: Any, keys: Sequence[Key]) -> dict[Any, float]:
    """``per`` as a dict, if it gives numbers for some of these (event, term) or their terms."""
    keys = [(event, name) for event, term in keys for name in [term, *_factors(term)]]
    terms = list(dict.fromkeys(term for _, term in keys))
    if not isinstance(per, Mapping | None):
        raise ModelError(f'per must be a dict such as {{"age": 10}}, not {per!r}.')
    for name, amount in (per or {}).items():
        if name not in (*keys, *terms):
            raise ModelError(f"No event has the term {name!r}. {suggest(name, terms)}")
        if not is_number(amount):
            raise ModelError(f"per[{name!r}] must be a finite number, not {amount!r}.")
    return dict(per or {})


def prior_table(idata: xr.DataTree) -> pd.DataFrame:
    """The priors that a fit used, indexed by the keys of ``JointModel(priors=)``.

    To see them before fitting, call ``model.prior_table(cohort)``.
    """
    design_of(idata)
    return prior_frame(json.loads(attributes_of(idata)[PRIORS]))
