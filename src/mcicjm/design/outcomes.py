"""Submodels with rows of readings: the markers, and the models of incomplete covariates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mcicjm.data import Readings
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import products
from mcicjm.design.frames import Frame, Table, starts_of
from mcicjm.design.predictors import Predictor, offset_part
from mcicjm.design.responses import Response
from mcicjm.errors import DataError
from mcicjm.spec import Family

type RowKind = Literal["exact", "beyond", "between", "gap"]


@dataclass(frozen=True)
class Outcome:
    """A family around one predictor, or around one for each category after the first."""

    name: str
    family: Family
    predictors: Sequence[Predictor]
    offsets: Sequence[Factor] = ()
    response: Response | None = None

    def rows(self, kind: RowKind, frame: Frame, lower: np.ndarray, upper: np.ndarray) -> Rows:
        """The arrays for readings of one kind, between these bounds, on the rows of ``frame``."""
        offsets = products([[offset_part(factor)] for factor in self.offsets], frame)
        columns = {
            name: frame.get(source) if isinstance(source, str) else np.full(len(frame), source)
            for name, source in self.family.columns().items()
        }
        return Rows(
            outcome=self,
            kind=kind,
            name=f"{self.name!r}_{kind}",
            frame=frame,
            starts=starts_of(frame.case, len(frame.table)),
            basis=self.predictors[0].basis_at(frame),
            lower=lower,
            upper=upper,
            offset=offsets.sum(axis=0),
            columns={name: np.asarray(values, float) for name, values in columns.items()},
        )

    def marker_rows(self, table: Table, readings: Readings) -> list[Rows]:
        """A marker's observed readings: always the exact ones, and any that lie beyond limits."""
        assert self.response is not None
        lower, upper = readings.lower, readings.upper
        bounded = np.isfinite(lower) & np.isfinite(upper)
        kinds: dict[RowKind, np.ndarray] = {
            "exact": lower == upper,
            "beyond": (lower < upper) & ~bounded,
            "between": (lower < upper) & bounded,
        }
        if (lower < upper).any() and type(self.family).log_tail is Family.log_tail:
            raise DataError(
                f"The marker {self.name!r} has readings beyond assay limits, for id "
                f"{table.ids(table.visit_case[lower < upper])}, which its family cannot model. "
                "Use Gaussian() or StudentT(), perhaps on a transformed scale."
            )
        groups = [
            self.rows(kind, table.slots(np.flatnonzero(chosen)), lower[chosen], upper[chosen])
            for kind, chosen in kinds.items()
            if chosen.any() or kind == "exact"
        ]
        exact = groups[0]
        if (wrong := ~self.family.valid(exact.lower, exact.columns)).any():
            raise self.response.invalid(self.family, exact.frame, wrong, exact.lower[wrong])
        return groups


@dataclass(frozen=True)
class Rows:
    """Readings of one kind, sorted by case. A "gap" is a covariate value to be imputed.

    All of an outcome's predictors have the same ``basis``, shaped (functions, rows).
    """

    outcome: Outcome
    kind: RowKind
    name: str
    frame: Frame
    starts: np.ndarray
    basis: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    offset: np.ndarray
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def slot(self) -> np.ndarray | None:
        return self.frame.slot

    @property
    def limit(self) -> np.ndarray:
        """The reading, or a finite bound of it."""
        return np.where(self.is_above, self.lower, self.upper)

    @property
    def is_above(self) -> np.ndarray:
        return np.isinf(self.upper)
