"""The log density of each case's data given its random effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design.frames import starts_of
from mcicjm.design.missing import visit_starts
from mcicjm.design.outcomes import Rows
from mcicjm.likelihood import kernels, selection
from mcicjm.likelihood.events import Events
from mcicjm.likelihood.graph import Graph


class Readings(NamedTuple):
    """A group of rows, with their linear predictors and their log densities."""

    rows: Rows
    predictors: list[Tensor]
    log_density: Tensor


def row_density(graph: Graph, rows: Rows, predictors: list[Tensor]) -> Tensor:
    family = rows.outcome.family
    eta = predictors if len(predictors) > 1 else predictors[0]
    p = graph.scalars(rows.outcome)
    for name, values in rows.columns.items():
        p[name] = graph.data(f"{rows.name}_column_{name}", values)
    if rows.kind == "exact":
        return family.log_density(graph.of(rows, "lower"), eta, p)
    if rows.kind == "beyond":
        return family.log_tail(graph.of(rows, "limit"), eta, p, graph.of(rows, "is_above"))
    # The difference of two tails, on the side where both are small.
    lower, upper = graph.of(rows, "lower"), graph.of(rows, "upper")
    above = predictors[0] < (lower + upper) / 2
    ends = pt.where(above, pt.stack([lower, upper]), pt.stack([upper, lower]))
    tails = family.log_tail(ends, eta, p, above)
    return tails[0] + pt.log1mexp(tails[1] - tails[0])


class Density:
    """The likelihood of a cohort's cases, given ``effects`` shaped (effects, cases).

    ``slot_shares`` is set if some visits have several completions: it is the posterior of each.
    ``root`` is a square root of the effects' covariance, if the parameters do not give it.
    """

    def __init__(self, graph: Graph, effects: Any, root: Tensor | None = None) -> None:
        self.graph, table = graph, graph.arrays.table
        self.features = graph.complete(effects)
        self.readings = []
        for rows in graph.arrays.rows:
            predictors = graph.predict(rows, self.features)
            self.readings.append(Readings(rows, predictors, row_density(graph, rows, predictors)))
        self.events = Events(graph, self.features)
        self._root = root
        self.slot_shares: Tensor | None = None
        self._separate, self._by_case = self.readings, []
        if len(visit_starts(table)) <= len(table.visit):
            self._separate = [part for part in self.readings if part.rows.slot is None]
            self._by_case = [self._sum_over_completions()]

    def _sum_over_completions(self) -> Tensor:
        graph, table = self.graph, self.graph.arrays.table
        by_slot = graph.data("no_density", np.zeros(len(table.visit)))
        for rows, _, log_density in self.readings:
            if rows.slot is not None:
                by_slot = pt.inc_subtensor(by_slot[graph.of(rows, "slot")], log_density)
        starts = visit_starts(table)
        by_visit, self.slot_shares = kernels.ragged_logsumexp(by_slot, graph.data("visits", starts))
        cases = starts_of(table.visit_case[starts[:-1]], len(table))
        return kernels.ragged_sum(by_visit, graph.data("case_visits", cases))

    def _add(self, terms: Sequence[Tensor]) -> Tensor:
        nothing = np.zeros(len(self.graph.arrays.table))
        return sum(terms[1:], terms[0]) if terms else self.graph.data("no_cases", nothing)

    def of_readings(self) -> Tensor:
        """Per case: the markers' log density, and that of the incomplete covariates."""
        sums = [
            kernels.ragged_sum(part.log_density, self.graph.of(part.rows, "starts"))
            for part in self._separate
        ]
        return self._add([*sums, *self._by_case])

    def of_events(self) -> Tensor:
        """Per case: the log probability of the statuses and the exam results."""
        return self._add(self.events.terms)

    def entry_survival(self) -> list[Tensor]:
        """Per case, the terms of the log chance of lasting until entry, if that is delayed."""
        return selection.log_survival(self.graph, self.features)

    def entry_mean(self) -> Tensor:
        """Per case, the log of that chance averaged over the random effects."""
        root = self.graph.covariance_root() if self._root is None else self._root
        return selection.log_mean_survival(self.graph, root)

    def of_entry(self) -> list[Tensor]:
        """Per case, the terms by which selection changes the random effects' log density."""
        terms = self.entry_survival()
        return [*terms, -self.entry_mean()] if terms else []

    def total(self, prior: Tensor | None, normalised: bool = True) -> tuple[Tensor, Tensor | None]:
        """The cohort's log density, with ``prior`` added to each case's.

        Where subjects have several cases, the second result is the posterior of each. Unless it is
        ``normalised``, the selection term lacks ``entry_mean``.
        """
        entry = self.of_entry() if normalised else self.entry_survival()
        arrays, extra = self.graph.arrays, [] if prior is None else [prior, *entry]
        if len(arrays.table) == arrays.n_subjects:
            rows = [part.log_density for part in self._separate]
            terms = [*rows, *self._by_case, *self.events.terms, *extra]
            return sum((term.sum() for term in terms[1:]), terms[0].sum()), None
        by_case = self._add([self.of_readings(), self.of_events(), *extra])
        starts = self.graph.data("subject_cases", arrays.case_starts)
        by_subject, shares = kernels.ragged_logsumexp(by_case, starts)
        return by_subject.sum(), shares
