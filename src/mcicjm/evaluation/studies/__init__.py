"""Checks of a fit, sweeps over the sensitivity, and simulation studies."""

from mcicjm.evaluation.studies.checks import predictive_check
from mcicjm.evaluation.studies.identification import SensitivityCheck, check_sensitivity
from mcicjm.evaluation.studies.performance import Study, load_study
from mcicjm.evaluation.studies.residuals import event_residuals, marker_residuals
from mcicjm.evaluation.studies.simulations import simulation_study
from mcicjm.evaluation.studies.sweeps import Sweep, sweep_sensitivity

__all__ = [
    "SensitivityCheck",
    "Study",
    "Sweep",
    "check_sensitivity",
    "event_residuals",
    "load_study",
    "marker_residuals",
    "predictive_check",
    "simulation_study",
    "sweep_sensitivity",
]
