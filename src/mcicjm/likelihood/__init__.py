"""The mathematics of a joint model in PyTensor, and the compiled kernels under it.

Python lets a thread into a module of a package that another thread is still loading. So a module
that other layers import by its own name first takes something from here, and PyTensor only from
here, which makes it wait.
"""

from mcicjm.errors import unwritable_cache
from mcicjm.runtime import importing

with importing():
    try:
        import pytensor.link.numba.cache  # noqa: F401
        import pytensor.tensor as pt
        from pytensor.tensor import TensorVariable as Tensor
    except (OSError, ValueError) as error:
        # PyTensor makes its folders as it is imported.
        if "compiledir" in str(error) or getattr(error, "errno", None):
            raise unwritable_cache(error) from error
        raise

    from mcicjm.likelihood import disk_cache
    from mcicjm.likelihood.density import Density
    from mcicjm.likelihood.evaluator import MOST_SPLITS, QUADRATURE_TOLERANCE, Evaluator
    from mcicjm.likelihood.graph import INTERPRETED, Graph, interpret
    from mcicjm.likelihood.sites import Sites

    disk_cache.install()

__all__ = [
    "INTERPRETED",
    "MOST_SPLITS",
    "QUADRATURE_TOLERANCE",
    "Density",
    "Evaluator",
    "Graph",
    "Sites",
    "Tensor",
    "interpret",
    "pt",
]
