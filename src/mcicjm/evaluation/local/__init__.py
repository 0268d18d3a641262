"""A fit on a cohort of one's own: what it needs, whether its hazards hold, and recalibration."""

from mcicjm.evaluation.local.assumptions import HazardChecks, check_hazards
from mcicjm.evaluation.local.recalibration import recalibrate

__all__ = ["HazardChecks", "check_hazards", "recalibrate"]
