"""The ``random_seed`` option, read in one way wherever it is taken."""

from __future__ import annotations

import numpy as np

from mcicjm.errors import ModelError

type Seed = int | np.random.Generator | None


def generator(random_seed: Seed) -> np.random.Generator:
    """The stream that a seed stands for. A Generator is its own, so it advances as it is used."""
    try:
        return np.random.default_rng(random_seed)
    except (TypeError, ValueError):
        raise ModelError(
            f"random_seed must be a Generator or a whole number from 0, not {random_seed!r}."
        ) from None


def whole_seed(random_seed: Seed) -> int:
    """One number from that stream, for work that must start it again, or in another process."""
    return int(generator(random_seed).integers(2**63))
