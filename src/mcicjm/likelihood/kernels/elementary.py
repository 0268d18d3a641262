"""Exponential and logarithm without calls or branches, for floats and for lanes.

The C library's versions take one number at a time, which made them most of a gradient's cost.
These inline and vectorise, are accurate to a few units in the last place, and treat zero,
subnormal numbers, infinity and NaN as NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mcicjm.likelihood.kernels.lanes import WIDTH, call_llvm, lanes

# ln 2 in two parts, the first with trailing zero bits so that its multiples are exact.
_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
# Adding this rounds a small number to an integer, and leaves it in the lowest bits.
_ROUND = 1.5 * 2.0**52


def _bits_of(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _integers(value: Any) -> Any:
    scalar = ir.IntType(64)
    return ir.VectorType(scalar, WIDTH) if isinstance(value.type, ir.VectorType) else scalar


def _if(builder: Any, value: Any, test: str, bound: float, then: Any, otherwise: Any) -> Any:
    then, otherwise = (value.type(v) if isinstance(v, float) else v for v in (then, otherwise))
    return builder.select(builder.fcmp_ordered(test, value, value.type(bound)), then, otherwise)


def _multiply_add(builder: Any, x: Any, factor: Any, term: Any) -> Any:
    values = (x.type(v) if isinstance(v, float) else v for v in (x, factor, term))
    return call_llvm(builder, "fmuladd", *values)


def _polynomial(builder: Any, x: Any, coefficients: Sequence[Any]) -> Any:
    """Estrin's scheme, whose independent pairs keep the processor's pipelines full."""
    while len(coefficients) > 1:
        low, high = coefficients[::2], coefficients[1::2]
        pairs = [_multiply_add(builder, x, b, a) for a, b in zip(low, high, strict=False)]
        coefficients, x = [*pairs, *low[len(high) :]], builder.fmul(x, x)
    return coefficients[0]


def _exp(builder: Any, x: Any) -> Any:
    real, integer = x.type, _integers(x)
    x = _if(builder, x, "<", -746.0, -746.0, _if(builder, x, ">", 710.0, 710.0, x))
    rounded = _multiply_add(builder, x, 1 / math.log(2), _ROUND)
    power = builder.fsub(rounded, real(_ROUND))
    rest = _multiply_add(builder, power, -_LN2_LOW, _multiply_add(builder, power, -_LN2_HIGH, x))
    series = _polynomial(builder, rest, [1 / math.factorial(k) for k in range(1, 14)])
    result = _multiply_add(builder, series, rest, 1.0)
    # Two factors make up 2**power, which alone may lie outside the range of a float.
    both = builder.add(builder.bitcast(rounded, integer), integer(2046 - _bits_of(_ROUND)))
    first = builder.lshr(both, integer(1))
    for exponent in (first, builder.sub(both, first)):
        result = builder.fmul(result, builder.bitcast(builder.shl(exponent, integer(52)), real))
    return result


def _log(builder: Any, x: Any) -> Any:
    real, integer = x.type, _integers(x)
    normal = _if(builder, x, "<", 1e-300, builder.fmul(x, real(2.0**64)), x)
    # Split x into 2**power * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
    lowest = _bits_of(math.sqrt(0.5))
    bits = builder.add(builder.bitcast(normal, integer), integer(_bits_of(1.0) - lowest))
    biased = builder.or_(builder.lshr(bits, integer(52)), integer(_bits_of(_ROUND)))
    bias = _if(builder, x, "<", 1e-300, _ROUND + 1023 + 64, _ROUND + 1023)
    power = builder.fsub(builder.bitcast(biased, real), bias)
    mantissa = builder.add(builder.and_(bits, integer(2**52 - 1)), integer(lowest))
    mantissa = builder.bitcast(mantissa, real)
    ratio = builder.fdiv(builder.fsub(mantissa, real(1.0)), builder.fadd(mantissa, real(1.0)))
    series = _polynomial(builder, builder.fmul(ratio, ratio), [2 / k for k in range(1, 22, 2)])
    small = _multiply_add(builder, ratio, series, builder.fmul(power, real(_LN2_LOW)))
    result = _if(builder, x, "<", math.inf, _multiply_add(builder, power, _LN2_HIGH, small), x)
    return _if(builder, x, ">", 0.0, result, _if(builder, x, "==", 0.0, -math.inf, math.nan))


def _log1p(builder: Any, x: Any) -> Any:
    shifted = builder.fadd(x, x.type(1.0))
    lost = builder.fsub(x, builder.fsub(shifted, x.type(1.0)))
    # What rounding took from 1 + x matters only near zero, where the logarithm's slope is near 1.
    slope = builder.fsub(x.type(1.0), x)
    repair = _if(builder, call_llvm(builder, "fabs", x), "<", 0.5, builder.fmul(lost, slope), 0.0)
    return builder.fadd(_log(builder, shifted), repair)


def _function(emit: Callable[[Any, Any], Any]) -> Any:
    def typer(typing: Any, x: Any) -> Any:
        kind = lanes if x == lanes else types.float64
        return kind(kind), lambda _, builder, __, args: emit(builder, args[0])

    return intrinsic(typer)


exp = _function(_exp)
log = _function(_log)
log1p = _function(_log1p)
sqrt = _function(lambda builder, x: call_llvm(builder, "sqrt", x))
