"""What all plots share: axes, colours, labels and bands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from mcicjm.errors import ModelError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#8C8C8C"
_DASHES = ("-", "--", ":", "-.")


def colour(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def dashes(k: int) -> Any:
    return _DASHES[k % len(_DASHES)]


def axes(ax: Axes | None, width: float = 6.4, height: float = 4.2) -> Axes:
    """The user's axes, or those of a new figure of this size in inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(width, height), layout="constrained")
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: Any) -> str:
    """Text that matplotlib shows as written: it reads $ as mathematics, and hides _labels."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def time_label(unit: str | None) -> str:
    return f"Time ({unit})" if unit else "Time"


def decimal_ticks(axis: Axis) -> None:
    """Label a logarithmic axis with a few plain numbers, once its data are drawn."""
    from matplotlib import ticker

    decades = np.ptp(np.log10(axis.get_view_interval()))
    if decades < 0.7:
        axis.set_major_locator(ticker.MaxNLocator(6))
    else:
        steps = (1, 1.5, 2, 3, 5, 7) if decades < 1.2 else (1, 2, 5) if decades < 3 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def band(
    ax: Axes,
    time: ArrayLike,
    centre: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    color: str,
    label: Any = None,
    **line: Any,
) -> None:
    """A curve with its interval. ``label`` is made plain here, and ``line`` goes to ``plot``."""
    ax.fill_between(time, lower, upper, color=color, alpha=0.16, linewidth=0)
    ax.plot(time, centre, color=color, label=None if label is None else plain(label), **line)


def legend(ax: Axes, outside: bool = False, **options: Any) -> None:
    """A legend, if anything is labelled. ``outside`` puts it in rows above the axes."""
    handles, _ = ax.get_legend_handles_labels()
    if not handles:
        return
    options |= {"frameon": False, "fontsize": "small"}
    if outside:
        options |= {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
        # A legend that is wider than its axes makes a constrained layout squeeze them.
        for columns in range(min(len(handles), 5), 0, -1):
            box = ax.legend(ncols=columns, columnspacing=1.2, **options)
            if box.get_window_extent().width <= ax.bbox.width:
                break
    else:
        box = ax.legend(**options)
    for handle in box.legend_handles:
        if handle is not None:
            handle.set_alpha(1)


def wants_ids(show_ids: object) -> bool:
    """A figure is published, so it names a subject only if asked to in so many words."""
    if not isinstance(show_ids, bool | np.bool_):
        raise ModelError(f"show_ids must be True or False, not {show_ids!r}.")
    return bool(show_ids)
