"""A model's description joined to what it learnt from data: knots, levels and gaps."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from mcicjm.data import Cohort
from mcicjm.data.cohort import require_cohort
from mcicjm.design import missing
from mcicjm.design.assembly import covariate_outcome, marker_outcomes, parse_formulas
from mcicjm.design.between_visits import remedy
from mcicjm.design.entry import settle_entry
from mcicjm.design.exams import align, refuse_intervals_as_exact
from mcicjm.design.exposure import exposure_to
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import Column, Formula
from mcicjm.design.frames import Clock, Kind, Table
from mcicjm.design.gathering import gather_columns
from mcicjm.design.hazards import Hazard, check_references
from mcicjm.design.learning_rows import learning_rows
from mcicjm.design.origins import recentring
from mcicjm.design.outcomes import Outcome
from mcicjm.design.parameters import ONE
from mcicjm.design.predictors import Catalogue, Predictor, Term, term_table
from mcicjm.design.ranges import (
    Range,
    check_time_unit,
    learn_pace,
    learn_ranges,
    warn_of_other_units,
)
from mcicjm.design.rarities import find_rarities
from mcicjm.design.responses import Response
from mcicjm.design.spans import learn_clock, learn_read_between
from mcicjm.design.wild import refuse_wild_values
from mcicjm.errors import ModelError, Problems
from mcicjm.spec import (
    Description,
    Family,
    HiddenEvent,
    Prior,
    Shared,
    Unknown,
    from_plain,
    to_plain,
)
from mcicjm.spec.description import RANDOM

MOST_EFFECTS = 40
FORMAT_VERSION = 2  # of a saved fit; from_json also reads the earlier ones


class Design:
    """Everything about a model that does not depend on the parameters or on a new cohort.

    Make one with ``learn``, or from a fit with ``from_json``.

    Attributes
    ----------
    markers, covariates, hazards
        The submodels, by name; ``covariates`` by that of the incomplete column.
    layout, effects
        The parameters, and the random effects.
    clock
        The fitted follow-up.
    format
        That of the release that learnt it. A design keeps the assumptions of its format.
    """

    def __init__(self, model: Description, memory: dict[str, Any]) -> None:
        if memory["format"] == 1:
            model = dataclasses.replace(model, selection=False)
        self.model, self._memory = model, memory
        self.time_name: str = memory["time_name"]
        self.id_name: str = memory["id_name"]
        self.format: int = memory["format"]
        self.unit: str | None = memory["unit"]
        self.clock = Clock(memory["start"], memory["horizon"])
        self.kinds = {name: Kind(*kind) for name, kind in memory.get("kinds", {}).items()}
        self.fixed, self.random, self.event_formulas = parse_formulas(model)
        self.responses = {n: Response(n, f.response) for n, f in self.fixed.items() if f.response}
        self.incomplete: list[missing.Incomplete] = []
        self._covariate_formulas: dict[str, list[Formula]] = {}
        self._factors: dict[tuple[str, str], Factor] = {}

    @classmethod
    def learn(
        cls, model: Description, cohort: Cohort, like: Design | None = None
    ) -> tuple[Design, Cohort]:
        """The design on a cohort, and that cohort as the model sees it.

        What it has in common with ``like`` is kept as that learnt it.
        """
        require_cohort(cohort)
        kept = like._shared_with(model) if like else {}
        if kept.get("unit") and cohort.unit:
            cohort = cohort.in_unit(kept["unit"])
        problems = Problems()
        with problems.collect():
            cohort = align(model, gather_columns(model, cohort))
        with problems.collect():
            memory = {"time_name": cohort.time_name, "id_name": cohort.id_name, "unit": cohort.unit}
            start, end = learn_clock(cohort)
            design = cls(
                model, memory | {"format": FORMAT_VERSION, "start": start, "horizon": end} | kept
            )
            before = like and to_plain(design._memory)
            rare = design._learn(design.table(cohort))
        problems.raise_any()
        # What is all taken from another design says nothing of this cohort's subjects.
        if like is None or (like.rare is not None and to_plain(design._memory) != before):
            design._memory["rare"] = list(dict.fromkeys([*kept.get("rare", ()), *rare]))
        design._build()
        return design, cohort

    @classmethod
    def from_json(cls, text: str) -> Design:
        saved = from_plain(json.loads(text))
        # Format 1 counted from time 0.
        design = cls(saved["model"], {"format": 1, "start": 0.0} | saved["memory"])
        design._locate(design._formulas(), design.kinds.__getitem__)
        design._share(design.kinds.__getitem__)
        design._build()
        return design

    def _shared_with(self, model: Description) -> dict[str, Any]:
        """The part of the memory that also serves another model."""
        memory = copy.deepcopy(self._memory | {"kinds": self.kinds})
        for key, part, field in [
            ("baselines", "events", "baseline"),
            ("families", "markers", "family"),
        ]:
            old, new = (getattr(description, part) for description in (self.model, model))
            memory[key] = {
                name: learnt
                for name, learnt in memory[key].items()
                if name in new and getattr(new[name], field) == getattr(old[name], field)
            }
        if model.missing != self.model.missing:
            del memory["incomplete"]
        return {key: value for key, value in memory.items() if not key.endswith("_name")}

    def to_json(self) -> str:
        fields = dataclasses.fields(Description)
        model = Description(**{field.name: getattr(self.model, field.name) for field in fields})
        return json.dumps(
            to_plain({"model": model, "memory": self._memory | {"kinds": self.kinds}})
        )

    def table(self, cohort: Cohort) -> Table:
        return Table.of(cohort, self.time_name, self.clock, self.kinds)

    def gather(self, cohort: Cohort) -> Cohort:
        """Another cohort with all that changed in the fit's subjects among its measurements."""
        changing = [name for name, kind in self.kinds.items() if kind.per_visit]
        return gather_columns(self.model, cohort, changing)

    def conform(self, cohort: Cohort) -> Cohort:
        """Another cohort in the fit's time unit, with the model's statuses, and checked."""
        require_cohort(cohort)
        if self.unit and cohort.unit and cohort.unit != self.unit:
            cohort = cohort.in_unit(self.unit)
        check_time_unit(self, cohort)
        cohort = align(self.model, settle_entry(self, self.gather(cohort)))
        refuse_wild_values(self, cohort, fitted=False)
        warn_of_other_units(self, cohort)
        return cohort

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """Where most fitted values lay, by numeric covariate and marker column."""
        return {name: Range(*ends) for name, ends in self._memory.get("ranges", {}).items()}

    @property
    def pace(self) -> float | None:
        """The usual time between the fitted visits, as ``learn_pace`` gives it."""
        return self._memory.get("pace")

    @property
    def rare(self) -> Sequence[str] | None:
        """What only a few fitted subjects have. None if it was learnt with exact extremes."""
        return self._memory.get("rare")

    def learnt_family(self, marker: str) -> Family:
        return self._memory["families"][marker]

    def read_between(self, marker: str) -> tuple[float, float]:
        """About when a marker's fitted readings begin and end, or else when follow-up does."""
        first, last = self._memory.get("read_between", {}).get(marker, self.clock)
        return first, last

    def _formulas(self) -> list[Formula]:
        own = itertools.chain(*self._covariate_formulas.values())
        return [*self.fixed.values(), *self.random.values(), *self.event_formulas.values(), *own]

    def factors(self) -> list[Factor]:
        return list(
            dict.fromkeys(f for formula in self._formulas() for f in formula.data_factors())
        )

    def marker_factors(self, name: str) -> list[Factor]:
        random = self.model.markers[name].random
        lender = random.marker if isinstance(random, Shared) else name
        return self.fixed[name].data_factors() + self.random[lender].data_factors()

    def needed(self, observed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """For each visit-level covariate, the visits at which some reading depends on it."""
        found: dict[str, np.ndarray] = {}
        for marker, rows in observed.items():
            for factor in self.marker_factors(marker):
                found |= {name: found.get(name, False) | rows for name in factor.visit_only}
        return found

    def _locate(self, formulas: list[Formula], kind: Callable[[str], Kind]) -> None:
        problems = Problems()
        for formula in formulas:
            for factor in formula.data_factors():
                with problems.collect():
                    factor.locate(self.time_name, kind)
        problems.raise_any()

    def _learn(self, table: Table) -> list[str]:
        """Fill in the memory. Returns what is rare in this cohort."""
        model, memory, problems = self.model, self._memory, Problems()
        extra = [] if isinstance(model.missing, str) else model.missing.items()
        chosen = [Formula(text, name) for name, c in extra for text in (c.formula, c.random)]
        with problems.collect():
            refuse_intervals_as_exact(model, table.cohort)
        for formula in [*self._formulas(), *chosen]:
            with problems.collect():
                formula.refuse_slips()
        families, observed = memory.setdefault("families", {}), {}
        for name, response in self.responses.items():
            with problems.collect():
                response.factor.memory = memory.get("responses", {}).get(name, {})
                family = families.get(name) or response.learn(model.markers[name].family, table)
                families[name] = family
                observed[name] = np.zeros(len(table.visit), bool)
                if response.is_given(table):
                    observed[name] = response.read(family, table).observed
        with problems.collect():
            for factor in self.factors():
                factor.declare_steps(table)
            self._locate([*self._formulas(), *chosen], table.kind)
        for factor in self.factors():
            with problems.collect():
                factor.check_subjects(table)
        with problems.collect():
            paths = {
                name: [f for f in self.marker_factors(name) if f.wrapper != "offset"]
                for name in model.markers
            }
            random = {n: self.random.get(n) is None or self.random[n].terms for n in model.markers}
            for formula in self.event_formulas.values():
                with problems.collect():
                    check_references(
                        formula, random, paths, model.hidden, partial(remedy, table.cohort)
                    )
            factors = self.factors() + [f for formula in chosen for f in formula.data_factors()]
            plan = missing.plan_models(table, factors, self.needed(observed), model.missing)
            used = {name for factor in factors for name in factor.covariates}
            earlier = [item for item in memory.get("incomplete", ()) if item[0] in used]
            memory["incomplete"] = earlier or plan
        problems.raise_any()
        self._share(table.kind)
        cohort, baselines = table.cohort, memory.setdefault("baselines", {})
        read_between = {
            name: learn_read_between(
                cohort.visit_time[rows], cohort.visit_subject[rows], self.clock
            )
            for name, rows in observed.items()
            if rows.any()
        }
        memory.setdefault("read_between", read_between)
        memory["ranges"] = learn_ranges(self, cohort) | memory.get("ranges", {})
        memory.setdefault("pace", learn_pace(cohort))
        for name, event in model.events.items():
            exposure = exposure_to(name, name == model.hidden, cohort, self.clock)
            with problems.collect():
                baselines[name] = baselines.get(name) or event.baseline.learn(exposure)
        frames = {}
        for (scope, _), factor in self._factors.items():
            with problems.collect():
                frames[factor] = learning_rows(self, factor, scope, table, observed)
                factor.learn(frames[factor])
        problems.raise_any()
        memory["responses"] = {name: r.factor.memory for name, r in self.responses.items()}
        return find_rarities(self, table, frames, observed)

    def _share(self, kind: Callable[[str], Kind]) -> None:
        """Add the covariates' formulas, and give equal terms one factor and one memory."""
        self.incomplete = [missing.Incomplete(*item) for item in self._memory["incomplete"]]
        for position, item in enumerate(self.incomplete):
            texts = [item.model.formula, item.model.random if item.per_visit else "0"]
            formulas = [Formula(text, f"p({item.name})") for text in texts]
            self._locate(formulas, kind)
            missing.check_order(
                self.incomplete, position, [f for x in formulas for f in x.data_factors()]
            )
            self._covariate_formulas[item.name] = formulas
        latent = {item.code for item in self.incomplete if not item.levels}
        memories = self._memory.setdefault("factors", {})

        def canonical(factor: Factor, owner: str) -> Factor:
            factor.latent = factor.code in latent
            key = ("" if factor.per_case or factor.latent else owner, factor.code)
            factor.memory = memories.setdefault(key, factor.memory)
            return self._factors.setdefault(key, factor)

        for formula in self._formulas():
            formula.share(lambda factor, owner=formula.owner: canonical(factor, owner))  # type: ignore[misc]
        for name, memory in self._memory.get("responses", {}).items():
            self.responses[name].factor.memory = memory

    def recentring(self, columns: Sequence[Column]) -> np.ndarray:
        """Takes these columns' coefficients at the start of follow-up to those of the formula."""
        return recentring(columns, self.time_name, self.clock.start)

    def latent_factor(self, item: missing.Incomplete) -> Any:
        return self._factors.get(("", item.code))

    def _build(self) -> None:
        catalogue = self.catalogue = Catalogue()
        self.layout, self.effects = catalogue.layout, catalogue.effects
        self.markers = marker_outcomes(self, self._memory["families"])
        self.covariates = {
            item.name: covariate_outcome(self, item, self._covariate_formulas[item.name])
            for item in self.incomplete
        }
        for outcome in self.outcomes():
            for term, value in outcome.family.parameters(1.0).items():
                self.layout.add_scalar(outcome.name, term, value)
        trajectories = {name: outcome.predictors[0] for name, outcome in self.markers.items()}
        self.hazards = {
            name: Hazard(
                name,
                self.event_formulas[name],
                self._memory["baselines"][name],
                event.frailty,
                catalogue,
                trajectories,
            )
            for name, event in self.model.events.items()
        }
        for term, value in self.accuracy().items():
            self.layout.add_scalar(str(self.model.hidden), term, value)
        self._build_random()

    def _build_random(self) -> None:
        """Add the SDs, and then the parameters that are functions of others."""
        effects, layout = self.effects, self.layout
        if len(effects) > MOST_EFFECTS:
            raise ModelError(
                f"The model has {len(effects)} random effects per subject, and at most "
                f"{MOST_EFFECTS} are allowed. Simplify random=, or use Shared()."
            )
        self.sds = np.array([layout.add(RANDOM, f"sd[{effect.name}]") for effect in effects], int)
        self.n_free = len(layout)
        pairs = itertools.combinations(range(len(effects)), 2)
        #: The correlated effects, as (row, column) of the lower triangle.
        self.pairs = [(j, i) for i, j in pairs if effects[i].block == effects[j].block]
        for j, i in self.pairs:
            layout.add(RANDOM, f"corr[{effects[i].name}, {effects[j].name}]")
        #: The position of each marker's loading, and the effect that it multiplies.
        self.loadings = []
        for name, marker in self.markers.items():
            (predictor,) = marker.predictors
            for loading, at in zip(predictor.loadings, predictor.loading_positions, strict=True):
                layout.add(name, f"loading_times_sd[{loading.name}]")
                self.loadings.append((at, loading.effect))
        owners = {(p.submodel, p.group): p.variable for p in layout.parameters}
        if len(set(owners.values())) < len(owners):
            raise ModelError("Two submodels' names run together in the posterior. Rename one.")

    def covariance_factor(self, parameters: np.ndarray) -> np.ndarray:
        """The Cholesky factor of the random effects' covariance, for vectors on the last axis."""
        size = len(self.effects)
        correlation = np.zeros((*parameters.shape[:-1], size, size)) + np.eye(size)
        for k, (row, column) in enumerate(self.pairs):
            correlation[..., row, column] = parameters[..., self.n_free + k]
        return parameters[..., self.sds, None] * np.linalg.cholesky(correlation)

    def outcomes(self) -> list[Outcome]:
        return [*self.markers.values(), *self.covariates.values()]

    def predictors(self) -> Iterator[Predictor]:
        return (predictor for outcome in self.outcomes() for predictor in outcome.predictors)

    @property
    def hidden_event(self) -> HiddenEvent | None:
        return next((e for e in self.model.events.values() if isinstance(e, HiddenEvent)), None)

    def random_hazards(self) -> list[str]:
        """The events whose hazards depend on the random effects."""
        return [name for name, hazard in self.hazards.items() if self.effects and hazard.is_random]

    def selecting_events(self) -> list[str]:
        """Those whose absence until entry is allowed for."""
        return self.random_hazards() if self.model.selection else []

    def accuracy(self) -> dict[str, float | Unknown]:
        """The prevalence, sensitivities and specificities, in that order."""
        if (event := self.hidden_event) is None:
            return {}
        options = ("prevalence", "sensitivity", "specificity")
        values = {
            term: value for option in options for term, value in event.accuracy(option).items()
        }
        return {t: Unknown(v, upper=1.0) if isinstance(v, Prior) else v for t, v in values.items()}

    def feature_terms(self, random: bool) -> np.ndarray:
        """The table that gives the features: all of them, or only the trajectories' fixed part."""
        terms = [term for predictor in self.predictors() for term in predictor.fixed_terms]
        size = self.catalogue.n_trajectory_features
        if random:
            terms += [term for predictor in self.predictors() for term in predictor.random_terms]
            terms += [Term(size + k, ONE, 0, k) for k in range(len(self.effects))]
        return term_table(terms, size + len(self.effects) * random)
