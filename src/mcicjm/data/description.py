"""A cohort in words and in a paper's descriptive table."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from mcicjm.data.columns import counted
from mcicjm.data.records import Records, tally
from mcicjm.data.variables import find_variable
from mcicjm.errors import DataError, first_few

_MOST_LEVELS = 20
_MEDIAN = "median (IQR)"

# A row of the table: its variable, its statistic, and its cell for a mask of subjects.
type _Line = tuple[str, str, Callable[[np.ndarray], str]]


def overview(records: Records) -> list[tuple[str, str]]:
    """The headings and lines that a cohort prints as."""
    length, unit = records.exit - records.entry, f" {records.unit}" if records.unit else ""
    lines = []
    if len(length):
        span = f"median {_figure(np.median(length))}, longest {_figure(length.max())}{unit}"
        if delayed := int((records.entry > 0).sum()):
            span += f"; delayed entry for {delayed:,}"
        lines.append(("follow-up", span))
    for events, watched in _early_watches(records):
        median, early = _figure(np.median(watched)), (watched < length).sum()
        lines.append(("watched", f"for {events}: median {median}{unit}; ends early for {early:,}"))
    if records.status is not None:
        lines.append(("status", tally(records.status)[2:-1]))
    if names := records.names("subjects"):
        lines.append(("covariates", first_few(names, 12)))
    if records.visits.given:
        names = records.names("measurements")
        of = f" of {first_few(names, 12)}" if names else ""
        lines.append(("measurements", counted(len(records.visits), "visit") + of))
    if records.exams.given:
        lines.append(
            ("exams", f"{len(records.exams):,}, {records.exams.positive.sum():,} positive")
        )
    return lines + [("note", note) for note in records.notes]


def _early_watches(records: Records) -> Iterator[tuple[str, np.ndarray]]:
    """The events that were not watched for to everyone's exit, and for how long they were."""
    named = [event for event in records.watched if event]
    for event in records.watched:
        if ((end := records.watched_until(event)) < records.exit).any():
            others = f"all but {', '.join(named)}" if named else "events"
            yield event or others, end - records.entry


def _title(records: Records) -> str:
    return f"Cohort of {counted(len(records.ids), 'subject')}"


def as_text(records: Records) -> str:
    return "\n".join([_title(records), *(f"  {key:<14}{text}" for key, text in overview(records))])


def as_html(records: Records) -> str:
    left = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {left}>{key}</th><td {left}>{html.escape(text)}</td></tr>"
        for key, text in overview(records)
    )
    return f"<table><caption {left}><b>{_title(records)}</b></caption>{rows}</table>"


def describe(records: Records, by: str | None) -> pd.DataFrame:
    """One column for everyone and one per group, with the cells as text."""
    groups = [("all", np.ones(len(records.ids), dtype=bool))]
    if by is not None:
        groups += _groups(records, by)
    lines = list(_lines(records))
    return pd.DataFrame(
        [[cell(members) for _, members in groups] for _, _, cell in lines],
        index=pd.MultiIndex.from_tuples([x[:2] for x in lines], names=["variable", "statistic"]),
        columns=pd.Index([label for label, _ in groups], name=by),
    )


def _groups(records: Records, by: str) -> list[tuple[str, np.ndarray]]:
    if by == records.roles.status and records.status is not None:
        table, values = "subjects", pd.Series(records.status)
    else:
        table, values = find_variable(records, by)
    if table != "subjects":
        raise DataError(f"by={by!r} needs one value for each subject. Give it in subjects.")
    levels = pd.Categorical(values)
    groups = [
        (level if isinstance(level, str) else f"{level:.15g}", levels.codes == code)
        for code, level in enumerate(levels.categories)
    ]
    return groups + ([("missing", levels.codes < 0)] if values.isna().any() else [])


def _lines(records: Records) -> Iterator[_Line]:
    size = len(records.ids)
    unit = f", {records.unit}" if records.unit else ""
    yield "subjects", "n", partial(_total, np.ones(size))
    if records.entry.any():
        yield f"entry{unit}", _MEDIAN, partial(_median, records.entry)
    yield f"follow-up{unit}", _MEDIAN, partial(_median, records.exit - records.entry)
    for events, watched in _early_watches(records):
        yield f"follow-up for {events}{unit}", _MEDIAN, partial(_median, watched)
    if records.status is not None:
        yield from _covariate(records.roles.status, pd.Series(pd.Categorical(records.status)))
    for name in records.names("subjects"):
        # A column that is neither numbers nor labels, such as a date, has no line.
        with suppress(DataError):
            yield from _covariate(str(name), records.column("subjects", name).numbers_or_labels())
    for table, rows in (("measurements", records.visits), ("exams", records.exams)):
        if rows.given:
            counts = np.bincount(rows.subject, minlength=size)
            yield table, "n", partial(_total, counts)
            yield table, f"per subject, {_MEDIAN}", partial(_median, counts)
    if records.exams.given:
        positives = np.bincount(records.exams.subject[records.exams.positive], minlength=size)
        yield "exams", "subjects with a positive, n (%)", partial(_share, (positives > 0) * 1.0)
    for name in records.names("measurements"):
        if name not in records.names("subjects"):
            with suppress(DataError):
                yield from _marker(records, name)


def _covariate(name: str, values: pd.Series) -> Iterator[_Line]:
    gaps = values.isna().to_numpy()
    if gaps.all():
        return
    if values.dtype == float:
        yield _numeric(name, "", values.to_numpy(), values.to_numpy())
    elif len(values.cat.categories) > _MOST_LEVELS:
        yield name, "distinct values, n", lambda members: f"{values[members].nunique():,}"
    else:
        for level in values.cat.categories:
            yield name, f"{level}, n (%)", partial(_share, np.where(gaps, np.nan, values == level))
    if gaps.any():
        yield name, "missing, n", partial(_total, gaps)


def _marker(records: Records, name: str) -> Iterator[_Line]:
    readings, subject, size = records.readings(name), records.visits.subject, len(records.ids)
    observed = np.flatnonzero(readings.observed)
    if not len(observed):
        return
    yield str(name), "readings, n", partial(_total, np.bincount(subject[observed], minlength=size))
    if readings.censored.any():
        censored = np.bincount(subject[readings.censored], minlength=size)
        yield str(name), "censored readings, n", partial(_total, censored)
    owners, first = np.unique(subject[observed], return_index=True)
    # The quartiles of the exact readings alone would be biased.
    if readings.exact[observed[first]].all():
        values = np.full(size, np.nan)
        values[owners] = readings.lower[observed[first]]
        yield _numeric(str(name), "first reading, ", values, readings.lower)


def _numeric(name: str, prefix: str, values: np.ndarray, possible: np.ndarray) -> _Line:
    if np.isin(possible[~np.isnan(possible)], (0, 1)).all():
        return name, f"{prefix}n (%)", partial(_share, values)
    return name, f"{prefix}{_MEDIAN}", partial(_median, values)


def _total(counts: np.ndarray, members: np.ndarray) -> str:
    return f"{int(counts[members].sum()):,}"


def _share(indicator: np.ndarray, members: np.ndarray) -> str:
    known = indicator[members & ~np.isnan(indicator)]
    return f"{int(known.sum()):,} ({known.mean():.1%})" if len(known) else ""


def _median(values: np.ndarray, members: np.ndarray) -> str:
    known = values[members & ~np.isnan(values)]
    if not len(known):
        return ""
    lower, median, upper = map(_figure, np.quantile(known, [0.25, 0.5, 0.75]))
    return f"{median} ({lower} to {upper})"


def _figure(value: float) -> str:
    """Three significant digits, or all those before the decimal point."""
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
