"""A cohort's arrays with some cases repeated, so that each copy can have its own random effects."""

from __future__ import annotations

import dataclasses

import numpy as np

from mcicjm.design.arrays import Arrays, make_timeline
from mcicjm.design.frames import starts_of
from mcicjm.design.missing import Gaps, members, take_cases
from mcicjm.design.outcomes import Rows


def copy_cases(arrays: Arrays, source: np.ndarray) -> Arrays:
    """The arrays of the cases ``source``, which is sorted. Copies share their gaps' noise."""
    table, slots = take_cases(arrays.table, source)
    old_first, new_first = (starts_of(t.visit_case, len(t)) for t in (arrays.table, table))

    def copy_rows(rows: Rows) -> tuple[Rows, np.ndarray]:
        case, taken = members(rows.starts, source)
        frame = table.cases().replace(case=case)
        if rows.slot is not None:
            frame = table.slots(rows.slot[taken] - old_first[source[case]] + new_first[case])
        return rows.outcome.rows(rows.kind, frame, rows.lower[taken], rows.upper[taken]), taken

    def copy_gaps(gaps: Gaps) -> Gaps:
        rows, taken = copy_rows(gaps.rows)
        origin, places = (source, rows.frame.case) if rows.slot is None else (slots, rows.slot)
        return dataclasses.replace(
            gaps, known=gaps.known[origin], rows=rows, places=places, noise=gaps.noise[taken]
        )

    return Arrays(
        design=arrays.design,
        table=table,
        covariates=arrays.covariates[:, source],
        rows=[copy_rows(rows)[0] for rows in arrays.rows],
        gaps=[copy_gaps(gaps) for gaps in arrays.gaps],
        timeline=make_timeline(arrays.design, table, arrays.timeline.splits[source], order=7),
    )
