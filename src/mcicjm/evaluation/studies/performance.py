"""The results of a simulation study, and the measures of performance that they give."""

from __future__ import annotations

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.times import DAYS_IN
from mcicjm.design.assembly import parse_formulas
from mcicjm.errors import ModelError
from mcicjm.evaluation.studies.folders import REMEDY, Folder
from mcicjm.fits.storage import reading
from mcicjm.spec import from_plain
from mcicjm.spec.base import is_number

MAX_R_HAT = 1.05
USED, WARNED, UNCONVERGED, ERROR = "clean", "warned", "unconverged", "error"
FIT_COLUMNS = ["r_hat", "ess_bulk", "divergences", "cpu_seconds", "error", "warnings"]
ESTIMATE_COLUMNS = ["submodel", "term", "truth", "estimate", "sd", "lower", "upper"]
HAZARD_COLUMNS = ["event", "stratum", "time", "truth", "estimate", "lower", "upper"]
_PARTS = {"fit": FIT_COLUMNS, "estimates": ESTIMATE_COLUMNS, "hazards": HAZARD_COLUMNS}
_TEXT_COLUMNS = ("error", "warnings", "submodel", "term", "event", "stratum")


@dataclass(frozen=True, repr=False)
class Study:
    """What ``simulation_study`` found. Printing it shows the counts of fits and the summary.

    Attributes
    ----------
    fits : pandas.DataFrame
        A row per replicate and model: the largest r_hat and the least ess_bulk of the reported
        parameters, divergences, cpu_seconds, the text of any error and warnings, and the outcome:
        "clean", "warned", "unconverged" (R-hat above the limit) or "error". The last two count
        as failed, and are left out of the summaries.
    estimates : pandas.DataFrame
        A row per fit and parameter: truth, the posterior mean as estimate, sd, lower, upper, and
        whether the fit ``failed``. The truth is empty if the true model has no such parameter.
    hazards : pandas.DataFrame
        Likewise for each baseline hazard at each time, with its posterior median.
    prob : float
        The probability inside the intervals.
    unit : str or None
        The unit of time.
    """

    fits: pd.DataFrame
    estimates: pd.DataFrame
    hazards: pd.DataFrame
    prob: float
    unit: str | None

    def counts(self) -> pd.DataFrame:
        """By model, how many fits had each outcome, how many failed, and their CPU seconds."""
        counts = pd.crosstab(self.fits["model"], self.fits["outcome"], dropna=False)
        counts = pd.DataFrame(counts.to_numpy(), counts.index, list(counts.columns))
        seconds = self.fits.groupby("model", observed=False)["cpu_seconds"].sum()
        return counts.assign(failed=counts[UNCONVERGED] + counts[ERROR], cpu_seconds=seconds)

    def summary(self) -> pd.DataFrame:
        """The performance of each model for each parameter that has a true value.

        Returns
        -------
        pandas.DataFrame
            Indexed by (model, submodel, term): truth; the number of fits used; bias,
            relative_bias, mse, the intervals' width and their coverage, each followed by its Monte
            Carlo standard error, as in bias_se; and empirical_sd, the SD of the estimates.
        """
        rows = self.estimates
        return _performance(rows, rows, ["submodel", "term"])

    def baseline_summary(self) -> pd.DataFrame:
        """The same for the baseline hazards, indexed by (model, event, stratum, time).

        Bias, MSE and width are those of the log hazard, so ``exp(bias)`` is the typical ratio to
        the truth. The relative bias is that of the hazard itself.
        """
        rows, columns = self.hazards, ["truth", "estimate", "lower", "upper"]
        with np.errstate(divide="ignore"):
            return _performance(rows, np.log(rows[columns]), ["event", "stratum", "time"])

    def __repr__(self) -> str:
        shown = self.summary()[["truth", "bias", "bias_se", "mse", "width", "coverage"]]
        return f"{self.counts().round().to_string()}\n\n{shown.round(3).to_string()}"


def _performance(rows: pd.DataFrame, scaled: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Each measure is a mean over replicates, so its Monte Carlo error is that of a mean."""
    error, truth = scaled["estimate"] - scaled["truth"], rows["truth"]
    measures = {
        "bias": error,
        "relative_bias": rows["estimate"] / truth.where(truth != 0) - 1,
        "mse": error**2,
        "width": scaled["upper"] - scaled["lower"],
        "coverage": truth.between(rows["lower"], rows["upper"]).astype(float),
    }
    used = rows.assign(**measures)[~rows["failed"] & truth.notna()]
    groups = used.sort_values("model", kind="stable").groupby(
        ["model", *keys], observed=True, sort=False
    )
    table = {"truth": groups["truth"].first(), "fits": groups.size()}
    for name in measures:
        table |= {name: groups[name].mean(), f"{name}_se": groups[name].sem()}
    return pd.DataFrame(table | {"empirical_sd": groups["bias"].std()})


def check_limit(max_r_hat: Any) -> None:
    if max_r_hat is not None and not (is_number(max_r_hat) and max_r_hat > 1):
        raise ModelError(f"max_r_hat must be above 1, or None for no limit, not {max_r_hat!r}.")


def _check_manifest(manifest: dict[str, Any]) -> None:
    for model in [*manifest["models"].values(), manifest["truth"][0]]:
        parse_formulas(from_plain(model))
    if not 0 < manifest["prob"] < 1 or manifest["unit"] not in (None, *DAYS_IN):
        raise ValueError("prob or unit has no meaning")


def _check_record(record: Any, model: int, n_models: int) -> None:
    if model >= n_models or len(record["fit"]) != 1:
        raise ValueError("not one fit of one of the study's models")
    for part, columns in _PARTS.items():
        for row in record[part]:
            for column, value in zip(columns, row, strict=True):
                if column not in _TEXT_COLUMNS and not isinstance(value, int | float):
                    raise TypeError(f"{column} is not a number")


def load_study(
    folder: str | os.PathLike[str],
    *,
    replicates: int | None = None,
    max_r_hat: float | None = MAX_R_HAT,
) -> Study:
    """The fits that a study has written so far. It may still be running.

    Parameters
    ----------
    folder
        The study's folder.
    replicates
        How many of the first replicates to read. By default, all.
    max_r_hat
        A fit with a larger R-hat counts as failed. None sets no limit.
    """
    check_limit(max_r_hat)
    if replicates is not None and not (isinstance(replicates, Integral) and replicates >= 1):
        raise ModelError(f"replicates must be a whole number, 1 or more, not {replicates!r}.")
    source = Folder(folder)
    manifest, records = source.manifest(), source.records()
    with reading(source.path, "Run the study again in a new folder."):
        _check_manifest(manifest)
    labels = list(manifest["models"])
    for key, record in records.items():
        with reading(source.file_of(*key), REMEDY):
            _check_record(record, key[1], len(labels))
    records = {key: r for key, r in records.items() if replicates is None or key[0] < replicates}

    def table(part: str) -> pd.DataFrame:
        rows = [[*key, *row] for key, record in records.items() for row in record[part]]
        frame = pd.DataFrame(rows, columns=["replicate", "model", *_PARTS[part]])
        frame = frame.astype(
            {c: float for c in ("truth", "estimate", "lower", "upper") if c in frame}
        )
        return frame.assign(model=pd.Categorical.from_codes(frame["model"].astype(int), labels))

    fits = table("fit")
    # An R-hat that is not a number comes from chains that did not move.
    unconverged = ~(fits["r_hat"] <= (max_r_hat or np.inf)) & (max_r_hat is not None)
    conditions = [fits["error"] != "", unconverged, fits["warnings"] != ""]
    outcomes = np.select([c.to_numpy(bool) for c in conditions], [ERROR, UNCONVERGED, WARNED], USED)
    fits["outcome"] = pd.Categorical(outcomes, [USED, WARNED, UNCONVERGED, ERROR])
    failed = fits[["replicate", "model"]].assign(failed=fits["outcome"].isin([ERROR, UNCONVERGED]))
    estimates, hazards = table("estimates"), table("hazards")
    return Study(
        fits, estimates.merge(failed), hazards.merge(failed), manifest["prob"], manifest["unit"]
    )
