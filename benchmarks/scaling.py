"""How a fit's cost and memory grow with the number of subjects, on shortened runs.

Run as a script with a size and a seed, it is the process that is measured.
"""

import json
import resource
import sys
import time
import warnings

from fits import timed

SIZES = {500: 100, 5000: 30, 50000: 3}  # subjects: draws of tuning, and as many kept


def one_size(n, seed):
    import cases

    import mcicjm as jm
    from mcicjm.inference import fitting

    cohort, sample = jm.datasets.simulate_surveillance(n, random_seed=seed).cohort, fitting.run_nuts
    row = {"subjects": n}

    def measuring(density, start, *rest):
        point, repeats, begun = start(0), 10**6 // n, time.process_time()
        for _ in range(repeats):
            density(point)
        row["ms per gradient"] = 1000 * (time.process_time() - begun) / repeats
        return sample(density, start, *rest)

    fitting.run_nuts = measuring
    options = {"draws": SIZES[n], "tune": SIZES[n], "chains": 2, "target_accept": 0.9}
    with warnings.catch_warnings(action="ignore", category=jm.ConvergenceWarning):
        fit = cases.surveillance_model().fit(cohort, random_seed=seed, progress=False, **options)
    row["pre-fit s"] = json.loads(fit.sample_stats.attrs["seconds"])["prefit"]
    row["steps"] = float(fit.sample_stats.n_steps.mean())
    print(
        json.dumps(
            row | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}
        )
    )


def run(seeds, only=None):
    for n in only or SIZES:
        yield json.loads(timed([sys.executable, __file__, n, seeds[0]])[0])


if __name__ == "__main__":
    one_size(int(sys.argv[1]), int(sys.argv[2]))
