"""Plots. Each takes ``ax=`` and returns it, and matplotlib is imported only when one is drawn."""

from mcicjm.plots.accuracy import calibration, roc
from mcicjm.plots.cohort import exams, incidence, trajectories
from mcicjm.plots.fits import baseline_hazard, fitted_trajectories, forest, mean_trajectory
from mcicjm.plots.prediction import frontier, patient

__all__ = [
    "baseline_hazard",
    "calibration",
    "exams",
    "fitted_trajectories",
    "forest",
    "frontier",
    "incidence",
    "mean_trajectory",
    "patient",
    "roc",
    "trajectories",
]
