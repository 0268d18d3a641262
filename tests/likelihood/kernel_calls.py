"""Real calls of every kernel, and spoilt copies of them.

Run as a script under NUMBA_BOUNDSCHECK=1, it tries the copies that the checks let through.
"""

import warnings
from unittest import mock

import numpy as np
import pytensor.tensor as pt
from inference.shifts import cohort_of, level_model, shifted_tables

import mcicjm as jm
from mcicjm.inference.graph import Posterior
from mcicjm.likelihood import interpret
from mcicjm.likelihood.kernels.op import Kernel

LARGEST = 2**63 - 1


def real_calls():
    """Pairs of a kernel and its arrays, from the densities and gradients of two models."""
    coupled = jm.JointModel(
        {"psa": jm.Marker("log2_psa ~ time", random="time")},
        {
            "progression": jm.HiddenEvent("value(psa)", sensitivity=0.75),
            "treatment": jm.Event("value(psa) + onset(progression)"),
        },
    )
    studies = [
        (coupled, jm.datasets.simulate_surveillance(43, random_seed=1).cohort),
        (level_model(), cohort_of(*shifted_tables(21, 0, late=True))),
    ]
    calls, run = [], Kernel.run

    def recording(kernel, *arrays):
        calls.append((kernel, kernel._ordered(arrays)))
        return run(kernel, *arrays)

    for model, cohort in studies:
        with warnings.catch_warnings(action="ignore", category=jm.DataWarning):
            posterior = Posterior(*model._prepare(cohort))
        (readings,) = posterior.as_values([posterior.density.of_readings()])
        total, values = posterior.model.logp() + readings.sum(), posterior.model.value_vars
        point = posterior.model.initial_point()
        with mock.patch.object(Kernel, "run", recording):
            interpret(values, [total, *pt.grad(total, values)])(*(point[v.name] for v in values))
    return calls


def spoilt(arrays, rng):
    """Copies in which one array has another length on one axis, or one position is changed."""
    for k, array in enumerate(arrays):
        changed = []
        for axis, size in enumerate(array.shape):
            for length in {0, 1, size // 2, max(size - 1, 0), size + 1, size + 8, 2 * size} - {
                size
            }:
                changed.append(
                    np.resize(array, (*array.shape[:axis], length, *array.shape[axis + 1 :]))
                )
        if array.dtype.kind == "i" and array.size:
            for place in [0, -1, *rng.integers(array.size, size=12)]:
                own = array.flat[place]
                for value in (own - 1, own + 1, -1, -2, array.max() + 1, 10**5, LARGEST):
                    changed.append(array.copy())
                    changed[-1].flat[place] = value
        for other in changed:
            yield [other if j == k else own for j, own in enumerate(arrays)]


if __name__ == "__main__":
    rng, counts = np.random.default_rng(0), {"accepted": 0, "refused": 0, "would overrun": 0}
    for kernel, arrays in real_calls():
        for copy in spoilt(arrays, rng):
            huge = any((array == LARGEST).any() for array in copy if array.dtype.kind == "i")
            if huge and kernel.name in ("combine", "ragged_sum_gradient"):
                continue  # A position sets the size of their result, which NumPy then refuses.
            try:
                kernel.run(*copy)
                counts["accepted"] += 1
            except jm.ModelError:
                counts["refused"] += 1
                if not huge:
                    try:
                        kernel.run_again(*copy)
                    except (IndexError, ValueError, ZeroDivisionError):
                        counts["would overrun"] += 1
    print(*counts.values())
