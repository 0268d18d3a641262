"""Plots of predictive checks, of residuals, and of the checks of a hazard's form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.expressions import variable_name
from mcicjm.design.frames import label as level_name
from mcicjm.errors import DataError, ModelError, suggest
from mcicjm.evaluation import studies
from mcicjm.evaluation.local.assumptions import PROPORTIONAL, HazardChecks
from mcicjm.fits import design_of
from mcicjm.plots.drawing import GREY, axes, band, colour, legend, plain, time_label
from mcicjm.plots.panels import Panels, one_of, panels, require
from mcicjm.spec.seeds import Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GROUPS = 10


def predictive_check(
    result: pd.DataFrame, check: str | None = None, name: str | None = None, *, ax: Panels = None
) -> Panels:
    """What the cohort shows, over the band of its replicates, with a panel for each curve.

    Parameters
    ----------
    result
        That of ``mcicjm.predictive_check``.
    check, name
        Only this check, or only this marker or event.
    ax
        As many axes as there are panels. By default, those of a new figure.
    """
    from matplotlib.ticker import MaxNLocator

    require(isinstance(result, pd.DataFrame) and "p_value" in result, "predictive_check")
    time, scales = time_label(result.attrs.get("unit")), result.attrs.get("scales", {})
    for option, value in {"check": check, "name": name}.items():
        if value is not None:
            result = result[result[option] == one_of(option, value, result[option].unique())]
    curves = result.groupby(["check", "name"], sort=False)
    ax, each = panels(ax, len(curves))
    for own, ((kind, owner), rows) in zip(each, curves, strict=True):
        x, ends = rows["x"], rows[["predicted", "lower", "upper"]].to_numpy().T
        if len(rows) == 1 or kind == "positivity":
            own.vlines(x, *ends[1:], color=colour(0), alpha=0.25, linewidth=9)
            own.plot(x, ends[0], "_", color=colour(0), ms=9, mew=1.5, label="replicates")
            own.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        else:
            band(own, x, ends[0], ends[1], ends[2], colour(0), "replicates")
        own.plot(x, rows["observed"], "o", color="black", markersize=3.5, label="observed")
        scale = plain(scales.get(owner, owner))
        xlabel, ylabel = {
            "distribution": (scale, "Share at or below"),
            "trend": (time, f"Mean of {scale}"),
            "spread": (time, f"SD of {scale}"),
            "positivity": ("Exam number", "Share positive"),
            "incidence": (time, "Observed cumulative incidence"),
        }[kind]
        own.set(xlabel=xlabel, ylabel=ylabel)
        title = f"{plain(owner)}: {kind} (p = {rows['p_value'].iloc[0]:.2g})"
        own.set_title(title, fontsize="medium")
    legend(each[0])
    return ax


def marker_residuals(
    idata: xr.DataTree,
    cohort: Cohort,
    against: Literal["time", "fitted", "normal"] = "time",
    *,
    marker: str | None = None,
    draws: int | None = 200,
    random_seed: Seed = 0,
    ax: Axes | None = None,
) -> Axes:
    """A marker's quantile residuals against time, the fitted value or normal quantiles.

    The options are those of ``mcicjm.marker_residuals``. ``marker`` is needed if there are
    several, and ``ax`` gives the axes to draw on. The means of groups of residuals should be level
    at zero, to within their bars of two standard errors.
    """
    design = design_of(idata)
    if against not in (valid := ("time", "fitted", "normal")):
        raise ModelError(f"There is no plot against {against!r}. {suggest(against, valid)}")
    marker = one_of("marker", marker, design.markers)
    table = studies.marker_residuals(
        idata, cohort, marker=marker, draws=draws, random_seed=random_seed
    )
    ax, residual = axes(ax), table["quantile_residual"]
    if against == "normal":
        ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        expected = special.ndtri((np.arange(len(table)) + 0.5) / len(table))
        ax.plot(expected, np.sort(residual), ".", color=colour(0), markersize=3, rasterized=True)
        ax.set_xlabel("Normal quantile")
    elif against == "time":
        _scatter(ax, table["time"], residual, time_label(design.unit))
    else:
        code = plain(design.responses[marker].factor.code)
        _scatter(ax, table["drawn"], residual, f"Expected {code}")
    ax.set_ylabel(f"Quantile residual of {plain(marker)}")
    return ax


def event_residuals(
    idata: xr.DataTree,
    cohort: Cohort,
    against: str,
    *,
    event: str | None = None,
    draws: int | None = 200,
    ax: Axes | None = None,
) -> Axes:
    """An event's martingale residuals against a baseline covariate, in the model or not.

    The options are those of ``mcicjm.event_residuals``. ``event`` is needed if there are several,
    and ``ax`` gives the axes to draw on. Where the means of groups leave zero by more than their
    bars of two standard errors, the hazard lacks a term.
    """
    event = one_of("event", event, design_of(idata).hazards)
    table = studies.event_residuals(idata, cohort, event=event, draws=draws)
    where, values = cohort.variable(against)
    if where != "subjects":
        raise DataError(f"{against!r} changes between visits. Give a baseline covariate.")
    if against in _coded_as_numbers(design_of(idata)) and values.dtype == float:
        values = values.astype("category").cat.rename_categories(level_name)
    ax = axes(ax)
    _scatter(ax, values.reset_index(drop=True), table["residual"], plain(against))
    ax.set_ylabel(f"Martingale residual of {plain(event)}")
    return ax


def _coded_as_numbers(design: Design) -> set[str | None]:
    """The columns that the model takes as categories, as in ``C(centre)``."""
    return {variable_name(f.expression.tree) for f in design.factors() if f.is_category}


def _scatter(ax: Axes, x: pd.Series, residual: pd.Series, label: str) -> None:
    """Residuals, with their means in groups of x."""
    if missing := int(x.isna().sum()):
        label += f" ({missing} not known)"
        x, residual = x.dropna(), residual[x.notna()]
    labelled = isinstance(x.dtype, pd.CategoricalDtype)
    if labelled:
        names = [plain(level) for level in x.cat.categories]
        ax.set_xticks(range(len(names)), names, rotation=90 * (len(names) > _GROUPS))
        x = x.cat.codes
    # Categories have no order, so neither are neighbours pooled nor are their means joined.
    apart = labelled or x.nunique() <= _GROUPS
    groups = x if apart else np.ceil(x.rank(pct=True) * _GROUPS)
    means, style = residual.groupby(groups), "o" if labelled else "o-"
    ax.axhline(0, color="black", linewidth=0.8)
    alpha = min(0.5, 20 / max(len(x), 1) ** 0.5)
    ax.plot(x, residual, ".", color=GREY, markersize=3, alpha=alpha, rasterized=True, zorder=1)
    ax.errorbar(
        x.groupby(groups).mean(), means.mean(), 2 * means.sem(), fmt=style, color=colour(1), ms=4
    )
    ax.set_xlabel(label)


def check_hazards(
    result: HazardChecks,
    check: str | None = None,
    event: str | None = None,
    term: str | None = None,
    *,
    ax: Panels = None,
) -> Panels:
    """Each term's log hazard ratio by period, and each link's curve, over what the model assumes.

    Parameters
    ----------
    result
        That of ``mcicjm.check_hazards``.
    check, event, term
        Only ``"proportional hazards"`` or ``"linear link"``, this event, or this term.
    ax
        As many axes as there are panels. By default, those of a new figure.
    """
    require(isinstance(result, HazardChecks), "check_hazards")
    if (table := result.curves).empty:
        raise DataError("No test could be made, so there is nothing to plot. See the notes.")
    for option, value in {"check": check, "event": event, "term": term}.items():
        if value is not None:
            table = table[table[option] == one_of(option, value, table[option].unique())]
    curves = table.groupby(["event", "check", "term", "column"], sort=False)
    (ax, each), p_values = panels(ax, len(curves)), result.tests["p_value"].to_dict()
    for own, ((owner, kind, name, column), rows) in zip(each, curves, strict=True):
        x, values = rows["x"].to_numpy(), rows[["estimate", "lower", "upper", "assumed"]].to_numpy()
        labels = plain(column), "Log hazard ratio against the median"
        if kind == PROPORTIONAL:
            x, values = rows[["x", "until"]].to_numpy().ravel(), values.repeat(2, axis=0)
            labels = time_label(result.unit), f"Log hazard ratio of {plain(column)}"
        band(own, x, values[:, 0], values[:, 1], values[:, 2], colour(0), "estimated")
        own.plot(x, values[:, 3], "--", color="black", linewidth=1, label="assumed")
        own.set(xlabel=labels[0], ylabel=labels[1])
        title = f"{plain(owner)}: {kind} (p = {p_values[owner, kind, name]:.2g})"
        own.set_title(title, fontsize="medium")
    legend(each[0])
    return ax
