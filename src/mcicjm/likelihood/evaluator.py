"""The likelihood's graph, run on numbers without compiling anything."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design import Arrays
from mcicjm.design.arrays import shared_panels
from mcicjm.design.frames import Frame
from mcicjm.design.quadrature import Segments
from mcicjm.likelihood.density import Density
from mcicjm.likelihood.events import HazardGraph
from mcicjm.likelihood.graph import Graph
from mcicjm.likelihood.program import Program
from mcicjm.spec import Gaussian

QUADRATURE_TOLERANCE = 5e-5  # on one case's log-likelihood
# An error in the selection term counts for this much: it averages to 0 over the random effects.
ENTRY_WEIGHT = 0.05
MOST_SPLITS = 6


class Evaluator:
    """A cohort's graph, with the parameters, random effects and gaps' noise as its inputs."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.design = arrays, arrays.design
        self.parameters, self.effects = pt.dvector("parameters"), pt.dmatrix("effects")
        self.noise = {gaps.item.name: pt.dvector(gaps.item.name) for gaps in arrays.gaps}
        self.graph = Graph(arrays, self.parameters, self.noise)
        self.density = Density(self.graph, self.effects)
        self._curves = itertools.count()

    def function(self, outputs: Sequence[Any], more: Sequence[Any] = ()) -> Callable[..., Any]:
        """``f(parameters, effects, *more, noise=None)``. Noise that is not given is zero.

        The results must not be written to.
        """
        run = Program([self.parameters, self.effects, *more, *self.noise.values()], outputs)
        zeros = {gaps.item.name: np.zeros(len(gaps.source)) for gaps in self.arrays.gaps}

        def call(*values: Any, noise: Mapping[str, np.ndarray] | None = None) -> list[np.ndarray]:
            inputs = (*values, *(zeros | dict(noise or {})).values())
            return run(*(np.asarray(value, float) for value in inputs))

        return call

    def trajectory(self, marker: str, frame: Frame) -> Tensor:
        """A marker's trajectory, without any offset, on rows that are sorted by case."""
        outcome = dataclasses.replace(self.design.markers[marker], offsets=(), family=Gaussian())
        rows = outcome.rows("exact", frame, np.zeros(0), np.zeros(0))
        rows = dataclasses.replace(rows, name=f"curve{next(self._curves)}")
        return self.graph.predict(rows, self.density.features)[0]

    def hazards(
        self, segments: Segments, splits: np.ndarray | None = None, order: int = 7
    ) -> dict[str, HazardGraph]:
        """Every event's hazard on shared panels over any segments of the cases.

        The hazard at a single time is ``log_at_end`` of a segment of no length.
        """
        design, table, prefix = self.design, self.arrays.table, f"curve{next(self._curves)}_"
        splits = np.zeros(len(table), int) if splits is None else splits
        panels = shared_panels(design, list(design.hazards), table, segments, splits, order)
        return {
            name: HazardGraph(
                self.graph, name, self.density.features, hazard.nodes(table, panels), prefix
            )
            for name, hazard in design.hazards.items()
        }

    @cached_property
    def events(self) -> Callable[..., Any]:
        """Gives each case's event log-likelihood."""
        return self.function([self.density.of_events()])


def quadrature_error(arrays: Arrays, points: Sequence[tuple[Any, ...]]) -> np.ndarray:
    """Per case, the largest gap between the 7- and 15-point rules' event log-likelihoods.

    Each point is (parameters, effects, noise).
    """
    coarse = _event_likelihoods(arrays, points)
    fine = _event_likelihoods(arrays.with_quadrature(arrays.timeline.splits, order=15), points)
    return np.nan_to_num(np.abs(coarse - fine), nan=0.0).max(axis=0)


def _event_likelihoods(arrays: Arrays, points: Sequence[tuple[Any, ...]]) -> np.ndarray:
    evaluator = Evaluator(arrays)
    entry = [ENTRY_WEIGHT * term for term in evaluator.density.of_entry()]
    function = evaluator.function([evaluator.density.of_events(), *entry])
    values = np.array([sum(function(*at, noise=noise)) for *at, noise in points])
    evaluator.graph.release()
    return values


def refine(arrays: Arrays, points: Sequence[tuple[Any, ...]]) -> Arrays:
    """Halve the panels of each case until its integrals are accurate at these points."""
    while arrays.design.hazards:
        splits = arrays.timeline.splits
        coarse = (quadrature_error(arrays, points) > QUADRATURE_TOLERANCE) & (splits < MOST_SPLITS)
        if not coarse.any():
            break
        arrays = arrays.with_quadrature(splits + coarse)
    return arrays
