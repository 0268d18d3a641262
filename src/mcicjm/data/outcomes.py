"""Reading how follow-up ended, and what each examination found."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mcicjm.data.columns import Column, number, tidy
from mcicjm.errors import DataError, first_few

CENSORED = "censored"
ANY_EVENT = "event"

_YES_NO = {1.0: True, "yes": True, "y": True, 0.0: False, "no": False, "n": False}
_RESULTS = (
    _YES_NO
    | dict.fromkeys(["positive", "pos", "+", "t"], True)
    | dict.fromkeys(["negative", "neg", "-", "f"], False)
)


def _key(cell: Any) -> float | str:
    """What a code means, whether it was stored as 1, 1.0, True or "1", "Death" or "death "."""
    cell = tidy(cell)
    value = number(cell)
    return str(cell).casefold() if value is None else value


def event_name(name: Any) -> str:
    """A name that an event can have in the status column."""
    if not isinstance(name, str) or tidy(name) is None or _key(name) == CENSORED:
        raise DataError(f"{name!r} cannot name an event. Use a word other than {CENSORED!r}.")
    return tidy(name)


def listed(labels: Any) -> list[Any]:
    """One label, or several, as a list."""
    several = isinstance(labels, Iterable) and not isinstance(labels, str)
    return list(labels) if several else [labels]


def read_status(
    column: Column, censored: Any = CENSORED, codes: Mapping[Any, str] | None = None
) -> np.ndarray:
    """One label per subject: ``"censored"``, or an event's name in one spelling."""
    censoring = {_key(label) for label in listed(censored)} | {CENSORED}
    column.refuse(
        column.missing,
        "is missing",
        f"Give the event that ended follow-up, or {CENSORED!r}. A cohort for prediction needs "
        "no status column.",
    )
    if codes is not None:
        labels = _decoded(column, codes, censoring)
    elif all(_key(cell) in _YES_NO for cell in column.cells):
        labels = _from_indicator(column, censoring)
    else:
        labels = [CENSORED if _key(cell) in censoring else cell for cell in column.cells]
        column.refuse(
            column.spread(
                [not isinstance(x, str) or number(x) is not None for x in labels], 0, bool
            ),
            f"has codes with no stated meaning (found: {first_few(sorted(column.cells, key=str))})",
            'Name them, as in codes={0: "censored", 1: "transplant", 2: "death"}.',
        )
    # The last in sorted order is the lower-case spelling, whatever the order of the rows.
    spelling = {label.casefold(): label for label in sorted(labels)}
    labels = [CENSORED if _key(x) in censoring else spelling[x.casefold()] for x in labels]
    return column.spread(labels, None, object)


def _decoded(column: Column, codes: Any, censoring: set[float | str]) -> list[str]:
    if not isinstance(codes, Mapping) or not all(
        isinstance(label, str) and tidy(label) for label in codes.values()
    ):
        raise DataError('codes= must map each code to a name, as in {0: "censored", 1: "death"}.')
    # Names stand for themselves, so a cohort's own tables can be read with the same options.
    meaning: dict[float | str, str] = dict.fromkeys(censoring, CENSORED)
    meaning |= {_key(label): tidy(label) for label in codes.values()}
    meaning |= {_key(code): tidy(label) for code, label in codes.items()}
    unknown = [cell for cell in column.cells if _key(cell) not in meaning]
    column.refuse(
        column.spread([_key(cell) not in meaning for cell in column.cells], False, bool),
        f"has values that codes= does not name: {first_few(unknown)}",
        f"Add them to codes=, which names {first_few(codes, 20)}.",
    )
    return [meaning[_key(cell)] for cell in column.cells]


def _from_indicator(column: Column, censoring: set[float | str]) -> list[str]:
    stated = {_YES_NO[key] for key in censoring if key in _YES_NO}
    # In CDISC's CNSR a 1 means censored; in many columns called "cens" it means the event.
    if not stated and str(column.name).lower().startswith(("cens", "cnsr", "alive")):
        raise DataError(
            f"{column} is an indicator whose name leaves open whether 1 means censored. Say which "
            'it is, as in codes={0: "death", 1: "censored"} if it does, or codes={0: "censored", '
            '1: "death"} if 1 is the event.'
        )
    censors = stated or {False}
    return [CENSORED if _YES_NO[_key(cell)] in censors else ANY_EVENT for cell in column.cells]


def read_results(column: Column) -> np.ndarray:
    """1.0 for a positive exam, 0.0 for a negative one and NaN for one with no result."""
    results = [_RESULTS.get(_key(cell)) for cell in column.cells]
    column.refuse(
        column.spread([result is None for result in results], False, bool),
        f"has results that are neither positive nor negative "
        f"(found: {first_few(sorted(column.cells, key=str), 10)})",
        "Use 1/0, True/False, yes/no or positive/negative, and NaN for an exam with no result.",
    )
    return column.spread(results, np.nan, float)
