"""From a description's formulas to the submodels of markers and of incomplete covariates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mcicjm.design import missing
from mcicjm.design.formulas import Column, Formula
from mcicjm.design.frames import label
from mcicjm.design.origins import recentring
from mcicjm.design.outcomes import Outcome
from mcicjm.design.predictors import Loading, Predictor
from mcicjm.errors import ModelError, Problems, suggest
from mcicjm.spec import Description, Family, Gaussian, Shared
from mcicjm.spec.families import Categorical

if TYPE_CHECKING:
    from mcicjm.design.model import Design

_FURTHEST = 1e4  # (start / length of follow-up) ** power


def parse_formulas(model: Description) -> tuple[dict[str, Formula], ...]:
    """The markers' fixed and random formulas, and the events'. Needs no data."""
    found: tuple[dict[str, Formula], ...] = ({}, {}, {})
    problems = Problems()
    for name, marker in model.markers.items():
        with problems.collect():
            found[0][name] = Formula(marker.formula, name, response=True)
        if isinstance(marker.random, str):
            with problems.collect():
                found[1][name] = Formula(marker.random, name)
    for name, event in model.events.items():
        with problems.collect():
            found[2][name] = Formula(event.formula, name, hazard=True)
    for name, own in () if isinstance(model.missing, str) else model.missing.items():
        for text in (own.formula, own.random):
            with problems.collect():
                Formula(text, name)
    problems.raise_any()
    columns = [
        name for f in found[0].values() if f.response for name in f.response.expression.variables
    ]
    for name, rule in model.endpoints.items():
        if rule.marker not in columns:
            raise ModelError(
                f"The endpoint {name!r} is a rule on the column {rule.marker!r}, which is not the "
                f"response of any marker. {suggest(rule.marker, columns)}"
            )
    return found


def marker_outcomes(design: Design, families: Mapping[str, Family]) -> dict[str, Outcome]:
    """Each marker's submodel. Its parameters and effects are added to the design's catalogue."""
    catalogue, blocks = design.catalogue, design.model.blocks()
    columns = {name: formula.columns() for name, formula in design.random.items()}
    for name, own in columns.items():
        _require_near_origin(design, name, own)
    effects = {
        name: catalogue.add_effects(
            name, [c.name for c in own], blocks[name], design.recentring(own)
        )
        for name, own in columns.items()
    }
    markers = {}
    for name, marker in design.model.markers.items():
        formula, borrows = design.fixed[name], isinstance(marker.random, Shared)
        if isinstance(marker.random, Shared):
            loadings = _loadings(
                design, columns[marker.random.marker], effects[marker.random.marker]
            )
            predictor = Predictor(name, catalogue, formula.columns(), (), (), loadings)
        else:
            predictor = Predictor(name, catalogue, formula.columns(), columns[name], effects[name])
        if not predictor.basis or (borrows and not predictor.random):
            raise ModelError(f"The marker {name!r} has no terms, or none to borrow. Give it one.")
        offsets = [f for f in formula.data_factors() if f.code in formula.offsets]
        markers[name] = Outcome(name, families[name], [predictor], offsets, design.responses[name])
    return markers


def _require_near_origin(design: Design, marker: str, columns: Sequence[Column]) -> None:
    """Effects at a far-off time 0 are too nearly collinear for floats to tell them apart."""
    near = np.abs(recentring(columns, design.time_name, design.clock.span))
    if (np.abs(design.recentring(columns)) > _FURTHEST * near).any():
        time, start = design.time_name, math.floor(design.clock.start)
        raise ModelError(
            f"Follow-up is too far from time 0 for the powers of {time} in the random effects of "
            f"{marker!r}. Count them from its start, as in I({time} - {start}) and "
            f"I(({time} - {start})**2)."
        )


def _loadings(design: Design, columns: Sequence[Column], effects: Sequence[int]) -> list[Loading]:
    """One for each of a lender's effects, whose columns are restated at the start of follow-up."""
    found = []
    for column, effect, weights in zip(columns, effects, design.recentring(columns).T, strict=True):
        shape = [(other, weight) for other, weight in zip(columns, weights, strict=True) if weight]
        found.append(Loading(column.name, effect, shape))
    return found


def covariate_outcome(
    design: Design, item: missing.Incomplete, formulas: Sequence[Formula]
) -> Outcome:
    """The submodel of an incomplete covariate, from its fixed and its random formula."""
    fixed, random = (formula.columns() for formula in formulas)
    owner = f"p({item.name})".replace("/", " per ")
    names = [f"{owner[:-1]}={label(level)})".replace("/", " or ") for level in item.levels[1:]]
    markers = [marker.predictors[0] for marker in design.markers.values()]
    loadings = missing.loadings(item, markers) if design.format > 1 else []
    terms, predictors = [column.name for column in random], []
    for name in names or [owner]:
        effects = design.catalogue.add_effects(name, terms, owner, design.recentring(random))
        predictors.append(Predictor(name, design.catalogue, fixed, random, effects, loadings))
    return Outcome(owner, Categorical() if item.levels else Gaussian(), predictors)
