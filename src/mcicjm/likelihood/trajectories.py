"""Markers' trajectories at any times, given the random effects."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcicjm.design.formulas import products
from mcicjm.design.frames import Frame, Table
from mcicjm.likelihood import kernels, pt
from mcicjm.likelihood.density import row_density
from mcicjm.likelihood.replicas import Answer, Question, Replicas


def visits_frame(table: Table, times: np.ndarray, given: Mapping[str, Any]) -> Frame:
    """Rows for imagined visits at times shaped (cases, visits), with these covariates."""
    frame = table.at(np.repeat(np.arange(len(table)), times.shape[1]), times.ravel())
    columns = {
        name: np.full(times.size, value, object if isinstance(value, str) else float)
        for name, value in given.items()
    }
    return frame.replace(given=columns)


class Trajectories(Question):
    """Each marker's linear predictor at ``grid``, shaped (subjects, times), one after the other.

    ``given`` has the covariates that are known only at visits.
    """

    noisy = True

    def __init__(self, markers: Sequence[str], grid: np.ndarray, given: Mapping[str, Any]) -> None:
        self.markers, self.grid, self.given = markers, grid, given
        self.size = len(markers) * grid.shape[1]

    def _predict(self, replicas: Replicas, marker: str) -> tuple[Any, Any]:
        evaluator = replicas.evaluator
        outcome = evaluator.design.markers[marker]
        frame = visits_frame(evaluator.arrays.table, self.grid[replicas.subject], self.given)
        rows, predictor = outcome.rows("exact", frame, *np.zeros((2, 0))), outcome.predictors[0]
        # At these visits even a covariate that is incomplete elsewhere is known.
        latent = any(predictor.latent_groups())
        basis = products(predictor.basis, frame, fill=True) if latent else rows.basis
        eta = kernels.ragged_dot(evaluator.density.features, predictor.rows, basis, rows.starts)
        return rows, eta + rows.offset if outcome.offsets else eta

    def _stack(self, parameters: np.ndarray, *values: np.ndarray) -> np.ndarray:
        return np.vstack([flat.reshape(-1, self.grid.shape[1]).T for flat in values])

    def ask(self, replicas: Replicas) -> Answer:
        return [self._predict(replicas, marker)[1] for marker in self.markers], self._stack


class Beyond(Trajectories):
    """The chance that a marker's reading lies above, or else below, ``limits`` (like ``grid``)."""

    noisy = False

    def __init__(self, *trajectories: Any, limits: np.ndarray, above: bool) -> None:
        super().__init__(*trajectories)
        self.limits, self.above = limits, above

    def ask(self, replicas: Replicas) -> Answer:
        rows, eta = self._predict(replicas, self.markers[0])
        limit = self.limits[replicas.subject].ravel()
        endless = np.full(len(limit), np.inf)
        lower, upper = (limit, endless) if self.above else (-endless, limit)
        rows = dataclasses.replace(rows, kind="beyond", name="future", lower=lower, upper=upper)
        return [pt.exp(row_density(replicas.evaluator.graph, rows, [eta]))], self._stack


class Both(Question):
    """The answers to one question, followed by those to another."""

    def __init__(self, first: Question, second: Question) -> None:
        self.questions, self.size = (first, second), first.size + second.size
        self.noisy = first.noisy or second.noisy
        self.cuts = second.cuts if first.cuts is None else first.cuts

    def ask(self, replicas: Replicas) -> Answer:
        (head, finish_head), (tail, finish_tail) = (q.ask(replicas) for q in self.questions)

        def finish(parameters: np.ndarray, *values: np.ndarray) -> np.ndarray:
            first, second = values[: len(head)], values[len(head) :]
            return np.vstack([finish_head(parameters, *first), finish_tail(parameters, *second)])

        return [*head, *tail], finish
