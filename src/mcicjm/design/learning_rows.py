"""The rows whose values set a factor's knots, centring and levels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from mcicjm.design.factors import Factor
from mcicjm.design.frames import Frame, Table

if TYPE_CHECKING:
    from mcicjm.design.model import Design


def learning_rows(
    design: Design, factor: Factor, scope: str, table: Table, observed: Mapping[str, np.ndarray]
) -> Frame:
    """``scope`` is the submodel that it is in, and ``observed`` marks each marker's visits."""
    if factor.per_case:
        return table.cases()
    # A gap may be filled with any level, even one seen only where the marker is not.
    gappy = {item.name for item in design.incomplete if item.levels} & {*factor.visit_only}
    if scope in observed and observed[scope].any() and not gappy:
        return table.slots(np.flatnonzero(observed[scope]))
    if factor.visit_only or factor.paths or (scope not in design.model.events and len(table.visit)):
        return table.slots()
    cases = np.flatnonzero(table.cohort.status == scope)
    cases = cases if len(cases) else np.arange(len(table))
    return table.at(cases, table.cohort.exit_time[cases])
