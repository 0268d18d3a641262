"""What a model draws row by row: markers, gaps in covariates and results of examinations."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.limits import Limits, parse_limits
from mcicjm.design import Design, missing
from mcicjm.design.exams import NO_EXAM, make_steps
from mcicjm.design.formulas import products
from mcicjm.design.frames import Frame
from mcicjm.design.outcomes import Outcome
from mcicjm.design.predictors import Predictor
from mcicjm.design.scales import column_values
from mcicjm.errors import DataError, ModelError, first_few, suggest
from mcicjm.results.draws import scalars
from mcicjm.spec import Family


def marker_columns(design: Design, baseline: Collection[str]) -> dict[str, str]:
    """The column that each marker fills, with a marker after any that it has as a covariate.

    Of several on a left side, as in ``log(psa / volume)``, it is the first not in ``baseline``.
    """
    columns = {
        name: min(response.variables, key=lambda x: x in baseline or x == design.time_name)
        for name, response in design.responses.items()
    }
    owner = {column: name for name, column in columns.items()}
    stepped = {name for factor in design.factors() for name in factor.expression.stepped}
    for name, column in columns.items():
        if owner[column] != name or column in stepped:
            other = "step()" if column in stepped else f"the marker {owner[column]!r}"
            raise ModelError(
                f"The column {column!r} is drawn for the marker {name!r}, so it cannot also be "
                f"simulated for {other}. Give each use a column of its own."
            )
    needs = {
        name: [owner[x] for x in _inputs(design, name, column) if x in owner]
        for name, column in columns.items()
    }
    try:
        return {name: columns[name] for name in TopologicalSorter(needs).static_order()}
    except CycleError as error:
        raise ModelError(
            f"The markers {first_few(error.args[1])} are covariates of each other, so none can be "
            "drawn first. Link them through their random effects instead."
        ) from None


def _inputs(design: Design, marker: str, column: str) -> list[str]:
    """The columns that a reading of this marker depends on."""
    sources = design.markers[marker].family.columns().values()
    return [
        *(name for factor in design.marker_factors(marker) for name in factor.covariates),
        *(source for source in sources if isinstance(source, str)),
        *(x for x in design.responses[marker].variables if x not in (column, design.time_name)),
    ]


def read_limits(design: Design, limits: Any, columns: Mapping[str, str]) -> dict[str, Limits]:
    """The ``limits=`` option by marker. It may name a marker or its column."""
    markers = {name: name for name in columns} | {c: name for name, c in columns.items()}
    found = {}
    for name, given in parse_limits(limits).items():
        if name not in markers:
            raise ModelError(
                f"limits= names {name!r}, which is no marker. {suggest(name, markers)}"
            )
        if given.between is not None:
            raise ModelError(f'To simulate, limits[{name!r}] takes only "lower" and "upper".')
        if type(design.markers[markers[name]].family).log_tail is Family.log_tail:
            raise ModelError(
                f"The family of {name!r} cannot model assay limits. Use Gaussian() or StudentT()."
            )
        found[markers[name]] = given
    return found


def as_reported(values: pd.Series, limits: Limits, cohort: Cohort) -> pd.Series:
    """Readings with those beyond a limit written as "<0.05" or ">1000", as a laboratory does."""
    lower, upper = (
        cohort.column("measurements", limit).to_numpy(float)
        if isinstance(limit, str)
        else np.full(len(values), limit, float)
        for limit in (limits.lower, limits.upper)
    )
    if (lower >= upper).any():
        raise DataError("In limits=, each lower limit must be below its upper limit.")
    reported = values.to_numpy(object, copy=True)
    for sign, limit, beyond in (("<", lower, values <= lower), (">", upper, values >= upper)):
        reported[beyond] = [f"{sign}{value!r}" for value in limit[beyond].tolist()]
    return pd.Series(reported).infer_objects()


@dataclass(frozen=True)
class Draw:
    """One parameter vector, and every subject's random effects shaped (effects, subjects)."""

    design: Design
    parameters: np.ndarray
    effects: np.ndarray
    rng: np.random.Generator

    @classmethod
    def of(
        cls, design: Design, parameters: np.ndarray, subjects: int, rng: np.random.Generator
    ) -> Draw:
        noise = rng.standard_normal((len(design.effects), subjects))
        return cls(design, parameters, design.covariance_factor(parameters) @ noise, rng)

    def scalar(self, submodel: str, term: str) -> float:
        return float(scalars(self.design, submodel, term, self.parameters))

    def _predict(self, predictor: Predictor, frame: Frame) -> np.ndarray:
        columns = [column.parts for column in [*predictor.fixed, *predictor.random]]
        values = products(columns, frame, fill=True)
        values[len(predictor.fixed) :] *= self.effects[predictor.effects][:, frame.case]
        terms = [*predictor.fixed_terms, *predictor.random_terms]
        return self.parameters[[term.parameter for term in terms]] @ values

    def _sample(self, outcome: Outcome, frame: Frame) -> np.ndarray:
        rows, family = outcome.rows("exact", frame, np.zeros(0), np.zeros(0)), outcome.family
        own = {term: self.scalar(outcome.name, term) for term in family.parameters(1.0)}
        eta = self._predict(outcome.predictors[0], frame) + rows.offset
        p: dict[str, Any] = own | dict(rows.columns)
        try:
            with np.errstate(all="ignore"):
                values = np.asarray(family.sample(self.rng, eta, p))
        except ValueError:
            values = np.full(len(frame), np.nan)
        if values.dtype.kind == "f":
            # Rounding can put a draw on the edge of its range, such as a proportion of exactly 1.
            edge = ~family.valid(values, p) & np.isfinite(values)
            values[edge] = np.nextafter(values[edge], 0.5)
        if (wrong := ~(np.isfinite(values) & family.valid(values, p))).any():
            raise ModelError(
                f"A reading of {outcome.name!r} must be {family.requirement}, and none could be "
                f"drawn for id {frame.table.ids(frame.case[wrong])}. The trajectories run from "
                f"{eta.min():.3g} to {eta.max():.3g} on the link scale. Check the parameters"
                + "".join(f", and {name}" for name in rows.columns)
                + "."
            )
        return values

    def fill_covariate(
        self, item: missing.Incomplete, cohort: Cohort, needed: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        """A modelled covariate with its gaps drawn, or None if it has none."""
        table, outcome = self.design.table(cohort), self.design.covariates[item.name]
        values = table.values(item.name).copy()
        gaps = pd.isna(values)
        if item.per_visit:
            gaps &= missing.active_visits(table, self.design.incomplete, needed)
        if not gaps.any():
            return None
        places = np.flatnonzero(gaps)
        frame = table.slots(places) if item.per_visit else table.cases().replace(case=places)
        if item.levels:
            odds = [np.zeros(len(frame)), *(self._predict(p, frame) for p in outcome.predictors)]
            values[gaps] = np.array(item.levels, values.dtype)[self.rng.gumbel(odds).argmax(axis=0)]
        else:
            factor = self.design.latent_factor(item)
            values[gaps] = column_values(factor, item.name, self._sample(outcome, frame), frame)
        return values

    def marker(self, name: str, column: str, cohort: Cohort, due: np.ndarray) -> pd.Series:
        """A marker's column, with a reading at each visit at which one is due."""
        outcome, response = self.design.markers[name], self.design.responses[name]
        table, labels = self.design.table(cohort), outcome.family.labels()
        if labels is not None and not len(labels):
            raise ModelError(f"The categories of {name!r} are unknown. List them in its levels=.")
        if not due.any():
            return pd.Series(np.full(len(due), np.nan))
        for covariate in _inputs(self.design, name, column):
            gaps = pd.isna(table.values(covariate))
            if (gaps := gaps & due if table.kinds[covariate].per_visit else gaps).any():
                remedy = f"leave out the readings of {name!r} that need it."
                raise missing.gap_error(table, covariate, gaps, remedy)
        frame = table.slots(np.flatnonzero(due))
        values: Any = self._sample(outcome, frame)
        if labels is not None:
            values = pd.Series(labels).to_numpy()[values]
        values = column_values(response.factor, column, values, frame)
        if labels is not None and isinstance(labels[0], str):
            values = pd.Categorical(values, categories=labels, ordered=True)
        return pd.Series(values, index=frame.slot).reindex(range(len(due)))

    def exam_results(self, cohort: Cohort, onset: np.ndarray) -> np.ndarray:
        """Whether each exam is positive, given each subject's time of onset."""
        event, name = self.design.hidden_event, str(self.design.model.hidden)
        assert event is not None
        _, *accuracy = (self.scalar(name, term) for term in self.design.accuracy())
        steps = make_steps(event, self.design.table(cohort), to_exit=False)
        specificity, sensitivity = np.array(accuracy)[(steps.results.T - NO_EXAM - 1) // 2]
        ill = onset[cohort.exam_subject] <= cohort.exam_time
        return self.rng.random(len(ill)) < np.where(ill, sensitivity, 1 - specificity)
