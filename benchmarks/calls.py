"""CPU seconds of each public call on small and large cohorts, and of prediction beside JMbayes2.

Run as a script with a saved fit and a number of subjects, it is a process that only predicts.
"""

import json
import logging
import resource
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import cases
import fits
import matplotlib.pyplot as plt
import numpy as np

import mcicjm as jm

SIZES = (100, 1000)


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def calls(model, fit, cohort, path):
    tables = cohort.subjects, cohort.measurements, cohort.exams
    rule = jm.Threshold("log2_psa", 4.0, dating="first")
    design = {"visits": np.arange(0, 10, 0.25), "exams": [1, 2, 4, 6, 8], "censoring": 8}
    merged = cohort.subjects.rename(columns={"time": "end"}).merge(cohort.measurements)
    results = cohort.measurements.melt(["id", "time"])
    # The fit's own subjects would spare these calls the estimation of the markers.
    other = jm.datasets.simulate_surveillance(len(cohort), random_seed=0).cohort
    return {
        "Cohort": lambda: jm.Cohort(*tables),
        "from_table": lambda: jm.Cohort.from_table(merged, exit_time="end"),
        "long": lambda: jm.Cohort(tables[0], results, long=("variable", "value")),
        "describe": lambda: cohort.describe(by="status"),
        "audit": lambda: jm.audit(cohort),
        "derive_endpoint": lambda: jm.derive_endpoint(cohort, rule, "rise"),
        "prior_table (all checks of fit)": lambda: model.prior_table(cohort),
        "summary": lambda: jm.summary(fit),
        "hazard_ratios": lambda: jm.hazard_ratios(fit),
        "random_effects": lambda: jm.random_effects(fit),
        "baseline_hazard": lambda: jm.baseline_hazard(fit),
        "mean_trajectory": lambda: jm.mean_trajectory(fit),
        "fitted_trajectories": lambda: jm.fitted_trajectories(fit, cohort, "visits"),
        "observed_incidence": lambda: jm.observed_incidence(cohort),
        "save and load": lambda: (jm.save(fit, path), jm.load(path)),
        "simulate": lambda: jm.simulate(fit, cohort, **design, random_seed=1),
        "predict_risk": lambda: jm.predict_risk(fit, cohort, 3, [5, 7]),
        "undetected_risk": lambda: jm.undetected_risk(fit, cohort, 3),
        "predict_marker": lambda: jm.predict_marker(fit, cohort, 3, [5, 7]),
        "predict_crossing": lambda: jm.predict_crossing(fit, cohort, 3, [4, 5, 6], rule=rule),
        "cumulative_incidence": lambda: jm.cumulative_incidence(fit, times=[2, 5], over=cohort),
        "plan_exams": lambda: jm.plan_exams(fit, cohort, 3, threshold=0.1, until=8, every=1),
        "exam_frontier (one subject)": lambda: jm.exam_frontier(fit, cohort.take([0]), 0, until=8),
        "loo (200 draws)": lambda: jm.loo(fit, cohort, draws=200),
        "accuracy": lambda: jm.accuracy(fit, cohort, 3, 6),
        "validate": lambda: jm.validate(fit, other, 1, horizons=3),
        "check_hazards": lambda: jm.check_hazards(fit, other),
        "recalibrate": lambda: jm.recalibrate(fit, other, random_seed=1),
        "information_criteria (200 draws)": lambda: jm.information_criteria(fit, cohort, draws=200),
        "score_exams, calibration": lambda: jm.calibration(jm.score_exams(fit, cohort)),
        "predictive_check": lambda: jm.predictive_check(fit, cohort),
        "marker_residuals": lambda: jm.marker_residuals(fit, cohort),
        "event_residuals": lambda: jm.event_residuals(fit, cohort),
        "plots of the cohort": lambda: (
            jm.plots.exams(cohort),
            jm.plots.observed_incidence(cohort),
        ),
        "plots of the fit": lambda: (jm.plots.forest(fit), jm.plots.baseline_hazard(fit)),
    }


def predict_only(path, n):
    fit, cohort = jm.load(path), cases.pbc()
    at_risk = np.flatnonzero(cohort.exit_time > 5)
    cohort = cohort.take(np.resize(at_risk, n))
    first, *later = (
        seconds(lambda: jm.predict_risk(fit, cohort, 5, 8)) for _ in range(2 + 4 * (n < 500))
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps({"first call": first, "seconds": np.median(later), "peak GB": peak}))


def run(seeds, only=None):
    logging.getLogger("mcicjm").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", jm.ConvergenceWarning)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit.nc"
        if not only or "pbc" in only:
            model, cohort = cases.comparison("pbc_one_marker")
            jm.save(model.fit(cohort, random_seed=seeds[0]), path)
            for n in (202, 1000, 10000):
                output, _ = fits.timed([sys.executable, __file__, path, n])
                yield {"call": "predict_risk on pbc", "subjects": n} | json.loads(output)
            if fits.has_peer():
                taken = float(fits.peer("pbc_prediction", seeds[0])[1])
                yield {"call": "JMbayes2's predict on pbc", "subjects": 202, "seconds": taken}
        for n in SIZES * (only != ["pbc"]):
            model = cases.surveillance_model()
            cohort = jm.datasets.simulate_surveillance(n, random_seed=seeds[0]).cohort
            fit = model.fit(cohort, chains=2, draws=100, tune=100, random_seed=seeds[0])
            for name, call in calls(model, fit, cohort, path).items():
                if not only or name in only:
                    yield {"call": name, "subjects": n, "seconds": seconds(call)}
                    plt.close("all")
        if not only:
            yield from many_fits(seeds[0])


def many_fits(seed):
    """Two short fits each, in this process, so that what is added to them shows."""
    model, options = (
        cases.surveillance_model(),
        {"chains": 2, "draws": 100, "tune": 100, "workers": 1},
    )
    simulate = partial(jm.datasets.simulate_surveillance, 100, 0.75)
    cohort, truth = simulate(random_seed=seed).cohort, jm.datasets.surveillance_truth()
    for name, call in {
        "sweep_sensitivity": partial(jm.sweep_sensitivity, model, cohort, [0.6, 0.9]),
        "cross_validate": partial(jm.cross_validate, model, cohort, folds=2),
        "simulation_study": partial(jm.simulation_study, simulate, truth, {"true": model}, 2),
    }.items():
        taken = seconds(partial(call, random_seed=seed, **options))
        yield {"call": f"{name} (two short fits)", "subjects": 100, "seconds": taken}


if __name__ == "__main__":
    predict_only(sys.argv[1], int(sys.argv[2]))
