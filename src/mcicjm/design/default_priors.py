"""Default priors, scaled to the data so that no unit of time or of measurement matters.

The same pass refuses what the data cannot estimate: constant or collinear columns, markers with
nothing to model, and events that never happen.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mcicjm.design.arrays import Arrays
from mcicjm.design.formulas import INTERCEPT, Column, products
from mcicjm.design.hazard_priors import (
    AT_AVERAGE,
    AT_START,
    HazardPriors,
    MarkerSizes,
    count_events,
    data_parts,
)
from mcicjm.design.outcomes import Outcome, Rows
from mcicjm.design.parameters import PriorPlan, Source
from mcicjm.design.predictors import Predictor
from mcicjm.design.spreads import RoughFit, column_spreads, is_ordinary
from mcicjm.errors import DataError, ModelError, Problems, first_few
from mcicjm.spec import Prior, Unknown
from mcicjm.spec.description import RANDOM
from mcicjm.spec.priors import half_t

MARKER_WIDTH = 5.0  # prior SD of a marker's coefficient, in SDs of the marker per SD of the term
FRAILTY = Prior("HalfNormal", sigma=0.5)
CORRELATION = Prior("LKJ", eta=2.0)


def plan_priors(arrays: Arrays) -> PriorPlan:
    """The default priors on this cohort, with the model's own put in their place."""
    planner, design, problems = _Planner(arrays), arrays.design, Problems()
    for outcome in design.outcomes():
        with problems.collect():
            planner.add_outcome(outcome, [rows for rows in arrays.rows if rows.outcome is outcome])
    for name in design.hazards:
        with problems.collect():
            count_events(arrays, name)
    problems.raise_any()
    for outcome in design.outcomes():
        planner.add_loadings(outcome)
    plan = planner.plan
    for hazard in design.hazards.values():
        with problems.collect():
            HazardPriors(arrays, hazard, planner.sizes).add_to(plan)
    problems.raise_any()
    plan.add_scalars(str(design.model.hidden), design.accuracy())
    for k, effect in enumerate(design.effects):
        note = AT_START if np.count_nonzero(plan.effect_basis[k]) > 1 else ""
        unknown = Unknown(planner.sd_priors.get(k, FRAILTY))
        plan.sources.append(
            Source((RANDOM, f"sd[{effect.name}]"), unknown, {design.sds[k]: 1}, note)
        )
    plan.correlation = CORRELATION if design.pairs else None
    plan.replace(design.model.priors)
    return plan


def _check_variances(predictor: Predictor, values: np.ndarray) -> None:
    """Effects that are constant within a subject show only through the variance of their sum."""
    constant = [j for j, column in enumerate(predictor.random) if not column.row_parts]
    if len(constant) < 2:
        return
    pairs = itertools.combinations_with_replacement(values[constant], 2)
    shares = np.array([share / np.abs(share).max() for a, b in pairs if (share := a * b).any()])
    if np.linalg.matrix_rank(shares) < len(shares):
        names = first_few(predictor.random[j].name for j in constant)
        raise ModelError(
            f"The random effects {names} of {predictor.name!r} do not change within a subject, so "
            "their variances cannot be told apart. A baseline covariate belongs in the formula; "
            'for one variance per group, write random="0 + C(group)".'
        )


def _typical_sizes(values: np.ndarray) -> list[float]:
    return [math.sqrt(np.mean(row[is_ordinary(row)] ** 2)) or 1.0 for row in values]


class _Planner:
    def __init__(self, arrays: Arrays) -> None:
        self.design = design = arrays.design
        basis = design.catalogue.effect_basis.copy()
        for k, effect in enumerate(design.effects):
            # A user's prior is on the very SD that it names.
            if (RANDOM, f"sd[{effect.name}]") in design.model.priors:
                basis[k] = np.eye(len(basis))[k]
        self.plan = PriorPlan(design.layout, basis)
        self.sizes = MarkerSizes(len(design.layout), len(design.effects))
        self.sd_priors: dict[int, Prior] = {}

    def add_outcome(self, outcome: Outcome, groups: Sequence[Rows]) -> None:
        y = np.concatenate([rows.limit for rows in groups])
        if len(np.unique(y)) < 2:
            raise DataError(
                f"{outcome.name!r} has {'one distinct' if len(y) else 'no'} observed value in "
                "measurements, so there is nothing to model. Check its column, or leave it out."
            )

        def values(columns: Sequence[Column]) -> np.ndarray:
            return np.hstack([products(data_parts(columns), g.frame, fill=True) for g in groups])

        first = outcome.predictors[0]
        basis, fixed = self.design.recentring(first.fixed), values(first.fixed)
        fit = self.sizes.fits[outcome.name] = RoughFit.of(outcome, groups, basis.T @ fixed)
        readings = np.bincount(np.concatenate([rows.frame.case for rows in groups]))
        for predictor in outcome.predictors:
            has_own = predictor.random and not predictor.loadings
            if has_own and readings.max() < 2:
                raise DataError(
                    f"No subject has two readings of {outcome.name!r}, so its random effects "
                    "cannot be told from noise. If it was read by entry, use it as a covariate in "
                    "place of a marker; a later reading would let the hazard see the future. Or "
                    'give it random="0" and remove every link to it, since its trajectory then '
                    "holds nothing of a subject's own readings."
                )
            self._add_fixed(predictor, fixed, basis, fit)
            if has_own:
                self._add_random(predictor, values(predictor.random), fit.scale)
        self.plan.add_scalars(outcome.name, outcome.family.parameters(fit.scale))

    def _add_fixed(
        self, predictor: Predictor, values: np.ndarray, basis: np.ndarray, fit: RoughFit
    ) -> None:
        name, plan = predictor.name, self.plan
        mean, spread = column_spreads(predictor.fixed, basis.T @ values, name)
        positions = [term.parameter for term in predictor.fixed_terms]
        self.sizes.parameters[positions] = basis @ fit.coefficients
        self.sizes.column_size[positions] = _typical_sizes(values)
        intercept = plan.layout.position.get((name, INTERCEPT))
        scale = math.hypot(fit.centre, fit.scale) if intercept is None else fit.scale
        for j, column in enumerate(predictor.fixed):
            key = (name, column.name)
            if column.name == INTERCEPT:
                plan.add_coefficient(key, fit.centre, MARKER_WIDTH * scale, {}, AT_AVERAGE)
                continue
            moves = {p: weight for p, weight in zip(positions, basis[:, j], strict=True) if weight}
            if intercept is not None:
                moves[intercept] = moves.get(intercept, 0.0) - mean[j]
            note = AT_START if np.count_nonzero(basis[j]) > 1 else ""
            plan.add_coefficient(key, 0, MARKER_WIDTH * scale / spread[j], moves, note)

    def _add_random(self, predictor: Predictor, values: np.ndarray, scale: float) -> None:
        own = np.ix_(predictor.effects, predictor.effects)
        stated = self.plan.effect_basis[own].T @ values
        spread = column_spreads(predictor.random, stated, predictor.name)[1]
        _check_variances(predictor, values)
        self.sd_priors |= {e: half_t(scale / spread[j]) for j, e in enumerate(predictor.effects)}
        at_start = self.design.catalogue.effect_basis[own].T @ values
        self.sizes.effect_size[predictor.effects] = _typical_sizes(at_start)

    def add_loadings(self, outcome: Outcome) -> None:
        for predictor in outcome.predictors:
            for loading in predictor.loadings:
                lender = self.sizes.fits[self.design.effects[loading.effect].owner]
                scale = self.sizes.fits[outcome.name].scale / lender.about_mean
                if outcome.response is None:
                    # A covariate's loading multiplies the effect alone, without its column.
                    scale *= self.sizes.effect_size[loading.effect]
                key = (predictor.name, f"loading[{loading.name}]")
                self.plan.add_coefficient(key, 0, MARKER_WIDTH * scale, {})
