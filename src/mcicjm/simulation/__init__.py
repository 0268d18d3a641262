"""Cohorts drawn from a fit, with the truth that their records hide."""

from mcicjm.simulation.cohorts import Simulation, simulate

__all__ = ["Simulation", "simulate"]
