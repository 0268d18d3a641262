"""From a description and a cohort to plain arrays. This layer knows nothing of PyTensor."""

from mcicjm.design.arrays import Arrays, make_arrays
from mcicjm.design.default_priors import plan_priors
from mcicjm.design.model import Design

__all__ = ["Arrays", "Design", "make_arrays", "plan_priors"]
