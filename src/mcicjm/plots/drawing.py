"""What all plots share: axes, colours, labels and bands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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
    if outside:
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
        options = place | {"ncols": min(len(handles), 5), "columnspacing": 1.2} | options
    if handles:
        for handle in ax.legend(frameon=False, fontsize="small", **options).legend_handles:
            if handle is not None:
                handle.set_alpha(1)
