"""Default priors, scaled to the data so that no unit of time or of measurement matters.

The same pass refuses what the data cannot estimate: constant or collinear columns, markers with
nothing to model, and events that never happen.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from mcicjm.design.arrays import Arrays
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import INTERCEPT, Column, Part, products
from mcicjm.design.frames import Frame
from mcicjm.design.hazards import Hazard
from mcicjm.design.links import TRANSFORMS, Link, Reference
from mcicjm.design.outcomes import Outcome, Rows
from mcicjm.design.parameters import PriorPlan, Source, Wiggles, unique_spread
from mcicjm.design.predictors import Predictor
from mcicjm.errors import DataError, ModelError, Problems, first_few
from mcicjm.spec import Prior, Unknown
from mcicjm.spec.description import RANDOM
from mcicjm.spec.priors import half_t

MARKER_WIDTH = 5.0  # prior SD of a marker's coefficient, in SDs of the marker per SD of the term
HAZARD_WIDTH = 2.5  # prior SD of a log hazard ratio per SD of the term
FRAILTY = Prior("HalfNormal", sigma=0.5)
SMOOTHING = Prior("Gamma", alpha=2.0, beta=8.0)
CORRELATION = Prior("LKJ", eta=2.0)
AT_AVERAGE = "at average covariates"


def plan_priors(arrays: Arrays) -> PriorPlan:
    """The default priors on this cohort, with the model's own put in their place."""
    planner, design, problems = _Planner(arrays), arrays.design, Problems()
    for outcome in design.outcomes():
        with problems.collect():
            planner.add_outcome(outcome, [rows for rows in arrays.rows if rows.outcome is outcome])
    for name in design.hazards:
        with problems.collect():
            planner.count_events(name)
    problems.raise_any()
    for predictor in design.predictors():
        if predictor.borrowed:
            planner.add_loadings(predictor)
    for hazard in design.hazards.values():
        with problems.collect():
            planner.add_hazard(hazard)
    problems.raise_any()
    plan = planner.plan
    plan.add_scalars(str(design.model.hidden), design.accuracy())
    for k, effect in enumerate(design.effects):
        prior = planner.sd_priors.get(k, FRAILTY)
        plan.add_scalars(RANDOM, {f"sd[{effect.name}]": Unknown(prior)})
    plan.correlation = CORRELATION if design.pairs else None
    plan.replace(design.model.priors)
    return plan


def _data_parts(columns: Sequence[Column]) -> list[list[Part]]:
    return [column.special(Factor) for column in columns]


def _covariance(values: np.ndarray) -> np.ndarray:
    centred = values - values.mean(axis=1, keepdims=True)
    return centred @ centred.T / values.shape[1]


def _spreads(columns: Sequence[Column], values: np.ndarray, owner: str) -> tuple[np.ndarray, ...]:
    """Each column's mean (0 if there is no intercept), and its spread apart from the others."""
    names, mean = [column.name for column in columns], values.mean(axis=1)
    if INTERCEPT not in names:
        second = values @ values.T / values.shape[1]
        return np.zeros_like(mean), unique_spread(0 * mean, second, names, owner)
    covariance = _covariance(values[1:])
    spread = unique_spread(mean[1:], covariance, names[1:], owner)
    at_zero = 1 + mean[1:] @ np.linalg.solve(covariance, mean[1:])
    return mean, np.r_[at_zero**-0.5, spread]


def _check_variances(predictor: Predictor, values: np.ndarray) -> None:
    """Effects that are constant within a subject show only through the variance of their sum."""
    constant = [j for j, column in enumerate(predictor.random) if not column.row_parts]
    if len(constant) < 2:
        return
    pairs = itertools.combinations_with_replacement(values[constant], 2)
    shares = np.array([share / np.abs(share).max() for a, b in pairs if (share := a * b).any()])
    if np.linalg.matrix_rank(shares) < len(shares):
        names = first_few(predictor.random[j].name for j in constant)
        raise ModelError(
            f"The random effects {names} of {predictor.name!r} do not change within a subject, so "
            "their variances cannot be told apart. A baseline covariate belongs in the formula; "
            'for one variance per group, write random="0 + C(group)".'
        )


class _Planner:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays, self.design = arrays, arrays.design
        self.plan = PriorPlan(self.design.layout)
        self.centre_and_scale: dict[str, tuple[float, float]] = {}
        #: How much of each marker's SD lies within subjects.
        self.within_share: dict[str, float] = {}
        self.sd_priors: dict[int, Prior] = {}
        #: For each parameter of a trajectory and each random effect, its column's typical size.
        self.parameter_size = np.ones(len(self.design.layout))
        self.effect_size = np.ones(len(self.design.effects))

    def add_outcome(self, outcome: Outcome, groups: Sequence[Rows]) -> None:
        y = np.concatenate([rows.limit for rows in groups])
        if len(np.unique(y)) < 2:
            raise DataError(
                f"{outcome.name!r} has {'one distinct' if len(y) else 'no'} observed value in "
                "measurements, so there is nothing to model. Check its column, or leave it out."
            )
        offset = np.concatenate([rows.offset for rows in groups])
        columns = {n: np.concatenate([g.columns[n] for g in groups]) for n in groups[0].columns}
        centre, scale = self.centre_and_scale[outcome.name] = outcome.family.spread(
            y, offset, columns
        )
        case = np.concatenate([rows.frame.case for rows in groups])
        counts = np.bincount(case)
        within = y - np.bincount(case, y)[case] / counts[case]
        self.within_share[outcome.name] = max(within.std() / y.std(), 0.01)
        for predictor in outcome.predictors:
            if counts.max() < 2 and predictor.random and not predictor.borrowed:
                raise DataError(
                    f"No subject has two readings of {outcome.name!r}, so its random effects "
                    'cannot be told from noise. Use it as a covariate, or give it random="0".'
                )
            self._add_predictor(predictor, [rows.frame for rows in groups], centre, scale)
        self.plan.add_scalars(outcome.name, outcome.family.parameters(scale))

    def _add_predictor(
        self, predictor: Predictor, frames: Sequence[Frame], centre: float, scale: float
    ) -> None:
        name, plan = predictor.name, self.plan
        fixed, random = (
            np.hstack([products(_data_parts(columns), frame, fill=True) for frame in frames])
            for columns in (predictor.fixed, predictor.random)
        )
        mean, spread = _spreads(predictor.fixed, fixed, name)
        intercept = plan.layout.position.get((name, INTERCEPT))
        for j, column in enumerate(predictor.fixed):
            key = (name, column.name)
            self.parameter_size[plan.layout.position[key]] = np.sqrt(np.mean(fixed[j] ** 2))
            if column.name == INTERCEPT:
                plan.add_coefficient(key, centre, MARKER_WIDTH * scale, {}, AT_AVERAGE)
            elif intercept is None:
                plan.add_coefficient(
                    key, 0, MARKER_WIDTH * math.hypot(centre, scale) / spread[j], {}
                )
            else:
                plan.add_coefficient(
                    key, 0, MARKER_WIDTH * scale / spread[j], {intercept: -mean[j]}
                )
        if predictor.borrowed:
            return
        spread = _spreads(predictor.random, random, name)[1]
        _check_variances(predictor, random)
        for j, effect in enumerate(predictor.effects):
            self.sd_priors[effect] = half_t(scale / spread[j])
            self.effect_size[effect] = np.sqrt(np.mean(random[j] ** 2))

    def add_loadings(self, predictor: Predictor) -> None:
        for column, effect in zip(predictor.random, predictor.effects, strict=True):
            own, lender = (
                self.centre_and_scale[name][1]
                for name in (predictor.name, self.design.effects[effect].owner)
            )
            key = (predictor.name, f"loading[{column.name}]")
            self.plan.add_coefficient(key, 0, MARKER_WIDTH * own / lender, {})

    def count_events(self, name: str) -> int:
        cohort = self.arrays.table.cohort
        if name == self.design.model.hidden:
            count, what = len(np.unique(cohort.exam_subject[cohort.exam_positive])), "positive exam"
        else:
            count, what = int(np.sum(cohort.status == name)), "subject with that status"
        if not count:
            raise DataError(
                f"The event {name!r} never occurs: there is no {what}. Check the tables "
                "(is the status column named, or events= with dates?), or leave the event out of "
                "the model."
            )
        if not (cohort.exit_time > cohort.entry_time).any():
            raise DataError("No subject has any follow-up. Check the exit times in subjects.")
        return count

    def add_hazard(self, hazard: Hazard) -> None:
        table, plan, name = self.arrays.table, self.plan, hazard.name
        entry, duration = table.cohort.entry_time, table.cohort.exit_time - table.cohort.entry_time
        case = np.repeat(np.flatnonzero(duration[table.subject] > 0), 3)
        subject = table.subject[case]
        frame = table.at(
            case, entry[subject] + duration[subject] * np.resize([1, 3, 5], len(case)) / 6
        )
        values = products(_data_parts(hazard.columns), frame, fill=True)
        offset = products(_data_parts(hazard.offsets), frame).sum(axis=0)

        events = self.count_events(name)
        log_rate = math.log(events / duration.sum()) - offset.mean()
        structure = hazard.baseline.structure(
            log_rate, _times_at_risk(entry, duration), events // len(hazard.suffixes)
        )
        self._check_identified(hazard, frame, values, [d.weights for d in structure.directions])

        size, level = len(hazard.baseline.names()), dict[int, float]()
        smoothing = (name, "smoothing")
        for k, suffix in enumerate(hazard.suffixes):
            places = range(hazard.first_weight + k * size, hazard.first_weight + (k + 1) * size)
            # A user's prior must mean the same on any cohort, so it is not centred.
            priors = self.design.model.priors
            stated = [d.name for d in structure.directions if (name, d.name + suffix) in priors]
            own = structure.stating(stated)
            for direction in own.directions:
                moves = {p: w for p, w in zip(places, direction.weights, strict=True) if w}
                centred = direction.level and direction.name not in stated
                note = AT_AVERAGE if centred else ""
                plan.sources.append(
                    Source((name, direction.name + suffix), direction.unknown, moves, note)
                )
                level |= moves if centred else {}
            if len(structure.information):
                wiggles = [dict(zip(places, w, strict=True)) for w in own.wiggles.T]
                plan.wiggles.append(Wiggles(smoothing, wiggles, structure.information))
        if len(structure.information):
            plan.sources.append(Source(smoothing, Unknown(SMOOTHING), {}))

        mean, covariance = self._moments(hazard, values, float(duration.mean()))
        spread = unique_spread(mean, covariance, [c.name for c in hazard.columns], name)
        for j, column in enumerate(hazard.columns):
            shift = {place: -mean[j] * weight for place, weight in level.items()}
            plan.add_coefficient((name, column.name), 0, HAZARD_WIDTH / spread[j], shift)

    def _moments(
        self, hazard: Hazard, values: np.ndarray, duration: float
    ) -> tuple[np.ndarray, ...]:
        """The columns' mean and covariance, taking links as independent and of their usual size."""
        first, second = np.ones(len(values)), np.ones((len(values), len(values)))
        specials = [column.special(Link) + column.special(Reference) for column in hazard.columns]
        for part in dict.fromkeys(part for parts in specials for part in parts):
            centre, scale = self._usual_size(part, duration)
            has = np.array([part in parts for parts in specials])
            own = np.where(has, centre, 1.0)
            first *= own
            second *= np.outer(own, own) + scale**2 * np.outer(has, has)
        extra = (second - np.outer(first, first)) * (values @ values.T) / values.shape[1]
        return values.mean(axis=1) * first, _covariance(values * first[:, None]) + extra

    def _usual_size(self, part: Part, duration: float) -> tuple[float, float]:
        factor = part.factor
        if isinstance(factor, Link):
            centre, scale = self.centre_and_scale[factor.marker]
            return factor.spread(centre, scale, scale * self.within_share[factor.marker], duration)
        if factor.function == "onset":
            return 0.0, 1.0
        effect = self.design.markers[factor.target].predictors[0].effects[part.column]
        scale = self.centre_and_scale[self.design.effects[effect].owner][1]
        return 0.0, scale / self.effect_size[effect] / 2

    def _check_identified(
        self, hazard: Hazard, frame: Frame, values: np.ndarray, directions: Sequence[np.ndarray]
    ) -> None:
        """Refuse terms that are collinear whatever the trajectories, by trying arbitrary ones."""
        design, table, rng = self.design, frame.table, np.random.default_rng(0)
        covariates = products(list(design.catalogue.covariates), table.cases(), fill=True)
        parameters = rng.uniform(0.5, 1, len(self.parameter_size)) / self.parameter_size
        effects = rng.normal(size=(len(design.effects), len(table))) / self.effect_size[:, None]
        bases: Mapping[Link, np.ndarray] = hazard.link_bases(frame)
        onset = rng.integers(2, size=len(frame))

        def arbitrary(part: Part) -> np.ndarray:
            factor = part.factor
            if isinstance(factor, Reference):
                if factor.function == "onset":
                    return onset
                return effects[hazard.markers[factor.target].effects[part.column], frame.case]
            marker, total = hazard.markers[factor.marker], np.zeros(len(frame))
            for term in [*marker.fixed_terms, *marker.random_terms]:
                feature = parameters[term.parameter] * covariates[term.covariate]
                feature = feature * (effects[term.latent] if term.latent >= 0 else 1)
                total += feature[frame.case] * bases[factor][term.target - marker.rows[0]]
            if factor.transform:
                return TRANSFORMS[factor.transform][0](total / (np.abs(total).max() or 1))
            return total

        values = values.copy()
        for row, column in zip(values, hazard.columns, strict=True):
            for part in column.special(Link) + column.special(Reference):
                row *= arbitrary(part)
        assert frame.time is not None
        shapes = np.array(directions) @ hazard.baseline.basis(frame.time).T
        strata = hazard.stratum(table)[frame.case] == np.arange(len(hazard.suffixes))[:, None]
        baseline = (shapes[:, None] * strata).reshape(-1, len(frame))
        # An orthonormal basis of what the baseline spans besides a constant.
        _, sizes, spanned = np.linalg.svd(
            baseline - baseline.mean(axis=1)[:, None], full_matrices=False
        )
        spanned = spanned[sizes > 1e-9 * np.abs(baseline).max() * len(frame) ** 0.5]
        names = [column.name for column in hazard.columns] + ["the baseline hazard"] * len(spanned)
        values = np.vstack([values, spanned])
        try:
            # Slopes come from differences, so rounding leaves a constant one slightly ragged.
            unique_spread(100 * values.mean(axis=1), _covariance(values), names, hazard.name)
        except DataError as error:
            if not hazard.links and not any(c.special(Reference) for c in hazard.columns):
                raise
            raise ModelError(
                f"{error} Links coincide when a trajectory is too simple to separate them, as "
                "slope() and change() of a straight line, or when markers share random effects."
            ) from None


def _times_at_risk(entry: np.ndarray, duration: np.ndarray) -> np.ndarray:
    """400 times, as dense as the number of subjects at risk."""
    edges = np.r_[entry, entry + duration]
    order = np.argsort(edges, kind="stable")
    at_risk = np.cumsum(np.repeat([1, -1], len(entry))[order])
    exposure = np.r_[0, np.cumsum(at_risk[:-1] * np.diff(edges[order]))]
    return np.interp((np.arange(400) + 0.5) / 400 * exposure[-1], exposure, edges[order])
