"""Scores of a fit: its likelihood for subjects left out, and the accuracy of its risks."""

from mcicjm.evaluation.scores.accuracy_curves import calibration, decision_curve, roc
from mcicjm.evaluation.scores.comparison import compare, information_criteria, loo
from mcicjm.evaluation.scores.external import validate
from mcicjm.evaluation.scores.marginal import with_log_likelihood
from mcicjm.evaluation.scores.measures import accuracy
from mcicjm.evaluation.scores.risks import score_exams, score_risks
from mcicjm.evaluation.scores.validation import (
    CrossValidation,
    cross_validate,
    held_out_score,
    refit_loo,
)

__all__ = [
    "CrossValidation",
    "accuracy",
    "calibration",
    "compare",
    "cross_validate",
    "decision_curve",
    "held_out_score",
    "information_criteria",
    "loo",
    "refit_loo",
    "roc",
    "score_exams",
    "score_risks",
    "validate",
    "with_log_likelihood",
]
