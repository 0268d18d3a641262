"""What to do about a covariate that is known at visits, when a hazard needs it between them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.times import DAYS_IN
from mcicjm.design.missing import quoted
from mcicjm.errors import ModelError, Problems

if TYPE_CHECKING:
    from mcicjm.design.model import Design

_YEARS = [days / DAYS_IN["years"] for days in DAYS_IN.values()]  # in each unit of time
_RATES = np.divide.outer(_YEARS, _YEARS)  # of a clock in any unit, against the time in any
_AGE = re.compile(r"(?<![a-z])age(?![a-z])", re.I)


def remedy(cohort: Cohort, name: str) -> str:
    """It depends on how the covariate behaves."""
    rows = _rows(cohort, name)
    by_subject = rows.groupby("subject")["value"]
    if by_subject.nunique().max() == 1 and by_subject.size().max() > 1:
        return (
            "It never changes within a subject, so if it is a baseline covariate, move it to "
            f"subjects, as with measurements.groupby({cohort.id_name!r})[{name!r}].first(). If its "
            f"first record marks a change, write step({quoted(name)}, before=...)."
        )
    return _in_time(cohort, name, rows, rough=True) or (
        f"If it is set from outside, like a dose, write step({quoted(name)}) wherever it is used, "
        "to carry each value forward. If it is measured on the subject, make it a Marker and link "
        "to that by its name, with value()."
    )


def refuse_steps_of_time(design: Design, cohort: Cohort) -> None:
    """Refuse ``step()`` of what runs with the clock, as age does: it would stop at each visit."""
    problems = Problems()
    for name in dict.fromkeys(name for factor in design.factors() for name in factor.paths):
        if advice := _in_time(cohort, name, _rows(cohort, name), rough=False):
            problems.add(
                f"step({name}) would stand still between visits and after the last. {advice}",
                ModelError,
            )
    problems.raise_any()


def _rows(cohort: Cohort, name: str) -> pd.DataFrame:
    table, values = cohort.variable(name, per_visit=True)
    values = values.iloc[cohort.visit_subject] if table == "subjects" else values
    rows = {"subject": cohort.visit_subject, "time": cohort.visit_time, "value": values.array}
    return pd.DataFrame(rows).dropna()


def _in_time(cohort: Cohort, name: str, rows: pd.DataFrame, rough: bool) -> str | None:
    """How to write the covariate as a function of the time, if it is one."""
    if rows["value"].dtype != float or rows["time"].nunique() < 4 or rows["value"].nunique() < 4:
        return None
    time = quoted(cohort.time_name)
    within = rows[["time", "value"]] - rows.groupby("subject")[["time", "value"]].transform("mean")
    (spread, shared), (_, own) = within.T.to_numpy() @ within.to_numpy()
    # An age is often rounded to whole years.
    is_age = bool(_AGE.search(name))
    if (
        len(rows) > rows["subject"].nunique() + 3
        and shared**2 > (0.7 if is_age else 0.9999) * spread * own
    ):
        slope = shared / spread
        slope = next((x for x in _YEARS if is_age and abs(slope - x) < 0.2 * x), slope)
        # A dose that is raised by so much a week is a real step, and need not go on rising.
        if not (rough or is_age or np.isclose(abs(slope), _RATES, 0.02, 0).any()):
            return None
        rise = time if np.isclose(slope, 1, 1e-3) else f"{slope:.6g} * {time}"
        return (
            f"It runs with the clock, so give subjects a column start_value with its value at time "
            f"0, which is {quoted(name)} - {rise}, and write I(start_value + {rise}) wherever it "
            "is used."
        )
    by_time = rows.groupby("time")["value"]
    if (
        rough
        and by_time.nunique().max() == 1
        and (by_time.size().max() > 1 or _is_monotone(by_time))
    ):
        return (
            f"It is a function of the time, so write it as one, such as I({time}**2), "
            f"I({time} > 2) or ns({time}, df=3)."
        )
    return None


def _is_monotone(by_time: pd.api.typing.SeriesGroupBy) -> bool:
    values = by_time.first()
    return len(values) >= 20 and (values.is_monotonic_increasing or values.is_monotonic_decreasing)
