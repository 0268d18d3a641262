"""Leave-one-subject-out cross-validation, WAIC and DIC, and fits set side by side."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from mcicjm.data import Cohort
from mcicjm.errors import ConvergenceWarning, ModelError, first_few
from mcicjm.evaluation.scores.marginal import Marginal, require_outcomes, thin
from mcicjm.evaluation.scores.outcomes import (
    Part,
    require_same_outcomes,
    scored_outcomes,
)
from mcicjm.fits import design_of
from mcicjm.fits.totals import require_fitted
from mcicjm.prediction.landmarks import time_scale
from mcicjm.runtime import TURN

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData

LEAST_DRAWS = 100
# Integration may cost this share of the effective number of parameters, or else one unit of elpd.
MOST_BIAS = 0.1


def standard_error(pointwise: Any) -> float:
    """That of a sum over subjects."""
    return float(np.sqrt(len(pointwise) * np.var(np.asarray(pointwise))))


def loo(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    part: Part = "all",
    draws: int | None = 1000,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> ELPDData:
    """How well each subject is predicted from the others, by Pareto-smoothed importance weights.

    Parameters
    ----------
    idata, cohort
        A fit, and the cohort that it was fitted to.
    part, draws, samples, random_seed
        As for ``with_log_likelihood``, which says what is scored.

    Returns
    -------
    arviz.ELPDData
        With ``elpd``, ``se``, ``p``, and per subject ``elpd_i`` and ``pareto_k``. It also has
        ``integration_error``, about how far Monte Carlo integration has lowered ``elpd``, and
        ``criteria``, the table that ``information_criteria`` returns.

    Warns
    -----
    ConvergenceWarning
        Naming the subjects whose Pareto k is too high, or if the integration error matters.

    Examples
    --------
    >>> loo(idata, cohort, part="events").elpd  # doctest: +SKIP
    """
    thinned = thin(idata, draws)
    require_fitted(idata, require_outcomes(design_of(idata), cohort))
    count = thinned["posterior"].sizes["chain"] * thinned["posterior"].sizes["draw"]
    if count < LEAST_DRAWS or len(cohort) < 2:
        raise ModelError(
            f"LOO needs {LEAST_DRAWS} or more draws and two or more subjects, and has {count} and "
            f"{len(cohort)}. Raise draws=, here or in fit. For a fit made by JointModel.at, use "
            "held_out_score."
        )
    marginal = Marginal.of(thinned, cohort, part, None, samples, random_seed, stagger=True)
    result = _smoothed(marginal.attach(thinned, cohort, part))
    # Noise of variance v in a log-likelihood raises the mean of its reciprocal by the factor e^v.
    result.integration_error = float((marginal.error**2).sum())
    result.outcomes, result.part, result.model = marginal.outcomes, part, design_of(idata).model
    result.criteria = _criteria(marginal, result)

    if result.warning:
        high = cohort.ids[result.pareto_k.to_numpy() > result.good_k]
        warnings.warn(
            f"Pareto k is above {result.good_k:.2f} for {len(high)} of {len(cohort)} subjects (id "
            f"{first_few(high)}). They sway the fit, and their LOO scores are likely too high. "
            "Check their records, and replace those scores by refit_loo, or use cross_validate.",
            ConvergenceWarning,
            stacklevel=2,
        )
    if result.integration_error > max(1, MOST_BIAS * result.p):
        warnings.warn(
            f"Integrating the random effects has lowered elpd by about "
            f"{result.integration_error:.1f}. If differences that small matter, raise samples= "
            f"to {4 * (samples or 16)} or more.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result


def _smoothed(scored: xr.DataTree) -> Any:
    import arviz_stats

    (values,) = scored["log_likelihood"].data_vars.values()
    # A subject with nothing to score has equal weights, to which no Pareto tail can be fitted.
    varies = (values.std(("chain", "draw")) > 1e-9).to_numpy()
    log_weights = xr.full_like(values, -np.log(values[..., 0].size))
    pareto_k = xr.zeros_like(values[0, 0].drop_vars(["chain", "draw"]))
    if varies.any():
        # psislw negates its input. Thinned draws are nearly independent.
        found, pareto_k[varies] = values[..., varies].azstats.psislw(dim=["chain", "draw"], r_eff=1)
        log_weights[..., varies] = found.transpose(*values.dims)
    with TURN, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter|The point-wise LOO")
        return arviz_stats.loo(
            scored, pointwise=True, reff=1.0, log_weights=log_weights, pareto_k=pareto_k
        )


def _criteria(marginal: Marginal, result: Any) -> pd.DataFrame:
    values = marginal.values
    fit = special.logsumexp(values, axis=0, b=1 / len(values))
    penalties = {
        "looic": (fit, fit - result.elpd_i.to_numpy()),
        "waic": (fit, values.var(axis=0, ddof=1)),
        "dic": (marginal.at_mean, 2 * (marginal.at_mean - values.mean(axis=0))),
    }
    rows = {
        name: (-2 * (own - p).sum(), 2 * standard_error(own - p), p.sum())
        for name, (own, p) in penalties.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "se", "p"])
    return table.rename_axis("criterion")


def information_criteria(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    part: Part = "all",
    draws: int | None = 1000,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """LOO, WAIC and DIC on the deviance scale, where lower is better. The options are ``loo``'s.

    With D = -2 log L and the random effects integrated out, DIC is 2 mean(D) - D(posterior mean).
    It depends on how the parameters are written, so prefer LOO.

    Returns
    -------
    pandas.DataFrame
        The rows looic, waic and dic, and the columns estimate, se and p, the effective number of
        parameters.
    """
    options: Any = {"draws": draws, "samples": samples, "random_seed": random_seed}
    return loo(idata, cohort, part=part, **options)["criteria"]


def compare(
    fits: Mapping[Any, xr.DataTree | ELPDData],
    cohort: Cohort | None = None,
    *,
    part: Part = "all",
    draws: int | None = 1000,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> pd.DataFrame:
    """Rank fits of the same outcomes by how well they predict subjects left out.

    Parameters
    ----------
    fits
        By label: fits, or the results of ``loo``, ``refit_loo``, ``held_out_score`` or
        ``CrossValidation.elpd``.
    cohort
        The cohort that all were fitted to. Results need none.
    part, draws, samples, random_seed
        As for ``loo``. With ``part="events"`` the fits may have different markers.

    Returns
    -------
    pandas.DataFrame
        A row per model, the best first: elpd and its se; elpd_diff, which is 0 for the best and
        negative for the rest, and its standard error dse; the effective number of parameters p;
        high_k, the count of subjects whose Pareto k is too high; and integration_error.

    Raises
    ------
    ModelError
        If the fits score different things, such as an event that is exact in one and hidden in
        another. That is found before anything is computed.
    """
    if isinstance(fits, xr.DataTree) or not isinstance(fits, Mapping) or not fits:
        raise ModelError('fits must be a dict by label, as in {"linear": idata, "spline": other}.')
    outcomes = {}
    results: dict[Any, Any] = dict(fits)
    for label, fit in results.items():
        if not isinstance(fit, xr.DataTree) and hasattr(fit, "outcomes"):
            outcomes[label] = fit.outcomes
            continue
        design = design_of(fit)
        if cohort is None:
            raise ModelError("To compare fits, give the cohort that they were fitted to.")
        fitted = require_outcomes(design, cohort)
        require_fitted(fit, fitted)
        outcomes[label] = scored_outcomes(design, fitted, time_scale(design, cohort), part)
    require_same_outcomes(outcomes)

    options: Any = {"part": part, "draws": draws, "samples": samples, "random_seed": random_seed}
    for label, fit in fits.items():
        if isinstance(fit, xr.DataTree) and cohort is not None:
            with TURN, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results[label] = loo(fit, cohort, **options)
            for found in caught:
                warnings.warn(f"{label!r}: {found.message}", found.category, stacklevel=2)
    ranked = sorted(results, key=lambda label: -results[label].elpd)
    rows = [_row(results[label], results[ranked[0]]) for label in ranked]
    return pd.DataFrame(rows, pd.Index(ranked, name="model", tupleize_cols=False))


def _row(own: Any, best: Any) -> dict[str, float]:
    difference = own.elpd_i.to_numpy() - best.elpd_i.to_numpy()
    return {
        "elpd": own.elpd,
        "se": own.se,
        "elpd_diff": difference.sum(),
        "dse": standard_error(difference),
        "p": own.p,
        "high_k": 0 if own.pareto_k is None else int((own.pareto_k > own.good_k).sum()),
        "integration_error": own.integration_error,
    }
