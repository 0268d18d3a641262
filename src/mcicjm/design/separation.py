"""Groups of subjects without a single event, whose hazard ratio the data bound on one side only."""

from __future__ import annotations

import warnings

import numpy as np

from mcicjm.design.arrays import Arrays
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import Part, products
from mcicjm.errors import DataWarning, first_few


def warn_of_separation(arrays: Arrays) -> None:
    design, table = arrays.design, arrays.table
    cohort, cases = table.cohort, table.cases()
    for name, hazard in design.hazards.items():
        had = arrays.happened(name) > 0
        if name == design.model.hidden:
            had = np.isin(table.subject, cohort.exam_subject[cohort.exam_positive])
        groups: dict[str, np.ndarray] = {}
        for column in hazard.columns:
            parts = column.case_parts
            if len(parts) < len(column.parts) or (name, column.name) in design.model.priors:
                continue
            (values,) = products([parts], cases, fill=True)
            if len(distinct := np.unique(values)) == 2:
                groups |= {f"{column.name} = {value:g}": values == value for value in distinct}
            factor: Factor = parts[0].factor
            if len(parts) == 1 and factor.is_category:
                (reference,) = products([[Part(factor, 0)]], cases)
                groups[f"{factor.code} = {factor.names[0]}"] = reference > 0
        if empty := [label for label, members in groups.items() if not had[members].any()]:
            warnings.warn(
                f"No subject with {first_few(empty)} has the event {name!r}. The size of that "
                "hazard ratio, and one end of its interval, come from the prior and not from the "
                "data. Merge the group with another, or give the term a prior of your own.",
                DataWarning,
                stacklevel=4,
            )
