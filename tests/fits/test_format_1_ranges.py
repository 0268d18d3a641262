"""A fit of format 1 kept no quantiles, but its priors tell the scale of its data."""

from pathlib import Path

import numpy as np
import pytest

import mcicjm as jm


@pytest.mark.parametrize("n", [1, 100])
def test_a_density_in_percent_is_noticed(n):
    fit = jm.load(Path(__file__).parent / "format1.nc")
    cohort = jm.datasets.simulate_surveillance(100, random_seed=1).cohort.take(range(n))
    jm.predict_risk(fit, cohort, 0, [3])
    percent = cohort.with_column("subjects", "log_psad", cohort.subjects["log_psad"] + np.log(100))
    with pytest.warns(jm.ExtrapolationWarning, match=r"'log_psad' .* times too large"):
        jm.predict_risk(fit, percent, 0, [3])


def test_days_are_refused_although_a_landmark_in_years_would_cut_them_short():
    fit = jm.load(Path(__file__).parent / "format1.nc")
    days = jm.datasets.simulate_surveillance(30, random_seed=1).cohort.in_unit("days")
    with pytest.raises(jm.DataError, match="another unit of time"):
        jm.predict_risk(fit, jm.Cohort(days.subjects, days.measurements, days.exams), 2, [3])
