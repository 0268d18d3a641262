"""When a threshold rule will be met, under a schedule of future visits."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.endpoints import counting_rows, replay, within
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.design.frames import Frame
from mcicjm.errors import ModelError, suggest
from mcicjm.prediction.draws import ByDraw
from mcicjm.prediction.landmarks import PAST, Landmarks, Sampling
from mcicjm.prediction.markers import family_values, simulate_readings, visit_values
from mcicjm.spec import Family, Threshold

if TYPE_CHECKING:
    from mcicjm.likelihood.replicas import Question

MET = "met"
READINGS = 32  # simulated per sample and visit, for a family with no distribution function


def predict_crossing(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    rule: Threshold | str | None = None,
    visit: dict[str, Any] | None = None,
    prob: float = 0.95,
    draws: int | None = 200,
    samples: int | None = None,
    by_draw: bool = False,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """The chance that a threshold rule is met by each future visit, before any exact event.

    The rule looks at readings, noise included, so the answer depends on the visits. It is not the
    time at which the trajectory crosses the threshold. A run that is open at the landmark goes on.

    Parameters
    ----------
    idata, cohort, landmark, prob, draws, samples, by_draw, random_seed
        As for ``predict_risk``.
    times, horizons
        Every future visit, counted from the origin, or else from the landmark.
    rule
        A ``Threshold``, or the name of one of the model's endpoints. By default its only one.
    visit
        As for ``predict_marker``.

    Returns
    -------
    pandas.DataFrame
        A row per subject and visit: id, time (and date); ``chance``, that the rule is confirmed at
        this visit; ``risk``, that it is by this visit, with lower and upper; ``dated``, the time
        that the rule's convention gives an endpoint confirmed here, after ``left`` under interval
        dating; landmark, state and ess. Those who have ``"met"`` the rule are not scored.
    """
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    at = Landmarks.of(idata, cohort, landmark)
    design, rule = at.design, _read_rule(at, rule)
    marker, grid = _marker_of(design, rule), at.grid(times, horizons)
    given, runs = visit_values(design, [marker], visit), replay(at.known, rule)
    followed = at.followed
    at = dataclasses.replace(at, state=at.state.copy())
    at.state[followed[runs.met[followed]]] = MET
    subjects, held = at.followed, grid > at.time[:, None]
    ahead = at.ahead(grid, subjects)
    before = np.where(held[subjects], ahead, runs.latest[subjects, None])
    goes_on = within(np.diff(np.c_[runs.latest[subjects], before], axis=1), rule.window)

    from mcicjm.likelihood import forecast, trajectories

    frame = trajectories.visits_frame(design.table(at.known.take(subjects)), ahead, given)
    limits, above = _limits(design, marker, rule, frame)
    limits, family = limits.reshape(ahead.shape), design.markers[marker].family
    exact = type(family).log_tail is not Family.log_tail
    question: Question = trajectories.Trajectories([marker], ahead, given)
    if exact:
        question = trajectories.Beyond([marker], ahead, given, limits=limits, above=above)
    events, hidden = list(design.hazards), design.model.hidden
    if competing := [name for name in events if name != hidden]:
        survival: Question = forecast.FirstEvent(ahead, competing, None)
        if any(hazard.has_onset for hazard in design.hazards.values()):
            survival = forecast.Observed(ahead, events, hidden, exams=np.zeros(ahead.shape, bool))
        question = trajectories.Both(question, survival)

    result, ess = np.full((4, *grid.shape), np.nan), np.full(len(at), np.nan)
    each = ByDraw(sampling, grid, "chance", "risk") if by_draw else None
    for part in sampling.run(at, subjects, question):
        own, visits = subjects[part.subjects], grid.shape[1]
        qualifies = part.answers[:visits]
        if not exact:
            p = family_values(design, marker, sampling, frame, part)
            limit = limits[part.subjects].T[:, :, None, None]
            qualifies = _simulated(design, marker, qualifies, p, limit, above, sampling.seed)
        steps = held[own], goes_on[part.subjects]
        chance = _confirmations(qualifies, runs.length[own], *steps, rule.consecutive)
        chance *= part.answers[-visits:] if competing else 1
        risk = np.minimum(chance.cumsum(axis=0), 1)
        found = [part.mean(chance), part.mean(risk), *part.quantiles(risk, sampling.levels)]
        result[:, own], ess[own] = np.swapaxes(found, 1, 2), part.ess.sum(axis=1)
        if each:
            each.add(own, part, chance=chance, risk=risk)

    subject = np.repeat(np.arange(len(at)), grid.shape[1])
    past = (grid < at.time[:, None]).ravel() & np.isin(subject, subjects)
    values = np.where(past, np.nan, result.reshape(4, -1))
    columns = at.keys(subject, grid.ravel())
    columns |= dict(zip(["chance", "risk", "lower", "upper"], values, strict=True))
    for name, dated in _datings(at, rule, grid, held).items():
        columns[name] = np.where(held.ravel() & np.isin(subject, subjects), dated.ravel(), np.nan)
    columns |= {"landmark": at.time[subject], "state": np.where(past, PAST, at.state[subject])}
    table = pd.DataFrame(columns | {"ess": ess[subject]})
    return each.expand(table) if each else table


def _read_rule(at: Landmarks, rule: Any) -> Threshold:
    """The rule, with its window in the fit's unit."""
    endpoints = at.design.model.endpoints
    if isinstance(rule, Threshold):
        return dataclasses.replace(rule, window=rule.window and rule.window * at.scale)
    if rule is None and len(endpoints) == 1:
        return next(iter(endpoints.values()))
    if isinstance(rule, str) and rule in endpoints:
        return endpoints[rule]
    raise ModelError(
        'rule must be a Threshold, as in Threshold("psa", 0.2, dating="confirmation"), or the name '
        f"of one of the model's endpoints. {suggest(rule, endpoints)}"
    )


def _marker_of(design: Design, rule: Threshold) -> str:
    usable = {name: r for name, r in design.responses.items() if not r.compares}
    for name, response in usable.items():
        if rule.marker in response.variables:
            return name
    columns = [name for response in usable.values() for name in response.variables]
    raise ModelError(
        f"No marker models the readings in the column {rule.marker!r}. "
        + suggest(rule.marker, columns)
    )


def _limits(design: Design, marker: str, rule: Threshold, frame: Frame) -> tuple[np.ndarray, bool]:
    """The threshold on the model's scale, by row, and whether values above it qualify."""
    factor, labels = design.responses[marker].factor, design.markers[marker].family.labels()
    above = rule.direction == "above"
    if labels is not None:
        if any(isinstance(label, str) for label in labels):
            raise ModelError(f"A threshold needs numbers, and {rule.marker!r} has labels.")
        side: Any = "left" if above else "right"
        rank = np.searchsorted(labels, rule.threshold, side) - (not above)
        return np.full(len(frame), float(rank)), above
    limit, nearby = (
        factor.raw(frame.replace(given={**frame.given, rule.marker: np.full(len(frame), value)}))
        for value in (rule.threshold, rule.threshold + 1e-6 * (abs(rule.threshold) or 1.0))
    )
    rises = nearby > limit
    if not np.isfinite(limit).all() or not (rises.all() or (nearby < limit).all()):
        raise ModelError(
            f"The threshold {rule.threshold:g} has no place on the scale of {factor.code!r}. "
            "Give it on the scale of the column."
        )
    return limit, above == bool(rises.all())


def _simulated(
    design: Design, marker: str, eta: np.ndarray, p: Any, limit: np.ndarray, above: bool, seed: int
) -> np.ndarray:
    """The share of simulated readings that qualify. Each visit has random numbers of its own."""
    shares = np.zeros(eta.shape)
    for visit, repeat in np.ndindex(len(eta), READINGS):
        own = {name: values[visit, None] for name, values in p.items()}
        readings = simulate_readings(design, marker, eta[visit, None], own, [seed, visit, repeat])[
            0
        ]
        readings = snap(readings, limit[visit])
        shares[visit] += readings >= limit[visit] if above else readings <= limit[visit]
    return shares / READINGS


def _confirmations(
    qualifies: np.ndarray, length: np.ndarray, held: np.ndarray, goes_on: np.ndarray, needed: int
) -> np.ndarray:
    """The chance that a run is completed at each visit, from that of each reading qualifying."""
    runs = np.zeros((needed, *qualifies.shape[1:]))
    runs[length, np.arange(len(length))] = 1
    chance = np.zeros(qualifies.shape)
    for visit, p in enumerate(qualifies):
        now = np.flatnonzero(held[:, visit])
        broken = now[~goes_on[now, visit]]
        runs[0, broken], runs[1:, broken] = runs[:, broken].sum(axis=0), 0
        chance[visit, now] = runs[-1, now] * p[now]
        failed = runs[:, now].sum(axis=0) * (1 - p[now])
        runs[1:, now], runs[0, now] = runs[:-1, now] * p[now], failed
    return chance


def _datings(at: Landmarks, rule: Threshold, grid: np.ndarray, held: np.ndarray) -> dict[str, Any]:
    """How an endpoint that is confirmed at each visit would be dated."""
    if rule.dating == "confirmation":
        return {"dated": grid}
    known, rows = at.known, np.zeros(0, int)
    if len(known.visit_time):
        rows = counting_rows(known, known.readings(rule.marker))
    ends = np.searchsorted(known.visit_subject[rows], np.arange(len(at) + 1))
    earlier = np.append(known.visit_time[rows] / at.scale, np.nan)

    def back(steps: int) -> np.ndarray:
        rank = held.cumsum(axis=1) - 1 - steps
        row = ends[1:, None] + rank
        recorded = earlier[np.where((rank < 0) & (row >= ends[:-1, None]), row, -1)]
        return np.where(rank < 0, recorded, np.roll(grid, steps, axis=1))

    entry = known.entry_time[:, None] / at.scale
    left = {"left": np.fmax(back(rule.consecutive), entry)} if rule.dating == "interval" else {}
    return left | {"dated": back(rule.consecutive - 1)}
