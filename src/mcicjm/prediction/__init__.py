"""Questions about a subject's future, and about what has not been seen of its past."""

from mcicjm.prediction.risk import predict_risk

__all__ = ["predict_risk"]
