"""Changes to a checked cohort that need no new checks, for simulating many from one plan."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mcicjm.data.cohort import Cohort
from mcicjm.data.watches import Watches, if_any_early


def with_rows(cohort: Cohort, table: str, rows: np.ndarray, subject: np.ndarray) -> Cohort:
    """These rows of the measurements or exams, given to these subjects in order of time."""
    records, name = cohort._records, "exams" if table == "exams" else "visits"
    taken = replace(getattr(records, name).take(rows), subject=subject)
    return cohort._of(replace(records, **{name: taken}))


def with_watches(cohort: Cohort, watches: Watches) -> Cohort:
    """The cohort with its events watched for up to these times."""
    return cohort._of(replace(cohort._records, watched=if_any_early(watches, cohort.exit_time)))


def with_results(cohort: Cohort, positive: np.ndarray) -> Cohort:
    """The cohort with these results of its exams."""
    exams = replace(cohort._records.exams, positive=positive)
    exams = exams.take(np.lexsort((positive, exams.time, exams.subject)))
    return cohort._of(replace(cohort._records, exams=exams))


def unquestioned(cohort: Cohort) -> Cohort:
    """The cohort with all its extreme values taken as real."""
    return cohort._of(replace(cohort._records, genuine=True))


def until_a_pause(cohort: Cohort, after: float) -> Cohort:
    """The cohort censored at the start of each subject's first pause that ends after a time."""
    pauses, end = cohort.pauses, cohort.exit_time.copy()
    if not (later := pauses.stop > after).any():
        return cohort
    np.minimum.at(end, pauses.subject[later], pauses.start[later])
    return cohort.until(end)
