"""Functions of whole arrays, for graphs that are not compiled.

Without AVX-512, NumPy's own take one number at a time, and three times as long.
"""

from __future__ import annotations

import numpy as np

from mcicjm.likelihood.kernels.elementary import exp, log1p
from mcicjm.likelihood.kernels.op import Kernel, Vector


@Kernel
def exp_each(values: Vector) -> tuple[Vector]:
    result = np.empty(len(values))
    for at in range(len(values)):
        result[at] = exp(values[at])
    return (result,)


@Kernel
def log1p_each(values: Vector) -> tuple[Vector]:
    result = np.empty(len(values))
    for at in range(len(values)):
        result[at] = log1p(values[at])
    return (result,)
