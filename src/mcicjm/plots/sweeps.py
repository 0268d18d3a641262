"""Plots of how the results depend on the sensitivity, and of what the data say about it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from mcicjm.errors import ModelError
from mcicjm.evaluation.studies import SensitivityCheck, Sweep
from mcicjm.fits import design_of
from mcicjm.plots.drawing import GREY, axes, colour, dashes, decimal_ticks, legend, plain
from mcicjm.plots.fits import baseline_hazard
from mcicjm.plots.panels import Panels, one_of, panels, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def sweep(
    result: Sweep,
    show: Literal["hazard_ratios", "risks", "baseline_hazard"] = "hazard_ratios",
    *,
    event: str | None = None,
    ax: Panels = None,
) -> Panels:
    """Hazard ratios, absolute risks or baseline hazards under each sensitivity.

    Parameters
    ----------
    result
        That of ``sweep_sensitivity``. Its ``fits`` also suit ``forest`` and ``baseline_hazard``.
    show
        There is a panel for each hazard ratio, or for each event's risks or baseline hazard.
    event
        One event. By default, all.
    ax
        As many axes as there are panels. By default, those of a new figure.
    """
    require(isinstance(result, Sweep), "sweep_sensitivity")
    one_of("plot", show, ["hazard_ratios", "risks", "baseline_hazard"])
    events = list(design_of(next(iter(result.fits.values()))).hazards)
    events = events if event is None else [one_of("event", event, events)]
    if show == "hazard_ratios":
        ratios = result.hazard_ratios.reset_index()
        terms = ratios[ratios["event"].isin(events)].groupby(["event", "term"], sort=False)
        if not len(terms):
            raise ModelError('There are no hazard ratios. Try show="risks".')
        ax, each = panels(ax, len(terms))
        for own, ((name, term), rows) in zip(each, terms, strict=True):
            own.axhline(1, color=GREY, linewidth=0.8)
            _by_sensitivity(own, rows, "hazard_ratio", 0, 0.0)
            own.set_yscale("log")
            decimal_ticks(own.yaxis)
            per = rows["per"].iloc[0] if "per" in rows else 1
            own.set_ylabel("Hazard ratio" + f", per {per:.3g}" * bool(per != 1))
            own.set_title(plain(f"{name}: {term}"), fontsize="medium")
        return ax
    ax, each = panels(ax, len(events))
    for own, name in zip(each, events, strict=True):
        if show == "baseline_hazard":
            baseline_hazard(result.fits, event=name, ax=own)
            continue
        times = result.risks.xs(name, level="event").reset_index().groupby("time")
        for k, (time, rows) in enumerate(times):
            shift = (k - (len(times) - 1) / 2) * min(0.12, 0.6 / len(times))
            _by_sensitivity(own, rows, "risk", k, shift, f"by time {time:g}")
        own.set(ylim=(0, None), ylabel=f"Risk of {plain(name)}")
        legend(own, outside=True)
    return ax


def _by_sensitivity(
    ax: Axes, rows: pd.DataFrame, centre: str, k: int, shift: float, label: str | None = None
) -> None:
    x = np.arange(len(rows))
    ax.vlines(x + shift, rows["lower"], rows["upper"], color=colour(k))
    ax.plot(x + shift, rows[centre], "osD^v"[k % 5], color=colour(k), markersize=5, label=label)
    ax.set_xticks(x, [plain(text).replace("(", "\n(", 1) for text in rows["sensitivity"]])
    ax.set(xlim=(-0.5, len(x) - 0.5), xlabel="Sensitivity")


def sensitivity_check(
    result: SensitivityCheck, term: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """A sensitivity's posterior over its prior. Where they coincide, the data said nothing.

    ``result`` is that of ``check_sensitivity``. ``term`` is needed if it has several, and ``ax``
    gives the axes to draw on.
    """
    require(isinstance(result, SensitivityCheck), "check_sensitivity")
    term, ax = one_of("term", term, result.verdicts), axes(ax)
    sources = {source: values for (own, source), values in result.draws.items() if own == term}
    # A smoothed density would hide mass that piles up against a limit.
    edges = np.histogram_bin_edges(np.concatenate(list(sources.values())), 20)
    for k, (source, values) in enumerate(sources.items()):
        density = np.histogram(values, edges, density=True)[0]
        if k == 0:
            ax.stairs(density, edges, fill=True, color="0.85", label=source)
        else:
            label = f"{source} (SD {result.table.loc[(term, source), 'sd_ratio']:.0%} of prior's)"
            style = {"color": colour(k - 1), "linestyle": dashes(k - 1), "linewidth": 1.5}
            ax.stairs(density, edges, label=label, **style)
    ax.set(xlabel=plain(term[0].upper() + term[1:]), ylabel="Density")
    legend(ax, outside=True)
    return ax
