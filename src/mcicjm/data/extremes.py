"""Numbers that are probably no measurements: codes for a gap, and values far from all others."""

from __future__ import annotations

import numpy as np

_NINES = [10**k - less for k in range(2, 10) for less in (1, 0.1, 0.01)]
_CODES = np.array([*_NINES, 998, 9998, 888, 8888, 777, 7777])
_CODES = np.r_[_CODES, -_CODES, -9]
# A wild value leaves a gap of so many times the range of the rest. If it is positive it must also
# do so on the log scale, or the top of any skewed column would be wild. A small group of the very
# ill can stand well apart there too, so unless the gap is many-fold it must be wider.
_GAP, _LOG_GAP, _WIDE_LOG_GAP, _MANY_FOLD = 3.0, 0.75, 2.5, 15
_FEWEST, _MOST_WILD = 20, 0.05


def is_genuine(name: str, genuine: tuple[str, ...] | bool) -> bool:
    """Whether ``genuine=`` vouches for a column."""
    return genuine if isinstance(genuine, bool) else name in genuine


def is_code(values: np.ndarray) -> np.ndarray:
    """Which values are written like a placeholder, such as 999 or -99."""
    return np.isin(values.round(2), _CODES) & np.isclose(values, values.round(2), 1e-7, 0)


def placeholders(values: np.ndarray, piles: bool = True) -> np.ndarray:
    """The codes that stand apart from the other values, or with ``piles`` are too common."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    coded = is_code(distinct)
    # Beside two or three small whole numbers, a 9 is a code too.
    coded |= (
        (distinct == 9)
        & (counts.sum() >= _FEWEST)
        & np.isin(distinct[distinct != 9], range(4)).all()
    )
    if (~coded).sum() < 2:
        return np.zeros(len(values), bool)
    low, high = distinct[~coded][[0, -1]]
    gap = np.maximum(distinct - high, low - distinct) / (high - low)
    found = (gap > 1) | ((gap > 0.5) & (counts > 1)) | ((distinct < 0) & (low >= 0))
    found &= (counts.sum() >= _FEWEST) | (distinct >= 777) | (distinct <= -99)
    for k in np.flatnonzero(coded & (np.abs(distinct) >= 777) & (counts >= 5) & piles):
        neighbours = np.r_[counts[max(k - 4, 0) : k], counts[k + 1 : k + 5]]
        found[k] |= counts[k] >= 5 * neighbours.max()
    return np.isin(values, distinct[coded & found])


def wild_values(values: np.ndarray) -> np.ndarray:
    """The few values, at either end, that a wide gap parts from all the rest."""
    ordered = np.sort(values[np.isfinite(values)])
    if len(ordered) < _FEWEST:
        return np.zeros(len(values), bool)
    return (values >= _first_wild(ordered)) | (-values >= _first_wild(-ordered[::-1]))


def _first_wild(ordered: np.ndarray) -> float:
    few = int(_MOST_WILD * len(ordered))
    low, below, above = ordered[few], ordered[-few - 1 : -1], ordered[-few:]
    # A rare dose among zeros is not wild: the rest must have a spread of their own.
    kinds = np.cumsum(np.diff(ordered, prepend=np.nan) != 0)[-few - 1 : -1]
    apart = (above - below > _GAP * (below - low)) & (kinds >= 5)
    if low >= 0 and len(positive := ordered[ordered > 0]):
        least = positive[int(_MOST_WILD * len(positive))]
        with np.errstate(all="ignore"):
            needed = np.where(above > _MANY_FOLD * below, _LOG_GAP, _WIDE_LOG_GAP)
            apart &= np.log(above / below) > needed * np.log(below / least)
    return float(above[apart].min(initial=np.inf))
