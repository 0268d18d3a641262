"""A few totals by which a fit, which holds no rows, can recognise the cohort that it was given."""

from __future__ import annotations

import json
import math

import numpy as np
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.data.tables import id_key
from mcicjm.design import Design
from mcicjm.design.spans import learn_clock
from mcicjm.errors import DataError, first_few
from mcicjm.fits.format import SUBJECTS, design_of, id_coordinate

TOTALS, FINGERPRINT = "mcicjm_totals", "fingerprint"


def cohort_totals(design: Design, cohort: Cohort) -> dict[str, float]:
    """Counts and sums over a conformed cohort. None of them depends on the order of its rows."""
    totals = {
        "the number of subjects": len(cohort),
        "the total follow-up": (cohort.exit_time - cohort.entry_time).sum(),
    }
    for name in design.hazards:
        totals[f"the number with the status {name!r}"] = np.sum(cohort.status == name)
        if name != design.model.hidden:
            watched = cohort.watched_until(name) - cohort.entry_time
            totals[f"the time at risk of {name!r}"] = watched.sum()
    if design.hidden_event is not None:
        totals["the sum of the exam times"] = (cohort.exam_time - design.clock.start).sum()
        totals["the number of positive exams"] = cohort.exam_positive.sum()
    for name, kind in design.kinds.items():
        if kind.levels:
            labels = design.table(cohort).values(name)
            totals[f"the count of {kind.typical!r} in {name!r}"] = np.sum(labels == kind.typical)
    for name, outcome in design.markers.items():
        readings = design.responses[name].read(outcome.family, design.table(cohort))
        bounds = np.r_[readings.lower, readings.upper]
        totals[f"the number of readings of {name!r}"] = readings.observed.sum()
        totals[f"the mean size of the readings of {name!r}"] = np.abs(
            bounds[np.isfinite(bounds)]
        ).sum() / max(np.isfinite(bounds).sum(), 1)
    return {name: float(total) for name, total in totals.items()}


def fingerprints(design: Design, cohort: Cohort) -> np.ndarray:
    """A number per subject that changes with its record. It is kept with the draws per subject."""
    found = np.cos(37 * (cohort.exit_time - design.clock.start) / design.clock.span)
    for name, outcome in design.markers.items():
        lower = design.responses[name].read(outcome.family, design.table(cohort)).lower
        values = np.cos(np.where(np.isfinite(lower), lower, np.pi / 2))
        found += np.bincount(cohort.visit_subject, values, len(cohort))
    return found


def stored_totals(idata: xr.DataTree) -> dict[str, float]:
    stored = json.loads(idata["posterior"].attrs.get(TOTALS, "{}"))
    return {name: float(total) for name, total in stored.items()}


def require_fitted(idata: xr.DataTree, cohort: Cohort) -> None:
    """Refuse a conformed cohort that is evidently not the one that was fitted."""
    design = design_of(idata)
    then, now = stored_totals(idata), cohort_totals(design, cohort)
    longest = float(cohort.exit_time.max(initial=0)) or 1.0
    pairs = {name: (now[name], then[name]) for name in now if name in then}
    if not math.isclose(longest, design.clock.end):  # as it is in a fit of format 1
        pairs["the end of follow-up"] = learn_clock(cohort).end, design.clock.end
    for name, kind in design.kinds.items():
        if not kind.levels and (values := cohort.variable(name)[1]).dtype == float:
            pairs[f"the mean of {name!r}"] = values.mean(), float(kind.typical)
    found = [
        f"{name} is {here:.8g}, and was {there:.8g}"
        for name, (here, there) in pairs.items()
        if not math.isclose(here, there, rel_tol=1e-7, abs_tol=1e-9)
    ]
    if SUBJECTS in idata.children and "subject" in idata[SUBJECTS].coords:
        fitted, given = idata[SUBJECTS]["subject"].to_numpy(), id_coordinate(cohort.ids)
        if odd := sorted(set(map(id_key, fitted)) ^ set(map(id_key, given)), key=str):
            found.insert(0, f"id {first_few(odd)} is in only one of them")
    if found:
        raise DataError(
            f"This is not the cohort that was fitted: {'; '.join(found[:3])}. Give that cohort, "
            "or score other subjects with held_out_score or accuracy."
        )
