"""Random effects given what is known of subjects as they enter."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from mcicjm.data import CENSORED, Cohort
from mcicjm.design import Design, make_arrays
from mcicjm.design.arrays import selecting_entrants
from mcicjm.simulation.readings import Draw

# How much of the current point each proposal keeps: long steps, and short ones for rare survivors.
_KEPT = (0.0, 0.7, 0.95) * 50


class Survivors:
    """Redraws random effects given survival to entry, and any covariates that they predict.

    The cohort's covariates must be complete. Each subject gets a Metropolis chain, whose proposals
    leave the normal distribution as it is. So only what is known decides on their acceptance.
    """

    def __init__(self, design: Design, cohort: Cohort) -> None:
        self._log_weight = None
        late = selecting_entrants(design, cohort)
        predicted = [o for o in design.covariates.values() if o.predictors[0].loadings]
        if not (late or predicted):
            return

        from mcicjm.likelihood import Evaluator

        evaluator = Evaluator(make_arrays(design, cohort.with_outcome(cohort.entry_time, CENSORED)))
        density = evaluator.density
        covariates = [part for part in density.readings if part.rows.outcome in predicted]
        terms = [*density.entry_survival(), *(part.log_density for part in covariates)]
        self._log_weight = evaluator.function(terms)

    def __call__(self, drawn: Draw) -> Draw:
        if self._log_weight is None:
            return drawn
        root, rng = drawn.design.covariance_factor(drawn.parameters), drawn.rng
        effects, current = drawn.effects, sum(self._log_weight(drawn.parameters, drawn.effects))
        for kept in _KEPT:
            fresh = root @ rng.standard_normal(effects.shape)
            proposed = kept * effects + math.sqrt(1 - kept**2) * fresh
            found = sum(self._log_weight(drawn.parameters, proposed))
            accepted = found + rng.standard_exponential(effects.shape[1]) > current
            effects, current = (
                np.where(accepted, proposed, effects),
                np.where(accepted, found, current),
            )
        return dataclasses.replace(drawn, effects=effects)
