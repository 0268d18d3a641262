"""A design and a cohort as the plain arrays that the likelihood reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mcicjm.data import Cohort
from mcicjm.design import missing
from mcicjm.design.exams import Steps, make_steps
from mcicjm.design.formulas import products
from mcicjm.design.frames import Table, starts_of
from mcicjm.design.hazards import Nodes
from mcicjm.design.model import Design
from mcicjm.design.outcomes import Rows
from mcicjm.design.quadrature import Panels, Segments, baseline_breaks, make_panels
from mcicjm.errors import Problems


@dataclass(frozen=True)
class Timeline:
    """The events' part: exam intervals, and each hazard at its quadrature nodes.

    ``splits`` says how many times each case's panels were halved. ``before_entry`` has the hazards
    that select the entrants, from the start of the clock to each case's entry.
    """

    steps: Steps | None
    nodes: Mapping[str, Nodes]
    splits: np.ndarray
    before_entry: Mapping[str, Nodes]


@dataclass(frozen=True)
class Arrays:
    """``covariates`` has a row per product of baseline covariates, and a column per case."""

    design: Design
    table: Table
    covariates: np.ndarray
    rows: Sequence[Rows]
    gaps: Sequence[missing.Gaps]
    timeline: Timeline

    @property
    def n_subjects(self) -> int:
        return len(self.table.cohort)

    @property
    def case_starts(self) -> np.ndarray:
        return starts_of(self.table.subject, self.n_subjects)

    def happened(self, event: str) -> np.ndarray:
        """For each case, 1 if its follow-up ended with this event."""
        return np.asarray(self.table.cohort.status == event)[self.table.subject].astype(float)

    def with_quadrature(self, splits: np.ndarray, order: int = 7) -> Arrays:
        selection = bool(self.timeline.before_entry)
        timeline = make_timeline(self.design, self.table, splits, order, selection)
        return dataclasses.replace(self, timeline=timeline)


def make_arrays(design: Design, cohort: Cohort, selection: bool = True) -> Arrays:
    """The arrays of a cohort that ``Design.learn`` or ``Design.conform`` has returned.

    Without ``selection`` they lack the time before entry, and serve only given the random effects.
    """
    table, problems = design.table(cohort), Problems()
    observed = {}
    for name, outcome in design.markers.items():
        with problems.collect():
            observed[name] = design.responses[name].read(outcome.family, table).observed
    needed = design.needed(observed)
    modelled = [item.name for item in design.incomplete]
    used = dict.fromkeys(name for factor in design.factors() for name in factor.covariates)
    for name in used:
        with problems.collect():
            if (gaps := missing.gaps(table, name, needed)).any() and name not in modelled:
                remedy = f'fit a model that has missing={{"{name}": Covariate(...)}}.'
                raise missing.gap_error(table, name, gaps, remedy)
    problems.raise_any()
    active = missing.active_visits(table, design.incomplete, needed)
    table = missing.complete(table, design.incomplete, active)

    rows, found_gaps = [], []
    for name, outcome in design.markers.items():
        with problems.collect():
            rows += outcome.marker_rows(table, design.responses[name].read(outcome.family, table))
    for item in design.incomplete:
        with problems.collect():
            outcome, factor = design.covariates[item.name], design.latent_factor(item)
            scored, own_gaps = missing.covariate_rows(item, outcome, factor, table, active)
            rows.append(scored)
            found_gaps += [own_gaps] if own_gaps else []
    with problems.collect():
        covariates = products(list(design.catalogue.covariates), table.cases())
    with problems.collect():
        timeline = make_timeline(design, table, np.zeros(len(table), int), 7, selection)
    problems.raise_any()
    return Arrays(design, table, covariates, rows, found_gaps, timeline)


def make_timeline(
    design: Design, table: Table, splits: np.ndarray, order: int, selection: bool = True
) -> Timeline:
    cohort, hidden = table.cohort, design.model.hidden
    # A hazard that changes at onset is integrated together with that of onset, on its panels.
    coupled = [name for name, hazard in design.hazards.items() if hazard.has_onset]
    entry, exit = cohort.entry_time[table.subject], cohort.exit_time[table.subject]
    plans = [
        ([name], Segments(np.arange(len(table)), entry, cohort.watched_until(name)[table.subject]))
        for name in design.hazards
        if name not in (hidden, *coupled)
    ]
    steps = None
    if hidden is not None and design.hidden_event is not None:
        steps = make_steps(design.hidden_event, table, to_exit=bool(coupled))
        plans.append(([hidden, *coupled], steps.segments))
    nodes = {}
    for group, segments in plans:
        panels = shared_panels(design, group, table, segments, splits, order)
        for name in group:
            ends_in_it = np.asarray(cohort.status == name)[table.subject] & (name != hidden)
            nodes[name] = design.hazards[name].nodes(table, panels, ends_in_it & (exit == 0))
    # Coarser panels do here, since a chance of survival is divided by its mean on the same ones.
    waited = Segments(np.arange(len(table)), np.minimum(design.clock.start, entry), entry)
    before_entry = {
        name: design.hazards[name].nodes(
            table, shared_panels(design, [name], table, waited, splits, order, stretch=4.0)
        )
        for name in selecting_entrants(design, cohort)
        if selection
    }
    return Timeline(steps, nodes, splits, before_entry)


def selecting_entrants(design: Design, cohort: Cohort) -> list[str]:
    """The events that select this cohort's subjects: none, unless someone enters late."""
    return design.selecting_events() if (cohort.entry_time > design.clock.start).any() else []


def shared_panels(
    design: Design,
    events: Sequence[str],
    table: Table,
    segments: Segments,
    splits: np.ndarray,
    order: int = 7,
    stretch: float = 1.0,
) -> Panels:
    """Panels on which the hazards of all these events are smooth, ``stretch`` times as wide."""
    hazards = [design.hazards[name] for name in events]
    end = np.zeros(len(table))
    np.maximum.at(end, segments.case, segments.upper)
    breaks = [found for hazard in hazards for found in hazard.breaks(table, end)]
    breaks += [cut for h in hazards for cut in baseline_breaks(h.baseline, segments, stretch)]
    width = stretch * min(hazard.panel_width(design.clock.span) for hazard in hazards)
    warp = max(hazard.baseline.warp for hazard in hazards)
    per_node = sum(hazard.numbers_per_node() for hazard in hazards)
    pauses = table.cohort.pauses.of_subjects(table.subject)
    breaks += [(pauses.subject, ends) for ends in (pauses.start, pauses.stop) if len(ends)]
    return make_panels(segments, breaks, width, warp, splits, order, per_node, pauses)
