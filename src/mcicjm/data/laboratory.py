"""Measurements with a row per laboratory result, restated with a column per test."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from mcicjm.data.columns import Column
from mcicjm.data.constants import Constancy, one_row_each
from mcicjm.data.limits import Limits
from mcicjm.data.records import Rows
from mcicjm.data.tables import id_key, pick, row_order
from mcicjm.errors import DataError, first_few

MOST_CELLS = 100_000_000


def widen(
    rows: Rows,
    ids: np.ndarray,
    long: tuple[str, str],
    limits: Mapping[str, Limits],
    reserved: Collection[str],
) -> tuple[Rows, dict[str, Limits]]:
    """A row per visit, and the limits under the new names of their columns.

    A second result of one test at one time gets a row of its own. A column that differs between a
    visit's results, or that holds limits, becomes one for each test, such as ``psa_unit``.
    """
    rows = rows.take(row_order([rows.subject, rows.time], rows.others))
    test_column, value = (pick("measurements", rows.others, x, ids[rows.subject]) for x in long)
    test, tests = _tests(test_column)
    keys = pd.DataFrame({"subject": rows.subject, "time": rows.time, "test": test})
    keys["repeat"] = keys.groupby(list(keys)).cumcount()
    visit = keys.groupby(["subject", "time", "repeat"]).ngroup().to_numpy()
    first = np.unique(visit, return_index=True)[1]

    of_limits = {name for own in limits.values() for name in own.columns()}
    shared, by_test = {}, {"": value}
    for name in rows.others.columns.drop(list(long)):
        column = pick("measurements", rows.others, name, value.ids)
        constancy = Constancy.of(column, visit, len(first))
        if constancy.differs.any() or name in of_limits:
            by_test[f"_{name}"] = column
        else:
            shared[name] = one_row_each(column, constancy)
    if (cells := len(first) * len(tests) * len(by_test)) > MOST_CELLS:
        raise DataError(
            f"With a column for each of its {len(tests):,} tests, measurements would have "
            f"{cells:,} cells, and at most {MOST_CELLS:,} are allowed. Keep only the tests and the "
            "columns that you need."
        )
    names = [name + suffix for name in tests for suffix in by_test]
    if taken := [name for name in names if name in {*shared, *reserved}]:
        raise DataError(
            f"{test_column} has a test that would take the name of another column: "
            f"{first_few(taken)}. Rename the test or that column."
        )
    results = [np.flatnonzero(test == k) for k in range(len(tests))]
    wide = {
        name + suffix: column.values.iloc[own].set_axis(visit[own]).reindex(range(len(first)))
        for name, own in zip(tests, results, strict=True)
        for suffix, column in by_test.items()
    }
    visits = replace(rows.take(first), others=pd.DataFrame(wide | shared))
    return visits, {name: own.renamed(f"{name}_") for name, own in limits.items()}


def _tests(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each row's test, as a position among the sorted names."""
    column.refuse(column.missing, "is missing", "Give the test's name, or remove the row.")
    spelt = [id_key(cell) for cell in column.cells]
    names = sorted(set(spelt))
    column.refuse_misspelt(spelt)
    return column.spread(pd.Index(names).get_indexer(spelt), -1, np.int64), names
