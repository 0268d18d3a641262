"""A table of risks with a row per posterior draw, in place of its intervals."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mcicjm.prediction.landmarks import Sampling, check_rows

if TYPE_CHECKING:
    from mcicjm.likelihood.importance import Samples


class ByDraw:
    """Gathers each draw's values for a table with a row per subject and time of ``grid``."""

    def __init__(self, sampling: Sampling, grid: np.ndarray, *names: str) -> None:
        self._draws = len(sampling.draws)
        check_rows(grid.size * self._draws)
        shape = (*grid.shape, self._draws)
        self._columns = {name: np.full(shape, np.nan) for name in [*names, "ess"]}

    def add(
        self, subjects: np.ndarray, part: Samples, piece: slice = slice(None), **chances: np.ndarray
    ) -> None:
        """Each of ``chances`` is shaped (times, subjects, draws, samples)."""
        for name, values in chances.items():
            self._columns[name][subjects, piece] = np.minimum(part.by_draw(values), 1).swapaxes(
                0, 1
            )
        self._columns["ess"][subjects] = part.ess[:, None]

    def expand(self, table: pd.DataFrame) -> pd.DataFrame:
        """What the table leaves empty stays so."""
        rows = table.drop(columns=["lower", "upper"]).take(table.index.repeat(self._draws))
        rows = rows.reset_index(drop=True)
        for name, values in self._columns.items():
            rows[name] = np.where(rows[name].isna(), np.nan, values.ravel())
        first = min(map(list(rows).index, self._columns))
        rows.insert(first, "draw", np.tile(np.arange(self._draws), len(table)))
        return rows
