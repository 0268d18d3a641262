"""Predictions set beside what happened: the tables that the measures of accuracy read."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.endpoints import replay
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.design.frames import ranks_of
from mcicjm.errors import DataError, ModelError, first_few, suggest
from mcicjm.evaluation.scores.marginal import integrate, require_outcomes
from mcicjm.fits import design_of
from mcicjm.prediction import predict_crossing
from mcicjm.prediction.exams import exam_accuracy, require_hidden
from mcicjm.prediction.landmarks import ASSUMED, AT_RISK, Landmarks, Sampling, time_scale
from mcicjm.prediction.risk import at_times, risk_question
from mcicjm.spec import By

type Kind = Literal["first", "overall"]
KINDS = ("first", "overall")
NOBODY = (
    "No subject is still followed, and free of events, after the landmark. Choose an earlier one."
)


def score_risks(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: ArrayLike,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    kind: Kind = "first",
    visits: ArrayLike | None = None,
    weights: xr.DataTree | None = None,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each subject's risk as predicted at a landmark, and the chance that it became a case.

    Censoring and fallible exams hide who is a case. So that chance is computed from the subject's
    whole record, under the model. It is 0 or 1 wherever the record settles the matter, which it
    does not after the end of an event's watch.

    Parameters
    ----------
    idata
        The fit whose predictions are judged.
    cohort
        Whole records, best of subjects that the fit has not seen. Those are scored who are
        followed past the landmark and had no event by then (for ``"first"``, no positive exam).
    landmark
        One or more times, each the same for all subjects.
    times, horizons
        When cases are counted: from the origin, or else from the landmark. Each time is paired
        with every landmark before it.
    kind
        ``"first"``: a case has the event before any other, as in ``predict_risk``. For the hidden
        event that is its onset, even an undetected one before the landmark. ``"overall"`` scores
        only the exact events, whether or not the hidden one came before.
    visits
        The planned times of readings. If given, the model's threshold endpoints are scored too.
    weights
        The fit that gives the chances of being a case; by default `idata`, which that flatters.
        To compare models, give them all the same one.
    draws, samples, random_seed
        As for ``predict_risk``.

    Returns
    -------
    pandas.DataFrame
        For ``accuracy``, ``roc`` and ``calibration``: id, event, landmark, time, risk and case.
        ``log_score`` is the predicted log probability (or density) of all statuses and exam results
        between the landmark and the time. It is the same for each event, and needs no weights.
    """
    table = risks_table(
        idata,
        cohort,
        landmark,
        times,
        horizons,
        kind,
        visits,
        weights,
        (draws, samples, random_seed),
    )
    if table.empty:
        raise DataError(NOBODY)
    return table


def risks_table(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any,
    times: Any,
    horizons: Any,
    kind: str,
    visits: Any,
    weights: xr.DataTree | None,
    options: tuple[Any, Any, Any],
    skip_empty: bool = False,
) -> pd.DataFrame:
    """As ``score_risks``. ``skip_empty`` passes over landmarks at which nobody is at risk."""
    design, weights = design_of(idata), idata if weights is None else weights
    require_outcomes(design, cohort)
    _check_events(idata, weights, kind, visits)
    landmarks = np.atleast_1d(np.asarray(landmark))
    if landmarks.dtype.kind not in "iuf" or landmarks.ndim > 1 or not len(landmarks):
        raise ModelError("landmark must be one or more times, as in landmark=[1, 2.5].")
    tables = [pd.DataFrame()]
    for start in np.unique(landmarks).astype(float):
        at = Landmarks.of(idata, cohort, start)
        ends = at.grid(times, horizons, past=True)
        if np.ptp(ends, axis=0).any() or not len(ends := ends[0, ends[0] > start]):
            raise ModelError(
                f"Give times after the landmark {start:g}, as numbers. times= count from the "
                "origin, and horizons= from the landmark."
            )
        # To leave out those whose last visit was before the landmark would drop early deaths.
        chosen = np.isin(at.state, [AT_RISK, ASSUMED]) & (snap(cohort.exit_time, at.time) > start)
        if kind == "first" and design.model.hidden:
            chosen[at.known.exam_subject[at.known.exam_positive]] = False
        if not chosen.any():
            if skip_empty:
                continue
            raise DataError(NOBODY.replace("landmark", f"landmark {start:g}"))
        own, found = cohort.take(np.flatnonzero(chosen)).assume_watched(start), {}
        log_score = np.full((len(ends), len(own)), np.nan)
        if design.hazards:
            risks, log_score = _predict(idata, own, start, ends, kind, options)
            cases = _case_chances(weights, own, ends, kind, options)
            found = {name: (risks[name], cases[name]) for name in design.hazards if name in risks}
        for name in design.model.endpoints if visits is not None else ():
            found[name] = _endpoint((idata, weights), own, name, start, ends, visits, options)
        for name, (risk, case) in found.items():
            keys = {"id": np.tile(own.ids, len(ends)), "event": name, "landmark": start}
            values = {"risk": risk, "case": case, "log_score": log_score}
            rows = {"time": ends.repeat(len(own))} | {k: v.ravel() for k, v in values.items()}
            tables.append(pd.DataFrame(keys | rows).dropna(subset="risk"))
    return pd.concat(tables[1:] or tables, ignore_index=True)


def _check_events(idata: xr.DataTree, weights: xr.DataTree, kind: str, visits: Any) -> None:
    model, other = design_of(idata).model, design_of(weights).model
    if kind not in KINDS:
        raise ModelError(f"There is no kind {kind!r} of case. {suggest(kind, KINDS)}")
    if visits is not None and not model.endpoints:
        raise ModelError("visits= applies only to a model with endpoints=.")
    if visits is not None and model.hidden:
        raise ModelError("Endpoints are scored only in models with no HiddenEvent: drop visits=.")
    if visits is None and not model.events.keys() - {model.hidden if kind == "overall" else None}:
        raise ModelError(
            "The model has no events of this kind to score. For a threshold endpoint, give the "
            "planned times of readings as visits=."
        )
    same = model.events.keys() == other.events.keys() and model.hidden == other.hidden
    if not same or (visits is not None and model.endpoints != other.endpoints):
        raise ModelError(
            f"weights= must be a fit with the same events ({first_few(model.events)}) and "
            "endpoints, and the same one hidden."
        )


def _forecast(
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


def _predict(
    idata: xr.DataTree, cohort: Cohort, start: float, ends: np.ndarray, kind: str, options: Any
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The risks from the landmark, and the log scores of the records that followed."""
    at, sampling = Landmarks.of(idata, cohort, start), Sampling.of(idata, *options)
    risks, before = _forecast(at, ends, np.arange(len(at)), kind, sampling)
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
    return risks, np.array(scores)


def _case_chances(
    idata: xr.DataTree, cohort: Cohort, ends: np.ndarray, kind: str, options: Any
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
    for name, risk in _forecast(at, ends, subjects, kind, sampling)[0].items():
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


def _endpoint(
    fits: tuple[xr.DataTree, xr.DataTree],
    cohort: Cohort,
    name: str,
    start: float,
    ends: np.ndarray,
    visits: Any,
    options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The risks and the chances of confirmation by each time. Those who met the rule get NaN."""
    design = design_of(fits[0])
    known, scale = design.conform(cohort), time_scale(design, cohort)
    confirmed = replay(known, design.model.endpoints[name]).confirmed / scale
    planned = Landmarks.of(fits[0], cohort, start).read("visits", visits)[0]
    planned = snap(planned, ends[abs(planned[:, None] - ends).argmin(axis=1)])
    if not len(planned := planned[(planned > start) & (planned <= ends[-1])]):
        raise ModelError(f"visits= has no time between the landmark {start:g} and {ends[-1]:g}.")
    needed = np.fmin(np.minimum(cohort.exit_time, planned[-1]), confirmed)
    if (lost := snap(cohort.watched_until(name), needed) < needed).any():
        raise DataError(
            f"The endpoint {name!r} cannot be scored: id {first_few(cohort.ids[lost])} is followed "
            "by a register after its last visit, and may have met the rule unseen. Leave out "
            "visits= to score the events alone."
        )
    named = dict(zip(["draws", "samples", "random_seed"], options, strict=True))

    def risks(fit: xr.DataTree, own: Cohort, landmark: float | None) -> np.ndarray:
        table = predict_crossing(fit, own, landmark, planned, rule=name, steps="hold", **named)
        chance = table["chance"]
        return (planned <= ends[:, None]) @ chance.fillna(0).to_numpy().reshape(len(own), -1).T

    case = (snap(confirmed, ends[:, None]) <= ends[:, None]).astype(float)
    ended = np.isin(np.asarray(known.status), list(design.hazards))
    if (unseen := ~ended & ~np.isfinite(confirmed) & (cohort.exit_time < planned[-1])).any():
        own = cohort.take(np.flatnonzero(unseen))
        case[:, unseen] = risks(fits[1], own.with_outcome(own.exit_time, CENSORED), None)
    met = snap(confirmed, np.array(start)) <= start
    return np.where(met, np.nan, risks(fits[0], cohort, start).clip(0, 1)), case.clip(0, 1)


def score_exams(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each exam's result beside the chance of a positive one, as predicted just before it.

    The prediction uses the readings up to the exam's time, and the exams before that time. With w
    the chance that the hidden event has happened, it is
    ``sensitivity * w + (1 - specificity) * (1 - w)``. The results are observed, so unlike
    ``score_risks`` this check does not trust the model.

    Parameters
    ----------
    idata, cohort, draws, samples, random_seed
        As for ``score_risks``.

    Returns
    -------
    pandas.DataFrame
        For ``calibration``, ``accuracy`` and ``roc``: id; exam, which counts each subject's from 1;
        exam_time; any columns that give the kind of exam; risk; and case, 1 if positive.
    """
    design, sampling = design_of(idata), Sampling.of(idata, draws, samples, random_seed)
    event, fitted = require_hidden(design, "score_exams"), design.conform(cohort)
    subject, time = fitted.exam_subject, fitted.exam_time
    if not len(time):
        raise DataError("The cohort has no exams to score.")
    # Each exam gets its own copy of the subject. Those at the same time are left out of it, since
    # they are sorted by result.
    records = fitted.take(subject).until(time).with_outcome(time, CENSORED)
    before = records.keeping(exams=records.exam_time < time[records.exam_subject])

    options = (event.sensitivity, event.specificity)
    kinds = {by.column: fitted.column("exams", by.column) for by in options if isinstance(by, By)}
    codes, found = pd.factorize(pd.MultiIndex.from_arrays([*kinds.values(), np.zeros(len(time))]))
    accuracy = np.array(
        [exam_accuracy(design, dict(zip(kinds, k, strict=False)))(sampling.draws) for k in found]
    )

    from mcicjm.likelihood.forecast import Ill
    from mcicjm.likelihood.importance import sample_subjects

    risk, question = np.empty(len(time)), Ill(len(time))
    for part in sample_subjects(
        design, before, sampling.draws, question, seed=sampling.seed, samples=sampling.samples
    ):
        ill = part.by_draw(part.answers[0])
        sensitivity, specificity = accuracy[codes[part.subjects]].swapaxes(0, 1)
        risk[part.subjects] = (sensitivity * ill + (1 - specificity) * (1 - ill)).mean(axis=1)
    keys = {"id": fitted.ids[subject], "exam": ranks_of(np.bincount(subject))[1] + 1}
    keys |= {"exam_time": time / time_scale(design, cohort)}
    keys |= {name: values.to_numpy() for name, values in kinds.items()}
    return pd.DataFrame(keys | {"risk": risk.clip(0, 1), "case": fitted.exam_positive * 1.0})
