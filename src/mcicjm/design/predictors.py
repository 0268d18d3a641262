"""Linear predictors, factored into functions of the row times coefficients of the case.

A trajectory is ``sum_j basis_j(row) * feature_j(case)``. Each feature sums terms of the form
parameter x case covariate, or loading x case covariate x random effect. Baseline covariates thus
never enter the arrays that have one entry per visit or per quadrature node.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mcicjm.design.factors import Factor
from mcicjm.design.formulas import Column, Part, products
from mcicjm.design.frames import Frame, Table
from mcicjm.design.links import Breaks
from mcicjm.design.parameters import COEFFICIENTS, ONE, ZERO, Layout
from mcicjm.errors import ModelError

NO_LATENT = -1


class Term(NamedTuple):
    """A row of the table that the ``combine`` kernel reads."""

    target: int
    parameter: int
    covariate: int
    latent: int


def term_table(terms: Sequence[Term], size: int) -> np.ndarray:
    """Terms in the kernel's order, with one that gives the result ``size`` rows."""
    if not any(term.target == size - 1 for term in terms):
        terms = [*terms, Term(max(size - 1, 0), ZERO, 0, NO_LATENT)]
    return np.array(sorted(terms), dtype=np.int64)


def offset_part(factor: Any) -> Part:
    if factor.is_category or len(factor.names) > 1:
        raise ModelError(f"The term {factor.code!r} must be one column of numbers.")
    return Part(factor, 0)


def _times(column: Column, number: float) -> Column:
    if number == 1:
        return column
    constant = Factor(f"I({float(number)!r})")
    constant.memory["names"] = [""]
    return Column(column.name, (*column.parts, Part(constant, 0)))


@dataclass(frozen=True)
class Effect:
    """A random effect. Those of one ``block`` are correlated."""

    owner: str
    term: str
    block: object

    @property
    def name(self) -> str:
        return f"{self.owner}:{self.term}"


class Catalogue:
    """The numbering that all submodels share."""

    def __init__(self) -> None:
        self.layout = Layout()
        self.covariates: dict[tuple[Part, ...], int] = {(): 0}
        self.effects: list[Effect] = []
        self.n_trajectory_features = 0
        #: Takes the random effects at the start of follow-up to those of the formulas.
        self.effect_basis = np.zeros((0, 0))

    def covariate(self, column: Column) -> int:
        return self.covariates.setdefault(column.case_parts, len(self.covariates))

    def add_effects(
        self, owner: str, terms: Sequence[str], block: object, basis: np.ndarray | None = None
    ) -> list[int]:
        self.effects += [Effect(owner, term, block) for term in terms]
        own = np.eye(len(terms)) if basis is None else basis
        self.effect_basis = block_diag(self.effect_basis, own)
        return list(range(len(self.effects) - len(terms), len(self.effects)))

    def effect_feature(self, effect: int) -> int:
        """The features end with a copy of the random effects."""
        return self.n_trajectory_features + effect


class Loading(NamedTuple):
    """A parameter times another submodel's random effect, as that is at the start of follow-up.

    ``shape`` lists the columns that the product multiplies, each with a weight.
    """

    name: str
    effect: int
    shape: Sequence[tuple[Column, float]]


class Predictor:
    """One linear predictor.

    Parameters
    ----------
    name
        The submodel that its parameters belong to.
    fixed, random
        The columns of its fixed and of its random effects.
    effects
        The random effect that each random column multiplies.
    loadings
        The effects that it borrows. They add to ``random`` and ``effects``.
    """

    def __init__(
        self,
        name: str,
        catalogue: Catalogue,
        fixed: Sequence[Column],
        random: Sequence[Column],
        effects: Sequence[int],
        loadings: Sequence[Loading] = (),
    ) -> None:
        self.name, self.fixed, self.loadings, layout = name, fixed, loadings, catalogue.layout
        self.random, self.effects = list(random), list(effects)
        #: The effects that ``random(marker)`` stands for, by name.
        self.named_effects = {c.name: effect for c, effect in zip(random, effects, strict=True)}
        self.named_effects |= {loading.name: loading.effect for loading in loadings}
        coefficients = [layout.add(name, column.name, COEFFICIENTS) for column in fixed]
        multipliers = [ONE] * len(random)
        at_start = np.linalg.inv(catalogue.effect_basis)
        self.loading_positions = [layout.add(name, f"loading[{x.name}]") for x in loadings]
        for loading, position in zip(loadings, self.loading_positions, strict=True):
            row = at_start[loading.effect]
            for (column, weight), effect in itertools.product(loading.shape, np.flatnonzero(row)):
                self.random.append(_times(column, weight * row[effect]))
                self.effects.append(int(effect))
                multipliers.append(position)
        self.basis = list(dict.fromkeys(column.row_parts for column in [*fixed, *self.random]))
        self.rows = catalogue.n_trajectory_features + np.arange(len(self.basis))
        catalogue.n_trajectory_features += len(self.basis)

        def term(column: Column, parameter: int, latent: int) -> Term:
            target = self.rows[self.basis.index(column.row_parts)]
            return Term(int(target), parameter, catalogue.covariate(column), latent)

        self.fixed_terms = [
            term(column, position, NO_LATENT)
            for column, position in zip(fixed, coefficients, strict=True)
        ]
        self.random_terms = list(map(term, self.random, multipliers, self.effects))

    def factors(self) -> list[Factor]:
        columns = [*self.fixed, *self.random]
        return list(dict.fromkeys(part.factor for column in columns for part in column.parts))

    def basis_at(self, frame: Frame) -> np.ndarray:
        return products(self.basis, frame)

    def breaks(self, table: Table, end: np.ndarray) -> Breaks:
        return [found for factor in self.factors() for found in factor.breaks(table, end)]

    def latent_groups(self) -> dict[tuple[str, ...], list[int]]:
        """The basis functions, by the incomplete visit-level covariates that multiply them."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for j, parts in enumerate(self.basis):
            names = tuple(part.factor.covariates[0] for part in parts if part.factor.latent)
            groups.setdefault(names, []).append(j)
        return groups
