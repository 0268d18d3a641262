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
from mcicjm.fits.stamps import DRAW_ID, DRAWN, FIT_ID, checksum, draw_ids, tie
from mcicjm.spec.base import users_classes

# Attributes of the posterior, where xarray's selections keep them.
FORMAT, DESIGN, PRIORS = "mcicjm_format", "mcicjm_design", "mcicjm_priors"
TOTALS, VERSION, ADDITIONS = "mcicjm_totals", "mcicjm_version", "mcicjm_additions"
#: They are also attributes of the coordinate FIT_ID, which is all that ``az.thin`` keeps.
CARRIED = (FORMAT, DESIGN, PRIORS, TOTALS, VERSION)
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
    totals: Mapping[str, float] | None = None,
    additions: str = "",
) -> xr.DataTree:
    """A fit from parameters shaped (chains, draws, layout).

    ``totals`` are its cohort's, and ``additions`` is a digest of what ``extend`` added.
    """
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
        VERSION: version("mcicjm"),
    }
    attrs |= {TOTALS: json.dumps(totals)} if totals else {}
    attrs |= {ADDITIONS: additions} if additions else {}
    groups = {"posterior": xr.Dataset(variables, coords, attrs), **(groups or {})}
    return xr.DataTree.from_dict(stamped(groups, parameters))


def stamped(groups: Mapping[str, xr.Dataset], vectors: np.ndarray) -> dict[str, xr.Dataset]:
    """A fit's groups, with each draw marked as ``stamps`` says. ``vectors`` are its parameters."""
    attrs, result = groups["posterior"].attrs, dict(groups)
    sources = [attrs[DESIGN], attrs.get(PRIORS, "[]"), json.dumps(attrs.get(ADDITIONS))]
    sources += [group.attrs[TOTALS] for group in groups.values() if TOTALS in group.attrs]
    origin = np.full(vectors.shape[:2], checksum(sources))
    carried = {name: attrs[name] for name in CARRIED if name in attrs}
    marks = {FIT_ID: (DRAWN, origin, carried), DRAW_ID: (DRAWN, draw_ids(vectors))}
    result["posterior"] = groups["posterior"].assign_coords(marks)
    if SUBJECTS in groups:
        result[SUBJECTS] = tie(groups[SUBJECTS], result["posterior"], vectors)
    return result


def _posterior_node(idata: Any) -> xr.DataTree:
    """A posterior may also come by itself, as it does from ``az.thin``."""
    if not isinstance(idata, xr.DataTree):
        found = f"not a {type(idata).__name__}"
    elif DESIGN in _attributes(node := idata.children.get("posterior", idata)):
        return node
    else:
        found = "but this DataTree does not carry a model"
    raise ModelError(
        f"Expected a fit, as returned by JointModel.fit, JointModel.at or load, {found}."
    )


def _attributes(posterior: xr.DataTree) -> dict[Any, Any]:
    if DESIGN in posterior.attrs or FIT_ID not in posterior.variables:
        return posterior.attrs
    return posterior.variables[FIT_ID].attrs | posterior.attrs


def attributes_of(idata: xr.DataTree) -> dict[Any, Any]:
    """Those of a fit's posterior."""
    return _attributes(_posterior_node(idata))


def _with_chain_and_draw(group: xr.Dataset) -> xr.Dataset:
    """Selecting one chain or one draw takes its axis away."""
    return group.expand_dims([dim for dim in DRAWN if dim not in group.dims])


def posterior_of(idata: xr.DataTree) -> xr.Dataset:
    """A fit's posterior, with its attributes and both axes whatever has been selected from it."""
    node = _posterior_node(idata)
    return _with_chain_and_draw(node.to_dataset()).assign_attrs(_attributes(node))


def groups_of(idata: xr.DataTree) -> dict[str, xr.Dataset]:
    """A fit's groups by name, each as ``posterior_of`` gives the posterior."""
    groups = {"posterior": posterior_of(idata)}
    for name, node in idata.subtree_with_keys:
        if node is not idata and name != "posterior":
            drawn = name == SUBJECTS or set(DRAWN) <= set(node.coords)
            groups[name] = _with_chain_and_draw(node.to_dataset()) if drawn else node.to_dataset()
    return groups


def design_of(idata: Any) -> Design:
    """The design that a fit carries."""
    node = _posterior_node(idata)
    if FIT_ID in node.variables and pd.Series(node.variables[FIT_ID].values.ravel()).nunique() > 1:
        raise ModelError(
            "These draws were joined from fits of different models, priors or cohorts, so they are "
            "no posterior. Only runs of one model on one cohort can be joined. Use each fit by "
            "itself."
        )
    attrs = _attributes(node)
    return _read_design(attrs[DESIGN], attrs.get(PRIORS, "[]"), users_classes())


@lru_cache(maxsize=32)
def _read_design(text: str, priors: str, classes: object) -> Design:
    design = Design.from_json(text)
    if design.format == 1:
        design.ranges = ranges_from_priors(design, json.loads(priors))
    return design


def parameter_draws(idata: xr.DataTree) -> np.ndarray:
    """A fit's parameter vectors, shaped (chains, draws, layout)."""
    layout, posterior = design_of(idata).layout, posterior_of(idata)
    draws = np.zeros((posterior.sizes["chain"], posterior.sizes["draw"], len(layout)))
    draws[:, :, ONE] = 1
    if not draws.size:
        raise ModelError("No draws are left in this part of the fit. Select more of them.")
    for name, members in layout.variables().items():
        labels = {dimension(members[0]): [member.label for member in members]}
        labels = {} if members[0].label is None else labels
        try:
            array = posterior[name].sel(labels).transpose(*DRAWN, *labels).to_numpy()
            array = array.reshape(*draws.shape[:2], len(members))
        except (KeyError, ValueError, pd.errors.InvalidIndexError):
            raise ModelError(
                f"The posterior lacks all or part of {name!r}, or has it more than once. Use the "
                "whole fit: only chains and draws may be selected or joined."
            ) from None
        if np.isnan(array).any():
            raise ModelError(
                f"The posterior has gaps in {name!r}. To join chains, first cut them to the same "
                "draws, and to leave draws out, use sel or isel rather than where."
            )
        draws[:, :, [layout.position[member.key] for member in members]] = array
    return draws
