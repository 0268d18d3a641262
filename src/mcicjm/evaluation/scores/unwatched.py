"""The chance that a subject was a case, where an event may have gone unrecorded.

A register may follow a subject for death long after the clinic stopped watching for treatment. A
treatment in that time is unknown, and would have come first. Given the random effects it is
independent of all that was recorded, since its hazard cannot depend on a hidden onset.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design.quadrature import Segments
from mcicjm.likelihood.forecast import History
from mcicjm.likelihood.replicas import Answer, Question, Replicas

# Over each step, the order of two unseen events is settled as if their hazards were proportional.
STEPS = 16


class Unrecorded(Question):
    """What may have happened unrecorded by each of ``ends``, shaped (subjects, times).

    The answers, for each time, are the chances that an exact event went unrecorded and came first,
    one for each of ``exact``; that one did, but after the hidden onset; that none did, and onset
    had come; and that none did. Unless ``hidden``, onset is taken never to come.
    """

    def __init__(
        self, cohort: Cohort, ends: np.ndarray, exact: Sequence[str], hidden: bool
    ) -> None:
        self._exact, self.size = exact, (len(exact) + 3) * ends.shape[1]
        self._watches = np.array([cohort.watched_until(name) for name in exact])
        start = self._watches.min(axis=0)
        ends = np.clip(ends, cohort.entry_time[:, None], cohort.exit_time[:, None])
        even = np.linspace(start, np.maximum(ends[:, -1], start), STEPS + 1, axis=1)
        self._grid = np.sort(np.c_[even, self._watches.T, ends], axis=1)
        self._columns = (self._grid[:, None, :] < ends[:, :, None]).sum(axis=2)
        self.cuts = self._grid if hidden else None

    def ask(self, replicas: Replicas) -> Answer:
        grid, columns = self._grid[replicas.subject], self._columns[replicas.subject]
        lower = np.c_[grid[:, :1], grid[:, :-1]]
        case = np.repeat(np.arange(len(grid)), grid.shape[1])
        segments = Segments(case, lower.ravel(), grid.ravel())
        hazards = replicas.evaluator.hazards(segments, replicas.splits, replicas.order)
        unwatched = lower >= self._watches[:, replicas.subject, None]
        tensors = [hazards[name].log_cumulative for name in self._exact]
        tensors += [] if self.cuts is None else [History(replicas).ill_by(grid)]

        def finish(parameters: np.ndarray, *values: np.ndarray) -> np.ndarray:
            logs = np.reshape(values[: len(self._exact)], unwatched.shape)
            spent = np.exp(np.minimum(logs, 200)) * unwatched
            total = spent.sum(axis=0)
            none = np.exp(-total.cumsum(axis=1))
            first = -np.diff(none, prepend=1) * np.nan_to_num(spent / total)
            ill = np.zeros(grid.shape) if self.cuts is None else values[-1]
            meanwhile = (ill + np.c_[ill[:, :1], ill[:, :-1]]) / 2
            came = np.cumsum([*(first * (1 - meanwhile)), first.sum(axis=0) * meanwhile], axis=2)
            answers = np.take_along_axis(np.array([*came, none * ill, none]), columns[None], axis=2)
            return answers.swapaxes(1, 2).reshape(self.size, len(grid))

        return tensors, finish
