"""Recalibration: a fit from elsewhere, with a few things learnt again from a local cohort.

With theta the original's parameters and d the changes, the result is theta + d under

    p(theta | original data) p(d | theta, local data).

Local data do not revise theta, so this is a cut posterior. The second factor is found in full at
the mean of theta. For each draw of theta it keeps that shape, and moves to that draw's own mode.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr
from scipy import interpolate, linalg

from mcicjm.data import Cohort
from mcicjm.design import Arrays, Design, make_arrays
from mcicjm.design.extrapolation import warn, warn_after_follow_up
from mcicjm.design.formulas import INTERCEPT
from mcicjm.design.hazards import Hazard
from mcicjm.design.links import Link, Reference
from mcicjm.design.variants import baseline_moves, carry_over, with_events
from mcicjm.errors import DataError, DataWarning, ModelError, suggest
from mcicjm.evaluation.local.changes import (
    NO_MODE,
    Changes,
    Mode,
    event_times,
    settle,
    with_outcomes,
)
from mcicjm.evaluation.local.modes import MODES, modes_group
from mcicjm.evaluation.prior_draws import draw_from
from mcicjm.fits import design_of, make_fit, parameter_draws
from mcicjm.fits.format import PRIORS, attributes_of
from mcicjm.results.draws import spread_evenly
from mcicjm.spec import By, Prior
from mcicjm.spec.seeds import Seed, generator, whole_seed

if TYPE_CHECKING:
    from mcicjm.likelihood.surface import Surface

GROUP = "recalibration"
# Prior SDs of the changes: an event's log hazard; a stratum's around that; and the log hazard ratio
# per SD of the markers' part of the hazard. That of a marker's level is in SDs of its readings.
LEVEL, STRATUM, ASSOCIATION, MARKER = 2.0, 0.5, 1.0, 5.0
FEW_EVENTS, FEW_FOR_ASSOCIATION, FEW_READ = 10, 25, 10
_COPIES, _SETS = 8, 16
_GRID = np.array([-7, -4.5, -3, -1.5, 0, 1.5, 3, 4.5, 7])  # in posterior SDs
_MOST_ROUNDS = 40

type Chosen = bool | str | Collection[str]


class Change(NamedTuple):
    """One thing that is learnt again, such as an event's level. Its x has a standard normal prior.

    Attributes
    ----------
    variable, labels
        Its name in the group ``recalibration``, and those of its elements, such as the strata.
    moves, weights
        The parameters change by ``x @ moves``, and the reported elements are ``x @ weights``.
    priors
        Its rows in the table of priors.
    """

    variable: str
    labels: list[str]
    moves: np.ndarray
    weights: np.ndarray
    priors: list[list[str]]


def recalibrate(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    events: Chosen = True,
    association: Chosen = False,
    markers: Chosen = False,
    sensitivity: float | Prior | By | None = None,
    specificity: float | Prior | By | None = None,
    draws: int | None = 1000,
    random_seed: Seed = None,
) -> xr.DataTree:
    """A fit from elsewhere, with each event's baseline hazard moved to the level of a local cohort.

    Every draw of the original gets its own changes, drawn from their posterior given that draw and
    the local cohort. So the result is as uncertain as the original about all that is kept, such as
    the baselines' shapes and the covariates' effects, and local data do not revise those.

    Parameters
    ----------
    idata
        A fit. It need not hold its subjects.
    cohort
        The local subjects, with their outcomes.
    events
        The events that get a new level, one in each stratum: all, none, or those named.
    association
        The events, of those, whose links to the markers become stronger or weaker together.
    markers
        The markers that get a new intercept, as for an assay that reads higher.
    sensitivity, specificity
        Those of the local exam, if they differ, as for ``HiddenEvent``. A ``Prior`` is carried
        into the result as it is: the local data do not update it.
    draws
        How many of the original's draws to use, or None for all.
    random_seed
        The same seed gives the same result.

    Returns
    -------
    xarray.DataTree
        A fit that holds no subjects. Its group ``recalibration`` has the draws of the changes:
        ``hazard_ratio``, local over original; ``association``, the change in the links'
        coefficients as a share of their original means; and ``marker_shift``. With a new
        association, the hazard ratio is that at the markers' average among the expected events.

    Warns
    -----
    DataWarning
        If a level rests on fewer than 10 local events, or an association on fewer than 25.
    """
    from mcicjm.likelihood.surface import Surface

    original, rng = design_of(idata), generator(random_seed)
    accuracy = {"sensitivity": sensitivity, "specificity": specificity}
    accuracy = {option: value for option, value in accuracy.items() if value is not None}
    design, vectors = _with_local_exam(original, _pick(idata, draws), accuracy, rng)
    levels = _names("events", events, list(design.hazards))
    linked = [name for name in levels if _link_positions(design, design.hazards[name])]
    strengths = _names("association", association, linked)
    intercepts = [name for name in design.markers if (name, INTERCEPT) in design.layout.position]
    shifts = _names("markers", markers, intercepts)
    if not levels and not shifts:
        raise ModelError("Nothing is left to recalibrate. Name some events= or markers=.")
    cohort = with_outcomes(design, cohort, "Recalibration")
    arrays = make_arrays(design, cohort)
    _check_events(design, cohort, levels, strengths)
    warn_after_follow_up(design, np.quantile(cohort.exit_time, 0.9))

    flat, seed = np.concatenate(vectors), whole_seed(rng)
    found = [_level(design, design.hazards[name]) for name in levels]
    found += [_marker_level(arrays, name) for name in shifts]
    surface = Surface(design, cohort, flat.mean(axis=0), seed, _COPIES, _SETS)
    for name in strengths:
        found.append(_strength(design, name, surface))
    moves = np.vstack([change.moves for change in found])
    changes, mode = settle(surface, moves)
    modes = _modes(changes, mode, flat).reshape(*vectors.shape[:2], -1)
    x = modes + _deviations(changes, mode, len(flat), rng).reshape(modes.shape)

    rows = json.loads(attributes_of(idata)[PRIORS])
    rows = _exam_priors(design, rows, accuracy) + [row for c in found for row in c.priors]
    rows = list({(row[0], row[1]): row for row in rows}.values())
    groups = {
        GROUP: _reported(found, x),
        MODES: modes_group(design, vectors + modes @ moves, cohort),
    }
    return make_fit(design, vectors + x @ moves, groups, rows)


def _pick(idata: xr.DataTree, draws: int | None) -> np.ndarray:
    """Evenly spaced draws in their chains. A fit of one draw, from chosen values, repeats it."""
    vectors = parameter_draws(idata)
    chains, each, _ = vectors.shape
    count = len(spread_evenly(chains * each, draws))
    if chains * each == 1:
        return vectors.repeat(draws or 1000, axis=1)
    return vectors[:, spread_evenly(each, -(-count // chains))]


def _names(option: str, chosen: Chosen, valid: list[str]) -> list[str]:
    if isinstance(chosen, bool | np.bool_):
        if chosen and not valid and option != "events":
            what = {"association": "event with a link to a marker", "markers": "marker's intercept"}
            raise ModelError(f"{option}=True has no {what[option]} to update.")
        return valid if chosen else []
    names = list(chosen) if isinstance(chosen, list | tuple | set) else [chosen]
    for name in names:
        if name not in valid:
            raise ModelError(
                f"{option}= takes True, False or names, not {name!r}. {suggest(name, valid)}"
            )
    return [name for name in valid if name in names]


def _with_local_exam(
    original: Design, vectors: np.ndarray, accuracy: dict, rng: np.random.Generator
) -> tuple[Design, np.ndarray]:
    """The design with this accuracy, and the vectors with draws of any priors in it."""
    if not accuracy:
        return original, vectors
    if original.hidden_event is None:
        raise ModelError(f"The model has no HiddenEvent to give a {next(iter(accuracy))}.")
    name, event = str(original.model.hidden), dataclasses.replace(original.hidden_event, **accuracy)
    design = with_events(original, {name: event})
    vectors = carry_over(vectors, original, design)
    for term, prior in _new_priors(design, accuracy):
        values = draw_from(prior)
        if not ((values > 0) & (values <= 1)).all():
            raise ModelError(f"The prior of the {term}, {prior}, must lie between 0 and 1.")
        vectors[..., design.layout.position[name, term]] = rng.choice(values, vectors.shape[:2])
    return design, vectors


def _new_priors(design: Design, options: Collection[str]) -> Iterator[tuple[str, Prior]]:
    for option in options:
        assert design.hidden_event is not None
        for term, value in design.hidden_event.accuracy(option).items():
            if isinstance(value, Prior):
                yield term, value


def _exam_priors(
    design: Design, rows: list[list[str]], options: Collection[str]
) -> list[list[str]]:
    """The original's table of priors, with those of the local exam in place of its own."""
    name = str(design.model.hidden)
    kept = [row for row in rows if row[0] != name or row[1].partition("[")[0] not in options]
    note = "of the local exam, and not updated"
    return kept + [[name, term, str(prior), note] for term, prior in _new_priors(design, options)]


def _check_events(design: Design, cohort: Cohort, levels: list[str], strengths: list[str]) -> None:
    counts = {name: len(event_times(design, cohort, name)) for name in levels}
    if unseen := [name for name in levels if not counts[name]]:
        others = [name for name in levels if counts[name]]
        raise DataError(
            f"The cohort has no {unseen[0]!r}, so it cannot give that event a level. If the event "
            "is not recorded here, or the cohort is too small to show it, keep the original's "
            f"level with events={others}."
            + " Unless you also name markers=, use the original fit as it is."
            * (not others)
        )
    for name, count in counts.items():
        if count < (FEW_FOR_ASSOCIATION if name in strengths else FEW_EVENTS):
            what = "level and association" if name in strengths else "level"
            warn(
                f"The new {what} of {name!r} will rest on {count} local event(s). The intervals "
                "allow for that, but the original may well predict better. To keep it, leave "
                f"{name!r} out of {'association' if name in strengths else 'events'}=.",
                DataWarning,
            )


def _prior_row(submodel: str, term: str, sd: float, note: str = "") -> list[str]:
    return [submodel, term, str(Prior("Normal", mu=0, sigma=float(f"{sd:.4g}"))), note]


def _level(design: Design, hazard: Hazard) -> Change:
    """Strata share a change, and each adds its own. So one with few events follows the others."""
    count, name = len(hazard.suffixes), hazard.name
    covariance = LEVEL**2 + STRATUM**2 * np.eye(count) * (count > 1)
    weights = linalg.sqrtm(covariance).real
    priors = [_prior_row(name, "change in level", LEVEL, "at average markers")]
    priors += [_prior_row(name, "change in a stratum", STRATUM, "around that")] * (count > 1)
    labels = [name + suffix for suffix in hazard.suffixes]
    moves = weights @ baseline_moves(design, hazard)[0]
    return Change("hazard_ratio", labels, moves, weights, priors)


def _link_positions(design: Design, hazard: Hazard) -> list[int]:
    """Where the layout has the coefficients of terms with a trajectory or a random effect."""
    return [
        design.layout.position[hazard.name, column.name]
        for column in hazard.columns
        if column.special(Link)
        or any(part.factor.function == "random" for part in column.special(Reference))
    ]


def _strength(design: Design, event: str, surface: Surface) -> Change:
    """Adds a multiple of the links' mean coefficients, and leaves the average hazard as it is."""
    hazard, move = design.hazards[event], np.zeros(len(design.layout))
    positions = _link_positions(design, hazard)
    move[positions] = surface.anchor[positions]
    (score,) = surface.slopes(event, move[None])
    if not score.std() > 1e-8:
        raise ModelError(f"The links of {event!r} have no effect whose strength could change.")
    move -= score.mean() * baseline_moves(design, hazard)[0].sum(axis=0)
    sd = ASSOCIATION / score.std()
    priors = [_prior_row(event, "change in association", sd, "as a share of the original")]
    return Change("association", [event], sd * move[None], np.array([[sd]]), priors)


def _marker_level(arrays: Arrays, marker: str) -> Change:
    design = arrays.design
    rows = [rows for rows in arrays.rows if rows.outcome is design.markers[marker]]
    cases = np.concatenate([own.frame.case for own in rows])
    if len(np.unique(arrays.table.subject[cases])) < FEW_READ or not len(exact := rows[0]):
        raise DataError(
            f"Fewer than {FEW_READ} subjects have a reading of {marker!r}, too few to tell its "
            "level from their own. Leave it out of markers=."
        )
    scale = exact.outcome.family.spread(exact.lower, exact.offset, exact.columns)[1] or 1.0
    sd, move = MARKER * scale, np.zeros((1, len(design.layout)))
    move[0, design.layout.position[marker, INTERCEPT]] = sd
    priors = [_prior_row(marker, "change in level", sd)]
    return Change("marker_shift", [marker], move, np.array([[sd]]), priors)


def _modes(changes: Changes, mode: Mode, vectors: np.ndarray) -> np.ndarray:
    """The mode of x given each vector: from a linear guess, by steps with the usual curvature."""
    covariance = np.linalg.inv(mode.precision)
    found = mode.x + (vectors - changes.vector) @ (covariance @ changes.coupling(mode.x)).T
    for turn, (vector, x) in enumerate(zip(vectors, found, strict=True)):
        own = dataclasses.replace(changes, vector=vector)
        for _ in range(_MOST_ROUNDS):
            value, gradient = own(x, turn)
            if not np.isfinite(value):
                raise DataError(NO_MODE)
            step = covariance @ gradient
            if step @ gradient > 9 * len(x):
                x[:] = own.mode(x).x
                continue
            x += step
            # A last step of under half an SD leaves an error of a few hundredths of one.
            if (step**2 < np.diag(covariance) / 4).all():
                break
        else:
            x[:] = own.mode(x).x
    return found


def _deviations(changes: Changes, mode: Mode, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws of x less its mode. Along each axis they have the posterior's own skewed profile."""
    sds = np.sqrt(np.diag(covariance := np.linalg.inv(mode.precision)))
    # Of all sets of uncorrelated axes, this one stays closest to the changes themselves.
    axes = linalg.sqrtm(covariance / np.outer(sds, sds)).real * sds
    standard = np.empty((count, len(axes)))
    for column, axis in zip(standard.T, axes, strict=True):
        values, slopes = map(
            np.array, zip(*(changes(mode.x + z * axis) for z in _GRID), strict=True)
        )
        kept = np.isfinite(values)
        profile = interpolate.CubicHermiteSpline(_GRID[kept], values[kept], slopes[kept] @ axis)
        edges = np.linspace(_GRID[kept].min(), _GRID[kept].max(), 1401)
        log_density = profile((edges[1:] + edges[:-1]) / 2)
        below = np.r_[0, np.exp(log_density - log_density.max()).cumsum()]
        shares = (rng.permutation(count) + rng.random(count)) / count
        column[:] = np.interp(shares * below[-1], below, edges)
    return standard @ axes


def _reported(found: list[Change], x: np.ndarray) -> xr.Dataset:
    values = x @ linalg.block_diag(*(change.weights for change in found))
    variables = np.array([change.variable for change in found for _ in change.labels])
    labels = np.array([label for change in found for label in change.labels], object)
    group = xr.Dataset(coords={"chain": np.arange(len(x)), "draw": np.arange(x.shape[1])})
    for name in dict.fromkeys(variables.tolist()):
        own, dimension = values[:, :, variables == name], f"{name}_of"
        group[name] = ("chain", "draw", dimension), np.exp(own) if name == "hazard_ratio" else own
        group.coords[dimension] = labels[variables == name]
    return group
