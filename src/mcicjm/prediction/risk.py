"""Each event's risk from a landmark on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.errors import ModelError, suggest
from mcicjm.prediction.exams import exam_accuracy
from mcicjm.prediction.landmarks import PAST, Landmarks, Sampling, check_rows
from mcicjm.prediction.steps import Steps

if TYPE_CHECKING:
    from mcicjm.likelihood.forecast import Future
    from mcicjm.likelihood.importance import Samples

type Kind = Literal["first", "observed", "net"]
KINDS = ("first", "observed", "net")


def predict_risk(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    kind: Kind = "first",
    exams: ArrayLike | None = None,
    exam: Mapping[str, Any] | None = None,
    steps: Steps = None,
    prob: float = 0.95,
    draws: int | None = 200,
    samples: int | None = None,
    by_draw: bool = False,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each event's cumulative incidence for subjects still followed at a landmark.

    Only readings, exams and outcomes up to and including the landmark are used. All times are in
    the cohort's own unit; a cohort made from dates also takes dates.

    Parameters
    ----------
    idata
        A fit. It need not have seen these subjects.
    cohort
        Their records. They need no status. If follow-up in the fit starts after time 0, as with
        age, and the model has a hidden event, they need an entry.
    landmark
        One time for all, a column of `subjects`, a dict or Series by id, or an array in the order
        of ``cohort.ids``. By default, the end of each record.
    times, horizons
        When to give the risks: counted from the origin, or else from the landmark.
    kind
        ``"first"``: the chance that the event comes before any other. For the hidden event that
        is its onset, which may precede the landmark. ``"observed"``: the chance that it is the
        first to be seen, under the planned `exams`; the hidden event is seen at a positive result,
        and the others may follow an undetected onset. ``"net"``: the chance if no other event
        could intervene, which takes causal assumptions to interpret.
    exams, exam
        For ``kind="observed"``: the times of the planned exams (``[]`` for none), and their kind
        if accuracy differs by kind, as in ``{"type": "targeted"}``. Those after the landmark
        count, and so does one at the landmark unless the record has an exam then.
    steps
        What a ``step()`` covariate does after the landmark. ``"hold"``: it keeps its value.
        ``"recorded"``: it follows the later values in `measurements`, as a plan; later readings
        and outcomes are still not used. By default it is held, with a warning if the record
        changes it.
    prob
        The probability inside the interval, which reflects doubt about the parameters and about
        the subject's random effects.
    draws
        How many posterior draws to use, or None for all.
    samples
        The least number of samples of the random effects per draw: by default 16, or enough for
        2,048 in all. Subjects who need more get more.
    by_draw
        Whether to give a row per ``draw``, with the random effects integrated out, in place of
        the interval.
    random_seed
        Sets the samples. By default it is fixed, so that a prediction can be repeated.

    Returns
    -------
    pandas.DataFrame
        A row per subject, event and time: id, event, time (and date), risk, lower, upper,
        ``event_free`` (the chance of no event of this kind of risk; not for ``"net"``), kind,
        landmark, state and ``ess``, the effective number of samples over all draws. The state is
        ``"at risk"``, or ``"assumed at risk"`` if the record ends before the landmark. Other rows
        have no risk: their state is the event that came by the landmark, ``"not entered"``, or
        ``"past"`` for a time before the landmark.

    Warns
    -----
    ExtrapolationWarning
        For times past the fitted follow-up, or an entry well before it.
    DataWarning
        If the record changes a ``step()`` covariate after the landmark, and `steps` is not given.

    Examples
    --------
    >>> predict_risk(idata, patients, landmark=2.5, times=[4, 6])  # doctest: +SKIP
    """
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    at = Landmarks.of(idata, cohort, landmark, steps)
    grid, subjects = at.grid(times, horizons), at.followed
    table = RiskTable(at, grid, forecast_order(at.design), sampling, by_draw, kind != "net")
    for piece in sampling.pieces(at.design, grid.shape[1], len(at.design.hazards) + 1):
        question, columns = risk_question(at, grid[:, piece], subjects, kind, exams, exam)
        for part in sampling.run(at, subjects, question):
            table.add(subjects[part.subjects], part, at_times(question, part, columns), piece)
    return table.frame(kind, order=list(at.design.hazards))


def forecast_order(design: Design) -> list[str]:
    """The events as a forecast lists them: the hidden one first."""
    return sorted(design.hazards, key=lambda name: name != design.model.hidden)


def risk_question(
    at: Landmarks, grid: np.ndarray, subjects: np.ndarray, kind: str, exams: Any, exam: Any
) -> tuple[Future, np.ndarray | None]:
    """The forecast of this kind, and which of its steps end at the times, if not all do."""
    design, hidden = at.design, at.design.model.hidden
    if kind not in KINDS:
        raise ModelError(f"There is no kind {kind!r} of risk. {suggest(kind, KINDS)}")
    if not design.hazards:
        raise ModelError("The model has no events. See predict_marker and predict_crossing.")
    needs_exams = kind == "observed" and hidden is not None
    if needs_exams and exams is None:
        raise ModelError(
            f'What is observed of {hidden!r} depends on the exams: give kind="observed" their '
            "times as exams=, or [] for none."
        )
    if not needs_exams and (exams is not None or exam is not None):
        raise ModelError('exams= and exam= apply only to kind="observed", with a HiddenEvent.')

    from mcicjm.likelihood import forecast

    events, ahead = list(design.hazards), at.ahead(grid, subjects)
    if not needs_exams:
        return (forecast.NetRisk if kind == "net" else forecast.FirstEvent)(
            ahead, events, hidden
        ), None
    planned, accuracy = np.zeros((len(at), 0)), None
    if np.size(exams):
        planned, accuracy = at.read("exams", exams), exam_accuracy(design, exam)
    for time in [at.time, *grid.T]:
        planned = snap(planned, time[:, None])
    held = (at.to_come(planned) & (planned <= grid[:, -1:]))[subjects]
    landmark = at.known.exit_time[subjects, None]
    # Exams come first in a tie, so that a result at one of the times counts by then.
    ends = np.c_[np.clip(planned[subjects] * at.scale, landmark, ahead[:, -1:]), ahead]
    order = ends.argsort(axis=1, kind="stable")
    ends, held = (
        np.take_along_axis(values, order, axis=1)
        for values in (ends, np.c_[held, np.zeros(ahead.shape, bool)])
    )
    question = forecast.Observed(ends, events, hidden, exams=held, accuracy=accuracy)
    return question, order.argsort(axis=1)[:, planned.shape[1] :]


def at_times(question: Future, part: Samples, columns: np.ndarray | None) -> np.ndarray:
    """A forecast's answers, shaped (risks, times, subjects, draws, samples)."""
    risks = part.answers.reshape(-1, question.grid.shape[1], *part.weights.shape)
    if columns is None:
        return risks
    return risks[:, columns[part.subjects].T, np.arange(len(part.subjects))]


class RiskTable:
    """Gathers risks by subject, event and time. ``free`` says whether that of no event follows."""

    def __init__(
        self,
        at: Landmarks,
        grid: np.ndarray,
        events: Sequence[str],
        sampling: Sampling,
        by_draw: bool,
        free: bool,
    ) -> None:
        self._at, self._grid, self._events, self._sampling = at, grid, list(events), sampling
        self._by_draw, draws = by_draw, len(sampling.draws) if by_draw else 1
        check_rows(grid.size * len(events) * draws)
        names = ["risk", *["lower", "upper"] * (not by_draw), *["event_free"] * free]
        shape = (len(at), len(events), grid.shape[1], draws)
        self._columns = {name: np.full(shape, np.nan) for name in names}
        self._ess = np.full((len(at), 1, 1, draws), np.nan)

    def add(self, subjects: np.ndarray, part: Samples, risks: np.ndarray, piece: slice) -> None:
        count = len(self._events)
        means = np.minimum(part.by_draw(risks), 1)
        means = means if self._by_draw else means.mean(axis=-1, keepdims=True)
        found = {"risk": means[:count], "event_free": means[count:]}
        if not self._by_draw:
            bounds = part.quantiles(risks[:count], self._sampling.levels)[..., None]
            found |= {"lower": bounds[0], "upper": bounds[1]}
        for name, column in self._columns.items():
            column[subjects, :, piece] = np.moveaxis(found[name], 2, 0)
        self._ess[subjects, 0, 0] = part.ess if self._by_draw else part.ess.sum(axis=1)[:, None]

    def frame(self, kind: str, order: Sequence[str]) -> pd.DataFrame:
        at, shape = self._at, self._columns["risk"].shape
        subject, event, time, draw = np.indices(shape).reshape(4, -1)
        event = np.array([self._events.index(name) for name in order])[event]
        times = self._grid[subject, time]
        past = (times < at.time[subject]) & np.isin(subject, at.followed)
        columns = at.keys(subject, times, event=pd.Index(self._events)[event])
        columns |= {"draw": draw} if self._by_draw else {}
        for name, values in self._columns.items():
            columns[name] = np.where(past, np.nan, values[subject, event, time, draw])
        columns |= {"kind": kind, "landmark": at.time[subject]}
        columns |= {"state": np.where(past, PAST, at.state[subject])}
        return pd.DataFrame(columns | {"ess": self._ess[subject, 0, 0, draw]})
