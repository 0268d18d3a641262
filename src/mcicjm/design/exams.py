"""How a cohort's statuses and examinations meet a model's events."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mcicjm.data import ANY_EVENT, CENSORED, Cohort
from mcicjm.data.watches import event_key, watch_column
from mcicjm.design.endpoints import check_endpoint
from mcicjm.design.formulas import Formula
from mcicjm.design.frames import Table, label, ranks_of, starts_of
from mcicjm.design.links import Reference
from mcicjm.design.quadrature import Segments
from mcicjm.design.repeats import check_repeats
from mcicjm.errors import DataError, ModelError, Problems, first_few
from mcicjm.spec import By, Description, HiddenEvent

NO_EXAM = 2  # in the table of log chances, after those of starting healthy and ill
_FEWEST_INTERVALS = 10  # with no second negative exam in anybody, which chance would not give


def align(model: Description, cohort: Cohort) -> Cohort:
    """The cohort with the model's event names as statuses, cut as the model asks, and checked."""
    problems = Problems()
    check_repeats(model, cohort, problems)
    if not model.events and not model.endpoints:
        problems.raise_any()
        return cohort
    hidden = model.hidden
    status = _statuses(model, cohort)
    if hidden is not None and cohort.status is None:
        at_exit = cohort.exam_positive & (cohort.exam_time == cohort.exit_time[cohort.exam_subject])
        status[cohort.exam_subject[at_exit]] = hidden
    if cohort.status is None or (status != cohort.status).any():
        cohort = cohort.with_outcome(cohort.exit_time, status)
    if hidden is not None:
        event = model.events[hidden]
        assert isinstance(event, HiddenEvent)
        if event.after_positive == "stop":
            cohort = cohort.stop_at_first_positive(hidden)
        _check_statuses(hidden, event, cohort, problems)
        with problems.collect():
            _check_histories(event, cohort, problems)
    for name, rule in model.endpoints.items():
        with problems.collect():
            check_endpoint(name, rule, cohort, problems)
    _check_watches(model, cohort, problems)
    problems.raise_any()
    return cohort


def refuse_intervals_as_exact(model: Description, cohort: Cohort) -> None:
    """Refuse to fit, as an exact time, an event that is mostly dated by the exam that found it.

    Beside a hidden event, the exams look for that, and another event may well follow at once.
    """
    at_exit = cohort.exam_positive & (cohort.exam_time == cohort.exit_time[cohort.exam_subject])
    for name in model.events if model.hidden is None and cohort.status is not None else ():
        happened = np.asarray(cohort.status == name)
        found = np.unique(cohort.exam_subject[at_exit & happened[cohort.exam_subject]])
        if 2 * len(found) > happened.sum():
            raise ModelError(
                f"Of {happened.sum():,} events {name!r}, {len(found):,} are dated at a positive "
                f"result in exams (id {first_few(cohort.ids[found])}). They happened at some time "
                "before it, so an Event, which takes its times as exact, would date them too late. "
                "Use HiddenEvent(..., sensitivity=1), or the exams' real sensitivity. If the day "
                "of detection is itself the event that you mean, fit cohort.without_exams()."
            )


def require_planned_exams(cohort: Cohort) -> None:
    """Refuse intervals where a subject's exams so far must say nothing of those to come.

    An interval keeps only the last negative exam, so that one is known to be the last.
    """
    negatives, positives = (
        np.bincount(cohort.exam_subject[cohort.exam_positive == result], minlength=len(cohort))
        for result in (False, True)
    )
    only_ends = negatives.max() == 1 and np.sum(negatives * positives > 0) >= _FEWEST_INTERVALS
    if only_ends or not np.isnan(cohort.exact_widths).all():
        raise DataError(
            "The exams are the ends of intervals, or exact times, so they do not show what was "
            "known at an earlier time. Make a Cohort with every exam that was held. Or use "
            "event_residuals, check_hazards and loo, or validate from the time of entry."
        )


def _statuses(model: Description, cohort: Cohort) -> np.ndarray:
    if cohort.status is None:
        return np.full(len(cohort), CENSORED, object)
    names = [*model.events, *model.endpoints]
    known = {name.strip().casefold(): name for name in [*names, CENSORED]}
    if len(model.events or names) == 1:
        known.setdefault(ANY_EVENT, names[0])
    codes, found = pd.factorize(cohort.status)
    if unknown := [status for status in found if status.casefold() not in known]:
        ids = first_few(cohort.ids[np.isin(cohort.status, unknown)])
        if unknown == [ANY_EVENT]:
            raise DataError(
                f"The status in subjects says only whether an event happened (id {ids}), but the "
                f"model has the events {first_few(names)}. Give each status by name."
            )
        raise DataError(
            f"The model has no event for the status {first_few(unknown)} in subjects (id {ids}); "
            f"its events are {first_few(names)}. {_how_to_settle(unknown)}"
        )
    return np.array([known[status.casefold()] for status in found], object)[codes]


def _how_to_settle(unknown: list[str]) -> str:
    """The remedy for events that the model lacks."""
    return (
        "Spell the two alike, add an event, or treat the status as censoring with "
        f"Cohort(..., censored={[CENSORED, *unknown]}), beside any that it lists already."
    )


def _check_watches(model: Description, cohort: Cohort, problems: Problems) -> None:
    """Refuse a watch that is of no event, and an early one that the likelihood cannot allow for."""
    names = [*model.events, *model.endpoints]
    for name in cohort.watched_events:
        if event_key(name) not in map(event_key, names):
            problems.add(
                f"subjects[{watch_column(name)!r}] says until when {name!r} was recorded, but the "
                f"model's events are {first_few(names)}. {_how_to_settle([name])}"
            )
    for name, event in model.events.items():
        early = cohort.watched_until(name) < cohort.exit_time
        if early.any() and name != model.hidden and _changes_at_onset(name, event.formula):
            problems.add(
                f"The hazard of {name!r} has an onset() term, so it must be watched for to the end "
                f"of follow-up, which it was not for id {first_few(cohort.ids[early])}. If its "
                "watch ends when a register closes, end all follow-up there, with "
                f"cohort.until(cohort.watched_until({name!r})). If it ends at the last visit, that "
                "would drop the deaths between visits: remove the onset() term, or else leave the "
                "register's events out of both from_dates and the model."
            )


def _changes_at_onset(name: str, formula: str) -> bool:
    factors = Formula(formula, name, hazard=True).factors.values()
    return any(isinstance(factor, Reference) and factor.function == "onset" for factor in factors)


def _first_time(cohort: Cohort, chosen: np.ndarray) -> np.ndarray:
    first = np.full(len(cohort), np.inf)
    np.minimum.at(first, cohort.exam_subject[chosen], cohort.exam_time[chosen])
    return first


def _last_time(cohort: Cohort, chosen: np.ndarray) -> np.ndarray:
    last = np.full(len(cohort), -np.inf)
    np.maximum.at(last, cohort.exam_subject[chosen], cohort.exam_time[chosen])
    return last


def _check_statuses(name: str, event: HiddenEvent, cohort: Cohort, problems: Problems) -> None:
    def refuse(subjects: np.ndarray, message: str) -> None:
        if subjects.any():
            problems.add(message.replace("{ids}", first_few(cohort.ids[subjects]), 1))

    positive, detected = cohort.exam_positive, cohort.status == name
    first, last = _first_time(cohort, positive), _last_time(cohort, positive)
    refuse(
        detected & np.isinf(first),
        f"Id {{ids}} has the status {name!r} but no positive result in exams. A hidden event is "
        "seen only by an exam: add that exam, or correct the status. If its time is known exactly, "
        "give that as both ends in Cohort.from_intervals.",
    )
    if event.after_positive is None:
        refuse(
            np.isfinite(first) & (~detected | (first < cohort.exit_time)),
            "The record of id {ids} goes on after a positive result in exams, or ends there with "
            f"another status than {name!r}. What follows detection is no competing event, so "
            'choose HiddenEvent(..., after_positive="stop") to cut it there, or "continue".',
        )
    else:
        refuse(
            detected & np.isfinite(first) & (last < cohort.exit_time),
            f"Id {{ids}} has the status {name!r}, but follow-up does not end at a positive result "
            'in exams. With after_positive="continue", the status must say how follow-up ended.',
        )
    refuse(
        _first_time(cohort, np.ones(len(positive), bool)) < cohort.entry_time,
        "Id {ids} has exams before entry, where the model takes subjects to be healthy (or ill "
        "with the stated prevalence). Remove the negative ones from exams. A subject with a "
        "positive one had the event before entry: leave that subject out. Move the entry back only "
        "if an event from then on would have kept nobody out of the cohort.",
    )


def _check_histories(event: HiddenEvent, cohort: Cohort, problems: Problems) -> None:
    """Refuse results that have probability zero, whatever the hazards."""

    def perfect(option: str) -> np.ndarray:
        sure = np.array([value == 1 for value in event.accuracy(option).values()])
        return sure[_kinds(event, option, cohort)]

    healthy_at = _last_time(cohort, ~cohort.exam_positive & perfect("sensitivity"))
    ill_at = _first_time(cohort, cohort.exam_positive & perfect("specificity"))
    exact = ~np.isnan(cohort.exact_widths)
    if exact.any() and not (perfect("sensitivity") & perfect("specificity")).all():
        problems.add(
            f"The hidden event of id {first_few(cohort.ids[exact])} has an exact time, which only "
            "exams that never err can give. Use HiddenEvent(..., sensitivity=1), or make a Cohort "
            "with every exam that was held, in which that time is a positive one."
        )
    if (contradictory := healthy_at >= ill_at).any():
        problems.add(
            f"Id {first_few(cohort.ids[contradictory])} has a negative result in exams at or "
            "after a positive one. With an irreversible onset, that is impossible when both "
            "sensitivity and specificity are 1. Lower one of them, or correct the results."
        )
    if event.prevalence == 0 and (at_entry := ill_at == cohort.entry_time).any():
        problems.add(
            f"Id {first_few(cohort.ids[at_entry])} has a positive result in exams at the start of "
            "follow-up, when the model takes everyone to be free of the event. Positive means "
            "the event, not the original diagnosis: recode or remove such exams, leave these "
            "subjects out, or allow for them with HiddenEvent(..., prevalence=)."
        )


def _kinds(event: HiddenEvent, option: str, cohort: Cohort) -> np.ndarray:
    """For each exam, which of an option's values applies."""
    by = getattr(event, option)
    if not isinstance(by, By) or not len(cohort.exam_time):
        return np.zeros(len(cohort.exam_time), int)
    codes, found = pd.factorize(cohort.column("exams", by.column))
    kinds = np.array([*(kind_position(by.values, value) for value in found), -1])[codes]
    if (wrong := kinds < 0).any():
        values = ["(empty)" if code < 0 else label(found[code]) for code in codes[wrong]]
        raise DataError(
            f"No {option} is given for {by.column} = {first_few(values)} in exams (id "
            f"{first_few(cohort.ids[cohort.exam_subject[wrong]])}). Add it to By(...), or correct "
            f"the column to one of {first_few(by.values, 20)}."
        )
    return kinds


def kind_position(kinds: Mapping[object, object], kind: object) -> int:
    """Where a kind of exam stands among those of a ``By``, or -1."""
    known = [label(value).strip().casefold() for value in kinds]
    wanted = label(kind).strip().casefold()
    return known.index(wanted) if wanted in known else -1


@dataclass(frozen=True)
class Steps:
    """The intervals that end at each case's exams, as the ``two_state`` kernel reads them."""

    segments: Segments
    results: np.ndarray
    starts: np.ndarray

    @property
    def case(self) -> np.ndarray:
        return self.segments.case

    @property
    def last(self) -> np.ndarray:
        return self.starts[1:] - 1

    @property
    def history_starts(self) -> np.ndarray:
        return self.starts + 2 * np.arange(len(self.starts))


def make_steps(event: HiddenEvent, table: Table, to_exit: bool) -> Steps:
    """With ``to_exit``, each case gets a last interval, with no exam, to the end of follow-up.

    The log chances come in pairs (negative, positive): one per sensitivity, then per specificity.
    """
    cohort = table.cohort
    first = starts_of(cohort.exam_subject, len(cohort))
    counts = np.diff(first)[table.subject]
    case, rank = ranks_of(counts + to_exit)
    subject = table.subject[case]
    is_exam = rank < counts[case]
    exam = (first[subject] + rank)[is_exam]
    upper = cohort.exit_time[subject]
    upper[is_exam] = cohort.exam_time[exam]
    lower = np.where(rank == 0, cohort.entry_time[subject], np.roll(upper, 1))
    ill = _kinds(event, "sensitivity", cohort)
    healthy = _kinds(event, "specificity", cohort) + len(event.accuracy("sensitivity"))
    results = np.full((len(case), 2), NO_EXAM)
    results[is_exam] = (NO_EXAM + 1 + 2 * np.c_[healthy, ill] + cohort.exam_positive[:, None])[exam]
    return Steps(Segments(case, lower, upper), results, starts_of(case, len(table)))
