"""ROC curves, calibration curves and decision curves, from a table of scores."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from mcicjm.errors import ModelError
from mcicjm.evaluation.scores import estimates
from mcicjm.evaluation.scores.cases import Cases, curve_basis, log_odds
from mcicjm.evaluation.scores.estimates import normal_quantile, standard_errors, wilson
from mcicjm.evaluation.scores.judging import By, by_group, cases_of, read_scores

POINTS = 40  # of a smooth curve, and of those at which an ROC curve's full errors are computed


def _called(rank: np.ndarray, name: str, cases: Cases, ids: pd.Series, z: float) -> dict[str, Any]:
    """The sensitivity or the specificity of calling the rows up to each rank cases."""
    ill = name == "sensitivity"
    weights = cases.ill if ill else cases.well
    total, squares = (np.bincount(rank + 1, w).cumsum() for w in (weights, weights**2))
    if not total[-1] > 0:
        return dict.fromkeys([name, f"{name}_lower", f"{name}_upper"], np.nan)
    share = total / total[-1]
    plain = np.sqrt(squares * (1 - share) ** 2 + (squares[-1] - squares) * share**2) / total[-1]
    # What the weights or the reference model add is found at some thresholds, and interpolated.
    some = np.unique(share.searchsorted((np.arange(POINTS) + 0.5) / POINTS))
    se = plain
    if len(some := some[plain[some] > 1e-9]):
        slopes = ((rank < some[:, None]) - share[some, None]) / total[-1]
        full = standard_errors(cases.errors(slopes * ill, slopes * (not ill)), ids)
        se = plain * np.interp(share, share[some], full / plain[some])
    value = share if ill else 1 - share
    lower, upper = wilson(value, se, total[-1], z)
    return {name: value, f"{name}_lower": lower, f"{name}_upper": upper}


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
        specificity, each with a pointwise ``_lower`` and ``_upper``, and a note if one is NaN.
    """
    z, (scores, keys) = normal_quantile(prob), read_scores(scores, by)

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        levels, rank = np.unique(-rows["risk"].to_numpy(float), return_inverse=True)
        cases, columns = cases_of(rows), {"threshold": np.r_[np.inf, -levels]}
        for name in ("sensitivity", "specificity"):
            columns |= _called(rank, name, cases, rows["id"], z)
        return pd.DataFrame(columns).assign(note=estimates.one_sided(cases))

    return by_group(scores, keys, table)


def _grouped(rows: pd.DataFrame, groups: int, z: float) -> pd.DataFrame:
    cases, found = cases_of(rows), []
    group = ((rows["risk"].rank().to_numpy() - 0.5) / len(rows) * groups).astype(int)
    for number, among in enumerate(group == np.unique(group)[:, None], start=1):
        share = estimates.weighted_mean(cases, 1, 0, among)
        values = share.value, *share.interval(rows["id"], z), share.note
        found.append((number, among.sum(), rows["risk"][among].mean(), *values))
    columns = ["group", "n", "predicted", "observed", "se", "lower", "upper", "note"]
    return pd.DataFrame(found, columns=columns)


def _smooth(rows: pd.DataFrame, z: float) -> pd.DataFrame:
    cases, risk = cases_of(rows), rows["risk"].to_numpy(float)
    counts, edges = np.histogram(risk, POINTS)
    middles = (edges[1:] + edges[:-1]) / 2
    if np.ptp(risk) < 1e-9:
        counts, middles = np.array([len(risk)]), risk[:1]
    table = pd.DataFrame({"predicted": middles, "n": counts})
    basis = curve_basis(log_odds(risk), 3, log_odds(np.r_[risk, middles]))
    columns, at = np.split(np.c_[np.ones(len(basis)), basis], [len(risk)])
    note = estimates.one_sided(cases)
    # A faint ridge on the bends keeps the curve finite where a tail has no cases.
    found = None if note else estimates.logistic(columns, cases, np.arange(at.shape[1]) > 1)
    if found is None:
        values = dict.fromkeys(["observed", "se", "lower", "upper"], np.nan)
        return table.assign(**values, note=note or estimates.SEPARATED)
    odds, se = at @ found[0], standard_errors(at @ found[1], rows["id"])
    share, lower, upper = special.expit([odds, odds - z * se, odds + z * se])
    se *= share * (1 - share)
    return table.assign(observed=share, se=se, lower=lower, upper=upper, note="")


def calibration(
    scores: pd.DataFrame,
    *,
    groups: int = 5,
    smooth: bool = False,
    by: By = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """The share of cases against the predicted risk, in groups of rising risk or as a curve.

    Parameters
    ----------
    scores, by, prob
        As for ``accuracy``; `scores` must be a table.
    groups
        How many groups of about equal size. Equal risks stay together, so there may be fewer.
    smooth
        Whether to give a curve in place of the groups: a logistic regression of the cases on a
        natural spline of logit(risk), with 3 degrees of freedom.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and group: n, predicted, and observed with se, lower, upper
        and a note if it is NaN. A curve has a row for each of 40 equal bins of the risks' range,
        and its n is their histogram.

    Examples
    --------
    >>> calibration(score_exams(idata, cohort), by="exam", groups=1)  # doctest: +SKIP
    """
    z, (scores, keys) = normal_quantile(prob), read_scores(scores, by)
    if isinstance(groups, bool) or not isinstance(groups, Integral) or groups < 1:
        raise ModelError(f"groups must be a whole number, 1 or more, not {groups!r}.")
    if not isinstance(smooth, bool | np.bool_):
        raise ModelError(f"smooth must be True or False, not {smooth!r}.")
    if smooth:
        return by_group(scores, keys, lambda rows: _smooth(rows, z))
    return by_group(scores, keys, lambda rows: _grouped(rows, groups, z))


def decision_curve(
    scores: pd.DataFrame, *, thresholds: ArrayLike | None = None, by: By = None, prob: float = 0.95
) -> pd.DataFrame:
    """The net benefit of acting on the subjects whose risk is at or above a threshold.

    At the threshold t it is the share of all subjects who are true positives, less t / (1 - t)
    times the share who are false positives. Acting on nobody has the net benefit 0.

    Parameters
    ----------
    scores, by, prob
        As for ``accuracy``; `scores` must be a table.
    thresholds
        Risks above 0 and below 1. By default each hundredth, up to the 99th percentile of the
        risks but at least to 0.1.

    Returns
    -------
    pandas.DataFrame
        A row per event, landmark, time and threshold: net_benefit with se, lower and upper;
        treat_all, the net benefit of acting on everyone; treated, the share acted on; and a note
        if the benefits are NaN.
    """
    z, (scores, keys) = normal_quantile(prob), read_scores(scores, by)
    levels = np.atleast_1d(
        np.asarray(np.arange(1, 100) / 100 if thresholds is None else thresholds)
    )
    numbers = levels.dtype.kind == "f" and levels.ndim == 1 and len(levels) > 0
    if not (numbers and ((levels > 0) & (levels < 1)).all()):
        raise ModelError("thresholds must be risks above 0 and below 1, as in [0.1, 0.2].")

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        cases, risk, found = cases_of(rows), rows["risk"].to_numpy(float), []
        share = cases.ill.sum() / cases.weight.sum()
        top = max(np.quantile(risk, 0.99), 0.1) if thresholds is None else 1
        for level in np.unique(levels[levels <= top]):
            treated, cost = risk >= level, level / (1 - level)
            benefit = estimates.weighted_mean(cases, 1.0 * treated, -cost * treated)
            spread = benefit._replace(size=None).interval(rows["id"], z)
            everyone = share - cost * (1 - share)
            found.append((level, benefit.value, *spread, everyone, treated.mean(), benefit.note))
        columns = ["threshold", "net_benefit", "se", "lower", "upper", "treat_all", "treated"]
        return pd.DataFrame(found, columns=[*columns, "note"])

    return by_group(scores, keys, table)
