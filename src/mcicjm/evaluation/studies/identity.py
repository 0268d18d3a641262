"""What makes one study another, in a form that its folder can keep and compare."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mcicjm.data import Cohort
from mcicjm.errors import InputError
from mcicjm.fits.plain_tables import encode
from mcicjm.fits.stamps import checksum
from mcicjm.model import JointModel
from mcicjm.runtime import TURN, importing
from mcicjm.spec import to_plain
from mcicjm.spec.base import Spec
from mcicjm.spec.user_code import code_digest, is_ours

_NO_EFFECT = ("cores", "progress", "random_seed")  # the study sets these for each fit


def cohort_digest(cohort: Cohort) -> int:
    """Of its tables, and of all that it was told about them, such as assay limits."""
    with TURN, warnings.catch_warnings(action="ignore"):  # of cells known only by their text
        return checksum([json.dumps(encode(cohort))])


def own_code(described: Any) -> Iterator[str]:
    """The digests of the user's classes in a description, which names them and no more."""
    if isinstance(described, Spec):
        if not is_ours(type(described)):
            yield code_digest(type(described))
        described = [getattr(described, field.name) for field in dataclasses.fields(described)]
    if isinstance(described, Mapping | list | tuple):
        for part in described.values() if isinstance(described, Mapping) else described:
            yield from own_code(part)


def effective_options(
    fit_options: Mapping[str, Any], models: Iterable[JointModel], cohorts: list[Cohort]
) -> dict[str, Any]:
    """The options that affect the draws, with their defaults filled in."""
    options = {
        name: fit_options.get(name, parameter.default)
        for name, parameter in inspect.signature(JointModel.fit).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in _NO_EFFECT
    }
    if extend := options["extend"]:
        options["extend"] = [_added(extend, model, own) for model in models for own in cohorts]
    return {name: to_plain(value) for name, value in options.items()}


class _Built(Exception):
    """Ends a fit before anything is compiled."""


def _added(extend: Callable[..., Any], model: JointModel, cohort: Cohort) -> str | None:
    """A digest of what it adds to this model, if the model suits the cohort."""
    with importing():
        from mcicjm.likelihood import additions  # isort: skip
        import pymc as pm

    found = []

    def look(built: pm.Model) -> None:
        own = set(built.named_vars)
        extend(built)
        found.append(additions.additions_digest(built, own, pm.logp))
        raise _Built

    with contextlib.suppress(_Built, InputError), TURN, warnings.catch_warnings(action="ignore"):
        model.fit(cohort, extend=look, progress=False)
    return found[0] if found else None
