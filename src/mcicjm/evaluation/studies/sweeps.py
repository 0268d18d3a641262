"""One model fitted under several sensitivities, which the data can hardly choose between."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.parameters import COEFFICIENTS
from mcicjm.errors import InputError, ModelError, first_few
from mcicjm.evaluation.runner import check_fit_options, run_many
from mcicjm.evaluation.scores.comparison import LEAST_DRAWS, compare, loo
from mcicjm.model import JointModel
from mcicjm.prediction import cumulative_incidence
from mcicjm.prediction.population import incidence_times
from mcicjm.results import hazard_ratios
from mcicjm.results.intervals import interval
from mcicjm.results.parameters import check_amounts
from mcicjm.spec import By, Prior
from mcicjm.spec.base import is_number
from mcicjm.spec.seeds import whole_seed

type Sensitivity = float | Prior | By


@dataclass(frozen=True, repr=False)
class Sweep:
    """What ``sweep_sensitivity`` found. Printing it shows ``table()``.

    Attributes
    ----------
    fits : dict
        The fits by label, for any function or plot that takes a fit.
    hazard_ratios : pandas.DataFrame
        Indexed by (sensitivity, event, term), as ``hazard_ratios`` gives them.
    risks : pandas.DataFrame
        Indexed by (sensitivity, event, time): the cohort's average ``risk`` of each event coming
        first, from the sweep's start, with ``lower`` and ``upper``. For the hidden event that is
        its onset, found or not.
    comparison : pandas.DataFrame
        By sensitivity, ``compare`` of the events given the markers.
    """

    fits: dict[str, xr.DataTree]
    hazard_ratios: pd.DataFrame
    risks: pd.DataFrame
    comparison: pd.DataFrame

    def table(self, digits: int = 2) -> pd.DataFrame:
        """A paper's table: text cells, with a column per sensitivity."""

        def cell(row: pd.Series, centre: str, factor: float, places: int) -> str:
            middle, low, high = (
                f"{factor * row[c]:.{places}f}" for c in (centre, "lower", "upper")
            )
            return f"{middle} [{low}, {high}]"

        columns: dict[str, dict[tuple[str, str], str]] = {label: {} for label in self.fits}
        for (label, event, term), row in self.hazard_ratios.iterrows():
            per = f", per {row['per']:.3g}" if row.get("per", 1) != 1 else ""
            key = f"{event}: hazard ratio", term + per
            columns[label][key] = cell(row, "hazard_ratio", 1, digits)
        for (label, event, time), row in self.risks.iterrows():
            columns[label][f"{event}: risk, %", f"by {time:g}"] = cell(row, "risk", 100, 1)
        for label, row in self.comparison.iterrows():
            difference = f"{row['elpd_diff']:.1f} ({row['dse']:.1f})"
            columns[str(label)]["LOO of the events", "difference (SE)"] = difference
        return pd.DataFrame(columns).rename_axis(columns="sensitivity")

    def __repr__(self) -> str:
        return self.table().to_string()

    def _repr_html_(self) -> str:
        return self.table().to_html(classes="tex2jax_ignore mathjax_ignore")


def sweep_sensitivity(
    model: JointModel,
    cohort: Cohort,
    sensitivities: Iterable[Sensitivity] | Mapping[Any, Sensitivity],
    *,
    times: ArrayLike | None = None,
    start: float | None = None,
    per: Mapping[Any, float] | None = None,
    prob: float = 0.95,
    random_seed: int | np.random.Generator | None = None,
    workers: int | None = None,
    progress: bool = True,
    **fit_options: Any,
) -> Sweep:
    """Fit a model under each of several sensitivities, and set the results side by side.

    Nothing else about the model changes, its baselines included.

    Parameters
    ----------
    model, cohort
        A model with a ``HiddenEvent``, and the data.
    sensitivities
        A list, or a dict by label. Each is a number, a ``Prior`` or a ``By``.
    times
        When to give the absolute risks. By default, at about the median and the 90th percentile
        of follow-up.
    start
        From when they count, as for ``cumulative_incidence``. By default, the earliest entry.
    per, prob
        As for ``hazard_ratios``.
    random_seed
        The same seed gives the same results, whatever ``workers`` is.
    workers
        How many fits run at once: by default one per processor, or what
        ``joblib.parallel_config`` says.
    progress
        Whether to log each fit as it ends.
    **fit_options
        For ``JointModel.fit``, such as ``draws`` and ``chains``.

    Warns
    -----
    ConvergenceWarning
        With the label of the fit that it concerns.

    Examples
    --------
    >>> print(sweep_sensitivity(model, cohort, [0.6, 0.8, 1.0]))  # doctest: +SKIP
    """
    if not isinstance(model, JointModel) or model.hidden is None:
        raise ModelError("A sweep needs a JointModel with a HiddenEvent.")
    check_fit_options(model, fit_options | {"random_seed": random_seed})
    if fit_options.get("draws", LEAST_DRAWS) * fit_options.get("chains", 4) < LEAST_DRAWS:
        raise ModelError(f"LOO needs {LEAST_DRAWS} or more draws over all chains. Raise draws=.")
    models = {}
    for label, sensitivity in _labelled(sensitivities).items():
        try:
            models[label] = _with_sensitivity(model, model.hidden, sensitivity)
            models[label].prior_table(cohort)
        except InputError as error:
            raise type(error)(*(f"Sensitivity {label}: {p}" for p in error.problems)) from None
    design, seen = Design.learn(next(iter(models.values())), cohort)
    terms = [p.key for p in design.layout.parameters if p.group == COEFFICIENTS]
    check_amounts(per, [key for key in terms if key[0] in design.hazards])
    interval(np.zeros(1), prob)
    if times is None:
        begin = incidence_times(design, start, None)[0]
        times = round_times(seen.exit_time[seen.exit_time >= begin], begin, [0.5, 0.9])
    grid = incidence_times(design, start, times)[1]

    task = partial(_fit_and_score, cohort, grid, start, prob)
    seed, counted = whole_seed(random_seed), "sensitivities" if progress else None
    results = run_many(
        task, models.items(), workers=workers, counted=counted, random_seed=seed, **fit_options
    )
    found = dict(zip(models, results, strict=True))
    fits, risks, scores = ({label: found[label][k] for label in models} for k in range(3))
    ratios = {label: hazard_ratios(fit, per=per, prob=prob) for label, fit in fits.items()}
    return Sweep(
        fits,
        pd.concat(ratios, names=["sensitivity"]),
        pd.concat(risks, names=["sensitivity"]),
        compare(scores).loc[list(models)].rename_axis("sensitivity"),
    )


def round_times(ends: np.ndarray, start: float, levels: ArrayLike) -> np.ndarray:
    """Quantiles of the ends of follow-up, rounded down to two digits of the time since start."""
    times = np.quantile(ends, np.asarray(levels))
    times = times[times > start]
    step = 10.0 ** (np.floor(np.log10(times - start) + 1e-9) - 1)
    return np.unique([float(f"{time:.12g}") for time in np.floor(times / step + 1e-9) * step])


def _labelled(given: Any) -> dict[str, Sensitivity]:
    if not pd.api.types.is_list_like(given) or not len(given := _pairs(given)):
        raise ModelError("sensitivities must be a list, as in [0.6, 0.8, 1], or a dict by label.")
    labels = [label for label, _ in given]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ModelError(f"The sensitivity {first_few(repeated)} is given twice. Leave one out.")
    return dict(given)


def _pairs(given: Any) -> list[tuple[str, Sensitivity]]:
    if isinstance(given, Mapping):
        return [(str(label), value) for label, value in given.items()]
    return [(_label(value), value) for value in given]


def _label(value: Any) -> str:
    if isinstance(value, By):
        return ", ".join(f"{kind} {_label(own)}" for kind, own in value.values.items())
    if isinstance(value, Prior) and value.distribution == "Uniform" and len(value.parameters) == 2:
        return "Uniform({:g}, {:g})".format(*sorted(value.parameters.values()))
    return f"{value:g}" if is_number(value) else str(value)


def _with_sensitivity(model: JointModel, hidden: str, sensitivity: Sensitivity) -> JointModel:
    event: Any = model.events[hidden]
    # An entry of priors= would override the value that is being tried.
    replaced = {(hidden, term) for term in event.accuracy("sensitivity")}
    return dataclasses.replace(
        model,
        events={**model.events, hidden: dataclasses.replace(event, sensitivity=sensitivity)},
        priors={key: prior for key, prior in model.priors.items() if key not in replaced},
    )


def _fit_and_score(
    cohort: Cohort,
    times: np.ndarray,
    start: float | None,
    prob: float,
    item: tuple[str, JointModel],
    **options: Any,
) -> tuple[xr.DataTree, pd.DataFrame, Any]:
    label, model = item
    with warnings.catch_warnings(record=True) as heard:
        idata = model.fit(cohort, **options)
        risks = cumulative_incidence(idata, times=times, start=start, over=cohort, prob=prob)
        score = loo(idata, cohort, part="events")
    for warning in heard:
        warnings.warn(f"Sensitivity {label}: {warning.message}", warning.category, stacklevel=1)
    return idata, risks.set_index(["event", "time"])[["risk", "lower", "upper"]], score
