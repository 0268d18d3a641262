"""Turns a pair of Numba functions, a primitive and its gradient, into a PyTensor Op."""

from __future__ import annotations

import importlib
import typing
from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import sha256
from importlib.resources import files
from types import SimpleNamespace
from typing import Annotated, Any

import llvmlite.binding
import numba
import numpy as np
import pytensor.tensor as pt
from numba.core import cgutils
from numba.extending import intrinsic
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from mcicjm.errors import ModelError
from mcicjm.runtime import interrupts_held

# A kernel's annotations are its signature, for Numba and for PyTensor.
Vector = Annotated[np.ndarray, "float64", 1]
Matrix = Annotated[np.ndarray, "float64", 2]
Stack = Annotated[np.ndarray, "float64", 3]
Indices = Annotated[np.ndarray, "int64", 1]
IndexTable = Annotated[np.ndarray, "int64", 2]
#: A kernel's arrays, as attributes with the names of its parameters.
type Arguments = SimpleNamespace
type Check = Callable[[Arguments], None]

helper = numba.njit(
    error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def source_hash(*names: str) -> str:
    """A cache key. Numba would notice an edit to a function's own file, but not to its helpers."""
    source = b"".join((files(__package__) / name).read_bytes() for name in names)
    return sha256(source + b"checked" * bool(numba.config.BOUNDSCHECK)).hexdigest()


class Mismatch(Exception):
    """A kernel's arrays do not fit together."""


class Kernel(Op):
    """An Op that runs one Numba function of C-ordered arrays, returning a tuple of new arrays."""

    __props__ = ("name",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self.function = function
        self.__doc__ = function.__doc__
        hints = typing.get_type_hints(function, include_extras=True)
        self.output_kinds = [hint.__metadata__ for hint in typing.get_args(hints.pop("return"))]
        self.input_kinds = [hint.__metadata__ for hint in hints.values()]
        self.input_names = list(hints)
        self.check: Check | None = None

    def __str__(self) -> str:
        return self.name

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return super().__call__(*inputs, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_kernel, (self.function.__module__, self.name)

    def gradient(self, *wrt: str, of: int = 1) -> Callable[[Callable[..., Any]], Kernel]:
        """Register the pullback of the first ``of`` outputs to the named inputs.

        Its leading arguments are named after the inputs that it needs. Then come all the outputs,
        if it has room for them, and last the cotangents.
        """

        def register(function: Callable[..., Any]) -> Kernel:
            self.backward, self.n_differentiable = Kernel(function), of
            self.wrt = [self.input_names.index(name) for name in wrt]
            return self.backward

        return register

    def requires(self, check: Check) -> Check:
        """Register what raises a ``Mismatch`` for arrays that the kernel would overrun."""
        self.check = check
        return check

    @cached_property
    def signature(self) -> Any:
        def arrays(kinds: Sequence[Any], readonly: bool) -> list[Any]:
            return [numba.types.Array(getattr(numba, t), n, "C", readonly) for t, n in kinds]

        result = numba.types.BaseTuple.from_types(arrays(self.output_kinds, readonly=False))
        return result(*arrays(self.input_kinds, readonly=True))

    @cached_property
    def compiled(self) -> Any:
        own = self.function.__module__.rpartition(".")[2] + ".py"
        CACHED_SRC_FUNCTIONS[self.function] = source_hash(own, "op.py", "lanes.py", "elementary.py")
        options = {"cache": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        # Numba imports most of itself when it first compiles or loads a function.
        with interrupts_held():
            return numba.njit(self.signature, **options)(self.function)

    def run(self, *arrays: Any) -> tuple[np.ndarray, ...]:
        """Check NumPy arrays, and evaluate on them."""
        ordered = self._ordered(arrays)
        named = dict(zip(self.input_names, ordered, strict=True))
        try:
            for (name, array), (_, ndim) in zip(named.items(), self.input_kinds, strict=True):
                if array.ndim != ndim:
                    raise Mismatch(f"{name} has {array.ndim} axes, where {ndim} are needed")
            if self.check:
                self.check(SimpleNamespace(**named))
        except Mismatch as mismatch:
            raise ModelError(
                f"The arrays of the likelihood do not fit together: in {self}, {mismatch}. Select "
                "only chains and draws from a fit, leave the data and dimensions of its PyMC model "
                "as they are, and let a family of your own give one density per reading."
            ) from None
        return self.compiled(*ordered)

    def run_again(self, *arrays: Any) -> tuple[np.ndarray, ...]:
        """Evaluate on arrays with the shapes and positions of some that ``run`` has accepted."""
        return self.compiled(*self._ordered(arrays))

    def _ordered(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        kinds = zip(arrays, self.input_kinds, strict=True)
        return [np.ascontiguousarray(array, dtype) for array, (dtype, _) in kinds]

    def make_node(self, *inputs: Any) -> Apply:
        kinds = zip(inputs, self.input_kinds, strict=True)
        tensors = [pt.as_tensor(value, ndim=ndim).astype(dtype) for value, (dtype, ndim) in kinds]
        outputs = [pt.tensor(dtype=dtype, shape=(None,) * n) for dtype, n in self.output_kinds]
        return Apply(self, tensors, outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        for cell, value in zip(output_storage, self.run(*inputs), strict=True):
            cell[0] = value

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index in self.wrt] * len(node.outputs) for index in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        unused = [isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents]
        count = self.n_differentiable
        if not all(unused[count:]):
            raise NotImplementedError(f"Only the first {count} outputs of {self} have gradients.")
        seeds = [pt.zeros_like(outputs[k]) if unused[k] else cotangents[k] for k in range(count)]
        named = dict(zip(self.input_names, inputs, strict=True))
        needed = [named[name] for name in self.backward.input_names if name in named]
        if len(needed) + count < len(self.backward.input_names):
            needed += outputs
        found = dict(zip(self.wrt, self.backward(*needed, *seeds, return_list=True), strict=True))
        return [
            pt.specify_shape(found[k], value.type.shape) if k in found else disconnected_type()
            for k, value in enumerate(inputs)
        ]


def _find_kernel(module: str, name: str) -> Kernel:
    return getattr(importlib.import_module(module), name)


@register_funcify_and_cache_key(Kernel)
def _call_from_graph(op: Kernel, node: Apply, **_: Any) -> tuple[Any, str]:
    """Call the kernel through a symbol, so that a new graph does not optimise it all over again.

    Nothing is checked here. Whoever compiles a graph must first have run it on the same data.
    """
    signature = op.signature
    result = op.compiled.overloads[signature.args]
    symbol = f"mcicjm_{op.name}"
    address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
    llvmlite.binding.add_symbol(symbol, address)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        function = cgutils.get_or_insert_function(builder.module, kind, symbol)
        values = cgutils.unpack_tuple(builder, args[0])
        status, value = context.call_conv.call_function(
            builder, function, signature.return_type, signature.args, values
        )
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return value

    packed = numba.types.Tuple(signature.args)
    call = intrinsic(lambda typing, arrays: (signature.return_type(packed), generate))
    source = (
        f"def {op.name}({', '.join(op.input_names)}):\n"
        f"    return call(({''.join(f'ordered({name}), ' for name in op.input_names)}))"
        + ("[0]" if len(op.output_kinds) == 1 else "")
    )
    scope = {"call": call, "ordered": np.ascontiguousarray}
    key = sha256(f"{symbol}{signature}{source}".encode()).hexdigest()
    return numba_njit(compile_numba_function_src(source, op.name, scope)), key
