"""What each modelling feature costs per effective draw, beside the plain model."""

import json
import time
import warnings

import cases

import mcicjm as jm


def run(seeds, only=None):
    plain = None
    for name, (model, cohort) in cases.features().items():
        if only and name not in ("plain", *only):
            continue
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=jm.ConvergenceWarning):
            fit = model.fit(cohort, chains=2, cores=1, random_seed=seeds[0], progress=False)
        statistics, table = fit.sample_stats, jm.summary(fit)
        stages = json.loads(statistics.attrs["seconds"])
        cost = 1000 * (stages["prefit"] + stages["sample"]) / table.ess_bulk.min()
        plain = plain or cost
        yield {
            "feature": name,
            "seconds": time.perf_counter() - start,
            "steps": float(statistics.n_steps.mean()),
            "target_accept": statistics.attrs["target_accept"],
            "divergences": int(statistics.diverging.sum()),
            "smallest ESS": table.ess_bulk.min(),
            "of": ": ".join(table.ess_bulk.idxmin()),
            "ms per effective draw": cost,
            "times plain": cost / plain,
        }
