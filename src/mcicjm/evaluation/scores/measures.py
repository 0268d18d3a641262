"""``accuracy``: a few numbers that say how good the risks in a table of scores are."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.errors import ModelError
from mcicjm.evaluation.scores import estimates
from mcicjm.evaluation.scores.cases import Cases
from mcicjm.evaluation.scores.estimates import Estimate, normal_quantile
from mcicjm.evaluation.scores.judging import By, by_group, cases_of, paired, read_scores
from mcicjm.evaluation.scores.risks import score_risks


def measures_table(
    found: Mapping[str, Estimate], rows: pd.DataFrame, cases: Cases, z: float
) -> pd.DataFrame:
    """A row for each measure of these rows of a table of scores."""
    listed = [(name, x.value, *x.interval(rows["id"], z)) for name, x in found.items()]
    return pd.DataFrame(listed, columns=["measure", "estimate", "se", "lower", "upper"]).assign(
        n=len(rows),
        cases=len(rows) * cases.ill.sum() / cases.weight.sum(),
        expected=rows["risk"].sum(),
        note=[estimate.note for estimate in found.values()],
    )


def _measures(rows: pd.DataFrame, cases: Cases) -> dict[str, Estimate]:
    risk = rows["risk"].to_numpy(float)
    found = {"auc": estimates.auc(risk, cases), "brier": estimates.brier(risk, cases)}
    if "log_score" in rows and rows["log_score"].notna().all():
        loss = -rows["log_score"].to_numpy(float)
        found["epce"] = Estimate(loss.mean(), (loss - loss.mean()) / len(loss))
    return found


def accuracy(
    scores: pd.DataFrame | xr.DataTree,
    cohort: Cohort | None = None,
    landmark: ArrayLike | None = None,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    against: pd.DataFrame | None = None,
    by: By = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Time-dependent AUC, Brier score and expected predictive cross-entropy (EPCE).

    With risks p, weights w and chances c of being a case, the AUC is the share of pairs i != j,
    weighted by w_i c_i w_j (1 - c_j), in which p_i > p_j; ties count half. The Brier score is the
    weighted mean of c (1 - p)^2 + (1 - c) p^2, and EPCE is minus the mean log score. For those two,
    lower is better.

    Parameters
    ----------
    scores
        A table from ``score_risks`` or ``score_exams``. Or else a fit, which is scored here.
    cohort, landmark, times, horizons
        With a fit: as for ``score_risks``, which has more options.
    against
        Another model's table, for the same subjects. The estimates are then the differences from
        that model's, with paired standard errors. Both risks enter any reference model.
    by
        More columns of the table to split it by. Each part gets its own weights or reference model.
    prob
        The confidence level. Intervals reflect the sample of subjects, and the doubt about the
        weights or the reference model. The predictions are held fixed.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and measure (``"auc"``, ``"brier"``, ``"epce"``): estimate,
        se, lower and upper; n, the number scored; cases, their estimated number; and expected, the
        sum of p. Where a measure is undefined it is NaN, and ``note`` says why.

    Examples
    --------
    >>> accuracy(idata, cohort, landmark=5, times=[8])  # doctest: +SKIP
    """
    z = normal_quantile(prob)
    if isinstance(scores, xr.DataTree):
        if cohort is None or landmark is None:
            raise ModelError("With a fit, give a cohort and a landmark, and times= or horizons=.")
        scores = score_risks(scores, cohort, landmark, times, horizons=horizons)
    elif any(option is not None for option in (cohort, landmark, times, horizons)):
        raise ModelError(
            "A table of scores has its own cohort, landmarks and times: give it alone."
        )
    scores, keys = read_scores(scores, by)
    other = None if against is None else paired(scores, against)

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        if other is None:
            cases = cases_of(rows)
            return measures_table(_measures(rows, cases), rows, cases, z)
        cases = cases_of(rows, other.loc[rows.index])
        own, theirs = _measures(rows, cases), _measures(other.loc[rows.index], cases)
        found = {name: own[name].minus(theirs[name]) for name in own if name in theirs}
        return measures_table(found, rows, cases, z)

    return by_group(scores, keys, table)
