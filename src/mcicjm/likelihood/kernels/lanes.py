"""Eight floats handled as one Numba value, which LLVM maps to the processor's vector registers.

Numba vectorises only long simple loops. The loops over one panel's nodes or one subject's visits
are too short for that, so the kernels say explicitly what runs in parallel. Positions are flat
offsets into C-ordered arrays, and are checked only under NUMBA_BOUNDSCHECK=1.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 8
_DOUBLE = ir.DoubleType()
_INT = ir.IntType(32)
_VECTOR = ir.VectorType(_DOUBLE, WIDTH)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="mcicjm.Lanes")


lanes = Lanes()


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    """Call an LLVM intrinsic whose arguments and result are all floats, or all lanes."""
    kind = values[0].type
    suffix = f"v{WIDTH}f64" if kind == _VECTOR else "f64"
    signature = ir.FunctionType(kind, [kind] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(order))(order))


def _broadcast(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, WIDTH)(ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, value, _INT(0)), [0] * WIDTH)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _VECTOR.as_pointer())


def _checked_address(context: Any, builder: Any, signature: Any, args: Any, count: Any) -> Any:
    """The address of a vector of which ``count`` values are used, or else all."""
    if context.enable_boundscheck:
        size = context.make_array(signature.args[0])(context, builder, args[0]).nitems
        used = width = size.type(WIDTH)
        if count is not None:
            used = builder.select(builder.icmp_signed("<", count, width), count, width)
        for position in (args[1], builder.add(args[1], builder.sub(used, size.type(1)))):
            cgutils.do_boundscheck(context, builder, position, size)
    return _address(context, builder, signature, args)


def _below(builder: Any, count: Any) -> Any:
    positions = ir.VectorType(count.type, WIDTH)(list(range(WIDTH)))
    return builder.icmp_signed("<", positions, _broadcast(builder, count))


@intrinsic
def load(typing: Any, array: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_checked_address(context, builder, signature, args, None), align=8)

    return lanes(array, types.intp), generate


@intrinsic
def load_first(typing: Any, array: Any, position: Any, count: Any) -> Any:
    """Read at most ``count`` values; the other lanes are zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _checked_address(context, builder, signature, args, args[2])
        values = [address, _INT(8), _below(builder, args[2]), _VECTOR(None)]
        kind = ir.FunctionType(_VECTOR, [value.type for value in values])
        name = f"llvm.masked.load.v{WIDTH}f64.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    return lanes(array, types.intp, types.intp), generate


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Ask for these values to be brought into the cache. Any position is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [_address(context, builder, signature, args), _INT(0), _INT(3), _INT(1)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, values)

    return types.void(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, position: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _checked_address(context, builder, signature, args, None), align=8)

    return types.void(array, types.intp, lanes), generate


@intrinsic
def store_first(typing: Any, array: Any, position: Any, value: Any, count: Any) -> Any:
    """Write at most ``count`` values."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value, count = args[2:]
        address = _checked_address(context, builder, signature, args, count)
        # Masked stores are slow on some processors, and only an array's tail needs one.
        with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH))) as (whole, tail):
            with whole:
                builder.store(value, address, align=8)
            with tail, cgutils.for_range(builder, count) as loop:
                single = builder.gep(builder.bitcast(address, _DOUBLE.as_pointer()), [loop.index])
                builder.store(builder.extract_element(value, loop.index), single)

    return types.void(array, types.intp, lanes, types.intp), generate


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    """One float in every lane."""
    return lanes(types.float64), lambda _, builder, __, args: _broadcast(builder, args[0])


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _reduction(merge: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, half = args[0], WIDTH // 2
        while half:
            parts = [_shuffle(builder, vector, list(range(at, at + half))) for at in (0, half)]
            vector, half = merge(builder, *parts), half // 2
        return builder.extract_element(vector, _INT(0))

    return intrinsic(lambda typing, value: (types.float64(lanes), generate))


total = _reduction(lambda builder, left, right: builder.fadd(left, right))
largest = _reduction(_larger)


def _binary(emit: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(_broadcast(builder, value) for value in args))

    def typer(typing: Any, left: Any, right: Any) -> Any:
        return lanes(*(lanes if a == lanes else types.float64 for a in (left, right))), generate

    return intrinsic(typer)


larger = _binary(_larger)


def _define_operator(instruction: str, *operators: Any) -> None:
    apply = _binary(lambda builder, *pair: getattr(builder, instruction)(*pair, flags=["contract"]))

    def choose(left: Any, right: Any) -> Any:
        if lanes in (left, right):
            return lambda left, right: apply(left, right)
        return None

    for python_operator in operators:
        overload(python_operator, strict=False)(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
