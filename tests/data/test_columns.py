"""Covariates and markers, which are checked on use."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mcicjm.data import Cohort
from mcicjm.errors import DataError

inf, nan = np.inf, np.nan


def column(values):
    return Cohort(pd.DataFrame({"id": range(len(values)), "x": values})).column("subjects", "x")


def visits(limits=None, **columns):
    measurements = pd.DataFrame(columns).assign(id=1, time=lambda table: range(len(table)))
    return Cohort(pd.DataFrame({"id": [1]}), measurements, limits=limits)


@pytest.mark.parametrize(
    "values",
    [
        ["1", " 0.0 ", " "],
        ["1e0", "0", "nan"],
        [b"1", b"0", None],
        [True, False, None],
        ["TRUE", "FALSE", None],
        [Decimal(1), 0, pd.NA],
        pd.array([1, 0, None], dtype="Int8"),
        pd.array([1, 0, None], dtype="Float32"),
        pd.array([True, False, None], dtype="boolean"),
        pd.array(["1", "0", None], dtype="string"),
        pd.Categorical([1, 0, None]),
        pd.Categorical(["1", "0", None], ordered=True),
        pd.arrays.SparseArray([1, 0, nan]),
    ],
)
def test_numbers_in_any_dtype(values):
    pd.testing.assert_series_equal(column(values), pd.Series([1, 0, nan], name="x"))


def test_arrow_tables(tables):
    pytest.importorskip("pyarrow")
    plain = Cohort(*tables)
    arrow = Cohort(*(table.convert_dtypes(dtype_backend="pyarrow") for table in tables))
    assert_array_equal(arrow.exam_positive, plain.exam_positive)
    assert_array_equal(arrow.readings("psa").lower, plain.readings("psa").lower)
    for name in ("age", "centre"):
        pd.testing.assert_series_equal(arrow.variable(name)[1], plain.variable(name)[1])


@pytest.mark.parametrize(
    ("values", "levels", "codes"),
    [
        (["m ", "f", "", "m"], ["f", "m"], [1, 0, -1, 1]),
        (pd.Categorical(["lo", "hi"], ["none", "lo", "hi"]), ["lo", "hi"], [0, 1]),
        (["<65", ">=65"], ["<65", ">=65"], [0, 1]),
        (["1", "2a", "2b"], ["1", "2a", "2b"], [0, 1, 2]),
        (["3+4", "4+3"], ["3+4", "4+3"], [0, 1]),
        (pd.Categorical(["2", "1"], ["1", "2", "3+"], ordered=True), ["1", "2"], [1, 0]),
        (pd.cut([15, 5], [0, 9, 20]), ["(0, 9]", "(9, 20]"], [1, 0]),
    ],
)
def test_labels(values, levels, codes):
    found = column(values)
    assert found.cat.categories.tolist() == levels
    assert found.cat.codes.tolist() == codes


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2", "n/a"], r"'n/a', in 1 row \(id 2\).*na_values="),
        (["1", "n/a", "?", "?"], "na_values="),
        (pd.Categorical(["1", "2", "3+"]), "ordered=True"),
        (["12 mg", "15 mg"], "Remove units"),
        (["12%", "15%"], "Remove units"),
        (["1,5", "2,25"], 'decimal=","'),
        (["1,200.5", "900"], 'thousands=","'),
        (["<0.05", "<0.1", "3"], "only in a marker"),
        ([1, -inf], "infinite"),
        (["1", "Inf"], "infinite"),
        (["31/01/2020", "01/02/2020"], "pd.to_datetime"),
        (pd.to_datetime(["2020-01-31"]), "holds dates"),
        (["Male", "male", "female"], "only by case.*: 'Male', 'male'"),
        ([[1], [2]], "lists"),
    ],
)
def test_never_a_category_by_accident(values, message):
    with pytest.raises(DataError, match=message):
        column(values)


def test_where_a_variable_lives(subjects, measurements):
    measurements["age"] = [60, 60, nan, 60, 70, 70, 55]
    measurements["arm"] = list("xxxxyyx")
    measurements["dose"] = [1, 1, nan, 1, 2, 2, 3]
    cohort = Cohort(subjects[:3], measurements)
    found = {name: cohort.variable(name) for name in ("age", "arm", "dose", "psa")}
    assert [table for table, _ in found.values()] == ["subjects"] * 2 + ["measurements"] * 2
    assert found["age"][1].tolist() == [60, 70, 55]
    assert found["arm"][1].tolist() == ["x", "y", "x"]
    assert_array_equal(found["dose"][1], measurements["dose"])
    # The fourth subject has no visit, and so no arm.
    assert Cohort(subjects, measurements).variable("arm")[0] == "measurements"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("age", r"differs from subjects\['age'\], in 3 rows \(id 2, 3\)"),
        ("centre", r"differs from subjects\['centre'\], in 2 rows \(id 2\)"),
        ("agee", "Did you mean 'age'"),
        ("alk", r'Q\("alk.phos"\)'),
        ("status", "how follow-up ended"),
        ("time", "when follow-up ended"),
        ("id", "identifies the subjects"),
        ("cores", "a column of exams"),
    ],
)
def test_refused_variables(subjects, measurements, exams, name, message):
    measurements = measurements.assign(age=60, centre="b", **{"alk.phos": 1})
    with pytest.raises(DataError, match=message):
        Cohort(subjects, measurements, exams.assign(cores=12)).variable(name)


def test_limits_as_text():
    cohort = visits(
        y=["2", None, "<0.05", "< 0.05", "≤0.05", "<=.05", ">1e3", "≥ 1000", "[1, 2]", "-1 to 2"]
    )
    readings = cohort.readings("y")
    assert_array_equal(readings.lower, [2, nan, -inf, -inf, -inf, -inf, 1000, 1000, 1, -1])
    assert_array_equal(readings.upper, [2, nan, 0.05, 0.05, 0.05, 0.05, inf, inf, 2, 2])
    assert readings.observed.tolist() == [True, False] + [True] * 8
    assert readings.exact.tolist() == [True] + [False] * 9
    assert cohort.notes == (
        "Censored 8 of 9 readings of 'y': 4 below a limit, 2 above a limit, 2 between limits.",
    )


def test_limits_as_columns():
    cohort = visits(
        {"y": {"lower": "lod", "upper": 9}},
        y=[0, 0.1, 0.1, 0.01, nan, 9, 12],
        lod=np.float32([0.1, 0.1, 0.05, nan, 0.1, 0.1, 0.1]),
    )
    readings = cohort.readings("y")
    assert_array_equal(readings.lower, [-inf, -inf, 0.1, 0.01, nan, 9, 9])
    np.testing.assert_allclose(readings.upper, [0.1, 0.1, 0.1, 0.01, nan, inf, inf])
    assert cohort.notes == ("Censored 4 of 6 readings of 'y': 2 below a limit, 2 above a limit.",)
    assert_array_equal(cohort.until(1).readings("y").lower, [-inf, -inf])
    with pytest.raises(DataError, match="only in a marker"):
        cohort.variable("y")


def test_bounds_as_columns():
    columns = {"y": [5, nan, nan, nan, nan], "a": [0, 1, nan, 3, nan], "b": [1, 2, 2, inf, nan]}
    readings = visits({"y": {"between": ("a", "b")}}, **columns).readings("y")
    assert_array_equal(readings.lower, [5, 1, -inf, 3, nan])
    assert_array_equal(readings.upper, [5, 2, 2, inf, nan])


@pytest.mark.parametrize(
    ("values", "limits", "message"),
    [
        (["1", "low"], None, "not numbers: 'low'"),
        (["1", "<0,05"], None, "decimal="),
        ([1, inf], None, "infinite"),
        (["[2, 1]"], None, "lower bound above"),
        ([1], {"y": {"lower": 2, "upper": 1}}, "not below its upper limit"),
        ([1], {"y": {"lowr": 2}}, "Did you mean 'lower'"),
        ([1], {"y": 0.05}, "a dict for each marker"),
        ([1], {"y": {"between": "ab"}}, "must be a pair"),
        ([1], {"y": {"lower": [1]}}, "holds a list"),
        ([1], {"z": {"lower": 1}}, "no column 'z'"),
    ],
)
def test_refused_readings(values, limits, message):
    with pytest.raises(DataError, match=message):
        visits(limits, y=values).readings("y")
