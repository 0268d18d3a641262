"""The flat vector of a model's parameters, and the priors behind it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mcicjm.errors import ModelError, Problems, suggest
from mcicjm.spec import Prior, Unknown

type Key = tuple[str, str]
ONE, ZERO = 0, 1  # the vector begins with these two constants
COEFFICIENTS = "coef"


@dataclass(frozen=True)
class Parameter:
    """One scalar. In the posterior it is ``label`` of the variable ``submodel_group``."""

    submodel: str
    term: str
    group: str
    label: str | None
    reported: bool = True

    @property
    def key(self) -> Key:
        return self.submodel, self.term

    @property
    def variable(self) -> str:
        return f"{self.submodel}_{self.group}"


class Layout:
    """Gives each parameter its position, and keeps the values of the scalars that are fixed."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self.position: dict[Key, int] = {}
        self.fixed: dict[Key, float] = {}

    def __len__(self) -> int:
        return len(self.parameters) + 2

    def add(self, submodel: str, term: str, group: str | None = None, reported: bool = True) -> int:
        """Without a group, "sigma" is a scalar, and "name[label]" an element of a vector."""
        if (submodel, term) in self.position:
            raise ModelError(
                f"{submodel!r} has two parameters called {term!r}. Rename the covariate."
            )
        label: str | None = term
        if group is None:
            group, bracket, rest = term.partition("[")
            label = rest[:-1].replace("][", ", ") if bracket else None
        self.position[submodel, term] = len(self)
        self.parameters.append(Parameter(submodel, term, group, label, reported))
        return self.position[submodel, term]

    def add_scalar(self, submodel: str, term: str, value: object) -> None:
        if isinstance(value, int | float):
            self.fixed[submodel, term] = float(value)
        else:
            self.add(submodel, term)

    def variables(self) -> dict[str, list[Parameter]]:
        """The posterior's variables, with the parameters that each holds."""
        found: dict[str, list[Parameter]] = {}
        for parameter in self.parameters:
            found.setdefault(parameter.variable, []).append(parameter)
        return found


@dataclass(frozen=True)
class Source:
    """A scalar with a prior. The parameters are linear in the sources.

    ``moves`` maps positions in the layout to weights. ``default`` is the prior that the library
    chose, whose scale guides the start even when the user has replaced it.
    """

    key: Key
    unknown: Unknown
    moves: Mapping[int, float]
    note: str = ""
    default: Prior | None = None


@dataclass(frozen=True)
class Wiggles:
    """Spline directions with one prior SD, the source ``smoothing``."""

    smoothing: Key
    moves: Sequence[Mapping[int, float]]
    information: np.ndarray


@dataclass
class PriorPlan:
    """Every prior of a model on a cohort.

    ``effect_basis`` takes the random effects whose SDs and correlations have the priors to those
    of the formulas.
    """

    layout: Layout
    effect_basis: np.ndarray
    sources: list[Source] = field(default_factory=list)
    wiggles: list[Wiggles] = field(default_factory=list)
    correlation: Prior | None = None
    #: For each hazard, the positions in ``sources`` of its coefficients.
    hazard_terms: list[range] = field(default_factory=list)

    def add_scalars(self, submodel: str, scalars: Mapping[str, object]) -> None:
        """Add the sources of a family's or an examination's unknown scalars."""
        unknowns = {name: u for name, u in scalars.items() if isinstance(u, Unknown)}
        moves = {name: {self.layout.position[submodel, name]: 1.0} for name in unknowns}
        for name, unknown in reversed(unknowns.items()):
            if unknown.after:
                moves[unknown.after] |= moves[name]
        for name, unknown in unknowns.items():
            note = f"of the step up from {unknown.after}" if unknown.after else ""
            self.sources.append(Source((submodel, name), unknown, moves[name], note))

    def add_coefficient(
        self, key: Key, mean: float, scale: float, more: Mapping[int, float], note: str = ""
    ) -> None:
        unknown = Unknown(Prior("Normal", mu=mean, sigma=scale), lower=-math.inf)
        self.sources.append(Source(key, unknown, {**more, self.layout.position[key]: 1.0}, note))

    def replace(self, priors: Mapping[Key, Prior]) -> None:
        """Put the user's priors in. One on a reported parameter is on that very quantity."""
        keys = [source.key for source in self.sources]
        keys += [CORRELATION] * (self.correlation is not None)
        problems = Problems()
        for key in priors:
            if key in self.layout.fixed:
                problems.add(f"{key} is fixed: give its prior in place of the number.", ModelError)
            elif key not in keys:
                problems.add(f"There is no prior for {key}. {suggest(key, keys)}", ModelError)
        problems.raise_any()
        self.correlation = priors.get(CORRELATION, self.correlation)
        direct = {
            self.layout.position[source.key]: source.key
            for source in self.sources
            if source.key in priors and source.key in self.layout.position
            if not source.unknown.after
        }
        for k, source in enumerate(self.sources):
            moves = {
                p: w for p, w in source.moves.items() if direct.get(p, source.key) == source.key
            }
            unknown = source.unknown
            self.sources[k] = Source(
                source.key,
                dataclasses.replace(unknown, prior=priors.get(source.key, unknown.prior)),
                moves,
                "" if source.key in direct.values() else source.note,
                unknown.prior,
            )

    def rows(self) -> list[list[str]]:
        """Submodel, term, prior and a note, for each prior."""
        rows = [[*source.key, str(source.unknown.prior), source.note] for source in self.sources]
        return rows + [[*CORRELATION, str(self.correlation), ""]] * (self.correlation is not None)


def prior_frame(rows: Sequence[Sequence[str]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=["submodel", "term", "prior", "note"])
    return frame.set_index(["submodel", "term"])


CORRELATION: Key = ("random", "correlation")
