"""What a fit learnt about each subject: random effects and imputed covariates."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.design.frames import label
from mcicjm.errors import ModelError
from mcicjm.fits import design_of
from mcicjm.fits.format import EFFECTS, IMPUTED, SUBJECTS
from mcicjm.results.intervals import moments


def subject_draws(idata: xr.DataTree) -> xr.Dataset:
    """The draws per subject that match draws of the posterior, which may have been thinned."""
    if SUBJECTS not in idata.children:
        raise ModelError(
            "This fit holds nothing about its subjects: it was saved with subjects=False, or made "
            "by JointModel.at. Use the whole fit, or predict_marker, which needs only a cohort."
        )
    found, posterior = idata[SUBJECTS].to_dataset(), idata["posterior"]
    found = found.expand_dims([d for d in ("chain", "draw") if d not in found.dims])
    shared = {d: np.intersect1d(found[d], posterior[d]) for d in ("chain", "draw")}
    if not all(map(len, shared.values())):
        raise ModelError(
            "Draws per subject are kept only at every few draws, and none is left in this part of "
            "the fit. Use more of its draws."
        )
    whole = all(len(kept) == found.sizes[d] for d, kept in shared.items())
    return found if whole else found.sel(shared)


def flat(values: xr.DataArray) -> np.ndarray:
    """The values with the chains laid end to end on the first axis."""
    return np.concatenate(values.transpose("chain", "draw", ...).to_numpy())


def random_effects(idata: xr.DataTree, *, prob: float = 0.95) -> pd.DataFrame:
    """Each subject's random effects: its deviations from the fixed effects.

    Parameters
    ----------
    idata
        A fit that holds its subjects.
    prob
        The probability inside the equal-tailed interval.

    Returns
    -------
    pandas.DataFrame
        Indexed by (id, effect), with the columns mean, sd, lower and upper. For a column per
        effect, use ``["mean"].unstack()``. The draws are in ``idata["subject_draws"]``.
    """
    if not design_of(idata).effects:
        raise ModelError("The model has no random effects.")
    effects = subject_draws(idata)[EFFECTS].transpose(..., "subject", "effect")
    levels = [effects["subject"].to_numpy(), effects["effect"].to_numpy()]
    index = pd.MultiIndex.from_product(levels, names=["id", "effect"])
    return pd.DataFrame(moments(flat(effects).reshape(-1, len(index)), prob), index)


def imputed(idata: xr.DataTree, *, prob: float = 0.95) -> pd.DataFrame:
    """The posterior of each gap in a covariate that the fit modelled.

    Parameters
    ----------
    idata
        A fit with ``missing=``, that holds its subjects.
    prob
        The probability inside the equal-tailed interval.

    Returns
    -------
    pandas.DataFrame
        The columns covariate, id and time (empty for a baseline covariate). A missing number has
        one row, with mean, sd, lower and upper on the ``scale`` on which the formulas use it, such
        as ``log(chol)``. A missing category has a row per ``level``, with its ``probability``.
    """
    design = design_of(idata)
    if not design.incomplete:
        raise ModelError(
            'The fit modelled no covariate. JointModel(..., missing="model") does so for those '
            "that have gaps."
        )
    found, tables = subject_draws(idata), []
    for k, item in enumerate(design.incomplete):
        values, ids = flat(found[f"{IMPUTED}_{k}"]), found[f"gap_{k}_subject"].to_numpy()
        time = found[f"gap_{k}_time"].to_numpy() if item.per_visit else np.nan
        gaps = pd.DataFrame({"covariate": item.name, "id": ids, "time": time})
        if item.levels:
            shares = [(values == j).mean(axis=0) for j in range(len(item.levels))]
            table = gaps.take(np.arange(len(gaps)).repeat(len(shares))).assign(
                level=[label(level) for level in item.levels] * len(gaps),
                probability=np.transpose(shares).ravel(),
            )
        else:
            table = gaps.assign(scale=item.code, **moments(values, prob))
        tables.append(table)
    return pd.concat(tables, ignore_index=True)
