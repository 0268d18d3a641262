"""Placeholders, wild values, pooled tests, value labels, floors and clocks."""

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm
from mcicjm.data.extremes import placeholders, wild_values


def spoilt(table, column, values, rows=None):
    table = table.astype({column: float})
    table.loc[range(len(values)) if rows is None else rows, column] = values
    return table


@pytest.fixture
def pressure(tables):
    subjects, measurements, exams = tables
    sbp = np.random.default_rng(1).normal(130, 17, len(measurements)).round()
    return subjects, measurements.assign(sbp=sbp), exams


def marker(formula, **options):
    return jm.JointModel({"y": jm.Marker(formula, **options)})


@pytest.mark.parametrize("formula", ["sbp ~ time", "log(sbp) ~ time", "psa ~ time + sbp"])
@pytest.mark.parametrize("values", [[13_682], [1200, 1310], [999] * 100, [9999]])
def test_a_wild_reading_is_refused_with_the_way_to_keep_it(pressure, formula, values):
    subjects, measurements, _ = pressure
    wrong = spoilt(measurements, "sbp", values)
    with pytest.raises(jm.DataError, match=r"'sbp' has .* \(id 1[,)].*genuine=\['sbp'\]"):
        marker(formula).prior_table(jm.Cohort(subjects, wrong))
    assert "placeholder or wild value" in set(jm.audit(jm.Cohort(subjects, wrong))["check"])
    kept = jm.Cohort(subjects, wrong, genuine=["sbp"])
    assert set(marker(formula).prior_table(kept).index) > {("y", "sigma")}
    assert kept.readings("sbp").lower.max() == max(values)


def test_only_the_columns_of_the_model_are_questioned(pressure):
    subjects, measurements, _ = pressure
    wrong = jm.Cohort(spoilt(subjects, "age", [999]), spoilt(measurements, "sbp", [13_682]))
    model = marker("log(psa) ~ time")
    assert model.prior_table(wrong).equals(model.prior_table(jm.Cohort(subjects, measurements)))


def test_student_t_expects_outliers_but_no_placeholders(pressure):
    subjects, measurements, _ = pressure
    model = marker("sbp ~ time", family=jm.StudentT(df=3))
    assert len(model.prior_table(jm.Cohort(subjects, spoilt(measurements, "sbp", [13_682])))) == 4
    with pytest.raises(jm.DataError, match="placeholder"):
        model.prior_table(jm.Cohort(subjects, spoilt(measurements, "sbp", [-99])))


@pytest.mark.parametrize(
    ("column", "values"),
    [("age", [999]), ("age", [-99, -99]), ("age", [-9]), ("grade", [9, 9]), ("time", [9999])],
)
def test_placeholders_among_subjects(tables, model_of, column, values):
    cohort = jm.Cohort(spoilt(tables[0], column, values, [0, 3][: len(values)]), *tables[1:])
    with pytest.raises(jm.DataError, match=f"{column!r} has what looks like a placeholder"):
        model_of(hazard="age + grade").prior_table(cohort)


def test_a_code_may_be_a_category(tables, model_of):
    subjects = tables[0].assign(grade=np.random.default_rng(0).choice([1, 2, 99], 60))
    table = model_of(hazard="C(grade)").prior_table(jm.Cohort(subjects, *tables[1:]))
    assert ("treatment", "C(grade)[T.99]") in table.index


def test_a_placeholder_is_refused_in_a_prediction(tables):
    model = jm.JointModel(events={"event": jm.Event("age", jm.Exponential())})
    subjects = tables[0].assign(status=np.resize([0, 1], 60))
    fit = model.at({("event", "age"): 0.01, ("event", "log_rate"): -3}, jm.Cohort(subjects))
    for count in (1, 60):
        with pytest.raises(jm.DataError, match="'age' has what looks like a placeholder"):
            jm.predict_risk(fit, jm.Cohort(spoilt(subjects[:count], "age", [999])), 0, [1])


def test_ordinary_columns_are_seldom_questioned():
    rng = np.random.default_rng(0)
    kinds = [
        lambda n: rng.normal(62, 12, n).round(),
        lambda n: rng.lognormal(2, 1.5, n).round(1),
        lambda n: rng.lognormal(6.5, 0.6, n).round(),
        lambda n: rng.exponential(900, n).round(),
        lambda n: rng.negative_binomial(0.3, 0.05, n) * 1.0,
        lambda n: rng.standard_t(5, n),
        lambda n: 100.0 * (rng.random(n) < 0.02),
    ]
    columns = [draw(n) for draw in kinds for n in (30, 300, 3000) for _ in range(40)]
    assert sum((placeholders(x) | wild_values(x)).any() for x in columns) <= len(columns) / 200


def test_nothing_is_questioned_in_the_pbc_data():
    subjects, visits = jm.datasets.load_pbc()
    assert "placeholder or wild value" not in set(jm.audit(jm.Cohort(subjects, visits))["check"])


@pytest.mark.parametrize(
    "date", ["9999-12-31", "1900-01-01", "1970-01-01", "2099-12-31", "2117-03-02"]
)
@pytest.mark.parametrize("column", ["treated", "drawn"])
def test_placeholder_dates(date, column):
    days = pd.Series(pd.date_range("2010-01-01", periods=40, freq="50D", unit="s"))
    table = pd.DataFrame({"id": range(40), "origin": days, "last": days + pd.Timedelta(days=900)})
    table["treated"] = table["drawn"] = days + pd.Timedelta(days=400)
    table[column] = table[column].dt.as_unit("s")
    table.loc[3, column] = pd.Timestamp(date)
    options = {
        "origin": "origin",
        "last_seen": "last",
        "events": {"tx": "treated"},
        "date": "drawn",
    }
    with pytest.raises(jm.DataError, match=rf"placeholder.*{date}.*\(id 3\).*NaT") as caught:
        jm.Cohort.from_dates(table, table[["id", "drawn"]], **options)
    assert "after_last_seen" not in str(caught.value)


def test_a_real_date_that_looks_like_a_placeholder():
    born = pd.to_datetime(["1970-01-01", "1985-06-01", "1990-02-03"])
    table = pd.DataFrame({"id": range(3), "born": born, "last": pd.Timestamp("2020-01-01")})
    with pytest.raises(jm.DataError, match=r"genuine=\['born'\]"):
        jm.Cohort.from_dates(table, origin="born", last_seen="last")
    cohort = jm.Cohort.from_dates(table, origin="born", last_seen="last", genuine=["born"])
    assert cohort.exit_time[0] == pytest.approx(50, abs=0.01)


def test_value_labels_from_stata(tables, tmp_path):
    subjects, measurements, _ = tables
    coded = spoilt(subjects.round({"age": 0}), "age", [999, 999]).astype({"age": "int16"})
    coded.to_stata(path := tmp_path / "a.dta", write_index=False, value_labels={"age": {999: "?"}})
    model = jm.JointModel({"y": jm.Marker("log(psa) ~ time + age")}, missing="model")
    with pytest.raises(jm.DataError, match=r"value labels.*convert_categoricals=False"):
        model.prior_table(jm.Cohort(pd.read_stata(path), measurements))
    mended = pd.read_stata(path, convert_categoricals=False).replace({"age": {999: np.nan}})
    expected = spoilt(subjects.round({"age": 0}), "age", [np.nan] * 2)
    found, right = (model.prior_table(jm.Cohort(x, measurements)) for x in (mended, expected))
    pd.testing.assert_frame_equal(found, right)
    emptied = pd.read_stata(path).assign(age=lambda table: table["age"].mask(table["age"] == "?"))
    pd.testing.assert_frame_equal(model.prior_table(jm.Cohort(emptied, measurements)), right)


@pytest.mark.parametrize(
    ("names", "lag"),
    [(("assay", "reading"), 0), (("test", "value"), 0), (("LBTESTCD", "AVAL"), 0.01)],
)
def test_pooled_tests(pressure, names, lag):
    subjects, measurements, _ = pressure
    long = measurements.melt(["id", "time"], ["psa", "sbp"], *names)
    long["time"] += lag * (long[names[0]] == "sbp")
    with pytest.raises(jm.DataError, match="would pool") as caught:
        marker(f"{names[1]} ~ time").prior_table(jm.Cohort(subjects, long))
    assert f"long={names}" in str(caught.value)
    cohorts = jm.Cohort(subjects, long, long=names), jm.Cohort(subjects, measurements)
    pd.testing.assert_frame_equal(*map(marker("log(psa) ~ time").prior_table, cohorts))


def test_replicates_are_not_pooled_tests_but_two_units_are(pressure):
    subjects, measurements, _ = pressure
    arms = pd.concat([measurements.assign(arm="left"), measurements.assign(arm="right")])
    arms["sbp"] += np.random.default_rng(0).normal(0, 3, len(arms))
    assert len(marker("sbp ~ time").prior_table(jm.Cohort(subjects, arms))) == 4
    metric = measurements["id"] > 40
    units = measurements.assign(sbp_unit=np.where(metric, "kPa", "mmHg"))
    units["sbp"] /= np.where(metric, 7.5, 1)
    with pytest.raises(jm.DataError, match="convert the readings to one"):
        marker("sbp ~ time").prior_table(jm.Cohort(subjects, units))


@pytest.mark.parametrize("below", [0, 4, 12])
def test_a_floor_that_holds_most_readings(tables, below):
    subjects, measurements, _ = tables
    floor = measurements["psa"].quantile(0.75).round(1)
    psa = measurements["psa"].clip(lower=floor).to_numpy(copy=True)
    psa[np.flatnonzero(psa == floor)[:below]] = np.linspace(0.5, 2, below)
    found = jm.audit(jm.Cohort(subjects, measurements.assign(psa=psa))).set_index("check")
    assert f"are exactly {floor}" in found.loc["pile of low values", "finding"]


@pytest.mark.parametrize("clock", ["days", "months", "ages"])
def test_tables_on_two_clocks(tables, clock):
    subjects, measurements, _ = tables
    subjects = subjects.assign(status=np.resize([0, 1], 60), entry=0.0)
    if clock == "ages":
        subjects = subjects.assign(entry=subjects["age"], time=subjects["age"] + subjects["time"])
    else:
        subjects["time"] *= {"days": 365.25, "months": 12}[clock]
    cohort = jm.Cohort(subjects, measurements, entry_time="entry")
    assert "tables on two clocks" in set(jm.audit(cohort)["check"])
    model = jm.JointModel({"y": jm.Marker("log(psa) ~ time")}, {"death": jm.Event("value(y)")})
    with pytest.warns(jm.DataWarning, match="differ in unit of time or in origin"):
        model.prior_table(cohort)


def test_visits_on_a_longer_clock_are_not_told_to_be_dropped(tables):
    subjects, measurements, _ = tables
    with pytest.raises(jm.DataError, match="seem to differ in origin or unit") as caught:
        jm.Cohort(subjects, measurements.assign(time=measurements["time"] * 365.25))
    assert 'after_exit="drop"' not in str(caught.value)


def test_early_events_and_late_entries_in_a_trial_are_not_wild():
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"id": range(100), "time": rng.normal(5, 0.05, 100), "status": 0})
    subjects["entry"] = rng.uniform(0.1, 0.11, 100)
    subjects.loc[:2, ["time", "status"]] = [[1, 1], [2, 1], [3, 1]]
    subjects.loc[3, ["entry", "time"]] = 4, 7
    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    assert len(model.prior_table(jm.Cohort(subjects, entry_time="entry"))) == 1
    with pytest.raises(jm.DataError, match="'time' has a wild value"):
        model.prior_table(jm.Cohort(spoilt(subjects, "time", [1826], [9]), entry_time="entry"))


def test_a_few_who_are_very_ill_are_not_wild():
    creatinine = np.random.default_rng(0).lognormal(0, 0.2, 100).round(1)
    assert not wild_values(np.r_[creatinine, 5.5, 7.2]).any()
    assert np.flatnonzero(wild_values(np.r_[creatinine, 88.0])).tolist() == [100]


@pytest.mark.parametrize("other", ["dbp", "care_unit", "insulin_units", "unit"])
def test_a_column_that_goes_with_the_marker_names_no_tests(other):
    rng, who = np.random.default_rng(0), np.arange(100).repeat(6)
    level = rng.normal(0, 15, 100)[who]
    visits = pd.DataFrame({"id": who, "time": np.tile([0, 0, 1, 1, 2, 2], 100)})
    visits["sbp"] = 130 + level + rng.normal(0, 5, 600)
    numbers, wards = rng.normal(80 + level / 2, 3).round(), "ward " + (who // 4).astype(str)
    cohorts = (
        jm.Cohort(pd.DataFrame({"id": range(100)}), own)
        for own in (visits, visits.assign(**{other: wards if other.endswith("unit") else numbers}))
    )
    pd.testing.assert_frame_equal(*map(marker("sbp ~ time").prior_table, cohorts))
