"""Between the flat parameter vector and the InferenceData that users hold."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.design import Design
from mcicjm.design.model import FORMAT_VERSION as FORMAT_VERSION
from mcicjm.design.parameters import COEFFICIENTS, ONE, Parameter
from mcicjm.design.ranges import ranges_from_priors
from mcicjm.errors import ModelError
from mcicjm.spec.base import users_classes

# Attributes of the posterior, where ArviZ's selections and thinning keep them.
FORMAT, DESIGN, PRIORS = "mcicjm_format", "mcicjm_design", "mcicjm_priors"
# The group of everything drawn per subject: random effects, and "imputed_k" per covariate.
SUBJECTS, EFFECTS, IMPUTED = "subject_draws", "random_effects", "imputed"


def dimension(parameter: Parameter) -> str:
    if parameter.group == COEFFICIENTS:
        return f"{parameter.submodel}_term"
    return f"{parameter.variable}_of"


def id_coordinate(ids: pd.Index) -> np.ndarray:
    """Ids as plain numbers or text, which netCDF can hold."""
    values = np.array(ids.tolist())
    return values if values.dtype.kind in "iuf" else values.astype(str).astype(object)


def make_fit(
    design: Design,
    parameters: np.ndarray,
    groups: Mapping[str, xr.Dataset] | None = None,
    priors: list[list[str]] | None = None,
) -> xr.DataTree:
    """A fit from parameters shaped (chains, draws, layout)."""
    chains, draws, _ = parameters.shape
    variables, coords = {}, {"chain": np.arange(chains), "draw": np.arange(draws)}
    for name, members in design.layout.variables().items():
        values = parameters[:, :, [design.layout.position[member.key] for member in members]]
        if members[0].label is None:
            variables[name] = xr.Variable(("chain", "draw"), values[:, :, 0])
        else:
            variables[name] = xr.Variable(("chain", "draw", dimension(members[0])), values)
            coords[dimension(members[0])] = np.array([member.label for member in members], object)
    attrs = {
        FORMAT: FORMAT_VERSION,
        DESIGN: design.to_json(),
        PRIORS: json.dumps(priors or []),
        "mcicjm_version": version("mcicjm"),
    }
    return xr.DataTree.from_dict(
        {"posterior": xr.Dataset(variables, coords, attrs), **(groups or {})}
    )


def design_of(idata: Any) -> Design:
    """The design that a fit carries."""
    is_fit = isinstance(idata, xr.DataTree) and "posterior" in idata.children
    if not is_fit or DESIGN not in idata["posterior"].attrs:
        found = f"not a {type(idata).__name__}"
        if isinstance(idata, xr.DataTree):
            found = "but this DataTree does not carry a model"
        raise ModelError(
            f"Expected a fit, as returned by JointModel.fit, JointModel.at or load, {found}."
        )
    attrs = idata["posterior"].attrs
    return _read_design(attrs[DESIGN], attrs.get(PRIORS, "[]"), users_classes())


@lru_cache(maxsize=32)
def _read_design(text: str, priors: str, classes: object) -> Design:
    design = Design.from_json(text)
    if design.format == 1:
        design.ranges = ranges_from_priors(design, json.loads(priors))
    return design


def parameter_draws(idata: xr.DataTree) -> np.ndarray:
    """A fit's parameter vectors, shaped (chains, draws, layout)."""
    layout, posterior = design_of(idata).layout, idata["posterior"].to_dataset()
    posterior = posterior.expand_dims([d for d in ("chain", "draw") if d not in posterior.dims])
    draws = np.zeros((posterior.sizes["chain"], posterior.sizes["draw"], len(layout)))
    draws[:, :, ONE] = 1
    for name, members in layout.variables().items():
        try:
            values = posterior[name]
            if members[0].label is not None:
                values = values.sel({dimension(members[0]): [member.label for member in members]})
        except KeyError:
            raise ModelError(
                f"The posterior lacks all or part of {name!r}. Use the whole fit."
            ) from None
        array = values.transpose("chain", "draw", ...).to_numpy().reshape(*draws.shape[:2], -1)
        draws[:, :, [layout.position[member.key] for member in members]] = array
    return draws
