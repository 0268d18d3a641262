"""The events' part of the likelihood: hazards, their integrals and the examinations."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design.hazards import CONSTANT, ONSET, Nodes
from mcicjm.design.links import TRANSFORMS
from mcicjm.design.predictors import term_table
from mcicjm.likelihood import kernels
from mcicjm.likelihood.graph import Graph

NO_ROW = -1


class HazardGraph:
    """One event's hazard on a set of nodes, for the cases or for several ``copies`` of them.

    Attributes
    ----------
    log_hazard
        At each node, before any onset of the hidden event.
    log_cumulative, log_at_end
        Per segment: the log of its integral, and its value at the right end.
    onset_effect
        Per case: how much the log hazard rises at that onset.
    """

    def __init__(
        self,
        graph: Graph,
        event: str,
        features: Tensor,
        nodes: Nodes,
        prefix: str = "",
        copies: int = 1,
    ) -> None:
        hazard, panels, parameters = graph.design.hazards[event], nodes.panels, graph.parameters

        def data(name: str, value: Any) -> Tensor:
            return graph.data(f"{prefix}{event!r}_{name}", value)

        terms = term_table(hazard.terms, ONSET + 1 + len(hazard.targets))
        weights = graph.combine(repr(event), terms, features, copies)
        self.onset_effect = weights[ONSET]
        rows = [CONSTANT, *(hazard.targets[shape] for shape in hazard.shapes)]
        linear = (
            weights,
            parameters,
            data("rows", rows),
            data("columns", nodes.columns),
            data("band", nodes.band),
            data("blocks", nodes.blocks),
        )
        log_hazard = linear_part = kernels.node_sum(*linear)

        def at_nodes(name: str, source: Tensor, rows: Any, columns: np.ndarray) -> Tensor:
            inputs = data(f"{name}_rows", [NO_ROW, *rows]), data(f"{name}_columns", columns)
            blocks = data("blocks_without_band", nodes.blocks * [1, 0, 0])
            return kernels.node_sum(source, np.zeros(0), *inputs, np.zeros((0, 8)), blocks)

        links = {}
        for k, (link, basis) in enumerate(nodes.link_bases.items()):
            value = at_nodes(f"link{k}", features, hazard.markers[link.marker].rows, basis)
            links[link] = (
                getattr(pt, TRANSFORMS[link.transform][1])(value) if link.transform else value
            )
        for k, (product, parts) in enumerate(
            zip(hazard.products, nodes.product_parts, strict=True)
        ):
            scale = at_nodes(f"product{k}", weights, [hazard.targets[product]], parts)
            log_hazard += pt.mul(scale, *(links[link] for link in product.links))

        stretches = SimpleNamespace(
            lower=lambda: data("lower", panels.lower),
            upper=lambda: data("upper", panels.upper),
            time=lambda: data("panel_time", panels.time),
            weights=lambda: data("panel_weights", panels.weights),
            weight=lambda k: parameters[data("first_weight", nodes.first_weight) + k],
        )
        self.log_hazard = hazard.baseline.complete(log_hazard, stretches)
        self._data, self.nodes = data, nodes
        coupled = any(other.has_onset for other in graph.design.hazards.values())
        if graph.differentiated and self.log_hazard is linear_part and not coupled and copies == 1:
            found = kernels.linear_integral(*linear, *self._weights_and_starts())
        else:
            found = self.log_integral(self.log_hazard)
        self.log_cumulative, self.log_at_end = found[:2]

    def _weights_and_starts(self) -> tuple[Tensor, Tensor]:
        weights = self._data("weights", self.nodes.panels.weights.reshape(-1, 8))
        return weights, self._data("starts", self.nodes.panels.starts)

    def log_integral(self, log_values: Tensor) -> list[Tensor]:
        """Per segment, the log integral of other values on these nodes, and that at the end."""
        return kernels.log_integral(log_values, *self._weights_and_starts())[:2]

    def running_integral(self, values: Tensor) -> Tensor:
        weights, starts = self._weights_and_starts()
        reach = self._data("reach", self.nodes.panels.reach)
        return kernels.running_integral(values, weights, reach, starts)


def log_chances(graph: Graph) -> Tensor:
    """The table that ``Steps.results`` points into."""
    entries = []
    for term in graph.design.accuracy():
        value = graph.scalar(str(graph.design.model.hidden), term)
        pair = [pt.log1p(-value), pt.log(value)]
        entries += pair[::-1] if term.startswith("specificity") else pair
    return pt.stack([*entries[:2], 0.0, *entries[2:]])


def transitions(
    onset: HazardGraph, changed: list[HazardGraph], case: Any, node_case: Any
) -> Tensor:
    """Per segment, the log probabilities of staying healthy, falling ill and staying ill.

    The hazards in ``changed`` rise at onset, so survival from them does not factor out and is
    included. ``case`` and ``node_case`` give the case of each segment and of each block of nodes.
    """
    alone = kernels.onset_step(onset.log_cumulative)[0]
    if not changed:
        return alone
    healthy, ill = alone[0], 0
    excess: Any = 0
    for hazard in changed:
        healthy -= pt.exp(hazard.log_cumulative)
        ill -= pt.exp(hazard.log_cumulative + hazard.onset_effect[case])
        excess += pt.expm1(hazard.onset_effect)[node_case][:, None] * pt.exp(hazard.log_hazard)
    # The chance of onset has a closed form, and only the survival is averaged over its time. A
    # plain integral could exceed 1 without bound where the panels cannot follow a huge hazard.
    log_density = onset.log_hazard - onset.running_integral(pt.exp(onset.log_hazard))
    weighted, _ = onset.log_integral(log_density + onset.running_integral(excess))
    mass, _ = onset.log_integral(log_density)
    spared = pt.where(pt.isinf(mass), 0.0, weighted - mass)
    return pt.stack([healthy, alone[1] + ill + spared, ill])


class Events:
    """The log-likelihood of each case's statuses and exam results, given its random effects.

    ``shares`` is the posterior of each history that the ``two_state`` kernel lists.
    """

    def __init__(self, graph: Graph, features: Tensor) -> None:
        arrays, design = graph.arrays, graph.design
        nodes, steps, hidden = arrays.timeline.nodes, arrays.timeline.steps, design.model.hidden
        self.hazards = {n: HazardGraph(graph, n, features, nodes[n]) for n in design.hazards}
        self.terms: list[Tensor] = []
        changed, at_exit = [], 0
        for name, hazard in self.hazards.items():
            if name == hidden:
                continue
            happened = graph.data(f"{name!r}_happened", arrays.happened(name))
            if steps is not None and design.hazards[name].has_onset:
                changed.append(hazard)
                at_exit += happened * hazard.onset_effect
                self.terms.append(happened * hazard.log_at_end[graph.data("last_step", steps.last)])
            else:
                self.terms.append(happened * hazard.log_at_end - pt.exp(hazard.log_cumulative))
        if steps is None or hidden is None:
            return
        cases = [steps.case, nodes[hidden].blocks[:, 0]] if changed else []
        indices: list[Any] = [
            graph.data(f"step_case{k}", case) for k, case in enumerate(cases)
        ] or [None] * 2
        moves = transitions(self.hazards[hidden], changed, *indices)
        if changed:
            moves = pt.inc_subtensor(moves[1:, graph.data("last_step", steps.last)], at_exit)
        results, starts = graph.data("results", steps.results), graph.data("steps", steps.starts)
        histories = kernels.two_state(moves, log_chances(graph), results, starts)
        total, self.shares = kernels.ragged_logsumexp(
            histories, graph.data("histories", steps.history_starts)
        )
        widths = arrays.table.cohort.exact_widths[arrays.table.subject]
        if not np.isnan(widths).all():  # an exact time has a density, not a chance
            total -= graph.data("log_widths", np.nan_to_num(np.log(widths)))
        self.terms.append(total)
