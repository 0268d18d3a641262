"""Draws per subject for subjects whom a fit does not hold, given their whole records."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.design import Arrays
from mcicjm.design.frames import Frame
from mcicjm.design.missing import visit_starts
from mcicjm.errors import DataError, InputError
from mcicjm.fits import design_of
from mcicjm.fits.format import SUBJECTS
from mcicjm.fits.totals import positions_in, require_fitted, stored_totals
from mcicjm.results.draws import pick_draws
from mcicjm.results.fitted import Fitted, FittedDraws
from mcicjm.spec.seeds import whole_seed


def was_fitted(idata: xr.DataTree, cohort: Cohort) -> bool:
    """Whether a conformed cohort is the one that was fitted. Ids alone may be anyone's."""
    try:
        require_fitted(idata, cohort)
    except DataError:
        return False
    return bool(stored_totals(idata)) or SUBJECTS in idata.children


def draws_for(
    idata: xr.DataTree, cohort: Cohort, draws: int | None, rng: np.random.Generator
) -> FittedDraws | SampledDraws:
    """The fit's own draws if it holds this conformed cohort, and otherwise new ones."""
    if SUBJECTS in idata.children and was_fitted(idata, cohort):
        # A selection from the fit may have left too little of them.
        with contextlib.suppress(InputError):
            return FittedDraws(idata, draws)
    elif _has_the_fitted_ids(idata, cohort):
        raise DataError(
            "The cohort has exactly the fitted ids, but not the fitted records. Give the cohort "
            "that was fitted. If these are other subjects, or records that you have changed on "
            f"purpose, give fit.drop_nodes({SUBJECTS!r}), and their effects will be drawn anew."
        )
    return SampledDraws(idata, draws, rng)


def _has_the_fitted_ids(idata: xr.DataTree, cohort: Cohort) -> bool:
    as_many = len(cohort) == stored_totals(idata).get("the number of subjects")
    return as_many and SUBJECTS in idata.children and bool(positions_in(idata, cohort).min() >= 0)


class SampledDraws:
    """Like ``FittedDraws``. At each parameter draw, a subject gets one of its weighted samples."""

    def __init__(self, idata: xr.DataTree, draws: int | None, rng: np.random.Generator) -> None:
        self.design, self.vectors, self._rng = design_of(idata), pick_draws(idata, draws), rng

    def of(self, arrays: Arrays) -> Fitted:
        from mcicjm.likelihood import Evaluator
        from mcicjm.likelihood.importance import sample_subjects
        from mcicjm.likelihood.replicas import Latent, locate_gaps

        design, table, count = self.design, arrays.table, len(self.vectors)
        size, (gaps, sizes) = len(design.effects), locate_gaps(arrays)
        latent = np.zeros((count, sizes.max(), arrays.n_subjects))
        self._case = np.tile(arrays.case_starts[:-1], (count, 1))
        if size or design.incomplete:
            question, seed = Latent(size, int(sizes.max()) - size), whole_seed(self._rng)
            # Many samples, since a residual needs one true draw and not only a good mean.
            options: dict[str, Any] = {
                "seed": seed,
                "samples": max(32, 2048 // count),
                "stagger": True,
            }
            for part in sample_subjects(design, table.cohort, self.vectors, question, **options):
                marks = self._rng.random((*part.weights.shape[:2], 1))
                chosen = (part.weights.cumsum(axis=2)[..., :-1] < marks).sum(axis=2)
                found = np.take_along_axis(part.answers, chosen[None, :, :, None], axis=3)
                latent[:, :, part.subjects] = found[..., 0].transpose(2, 0, 1)
                self._case[:, part.subjects] += (chosen % part.completions).T
        effects = np.ascontiguousarray(latent[:, :size, table.subject])
        evaluator, self._slots = Evaluator(arrays), np.ones((count, len(table.visit)), bool)
        shares, completed = evaluator.density.slot_shares, evaluator.graph.completed
        outputs = [*completed.values(), *([] if shares is None else [shares])]
        function, values = evaluator.function(outputs), []
        for vector, own, drawn, slots in zip(
            self.vectors, effects, latent, self._slots, strict=True
        ):
            noise = {name: drawn[coordinate, owner] for name, (owner, coordinate) in gaps.items()}
            values.append([np.array(value) for value in function(vector, own, noise=noise)])
            if shares is not None:
                slots[:] = self._one_per_visit(values[-1][-1], visit_starts(table))
        filled = {name: np.array([own[k] for own in values]) for k, name in enumerate(completed)}
        return Fitted(self.vectors, effects, filled)

    def _one_per_visit(self, shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Marks one completion of each visit's missing categories, drawn by these shares."""
        with np.errstate(divide="ignore"):
            keys = np.log(np.nan_to_num(shares)) + self._rng.gumbel(size=len(shares))
        visit = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        return np.isin(np.arange(len(shares)), np.lexsort((-keys, visit))[starts[:-1]])

    def rows_drawn(self, arrays: Arrays, frame: Frame) -> np.ndarray:
        """By draw, the rows whose missing categories are as the last call of ``of`` drew them."""
        drawn = self._case[:, arrays.table.subject[frame.case]] == frame.case
        if frame.slot is not None:
            drawn &= self._slots[:, frame.slot]
        return np.nonzero(drawn)[1].reshape(len(drawn), -1)
