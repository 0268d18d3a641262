"""``validate``: the table that reports a fit's validation on other subjects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.cohort import require_cohort
from mcicjm.errors import ModelError, suggest
from mcicjm.evaluation.scores import estimates
from mcicjm.evaluation.scores.cases import Cases
from mcicjm.evaluation.scores.estimates import Estimate
from mcicjm.evaluation.scores.judging import KEYS, By, by_group, judge
from mcicjm.evaluation.scores.later_records import LaterRecords, gather
from mcicjm.evaluation.scores.measures import measures_table
from mcicjm.evaluation.scores.scoring import Kind, Request
from mcicjm.evaluation.scores.validation import CrossValidation
from mcicjm.results.draws import pick_draws

# The Gauss-Legendre rule that averages the Brier score from the landmark to the time.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(5)
SHARES, WEIGHTS = (1 + _NODES) / 2, _WEIGHTS / 2
# Under censoring weights the score jumps at every event, and this many midpoints take its place.
MIDPOINTS = 60
SAMPLES_IN_ALL = 1024  # of each subject's random effects. The measures average out their errors.
_TAKEN = ("horizon", "risk", "case", "record", "measure", "estimate", "se", "lower", "upper", "n")


def _over_time(
    records: LaterRecords, event: str, risks: np.ndarray, time: float
) -> tuple[Cases, Estimate]:
    """The cases at the time, and the mean Brier score until then.

    ``risks`` has a row for each of ``SHARES``, and a last one for the time itself.
    """
    start, shares, weights, earlier = records.events.landmark, SHARES, WEIGHTS, risks[:-1]
    if not (records.need_reference(time) or records.events.visits):
        from scipy.interpolate import PchipInterpolator

        shares, weights = (np.arange(MIDPOINTS) + 0.5) / MIDPOINTS, np.ones(MIDPOINTS) / MIDPOINTS
        earlier = PchipInterpolator(np.r_[0, SHARES, 1], np.r_[0 * risks[:1], risks])(shares)
    *before, cases = judge(records, event, risks[-1:], np.r_[start + (time - start) * shares, time])
    if cases.note:
        return cases, estimates.undefined(cases.note)
    values, errors, sizes, *_ = zip(*map(estimates.brier, earlier, before), strict=True)
    return cases, Estimate(weights @ values, weights @ np.array(errors), min(sizes))


def _groups(cohort: Cohort, by: By, reserved: Sequence[str]) -> pd.DataFrame:
    """The columns that ``by`` names, by id."""
    names = [] if by is None else list(by) if pd.api.types.is_list_like(by) else [by]
    known = [name for name in cohort.names("subjects") if name not in reserved]
    for name in names:
        if name not in known:
            raise ModelError(
                f"by= names {name!r}, which is no covariate in subjects, or is a name that the "
                f"result needs. {suggest(name, known)}"
            )
    groups = cohort.subjects[list(dict.fromkeys(names))].set_axis(cohort.ids)
    return groups[~groups.index.duplicated()]


def validate(
    idata: xr.DataTree | CrossValidation,
    cohort: Cohort | None = None,
    landmark: ArrayLike | None = None,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    kind: Kind = "first",
    visits: ArrayLike | None = None,
    weights: Literal["reference"] | None = None,
    censoring: str | Sequence[str] | None = None,
    by: By = None,
    prob: float = 0.95,
    draws: int | None = 64,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Discrimination, overall error and calibration of a fit's risks on a cohort, in one table.

    The fit only predicts. Who was a case is found as in ``score_risks``: by inverse censoring
    weights, or by a reference model that is fitted to this cohort.

    Parameters
    ----------
    idata
        A fit, which need not hold its subjects. Or else a ``CrossValidation``, with no cohort.
    cohort, landmark, times, horizons, kind, visits, weights, censoring
        As for ``score_risks``, but `weights` cannot be a fit.
    by
        Columns of `subjects`, such as the centre, whose groups are each validated on their own.
    prob
        The confidence level. Intervals reflect the sample of subjects, and the doubt about the
        weights or the reference model. The predictions are held fixed.
    draws, samples, random_seed
        As for ``predict_risk``, with lower defaults: 16 samples, or enough for 1,024 in all. Raise
        `draws` for a cohort much larger than the one that was fitted.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and measure, with the horizon and the columns of
        ``accuracy``. The measures are ``"auc"``; ``"brier"``; ``"null_brier"``, that of giving
        everyone the cohort's share of cases; ``"integrated_brier"``, the mean Brier score from the
        landmark to the time; ``"observed_expected"``, the ratio of cases to the sum of the risks;
        and ``"calibration_slope"``, the coefficient of logit(risk) in a logistic regression. The
        last two are 1 for a calibrated model. ``note`` says why a measure is NaN.

    Examples
    --------
    >>> validate(idata, other_cohort, landmark=[1, 3], horizons=3)  # doctest: +SKIP
    """
    z = estimates.normal_quantile(prob)
    if isinstance(idata, CrossValidation):
        if cohort is not None:
            raise ModelError(
                "A CrossValidation has its own cohort: give only landmark= and times=."
            )
        parts, cohort = list(idata.held_out()), idata.cohort
    else:
        require_cohort(cohort)
        assert cohort is not None
        parts = [(idata, cohort)]
    if isinstance(weights, xr.DataTree):
        raise ModelError("In a validation no fit says who is a case. Leave out weights=.")
    if samples is None:
        samples = max(SAMPLES_IN_ALL // len(pick_draws(parts[0][0], draws)), 1)
    options = draws, samples, random_seed
    asked = landmark, times, horizons, kind, visits, weights, censoring, options
    groups = _groups(cohort, by, ["id", *KEYS, *_TAKEN, "cases", "expected", "note"])
    numbers = groups.groupby(list(groups), dropna=False).ngroup() if groups.size else None
    request = Request(*asked, shares=tuple(SHARES), groups=numbers)
    scores = request.table(parts).drop(columns="fold").join(groups, on="id")

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        event, _, time = rows[list(KEYS)].iloc[0]
        risks = rows[[*request.share_columns, "risk"]].to_numpy().T
        cases, integrated = _over_time(gather(list(rows["record"])), event, risks, time)
        risk = risks[-1]
        found = {
            "auc": estimates.auc(risk, cases),
            "brier": estimates.brier(risk, cases),
            "null_brier": estimates.null_brier(cases),
            "integrated_brier": integrated,
            "observed_expected": estimates.observed_over_expected(risk, cases),
            "calibration_slope": estimates.calibration_slope(risk, cases),
        }
        return measures_table(found, rows, cases, z)

    result = by_group(scores, [*KEYS, *groups], table)
    result.insert(len(KEYS), "horizon", (result["time"] - result["landmark"]).round(10))
    return result
