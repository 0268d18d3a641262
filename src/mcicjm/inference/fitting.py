"""The course of a fit: build, pre-fit, sample, check, and if need be sample once more."""

from __future__ import annotations

import dataclasses
import json
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from threadpoolctl import threadpool_limits

from mcicjm.design import Arrays
from mcicjm.design.parameters import PriorPlan
from mcicjm.errors import ConvergenceWarning, DataWarning, ModelError, SamplingInterrupted
from mcicjm.fits import parameter_draws
from mcicjm.fits.diagnostics import convergence_problems, held_by_priors
from mcicjm.inference.draws import to_fit
from mcicjm.inference.graph import Posterior
from mcicjm.inference.nuts import Settings, Trace, run_nuts
from mcicjm.inference.prefit import Prefit
from mcicjm.inference.stand_ins import TOLERANCE, entry_terms
from mcicjm.inference.startup import collector_paused
from mcicjm.likelihood.evaluator import quadrature_error
from mcicjm.likelihood.splitting import Split
from mcicjm.log import logger

# The acceptance rates to aim for: at first, and after a divergence. Energy errors add up over the
# coordinates, so a large model takes steps short enough to be safe even at the lower rates.
SMALL_MODEL_TARGETS, LARGE_MODEL_TARGETS, LARGE_MODEL = (0.9, 0.985), (0.8, 0.95), 1000
MOST_QUADRATURE_ERROR = 2e-3  # in one subject's log-likelihood, at draws of the posterior
MOST_BYTES = 4e9
# Whole points are kept at up to this many draws, and up to this many numbers.
_KEPT_DRAWS, _KEPT_NUMBERS = 1000, 2e7


class _Clock(dict[str, float]):
    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[stage] = self.get(stage, 0.0) + time.perf_counter() - start


@collector_paused()
def _prepare(
    arrays: Arrays,
    plan: PriorPlan,
    extend: Callable[[pm.Model], Any] | None,
    clock: _Clock,
    checked: bool = True,
) -> Prefit:
    def prefit_of(arrays: Arrays, split: Split | None = None) -> Prefit:
        with clock.timing("build"):
            posterior = Posterior(arrays, plan, split)
            if extend is not None:
                with posterior.model:
                    extend(posterior.model)
        with clock.timing("compile"):
            return Prefit(posterior)

    prefit = prefit_of(arrays)
    with clock.timing("prefit"):
        split = prefit.run()
    if split and prefit.posterior.effects_are_extended():
        prefit.unsplit = split.arrays.table.ids(split.copies)
    elif split:
        start, prefit = prefit.density.centre, prefit_of(prefit.posterior.arrays, split)
        with clock.timing("prefit"):
            prefit.run(start)
    if checked and extend is None:
        with clock.timing("prefit"):
            prefit.use_few()
    return prefit


def build(arrays: Arrays, plan: PriorPlan) -> pm.Model:
    with threadpool_limits(1):
        prefit = _prepare(arrays, plan, None, _Clock(), checked=False)
    prefit.set_initial_values()
    return prefit.posterior.model


def fit(
    arrays: Arrays, plan: PriorPlan, extend: Callable[[pm.Model], Any] | None, **options: Any
) -> xr.DataTree:
    """Sample. The options are those of ``Settings``, with None for the default target."""
    clock, stricter = _Clock(), options["target_accept"] is None
    say = logger.info if options["progress"] else logger.debug
    draws = options["draws"] * options["chains"]
    if (
        size := 32 * (draws + options["tune"] * options["chains"]) * (len(plan.layout) + 20)
    ) > MOST_BYTES:
        raise ModelError(
            f"These draws would need about {size / 1e9:.0f} GB. Lower draws=, tune= or chains=."
        )
    # The matrices are small, so BLAS threads would only compete with the chains.
    with threadpool_limits(1):
        say(
            "Preparing the model for %d subjects. A new kind of model compiles once.",
            arrays.n_subjects,
        )
        prefit = _prepare(arrays, plan, extend, clock)
        kept = _KEPT_NUMBERS / prefit.density.size
        kept = max(kept if extend else min(kept, _KEPT_DRAWS), 100)
        usual, strict = (
            LARGE_MODEL_TARGETS if prefit.density.size >= LARGE_MODEL else SMALL_MODEL_TARGETS
        )
        options["target_accept"] = options["target_accept"] or usual
        settings = Settings(**options, thin=math.ceil(draws / kept))
        say("Sampling %d chains of %d draws.", settings.chains, settings.draws)
        trace = _sample(prefit, settings, clock)
        diverged = int(trace.statistics["diverging"].sum()) if stricter else 0
        with clock.timing("check"):
            error = _quadrature_error(prefit, trace)
        if error > MOST_QUADRATURE_ERROR or diverged:
            if diverged:
                say("%d draws diverged, so sampling again with smaller steps.", diverged)
                settings = dataclasses.replace(settings, target_accept=strict)
            if error > MOST_QUADRATURE_ERROR:
                say("The hazard's integrals need more nodes, so sampling again with them.")
                prefit.refine(_some_points(trace))
            trace = _sample(prefit, settings, clock)
            error = _quadrature_error(prefit, trace)
        with clock.timing("check"):
            idata = to_fit(prefit, trace, settings.seed)
            problems = convergence_problems(idata)
            held = held_by_priors(plan, np.concatenate(parameter_draws(idata)))
    if error > MOST_QUADRATURE_ERROR:
        problems.append(
            f"A subject's log-likelihood may be off by {error:.2g}, because a hazard changes too "
            "sharply to integrate. Look for terms such as log(time), or for extreme trajectories."
        )
    if prefit.unsplit:
        problems.append(
            f"The readings of id {prefit.unsplit} conflict, which gives their random effects "
            "several modes. The chains may miss some, because extend= adds a density that depends "
            "on random_effects. Check those readings, or fit without that addition."
        )
    idata["sample_stats"].attrs |= {
        "inference_library": "nutpie",
        "tuning_steps": settings.tune,
        "target_accept": settings.target_accept,
        "random_seed": settings.seed,
        "quadrature_error": error,
        "seconds": json.dumps(clock),
        "problems": json.dumps(problems),
        "held_by_priors": json.dumps(held),
    }
    say("Done in %.0f seconds.", sum(clock.values()))
    if problems:
        message = "\n- ".join(["This fit should not be trusted yet:", *problems])
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if held:
        warnings.warn(
            f"A default prior, and not only the data, is holding {'; '.join(held)}. Report such a "
            "term as weakly identified, drop it, or state a prior that you can defend.",
            DataWarning,
            stacklevel=3,
        )
    return idata


def _sample(prefit: Prefit, settings: Settings, clock: _Clock) -> Trace:
    def start(seed: int) -> np.ndarray:
        return prefit.draw(np.random.default_rng(seed), spread=1.5)

    with clock.timing("sample"):
        trace = run_nuts(prefit.density, start, settings)
    if trace.interrupted:
        chains, draws, _ = trace.population.shape
        if not draws:
            raise SamplingInterrupted("Sampling was stopped while tuning, before any draw.", None)
        raise SamplingInterrupted(
            f"Sampling was stopped. {chains} chain(s) of {draws} unchecked draws are in this "
            "exception's `idata` (in a notebook: sys.last_exc.idata).",
            to_fit(prefit, trace, settings.seed),
        )
    return trace


def _some_points(trace: Trace) -> list[np.ndarray]:
    points = [point for chain in trace.points for point in chain]
    return points[:: math.ceil(len(points) / 12)]


def _quadrature_error(prefit: Prefit, trace: Trace) -> float:
    arrays = prefit.posterior.arrays
    if not arrays.design.hazards:
        return 0.0
    states = [prefit.state(point) for point in _some_points(trace)]
    error = float(quadrature_error(arrays, states).max())
    if (few := prefit.posterior.stand_ins) and len(few.subjects) < arrays.n_subjects:
        # Twice the tolerance of their choice counts as much as the limit for one subject.
        missed = few.error(entry_terms(prefit.posterior.plain)([state[0] for state in states]))
        error = max(error, MOST_QUADRATURE_ERROR * missed / (2 * TOLERANCE))
    return error
