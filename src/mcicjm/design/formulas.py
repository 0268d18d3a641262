"""From the text of a formula to its columns, each a product of parts. The only user of patsy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy
from patsy.desc import Evaluator
from patsy.parse_formula import parse_formula

from mcicjm.design.factors import Factor
from mcicjm.design.frames import Frame
from mcicjm.design.links import Link, Reference, read_special
from mcicjm.design.r_syntax import refuse_r_syntax
from mcicjm.errors import ModelError, Problems

MOST_COLUMNS = 500
INTERCEPT = "Intercept"
type AnyFactor = Factor | Link | Reference


class Part(NamedTuple):
    """One column of a factor."""

    factor: Any
    column: int


@dataclass(frozen=True)
class Column:
    name: str
    parts: tuple[Part, ...]

    def _data(self, per_case: bool) -> tuple[Part, ...]:
        found = (p for p in self.parts if isinstance(p.factor, Factor))
        chosen = (part for part in found if part.factor.per_case == per_case)
        return tuple(sorted(chosen, key=lambda part: part.factor.code))

    @property
    def case_parts(self) -> tuple[Part, ...]:
        """The parts that are constant within a case."""
        return self._data(per_case=True)

    @property
    def row_parts(self) -> tuple[Part, ...]:
        """The parts that change with time or from visit to visit."""
        return self._data(per_case=False)

    def special(self, kind: type) -> list[Part]:
        return [part for part in self.parts if isinstance(part.factor, kind)]


class Formula:
    """A parsed formula. ``terms`` lists each term's factors by their code."""

    def __init__(self, text: str, owner: str, *, response: bool = False, hazard: bool = False):
        self.text, self.owner = text, owner
        refuse_r_syntax(text, owner, hazard)
        try:
            tree = parse_formula(text)
            if _most_terms(tree) > 20 * MOST_COLUMNS:
                raise ModelError(
                    f"The formula of {owner!r} expands to thousands of terms. Drop interactions."
                )
            _check_operators(tree, text)
            parsed = patsy.ModelDesc.from_formula(text)
        except (patsy.PatsyError, RecursionError, AssertionError) as error:
            raise ModelError(f"The formula of {owner!r} cannot be read: {error}") from None
        left = [factor.name() for term in parsed.lhs_termlist for factor in term.factors]
        if len(left) != response:
            wanted = "one response" if response else "nothing"
            raise ModelError(
                f"The formula {text!r} of {owner!r} must have {wanted} before '~'."
                + " Put arithmetic in I()." * response
            )
        self.response = Factor(left[0]) if response else None
        self.terms = [tuple(f.name() for f in term.factors) for term in parsed.rhs_termlist]
        if hazard and () not in self.terms:
            self.terms.insert(0, ())
        self.factors: dict[str, AnyFactor] = {}
        problems = Problems()
        for code in dict.fromkeys(itertools.chain(*self.terms)):
            with problems.collect():
                special = read_special(code)
                if special and not hazard:
                    raise ModelError(
                        f"The term {code!r} of {owner!r} belongs in an event's formula."
                    )
                self.factors[code] = special or Factor(code)
        problems.raise_any()
        for factor in self.data_factors() if self.response else ():
            own = self.response.expression.variables  # type: ignore[union-attr]
            if own and {*own} <= {*factor.expression.variables, *factor.expression.stepped}:
                raise ModelError(
                    f"In the formula {text!r}, the response would predict itself. Remove "
                    f"{factor.code!r}, or give a baseline value a column with a name of its own."
                )
        self.offsets = self._extract("offset", allowed=response or hazard)
        self.strata = self._extract("strata", allowed=hazard)

    def _extract(self, wrapper: str, allowed: bool) -> list[str]:
        codes = [code for code, f in self.factors.items() if getattr(f, "wrapper", "") == wrapper]
        for code in codes:
            if not allowed or any(code in term and len(term) > 1 for term in self.terms):
                how = self._instead(wrapper, code, allowed)
                raise ModelError(f"In the formula {self.text!r} of {self.owner!r}, {code} {how}")
            self.terms.remove((code,))
        return codes

    def _instead(self, wrapper: str, code: str, allowed: bool) -> str:
        category = f"C{code.removeprefix(wrapper)}"
        if not allowed:
            return "is not allowed here." + f" For a level in each, write {category}." * (
                wrapper == "strata"
            )
        if wrapper != "strata":
            return "must stand alone, not in an interaction."
        term = next(term for term in self.terms if code in term and len(term) > 1)
        other = ":".join(own for own in term if own != code)
        if all(own.startswith("strata(") for own in term):
            return f"must stand alone. For a baseline per combination, write {' + '.join(term)}."
        return (
            "must stand alone. For an effect that differs between the strata, write "
            f"{other} + {other}:{category} + {code}."
        )

    def refuse_slips(self) -> None:
        """Refuse a term times itself, and ``y - 1 ~``: a formula reads each as the term alone.

        Only a new fit asks this, so that a saved one keeps the columns that it had.
        """
        problems, tree = Problems(), parse_formula(self.text)
        if self.response is not None and tree.args[0].args:
            left = self.text.partition("~")[0].strip()
            problems.add(
                f"In the formula {self.text!r} of {self.owner!r}, the response would be just "
                f"{self.response.code}. For arithmetic, write I({left}).",
                ModelError,
            )
        for code in _self_products(tree):
            problems.add(
                f"In the formula {self.text!r} of {self.owner!r}, {code} is multiplied by "
                f"itself, which a formula reads as just {code}. {_how_to_square(code)}",
                ModelError,
            )
        problems.raise_any()

    def data_factors(self) -> list[Factor]:
        return [factor for factor in self.factors.values() if isinstance(factor, Factor)]

    def share(self, canonical: Callable[[Factor], Factor]) -> None:
        """Swap its factors for the model's own, so that formulas agree on knots and levels."""
        self.factors |= {factor.code: canonical(factor) for factor in self.data_factors()}

    def columns(self, effects: Mapping[str, Sequence[str]] | None = None) -> list[Column]:
        """The columns, named and coded as patsy would. ``effects`` names each ``random()``'s."""
        suffixes: dict[str, Sequence[str]] = {}
        sample: dict[str, Any] = {}
        for code, factor in self.factors.items():
            suffixes[code] = factor.names if isinstance(factor, Factor) else [""]
            if isinstance(factor, Reference) and factor.function == "random":
                suffixes[code] = (effects or {})[factor.target]
            sample[code] = np.ones((1, len(suffixes[code])))
            if isinstance(factor, Factor) and factor.is_category:
                if len(factor.names) < 2 and code not in self.strata:
                    raise ModelError(
                        f"The term {code!r} of {self.owner!r} is constant: its only level is "
                        f"{factor.names[0]!r}. Leave it out."
                    )
                sample[code] = pd.Categorical(factor.names[:1], categories=factor.names)
        terms = [patsy.Term([patsy.LookupFactor(code) for code in term]) for term in self.terms]
        sizes = [
            np.prod([len(suffixes[code]) for code in term], dtype=float) for term in self.terms
        ]
        if sum(sizes) > MOST_COLUMNS:
            raise ModelError(
                f"The formula of {self.owner!r} has about {sum(sizes):.0f} columns, and at most "
                f"{MOST_COLUMNS} are allowed. Drop interactions or group levels."
            )
        (info,) = patsy.design_matrix_builders(
            [terms], lambda: iter([sample]), patsy.EvalEnvironment([])
        )
        columns = []
        for term in sorted(terms, key=lambda term: bool(term.factors)):
            for coding in info.term_codings[term]:
                choices = [self._choices(f, coding, suffixes[f.name()]) for f in coding.factors]
                for backwards in itertools.product(*reversed(choices)):
                    name = ":".join(name for name, _ in backwards[::-1]) or INTERCEPT
                    columns.append(Column(name, tuple(part for _, part in backwards[::-1])))
        return columns

    def _choices(self, lookup: Any, coding: Any, suffixes: Sequence[str]) -> list[tuple[str, Part]]:
        code = lookup.name()
        contrast = coding.contrast_matrices.get(lookup)
        reduced = contrast is not None and contrast.matrix.shape[1] < len(suffixes)
        names = [f"{code}[{'T.' * reduced}{suffix}]" if suffix else code for suffix in suffixes]
        return [(name, Part(self.factors[code], k)) for k, name in enumerate(names)][reduced:]


def _most_terms(node: Any) -> float:
    """A bound on the number of terms, since patsy would write out any number of them."""
    counts = [_most_terms(child) for child in node.args]
    if node.type == "**" and node.args[1].type == "NUMBER":
        size, order = int(counts[0]), int(min(float(node.args[1].token.extra), 20))
        return min(sum(math.comb(size, k) for k in range(1, order + 1)), 1e9)
    if node.type in ("*", ":"):
        return min(counts[0] * counts[1] + sum(counts) * (node.type == "*"), 1e9)
    return min(sum(counts) or 1, 1e9)


def _check_operators(node: Any, text: str) -> None:
    """Refuse what patsy would read silently as something that nobody means."""
    if node.type == "**" and not node.args[0].args:
        raise ModelError(
            f"In the formula {text!r}, x**2 would mean just x. Write I(x**2), or for a link to a "
            "marker, square(value(y))."
        )
    if node.type == "/":
        raise ModelError(
            f"In the formula {text!r}, '/' would mean nesting. Write I(a / b) to divide, "
            "or a + a:b to nest."
        )
    if node.type == "-" and len(node.args) == 2 and node.args[1].type not in ("ONE", "ZERO"):
        present, removed = ({*map(frozenset, _terms_of(side))} for side in node.args)
        if removed - present:
            raise ModelError(
                f"In the formula {text!r}, '-' removes a term that is not there. "
                "Write I(a - b) to subtract."
            )
    for child in node.args:
        _check_operators(child, text)


def _terms_of(node: Any) -> list[tuple[str, ...]]:
    """The terms that a part of a formula stands for, without the intercept."""
    return [tuple(f.name() for f in term.factors) for term in Evaluator().eval(node).terms]


def _self_products(node: Any) -> Iterator[str]:
    """The factors that stand on both sides of a product."""
    if node.type in (":", "*"):
        left, right = ([*itertools.chain(*_terms_of(side))] for side in node.args)
        yield from (code for code in left if code in right)
    # (a + b)**2 is the usual way to ask for all pairs, but (a - 1)**2 has no pairs.
    elif node.type == "**" and len(terms := _terms_of(node.args[0])) == 1:
        yield from terms[0]
    for child in node.args:
        yield from _self_products(child)


def _how_to_square(code: str) -> str:
    special = read_special(code)
    if special is None:
        return f"For the square of a number, write I({code}**2). Otherwise, write it once."
    if isinstance(special, Link) and special.transform is None:
        return f"For its square, write square({code}). Otherwise, write it once."
    return "Write it once."


def products(groups: Sequence[Sequence[Part]], frame: Frame, *, fill: bool = False) -> np.ndarray:
    """The product of each group of parts, shaped (groups, rows).

    A latent factor counts as 1, or with ``fill`` as its value or else its mean.
    """
    matrices: dict[Factor, np.ndarray] = {}
    problems = Problems()
    for factor in dict.fromkeys(part.factor for parts in groups for part in parts):
        if factor.latent and not fill:
            continue
        with problems.collect():
            values = factor.matrix(frame)
            if not (finite := np.isfinite(values)).all():
                if not factor.latent:
                    raise factor.undefined(frame, ~finite.all(axis=1))
                values = np.where(finite, values, factor.memory["mean"])
            matrices[factor] = values
    problems.raise_any()
    result = np.ones((len(groups), len(frame)))
    for row, parts in zip(result, groups, strict=True):
        for factor, column in parts:
            if factor in matrices:
                row *= matrices[factor][:, column]
    return result
