"""The measures of accuracy, each with the shares of its error.

Standard errors come from each subject's influence on a measure, as DeLong's do for the AUC. A
measure gives its derivatives by each row's amounts of case and of control. ``Cases.errors`` turns
them into influences that allow for how those amounts were estimated.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mcicjm.evaluation.scores.cases import Cases, log_odds
from mcicjm.results.intervals import interval

_SMALL = 1e-9
_SEPARATING = 1e10  # a condition number that a regression with a finite maximum stays far below


def normal_quantile(prob: float) -> float:
    return float(special.ndtri(interval(np.array([0.0, 1.0]), prob)["upper"]))


def standard_errors(errors: np.ndarray, ids: pd.Series) -> np.ndarray:
    """From shares as ``Cases.errors`` gives them. A subject's rows count as one observation."""
    codes, subjects = pd.factorize(ids)
    own = np.array([np.bincount(codes, row[: len(ids)]) for row in errors])
    factor = len(subjects) / (len(subjects) - 1) if len(subjects) > 1 else np.nan
    return np.sqrt(factor * (own**2).sum(axis=1) + (errors[:, len(ids) :] ** 2).sum(axis=1))


def wilson(share: Any, se: Any, size: Any, z: float) -> tuple[Any, Any]:
    """Wilson's interval, at the number of trials that would give this standard error."""
    share = np.clip(share, 0, 1)
    with np.errstate(all="ignore"):
        known = (se > _SMALL) & (share * (1 - share) > _SMALL)
        inverse = z**2 * np.where(known, se**2 / (share * (1 - share)), np.divide(1.0, size))
        half = np.sqrt(inverse * share * (1 - share) + inverse**2 / 4)
        lower, upper = ((share + inverse / 2 + s * half) / (1 + inverse) for s in (-1, 1))
    return np.clip(lower, 0, share), np.clip(upper, share, 1)


class Estimate(NamedTuple):
    """A measure, the shares of its error, and why it is NaN if it is.

    If ``size`` is given, the measure is ``scale`` times a proportion, and gets Wilson's interval.
    That takes ``size`` as the number of trials where the standard error is 0. If ``behind`` is
    given, the standard error rests on that many observations, and the interval uses Student's t.
    """

    value: float
    errors: np.ndarray
    size: float | None = None
    scale: float = 1.0
    note: str = ""
    behind: float | None = None

    def minus(self, other: Estimate) -> Estimate:
        note = self.note or other.note
        if note:
            return undefined(note)
        return Estimate(self.value - other.value, self.errors - other.errors, behind=self.behind)

    def interval(self, ids: pd.Series, z: float) -> tuple[float, float, float]:
        """The standard error, and the lower and upper ends."""
        if self.note:
            return np.nan, np.nan, np.nan
        (se,) = standard_errors(self.errors[None], ids)
        if self.behind is not None:
            df = max(self.behind - 1, 1)
            z = special.stdtrit(df, special.ndtr(z)) * np.sqrt(1 + 1 / df)
        if self.size is None:
            return se, self.value - z * se, self.value + z * se
        lower, upper = wilson(self.value / self.scale, se / self.scale, self.size, z)
        return se, float(lower * self.scale), float(upper * self.scale)


def undefined(note: str) -> Estimate:
    return Estimate(np.nan, np.zeros(0), note=note)


def one_sided(cases: Cases) -> str:
    """Why cases cannot be told from controls, if they cannot."""
    lacking = "cases" if cases.ill.sum() < _SMALL else "controls" * int(cases.well.sum() < _SMALL)
    return cases.note or (f"There are no {lacking}." if lacking else "")


def weighted_mean(cases: Cases, if_ill: Any, if_well: Any, among: Any = True) -> Estimate:
    """The mean of what each row scores as a case and as a control, ``among`` some rows."""
    weight = cases.weight * among
    if cases.note or not weight.any():
        return undefined(cases.note or "All of these subjects were censored.")
    mean = ((cases.ill * if_ill + cases.well * if_well) * among).sum() / weight.sum()
    scale = np.broadcast_to(among / weight.sum(), (1, len(weight)))
    (errors,) = cases.errors((if_ill - mean) * scale, (if_well - mean) * scale)
    return Estimate(mean, errors, cases.trials(among))


def _rarer_count(cases: Cases) -> float:
    """The number of cases, or of controls if they are fewer, that the records are worth.

    That is their number in a cohort with no doubt about anyone, and as precise a share of cases.
    """
    share = weighted_mean(cases, 1, 0)
    own = share.errors[: len(cases.case)]
    subjects = min(share.value * (1 - share.value) / max(own @ own, _SMALL**2), len(own))
    return subjects * min(share.value, 1 - share.value)


def brier(risk: np.ndarray, cases: Cases) -> Estimate:
    return weighted_mean(cases, (1 - risk) ** 2, risk**2)


def null_brier(cases: Cases) -> Estimate:
    """The Brier score of giving everyone the cohort's own share of cases."""
    return brier(np.full(len(cases.case), cases.ill.sum() / cases.weight.sum()), cases)


def auc(risk: np.ndarray, cases: Cases) -> Estimate:
    ill, well, rank = cases.ill, cases.well, np.unique(risk, return_inverse=True)[1]

    def below(weights: np.ndarray) -> np.ndarray:
        """The others' weight at lower risks, and half of that at the same risk."""
        tied = np.bincount(rank, weights)
        return (tied.cumsum() - tied / 2)[rank] - weights / 2

    other_well, other_ill = well.sum() - well, ill.sum() - ill
    if (note := one_sided(cases)) or (pairs := ill @ other_well) < _SMALL:
        return undefined(note or "One subject makes no pair of a case and a control.")
    area = ill @ below(well) / pairs
    d_ill, d_well = below(well) - area * other_well, (1 - area) * other_ill - below(ill)
    (errors,) = cases.errors(d_ill[None] / pairs, d_well[None] / pairs)
    return Estimate(area, errors, min(ill.sum(), well.sum()), behind=_rarer_count(cases))


def observed_over_expected(risk: np.ndarray, cases: Cases) -> Estimate:
    observed, expected = weighted_mean(cases, 1, 0), risk.mean()
    if observed.note or expected <= 0:
        return undefined(observed.note or "All the risks are 0.")
    ratio, errors = observed.value / expected, observed.errors / expected
    errors[: len(risk)] -= ratio * (risk / expected - 1) / len(risk)
    return Estimate(ratio, errors, observed.size, 1 / expected)


def logistic(
    columns: np.ndarray, cases: Cases, ridge: Any = 0.0
) -> tuple[np.ndarray, np.ndarray] | None:
    """The coefficients of a weighted regression of the cases, and the shares of their errors.

    None if the columns separate the cases from the controls.
    """
    slopes = np.zeros(columns.shape[1])
    for _ in range(60):
        chance = special.expit(columns @ slopes)
        information = columns.T * (cases.weight * chance * (1 - chance)) @ columns
        information += ridge * np.eye(len(slopes))
        inverse = np.linalg.pinv(information)
        step = inverse @ ((cases.ill - cases.weight * chance) @ columns - ridge * slopes)
        if (longest := np.abs(step).max()) < 1e-9:
            # Under separation the steps stop only because a direction has lost its information.
            if np.linalg.cond(information) > _SEPARATING:
                break
            reach = inverse @ columns.T
            return slopes, cases.errors(reach * (1 - chance), -reach * chance)
        slopes += step / max(longest, 1)
    return None


SEPARATED = "The risks separate the cases from the controls completely."


def calibration_slope(risk: np.ndarray, cases: Cases) -> Estimate:
    """The coefficient of logit(risk) in a logistic regression of the cases."""
    if note := one_sided(cases):
        return undefined(note)
    odds = log_odds(risk)
    if (spread := odds[cases.weight > 0].std()) < 1e-8:
        return undefined("All the risks are equal.")
    found = logistic(np.c_[np.ones(len(risk)), (odds - odds.mean()) / spread], cases)
    if found is None:
        return undefined(SEPARATED)
    return Estimate(found[0][1] / spread, found[1][1] / spread, behind=_rarer_count(cases))
