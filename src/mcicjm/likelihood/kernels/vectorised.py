"""A graph rewrite that swaps exp, log and their kin for versions whose loops vectorise.

Families are written in ordinary PyTensor, and get this speed when a model is compiled.
"""

from __future__ import annotations

from typing import Any

import numba
import pytensor.scalar as ps
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.tensor.elemwise import Elemwise

from mcicjm.likelihood.kernels.elementary import exp, log, log1p
from mcicjm.likelihood.kernels.op import source_hash


def _exp(x: float) -> float:
    return exp(x)


def _log(x: float) -> float:
    return log(x)


def _log1p(x: float) -> float:
    return log1p(x)


def _softplus(x: float) -> float:
    return (x if x > 0 else 0.0) + log1p(exp(-abs(x)))


def _sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


_FUNCTIONS = {
    ps.Exp: _exp,
    ps.Log: _log,
    ps.Log1p: _log1p,
    ps.Softplus: _softplus,
    ps.Sigmoid: _sigmoid,
}
_VERSION = source_hash("elementary.py", "vectorised.py")


class Vectorised(ps.UnaryScalarOp):
    """A scalar function with another implementation in Numba."""

    def __init__(self, original: Any) -> None:
        self.name, self.original = f"vectorised_{original}", original

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vectorised) and self.original == other.original

    def __hash__(self) -> int:
        return hash(self.name)

    def impl(self, x: Any) -> Any:
        return self.original.impl(x)

    def c_code(self, *args: Any) -> str:
        """PyTensor fuses only operations that have C code."""
        return self.original.c_code(*args)


@register_funcify_and_cache_key(Vectorised)
def _implement(op: Vectorised, **_: Any) -> tuple[Any, str]:
    # Compiled on its own, so that the graph's fast-math flags cannot reorder the arithmetic.
    options = {"forceinline": True, "fastmath": False, "error_model": "numpy"}
    return numba.njit(**options)(_FUNCTIONS[type(op.original)]), f"{op.name}_{_VERSION}"


class Inlined(ps.Composite):
    """Fused scalar functions. LLVM would call a long one per element, and so not vectorise it."""


@register_funcify_and_cache_key(Inlined)
def _implement_inlined(op: Inlined, **options: Any) -> tuple[Any, str | None]:
    implement: Any = numba_funcify_and_cache_key.dispatch(ps.Composite)
    function, key = implement(op, **options)
    return numba_njit(function.py_func, forceinline=True), key


@node_rewriter([Elemwise])
def _inline(graph: Any, node: Any) -> list[Any] | None:
    fused = node.op.scalar_op
    if type(fused) is ps.Composite and any(
        isinstance(part.op, Vectorised) for part in fused.fgraph.apply_nodes
    ):
        return Elemwise(Inlined(fused.inputs, fused.outputs)).make_node(*node.inputs).outputs
    return None


@node_rewriter([Elemwise])
def _swap(graph: Any, node: Any) -> list[Any] | None:
    argument = node.inputs[0]
    if type(node.op.scalar_op) in _FUNCTIONS and argument.dtype == "float64" and argument.ndim:
        return [Elemwise(Vectorised(node.op.scalar_op))(argument)]
    return None


vectorise = in2out(_swap, name="mcicjm_vectorise")
inline = in2out(_inline, name="mcicjm_inline")
