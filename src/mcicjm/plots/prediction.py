"""Plots to show a patient: history, forecast and risk, and the choice of an exam schedule."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.times import snap
from mcicjm.design.extrapolation import warn_outside_readings
from mcicjm.errors import DataError, ExtrapolationWarning, ModelError
from mcicjm.fits import design_of
from mcicjm.plots.drawing import (
    GREY,
    axes,
    band,
    colour,
    dashes,
    decimal_ticks,
    legend,
    plain,
    time_label,
)
from mcicjm.plots.readings import heights, mark_limits
from mcicjm.prediction import predict_marker, predict_risk
from mcicjm.prediction.landmarks import Landmarks
from mcicjm.prediction.steps import Steps
from mcicjm.results.curves import choose
from mcicjm.results.scales import original_column
from mcicjm.runtime import TURN
from mcicjm.spec.seeds import Seed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS, _MOST_PANELS = 31, 8
_INK = "#333333"


def patient(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    *,
    until: Any = None,
    marker: str | None = None,
    exams: ArrayLike | None = None,
    visit: dict[str, Any] | None = None,
    steps: Steps = None,
    prob: float = 0.95,
    draws: int | None = 200,
    random_seed: Seed = 0,
    ax: Any = None,
) -> Any:
    """One subject's readings and exams up to a landmark, with the forecast and the risks after it.

    Markers are on their original scale. Each risk is that of the event coming first, so that of a
    hidden event starts at the chance that it has already happened.

    Parameters
    ----------
    idata, steps, prob, draws, random_seed
        As for ``predict_risk``.
    cohort
        One subject, as from ``cohort.select(id)``.
    landmark
        A time or date, by default the end of the record. A list gives a panel for each.
    until
        Where the time axis ends. By default, at the longest follow-up in the fit. It starts at the
        subject's entry, or at an earlier reading.
    marker, visit
        As for ``predict_marker``.
    exams
        The times of planned exams, to mark on the axis.
    ax
        The axes, or one for each landmark.

    Returns
    -------
    matplotlib.axes.Axes
        Or an array of them, for a list of landmarks. The markers are their ``child_axes``.
    """
    several = pd.api.types.is_list_like(landmark)
    landmarks = landmark if several else [landmark]
    stages = [Landmarks.of(idata, cohort, time, steps) for time in landmarks]
    design = design_of(idata)
    if len(cohort) != 1:
        raise DataError(
            f"The cohort has {len(cohort)} subjects. Choose one with cohort.select(id)."
        )
    if not 1 <= len(stages) <= _MOST_PANELS:
        raise ModelError(f"Give from 1 to {_MOST_PANELS} landmarks, not {len(stages)}.")
    markers = choose("marker", marker, design.markers) if design.markers or marker else []
    first = stages[0]
    end = design.clock.end / first.scale if until is None else first.read("until", until).max()
    if end <= max(at.time[0] for at in stages):
        raise ModelError(f"The time axis would end at {end:g}, by the landmark. Raise until=.")
    rows = len(markers) + bool(design.hazards)
    panels = _panels(ax, len(stages), height=1.2 + 2.0 * rows)
    entry = min(at.known.entry_time[0] for at in stages) / first.scale
    start = cohort.visit_time.min(initial=entry)
    options: dict[str, Any] = {"prob": prob, "draws": draws, "random_seed": random_seed}
    options["steps"] = steps
    if until is not None:
        warn_outside_readings(design, markers, end * first.scale)

    highest, insets = 0.0, dict[str, Any]()
    for panel, at in zip(panels, stages, strict=True):
        time = at.time[0]
        if design.hazards:
            risks = predict_risk(idata, cohort, time, np.linspace(time, end, _POINTS), **options)
            highest = max(highest, _draw_risks(panel, risks))
        _draw_exams(panel, at, None if exams is None else at.read("exams", exams)[0])
        times = np.r_[np.linspace(entry, time, _POINTS), np.linspace(time, end, _POINTS)]
        for k, name in enumerate(markers):
            place = (0, (rows - k - 0.92) / rows, 1, 0.92 / rows)
            inset = panel.inset_axes(place, sharex=panel, sharey=insets.get(name))
            more: dict[str, Any] = {"marker": name, "scale": "original", "visit": visit}
            # The curve spans the axis, and only an end that the user chose is warned of.
            with TURN, warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
                curve = predict_marker(idata, cohort, time, times, **more, **options)
            _draw_marker(inset, at, name, curve, label=panel is panels[0])
            insets[name] = inset
        for own in [panel, *insets.values()]:
            own.axvline(time, color=GREY, linewidth=1)
        date = at.dates(at.time, np.zeros(1, int))
        rounded = round(time, 2 - int(np.floor(np.log10((end - start) / 2))))
        known = f"time {rounded:.10g}" if date is None else f"{pd.Timestamp(date[0]):%Y-%m-%d}"
        panel.set_title(f"Known at {known}", loc="left", fontsize="medium")
        panel.set(xlabel=time_label(cohort.unit or design.unit))
        panel.set_xlim(start - (end - start) / 50, end)

    top = min(max(np.ceil(highest * 10) / 10, 0.1), 1.0)
    ticks = np.arange(0, top + 1e-9, 0.05 if top <= 0.2 else 0.1 if top <= 0.5 else 0.2)
    for panel in panels:
        ticks = ticks if design.hazards else ticks[:0]
        panel.set_yticks(ticks, [f"{tick:.0%}" for tick in ticks])
        panel.set_ylim(-0.07 * top, (1.09 * rows - 0.07) * top)
        panel.spines["left"].set_bounds(0, top * bool(design.hazards))
    if design.hazards:
        panels[0].set_ylabel("Risk", y=0.5 / rows)
    if any(design.markers[name].family.labels() is None for name in markers):
        panels[-1].plot([], [], ":", color=GREY, label="new readings")
    legend(panels[-1], outside=False, loc="upper left", bbox_to_anchor=(0, 0.98 / rows))
    if (box := panels[-1].get_legend()) is not None:
        box.set_frame_on(True)
        box.get_frame().set(linewidth=0, alpha=0.9)
    return np.array(panels) if several else panels[0]


def _panels(ax: Any, count: int, height: float) -> list[Axes]:
    if ax is None and count > 1:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(1, count, figsize=(3.8 * count, height), layout="constrained")
        for panel in ax:
            panel.spines[["top", "right"]].set_visible(False)
    panels = list(np.ravel(np.array(axes(ax, 7.0, height), object)))
    if len(panels) != count:
        raise ModelError(f"ax must hold {count} axes, one for each landmark, not {len(panels)}.")
    return panels


def _draw_risks(ax: Axes, risks: pd.DataFrame) -> float:
    """Returns the highest value drawn."""
    if risks["risk"].isna().all():
        note = plain(f"No risks: {risks['state'].iloc[0]}")
        ax.text(0.98, 0.1, note, transform=ax.transAxes, ha="right", color=GREY)
        return 0.0
    for k, (event, own) in enumerate(risks.groupby("event", sort=False)):
        curve = own["time"], own["risk"], own["lower"], own["upper"]
        band(ax, *curve, colour(k), event, linestyle=dashes(k))
    return float(risks["upper"].max())


def _draw_exams(ax: Axes, at: Landmarks, planned: np.ndarray | None) -> None:
    times, positive = at.known.exam_time / at.scale, at.known.exam_positive
    future = (
        np.zeros(0) if planned is None else planned[at.to_come(snap(planned[None], at.time))[0]]
    )
    for own, symbol, fill, label in [
        (times[~positive], "o", "white", "negative exam"),
        (times[positive], "o", _INK, "positive exam"),
        (future, "^", "white", "planned exam"),
    ]:
        if len(own):
            style: dict[str, Any] = {"markerfacecolor": fill, "clip_on": False, "zorder": 3}
            ax.plot(own, np.zeros(len(own)), symbol, color=_INK, label=label, **style)


def _draw_marker(ax: Axes, at: Landmarks, name: str, curve: pd.DataFrame, label: bool) -> None:
    design, known = at.design, at.known
    response, family = design.responses[name], design.markers[name].family
    column = original_column(design, known, name)
    band(ax, curve["time"], curve["value"], curve["lower"], curve["upper"], _INK)
    if family.labels() is None:
        ahead = curve[curve["time"] >= at.time[0]]
        ax.plot(ahead["time"], ahead[["reading_lower", "reading_upper"]], ":", color=GREY)
    if len(known.visit_time):
        readings = known.readings(column) if column else response.read(family, design.table(known))
        time, exact = known.visit_time / at.scale, readings.observed & ~readings.censored
        ax.plot(time[exact], heights(readings)[exact], ".", color=_INK)
        mark_limits(ax, time, readings, readings.observed, color=_INK)
    logged = {"log", "log2", "log10"}.intersection(response.factor.expression.functions)
    if column and logged and (curve["reading_lower"] > 0).all():
        ax.set_yscale("log")
        decimal_ticks(ax.yaxis)
    ax.set_ylabel(plain(column or response.factor.code) if label else "")
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.tick_params(bottom=False, labelbottom=False)


def frontier(result: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Expected exams against expected delay for one subject's schedules. Lower left is better.

    Parameters
    ----------
    result
        One subject's rows from ``exam_frontier`` or ``plan_exams``.
    """
    needed = {"id", "schedule", "threshold", "expected_exams", "delay"}
    if not isinstance(result, pd.DataFrame) or needed - set(result.columns):
        raise ModelError("Expected the table that exam_frontier or plan_exams returns.")
    if (count := result["id"].nunique()) != 1:
        raise DataError(f"The table has {count} subjects. Choose the rows of one id.")
    table = result.dropna(subset="delay")
    if table.empty:
        raise DataError("No schedule has an exam for this subject: see the table's state.")
    ax, point = axes(ax), ["expected_exams", "delay"]
    personal = table.dropna(subset="threshold").sort_values("threshold")
    if len(personal):
        ax.plot(*personal[point].to_numpy().T, "o-", color=colour(0), label="risk thresholds")
    labelled, span = np.full(2, np.inf), np.ptp(np.r_[table[point], [[0, 0]]], axis=0)
    for place, same in personal.groupby(point, sort=False):
        if np.hypot(*(place - labelled) / span) > 0.05:
            ends = dict.fromkeys(f"{100 * t:g}" for t in same["threshold"].iloc[[0, -1]])
            offset: dict[str, Any] = {"xytext": (6, 6), "textcoords": "offset points"}
            ax.annotate(" to ".join(ends) + "%", place, fontsize="small", color=colour(0), **offset)
            labelled = np.array(place)
    for k, (_, row) in enumerate(table[table["threshold"].isna()].iterrows()):
        symbol, name = "sD^vPX"[k % 6], plain(row["schedule"])
        ax.plot(*row[point], symbol, color=colour(k + 1), label=name, markersize=8, zorder=1.5)
    if "best" in table and table["best"].any():
        best = table.loc[table["best"], point].to_numpy().T
        ax.plot(*best, "o", color=_INK, markerfacecolor="none", markersize=14, label="best balance")
    unit = result.attrs.get("unit")
    ax.set_xlabel("Expected number of exams")
    ax.set_ylabel("Expected delay in detection" + f" ({unit})" * bool(unit))
    ax.set(xlim=(0, 1.15 * span[0]), ylim=(0, 1.1 * span[1]))
    legend(ax)
    return ax
