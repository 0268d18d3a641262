"""Plots of a simulation study."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from mcicjm.errors import ModelError, suggest
from mcicjm.evaluation.studies import Study
from mcicjm.plots.drawing import GREY, axes, colour, legend, plain, time_label
from mcicjm.plots.panels import Panels, one_of, panels, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Measure = Literal["bias", "relative_bias", "width"]
type Terms = Sequence[tuple[str, str]] | None
_MEASURES = ["bias", "relative_bias", "width"]


def study_estimates(
    study: Study, measure: Measure = "relative_bias", *, terms: Terms = None, ax: Axes | None = None
) -> Axes:
    """Box plots over the replicates of each parameter's error or interval width, by model.

    Parameters
    ----------
    study
        The result of ``simulation_study``. Failed fits are left out.
    measure
        The estimate less the truth, that over the truth, or the width of the interval.
    terms
        The parameters, keyed like ``summary``. By default the events', if there are any.
    ax
        The axes to draw on. By default, those of a new figure.
    """
    require(isinstance(study, Study), "simulation_study")
    rows, keys = _parameters(study, terms)
    values, label = _measure(rows, measure, study.prob)
    if not np.isfinite(values).all():
        raise ModelError('A true value is 0, so it has no relative bias. Use measure="bias".')
    ax = axes(ax, width=max(6.4, 1.7 * len(keys)))
    _boxes(ax, rows.assign(value=values), measure, [_name(key) for key in keys])
    ax.set_ylabel(label)
    legend(ax, outside=True)
    return ax


def study_baselines(
    study: Study, measure: Measure = "bias", *, event: str | None = None, ax: Panels = None
) -> Panels:
    """The same for the baseline hazards over time, with a panel for each event and stratum.

    Bias and width are those of the log hazard. The relative bias is that of the hazard itself.
    """
    require(isinstance(study, Study), "simulation_study")
    rows = _used(study.hazards)
    if event is not None:
        rows = rows[rows["event"] == one_of("event", event, rows["event"].unique())]
    scaled = rows[["truth", "estimate", "lower", "upper"]]
    logged = measure != "relative_bias"
    values, label = _measure(np.log(scaled) if logged else scaled, measure, study.prob)
    curves = rows.assign(value=values).groupby(["event", "stratum"], sort=False)
    ax, each = panels(ax, len(curves), columns=2)
    for own, (key, curve) in zip(each, curves, strict=True):
        times, place = np.unique(curve["time"], return_inverse=True)
        _boxes(own, curve.assign(place=place), measure, [f"{time:g}" for time in times])
        own.set(xlabel=time_label(study.unit), ylabel=f"{label}, {'log ' * logged}baseline hazard")
        own.set_title(plain(", ".join(filter(None, key))), fontsize="medium")
    legend(each[-1], loc="upper left", bbox_to_anchor=(1, 1))  # the boxes leave no room inside
    return ax


def study_coverage(study: Study, *, terms: Terms = None, ax: Axes | None = None) -> Axes:
    """How often each parameter's interval covered the truth, by model.

    Calibrated intervals fall in the grey band 19 times in 20, given the least number of fits that
    any point has. The options are those of ``study_estimates``.
    """
    from scipy.stats import binom

    require(isinstance(study, Study), "simulation_study")
    rows, keys = _parameters(study, terms)
    covered = rows["truth"].between(rows["lower"], rows["upper"])
    groups = covered.groupby([rows["model"], rows["place"]], observed=True)
    shares, count, models = 100 * groups.mean(), groups.size().min(), rows["model"].cat.categories
    ax = axes(ax, width=max(6.4, 1.7 * len(keys)))
    low, high = 100 * np.array(binom.interval(0.95, count, study.prob)) / count
    ax.axhspan(low, high, color=GREY, alpha=0.15, linewidth=0)
    ax.axhline(100 * study.prob, color=GREY, linewidth=0.8)
    for k, model in enumerate(models):
        if model in shares:
            x, symbol = shares[model].index + _shift(k, len(models)), "osD^vPX"[k % 7]
            ax.plot(x, shares[model], symbol, color=colour(k), label=plain(model))
    ax.set_xticks(range(len(keys)), [_name(key) for key in keys], fontsize="small")
    ax.set(xlim=(-0.5, len(keys) - 0.5), ylabel=f"Coverage of {study.prob:.0%} intervals (%)")
    legend(ax, outside=True)
    return ax


def _used(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows[~rows["failed"] & rows["truth"].notna()]
    if rows.empty:
        raise ModelError("No fit that succeeded has a true value for this. See study.counts().")
    return rows


def _parameters(study: Study, terms: Terms) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """The rows of the chosen parameters, each with its ``place`` among them."""
    rows = _used(study.estimates)
    own = list(zip(rows["submodel"], rows["term"], strict=True))
    known, events = list(dict.fromkeys(own)), set(study.hazards["event"])
    keys = list(dict.fromkeys(terms or [key for key in known if key[0] in events] or known))
    for key in set(keys) - set(known):
        raise ModelError(f"The study scored no parameter {key!r}. {suggest(key, known)}")
    place = pd.Series(own, rows.index).map(lambda key: keys.index(key) if key in keys else -1)
    return rows.assign(place=place)[place >= 0], keys


def _measure(rows: Any, measure: str, prob: float) -> tuple[pd.Series, str]:
    if one_of("measure", measure, _MEASURES) == "width":
        return rows["upper"] - rows["lower"], f"Width of {prob:.0%} interval"
    error = rows["estimate"] - rows["truth"]
    return (error, "Bias") if measure == "bias" else (error / rows["truth"], "Relative bias")


def _name(key: tuple[str, str]) -> str:
    return "\n".join(map(plain, key))


def _shift(k: int, count: int) -> float:
    return (k - (count - 1) / 2) * 0.8 / count


def _boxes(ax: Axes, rows: pd.DataFrame, measure: str, labels: list[str]) -> None:
    """A box of ``value`` for each model at each ``place``."""
    models = rows["model"].cat.categories
    if measure != "width":
        ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    for k, model in enumerate(models):
        groups = dict(list(rows[rows["model"] == model].groupby("place")["value"]))
        if groups:
            line = {"color": colour(k)}
            ax.boxplot(
                list(groups.values()),
                positions=np.array(list(groups)) + _shift(k, len(models)),
                widths=0.65 / len(models),
                patch_artist=True,
                manage_ticks=False,
                showcaps=False,
                label=plain(model),
                boxprops={"facecolor": (colour(k), 0.35), "edgecolor": colour(k)},
                medianprops=line | {"linewidth": 2},
                whiskerprops=line,
                flierprops={"marker": ".", "markersize": 2, "markeredgecolor": colour(k)},
            )
    ax.set_xticks(range(len(labels)), labels, fontsize="small")
    ax.set_xlim(-0.5, len(labels) - 0.5)
