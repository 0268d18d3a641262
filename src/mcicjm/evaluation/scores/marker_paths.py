"""Each subject's markers after the landmark, as all of its readings show them.

Exams and dropout may follow the readings that came after the landmark, and those readings say
something about the event. The reference model must therefore condition on them. The paths are
inferred from the readings alone: no status and no exam result enters. The markers' submodels keep
the fit's form, and their parameters are estimated from the scored subjects.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.quadrature import Segments
from mcicjm.evaluation.local.markers import refit_markers
from mcicjm.likelihood.importance import sample_subjects
from mcicjm.likelihood.replicas import Answer, Question, Replicas
from mcicjm.likelihood.trajectories import Both, Trajectories
from mcicjm.prediction.landmarks import Sampling
from mcicjm.prediction.markers import visit_covariates
from mcicjm.results.profiles import typical_values

#: The ends of a path's pieces, as shares of its span. They are closest just after the landmark.
EDGES = np.linspace(0, 1, 13) ** 2
MIDDLES = (EDGES[1:] + EDGES[:-1]) / 2
DIRECTIONS, SAMPLES = 2, 64
FEWEST_TO_REFIT = 30  # subjects. Fewer keep the fit's parameters of the markers.


class _LogHazards(Question):
    """Each event's log cumulative hazard between ``edges``, which all subjects share."""

    def __init__(self, events: Sequence[str], edges: np.ndarray) -> None:
        self._events, self._edges, self.size = events, edges, len(events) * (len(edges) - 1)

    def ask(self, replicas: Replicas) -> Answer:
        count, pieces = len(replicas.subject), len(self._edges) - 1
        lower, upper = np.tile(self._edges[:-1], count), np.tile(self._edges[1:], count)
        segments = Segments(np.arange(count).repeat(pieces), lower, upper)
        hazards = replicas.evaluator.hazards(segments, replicas.splits, replicas.order)

        def finish(parameters: np.ndarray, *values: np.ndarray) -> np.ndarray:
            return np.vstack([v.reshape(count, pieces).T for v in values]).clip(-40, 40)

        return [hazards[name].log_cumulative for name in self._events], finish


def marker_paths(
    design: Design,
    cohort: Cohort,
    start: float,
    until: float,
    sampling: Sampling,
    groups: np.ndarray,
) -> np.ndarray:
    """Equally likely paths from ``start`` to ``until``, shaped (subjects, paths, curves, MIDDLES).

    The curves are each event's log hazard, less the subjects' mean, and then each marker's linear
    predictor. The log hazards bring in the model's covariates and links, such as a slope. The
    cohort is conformed, and the times are in the fit's unit.

    ``groups`` numbers each subject's group from 0. The markers' parameters are estimated from each
    group's own readings, with the small groups taken together.
    """
    groups = np.where(np.bincount(groups)[groups] < FEWEST_TO_REFIT, -1, groups)
    curves = len(design.hazards) + len(design.markers)
    paths = np.empty((len(cohort), 2 * DIRECTIONS, curves, len(MIDDLES)))
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        own, vector = cohort.take(rows), sampling.draws.mean(axis=0)
        if design.effects and len(own) >= FEWEST_TO_REFIT:
            vector = refit_markers(design, own, vector, sampling.seed)
        paths[rows] = _paths(design, own, start, until, vector, sampling.seed)
    log_hazards = paths[:, :, : len(design.hazards)]
    log_hazards -= log_hazards.mean(axis=(0, 1))
    return paths


def _paths(
    design: Design, cohort: Cohort, start: float, until: float, vector: np.ndarray, seed: int
) -> np.ndarray:
    """A subject's paths have its posterior's mean, and its spread along two main directions."""
    events, markers = list(design.hazards), list(design.markers)
    question: Question = _LogHazards(events, start + (until - start) * EDGES)
    if markers:
        grid = np.tile(start + (until - start) * MIDDLES, (len(cohort), 1))
        typical = typical_values(design)
        given = {name: typical[name] for name in visit_covariates(design, markers)}
        question = Both(question, Trajectories(markers, grid, given))
    shape = (len(events) + len(markers), len(MIDDLES))
    paths = np.empty((len(cohort), 2 * DIRECTIONS, *shape))
    for part in sample_subjects(
        design, cohort, vector[None], question, seed=seed, samples=SAMPLES, events=False
    ):
        mean = part.mean(part.answers)
        spread = (part.answers - mean[..., None, None]) * np.sqrt(part.weights)
        spread = spread[:, :, 0].swapaxes(0, 1).reshape(len(part.subjects), *shape, -1)
        size = np.sqrt((spread**2).sum(axis=(2, 3), keepdims=True)) + 1e-6
        flat = (spread / size).reshape(len(spread), question.size, -1)
        variances, axes = np.linalg.eigh(flat @ flat.swapaxes(1, 2))
        steps = axes * np.sqrt(DIRECTIONS * variances.clip(0))[:, None]
        steps = np.moveaxis(steps[:, :, -DIRECTIONS:].reshape(len(flat), *shape, -1) * size, 3, 1)
        paths[part.subjects] = mean.T.reshape(-1, 1, *shape) + np.concatenate([steps, -steps], 1)
    return paths
