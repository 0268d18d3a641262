"""What so few subjects have that a fit would give them away: their label, or their value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mcicjm.design.factors import Factor
from mcicjm.design.frames import Frame, Table, label
from mcicjm.errors import first_few
from mcicjm.spec.blurring import FEW, FEWEST

if TYPE_CHECKING:
    from mcicjm.design.model import Design


def find_rarities(
    design: Design, table: Table, rows: Mapping[Factor, Frame], observed: Mapping[str, np.ndarray]
) -> list[str]:
    """A phrase for each. ``rows`` are those that each factor learnt from."""
    if len(table) < FEWEST:
        return ["a record in the fit"]
    found: list[str] = []
    for name, kind in table.kinds.items():
        subject = table.visit_case if kind.per_visit else table.subject
        found += _rare(name, table.values(name), subject, bool(kind.levels))
    for factor, frame in rows.items():
        values, own = factor.raw(frame), [*factor.covariates, *factor.paths]
        # Labels are a column's own, and have been counted.
        if own and values.dtype != object and values.ndim == 1:
            found += _rare(factor.code, values, frame.case, factor.is_category)
    for marker, read in observed.items():
        subject, family = table.visit_case[read], design.learnt_family(marker)
        if 0 < len(np.unique(subject)) < FEWEST:
            found.append(f"a reading of {marker!r}")
        elif len(subject):
            readings = design.responses[marker].read(family, table)
            values = np.where(np.isfinite(readings.lower), readings.lower, readings.upper)[read]
            learnt = family != design.model.markers[marker].family
            labels: Any = family.labels()
            values = np.array(labels, object)[values.astype(int)] if learnt and labels else values
            found += _rare(marker, values, subject, values.dtype == object)
    return list(dict.fromkeys(found))


def _rare(name: str, values: np.ndarray, subject: np.ndarray, is_category: bool) -> Iterator[str]:
    """A number's mean and SD give away the few subjects who do not have its usual value."""
    pairs = pd.DataFrame({"value": values, "subject": subject}).dropna().drop_duplicates()
    counts = pairs["value"].value_counts(sort=False)
    if is_category:
        if rare := [label(level) for level in counts.index[counts < FEW]]:
            yield f"the level {first_few(rare, 10)} of {name!r}"
    elif 0 < pairs["subject"].nunique() < FEWEST:
        yield f"a value of {name!r}"
    elif len(counts) > 1:
        others = pairs["subject"][pairs["value"] != counts.idxmax()]
        if counts.max() > 1 and others.nunique() < FEW:
            yield f"a value of {name!r} other than the usual one"
