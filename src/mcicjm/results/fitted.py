"""A fit's draws per subject, matched to the cases of a cohort."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.data.tables import id_key
from mcicjm.design import Arrays
from mcicjm.design.frames import Frame
from mcicjm.errors import DataError, first_few
from mcicjm.fits import design_of, parameter_draws
from mcicjm.fits.format import EFFECTS, IMPUTED
from mcicjm.fits.totals import FINGERPRINT, fingerprints
from mcicjm.results.draws import spread_evenly
from mcicjm.results.subjects import flat, subject_draws


class Fitted(NamedTuple):
    """By draw: parameters, the cases' random effects, and each numeric covariate that has gaps."""

    vectors: np.ndarray
    effects: np.ndarray
    completed: dict[str, np.ndarray]


def _keys(ids: np.ndarray | pd.Index) -> pd.Index:
    return pd.Index([id_key(id) for id in ids.tolist()], dtype=object)


class FittedDraws:
    """At most ``draws`` joint draws of the parameters and of what is drawn per subject."""

    def __init__(self, idata: xr.DataTree, draws: int | None) -> None:
        self.design, vectors = design_of(idata), parameter_draws(idata)
        self._found = xr.Dataset()
        if self.design.effects or self.design.incomplete:
            self._found = subject_draws(idata)
            chain, draw = (
                pd.Index(np.atleast_1d(idata["posterior"][d])).get_indexer(self._found[d].values)
                for d in ("chain", "draw")
            )
            vectors = vectors[chain][:, draw]
        self._chosen = spread_evenly(vectors.shape[0] * vectors.shape[1], draws)
        self.vectors = np.concatenate(vectors)[self._chosen]
        self._ids = _keys(self._found["subject"].values) if self.design.effects else None

    def positions(self, cohort: Cohort) -> np.ndarray:
        """Where each of a cohort's subjects stands in the fit."""
        if self._ids is None:
            return np.arange(len(cohort))
        positions = self._ids.get_indexer(_keys(cohort.ids))
        if (positions < 0).any():
            raise DataError(
                f"The fit has no subject with id {first_few(cohort.ids[positions < 0])}. Pass the "
                "cohort that was fitted, or use predict_marker for new subjects."
            )
        if FINGERPRINT in self._found.coords:
            stored = self._found[FINGERPRINT].to_numpy()[positions]
            if (other := np.abs(fingerprints(self.design, cohort) - stored) > 1e-3).any():
                raise DataError(
                    f"The record of id {first_few(cohort.ids[other])} is not the one that was "
                    "fitted. Pass whole subjects of that cohort, or use predict_marker for others."
                )
        return positions

    def _imputed(self, name: str, cohort: Cohort, rows: np.ndarray) -> np.ndarray:
        """The draws for a covariate's gaps, which are at these subjects or visits."""
        k, item = next((k, i) for k, i in enumerate(self.design.incomplete) if i.name == name)
        owner = _keys(cohort.ids).get_indexer(_keys(self._found[f"gap_{k}_subject"].values))
        gaps = np.argsort(owner, kind="stable")[(owner < 0).sum() :]
        same = np.array_equal(owner[gaps], cohort.visit_subject[rows] if item.per_visit else rows)
        if same and item.per_visit:
            same = np.allclose(self._found[f"gap_{k}_time"].values[gaps], cohort.visit_time[rows])
        if not same:
            raise DataError(
                f"The gaps in {name!r} are not those that the fit imputed. Pass the cohort that "
                "was fitted, or whole subjects from it."
            )
        return flat(self._found[f"{IMPUTED}_{k}"].isel({f"gap_{k}": gaps}))[self._chosen]

    def of(self, arrays: Arrays) -> Fitted:
        table = arrays.table
        effects = np.zeros((len(self.vectors), 0, len(table)))
        if self.design.effects:
            own = self._found[EFFECTS].isel(subject=self.positions(table.cohort)[table.subject])
            effects = flat(own.transpose(..., "effect", "subject"))[self._chosen]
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
