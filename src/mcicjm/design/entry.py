"""From when another cohort's subjects are at risk, on the clock of a fit.

A cohort with no entry column enters at time 0. If the clock is age or the calendar, that is birth
or the year 0, of which the fit knows nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mcicjm.data import Cohort
from mcicjm.data.additions import with_entry
from mcicjm.design.extrapolation import before_start, warn_before_follow_up
from mcicjm.errors import DataError

if TYPE_CHECKING:
    from mcicjm.design.model import Design


def lacks_entry(design: Design, cohort: Cohort) -> bool:
    """Whether the cohort states no entry, although the fit starts materially after time 0."""
    return cohort.roles.entry is None and bool(before_start(design, 0.0))


def step_covariates(design: Design) -> list[str]:
    """The covariates in ``step()`` terms that change between visits."""
    names = dict.fromkeys(name for factor in design.factors() for name in factor.paths)
    return [name for name in names if design.kinds[name].per_visit]


def steps_from_entry(design: Design) -> list[str]:
    """Those of them that need a record at entry, because some term states no ``before=``."""
    names = {name for f in design.factors() for name in f.paths if name not in f.expression.before}
    return [name for name in step_covariates(design) if name in names]


def protocol_origin(design: Design, cohort: Cohort) -> np.ndarray:
    """From when each subject's routine exams count: its entry.

    A fit of format 1, which is known by keeping no range of its readings, counts them from 0.
    """
    return cohort.entry_time * (design.format > 1)


def assume_entry(design: Design, cohort: Cohort) -> Cohort:
    """A cohort in the fit's unit that, if it lacks an entry, enters at the fit's start.

    A subject enters later if its ``step()`` covariates are first recorded later, and earlier if
    its record is over by then.
    """
    if not lacks_entry(design, cohort):
        return cohort
    entry = np.full(len(cohort), design.clock.start)
    for name in set(steps_from_entry(design)) & {*cohort.names("measurements")}:
        rows = np.flatnonzero(cohort.column("measurements", name).notna())
        subjects, first = np.unique(cohort.visit_subject[rows], return_index=True)
        entry[subjects] = np.maximum(entry[subjects], cohort.visit_time[rows[first]])
    return with_entry(cohort, np.minimum(entry, cohort.exit_time))


def settle_entry(design: Design, cohort: Cohort) -> Cohort:
    """A cohort in the fit's unit with the entry that the fit is to take, which is checked.

    A subject's future does not depend on when it entered, so long as it would have been seen to
    have any event before. A hidden event would not: its chance builds up from entry.
    """
    if (hidden := design.model.hidden) and lacks_entry(design, cohort):
        raise DataError(
            f"The cohort states no entry, but follow-up in the fit starts at time "
            f"{design.clock.start:g}, not 0. The chance that {hidden!r} has happened unseen builds "
            "up from entry, so that cannot be guessed. Add a column to subjects with the time at "
            "which each one entered follow-up, in the same sense as in the fit, and name it with "
            "Cohort(..., entry_time=), or entry= in Cohort.from_dates."
        )
    cohort = assume_entry(design, cohort)
    warn_before_follow_up(design, cohort.entry_time, "Entry at time")
    return cohort
