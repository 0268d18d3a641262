"""Posterior intervals, as every table gives them."""

from __future__ import annotations

import numpy as np

from mcicjm.errors import ModelError
from mcicjm.spec.base import is_number


def interval(draws: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    """``lower`` and ``upper`` of the equal-tailed interval of draws on the first axis."""
    if not (is_number(prob) and 0 < prob < 1):
        raise ModelError(f"prob must lie between 0 and 1, as 0.95 does, not {prob!r}.")
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    return {"lower": lower, "upper": upper}


def moments(draws: np.ndarray, prob: float) -> dict[str, np.ndarray]:
    """``mean``, ``sd``, ``lower`` and ``upper`` of draws on the first axis."""
    sd = draws.std(axis=0, ddof=int(len(draws) > 1))
    return {"mean": draws.mean(axis=0), "sd": sd, **interval(draws, prob)}
