"""A graph as a flat list of NumPy calls, for graphs that are built often and run many times.

``pytensor.function`` takes longer to set up than such a graph takes to run, and checks every
node's inputs on every call. Here what depends on the data alone is computed once, so the values of
shared variables must not change afterwards. Nor then do the positions that the kernels are given,
which are checked at the first call, and again if the inputs come in other shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from mcicjm.likelihood.kernels.elementwise import exp_each, log1p_each
from mcicjm.likelihood.kernels.op import Kernel


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return base ** (exponent.item() if exponent.size == 1 else exponent)


def _each(kernel: Kernel) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: kernel.compiled(x.ravel())[0].reshape(x.shape)


_exp, _log1p = _each(exp_each), _each(log1p_each)
_ELEMENTWISE: dict[type, Callable[..., Any]] = {
    ps.Add: lambda *terms: functools.reduce(np.add, terms),
    ps.Mul: lambda *factors: functools.reduce(np.multiply, factors),
    ps.Sub: np.subtract, ps.TrueDiv: np.divide, ps.Neg: np.negative, ps.Pow: _power,
    ps.Exp: _exp, ps.Expm1: np.expm1, ps.Log: np.log, ps.Log1p: _log1p,
    ps.Maximum: np.maximum, ps.Minimum: np.minimum, ps.Switch: np.where,
    ps.Second: lambda shaped, value: np.broadcast_arrays(shaped, value)[1].copy(),
    ps.IsNan: np.isnan, ps.IsInf: np.isinf, ps.LT: np.less,
    ps.Softplus: lambda x: np.maximum(x, 0) + _log1p(_exp(-np.abs(x))),
    ps.Log1mexp: lambda x: np.where(x < -0.7, _log1p(-_exp(x)), np.log(-np.expm1(x))),
}  # fmt: skip


def _call(node: Apply, again: bool = False) -> Callable[..., Sequence[Any]]:
    """What gives a node's outputs from its inputs, at the first call or ``again``."""
    op = node.op
    if isinstance(op, Kernel):
        return op.run_again if again else op.run
    if isinstance(op, DimShuffle) and not op.drop and not op.is_transpose:
        index = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        if list(op.shuffle) == sorted(op.shuffle):
            return lambda value: (np.asarray(value)[index],)
    if isinstance(op, Elemwise) and (function := _ELEMENTWISE.get(type(op.scalar_op))):
        floats = node.inputs[isinstance(op.scalar_op, ps.Switch) :][:2]
        if any(value.type.dtype == "float64" for value in floats):
            return lambda *values: (function(*values),)

    def perform(*values: Any) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, list(values), storage)
        return [cell[0] for cell in storage]

    return perform


class Program:
    """Call it with floats for each input to get the outputs, which must not be written to."""

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._values: list[Any] = [None] * len(inputs)
        self._slots = {variable: k for k, variable in enumerate(inputs)}
        self._constants: dict[Any, int] = {}
        self._checked: list[tuple[int, ...]] | None = None
        steps, seen = [], dict[Any, range]()
        for node in toposort(outputs, blockers=inputs):
            sources = tuple(map(self._slot, node.inputs))
            if (node.op, sources) not in seen:
                first, known = len(self._values), [self._values[k] for k in sources]
                seen[node.op, sources] = range(first, first + len(node.outputs))
                if any(value is None for value in known):
                    self._values += [None] * len(node.outputs)
                    calls = _call(node), _call(node, again=True)
                    steps.append((calls, sources, slice(first, len(self._values))))
                else:
                    with np.errstate(all="ignore"):
                        self._values += _call(node)(*known)
            self._slots |= zip(node.outputs, seen[node.op, sources], strict=True)
        self._outputs = [self._slot(variable) for variable in outputs]
        # Freeing each array after its last use lets the next step reuse memory that is in cache.
        self._steps, needed = list[Any](), set(self._outputs)
        for calls, sources, targets in reversed(steps):
            used = {*sources, *range(targets.start, targets.stop)}
            self._steps.insert(0, (calls, sources, targets, used - needed))
            needed |= used

    def _slot(self, variable: Any) -> int:
        if variable not in self._slots:
            constant = isinstance(variable, Constant)
            value = variable.data if constant else variable.get_value(borrow=True)
            small = constant and isinstance(value, np.ndarray) and value.size == 1
            key = (value.dtype, value.shape, value.item()) if small else variable
            self._slots[variable] = self._constants.setdefault(key, len(self._values))
            self._values.append(value)
        return self._slots[variable]

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        values = [*inputs, *self._values[len(inputs) :]]
        shapes = [np.shape(value) for value in inputs]
        again = shapes == self._checked
        # Impossible histories have log(0), and both sides of a switch are evaluated.
        with np.errstate(all="ignore"):
            for calls, sources, targets, spent in self._steps:
                values[targets] = calls[again](*[values[k] for k in sources])
                for k in spent:
                    values[k] = None
        self._checked = shapes
        return [values[k] for k in self._outputs]
