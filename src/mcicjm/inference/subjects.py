"""Each subject's random effects and imputed covariates, at draws of the sampler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.design.frames import label, ordered_key
from mcicjm.design.missing import Incomplete, visit_starts
from mcicjm.fits.fingerprints import FINGERPRINT, fingerprints
from mcicjm.fits.format import EFFECTS, IMPUTED, id_coordinate
from mcicjm.inference.graph import Posterior
from mcicjm.likelihood import interpret


class SubjectDraws:
    """The categories that the likelihood sums over are drawn here, from their posterior."""

    def __init__(
        self, posterior: Posterior, values: Sequence[Any], rng: np.random.Generator
    ) -> None:
        self.arrays, self._rng = posterior.arrays, rng
        tensors: dict[Any, Any] = {
            "effects": posterior.effects,
            "cases": posterior.case_shares,
            "slots": posterior.density.slot_shares,
            **{("completed", name): value for name, value in posterior.graph.completed.items()},
        }
        self._keys = [key for key, tensor in tensors.items() if tensor is not None]
        self._function = interpret(
            values, posterior.as_values([tensors[key] for key in self._keys])
        )
        self._case_starts, self._visit_starts = (
            self.arrays.case_starts,
            visit_starts(self.arrays.table),
        )

    def _choose(self, shares: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        """One member of each group, with these probabilities."""
        if shares is None:
            return starts[:-1]
        targets = np.arange(len(starts) - 1) + self._rng.random(len(starts) - 1)
        return np.clip(np.searchsorted(np.cumsum(shares), targets), starts[:-1], starts[1:] - 1)

    def _gaps(self, item: Incomplete) -> tuple[np.ndarray, np.ndarray]:
        """The subjects or visits where it was imputed, and its position among the levels by row."""
        table = self.arrays.table
        if not item.levels:
            found = next(gaps for gaps in self.arrays.gaps if gaps.item == item)
            return found.source, np.zeros(0)
        origin = table.visit if item.per_visit else table.subject
        given = self.arrays.design.table(table.cohort).values(item.name)[origin]
        filled = table.values(item.name)
        return np.unique(origin[pd.isna(given) & ~pd.isna(filled)]), pd.Index(
            item.levels
        ).get_indexer(filled)

    def collect(self, points: Sequence[Sequence[np.ndarray]], chains: int) -> xr.Dataset:
        design, table = self.arrays.design, self.arrays.table
        cohort, ids = table.cohort, id_coordinate(table.cohort.ids)
        gaps = {item: self._gaps(item) for item in design.incomplete}
        first = self._visit_starts[:-1]
        visit_keys = ordered_key(table.visit_case[first], table.visit[first])
        effects = np.empty((len(points), len(cohort), len(design.effects)))
        imputed = {item: np.empty((len(points), len(rows))) for item, (rows, _) in gaps.items()}
        for k, point in enumerate(points):
            found = dict(zip(self._keys, self._function(*point), strict=True))
            case = self._choose(found.get("cases"), self._case_starts)
            slot = self._choose(found.get("slots"), self._visit_starts)
            effects[k] = found["effects"].T[case]
            for item, (rows, levels) in gaps.items():
                values = found.get(("completed", item.name), levels)
                if item.per_visit:
                    wanted = ordered_key(case[cohort.visit_subject[rows]], rows)
                    imputed[item][k] = values[slot[np.searchsorted(visit_keys, wanted)]]
                else:
                    imputed[item][k] = values[case[rows]]

        def by_chain(values: np.ndarray) -> np.ndarray:
            return values.reshape(chains, len(points) // chains, *values.shape[1:])

        result = xr.Dataset(coords={"subject": ids})
        result.coords[FINGERPRINT] = ("subject", fingerprints(design, cohort))
        if design.effects:
            result[EFFECTS] = (("chain", "draw", "subject", "effect"), by_chain(effects))
            result.coords["effect"] = [e.name for e in design.effects]
        for k, (item, (rows, _)) in enumerate(gaps.items()):
            name, dim = f"{IMPUTED}_{k}", f"gap_{k}"
            attrs = {
                "covariate": item.name,
                "scale": item.code,
                "levels": " | ".join(map(label, item.levels)),
            }
            result[name] = (("chain", "draw", dim), by_chain(imputed[item]), attrs)
            result.coords[f"{dim}_subject"] = (
                dim,
                ids[cohort.visit_subject[rows] if item.per_visit else rows],
            )
            if item.per_visit:
                result.coords[f"{dim}_time"] = (dim, cohort.visit_time[rows])
        return result
