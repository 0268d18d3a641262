"""Draws from one prior, outside any model."""

from __future__ import annotations

from typing import Any

import numpy as np

from mcicjm.errors import ModelError
from mcicjm.runtime import TURN, importing
from mcicjm.spec import Prior

DRAWS = 40_000


def draw_from(prior: Prior) -> np.ndarray:
    """Enough draws to stand for the distribution. They are the same in every call."""
    with importing():
        from mcicjm.likelihood import INTERPRETED  # isort: skip
        import pymc as pm

    # The name may come from a file.
    kind: Any = getattr(pm, prior.distribution, None)
    if not hasattr(kind, "dist"):
        raise ModelError(f"The prior {prior} is no distribution of PyMC.")
    with TURN:
        return pm.draw(kind.dist(**prior.parameters, size=DRAWS), random_seed=0, mode=INTERPRETED)
