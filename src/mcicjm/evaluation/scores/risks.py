"""Predictions set beside what happened: the tables that the measures of accuracy read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import CENSORED, Cohort
from mcicjm.design.exams import require_planned_exams
from mcicjm.design.frames import ranks_of
from mcicjm.errors import DataError
from mcicjm.evaluation.scores.later_records import accuracy_of_exams, exam_kinds
from mcicjm.evaluation.scores.scoring import Kind, Request, Weights
from mcicjm.fits import design_of
from mcicjm.prediction.exams import require_hidden
from mcicjm.prediction.landmarks import Sampling, time_scale


def score_risks(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: ArrayLike,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    kind: Kind = "first",
    visits: ArrayLike | None = None,
    weights: Weights = None,
    censoring: str | Sequence[str] | None = None,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each subject's risk as predicted at a landmark, beside whether it became a case.

    Censoring and fallible exams hide who is a case. Exact events get inverse censoring weights.
    With a hidden event, or watches that differ between events, each subject's chance of being a
    case comes from a reference model that is fitted to this cohort, and in which the risk may have
    no effect.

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
        ``"reference"`` uses the reference model for exact events too, which allows for dropout
        that follows the later readings. A fit makes that fit say who is a case, as JMbayes2's
        model-based weights do. It is then taken to be true, which flatters any model like it.
    censoring
        The baseline covariates that censoring, or the timing of exams, may depend on. ``"risk"``
        stands for the predicted risk. A number changes the hazard of censoring proportionally, and
        each label has a curve of its own.
    draws, samples, random_seed
        As for ``predict_risk``.

    Returns
    -------
    pandas.DataFrame
        For ``accuracy``, ``roc``, ``calibration`` and ``decision_curve``: id, event, landmark,
        time, risk and case. ``log_score`` is the predicted log probability (or density) of all
        statuses and exam results between the landmark and the time, and is the same for each event.
        Unless a fit gave the cases there are two more columns. ``censoring_weight`` is 0 for a
        censored subject, whose case is then the share among those followed for longer. ``record``
        points to the subject's follow-up, from which the measures work out the cases anew for any
        subgroup. It survives ``to_pickle``, but not a text file.
    """
    options = draws, samples, random_seed
    request = Request(landmark, times, horizons, kind, visits, weights, censoring, options)
    return request.table([(idata, cohort)]).drop(columns="fold")


def score_exams(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each exam's result beside the chance of a positive one, as predicted just before it.

    The prediction uses the readings up to the exam's time, and the exams before that time, with
    any readings in their columns. With w the chance that the hidden event has happened, it is
    ``sensitivity * w + (1 - specificity) * (1 - w)``. The results are observed, so this check
    needs neither weights nor a reference model.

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
    require_hidden(design, "score_exams")
    fitted = design.conform(cohort)
    require_planned_exams(fitted)
    subject, time = fitted.exam_subject, fitted.exam_time
    if not len(time):
        raise DataError("The cohort has no exams to score.")
    # Each exam gets its own copy of the subject. Those at the same time are left out of it, since
    # they are sorted by result.
    records = fitted.take(subject).until(time).with_outcome(time, CENSORED)
    before = records.keeping(exams=records.exam_time < time[records.exam_subject])
    # What an exam itself measured, such as its positive cores, was not known before it.
    read = {name for response in design.responses.values() for name in response.variables[:1]}
    for name in read.intersection(cohort.names("exams")).difference(cohort.names("measurements")):
        earlier = before.visit_time < time[before.visit_subject]
        values = before._records.visits.others[name].where(earlier)
        before = before.with_column("measurements", name, values)

    accuracy = accuracy_of_exams(design, fitted, sampling.draws)

    from mcicjm.likelihood.forecast import Ill
    from mcicjm.likelihood.importance import sample_subjects

    risk, question = np.empty(len(time)), Ill(len(time))
    for part in sample_subjects(
        design, before, sampling.draws, question, seed=sampling.seed, samples=sampling.samples
    ):
        ill = part.by_draw(part.answers[0])
        sensitivity, specificity = accuracy[part.subjects].swapaxes(0, 1)
        risk[part.subjects] = (sensitivity * ill + (1 - specificity) * (1 - ill)).mean(axis=1)
    keys = {"id": fitted.ids[subject], "exam": ranks_of(np.bincount(subject))[1] + 1}
    keys |= {"exam_time": time / time_scale(design, cohort)}
    keys |= {name: values.to_numpy() for name, values in exam_kinds(design, fitted).items()}
    return pd.DataFrame(keys | {"risk": risk.clip(0, 1), "case": fitted.exam_positive * 1.0})
