"""What a recalibrated fit remembers of its local cohort, so that it can be checked on it.

Each of its draws is a mode, which differs with the original's draw, plus a deviation. The group
``recalibration_modes`` holds the modes in the form of a posterior, and the cohort's totals.
"""

from __future__ import annotations

import json
import math

import numpy as np
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.fits import design_of, make_fit
from mcicjm.fits.format import groups_of
from mcicjm.fits.totals import TOTALS, cohort_totals, without_sums

MODES = "recalibration_modes"


def modes_group(design: Design, modes: np.ndarray, cohort: Cohort) -> xr.Dataset:
    """The group, from modes shaped (chains, draws, layout) and the conformed cohort."""
    group = make_fit(design, modes)["posterior"].to_dataset().drop_attrs()
    return group.assign_attrs({TOTALS: json.dumps(without_sums(cohort_totals(design, cohort)))})


def modes_of(idata: xr.DataTree) -> xr.DataTree:
    """The modes as a fit of their own, draw for draw with whatever is left of the posterior."""
    posterior, modes = (groups_of(idata)[name] for name in ("posterior", MODES))
    modes = modes.reindex_like(posterior[["chain", "draw"]])
    return xr.DataTree.from_dict({"posterior": modes.assign_attrs(posterior.attrs)})


def was_recalibrated_on(idata: xr.DataTree, cohort: Cohort) -> bool:
    """Whether a conformed cohort is the one that gave the fit its latest changes."""
    if MODES not in idata.children:
        return False
    then, now = json.loads(idata[MODES].attrs[TOTALS]), cohort_totals(design_of(idata), cohort)
    return all(math.isclose(now[name], then[name], rel_tol=1e-7) for name in now.keys() & then)
