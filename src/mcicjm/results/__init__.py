"""Tables read from a fit, and the observed incidence to hold them against."""

from mcicjm.results.hazards import baseline_hazard
from mcicjm.results.incidence import observed_incidence
from mcicjm.results.model_of import model_of
from mcicjm.results.parameters import hazard_ratios, prior_table, summary
from mcicjm.results.subjects import imputed, random_effects
from mcicjm.results.trajectories import fitted_trajectories, mean_trajectory

__all__ = [
    "baseline_hazard",
    "fitted_trajectories",
    "hazard_ratios",
    "imputed",
    "mean_trajectory",
    "model_of",
    "observed_incidence",
    "prior_table",
    "random_effects",
    "summary",
]
