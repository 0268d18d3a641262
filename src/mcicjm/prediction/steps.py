"""What a ``step()`` covariate does after the landmark: stay as it is, or follow the record."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.additions import with_later_visits
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.design.entry import step_covariates
from mcicjm.design.extrapolation import warn
from mcicjm.errors import DataWarning, ModelError, first_few, suggest

type Steps = Literal["hold", "recorded"] | None
STEPS = ("hold", "recorded")


def look_ahead(
    design: Design, known: Cohort, whole: Cohort, free: np.ndarray, steps: Any
) -> tuple[Cohort, dict[str, np.ndarray]]:
    """The cohort to predict from, and when each covariate that is held unasked first changes.

    ``known`` is ``whole`` cut at the landmarks, in the fit's unit. ``free`` marks the subjects who
    had no event by then.
    """
    if steps is not None and not (isinstance(steps, str) and steps in STEPS):
        raise ModelError(f"There is no option steps={steps!r}. {suggest(steps, STEPS)}")
    whole = design.gather(whole)
    names = [name for name in _planned(design) if name in whole.names("measurements")]
    if steps == "hold" or not names:
        return known, {}
    whole = whole.in_unit(known.unit) if known.unit else whole
    landmark = known.exit_time[whole.visit_subject]
    later = (snap(whole.visit_time, landmark) > landmark) & free[whole.visit_subject]
    if steps is None:
        return known, {name: _first_change(whole, name, later) for name in names}
    if modelled := [item.name for item in design.incomplete if item.name in names]:
        raise ModelError(
            f"The fit models the gaps in {first_few(modelled)}, so later values would be evidence "
            'as well as a plan. Use steps="hold", or fit with a copy of the column in step().'
        )
    return with_later_visits(known, whole, later, names), {}


def _planned(design: Design) -> list[str]:
    """The covariates that can follow a plan: not those whose values would make a later reading."""
    names = step_covariates(design)
    known = {*names, *(name for name, kind in design.kinds.items() if not kind.per_visit)}
    readings = [r.variables for r in design.responses.values() if known.issuperset(r.variables)]
    return [name for name in names if not any(name in variables for variables in readings)]


def _first_change(cohort: Cohort, name: str, later: np.ndarray) -> np.ndarray:
    """By subject, the first of the later visits that changes the value, or else infinity."""
    values = cohort.column("measurements", name)
    rows = np.flatnonzero(values.notna())
    subject, codes = cohort.visit_subject[rows], pd.factorize(values)[0][rows]
    differs = (np.diff(subject, prepend=-1) != 0) | (np.diff(codes, prepend=-1) != 0)
    changes = rows[differs & later[rows]]
    first = np.full(len(cohort), np.inf)
    np.minimum.at(first, cohort.visit_subject[changes], cohort.visit_time[changes])
    return first


def warn_of_held(name: str, ids: pd.Index) -> None:
    warn(
        f"step({name}) is held at its value at the landmark, although the record of id "
        f'{first_few(ids)} changes it afterwards. Give steps="recorded" to follow those values as '
        'a plan, or steps="hold" to use only what was known then.',
        DataWarning,
    )
