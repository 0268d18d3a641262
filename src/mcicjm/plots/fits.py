"""Plots of what one or several fits estimate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm import results
from mcicjm.data import Cohort, Readings
from mcicjm.design import Design
from mcicjm.errors import ModelError, first_few
from mcicjm.fits import design_of
from mcicjm.fits.totals import check_by_totals
from mcicjm.plots.drawing import (
    COLOURS,
    GREY,
    axes,
    band,
    colour,
    dashes,
    decimal_ticks,
    legend,
    plain,
    time_label,
    wants_ids,
)
from mcicjm.plots.readings import explain_limits, heights, mark_limits
from mcicjm.results.curves import choose
from mcicjm.results.draws import spread_evenly
from mcicjm.results.parameters import check_amounts
from mcicjm.results.profiles import Profiles, profile_cohort
from mcicjm.results.scales import Scale, original_column
from mcicjm.spec import Family

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Fits = xr.DataTree | Mapping[Any, xr.DataTree] | Sequence[xr.DataTree]
_SYMBOLS = "osD^vPX"
_SUBJECTS_BY_DEFAULT = 4


def _named(fits: Fits) -> dict[str, xr.DataTree]:
    """Fits by their names in a legend. A lone fit needs none."""
    if isinstance(fits, list | tuple) and fits:
        return {f"fit {k + 1}": fit for k, fit in enumerate(fits)}
    if isinstance(fits, Mapping) and not isinstance(fits, xr.DataTree) and fits:
        return {str(name): fit for name, fit in fits.items()}
    design_of(fits)
    return {"": fits}  # type: ignore[dict-item]


def _one_marker(design: Design, marker: str | None) -> str:
    name, *others = choose("marker", marker, design.markers)
    if others:
        raise ModelError(f"Choose one of {first_few(design.markers, 20)} with marker=.")
    return name


def _has_identity_link(design: Design, marker: str) -> bool:
    return type(design.markers[marker].family).mean is Family.mean


def _marker_label(design: Design, marker: str, scale: Scale) -> str:
    column = scale == "original" and original_column(design, profile_cohort(design, {}), marker)
    code = plain(column or design.responses[marker].factor.code)
    if _has_identity_link(design, marker):
        return code
    return f"{code}, link scale" if scale == "link" else f"Expected {code}"


def _profile_names(table: pd.DataFrame) -> pd.Series:
    """By row, its profile in words: the name it was given, or else what sets it apart."""
    if "profile" not in table or table["profile"].nunique() == 1:
        return pd.Series("", table.index)
    if not pd.api.types.is_numeric_dtype(table["profile"]):
        return table["profile"].astype(str)
    covariates = table.loc[:, "profile":"time"].iloc[:, 1:-1]
    names = {}
    for key, row in covariates.loc[:, covariates.nunique() > 1].groupby(table["profile"]):
        pairs = row.iloc[0].items()
        words = [f"{k} = {v}" if isinstance(v, str) else f"{k} = {v:.4g}" for k, v in pairs]
        names[key] = ", ".join(words)
    return table["profile"].map(names)


def _curve(ax: Axes, rows: pd.DataFrame, centre: str, color: str, name: str, **line: Any) -> None:
    band(ax, rows["time"], rows[centre], rows["lower"], rows["upper"], color, name or None, **line)


def mean_trajectory(
    idata: xr.DataTree,
    profile: Profiles = None,
    times: ArrayLike | None = None,
    *,
    marker: str | None = None,
    scale: Scale = "mean",
    prob: float = 0.95,
    draws: int | None = 1000,
    ax: Axes | None = None,
) -> Axes:
    """A marker's trajectory at zero random effects, with a band, for each profile.

    The options are those of ``mcicjm.mean_trajectory``. ``marker`` is needed if there are
    several, and ``ax`` gives the axes to draw on.
    """
    design = design_of(idata)
    marker = _one_marker(design, marker)
    table = results.mean_trajectory(
        idata, profile, times, marker=marker, scale=scale, prob=prob, draws=draws
    )
    ax, names = axes(ax), _profile_names(table)
    for k, (_, curve) in enumerate(table.groupby("profile", sort=False)):
        _curve(ax, curve, "value", colour(k), names[curve.index[0]], linestyle=dashes(k))
    ax.set(xlabel=time_label(design.unit), ylabel=_marker_label(design, marker, scale))
    legend(ax)
    return ax


def fitted_trajectories(
    idata: xr.DataTree,
    cohort: Cohort,
    ids: Any = None,
    *,
    marker: str | None = None,
    scale: Literal["mean", "original"] = "mean",
    prob: float = 0.95,
    draws: int | None = 1000,
    show_ids: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Some subjects' readings, with their fitted expected values and bands.

    Parameters
    ----------
    idata, cohort
        A fit that holds its subjects, and the fitted cohort.
    ids
        One id or several. By default four, from few readings to many.
    marker
        Needed if the model has several.
    scale
        That of the formula's left side, or ``"original"`` to undo a transform such as ``log``.
    prob
        The probability inside the bands, which leave out the noise of a reading.
    draws
        How many posterior draws to use, or None for all.
    show_ids
        Whether the legend gives the ids. By default it has letters, in the cohort's order.
    ax
        The axes to draw on. By default, those of a new figure.
    """
    design = design_of(idata)
    marker, cohort = _one_marker(design, marker), design.conform(cohort)
    if scale not in ("mean", "original"):
        raise ModelError(f'To show readings, scale must be "mean" or "original", not {scale!r}.')
    column = original_column(design, cohort, marker) if scale == "original" else None

    def read(cohort: Cohort) -> Readings:
        if column:
            return cohort.readings(column)
        return design.responses[marker].read(design.markers[marker].family, design.table(cohort))

    named = wants_ids(show_ids)
    check_by_totals(idata, cohort)
    if ids is None:
        counts = np.bincount(cohort.visit_subject[read(cohort).observed], minlength=len(cohort))
        order = np.argsort(counts, kind="stable")[(counts == 0).sum() * counts.any() :]
        cohort = cohort.take(np.sort(order[spread_evenly(len(order), _SUBJECTS_BY_DEFAULT)]))
    else:
        cohort = cohort.select(ids)
    table = results.fitted_trajectories(
        idata, cohort, marker=marker, scale=scale, prob=prob, draws=draws
    )
    ax, readings, time = axes(ax), read(cohort), cohort.visit_time
    curves = dict(list(table.groupby("id", sort=False, observed=True)))
    for k, id in enumerate(cohort.ids):
        if id in curves:
            name = f"id {id}" if named else f"subject {chr(ord('A') + k % 26)}"
            _curve(ax, curves[id], "value", colour(k), name * (len(cohort) <= len(COLOURS)))
        own = cohort.visit_subject == k
        exact = own & readings.exact
        ax.plot(time[exact], heights(readings)[exact], "o", color=colour(k), markersize=3.5)
        mark_limits(ax, time, readings, own, color=colour(k), markersize=6)
    explain_limits(ax, readings, readings.observed)
    ax.set_xlabel(time_label(design.unit))
    ax.set_ylabel(plain(column or design.responses[marker].factor.code))
    legend(ax, outside=True)
    return ax


def baseline_hazard(
    idata: Fits,
    profile: Profiles = None,
    times: ArrayLike | None = None,
    *,
    event: str | None = None,
    cumulative: bool = False,
    prob: float = 0.95,
    draws: int | None = 1000,
    ax: Axes | None = None,
) -> Axes:
    """Hazards over time with bands, for one fit or for a dict of named fits.

    The options are those of ``mcicjm.baseline_hazard``, and ``ax`` gives the axes to draw on.
    Several fits differ in colour, and their events and strata in dashes. A hazard gets a
    logarithmic axis, since its bands widen greatly as few subjects remain.
    """
    fits = _named(idata)
    units = {design_of(fit).unit for fit in fits.values()} - {None}
    if len(units) > 1:
        raise ModelError(f"The fits' times are in {first_few(units)}. Plot them on separate axes.")
    options: dict[str, Any] = {
        "event": event,
        "cumulative": cumulative,
        "prob": prob,
        "draws": draws,
    }
    tables = [results.baseline_hazard(fit, profile, times, **options) for fit in fits.values()]
    ax, unit = axes(ax), next(iter(units), None)
    column, styles = "cumulative_hazard" if cumulative else "hazard", dict[Any, int]()
    for k, (name, table) in enumerate(zip(fits, tables, strict=True)):
        keys = [key for key in ("event", "stratum", "profile") if key in table]
        names = _profile_names(table)
        for key, curve in table.groupby(keys, sort=False):
            style, first = styles.setdefault(key, len(styles)), curve.iloc[0]
            parts = name, first["event"], names[curve.index[0]] or first.get("stratum")
            color = colour(k if len(fits) > 1 else style)
            _curve(
                ax, curve, column, color, ", ".join(filter(None, parts)), linestyle=dashes(style)
            )
    title = "baseline hazard" if profile is None else "hazard"
    per = f" (per {unit.removesuffix('s')})" if unit else ""
    title = f"cumulative {title}" if cumulative else title + per
    ax.set(xlabel=time_label(unit), ylabel=title.capitalize())
    if not cumulative:
        ax.set_yscale("log")
        decimal_ticks(ax.yaxis)
    legend(ax)
    return ax


def forest(
    idata: Fits,
    *,
    per: Mapping[Any, float] | None = None,
    prob: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Hazard ratios with their intervals, for one fit or for a dict of named fits.

    The options are those of ``mcicjm.hazard_ratios``, and ``ax`` gives the axes to draw on.
    The fits need not have the same terms.
    """
    tables = _ratios(_named(idata), per, prob)
    amounts = {key: float(row.get("per", 1)) for t in tables.values() for key, row in t.iterrows()}
    if not amounts:
        raise ModelError("The model has no hazard ratios: no event has a term.")
    # Each event has a heading, with its terms in the rows below.
    rows: list[Any] = []
    for event in dict.fromkeys(event for event, _ in amounts):
        rows += [event, *(key for key in amounts if key[0] == event)]
    ax = axes(ax, height=1.1 + len(rows) * (0.2 + 0.08 * len(tables)))
    ax.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    for k, (name, table) in enumerate(tables.items()):
        shift = (k - (len(tables) - 1) / 2) * min(0.7 / len(tables), 0.25)
        y = np.array([rows.index(key) for key in table.index]) + shift
        ax.hlines(y, table["lower"], table["upper"], color=colour(k), linewidth=1.5)
        symbol = _SYMBOLS[k % len(_SYMBOLS)]
        ax.plot(table["hazard_ratio"], y, symbol, color=colour(k), ms=5, label=plain(name) or None)
    labels = [
        row if isinstance(row, str) else row[1] + f", per {amounts[row]:.3g}" * (amounts[row] != 1)
        for row in rows
    ]
    ax.set_yticks(range(len(rows)), [plain(text) for text in labels])
    for row, text in zip(rows, ax.get_yticklabels(), strict=True):
        text.set_fontweight("bold" if isinstance(row, str) else "normal")
    ax.tick_params(axis="y", length=0)
    ax.set(xscale="log", ylim=(len(rows) - 0.4, -0.6))
    ax.set_xlabel(f"Hazard ratio, with {100 * prob:g}% interval")
    decimal_ticks(ax.xaxis)
    legend(ax, outside=True)
    return ax


def _ratios(fits: dict[str, xr.DataTree], per: Any, prob: float) -> dict[str, pd.DataFrame]:
    """Each fit's hazard ratios. A term in ``per`` need belong to only one of the fits."""
    tables = {name: results.hazard_ratios(fit, prob=prob) for name, fit in fits.items()}
    if per is None:
        return tables
    terms = {name: {*t.index, *t.index.get_level_values("term")} for name, t in tables.items()}
    check_amounts(per, [key for table in tables.values() for key in table.index])
    for name, fit in fits.items():
        own = {term: amount for term, amount in per.items() if term in terms[name]}
        tables[name] = results.hazard_ratios(fit, per=own, prob=prob)
    return tables
