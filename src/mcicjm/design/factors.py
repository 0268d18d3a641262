"""The factors that a formula's terms multiply together."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.design.expressions import Expression, called, parse, variable_name
from mcicjm.design.frames import Frame, Kind, Table, label, ordered_key, records, unseen_levels
from mcicjm.errors import DataError, ModelError, first_few, suggest

MOST_LEVELS = 200


class Factor:
    """An expression of the data: one or more numeric columns, or a category.

    ``memory`` is the part of the saved fit that holds its knots, centring and levels.
    """

    #: Set when its gaps are parameters of the model. It then counts as 1 in design arrays.
    latent = False

    def __init__(self, code: str) -> None:
        self.code, tree = code, parse(code)
        self.wrapper = called(tree) if called(tree) in ("C", "strata", "offset") else None
        self._options: dict[str, Any] = {}
        if self.wrapper:
            assert isinstance(tree, ast.Call)
            self._options = _wrapper_options(code, tree, self.wrapper)
            tree = tree.args[0]
        self.expression = Expression(code, tree)
        self.memory: dict[str, Any] = {}
        # Until it is located it depends on nothing, so other checks can go on if that fails.
        self.covariates: list[str] = []
        self.visit_only: list[str] = []
        self.paths: list[str] = []
        self.timed, self.per_case = False, True

    def declare_steps(self, table: Table) -> None:
        """A step function with ``before=`` changes at its first record, and may add a level."""
        for name, before in self.expression.before.items():
            kind, own = table.kind(name), variable_name(before)
            levels = table.kind(own).levels if own else ()
            if isinstance(before, ast.Constant) and isinstance(before.value, str):
                levels = (before.value,)
            known = {level.casefold(): level for level in kind.levels}
            for level in (x for x in levels if known.get(x.casefold(), x) != x):
                raise ModelError(
                    f"In {self.code!r}, spell {level!r} as {known[level.casefold()]!r}."
                )
            levels = tuple(dict.fromkeys([*levels, *kind.levels])) if kind.levels else ()
            per_visit = name in table.cohort.names("measurements")
            table.kinds[name] = kind._replace(per_visit=kind.per_visit or per_visit, levels=levels)

    def locate(self, time_name: str, kind: Callable[[str], Kind]) -> None:
        """Find out what it varies with."""
        variables, stepped = self.expression.variables, self.expression.stepped
        if time_name in stepped:
            raise ModelError(f"In the term {self.code!r}: step() takes a covariate, not the time.")
        plain = [name for name in variables if name != time_name]
        per_visit = [name for name in [*plain, *stepped] if kind(name).per_visit]
        self.visit_only = [name for name in plain if name in per_visit]
        self.paths = [name for name in stepped if name in per_visit]
        self.covariates = plain + [name for name in stepped if name not in per_visit]
        self.timed = time_name in variables or bool(self.paths)
        self.per_case = not self.timed and not self.visit_only

    def learn(self, frame: Frame) -> None:
        if "names" in self.memory:
            return
        if not len(frame):
            raise DataError(f"The term {self.code!r} has no rows to learn from. Give measurements.")
        values = self.raw(frame)
        if values.dtype == object or self.wrapper in ("C", "strata"):
            if self.expression.before and not self.visit_only:  # no visit need show that level
                table = frame.table
                at_entry = table.at(np.arange(len(table)), table.cohort.entry_time[table.subject])
                values = np.concatenate([self.raw(at_entry), values])
            self.memory["names"] = self._levels(values, frame.table)
            self.memory["category"] = True
        else:
            width = values.shape[1] if values.ndim > 1 else 0
            self.memory["names"] = [str(k) for k in range(width)] or [""]
            finite = values[np.isfinite(values)]
            self.memory["mean"] = float(finite.mean()) if len(finite) else 0.0

    def check_subjects(self, table: Table) -> None:
        """Refuse a baseline term that is undefined for a subject whose covariates are known."""
        if not (self.per_case and self.covariates):
            return
        frame = table.cases()
        values = self.expression.evaluate(frame, {})
        if values.dtype == float:
            known = ~np.any([pd.isna(frame.get(name)) for name in self.covariates], axis=0)
            finite = np.isfinite(values.reshape(len(frame), -1)).all(axis=1)
            if (known & ~finite).any():
                raise self.undefined(frame, known & ~finite)

    def _levels(self, values: np.ndarray, table: Table) -> list[str]:
        found = pd.unique(values[~pd.isna(values)].ravel())
        own = [*self.covariates, *self.paths]
        order = [level for name in own for level in table.kinds[name].levels]
        order = order if values.dtype == object else []
        levels = [label(v) for v in sorted(found, key=order.index if order else None)]
        if len(levels) > MOST_LEVELS:
            raise DataError(
                f"The term {self.code!r} has {len(levels)} levels, and at most {MOST_LEVELS} are "
                "allowed. Group them. Only if they are quantities, and not codes such as those of "
                "centres, use the column as numbers, without C()."
            )
        first = self._options.get("first", [])
        for level in set(first) - set(levels):
            raise ModelError(f"{self.code!r} has no level {level!r}. {suggest(level, levels)}")
        return list(dict.fromkeys([*first, *levels]))

    @property
    def names(self) -> Sequence[str]:
        """Its levels, or the suffixes of its columns."""
        return self.memory["names"]

    @property
    def is_category(self) -> bool:
        return "category" in self.memory

    def raw(self, frame: Frame, node: ast.expr | None = None) -> np.ndarray:
        return self.expression.evaluate(frame, self.memory.setdefault("transforms", {}), node)

    def codes(self, frame: Frame) -> np.ndarray:
        """Each row's position among the levels."""
        codes, found = pd.factorize(self.raw(frame))
        if unseen := [level for level in map(label, found) if level not in self.names]:
            if frame.table.time_name in self.expression.variables:
                raise ModelError(
                    f"{self.code} has no level for {first_few(unseen, 3)}. {self.for_all_times()}"
                )
            raise unseen_levels(self.code, unseen, self.names)
        if (codes < 0).any():
            raise self.undefined(frame, codes < 0)
        return np.array([self.names.index(label(value)) for value in found], int)[codes]

    def for_all_times(self) -> str:
        """The remedy for a category of the time itself."""
        time = ast.unparse(self.expression.tree) if variable_name(self.expression.tree) else "time"
        return (
            "Its levels are the times of the visits, and it has no value between them. For a free "
            f"shape write ns({time}, df=3), or for steps I({time} >= 1) + I({time} >= 2)."
        )

    def matrix(self, frame: Frame) -> np.ndarray:
        """Its columns, shaped (rows, names); a category has one indicator per level."""
        if self.is_category:
            return self.codes(frame)[:, None] == np.arange(len(self.names))
        return self.raw(frame).reshape(len(frame), len(self.names))

    def undefined(self, frame: Frame, rows: np.ndarray, remedy: str = "") -> DataError:
        if not remedy and self.expression.variables == [frame.table.time_name]:
            remedy = f"Shift the time, as in log({frame.table.time_name} + 1)."
        when = "" if frame.time is None else f" (first at time {frame.time[rows][0]:.6g})"
        return DataError(
            f"The term {self.code!r} is not a finite number for id "
            f"{frame.table.ids(frame.case[rows])}{when}: a logarithm needs values above 0, and a "
            "division a divisor other than 0. "
            + (remedy or "Correct the values or change the term.")
        )

    def breaks(self, table: Table, end: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The cases and times, up to each case's ``end``, at which it jumps or has a corner."""
        found: list[tuple[np.ndarray, np.ndarray]] = []
        for name in self.paths:
            case, time, values = records(table, name)
            changed = (values[1:] != values[:-1]) & (np.diff(case) == 0)
            found.append((case[1:][changed], time[1:][changed]))
            if name in self.expression.before:
                first = (np.diff(case, prepend=-1) != 0) & np.isfinite(time)
                found.append((case[first], time[first]))
        # Inner switches come first: an outer one can turn round at theirs, as in abs(time - 3) < 1.
        for switch in reversed([*self.expression.switches()]) if self.timed else ():
            if table.time_name in map(variable_name, ast.walk(switch)):
                found.append(self._zeros(switch, table, end, found))
        return found

    def _zeros(
        self, switch: ast.expr, table: Table, end: np.ndarray, known: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        def sign(case: np.ndarray, time: np.ndarray) -> np.ndarray:
            return np.sign(np.nan_to_num(self.raw(table.at(case, time), switch)))

        start = np.minimum(table.cohort.entry_time[table.subject], table.clock.start)
        even = (np.arange(len(table))[:, None], np.linspace(start, end, 33, axis=1))
        grid = np.unique(np.concatenate([ordered_key(*pair).ravel() for pair in [even, *known]]))
        case, time = grid.real.astype(int), grid.imag
        signs = sign(case, time)
        step = np.flatnonzero((np.diff(signs) != 0) & (np.diff(case) == 0))
        case, low, high = case[step], time[step], time[step + 1]
        for _ in range(52):
            middle = (low + high) / 2
            same = sign(case, middle) == signs[step]
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        return case, low


def _wrapper_options(code: str, call: ast.Call, wrapper: str) -> dict[str, Any]:
    extra = call.args[1:]
    if len(call.args) == 1 and not call.keywords:
        return {}
    if wrapper == "C" and len(extra) + len(call.keywords) == 1 and call.args:
        match [*extra, *call.keywords]:
            case [ast.Call(ast.Name("Treatment"), [level], [])]:
                levels = [level]
            case [ast.Call(ast.Name("Treatment"), [], [ast.keyword("reference", level)])]:
                levels = [level]
            case [ast.keyword("reference", level)]:
                levels = [level]
            case [ast.keyword("levels", ast.List(listed) | ast.Tuple(listed))]:
                levels = listed
            case _:
                levels = []
        with suppress(ValueError, TypeError, OverflowError):
            if levels:
                return {"first": [label(ast.literal_eval(level)) for level in levels]}
    more = ', and then one of Treatment("b"), reference="b" or levels=[...]' * (wrapper == "C")
    raise ModelError(f"In the term {code!r}: {wrapper}() takes one expression{more}.")
