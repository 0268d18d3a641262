"""What of a fit may be sent to others. Only what is listed here goes, whatever else it holds."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Mapping
from typing import Any

import xarray as xr

from mcicjm.design import Design
from mcicjm.errors import ModelError
from mcicjm.fits.format import (
    CARRIED,
    DESIGN,
    TOTALS,
    design_of,
    dimension,
    groups_of,
    parameter_draws,
)
from mcicjm.fits.stamps import DRAW_ID, DRAWN, FIT_ID
from mcicjm.fits.totals import without_sums
from mcicjm.log import logger
from mcicjm.spec import from_plain, to_plain
from mcicjm.spec.blurring import FEW, FEWEST

RECALIBRATION = "recalibration"
_GROUPS = ["posterior", "sample_stats", "prior", "log_prior", RECALIBRATION, "recalibration_modes"]
_DIMENSIONS = {*DRAWN, "prior_of", "hazard_ratio_of", "association_of", "marker_shift_of"}
_ATTRIBUTES = {*CARRIED, "inference_library", "tuning_steps", "target_accept", "random_seed"}
_ATTRIBUTES |= {"quadrature_error", "seconds", "problems", "held_by_priors"}


def disclosures(design: Design) -> str:
    """What a fit would tell of single subjects even without its draws for them, and the remedy."""
    if design.rare is None:
        return (
            "This fit is from an earlier release. Its knots and its span of time are single "
            f"subjects' own values, such as the latest exit, {design.clock.end:g}, and it does not "
            "know which of its levels are rare. No predictions would survive rounding them, so fit "
            "the model again: model_of(fit) gives it."
        )
    if not design.rare:
        return ""
    return (
        f"This fit could identify someone, as only a few subjects have {'; '.join(design.rare)}. "
        f"A level needs {FEW} subjects, and a cohort, a marker or a number {FEWEST}. Join a rare "
        "level to another, or leave out the term or those subjects, and fit again."
    )


def shareable(idata: xr.DataTree, disclose: bool) -> xr.DataTree:
    """The fit with nothing about any one subject. It predicts exactly as the whole one does."""
    design = design_of(idata)
    if (found := disclosures(design)) and not disclose:
        raise ModelError(f"{found} If the recipient may know this, save it with disclose=True.")
    parameter_draws(idata)
    own = design.layout.variables()
    dimensions = _DIMENSIONS | {dimension(members[0]) for members in own.values()}
    text = _without_rarities(design) if found else None
    groups: dict[str, xr.Dataset] = {}
    for name, group in groups_of(idata).items():
        if name not in _GROUPS:
            continue
        # A variable from extend= may run over subjects or visits, whatever its axis is called.
        doubtful = [
            variable
            for variable, values in group.data_vars.items()
            if not set(DRAWN) <= set(values.dims) <= dimensions
            or ("subject" in group.coords and "subject" not in group.dims and variable not in own)
        ]
        if doubtful:
            logger.info("Left out of the shared %s: %s.", name, ", ".join(map(str, doubtful)))
        kept = group.drop_vars(doubtful)
        kept = kept.drop_vars(set(kept.coords) - dimensions - {FIT_ID, DRAW_ID}).drop_attrs()
        groups[name] = kept.assign_attrs(_attributes(group.attrs, text))
    posterior = groups["posterior"]
    if FIT_ID in posterior.coords:
        posterior[FIT_ID].attrs = {k: v for k, v in posterior.attrs.items() if k in CARRIED}
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})


def _without_rarities(design: Design) -> str:
    """Its JSON with no note of what is rare, which would only point the recipient to that."""
    saved = from_plain(json.loads(design.to_json()))
    saved["memory"]["rare"] = []
    return json.dumps(to_plain(saved))


def _attributes(given: Mapping[Hashable, Any], design: str | None) -> dict[Hashable, Any]:
    kept: dict[Hashable, Any] = {
        name: value for name, value in given.items() if name in _ATTRIBUTES
    }
    if design and DESIGN in kept:
        kept[DESIGN] = design
    if TOTALS in kept:
        kept[TOTALS] = json.dumps(without_sums(json.loads(kept[TOTALS])))
    if "problems" in kept:
        nameless = "A problem with some subjects' records is named in the whole fit."
        problems = json.loads(kept["problems"])
        kept["problems"] = json.dumps([nameless if re.search(r"\bid ", p) else p for p in problems])
    return kept
