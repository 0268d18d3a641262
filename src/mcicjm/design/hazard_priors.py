"""A hazard's default priors, and the refusal of terms that the data cannot tell apart.

The baseline's priors are on the log hazard of an average subject, whose markers follow their mean
trajectories. So a marker's trend, which only the baseline can offset, restrains no coefficient.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mcicjm.design.arrays import Arrays
from mcicjm.design.exposure import exposure_to, refuse_waves
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import INTERCEPT, Column, Part, products
from mcicjm.design.hazards import Hazard
from mcicjm.design.links import TRANSFORMS, Link, Reference
from mcicjm.design.parameters import PriorPlan, Source, Wiggles
from mcicjm.design.spreads import RoughFit, covariance, is_ordinary, ordinary_rows, unique_spread
from mcicjm.errors import DataError, ModelError
from mcicjm.spec import Unknown
from mcicjm.spec.baselines import Structure

HAZARD_WIDTH = 2.5  # prior SD of a log hazard ratio per SD of the term
AT_AVERAGE, AT_START = "at average covariates", "at the earliest entry"
_TIMES, _CASES = 400, 16  # on which the average subject's terms are followed


class MarkerSizes:
    """What the markers' rough fits say of the terms that link hazards to them.

    Attributes
    ----------
    parameters
        A vector of the layout that holds the fits' coefficients.
    column_size, effect_size
        The typical size of the column that each parameter multiplies, and of that which each
        random effect does once it is restated at the start of follow-up.
    """

    def __init__(self, parameters: int, effects: int) -> None:
        self.fits: dict[str, RoughFit] = {}
        self.parameters, self.column_size = np.zeros(parameters), np.ones(parameters)
        self.effect_size = np.ones(effects)


def data_parts(columns: Sequence[Column]) -> list[list[Part]]:
    return [column.special(Factor) for column in columns]


def count_events(arrays: Arrays, name: str) -> int:
    cohort = arrays.table.cohort
    if name == arrays.design.model.hidden:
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


class HazardPriors:
    """Adds one hazard's priors to a plan."""

    def __init__(self, arrays: Arrays, hazard: Hazard, sizes: MarkerSizes) -> None:
        self.arrays, self.design, self.hazard, self.sizes = arrays, arrays.design, hazard, sizes
        table, cohort = arrays.table, arrays.table.cohort
        self.duration = cohort.watched_until(hazard.name) - cohort.entry_time
        case = np.repeat(np.flatnonzero(self.duration[table.subject] > 0), 3)
        subject, shares = table.subject[case], np.resize([1, 3, 5], len(case)) / 6
        self.frame = table.at(case, cohort.entry_time[subject] + self.duration[subject] * shares)
        self.values = products(data_parts(hazard.columns), self.frame, fill=True)
        self.covariates = products(list(self.design.catalogue.covariates), table.cases(), fill=True)

    def add_to(self, plan: PriorPlan) -> None:
        design, hazard, name = self.design, self.hazard, self.hazard.name
        cohort, hidden = self.arrays.table.cohort, name == design.model.hidden
        exposure = exposure_to(name, False, cohort, design.clock)
        hazard.baseline.require_suited(exposure)
        if hazard.baseline.smooth and not hidden:
            refuse_waves(name, exposure)
        events = count_events(self.arrays, name)
        offset = products(data_parts(hazard.offsets), self.frame).sum(axis=0).mean()
        at_risk = exposure.times_at_risk(_TIMES)
        structure = hazard.baseline.structure(
            math.log(events / self.duration.sum()) - offset, at_risk, events // len(hazard.suffixes)
        )
        assert self.frame.time is not None
        line = np.array([direction.weights for direction in structure.directions])
        shapes = line @ hazard.baseline.basis(self.frame.time).T
        basis, at_start = self._bases()
        self._check_identified(shapes, basis)

        kept = ordinary_rows(at_start.T @ self.values)
        paths, moves = basis.T @ self._average_terms(at_risk, kept), dict[int, np.ndarray]()
        size = len(hazard.baseline.names())
        for k, suffix in enumerate(hazard.suffixes):
            places = range(hazard.first_weight + k * size, hazard.first_weight + (k + 1) * size)
            offsets = self._add_baseline(plan, structure, suffix, places, at_risk, paths)
            moves |= dict(zip(places, offsets, strict=True))
        if structure.smoothing:
            plan.sources.append(Source((name, "smoothing"), Unknown(structure.smoothing), {}))

        spread, first = self._spreads(at_start, kept, shapes), len(plan.sources)
        positions = [plan.layout.position[name, column.name] for column in hazard.columns]
        for j, column in enumerate(hazard.columns):
            shift = {place: -weights[j] for place, weights in moves.items() if weights[j]}
            shift |= {p: weight for p, weight in zip(positions, basis[:, j], strict=True) if weight}
            note = AT_START if np.count_nonzero(basis[j]) > 1 else ""
            plan.add_coefficient((name, column.name), 0, HAZARD_WIDTH / spread[j], shift, note)
        plan.hazard_terms.append(range(first, len(plan.sources)))

    def _bases(self) -> tuple[np.ndarray, np.ndarray]:
        """What takes coefficients at the start of follow-up to the formula's, and its part in time.

        The other part restates ``random()`` terms, by the effects at that start.
        """
        hazard, columns = self.hazard, self.hazard.columns
        in_time = self.design.recentring([Column(INTERCEPT, ()), *columns])[1:, 1:]
        at_start = np.linalg.inv(self.design.catalogue.effect_basis)
        in_effects, found = np.eye(len(columns)), dict[tuple[object, ...], dict[int, int]]()
        for j, column in enumerate(columns):
            for part in column.special(Reference):
                if part.factor.function == "random":
                    rest = (part.factor, frozenset(column.parts) - {part})
                    found.setdefault(rest, {})[j] = hazard.effect_of(part)
        for own in found.values():
            effects = list(own.values())
            in_effects[np.ix_(list(own), list(own))] = at_start[np.ix_(effects, effects)].T
        return in_effects @ in_time, in_time

    def _average_terms(self, times: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """Each column at these times, for average covariates and the markers' mean trajectories."""
        hazard, table, cases = self.hazard, self.arrays.table, self.frame.case[kept]
        # Functions of time seldom differ between cases, so a few cases do for those.
        few = np.unique(cases[:: max(len(cases) // _CASES, 1)])
        frame = table.at(few.repeat(len(times)), np.tile(times, len(few)))

        def average(values: np.ndarray) -> np.ndarray:
            return values.reshape(len(values), len(few), len(times)).mean(axis=1)

        constant = [column.case_parts for column in hazard.columns]
        paths = average(products([column.row_parts for column in hazard.columns], frame))
        paths *= products(constant, table.cases(), fill=True)[:, cases].mean(axis=1)[:, None]
        typical = [row[is_ordinary(row)].mean() for row in self.covariates[:, cases]]
        bases = hazard.link_bases(frame)
        for path, column in zip(paths, hazard.columns, strict=True):
            path *= not column.special(Reference)
            for link, _ in column.special(Link):
                marker, functions = hazard.markers[link.marker], average(bases[link])
                mean = sum(
                    self.sizes.parameters[term.parameter]
                    * typical[term.covariate]
                    * functions[term.target - marker.rows[0]]
                    for term in marker.fixed_terms
                )
                path *= self._usual_size(Part(link, 0))[0] if link.transform else mean
        return paths

    def _add_baseline(
        self,
        plan: PriorPlan,
        structure: Structure,
        suffix: str,
        places: range,
        at_risk: np.ndarray,
        paths: np.ndarray,
    ) -> np.ndarray:
        """Add one stratum. Returns the weights that best follow each path, as (weights, paths)."""
        name, priors = self.hazard.name, self.design.model.priors
        # A user's prior must mean the same on any cohort, so no coefficient moves what it is on.
        stated = [d.name for d in structure.directions if (name, d.name + suffix) in priors]
        own, basis = structure.stating(stated), self.hazard.baseline.basis(at_risk)
        free = [k for k, d in enumerate(own.directions) if d.unknown.lower == -math.inf]
        line = np.array([structure.directions[k].weights for k in free])
        weights = np.zeros((len(places), len(paths)))
        for k, amounts in zip(free, np.linalg.lstsq(basis @ line.T, paths.T)[0], strict=True):
            if own.directions[k].name not in stated:
                weights += np.outer(own.directions[k].weights, amounts)
        for direction in own.directions:
            moves = {p: w for p, w in zip(places, direction.weights, strict=True) if w}
            note = AT_AVERAGE if direction.level and direction.name not in stated else ""
            plan.sources.append(
                Source((name, direction.name + suffix), direction.unknown, moves, note)
            )
        if len(structure.information):
            wiggles = [dict(zip(places, w, strict=True)) for w in own.wiggles.T]
            plan.wiggles.append(Wiggles((name, "smoothing"), wiggles, structure.information))
        if len(structure.information) and not stated:
            # The wiggles are orthogonal here. One that is hardly seen would need a huge weight.
            seen = basis @ own.wiggles
            linked = [bool(column.special(Link)) for column in self.hazard.columns]
            amounts = seen.T @ paths.T / ((seen**2).sum(axis=0) + 1e-5 * len(at_risk))[:, None]
            weights += own.wiggles @ amounts * linked
        return weights

    def _spreads(self, at_start: np.ndarray, kept: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        """The columns' SDs apart from each other and from the baseline's line.

        Links are taken as independent, and of their usual size.
        """
        hazard, values = self.hazard, (at_start.T @ self.values)[:, kept]
        first, second = np.ones(len(values)), np.ones((len(values), len(values)))
        specials = [column.special(Link) + column.special(Reference) for column in hazard.columns]
        for part in dict.fromkeys(part for parts in specials for part in parts):
            centre, scale = self._usual_size(part)
            has = np.array([part in parts for parts in specials])
            own = np.where(has, centre, 1.0)
            first *= own
            second *= np.outer(own, own) + scale**2 * np.outer(has, has)
        extra = (second - np.outer(first, first)) * (values @ values.T) / values.shape[1]
        means, line = values * first[:, None], np.vstack([shapes, np.ones(len(kept))])[:, kept].T
        residual = means - (line @ np.linalg.lstsq(line, means.T)[0]).T
        names = [column.name for column in hazard.columns]
        return unique_spread(means.mean(axis=1), covariance(residual) + extra, names, hazard.name)

    def _usual_size(self, part: Part) -> tuple[float, float]:
        factor, fits = part.factor, self.sizes.fits
        if isinstance(factor, Link):
            fit = fits[factor.marker]
            return factor.spread(fit.centre, fit.about_mean, fit.within, self.duration.mean())
        if factor.function == "onset":
            return 0.0, 1.0
        effect = self.hazard.effect_of(part)
        scale = fits[self.design.effects[effect].owner].about_mean
        return 0.0, scale / self.sizes.effect_size[effect] / 2

    def _check_identified(self, shapes: np.ndarray, basis: np.ndarray) -> None:
        """Refuse terms that are collinear whatever the trajectories, by trying arbitrary ones."""
        design, hazard, frame, sizes = self.design, self.hazard, self.frame, self.sizes
        table, rng = frame.table, np.random.default_rng(0)
        parameters = rng.uniform(0.5, 1, len(sizes.column_size)) / sizes.column_size
        effects = rng.normal(size=(len(design.effects), len(table))) / sizes.effect_size[:, None]
        effects = design.catalogue.effect_basis @ effects
        bases: Mapping[Link, np.ndarray] = hazard.link_bases(frame)
        onset = rng.integers(2, size=len(frame))

        def arbitrary(part: Part) -> np.ndarray:
            factor = part.factor
            if isinstance(factor, Reference):
                if factor.function == "onset":
                    return onset
                return effects[hazard.effect_of(part), frame.case]
            marker, total = hazard.markers[factor.marker], np.zeros(len(frame))
            for term in [*marker.fixed_terms, *marker.random_terms]:
                feature = parameters[term.parameter] * self.covariates[term.covariate]
                feature = feature * (effects[term.latent] if term.latent >= 0 else 1)
                total += feature[frame.case] * bases[factor][term.target - marker.rows[0]]
            if factor.transform:
                return TRANSFORMS[factor.transform][0](total / (np.abs(total).max() or 1))
            return total

        values = self.values.copy()
        for row, column in zip(values, hazard.columns, strict=True):
            for part in column.special(Link) + column.special(Reference):
                row *= arbitrary(part)
        strata = hazard.stratum(table)[frame.case] == np.arange(len(hazard.suffixes))[:, None]
        baseline = (shapes[:, None] * strata).reshape(-1, len(frame))
        # An orthonormal basis of what the baseline spans besides a constant.
        _, lengths, spanned = np.linalg.svd(
            baseline - baseline.mean(axis=1)[:, None], full_matrices=False
        )
        spanned = spanned[lengths > 1e-9 * np.abs(baseline).max() * len(frame) ** 0.5]
        names = [column.name for column in hazard.columns] + ["the baseline hazard"] * len(spanned)
        values = np.vstack([basis.T @ values, spanned])
        try:
            # Slopes come from differences, so rounding leaves a constant one slightly ragged.
            unique_spread(100 * values.mean(axis=1), covariance(values), names, hazard.name)
        except DataError as error:
            if not hazard.links and not any(c.special(Reference) for c in hazard.columns):
                raise
            raise ModelError(
                f"{error} Links coincide when a trajectory is too simple to separate them, as "
                "slope() and change() of a straight line, or when markers share random effects."
            ) from None
