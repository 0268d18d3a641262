"""Threshold endpoints in a model: checking declared ones, and finding undeclared ones.

An endpoint that a rule derives from a marker's readings adds nothing to their likelihood. Giving
it a hazard counts those readings twice.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from mcicjm.data import Cohort, Readings
from mcicjm.data.endpoints import replay
from mcicjm.design.rule_search import Match, Search
from mcicjm.errors import DataWarning, ModelError, Problems, first_few
from mcicjm.spec import Threshold
from mcicjm.spec.base import is_number

if TYPE_CHECKING:
    from mcicjm.design.model import Design

_HARM = (
    "A hazard for an endpoint that the readings define counts them twice, and its hazard ratio "
    "only restates the rule."
)


def check_endpoint(name: str, rule: Threshold, cohort: Cohort, problems: Problems) -> None:
    """Refuse statuses that the rule does not give, and records cut before confirmation."""
    labelled = np.asarray(cohort.status == name)
    if not labelled.any():
        return  # The endpoint did not end follow-up, and whole records are as valid.
    runs = replay(cohort, rule)
    unconfirmed = labelled & ~runs.met
    backdated = unconfirmed & (runs.length > 0)
    cases = [
        (
            backdated,
            f"has the status {name!r}, but follow-up ends before the reading that confirms it. "
            "Records cut at a backdated time lose readings selected for their value, and the time "
            "in which the subject was known to be free of other events. Whatever the dating, end "
            "follow-up at confirmation and keep unfinished runs, as "
            "derive_endpoint(..., backdate=False) does.",
        ),
        (
            unconfirmed & ~backdated,
            f"has the status {name!r}, but no readings that meet {rule}. Correct the rule or the "
            "status; an event that has other causes too needs a status and an Event of its own.",
        ),
        (
            np.where(labelled, runs.latest, cohort.exit_time) > runs.confirmed,
            f"met {rule} earlier than its status and end of follow-up say. Correct the rule, or "
            f"let derive_endpoint(..., backdate=False) derive {name!r}.",
        ),
    ]
    for subjects, problem in cases:
        if subjects.any():
            problems.add(f"In subjects, id {first_few(cohort.ids[subjects])} {problem}")


def guard(design: Design, cohort: Cohort) -> None:
    """Refuse each event that a rule on a marker reproduces, and warn if one nearly does."""
    model, problems, series = design.model, Problems(), dict(_series(design, cohort))
    for name, derived in cohort.rules.items():
        # A model of the markers alone ignores the status, but is still biased by backdating.
        if not model.events and not model.endpoints and derived.marker in series:
            check_endpoint(name, derived, cohort, problems)
    for name, event in model.events.items():
        if event.distinct:
            continue
        declared = {label.casefold(): rule for label, rule in cohort.rules.items()}
        if (rule := declared.get(name.casefold())) and rule.marker in series:
            advice = f"{_HARM} {_move(name, rule)} {_lift(rule.marker)}"
            problems.add(f"The event {name!r} was derived by {rule}. {advice}", ModelError)
            continue
        hidden = name == model.hidden
        outcome = *_event_times(cohort, name, hidden), hidden
        searches = [Search(cohort, column, own, *outcome) for column, own in series.items()]
        if best := _best(searches):
            events = searches[0].events
            found, remedy = _finding(name, best, events, cohort), _remedy(name, best, cohort)
            message = f"{found} {_HARM} {remedy} {_lift(best.rule.marker)}"
            if best.certain:
                problems.add(message, ModelError)
            else:
                warnings.warn(message, DataWarning, stacklevel=4)
        elif ceiling := next(filter(None, (_ceiling(name, search) for search in searches)), None):
            warnings.warn(ceiling, DataWarning, stacklevel=4)
    problems.raise_any()


def _best(searches: list[Search]) -> Match | None:
    """The first rule that leaves no doubt and no case unexplained, or else the closest."""
    found = []
    for match in (match for search in searches for match in search.matches()):
        if not any(match.rank):
            return match
        found.append(match)
    return min(found, key=lambda match: match.rank, default=None)


def _finding(name: str, match: Match, events: int, cohort: Cohort) -> str:
    cases = f"{events} cases of the event {name!r}"
    span = f"{match.rule}, or any threshold between {match.span[0]:.6g} and {match.span[1]:.6g}"
    dates = "" if match.on_the_dates else ", apart from its dates"
    if match.groups and match.by:
        rules = "; ".join(f"{rule} for {label!r}" for label, rule in match.groups.items())
        return f"All {cases} are reproduced by a threshold that depends on {match.by!r}: {rules}."
    if match.groups:
        return (
            f"The event {name!r} ({events} cases) agrees with {match.groups[0]} for some subjects, "
            f"and with {match.groups[1]} for all the rest."
        )
    if match.others is not None:
        return (
            f"The event {name!r} agrees with {match.rule} in {events - len(match.others)} of its "
            f"{events} cases: it follows whenever that rule is met, and seldom just short of it."
        )
    if match.certain:
        return f"All {cases}, and no others, are reproduced by {span}{dates}."
    return (
        f"The event {name!r} ({events} cases) agrees with {match.rule} for all but "
        f"{match.disagreements} of {len(cohort)} subjects{dates}. Check how it was defined."
    )


def _remedy(name: str, match: Match, cohort: Cohort) -> str:
    if match.groups:
        return (
            f"Leave it out of events= and add {name!r} to the cohort's censored=, which fits the "
            "marker and keeps the other events' hazards. predict_crossing takes each group's rule."
        )
    if match.others is not None:
        return (
            f"Give the other cases (id {first_few(cohort.ids[match.others])}) a status and an "
            f"Event of their own. {_move(name, match.rule)}"
        )
    remedy = _move(name, match.rule)
    if match.cut:
        remedy += (
            " These records end before the reading that confirms the rule, so go back to the whole "
            "ones and apply derive_endpoint(..., backdate=False)."
        )
    elif match.disagreements or not match.on_the_dates:
        remedy += " Let derive_endpoint(..., backdate=False) give the statuses and their dates."
    return remedy


def _move(name: str, rule: Threshold) -> str:
    return (
        f"Move {name!r} from events= to endpoints={{{name!r}: {rule}}}, which fits the marker and "
        "keeps the other events' hazards."
    )


def _lift(column: str) -> str:
    return f"If it is not defined from {column!r}, declare the event with distinct=True."


def _ceiling(name: str, search: Search) -> str | None:
    """The warning for records that were cut just short of a threshold, if these were."""
    if not (found := search.ceiling()):
        return None
    scale, level = found
    relative = f" {scale.option} the {scale.reference}" if scale.option else ""
    return (
        f"The event {name!r} ({search.events} cases) agrees with a threshold whose qualifying "
        f"readings were cut from the records: no later reading of {search.column!r} is "
        f"{scale.direction} {level:.4g}{relative}, and the events are dated a fixed time after "
        f"readings near that level. {_HARM} Go back to the whole records, apply "
        "derive_endpoint(..., backdate=False), and move the event from events= to endpoints=. "
        + _lift(search.column)
    )


def _series(design: Design, cohort: Cohort) -> Iterator[tuple[str, Readings]]:
    """The markers' readings: as reported where they are one column of numbers."""
    table = design.table(cohort)
    for name, response in design.responses.items():
        family = design.markers[name].family
        if not response.is_given(table):
            continue
        labels = family.labels()
        if len(response.variables) == 1 and labels is None and not response.compares:
            yield response.variables[0], cohort.readings(response.variables[0])
        elif response.column and labels and all(map(is_number, labels)):
            ranks = np.nan_to_num(response.read(family, table).lower, nan=-1).astype(int)
            values = np.array([*labels, np.nan])[ranks]
            yield response.column, Readings(values, values)
        else:
            yield response.column or response.factor.code, response.read(family, table)


def _event_times(cohort: Cohort, name: str, hidden: bool) -> tuple[np.ndarray, np.ndarray]:
    """When each subject had the event (or NaN), and until when its absence is known."""
    if not hidden:
        watched = cohort.watched_until(name)
        return np.where(cohort.status == name, cohort.exit_time, np.nan), watched
    found, last = np.full(len(cohort), np.nan), np.full(len(cohort), -np.inf)
    positive = cohort.exam_positive
    np.fmin.at(found, cohort.exam_subject[positive], cohort.exam_time[positive])
    np.maximum.at(last, cohort.exam_subject, cohort.exam_time)
    return found, np.fmin(found, last)
