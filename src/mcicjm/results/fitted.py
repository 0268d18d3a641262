"""A fit's draws per subject, matched to the cases of a cohort."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.design import Arrays
from mcicjm.design.frames import Frame
from mcicjm.errors import DataError, ModelError, first_few
from mcicjm.fits import design_of
from mcicjm.fits.format import EFFECTS, IMPUTED
from mcicjm.fits.totals import id_keys, other_records, positions_in
from mcicjm.results.draws import pick_draws
from mcicjm.results.subjects import JointDraws


class Fitted(NamedTuple):
    """By draw: parameters, the cases' random effects, and each numeric covariate that has gaps."""

    vectors: np.ndarray
    effects: np.ndarray
    completed: dict[str, np.ndarray]


class FittedDraws:
    """At most ``draws`` joint draws of the parameters and of what is drawn per subject."""

    def __init__(self, idata: xr.DataTree, draws: int | None) -> None:
        self.design, self._idata = design_of(idata), idata
        if self.design.effects or self.design.incomplete:
            self._joint = JointDraws(idata, draws)
            self.vectors = self._joint.vectors
        else:
            self.vectors = pick_draws(idata, draws)
        if self.design.effects:
            self._effects = self._joint.variable(EFFECTS, "effect", "subject")
            names, held = [e.name for e in self.design.effects], self._effects.get_index("effect")
            if not held.is_unique or (order := held.get_indexer(names)).min() < 0:
                raise ModelError(
                    f"The fit must hold each of the random effects {first_few(names, 8)} once, but "
                    f"it holds {first_few(held, 8)}. Use the whole fit."
                )
            self._order = order

    def positions(self, cohort: Cohort) -> np.ndarray:
        """Where each subject of a conformed cohort stands in the fit. Others are refused."""
        drawn = self.design.effects or self.design.incomplete
        if not drawn or "subject" not in self._joint.group.coords:
            return np.arange(len(cohort))
        positions = positions_in(self._idata, cohort)
        if (positions < 0).any():
            raise DataError(
                f"The fit has no subject with id {first_few(cohort.ids[positions < 0])}. Pass the "
                "cohort that was fitted, or use predict_marker for new subjects."
            )
        if (other := other_records(self._idata, cohort)).any():
            raise DataError(
                f"The record of id {first_few(cohort.ids[other])} is not the one that was "
                "fitted. Pass whole subjects of that cohort, or use predict_marker for others."
            )
        return positions

    def _imputed(self, name: str, cohort: Cohort, rows: np.ndarray) -> np.ndarray:
        """The draws for a covariate's gaps, which are at these subjects or visits."""
        k, item = next((k, i) for k, i in enumerate(self.design.incomplete) if i.name == name)
        found = self._joint.variable(f"{IMPUTED}_{k}", f"gap_{k}")
        owner = id_keys(cohort.ids).get_indexer(id_keys(np.atleast_1d(found[f"gap_{k}_subject"])))
        time = np.atleast_1d(found[f"gap_{k}_time"]) if item.per_visit else np.zeros(len(owner))
        gaps = np.lexsort((time, owner))[(owner < 0).sum() :]
        same = np.array_equal(owner[gaps], cohort.visit_subject[rows] if item.per_visit else rows)
        if not same or (item.per_visit and not np.allclose(time[gaps], cohort.visit_time[rows])):
            raise DataError(
                f"The gaps in {name!r} are not those that the fit imputed. Pass the cohort that "
                "was fitted, or whole subjects from it."
            )
        return self._joint.flat(found.isel({f"gap_{k}": gaps}))

    def of(self, arrays: Arrays) -> Fitted:
        table = arrays.table
        effects = np.zeros((len(self.vectors), 0, len(table)))
        subjects = self.positions(table.cohort)[table.subject]
        if self.design.effects:
            effects = self._joint.flat(self._effects.isel(subject=subjects))[:, self._order]
        completed = {}
        for gaps in arrays.gaps:
            values = self._imputed(gaps.item.name, table.cohort, gaps.source)
            if len(gaps.source):
                completed[gaps.item.name] = np.tile(gaps.known, (len(values), 1))
                completed[gaps.item.name][:, gaps.places] = values[:, gaps.noise]
        return Fitted(self.vectors, np.ascontiguousarray(effects), completed)

    def rows_drawn(self, arrays: Arrays, frame: Frame) -> np.ndarray:
        """At each draw, the rows of a frame whose missing categories are filled in as drawn."""
        table, categories = arrays.table, [item for item in self.design.incomplete if item.levels]
        drawn = np.ones((len(self.vectors) if categories else 1, len(frame)), bool)
        for item in categories:
            place = frame.slot if item.per_visit else frame.case
            if place is None:
                continue
            origin = table.visit if item.per_visit else table.subject
            filled = table.values(item.name)
            gap = pd.isna(self.design.table(table.cohort).values(item.name))[origin]
            gap &= ~pd.isna(filled)
            sources = np.unique(origin[gap])
            levels = self._imputed(item.name, table.cohort, sources)
            rows = np.flatnonzero(gap[place])
            own = pd.Index(item.levels).get_indexer(filled[place[rows]])
            drawn[:, rows] &= levels[:, np.searchsorted(sources, origin[place[rows]])] == own
        return np.nonzero(drawn)[1].reshape(len(drawn), -1)
