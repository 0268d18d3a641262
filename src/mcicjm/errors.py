"""Errors and warnings, and the wording they share."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """One or more problems with what the user gave, each with its remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"{len(self.problems)} problems found:", *self.problems])


class DataError(InputError):
    """The tables cannot be used as they are."""


class ModelError(InputError):
    """The model, an option or a saved fit cannot be used as it is."""


class ConvergenceWarning(UserWarning):
    """The draws of a fit should not be trusted yet."""


class DataWarning(UserWarning):
    """The data may not mean what the model takes them to mean."""


class ExtrapolationWarning(UserWarning):
    """An answer reaches past the follow-up that the model was fitted on."""


class SamplingInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a fit. ``idata`` holds the draws so far, or None if there are none."""

    def __init__(self, message: str, idata: Any = None) -> None:
        super().__init__(message)
        self.idata = idata


class Problems:
    """Gathers problems, so that one error can list them all."""

    def __init__(self) -> None:
        self._errors: list[InputError] = []

    def add(self, problem: str, kind: type[InputError] = DataError) -> None:
        self._errors.append(kind(problem))

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Note an input error raised in the block, and carry on after the block."""
        try:
            yield
        except InputError as error:
            self._errors.append(error)

    def raise_any(self) -> None:
        """Raise all that was gathered: as a DataError if any of it concerns the data."""
        if self._errors:
            of_data = any(isinstance(error, DataError) for error in self._errors)
            found = [problem for error in self._errors for problem in error.problems]
            raise (DataError if of_data else ModelError)(*found) from None


def unwritable_cache(cause: Exception) -> OSError:
    return OSError(
        f"Compiled code cannot be written to its cache: {str(cause).rstrip('.')}. Make room there, "
        "or move the cache: set the environment variable "
        "PYTENSOR_FLAGS=base_compiledir=/a/folder/of/yours, and start Python again."
    )


def first_few(values: Iterable[Any], most: int = 5) -> str:
    """The first distinct values, for a message: ``3, 7, 'a' and 12 more``."""
    distinct = list(dict.fromkeys(values))
    shown = ", ".join(repr(str(v)) if isinstance(v, str) else str(v) for v in distinct[:most])
    return shown if len(distinct) <= most else f"{shown} and {len(distinct) - most} more"


def suggest(name: Any, valid: Iterable[Any]) -> str:
    """The nearest valid name, if one is near, and the valid names, as sentences."""
    valid = list(valid)
    texts = [str(v) for v in valid]
    nearest = [text for text in texts if _letters(text) == _letters(str(name)) != ""]
    # By its letters alone, "seed" is nearer to "extend" than to "random_seed".
    within = [text for text in texts if str(name) in text.split("_")]
    nearest = nearest or within * (len(within) == 1)
    nearest = nearest or difflib.get_close_matches(str(name), texts, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Valid names: {first_few(valid, 40) or 'none'}."


def _letters(name: str) -> str:
    """The same for ``log_psa`` and ``Log PSA``."""
    return re.sub(r"[\s_.-]", "", name).casefold()
