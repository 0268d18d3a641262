"""``simulation_study``: several models fitted to many cohorts with a known truth."""

from __future__ import annotations

import functools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.design.parameters import COEFFICIENTS, Key
from mcicjm.errors import (
    ConvergenceWarning,
    ExtrapolationWarning,
    InputError,
    ModelError,
    first_few,
)
from mcicjm.evaluation.runner import as_finished, check_fit_options
from mcicjm.evaluation.studies.folders import REMEDY, Folder
from mcicjm.evaluation.studies.identity import cohort_digest, effective_options, own_code
from mcicjm.evaluation.studies.performance import (
    ESTIMATE_COLUMNS,
    HAZARD_COLUMNS,
    MAX_R_HAT,
    Study,
    check_limit,
    load_study,
)
from mcicjm.evaluation.studies.sweeps import round_times
from mcicjm.fits import design_of, parameter_draws
from mcicjm.fits.format import DESIGN, attributes_of
from mcicjm.fits.stamps import checksum
from mcicjm.fits.storage import reading
from mcicjm.log import logger
from mcicjm.model import JointModel
from mcicjm.results import baseline_hazard, summary
from mcicjm.results.curves import read_times
from mcicjm.results.intervals import interval
from mcicjm.simulation import Simulation
from mcicjm.spec import to_plain
from mcicjm.spec.description import RANDOM


def simulation_study(
    simulate: Callable[..., Cohort | Simulation],
    truth: xr.DataTree,
    models: Mapping[Any, JointModel],
    replicates: int,
    *,
    folder: str | os.PathLike[str] | None = None,
    times: ArrayLike | None = None,
    prob: float = 0.95,
    max_r_hat: float | None = MAX_R_HAT,
    random_seed: int = 0,
    workers: int | None = None,
    progress: bool = True,
    **fit_options: Any,
) -> Study:
    """Fit every model to each of many simulated cohorts, and hold the fits against the truth.

    Parameters
    ----------
    simulate
        Called as ``simulate(random_seed=rng)``, it returns a cohort or a ``Simulation``. All its
        randomness must come from that Generator.
    truth
        The true parameters, as ``JointModel.at`` gives them. They are matched to a model's by name.
    models
        By label.
    replicates
        The number of cohorts.
    folder
        Where each fit's results are written as it ends. The same call then resumes a study that
        was stopped, or extends it to more replicates. By default nothing is kept.
    times
        When to compare the baseline hazards. By default, at five quantiles of follow-up.
    prob
        The probability inside the intervals.
    max_r_hat
        A fit with a larger R-hat counts as failed, as does one that raises an error. None sets no
        limit.
    random_seed
        With a replicate's number, it sets that cohort and its fits, whatever ``workers`` is.
    workers
        How many fits run at once: by default one per processor, or what
        ``joblib.parallel_config`` says. Only this process writes to the folder.
    progress
        Whether to log each fit as it ends.
    **fit_options
        For ``JointModel.fit``, such as ``draws`` and ``chains``.

    Raises
    ------
    ModelError
        If the folder holds anything but this study.

    Warns
    -----
    ConvergenceWarning
        If any fit failed.
    """
    for name, count, least in [("replicates", replicates, 1), ("random_seed", random_seed, 0)]:
        if not isinstance(count, Integral) or count < least:
            raise ModelError(f"{name} must be a whole number, {least} or more, not {count!r}.")
    given = models.items() if isinstance(models, Mapping) else []
    labelled = {str(label): model for label, model in given if isinstance(model, JointModel)}
    if not labelled or len(labelled) < len(models):
        raise ModelError('models must be a dict of JointModels, as in {"true": model}.')
    if not callable(simulate):
        raise ModelError("simulate must be a function that takes random_seed= and gives a cohort.")
    if parameter_draws(truth)[..., 0].size != 1:
        raise ModelError("truth must be a fit of one draw. Make it with JointModel.at.")
    check_fit_options(next(iter(labelled.values())), fit_options)
    check_limit(max_r_hat)
    interval(np.zeros(1), prob)

    first, again, second = (_cohort(simulate, random_seed, k) for k in (0, 0, 1))
    if not cohort_digest(first) == cohort_digest(again) != cohort_digest(second):
        raise ModelError(
            "simulate must give the same cohort for the same random_seed, and another for another. "
            "Draw everything, covariates included, from the Generator that it is given."
        )
    unit = design_of(truth).unit
    if unit and first.unit not in (None, unit):
        raise ModelError(f"The cohorts are in {first.unit}, but the truth is in {unit}.")
    for label, model in labelled.items():
        _check_model(label, model, design_of(truth), [first, second])
    usual = round_times(first.exit_time, first.entry_time.min(), [0.1, 0.3, 0.5, 0.7, 0.9])
    grid = usual if times is None else read_times(times)
    task = _Task(simulate, truth, grid, prob, int(random_seed))
    task.hazards(truth)
    manifest = {
        "mcicjm_version": version("mcicjm"),
        "models": {label: to_plain(model) for label, model in labelled.items()},
        "truth": [
            to_plain(design_of(truth).model),
            _rounded(parameter_draws(truth)),
            checksum([attributes_of(truth)[DESIGN]]),
        ],
        "own families and baselines": [*own_code([design_of(truth).model, labelled])],
        "cohorts": [cohort_digest(first), cohort_digest(second)],
        "random_seed": task.seed,
        "times": grid.tolist(),
        "prob": prob,
        "unit": unit or first.unit,
        "fit_options": effective_options(fit_options, labelled.values(), [first, second]),
    }

    with tempfile.TemporaryDirectory() if folder is None else nullcontext(folder) as path:
        store = Folder(path)
        store.claim(manifest)
        done, listed = store.records(), list(labelled.values())
        _require_same_cohorts(store, done, replicates, task)
        wanted = [(r, m) for r in range(replicates) for m in range(len(listed))]
        left = [key for key in wanted if key not in done]
        items = [(replicate, listed[m]) for replicate, m in left]
        ended = as_finished(task, items, workers=workers, **fit_options)
        for count, (k, record) in enumerate(ended, len(wanted) - len(left) + 1):
            store.add(*left[k], record)
            if progress:
                logger.info("Fitted %d of %d.", count, len(wanted))
        study = load_study(path, replicates=replicates, max_r_hat=max_r_hat)
    if failed := study.counts()["failed"].sum():
        warnings.warn(
            f"{failed} of {len(wanted)} fits failed and are left out of the summaries, which "
            "biases them if failures are common. See the study's counts() and fits.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return study


def _cohort(simulate: Callable[..., Any], seed: int, replicate: int) -> Cohort:
    made = simulate(random_seed=np.random.default_rng([seed, replicate, 0]))
    made = made.cohort if isinstance(made, Simulation) else made
    if not isinstance(made, Cohort):
        raise ModelError(f"simulate must give a Cohort or a Simulation, not {type(made).__name__}.")
    return made


def _rounded(values: np.ndarray) -> list[str]:
    return [f"{value:.10g}" for value in values.ravel()]


def _require_same_cohorts(
    store: Folder, records: Mapping[tuple[int, int], Any], replicates: int, task: _Task
) -> None:
    """Two functions may agree on the first cohorts and differ on a later one."""
    digest = functools.cache(lambda k: cohort_digest(_cohort(task.simulate, task.seed, k)))
    for key, record in records.items():
        with reading(store.file_of(*key), REMEDY):
            then = record["cohort"]
        if key[0] < replicates and then != digest(key[0]):
            raise store.mismatch([f"the cohort of replicate {key[0]}"])


def _check_model(label: str, model: JointModel, truth: Design, cohorts: list[Cohort]) -> None:
    """Refuse a model that suits neither cohort. One that fails on a single cohort is counted."""
    for cohort in cohorts:
        try:
            model.prior_table(cohort)
        except InputError as error:
            problem = type(error)(*(f"Model {label!r}: {text}" for text in error.problems))
            continue
        design = Design.learn(model, cohort)[0]
        counts_from_start = design.selecting_events() or any(
            link.operator in ("area", "average")
            for h in design.hazards.values()
            for link in h.links
        )
        if (
            counts_from_start
            and abs(design.clock.start - truth.clock.start) > 0.05 * design.clock.span
        ):
            raise ModelError(
                f"The truth's follow-up starts at time {truth.clock.start:g}, but the cohorts' at "
                f"{design.clock.start:.4g}, so the parameters of {label!r} describe other "
                "subjects. Make the truth with a cohort whose entry_time= starts where theirs does."
            )
        if moved := [code for codes in _moved(design, truth).values() for code in codes]:
            warnings.warn(
                f"In the model {label!r}, {first_few(moved)} takes its knots, centre or reference "
                "level from each cohort, so parameters that depend on it have no true value and "
                "are not scored. State them in the formula to score those too.",
                stacklevel=3,
            )
        return
    raise problem


def _moved(design: Design, truth: Design) -> dict[str, list[str]]:
    """By submodel, the factors that have the name of one of the truth's, but another meaning."""

    def meanings(of: Design) -> dict[tuple[str, str], Any]:
        factors = {
            name: [*of.marker_factors(name), of.responses[name].factor] for name in of.markers
        }
        factors |= {name: hazard.formula.data_factors() for name, hazard in of.hazards.items()}
        return {
            (name, f.code): to_plain(
                [f.memory.get("transforms") or {}, f.memory.get("names", ())[:1]]
            )
            for name, own in factors.items()
            for f in own
        }

    true, moved = meanings(truth), dict[str, list[str]]()
    for (name, code), meaning in meanings(design).items():
        if true.get((name, code), meaning) != meaning:
            moved.setdefault(name, []).append(code)
    return moved


def _true_values(design: Design, truth: xr.DataTree) -> dict[Key, float]:
    """The true value of each parameter that means the same in both models."""
    true, vector = design_of(truth), parameter_draws(truth).ravel()
    values = true.layout.fixed | {key: vector[at] for key, at in true.layout.position.items()}
    moved, parameters = _moved(design, true), design.layout.parameters
    for name, hazard in design.hazards.items():
        if name in moved or hazard.baseline != getattr(true.hazards.get(name), "baseline", None):
            for parameter in parameters:
                at = design.layout.position[parameter.key] - hazard.first_weight
                if 0 <= at < len(hazard.baseline.names()) * len(hazard.suffixes):
                    values.pop(parameter.key, None)
    for name, codes in moved.items():
        touched = [p for p in parameters if any(code in p.term for code in codes)]
        own = [p for p in parameters if p.submodel == name]
        if name in design.responses and design.responses[name].factor.code in codes:
            # The marker's scale has changed, and with it all that refers to the marker.
            lost = own + [p for p in parameters if name in p.term]
        else:
            # A shift of one factor moves the intercept, and whatever the factor interacts with.
            interacts = any(":" in p.term for p in own if p in touched)
            lost = [p for p in own if p.group == COEFFICIENTS and (interacts or p in touched)]
            lost += [p for p in own if p.term == "Intercept"]
            if any(p.submodel == RANDOM and f"{name}:" in p.term for p in touched):
                lost += [
                    p for p in parameters if f"{name}:" in p.term or f"random({name}" in p.term
                ]
        for parameter in lost:
            values.pop(parameter.key, None)
    return values


@dataclass(frozen=True)
class _Task:
    """One model on one replicate. It returns plain numbers, so that no draws travel or are kept."""

    simulate: Callable[..., Any]
    truth: xr.DataTree
    times: np.ndarray
    prob: float
    seed: int

    def __call__(self, item: tuple[int, JointModel], **options: Any) -> dict[str, Any]:
        (replicate, model), start = item, time.process_time()
        cohort, rng = _cohort(self.simulate, self.seed, replicate), [self.seed, replicate, 1]
        record: dict[str, Any] = {"estimates": [], "hazards": []}
        diagnostics, error = [np.nan] * 3, ""
        with warnings.catch_warnings(record=True) as heard:
            try:
                idata = model.fit(cohort, random_seed=np.random.default_rng(rng), **options)
            except (ValueError, ArithmeticError, RuntimeError) as failure:
                error = f"{type(failure).__name__}: {failure}"
        if not error:
            table = summary(idata, prob=self.prob)
            diverged = int(idata["sample_stats"]["diverging"].sum())
            worst = table["r_hat"].to_numpy().max(initial=1.0)
            diagnostics = [float(worst), float(table["ess_bulk"].min()), diverged]
            record = self._scored(idata, table)
        said = "\n".join(str(w.message) for w in heard if issubclass(w.category, UserWarning))
        record["fit"] = [[*diagnostics, time.process_time() - start, error, said]]
        return record | {"cohort": cohort_digest(cohort)}

    def _scored(self, idata: xr.DataTree, table: pd.DataFrame) -> dict[str, Any]:
        design, true = design_of(idata), self.hazards(self.truth)
        values = _true_values(design, self.truth)
        table = table.assign(
            truth=[values.get(k, np.nan) for k in table.index], estimate=table["mean"]
        )
        hazards = self.hazards(idata)
        known = true["estimate"].drop(list(_moved(design, design_of(self.truth))), errors="ignore")
        hazards["truth"] = known.reindex(hazards.index)
        return {
            "estimates": table.reset_index()[ESTIMATE_COLUMNS].to_numpy(object).tolist(),
            "hazards": hazards.reset_index()[HAZARD_COLUMNS].to_numpy(object).tolist(),
        }

    def hazards(self, idata: xr.DataTree) -> pd.DataFrame:
        table = pd.DataFrame(columns=[*HAZARD_COLUMNS])
        if design_of(idata).hazards:
            with warnings.catch_warnings():
                # How a model fares past one cohort's follow-up is part of what is measured.
                warnings.simplefilter("ignore", ExtrapolationWarning)
                table = baseline_hazard(idata, times=self.times, prob=self.prob, draws=None)
        table = table.assign(stratum=table.get("stratum", "")).rename(
            columns={"hazard": "estimate"}
        )
        return table.set_index(["event", "stratum", "time"]).sort_index()
