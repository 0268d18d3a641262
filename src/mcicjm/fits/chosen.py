"""A fit of one draw, from parameter values that the user chooses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.design import Design
from mcicjm.design.parameters import ONE, Key
from mcicjm.errors import ModelError, Problems, first_few, suggest
from mcicjm.fits.format import make_fit
from mcicjm.spec import Unknown, Weibull
from mcicjm.spec.description import RANDOM

COVARIANCE = (RANDOM, "covariance")


def fit_at(design: Design, given: Mapping[Key, Any] | pd.Series) -> xr.DataTree:
    if not isinstance(given, Mapping | pd.Series):
        raise ModelError(
            'The parameters must be a dict keyed like summary, or summary(idata)["mean"].'
        )
    layout, problems, values = design.layout, Problems(), dict[Any, float]()
    for key, value in given.items():
        with problems.collect():
            values |= _expand(design, key, value)
    problems.raise_any()
    required = [parameter.key for parameter in layout.parameters]
    required = required[: design.n_free + len(design.pairs) - 2]
    if absent := [key for key in required if key not in values]:
        raise ModelError(
            f"No value is given for {first_few(absent, 12)}. A vector may be given whole, as "
            f'("event", "log_baseline"), and the random effects as {COVARIANCE}.'
        )
    vector = np.zeros(len(layout))
    vector[ONE] = 1
    vector[2 : len(required) + 2] = [values[key] for key in required]
    vector[len(required) + 2 :] = [vector[loading] * vector[sd] for loading, sd in design.loadings]
    _check_ranges(design, values)
    try:
        design.covariance_factor(vector)
    except np.linalg.LinAlgError:
        raise ModelError("The correlations given are not those of any covariance matrix.") from None
    return make_fit(design, vector[None, None])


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
