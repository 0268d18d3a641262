"""How much the data taught about the accuracy of the exams."""

from __future__ import annotations

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.design import Design
from mcicjm.errors import ModelError
from mcicjm.evaluation.prior_draws import draw_from
from mcicjm.fits import design_of
from mcicjm.fits.diagnostics import convergence_problems
from mcicjm.fits.totals import require_fitted
from mcicjm.model import JointModel
from mcicjm.results.draws import pick_draws
from mcicjm.results.intervals import moments
from mcicjm.spec import Description, PiecewiseConstant, Unknown
from mcicjm.spec.baselines import Baseline

PRIOR, POSTERIOR, FLEXIBLE = "prior", "posterior", "flexible baseline"
# Of the posterior's SD to the prior's. At 0.8 the data hold about half the prior's information.
LITTLE, MUCH = 0.8, 0.5
TAIL, CROWDED = 0.1, 0.3  # a tenth of the prior, and the share of the posterior that crowds it
_MOST_PIECES = 20


@dataclass(frozen=True, repr=False)
class SensitivityCheck:
    """What ``check_sensitivity`` found. Printing it shows the table and the verdicts.

    Attributes
    ----------
    table : pandas.DataFrame
        Indexed by (term, source), where the source is "prior", "posterior" or "flexible
        baseline": mean, sd, lower and upper; sd_ratio, the SD over the prior's; and low_tail and
        high_tail, the mass in the prior's lowest and highest tenth.
    verdicts : dict
        By term, what that means, in words.
    draws : dict
        By (term, source), the draws behind the table.
    flexible : xarray.DataTree or None
        The fit with the more flexible baseline.
    """

    table: pd.DataFrame
    verdicts: dict[str, str]
    draws: dict[tuple[str, str], np.ndarray]
    flexible: xr.DataTree | None

    def __repr__(self) -> str:
        words = (textwrap.fill(verdict, 100) for verdict in self.verdicts.values())
        return "\n\n".join([self.table.round(3).to_string(), *words])


def check_sensitivity(
    idata: xr.DataTree,
    cohort: Cohort | None = None,
    *,
    baseline: Baseline | None = None,
    prob: float = 0.95,
    **fit_options: Any,
) -> SensitivityCheck:
    """Hold the posterior of each sensitivity, specificity and prevalence against its prior.

    On a common schedule, a lower sensitivity with earlier onsets explains the results equally
    well. A posterior narrower than its prior may then reflect only the shape that was assumed for
    the hazard of onset. Good convergence is no evidence to the contrary.

    Parameters
    ----------
    idata
        A fit in which some of these have a prior.
    cohort
        The fitted cohort. If given, the model is fitted again with a more flexible baseline for
        the hidden event, to see whether the narrowing survives.
    baseline
        That baseline. By default it is constant between the usual times of exams, and free to
        jump at each.
    prob
        The probability inside the intervals.
    **fit_options
        For that fit. Repeat any ``extend`` that the first one had.
    """
    design = design_of(idata)
    hidden = str(design.model.hidden)
    priors = {
        term: design.model.priors.get((hidden, term), value.prior)
        for term, value in design.accuracy().items()
        if isinstance(value, Unknown)
    }
    if not priors:
        raise ModelError(
            "No sensitivity, specificity or prevalence has a prior in this fit, so the data could "
            "teach nothing about them. To see what a fixed value does, use sweep_sensitivity."
        )
    if len(pick_draws(idata, None)) < 100:
        raise ModelError("The SD of a posterior needs 100 draws or more. Fit again with more.")
    moments(np.zeros(1), prob)
    fits = {POSTERIOR: idata}
    if cohort is not None:
        # In the fit's unit, which is that of the model's windows, knots and priors.
        cohort = design.conform(cohort)
        fits[FLEXIBLE] = _flexible_model(idata, cohort, baseline).fit(cohort, **fit_options)
    elif baseline is not None or fit_options:
        raise ModelError("Those options are for a second fit. Give the cohort too.")

    draws, rows = {}, {}
    for term, prior in priors.items():
        before = draw_from(prior)
        low, high = np.quantile(before, [TAIL, 1 - TAIL])
        after = {
            source: pick_draws(fit, None)[:, design_of(fit).layout.position[hidden, term]]
            for source, fit in fits.items()
        }
        for source, values in {PRIOR: before, **after}.items():
            draws[term, source] = values
            rows[term, source] = moments(values, prob) | {
                "sd_ratio": values.std() / before.std(),
                "low_tail": (values < low).mean(),
                "high_tail": (values > high).mean(),
            }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["term", "source"])
    unsettled = [
        s for s, fit in fits.items() if "sample_stats" in fit and convergence_problems(fit)
    ]
    caution = " These figures rest on a fit that has not converged." * bool(unsettled)
    verdicts = {term: _verdict(term, table.loc[term]) + caution for term in priors}
    return SensitivityCheck(table, verdicts, draws, fits.get(FLEXIBLE))


def _flexible_model(idata: xr.DataTree, cohort: Cohort, baseline: Baseline | None) -> JointModel:
    design: Design = design_of(idata)
    hidden = str(design.model.hidden)
    require_fitted(idata, cohort)
    options = {f.name: getattr(design.model, f.name) for f in dataclasses.fields(Description)}
    baseline = baseline or PiecewiseConstant(_exam_cuts(cohort.exam_time, design.clock.start))
    event = dataclasses.replace(design.model.events[hidden], baseline=baseline)
    events = {**design.model.events, hidden: event}
    model = dataclasses.replace(JointModel(**options), events=events, priors={})
    # The user's priors on the first baseline have nothing to apply to.
    kept, gone = model.prior_table(cohort).index, design.hazards[hidden].baseline.names()
    priors = {
        key: prior
        for key, prior in options["priors"].items()
        if key in kept and not (key[0] == hidden and key[1].startswith(tuple(gone)))
    }
    return dataclasses.replace(model, priors=priors)


def _exam_cuts(times: np.ndarray, start: float) -> list[float]:
    """Times at which exams are common, not too close together, and short of the last."""
    if not len(times):
        return []
    cuts, last = [start], np.quantile(times, 0.99)
    for time in np.quantile(times, np.linspace(0.02, 0.98, 49), method="inverted_cdf"):
        if min(time - cuts[-1], last - time) > (last - start) / _MOST_PIECES:
            cuts.append(float(time))
    return cuts[1:]


def _verdict(term: str, table: pd.DataFrame) -> str:
    prior, posterior = table.loc[PRIOR], table.loc[POSTERIOR]
    ratio, shift = posterior["sd_ratio"], (posterior["mean"] - prior["mean"]) / prior["sd"]
    taught = ratio < LITTLE or abs(shift) > 0.5
    facts = (
        f"its SD is {ratio:.0%} of the prior's, and its mean went from {prior['mean']:.2f} to "
        f"{posterior['mean']:.2f}."
    )
    if not taught:
        words = [f"The data taught little about the {term}: {facts} Results rest on the prior."]
    else:
        words = [
            f"The fit taught {'much' if ratio < MUCH else 'something'} about the {term}: {facts}"
        ]
        if FLEXIBLE not in table.index:
            words.append("The baseline assumption alone can do that: pass the cohort to find out.")
        else:
            again = table.loc[FLEXIBLE]
            words.append(
                f"With a flexible baseline the SD is {again['sd_ratio']:.0%} of the prior's and "
                f"the mean is {again['mean']:.2f}, so"
            )
            # A posterior that is narrow in another place does not confirm the first.
            moved = abs(again["mean"] - posterior["mean"]) / again["sd"]
            lost = again["sd_ratio"] >= LITTLE and (ratio < LITTLE or moved > 0.5)
            words.append(
                "it was determined by the baseline assumption."
                if lost or moved > 1
                else "it does not hang on the baseline. It may still hang on proportional hazards."
            )
    for tail, side in {"low_tail": "lowest", "high_tail": "highest"}.items():
        if posterior[tail] > CROWDED:
            words.append(
                f"{posterior[tail]:.0%} of the posterior lies in the prior's {side} tenth: the "
                "prior may exclude the truth, or the model may be wrong."
            )
    return " ".join(words)
