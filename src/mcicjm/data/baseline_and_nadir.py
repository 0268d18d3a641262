"""What a relative rule holds each reading against: the subject's baseline, nadir or peak.

Values are *oriented*: under ``direction="below"`` their sign is turned. So high values always
qualify, and a peak is a nadir.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mcicjm.data.cohort import Cohort
from mcicjm.data.limits import Readings
from mcicjm.data.times import SINGLE_ROUNDING, snap

if TYPE_CHECKING:
    from mcicjm.spec import Threshold


def references(cohort: Cohort, readings: Readings, moves: bool) -> tuple[np.ndarray, np.ndarray]:
    """The reference for each visit's reading, and for each subject's next. NaN if there is none.

    The baseline is the last reading at or before entry, or else the first after it. A reference
    that ``moves`` is the lowest reading from the baseline on. Readings at one time are held against
    earlier ones only, and a baseline of several is their mean. A reading known only by its bounds
    enters at the upper one, so that a rise over it is certain.
    """
    by_visit, by_subject = np.full(len(readings.upper), np.nan), np.full(len(cohort), np.nan)
    rows = np.flatnonzero(readings.observed)
    if not len(rows):
        return by_visit, by_subject
    subject, time, value = cohort.visit_subject[rows], cohort.visit_time[rows], readings.upper[rows]
    new_time = (np.diff(subject, prepend=-1) != 0) | (np.diff(time, prepend=np.nan) != 0)
    starts = np.flatnonzero(new_time)
    counts = np.diff(starts, append=len(rows))
    value = np.minimum.reduceat(value, starts) if moves else np.add.reduceat(value, starts) / counts
    subject, time = subject[starts], time[starts]

    entry = cohort.entry_time[subject]
    is_last = np.diff(subject, append=-1) != 0
    from_baseline = is_last | np.roll(snap(time, entry) > entry, -1)
    own = pd.Series(np.where(from_baseline, value, np.nan)).groupby(subject)
    so_far = np.where(from_baseline, own.cummin() if moves else own.transform("first"), np.nan)
    by_visit[rows] = np.repeat(np.roll(np.where(is_last, np.nan, so_far), 1), counts)
    by_subject[subject[is_last]] = so_far[is_last]
    return by_visit, by_subject


def least_to_qualify(rule: Threshold, reference: np.ndarray) -> np.ndarray:
    """The lowest reading that qualifies against each reference: infinite if there is none.

    It allows for rounding, so that 5.4 is a fall of 40% from 9 although ``0.6 * 9 < 5.4``. No
    change is no multiple, so against a reference of 0 a reading of 0 does not qualify.
    """
    known = np.isfinite(reference)
    reference = np.where(known, reference, 0.0)
    if rule.plus:
        level = reference + rule.sign * rule.threshold
        least = level - SINGLE_ROUNDING * np.maximum(abs(level), abs(reference))
    else:
        level = rule.threshold * reference
        least = level - SINGLE_ROUNDING * abs(level)
        any_change = np.maximum(reference, 0) + np.finfo(float).tiny
        least = np.where(rule.sign * reference > 0, least, any_change)
    return np.where(known, least, np.inf)


def assay_range(cohort: Cohort, marker: str) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper limit to expect of each subject's next readings; infinite if none.

    Each is the latest that the subject's own readings show, or else the commonest in the cohort,
    or else the number given as the cohort's ``limits=``.
    """
    lower, upper = np.full(len(cohort), -np.inf), np.full(len(cohort), np.inf)
    if stated := cohort._records.limits.get(marker):
        for limits, value in ((lower, stated.lower), (upper, stated.upper)):
            if value is not None and not isinstance(value, str):
                limits[:] = value
    if not len(cohort.visit_time):
        return lower, upper
    readings = cohort.readings(marker)
    for limits, beyond, bound in (
        (lower, np.isneginf(readings.lower), readings.upper),
        (upper, np.isposinf(readings.upper), readings.lower),
    ):
        if beyond.any():
            shown = pd.Series(bound[beyond])
            latest = shown.groupby(cohort.visit_subject[beyond]).last()
            limits[:] = shown.mode()[0]
            limits[latest.index] = latest
    return lower, upper
