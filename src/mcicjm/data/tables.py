"""A user's table as it arrives: its columns, its empty rows, and whose each row is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data.columns import Column, codes_of, counted, number, repeats, tidy
from mcicjm.errors import DataError, Problems, first_few, suggest

_SHARED = {
    "id": " (the same in every table)",
    "time": " (the same in measurements and exams)",
}
_TOTALS = ("total", "totals", "grand total", "sum")
_COPIES = "These rows are exact copies, so nothing is lost by .drop_duplicates()."
_OTHER_SHAPES = (
    "Their rows differ, so keeping one of each could lose events or follow-up. If they are "
    "(start, stop] intervals, use Cohort.from_episodes. If they are visits, each with the "
    "subject's outcome, use Cohort.from_table. Otherwise correct them to one row per subject."
)


def respelt(name: str, known: Iterable[Any]) -> list[Any]:
    """The known names that are this one but for case and padding."""
    return [x for x in known if str(x).strip().casefold() == str(name).strip().casefold()]


def name_advice(name: str, known: Iterable[Any]) -> str:
    """What an unknown name may have meant."""
    known = list(dict.fromkeys(known))
    if near := respelt(name, known):
        padded = str(near[0]) != str(near[0]).strip()
        strip = " Remove the padding with .rename(columns=str.strip)." if padded else ""
        return f"Did you mean {near[0]!r}?{strip}"
    advice = suggest(name, known)
    # A formula reads alk.phos as an attribute of alk.
    if longer := [x for x in known if str(x).startswith((f"{name}.", f"{name} ", f"{name}-"))]:
        return f'In a formula, write the column {longer[0]!r} as Q("{longer[0]}"). {advice}'
    if "Unnamed: 1" in known:
        return f"{advice} If the file has lines above its header, read it with skiprows=."
    return advice


def as_pandas(table: Any) -> Any:
    """A Polars or Arrow table as a DataFrame, and anything else as it is."""
    is_other = hasattr(table, "__arrow_c_stream__") and not isinstance(table, pd.DataFrame)
    if not (is_other and hasattr(table, "columns")):
        return table

    import pyarrow

    return pyarrow.table(table).to_pandas(date_as_object=False, integer_object_nulls=True)


def pick(table: str, frame: pd.DataFrame, name: str, ids: np.ndarray) -> Column:
    """The one column of that name."""
    places = [i for i, column in enumerate(frame.columns) if column == name]
    if not places:
        raise DataError(f"{table} has no column {name!r}. {name_advice(name, frame.columns)}")
    if len(places) > 1:
        raise DataError(f"{table} has {len(places)} columns named {name!r}. Keep one of them.")
    return Column(table, name, frame.iloc[:, places[0]], ids)


@dataclass(frozen=True, eq=False)
class Table:
    """A table that has the columns asked for, and an id in every row."""

    name: str
    frame: pd.DataFrame
    id: Column
    notes: tuple[str, ...]

    @classmethod
    def open(
        cls,
        name: str,
        frame: Any,
        id: str,
        required: Iterable[tuple[str, str]] = (),
        optional: Sequence[tuple[str, str]] = (),
    ) -> Table:
        """Check a frame's layout. Each column comes paired with the option that names it."""
        frame = as_pandas(frame)
        if not isinstance(frame, pd.DataFrame):
            raise DataError(
                f"{name} must be a pandas, Polars or Arrow table, not {type(frame).__name__}. Read "
                "a file with pd.read_csv, convert a dict with pd.DataFrame, and .collect() a lazy "
                "table."
            )
        required = [("id", id), *required]
        wanted = [column for _, column in [*required, *optional]]
        levels = [x for x in frame.index.names if x in wanted and x not in frame.columns]
        frame = frame.reset_index(levels) if levels else frame
        # A column "Status" must not make this a table without a status.
        required += [pair for pair in optional if respelt(pair[1], frame.columns)]
        _check_columns(name, frame, required)
        frame = frame.reset_index(drop=True)

        no_id = pick(name, frame, id, np.empty(0)).missing
        notes: tuple[str, ...] = ()
        if no_id.any():
            blank = frame[no_id].astype(object).map(tidy).isna().all(axis=1).to_numpy()
            if not blank.all():
                rows = np.flatnonzero(no_id)[~blank]
                raise DataError(
                    f"{name}[{id!r}] is missing in {counted(len(rows), 'row')} (at position "
                    f"{first_few(rows)}, counting from 0). Give each row an id, or remove it, as "
                    "with a row of units or of totals."
                )
            frame = frame[~no_id].reset_index(drop=True)
            # The empty rows are what made pandas read whole-number ids as floats.
            if frame[id].dtype.kind == "f" and all(map(_is_whole, frame[id].unique())):
                frame[id] = frame[id].astype(np.int64)
            notes = (f"Ignored {counted(len(blank), 'empty row')} of {name}.",)
        return cls(name, frame, pick(name, frame, id, frame[id].to_numpy()), notes)

    def __contains__(self, name: object) -> bool:
        return name in list(self.frame.columns)

    def __getitem__(self, name: str) -> Column:
        return pick(self.name, self.frame, name, self.id.ids)

    def take(self, rows: np.ndarray) -> Table:
        frame = self.frame.iloc[rows].reset_index(drop=True)
        id = pick(self.name, frame, self.id.name, self.id.ids[rows])
        return Table(self.name, frame, id, self.notes)

    @cached_property
    def keys(self) -> pd.Index:
        """For a table of subjects, each row's id as the text by which it is matched."""
        if self.frame.empty:
            raise DataError(f"{self.name} has no rows. Give one row per subject.")
        keys = pd.Index(self.id.spread(_keys(self.id), None, object), dtype=object)
        self.id.refuse(
            keys.str.casefold().isin(_TOTALS), "names a row of totals", "Remove that row."
        )
        if (repeated := keys.duplicated(keep=False)).any():
            distinct = ~repeats([], self.frame[repeated])
            are_copies = keys[repeated][distinct].is_unique
            raise self.id.error(repeated, "repeats an id", _COPIES if are_copies else _OTHER_SHAPES)
        return keys

    def groups(self) -> tuple[np.ndarray, int]:
        """For a table with several rows a subject, each row's subject, and how many there are."""
        if self.frame.empty:
            raise DataError(f"{self.name} has no rows.")
        codes, found = pd.factorize(np.array(_keys(self.id), object))
        return self.id.spread(codes, -1, np.int64), len(found)

    def order(self) -> np.ndarray:
        """For a table of subjects, the rows in order of id."""
        ids = self.id.values.tolist()
        values = self.keys.tolist() if any(isinstance(x, str) for x in ids) else ids
        return np.array(sorted(range(len(ids)), key=values.__getitem__), dtype=np.int64)

    def owners(self, subjects: Table) -> np.ndarray:
        """For each row, the row of ``subjects`` that it belongs to."""
        found = subjects.keys.get_indexer(pd.Index(_keys(self.id), dtype=object))
        owners = self.id.spread(found, -1, np.int64)
        self.id.refuse(
            owners < 0,
            "has ids that are not in subjects",
            f"Add those subjects or remove their rows. The ids in subjects look like "
            f"{first_few(subjects.id.ids[:3])}; if the spelling differs, as with leading zeros, "
            f"read every table with dtype={{{self.id.name!r}: str}}, and restore any zeros that a "
            "file has lost with .str.zfill.",
        )
        return owners


def open_tables(
    id: str,
    frames: Mapping[str, Any],
    required: Mapping[str, Iterable[tuple[str, str]]],
    problems: Problems,
    optional_in_subjects: Sequence[tuple[str, str]] = (),
) -> dict[str, Table]:
    """Open each table that was given. One that cannot be opened is a problem, and is left out."""
    tables = {}
    for name, frame in frames.items():
        if frame is not None or name == "subjects":
            optional = optional_in_subjects if name == "subjects" else ()
            with problems.collect():
                tables[name] = Table.open(name, frame, id, required[name], optional)
    return tables


def _check_columns(name: str, frame: pd.DataFrame, required: list[tuple[str, str]]) -> None:
    if isinstance(frame.columns, pd.MultiIndex):
        raise DataError(f"{name} has several levels of column names. Give each column one name.")
    absent = [(option, column) for option, column in required if column not in list(frame.columns)]
    if absent and frame.shape[1] == 1:
        header = str(frame.columns[0])
        for separator in ";\t|, ":
            if separator in header:
                raise DataError(
                    f"{name} has the single column {header!r}, so its file was not split into "
                    f"columns. Read it with pd.read_csv(..., sep={separator!r}), and with "
                    "skiprows= if there are lines above the header."
                )
    if absent and _names_in_a_row(frame, {column for _, column in required}):
        raise DataError(
            f"{name} has its column names in a row, under the header "
            f"{first_few(frame.columns, 3)}. Pass over the lines above them with "
            "pd.read_csv(..., skiprows=)."
        )
    if absent:
        raise DataError(
            *(
                f"{name} has no column {column!r}. Name the right one with {option}="
                + f"{_SHARED.get(option, '')}. "
                + name_advice(column, frame.columns)
                for option, column in absent
            )
        )


def _names_in_a_row(frame: pd.DataFrame, names: set[str]) -> bool:
    # Under a line with fewer fields, read_csv makes the leading columns the index.
    top = frame.head(20)
    cells = np.hstack([top.index.to_frame().to_numpy(object), top.to_numpy(object)])
    return any(names <= set(map(str, row)) for row in cells)


def _is_whole(value: Any) -> bool:
    return float(value).is_integer() and abs(value) < 2**53


def id_key(id: Any) -> str:
    """The text by which an id is matched, the same for 7, 7.0 and "7" but not for "007"."""
    id = tidy(id)
    if isinstance(id, str | int):
        return str(id)
    return str(int(id)) if number(id) is not None and _is_whole(id) else str(id)


def _keys(ids: Column) -> list[str]:
    exact_up_to = 2**24 if is_single_precision(ids) else 2**53
    rounded = [isinstance(cell, float) and abs(cell) >= exact_up_to for cell in ids.cells]
    ids.refuse(
        ids.spread(rounded, False, bool),
        "has ids too long to be held as floats",
        f"Digits may have been lost. Read the ids as text, with dtype={{{ids.name!r}: str}}.",
    )
    return [id_key(cell) for cell in ids.cells]


def is_single_precision(column: Column) -> bool:
    dtype = column.values.dtype
    return dtype.kind == "f" and dtype.itemsize < 8


def row_order(keys: list[np.ndarray], others: pd.DataFrame) -> np.ndarray:
    """Rows in order of the keys, with ties settled by the rows' contents and not their places."""
    order = np.lexsort(keys[::-1])
    same = np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys])
    if same.any():
        tied = np.append(same, False) | np.append(False, same)
        rows = order[tied]
        by_name = sorted(range(others.shape[1]), key=lambda i: str(others.columns[i]))
        contents = [np.where(x < 0, len(rows), x) for x in codes_of(others.iloc[rows, by_name])]
        order[tied] = rows[np.lexsort(([key[rows] for key in keys] + contents)[::-1])]
    return order
