"""The random-effect step: each subject's unknowns given its record, by importance sampling.

For every parameter draw, the random effects and the gaps in continuous covariates are sampled and
the missing categories are summed over. A subject has one proposal, or a mixture if Student-t errors
give it modes that one would miss. Every choice (proposal, quadrature, number of samples) is made
subject by subject from shared points, so no subject's result depends on the others.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import Design, make_arrays
from mcicjm.errors import ConvergenceWarning, DataError, ModelError, first_few
from mcicjm.likelihood import MOST_SPLITS, QUADRATURE_TOLERANCE
from mcicjm.likelihood.mixtures import Mixtures
from mcicjm.likelihood.proposals import (
    Points,
    Proposals,
    effective_size,
    normalised,
    standard_points,
)
from mcicjm.likelihood.replicas import Block, Question, Replicas, fit_sites, locate_gaps
from mcicjm.likelihood.rivals import Rivals
from mcicjm.likelihood.samples import Samples

LEAST_SAMPLES, LEAST_IN_ALL = 16, 2048  # per draw, and over all draws
MOST_GROWTH = 64  # of a subject's samples per draw
# Weights normalised within a draw bias a mean by about their squared coefficient of variation over
# the number of samples, times a fraction of an SD. Samples are added to keep that ratio below:
BIAS = 0.02
PILOTS = (128, 256, 512, 512, 1024, 1024, 2048, 2048)
PILOT_DRAWS = 8  # among which a mixture's pilot samples are dealt
# What is held at once: subjects, rows and nodes in one graph, answers, and one subject's answers.
BLOCK, GRAPH_ROWS, ANSWERS, MOST_ANSWERS = 2048, 400_000, 12_000_000, 60_000_000


def sample_subjects(
    design: Design,
    cohort: Cohort,
    draws: np.ndarray,
    question: Question | None = None,
    *,
    seed: int = 0,
    samples: int | None = None,
    events: bool = True,
    stagger: bool = False,
) -> Iterator[Samples]:
    """Weighted samples of every subject once, a few subjects at a time and in no fixed order.

    Parameters
    ----------
    design, cohort
        The model, and a cohort that ``design.conform`` has returned.
    draws
        Parameter vectors, shaped (draws, layout).
    question
        What to compute at each sample, such as ``Latent`` or a forecast.
    seed
        Scrambles the Sobol points.
    samples
        The least number per draw. Subjects whose weights are uneven get more.
    events
        Whether to condition on the statuses and exams, or on the readings alone.
    stagger
        For an average over subjects: each pairs the points with the draws in its own way, so that
        their errors cancel within a draw. A subject's result then depends on its position.
    """
    sampler = SubjectSampler(design, draws, question or Question(), seed, samples, stagger)
    for first in range(0, len(cohort), BLOCK):
        own = cohort.take(np.arange(first, min(first + BLOCK, len(cohort))))
        arrays = make_arrays(design, own)
        sites, rivals = fit_sites(arrays, sampler.typical)
        yield from sampler.sample(Block(arrays, first, sites, rivals, sampler.question, events))
    for ids, problem in [
        (sampler.uneven, "the random effects' weights stay uneven: see `ess`, and raise samples="),
        (sampler.rough, "the hazards change too fast to integrate well: check the time's scale"),
    ]:
        if ids:
            warnings.warn(f"For id {first_few(ids)}, {problem}.", ConvergenceWarning, stacklevel=3)


def _power_of_two(least: np.ndarray | float) -> np.ndarray:
    return 2 ** np.ceil(np.log2(np.maximum(least, 1)) - 1e-9).astype(int)


def least_samples(draws: int, wanted: int | None) -> int:
    """The samples per draw that every subject with unknowns gets."""
    return int(_power_of_two(max(LEAST_SAMPLES, wanted or LEAST_IN_ALL / draws)))


class SubjectSampler:
    """Adapts each subject's proposal and quadrature, and weighs samples of its unknowns."""

    def __init__(
        self,
        design: Design,
        draws: np.ndarray,
        question: Question,
        seed: int,
        samples: int | None,
        stagger: bool,
    ) -> None:
        self.draws, self.question, self.seed, self.stagger = draws, question, seed, stagger
        self.typical = draws.mean(axis=0)
        self.chols = design.covariance_factor(draws)
        self.typical_chol = design.covariance_factor(self.typical)
        has_gaps = any(not item.levels for item in design.incomplete)
        self.sobol = len(design.effects) + 32 * has_gaps
        self.least = least_samples(len(draws), samples) if self.sobol or question.noisy else 1
        self.uneven: list[object] = []
        self.rough: list[object] = []
        self._points: dict[tuple[int, ...], Points] = {}

    def points(self, stream: int, count: int) -> Points:
        key = stream, count, self.proposals.centre.shape[1]
        if key not in self._points:
            self._points[key] = standard_points((self.seed, stream), self.sobol, key[2], count)
        return self._points[key]

    def sample(self, block: Block) -> Iterator[Samples]:
        arrays, self.block = block.arrays, block
        count, table = arrays.n_subjects, arrays.table
        self.ids, self.completions = table.cohort.ids, np.diff(arrays.case_starts)
        self.proposals = Proposals.standard(locate_gaps(arrays)[1])
        self.splits = np.zeros(count, int)
        rows = np.bincount(table.visit_case, minlength=len(table)) + 8 * (self.question.size + 1)
        for nodes in arrays.timeline.nodes.values():
            rows += 8 * np.bincount(nodes.blocks[:, 0], minlength=len(table))
        self.rows = np.bincount(table.subject, rows)
        for completions in np.unique(self.completions):
            for subjects in self._chunks(
                np.flatnonzero(self.completions == completions), self.least
            ):
                self._built: Replicas | None = None
                self.mixtures = Mixtures(self.seed, self.sobol, self.proposals.centre.shape[1])
                yield from self._sample_chunk(subjects)

    def _answers(self, subjects: np.ndarray) -> np.ndarray:
        """How many numbers are kept for one sample per draw. The weights take a few copies."""
        return self.completions[subjects] * len(self.draws) * (self.question.size + 4)

    def _chunks(self, subjects: np.ndarray, samples: int) -> list[np.ndarray]:
        kept = self._answers(subjects) * samples
        if kept.max() > MOST_ANSWERS:
            raise ModelError(
                f"One subject's samples would take {kept.max() * 8 / 1e9:.1f} GB. "
                "Ask for fewer times, or lower draws= or samples=."
            )
        rows = self.rows[subjects] * 2.0 ** self.splits[subjects]
        load = np.cumsum(np.maximum(rows / GRAPH_ROWS, kept / ANSWERS))
        even = np.ceil(load * np.ceil(load[-1]) / load[-1] - 1e-9)
        return np.split(subjects, np.flatnonzero(np.diff(even)) + 1)

    def _replicas(self, subjects: np.ndarray, samples: int, passes: int = 1) -> Replicas:
        """A graph with these subjects in it: the last one, unless a new one would be quicker."""
        rows = self.rows * 2.0**self.splits
        # A pass has a fixed cost worth about 30,000 rows, and building costs about 40 passes. The
        # cost of both is then least at this many copies.
        best = np.sqrt(30_000 * passes * samples / (40 * rows[subjects].sum()))
        copies = min(samples, int(_power_of_two(min(best, GRAPH_ROWS / 2 / rows[subjects].sum()))))

        def cost(subjects: np.ndarray, copies: int, extra: int) -> float:
            return (30_000 + rows[subjects].sum() * copies) * (passes * samples / copies + extra)

        old = self._built
        if old and old.copies <= samples and np.isin(subjects, old.subjects).all():
            fits = (self._answers(old.subjects) * samples).sum() <= 2 * ANSWERS or passes == 1
            if fits and cost(old.subjects, old.copies, 0) <= cost(subjects, copies, 40):
                return old
        self._built = Replicas(self.block, subjects, copies, self.splits)
        return self._built

    def _at_typical(self, replicas: Replicas, points: np.ndarray, answer: bool) -> np.ndarray:
        """The joint log density at the typical parameters, and then any answers."""
        samples = self.proposals.take(replicas.subjects).place(points)
        return run_in_passes(replicas, self.typical, self.typical_chol, samples, answer)

    def _pilot(self, subjects: np.ndarray, points: Points) -> np.ndarray:
        """The log weights at the typical parameters, shaped (subjects, samples)."""
        count = points.values.shape[1]
        replicas = self._replicas(subjects, count)
        proposals = self.proposals.take(replicas.subjects)
        (log_joint,) = self._at_typical(replicas, points.values, answer=False)
        log_joint = nan_as_impossible(log_joint).reshape(len(replicas.subjects), count, -1)
        log_weights = np.logaddexp.reduce(log_joint, axis=2) - proposals.log_density(points)
        log_weights = log_weights[np.searchsorted(replicas.subjects, subjects)]
        self._require_possible(subjects, log_weights.max(axis=1))
        return log_weights

    def _require_possible(self, subjects: np.ndarray, log_weights: np.ndarray) -> None:
        if (impossible := ~np.isfinite(log_weights)).any():
            raise DataError(
                f"The record of id {first_few(self.ids[subjects[impossible]])} has probability "
                "zero under this fit. Check its values and their units."
            )

    def _adapt(self, subjects: np.ndarray) -> np.ndarray:
        """Improve the proposals, and return their efficiency: effective over actual samples."""
        efficiency, active = np.zeros(len(self.ids)), subjects
        for stage, count in enumerate(PILOTS):
            points = self.points(stage + 1, count)
            log_weights = self._pilot(active, points)
            found = effective_size(normalised(log_weights)) / count
            # Heavy tails or several modes set a ceiling, which further pilots would not lift.
            levelled = (stage > 1) & (found > 0.2) & (found < 1.15 * efficiency[active])
            efficiency[active] = found
            more = (found < 0.8 - 0.05 * stage) & ~levelled
            if not more.any() or stage == len(PILOTS) - 1:
                break
            active = active[more]
            matched = self.proposals.take(active).matched(points.values, log_weights[more])
            self.proposals.put(active, matched)
        return efficiency[subjects]

    def _pilot_mixtures(self, subjects: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """The joint log density under the tight sites, shaped (subjects, draws, samples).

        The samples are dealt to a few draws, since a mode may matter under some of them only.
        """
        assert self.block.rivals is not None
        replicas = self._replicas(subjects, samples.shape[2])
        own = np.searchsorted(replicas.subjects, subjects)
        padded = np.zeros((len(replicas.subjects), *samples.shape[1:]))
        padded[own] = samples
        count = min(PILOT_DRAWS, int(_power_of_two(len(self.draws))))
        draws = ((np.arange(count) + 0.5) * len(self.draws) / count).astype(int)
        replicas.whiten_by(self.block.rivals.sites)
        parts = [
            run_in_passes(replicas, self.draws[draw], self.chols[draw], part, answer=False)[0, own]
            for draw, part in zip(draws, np.split(padded, count, axis=2), strict=True)
        ]
        replicas.whiten_by(self.block.sites)
        shape = len(subjects), count, -1, replicas.completions
        return np.logaddexp.reduce(nan_as_impossible(np.hstack(parts)).reshape(shape), axis=3)

    def _mix(self, subjects: np.ndarray, efficiency: np.ndarray, rivals: Rivals) -> None:
        """Give a mixture to each subject who needs one, and write down its ``efficiency``."""
        built, starts = self._built, self.block.arrays.case_starts
        trials = {s: rivals.trial(s, self.proposals.alone(s)) for s in subjects if s in rivals}
        for subject, found in self.mixtures.learn(trials, self._pilot_mixtures).items():
            efficiency[subject], cases = found, slice(*starts[subject : subject + 2])
            self.block.sites[cases] = rivals.sites[cases]
            # The single proposal now only says where to check the quadrature.
            single = self.proposals.alone(subject)
            single.centre[0], single.factor[0] = self.mixtures[subject].overall()
        if built and self.mixtures:
            built.whiten_by(self.block.sites)
        self._built = built

    def _refine(self, subjects: np.ndarray) -> None:
        """Halve each subject's panels until the 7- and 15-point rules agree."""
        probes = self.points(0, LEAST_SAMPLES).values[:, : min(4, self.least)].clip(-1.5, 1.5) * 1.5

        def evaluate(replicas: Replicas) -> np.ndarray:
            own = np.searchsorted(replicas.subjects, subjects)
            return self._at_typical(replicas, probes, answer=True)[:, own]

        coarse = self._replicas(subjects, self.least, len(self.draws))
        while True:
            fine = evaluate(Replicas(self.block, subjects, 1, self.splits, order=15))
            with np.errstate(invalid="ignore"):
                gaps = np.nan_to_num(np.abs(evaluate(coarse) - fine), nan=0.0, posinf=0.0)
            # A probe at which the record is all but impossible does not matter.
            fine = nan_as_impossible(fine[0])
            error = (gaps * (fine > fine.max(axis=1, keepdims=True) - 15)).max(axis=(0, 2))
            spent = self.splits[subjects] >= MOST_SPLITS
            self.rough += list(self.ids[subjects[spent & (error > 1e-3)]])
            subjects = subjects[(error > QUADRATURE_TOLERANCE) & ~spent]
            if not len(subjects):
                return
            self.splits[subjects] += 1
            self._built = None
            coarse = Replicas(self.block, subjects, 1, self.splits)

    def _needed(self, subjects: np.ndarray, efficiency: np.ndarray) -> np.ndarray:
        """Samples per draw that keep the bias small and the effective size at half the least."""
        wanted = np.maximum((1 / efficiency - 1) / BIAS, self.least / 2 / efficiency)
        # Each of a mixture's components needs some samples in every draw.
        wanted = np.maximum(wanted, 4 * self.least * np.isin(subjects, list(self.mixtures)))
        room = _power_of_two(MOST_ANSWERS / self._answers(subjects)) // 2
        most = np.maximum(np.minimum(self.least * MOST_GROWTH, room), self.least)
        return np.clip(_power_of_two(wanted), self.least, most)

    def _sample_chunk(self, subjects: np.ndarray) -> Iterator[Samples]:
        needed = np.full(len(self.ids), self.least)
        if self.sobol:
            self._replicas(subjects, self.least, len(self.draws))
            efficiency = np.zeros(len(self.ids))
            efficiency[subjects] = self._adapt(subjects)
            if self.block.rivals:
                self._mix(subjects, efficiency, self.block.rivals)
            needed[subjects] = self._needed(subjects, efficiency[subjects])
        if self.block.arrays.design.hazards:
            self._refine(subjects)
        while len(subjects):
            count = int(needed[subjects].min())
            for chunk in self._chunks(subjects[needed[subjects] == count], count):
                found = self._weigh(chunk, count)
                # The pilots saw one parameter vector. Other draws may be served less well.
                efficiency = 1 / (count / found.ess).mean(axis=1)
                needed[chunk] = self._needed(chunk, np.minimum(1.25 * efficiency, 1))
                done = needed[chunk] <= count
                poor = done & (efficiency * count < self.least / 4)
                self.uneven += list(self.ids[chunk[poor]])
                if done.any():
                    yield found if done.all() else found.only(done)
            subjects = subjects[needed[subjects] > count]

    def _weigh(self, subjects: np.ndarray, count: int) -> Samples:
        replicas = self._replicas(subjects, count, len(self.draws))
        proposals, copies = self.proposals.take(replicas.subjects), replicas.copies
        completions, draws = replicas.completions, len(self.draws)
        own: np.ndarray | slice = slice(None)
        if len(replicas.subjects) > len(subjects):
            own = np.searchsorted(replicas.subjects, subjects)
        points = self.points(0, draws * count)
        passes = draws * count // copies
        found = np.empty((1 + self.question.size, len(subjects), passes, copies * completions))
        blocks = np.stack(np.split(points.values, passes, axis=1))
        shifts = (self.block.first + replicas.subjects) * (count // copies) * self.stagger
        log_proposal = self.proposals.take(subjects).log_density(points)
        mixed = np.isin(subjects, list(self.mixtures))
        placed, log_proposal[mixed] = self.mixtures.propose(subjects[mixed], draws * count)
        placed = placed.reshape(*placed.shape[:2], passes, copies)
        rows = np.searchsorted(replicas.subjects, subjects[mixed])
        for k in range(passes):
            draw, turns = k * copies // count, (k + shifts) % passes
            samples = proposals.place(blocks[turns if self.stagger else k])
            samples[rows] = placed[np.arange(len(rows)), :, turns[rows]]
            found[:, :, k] = replicas.run(self.draws[draw], self.chols[draw], samples)[:, own]
        log_weights, answers = found[0], found[1:]
        if self.stagger:
            for row, subject in zip(log_proposal, subjects, strict=True):
                row[:] = np.roll(row, -(self.block.first + subject) * count)
        by_sample = log_weights.reshape(len(subjects), -1, completions)
        by_sample -= log_proposal[:, :, None]
        log_weights = nan_as_impossible(log_weights).reshape(len(subjects), draws, -1)
        top = log_weights.max(axis=2)
        self._require_possible(subjects, top.min(axis=1))
        weights = np.exp(log_weights - top[:, :, None])
        total = weights.sum(axis=2)
        weights /= total[:, :, None]
        answers = answers.reshape(len(answers), *weights.shape)
        if not weights.all():
            answers[:, weights == 0] = 0
        ess = effective_size(weights.reshape(*total.shape, count, completions).sum(axis=3))
        return Samples(
            subjects=self.block.first + subjects,
            completions=completions,
            weights=weights,
            answers=answers,
            log_likelihood=top + np.log(total / count),
            error=np.sqrt(np.maximum(1 / ess - 1 / count, 0)),
            ess=ess,
        )


def run_in_passes(
    replicas: Replicas, parameters: np.ndarray, chol: np.ndarray, samples: np.ndarray, answer: bool
) -> np.ndarray:
    """``replicas.run`` for any power of two of samples."""
    count = samples.shape[2]
    samples = np.tile(samples, max(replicas.copies // count, 1))
    parts = np.split(samples, samples.shape[2] // replicas.copies, axis=2)
    found = np.concatenate([replicas.run(parameters, chol, part, answer) for part in parts], axis=2)
    return found[:, :, : count * replicas.completions]


def nan_as_impossible(log_density: np.ndarray) -> np.ndarray:
    """Far out in the tails a hazard overflows, and the density that should be 0 is NaN."""
    return np.fmax(log_density, -np.inf)
