"""A PyMC model's log density and gradient as a C function, cached across data sets and processes.

nutpie can compile a model itself, but it does so anew in every process and for every number of
subjects. Here all sizes and data reach the function at run time, through a table of addresses.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numba.core import event
from nutpie.compile_pymc import address_as_void_pointer
from pytensor import config
from pytensor.compile import SharedVariable
from pytensor.compile.mode import NUMBA
from pytensor.graph import Constant, FunctionGraph, clone_replace, graph_replace, rewrite_graph
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key

from mcicjm.likelihood import interpret
from mcicjm.likelihood.kernels.op import Kernel
from mcicjm.likelihood.kernels.vectorised import inline, vectorise
from mcicjm.likelihood.program import Program
from mcicjm.runtime import interrupts_held

_POINTER = numba.types.CPointer(numba.float64)
_SIGNATURE = numba.int64(numba.uint64, _POINTER, _POINTER, _POINTER, numba.types.voidptr)
MODE = NUMBA.including("local_check_parameter_to_ninf_switch", "local_remove_all_assert")
# In PyTensor 3.4, fusing indexed writes without in-place checks can leave a cycle in the graph,
# and the distributor prints tracebacks for products with booleans.
MODE = MODE.excluding("inplace", "fuse_indexed_into_elemwise", "local_greedy_distributor").register(
    (vectorise, 48.9), (inline, 99)
)
# nutpie takes a positive result as a divergence.
_SOURCE = """
def log_density(size, point, gradient, value, addresses):
    table = carray(addresses, {length}, np.int64)
    head, tail, rank = table[0], np.int64(size) - table[0], table[1]
    affine = carray(pointer(table[2]), (head + 1, head + rank), np.float64)
    shifts = carray(pointer(table[3]), (rank, tail), np.float64)
    small, unrotated = np.empty(head + rank), np.empty(head + tail)
    for k in range(head + rank):
        small[k] = affine[head, k]
    for j in range(head):
        for k in range(head + rank):
            small[k] += affine[j, k] * point[j]
    for k in range(head + tail):
        unrotated[k] = small[k] if k < head else point[k]
    for j in range(rank):
        add_multiple(unrotated[head:], shifts[j], small[head + j])
    base = np.int64(unrotated.ctypes.data)
    {arrays}
    inputs = ({names},)
    try:
        results = graph(*inputs)
    except Exception:
        return 1
    at = 0
    {gradients}
    slopes = carray(gradient, len(unrotated))
    for k in range(head + rank):
        small[k] = slopes[k] if k < head else inner(shifts[k - head], slopes[head:])
    for j in range(head):
        slopes[j] = inner(affine[j], small)
    value[0] = results[0][()]
    # Reading `unrotated` here also keeps it alive while the graph's inputs point into it.
    return 0 if np.isfinite(value[0] + inner(slopes, unrotated)) else 4
"""
_GRADIENT = """
    part = results[{}].ravel()
    for k in range(len(part)):
        gradient[at + k] = part[k]
    at += len(part)
"""


@numba.njit(fastmath={"reassoc", "contract"})
def _inner(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for k in range(len(left)):
        total += left[k] * right[k]
    return total


@numba.njit
def _add_multiple(target: np.ndarray, source: np.ndarray, factor: float) -> None:
    for k in range(len(target)):
        target[k] += source[k] * factor


class LogDensity:
    """The density of a flat point: population-level coordinates first, then per-subject ones.

    With w the former, the model's variables are ``centre + rotation @ w``, and the per-subject
    coordinates plus ``w @ loadings @ shifts``. This linear map lets a diagonal mass matrix cope
    with correlations. Call ``refresh`` after changing it, or any of the model's data.
    """

    def __init__(
        self, model: pm.Model, variables: Sequence[Any], shapes: Sequence[Any], n_global: int
    ) -> None:
        self.values = [model.rvs_to_values[variable] for variable in variables]
        self.shapes, self.n_global = list(shapes), n_global
        self.sizes = np.array([np.prod(shape, dtype=int) for shape in shapes])
        self.size = int(self.sizes.sum())
        self.centre, self.rotation = np.zeros(n_global), np.eye(n_global)
        self.loadings, self.shifts = np.zeros((n_global, 0)), np.zeros((0, self.size - n_global))

        total = model.logp()
        self._data = [v for v in graph_inputs([total]) if isinstance(v, SharedVariable)]
        self._kernels = [n.outputs[0] for n in toposort([total]) if isinstance(n.op, Kernel)]
        self._checked: list[Any] | None = None
        self._compiled = _compiled(total, self.values, self._data)
        self.function = self._compiled.function
        self.refresh()

    def _check(self, data: Sequence[np.ndarray]) -> None:
        """Compiled kernels check nothing, so run them once on any new shapes or positions."""
        layout = [array.shape if array.dtype.kind == "f" else array for array in data]
        if self._checked is None or not all(map(np.array_equal, layout, self._checked)):
            Program(self.values, self._kernels)(*map(np.zeros, self.shapes))
            self._checked = layout

    def refresh(self) -> None:
        data = [np.asarray(variable.get_value(borrow=True)) for variable in self._data]
        self._check(data)
        values = self._compiled.derive(*data)
        arrays: list[Any] = [np.asarray(value, order="C") for value in values]
        constant = np.r_[self.centre, np.zeros(len(self.shifts))]
        affine = np.vstack([np.c_[self.rotation.T, self.loadings], constant])
        maps = [np.ascontiguousarray(array) for array in (affine, self.shifts)]
        header = (self.n_global, len(self.shifts), *(array.ctypes.data for array in maps))
        offsets = 8 * (np.cumsum(self.sizes) - self.sizes)
        entries = [(offset, *shape) for offset, shape in zip(offsets, self.shapes, strict=True)]
        entries += [(array.ctypes.data, *array.shape) for array in arrays]
        self.table = np.concatenate([header, *entries], dtype=np.int64)
        self._alive = arrays, maps

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient; minus infinity if either is not finite."""
        point = np.ascontiguousarray(point, float).reshape(self.size)
        arrays = point, np.zeros(self.size), np.empty(1)
        pointers = (ctypes.byref(ctypes.c_double.from_buffer(array)) for array in arrays)
        failed = self.function.ctypes(self.size, *pointers, self.table.ctypes.data)
        return (-np.inf if failed else float(arrays[2][0])), arrays[1]

    def unpack(self, points: np.ndarray) -> list[np.ndarray]:
        """The model's unconstrained variables at points on the last axis, as far as those go."""
        w, tail = points[..., : self.n_global], points[..., self.n_global :]
        tail = tail + w @ self.loadings @ self.shifts if tail.size else tail
        points = np.concatenate([self.centre + w @ self.rotation.T, tail], axis=-1)
        found = []
        for end, size, shape in zip(np.cumsum(self.sizes), self.sizes, self.shapes, strict=True):
            if end <= points.shape[-1]:
                found.append(points[..., end - size : end].reshape(points.shape[:-1] + shape))
        return found


class _Compiled:
    """A log density's C function, and ``derive``, which makes its arrays from the model's data."""

    def __init__(self, total: Any, values: Sequence[Any], data: Sequence[Any]) -> None:
        # Stand-ins, so that no model's data are kept alive here.
        self.inputs = [variable.type() for variable in [*values, *data]]
        swaps = dict(zip([*values, *data], self.inputs, strict=True))
        self.total = clone_replace(total, swaps)
        values, data = self.inputs[: len(values)], self.inputs[len(values) :]
        total = rewrite_graph(self.total, include=["stabilize"], clone=True)
        slopes: Any = pt.grad(total, values, disconnected_inputs="ignore")
        fixed = _data_only([total, *slopes], data)
        arrays = [variable.type() for variable in fixed]
        outputs: Any = graph_replace([total, *slopes], dict(zip(fixed, arrays, strict=True)))
        self.function = _compile(FunctionGraph([*values, *arrays], outputs), len(values))
        derived = interpret(data, [variable for variable in fixed if variable.owner])

        def derive(*given: np.ndarray) -> list[np.ndarray]:
            found = iter(derived(*given))
            return [next(found) if v.owner else given[data.index(v)] for v in fixed]

        self.derive = derive


_RECENT = deque[_Compiled](maxlen=8)


def _compiled(total: Any, values: Sequence[Any], data: Sequence[Any]) -> _Compiled:
    """Finding a function in the disk cache takes a second of rewriting, which refits are spared."""
    inputs = [*values, *data]
    for known in _RECENT:
        alike = [v.type for v in inputs] == [v.type for v in known.inputs]
        if alike and equal_computations([total], [known.total], inputs, known.inputs):
            return known
    _RECENT.append(_Compiled(total, values, data))
    return _RECENT[-1]


def _data_only(outputs: Sequence[Any], data: Sequence[Any]) -> list[Any]:
    """The largest subgraphs that depend on data alone. They are evaluated only once."""
    known = dict.fromkeys(data, True)  # of what is free of the point: whether it involves data
    found: dict[Any, None] = {}
    for node in toposort(outputs):
        for variable in node.inputs:
            if isinstance(variable, Constant):
                known[variable] = False
        tensors = all(isinstance(output.type, pt.TensorType) for output in node.outputs)
        if tensors and all(variable in known for variable in node.inputs):
            known |= dict.fromkeys(node.outputs, any(known[variable] for variable in node.inputs))
        else:
            found |= dict.fromkeys(variable for variable in node.inputs if known.get(variable))
    return list(found)


class _StopBetweenPasses(event.Listener):
    """Ctrl-C that strikes inside LLVM is lost, and so is the code that LLVM was handing over."""

    def __init__(self, waiting: list[KeyboardInterrupt]) -> None:
        self._waiting = waiting

    def on_start(self, _: Any) -> None:
        if self._waiting and threading.current_thread() is threading.main_thread():
            raise self._waiting[0]

    def on_end(self, _: Any) -> None:
        pass


def _compile(graph: Any, n_values: int) -> Any:
    MODE.optimizer.rewrite(graph)
    function, key = numba_funcify_and_cache_key(graph)
    arrays, at = {}, 4
    for k, variable in enumerate(graph.inputs):
        address = f"{'base + ' * (k < n_values)}table[{at}]"
        shape = "".join(f"table[{at + 1 + axis}], " for axis in range(variable.ndim))
        dtype = "bool_" if variable.dtype == "bool" else variable.dtype
        arrays[f"a{k}"] = f"a{k} = carray(pointer({address}), ({shape}), np.{dtype})"
        at += 1 + variable.ndim
    gradients = "".join(_GRADIENT.format(k + 1) for k in range(n_values))
    source = _SOURCE.format(
        length=at, arrays="; ".join(arrays.values()), names=", ".join(arrays), gradients=gradients
    )
    scope = {"np": np, "carray": numba.carray, "pointer": address_as_void_pointer}
    scope |= {
        "graph": function,
        "inner": _inner,
        "add_multiple": _add_multiple,
        "__name__": __name__,
    }
    key = key and sha256(f"{key}{source}{config.numba__fastmath}".encode()).hexdigest()
    wrapper = compile_numba_function_src(source, "log_density", scope, cache_key=key)
    with (
        interrupts_held() as waiting,
        event.install_listener("numba:run_pass", _StopBetweenPasses(waiting)),
    ):
        return numba.cfunc(_SIGNATURE, cache=key is not None)(wrapper)
