"""What a likelihood is the likelihood of. Only fits of the same outcomes can be compared."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.frames import Table
from mcicjm.design.outcomes import Outcome
from mcicjm.errors import ModelError, suggest

type Part = Literal["all", "events"]
PARTS = ("all", "events")
_STEP = 1e-6


@dataclass(frozen=True)
class Scored:
    """One marker's readings, one event's times, or the exam results.

    Attributes
    ----------
    kind, name, values
        Two fits score the same thing if the kinds and values agree. The name is for messages.
    log_jacobian
        Per subject, what turns the model's log density into that of the data as they were given.
    """

    kind: str
    name: str
    values: np.ndarray
    log_jacobian: np.ndarray

    def __str__(self) -> str:
        return f"{self.kind} of {self.name!r} ({len(self.values):,} rows)"

    def matches(self, other: Scored) -> bool:
        alike = self.kind == other.kind and self.values.shape == other.values.shape
        return alike and np.allclose(self.values, other.values, rtol=1e-9, atol=0)


def scored_outcomes(design: Design, fitted: Cohort, scale: float, part: str) -> list[Scored]:
    """The outcomes of a conformed cohort, whose times are ``scale`` times those given."""
    if part not in PARTS:
        raise ModelError(f"There is no part {part!r} to score. {suggest(part, PARTS)}")
    if part == "events" and not design.hazards:
        raise ModelError('The model has no events to score. Use part="all".')
    found = [_event(design, name, fitted, scale) for name in design.hazards]
    if part == "all":
        table = design.table(fitted)
        found += [_marker(outcome, table, scale) for outcome in design.markers.values()]
    return found


def _event(design: Design, name: str, cohort: Cohort, scale: float) -> Scored:
    if name == design.model.hidden:
        exams = np.c_[cohort.exam_subject, cohort.exam_time / scale, cohort.exam_positive]
        return Scored("the exam results", name, exams, np.zeros(len(cohort)))
    happened = np.asarray(cohort.status == name)
    times = np.c_[cohort.entry_time / scale, cohort.watched_until(name) / scale, happened]
    return Scored("the exact times", name, times, happened * math.log(scale))


def _marker(outcome: Outcome, table: Table, scale: float) -> Scored:
    response, family, cohort = outcome.response, outcome.family, table.cohort
    assert response is not None
    readings, name = response.read(family, table), response.factor.code
    rows, log_jacobian = readings.observed, np.zeros(len(cohort))
    exact = table.slots(np.flatnonzero(readings.lower == readings.upper))
    needs = {
        key: exact.get(source) if isinstance(source, str) else np.full(len(exact), source)
        for key, source in family.columns().items()
    }
    # A family is discrete if it accepts nothing just beside the readings.
    accepted = family.valid(readings.lower[exact.slot] + _STEP, needs)
    discrete = family.labels() is not None or (len(exact) > 0 and not accepted.any())
    columns = [v for v in response.variables if v in cohort.names("measurements")]
    if not (discrete or response.compares or response.column) and len(columns) == 1:
        raw = cohort.readings(columns[0])
        y = raw.lower[exact.slot]
        step = _STEP * np.where(y == 0, _STEP * np.abs(y).max(initial=_STEP), np.abs(y))
        with np.errstate(all="ignore"):
            above, below = (
                response.factor.raw(exact.replace(given={columns[0]: y + shift}))
                for shift in (step, -step)
            )
            slope = (above - below) / (2 * step)
        # Otherwise the column has no density under this model, and the response itself is scored.
        if np.isfinite(slope).all() and ((slope > 0).all() or (slope < 0).all()):
            log_jacobian = np.bincount(exact.case, np.log(np.abs(slope)), len(cohort))
            readings, name = raw, columns[0]
    values = np.c_[cohort.visit_subject, cohort.visit_time / scale, readings.lower, readings.upper]
    kind = "the probabilities" if discrete else "the densities"
    return Scored(kind, name, values[rows], log_jacobian)


def require_same_outcomes(outcomes: Mapping[object, list[Scored]]) -> None:
    """Refuse fits whose likelihoods are of different things."""
    (first, wanted), *others = outcomes.items()
    for label, own in others:
        extra, lacking = [], list(wanted)
        for scored in own:
            twin = next((k for k, other in enumerate(lacking) if scored.matches(other)), None)
            if twin is None:
                extra.append(scored)
            else:
                del lacking[twin]
        if not extra and not lacking:
            continue
        sides = [
            f"only {owner!r} scores {' and '.join(map(str, only))}"
            for owner, only in [(first, lacking), (label, extra)]
            if only
        ]
        if any(
            scored.kind in ("the exam results", "the exact times") for scored in extra + lacking
        ):
            remedy = (
                "The fits need the same subjects, the same events, each exact in all or hidden in "
                "all, and the same after_positive."
            )
        else:
            remedy = (
                'To judge markers by how well they predict the events, use part="events". To '
                "compare transforms, write each in the formula, as in log(bili), of one column "
                "with the same assay limits. A discrete family and a continuous one do not compare."
            )
        raise ModelError(f"These fits are of different outcomes: {'; '.join(sides)}. {remedy}")
