"""Plots. Each takes ``ax=`` and returns it, and matplotlib is imported only when one is drawn."""

from mcicjm.plots.accuracy import calibration, decision_curve, roc
from mcicjm.plots.checks import check_hazards, event_residuals, marker_residuals, predictive_check
from mcicjm.plots.cohort import exams, observed_incidence, trajectories
from mcicjm.plots.fits import baseline_hazard, fitted_trajectories, forest, mean_trajectory
from mcicjm.plots.prediction import frontier, patient
from mcicjm.plots.studies import study_baselines, study_coverage, study_estimates
from mcicjm.plots.sweeps import sensitivity_check, sweep

__all__ = [
    "baseline_hazard",
    "calibration",
    "check_hazards",
    "decision_curve",
    "event_residuals",
    "exams",
    "fitted_trajectories",
    "forest",
    "frontier",
    "marker_residuals",
    "mean_trajectory",
    "observed_incidence",
    "patient",
    "predictive_check",
    "roc",
    "sensitivity_check",
    "study_baselines",
    "study_coverage",
    "study_estimates",
    "sweep",
    "trajectories",
]
