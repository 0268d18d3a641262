"""The two-state recursion, carried on from the end of a record, given the random effects.

Time is cut into steps. Over each, a healthy subject stays so, falls ill or has another event, and
an ill one stays so or has another event. Quadrature only shares out probabilities whose totals are
exact, so risks lie in [0, 1], never fall and sum to one, however steep the hazards.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from mcicjm.design.frames import ordered_key
from mcicjm.design.quadrature import BLOCK, Segments
from mcicjm.likelihood import Tensor, kernels, pt
from mcicjm.likelihood.events import HazardGraph, transitions
from mcicjm.likelihood.replicas import Answer, Question, Replicas

_HIGHEST = 200.0  # a log hazard above this means the same, but its sums would overflow


def _share_out(total: Tensor, nodes: HazardGraph, log_densities: Sequence[Tensor]) -> list[Tensor]:
    """Divide each step's total as the densities' integrals do, or alike if all are zero."""
    if len(log_densities) == 1:
        return [total]
    logs = [nodes.log_integral(log)[0] for log in log_densities]
    top = reduce(pt.maximum, logs)
    parts = [pt.exp(log - top) for log in logs]
    whole = sum(parts[1:], parts[0])
    return [total * pt.where(pt.isnan(whole), 1 / len(parts), part / whole) for part in parts]


def _fraction(log_value: Tensor) -> Tensor:
    return pt.where(pt.isnan(log_value), 0.0, pt.exp(pt.minimum(log_value, 0.0)))


def _take(values: Tensor, rows: np.ndarray) -> Tensor:
    """Given a plain array as an index, PyTensor would go through its elements in Python."""
    return values[pt.constant(rows)]


def _node_case(hazard: HazardGraph) -> np.ndarray:
    return hazard.nodes.blocks[:, 0]


def _ill_log_hazard(hazard: HazardGraph) -> Tensor:
    return pt.minimum(
        hazard.log_hazard + _take(hazard.onset_effect, _node_case(hazard))[:, None], _HIGHEST
    )


def _spent(hazard: HazardGraph, log_hazards: Sequence[Tensor]) -> Tensor:
    """The summed cumulative hazards from the start of each step to each node."""
    rates = [pt.exp(log_hazard) for log_hazard in log_hazards]
    return pt.maximum(hazard.running_integral(sum(rates[1:], rates[0])), 0.0)


def _mean_wait(onset: HazardGraph, others: Sequence[HazardGraph], segments: Segments) -> Tensor:
    """The mean time from onset to the end of a step, for those who fall ill in it and last it."""
    panels = onset.nodes.panels
    step = np.repeat(np.arange(len(segments.case)), np.diff(panels.starts))
    length = segments.upper - segments.lower
    with np.errstate(all="ignore"):
        left = (segments.upper[step, None] - panels.time.reshape(-1, BLOCK)) / length[step, None]
        log_left = np.log(np.clip(np.nan_to_num(left), 1e-300, 1))
    log_hazards = [pt.minimum(hazard.log_hazard, _HIGHEST) for hazard in [onset, *others]]
    log_density = log_hazards[0] - _spent(onset, log_hazards)
    if others:
        log_density += _spent(onset, [_ill_log_hazard(hazard) for hazard in others])
    weighted, total = (onset.log_integral(log_density + more)[0] for more in (log_left, 0.0))
    return _fraction(weighted - total) * length


class Passage:
    """What can happen over each step, if only these hazards act. ``onset`` may be None.

    ``coupled`` says whether onset changes any of the others. If not, they are independent of it.
    """

    def __init__(
        self,
        onset: HazardGraph | None,
        others: Sequence[HazardGraph],
        segments: Segments,
        coupled: bool = False,
    ) -> None:
        self.onset, self.others, self.segments, self.coupled = onset, others, segments, coupled
        self._hazards = [onset, *others] if onset else list(others)
        cumulative = [pt.exp(hazard.log_cumulative) for hazard in self._hazards]
        self._log_stay = -sum(cumulative[1:], cumulative[0])
        self.stays_healthy = pt.exp(self._log_stay)

    @cached_property
    def _log_densities(self) -> list[Tensor]:
        logs = [pt.minimum(hazard.log_hazard, _HIGHEST) for hazard in self._hazards]
        spent = _spent(self._hazards[0], logs)
        return [log_hazard - spent for log_hazard in logs]

    @cached_property
    def first(self) -> list[Tensor]:
        """From healthy, each event's chance of coming first, beginning with onset."""
        return _share_out(-pt.expm1(self._log_stay), self._hazards[0], self._log_densities)

    @cached_property
    def illness(self) -> tuple[Tensor, Tensor]:
        """The chances of falling ill and lasting the step, and of lasting it if ill already."""
        assert self.onset is not None
        if not self.coupled:
            falls_ill = -pt.expm1(-pt.exp(self.onset.log_cumulative))
            if not self.others:
                return falls_ill, pt.ones_like(falls_ill)
            lasts = Passage(None, self.others, self.segments).stays_healthy
            return falls_ill * lasts, lasts
        cases = pt.constant(self.segments.case), pt.constant(_node_case(self.onset))
        moves = transitions(self.onset, [*self.others], *cases)
        return pt.minimum(_fraction(moves[1]), self.first[0]), pt.exp(moves[2])

    def other_events(self) -> list[Tensor]:
        """For each other event, its chance from healthy, even after onset; then each from ill."""
        if not self.coupled:
            return Passage(None, self.others, self.segments).first * 2 if self.others else []
        nodes, logs = self.others[0], [_ill_log_hazard(hazard) for hazard in self.others]
        spent, (falls_ill, stays_ill) = _spent(nodes, logs), self.illness
        log_ill = pt.log(_spent(nodes, [self._log_densities[0] + spent])) - spent
        after = _share_out(self.first[0] - falls_ill, nodes, [log + log_ill for log in logs])
        from_ill = _share_out(1 - stays_ill, nodes, [log - spent for log in logs])
        return [*(a + b for a, b in zip(self.first[1:], after, strict=True)), *from_ill]


class History:
    """What the record says of the hidden event, for a question that has ``cuts``."""

    def __init__(self, replicas: Replicas) -> None:
        self._evaluator = replicas.evaluator
        steps = self._evaluator.arrays.timeline.steps
        assert steps is not None
        self.steps, self.shares = steps, self._evaluator.density.events.shares
        self._never = steps.history_starts[1:] - 1

    def ill(self) -> Tensor:
        """The chance that onset came by the end of the record."""
        groups = np.r_[
            np.c_[self.steps.history_starts[:-1], self._never].ravel(), self._never[-1] + 1
        ]
        return pt.minimum(kernels.ragged_sum(self.shares, groups)[::2], 1.0)

    def ill_by(self, times: np.ndarray) -> Tensor:
        """The chance of onset by each case's rising times, which are among the cuts."""
        steps, cases = self.steps, np.arange(len(times))[:, None]
        entry, exit = steps.segments.lower[steps.starts[:-1]], steps.segments.upper[steps.last]
        keys = ordered_key(cases, np.clip(times, entry[:, None], exit[:, None]))
        ends = np.searchsorted(ordered_key(steps.case, steps.segments.upper), keys, "right")
        groups = np.c_[steps.history_starts[:-1], ends + 2 * cases + 1]
        parts = kernels.ragged_sum(self.shares, np.r_[groups.ravel(), self._never[-1] + 1])
        return pt.minimum(parts.reshape(groups.shape)[:, :-1].cumsum(axis=1), 1.0)

    def time_ill(self) -> Tensor:
        """The expected time since onset, 0 if healthy. Prevalent disease counts from entry."""
        steps, design = self.steps, self._evaluator.design
        hazards, segments = self._evaluator.density.events.hazards, steps.segments
        changed = [hazards[name] for name, hazard in design.hazards.items() if hazard.has_onset]
        exit = segments.upper[steps.last]
        since = _mean_wait(hazards[str(design.model.hidden)], changed, segments)
        since += exit[steps.case] - segments.upper
        during = _take(self.shares, np.arange(len(steps.case)) + 2 * steps.case + 1) * since
        before = _take(self.shares, steps.history_starts[:-1])
        before *= exit - segments.lower[steps.starts[:-1]]
        return kernels.ragged_sum(during, steps.starts) + before


class Ill(Question):
    """The chance of onset by the end of the record. With ``unit``, then the time ill in it."""

    def __init__(self, subjects: int, unit: float | None = None) -> None:
        self.cuts, self.size, self._unit = np.zeros((subjects, 0)), 1 + bool(unit), unit

    def ask(self, replicas: Replicas) -> Answer:
        history = History(replicas)
        timed = [history.time_ill() / self._unit] if self._unit else []
        return [history.ill(), *timed], lambda _, *values: np.array(values)


class Onset(Question):
    """The chance of onset by each of the ``cuts``, shaped (subjects, times)."""

    cuts: np.ndarray

    def __init__(self, cuts: np.ndarray) -> None:
        self.cuts, self.size = cuts, cuts.shape[1]

    def ask(self, replicas: Replicas) -> Answer:
        return [History(replicas).ill_by(self.cuts[replicas.subject])], lambda _, ill: ill.T


class Future(Question):
    """The base of questions about steps that end at ``grid``, shaped (subjects, steps).

    Each row rises from the end of its subject's record. ``events`` lists the hidden one first.
    """

    def __init__(self, grid: np.ndarray, events: Sequence[str], hidden: str | None) -> None:
        self.grid, self.hidden = grid, hidden
        self.others = [name for name in events if name != hidden]
        self.events = [hidden, *self.others] if hidden else self.others
        self.cuts = np.zeros((len(grid), 0)) if hidden else None

    def hazards(self, replicas: Replicas) -> tuple[Mapping[str, HazardGraph], Segments]:
        table, upper = replicas.evaluator.arrays.table, self.grid[replicas.subject]
        lower = np.c_[table.cohort.exit_time[table.subject], upper[:, :-1]]
        case = np.repeat(np.arange(len(table)), upper.shape[1])
        segments = Segments(case, lower.ravel(), upper.ravel())
        return replicas.evaluator.hazards(segments, replicas.splits, replicas.order), segments

    def passage(self, replicas: Replicas) -> Passage:
        hazards, segments = self.hazards(replicas)
        coupled = any(hazard.has_onset for hazard in replicas.evaluator.design.hazards.values())
        others = [hazards[name] for name in self.others]
        return Passage(hazards.get(str(self.hidden)), others, segments, coupled)

    def ill(self, replicas: Replicas) -> Tensor:
        return History(replicas).ill() if self.hidden else pt.zeros(1)

    def by_step(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [flat.reshape(-1, self.grid.shape[1]).T.copy() for flat in values]


def running(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Accumulate down the first axis in place, several times quicker than ``accumulate`` does."""
    for step in range(1, len(values)):
        operation(values[step - 1], values[step], out=values[step])
    return values


class FirstEvent(Future):
    """By each step's end: for each event the chance that it came first, and then that of none."""

    @property
    def size(self) -> int:  # type: ignore[override]
        return (len(self.events) + 1) * self.grid.shape[1]

    def ask(self, replicas: Replicas) -> Answer:
        passage = self.passage(replicas)

        def finish(parameters: np.ndarray, ill: np.ndarray, *values: np.ndarray) -> np.ndarray:
            healthy, *first = self.by_step(values)
            healthy[0] *= 1 - ill
            running(np.multiply, healthy)
            for risk in first:
                risk[0] *= 1 - ill
                risk[1:] *= healthy[:-1]
            first[0][0] += ill
            return np.minimum(np.vstack([*(running(np.add, risk) for risk in first), healthy]), 1)

        return [self.ill(replicas), passage.stays_healthy, *passage.first], finish


@dataclass
class Masses:
    """The chances of being healthy, and of being ill, with no event seen so far."""

    healthy: Any
    ill: Any

    def advance(self, stays_healthy: Any, falls_ill: Any, stays_ill: Any) -> None:
        self.ill = self.ill * stays_ill + self.healthy * falls_ill
        self.healthy = self.healthy * stays_healthy

    def examine(self, sensitivity: Any, specificity: Any) -> Any:
        """Keep the negative results, and return the chance of a positive one."""
        positive = self.ill * sensitivity + self.healthy * (1 - specificity)
        self.healthy, self.ill = self.healthy * specificity, self.ill * (1 - sensitivity)
        return positive


class NetRisk(Future):
    """By each step's end, each event's risk if no other could cut follow-up short."""

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.events) * self.grid.shape[1]

    def ask(self, replicas: Replicas) -> Answer:
        hazards, segments = self.hazards(replicas)
        tensors: list[Any] = []
        for name in self.events:
            if replicas.evaluator.design.hazards[name].has_onset:
                passage = Passage(hazards[str(self.hidden)], [hazards[name]], segments, True)
                tensors += [passage.stays_healthy, *passage.illness]
            else:
                stays = pt.exp(-pt.exp(hazards[name].log_cumulative))
                none = pt.zeros_like(stays)
                tensors += [stays, none, none if name == self.hidden else stays]

        def finish(parameters: np.ndarray, ill: np.ndarray, *values: np.ndarray) -> np.ndarray:
            moves, risks = self.by_step(values), []
            for event in range(len(self.events)):
                masses = Masses(1 - ill, ill)
                for step in zip(*moves[3 * event : 3 * event + 3], strict=True):
                    masses.advance(*step)
                    risks.append(1 - masses.healthy - masses.ill)
            return np.clip(risks, 0, 1)

        return [self.ill(replicas), *tensors], finish


class Observed(Future):
    """By each step's end, the chance of each event being the first seen, and then that of none.

    ``exams`` marks the steps that end in an exam. ``accuracy`` gives its sensitivity and
    specificity from a parameter vector.
    """

    def __init__(self, *future: Any, exams: np.ndarray, accuracy: Any = None) -> None:
        super().__init__(*future)
        self.exams, self.accuracy = exams, accuracy
        self.size = (len(self.events) + 1) * self.grid.shape[1]

    def ask(self, replicas: Replicas) -> Answer:
        passage, count = self.passage(replicas), len(self.others)
        exams = self.exams[replicas.subject].T.astype(float)

        def finish(parameters: np.ndarray, ill: np.ndarray, *values: np.ndarray) -> np.ndarray:
            sensitivity, specificity = self.accuracy(parameters) if self.accuracy else (1, 1)
            moves, masses = np.array(self.by_step(values)), Masses(1 - ill, ill)
            result = np.empty((count + 2, *exams.shape))
            for step, exam in enumerate(exams):
                of_healthy, of_ill = moves[3 : 3 + count, step], moves[3 + count :, step]
                result[1:-1, step] = masses.healthy * of_healthy + masses.ill * of_ill
                masses.advance(*moves[:3, step])
                result[0, step] = masses.examine(exam * sensitivity, 1 - exam * (1 - specificity))
                result[-1, step] = masses.healthy + masses.ill
            running(np.add, result[:-1].swapaxes(0, 1))
            return np.minimum(result.reshape(self.size, -1), 1)

        moves = [passage.stays_healthy, *passage.illness, *passage.other_events()]
        return [self.ill(replicas), *moves], finish


class Course(Future):
    """What a schedule of exams needs, with times as fractions of ``unit``.

    First the chance of being ill and the time ill at the start. Then, for all steps in turn, the
    chances of staying healthy, of falling ill and of staying ill, and the chance of falling ill
    times the mean time from that onset to the end of the step.
    """

    def __init__(self, *future: Any, unit: float) -> None:
        super().__init__(*future)
        self.size, self._unit = 2 + 4 * self.grid.shape[1], unit

    def ask(self, replicas: Replicas) -> Answer:
        passage, history = self.passage(replicas), History(replicas)
        assert passage.onset is not None
        falls_ill, stays_ill = passage.illness
        changed = passage.others if passage.coupled else []
        waited = falls_ill * _mean_wait(passage.onset, changed, passage.segments)
        start = [history.ill(), history.time_ill() / self._unit]
        moves = [passage.stays_healthy, falls_ill, stays_ill, waited / self._unit]
        return [*start, *moves], lambda _, *v: np.vstack([*v[:2], *self.by_step(v[2:])])
