"""Linear predictors, factored into functions of the row times coefficients of the case.

A trajectory is ``sum_j basis_j(row) * feature_j(case)``. Each feature sums terms of the form
parameter x case covariate, or loading x case covariate x random effect. Baseline covariates thus
never enter the arrays that have one entry per visit or per quadrature node.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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

    def covariate(self, column: Column) -> int:
        return self.covariates.setdefault(column.case_parts, len(self.covariates))

    def add_effects(self, owner: str, terms: Sequence[str], block: object) -> list[int]:
        self.effects += [Effect(owner, term, block) for term in terms]
        return list(range(len(self.effects) - len(terms), len(self.effects)))

    def effect_feature(self, effect: int) -> int:
        """The features end with a copy of the random effects."""
        return self.n_trajectory_features + effect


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
    borrowed
        Whether those are another marker's, and so have loadings.
    """

    def __init__(
        self,
        name: str,
        catalogue: Catalogue,
        fixed: Sequence[Column],
        random: Sequence[Column],
        effects: Sequence[int],
        borrowed: bool = False,
    ) -> None:
        self.name, self.fixed, self.random, self.effects = name, fixed, random, effects
        self.borrowed = borrowed
        self.basis = list(dict.fromkeys(column.row_parts for column in [*fixed, *random]))
        self.rows = catalogue.n_trajectory_features + np.arange(len(self.basis))
        catalogue.n_trajectory_features += len(self.basis)
        layout = catalogue.layout

        def term(column: Column, parameter: int, latent: int) -> Term:
            target = self.rows[self.basis.index(column.row_parts)]
            return Term(int(target), parameter, catalogue.covariate(column), latent)

        self.fixed_terms = [
            term(column, layout.add(name, column.name, COEFFICIENTS), NO_LATENT) for column in fixed
        ]
        self.random_terms = [
            term(column, layout.add(name, f"loading[{column.name}]") if borrowed else ONE, effect)
            for column, effect in zip(random, effects, strict=True)
        ]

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
