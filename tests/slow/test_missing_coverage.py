"""Modelled gaps keep intervals honest where dropping incomplete subjects does not."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mcicjm as jm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")]
SUBJECTS, FOR_COMPLETE_CASES = 300, 30
TRUTH = {("y", "x"): 1.0, ("death", "x"): 0.7, ("death", "value(y)"): 0.5}
OTHERS = {("y", "Intercept"): 0.0, ("y", "time"): 0.2, ("y", "sigma"): 0.4}
OTHERS |= {("random", "sd[y:Intercept]"): 0.7, ("death", "log_rate"): -2.5}
MODEL = jm.JointModel(
    {"y": jm.Marker("y ~ time + x")},
    {"death": jm.Event("x + value(y)", jm.Exponential())},
    missing="model",
)


def replicate(binary, seed):
    """A cohort that lacks 30% of x, mostly where the first reading is high or death came."""
    rng = np.random.default_rng(seed)
    x = rng.binomial(1, 0.5, SUBJECTS) if binary else rng.normal(size=SUBJECTS)
    subjects = pd.DataFrame({"id": range(SUBJECTS), "x": x})
    truth = MODEL.at(TRUTH | OTHERS, jm.Cohort(subjects.assign(time=5.0)))
    cohort = jm.simulate(truth, subjects, visits=range(5), censoring=5, random_seed=rng).cohort
    first = cohort.measurements.groupby("id").y.first().to_numpy()
    score = 2.5 * stats.zscore(first) + 1.5 * (cohort.status == "death")
    score += special.logit(rng.random(SUBJECTS))
    gaps = score > np.quantile(score, 0.7)
    cohort = cohort.with_column("subjects", "x", np.where(gaps, np.nan, x))
    return {"modelled": cohort, "complete cases": cohort.take(np.flatnonzero(~gaps))}


@pytest.mark.parametrize(
    ("binary", "replicates"), [(False, 30), (True, 100)], ids=["continuous", "binary"]
)
def test_coverage(binary, replicates):
    rows, truth = [], pd.Series(TRUTH)
    for seed in range(replicates):
        for analysis, cohort in replicate(binary, seed).items():
            if analysis == "complete cases" and seed >= FOR_COMPLETE_CASES:
                continue
            fit = MODEL.fit(cohort, chains=1, draws=600, tune=120, random_seed=seed, progress=False)
            table = jm.summary(fit).loc[truth.index]
            covers = (table.lower < truth) & (truth < table.upper)
            rows += [
                (analysis, *key, table["mean"][key] - truth[key], covers[key]) for key in TRUTH
            ]
    results = pd.DataFrame(rows, columns=["analysis", "submodel", "term", "error", "covers"])
    found = results.groupby(["analysis", "submodel", "term"]).agg(
        bias=("error", "mean"), mcse=("error", "sem"), coverage=("covers", "mean")
    )
    print(found.round(3))
    modelled, complete = found.loc["modelled"], found.loc["complete cases", "y", "x"]
    assert modelled.coverage.min() >= stats.binom.ppf(0.005, replicates, 0.95) / replicates
    assert (modelled.bias.abs() < 3 * modelled.mcse).all()
    assert complete.bias < -4 * complete.mcse
    assert complete.coverage < 0.6
