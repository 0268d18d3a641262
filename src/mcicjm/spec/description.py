"""The whole description of a joint model."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from mcicjm.errors import ModelError, Problems, suggest
from mcicjm.spec.base import FrozenDict, Spec
from mcicjm.spec.priors import Prior
from mcicjm.spec.rules import Threshold
from mcicjm.spec.submodels import Covariate, Event, HiddenEvent, Marker, Shared

RANDOM = "random"  # the submodel of the random effects' SDs and correlations
_NONE: Mapping[Any, Any] = FrozenDict({})


@dataclass(frozen=True)
class Description(Spec):
    """See ``JointModel``, which adds the methods."""

    markers: Mapping[str, Marker] = _NONE
    events: Mapping[str, Event] = _NONE
    _: KW_ONLY
    endpoints: Mapping[str, Threshold] = _NONE
    priors: Mapping[tuple[str, str], Prior] = _NONE
    correlated: bool | Sequence[Sequence[str]] = True
    missing: Literal["refuse", "model"] | Mapping[str, Covariate] = "refuse"
    selection: bool = True

    def check(self) -> None:
        kinds = {"markers": Marker, "events": Event, "endpoints": Threshold, "priors": Prior}
        for option, kind in kinds.items():
            given = getattr(self, option)
            valid = isinstance(given, Mapping) and all(isinstance(v, kind) for v in given.values())
            self.require(valid, option, f"a dict whose values are {kind.__name__}s")
        valid = all(isinstance(k, tuple) and [*map(type, k)] == [str, str] for k in self.priors)
        self.require(valid, "priors", 'keyed like summary, as in ("psa", "sigma")')
        if isinstance(self.missing, Mapping):
            valid = all(isinstance(model, Covariate) for model in self.missing.values())
        else:
            valid = self.missing in ("refuse", "model")
        self.require(valid, "missing", '"refuse", "model" or a dict of Covariates')
        self.require(isinstance(self.selection, bool), "selection", "True or False")
        if not self.markers and not self.events:
            raise ModelError("A model needs at least one marker or one event.")
        problems = Problems()
        for check in (self._check_names, self._check_sharing, self.blocks):
            with problems.collect():
                check()
        if sum(isinstance(event, HiddenEvent) for event in self.events.values()) > 1:
            problems.add("A model can have one HiddenEvent: the exams test for one.", ModelError)
        problems.raise_any()

    def _check_names(self) -> None:
        seen = {RANDOM, "censored"}
        for name in [*self.markers, *self.events, *self.endpoints]:
            if not isinstance(name, str) or not name.strip() or "/" in name:
                raise ModelError(f"The name {name!r} must be text without '/'.")
            if name in self.markers and (not name.isidentifier() or keyword.iskeyword(name)):
                raise ModelError(
                    f"The marker name {name!r} cannot stand in a term such as value(psa). "
                    "Use letters, digits and underscores; the column may keep its own name."
                )
            if name.casefold() in seen:
                raise ModelError(f"The name {name!r} is reserved or used twice: choose another.")
            seen.add(name.casefold())

    def _check_sharing(self) -> None:
        lenders = [name for name, marker in self.markers.items() if isinstance(marker.random, str)]
        for name, marker in self.markers.items():
            if isinstance(marker.random, Shared) and marker.random.marker not in lenders:
                raise ModelError(
                    f"Marker {name!r} can only borrow from a marker with random effects of its "
                    f"own, not from {marker.random.marker!r}. "
                    + suggest(marker.random.marker, lenders)
                )

    def blocks(self) -> dict[str, int]:
        """For each marker, a number that it shares with those it is correlated with."""
        block = {name: k * (self.correlated is not True) for k, name in enumerate(self.markers)}
        if not isinstance(self.correlated, bool):
            groups = self.correlated
            valid = isinstance(groups, tuple) and all(isinstance(g, tuple) for g in groups)
            names = [name for group in groups for name in group] if valid else []
            valid = valid and len(set(names)) == len(names) and set(names) <= set(self.markers)
            what = f"True, False or separate lists of the markers {list(self.markers)}"
            self.require(valid, "correlated", what)
            block |= {name: block[group[0]] for group in groups for name in group}
        return block

    @property
    def hidden(self) -> str | None:
        """The name of the hidden event, if there is one."""
        return next((n for n, event in self.events.items() if isinstance(event, HiddenEvent)), None)
