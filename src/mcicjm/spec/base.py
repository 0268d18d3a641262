"""What all descriptions share: immutability, checked options and a plain form for JSON."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from mcicjm.errors import ModelError, suggest
from mcicjm.spec.user_code import code_digest, is_ours


class FrozenDict[K, V](Mapping[K, V]):
    """A mapping that cannot change, and that pickles."""

    def __init__(self, items: Mapping[K, V]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


class _Signature:
    """That of a class's ``__init__``, which ``Spec.__new__`` would hide from help and editors."""

    def __get__(self, instance: object, owner: type[Spec]) -> inspect.Signature:
        return inspect.Signature(list(inspect.signature(owner.__init__).parameters.values())[1:])


class Spec:
    """Base of the frozen dataclasses. Defining a subclass registers it for ``load``.

    A fit knows a class only by its name, which stands for the latest class defined under it.
    """

    _registry: ClassVar[dict[str, list[type[Spec]]]] = {}
    __made__: ClassVar[bool]
    __dataclass_fields__: ClassVar[dict[str, Any]]
    __signature__ = _Signature()

    def __init_subclass__(cls) -> None:
        taken = [_defined(cls.__name__)] if cls.__name__ in Spec._registry else []
        if any(map(is_ours, taken)):
            raise ModelError(f"The class name {cls.__name__!r} is mcicjm's own: choose another.")
        Spec._registry[cls.__name__] = [*taken, cls]

    def __new__(cls, *args: Any, **options: Any) -> Any:
        accepted = inspect.signature(cls.__init__).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            for name in options.keys() - accepted.keys():
                valid = list(accepted)[1:]
                raise ModelError(f"{cls.__name__} has no option {name!r}. {suggest(name, valid)}")
        if "__made__" not in vars(cls):
            cls.__made__ = True  # so that even a class with an empty body counts as defined
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _freeze(getattr(self, field.name)))
        self.check()

    def check(self) -> None:
        """Raise a ModelError if an option has no meaning."""

    def require(self, holds: Any, option: str, what: str) -> None:
        if not holds:
            given = getattr(self, option)
            raise ModelError(f"{type(self).__name__}: {option} must be {what}, not {given!r}.")


def _defined(name: str) -> type[Spec]:
    """Each time that a known class is unpickled, an empty namesake is made and then dropped."""
    earlier, latest = Spec._registry[name][0], Spec._registry[name][-1]
    return latest if vars(latest).keys() - {"__module__", "__doc__"} else earlier


def users_classes() -> tuple[type, ...]:
    """What the names of users' classes now stand for, for the key of any cache of fits."""
    return tuple(kind for kind in map(_defined, list(Spec._registry)) if not is_ours(kind))


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _freeze(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return FrozenDict({_freeze(key): _freeze(item) for key, item in value.items()})
    if isinstance(value, list | tuple | range):
        return tuple(_freeze(item) for item in value)
    return value


def to_plain(value: Any) -> Any:
    """Nested lists and dicts that JSON holds exactly. They differ if a user's code does."""
    if isinstance(value, Spec):
        fields = {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
        plain = {"class": type(value).__name__, "fields": fields}
        return plain if is_ours(type(value)) else plain | {"code": _current_code(type(value))}
    if isinstance(value, Mapping):
        return {"items": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | np.ndarray):
        return [to_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _current_code(kind: type[Spec]) -> str:
    """A fit must not be sampled with one class's code, and then be read with another's."""
    code, latest = code_digest(kind), _defined(kind.__name__)
    if kind is not latest and code != code_digest(latest):
        raise ModelError(
            f"The class {kind.__name__!r} has been defined again, with other code, since this "
            "model was made. Make the model again, or give the two classes different names."
        )
    return code


def from_plain(value: Any) -> Any:
    """Undo ``to_plain``, building only classes that are already defined."""
    if isinstance(value, list):
        return tuple(from_plain(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {from_plain(key): from_plain(item) for key, item in value["items"]}
    if value["class"] not in Spec._registry:
        raise ModelError(
            f"This fit uses the class {value['class']!r}, which is not defined here. "
            "Import or define it before loading the fit."
        )
    fields = {name: from_plain(item) for name, item in value["fields"].items()}
    return _defined(value["class"])(**fields)
