"""Real and simulated data to try the library on."""

from mcicjm.datasets.pbc import load_pbc
from mcicjm.datasets.surveillance import (
    simulate_surveillance,
    surveillance_model,
    surveillance_truth,
)

__all__ = ["load_pbc", "simulate_surveillance", "surveillance_model", "surveillance_truth"]
