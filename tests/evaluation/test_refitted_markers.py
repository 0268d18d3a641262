"""The markers' parameters on a new cohort are those of a mixed model fitted there."""

import numpy as np
import pandas as pd
import pytest
from evaluation import local_studies as study
from external_cohorts import LANDMARK, SCENARIOS, TIME
from scipy import optimize

import mcicjm as jm
from mcicjm.evaluation.local.markers import refit_markers
from mcicjm.fits import design_of, parameter_draws


def mixed_model(cohort):
    """Intercept, slope, sigma, two SDs and their correlation, from the readings' normal density."""
    counts, y = np.bincount(cohort.visit_subject), cohort.measurements["y"].to_numpy()

    def deviance(p):
        covariance = np.outer(p[3:5], p[3:5]) * [[1, p[5]], [p[5], 1]]
        total = 0
        for count in np.unique(counts):
            z = np.c_[np.ones(count), np.arange(count)]
            left = y[counts[cohort.visit_subject] == count].reshape(-1, count) - z @ p[:2]
            spread = z @ covariance @ z.T + p[2] ** 2 * np.eye(count)
            total += (left @ np.linalg.inv(spread) * left).sum()
            total += len(left) * np.linalg.slogdet(spread)[1]
        return total

    bounds = [(None, None)] * 2 + [(0.05, None)] * 3 + [(-0.9, 0.9)]
    return optimize.minimize(deviance, [1, 0.1, 0.4, 0.8, 0.15, 0], bounds=bounds).x


def test_the_estimates_are_those_of_maximum_likelihood():
    cohort = study.cohort(600, 1, shift=2.0)
    changed = {("y", "sigma"): 0.25, ("random", "covariance"): [[0.3, 0.05], [0.05, 0.04]]}
    fit = study.model().at(study.values() | changed, cohort)
    design, start = design_of(fit), parameter_draws(fit)[0, 0]
    found = refit_markers(design, design.conform(cohort), start, 0)
    own = [design.layout.position["y", term] for term in ("Intercept", "time", "sigma")]
    own += [*design.sds, design.n_free]
    assert found[own] == pytest.approx(mixed_model(cohort), abs=0.01)
    assert (np.delete(found, own) == np.delete(start, own)).all()


def test_the_observed_share_does_not_depend_on_the_markers_of_the_fit():
    scenario = SCENARIOS["hidden, another marker"]
    cohort, wrong = scenario.simulate(1500, 0)[0], scenario.fit()
    right = wrong.copy(deep=True)
    right["posterior"]["y_coef"] += [scenario.shift, scenario.drift]
    found = [jm.validate(fit, cohort, LANDMARK, TIME, samples=16) for fit in (wrong, right)]
    assert found[0]["cases"][0] == pytest.approx(found[1]["cases"][0], rel=0.01)


def test_a_centre_is_validated_as_it_would_be_alone():
    scenario, tables = SCENARIOS["hidden, another marker"], []
    centres = [scenario.simulate(300, 1)[0], SCENARIOS["hidden, right model"].simulate(300, 2)[0]]
    for name in ("subjects", "measurements", "exams"):
        first, second = (getattr(cohort, name) for cohort in centres)
        tables.append(pd.concat([first, second.assign(id=second["id"] + 300)]))
    tables[0]["centre"] = np.repeat(["a", "b"], 300)
    fit = scenario.fit()
    together = jm.validate(fit, jm.Cohort(*tables), LANDMARK, TIME, by="centre", samples=16)
    alone = jm.validate(fit, centres[0], LANDMARK, TIME, samples=16)
    found = together.query("centre == 'a'")["estimate"].to_numpy()
    assert found == pytest.approx(alone["estimate"], rel=2e-3)
