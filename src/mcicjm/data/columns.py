"""Reading one column as numbers or as labels, whatever its dtype, and never by guessing."""

from __future__ import annotations

import datetime
import numbers
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.errors import DataError, first_few

NUMBER = r"[+\-\u2212]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_NUMBER = re.compile(rf"{NUMBER}|[+-]?inf(?:inity)?", re.IGNORECASE)
_LIMIT = re.compile(rf"[<>≤≥]=?\s*{NUMBER}")
_COMMA = re.compile(r"[<>≤≥=\s]*[+\-\u2212]?[\d.,]*\d,\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
DATE_AS_TEXT = re.compile(r"\d{1,4}([-/.])(?:\d{1,2}|[A-Za-z]{3})\1\d{1,4}(?:[ T].*)?")
# A number with a unit, a currency or grouped digits; but "2a" and "1st" are labels.
_QUANTITY = re.compile(
    rf"[$€£'=]\s*{NUMBER}|\d{{1,3}}(?:['\u2019\s]\d{{3}})+(?:\.\d+)?"
    rf"|{NUMBER}(?:\s*[%$€£]|\s+[^\W\d]\S*|(?!st$|nd$|rd$|th$)[^\W\d]{{2}}\S*)"
)
# A number behind another sign, or flagged: (1.5), 15-, ~1.5, 1.5*. But "2+" and "<0.5" are labels.
_MARKED = re.compile(
    r"\(\s*\d+\s*\)|\d+[-\u2212]|[\u2010-\u2015]\d+|[^\w<>≤≥]*\d*[.\uff0e]\d+[^\w+]*"
)
# What comes along unseen when text is pasted: tags, entities, emphasis and characters of no width.
_MARKUP = re.compile(r"</?[a-z]+\s*/?>|&nbsp;|\*\*|[\u00ad\u200b-\u200f\u2060\ufeff]")
_CONTROL = re.compile(r"[\x00-\x1f]")
# What astype(str) makes of a gap.
_GAPS = frozenset({"", "nan", "NaN", "<NA>", "NaT"})
_WORDS_FOR_GAP = frozenset(
    {"na", "n/a", "#n/a", "n.a.", "nd", "null", "none", "missing", "unknown", ".", "-", "?"}
)
_TRUTH = {"true": 1.0, "false": 0.0}
_DATE_TYPES = (datetime.date, np.datetime64, pd.Period)
_DURATION_TYPES = (datetime.timedelta, np.timedelta64)
_VALUE_LABELS = (
    "has numbers and also value labels, as from Stata or SPSS",
    "Read the file with convert_categoricals=False, and replace the codes for missing values with "
    "NaN. If the numbers are labels too, make them text with .cat.rename_categories(str).",
)


def tidy(cell: Any) -> Any:
    """Text without padding and in one Unicode form, None for blank text, anything else as it is."""
    if isinstance(cell, bytes):  # as pd.read_sas gives text
        cell = cell.decode(errors="backslashreplace")
    if not isinstance(cell, str):
        return None if cell is pd.NA else cell
    text = unicodedata.normalize("NFC", cell.rstrip("\0").strip())
    return None if text in _GAPS else text


def number(cell: Any) -> float | None:
    """The number that a tidy cell holds, or None if it holds something else."""
    if isinstance(cell, str):
        if _NUMBER.fullmatch(cell):
            return float(cell.replace("\u2212", "-"))
        return _TRUTH.get(cell.lower())
    if isinstance(cell, _DURATION_TYPES):
        return None
    return float(cell) if isinstance(cell, numbers.Real | Decimal | np.bool_) else None


@dataclass(frozen=True, eq=False)
class Column:
    """A column of a user's table, with the id of each row so that an error can point to it."""

    table: str
    name: str
    values: pd.Series
    ids: np.ndarray

    def __str__(self) -> str:
        return f"{self.table}[{self.name!r}]"

    def error(self, rows: np.ndarray, problem: str, remedy: str) -> DataError:
        """The error for a problem in the rows marked True."""
        count = counted(int(rows.sum()), "row")
        return DataError(f"{self} {problem}, in {count} (id {first_few(self.ids[rows])}). {remedy}")

    def refuse(self, rows: np.ndarray, problem: str, remedy: str) -> None:
        """Raise that error if any row is marked."""
        if rows.any():
            raise self.error(rows, problem, remedy)

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "biuf"

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[Any]]:
        try:
            codes, distinct = pd.factorize(self.values)
        except (TypeError, NotImplementedError):
            raise DataError(
                f"{self} holds lists or other containers. Give one number or label per cell."
            ) from None
        cells = [tidy(cell) for cell in distinct.tolist()]
        kept = np.array([cell is not None for cell in cells], dtype=bool)
        recoded = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)
        return recoded[codes], [cell for cell in cells if cell is not None]

    @property
    def cells(self) -> list[Any]:
        """The distinct cells, tidied, without gaps. Reading these and not the rows is quick."""
        return self._distinct[1]

    @property
    def missing(self) -> np.ndarray:
        return self._distinct[0] < 0

    def codes(self) -> np.ndarray:
        """A number for each row that is the same where the cells mean the same, and -1 for gaps.

        The numbers do not depend on the order of the rows.
        """
        if self.is_numeric:
            return pd.factorize(self.numbers(infinite=True), sort=True)[0]
        try:
            texts = [str(cell if number(cell) is None else number(cell)) for cell in self.cells]
        except DataError:  # lists, which a column may hold if no model uses it
            return pd.factorize(self.values.map(repr, na_action="ignore"), sort=True)[0]
        return self.spread(pd.factorize(np.array(texts, object), sort=True)[0], -1, np.int64)

    def spread(self, per_cell: Any, gap: Any, dtype: Any) -> np.ndarray:
        """One value per row, from one value per distinct cell and one for the gaps."""
        return np.array([*per_cell, gap], dtype=dtype)[self._distinct[0]]

    def numbers(self, *, infinite: bool = False) -> np.ndarray:
        """A new float array, with NaN for the gaps."""
        if self.is_numeric:
            values = self.values.to_numpy(dtype=float, na_value=np.nan, copy=True)
        else:
            parsed = [number(cell) for cell in self.cells]
            self.refuse_unread([value is None for value in parsed])
            values = self.spread(parsed, np.nan, float)
        if not infinite:
            self.refuse(np.isinf(values), "is infinite", "Check for a division by 0 or a log of 0.")
        return values

    def numbers_or_labels(self) -> pd.Series:
        """Floats, or a Categorical of text when the column is plainly one of labels."""
        if self.is_numeric or not self._holds_labels():
            return pd.Series(self.numbers(), name=self.name)
        labels = [str(cell) for cell in self.cells]
        self.refuse_misspelt(labels)
        used = set(labels)
        declared = [str(cell) for cell in self._declared() if str(cell) in used]
        place = {label: i for i, label in enumerate(dict.fromkeys(declared or sorted(used)))}
        codes = self.spread([place[label] for label in labels], -1, np.int64)
        return pd.Series(pd.Categorical.from_codes(codes, list(place)), name=self.name)

    def refuse_misspelt(self, labels: list[str]) -> None:
        """Given a label for each distinct cell, refuse those that may be one label in two forms."""
        broken = {label for label in labels if _CONTROL.search(label)}
        self.refuse(
            self.spread([label in broken for label in labels], False, bool),
            "has a line break, a tab or a control code inside a label: "
            + first_few(sorted(broken), 3),
            "Remove it, and any remark that follows it.",
        )
        used = set(labels)
        spellings = Counter(map(_plain_spelling, used))
        clashing = {label for label in used if spellings[_plain_spelling(label)] > 1}
        self.refuse(
            self.spread([label in clashing for label in labels], False, bool),
            "has labels that differ only by case, spacing, markup, width or a full stop: "
            + first_few(sorted(clashing)),
            "Spell each one way, with .str.lower() for case and .replace({...}) for the rest.",
        )

    def refuse_unread(self, unread: list[bool]) -> None:
        """Refuse the distinct cells marked True as not being numbers, with the likely remedy."""
        cells = [cell for cell, bad in zip(self.cells, unread, strict=True) if bad]
        if cells:
            problem, remedy = _VALUE_LABELS if self._has_value_labels() else _why_not_numbers(cells)
            rows = self.spread(unread, False, bool)
            raise self.error(rows, f"{problem}: {first_few(cells, 3)}", remedy)

    def _declared(self) -> list[Any]:
        """The categories of a Categorical, in the user's order."""
        if not isinstance(self.values.dtype, pd.CategoricalDtype):
            return []
        return [cell for cell in map(tidy, self.values.cat.categories) if cell is not None]

    def _mixes_types(self) -> bool:
        return len({isinstance(cell, str) for cell in self._declared()}) == 2

    def _has_value_labels(self) -> bool:
        """Whether it is what pandas makes of numbers of which Stata or SPSS had labelled some."""
        return self._mixes_types() and None in map(number, self.cells)

    def _holds_labels(self) -> bool:
        if self._has_value_labels():
            return False
        if any(isinstance(cell, _DATE_TYPES + _DURATION_TYPES) for cell in self.cells):
            return False
        # Otherwise no reader makes an ordered Categorical by accident, so it is the way to insist.
        if self._declared() and self.values.cat.ordered:
            # A value label may stay among the categories when its rows have been emptied.
            return not self._mixes_types() and None in map(number, self._declared())
        words = [str(cell) for cell in self.cells if number(cell) is None]
        if len(words) < len(self.cells) and all(
            word.lower() in _WORDS_FOR_GAP or _LIMIT.fullmatch(word) for word in words
        ):
            return False
        # Without plain numbers beside them, "<65" and ">=65" are the names of groups.
        forms = [_COMMA, DATE_AS_TEXT, _QUANTITY, _MARKED] + [_LIMIT] * (
            len(words) < len(self.cells)
        )
        numeric = [
            number(cell) is not None or any(form.fullmatch(str(cell)) for form in forms)
            for cell in self.cells
        ]
        in_rows = self.spread(numeric, False, bool)[~self.missing]
        return bool(words and max(np.mean(numeric), in_rows.mean()) < 0.5)


def _plain_spelling(label: str) -> str:
    words = _MARKUP.sub("", unicodedata.normalize("NFKC", label).casefold()).split()
    return " ".join(words).rstrip(".")


def _why_not_numbers(cells: list[Any]) -> tuple[str, str]:
    def found(form: re.Pattern[str]) -> bool:
        return any(isinstance(cell, str) and form.fullmatch(cell) for cell in cells)

    from_dates = "Cohort.from_dates derives times from dates; a covariate must be a number."
    if any(isinstance(cell, _DATE_TYPES) for cell in cells):
        return "holds dates", from_dates
    if any(isinstance(cell, _DURATION_TYPES) for cell in cells):
        return "holds durations", (
            "Make them numbers in the unit of the other times. For years, that is "
            "column / pd.Timedelta(days=365.25)."
        )
    if found(DATE_AS_TEXT):
        return "holds dates as text", f"Convert them with pd.to_datetime. {from_dates}"
    if found(_COMMA):
        return (
            "has commas in its numbers",
            'Read the file with pd.read_csv(..., decimal=","), or with thousands="," if the '
            "commas separate thousands. Neither converts a column that also holds text, such as "
            '"<0,05": there, use .str.replace(",", "."), or .str.replace(",", "") for thousands.',
        )
    if found(_LIMIT):
        return (
            "has values that are not plain numbers",
            "A value beyond an assay limit can be used only in a marker. In a time or a "
            "covariate, replace it with a number, such as the limit. A gap in its place would be "
            "modelled like any other, not as a value beyond the limit.",
        )
    plainly = "Write each number plainly, as in -1.5. " * found(_MARKED)
    return (
        "has values that are not numbers",
        f"{plainly}Remove units and other text, and make gaps NaN, as with "
        "pd.read_csv(..., na_values=). "
        "If a covariate really holds labels, say so with pd.Categorical(..., ordered=True).",
    )


def counted(count: int | np.integer, noun: str) -> str:
    """``1 exam``, ``1,200 exams``."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def codes_of(frame: pd.DataFrame) -> list[np.ndarray]:
    """The ``codes`` of each column, by which rows can be compared whatever they hold."""
    return [Column("", "", values, np.empty(0)).codes() for _, values in frame.items()]


def repeats(keys: list[np.ndarray], columns: pd.DataFrame) -> np.ndarray:
    """The rows that equal an earlier one in the keys and in all these columns."""
    return pd.DataFrame(dict(enumerate([*keys, *codes_of(columns)]))).duplicated().to_numpy()
