"""Whether a hidden event has already happened, and when it began."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.data.times import snap
from mcicjm.design.extrapolation import warn_after_follow_up
from mcicjm.design.frames import ranks_of
from mcicjm.errors import ModelError
from mcicjm.prediction.draws import ByDraw
from mcicjm.prediction.exams import require_hidden
from mcicjm.prediction.landmarks import NOT_ENTERED, Landmarks, Sampling

ONSET_STEPS = 32


def undetected_risk(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    times: ArrayLike | None = None,
    *,
    prob: float = 0.95,
    draws: int | None = 200,
    samples: int | None = None,
    by_draw: bool = False,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """The chance that the hidden event has already happened, and when it began if it was found.

    That covers both an onset that exams missed and one since the last exam. For a subject whose
    follow-up ended with an event by the landmark, it is the chance of onset by that event.

    Parameters
    ----------
    idata, cohort, landmark, prob, draws, samples, by_draw, random_seed
        As for ``predict_risk``.
    times
        Times up to the landmark. If given, there is a row for each, with the chance that onset had
        come by then: the distribution function of the time of onset, in the light of the record.

    Returns
    -------
    pandas.DataFrame
        The columns id, time (and date), risk, lower, upper, landmark, state and ess. Without
        `times` or `by_draw` there are also ``onset``, the mean time of onset if it has happened,
        and for subjects with a positive exam ``onset_lower`` and ``onset_upper``, its interval.
        Disease that was there at entry is timed from entry.
    """
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    at = Landmarks.of(idata, cohort, landmark)
    require_hidden(at.design, "undetected_risk")
    end = at.known.exit_time
    grid = np.minimum(at.time, end / at.scale)[:, None]
    if times is not None:
        grid = snap(at.read("times", times), at.time[:, None])
        if (grid > at.time[:, None]).all():
            raise ModelError("Every time is after the landmark. For the future, use predict_risk.")

    from mcicjm.likelihood.forecast import Ill, Onset

    subjects = np.flatnonzero(at.state != NOT_ENTERED)
    warn_after_follow_up(at.design, end[subjects])
    cuts = grid * at.scale if times is not None else end[:, None]
    risks, ess = np.full((3, *grid.shape), np.nan), np.full(len(at), np.nan)
    onset, each = np.full(len(at), np.nan), ByDraw(sampling, grid, "risk") if by_draw else None
    for piece in sampling.pieces(at.design, grid.shape[1], 1):
        asked = cuts[subjects, piece]
        question = Ill(len(subjects), at.design.clock.span) if times is None else Onset(asked)
        for part in sampling.run(at, subjects, question):
            own, ill = subjects[part.subjects], part.answers[: asked.shape[1]]
            found = [part.mean(ill), *part.quantiles(ill, sampling.levels)]
            risks[:, own, piece] = np.minimum(found, 1).swapaxes(1, 2)
            ess[own] = part.ess.sum(axis=1)
            if each:
                each.add(own, part, piece, risk=ill)
            elif times is None:
                with np.errstate(all="ignore"):
                    share = part.mean(part.answers[1]) / found[0][0]
                onset[own] = end[own] - share * at.design.clock.span
    # Nothing is said of times after the record, and before entry nobody counts as ill.
    risks[:, snap(cuts, end[:, None]) > end[:, None]] = np.nan
    risks[:, cuts < snap(at.known.entry_time[:, None], cuts)] = np.nan

    subject = np.repeat(np.arange(len(at)), grid.shape[1])
    columns = at.keys(subject, grid.ravel())
    columns |= dict(zip(["risk", "lower", "upper"], risks.reshape(3, -1), strict=True))
    if times is None and not by_draw:
        lower, upper = _onset_interval(at, sampling) / at.scale
        columns |= {"onset": onset / at.scale, "onset_lower": lower, "onset_upper": upper}
    rest = {"landmark": at.time, "state": at.state, "ess": ess}
    table = pd.DataFrame(columns | {name: values[subject] for name, values in rest.items()})
    return each.expand(table) if each else table


def _onset_interval(at: Landmarks, sampling: Sampling) -> np.ndarray:
    """For those with a positive exam, quantiles of the time of onset, in the fit's unit."""
    from mcicjm.likelihood.forecast import Onset

    result = np.full((2, len(at)), np.nan)
    subjects = np.unique(at.known.exam_subject[at.known.exam_positive])
    if not len(subjects):
        return result
    cohort = at.known.take(subjects)
    # The distribution function is smooth between exams, so they join an even grid.
    subject, rank = ranks_of(np.bincount(cohort.exam_subject))
    exams = np.repeat(cohort.exit_time[:, None], rank.max() + 1, axis=1)
    exams[subject, rank] = cohort.exam_time
    even = np.linspace(cohort.entry_time, cohort.exit_time, ONSET_STEPS + 1, axis=1)
    cuts = np.sort(np.c_[even, exams], axis=1)
    for part in sampling.run(at, subjects, Onset(cuts)):
        for k, below in zip(part.subjects, part.mean(part.answers).T, strict=True):
            after = np.searchsorted(below, levels := below[-1] * np.array(sampling.levels))
            before = np.maximum(after - 1, 0)
            rise = np.where(after > 0, below[after] - below[before], 1)
            width = cuts[k, after] - cuts[k, before]
            result[:, subjects[k]] = cuts[k, before] + width * (levels - below[before]) / rise
    return result
