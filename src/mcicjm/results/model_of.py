"""The model that a fit carries, and the columns that a cohort needs to meet it."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import CENSORED
from mcicjm.design import Design
from mcicjm.design.entry import step_covariates
from mcicjm.design.expressions import variable_name
from mcicjm.design.extrapolation import before_start
from mcicjm.design.frames import label
from mcicjm.fits import design_of
from mcicjm.model import JointModel
from mcicjm.results.profiles import family_columns, variables_of
from mcicjm.spec import By, Description

_FIELDS = ["table", "column", "kind", "levels", "unit", "low", "median", "high", "note"]


def model_of(idata: xr.DataTree) -> JointModel:
    """The model of a fit, to read, change or fit again, and what it needs of a cohort.

    Parameters
    ----------
    idata
        A fit. It need not hold its subjects.

    Returns
    -------
    JointModel
        Equal to the one that was fitted. It also has the attribute ``columns``, a table indexed by
        (table, column) with each one's ``kind``, ``levels`` and time ``unit``. For a number,
        ``low``, ``median`` and ``high`` are its rounded 5th, 50th and 95th percentiles in the fit.
    """
    design = design_of(idata)
    options = {f.name: getattr(design.model, f.name) for f in dataclasses.fields(Description)}
    model = JointModel(**options)
    object.__setattr__(model, "columns", _columns(design))
    return model


def _columns(design: Design) -> pd.DataFrame:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    model, clock, time = design.model, design.clock, design.time_name

    def add(table: str, column: str, kind: str, levels: Any = (), note: str = "") -> None:
        ends = design.ranges.get(column, [np.nan] * 3) if kind == "number" else [np.nan] * 3
        unit = (design.unit or "not stated") if kind == "time" else ""
        values = [table, column, kind, tuple(map(label, levels)), unit, *ends, note]
        rows.setdefault((table, column), dict(zip(_FIELDS, values, strict=True)))

    def begin(table: str, note: str = "") -> None:
        add(table, design.id_name, "id")
        add(table, time, "time", note=note)

    begin("subjects", f"end of follow-up; the fit covers {clock.start:.3g} to {clock.end:.3g}")
    if before_start(design, 0.0):
        add("subjects", "entry_time", "time", note="name it with Cohort(entry_time=)")
    if statuses := [*model.events, *model.endpoints]:
        add("subjects", "status", "category", [CENSORED, *statuses], "not needed to predict")
    stepped, modelled = step_covariates(design), {item.name for item in design.incomplete}
    if design.markers or stepped:
        begin("measurements")
    for marker, response in design.responses.items():
        labels = design.markers[marker].family.labels() if response.column else None
        for name in response.variables:
            if name not in design.kinds or design.kinds[name].per_visit:
                kind = "category" if labels else "number"
                note = f"marker {marker}, as {response.factor.code}"
                add("measurements", name, kind, labels or (), note)
    coded = {variable_name(f.expression.tree): f.names for f in design.factors() if f.is_category}
    extra = [name for marker in design.markers for name in family_columns(design, marker)]
    for name in [*variables_of(design.factors()), *extra, *design.kinds]:
        known = design.kinds.get(name)
        levels = (known.levels if known else ()) or coded.get(name, ())
        notes = ["known from entry on"] * (name in stepped) + ["may have gaps"] * (name in modelled)
        table = "subjects" if known and not known.per_visit else "measurements"
        add(table, name, "category" if levels else "number", levels, "; ".join(notes))
    if event := design.hidden_event:
        begin("exams")
        add("exams", "positive", "yes or no", note=f"whether it found {model.hidden}")
        for option in ("sensitivity", "specificity"):
            if isinstance(by := getattr(event, option), By):
                add("exams", by.column, "category", by.values, f"sets the {option}")
    order = ["subjects", "measurements", "exams"]
    listed = sorted(rows.values(), key=lambda row: order.index(row["table"]))
    return pd.DataFrame(listed).set_index(["table", "column"])
