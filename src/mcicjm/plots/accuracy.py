"""ROC, calibration and decision curves, from tables of predictions and outcomes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.errors import DataError, ModelError
from mcicjm.evaluation.scores import accuracy_curves, measures
from mcicjm.evaluation.scores.judging import By
from mcicjm.plots.drawing import GREY, axes, band, colour, dashes, legend, plain
from mcicjm.spec.base import is_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CURVES = 14
_MOST_BANDS = 2  # more would hide one another, and the curves


def _curves(table: pd.DataFrame, first: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """The table by the columns before ``first``, with a label for each part."""
    keys = list(table.columns[: table.columns.get_loc(first)])
    parts = list(table.groupby(keys, sort=False, dropna=False)) if keys else [((), table)]
    if len(parts) > MOST_CURVES:
        raise ModelError(
            f"That would draw {len(parts)} curves, and at most {MOST_CURVES} can be told apart. "
            "Select rows of the table first."
        )
    if table["note"].ne("").all():
        raise DataError(f"There is nothing to draw. {table['note'].iloc[0]}")
    for values, rows in parts:
        named: dict[str, Any] = {
            key: f"{value:g}" if is_number(value) else value
            for key, value in zip(keys, values, strict=True)
        }
        words = [str(named.pop("event"))] if "event" in named else []
        if {"landmark", "time"} <= named.keys():
            words.append(f"{named.pop('landmark')} to {named.pop('time')}")
        words += [f"{key} {value}" for key, value in named.items()]
        yield ", ".join([*words, *["undefined"] * int(rows["note"].ne("").all())]), rows


def _square(ax: Axes | None, top: float, xlabel: str, ylabel: str) -> Axes:
    ax = axes(ax, 4.8, 4.8)
    ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8, zorder=0)
    limits = (-0.01 * top, 1.01 * top)
    ax.set(xlim=limits, ylim=limits, xlabel=xlabel, ylabel=ylabel, aspect="equal")
    return ax


def roc(scores: pd.DataFrame, *, by: By = None, prob: float = 0.95, ax: Axes | None = None) -> Axes:
    """An ROC curve per event, landmark and time, with its AUC.

    One or two curves also get bands for the sensitivity. Select rows of the table to see others'.

    Parameters
    ----------
    scores, by, prob
        As for ``mcicjm.roc``. To set models side by side, stack their tables and name the column
        that tells them apart in `by`.
    ax
        Where to draw. By default, a new figure.
    """
    curves = list(_curves(accuracy_curves.roc(scores, by=by, prob=prob), "threshold"))
    areas = measures.accuracy(scores, by=by).query("measure == 'auc'")["estimate"]
    ax = _square(ax, 1.0, "1 - specificity", "Sensitivity")
    for k, ((label, rows), auc) in enumerate(zip(curves, areas, strict=True)):
        x, style = 1 - rows["specificity"], {"color": colour(k), "linestyle": dashes(k)}
        label = f"{label} (AUC {auc:.2f})" if label else f"AUC {auc:.2f}"
        if len(curves) <= _MOST_BANDS:
            ends = rows["sensitivity_lower"], rows["sensitivity_upper"]
            band(ax, x, rows["sensitivity"], *ends, label=label, **style)
        else:
            ax.plot(x, rows["sensitivity"], label=plain(label), **style)
    legend(ax, loc="lower right")
    return ax


def calibration(
    scores: pd.DataFrame,
    *,
    groups: int = 5,
    smooth: bool = False,
    by: By = None,
    prob: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The share of cases against the predicted risk. A calibrated model lies on the diagonal.

    Smooth curves stand above the histograms of their risks, each scaled to its highest bar. One or
    two of them also get bands.

    Parameters
    ----------
    scores, groups, smooth, by, prob
        As for ``mcicjm.calibration``.
    ax
        Where to draw. By default, a new figure.
    """
    table = accuracy_curves.calibration(scores, groups=groups, smooth=smooth, by=by, prob=prob)
    curves = list(_curves(table, "predicted" if smooth else "group"))
    top = min(1.05 * table[["predicted", "upper"]].max(axis=None), 1.0)
    ax = _square(ax, top, "Predicted risk", "Share of cases")
    for k, (label, rows) in enumerate(curves):
        predicted, style = rows["predicted"], {"color": colour(k), "linestyle": dashes(k)}
        ends = rows["lower"], rows["upper"]
        if not smooth:
            ax.vlines(predicted, *ends, color=colour(k), linewidth=1, alpha=0.6)
            style |= {"marker": "osD"[k % 3], "ms": 4}
        if smooth and len(curves) <= _MOST_BANDS:
            band(ax, predicted, rows["observed"], *ends, label=label, **style)
        else:
            ax.plot(predicted, rows["observed"], label=plain(label), **style)
    if smooth:
        _histograms(ax, [rows for _, rows in curves], top)
    legend(ax, loc="upper left")
    return ax


def _histograms(ax: Axes, curves: list[pd.DataFrame], top: float) -> None:
    """A strip below the curves for each one's risks."""
    height = top * min(0.12, 0.3 / len(curves))
    for k, rows in enumerate(curves):
        width = np.ptp(rows["predicted"]) / max(len(rows) - 1, 1) or top / 100
        bars, bottom = 0.85 * height * rows["n"] / rows["n"].max(), -(k + 1) * height
        ax.bar(rows["predicted"], bars, width, bottom, color=colour(k), alpha=0.5, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.5)
    ticks = [tick for tick in ax.get_yticks() if 0 <= tick <= 1.01 * top]
    ax.set(yticks=ticks, ylim=(-len(curves) * height, 1.01 * top))


def decision_curve(
    scores: pd.DataFrame,
    *,
    thresholds: ArrayLike | None = None,
    by: By = None,
    prob: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Net benefit against the threshold, beside that of acting on everyone and on nobody.

    A model helps at the thresholds where its curve lies above both. One or two curves get bands.

    Parameters
    ----------
    scores, thresholds, by, prob
        As for ``mcicjm.decision_curve``.
    ax
        Where to draw. By default, a new figure.
    """
    table = accuracy_curves.decision_curve(scores, thresholds=thresholds, by=by, prob=prob)
    curves, ax = list(_curves(table, "threshold")), axes(ax)
    for k, (label, rows) in enumerate(curves):
        x, benefit, label = rows["threshold"], rows["net_benefit"], label or "Model"
        if len(curves) <= _MOST_BANDS:
            band(
                ax, x, benefit, rows["lower"], rows["upper"], colour(k), label, linestyle=dashes(k)
            )
        else:
            ax.plot(x, benefit, color=colour(k), label=plain(label), linestyle=dashes(k))
        ax.plot(x, rows["treat_all"], color=colour(k), linewidth=0.7, alpha=0.7)
    ax.plot([], [], color=colour(0) if len(curves) == 1 else GREY, linewidth=0.7, label="Treat all")
    ax.axhline(0, color="black", linewidth=0.8, linestyle=":", label="Treat none")
    top = 1.1 * max(table[["upper", "treat_all"]].max(axis=None), 0.01)
    ax.set(ylim=(-0.15 * top, top), xlabel="Threshold of risk", ylabel="Net benefit")
    legend(ax, loc="upper right")
    return ax
