"""What plots with several panels share."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from mcicjm.errors import ModelError, first_few
from mcicjm.results.curves import choose

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: One Axes, or an array or list of them.
type Panels = Any


def panels(ax: Panels, count: int, columns: int = 3) -> tuple[Panels, list[Axes]]:
    """What the plot returns, and that as a list: the user's axes, or those of a new figure."""
    if ax is None:
        import matplotlib.pyplot as plt

        columns = min(columns, count)
        rows = math.ceil(count / columns)
        figure = plt.figure(figsize=(1.6 + 3.6 * columns, 0.6 + 3.2 * rows), layout="constrained")
        made = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
        for own in made:
            own.spines[["top", "right"]].set_visible(False)
        ax = made[0] if count == 1 else np.array(made)
    if len(each := list(np.ravel(ax))) != count:
        raise ModelError(
            f"This plot has {count} panel(s), and ax= gives {len(each)}. Give as many axes, or "
            "choose among the panels with the other options."
        )
    return ax, each


def one_of(option: str, name: str | None, valid: Collection[str]) -> str:
    """The name given, which may be left out if there is no choice."""
    chosen, *others = choose(option, name, list(valid))
    if others:
        raise ModelError(f"Choose one of {first_few(valid, 20)} with {option}=.")
    return chosen


def require(holds: bool, source: str) -> None:
    if not holds:
        raise ModelError(f"This plot takes what mcicjm.{source} returns.")
