"""Each subject's log-likelihood, with everything that is the subject's own integrated out."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass

import numpy as np
import xarray as xr

from mcicjm.data import Cohort, Readings
from mcicjm.design import Design
from mcicjm.design.frames import Table
from mcicjm.design.responses import Response
from mcicjm.errors import DataError, ModelError
from mcicjm.evaluation.scores.outcomes import Part, Scored, scored_outcomes
from mcicjm.fits import design_of
from mcicjm.fits.format import SUBJECTS, groups_of, id_coordinate
from mcicjm.prediction.landmarks import Sampling, time_scale
from mcicjm.results.draws import spread_evenly
from mcicjm.spec import Family

REPEATS = 32
MOST_VALUES = 100_000_000
SCORED = {
    "all": "markers and events, given the observed covariates",
    "events": "statuses and exam results, given the markers and the observed covariates",
}


class _Unread(Response):
    """A marker with no readings. Its column stays, since it may also be a covariate."""

    def read(self, family: Family, table: Table) -> Readings:
        return Readings(*np.full((2, len(table.visit)), np.nan))


def integrate(
    design: Design, cohort: Cohort, sampling: Sampling, events: bool = True, stagger: bool = False
) -> np.ndarray:
    """The log-likelihood of a conformed cohort, shaped (draws, subjects)."""
    from mcicjm.likelihood.importance import sample_subjects

    result = np.empty((len(sampling.draws), len(cohort)))
    options = {"seed": sampling.seed, "samples": sampling.samples, "stagger": stagger}
    for part in sample_subjects(design, cohort, sampling.draws, events=events, **options):  # type: ignore[arg-type]
        result[:, part.subjects] = part.log_likelihood.T
    return result


def require_outcomes(design: Design, cohort: Cohort) -> Cohort:
    """The conformed cohort, which must say what happened to its subjects."""
    fitted = design.conform(cohort)
    if cohort.status is None and design.hazards.keys() - {design.model.hidden}:
        raise DataError("A cohort to be scored needs the end of follow-up and the status.")
    return fitted


@dataclass(frozen=True)
class Marginal:
    """The log-likelihood of some outcomes.

    Attributes
    ----------
    values, at_mean
        Shaped (draws, subjects), and per subject at the posterior mean.
    error
        Per subject, the SD of a value when it is computed again from other samples.
    """

    values: np.ndarray
    at_mean: np.ndarray
    error: np.ndarray
    outcomes: list[Scored]

    @classmethod
    def of(
        cls,
        idata: xr.DataTree,
        cohort: Cohort,
        part: Part,
        draws: int | None,
        samples: int | None,
        random_seed: int | None,
        stagger: bool = False,
    ) -> Marginal:
        """With ``stagger`` the subjects' errors cancel in their sum, which power-scaling reads."""
        design = design_of(idata)
        fitted = require_outcomes(design, cohort)
        outcomes = scored_outcomes(design, fitted, time_scale(design, cohort), part)
        sampling = Sampling.of(idata, draws, samples, random_seed)
        chosen, count = sampling.draws, len(sampling.draws)
        if count * len(cohort) > MOST_VALUES:
            raise ModelError(
                f"{count:,} draws for {len(cohort):,} subjects would take about "
                f"{count * len(cohort) * 4e-8:.0f} GB. Lower draws=."
            )
        # Sobol points err less than the formula for independent samples says, so the error is
        # measured: some draws are scored twice.
        again = spread_evenly(count, REPEATS)
        mean = Sampling.of(idata, None, samples, random_seed).draws.mean(axis=0)
        vectors = np.vstack([chosen, chosen[again], np.tile(mean, (len(again), 1))])
        sampling = Sampling(vectors, sampling.levels, samples, sampling.seed)

        values = integrate(design, fitted, sampling, stagger=stagger)
        if part == "events" and (design.markers or design.incomplete):
            values -= integrate(design, fitted, sampling, events=False, stagger=stagger)
        elif design.incomplete:
            bare = copy.copy(design)
            bare.responses = {n: _Unread(n, r.factor) for n, r in design.responses.items()}
            values -= integrate(bare, fitted, sampling, events=False, stagger=stagger)
        values += sum(scored.log_jacobian for scored in outcomes)
        values, twice, at_mean = np.split(values, [count, count + len(again)])
        error = np.sqrt(((values[again] - twice) ** 2).mean(axis=0) / 2)
        return cls(values, at_mean.mean(axis=0), error, outcomes)

    def attach(self, thinned: xr.DataTree, cohort: Cohort, part: Part) -> xr.DataTree:
        """The fit whose draws these are, with the group ``log_likelihood``."""
        posterior = thinned["posterior"]
        values = self.values.reshape(posterior.sizes["chain"], posterior.sizes["draw"], -1)
        coords = {
            "chain": posterior["chain"].to_numpy(),
            "draw": posterior["draw"].to_numpy(),
            "subject": id_coordinate(cohort.ids),
            "integration_error": ("subject", self.error),
        }
        variables = {"outcomes" if part == "all" else part: (("chain", "draw", "subject"), values)}
        result = thinned.copy()
        result["log_likelihood"] = xr.Dataset(variables, coords, {"scored": SCORED[part]})
        return result


def thin(idata: xr.DataTree, draws: int | None) -> xr.DataTree:
    """The fit at about this many evenly spaced draws, the same in each chain and each group."""
    design_of(idata)
    groups = {f"/{name}": group for name, group in groups_of(idata).items()}
    posterior = groups["/posterior"]
    chains, labels = posterior.sizes["chain"], posterior["draw"].to_numpy()
    count = math.ceil(len(spread_evenly(chains * len(labels), draws)) / chains)
    # The random effects are kept at fewer draws, so those are preferred.
    with_effects = np.flatnonzero(np.isin(labels, groups.get(f"/{SUBJECTS}", posterior)["draw"]))
    pool = with_effects if len(with_effects) >= count else np.arange(len(labels))
    kept = pool[spread_evenly(len(pool), count)]
    for path, group in groups.items():
        if "draw" in group.dims and not path.startswith("/prior"):
            # By position where that is possible, since labels repeat in fits that were joined.
            alike = np.array_equal(group["draw"], labels)
            groups[path] = group.isel(draw=kept if alike else np.isin(group["draw"], labels[kept]))
    return xr.DataTree.from_dict({p: g for p, g in groups.items() if g.sizes.get("draw", 1)})


def with_log_likelihood(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    part: Part = "all",
    draws: int | None = 1000,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> xr.DataTree:
    """A thinned copy of the fit, with the ``log_likelihood`` group that ArviZ reads.

    There is one value per draw and subject. Random effects, frailties and missing covariates are
    integrated out. Outcomes are scored, and the models of incomplete covariates are not. A density
    is that of the data as given: of ``bili`` for the response ``log(bili)``, and per unit of the
    cohort's time.

    Parameters
    ----------
    idata
        A fit.
    cohort
        The subjects to score. For ``az.loo`` they must be those that were fitted.
    part
        ``"all"`` scores markers and events. ``"events"`` scores statuses and exam results, given
        all of the subject's readings.
    draws
        How many posterior draws to keep, rounded up to as many in each chain. None keeps all.
    samples
        The least number of samples of the random effects per draw: by default 16, or enough for
        2,048 in all. Subjects who need more get more.
    random_seed
        Sets the samples. By default it is fixed, so that a result can be repeated.

    Returns
    -------
    xarray.DataTree
        The coordinate ``integration_error`` of its new group is the Monte Carlo SD of each
        subject's values.
    """
    thinned = thin(idata, draws)
    marginal = Marginal.of(thinned, cohort, part, None, samples, random_seed, stagger=True)
    return marginal.attach(thinned, cohort, part)
