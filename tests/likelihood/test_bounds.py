"""No arrays reach a kernel that it would overrun. tests/slow tries the ones that do reach it."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
import pytest
from likelihood.kernel_calls import real_calls

import mcicjm as jm
from mcicjm.likelihood import kernels
from mcicjm.likelihood.kernels import bounds
from mcicjm.likelihood.kernels.op import Kernel
from mcicjm.likelihood.program import Program

MODULES = "hazards parameters products recursion survival whitening"
KERNELS = {
    found
    for name in MODULES.split()
    for found in vars(getattr(bounds, name)).values()
    if isinstance(found, Kernel)
}


@pytest.fixture(scope="module")
def calls():
    return real_calls()


def test_every_kernel_of_several_arrays_has_a_check_and_is_tried(calls):
    assert {kernel for kernel, _ in calls} == KERNELS
    assert [kernel.name for kernel in KERNELS if not kernel.check] == ["onset_step"]


@pytest.mark.parametrize("value", [10**9, -2])
def test_positions_outside_their_arrays_are_refused(calls, value):
    for kernel, arrays in calls:
        for k, array in enumerate(arrays):
            if array.dtype.kind == "i" and array.size:
                changed = array.copy()
                changed.flat[0] = value
                if kernel is kernels.combine and len(array) == 1:
                    continue  # The last target sets the size of the result.
                with pytest.raises(jm.ModelError, match=f"in {kernel.name}, "):
                    kernel.run(*arrays[:k], changed, *arrays[k + 1 :])


def test_a_program_checks_once_for_each_change_of_shape(monkeypatch):
    checks, check = [], kernels.ragged_sum.check
    monkeypatch.setattr(kernels.ragged_sum, "check", lambda a: checks.append(1) or check(a))
    values = pt.dvector()
    program = Program([values], kernels.ragged_sum(values, np.array([0, 2, 5]), return_list=True))
    assert [list(program(k * np.ones(5))[0]) for k in (1, 2, 3)] == [[2, 3], [4, 6], [6, 9]]
    assert len(checks) == 1
    for _ in range(2):
        with pytest.raises(jm.ModelError, match="starts does not rise from 0 to 4"):
            program(np.ones(4))


def test_a_family_that_sums_its_density_is_refused():
    @dataclass(frozen=True)
    class Summed(jm.Family):
        def log_density(self, y, eta, p):
            return -((y - eta) ** 2).sum(keepdims=True)

    cohort = jm.Cohort(*jm.datasets.load_pbc()).select([1, 2, 3])
    model = jm.JointModel({"a": jm.Marker("albumin ~ 1", family=Summed())})
    fit = model.at({("a", "Intercept"): 3.5, ("random", "covariance"): [[0.1]]}, cohort)
    with pytest.raises(jm.ModelError, match="one density per reading"):
        jm.with_log_likelihood(fit, cohort)
