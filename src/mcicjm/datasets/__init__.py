"""Real and simulated data to try the library on."""

from mcicjm.datasets.pbc import load_pbc

__all__ = ["load_pbc"]
