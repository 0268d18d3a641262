import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def subjects():
    return pd.DataFrame(
        {
            "id": [1, 2, 3, 10],
            "time": [4.0, 2.0, 5.0, 1.0],
            "status": ["censored", "death", "progression", "censored"],
            "age": [60.0, 70.0, 55.0, 65.0],
            "centre": ["b", "a", "b", "a"],
        }
    )


@pytest.fixture
def measurements():
    return pd.DataFrame(
        {
            "id": [1, 1, 1, 1, 2, 2, 3],
            "time": [-0.5, 1.0, 1.0, 3.0, 0.0, 2.0, 4.0],
            "psa": [1.0, 2.0, 2.5, np.nan, 4.0, 5.0, 6.0],
        }
    )


@pytest.fixture
def exams():
    return pd.DataFrame(
        {
            "id": [1, 1, 1, 1, 3, 3],
            "time": [1.0, 2.0, 2.0, 3.5, 1.0, 5.0],
            "positive": [False, False, True, False, False, True],
        }
    )


@pytest.fixture
def tables(subjects, measurements, exams):
    return subjects, measurements, exams


@pytest.fixture
def assert_same():
    def check(one, other):
        for table in ("subjects", "measurements", "exams"):
            pd.testing.assert_frame_equal(
                getattr(one, table), getattr(other, table), check_like=True
            )

    return check
