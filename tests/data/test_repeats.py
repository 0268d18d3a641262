import pandas as pd

import mcicjm as jm


def test_identical_rows_are_kept_and_counted():
    subjects = pd.DataFrame({"id": [1, 2], "time": 3.0, "status": "censored"})
    visits = pd.DataFrame({"id": [1, 1, 1, 2], "time": 1.0, "psa": [4.0, 4.0, 5.0, 4.0]})
    exams = pd.DataFrame({"id": [1, 1, 2], "time": 2.0, "positive": 0, "kind": ["a", "b", "a"]})
    cohort = jm.Cohort(subjects, visits, exams)
    assert len(cohort.measurements) == 4
    (note,) = cohort.notes
    assert note.startswith("Kept 1 row of measurements equal to another")
