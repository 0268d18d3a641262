"""What was known of each subject at a landmark, and the times that a prediction is for."""

from __future__ import annotations

import datetime
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.cohort import require_cohort
from mcicjm.data.tables import id_key
from mcicjm.data.times import DAYS_IN, snap
from mcicjm.design import Design
from mcicjm.design.entry import lacks_entry, steps_from_entry
from mcicjm.design.extrapolation import warn_after_follow_up
from mcicjm.design.missing import MOST_COMPLETIONS
from mcicjm.design.ranges import check_time_unit
from mcicjm.errors import DataError, ModelError, first_few
from mcicjm.fits import design_of
from mcicjm.prediction.steps import Steps, look_ahead, warn_of_held
from mcicjm.results.draws import pick_draws
from mcicjm.results.intervals import interval
from mcicjm.spec.seeds import whole_seed

if TYPE_CHECKING:
    from mcicjm.likelihood.importance import Samples
    from mcicjm.likelihood.replicas import Question

AT_RISK, ASSUMED, NOT_ENTERED, PAST = "at risk", "assumed at risk", "not entered", "past"
MOST_ROWS, MOST_ANSWERS = 20_000_000, 2_000_000_000


@dataclass(frozen=True)
class Landmarks:
    """A cohort as it stood at each subject's landmark.

    Times are in the user's unit unless they are said to be the fit's, which is ``scale`` times it.

    Attributes
    ----------
    known
        In the fit's unit and with its statuses. Those with no event are followed to the landmark.
        Under ``steps="recorded"`` it has later visits too, with only the ``step()`` covariates.
    state
        ``AT_RISK``, ``ASSUMED`` if the record ends earlier, ``NOT_ENTERED``, or the event had.
    ignored
        By ``step()`` covariate, when each subject's record changes it after the landmark, in the
        fit's unit. Empty if the user has said whether such values are to be used.
    """

    design: Design
    known: Cohort
    time: np.ndarray
    state: np.ndarray
    unit: str | None
    scale: float
    ignored: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls, idata: xr.DataTree, cohort: Cohort, landmark: Any, steps: Steps = "hold"
    ) -> Landmarks:
        """A public function passes on its ``steps=``. A score says "hold", which never warns."""
        design = design_of(idata)
        require_cohort(cohort)
        check_time_unit(design, cohort)  # on whole records: a landmark may cut off the evidence
        scale, end = time_scale(design, cohort), cohort.exit_time
        start, unstated = design.clock.start / scale, lacks_entry(design, cohort)
        if unstated:  # a record with nothing in it stands at the fit's start, not at 0
            has_visits = np.bincount(cohort.visit_subject, minlength=len(cohort)) > 0
            end = np.where((end > 0) | has_visits, end, start)
        time = end if landmark is None else _read_landmarks(cohort, landmark)
        time = snap(snap(time, end), cohort.entry_time)
        hidden, event = design.model.hidden, design.hidden_event
        known = cohort.until(time).assume_watched()
        if event is not None and event.after_positive != "continue" and known.exam_positive.any():
            known = known.stop_at_first_positive(str(hidden))
        if unstated:  # one that ends before the start need not enter before it
            reached = np.minimum(time, start) * (known.status is None or known.status == CENSORED)
            known = known.with_outcome(np.maximum(known.exit_time, reached), known.status)
        known = design.conform(known)
        status = np.full(len(known), CENSORED, object) if known.status is None else known.status
        if event is not None and event.after_positive == "continue":
            status = np.where(status == hidden, CENSORED, status)
        free = status == CENSORED
        watches = [cohort.watched_until(name) for name in design.hazards if name != hidden]
        watched = np.min([cohort.exit_time, *watches], axis=0)
        unwatched = (watched < cohort.exit_time) & (snap(time, watched) > watched)
        state = np.where(free, np.where((time > end) | unwatched, ASSUMED, AT_RISK), status)
        state = np.where(time < cohort.entry_time, NOT_ENTERED, state).astype(object)
        exit = np.where(
            state == ASSUMED, np.maximum(time * scale, known.exit_time), known.exit_time
        )
        known, ignored = look_ahead(design, known.with_outcome(exit, status), cohort, free, steps)
        return cls(design, known, time, state, cohort.unit, scale, ignored)

    def __len__(self) -> int:
        return len(self.time)

    @property
    def followed(self) -> np.ndarray:
        """The positions of the subjects who are scored."""
        return np.flatnonzero((self.state == AT_RISK) | (self.state == ASSUMED))

    @property
    def answerable(self) -> np.ndarray:
        """All positions, but for subjects yet to enter if ``step()`` needs their value at entry."""
        return np.flatnonzero((self.state != NOT_ENTERED) | (not steps_from_entry(self.design)))

    def read(self, option: str, values: Any) -> np.ndarray:
        """Times or dates that hold for everyone, as rising times shaped (subjects, times)."""
        times = _as_times(self.known, self.unit, option, values, shared=True)
        return np.unique(np.broadcast_to(times, (len(self), times.shape[-1])), axis=1)

    def grid(self, times: Any, horizons: Any, past: bool = False) -> np.ndarray:
        """The times asked for, shaped (subjects, times). With ``past``, all may be earlier."""
        if (times is None) == (horizons is None):
            raise ModelError(
                "Give either times=, counted from the origin, or horizons=, counted from the "
                "landmark, as in times=[4, 6]."
            )
        if times is None:
            ahead = np.unique(_as_numbers("horizons", horizons))
            check_rows(len(self) * len(ahead))
            grid = self.time[:, None] + ahead
        else:
            grid = snap(self.read("times", times), self.time[:, None])
        if not past and (grid < self.time[:, None]).all():
            raise ModelError(
                "Every time is before the landmark. times= count from the origin: to count from "
                "the landmark, use horizons=."
            )
        return grid

    def ahead(self, grid: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """These subjects' times in the fit's unit, none before their landmark."""
        ahead = np.maximum(grid[subjects] * self.scale, self.known.exit_time[subjects, None])
        warn_after_follow_up(self.design, ahead)
        self.warn_of_steps(self.ignored, ahead, subjects)
        return ahead

    def warn_of_steps(self, names: Iterable[str], times: np.ndarray, subjects: np.ndarray) -> None:
        """Warn if these covariates are held although recorded to change by the fit's ``times``."""
        for name in filter(self.ignored.__contains__, names):
            changes = (self.ignored[name][subjects, None] <= times).any(axis=1)
            if changes.any():
                warn_of_held(name, self.known.ids[subjects[changes]])

    def to_come(self, exams: np.ndarray) -> np.ndarray:
        """Which exams, planned for times shaped (subjects, exams), are still to be held.

        One that is due at the landmark is, unless the record already has an exam then.
        """
        known, due = self.known, np.ones((len(self), 1), bool)
        end = known.exit_time[known.exam_subject]
        due[known.exam_subject[snap(known.exam_time, end) == end]] = False
        return (exams > self.time[:, None]) | (due & (exams == self.time[:, None]))

    def dates(self, times: np.ndarray, subjects: np.ndarray) -> np.ndarray | None:
        """The nearest days to these subjects' times, if the cohort came from dates."""
        if self.known.origin is None:
            return None
        days = times * DAYS_IN[str(self.unit)]
        days = days if _keeps_time_of_day(self.known, self.unit) else np.round(days)
        return self.known.origin[subjects] + np.round(days * 86_400).astype("timedelta64[s]")

    def keys(self, subjects: np.ndarray, times: np.ndarray, **more: Any) -> dict[str, Any]:
        """The leading columns of a table whose rows have these subjects and times."""
        keys = {"id": self.known.ids[subjects], **more, "time": times}
        dates = self.dates(times, subjects)
        return keys if dates is None else keys | {"date": dates}


@dataclass(frozen=True)
class Sampling:
    """The options that all predictions share, checked."""

    draws: np.ndarray
    levels: list[float]
    samples: int | None
    seed: int

    @classmethod
    def of(
        cls,
        idata: xr.DataTree,
        draws: int | None,
        samples: Any,
        random_seed: Any,
        prob: float = 0.95,
    ) -> Sampling:
        levels = [float(level) for level in interval(np.array([0.0, 1.0]), prob).values()]
        if samples is not None and not (isinstance(samples, Integral) and int(samples) >= 1):
            raise ModelError(f"samples must be a whole number, 1 or more, not {samples!r}.")
        seed = whole_seed(random_seed)
        return cls(
            pick_draws(idata, draws), levels, None if samples is None else int(samples), seed
        )

    def pieces(self, design: Design, times: int, answers: int) -> list[slice]:
        """A grid of times in pieces that fit in memory, with so many answers at each time."""
        from mcicjm.likelihood.importance import ANSWERS, least_samples

        levels = [len(item.levels) for item in design.incomplete if not item.per_visit]
        completions = min(math.prod(filter(None, levels)), MOST_COMPLETIONS)
        each = (
            answers * completions * len(self.draws) * least_samples(len(self.draws), self.samples)
        )
        if each * times > MOST_ANSWERS:
            raise ModelError(
                f"One subject's samples would come to {each * times * 8 / 1e9:.0f} GB, and at most "
                f"{MOST_ANSWERS * 8 / 1e9:.0f} are worked through. Ask for fewer times, or lower "
                "draws= or samples=."
            )
        size = max(ANSWERS // each, 8)
        return [slice(first, first + size) for first in range(0, times, size)]

    def run(
        self, at: Landmarks, subjects: np.ndarray, question: Question, stagger: bool = False
    ) -> Iterator[Samples]:
        """The random-effect step. Its ``subjects`` are positions among those given here."""
        from mcicjm.likelihood.importance import sample_subjects

        cohort = at.known.take(subjects)
        options: dict[str, Any] = {"seed": self.seed, "samples": self.samples, "stagger": stagger}
        return sample_subjects(at.design, cohort, self.draws, question, **options)


def time_scale(design: Design, cohort: Cohort) -> float:
    """What turns the cohort's times into the fit's."""
    return DAYS_IN[cohort.unit] / DAYS_IN[design.unit] if cohort.unit and design.unit else 1.0


def check_rows(rows: int) -> None:
    if rows > MOST_ROWS:
        raise ModelError(
            f"The result would have {rows:,} rows and take about {rows * 1e-7:.0f} GB. "
            "Ask for fewer subjects, times or draws."
        )


def _keeps_time_of_day(cohort: Cohort, unit: str | None) -> bool:
    origin = np.asarray(cohort.origin)
    return unit == "hours" or bool((origin != origin.astype("datetime64[D]")).any())


def _as_numbers(option: str, values: Any) -> np.ndarray:
    try:
        array = np.atleast_1d(np.asarray(values))
        numbers = array.astype(float) if array.dtype.kind in "iufO" else np.array([np.nan])
    except (TypeError, ValueError):
        numbers = np.array([np.nan])
    if numbers.ndim != 1 or not len(numbers) or not (np.isfinite(numbers) & (numbers >= 0)).all():
        raise ModelError(
            f"{option} must be one or more finite numbers, none below 0. A cohort made from dates "
            "also takes dates, as pd.to_datetime gives them."
        )
    return numbers


def _as_times(cohort: Cohort, unit: str | None, option: str, values: Any, shared: bool) -> Any:
    """Numbers as they are, and dates as each subject's time. ``shared`` dates are everyone's."""
    listed = list(values) if pd.api.types.is_list_like(values) else [values]
    check_rows(len(listed) * len(cohort) * shared)
    if not listed or not all(isinstance(v, datetime.date | np.datetime64) for v in listed):
        return _as_numbers(option, listed)
    if cohort.origin is None:
        raise DataError(f"{option} can be dates only for a cohort made by Cohort.from_dates.")
    moments = pd.DatetimeIndex(listed)
    if _keeps_time_of_day(cohort, unit):
        days = (moments.tz_convert(None) if moments.tz else moments).to_numpy()
    else:
        days = moments.tz_localize(None).normalize().to_numpy()
    origin = cohort.origin[:, None] if shared else cohort.origin
    if pd.isna(days).any() or not (shared or len(days) in (1, len(cohort))):
        raise DataError(f"{option} must have one date, or one for each subject, and no gaps.")
    return (days - origin) / np.timedelta64(1, "D") / DAYS_IN[str(unit)]


def _read_landmarks(cohort: Cohort, landmark: Any) -> np.ndarray:
    if isinstance(landmark, str):
        if landmark not in cohort.subjects:
            raise DataError(
                f"landmark names {landmark!r}, which is no column of subjects. Give a number, a "
                "column, or a date as pd.to_datetime gives it."
            )
        landmark = cohort.subjects[landmark].tolist()
    if isinstance(landmark, Mapping | pd.Series):
        by_id = {id_key(id): value for id, value in landmark.items()}
        if absent := [id for id in cohort.ids if id_key(id) not in by_id]:
            raise DataError(
                f"landmark has no entry for id {first_few(absent)}. A dict or Series is read by "
                "id; a list or an array follows the order of cohort.ids."
            )
        landmark = [by_id[id_key(id)] for id in cohort.ids]
    time = _as_times(cohort, cohort.unit, "landmark", landmark, shared=False)
    if len(time) not in (1, len(cohort)):
        raise DataError(
            f"landmark must be one time, or one for each subject ({len(cohort)} here). The times "
            "to predict for go in times=."
        )
    if (early := np.broadcast_to(time < 0, len(cohort))).any():
        raise DataError(
            f"The landmark is before the origin of id {first_few(cohort.ids[early])}. Leave out "
            "the subjects who came later, with cohort.select."
        )
    return np.full(len(cohort), time)
