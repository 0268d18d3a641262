"""Tests of a hazard's form: whether its terms' effects are constant, and its links straight.

Each test adds a few terms to the hazard, and compares the two models by their likelihood ratio.
In both, the event's coefficients and the level and trend of its baseline are fitted to the cohort.
The likelihood is the model's own, with the random effects and any hidden onset integrated out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import linalg, stats

from mcicjm.data import Cohort
from mcicjm.design import Design, make_arrays
from mcicjm.design.factors import Factor
from mcicjm.design.formulas import Column
from mcicjm.design.hazards import Hazard
from mcicjm.design.links import Reference
from mcicjm.design.variants import baseline_moves, carry_over, with_events
from mcicjm.errors import DataError, ModelError
from mcicjm.evaluation.local.changes import (
    Changes,
    Mode,
    event_times,
    settle,
    with_outcomes,
)
from mcicjm.evaluation.local.markers import refit_markers
from mcicjm.fits import design_of
from mcicjm.results.curves import choose
from mcicjm.results.draws import pick_draws
from mcicjm.results.intervals import interval
from mcicjm.results.sampled import was_fitted
from mcicjm.spec.seeds import Seed, whole_seed

if TYPE_CHECKING:
    from mcicjm.likelihood.surface import Surface

PROPORTIONAL, LINEAR = "proportional hazards", "linear link"
FEWEST_EVENTS, PERIODS = 20, 3
# The prior SD of a change in the log hazard, per SD of a term apart from the others. It only keeps
# estimates finite where a group has no events in a period.
_WIDTH = 2.5
_COPIES, _CURVE_POINTS = 16, 41


@dataclass(frozen=True, repr=False)
class HazardChecks:
    """What ``check_hazards`` found.

    Attributes
    ----------
    tests
        Indexed by (event, check, term), with the likelihood ratio ``statistic``, ``df``,
        ``p_value``, and a ``note`` that says why any test could not be made.
    curves
        The log hazard ratio ``estimate`` with ``lower`` and ``upper``, beside the one that is
        ``assumed``. It is by period from ``x`` to ``until`` for proportional hazards. For a link
        it is at the link's value ``x``, against its median.
    """

    tests: pd.DataFrame
    curves: pd.DataFrame
    unit: str | None

    def __repr__(self) -> str:
        return repr(self.tests)

    def _repr_html_(self) -> str:
        return self.tests.to_html()


class _Test(NamedTuple):
    """One test of a term. ``added`` has, for each of its ``columns``, the new ones to try."""

    check: str
    term: str
    columns: list[str]
    added: list[list[str]]


def check_hazards(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    event: str | None = None,
    prob: float = 0.95,
    random_seed: Seed = 0,
) -> HazardChecks:
    """Test each term of a hazard for proportionality, and each link to a marker for linearity.

    For proportional hazards, the term gets its own coefficient in each of three periods that hold
    equally many events. For linearity, the link's square is added. Both are likelihood ratio tests,
    and they serve for exact and hidden events alike.

    Parameters
    ----------
    idata
        A fit. It need not hold its subjects.
    cohort
        The fitted cohort, or another. The hazard's coefficients and the markers' submodels are
        estimated from it, so values that merely differ from the fit's are no fault of form.
    event
        One event. By default, all.
    prob
        The probability inside the pointwise intervals of the curves.
    random_seed
        Sets the samples of the random effects.

    Returns
    -------
    HazardChecks
        With the table ``tests``, and the ``curves`` that ``plots.check_hazards`` draws.
    """
    from mcicjm.likelihood.surface import Surface

    design, seed = design_of(idata), whole_seed(random_seed)
    names = choose("event", event, design.hazards)
    interval(np.zeros(1), prob)
    cohort = with_outcomes(design, cohort, "A check")
    make_arrays(design, cohort)  # so that faults of the tables come first
    if not any(design.hazards[name].columns for name in names):
        raise ModelError("The hazard has no terms to check.")
    mean, rows, curves = pick_draws(idata, None).mean(axis=0), [], []
    times_of = {name: event_times(design, cohort, name) for name in design.hazards}
    frequent = [name for name, times in times_of.items() if len(times) >= FEWEST_EVENTS]
    if set(frequent) & set(names) and not was_fitted(idata, cohort):
        hazards = [_directions(design, design.hazards[name]) for name in frequent]
        mean = refit_markers(design, cohort, mean, seed, hazards)
    for name in names:
        times = times_of[name]
        cuts = _cuts(times, cohort)
        wider, tests = _widened(design, name, cuts)
        note = f"needs {FEWEST_EVENTS} events, and has {len(times)}" * (len(times) < FEWEST_EVENTS)
        if tests and not note:
            surface = Surface(wider, cohort, carry_over(mean, design, wider), seed, _COPIES)
            null = _Null(surface, name, tests)
        edges = np.array([cohort.entry_time.min(), *cuts, cohort.exit_time.max()])
        for test in tests:
            keys = {"event": name, "check": test.check, "term": test.term}
            found = None if note else null.compare(test)
            if found is None:
                reason = note or "the model or the cohort leaves nothing to test"
                rows.append(
                    keys | {"statistic": np.nan, "df": 0, "p_value": np.nan, "note": reason}
                )
                continue
            p_value = stats.chi2.sf(found.statistic, found.df)
            rows.append(keys | {"statistic": found.statistic, "df": found.df, "p_value": p_value})
            for curve in null.curves(test, found, edges, stats.norm.ppf((1 + prob) / 2)):
                curves.append(pd.DataFrame(keys | curve))
    if not rows:
        raise DataError("None of the hazard's terms can be given an effect that changes in time.")
    columns = ["event", "check", "term", "statistic", "df", "p_value", "note"]
    table = pd.DataFrame(rows, columns=columns).astype({"note": object}).fillna({"note": ""})
    empty = pd.DataFrame(columns=[*columns[:3], "column", "x", "until", "estimate"])
    every = pd.concat(curves, ignore_index=True) if curves else empty
    return HazardChecks(table.set_index(columns[:3]), every, design.unit)


def _directions(design: Design, hazard: Hazard) -> np.ndarray:
    """What is estimated of a hazard, as rows: its baseline's free directions, then its columns."""
    positions = [design.layout.position[hazard.name, column.name] for column in hazard.columns]
    return np.vstack([baseline_moves(design, hazard)[1], np.eye(len(design.layout))[positions]])


def _cuts(times: np.ndarray, cohort: Cohort) -> list[float]:
    """Times that divide the events evenly, as far as ties allow, and leave some after the last."""
    if not len(times):
        return [float(cohort.entry_time.min() + cohort.exit_time.max()) / 2]
    cuts = np.unique(np.quantile(times, np.arange(1, PERIODS) / PERIODS))
    return [float(f"{cut:.9g}") for cut in (cuts[cuts < times.max()] if len(cuts) > 1 else cuts)]


def _widened(design: Design, event: str, cuts: list[float]) -> tuple[Design, list[_Test]]:
    """The design with the terms of every alternative and with steps in time, and the tests."""
    hazard, described = design.hazards[event], design.model.events[event]
    time = design.time_name if design.time_name.isidentifier() else f"Q({design.time_name!r})"
    steps = [f"I(1 * ({time} > {cut!r}))" for cut in cuts]
    terms = [term for term in hazard.formula.terms if term and _may_vary(design, hazard, term)]
    links = [
        link.code
        for link in hazard.links
        if not link.transform and (link.code,) in hazard.formula.terms
        if f"square({link.code})" not in hazard.formula.factors
    ]
    added = [*steps, *(":".join([*term, step]) for term in terms for step in steps)]
    formula = " + ".join([described.formula, *added, *(f"square({code})" for code in links)])
    wider = with_events(design, {event: dataclasses.replace(described, formula=formula)}, steps)
    names = {_parts(column): column.name for column in wider.hazards[event].columns}
    tests = []
    for term in terms:
        own = [c for c in hazard.columns if {code for code, _ in _parts(c)} == set(term)]
        stepped = [[names.get(_parts(c) | {(step, 0)}, "") for step in steps] for c in own]
        if own and all(map(all, stepped)):
            tests.append(_Test(PROPORTIONAL, ":".join(term), [c.name for c in own], stepped))
    tests += [_Test(LINEAR, code, [code], [[f"square({code})"]]) for code in links]
    return wider, tests


def _parts(column: Column) -> frozenset[tuple[str, int]]:
    return frozenset((part.factor.code, part.column) for part in column.parts)


def _may_vary(design: Design, hazard: Hazard, term: tuple[str, ...]) -> bool:
    """Whether a term can be given an effect by period: it holds neither time nor ``onset()``."""
    return not any(
        (isinstance(factor, Reference) and factor.function == "onset")
        or (isinstance(factor, Factor) and design.time_name in factor.expression.variables)
        for factor in map(hazard.formula.factors.get, term)
    )


class _Alternative(NamedTuple):
    changes: Changes
    mode: Mode
    statistic: float
    df: int


class _Null:
    """One event's hazard as the model has it, fitted to the cohort, with steps in its baseline."""

    def __init__(self, surface: Surface, event: str, tests: list[_Test]) -> None:
        design, hazard = surface.design, surface.design.hazards[event]
        names = [column.name for column in hazard.columns]
        self._directions = _directions(design, hazard)
        of_baseline = len(self._directions) - len(names)
        self._row = {name: of_baseline + k for k, name in enumerate(names)}
        self._values = surface.slopes(event, self._directions)
        tested = {name for test in tests for own in test.added for name in own}
        own = [name for name in names if name not in tested]
        self._rows = [*range(of_baseline), *(self._row[name] for name in own)]
        self._changes, self._mode = settle(surface, self._moves(self._rows))

    def _moves(self, rows: list[int]) -> np.ndarray:
        """These directions, made orthogonal in turn by their effects on the log hazard.

        Each is scaled to the prior's width. One that the earlier ones already span is left out.
        """
        values, moves = (
            np.zeros((0, self._values.shape[1])),
            np.zeros((0, self._directions.shape[1])),
        )
        for value, move in zip(self._values[rows], self._directions[rows], strict=True):
            size, shares = np.sqrt(np.mean(value**2)), values @ value / len(value)
            value, move = value - shares @ values, move - shares @ moves
            if (left := np.sqrt(np.mean(value**2))) > max(1e-6 * size, 1e-8):
                values, moves = np.vstack([values, value / left]), np.vstack([moves, move / left])
        return _WIDTH * moves

    def compare(self, test: _Test) -> _Alternative | None:
        """The fit with the test's terms added, or None if they add nothing."""
        moves = self._moves(self._rows + [self._row[name] for own in test.added for name in own])
        if not (df := len(moves) - len(self._mode.x)):
            return None
        changes = dataclasses.replace(self._changes, moves=moves)
        known = self._mode.precision
        guess = linalg.block_diag(known, np.median(np.diag(known)) * np.eye(df))
        mode = changes.mode(np.r_[self._mode.x, np.zeros(df)], guess)
        statistic = max(2 * (mode.log_density - self._mode.log_density), 0.0)
        return _Alternative(changes, mode, statistic, df)

    def curves(
        self, test: _Test, found: _Alternative, edges: np.ndarray, width: float
    ) -> Iterator[dict[str, Any]]:
        """For each column of the term: its log hazard ratio under both models."""
        moves, covariance = found.changes.moves, np.linalg.inv(found.mode.precision)
        fitted = found.changes.vector + found.mode.x @ moves
        assumed = self._changes.vector + self._mode.x @ self._changes.moves
        for column, added in zip(test.columns, test.added, strict=True):
            if test.check == PROPORTIONAL:
                x, until, weights = edges[:-1], edges[1:], np.tri(len(edges) - 1)
            else:
                low, middle, high = np.quantile(
                    self._values[self._row[column]], [0.025, 0.5, 0.975]
                )
                x, until = np.linspace(low, high, _CURVE_POINTS), np.full(_CURVE_POINTS, np.nan)
                weights = np.c_[x - middle, x**2 - middle**2]
            contrasts = weights @ self._directions[[self._row[name] for name in [column, *added]]]
            loadings, estimate = contrasts @ moves.T, contrasts @ fitted
            error = width * np.sqrt(((loadings @ covariance) * loadings).sum(axis=1))
            yield {
                "column": column,
                "x": x,
                "until": until,
                "estimate": estimate,
                "lower": estimate - error,
                "upper": estimate + error,
                "assumed": contrasts @ assumed,
            }
