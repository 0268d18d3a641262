"""A fit of one draw, from parameter values that the user chooses."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.parameters import ONE, Key
from mcicjm.errors import ModelError, Problems, first_few, suggest
from mcicjm.fits.format import DESIGN, design_of, make_fit
from mcicjm.spec import Description, PSpline, Unknown, Weibull
from mcicjm.spec.description import RANDOM

COVARIANCE = (RANDOM, "covariance")


def fit_at(
    model: Description, given: Mapping[Key, Any] | pd.Series, cohort: Cohort, knots: Any
) -> xr.DataTree:
    """See ``JointModel.at``."""
    if not isinstance(given, Mapping | pd.Series):
        raise ModelError(
            "The parameters must be a dict keyed like summary, or "
            'summary(idata, baseline=True)["mean"].'
        )
    source = None if knots is None or knots is cohort else design_of(knots)
    if knots is None and DESIGN in getattr(given, "attrs", {}):
        source = Design.from_json(given.attrs[DESIGN])  # type: ignore[union-attr]
    design = Design.learn(model, cohort, like=source)[0]
    layout, problems, values = design.layout, Problems(), dict[Any, float]()
    for key, value in given.items():
        with problems.collect():
            values |= _expand(design, key, value)
    problems.raise_any()
    required = [parameter.key for parameter in layout.parameters]
    required = required[: design.n_free + len(design.pairs) - 2]
    for outcome in design.covariates.values():
        for predictor in outcome.predictors:
            values = {
                (predictor.name, f"loading[{x.name}]"): 0.0 for x in predictor.loadings
            } | values
    if absent := [key for key in required if key not in values]:
        raise ModelError(
            f"No value is given for {first_few(absent, 12)}. A vector may be given whole, as "
            f'("event", "log_baseline"), and the random effects as {COVARIANCE}. For the values '
            'of a fit, use summary(idata, baseline=True)["mean"].'
        )
    vector = np.zeros(len(layout))
    vector[ONE] = 1
    vector[2 : len(required) + 2] = [values[key] for key in required]
    _check_ranges(design, values)
    if source is None and knots is None:
        _require_stated_knots(design, values, list(given.keys()))
    try:
        root = design.covariance_factor(vector)
    except np.linalg.LinAlgError:
        raise ModelError("The correlations given are not those of any covariance matrix.") from None
    sds = np.linalg.norm(np.linalg.solve(design.catalogue.effect_basis, root), axis=1)
    vector[len(required) + 2 :] = [vector[loading] * sds[k] for loading, k in design.loadings]
    return make_fit(design, vector[None, None])


def _on_learnt_knots(design: Design) -> Iterator[tuple[str, list[Key], bool]]:
    """Sets of parameters whose knots the cohort chose: a name, their keys, and if a baseline's."""
    for name, hazard in design.hazards.items():
        stated, used = design.model.events[name].baseline, hazard.baseline
        if isinstance(stated, PSpline) and stated.start is None and stated.end:
            stated = dataclasses.replace(stated, start=0.0)
        for suffix in hazard.suffixes if stated != used else ():
            yield f"the baseline of {name!r}", [(name, w + suffix) for w in used.names()], True
    for factor in design.factors():
        for call in factor.memory.get("transforms", ()):
            if call.startswith("ns(") and not ("knots=" in call and "boundary=" in call):
                yield call, [key for key in design.layout.position if factor.code in key[1]], False


def _require_stated_knots(design: Design, values: Mapping[Key, float], given: list[Key]) -> None:
    """Values that are listed one by one, as by ``summary``, may be from a fit with other knots."""
    for name, keys, is_baseline in _on_learnt_knots(design):
        listed = [values[key] for key in keys if key in given and key[0] != RANDOM]
        if len({*listed, *[0.0] * (not is_baseline)}) > 1:
            raise ModelError(
                f"The values for {name} do not say which knots they belong to. If they come from a "
                "fit, give that as knots=. If you chose them for this cohort's knots, give the "
                "cohort as knots= too."
            )


def _expand(design: Design, key: Any, value: Any) -> dict[Key, float]:
    layout = design.layout
    try:
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all():
        raise ModelError(f"The value of {key} must be finite numbers, not {value!r}.")
    if key == COVARIANCE:
        return _from_covariance(design, array)
    if key in layout.fixed:
        if array != layout.fixed[key]:
            raise ModelError(f"The model fixes {key} at {layout.fixed[key]:g}. Change it there.")
        return {}
    members = [
        parameter.key
        for parameter in layout.parameters
        if key in (parameter.key, (parameter.submodel, parameter.term.rpartition("[")[0]))
        or key == (parameter.submodel, parameter.group)
    ]
    members = [key] if key in members else members
    if not members:
        raise ModelError(f"The model has no parameter {key}. {suggest(key, layout.position)}")
    if array.size != len(members):
        raise ModelError(f"{key} needs {len(members)} value(s), not {array.size}.")
    return dict(zip(members, array.ravel(), strict=True))


def _from_covariance(design: Design, matrix: np.ndarray) -> dict[Key, float]:
    size, matrix = len(design.effects), np.atleast_2d(matrix)
    if (
        matrix.shape != (size, size)
        or not np.allclose(matrix, matrix.T)
        or (np.diag(matrix) <= 0).any()
    ):
        names = [effect.name for effect in design.effects]
        raise ModelError(f"{COVARIANCE} must be symmetric with a positive diagonal, over {names}.")
    sd = np.sqrt(np.diag(matrix))
    if np.count_nonzero(np.tril(matrix, -1)) > sum(matrix[pair] != 0 for pair in design.pairs):
        raise ModelError(
            f"{COVARIANCE} must be 0 between effects that the model keeps independent."
        )
    correlations = [matrix[row, column] / sd[row] / sd[column] for row, column in design.pairs]
    first = design.n_free - size - 2
    keys = (parameter.key for parameter in design.layout.parameters[first:])
    return dict(zip(keys, [*sd, *correlations], strict=False))


def _check_ranges(design: Design, values: Mapping[Key, float]) -> None:
    scalars = {
        (o.name, t): u for o in design.outcomes() for t, u in o.family.parameters(1.0).items()
    }
    scalars |= {(str(design.model.hidden), term): u for term, u in design.accuracy().items()}
    ranges = {
        key: (values[key[0], u.after] if u.after else u.lower, u.upper)
        for key, u in scalars.items()
        if isinstance(u, Unknown)
    }
    for parameter in design.layout.parameters:
        hazard = design.hazards.get(parameter.submodel)
        is_shape = hazard and isinstance(hazard.baseline, Weibull) and parameter.group == "shape"
        if is_shape or (parameter.submodel, parameter.group) == (RANDOM, "sd"):
            ranges[parameter.key] = (0, np.inf)
    problems = Problems()
    for key, (lower, upper) in ranges.items():
        if not lower < values[key] <= upper:
            problems.add(
                f"{key} must be above {lower:g} and at most {upper:g}, not {values[key]:g}.",
                ModelError,
            )
    problems.raise_any()
