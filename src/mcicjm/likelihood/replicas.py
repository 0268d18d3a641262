"""Subjects repeated as cases, so that one pass through the graph weighs many samples of each."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mcicjm.design import Arrays, make_arrays
from mcicjm.design.arrays import shared_panels
from mcicjm.design.exams import NO_EXAM, Steps, make_steps
from mcicjm.design.frames import Table, ordered_key, ranks_of, starts_of
from mcicjm.design.hazards import Hazard, Nodes
from mcicjm.design.quadrature import Panels, Segments
from mcicjm.likelihood import kernels, pt
from mcicjm.likelihood.evaluator import Evaluator
from mcicjm.likelihood.proposals import LOG_ROOT_TWO_PI
from mcicjm.likelihood.rivals import Rivals, has_rivals
from mcicjm.likelihood.sites import Sites
from mcicjm.spec import Gaussian

#: Tensors, and what makes of a parameter vector and their values an array (answers, cases).
type Answer = tuple[Sequence[Any], Callable[..., np.ndarray]]


class Question:
    """What to compute at every sample. This one asks nothing, which leaves the likelihood.

    Attributes
    ----------
    size
        The number of answers per sample.
    cuts
        Per subject, times at which to divide the history of the hidden event. Unless it is None,
        that history also runs on from the last exam to the end of follow-up.
    noisy
        Whether noise is drawn for each sample, so that many are needed even with no random effects.
    """

    size = 0
    noisy = False
    cuts: np.ndarray | None = None

    def ask(self, replicas: Replicas) -> Answer:
        return [], lambda parameters: np.zeros((0, len(replicas.subject)))


class Latent(Question):
    """The random effects, and then the noise of each subject's first ``gaps`` gaps."""

    def __init__(self, effects: int, gaps: int = 0) -> None:
        self.size, self._gaps = effects + gaps, gaps

    def ask(self, replicas: Replicas) -> Answer:
        evaluator, table = replicas.evaluator, replicas.evaluator.arrays.table

        def finish(parameters: np.ndarray, effects: np.ndarray, *noise: np.ndarray) -> np.ndarray:
            by_copy = np.zeros((self.size + replicas.most_gaps, len(table.cohort)))
            for (owner, coordinate), values in zip(replicas.gaps.values(), noise, strict=True):
                by_copy[coordinate, owner] = values
            return np.vstack([effects, by_copy[len(effects) : self.size, table.subject]])

        return [evaluator.effects, *evaluator.noise.values()], finish


def locate_gaps(arrays: Arrays) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """Each gap's subject and coordinate, by covariate; and each subject's count of coordinates."""
    sizes, found = np.full(arrays.n_subjects, len(arrays.design.effects)), {}
    for gaps in arrays.gaps:
        visit_subject = arrays.table.cohort.visit_subject
        subject = visit_subject[gaps.source] if gaps.item.per_visit else gaps.source
        counts = np.bincount(subject, minlength=len(sizes))
        found[gaps.item.name] = subject, sizes[subject] + ranks_of(counts)[1]
        sizes = sizes + counts
    return found, sizes


def fit_sites(arrays: Arrays, parameters: np.ndarray) -> tuple[np.ndarray, Rivals | None]:
    """Each case's site, shaped (cases, effects, columns), and any other modes to consider."""
    cases, size = len(arrays.table), len(arrays.design.effects)
    if not size:
        return np.zeros((cases, 0, 0)), None
    sites = Sites(Evaluator(arrays))
    # For exact normal readings the first round is already the last.
    exact = all(r.kind == "exact" and type(r.outcome.family) is Gaussian for r in arrays.rows)
    sites.update(parameters, 1 if exact else 10)
    return sites.sites, Rivals(sites, parameters) if has_rivals(sites) else None


def cut_history(arrays: Arrays, cuts: np.ndarray, order: int) -> Arrays:
    """These arrays with steps that end in no exam at each case's cuts, and at its exit."""
    design, table, timeline = arrays.design, arrays.table, arrays.timeline
    assert design.hidden_event is not None
    old = make_steps(design.hidden_event, table, to_exit=True)
    entry = table.cohort.entry_time[table.subject]
    cuts = np.clip(cuts, entry[:, None], old.segments.upper[old.last, None])
    case = np.r_[np.repeat(np.arange(len(table)), cuts.shape[1]), old.case]
    upper = np.r_[cuts.ravel(), old.segments.upper]
    rows = np.argsort(ordered_key(case, upper), kind="stable")
    case, upper, starts = case[rows], upper[rows], starts_of(case[rows], len(table))
    lower = np.roll(upper, 1)
    lower[starts[:-1]] = entry
    results = np.vstack([np.full((cuts.size, 2), NO_EXAM), old.results])[rows]
    steps = Steps(Segments(case, lower, upper), results, starts)
    hidden = str(design.model.hidden)
    group = [hidden, *(name for name, hazard in design.hazards.items() if hazard.has_onset)]
    panels = shared_panels(design, group, table, steps.segments, timeline.splits, order)
    nodes = dict(timeline.nodes)
    for name in group:
        at_zero = (arrays.happened(name) > 0) & (name != hidden) & (upper[steps.last] == 0)
        nodes[name] = design.hazards[name].nodes(table, panels, at_zero)
    return dataclasses.replace(
        arrays, timeline=dataclasses.replace(timeline, steps=steps, nodes=nodes)
    )


@dataclasses.dataclass(frozen=True)
class Block:
    """Some of a cohort's subjects, from position ``first`` on, with what all samples share."""

    arrays: Arrays
    first: int
    sites: np.ndarray
    rivals: Rivals | None
    question: Question
    events: bool


class _Repeated(Hazard):
    """A hazard for cases that repeat. The copies share their nodes, which so stay in the cache."""

    def __init__(self, hazard: Hazard, copies: int) -> None:
        vars(self).update(vars(hazard))
        self._copies = copies

    def nodes(self, table: Table, panels: Panels, happened: np.ndarray | None = None) -> Nodes:
        copies = self._copies
        count, segments = len(panels.case) // copies, (len(panels.starts) - 1) // copies
        by_panel = ("case", "lower", "upper", "time", "weights")
        first = dataclasses.replace(
            panels,
            starts=panels.starts[: segments + 1],
            **{name: getattr(panels, name)[:count] for name in by_panel},
        )
        return super().nodes(table, first, happened).repeated(copies, len(table) // copies)


class Replicas:
    """``copies`` of some subjects of a block, all with equally many completions.

    The cases run by copy, then by subject, then by completion.

    Attributes
    ----------
    subject
        Each case's position in the whole cohort.
    splits, order
        The quadrature, as ``Evaluator.hazards`` takes it.
    """

    def __init__(
        self, block: Block, subjects: np.ndarray, copies: int, splits: np.ndarray, order: int = 7
    ) -> None:
        base, self._block, self.order = block.arrays, block, order
        self.subjects, self.copies = subjects, copies
        repeated, design = np.tile(subjects, copies), copy.copy(base.design)
        design.hazards = {name: _Repeated(h, copies) for name, h in design.hazards.items()}
        arrays = make_arrays(design, base.table.cohort.take(repeated))
        own = repeated[arrays.table.subject]
        self.completions = len(own) // len(repeated)
        self.subject, self.splits = block.first + own, splits[own]
        if order != 7 or self.splits.any():
            arrays = arrays.with_quadrature(self.splits, order)
        if block.question.cuts is not None:
            arrays = cut_history(arrays, block.question.cuts[self.subject], order)
        self.evaluator = Evaluator(arrays)
        self.gaps, sizes = locate_gaps(arrays)
        self._size = size = len(base.design.effects)
        self.most_gaps = int(sizes.max()) - size
        self._cases = base.case_starts[own] + np.arange(len(own)) % self.completions
        if size:
            self.whiten_by(block.sites)
            self._fixed = self.evaluator.function([self.evaluator.graph.fixed])
        density = self.evaluator.density
        self._log_density = pt.add(density.of_readings(), *density.entry_survival())
        if block.events:
            self._log_density += density.of_events()
        self._entry_mean: Callable[..., Any] | None = None
        if arrays.timeline.before_entry and (self.most_gaps or copies == 1):
            self._log_density -= density.entry_mean()
        elif arrays.timeline.before_entry:
            # Without gaps it is the same in all copies, so one will do.
            once = make_arrays(base.design, base.table.cohort.take(subjects))
            single = Evaluator(once.with_quadrature(self.splits[: len(once.table)], order))
            self._entry_mean = single.function([single.density.entry_mean()])

    @cached_property
    def _functions(self) -> tuple[Callable[..., Any], Callable[..., np.ndarray]]:
        tensors, finish = self._block.question.ask(self)
        return self.evaluator.function([self._log_density, *tensors]), finish

    def whiten_by(self, sites: np.ndarray) -> None:
        """From now on, samples are in the coordinates of these sites of the block's cases."""
        self.sites = kernels.pack_sites(sites[self._cases])

    @cached_property
    def _density_alone(self) -> Callable[..., Any]:
        return self.evaluator.function([self._log_density])

    def run(
        self, parameters: np.ndarray, chol: np.ndarray, samples: np.ndarray, answer: bool = True
    ) -> np.ndarray:
        """The joint log density and then any answers, at samples (subjects, coordinates, copies).

        Each is shaped (subjects, copies x completions).
        """
        count, size = len(self.subjects), self._size
        flat = samples.transpose(1, 2, 0).reshape(samples.shape[1], count * self.copies)
        noise = {name: flat[coordinate, owner] for name, (owner, coordinate) in self.gaps.items()}
        effects = np.repeat(flat[:size], self.completions, axis=1)
        log_prior: Any = 0.0
        if size:
            (fixed,) = self._fixed(parameters, effects, noise=noise)
            effects, log_prior, _ = kernels.whiten.run(chol, effects, fixed, self.sites)
        for name, (owner, _) in self.gaps.items():
            of_noise = np.bincount(owner, noise[name] ** 2 / 2 + LOG_ROOT_TWO_PI, flat.shape[1])
            log_prior = log_prior - np.repeat(of_noise, self.completions)
        if self._entry_mean:
            (mean,) = self._entry_mean(parameters, effects[:, : count * self.completions])
            log_prior = log_prior - np.tile(mean, self.copies)
        function, finish = self._functions if answer else (self._density_alone, None)
        log_density, *values = function(parameters, effects, noise=noise)
        with np.errstate(all="ignore"):
            answers = [finish(parameters, *values)] if finish else []
        found = np.vstack([log_density + log_prior, *answers])
        found = found.reshape(len(found), self.copies, count, -1).swapaxes(1, 2)
        return found.reshape(len(found), count, -1)
