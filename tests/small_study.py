"""The smallest simulation study: one exponential event. Run as a script, it dies halfway."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import mcicjm as jm

MODELS = {
    "right": jm.JointModel(events={"death": jm.Event("x", jm.Exponential())}),
    "shrunk": jm.JointModel(
        events={"death": jm.Event("x", jm.Exponential())},
        priors={("death", "x"): jm.Prior("Normal", mu=0, sigma=0.05)},
    ),
}
TRUTH = MODELS["right"].at(
    {("death", "x"): 0.7, ("death", "log_rate"): -1.0},
    jm.Cohort(pd.DataFrame({"id": [1, 2], "time": 3.0, "x": [0.0, 1.0]})),
)


def simulate(random_seed):
    x = random_seed.normal(size=80)
    time = random_seed.exponential(np.exp(1 - 0.7 * x))
    subjects = {"id": range(80), "x": x, "time": np.minimum(time, 3), "status": time < 3}
    return jm.Cohort(pd.DataFrame(subjects))


def run(replicates=3, simulate=simulate, truth=TRUTH, models=MODELS, **options):
    defaults = {"draws": 300, "chains": 2, "workers": 1, "progress": False}
    return jm.simulation_study(simulate, truth, models, replicates, **defaults | options)


if __name__ == "__main__":
    folder = Path(sys.argv[1])

    def until_halfway(random_seed):
        if len(list(folder.glob("fit-*"))) == 3:
            os._exit(9)  # with no chance to tidy up, as under SIGKILL
        return simulate(random_seed)

    run(simulate=until_halfway, folder=folder)
