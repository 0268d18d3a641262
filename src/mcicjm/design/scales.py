"""From the scale that a formula models, such as log(bili), back to the values in a column."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from mcicjm.design.expressions import called, variable_name
from mcicjm.design.factors import Factor
from mcicjm.design.frames import Frame
from mcicjm.errors import ModelError

_INVERSES: dict[str | None, Callable[..., Any]] = {
    "I": np.asarray, "log": np.exp, "log2": np.exp2, "log10": lambda y: 10.0**y, "log1p": np.expm1,
    "exp": np.log, "sqrt": np.square, "square": np.sqrt, "expit": special.logit,
    "logit": special.expit,
}  # fmt: skip
# For y = left (operator) right: the left side from y and the right, and the right from the left.
_OPERANDS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    ast.Add: (np.subtract, np.subtract),
    ast.Sub: (np.add, lambda y, left: left - y),
    ast.Mult: (np.divide, np.divide),
    ast.Div: (np.multiply, lambda y, left: left / y),
    ast.Pow: (lambda y, right: y ** (1 / right), lambda y, left: np.log(y) / np.log(left)),
}


def column_values(factor: Factor, column: str, values: np.ndarray, frame: Frame) -> np.ndarray:
    """What ``column`` must hold on these rows for ``factor`` to have these values."""
    if variable_name(factor.expression.tree) == column:
        return values
    with np.errstate(all="ignore"):
        found = solve(factor, factor.expression.tree, column, values.astype(float), frame)
    again = factor.raw(frame.replace(given={**frame.given, column: found}))
    if (wrong := ~np.isclose(again, values, rtol=1e-6, atol=1e-9)).any():
        raise ModelError(
            f"The model drew {factor.code} = {values[wrong][0]:.4g} for id "
            f"{frame.table.ids(frame.case[wrong])}, which no value of {column!r} gives. Put the "
            "transformed values in a column of their own, and model that column."
        )
    return found


def solve(factor: Factor, node: ast.expr, column: str, y: np.ndarray, frame: Frame) -> np.ndarray:
    """Like ``column_values`` for one node, but it does not check that the result gives ``y``."""

    def inside(part: ast.expr, value: np.ndarray) -> np.ndarray:
        return solve(factor, part, column, value, frame)

    def holds(part: ast.expr) -> bool:
        return column in map(variable_name, ast.walk(part))

    if variable_name(node) == column:
        return y
    learnt = factor.memory.get("transforms", {}).get(ast.unparse(node), {})
    kind = frame.table.kinds.get(column)
    match node:
        case ast.Call(args=[inner]) if called(node) in _INVERSES:
            return inside(inner, _INVERSES[called(node)](y))
        case ast.Call(args=[inner]) if "mean" in learnt:
            return inside(inner, learnt["mean"] + learnt.get("sd", 1.0) * y)
        case ast.UnaryOp(sign, inner):
            return inside(inner, -y if isinstance(sign, ast.USub) else y)
        case ast.BinOp(left, op, right) if type(op) in _OPERANDS and holds(left) != holds(right):
            own, other = (left, right) if holds(left) else (right, left)
            return inside(own, _OPERANDS[type(op)][holds(right)](y, factor.raw(frame, other)))
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as test], [ast.Constant(str(level))]) if (
            variable_name(left) == column and kind and len(kind.levels) == 2
        ):
            labels = np.array(sorted(kind.levels, key=level.__eq__), object)
            return labels[((y == 1) == isinstance(test, ast.Eq)).astype(int)]
    raise ModelError(
        f"A value of {factor.code!r} does not say what {column!r} is, so that column cannot be "
        "simulated. Put the transformed values in a column of their own, and model that column."
    )
