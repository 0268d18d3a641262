"""The accuracy of an examination that is still to come."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mcicjm.design import Design
from mcicjm.design.exams import kind_position
from mcicjm.errors import ModelError, first_few, suggest
from mcicjm.results.draws import scalars
from mcicjm.spec import By, HiddenEvent


def require_hidden(design: Design, what: str) -> HiddenEvent:
    if design.hidden_event is None:
        raise ModelError(f"{what} needs a model with a HiddenEvent, and this one has none.")
    return design.hidden_event


def exam_accuracy(
    design: Design, exam: Mapping[str, Any] | None
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """What gives this kind of exam's sensitivity and specificity from parameter vectors."""
    event, exam = require_hidden(design, "Planning exams"), {} if exam is None else exam
    if not isinstance(exam, Mapping):
        raise ModelError(
            'exam must be a dict that gives the kind, as in {"type": "targeted"}. The times of '
            "exams go in exams=."
        )
    terms, columns = [], []
    for option in ("sensitivity", "specificity"):
        position = 0
        if isinstance(by := getattr(event, option), By):
            columns.append(by.column)
            position = kind_position(by.values, exam[by.column]) if by.column in exam else -1
            if position < 0:
                raise ModelError(
                    f"The {option} depends on {by.column!r}. Say which kind of exam is planned "
                    f"with exam={{{by.column!r}: ...}}, one of {first_few(by.values, 20)}."
                )
        terms.append(list(event.accuracy(option))[position])
    for name in exam.keys() - set(columns):
        raise ModelError(f"No accuracy depends on {name!r} of exam=. {suggest(name, columns)}")
    return lambda draws: [scalars(design, str(design.model.hidden), t, draws) for t in terms]
