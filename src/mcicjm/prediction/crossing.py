"""When a threshold rule will be met, under a schedule of future visits."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.baseline_and_nadir import assay_range
from mcicjm.data.endpoints import counting_rows, refuse_negative_multiples, replay, within
from mcicjm.data.limits import Limits, parse_limits
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.design.extrapolation import warn_outside_readings
from mcicjm.design.frames import Frame
from mcicjm.errors import ModelError, suggest
from mcicjm.prediction.confirmations import Visit, confirmations
from mcicjm.prediction.draws import ByDraw
from mcicjm.prediction.landmarks import PAST, Landmarks, Sampling
from mcicjm.prediction.markers import family_values, simulate_readings, visit_values
from mcicjm.prediction.relative_rules import READINGS, Outlook, RelativeForecast, rows_of
from mcicjm.prediction.steps import Steps
from mcicjm.spec import Family, Threshold

if TYPE_CHECKING:
    from mcicjm.likelihood.replicas import Question

MET = "met"


def predict_crossing(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    rule: Threshold | str | None = None,
    visit: dict[str, Any] | None = None,
    limits: dict[str, dict[str, float]] | None = None,
    steps: Steps = None,
    prob: float = 0.95,
    draws: int | None = 200,
    samples: int | None = None,
    by_draw: bool = False,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """The chance that a threshold rule is met by each future visit, before any exact event.

    The rule looks at readings, noise included, so the answer depends on the visits. It is not the
    time at which the trajectory crosses the threshold. A run that is open at the landmark goes on.
    Readings to come can move a nadir or a peak, and the first of them is the baseline of a subject
    who has none yet.

    Parameters
    ----------
    idata, cohort, landmark, steps, prob, draws, samples, by_draw, random_seed
        As for ``predict_risk``.
    times, horizons
        Every future visit, counted from the origin, or else from the landmark. One at the landmark
        counts unless the record has a reading then.
    rule
        A ``Threshold``, or the name of one of the model's endpoints. By default its only one.
    visit
        As for ``predict_marker``.
    limits
        The assay limits of the readings to come, as in ``{"psa": {"lower": 0.05}}``, or ``{}`` for
        none. They matter only to a relative rule, whose reference stops at a limit. By default, the
        latest that the subject's readings show, or else the cohort's usual ones.

    Returns
    -------
    pandas.DataFrame
        A row per subject and visit: id, time (and date); ``chance``, that the rule is confirmed at
        this visit; ``risk``, that it is by this visit, with lower and upper; ``dated``, the time
        that the rule's convention gives an endpoint confirmed here, after ``left`` under interval
        dating; landmark, state and ess. Those who have ``"met"`` the rule are not scored.
    """
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    at = Landmarks.of(idata, cohort, landmark, steps)
    design, rule = at.design, _read_rule(at, rule)
    marker, grid = _marker_of(design, rule), at.grid(times, horizons)
    given, runs = visit_values(design, [marker], visit), replay(at.known, rule)
    refuse_negative_multiples(at.known, rule, runs)
    assay = _assay(marker, rule.marker, at.known, limits)
    followed = at.followed
    at = dataclasses.replace(at, state=at.state.copy())
    at.state[followed[runs.met[followed]]] = MET
    subjects, end = at.followed, at.known.exit_time
    unread = snap(runs.latest, end) != end
    due_now = unread[:, None] & (grid == at.time[:, None])
    held = due_now | (grid > at.time[:, None])
    # A reading at entry replaces any earlier one as the baseline.
    reference = np.where(due_now.any(axis=1) & (end == at.known.entry_time), np.nan, runs.reference)
    ahead = at.ahead(grid, subjects)
    if ahead.max(initial=-np.inf) <= design.clock.end:  # otherwise that has already warned
        warn_outside_readings(design, [marker], ahead[held[subjects]])
    before = np.where(held[subjects], ahead, runs.latest[subjects, None])
    goes_on = within(np.diff(np.c_[runs.latest[subjects], before], axis=1), rule.window)

    from mcicjm.likelihood import forecast, trajectories

    frame = trajectories.visits_frame(design.table(at.known.take(subjects)), ahead, given)
    exact = type(design.markers[marker].family).log_tail is not Family.log_tail
    question: Question = trajectories.Trajectories([marker], ahead, given)
    if rule.reference:
        relative = RelativeForecast(design, marker, rule, sampling)
    else:
        levels, above = _levels(design, marker, rule, frame)
        levels = levels.reshape(ahead.shape)
        if exact:
            question = trajectories.Beyond([marker], ahead, given, limits=levels, above=above)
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
        answers, p = part.answers[:visits], family_values(design, marker, sampling, frame, part)
        if not rule.reference and not exact:
            level = levels[part.subjects].T[:, :, None, None]
            answers = _simulated(design, marker, answers, p, level, above, sampling.seed)
        chance, shape = np.zeros(answers.shape), answers.shape[2:]
        for k, (row, who) in enumerate(zip(part.subjects, own, strict=True)):
            if not len(due := np.flatnonzero(held[who])):
                continue
            values, run = answers[due, k].reshape(len(due), -1), runs.length[who]
            if rule.reference:
                outlook = Outlook(
                    frame=rows_of(frame, row * visits + due),
                    eta=values,
                    p={name: np.repeat(v[due, k, :, 0], shape[1], axis=1) for name, v in p.items()},
                    draw=np.repeat(np.arange(shape[0]), shape[1]),
                    reference=reference[who],
                    limits=assay[who],
                )
                found = relative(outlook, goes_on[row, due], run)
            else:
                chances = map(Visit, values[:, None])
                found = confirmations(chances, goes_on[row, due], run, rule.consecutive)
            chance[due, k] = found.reshape(len(due), *shape)
        chance *= part.answers[-visits:] if competing else 1
        risk = np.minimum(chance.cumsum(axis=0), 1)
        summary = [part.mean(chance), part.mean(risk), *part.quantiles(risk, sampling.levels)]
        result[:, own], ess[own] = np.swapaxes(summary, 1, 2), part.ess.sum(axis=1)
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
            if any(isinstance(label, str) for label in design.markers[name].family.labels() or ()):
                raise ModelError(f"A threshold needs numbers, and {rule.marker!r} has labels.")
            return name
    columns = [name for response in usable.values() for name in response.variables]
    raise ModelError(
        f"No marker models the readings in the column {rule.marker!r}. "
        + suggest(rule.marker, columns)
    )


def _levels(design: Design, marker: str, rule: Threshold, frame: Frame) -> tuple[np.ndarray, bool]:
    """The threshold on the model's scale, by row, and whether values above it qualify."""
    factor, labels = design.responses[marker].factor, design.markers[marker].family.labels()
    above = rule.direction == "above"
    if labels is not None:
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


def _assay(marker: str, column: str, known: Cohort, limits: Any) -> np.ndarray:
    """The lowest and highest reading that the visits to come can report, shaped (subjects, 2)."""
    if limits is None:
        return np.transpose(assay_range(known, column))
    given = parse_limits(limits)
    for name in given.keys() - {marker, column}:
        raise ModelError(f"limits= names {name!r}, but the rule is on {column!r}.")
    stated = given.get(column) or given.get(marker) or Limits()
    lower = -np.inf if stated.lower is None else stated.lower
    upper = np.inf if stated.upper is None else stated.upper
    if isinstance(lower, str) or isinstance(upper, str) or stated.between or lower >= upper:
        raise ModelError('The limits= of visits to come must be numbers, "lower" below "upper".')
    return np.tile([lower, upper], (len(known), 1))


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
