"""A marker's readings on the scale of its formula's left side."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import Cohort, Readings
from mcicjm.data.audit import pile_findings
from mcicjm.design.expressions import variable_name
from mcicjm.design.factors import Factor
from mcicjm.design.frames import Frame, Table, label
from mcicjm.errors import DataError, ModelError, first_few, suggest
from mcicjm.log import logger
from mcicjm.spec import Family

_YES_NO = {"no": 0, "false": 0, "negative": 0, "absent": 0, "n": 0}
_YES_NO |= {"yes": 1, "true": 1, "positive": 1, "present": 1, "y": 1}


class Response:
    """The left side of a marker's formula."""

    def __init__(self, marker: str, factor: Factor) -> None:
        self.marker, self.factor = marker, factor
        self.variables = factor.expression.variables
        #: The column, if the left side is nothing more than that.
        self.column = variable_name(factor.expression.tree)
        #: Whether it is a condition, such as ``I(psa > 4)``.
        self.compares = any(isinstance(n, ast.Compare) for n in ast.walk(factor.expression.tree))
        if factor.wrapper or not self.variables or "ns" in factor.expression.functions:
            raise ModelError(
                f"The response {factor.code!r} must be a column or a transform of one."
            )

    def is_given(self, table: Table) -> bool:
        return not set(self.variables).isdisjoint(table.cohort.names("measurements"))

    def learn(self, family: Family, table: Table) -> Family:
        if family.labels() is None or not self.is_given(table):
            return family
        values = self._categories(table)
        if isinstance(values.dtype, pd.CategoricalDtype):
            source = table.cohort.measurements[self.column]  # type: ignore[index]
            ordered = getattr(source.dtype, "ordered", False)
            return family.learn(values.cat.categories.tolist(), ordered)
        found = np.unique(values.dropna())
        if len(found) > 50:
            raise DataError(
                f"The marker {self.marker!r} has {len(found)} distinct values, too many for "
                "categories. Group them, or choose a continuous family."
            )
        return family.learn(found.tolist(), ordered=True)

    def read(self, family: Family, table: Table) -> Readings:
        """The bounds of each slot's reading."""
        if not self.is_given(table):
            if len(table.cohort.visit_time):
                name = self.variables[0]
                raise DataError(
                    f"The marker {self.marker!r} needs the column {name!r} in measurements, if "
                    f"only an empty one. {suggest(name, table.cohort.names('measurements'))}"
                )
            return Readings(np.zeros(0), np.zeros(0))
        if (labels := family.labels()) is not None:
            values = self._positions(labels, family, table)
            return Readings(values, values)
        if self.compares:
            values = self._categories(table).to_numpy(float)
            return Readings(values, values)
        return self._transformed(table)

    def warn_of_piles(self, family: Family, cohort: Cohort) -> None:
        """Say so if a family that could model assay limits is given what look like substitutes."""
        if type(family).log_tail is not Family.log_tail and not self.compares:
            for name in set(self.variables) & set(cohort.names("measurements")):
                for found in pile_findings(cohort, name, cohort.readings(name)):
                    logger.warning(f"{found.finding} {found.advice}")

    def _categories(self, table: Table) -> pd.Series:
        if self.column is not None:
            return table.cohort.column("measurements", self.column).iloc[table.visit]
        for name in set(self.variables) & set(table.cohort.names("measurements")):
            table.kinds[name] = table.kind(name)._replace(per_visit=True)
        return pd.Series(self.factor.raw(table.slots()))

    def _positions(self, labels: Sequence[Any], family: Family, table: Table) -> np.ndarray:
        known = {label(value).casefold(): k for k, value in enumerate(labels)}
        known |= _YES_NO if list(known) == ["0", "1"] else {}
        codes, found = pd.factorize(self._categories(table))
        positions = np.array([known.get(label(v).casefold(), -1) for v in found] + [np.nan])[codes]
        if (wrong := positions < 0).any():
            raise self.invalid(family, table.slots(), wrong, np.asarray(found)[codes[wrong]])
        return positions

    def invalid(self, family: Family, frame: Frame, rows: np.ndarray, values: Any) -> DataError:
        return DataError(
            f"A reading of {self.factor.code!r} in measurements must be {family.requirement} for "
            f"{type(family).__name__}, but id {frame.table.ids(frame.case[rows])} has "
            f"{first_few(values)}. Correct the values, or choose another family."
        )

    def _transformed(self, table: Table) -> Readings:
        columns = [name for name in self.variables if name in table.cohort.names("measurements")]
        raw = {name: table.cohort.readings(name) for name in columns}
        limited = [name for name in columns if raw[name].censored.any()] or columns[:1]
        if len(limited) > 1:
            raise DataError(f"In {self.factor.code!r}, only one column may have assay limits.")
        lower, upper = (
            bound[table.visit] for bound in (raw[limited[0]].lower, raw[limited[0]].upper)
        )
        frame, given = table.slots(), {name: raw[name].lower[table.visit] for name in columns}
        observed = ~np.isnan(list(given.values())).any(axis=0)

        def transform(values: np.ndarray) -> np.ndarray:
            return self.factor.raw(frame.replace(given=given | {limited[0]: values}))

        finite = np.where(np.isfinite(upper), upper, lower)
        low = high = transform(finite)
        if (censored := lower < upper).any():
            # A falling transform turns "below" into "above".
            sign = np.sign(transform(finite + 1e-6 * np.abs(finite) + 1e-300) - low)
            sign = np.where(sign == 0, np.sign(transform(finite + 1e-6) - low), sign)
            with np.errstate(invalid="ignore"):
                ends = [np.where(np.isinf(b), b * sign, transform(b)) for b in (lower, upper)]
            low = np.where(censored, np.minimum(*ends), low)
            high = np.where(censored, np.maximum(*ends), high)
        usable = np.isfinite(low) | np.isfinite(high)
        if (wrong := observed & ~(usable & ((low < high) == censored))).any():
            remedy = (
                "If a 0 stands for a reading below the assay's limit, state that limit, as in "
                f'Cohort(..., limits={{"{limited[0]}": {{"lower": 0.05}}}}). If it stands for no '
                "reading, make it NaN. If it is a true 0, use another transform, such as sqrt() or "
                "log1p(), or a family for counts."
            )
            raise self.factor.undefined(frame, wrong, remedy * bool((finite[wrong] == 0).any()))
        return Readings(np.where(observed, low, np.nan), np.where(observed, high, np.nan))
