"""Plots of the data, before any model."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mcicjm import results
from mcicjm.data import CENSORED, Cohort
from mcicjm.data.additions import with_readings
from mcicjm.design.frames import Clock, label
from mcicjm.design.model import require_cohort
from mcicjm.errors import DataError
from mcicjm.plots.drawing import (
    COLOURS,
    GREY,
    axes,
    colour,
    dashes,
    legend,
    plain,
    time_label,
    wants_ids,
)
from mcicjm.plots.readings import explain_limits, heights, mark_limits
from mcicjm.results.draws import spread_evenly
from mcicjm.results.incidence import at_risk

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_READINGS_PER_BIN, _MOST_BINS = 30, 12
_END_SYMBOLS = "sXD^v"


def _sample(order: np.ndarray, max_subjects: int | None) -> np.ndarray:
    if max_subjects is not None and not (isinstance(max_subjects, Integral) and max_subjects > 0):
        raise DataError(
            f"max_subjects must be a whole number, 1 or more, or None, not {max_subjects!r}."
        )
    return order[spread_evenly(len(order), max_subjects)]


def _say_sampled(ax: Axes, shown: int, total: int) -> None:
    if shown < total:
        note = f"{shown:,} of {total:,} subjects drawn"
        corner = ("axes fraction", ax.xaxis.label)
        ax.annotate(note, (1, 0), xycoords=corner, ha="right", va="bottom", size=8, color=GREY)


def _status_colours(cohort: Cohort) -> dict[str, str]:
    """The same colour for an event in every plot of a cohort."""
    found = set(() if cohort.status is None else cohort.status)
    colours = {event: colour(k) for k, event in enumerate(sorted(found - {CENSORED}))}
    return colours | ({CENSORED: GREY} if CENSORED in found else {})


def _groups(cohort: Cohort, by: str | None) -> list[tuple[str, str, np.ndarray]]:
    """Each group's name, colour and subjects."""
    if by is None:
        return [("all subjects", colour(0), np.ones(len(cohort), bool))]
    if cohort.status is not None and by == "status":
        return [(name, c, cohort.status == name) for name, c in _status_colours(cohort).items()]
    table, values = cohort.variable(by)
    codes, found = pd.factorize(values, sort=True)
    if table != "subjects" or len(found) > len(COLOURS):
        raise DataError(
            f'by={by!r} must be "status" or a baseline covariate with at most {len(COLOURS)} '
            "values. Group it in a column of subjects."
        )
    groups = [(f"{by} = {label(v)}", colour(k), codes == k) for k, v in enumerate(found)]
    return groups + [(f"{by} missing", GREY, codes < 0)] * bool((codes < 0).any())


def trajectories(
    cohort: Cohort,
    column: str,
    *,
    by: str | None = None,
    max_subjects: int | None = 150,
    ax: Axes | None = None,
) -> Axes:
    """Each subject's readings of a marker as a thin line, under the median of all readings.

    The median is of those still measured, so drop-out bends it. A yes/no marker gets only its
    mean. Readings beyond assay limits are drawn, and counted, at the limit.

    Parameters
    ----------
    cohort
        The data.
    column
        A column of the measurements. For a logarithmic axis, call ``ax.set_yscale("log")``.
    by
        ``"status"`` or a baseline covariate, to colour its groups.
    max_subjects
        How many subjects to draw lines for, or None for all. Medians always use all.
    ax
        The axes to draw on. By default, those of a new figure.
    """
    from matplotlib.collections import LineCollection

    require_cohort(cohort)
    cohort = with_readings(cohort, column)
    readings, groups = cohort.readings(column), _groups(cohort, by)
    subject, time, height = cohort.visit_subject, cohort.visit_time, heights(readings)
    measured = np.unique(subject[readings.observed])
    if not len(measured):
        raise DataError(f"The column {column!r} of measurements has no readings to plot.")
    binary = np.isin(height[readings.observed], (0, 1)).all()
    chosen = measured if binary else _sample(measured, max_subjects)
    shown = readings.observed & np.isin(subject, chosen) & ~binary
    alpha = float(np.clip(3 / np.sqrt(len(chosen)), 0.03, 0.8))

    ax = axes(ax)
    for name, color, members in groups:
        rows = shown & members[subject]
        points = np.c_[time[rows], height[rows]]
        lines = np.split(points, np.flatnonzero(np.diff(subject[rows])) + 1)
        ax.add_collection(LineCollection(lines, colors=color, linewidths=0.7, alpha=alpha))
        lone = rows & (np.bincount(subject[rows], minlength=len(cohort))[subject] == 1)
        ax.plot(time[lone], height[lone], ".", color=color, markersize=3, alpha=alpha)
        mark_limits(ax, time, readings, rows, color=color, markersize=4, alpha=min(2 * alpha, 1))
        own = readings.observed & members[subject]
        _trend(ax, time[own], height[own], "mean" if binary else "median", color, name)
    explain_limits(ax, readings, shown)
    ax.autoscale_view()
    ax.set(xlabel=time_label(cohort.unit), ylabel=plain(column))
    if binary:
        ax.set_ylim(-0.02, 1.02)
    _say_sampled(ax, len(chosen), len(measured))
    legend(ax, outside=True)
    return ax


def _trend(
    ax: Axes, time: np.ndarray, height: np.ndarray, statistic: str, color: str, name: str
) -> None:
    from matplotlib.patheffects import withStroke

    if not len(time):
        return
    # Bins of at least this many readings, with tied times kept together.
    size, ordered = max(_READINGS_PER_BIN, len(time) // _MOST_BINS), np.sort(time)
    edges, start = [], 0
    while start + 2 * size <= len(time):
        edges.append(ordered[start + size - 1])
        start = int(np.searchsorted(ordered, edges[-1], "right"))
    table = pd.DataFrame({"time": time, "height": height}).groupby(np.searchsorted(edges, time))
    halo = [withStroke(linewidth=4.5, foreground="white")]
    x, y = table["time"].median(), table["height"].agg(statistic)
    name = f"{name}: {statistic}"
    ax.plot(x, y, ".-", color=color, linewidth=2.2, path_effects=halo, zorder=3, label=plain(name))


def exams(
    cohort: Cohort, *, max_subjects: int | None = 50, show_ids: bool = False, ax: Axes | None = None
) -> Axes:
    """A timeline per subject, with its examinations and how its follow-up ended.

    Parameters
    ----------
    cohort
        The data.
    max_subjects
        How many subjects to draw, evenly spread over the ends of follow-up, or None for all.
    show_ids
        Whether to label each row with its subject's id.
    ax
        The axes to draw on. By default, those of a new figure.
    """
    require_cohort(cohort)
    shown = cohort.take(_sample(np.argsort(-cohort.exit_time, kind="stable"), max_subjects))
    count, rows = len(shown), np.arange(len(shown))
    ax = axes(ax, height=float(np.clip(1.4 + 0.11 * count, 2.4, 9)))
    size = float(np.clip(250 / count, 1.5, 4.5))
    ax.hlines(rows, shown.entry_time, shown.exit_time, color="#CCCCCC", linewidth=size / 4)
    colours = _status_colours(cohort)
    for k, event in enumerate(name for name in colours if name != CENSORED):
        own, symbol = shown.status == event, _END_SYMBOLS[k % len(_END_SYMBOLS)]
        style = {"color": colours[event], "markersize": 1.5 * size, "label": plain(event)}
        ax.plot(shown.exit_time[own], rows[own], symbol, **style)  # type: ignore[arg-type]
    for name, own, face in [
        ("negative exam", ~shown.exam_positive, "white"),
        ("positive exam", shown.exam_positive, "black"),
    ]:
        if own.any():
            x, y = shown.exam_time[own], shown.exam_subject[own]
            ax.plot(x, y, "o", color="black", mfc=face, ms=0.8 * size, mew=size / 8, label=name)
    named = count if wants_ids(show_ids) else 0
    points = float(np.clip(72 * ax.bbox.height / ax.figure.dpi / count, 1, 7))
    ax.set_yticks(rows[:named], [plain(id) for id in shown.ids[:named]], size=points)
    ax.tick_params(axis="y", length=0)
    ax.set(xlabel=time_label(cohort.unit), ylabel="Subject", ylim=(-1, count))
    _say_sampled(ax, count, len(cohort))
    legend(ax, outside=True)
    return ax


def observed_incidence(cohort: Cohort, *, ax: Axes | None = None) -> Axes:
    """Each event's observed cumulative incidence, with the numbers at risk under the time axis.

    Parameters
    ----------
    cohort
        A cohort with a status. The curves are those of ``mcicjm.observed_incidence``.
    ax
        The axes to draw on. By default, those of a new figure.
    """
    table, ax = results.observed_incidence(cohort), axes(ax)
    colours, clock = _status_colours(cohort), Clock.of(cohort)
    for k, (event, curve) in enumerate(table.groupby("event")):
        # The first step, from nothing, shows the events at the very start.
        x, y = np.r_[clock.start, curve["time"]], np.r_[0, curve["risk"]]
        ax.step(x, y, where="post", color=colours[event], linestyle=dashes(k), label=plain(event))
    end = clock.start + 1.02 * clock.span
    ax.set(xlim=(clock.start, end), ylim=(0, None), ylabel="Observed cumulative incidence")
    ticks = ax.get_xticks()
    ticks = ticks[(ticks >= clock.start) & (ticks <= end)]
    # As a second line of the tick labels, the numbers stay aligned in any layout.
    labels = [f"{t:g}\n({n:,})" for t, n in zip(ticks, at_risk(cohort, ticks), strict=True)]
    ax.set_xticks(ticks, labels)
    ax.set_xlabel(f"{time_label(cohort.unit)}\n(number at risk)")
    legend(ax, loc="upper left")
    return ax
