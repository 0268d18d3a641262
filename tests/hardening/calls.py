"""One call of every public function that takes a cohort, and its result as plain numbers."""

import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import xarray as xr
from hardening import study
from matplotlib.figure import Figure

import mcicjm as jm
from mcicjm import plots
from mcicjm.fits import parameter_draws
from mcicjm.fits.totals import cohort_totals

FEW = {"draws": 2, "samples": 16}
ALONE = {"workers": 1}


def ax():
    return Figure().subplots()


# These describe the tables, and know no model.
DESCRIBING = {
    "audit": lambda c: jm.audit(c.cohort),
    "derive_endpoint": lambda c: jm.derive_endpoint(c.cohort, study.RULE, "rise"),
    "endpoint_table": lambda c: jm.endpoint_table(c.cohort, study.RULE),
    "observed_incidence": lambda c: jm.observed_incidence(c.cohort),
    "plots.exams": lambda c: plots.exams(c.cohort, ax=ax()),
    "plots.observed_incidence": lambda c: plots.observed_incidence(c.cohort, ax=ax()),
    "plots.trajectories": lambda c: plots.trajectories(c.cohort, "psa", by="sex", ax=ax()),
}
# These learn a model from the cohort. Each is stopped where it would compile or sample.
FITTING = {
    "JointModel.build": lambda c: c.model.build(c.cohort),
    "JointModel.fit": lambda c: c.model.fit(c.cohort),
    "JointModel.prior_table": lambda c: c.model.prior_table(c.cohort),
    "JointModel.sample_prior": lambda c: c.model.sample_prior(c.cohort),
    "cross_validate": lambda c: jm.cross_validate(c.model, c.cohort, 6, **ALONE),
    "simulation_study": lambda c: jm.simulation_study(
        _simulator(c), c.fit.isel(draw=[0]), {"only": c.model}, 1, **ALONE
    ),
    "sweep_sensitivity": lambda c: jm.sweep_sensitivity(c.model, c.cohort, [0.7], **ALONE),
}
# These hold the whole of each record against a fit.
SCORING = {
    "accuracy": lambda c: jm.accuracy(c.fit.isel(draw=[0]), c.cohort, c.year, [2 * c.year]),
    "check_hazards": lambda c: jm.check_hazards(c.fit, c.cohort).tests,
    "check_sensitivity": lambda c: jm.check_sensitivity(c.fit, c.cohort),
    "compare": lambda c: jm.compare({"only": c.fit}, c.cohort, samples=4),
    "event_residuals": lambda c: jm.event_residuals(c.fit, c.cohort, draws=2),
    "fitted_trajectories": lambda c: jm.fitted_trajectories(c.fit, c.cohort, draws=2),
    "held_out_score": lambda c: jm.held_out_score(c.fit, c.cohort, **FEW),
    "information_criteria": lambda c: jm.information_criteria(c.fit, c.cohort, samples=4),
    "loo": lambda c: jm.loo(c.fit, c.cohort, samples=4),
    "marker_residuals": lambda c: jm.marker_residuals(c.fit, c.cohort, draws=2),
    "predictive_check": lambda c: jm.predictive_check(c.fit, c.cohort, draws=20),
    "recalibrate": lambda c: jm.recalibrate(c.fit, c.cohort, draws=2, random_seed=0),
    "refit_loo": lambda c: jm.refit_loo(c.loo, c.model, c.cohort, ids=_first(c), **ALONE),
    "score_exams": lambda c: jm.score_exams(c.fit, c.cohort, **FEW),
    "score_risks": lambda c: jm.score_risks(c.fit, c.cohort, c.year, [2 * c.year], **FEW),
    "validate": lambda c: jm.validate(c.fit, c.cohort, c.year, [2 * c.year], **FEW),
    "with_log_likelihood": lambda c: jm.with_log_likelihood(c.fit, c.cohort, **FEW),
    "plots.event_residuals": lambda c: plots.event_residuals(
        _few(c), c.cohort, "age", event="treatment", ax=ax()
    ),
    "plots.fitted_trajectories": lambda c: plots.fitted_trajectories(_few(c), c.one(), ax=ax()),
    "plots.marker_residuals": lambda c: plots.marker_residuals(_few(c), c.cohort, ax=ax()),
}
# These read each record up to a landmark.
PREDICTING = {
    "exam_frontier": lambda c: jm.exam_frontier(
        c.fit, c.cohort, 2 * c.year, threshold=[0.1, 0.3], **_plan(c), **FEW
    ),
    "plan_exams": lambda c: jm.plan_exams(
        c.fit, c.cohort, 2 * c.year, threshold=0.1, **_plan(c), **FEW
    ),
    "predict_crossing": lambda c: jm.predict_crossing(*_ahead(c), rule=study.RULE, **FEW),
    "predict_marker": lambda c: jm.predict_marker(*_ahead(c), **FEW),
    "predict_risk": lambda c: jm.predict_risk(*_ahead(c), **FEW),
    "undetected_risk": lambda c: jm.undetected_risk(c.fit, c.cohort, 2 * c.year, **FEW),
    "plots.patient": lambda c: plots.patient(c.fit, c.one(), 2 * c.year, draws=2, ax=ax()),
}
# These read only the baseline covariates.
STARTING = {
    "cumulative_incidence": lambda c: jm.cumulative_incidence(
        c.fit, times=[2 * c.year], over=c.cohort, **FEW
    ),
    "simulate": lambda c: jm.simulate(c.fit, c.cohort, visits=[0, 1], exams=[2], random_seed=0),
}
CHOOSING = {"JointModel.at": lambda c: c.model.at(study.values(), c.cohort)}
CALLS = DESCRIBING | FITTING | CHOOSING | SCORING | PREDICTING | STARTING


def _few(case):
    return case.fit.isel(draw=[0, 1])


def _first(case):
    return case.cohort.ids[:1] if isinstance(case.cohort, jm.Cohort) else None


def _simulator(case):
    """A study wants cohorts that differ, which a column that no model uses is enough for."""
    if not isinstance(cohort := case.cohort, jm.Cohort):
        return lambda random_seed: cohort
    return lambda random_seed: cohort.with_column(
        "subjects", "lot", random_seed.random(len(cohort))
    )


def _ahead(case):
    return case.fit, case.cohort, 2 * case.year, [3 * case.year, 4 * case.year]


def _plan(case):
    return {"until": 5 * case.year, "every": case.year}


class WouldSample(Exception):
    """Carries what the sampler was about to be given."""


def _stop(arrays, plan, *args, **options):
    totals = cohort_totals(arrays.design, arrays.table.cohort)
    raise WouldSample([list(totals.values()), pd.DataFrame(plan.rows())])


@contextmanager
def no_sampling():
    with (
        mock.patch("mcicjm.inference.fitting.fit", _stop),
        mock.patch("mcicjm.inference.fitting.build", _stop),
        mock.patch("mcicjm.inference.prior_fit.sample_prior", _stop),
        warnings.catch_warnings(),
    ):
        # Made-up draws and a dozen subjects give cause for these.
        warnings.simplefilter("ignore", jm.ConvergenceWarning)
        warnings.filterwarnings("ignore", "The new level", jm.DataWarning)
        yield


def call(name, case):
    with no_sampling():
        try:
            return CALLS[name](case)
        except WouldSample as stopped:
            return stopped.args[0]


def contents(result):
    """Every number and label in a result, but for the ids, as one list."""
    match result:
        case pd.DataFrame():
            kept = result.drop(columns=["id", "date", "dates", "record"], errors="ignore")
            return contents(kept.to_numpy(object))
        case jm.Cohort():
            arrays = "exit_time", "status", "visit_time", "exam_time", "exam_positive"
            return contents([*(getattr(result, x) for x in arrays), result.readings("psa").upper])
        case xr.DataTree() if "log_likelihood" in result.children:
            return contents(result["log_likelihood"]["outcomes"].to_numpy())
        case xr.DataTree():
            return [*contents(parameter_draws(result)), *contents(jm.mean_trajectory(result))]
        case list() | tuple() | np.ndarray():
            return [cell for part in result for cell in contents(part)]
        case _ if hasattr(result, "elpd_i"):
            return contents(result.elpd_i.to_numpy())
        case _ if hasattr(result, "child_axes"):
            lines = [line.get_xydata() for line in result.lines]
            points = [np.asarray(drawn.get_offsets()) for drawn in result.collections]
            shapes = [path.vertices for drawn in result.collections for path in drawn.get_paths()]
            return contents([lines, points, shapes, result.child_axes])
        case str():
            # Where there is no model to name the events, they keep the tables' own case.
            return [result.lower()]
    assert result is None or np.isscalar(result), f"cannot compare a {type(result)}"
    return [result]


def assert_same(result, expected, tolerance=1e-9):
    found, wanted = contents(result), contents(expected)
    assert len(found) == len(wanted)
    is_text = np.array([isinstance(cell, str) or cell is None for cell in wanted], bool)
    found, wanted = np.array(found, object), np.array(wanted, object)
    assert found[is_text].tolist() == wanted[is_text].tolist()
    numbers = [cells[~is_text].astype(float) for cells in (found, wanted)]
    np.testing.assert_allclose(*numbers, rtol=tolerance, atol=tolerance)
