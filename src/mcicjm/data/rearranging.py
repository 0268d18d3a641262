"""Changes to a checked cohort that need no new checks, for simulating many from one plan."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mcicjm.data.cohort import Cohort


def with_rows(cohort: Cohort, table: str, rows: np.ndarray, subject: np.ndarray) -> Cohort:
    """These rows of the measurements or exams, given to these subjects in order of time."""
    records, name = cohort._records, "exams" if table == "exams" else "visits"
    taken = replace(getattr(records, name).take(rows), subject=subject)
    return cohort._of(replace(records, **{name: taken}))


def with_results(cohort: Cohort, positive: np.ndarray) -> Cohort:
    """The cohort with these results of its exams."""
    exams = replace(cohort._records.exams, positive=positive)
    exams = exams.take(np.lexsort((positive, exams.time, exams.subject)))
    return cohort._of(replace(cohort._records, exams=exams))
