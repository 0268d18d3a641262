"""A number per subject that changes with anything in its record that the model reads.

Each fact, such as a reading at a time, is an angle, and the number is the sum of their cosines. A
hash would not do: converting the unit of time changes the last bits of a record that is the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.entry import step_covariates
from mcicjm.design.frames import label
from mcicjm.spec import By

FINGERPRINT = "record_fingerprint"
#: Fingerprints that are closer are of one record. It allows for numbers kept in single precision.
TOLERANCE = 1e-5


def fingerprints(design: Design, cohort: Cohort) -> np.ndarray:
    """Those of a conformed cohort."""
    found = np.zeros(len(cohort))
    # Each kind of fact has its own rate, so that exchanging two of them shows.
    for k, (subject, angle) in enumerate(_facts(design, cohort), 2):
        found += np.bincount(subject, np.cos(k + angle * np.log(k + 0.5)), len(cohort))
    return found


def _facts(design: Design, cohort: Cohort) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    def turn(time: np.ndarray) -> np.ndarray:
        return 11 * (time - design.clock.start) / design.clock.span

    table, everyone, visitor = design.table(cohort), np.arange(len(cohort)), cohort.visit_subject
    yield everyone, turn(cohort.exit_time)
    yield everyone, turn(cohort.entry_time)
    for name in design.hazards:
        yield everyone, turn(cohort.watched_until(name)) + np.asarray(cohort.status == name)
    if event := design.hidden_event:
        yield cohort.exam_subject, turn(cohort.exam_time) + cohort.exam_positive
        for by in (event.sensitivity, event.specificity):
            if isinstance(by, By) and len(cohort.exam_time):
                kinds = _labelled(cohort.column("exams", by.column).to_numpy(object))
                yield cohort.exam_subject, turn(cohort.exam_time) + kinds
    read = np.zeros(len(visitor), bool)
    for name, outcome in design.markers.items():
        readings = design.responses[name].read(outcome.family, table)
        rows = readings.observed
        read |= rows
        for bound in (readings.lower, readings.upper):
            yield visitor[rows], turn(cohort.visit_time[rows]) + _numbered(bound[rows])
    used: list[list[Any]] = [[*factor.covariates, *factor.paths] for factor in design.factors()]
    used += [[*outcome.family.columns().values()] for outcome in design.markers.values()]
    for name in sorted({name for name in itertools.chain(*used) if name in design.kinds}):
        values = table.values(name)
        angle = _labelled(values) if design.kinds[name].levels else _numbered(values)
        if design.kinds[name].per_visit:
            rows = ~pd.isna(values) if name in step_covariates(design) else read
            yield visitor[rows], turn(cohort.visit_time[rows]) + angle[rows]
        else:
            yield everyone, angle
    pauses = cohort.pauses
    yield from ((pauses.subject, turn(ends)) for ends in (pauses.start, pauses.stop))


def _numbered(values: np.ndarray) -> np.ndarray:
    """By their logarithms, so that a change of a given share shows at any magnitude."""
    with np.errstate(divide="ignore"):
        angle = np.log(np.abs(values))
    return np.nan_to_num(angle, nan=-91.0, posinf=92.0, neginf=-93.0) + 0.71 * (values < 0)


def _labelled(values: np.ndarray) -> np.ndarray:
    """By their letters, in either case."""
    codes, found = pd.factorize(values)
    letters = [[*map(ord, label(level).casefold())] for level in found]
    return np.array([*(np.sqrt(np.arange(2, len(own) + 2)) @ own for own in letters), 0.5])[codes]
