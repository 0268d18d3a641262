"""Placeholders, wild values, pooled tests and other clocks, in the columns that a model reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.audit import clock_findings
from mcicjm.data.columns import counted
from mcicjm.data.extremes import is_code, is_genuine, placeholders, wild_values
from mcicjm.data.repeats import tied
from mcicjm.design.expressions import variable_name
from mcicjm.design.extrapolation import warn
from mcicjm.design.ranges import FAR_FOR_ONE, numeric_columns
from mcicjm.errors import DataError, DataWarning, Problems, first_few
from mcicjm.spec import StudentT

if TYPE_CHECKING:
    from mcicjm.design.model import Design

_TEST = re.compile(
    r"(lab_?|lb)?(test|param|analyte|variable|item|loinc)(_?(name|code|cd|id))?", re.I
)
_UNIT = re.compile(r"(?:(.*)[_. ])?units?|valueuom|lb(or|st)resu|avalu", re.I)
_VALUE = re.compile(r"(lab_?)?(value|result)(_?num)?|aval|lb(orres|stresn)", re.I)
_MOST_TESTS, _MOST_UNITS, _FEWEST_READINGS = 500, 3, 10


def refuse_wild_values(design: Design, cohort: Cohort, fitted: bool) -> None:
    """For a cohort that is not the ``fitted`` one, a value must also be far from the fit's."""
    problems = Problems()
    if fitted:
        _refuse_pooled_tests(design, cohort)
    for name, values, may_be_wild in _suspects(design, cohort, fitted):
        numbers = values.to_numpy()
        coded = placeholders(numbers, piles=fitted and name in {*design.ranges, *design.kinds})
        wild = wild_values(np.where(coded, np.nan, numbers)) & (not may_be_wild)
        if values.name in ("entry", "exit"):
            wild &= _is_off_the_clock(numbers, wild | coded, cohort, values.name == "entry")
        if not fitted and (own := design.ranges.get(name)):
            coded |= is_code(numbers) & (np.abs(numbers) >= 777)
            for found in (coded, wild):
                found[found] = [own.excess(value) > FAR_FOR_ONE for value in numbers[found]]
        rest = numbers[~(coded | wild)]
        span = (
            f", where the rest run from {rest.min():.4g} to {rest.max():.4g}" if len(rest) else ""
        )
        for found, what in ((coded, "what looks like a placeholder"), (wild, "a wild value")):
            if found.any():
                problems.add(
                    f"{name!r} has {what} in {counted(found.sum(), 'row')} (id "
                    f"{first_few(cohort.ids[values.index[found]])}): "
                    f"{first_few(np.unique(numbers[found]).tolist())}{span}. Correct it, or make "
                    "it NaN if it is unknown. If it is real, make the cohort with "
                    f"genuine={[name]}."
                )
    problems.raise_any()


def _is_off_the_clock(
    times: np.ndarray, suspect: np.ndarray, cohort: Cohort, are_entries: bool
) -> np.ndarray:
    """Where nearly all enter or leave together, a late entry or an early event is ordinary."""
    if are_entries:
        return times < np.median(times)
    start = cohort.entry_time.min()
    return times - start > 4 * (times[~suspect].max(initial=start) - start)


def _suspects(
    design: Design, cohort: Cohort, fitted: bool
) -> Iterator[tuple[str, pd.Series, bool]]:
    """The columns to check, each indexed by subject, and whether its family expects outliers."""
    if cohort.genuine is True:
        return
    coded = {variable_name(f.expression.tree) for f in design.factors() if f.is_category}
    robust = {
        name
        for marker, response in design.responses.items()
        for name in response.variables
        if isinstance(design.model.markers[marker].family, StudentT)
    }
    columns = [*numeric_columns(design, cohort, censored=False)]
    if fitted:
        roles = cohort.roles
        columns += [(roles.exit, pd.Series(cohort.exit_time, name="exit"))] * bool(design.hazards)
        columns += (
            [(roles.entry, pd.Series(cohort.entry_time, name="entry"))] if roles.entry else []
        )
        # A visit cannot come after the exit, so only early ones can be wrong by themselves.
        visits = pd.Series(cohort.visit_time, cohort.visit_subject)
        columns += [(roles.time, visits)] * bool(not design.hazards or (visits < 0).any())
    for name, values in columns:
        if name not in coded and not is_genuine(name, cohort.genuine):
            yield name, values, name in robust


def _refuse_pooled_tests(design: Design, cohort: Cohort) -> None:
    """Refuse a marker whose column holds the results of several tests, or is in several units."""
    problems, of_visits = Problems(), cohort.names("measurements")
    for marker, response in design.responses.items():
        used = {name for f in design.marker_factors(marker) for name in f.expression.variables}
        column = response.variables[0]
        if column not in of_visits or design.markers[marker].family.labels() is not None:
            continue
        if response.compares or is_genuine(column, cohort.genuine):
            continue
        readings = cohort.readings(column)
        rows = np.flatnonzero(readings.exact)
        for name in (name for name in of_visits if name not in {*used, *response.variables}):
            with suppress(DataError):
                if found := _parts(cohort, name, column, rows, readings.lower[rows]):
                    problems.add(_pooled(marker, column, name, found))
    problems.raise_any()


def _parts(cohort: Cohort, name: str, column: str, rows: np.ndarray, values: np.ndarray) -> list:
    """The labels of a column, if it divides the readings into different tests or units."""
    subject, time = cohort.visit_subject[rows], cohort.visit_time[rows]
    says_test = _TEST.fullmatch(str(name)) and _VALUE.fullmatch(column)
    at_once = tied(subject, time)
    if not (says_test or _says_unit(name, column) or at_once.sum() > len(rows) / 5):
        return []
    codes, labels = pd.factorize(cohort.column("measurements", name).iloc[rows])
    counts = np.bincount(codes + 1)[1:]
    if not 2 <= len(labels) <= _MOST_TESTS or says_test:
        return list(labels) if says_test and len(labels) > 1 else []
    keys = pd.DataFrame({"subject": subject, "time": time, "code": codes})[at_once]
    tells_apart = at_once.any() and keys.duplicated(keep=False).mean() < 0.5
    if tells_apart and labels.dtype == float and not _TEST.fullmatch(str(name)):
        # Replicates differ in other markers too, but those have more values than a visit has rows.
        tells_apart = len(labels) <= keys.groupby(["subject", "time"]).size().max()
    are_units = _says_unit(name, column) and len(labels) <= _MOST_UNITS
    common = np.flatnonzero(counts >= _FEWEST_READINGS)
    if len(common) < 2 or not (tells_apart or are_units):
        return []
    # Two labels whose middle halves do not meet are not replicates of one quantity.
    quartiles = np.array([np.quantile(values[codes == k], [0.25, 0.75]) for k in common])
    return list(labels) if quartiles[:, 0].max() > quartiles[:, 1].min() else []


def _says_unit(name: str, column: str) -> bool:
    """Whether the name is that of this column's unit, as ``care_unit`` or another test's is not."""
    match = _UNIT.fullmatch(str(name))
    if match is None or match[1] is None:
        return match is not None
    return match[1].casefold() in column.casefold() or bool(_VALUE.fullmatch(match[1]))


def _pooled(marker: str, column: str, name: str, labels: list) -> str:
    remedy = (
        "If they are units, convert the readings to one."
        if _says_unit(name, column)
        else f"For a column per test, make the cohort with long={(name, column)}."
    )
    return (
        f"The marker {marker!r} would pool readings of different kinds: measurements[{name!r}] "
        f"divides {column!r} into {first_few(labels)}. {remedy} If they are one quantity, add "
        f"{name} to the formula, or make the cohort with genuine={[column]}."
    )


def warn_of_clocks(design: Design, cohort: Cohort) -> None:
    """Repeat what ``audit`` finds of the clocks of the tables that the model reads."""
    used = {"measurements": design.markers and design.hazards, "exams": design.model.hidden}
    for found in clock_findings(cohort):
        if used[found.table]:
            warn(f"{found.finding} {found.advice}", DataWarning)
