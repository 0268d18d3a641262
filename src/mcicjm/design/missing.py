"""Covariates with gaps: which they are, how each is modelled, and the cases that they expand to.

The covariates are modelled in sequence, each given those before it. A missing number is a
parameter. A missing category is summed over: the subject, or the visit, appears once per level.
"""

from __future__ import annotations

import ast
import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mcicjm.design.expressions import variable_name
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import INTERCEPT, Column
from mcicjm.design.frames import Table, label, ranks_of, starts_of, unseen_levels
from mcicjm.design.outcomes import Outcome, Rows
from mcicjm.design.predictors import Loading, Predictor
from mcicjm.errors import DataError, ModelError, Problems, suggest
from mcicjm.spec import Covariate

MOST_COMPLETIONS = 64


class Incomplete(NamedTuple):
    """An incomplete covariate: a category with ``levels``, or a number modelled as ``code``."""

    name: str
    per_visit: bool
    code: str
    levels: tuple[Any, ...]
    model: Covariate


def quoted(name: str) -> str:
    return name if name.isidentifier() else f"Q({json.dumps(name, ensure_ascii=False)})"


def gaps(table: Table, name: str, needed: Mapping[str, np.ndarray]) -> np.ndarray:
    """The cases or slots where a variable is missing and the model needs it."""
    missing = pd.isna(table.values(name))
    return missing & needed.get(name, False) if table.kinds[name].per_visit else missing


def gap_error(table: Table, name: str, missing: np.ndarray, remedy: str) -> DataError:
    per_visit = table.kinds[name].per_visit
    ids = table.ids(table.visit_case[missing] if per_visit else missing)
    return DataError(
        f"The covariate {name!r} is missing in {missing.sum()} row(s) of "
        f"{'measurements' if per_visit else 'subjects'}, for id {ids}. Fill it in, or {remedy}"
    )


def plan_models(
    table: Table, factors: Sequence[Factor], needed: Mapping[str, np.ndarray], option: Any
) -> list[Incomplete]:
    """Choose each incomplete covariate's kind and model, in the order in which they are built."""
    given = dict(option) if isinstance(option, Mapping) else {}
    uses: dict[str, list[Factor]] = {}
    for factor in factors:
        for name in factor.covariates:
            uses.setdefault(name, []).append(factor)
    problems = Problems()
    for name in given.keys() - uses.keys():
        problems.add(
            f"missing= names {name!r}, which no formula uses. {suggest(name, uses)}", ModelError
        )
    missing = {name: gaps(table, name, needed) for name in uses}
    names = [name for name in uses if missing[name].any() or name in given]
    names.sort(
        key=lambda name: (
            table.kinds[name].per_visit,
            list(given).index(name) if name in given else -1,
            missing[name].sum(),
        )
    )
    known = [name for name in uses if name not in names and not pd.isna(table.values(name)).any()]
    found = []
    for name in names:
        with problems.collect():
            if option == "refuse":
                remedy = 'have it modelled with JointModel(..., missing="model").'
                raise gap_error(table, name, missing[name], remedy)
            per_visit = table.kinds[name].per_visit
            terms = [table.time_name] * per_visit + [
                other for other in known if per_visit or not table.kinds[other].per_visit
            ]
            default = " + ".join(_as_used(other, uses.get(other, ())) for other in terms) or "1"
            levels = _levels(table, name, uses[name])
            code = quoted(name) if levels else _linear_use(name, uses[name]).code
            found.append(
                Incomplete(name, per_visit, code, levels, given.get(name, Covariate(default)))
            )
            known.append(name)
    problems.raise_any()
    return found


def _is_coded(factor: Factor) -> bool:
    """Whether it takes a column's own values as levels, unlike ``C(age > 60)``."""
    return factor.wrapper in ("C", "strata") and variable_name(factor.expression.tree) is not None


def _as_used(name: str, uses: Sequence[Factor]) -> str:
    """The term by which a covariate predicts another."""
    for factor in uses:
        if _is_coded(factor):
            return f"C({quoted(name)})"
        if factor.covariates == [name] and not factor.timed and not factor.wrapper:
            return factor.code
    return quoted(name)


def _levels(table: Table, name: str, uses: Sequence[Factor]) -> tuple[Any, ...]:
    if table.kinds[name].levels:
        return table.kinds[name].levels
    values = table.values(name)
    distinct = np.unique(values[~np.isnan(values)])
    coded = any(map(_is_coded, uses))
    return tuple(distinct.tolist()) if coded or len(distinct) <= 2 else ()


def _linear_use(name: str, uses: Sequence[Factor]) -> Factor:
    codes = list(dict.fromkeys(factor.code for factor in uses))
    factor = uses[0]
    bends = {"ns", "minimum", "maximum", "where", "abs"} & set(factor.expression.functions)
    compares = any(isinstance(node, ast.Compare) for node in ast.walk(factor.expression.tree))
    alone = factor.covariates == [name] and not factor.timed and not factor.wrapper
    if len(codes) > 1 or bends or compares or not alone:
        raise ModelError(
            f"The incomplete covariate {name!r} is used as {' and '.join(codes)}. It is modelled "
            f"on one scale, so every formula must use the same plain term, such as {name} or "
            f"log({name}), alone or in ':' interactions. Make any grouping a column of its own."
        )
    return factor


def loadings(item: Incomplete, markers: Sequence[Predictor]) -> list[Loading]:
    """The markers' random effects that predict a baseline covariate.

    Readings inform a gap through the terms of their formula that hold the covariate. Without these
    loadings it would be imputed as if unrelated to the rest, and so fail to act as a confounder.
    """

    def holds_it(column: Column) -> bool:
        return [part.factor.covariates for part in column.case_parts] == [[item.name]]

    found = []
    for marker in () if item.per_visit else markers:
        explained = {column.row_parts for column in marker.fixed if holds_it(column)}
        for column, effect in zip(marker.random, marker.effects, strict=True):
            if not marker.loadings and column.row_parts not in explained:
                found.append(
                    Loading(f"{marker.name}:{column.name}", effect, [(Column(INTERCEPT, ()), 1.0)])
                )
    return found


def check_order(incomplete: Sequence[Incomplete], position: int, factors: Sequence[Factor]) -> None:
    """Refuse a covariate model whose predictors are not available to it."""
    own, later = incomplete[position], {item.name for item in incomplete[position:]}
    for factor in factors:
        if later.intersection(factor.covariates):
            raise ModelError(
                f"The model of {own.name!r} cannot use {factor.code!r}: an incomplete covariate "
                "can predict only those after it in missing=, and baseline ones come first."
            )
        if not (own.per_visit or factor.per_case):
            raise ModelError(
                f"The model of the baseline covariate {own.name!r} cannot use {factor.code!r}, "
                "which changes over time."
            )


def active_visits(
    table: Table, incomplete: Sequence[Incomplete], needed: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The visits at which the incomplete visit-level covariates are modelled."""
    active = np.zeros(len(table.visit), bool)
    for item in incomplete:
        if item.per_visit:
            active |= needed.get(item.name, False) | ~pd.isna(table.values(item.name))
    return active


def complete(table: Table, incomplete: Sequence[Incomplete], active: np.ndarray) -> Table:
    """Repeat each case and slot once per completion of its missing categories."""
    for item in incomplete:
        if not item.levels:
            continue
        values = table.values(item.name)
        missing = pd.isna(values) & (active[table.visit] if item.per_visit else True)
        counts = np.where(missing, len(item.levels), 1)
        source, level = ranks_of(counts)
        values = np.where(
            missing[source], np.array(item.levels, values.dtype)[level], values[source]
        )
        table = _take_slots(table, source) if item.per_visit else take_cases(table, source)[0]
        table = dataclasses.replace(table, filled={**table.filled, item.name: values})
        _check_size(table)
    return table


def members(starts: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of these groups, end to end: each one's position in ``groups``, and its old row."""
    position, rank = ranks_of(np.diff(starts)[groups])
    return position, starts[groups[position]] + rank


def _take_slots(table: Table, slots: np.ndarray) -> Table:
    filled = {k: v[slots] if table.kinds[k].per_visit else v for k, v in table.filled.items()}
    return dataclasses.replace(
        table, visit=table.visit[slots], visit_case=table.visit_case[slots], filled=filled
    )


def take_cases(table: Table, source: np.ndarray) -> tuple[Table, np.ndarray]:
    """The table of these cases, which may repeat, and where each of its slots came from."""
    case, slots = members(starts_of(table.visit_case, len(table)), source)
    table = _take_slots(table, slots)
    filled = {k: v if table.kinds[k].per_visit else v[source] for k, v in table.filled.items()}
    subject = table.subject[source]
    return dataclasses.replace(table, subject=subject, visit_case=case, filled=filled), slots


def visit_starts(table: Table) -> np.ndarray:
    """Where the slots of each case's each visit begin."""
    new = (np.diff(table.visit, prepend=-1) != 0) | (np.diff(table.visit_case, prepend=-1) != 0)
    return np.append(np.flatnonzero(new), len(table.visit))


def _check_size(table: Table) -> None:
    starts = visit_starts(table)
    cases = np.flatnonzero(np.bincount(table.subject)[table.subject] > MOST_COMPLETIONS)
    cases = np.r_[cases, table.visit_case[starts[:-1][np.diff(starts) > MOST_COMPLETIONS]]]
    if len(cases):
        raise DataError(
            f"The missing categories of id {table.ids(cases)} can be filled in more than "
            f"{MOST_COMPLETIONS} ways. Merge levels, or leave out one of those covariates."
        )


@dataclass(frozen=True)
class Gaps:
    """What is known of a continuous covariate, by case or by slot, and where it is imputed.

    The gap in row k of ``rows`` sits at ``places[k]``. It uses the noise ``noise[k]``, which all
    completions of its subject or visit, ``source[noise[k]]``, share.
    """

    item: Incomplete
    known: np.ndarray
    rows: Rows
    places: np.ndarray
    noise: np.ndarray
    source: np.ndarray


def covariate_rows(
    item: Incomplete, outcome: Outcome, factor: Factor, table: Table, active: np.ndarray
) -> tuple[Rows, Gaps | None]:
    """The rows that a covariate's model scores, and the gaps that it fills."""
    everywhere = table.slots() if item.per_visit else table.cases()
    modelled = active[table.visit] if item.per_visit else np.ones(len(table), bool)

    def rows(kind: Any, chosen: np.ndarray, values: np.ndarray) -> Rows:
        places = np.flatnonzero(chosen)
        frame = table.slots(places) if item.per_visit else table.cases().replace(case=places)
        return outcome.rows(kind, frame, values[places], values[places])

    if item.levels:
        codes, found = pd.factorize(table.values(item.name))
        if unseen := [label(value) for value in found if value not in item.levels]:
            raise unseen_levels(item.name, unseen, [label(level) for level in item.levels])
        positions = np.array([*map(item.levels.index, found), 0], float)[codes]
        return rows("exact", modelled, positions), None
    values, missing = factor.raw(everywhere), np.isnan(table.values(item.name))
    if (wrong := ~missing & ~np.isfinite(values)).any():
        raise factor.undefined(everywhere, wrong)
    known, places = np.where(missing, 0.0, values), np.flatnonzero(missing & modelled)
    origin = table.visit if item.per_visit else table.subject
    source, noise = np.unique(origin[places], return_inverse=True)
    found_gaps = Gaps(item, known, rows("gap", missing & modelled, known), places, noise, source)
    return rows("exact", ~missing, known), found_gaps
