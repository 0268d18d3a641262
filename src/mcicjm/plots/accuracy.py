"""ROC curves and calibration, from tables of predictions and outcomes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd

from mcicjm.errors import ModelError
from mcicjm.evaluation.scores import measures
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
    for values, rows in parts:
        named: dict[str, Any] = {
            key: f"{value:g}" if is_number(value) else value
            for key, value in zip(keys, values, strict=True)
        }
        words = [str(named.pop("event"))] if "event" in named else []
        if {"landmark", "time"} <= named.keys():
            words.append(f"{named.pop('landmark')} to {named.pop('time')}")
        yield ", ".join([*words, *(f"{key} {value}" for key, value in named.items())]), rows


def _square(ax: Axes | None, top: float, xlabel: str, ylabel: str) -> Axes:
    ax = axes(ax, 4.8, 4.8)
    ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8, zorder=0)
    limits = (-0.01 * top, 1.01 * top)
    ax.set(xlim=limits, ylim=limits, xlabel=xlabel, ylabel=ylabel, aspect="equal")
    return ax


def roc(
    scores: pd.DataFrame, *, by: measures.By = None, prob: float = 0.95, ax: Axes | None = None
) -> Axes:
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
    curves = list(_curves(measures.roc(scores, by=by, prob=prob), "threshold"))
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
    by: measures.By = None,
    prob: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The share of cases against the predicted risk. A calibrated model lies on the diagonal.

    Parameters
    ----------
    scores, groups, by, prob
        As for ``mcicjm.calibration``.
    ax
        Where to draw. By default, a new figure.
    """
    table = measures.calibration(scores, groups=groups, by=by, prob=prob)
    curves = list(_curves(table, "group"))
    top = min(1.05 * table[["predicted", "upper"]].max(axis=None), 1.0)
    ax = _square(ax, top, "Predicted risk", "Share of cases")
    for k, (label, rows) in enumerate(curves):
        predicted, style = rows["predicted"], {"marker": "osD"[k % 3], "linestyle": dashes(k)}
        ax.vlines(predicted, rows["lower"], rows["upper"], color=colour(k), linewidth=1, alpha=0.6)
        ax.plot(predicted, rows["observed"], color=colour(k), label=plain(label), ms=4, **style)
    legend(ax, loc="upper left")
    return ax
