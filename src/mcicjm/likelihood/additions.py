"""Telling whether two calls of ``extend`` added the same to a PyMC model.

The function's text cannot tell: what it adds may come from a closure, a global or a file.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from hashlib import sha256
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort

from mcicjm.spec.user_code import code_digest

_LIBRARIES = ("pytensor.", "pymc.", "mcicjm.")


def additions_digest(model: Any, own_names: Collection[str], logp: Callable[..., Any]) -> str:
    """Of the graphs of all variables but those named; empty if none. ``logp`` is ``pm.logp``."""
    known = {v: name for name, v in model.named_vars.items() if name in own_names}
    found = []
    for name, variable in model.named_vars.items():
        if variable not in known:
            density = []
            if (value := model.rvs_to_values.get(variable)) is not None:
                density = [value, logp(variable, variable.type(), warn_rvs=False)]
            found.append((name, variable in model.potentials, _graph([variable, *density], known)))
    return _digest(found) if found else ""


def _digest(parts: Any) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]


def _graph(outputs: list[Variable], known: dict[Variable, str]) -> list[str]:
    found = dict(known)

    def of(variable: Variable) -> str:
        return found[variable] if variable in found else _leaf(variable)

    for node in toposort(outputs, blockers=known):
        parts = [_operation(node.op), *map(of, node.inputs)]
        found |= {
            out: _digest([parts, k]) for k, out in enumerate(node.outputs) if out not in known
        }
    return [of(output) for output in outputs]


def _leaf(variable: Variable) -> str:
    value: Any = None
    if isinstance(variable, Constant | SharedVariable):
        value = variable.data if isinstance(variable, Constant) else variable.get_value()
    if isinstance(value, np.random.Generator):
        return "random numbers"
    value = value.toarray() if hasattr(value, "toarray") else value
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        # Single precision spares it a machine's last bits.
        value = np.stack(np.frexp(value)).astype(np.float32)
    if isinstance(value, np.ndarray):
        value = value.shape, sha256(value.tobytes()).hexdigest()
    return _digest([variable.name, getattr(variable, "index", None), value])


def _operation(op: Any) -> list[Any]:
    parts: list[Any] = [type(op).__name__, str(op)]
    if hasattr(op, "inner_outputs"):
        parts += _graph(op.inner_outputs, {own: str(k) for k, own in enumerate(op.inner_inputs)})
    elif not type(op).__module__.startswith(_LIBRARIES):
        values = [v for v in vars(op).values() if isinstance(v, float | int | str | np.ndarray)]
        parts += [code_digest(type(op)), *(np.asarray(value).tolist() for value in values)]
    return parts
