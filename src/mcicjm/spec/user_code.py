"""Telling whether a user's class or function is the same as before."""

from __future__ import annotations

import dataclasses
import dis
import functools
from collections.abc import Iterator, Mapping
from hashlib import sha256
from numbers import Number
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import pandas as pd

_SPECIAL = ("__call__", "__post_init__")  # Other special methods are a dataclass's own.


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("mcicjm.")


def code_digest(code: Any) -> str:
    """It follows the code, and the numbers, arrays and functions of its module that the code names.

    Comments, line numbers and the session make no difference. The release of Python does.
    """
    owners = (
        [kind for kind in code.__mro__ if not is_ours(kind)] if isinstance(code, type) else [code]
    )
    parts = _parts(code, {owner.__module__ for owner in owners} - {"builtins"}, set())
    return sha256(repr(list(parts)).encode()).hexdigest()[:16]


def _parts(value: Any, modules: set[str], seen: set[int]) -> Iterator[Any]:
    inner: list[Any] = []
    if isinstance(value, Number | str | bytes | np.generic | None):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.shape, sha256(value.tobytes()).hexdigest()
    elif isinstance(value, set | frozenset):
        yield sorted(repr(list(_parts(item, modules, set(seen)))) for item in value)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        inner = [*value.co_consts]
    elif isinstance(value, tuple):
        inner = [*value]
    elif id(value) not in seen:
        seen.add(id(value))
        yield getattr(value, "__name__", type(value).__name__)
        inner = _contents(value, modules)
    for item in inner:
        yield from _parts(item, modules, seen)


def _contents(value: Any, modules: set[str]) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, list | np.ndarray):
        return [*value]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type) and value.__module__ in modules:
        return [
            (name, member)
            for kind in value.__mro__
            if kind is not object and not is_ours(kind)
            for name, member in sorted(vars(kind).items())
            if name in _SPECIAL or not name.endswith("__")
        ]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, FunctionType) and value.__module__ in modules:
        named = [value.__globals__.get(name) for name in _globals_read(value.__code__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, *named]
    if isinstance(value, pd.Series | pd.DataFrame):
        return [pd.util.hash_pandas_object(value).to_numpy()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    return []


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)
