"""Reading the arguments by which a user picks subjects, or gives each of them a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data.tables import id_key
from mcicjm.errors import DataError, first_few


def positions_of(ids: Any, among: pd.Index) -> np.ndarray:
    """Where one id or several stand, in rising order."""
    wanted = list(ids) if pd.api.types.is_list_like(ids) else [ids]
    if any(isinstance(id, bool | np.bool_) for id in wanted):
        raise DataError("select takes ids, not True and False. Use select(cohort.ids[mask]).")
    keys = [id_key(id) for id in among]
    known, chosen = set(keys), {id_key(id) for id in wanted}
    if unknown := [id for id in wanted if id_key(id) not in known]:
        raise DataError(
            f"The cohort has no subject with id {first_few(unknown)}. "
            f"Its ids are {first_few(among)}."
        )
    return np.flatnonzero([key in chosen for key in keys])


def read_positions(positions: ArrayLike, count: int) -> np.ndarray:
    """Positions from 0, given as NumPy would index with them."""
    index = np.asarray(positions)
    return np.atleast_1d(np.arange(count)[index if index.size else index.astype(np.int64)])


def read_mask(table: str, mask: ArrayLike | None, count: int) -> np.ndarray:
    """A yes or no for each row, given as booleans or as ones and zeros. None keeps them all."""
    values = np.ones(count, bool) if mask is None else np.asarray(mask)
    if values.shape != (count,) or pd.isna(values).any() or not np.isin(values, (0, 1)).all():
        raise DataError(
            f"{table}= takes a True or False for each of the {count} rows, in the cohort's own "
            f"order. For positions, give np.isin(np.arange({count}), positions)."
        )
    return values.astype(bool)


def time_for_each(name: str, times: ArrayLike, count: int) -> np.ndarray:
    values = np.asarray(times, dtype=float)
    if values.shape not in ((), (count,)) or not (values >= 0).all():
        raise DataError(
            f"{name} must be a time of 0 or more, or one for each of the {count} subjects."
        )
    return np.full(count, values)
