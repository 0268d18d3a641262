"""A battery of Student-t records whose readings conflict, against brute-force integration."""

import numpy as np
import pytest
from prediction.cases import with_draws
from prediction.conflicts import HORIZON, SETTINGS, battery

import mcicjm as jm

pytestmark = pytest.mark.slow


def test_risks_and_scores_count_every_mode():
    errors = []
    for setting in SETTINGS:
        records = battery(setting, seed=3)
        fit, cohort = with_draws(setting.fit(), 200, spread=0), setting.cohort(records)
        scores = jm.held_out_score(fit, cohort).elpd_i
        risks = jm.predict_risk(fit, cohort, horizons=HORIZON)["risk"]
        errors += list(np.abs(np.c_[scores, risks] - [setting.exact(own) for own in records]))
    worst, mean = np.max(errors, axis=0), np.mean(errors, axis=0)
    print(f"\n{len(errors)} records. Errors of score and risk: largest {worst}, mean {mean}")
    assert (worst < [0.03, 0.01]).all()
