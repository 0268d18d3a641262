"""From the sampler's coordinates to a fit on the user's scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import vectorize_graph
from pytensor.graph.traversal import ancestors

from mcicjm.fits.format import SUBJECTS, make_fit
from mcicjm.fits.totals import cohort_totals
from mcicjm.inference.log_prior import LOG_PRIOR, log_prior
from mcicjm.inference.nuts import Trace
from mcicjm.inference.prefit import Prefit
from mcicjm.inference.subjects import SubjectDraws
from mcicjm.likelihood import interpret
from mcicjm.likelihood.additions import additions_digest


def to_fit(prefit: Prefit, trace: Trace, seed: int) -> xr.DataTree:
    posterior, density = prefit.posterior, prefit.density
    chains, draws, _ = trace.population.shape
    population = density.unpack(trace.population.reshape(chains * draws, -1))
    values = density.values[: len(population)]
    batched = [pt.tensor(shape=(None, *value.type.shape)) for value in values]
    outputs = [posterior.parameters, *(item.value for item in posterior.coordinates)]
    swaps = dict(zip(values, batched, strict=True))
    parameters, *stated = interpret(batched, vectorize_graph(posterior.as_values(outputs), swaps))(
        *population
    )

    coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
    statistics = {name: (("chain", "draw"), value) for name, value in trace.statistics.items()}
    subjects = SubjectDraws(posterior, density.values, np.random.default_rng(seed))
    points = [density.unpack(point) for chain in trace.points for point in chain]
    by_subject = subjects.collect(points, chains).assign_coords(coords | {"draw": trace.kept})

    added, per_subject = _added_variables(prefit)
    extras = _evaluate(prefit, added, values, list(zip(*population, strict=True)), chains)
    extras_by_subject = _evaluate(prefit, per_subject, density.values, points, chains)
    (extras if len(trace.kept) == draws else by_subject).update(extras_by_subject)

    groups = {"sample_stats": xr.Dataset(statistics, coords)}
    groups[LOG_PRIOR] = log_prior(posterior, stated, chains).assign_coords(coords)
    groups |= {SUBJECTS: by_subject} if by_subject.data_vars else {}
    design, priors = posterior.arrays.design, posterior.plan.rows()
    totals = cohort_totals(design, posterior.arrays.table.cohort)
    additions = additions_digest(posterior.model, posterior.own_names, pm.logp)
    vectors = parameters.reshape(chains, draws, -1)
    idata = make_fit(design, vectors, groups, priors, totals, additions)
    idata["posterior"].dataset = idata["posterior"].to_dataset().assign(extras)
    return idata


def _added_variables(prefit: Prefit) -> tuple[list[Any], list[Any]]:
    """What ``extend`` added: that which needs no per-subject coordinates, and the rest."""
    posterior, model = prefit.posterior, prefit.posterior.model
    added = [
        v for v in [*model.free_RVs, *model.deterministics] if v.name not in posterior.own_names
    ]
    local = [v for v in added if not set(posterior.local).isdisjoint(ancestors([v], prefit.extra))]
    return [v for v in added if v not in local], local


def _evaluate(
    prefit: Prefit, variables: list[Any], inputs: Sequence[Any], points: Sequence[Any], chains: int
) -> xr.Dataset:
    if not variables:
        return xr.Dataset()
    model, found = prefit.posterior.model, xr.Dataset()
    function = interpret(inputs, prefit.posterior.as_values(variables))
    for variable, values in zip(
        variables, zip(*(function(*p) for p in points), strict=True), strict=True
    ):
        array = np.array(values)
        named = model.named_vars_to_dims.get(variable.name) or [None] * (array.ndim - 1)
        dims = [dim or f"{variable.name}_dim_{k}" for k, dim in enumerate(named)]
        found[variable.name] = (
            ("chain", "draw", *dims),
            array.reshape(chains, -1, *array.shape[1:]),
        )
        found.coords.update(
            {d: np.array(model.coords[d]) for d in dims if model.coords.get(d) is not None}
        )
    return found
