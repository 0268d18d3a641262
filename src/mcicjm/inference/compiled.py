"""A PyMC model's log density and gradient as a C function, cached across data sets and processes.

nutpie can compile a model itself, but it does so anew in every process and for every number of
subjects. Here all sizes and data reach the function at run time, through a table of addresses.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from nutpie.compile_pymc import address_as_void_pointer
from pytensor.compile import SharedVariable
from pytensor.compile.mode import NUMBA
from pytensor.graph import Constant, FunctionGraph, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

from mcicjm.likelihood import interpret
from mcicjm.likelihood.kernels.vectorised import vectorise

_POINTER = numba.types.CPointer(numba.float64)
_SIGNATURE = numba.int64(numba.uint64, _POINTER, _POINTER, _POINTER, numba.types.voidptr)
# nutpie takes a positive code as a divergence.
_SOURCE = """
def log_density(size, point, gradient, value, addresses):
    table = carray(addresses, {length}, np.int64)
    x = carray(point, np.int64(size))
    {arrays}
    arrays = (x, {names})
    try:
        total, slopes = graph(*arrays)
    except Exception:
        return 1
    value[0] = check = total[()]
    for k in range(len(slopes)):
        gradient[k] = slopes[k]
        check += slopes[k] * 0
    return 0 if np.isfinite(check) else 4
"""
_MODE = NUMBA.including("local_check_parameter_to_ninf_switch").excluding("inplace")


class LogDensity:
    """The density of a flat point: population-level coordinates first, then per-subject ones.

    The former enter through ``centre + rotation @ coordinates``, which lets a diagonal mass matrix
    cope with their correlations. Call ``refresh`` after changing any of the model's data.
    """

    def __init__(
        self, model: pm.Model, variables: Sequence[Any], shapes: Sequence[Any], n_global: int
    ):
        self.values = [model.rvs_to_values[variable] for variable in variables]
        self.shapes, self.n_global = list(shapes), n_global
        self.sizes = np.array([np.prod(shape, dtype=int) for shape in shapes])
        self.centre = pytensor.shared(np.zeros(n_global), "centre")
        self.rotation = pytensor.shared(np.eye(n_global), "rotation")

        point = pt.dvector("point")
        head, tail = pt.split(
            point, pytensor.shared(np.array([n_global, self.size - n_global])), n_splits=2
        )
        joined = pt.concatenate([self.centre + self.rotation @ head, tail])
        pieces = (
            pt.split(joined, pytensor.shared(self.sizes), n_splits=len(shapes))
            if len(shapes) > 1
            else [joined]
        )
        shaped = {
            value: value.type.filter_variable(
                piece
                if len(shape) == 1
                else piece.reshape(pytensor.shared(np.array(shape, int)), ndim=len(shape))
            )
            for value, piece, shape in zip(self.values, pieces, shapes, strict=True)
        }
        total: Any = graph_replace(model.logp(), shaped, strict=False)
        total = pytensor.graph.rewrite_graph(total, include=["stabilize"])
        outputs: Any = [total, pt.grad(total, point)]
        fixed = _data_only(outputs)
        inputs = [variable.type() for variable in fixed]
        outputs = graph_replace(outputs, dict(zip(fixed, inputs, strict=True)))
        self._fixed = interpret([], fixed)
        self.function = _compile(FunctionGraph([point, *inputs], outputs))
        self.table = np.zeros(sum(1 + variable.ndim for variable in inputs), np.int64)
        self.refresh()

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    def refresh(self) -> None:
        self._arrays = [np.asarray(array, order="C") for array in self._fixed()]
        self.table[:] = [n for array in self._arrays for n in (array.ctypes.data, *array.shape)]

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient; minus infinity if either is not finite."""
        point, gradient, value = (
            np.ascontiguousarray(point, float),
            np.empty(self.size),
            np.empty(1),
        )
        pointers = (
            a.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for a in (point, gradient, value)
        )
        failed = self.function.ctypes(self.size, *pointers, self.table.ctypes.data)
        return (-np.inf if failed else float(value[0])), gradient

    def unpack(self, points: np.ndarray) -> list[np.ndarray]:
        """The model's unconstrained variables at points on the last axis, as far as those go."""
        head = self.centre.get_value() + points[..., : self.n_global] @ self.rotation.get_value().T
        ends = np.cumsum(self.sizes)
        return [
            (head if end <= self.n_global else points)[..., end - size : end].reshape(
                *points.shape[:-1], *shape
            )
            for end, size, shape in zip(ends, self.sizes, self.shapes, strict=True)
            if end <= points.shape[-1]
        ]


def _data_only(outputs: Sequence[Any]) -> list[Any]:
    """The largest subgraphs that depend on data alone. They are evaluated only once."""
    known: dict[Any, bool] = {}  # variable -> whether it involves data, if it is free of the point
    found: dict[Any, None] = {}
    for node in toposort(outputs):
        for variable in node.inputs:
            if isinstance(variable, Constant | SharedVariable):
                known[variable] = isinstance(variable, SharedVariable)
        tensors = all(isinstance(output.type, pt.TensorType) for output in node.outputs)
        if tensors and all(variable in known for variable in node.inputs):
            known |= dict.fromkeys(node.outputs, any(known[variable] for variable in node.inputs))
        else:
            found |= dict.fromkeys(variable for variable in node.inputs if known.get(variable))
    return list(found)


def _compile(graph: Any) -> Any:
    _MODE.register((vectorise, 48.9)).optimizer.rewrite(graph)
    function, key = numba_funcify_ensure_cache(graph)
    arrays, at = {}, 0
    for variable in graph.inputs[1:]:
        shape = "".join(f"table[{at + 1 + k}], " for k in range(variable.ndim))
        dtype = "bool_" if variable.dtype == "bool" else variable.dtype
        arrays[f"a{at}"] = f"a{at} = carray(pointer(table[{at}]), ({shape}), np.{dtype})"
        at += 1 + variable.ndim
    source = _SOURCE.format(length=at, arrays="; ".join(arrays.values()), names=", ".join(arrays))
    scope = {
        "np": np,
        "carray": numba.carray,
        "pointer": address_as_void_pointer,
        "graph": function,
    }
    key = key and sha256((key + source).encode()).hexdigest()
    wrapper = compile_numba_function_src(
        source, "log_density", scope | {"__name__": __name__}, cache_key=key
    )
    return numba.cfunc(_SIGNATURE, cache=key is not None)(wrapper)
