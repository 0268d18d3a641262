"""Builds a table of scores, from one fit and its cohort or from those of several folds."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.data.endpoints import replay
from mcicjm.data.rearranging import until_a_pause
from mcicjm.data.times import snap
from mcicjm.design.exams import require_planned_exams
from mcicjm.errors import DataError, ModelError, first_few, suggest
from mcicjm.evaluation.scores import model_chances
from mcicjm.evaluation.scores.judging import WEIGHT, judge
from mcicjm.evaluation.scores.later_records import (
    Events,
    LaterRecords,
    Pointer,
    plain_records,
    read_records,
)
from mcicjm.evaluation.scores.marginal import require_outcomes
from mcicjm.fits import design_of
from mcicjm.prediction.landmarks import ASSUMED, AT_RISK, Landmarks, Sampling, time_scale

type Kind = Literal["first", "overall"]
type Weights = xr.DataTree | Literal["reference"] | None
KINDS = ("first", "overall")


class _Fold(NamedTuple):
    """A fit, and the subjects that it scores at one landmark."""

    number: int
    idata: xr.DataTree
    cohort: Cohort


class _Predicted(NamedTuple):
    """One event in one fold. The arrays are shaped (times, subjects)."""

    risk: np.ndarray
    log_score: np.ndarray
    records: LaterRecords
    case: np.ndarray | None


@dataclass(frozen=True)
class Request:
    """The arguments of ``score_risks``.

    With ``shares``, the table has no cases and no log scores. It has instead the risks at these
    shares of the way from the landmark to the time, in columns named by ``share_columns``.
    ``groups`` has, by id, the number of the group in which each subject will be judged.
    """

    landmark: Any
    times: Any
    horizons: Any
    kind: str
    visits: Any
    weights: Weights
    censoring: str | Sequence[str] | None
    options: model_chances.Options
    shares: tuple[float, ...] = ()
    groups: pd.Series | None = None

    @property
    def share_columns(self) -> list[str]:
        return [f"risk at {share:.3f}" for share in self.shares]

    def table(self, parts: Sequence[tuple[xr.DataTree, Cohort]]) -> pd.DataFrame:
        """The pooled scores of these fits on these cohorts, with the column ``fold``."""
        for idata, cohort in parts:
            require_outcomes(design_of(idata), cohort)
            self._check(idata)
        landmarks = np.atleast_1d(np.asarray(self.landmark))
        if landmarks.dtype.kind not in "iuf" or landmarks.ndim > 1 or not len(landmarks):
            raise ModelError("landmark must be one or more times, as in landmark=[1, 2.5].")
        tables = []
        for start in np.unique(landmarks).astype(float):
            tables += self._from(start, *self._at_risk(parts, start))
        if not tables:
            raise DataError("Every subject had met the endpoint. Choose an earlier landmark.")
        return pd.concat(tables).sort_values("fold", kind="stable", ignore_index=True)

    def _check(self, idata: xr.DataTree) -> None:
        model, kind, visits = design_of(idata).model, self.kind, self.visits
        if kind not in KINDS:
            raise ModelError(f"There is no kind {kind!r} of case. {suggest(kind, KINDS)}")
        if visits is not None and not model.endpoints:
            raise ModelError("visits= applies only to a model with endpoints=.")
        if visits is not None and model.hidden:
            raise ModelError(
                "Endpoints are scored only in models with no HiddenEvent: drop visits=."
            )
        unscored = {model.hidden if kind == "overall" else None}
        if visits is None and not model.events.keys() - unscored:
            raise ModelError(
                "The model has no events of this kind to score. For a threshold endpoint, give the "
                "planned times of readings as visits=."
            )
        if isinstance(self.weights, xr.DataTree):
            other = design_of(self.weights).model
            same = model.events.keys() == other.events.keys() and model.hidden == other.hidden
            if not same or (visits is not None and model.endpoints != other.endpoints):
                raise ModelError(
                    f"weights= must be a fit with the same events ({first_few(model.events)}) and "
                    "endpoints, and the same one hidden."
                )
            if self._censoring():
                raise ModelError("censoring= does not apply when a fit gives the cases: drop one.")
        elif self.weights is not None and str(self.weights) != "reference":
            raise ModelError('weights must be None, "reference" or a fit.')

    def _censoring(self) -> tuple[str, ...]:
        given: Any = () if self.censoring is None else self.censoring
        names = tuple(given) if pd.api.types.is_list_like(given) else (given,)
        if not all(isinstance(name, str) for name in names):
            raise ModelError('censoring must name covariates, as in censoring=["age", "risk"].')
        return tuple(dict.fromkeys(names))

    def _at_risk(
        self, parts: Sequence[tuple[xr.DataTree, Cohort]], start: float
    ) -> tuple[list[_Fold], np.ndarray]:
        """Who is scored from a landmark, and at which times."""
        folds = []
        for number, (idata, whole) in enumerate(parts):
            cohort = until_a_pause(whole, start)
            at = Landmarks.of(idata, cohort, start)
            if at.design.model.hidden and (cohort.entry_time < start).any():
                require_planned_exams(cohort)
            ends = at.grid(self.times, self.horizons, past=True)
            if np.ptp(ends, axis=0).any() or not len(ends := ends[0, ends[0] > start]):
                raise ModelError(
                    f"Give times after the landmark {start:g}, as numbers. times= count from the "
                    "origin, and horizons= from the landmark."
                )
            # To leave out those whose last visit was before the landmark would drop early deaths.
            chosen = np.isin(at.state, [AT_RISK, ASSUMED])
            chosen &= snap(cohort.exit_time, at.time) > start
            if self.kind == "first" and at.design.model.hidden:
                chosen[at.known.exam_subject[at.known.exam_positive]] = False
            if chosen.any():
                own = cohort.take(np.flatnonzero(chosen)).assume_watched(start)
                folds.append(_Fold(number, idata, own))
        if not folds:
            raise DataError(
                f"No subject is still followed, and free of events, after the landmark {start:g}. "
                "Choose an earlier one."
            )
        return folds, ends

    def _from(self, start: float, folds: list[_Fold], ends: np.ndarray) -> list[pd.DataFrame]:
        """The rows of one landmark, by event and time."""
        between = start + np.outer(ends - start, self.shares)
        grid, model = np.union1d(ends, between), design_of(folds[0].idata).model
        found: list[dict[str, _Predicted]] = [{} for _ in folds]
        if model.events:
            records = self._records(folds, start, ends[-1])
            found = [self._events(*pair, grid) for pair in zip(folds, records, strict=True)]
        for name in model.endpoints if self.visits is not None else ():
            for fold, own in zip(folds, found, strict=True):
                own[name] = self._endpoint(fold, name, start, grid)
        ids = np.concatenate([fold.cohort.ids for fold in folds])
        numbers = np.concatenate([np.full(len(fold.cohort), fold.number) for fold in folds])
        tables = []
        for name in found[0]:
            risks, log_scores, parts, chances = zip(*(own[name] for own in found), strict=True)
            risk, log_score = np.hstack(risks), np.hstack(log_scores)
            if not len(rows := np.flatnonzero(~np.isnan(risk[0]))):
                continue
            pooled = LaterRecords.join(parts).take(rows)
            for k, earlier in zip(grid.searchsorted(ends), grid.searchsorted(between), strict=True):
                columns = {"id": ids[rows], "event": name, "landmark": start, "time": grid[k]}
                columns["risk"] = risk[k, rows]
                if self.shares:
                    columns |= dict(zip(self.share_columns, risk[earlier][:, rows], strict=True))
                    columns["case"] = np.full(len(rows), np.nan)
                elif chances[0] is not None:
                    columns |= {
                        "case": np.hstack(chances)[k, rows],
                        "log_score": log_score[k, rows],
                    }
                else:
                    (cases,) = judge(pooled, name, risk[None, k, rows], grid[k : k + 1])
                    columns |= {"case": cases.case, "log_score": log_score[k, rows]}
                    columns[WEIGHT] = cases.weight
                if chances[0] is None:
                    columns["record"] = [Pointer(pooled, *x) for x in enumerate(columns["case"])]
                tables.append(pd.DataFrame(columns | {"fold": numbers[rows]}))
        return tables

    def _records(self, folds: list[_Fold], start: float, last: float) -> list[LaterRecords]:
        """Each fold's records. All get their paths if any needs the reference model."""
        records, inputs = [], []
        for fold in folds:
            design = design_of(fold.idata)
            sampling = Sampling.of(fold.idata, None, *self.options[1:])
            fitted, scale = design.conform(fold.cohort), time_scale(design, fold.cohort)
            exact = tuple(name for name in design.hazards if name != design.model.hidden)
            changed = tuple(design.hazards[name].has_onset for name in exact)
            first = self.kind == "first"
            events = Events(
                start, exact, design.model.hidden, changed, first, (), self._censoring()
            )
            own = read_records(design, fitted, scale, events, sampling.draws)
            if isinstance(self.weights, str):
                own = dataclasses.replace(own, plain_until=np.full(len(own), -np.inf))
            records.append(own)
            inputs.append((design, fitted, scale, sampling))
        plain = not any(own.need_reference(last) for own in records)
        if plain or isinstance(self.weights, xr.DataTree):
            return records

        from mcicjm.evaluation.scores.marker_paths import marker_paths

        # The reference model looks no further than the exams that tell of the last time.
        reach = max(2 * last - start, *(own.last_telling(last).max() for own in records))
        until = np.clip(max(own.exit.max() for own in records), last, reach)
        found = []
        for own, (design, fitted, scale, sampling) in zip(records, inputs, strict=True):
            groups = np.zeros(len(fitted), int)
            if self.groups is not None:
                groups = self.groups.loc[fitted.ids].to_numpy()
            paths = marker_paths(design, fitted, start * scale, until * scale, sampling, groups)
            found.append(own.with_paths(paths, until))
        return found

    def _events(
        self, fold: _Fold, records: LaterRecords, ends: np.ndarray
    ) -> dict[str, _Predicted]:
        at = Landmarks.of(fold.idata, fold.cohort, records.events.landmark)
        sampling = Sampling.of(fold.idata, *self.options)
        risks, before = model_chances.forecast(at, ends, np.arange(len(at)), self.kind, sampling)
        log_score, cases = np.full((len(ends), len(at)), np.nan), {}
        if not self.shares:
            log_score = model_chances.log_scores(at, fold.cohort, ends, before, sampling)
        if isinstance(fit := self.weights, xr.DataTree):
            cases = model_chances.case_chances(fit, fold.cohort, ends, self.kind, self.options)
        return {
            name: _Predicted(risks[name], log_score, records, cases.get(name))
            for name in at.design.hazards
            if name in risks
        }

    def _endpoint(self, fold: _Fold, name: str, start: float, ends: np.ndarray) -> _Predicted:
        """A threshold endpoint. Those who had met its rule by the landmark get NaN as a risk."""
        _, idata, cohort = fold
        design = design_of(idata)
        known, scale = design.conform(cohort), time_scale(design, cohort)
        confirmed = replay(known, design.model.endpoints[name]).confirmed / scale
        planned = Landmarks.of(idata, cohort, start).read("visits", self.visits)[0]
        planned = snap(planned, ends[abs(planned[:, None] - ends).argmin(axis=1)])
        if not len(planned := planned[(planned > start) & (planned <= ends[-1])]):
            raise ModelError(
                f"visits= has no time between the landmark {start:g} and {ends[-1]:g}."
            )
        needed = np.fmin(np.minimum(cohort.exit_time, planned[-1]), confirmed)
        if (lost := snap(cohort.watched_until(name), needed) < needed).any():
            raise DataError(
                f"The endpoint {name!r} cannot be scored: id {first_few(cohort.ids[lost])} is "
                "followed by a register after its last visit, and may have met the rule unseen. "
                "Leave out visits= to score the events alone."
            )
        risk = model_chances.endpoint_risks(idata, cohort, name, start, planned, ends, self.options)
        risk[:, snap(confirmed, np.array(start)) <= start] = np.nan
        exact, met, case = (name, *design.hazards), np.isfinite(confirmed), None
        events = Events(start, exact, visits=tuple(planned), censoring=self._censoring())
        exit = np.where(met, confirmed, cohort.exit_time)
        cause = np.where(met, 0, pd.Index(exact).get_indexer(np.asarray(known.status)))
        records = plain_records(events, cohort, exit, cause, np.zeros((len(cohort), 0)))
        if isinstance(fit := self.weights, xr.DataTree):
            asked = name, confirmed, planned, ends, self.options
            case = model_chances.endpoint_chances(fit, cohort, *asked)
        return _Predicted(risk, np.full(risk.shape, np.nan), records, case)
