"""Whole processes at default settings: effective draws per CPU second, beside JMbayes2.

Run as a script with a case and a seed, it is the process that is timed.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = ["pbc_one_marker", "pbc_three_markers", "surveillance500"]


def one_fit(case, seed):
    start = time.perf_counter()
    import cases

    import mcicjm.inference

    imported = time.perf_counter() - start
    model, cohort = cases.comparison(case)
    fit = model.fit(cohort, random_seed=seed, progress=False)
    table, statistics = mcicjm.summary(fit), fit.sample_stats
    row = {"import": imported, **json.loads(statistics.attrs["seconds"])}
    row |= {"steps": float(statistics.n_steps.mean()), "R-hat": table.r_hat.max()}
    print(json.dumps(row | {"ESS": table.ess_bulk.min()}))


def timed(command, **environment):
    """A process's output and its CPU seconds."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([str(word) for word in command], env=environment, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return output, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def ours(case, seed, **environment):
    output, seconds = timed([sys.executable, __file__, case, seed], **environment)
    return json.loads(output) | {"CPU s": seconds}


def has_peer():
    probe = ["Rscript", "-e", 'quit(status = !nzchar(system.file(package = "JMbayes2")))']
    return bool(shutil.which("Rscript")) and subprocess.run(probe, check=False).returncode == 0


def peer(case, seed):
    import cases
    import pandas as pd

    from mcicjm.fits.diagnostics import mixing

    _, cohort = cases.comparison(case)
    with tempfile.TemporaryDirectory() as folder:
        cohort.subjects.to_csv(f"{folder}/subjects.csv", index=False)
        cohort.measurements.to_csv(f"{folder}/measurements.csv", index=False)
        script = Path(__file__).with_name("jmbayes2.R")
        output, seconds = timed(["Rscript", script, case, folder, seed])
        draws = pd.read_csv(f"{folder}/peer_draws.csv", index_col="chain")
    found = mixing(draws.to_numpy().reshape(draws.index.nunique(), -1, draws.shape[1]), tail=False)
    return {"R-hat": found["r_hat"].max(), "ESS": found["ess_bulk"].min(), "CPU s": seconds}, output


def run(seeds, only=None):
    import pandas as pd

    def median(rows):
        table = pd.DataFrame(rows)
        return table.assign(**{"ESS per CPU s": table.ESS / table["CPU s"]}).median().to_dict()

    for case in only or CASES:
        with tempfile.TemporaryDirectory() as cache:
            flags = {"PYTENSOR_FLAGS": f"base_compiledir={cache}"}
            yield {"case": case, "program": "mcicjm, first run"} | median([ours(case, 0, **flags)])
            row = median([ours(case, seed, **flags) for seed in seeds])
        if has_peer():
            theirs = median([peer(case, seed)[0] for seed in seeds])
            yield {"case": case, "program": "JMbayes2"} | theirs
            row["times JMbayes2"] = row["ESS per CPU s"] / theirs["ESS per CPU s"]
        yield {"case": case, "program": "mcicjm"} | row


if __name__ == "__main__":
    one_fit(sys.argv[1], int(sys.argv[2]))
