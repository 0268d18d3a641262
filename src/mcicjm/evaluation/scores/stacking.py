"""Stacking: the weighted mean of several models' risks that predicts unseen subjects best."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import optimize, special

from mcicjm.data import Cohort
from mcicjm.errors import DataError, ModelError, first_few
from mcicjm.evaluation.scores.judging import WEIGHT, cases_of, paired, read_scores, richest
from mcicjm.evaluation.scores.risks import score_risks
from mcicjm.prediction import predict_risk

_WINDOW = ["landmark", "time"]


def best_shares(risks: np.ndarray, case: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The shares, 0 or more with the sum 1, of the rows of ``risks`` with the least Brier score.

    With that sum, the mixture's errors are the same mixture of the models' errors. Non-negative
    least squares on those and one equation for the sum gives a multiple of the solution.
    """
    errors = (risks - case) * np.sqrt(weight / weight.sum())
    shares, _ = optimize.nnls(np.c_[errors, np.ones(len(risks))].T, np.r_[0 * case, 1])
    return shares / shares.sum()


def _aligned(tables: Mapping[Any, pd.DataFrame]) -> list[pd.DataFrame]:
    first, *others = (read_scores(table, None)[0] for table in tables.values())
    return [first, *(paired(first, other) for other in others)]


def _mixed(tables: list[pd.DataFrame], shares: np.ndarray) -> pd.DataFrame:
    """The scores of a mixture, with shares shaped (models, rows)."""
    risks, logs = (np.array([table[name] for table in tables]) for name in ("risk", "log_score"))
    with np.errstate(divide="ignore"):
        log_score = special.logsumexp(logs + np.log(shares), axis=0)
    mixed = richest(tables).assign(
        risk=(shares * risks).sum(axis=0).clip(0, 1), log_score=log_score
    )
    return mixed if "record" in mixed else mixed.drop(columns=WEIGHT)


@dataclass(frozen=True, repr=False, eq=False)
class Stack:
    """A weighted mean of several models' risks, as ``CrossValidation.stack`` returns it.

    Attributes
    ----------
    weights : pandas.DataFrame
        A column per model, and a row per landmark and time that sums to 1. They minimise the
        cross-validated Brier score, summed over the events.
    scores : pandas.DataFrame
        The stack's own cross-validated table, as from ``score_risks``. Each fold is mixed with
        weights that were chosen on the other folds.
    """

    weights: pd.DataFrame
    scores: pd.DataFrame

    def __repr__(self) -> str:
        return f"Stack with the weights\n{self.weights.round(3)}"

    @classmethod
    def of(cls, scores: Mapping[Any, pd.DataFrame]) -> Stack:
        """From each model's cross-validated table, with the same subjects and folds."""
        tables = _aligned(scores)
        first, risks = tables[0], np.array([table["risk"] for table in tables])
        case, weight, shares = np.empty(len(first)), np.empty(len(first)), np.empty(risks.shape)
        for rows in first.groupby(["event", *_WINDOW]).indices.values():
            cases = cases_of(*(table.iloc[rows] for table in tables))
            if cases.note:
                raise DataError(f"The models cannot be stacked. {cases.note}")
            case[rows], weight[rows] = cases.case, cases.weight
        weights, folds = {}, first["fold"].to_numpy()
        for window, rows in first.groupby(_WINDOW).indices.items():
            weights[window] = best_shares(risks[:, rows], case[rows], weight[rows])
            for fold in np.unique(folds[rows]):
                own, rest = rows[folds[rows] == fold], rows[folds[rows] != fold]
                if not weight[rest].any():
                    raise DataError(
                        f"Only fold {fold} has subjects whose status is known from the landmark "
                        "and time {:g} and {:g}. Choose earlier ones.".format(*window)
                    )
                shares[:, own] = best_shares(risks[:, rest], case[rest], weight[rest])[:, None]
        index = pd.MultiIndex.from_tuples(list(weights), names=_WINDOW)
        return cls(
            pd.DataFrame(list(weights.values()), index, list(scores)), _mixed(tables, shares)
        )

    def _each(
        self, fits: Any, table: Callable[[xr.DataTree, float, np.ndarray], pd.DataFrame]
    ) -> dict[Any, pd.DataFrame]:
        """Each model's table, at the stack's landmarks and times."""
        if not isinstance(fits, Mapping) or set(fits) != set(self.weights):
            raise ModelError(
                f"Give a dict with a fit of each of the stack's models: {first_few(self.weights)}."
            )
        windows = self.weights.index.to_frame(index=False).groupby("landmark")["time"]
        return {
            name: pd.concat(
                [table(fits[name], start, times.to_numpy()) for start, times in windows],
                ignore_index=True,
            )
            for name in self.weights
        }

    def _shares(self, table: pd.DataFrame) -> np.ndarray:
        """Each row's weights. A prediction may have moved a time by a rounding error."""
        gaps = table[_WINDOW].to_numpy()[:, None] - self.weights.index.to_frame().to_numpy()
        return self.weights.to_numpy()[abs(gaps).sum(axis=2).argmin(axis=1)].T

    def predict_risk(
        self,
        fits: Mapping[Any, xr.DataTree],
        cohort: Cohort,
        *,
        draws: int | None = 200,
        samples: int | None = None,
        random_seed: int | None = 0,
    ) -> pd.DataFrame:
        """The stacked risks, of the kind ``"first"``, at the stack's landmarks and times.

        Parameters
        ----------
        fits
            By name, each model fitted to the whole cohort that was cross-validated.
        cohort, draws, samples, random_seed
            As for ``mcicjm.predict_risk``. The cohort needs the unit of time of the stack's own.

        Returns
        -------
        pandas.DataFrame
            The columns id, event, landmark, time, risk and state.
        """
        options: dict[str, Any] = {"draws": draws, "samples": samples, "random_seed": random_seed}
        found = self._each(fits, lambda fit, *window: predict_risk(fit, cohort, *window, **options))
        tables = [table.sort_values("event", kind="stable") for table in found.values()]
        if len({tuple(table["event"]) for table in tables}) > 1:
            raise ModelError("The fits must have the same events, as the stacked models did.")
        risk = (self._shares(tables[0]) * [table["risk"] for table in tables]).sum(axis=0)
        return tables[0].assign(risk=risk)[["id", "event", *_WINDOW, "risk", "state"]].sort_index()

    def score_risks(
        self, fits: Mapping[Any, xr.DataTree], cohort: Cohort, **options: Any
    ) -> pd.DataFrame:
        """The table of ``score_risks`` for the stack on another cohort.

        `fits` is as for ``predict_risk``, and the options are those of ``mcicjm.score_risks``.
        """
        found = self._each(fits, lambda fit, *window: score_risks(fit, cohort, *window, **options))
        tables = _aligned(found)
        return _mixed(tables, self._shares(tables[0]))
