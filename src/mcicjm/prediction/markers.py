"""A subject's trajectory, and the readings to expect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.extrapolation import warn_outside_readings
from mcicjm.design.frames import Frame
from mcicjm.errors import ModelError, first_few
from mcicjm.prediction.landmarks import Landmarks, Sampling, check_rows
from mcicjm.prediction.steps import Steps
from mcicjm.results.curves import choose
from mcicjm.results.draws import scalars
from mcicjm.results.profiles import complete_profiles, family_columns
from mcicjm.results.scales import Scale, check_scale, original_column, undo

if TYPE_CHECKING:
    from mcicjm.likelihood.importance import Samples

_COLUMNS = ("value", "lower", "upper", "reading_lower", "reading_upper")


def predict_marker(
    idata: xr.DataTree,
    cohort: Cohort,
    landmark: Any = None,
    times: ArrayLike | None = None,
    *,
    horizons: ArrayLike | None = None,
    marker: str | None = None,
    scale: Scale = "mean",
    visit: Mapping[str, Any] | None = None,
    steps: Steps = None,
    prob: float = 0.95,
    draws: int | None = 200,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Each subject's trajectory given its record up to a landmark, and the readings to expect.

    Times may precede the landmark. The trajectory runs on whether or not an event comes first.

    Parameters
    ----------
    idata, cohort, landmark, times, horizons, steps, prob, draws, samples, random_seed
        As for ``predict_risk``.
    marker
        One marker. By default, all.
    scale
        ``"mean"``: the expected value of the formula's left side, such as a probability, or a
        logarithm for ``log(bili)``. ``"original"``: with that transform undone. ``"link"``: the
        linear predictor, with any offset; readings stay on the left side's scale.
    visit
        The values, at every one of these times, of covariates that are known only at visits, and
        of a number of trials, as in ``{"fasting": 1}``.

    Returns
    -------
    pandas.DataFrame
        A row per subject, marker and time: id, marker, time (and date); ``value``, the posterior
        mean, or the median where a transform is undone; its interval ``lower`` and ``upper``; the
        interval ``reading_lower`` and ``reading_upper`` of a new reading, without assay limits
        and with categories counted from 0; landmark, state and ess.

    Warns
    -----
    ExtrapolationWarning
        For times outside a marker's fitted readings, or past the fitted follow-up.
    """
    sampling = Sampling.of(idata, draws, samples, random_seed, prob)
    at = Landmarks.of(idata, cohort, landmark, steps)
    design, markers = at.design, choose("marker", marker, at.design.markers)
    check_scale(scale)
    grid, given = at.grid(times, horizons, past=True), visit_values(design, markers, visit)
    check_rows(grid.size * len(markers))
    warn_outside_readings(design, markers, grid * at.scale)
    stepped = {name for m in markers for f in design.marker_factors(m) for name in f.paths}
    at.warn_of_steps(sorted(stepped), grid * at.scale, np.arange(len(at)))

    result = np.full((len(_COLUMNS), len(at), len(markers), grid.shape[1]), np.nan)
    ess, subjects = np.full(len(at), np.nan), at.answerable
    for piece in sampling.pieces(design, grid.shape[1], len(markers)) if len(subjects) else ():
        ahead = grid[subjects, piece] * at.scale
        found = _forecast(at, subjects, sampling, markers, ahead, given, scale)
        result[:, subjects, :, piece], ess[subjects] = found
    subject, which, time = np.indices(result.shape[1:]).reshape(3, -1)
    columns = at.keys(subject, grid[subject, time], marker=pd.Index(markers)[which])
    columns |= dict(zip(_COLUMNS, result.reshape(len(_COLUMNS), -1), strict=True))
    rest = {"landmark": at.time, "state": at.state, "ess": ess}
    return pd.DataFrame(columns | {name: values[subject] for name, values in rest.items()})


def _forecast(
    at: Landmarks,
    subjects: np.ndarray,
    sampling: Sampling,
    markers: list[str],
    times: np.ndarray,
    given: dict[str, Any],
    scale: Scale,
) -> tuple[np.ndarray, np.ndarray]:
    """The table's values, shaped (columns, subjects, markers, times), and each subject's ESS."""
    from mcicjm.likelihood.trajectories import Trajectories, visits_frame

    design = at.design
    frame = visits_frame(design.table(at.known.take(subjects)), times, given)
    undone = {
        n: column
        for n in markers
        if scale == "original" and (column := original_column(design, at.known, n))
    }
    result = np.empty((len(_COLUMNS), len(subjects), len(markers), times.shape[1]))
    ess = np.empty(len(subjects))
    for part in sampling.run(at, subjects, Trajectories(markers, times, given)):
        ess[part.subjects] = part.ess.sum(axis=1)
        for k, eta in enumerate(np.split(part.answers, len(markers))):
            family = design.markers[markers[k]].family
            p = family_values(design, markers[k], sampling, frame, part)
            with np.errstate(over="ignore"):
                value = eta if scale == "link" else family.mean(eta, p)
            *bounds, median = part.quantiles(value, [*sampling.levels, 0.5])
            readings = simulate_readings(design, markers[k], eta, p, sampling.seed)
            centre = median if markers[k] in undone else part.mean(value)
            found = np.array([centre, *bounds, *part.quantiles(readings, sampling.levels)])
            result[:, part.subjects, k] = found.swapaxes(1, 2)
    for name, column in undone.items():
        own = result[:, :, markers.index(name)]
        own[:] = [undo(design, name, column, v.ravel(), frame).reshape(v.shape) for v in own]
        own[1:3], own[3:] = np.sort(own[1:3], axis=0), np.sort(own[3:], axis=0)
    return result, ess


def visit_covariates(design: Design, markers: Sequence[str]) -> list[str]:
    """What these markers' readings depend on that is known only at visits."""
    names = [n for marker in markers for f in design.marker_factors(marker) for n in f.visit_only]
    columns = [name for marker in markers for name in family_columns(design, marker)]
    names += [c for c in columns if c not in design.kinds or design.kinds[c].per_visit]
    return list(dict.fromkeys(names))


def visit_values(design: Design, markers: Sequence[str], visit: Any) -> dict[str, Any]:
    """The checked values of the covariates of imagined visits."""
    needed, visit = visit_covariates(design, markers), {} if visit is None else visit
    if not isinstance(visit, Mapping) or any(map(pd.api.types.is_list_like, visit.values())):
        raise ModelError('visit must be a dict with one value per covariate, as {"fasting": 1}.')
    if absent := [name for name in needed if name not in visit]:
        raise ModelError(
            f"A reading depends on {first_few(absent)}, known only at visits. State the value at "
            f"the visits to come, as in visit={{{absent[0]!r}: ...}}."
        )
    if other := visit.keys() - set(visit_covariates(design, list(design.markers))):
        raise ModelError(
            f"visit= has {first_few(other)}, which is no covariate known only at visits. Baseline "
            "and step() covariates come from the cohort."
        )
    return dict(complete_profiles(design, visit).iloc[0][needed])


def family_values(
    design: Design, marker: str, sampling: Sampling, frame: Frame, part: Samples
) -> dict[str, np.ndarray]:
    """A family's parameters and columns, each shaped (times, subjects, draws, 1)."""
    family = design.markers[marker].family
    values = {t: scalars(design, marker, t, sampling.draws) for t in family.parameters(1.0)}
    shape = (len(frame) // len(frame.table), *part.weights.shape[:2])
    for name, source in family.columns().items():
        column = frame.get(source) if isinstance(source, str) else np.full(len(frame), source)
        values[name] = column.reshape(len(frame.table), -1)[part.subjects].T[:, :, None]
    return {name: np.broadcast_to(value, shape)[..., None] for name, value in values.items()}


def simulate_readings(
    design: Design, marker: str, eta: np.ndarray, p: Mapping[str, np.ndarray], seed: Any
) -> np.ndarray:
    """A reading for each sample. Each subject and time starts from the same random numbers."""
    family, rng = design.markers[marker].family, np.random.default_rng(seed)
    state, readings = rng.bit_generator.state, np.empty(eta.shape)
    # The rare samples far out in the tails would overflow an exponential link.
    eta = np.clip(eta, -30, 30) if np.isfinite(family.reach) else eta
    for index in np.ndindex(eta.shape[:2]):
        rng.bit_generator.state = state
        readings[index] = family.sample(rng, eta[index], {n: v[index] for n, v in p.items()})
    return readings
