"""Replaying a threshold rule on a cohort's readings, and the endpoint that it gives."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mcicjm.data.additions import with_readings
from mcicjm.data.baseline_and_nadir import least_to_qualify, references
from mcicjm.data.cohort import Cohort, require_cohort
from mcicjm.data.columns import counted
from mcicjm.data.limits import Readings
from mcicjm.data.outcomes import CENSORED, event_name
from mcicjm.data.records import Records, Rows, tally
from mcicjm.data.times import SINGLE_ROUNDING, snap
from mcicjm.errors import DataError, ModelError, first_few
from mcicjm.log import logger

if TYPE_CHECKING:
    from mcicjm.spec import Threshold


@dataclass(frozen=True)
class Runs:
    """Each subject's run: the one that met the rule, or else the one still open at the end.

    Attributes
    ----------
    length
        Its number of readings: the rule's ``consecutive`` if it was met, and 0 if there is none.
    before, first, confirmed
        The times of the reading before the run (with no run, of the last reading), of its first
        reading and of the one that met the rule. NaN where there is none.
    latest
        The time of the subject's last reading.
    reference
        The baseline, nadir or peak when the rule was met, or else now. NaN where there is none.
    """

    length: np.ndarray
    before: np.ndarray
    first: np.ndarray
    confirmed: np.ndarray
    latest: np.ndarray
    reference: np.ndarray

    @property
    def met(self) -> np.ndarray:
        return ~np.isnan(self.confirmed)


def oriented(readings: Readings, direction: str) -> Readings:
    """The readings with their sign chosen so that high values qualify."""
    return readings if direction == "above" else Readings(-readings.upper, -readings.lower)


def counting_rows(cohort: Cohort, readings: Readings) -> np.ndarray:
    """The visits that a rule looks at: those with a reading, from entry onwards."""
    entry = cohort.entry_time[cohort.visit_subject]
    return np.flatnonzero(readings.observed & (snap(cohort.visit_time, entry) >= entry))


def within(gap: np.ndarray, window: float | None) -> np.ndarray:
    """Whether gaps are short enough for a run to go on."""
    return gap <= (np.inf if window is None else window * (1 + 1e-6))


def replay(cohort: Cohort, rule: Threshold) -> Runs:
    """Apply a rule. Readings that leave its result open are refused."""
    empty = not len(cohort.visit_time)
    readings = Readings(np.zeros(0), np.zeros(0)) if empty else cohort.readings(rule.marker)
    rows, readings = counting_rows(cohort, readings), oriented(readings, rule.direction)
    subject, time = cohort.visit_subject[rows], cohort.visit_time[rows]
    if rule.reference:
        against, reference = references(cohort, readings, rule.moves)
        surely = possibly = readings.lower[rows] >= least_to_qualify(rule, against[rows])
    else:
        level = rule.sign * rule.threshold
        slack = SINGLE_ROUNDING * abs(level)
        surely = readings.lower[rows] >= level - slack
        possibly = surely | (readings.upper[rows] > level + slack)

    runs = _runs(cohort, rule, subject, time, surely)
    if rule.reference:
        confirms = time == runs.confirmed[subject]
        reference[subject[confirms]] = against[rows[confirms]]
        runs = replace(runs, reference=rule.sign * reference)
    if (possibly != surely).any():
        other = _runs(cohort, rule, subject, time, possibly)
        if (unclear := other.met & (runs.confirmed != other.confirmed)).any():
            raise DataError(
                f"The rule's result for id {first_few(cohort.ids[unclear])} depends on readings "
                f"of {rule.marker!r} in measurements whose limits lie on both sides of the "
                f"threshold {rule.threshold:g}. Make those readings NaN, so that they count as "
                "missed visits, or choose a threshold that the assay can resolve."
            )
    tied = (np.diff(subject) == 0) & (np.diff(time) == 0) & (surely[1:] | surely[:-1])
    tied &= ~(time[1:] > runs.confirmed[subject[1:]])
    if rule.consecutive > 1 and tied.any():
        raise DataError(
            f"Id {first_few(cohort.ids[subject[1:][tied]])} has two readings of {rule.marker!r} "
            "at one time in measurements, so which readings are consecutive is unclear. Keep "
            "one per time, or their mean."
        )
    return runs


def _runs(
    cohort: Cohort, rule: Threshold, subject: np.ndarray, time: np.ndarray, qualifies: np.ndarray
) -> Runs:
    row, everyone = np.arange(len(time)), np.arange(len(cohort))
    goes_on = np.zeros(len(time), bool)
    goes_on[1:] = qualifies[:-1] & (np.diff(subject) == 0) & within(np.diff(time), rule.window)
    so_far = (row + 1 - np.maximum.accumulate(np.where(goes_on, 0, row))) * qualifies
    start = np.searchsorted(subject, everyone)
    last = np.searchsorted(subject, everyone, "right") - 1

    def time_of(rows: np.ndarray, exists: np.ndarray) -> np.ndarray:
        return np.append(time, np.nan)[np.where(exists & (rows >= start), rows, -1)]

    end, complete = last.copy(), np.flatnonzero(so_far == rule.consecutive)
    who, earliest = np.unique(subject[complete], return_index=True)
    end[who] = complete[earliest]
    met, latest = np.isin(everyone, who), time_of(last, last >= start)
    still_open = (last >= start) & within(cohort.exit_time - latest, rule.window)
    length = np.append(so_far, 0)[end] * (met | still_open)
    return Runs(
        length=length,
        before=time_of(end - length, last >= start),
        first=time_of(end - length + 1, length > 0),
        confirmed=time_of(end, met),
        latest=latest,
        reference=np.full(len(cohort), np.nan),
    )


def refuse_negative_multiples(cohort: Cohort, rule: Threshold, runs: Runs) -> None:
    """A user's own readings must be on a scale on which multiples have a meaning."""
    if rule.times and (negative := np.isfinite(runs.reference) & (runs.reference < 0)).any():
        raise DataError(
            f"The {rule.times} of {rule.marker!r} is below 0 for id "
            f"{first_few(cohort.ids[negative])}, so a multiple of it has no meaning. If the column "
            "holds logarithms, a multiple is a difference: give its logarithm as the threshold, "
            f"with plus={rule.times!r}. Otherwise correct those readings."
        )


def _checked(cohort: Cohort, rule: Threshold) -> tuple[Cohort, Runs]:
    require_cohort(cohort)
    if not hasattr(rule, "consecutive"):
        raise ModelError(f"The rule must be a Threshold, not a {type(rule).__name__}.")
    cohort = with_readings(cohort, rule.marker)
    cohort.readings(rule.marker)  # refuses a column that is not there
    runs = replay(cohort, rule)
    refuse_negative_multiples(cohort, rule, runs)
    return cohort, runs


def _standing(cohort: Cohort, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The statuses, and who is pending: an event ends a run for good."""
    status = np.full(len(cohort), CENSORED, object) if cohort.status is None else cohort.status
    return status, (runs.length > 0) & ~runs.met & (status == CENSORED)


def endpoint_table(cohort: Cohort, rule: Threshold) -> pd.DataFrame:
    """Who met a threshold rule, and when.

    Returns
    -------
    pandas.DataFrame
        One row per subject: ``id``; ``state``, one of ``"met"``, ``"pending"`` (censored during a
        run) and ``"not met"``; ``time``, the endpoint's date under the rule's convention;
        ``left``, which under interval dating makes the interval (left, time] and is otherwise
        absent; and ``confirmed``, the time of the run's last reading. A relative rule adds
        ``baseline``, ``nadir`` or ``peak``, as it stood at the endpoint or else at the end.
    """
    cohort, runs = _checked(cohort, rule)
    _, pending = _standing(cohort, runs)
    dated = runs.confirmed if rule.dating == "confirmation" else runs.first
    times = {"left": np.fmax(runs.before, cohort.entry_time)} if rule.dating == "interval" else {}
    times |= {"time": dated, "confirmed": runs.confirmed}
    return pd.DataFrame(
        {
            "id": cohort.ids,
            "state": np.select([runs.met, pending], ["met", "pending"], "not met"),
            **{name: np.where(runs.met, values, np.nan) for name, values in times.items()},
            **({rule.reference: runs.reference} if rule.reference else {}),
        }
    )


def derive_endpoint(
    cohort: Cohort, rule: Threshold, event: str, *, backdate: bool = True
) -> Cohort:
    """End each record at the endpoint that a threshold rule gives.

    Parameters
    ----------
    cohort
        With every reading, and with statuses that do not yet include this endpoint.
    rule
        The ``Threshold``.
    event
        The status of those who meet it.
    backdate
        Under first-reading or interval dating, follow-up ends at the first reading of the run,
        and a subject censored during a run is censored at the reading before it. That suits
        descriptive tables, but loses readings that were selected for being high. Pass False to
        follow everyone up to confirmation, as ``JointModel(endpoints=)`` needs.

    Returns
    -------
    Cohort
        Its ``notes`` count what changed. Under interval dating it has a negative exam at the
        reading before the run (or at the last reading) and a positive one at the run's first.
        Another event keeps its status unless the endpoint is dated before it.
    """
    event = event_name(event)
    cohort, runs = _checked(cohort, rule)
    return end_records(cohort, rule, runs, event, backdate)


def end_records(cohort: Cohort, rule: Threshold, runs: Runs, event: str, backdate: bool) -> Cohort:
    """The work of ``derive_endpoint``, given the rule's runs."""
    status, pending = _standing(cohort, runs)
    if event.casefold() in {label.casefold() for label in set(status)}:
        raise DataError(
            f"The cohort already has the status {event!r}. Derive the endpoint from the records "
            "as they were before it. Only if that status is a different event, give the endpoint "
            "another name."
        )
    backdate = backdate and rule.dating != "confirmation"
    dated, exit = (runs.first if backdate else runs.confirmed), cohort.exit_time
    happened = runs.met & ((dated < exit) | (status == CENSORED))
    exit = np.where(happened, dated, exit)
    if backdate:
        exit = np.where(pending, np.fmax(runs.before, cohort.entry_time), exit)

    records = cohort._records
    cut = records.with_outcome(exit, np.where(happened, event, status).astype(object))
    lost = records.rows_lost(cut)
    if backdate and rule.dating == "interval":
        cut = _with_exams(cut, runs, happened)
    replaced = status[happened & (status != CENSORED)]
    note = (
        f"Derived {event!r} for {counted(happened.sum(), 'subject')} from {rule}: cut {lost}, and "
        f"replaced {counted(len(replaced), 'later event')}{tally(replaced)}. Pending at the end "
        f"of follow-up: {pending.sum():,}{', censored before their runs' * backdate}."
    )
    logger.info(note)
    return cohort._of(replace(cut, rules={**cut.rules, event: rule}).noting(note))


def _with_exams(records: Records, runs: Runs, happened: np.ndarray) -> Records:
    if len(records.exams):
        raise DataError(
            "Interval dating writes the endpoint into exams, and this cohort has exams of its "
            "own. Pass backdate=False, or get the intervals from endpoint_table."
        )
    times = np.c_[runs.before, np.where(happened, runs.first, np.nan)]
    subject, side = np.nonzero(~np.isnan(times))
    others = pd.DataFrame(index=pd.RangeIndex(len(subject)))
    return replace(records, exams=Rows(subject, times[subject, side], side == 1, others))
