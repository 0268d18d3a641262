"""``validate`` against the truth of simulated external cohorts.

``PYTHONPATH=tests python tests/slow/test_validation.py 70`` prints the figures in the manual.
"""

import dataclasses
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from external_cohorts import SCENARIOS, replicate, summarise

pytestmark = pytest.mark.slow
COHORTS = 30


def study(name, cohorts):
    number = list(SCENARIOS).index(name)
    tables = [replicate(SCENARIOS[name], [number, seed]) for seed in range(cohorts)]
    return summarise(pd.concat(tables, ignore_index=True))


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_measures_are_unbiased_and_their_intervals_cover(name):
    table = study(name, COHORTS)
    auc, ratio = (table.xs(measure, level="measure") for measure in ("auc", "observed_expected"))
    assert (abs(auc["error"]) < 0.02).all()
    assert (abs(ratio["error"]) < 0.05 * ratio["true"]).all()
    assert table["covered"].mean() >= 0.9


def test_triggered_exams_need_the_later_readings():
    scenario = dataclasses.replace(SCENARIOS["hidden, triggered exams"], link=1.2)

    def error():
        ratio = replicate(scenario, 0, n=10000).set_index("measure").loc["observed_expected"]
        return ratio["estimate"] / ratio["true"] - 1

    def no_paths(design, cohort, *more):
        return np.zeros((len(cohort), 1, 0, 1))

    assert abs(error()) < 0.03
    with mock.patch("mcicjm.evaluation.scores.marker_paths.marker_paths", no_paths):
        assert abs(error()) > 0.05


if __name__ == "__main__":
    print(
        pd.concat({name: study(name, int(sys.argv[1])) for name in SCENARIOS}).round(3).to_string()
    )
