"""An event's log hazard as arrays over quadrature nodes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mcicjm.design.expressions import variable_name
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import Column, Formula, Part, products
from mcicjm.design.frames import Frame, Table, ranks_of
from mcicjm.design.links import Breaks, Link, Reference
from mcicjm.design.parameters import COEFFICIENTS, ONE
from mcicjm.design.predictors import NO_LATENT, Catalogue, Predictor, Term, offset_part
from mcicjm.design.quadrature import BLOCK, Panels
from mcicjm.errors import DataError, ModelError, Problems, suggest
from mcicjm.spec import Baseline

# The rows of a hazard's per-case weights. Those for the columns at the nodes follow.
CONSTANT, ONSET = 0, 1


class Shape(NamedTuple):
    """A column at the nodes: a product of parts, times a link on one basis function or on none."""

    parts: tuple[Part, ...]
    link: Link | None = None
    function: int = 0


class Product(NamedTuple):
    """A term that is not linear in the random effects: a weight x parts x links."""

    parts: tuple[Part, ...]
    links: tuple[Link, ...]


class Hazard:
    """The terms of one event's log hazard."""

    def __init__(
        self,
        name: str,
        formula: Formula,
        baseline: Baseline,
        frailty: bool,
        catalogue: Catalogue,
        markers: Mapping[str, Predictor],
    ) -> None:
        self.name, self.formula, self.baseline, self.markers = name, formula, baseline, markers
        effects = {marker: list(found.named_effects) for marker, found in markers.items()}
        self.columns = [column for column in formula.columns(effects) if column.parts]
        self.terms: list[Term] = []
        self.targets: dict[Shape | Product, int] = {}
        layout = catalogue.layout
        for column in self.columns:
            self._add(column, layout.add(name, column.name, COEFFICIENTS), catalogue)
        self.offsets = [Column(c, (offset_part(formula.factors[c]),)) for c in formula.offsets]
        for column in self.offsets:
            self._add(column, ONE, catalogue)
        if frailty:
            (effect,) = catalogue.add_effects(name, ["frailty"], block=name)
            self.terms.append(Term(CONSTANT, ONE, 0, catalogue.effect_feature(effect)))
        self.strata: list[Any] = [formula.factors[code] for code in formula.strata]
        if any(not factor.per_case for factor in self.strata):
            raise ModelError(f"The strata of {name!r} must not change over time.")
        levels = itertools.product(*(factor.names for factor in self.strata))
        #: What each stratum adds to the names of the baseline's parameters.
        self.suffixes = [f"[{', '.join(stratum)}]" * bool(stratum) for stratum in levels]
        if len(self.suffixes) * len(baseline.names()) > 1000:
            raise ModelError(
                f"The {len(self.suffixes)} strata of {name!r} give over 1000 baseline parameters. "
                "Use fewer strata or a simpler baseline."
            )
        self.first_weight = len(layout)
        for suffix, weight in itertools.product(self.suffixes, baseline.names()):
            layout.add(name, weight + suffix, reported=baseline.reported)
        self.shapes = [key for key in self.targets if isinstance(key, Shape)]
        self.products = [key for key in self.targets if isinstance(key, Product)]
        self.has_onset = any(term.target == ONSET for term in self.terms)

    def _target(self, key: Shape | Product) -> int:
        if key == Shape(()):
            return CONSTANT
        return self.targets.setdefault(key, len(self.targets) + ONSET + 1)

    def _add(self, column: Column, parameter: int, catalogue: Catalogue) -> None:
        covariate, parts = catalogue.covariate(column), column.row_parts
        links = tuple(part.factor for part in column.special(Link))
        references = column.special(Reference)

        def add(target: int, latent: int) -> None:
            self.terms.append(Term(target, parameter, covariate, int(latent)))

        latent = NO_LATENT
        if references:
            reference = references[0].factor
            if len(references) > 1 or (reference.function == "onset" and (parts or links)):
                raise ModelError(
                    f"In the term {column.name!r}: onset() can interact only with baseline "
                    "covariates, and random() not with another random()."
                )
            if reference.function == "onset":
                return add(ONSET, NO_LATENT)
            latent = catalogue.effect_feature(self.effect_of(references[0]))
        if not links:
            return add(self._target(Shape(parts)), latent)
        link = links[0]
        if len(links) > 1 or link.transform or references:
            return add(self._target(Product(parts, links)), latent)
        marker = self.markers[link.marker]
        for j, function in enumerate(marker.basis):
            constant = None if function else link.of_constant()
            if constant != 0:
                shape = Shape(parts) if constant else Shape(parts, link, j)
                add(self._target(shape), marker.rows[j])

    @property
    def is_random(self) -> bool:
        """Whether it may differ between subjects with the same covariates."""
        return bool(self.products) or any(term.latent != NO_LATENT for term in self.terms)

    def effect_of(self, part: Part) -> int:
        """The random effect that one column of a ``random()`` term stands for."""
        return list(self.markers[part.factor.target].named_effects.values())[part.column]

    @property
    def links(self) -> list[Link]:
        return [factor for factor in self.formula.factors.values() if isinstance(factor, Link)]

    def panel_width(self, span: float) -> float:
        return min(self.baseline.panel_width(), span / 2 if self.targets else math.inf)

    def numbers_per_node(self) -> int:
        """Roughly how many floats ``nodes`` holds at once for each node."""
        functions = sum(len(self.markers[link.marker].basis) for link in self.links)
        return 10 + 2 * (len(self.targets) + functions + len(self.baseline.names()))

    def breaks(self, table: Table, end: np.ndarray) -> Breaks:
        """The times, up to each case's ``end``, at which the hazard jumps or has a corner."""
        cases = np.arange(len(table))
        found = [(cases, np.full(len(table), time)) for time in self.baseline.jumps()]
        for factor in self.formula.data_factors():
            found += factor.breaks(table, end)
        for link in self.links:
            own = self.markers[link.marker].breaks(table, end)
            if link.operator in ("area", "average"):
                own.append((cases, np.full(len(table), table.clock.start)))
            found += [(case, time + shift) for case, time in own for shift in link.shifts()]
        return found

    def link_bases(self, frame: Frame) -> dict[Link, np.ndarray]:
        """Each link's operator on its marker's basis, shaped (functions, rows)."""
        assert frame.time is not None
        end = np.zeros(len(frame.table))
        # A little further, since a slope must also keep clear of a jump just after the last node.
        np.maximum.at(end, frame.case, frame.time + 1e-3 * frame.table.clock.span)
        return {
            link: link.apply(marker.basis_at, frame, marker.breaks(frame.table, end))
            for link in self.links
            for marker in [self.markers[link.marker]]
        }

    def stratum(self, table: Table) -> np.ndarray:
        index = np.zeros(len(table), int)
        for factor in self.strata:
            index = index * len(factor.names) + factor.codes(table.cases())
        return index

    def nodes(self, table: Table, panels: Panels, happened: np.ndarray | None = None) -> Nodes:
        """The arrays on these panels. ``happened`` marks the cases with the event at time 0."""
        # Terms such as log(time) need no value at 0, unless the event itself happened then.
        unused = (panels.time == 0) & (True if happened is None else ~happened[panels.case, None])
        panels = dataclasses.replace(
            panels, time=np.where(unused, 1e-9 * table.clock.span, panels.time)
        )
        time = panels.time.reshape(-1, BLOCK)
        case = np.repeat(panels.case, panels.time.shape[1] // BLOCK)
        frame = table.at(np.repeat(case, BLOCK), time.ravel())
        bases = self.link_bases(frame)
        columns = products([shape.parts for shape in self.shapes], frame)
        for column, shape in zip(columns, self.shapes, strict=True):
            if shape.link:
                column *= bases[shape.link][shape.function]

        def by_block(values: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(values.reshape(len(values), *time.shape).swapaxes(0, 1))

        basis = self.baseline.basis(time)
        if (wrong := ~np.isfinite(basis).all(axis=(1, 2))).any():
            raise DataError(
                f"Id {table.ids(case[wrong])} has the event {self.name!r} at time 0, where its "
                "baseline hazard is not defined. Give a time above 0, or use another baseline."
            )
        used = (basis != 0).any(axis=1)
        first = used.argmax(axis=1)
        count = basis.shape[2] - used[:, ::-1].argmax(axis=1) - first
        block, rank = ranks_of(count)
        first_weight = self.first_weight + self.stratum(table) * basis.shape[2]
        return Nodes(
            panels=panels,
            columns=by_block(columns),
            band=basis[block, :, first[block] + rank],
            blocks=np.c_[case, first_weight[case] + first, count],
            first_weight=first_weight[panels.case],
            product_parts=[by_block(products([p.parts], frame)) for p in self.products],
            link_bases={link: by_block(bases[link]) for p in self.products for link in p.links},
        )


@dataclass(frozen=True)
class Nodes:
    """What the ``node_sum`` kernel needs for one hazard on a set of panels."""

    panels: Panels
    columns: np.ndarray
    band: np.ndarray
    blocks: np.ndarray
    first_weight: np.ndarray
    product_parts: Sequence[np.ndarray]
    link_bases: Mapping[Link, np.ndarray]

    def repeated(self, copies: int, cases: int) -> Nodes:
        """For that many copies of all the cases, one after another. They share their columns."""
        old, copy = self.panels, np.arange(copies)[:, None]
        arrays = {name: getattr(old, name) for name in ("lower", "upper", "time", "weights")}
        panels = dataclasses.replace(
            old,
            case=(old.case + cases * copy).ravel(),
            starts=np.r_[0, (old.starts[1:] + old.starts[-1] * copy).ravel()],
            **{name: np.concatenate([values] * copies) for name, values in arrays.items()},
        )
        blocks = (self.blocks + (cases * copy)[:, :, None] * [1, 0, 0]).reshape(-1, 3)
        first_weight = np.tile(self.first_weight, copies)
        return dataclasses.replace(self, panels=panels, blocks=blocks, first_weight=first_weight)


def check_references(
    formula: Formula,
    random: Mapping[str, Any],
    paths: Mapping[str, Sequence[Factor]],
    hidden: Any,
    remedy: Callable[[str], str],
) -> None:
    """Refuse terms that name nothing, or that need a covariate where it is not known.

    ``random`` says whether each marker has random effects, and ``paths`` lists its factors.
    ``remedy`` says what to do about a covariate.
    """
    problems = Problems()
    for code, factor in formula.factors.items():
        where, needed = f"In the term {code!r} of {formula.owner!r}:", []
        if isinstance(factor, Factor):
            needed = [factor]
        elif isinstance(factor, Reference) and factor.function == "onset":
            if factor.target != hidden or formula.owner == hidden:
                message = "onset() takes the name of the HiddenEvent, in another event's formula."
                problems.add(f"{where} {message}", ModelError)
        elif (marker := factor.marker if isinstance(factor, Link) else factor.target) not in paths:
            problems.add(
                f"{where} there is no marker {marker!r}. {suggest(marker, paths)}", ModelError
            )
        elif isinstance(factor, Link):
            needed = list(paths[marker])
        elif not random[marker]:
            problems.add(f"{where} {marker!r} has no random effects.", ModelError)
        for name in dict.fromkeys(name for item in needed for name in item.visit_only):
            problems.add(
                f"{where} the hazard needs {name!r} at all times, but it is known only at visits. "
                + remedy(name),
                ModelError,
            )
        for item in needed:
            if item.wrapper == "C" and item.timed and variable_name(item.expression.tree):
                problems.add(
                    f"{where} the hazard needs {item.code} at all times. {item.for_all_times()}",
                    ModelError,
                )
    problems.raise_any()
