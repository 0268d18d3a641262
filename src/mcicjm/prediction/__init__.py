"""Questions about a subject's future, and about what has not been seen of its past."""

from mcicjm.prediction.crossing import predict_crossing
from mcicjm.prediction.hidden import undetected_risk
from mcicjm.prediction.markers import predict_marker
from mcicjm.prediction.population import cumulative_incidence
from mcicjm.prediction.risk import predict_risk
from mcicjm.prediction.schedules import exam_frontier, plan_exams

__all__ = [
    "cumulative_incidence",
    "exam_frontier",
    "plan_exams",
    "predict_crossing",
    "predict_marker",
    "predict_risk",
    "undetected_risk",
]
