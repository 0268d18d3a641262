"""The mathematics of a joint model in PyTensor, and the compiled kernels under it."""

from mcicjm.likelihood.density import Density
from mcicjm.likelihood.evaluator import Evaluator
from mcicjm.likelihood.graph import Graph, interpret
from mcicjm.likelihood.sites import Sites

__all__ = ["Density", "Evaluator", "Graph", "Sites", "interpret"]
