"""Deaths from a register give their true risk, however the clinic loses its subjects."""

import numpy as np
import pandas as pd
import pytest
import registers

import mcicjm as jm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")]
COHORTS, SUBJECTS = 20, 600
TRUTH = pd.Series(
    {"risk of death": -np.expm1(-0.04 * 9.9), "risk of treatment": -np.expm1(-0.1 * 9.9)}
    | {"x on death": 0.0, "x on treatment": 0.0}
)


def estimates(seed, subjects):
    cohort = registers.cohort(registers.tables(subjects, seed))
    model = jm.JointModel(events={name: jm.Event("x") for name in registers.EVENTS})
    fit = model.fit(cohort, chains=1, draws=500, tune=150, random_seed=seed, progress=False)
    new = jm.Cohort(pd.DataFrame({"id": [1], "x": 1.0}), unit="years")
    risks = jm.predict_risk(fit, new, landmark=0, times=9.9, kind="net", draws=None)
    risks = risks.rename(columns={"risk": "mean"}).set_index("risk of " + risks["event"])
    effects = jm.summary(fit).xs("x", level=1).rename(index="x on {}".format)
    return pd.concat([risks, effects])[["mean", "lower", "upper"]].loc[TRUTH.index]


def study(seeds, subjects):
    found = pd.concat({seed: estimates(seed, subjects) for seed in seeds}).swaplevel()
    truth = TRUTH[found.index.get_level_values(0)].to_numpy()
    found["covers"] = (found["lower"] < truth) & (truth < found["upper"])
    columns = {"mean": ("mean", "mean"), "mcse": ("mean", "sem"), "coverage": ("covers", "mean")}
    return found.groupby(level=0).agg(**columns).assign(truth=TRUTH)


def test_coverage():
    found = study(range(COHORTS), SUBJECTS)
    print(found.round(3))
    assert (found["coverage"] >= 0.85).all()
    assert ((found["mean"] - found["truth"]).abs() < 3 * found["mcse"]).all()
