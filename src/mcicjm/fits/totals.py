"""A few totals by which a fit, which holds no rows, can recognise the cohort that it was given."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.data.tables import id_key
from mcicjm.design import Design
from mcicjm.design.spans import learn_clock
from mcicjm.errors import DataError, first_few
from mcicjm.fits.fingerprints import FINGERPRINT, TOLERANCE, fingerprints
from mcicjm.fits.format import SUBJECTS, attributes_of, design_of, id_coordinate
from mcicjm.fits.format import TOTALS as TOTALS

CHECKSUM = "the checksum of the records"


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
    totals[CHECKSUM] = fingerprints(design, cohort).sum()
    return {name: float(total) for name, total in totals.items()}


def without_sums(totals: Mapping[str, float]) -> dict[str, float]:
    """The counts and the checksum. The difference of two sums could be one subject's value."""
    return {n: total for n, total in totals.items() if n.startswith("the number") or n == CHECKSUM}


def stored_totals(idata: xr.DataTree) -> dict[str, float]:
    stored = json.loads(attributes_of(idata).get(TOTALS, "{}"))
    return {name: float(total) for name, total in stored.items()}


def id_keys(ids: np.ndarray | pd.Index) -> pd.Index:
    return pd.Index([id_key(id) for id in ids.tolist()], dtype=object)


def positions_in(idata: xr.DataTree, cohort: Cohort) -> np.ndarray:
    """Where each of a cohort's ids first stands among the fit's subjects, or else -1."""
    fitted = id_keys(np.atleast_1d(idata[SUBJECTS]["subject"]))
    first = np.flatnonzero(~fitted.duplicated())
    return np.r_[first, -1][fitted[first].get_indexer(id_keys(cohort.ids))]


def other_records(idata: xr.DataTree, cohort: Cohort) -> np.ndarray:
    """Which subjects of a conformed cohort are known not to be the fitted ones with their ids."""
    if FINGERPRINT not in idata[SUBJECTS].coords:
        return np.zeros(len(cohort), bool)
    stored = np.atleast_1d(idata[SUBJECTS][FINGERPRINT])[positions_in(idata, cohort)]
    return ~(np.abs(fingerprints(design_of(idata), cohort) - stored) <= TOLERANCE)


def require_fitted(idata: xr.DataTree, cohort: Cohort) -> None:
    """Refuse a conformed cohort that is evidently not the one that was fitted."""
    design = design_of(idata)
    then, now = stored_totals(idata), cohort_totals(design, cohort)
    longest = float(cohort.exit_time.max(initial=0)) or 1.0
    pairs = {name: (now[name], then[name]) for name in now if name in then and name != CHECKSUM}
    if not math.isclose(longest, design.clock.end):  # as it is in a fit of format 1
        end = learn_clock(cohort).end
        pairs[f"the longest follow-up{', rounded up,' * (end != longest)}"] = end, design.clock.end
    for name, kind in design.kinds.items():
        if not kind.levels and (values := cohort.variable(name)[1]).dtype == float:
            pairs[f"the mean of {name!r}"] = values.mean(), float(kind.typical)
    found = [
        f"{name} is {here:.8g}, and was {there:.8g}"
        for name, (here, there) in pairs.items()
        if not math.isclose(here, there, rel_tol=1e-7, abs_tol=1e-9)
    ]
    if SUBJECTS in idata.children and "subject" in idata[SUBJECTS].coords:
        fitted, given = np.atleast_1d(idata[SUBJECTS]["subject"]), id_coordinate(cohort.ids)
        if odd := sorted(set(map(id_key, fitted)) ^ set(map(id_key, given)), key=str):
            found.insert(0, f"id {first_few(odd)} is in only one of them")
        elif not found and (other := other_records(idata, cohort)).any():
            found.append(f"the record of id {first_few(cohort.ids[other])} differs")
    if not found and abs(now[CHECKSUM] - then.get(CHECKSUM, now[CHECKSUM])) > (
        TOLERANCE * len(cohort) ** 0.5
    ):
        found.append("a reading, a covariate or an outcome differs")
    if found:
        raise DataError(
            f"This is not the cohort that was fitted: {'; '.join(found[:3])}. Give that cohort, "
            "or score other subjects with held_out_score or accuracy."
        )


def check_by_totals(idata: xr.DataTree, cohort: Cohort) -> None:
    """An older fit has no fingerprints, so it can only tell whether a whole cohort is its own."""
    older = SUBJECTS in idata.children and FINGERPRINT not in idata[SUBJECTS].coords
    if older and cohort.ids.nunique() == stored_totals(idata).get("the number of subjects"):
        require_fitted(idata, cohort)
