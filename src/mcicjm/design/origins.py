"""Polynomials in time, restated around the start of follow-up.

On an age or calendar clock, the intercept of ``y ~ time`` lies far outside the data. Parameters
keep the meaning that the formula gives them, but default priors and loadings apply to the
coefficients of 1, (t - start), (t - start)**2 and so on, which no shift of the clock changes.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence

import numpy as np

from mcicjm.design.expressions import called, variable_name
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import Column


def _monomial(node: ast.expr, time_name: str) -> tuple[float, int] | None:
    """(c, d), if this expression is c * time ** d."""
    if variable_name(node) == time_name:
        return 1.0, 1
    match node:
        case ast.Constant(int(number) | float(number)) if number:
            return float(number), 0
        case ast.Call(args=[inner]) if called(node) == "I":
            return _monomial(inner, time_name)
        case ast.Call(args=[inner]) if called(node) == "square":
            return _monomial(ast.BinOp(inner, ast.Mult(), inner), time_name)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if 0 < power < 10:
            found = _monomial(base, time_name)
            return found and (found[0] ** power, found[1] * power)
        case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
            first, second = _monomial(left, time_name), _monomial(right, time_name)
            if first and second and isinstance(operator, ast.Mult):
                return first[0] * second[0], first[1] + second[1]
            if first and second and not second[1]:
                return first[0] / second[0], first[1]
    return None


def recentring(columns: Sequence[Column], time_name: str, start: float) -> np.ndarray:
    """The matrix A for which ``columns @ A`` have ``time - start`` in place of ``time``.

    So A takes coefficients at the start to those of the formula. A power of time whose lower
    powers are absent, as in ``0 + time``, says something about time 0 and stays as it is.
    """
    terms: dict[tuple[frozenset[object], int], tuple[int, float]] = {}
    for j, column in enumerate(columns):
        others, scale, degree = set(), 1.0, 0
        for part in column.parts:
            factor = part.factor
            plain = isinstance(factor, Factor) and not factor.wrapper
            if plain and (found := _monomial(factor.expression.tree, time_name)):
                scale, degree = scale * found[0], degree + found[1]
            else:
                others.add(part)
        terms[frozenset(others), degree] = j, scale
    matrix = np.eye(len(columns))
    for (group, degree), (j, scale) in terms.items():
        if all((group, lower) in terms for lower in range(degree)):
            for lower in range(degree):
                k, own = terms[group, lower]
                matrix[k, j] = math.comb(degree, lower) * (-start) ** (degree - lower) * scale / own
    return matrix
