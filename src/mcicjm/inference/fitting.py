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

from mcicjm.design import Arrays
from mcicjm.design.parameters import PriorPlan
from mcicjm.errors import ConvergenceWarning, DataWarning, ModelError, SamplingInterrupted
from mcicjm.fits import parameter_draws
from mcicjm.fits.diagnostics import convergence_problems, held_by_priors
from mcicjm.inference.built import pymc_model
from mcicjm.inference.draws import to_fit
from mcicjm.inference.graph import Posterior
from mcicjm.inference.nuts import Settings, Trace, run_nuts
from mcicjm.inference.prefit import Prefit
from mcicjm.inference.stand_ins import TOLERANCE, entry_terms
from mcicjm.likelihood.evaluator import quadrature_error
from mcicjm.likelihood.splitting import Split
from mcicjm.log import logger
from mcicjm.runtime import TURN, collector_paused, interrupts_held, one_blas_thread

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
    with TURN, one_blas_thread():
        return pymc_model(_prepare(arrays, plan, None, _Clock(), checked=False))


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
    say(
        "Preparing the model for %d subjects. A new kind of model compiles once.", arrays.n_subjects
    )
    with one_blas_thread():
        with TURN:
            prefit = _prepare(arrays, plan, extend, clock)
        kept = _KEPT_NUMBERS / prefit.density.size
        kept = max(kept if extend else min(kept, _KEPT_DRAWS), 100)
        usual, strict = (
            LARGE_MODEL_TARGETS if prefit.density.size >= LARGE_MODEL else SMALL_MODEL_TARGETS
        )
        options["target_accept"] = options["target_accept"] or usual
        settings = Settings(**options, thin=math.ceil(draws / kept))
        runs = _Runs(prefit, settings, clock, say)
        try:
            runs.sample_until_sound(strict if stricter else None)
            return runs.checked()
        except KeyboardInterrupt:
            raise runs.interruption() from None


class _Runs:
    """One or two runs of the sampler. Ctrl-C at any point leaves the best draws in ``idata``."""

    def __init__(
        self, prefit: Prefit, settings: Settings, clock: _Clock, say: Callable[..., None]
    ) -> None:
        self.prefit, self.settings, self.clock, self.say = prefit, settings, clock, say
        self.idata: xr.DataTree | None = None
        self._faults: list[str] = []  # of those draws, for which they are being drawn again
        self._error = 0.0

    def sample_until_sound(self, strict: float | None) -> None:
        """Run again if the integrals were off, or at the target ``strict`` if draws diverged."""
        self.say("Sampling %d chains of %d draws.", self.settings.chains, self.settings.draws)
        trace = self._sample()
        if strict and (diverged := int(trace.statistics["diverging"].sum())):
            self._faults.append(f"{diverged} draws diverged")
            self.say("%s, so sampling again with smaller steps.", self._faults[-1])
            self.settings = dataclasses.replace(self.settings, target_accept=strict)
        if self._error > MOST_QUADRATURE_ERROR:
            self._faults.append("The hazard's integrals need more nodes")
            self.say("%s, so sampling again with them.", self._faults[-1])
            with TURN:
                self.prefit.refine(_some_points(trace))
        if self._faults:
            self._sample()

    def _sample(self) -> Trace:
        prefit, settings = self.prefit, self.settings

        def start(seed: int) -> np.ndarray:
            return prefit.draw(np.random.default_rng(seed), spread=1.5)

        with interrupts_held() as waiting:
            with self.clock.timing("sample"):
                trace = run_nuts(prefit.density, start, settings, lambda: bool(waiting))
            chains, draws, _ = trace.population.shape
            finished = (chains, draws) == (settings.chains, settings.draws)
            if finished or (draws and self.idata is None):
                with TURN, self.clock.timing("check"):
                    self.idata, self._faults = to_fit(prefit, trace, settings.seed), []
                self.idata["sample_stats"].attrs |= {
                    "inference_library": "nutpie",
                    "tuning_steps": settings.tune,
                    "target_accept": settings.target_accept,
                    "random_seed": settings.seed,
                }
        with self.clock.timing("check"):
            self._error = _quadrature_error(prefit, trace)
        return trace

    def interruption(self) -> SamplingInterrupted:
        if self.idata is None:
            return SamplingInterrupted("Sampling was stopped while tuning, before any draw.", None)
        problems = ["The fit was stopped, and its draws have not been checked."]
        problems += [f"{fault}, and the run to mend that did not end." for fault in self._faults]
        self.idata["sample_stats"].attrs["problems"] = json.dumps(problems)
        sizes = self.idata["posterior"].sizes
        return SamplingInterrupted(
            f"{' '.join(problems)} {sizes['chain']} chain(s) of {sizes['draw']} draws are in this "
            "exception's `idata` (in a notebook: sys.last_exc.idata).",
            self.idata,
        )

    def checked(self) -> xr.DataTree:
        """The fit, with its problems recorded in it and given as warnings."""
        idata, prefit, error = self.idata, self.prefit, self._error
        assert idata is not None
        with TURN, self.clock.timing("check"):  # ArviZ swaps the warning filters
            problems = convergence_problems(idata)
            held = held_by_priors(prefit.posterior.plan, np.concatenate(parameter_draws(idata)))
        if error > MOST_QUADRATURE_ERROR:
            problems.append(
                f"A subject's log-likelihood may be off by {error:.2g}, because a hazard changes "
                "too sharply to integrate. Look for terms such as log(time), or for extreme "
                "trajectories."
            )
        if prefit.unsplit:
            problems.append(
                f"The readings of id {prefit.unsplit} conflict, which gives their random effects "
                "several modes. The chains may miss some, because extend= adds a density that "
                "depends on random_effects. Check those readings, or fit without that addition."
            )
        idata["sample_stats"].attrs |= {
            "quadrature_error": error,
            "seconds": json.dumps(self.clock),
            "problems": json.dumps(problems),
            "held_by_priors": json.dumps(held),
        }
        self.say("Done in %.0f seconds.", sum(self.clock.values()))
        with TURN:  # Otherwise a study in another thread would record these as its own.
            if problems:
                message = "\n- ".join(["This fit should not be trusted yet:", *problems])
                warnings.warn(message, ConvergenceWarning, stacklevel=4)
            if held:
                warnings.warn(
                    f"A default prior, and not only the data, is holding {'; '.join(held)}. Report "
                    "such a term as weakly identified, drop it, or state a prior that you can "
                    "defend.",
                    DataWarning,
                    stacklevel=4,
                )
        return idata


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
