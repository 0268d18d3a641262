"""What a fit says of the scored subjects: their risks, and on request who became a case."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.evaluation.scores.marginal import integrate
from mcicjm.fits import design_of
from mcicjm.prediction import predict_crossing
from mcicjm.prediction.landmarks import Landmarks, Sampling
from mcicjm.prediction.risk import at_times, risk_question

#: The draws, samples and random_seed of a prediction.
type Options = tuple[int | None, int | None, int | None]


def forecast(
    at: Landmarks, ends: np.ndarray, subjects: np.ndarray, kind: str, sampling: Sampling
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each event's risks, shaped (times, subjects), and the records' log-likelihoods by draw."""
    hidden, grid = at.design.model.hidden, np.tile(ends, (len(at), 1))
    # With no exams planned, what is observed of an exact event is its overall incidence.
    asked, exams = ("observed", ()) if kind == "overall" and hidden else ("first", None)
    question, columns = risk_question(at, grid, subjects, asked, exams, None)
    risks = np.empty((len(question.events) + 1, len(ends), len(subjects)))
    log_likelihood = np.empty((len(sampling.draws), len(subjects)))
    for part in sampling.run(at, subjects, question) if len(subjects) else ():
        risks[:, :, part.subjects] = part.mean(at_times(question, part, columns)).clip(0, 1)
        log_likelihood[:, part.subjects] = part.log_likelihood.T
    named = zip(question.events, risks, strict=False)
    return {name: risk for name, risk in named if kind == "first" or name != hidden}, log_likelihood


def log_scores(
    at: Landmarks, cohort: Cohort, ends: np.ndarray, before: np.ndarray, sampling: Sampling
) -> np.ndarray:
    """The log predictive density of each record from the landmark to each of ``ends``.

    ``before`` has the log-likelihoods of the records up to the landmark, as ``forecast`` gives
    them. The result is shaped (times, subjects).
    """
    design, whole, scores = at.design, at.design.conform(cohort), []
    exact = list(design.hazards.keys() - {design.model.hidden})
    for end in ends:
        records = whole.until(end * at.scale)
        # The prediction is made without the readings that came after the landmark.
        longer = records.keeping(
            visits=records.visit_time <= at.known.exit_time[records.visit_subject]
        )
        ratios = integrate(design, longer, sampling) - before
        per_unit = np.isin(np.asarray(longer.status), exact) * np.log(at.scale)
        scores.append(special.logsumexp(ratios, axis=0, b=1 / len(ratios)) + per_unit)
    return np.array(scores)


def case_chances(
    idata: xr.DataTree, cohort: Cohort, ends: np.ndarray, kind: str, options: Options
) -> dict[str, np.ndarray]:
    """Per event, the chance of being a case by each time, given the whole record."""
    at, sampling = Landmarks.of(idata, cohort.assume_watched(), None), Sampling.of(idata, *options)
    design, hidden, known = at.design, at.design.model.hidden, at.known
    by_then = snap(ends[:, None] * at.scale, known.exit_time)
    over = known.exit_time <= by_then
    cases = {name: (over & (known.status == name)).astype(float) for name in design.hazards}
    # After a positive exam or an endpoint, as after censoring, the events are still to come.
    ended = np.isin(np.asarray(known.status), list(design.hazards.keys() - {hidden}))
    unseen = ~ended & (known.exit_time < by_then)
    if hidden and kind == "first":
        from mcicjm.likelihood.forecast import Onset

        subjects = np.flatnonzero(~unseen.all(axis=0))
        ill, question = np.zeros(over.shape), Onset(by_then.T[subjects])
        for part in sampling.run(at, subjects, question) if len(subjects) else ():
            ill[:, subjects[part.subjects]] = part.mean(part.answers).clip(0, 1)
        cases = {name: ill if name == hidden else case * (1 - ill) for name, case in cases.items()}
    subjects = np.flatnonzero(unseen.any(axis=0))
    for name, risk in forecast(at, ends, subjects, kind, sampling)[0].items():
        cases[name][:, subjects] = np.where(unseen[:, subjects], risk, cases[name][:, subjects])
    _allow_for_unrecorded(cases, design, design.conform(cohort), by_then, unseen, kind, sampling)
    return cases


def _allow_for_unrecorded(
    cases: dict[str, np.ndarray],
    design: Design,
    cohort: Cohort,
    ends: np.ndarray,
    unseen: np.ndarray,
    kind: str,
    sampling: Sampling,
) -> None:
    """Amend chances, shaped (times, subjects), that took every event as watched to the exit."""
    hidden = design.model.hidden
    exact = [name for name in design.hazards if name != hidden]
    watched = np.min([cohort.exit_time, *map(cohort.watched_until, exact)], axis=0)
    if not len(subjects := np.flatnonzero(watched < np.minimum(cohort.exit_time, ends[-1]))):
        return

    from mcicjm.evaluation.scores.unwatched import Unrecorded
    from mcicjm.likelihood.importance import sample_subjects

    own, ends, unseen = cohort.take(subjects), ends[:, subjects], unseen[:, subjects]
    question = Unrecorded(own, ends.T, exact, hidden is not None and kind == "first")
    answers = np.empty((question.size, len(own)))
    for part in sample_subjects(
        design, own, sampling.draws, question, seed=sampling.seed, samples=sampling.samples
    ):
        answers[:, part.subjects] = part.mean(part.answers)
    *first, after_onset, none_and_ill, none = answers.reshape(-1, *ends.shape)
    for name, came in zip(exact, first, strict=True):
        recorded = (own.status == name) & (own.exit_time <= ends)
        rest = np.where(unseen, none * cases[name][:, subjects], recorded * (none - none_and_ill))
        cases[name][:, subjects] = (came + rest).clip(0, 1)
    if hidden is not None and kind == "first":
        rest = np.where(unseen, none * cases[hidden][:, subjects], none_and_ill)
        cases[hidden][:, subjects] = (after_onset + rest).clip(0, 1)


def endpoint_risks(
    idata: xr.DataTree,
    cohort: Cohort,
    name: str,
    landmark: float | None,
    visits: np.ndarray,
    ends: np.ndarray,
    options: Options,
) -> np.ndarray:
    """The chances that an endpoint is confirmed by each time, shaped (times, subjects)."""
    named: dict[str, Any] = dict(zip(["draws", "samples", "random_seed"], options, strict=True))
    table = predict_crossing(idata, cohort, landmark, visits, rule=name, steps="hold", **named)
    by_visit = table["chance"].fillna(0).to_numpy().reshape(len(cohort), -1)
    return ((visits <= ends[:, None]) @ by_visit.T).clip(0, 1)


def endpoint_chances(
    idata: xr.DataTree,
    cohort: Cohort,
    name: str,
    confirmed: np.ndarray,
    visits: np.ndarray,
    ends: np.ndarray,
    options: Options,
) -> np.ndarray:
    """As ``case_chances``, for an endpoint that the records show ``confirmed`` at those times."""
    design = design_of(idata)
    case = (snap(confirmed, ends[:, None]) <= ends[:, None]).astype(float)
    ended = np.isin(np.asarray(design.conform(cohort).status), list(design.hazards))
    if (unseen := ~ended & ~np.isfinite(confirmed) & (cohort.exit_time < visits[-1])).any():
        own = cohort.take(np.flatnonzero(unseen))
        own = own.with_outcome(own.exit_time, CENSORED)
        case[:, unseen] = endpoint_risks(idata, own, name, None, visits, ends, options)
    return case
