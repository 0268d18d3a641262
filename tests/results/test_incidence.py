import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mcicjm as jm


def test_agrees_with_r_under_delayed_entry():
    """R's survival 3.5-3: survfit(Surv(entry, exit, status) ~ 1, id = id) on these data."""
    subjects = jm.datasets.load_pbc().subjects
    subjects["time"] = (subjects["time"] * 365.25).round()
    subjects["entry"] = np.where(subjects["id"] % 3 == 0, subjects["time"] // 2, 0)
    cohort = jm.Cohort(subjects, entry_time="entry")
    table = jm.observed_incidence(cohort, [41, 400, 1191, 2400, 4191]).set_index("event")
    death = [0.004784688995215, 0.111449446298556, 0.273586503884357, 0.408796681951724]
    transplant = [0, 0, 0.03236350428355, 0.08983352258636, 0.10627712753180]
    assert_allclose(table.loc["death", "risk"], [*death, 0.602352016225155], rtol=1e-11)
    assert_allclose(table.loc["transplant", "risk"], transplant, rtol=1e-11)
    assert table.loc["death", "at_risk"].tolist() == [209, 195, 190, 142, 31]


def test_events_at_time_zero_count_and_nothing_is_known_past_the_end():
    subjects = pd.DataFrame(
        {"id": range(4), "time": [0, 1, 1, 2], "status": ["a", "b", "censored", "a"]}
    )
    table = jm.observed_incidence(jm.Cohort(subjects), [0, 1, 2, 3])
    assert_allclose(table["risk"], [0.25, 0.25, 0.75, np.nan, 0, 0.25, 0.25, np.nan])
    assert table["at_risk"][:4].tolist() == [4, 3, 1, 0]


def test_needs_events():
    with pytest.raises(jm.DataError, match="no events"):
        jm.observed_incidence(jm.Cohort(pd.DataFrame({"id": [1], "time": [1.0]})))
