"""What was recorded of the scored subjects after a landmark, as plain arrays.

A table of scores keeps a pointer to these in each row. So a measure can work out who was a case
among just the rows that it is given, and can allow for the doubt about that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.times import snap
from mcicjm.design import Design
from mcicjm.design.frames import ranks_of
from mcicjm.errors import DataError, ModelError, first_few, suggest
from mcicjm.prediction.exams import exam_accuracy
from mcicjm.results.draws import scalars
from mcicjm.spec import By

#: In ``censoring=``, the name of the predicted risk.
RISK = "risk"
#: The share of its posterior SD by which an uncertain accuracy is moved, to find what it changes.
NUDGE = 0.01
_IMPOSSIBLE = -30.0  # the log chance of a result that a perfect exam never gives


@dataclass(frozen=True)
class Events:
    """The events of a model, and what makes a case.

    Attributes
    ----------
    exact, hidden
        The events whose times are seen, and the one that only exams find.
    changed
        For each exact event, whether onset may change its hazard.
    first
        Whether an exact event counts only if it comes before onset.
    visits
        For a threshold endpoint, which is then the first of ``exact``: when it can be confirmed.
    censoring
        What censoring may depend on: columns of the subjects, or ``RISK``.
    """

    landmark: float
    exact: tuple[str, ...]
    hidden: str | None = None
    changed: tuple[bool, ...] = ()
    first: bool = True
    visits: tuple[float, ...] = ()
    censoring: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class LaterRecords:
    """Each array has a row per subject. Times are in the cohort's unit.

    Attributes
    ----------
    exit, cause
        When follow-up ended, and by which of the exact events, or -1.
    watches
        Up to when each exact event would have been recorded.
    plain_until
        Up to when censoring weights can tell who is a case. Later it takes the reference model.
    exam_time, positive
        The exams after the landmark, padded with infinity and False.
    exam_chances
        Shaped (subjects, exams, 2, versions): the log chance of the result if healthy and if ill.
        Version 0 is at the stated accuracy. Each other is the change if one accuracy is nudged.
    exposure
        Shaped (subjects, 2, versions): the time before the landmark in which an onset could have
        gone unfound, and the cumulative hazard that matches such disease from before entry.
    paths, paths_until
        As ``marker_paths`` gives them, and the end of their grid.
    covariates
        Those that censoring may depend on.
    """

    events: Events
    exit: np.ndarray
    cause: np.ndarray
    watches: np.ndarray
    plain_until: np.ndarray
    exam_time: np.ndarray
    positive: np.ndarray
    exam_chances: np.ndarray
    exposure: np.ndarray
    paths: np.ndarray
    paths_until: np.ndarray
    covariates: np.ndarray

    def __len__(self) -> int:
        return len(self.exit)

    def need_reference(self, time: float) -> bool:
        """Whether censoring weights cannot tell who is a case at this time."""
        return bool((snap(self.plain_until, time) < time).any())

    def last_telling(self, time: float) -> np.ndarray:
        """Exams after a time tell of onsets before it. This is each subject's second such exam, or
        else its only one, or else the time."""
        exams = snap(self.exam_time, time)
        telling = (exams >= time) & np.isfinite(exams)
        return np.where(telling & (telling.cumsum(axis=1) <= 2), exams, time).max(1, initial=time)

    def chance_of_showing(self, event: str, time: float) -> np.ndarray:
        """Had the event come just before this time, the chance that each record would show it."""
        if event != self.events.hidden:
            return 1.0 * (snap(self.watches[:, self.events.exact.index(event)], time) >= time)
        if_ill = np.exp(self.exam_chances[:, :, 1, 0])
        misses = np.where(self.positive, 1 - if_ill, if_ill)
        return 1 - misses.prod(axis=1, where=snap(self.exam_time, time) >= time)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if name != "events"}

    def take(self, rows: np.ndarray) -> LaterRecords:
        return LaterRecords(self.events, **{k: v[rows] for k, v in self._arrays().items()})

    @classmethod
    def join(cls, parts: Sequence[LaterRecords]) -> LaterRecords:
        if len({part.events for part in parts}) > 1:
            raise ModelError(
                "These rows were scored with different events, landmarks or options. Keep the "
                "columns event, landmark and time, and name in by= a column that tells the tables "
                "apart."
            )
        joined = {}
        for name in parts[0]._arrays():
            arrays = [getattr(part, name) for part in parts]
            widest = np.max([array.shape for array in arrays], axis=0)
            fill = np.inf if name == "exam_time" else 0
            whole = np.full((sum(map(len, arrays)), *widest[1:]), fill, arrays[0].dtype)
            for start, array in zip(np.cumsum([0, *map(len, arrays)]), arrays, strict=False):
                whole[start : start + len(array), *map(slice, array.shape[1:])] = array
            joined[name] = whole
        return cls(parts[0].events, **joined)

    def with_paths(self, paths: np.ndarray, until: float) -> LaterRecords:
        return dataclasses.replace(self, paths=paths, paths_until=np.full(len(self), until))


@dataclass(frozen=True, slots=True, repr=False)
class Pointer:
    """An entry of the column ``record``. All are equal, so that tables compare by their numbers.

    ``case`` is what the row was given, which shows if that column has since been overwritten.
    """

    records: LaterRecords = field(compare=False)
    row: int = field(compare=False)
    case: float = field(compare=False)

    def __repr__(self) -> str:
        return "<record>"


def gather(pointers: Sequence[Pointer]) -> LaterRecords:
    """The records that these entries point to, in their order."""
    codes, sources = pd.factorize(np.array([pointer.records for pointer in pointers], object))
    starts = np.cumsum([0, *map(len, sources)])
    rows = starts[codes] + [pointer.row for pointer in pointers]
    return (sources[0] if len(sources) == 1 else LaterRecords.join(list(sources))).take(rows)


def plain_records(
    events: Events, cohort: Cohort, exit: np.ndarray, cause: np.ndarray, watches: np.ndarray
) -> LaterRecords:
    """Records with no exams and no paths."""
    count = len(cohort)
    return LaterRecords(
        events,
        exit,
        cause,
        watches,
        plain_until=np.full(count, np.inf),
        exam_time=np.zeros((count, 0)),
        positive=np.zeros((count, 0), bool),
        exam_chances=np.zeros((count, 0, 2, 1)),
        exposure=np.zeros((count, 2, 1)),
        paths=np.zeros((count, 1, 0, 1)),
        paths_until=np.full(count, np.inf),
        covariates=_covariates(cohort, events.censoring),
    )


def read_records(
    design: Design, cohort: Cohort, scale: float, events: Events, draws: np.ndarray
) -> LaterRecords:
    """The records of a conformed cohort, whose times are ``scale`` times those that were given."""
    exit, status = cohort.exit_time / scale, np.asarray(cohort.status)
    cause = pd.Index(events.exact).get_indexer(status)
    watches = np.array([cohort.watched_until(name) / scale for name in events.exact])
    watches = watches.reshape(-1, len(cohort)).T
    records = plain_records(events, cohort, exit, cause, watches)
    # Weights take censoring to be independent of the event. An end of follow-up at a positive exam
    # or an endpoint is not. Nor is a last visit that came before a death known from a register.
    cut_short = np.isin(status, [*design.model.endpoints, *design.hazards]) & (cause < 0)
    shortest = np.c_[watches, exit].min(axis=1)
    uneven = shortest < watches.max(axis=1, initial=-np.inf)
    plain_until = np.where(cut_short | uneven, shortest, np.inf)
    if events.hidden is None:
        return dataclasses.replace(records, plain_until=plain_until)
    plain_until = np.full(len(cohort), -np.inf) if events.first else plain_until
    exams: dict[str, Any] = _exams(design, cohort, scale, events.landmark, draws)
    return dataclasses.replace(records, plain_until=plain_until, **exams)


def _covariates(cohort: Cohort, names: Sequence[str]) -> np.ndarray:
    columns = [name for name in names if name != RISK]
    values = np.empty((len(cohort), len(columns)), object)
    for k, name in enumerate(columns):
        known = [*cohort.names("subjects"), *cohort.names("measurements")]
        if name not in known:
            raise ModelError(
                f"censoring= names {name!r}, which is no covariate. {suggest(name, [*known, RISK])}"
            )
        table, column = cohort.variable(name)
        if table != "subjects":
            raise ModelError(
                f"censoring= takes baseline covariates, and {name!r} changes between visits. If "
                'subjects leave because of their later readings, use weights="reference".'
            )
        if (gaps := column.isna().to_numpy()).any():
            raise DataError(
                f"censoring= names {name!r}, which is missing for id {first_few(cohort.ids[gaps])}."
                " Name a column with no gaps, such as one in which they have a label of their own."
            )
        values[:, k] = column.to_numpy(object)
    return values


def exam_kinds(design: Design, cohort: Cohort) -> dict[str, pd.Series]:
    """The columns of the exams that their accuracy depends on."""
    event = design.hidden_event
    assert event is not None
    options = (event.sensitivity, event.specificity)
    return {by.column: cohort.column("exams", by.column) for by in options if isinstance(by, By)}


def accuracy_of_exams(design: Design, cohort: Cohort, draws: np.ndarray) -> np.ndarray:
    """Each exam's sensitivity and specificity, shaped (exams, 2, draws)."""
    if not (count := len(cohort.exam_time)):
        return np.ones((0, 2, len(draws)))
    kinds = exam_kinds(design, cohort)
    codes, found = pd.factorize(pd.MultiIndex.from_arrays([*kinds.values(), np.zeros(count)]))
    by_kind = [exam_accuracy(design, dict(zip(kinds, k, strict=False)))(draws) for k in found]
    return np.array(by_kind)[codes]


def _exams(
    design: Design, cohort: Cohort, scale: float, landmark: float, draws: np.ndarray
) -> dict[str, np.ndarray]:
    """The fields of ``LaterRecords`` that concern the hidden event."""
    hidden, position = str(design.model.hidden), design.layout.position
    versions = [draws.mean(axis=0)]
    for term in ("sensitivity", "specificity"):
        for place in (v for k, v in position.items() if k[0] == hidden and k[1].startswith(term)):
            versions.append(versions[0].copy())
            versions[-1][place] -= NUDGE * draws[:, place].std()
    sensitivity, specificity = accuracy_of_exams(design, cohort, np.array(versions)).swapaxes(0, 1)
    positive = np.stack([1 - specificity, sensitivity], axis=1)
    with np.errstate(divide="ignore"):
        chances = np.where(cohort.exam_positive[:, None, None], positive, 1 - positive)
        chances = np.maximum(np.log(chances), _IMPOSSIBLE)
    time = snap(cohort.exam_time / scale, landmark)

    def padded(values: np.ndarray, chosen: np.ndarray, fill: float, more: int = 0) -> np.ndarray:
        subject, rank = ranks_of(np.bincount(cohort.exam_subject[chosen], minlength=len(cohort)))
        shape = len(cohort), rank.max(initial=-1) + 1 + more, *values.shape[1:]
        result = np.full(shape, fill, values.dtype)
        result[subject, rank] = values[chosen]
        return result

    def as_changes(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values[..., :1], values[..., 1:] - values[..., :1]], axis=-1)

    # An onset before the landmark must have given the results of all the exams that followed it.
    past = time <= landmark
    ratios = padded(chances[:, 1] - chances[:, 0], past, 0, more=1)
    escaped = np.exp(np.minimum(ratios[:, ::-1].cumsum(axis=1)[:, ::-1], -_IMPOSSIBLE))
    ends = np.c_[cohort.entry_time / scale, padded(time, past, landmark, more=1)]
    waited = (np.diff(ends).clip(0)[:, :, None] * escaped).sum(axis=1)
    at_entry = -np.log1p(-scalars(design, hidden, "prevalence", versions[0])) * escaped[:, 0]
    return {
        "exam_time": padded(time, ~past, np.inf),
        "positive": padded(cohort.exam_positive, ~past, False),
        "exam_chances": as_changes(padded(chances, ~past, 0)),
        "exposure": as_changes(np.stack([waited, at_entry], axis=1)),
    }
