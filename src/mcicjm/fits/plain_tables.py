"""Cohorts and tables in a plain form that JSON holds exactly, and from which nothing is run."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mcicjm.data import Cohort
from mcicjm.data.limits import Limits
from mcicjm.data.records import Lifted, Records, Roles, Rows
from mcicjm.design.extrapolation import warn
from mcicjm.errors import DataWarning
from mcicjm.spec import from_plain, to_plain
from mcicjm.spec.base import Spec

_PARTS: dict[str, Any] = {kind.__name__: kind for kind in (Records, Roles, Rows, Limits, Lifted)}
# What a cell may be that JSON lacks, and that its own text gives back. Subclasses come first.
_FROM_TEXT: dict[type, Callable[[str], Any]] = {
    type(pd.NA): lambda text: pd.NA,
    type(pd.NaT): lambda text: pd.NaT,
    pd.Timestamp: pd.Timestamp,
    pd.Timedelta: pd.Timedelta,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
}


def encode(value: Any) -> Any:
    """JSON's own values stay as they are. Anything else is a list that begins with its kind."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.bool_() | np.integer() | np.floating() if not isinstance(value, np.timedelta64):
            return value.item()
        case Cohort():
            return ["cohort", encode(value._records)]
        case Spec():
            return ["spec", to_plain(value)]
        case pd.DataFrame():
            columns = [_column(column) for _, column in value.items()]
            return ["frame", columns, *map(encode, (value.index, value.columns, value.attrs))]
        case pd.Series():
            return ["series", _column(value), encode(value.index), encode(value.name)]
        case pd.RangeIndex():
            return ["range", value.start, value.stop, value.step, encode(value.name)]
        case pd.MultiIndex():
            return ["levels", *(encode(value.get_level_values(k)) for k in range(value.nlevels))]
        case pd.Index():
            return ["index", _column(value), encode(value.name)]
        case np.ndarray():
            cells = value.astype(np.int64) if value.dtype.kind in "mM" else value
            return ["array", value.dtype.str, encode(cells.tolist())]
        case Mapping():
            return ["dict", *([encode(key), encode(item)] for key, item in value.items())]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", *map(encode, value)]
        case pd.Interval():
            return ["interval", encode(value.left), encode(value.right), value.closed]
        case _ if type(value) in _PARTS.values():
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return ["part", type(value).__name__, encode(fields)]
    for kind in _FROM_TEXT:
        if isinstance(value, kind):
            return ["text", kind.__name__, str(value)]
    warn(f"A table holds a {type(value).__name__}, which is kept only as its text.", DataWarning)
    return str(value)


def _column(values: pd.Series | pd.Index) -> list[Any]:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = pd.Categorical(values).codes.tolist()
        return ["category", codes, encode(dtype.categories), bool(dtype.ordered)]
    if isinstance(dtype, np.dtype) and dtype.kind in "mM":
        return ["column", encode(values.to_numpy()), str(dtype)]
    if isinstance(dtype, pd.DatetimeTZDtype):
        utc = pd.DatetimeIndex(values).tz_convert(None).to_numpy()
        return ["zoned", encode(utc), str(dtype.tz)]
    # Text may have come from Arrow, which the reader need not have.
    name = "string" if str(dtype).endswith("string[pyarrow]") else str(dtype)
    return ["column", encode(values.tolist()), name]


def decode(plain: Any) -> Any:
    """Undo ``encode``."""
    match plain:
        case None | bool() | int() | float() | str():
            return plain
        case ["cohort", records]:
            return Cohort._of(decode(records))
        case ["spec", fields]:
            return from_plain(fields)
        case ["frame", columns, index, names, attrs]:
            rows = decode(index)
            frame = pd.DataFrame(dict(enumerate(map(decode, columns))), pd.RangeIndex(len(rows)))
            frame.index, frame.columns, frame.attrs = rows, decode(names), decode(attrs)
            return frame
        case ["series", column, index, name]:
            series = decode(column).set_axis(decode(index))
            series.name = decode(name)
            return series
        case ["range", start, stop, step, name]:
            return pd.RangeIndex(start, stop, step, name=decode(name))
        case ["levels", *levels]:
            return pd.MultiIndex.from_arrays([*map(decode, levels)])
        case ["index", column, name]:
            values = decode(column)
            return pd.Index(values, values.dtype, name=decode(name))
        case ["array", dtype, cells]:
            return np.array(decode(cells), dtype)
        case ["category", codes, categories, ordered]:
            return pd.Series(pd.Categorical.from_codes(codes, decode(categories), ordered))
        case ["zoned", utc, zone]:
            return pd.Series(decode(utc)).dt.tz_localize("UTC").dt.tz_convert(zone)
        case ["column", cells, dtype]:
            return pd.Series(decode(cells), dtype=dtype)
        case ["dict", *items]:
            return {decode(key): decode(item) for key, item in items}
        case ["list", *items]:
            return [*map(decode, items)]
        case ["tuple", *items]:
            return tuple(map(decode, items))
        case ["interval", left, right, closed]:
            return pd.Interval(decode(left), decode(right), closed)
        case ["part", kind, fields]:
            return _PARTS[kind](**decode(fields))
        case ["text", name, text]:
            return {kind.__name__: read for kind, read in _FROM_TEXT.items()}[name](text)
    raise ValueError("a table's contents have no meaning")
