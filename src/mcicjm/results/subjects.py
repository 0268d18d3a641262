"""What a fit learnt about each subject: random effects and imputed covariates."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.design.frames import label
from mcicjm.errors import ModelError
from mcicjm.fits import design_of, parameter_draws
from mcicjm.fits.format import EFFECTS, IMPUTED, SUBJECTS, groups_of, stamped
from mcicjm.fits.stamps import DRAW_ID, DRAWN, pair
from mcicjm.results.draws import spread_evenly
from mcicjm.results.intervals import moments


class JointDraws:
    """The draws per subject that go with a posterior, which may have been thinned or joined.

    Attributes
    ----------
    group
        The fit's group of draws per subject.
    vectors
        The parameters at each of at most ``draws`` of them, shaped (draws, layout).
    """

    def __init__(self, idata: xr.DataTree, draws: int | None = None) -> None:
        vectors, groups = parameter_draws(idata), groups_of(idata)
        if SUBJECTS not in groups:
            raise ModelError(
                "This fit holds nothing about its subjects: it was saved with subjects=False, made "
                "by JointModel.at, or cut down to its posterior, as by az.thin. Use the whole fit, "
                "which isel(draw=) can thin, or predict_marker, which needs only a cohort."
            )
        if any(DRAW_ID not in groups[name].coords for name in ("posterior", SUBJECTS)):
            groups = stamped(groups, vectors)
        self.group = groups[SUBJECTS]
        rows, vectors = pair(self.group, groups["posterior"], vectors)
        if not len(rows):
            raise ModelError(
                "Draws per subject are kept only at every few draws, and none is left in this part "
                "of the fit. Use more of its draws, and choose a stretch of them by label, as in "
                "sel(draw=slice(100, None))."
            )
        chosen = spread_evenly(len(rows), draws)
        self.vectors = vectors[chosen]
        self._places = np.divmod(rows[chosen], self.group.sizes["draw"])

    def variable(self, name: str, *dims: str) -> xr.DataArray:
        """With these axes after chain and draw, even if a selection took one away."""
        try:
            values = self.group[name]
            values = values.expand_dims([dim for dim in dims if dim not in values.dims])
            return values.transpose(*DRAWN, *dims)
        except (KeyError, ValueError):
            raise ModelError(
                f"The fit's {name!r} is missing, or has other axes than it had. Use the whole fit."
            ) from None

    def flat(self, values: xr.DataArray) -> np.ndarray:
        """The values of all or part of a ``variable``, with a row for each of ``vectors``."""
        found = values.to_numpy()[self._places]
        if np.isnan(found).any():
            raise ModelError(f"The fit's {values.name!r} has gaps. Use the whole fit.")
        return found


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
    joint = JointDraws(idata)
    effects = joint.variable(EFFECTS, "subject", "effect")
    levels = [effects["subject"].to_numpy(), effects["effect"].to_numpy()]
    index = pd.MultiIndex.from_product(levels, names=["id", "effect"])
    return pd.DataFrame(moments(joint.flat(effects).reshape(len(joint.vectors), -1), prob), index)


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
    joint, tables = JointDraws(idata), []
    for k, item in enumerate(design.incomplete):
        found = joint.variable(f"{IMPUTED}_{k}", f"gap_{k}")
        values, ids = joint.flat(found), np.atleast_1d(found[f"gap_{k}_subject"])
        time = np.atleast_1d(found[f"gap_{k}_time"]) if item.per_visit else np.nan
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
