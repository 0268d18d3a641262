"""Rows that belong to groups of unequal size, laid end to end."""

from __future__ import annotations

from typing import Any

import numpy as np


def starts_of(groups: np.ndarray, count: int) -> np.ndarray:
    """Where each of ``count`` groups begins in a sorted array, and where the last ends."""
    return np.searchsorted(groups, np.arange(count + 1))


def ranks_of(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end, each element's group and its place in it."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (np.cumsum(counts) - counts)[group]


def rows_of(groups: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each chosen group in turn, and each row's place among the chosen."""
    starts = starts_of(groups, chosen.max(initial=-1) + 1)
    place, rank = ranks_of(np.diff(starts)[chosen])
    return starts[chosen][place] + rank, place


def ordered_key(case: np.ndarray, time: Any) -> np.ndarray:
    """One array that sorts by case and then by time, exactly: NumPy orders complex numbers so."""
    key = np.empty(np.broadcast(case, time).shape, complex)
    key.real, key.imag = case, time
    return key
