"""Reads a table of scores, and works out who was a case in each of its groups."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.times import snap
from mcicjm.errors import DataError, DataWarning, ModelError, suggest
from mcicjm.evaluation.scores.cases import Cases, Covariates, log_odds
from mcicjm.evaluation.scores.censoring import weighted_cases
from mcicjm.evaluation.scores.later_records import RISK, LaterRecords, Pointer, gather

KEYS = ("event", "landmark", "time")
WEIGHT = "censoring_weight"
type By = str | Sequence[str] | None


def judge(records: LaterRecords, event: str, risks: np.ndarray, times: np.ndarray) -> list[Cases]:
    """The cases at each of the rising times. ``risks``, for the last, has a row for each model."""
    events = records.events
    if records.need_reference(times[-1]):
        from mcicjm.evaluation.scores.reference import inferred_cases

        return inferred_cases(records, event, risks, Covariates(records.covariates).matrix(), times)
    more = log_odds(risks.T)[:, : len(risks) * (RISK in events.censoring)]
    covariates = Covariates(np.c_[records.covariates, more])
    found = []
    for time in times:
        exit, visits = snap(records.exit, time), np.array(events.visits)
        end = np.c_[snap(records.watches, time), exit].min(axis=1)
        ended = (records.cause >= 0) & (end == exit)
        case = ended & (records.cause == events.exact.index(event)) & (exit <= time)
        # An endpoint's status is settled at the last visit before the time.
        settled = visits[visits <= time].max(initial=events.landmark) if len(visits) else time
        end = np.minimum(snap(end, settled), settled)
        found.append(weighted_cases(end, ended, case, settled, covariates))
    return found


def _pointers(rows: pd.DataFrame) -> list[Pointer] | None:
    """The rows' records, unless they have none or their cases were replaced by others."""
    pointers = list(rows.get("record", ()))
    if not pointers or not all(isinstance(pointer, Pointer) for pointer in pointers):
        return None
    given = [pointer.case for pointer in pointers]
    return pointers if np.allclose(rows["case"], given, equal_nan=True) else None


def richest(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The table of the model with the most markers, whose paths best explain who was examined."""

    def curves(table: pd.DataFrame) -> int:
        return max(
            (pointer.records.paths.shape[2] for pointer in _pointers(table) or ()), default=-1
        )

    return max(tables, key=curves)


def cases_of(rows: pd.DataFrame, *others: pd.DataFrame) -> Cases:
    """The cases in one group of a table. ``others`` has more models' rows for the same subjects."""
    tables = [rows, *others]
    if pointers := _pointers(richest(tables)):
        risks = np.array([table["risk"] for table in tables], float)
        time = np.array(rows["time"].iloc[:1], float)
        return judge(gather(pointers), rows["event"].iloc[0], risks, time)[0]
    case, weight = rows["case"].to_numpy(float), rows[WEIGHT].to_numpy(float)
    if not all(np.allclose(table["case"], case, rtol=0, atol=1e-6) for table in others):
        raise DataError(
            "The two tables differ in who is a case, and each model's own weights flatter it. "
            "Leave weights= out of both calls of score_risks, or give both the same weights=, "
            "draws= and random_seed=."
        )
    if not weight.any():
        return Cases.unknown(len(rows), "All of these subjects were censored.")
    return Cases(case, weight)


def read_scores(scores: Any, by: By) -> tuple[pd.DataFrame, list[str]]:
    """The checked table, and the columns that divide it into groups."""
    if not isinstance(scores, pd.DataFrame) or not {"id", "risk", "case"} <= set(scores):
        raise ModelError(
            "Expected a table with the columns id, risk and case, as score_risks and score_exams "
            "return."
        )
    scores = scores.reset_index(drop=True)
    scores = scores.reindex(columns=scores.columns.union([WEIGHT], sort=False))
    for name in ("risk", "case", WEIGHT):
        scores[name] = pd.to_numeric(scores[name], errors="coerce").astype(float)
    if linked := _pointers(scores) is not None:
        if lost := [key for key in ("event", "time") if key not in scores]:
            raise ModelError(f"A table of score_risks must keep its column {lost[0]!r}.")
    else:
        scores[WEIGHT] = _weights_as_given(scores)
    values = scores[["risk"] if linked else ["risk", "case"]].to_numpy()
    if not len(values) or not ((values >= 0) & (values <= 1)).all() or scores["id"].isna().any():
        raise DataError("The table needs rows, each with an id, and a risk and a case from 0 to 1.")
    if not (linked or scores[WEIGHT].between(0, np.inf, inclusive="left").all()):
        raise DataError(f"The column {WEIGHT} needs numbers, 0 or more.")
    more = [] if by is None else [by] if isinstance(by, str) else list(by)
    for name in set(more) - set(scores):
        raise ModelError(f"by= names {name!r}, which is no column. {suggest(name, scores)}")
    return scores, list(dict.fromkeys([*(key for key in KEYS if key in scores), *more]))


def _weights_as_given(scores: pd.DataFrame) -> pd.Series:
    """The censoring weights of a table whose cases cannot be worked out again from its records."""
    entries = scores.get("record", [None] * len(scores))
    linked = np.array([isinstance(entry, Pointer) for entry in entries], bool)
    if scores[WEIGHT][~linked].notna().any():
        warnings.warn(
            "The table has lost its column record, as it does in a text file. So the cases and "
            "weights are taken as known: intervals may be too narrow, and subgroups look too alike."
            " Keep that column, and save scores with to_pickle.",
            DataWarning,
            stacklevel=4,
        )
    # Cases that the user has put in, such as the truth of a simulation, need no weights.
    return scores[WEIGHT].mask(linked).fillna(1.0)


def paired(scores: pd.DataFrame, against: pd.DataFrame) -> pd.DataFrame:
    """The rows of ``against`` in the order of ``scores``, whose subjects and times they share."""
    against, keys = read_scores(against, None)
    keys = ["id", *keys, *["exam"] * ("exam" in against)]
    other = scores.iloc[:0]
    if set(keys) <= set(scores):
        other = scores[keys].merge(against, on=keys)
    if not len(other) == len(scores) == len(against):
        raise DataError("Both models must score the same subjects, events, landmarks and times.")
    return other


def by_group(
    scores: pd.DataFrame, keys: list[str], table: Callable[[pd.DataFrame], pd.DataFrame]
) -> pd.DataFrame:
    """The tables that a function makes of each group, one below the other and with their keys."""
    if not keys:
        return table(scores)
    tables = []
    for values, rows in scores.groupby(keys, sort=False, dropna=False, observed=True):
        found = table(rows)
        tables.append(pd.DataFrame(dict(zip(keys, values, strict=True)), found.index).join(found))
    return pd.concat(tables, ignore_index=True)
