"""Discrimination and calibration, from predicted risks and the chances of being a case.

Standard errors come from each subject's influence on a measure, as DeLong's do for the AUC.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from mcicjm.data import Cohort
from mcicjm.errors import DataError, ModelError, suggest
from mcicjm.evaluation.scores.risks import score_risks
from mcicjm.results.intervals import interval

KEYS = ("event", "landmark", "time")
type By = str | Sequence[str] | None


class Measure(NamedTuple):
    """An estimate, each row's share of its error, and how many rows' worth it rests on."""

    estimate: float
    influence: np.ndarray
    size: float


def _mean(values: np.ndarray) -> Measure:
    return Measure(values.mean(), (values - values.mean()) / len(values), len(values))


def _auc(risk: np.ndarray, case: np.ndarray) -> Measure:
    control, rank = 1 - case, np.unique(risk, return_inverse=True)[1]

    def below(weights: np.ndarray) -> np.ndarray:
        """The others' weight at lower risks, and half of that at the same risk."""
        tied = np.bincount(rank, weights)
        return (tied.cumsum() - tied / 2)[rank] - weights / 2

    controls, cases = control.sum() - control, case.sum() - case
    if (pairs := case @ controls) < 1e-12:
        return Measure(np.nan, np.full(len(risk), np.nan), np.nan)
    auc = case @ below(control) / pairs
    influence = case * (below(control) - auc * controls) + control * (
        (1 - auc) * cases - below(case)
    )
    return Measure(auc, influence / pairs, min(case.sum(), control.sum()))


def _measures(rows: pd.DataFrame) -> dict[str, Measure]:
    risk, case = rows["risk"].to_numpy(float), rows["case"].to_numpy(float)
    found = {"auc": _auc(risk, case), "brier": _mean(case * (1 - risk) ** 2 + (1 - case) * risk**2)}
    if "log_score" in rows and rows["log_score"].notna().all():
        found["epce"] = _mean(-rows["log_score"].to_numpy(float))
    return found


def _se(influence: np.ndarray, rows: pd.DataFrame) -> float:
    """A subject's rows, such as its exams, count as one observation."""
    own = np.bincount(pd.factorize(rows["id"])[0], influence)
    return float(np.sqrt(own @ own * len(own) / (len(own) - 1))) if len(own) > 1 else np.nan


def _normal_quantile(prob: float) -> float:
    return float(special.ndtri(interval(np.array([0.0, 1.0]), prob)["upper"]))


def _wilson(share: Any, se: Any, size: Any, z: float) -> tuple[Any, Any]:
    """Wilson's interval, at the number of trials that would give this standard error."""
    share = np.clip(share, 0, 1)
    with np.errstate(all="ignore"):
        inverse = z**2 * np.where(se > 1e-9, se**2 / (share * (1 - share)), np.divide(1.0, size))
        half = np.sqrt(inverse * share * (1 - share) + inverse**2 / 4)
        lower, upper = ((share + inverse / 2 + s * half) / (1 + inverse) for s in (-1, 1))
    return np.clip(lower, 0, share), np.clip(upper, share, 1)


def _read(scores: Any, by: By) -> tuple[pd.DataFrame, list[str]]:
    """The checked table, and the columns that divide it into groups."""
    if not isinstance(scores, pd.DataFrame) or not {"id", "risk", "case"} <= set(scores):
        raise ModelError(
            "Expected a table with the columns id, risk and case, as score_risks and score_exams "
            "return."
        )
    values = scores[["risk", "case"]].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if not len(values) or not ((values >= 0) & (values <= 1)).all() or scores["id"].isna().any():
        raise DataError("The table needs rows, each with an id, and a risk and a case from 0 to 1.")
    more = [] if by is None else [by] if isinstance(by, str) else list(by)
    for name in set(more) - set(scores):
        raise ModelError(f"by= names {name!r}, which is no column. {suggest(name, scores)}")
    keys = list(dict.fromkeys([*(key for key in KEYS if key in scores), *more]))
    return scores.reset_index(drop=True).assign(risk=values[:, 0], case=values[:, 1]), keys


def _by_group(
    scores: pd.DataFrame, keys: list[str], table: Callable[[pd.DataFrame], pd.DataFrame]
) -> pd.DataFrame:
    if not keys:
        return table(scores)
    tables = []
    for values, rows in scores.groupby(keys, sort=False, dropna=False, observed=True):
        found = table(rows)
        tables.append(pd.DataFrame(dict(zip(keys, values, strict=True)), found.index).join(found))
    return pd.concat(tables, ignore_index=True)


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

    With risks p and chances c of being a case, the AUC is the share of pairs i != j, weighted by
    c_i (1 - c_j), in which p_i > p_j; ties count half. The Brier score is the mean of
    c (1 - p)^2 + (1 - c) p^2, and EPCE is minus the mean log score. For those two, lower is better.

    Parameters
    ----------
    scores
        A table from ``score_risks`` or ``score_exams``. Or else a fit, which is scored here.
    cohort, landmark, times, horizons
        With a fit: as for ``score_risks``, which has more options.
    against
        Another model's table, for the same subjects and with the same ``weights=``. The estimates
        are then the differences from that model's, with paired standard errors.
    by
        More columns of the table to split it by.
    prob
        The confidence level. Intervals reflect the sample of subjects, with the fit held fixed.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and measure (``"auc"``, ``"brier"``, ``"epce"``): estimate,
        se, lower and upper; n, the number scored; cases, the sum of c; and expected, the sum of p.
        The AUC is NaN if there are no cases, or no controls.

    Examples
    --------
    >>> accuracy(idata, cohort, landmark=5, times=[8])  # doctest: +SKIP
    """
    z = _normal_quantile(prob)
    if isinstance(scores, xr.DataTree):
        if cohort is None or landmark is None:
            raise ModelError("With a fit, give a cohort and a landmark, and times= or horizons=.")
        scores = score_risks(scores, cohort, landmark, times, horizons=horizons)
    elif any(option is not None for option in (cohort, landmark, times, horizons)):
        raise ModelError(
            "A table of scores has its own cohort, landmarks and times: give it alone."
        )
    scores, keys = _read(scores, by)
    other = None if against is None else _paired(scores, against)

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        found, theirs = [], None if other is None else _measures(other.loc[rows.index])
        for name, (estimate, influence, size) in _measures(rows).items():
            if theirs is not None:
                if name not in theirs:
                    continue
                estimate, influence = estimate - theirs[name][0], influence - theirs[name][1]
            se = _se(influence, rows)
            bounds = estimate - z * se, estimate + z * se
            if theirs is None and name != "epce":
                bounds = _wilson(estimate, se, size, z)
            found.append((name, estimate, se, *map(float, bounds)))
        result = pd.DataFrame(found, columns=["measure", "estimate", "se", "lower", "upper"])
        return result.assign(n=len(rows), cases=rows["case"].sum(), expected=rows["risk"].sum())

    return _by_group(scores, keys, table)


def _paired(scores: pd.DataFrame, against: pd.DataFrame) -> pd.DataFrame:
    """The other table, row for row."""
    against, keys = _read(against, None)
    keys = ["id", *keys, *["exam"] * ("exam" in against)]
    other = scores.iloc[:0]
    if set(keys) <= set(scores):
        other = scores[keys].merge(against, on=keys)
    if not len(other) == len(scores) == len(against):
        raise DataError("against= must score the same subjects, events, landmarks and times.")
    if not np.allclose(other["case"], scores["case"], rtol=0, atol=1e-6):
        raise DataError(
            "The two tables differ in who is a case, and each model's own weights flatter it. Give "
            "both calls of score_risks the same weights=, draws= and random_seed=."
        )
    return other


def roc(scores: pd.DataFrame, *, by: By = None, prob: float = 0.95) -> pd.DataFrame:
    """The ROC curve of calling a subject a case when its risk is at or above a threshold.

    Parameters
    ----------
    scores, by, prob
        As for ``accuracy``; `scores` must be a table.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and threshold, from infinity down: sensitivity and
        specificity, each with a pointwise ``_lower`` and ``_upper`` that take rows as independent.
    """
    z, (scores, keys) = _normal_quantile(prob), _read(scores, by)

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        levels, rank = np.unique(-rows["risk"].to_numpy(float), return_inverse=True)
        case, columns = rows["case"].to_numpy(float), {"threshold": np.r_[np.inf, -levels]}
        for name, weights in {"sensitivity": case, "specificity": 1 - case}.items():
            total, squares = (np.bincount(rank + 1, w).cumsum() for w in (weights, weights**2))
            with np.errstate(all="ignore"):
                share = total / total[-1]
                spread = squares * (1 - share) ** 2 + (squares[-1] - squares) * share**2
                se = np.sqrt(spread) / total[-1]
            columns[name] = share if name == "sensitivity" else 1 - share
            bounds = _wilson(columns[name], se, total[-1], z)
            columns[f"{name}_lower"], columns[f"{name}_upper"] = bounds
        return pd.DataFrame(columns)

    return _by_group(scores, keys, table)


def calibration(
    scores: pd.DataFrame, *, groups: int = 5, by: By = None, prob: float = 0.95
) -> pd.DataFrame:
    """The share of cases against the mean predicted risk, in groups of rising risk.

    Parameters
    ----------
    scores, by, prob
        As for ``accuracy``; `scores` must be a table.
    groups
        How many groups of about equal size. Equal risks stay together, so there may be fewer.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and group: n, predicted, and observed with se, lower, upper.

    Examples
    --------
    >>> calibration(score_exams(idata, cohort), by="exam", groups=1)  # doctest: +SKIP
    """
    z, (scores, keys) = _normal_quantile(prob), _read(scores, by)
    if isinstance(groups, bool) or not isinstance(groups, Integral) or groups < 1:
        raise ModelError(f"groups must be a whole number, 1 or more, not {groups!r}.")

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        found, place = [], (rows["risk"].rank().to_numpy() - 0.5) / len(rows)
        for number, (_, own) in enumerate(rows.groupby((place * groups).astype(int)), start=1):
            observed, influence, size = _mean(own["case"].to_numpy(float))
            se = _se(influence, own)
            bounds = map(float, _wilson(observed, se, size, z))
            found.append((number, size, own["risk"].mean(), observed, se, *bounds))
        columns = ["group", "n", "predicted", "observed", "se", "lower", "upper"]
        return pd.DataFrame(found, columns=columns)

    return _by_group(scores, keys, table)
