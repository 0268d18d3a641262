"""Covariate profiles: imagined subjects, for whom a fit's curves are given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mcicjm.data import CENSORED, Cohort
from mcicjm.data.additions import with_entry
from mcicjm.data.tables import as_pandas
from mcicjm.design import Design
from mcicjm.design.expressions import variable_name
from mcicjm.design.factors import Factor
from mcicjm.design.frames import label, unseen_levels
from mcicjm.errors import DataError, Problems, suggest
from mcicjm.spec.base import is_number

type Profiles = Mapping[str, Any] | Sequence[Mapping[str, Any]] | pd.Series | pd.DataFrame | None


def variables_of(factors: Iterable[Factor]) -> list[str]:
    """The covariates that these factors read."""
    return list(dict.fromkeys(name for f in factors for name in [*f.covariates, *f.paths]))


def family_columns(design: Design, marker: str) -> list[str]:
    """The columns that a marker's family reads, such as a number of trials."""
    return [c for c in design.markers[marker].family.columns().values() if isinstance(c, str)]


def typical_values(design: Design) -> dict[str, Any]:
    """Each covariate's mean in the fitted cohort, or its commonest label.

    The mean of numeric codes is no code, so those take the level nearest to it.
    """
    factors = design.factors()
    typical = {name: design.kinds[name].typical for name in variables_of(factors)}
    for marker in design.markers:
        for name in family_columns(design, marker):
            known = design.kinds.get(name)
            typical.setdefault(name, max(round(float(known.typical)), 1) if known else 1)
    codes: dict[Any, Sequence[Any]] = {item.name: item.levels for item in design.incomplete}
    for factor in factors:
        if factor.is_category:
            codes[variable_name(factor.expression.tree)] = factor.names
    for name, levels in codes.items():
        if levels and name in typical and not design.kinds[name].levels:
            numbers = np.array(levels, float)
            typical[name] = float(numbers[np.abs(numbers - float(typical[name])).argmin()])
    return typical


def _rows(profile: Profiles) -> tuple[Sequence[Mapping[str, Any]], pd.Index | None]:
    profile = as_pandas(profile)
    if isinstance(profile, pd.Series):
        profile = profile.to_dict()
    if isinstance(profile, Mapping) and any(map(pd.api.types.is_list_like, profile.values())):
        try:
            profile = pd.DataFrame(dict(profile))
        except (ValueError, TypeError):
            raise DataError("The lists in profile must be flat and equally long.") from None
    if isinstance(profile, pd.DataFrame):
        rows, index = [dict(row) for _, row in profile.astype(object).iterrows()], profile.index
        if rows:
            return rows, index if index.is_unique and index.nlevels == 1 else None
    elif profile is None or isinstance(profile, Mapping):
        return [profile or {}], None
    elif isinstance(profile, list | tuple) and {isinstance(p, Mapping) for p in profile} == {True}:
        return list(profile), None
    raise DataError(
        'profile must be a dict of covariates such as {"age": 60}, a list of such dicts, or a '
        "DataFrame with at least one row."
    )


def _checked(name: str, value: Any, levels: Sequence[str]) -> Any:
    value = float(value) if isinstance(value, bool | np.bool_) else value
    if levels and (isinstance(value, str) or is_number(value)):
        known = {level.casefold(): level for level in levels}
        if (key := label(value).strip().casefold()) not in known:
            raise unseen_levels(name, [value], levels)
        return known[key]
    if not is_number(value):
        raise DataError(
            f"In profile, {name!r} must be {'a label' if levels else 'a finite number'}, not "
            f"{value!r}. Leave it out to use its typical value."
        )
    return float(value)


def complete_profiles(design: Design, profile: Profiles) -> pd.DataFrame:
    """A row per profile with every covariate of the model, typical where it is not stated.

    A DataFrame keeps its index if that is unique. Other profiles are numbered from 0.
    """
    rows, index = _rows(profile)
    typical, problems = typical_values(design), Problems()
    completed = [dict(typical) for _ in rows]
    for row, values in zip(rows, completed, strict=True):
        for name, value in row.items():
            with problems.collect():
                if name not in typical:
                    raise DataError(
                        f"profile has {name!r}, which is no covariate of the model. "
                        f"{suggest(name, typical)}"
                    )
                kind = design.kinds.get(name)
                values[name] = _checked(name, value, kind.levels if kind else ())
    problems.raise_any()
    return pd.DataFrame(completed, pd.RangeIndex(len(rows)) if index is None else index)


def profile_cohort(
    design: Design, profile: Profiles, times: ArrayLike = (), start: float | None = None
) -> Cohort:
    """A cohort with a subject per profile, with ids 0, 1, ... in the profiles' order.

    Each enters at ``start``, by default the fit's. It has a visit with no readings then and at
    each of ``times``, no exam and no event, and is followed to the last visit. Covariates that may
    change are held at the profile's value.
    """
    subjects = complete_profiles(design, profile).reset_index(drop=True)
    for name in subjects.columns:
        if name in design.kinds and (levels := design.kinds[name].levels):
            subjects[name] = pd.Categorical(subjects[name], levels, ordered=True)
    start = design.clock.start if start is None else start
    ids, visits = np.arange(len(subjects)), np.union1d(times, [start])
    id, time = design.id_name, design.time_name
    keys = {id: np.repeat(ids, len(visits)), time: np.tile(visits, len(ids))}
    readings = [name for response in design.responses.values() for name in response.variables]
    measurements = pd.DataFrame(dict.fromkeys(readings, np.nan) | keys)
    exams = pd.DataFrame({id: ids[:0], time: visits[:0], "positive": np.zeros(0, bool)})
    roles: dict[str, Any] = {"id": id, "time": time, "unit": design.unit, "genuine": True}
    if "status" in subjects:  # as a covariate, so the real status needs another column
        subjects["end status"], roles["status"] = CENSORED, "end status"
    subjects = subjects.assign(**{id: ids, time: visits[-1]})
    return with_entry(Cohort(subjects, measurements, exams, **roles), start)
