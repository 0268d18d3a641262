"""Scores of a fit: its likelihood for subjects left out, and the accuracy of its risks."""

from mcicjm.evaluation.scores.comparison import compare, information_criteria, loo
from mcicjm.evaluation.scores.marginal import with_log_likelihood

__all__ = ["compare", "information_criteria", "loo", "with_log_likelihood"]
