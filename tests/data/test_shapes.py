"""One study, held in each of the shapes in which people hold theirs."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mcicjm as jm
from mcicjm import Cohort, DataError

nan = np.nan


@pytest.fixture
def merged(subjects, measurements):
    return subjects.rename(columns={"time": "end"}).merge(measurements, how="left")


def shuffled(frame):
    return frame.sample(frac=1, random_state=1)


def test_one_merged_table(subjects, measurements, exams, merged, assert_same):
    tidy = Cohort(subjects.rename(columns={"time": "end"}), measurements, exams, exit_time="end")
    assert_same(Cohort.from_table(shuffled(merged), exams, exit_time="end"), tidy)


def test_outcome_and_covariates_in_the_first_row_only(subjects, merged):
    later = merged["id"].duplicated()
    merged = merged.mask(np.outer(later, merged.columns.isin(["end", "status", "age"])))
    cohort = Cohort.from_table(shuffled(merged), exit_time="end")
    expected = subjects.rename(columns={"time": "end"})
    pd.testing.assert_frame_equal(cohort.subjects, expected, check_like=True, check_dtype=False)
    assert cohort.notes == ("Took 'age' from each subject's first visit.",)


def test_a_covariate_first_recorded_later_is_not_carried_back(merged):
    cohort = Cohort.from_table(merged.assign(dose=merged["time"].map({3.0: 1})), exit_time="end")
    assert "dose" in cohort.names("measurements")
    assert "dose" not in cohort.names("subjects")


def test_exams_among_the_visits(subjects, measurements, exams, assert_same):
    subjects, measurements = subjects.rename(columns={"time": "end"}), measurements.dropna()
    exams = exams.assign(cores=[12.0, 12, 10, 8, 12, 6])
    stacked = subjects.merge(pd.concat([measurements, exams]), how="left")
    cohort = Cohort.from_table(stacked, exit_time="end")
    assert_same(cohort, Cohort(subjects, measurements, exams, exit_time="end"))


def test_a_marker_that_never_changes_is_still_a_marker(subjects):
    model = jm.JointModel({"y": jm.Marker("ascites ~ 1", family=jm.Bernoulli())})
    visits = pd.DataFrame(
        {"id": [1, 1, 1, 2, 2], "time": [0, 1, 2, 0, 1], "ascites": [0, 0, 0, 1, 1]}
    )
    tidy = Cohort(subjects[["id"]][:2], visits)
    fit = model.at({("y", "Intercept"): 0.3, ("random", "covariance"): [[1.0]]}, tidy)
    found, expected = (jm.predict_marker(fit, c, 1, [1]) for c in (Cohort.from_table(visits), tidy))
    pd.testing.assert_frame_equal(found, expected)


def test_a_status_in_the_last_row_only(subjects, merged):
    merged["status"] = merged["status"].mask(merged["id"].duplicated(keep="last"), "censored")
    with pytest.raises(DataError, match=r"(?s)changes within a subject.*from_episodes") as caught:
        Cohort.from_table(merged, exit_time="end")
    code = str(caught.value).split("repeat that with ")[1].rstrip(".")
    mended = merged.assign(status=eval(code, {"visits": merged}))
    assert Cohort.from_table(mended, exit_time="end").status.tolist() == list(subjects["status"])


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "in exit_time="), ({"exit": "end"}, "no option 'exit'.*exit_time")],
)
def test_refused_options_of_a_merged_table(merged, options, message):
    with pytest.raises(DataError, match=message):
        Cohort.from_table(merged, **options)


def test_a_repeated_id_is_told_to_drop_only_exact_copies(subjects, merged):
    with pytest.raises(DataError, match=r"from_episodes.*from_table") as caught:
        Cohort(merged)
    assert "drop_duplicates" not in str(caught.value)
    twice = pd.concat([subjects, subjects])
    with pytest.raises(DataError, match=r"\.drop_duplicates\(\)"):
        Cohort(twice)
    assert Cohort(twice.drop_duplicates()).subjects.equals(Cohort(subjects).subjects)


@pytest.fixture
def episodes():
    rows = [
        ("b", 0, 1, 0, 0.0, 50), ("b", 1, 3, 0, 2.0, 50), ("b", 3, 4, 1, 1.0, 50),
        ("a", 0.5, 2, 0, 1.0, 60), ("c", 0, 1, 0, 0.0, 70), ("c", 2.5, 5, 1, 3.0, 70),
    ]  # fmt: skip
    return pd.DataFrame(rows, columns=["id", "start", "stop", "status", "dose", "age"])


def test_episodes(episodes):
    visits = pd.DataFrame({"id": ["b", "b", "a"], "time": [1, 2, 1], "y": [5.0, 6, 7]})
    cohort = Cohort.from_episodes(shuffled(episodes), visits.assign(sex=[1, 1, 0]))
    assert cohort.subjects.to_dict("list") == {
        "id": ["a", "b", "c"],
        "entry_time": [0.5, 0, 0],
        "time": [2, 4, 5],
        "status": ["censored", "event", "event"],
        "age": [60, 50, 70],
    }
    own = cohort.select("b").measurements
    np.testing.assert_array_equal(
        own[["time", "y", "dose"]], [[0, nan, 0], [1, 5, 2], [2, 6, nan], [3, nan, 1]]
    )
    assert np.array(cohort.pauses).tolist() == [[2], [1], [2.5]]
    again = Cohort(cohort.subjects, cohort.measurements, entry_time="entry_time")
    assert np.array(again.pauses).tolist() == [[2], [1], [2.5]]


def test_a_baseline_covariate_of_the_visits_survives_the_episodes_rows(episodes):
    visits = pd.DataFrame({"id": list("abbc"), "time": [1, 0.5, 2, 3], "sex": list("fmmf")})
    table, values = Cohort.from_episodes(episodes, visits).variable("sex")
    assert (table, values.tolist()) == ("subjects", ["f", "m", "f"])


@pytest.mark.parametrize("shape", [None, 1.0, 0.6, 2.5])
def test_the_likelihood_of_episodes_is_the_sum_over_their_rows(episodes, shape):
    baseline = jm.Weibull() if shape else jm.Exponential()
    model = jm.JointModel(events={"death": jm.Event("step(dose)", baseline)})
    values = {("death", "step(dose)"): 0.4, ("death", "log_rate"): -1.5}
    cohort = Cohort.from_episodes(episodes)
    fit = model.at(values | ({("death", "shape"): shape} if shape else {}), cohort)
    k, rate = shape or 1, np.exp(-1.5 + 0.4 * episodes["dose"])
    rows = episodes["status"] * np.log(rate * k * episodes["stop"] ** (k - 1))
    rows -= rate * (episodes["stop"] ** k - episodes["start"] ** k)
    expected = rows.groupby(episodes["id"]).sum()
    np.testing.assert_allclose(jm.held_out_score(fit, cohort).elpd_i, expected, atol=1e-7)


@pytest.mark.parametrize("formula", ["1", "onset(ill)"])
def test_a_hole_is_as_if_cut_out_of_the_clock(formula):
    """With constant hazards, for a hidden event too, and with an exam inside the hole."""
    events = {
        "ill": jm.HiddenEvent("1", jm.Exponential(), sensitivity=0.7),
        "death": jm.Event(formula, jm.Exponential()),
    }
    values = {("ill", "log_rate"): -1, ("death", "log_rate"): -2}
    values |= {("death", formula): 0.8} if formula != "1" else {}
    rows = pd.DataFrame({"id": 1, "start": [0, 3], "stop": [1, 5], "status": ["censored", "death"]})
    exams = pd.DataFrame({"id": 1, "time": [0.5, 2, 4], "positive": False})
    holed = Cohort.from_episodes(rows, None, exams)
    closed = Cohort(
        pd.DataFrame({"id": [1], "time": 3, "status": "death"}),
        None,
        exams.assign(time=[0.5, 1, 2]),
    )
    fit = jm.JointModel(events=events).at(values, holed)
    assert jm.held_out_score(fit, holed).elpd == pytest.approx(jm.held_out_score(fit, closed).elpd)
    found, right = (
        jm.undetected_risk(fit, c, t)["risk"].item() for c, t in [(holed, 4.5), (closed, 2.5)]
    )
    assert found == pytest.approx(right)


def test_a_hole_is_in_no_risk_set_and_does_not_outlast_a_landmark():
    rows = [(1, 0, 2, 1), (2, 0, 1, 0), (2, 3, 4, 1), (3, 0, 5, 0)]
    cohort = Cohort.from_episodes(pd.DataFrame(rows, columns=["id", "start", "stop", "status"]))
    table = jm.observed_incidence(cohort, [2, 4])
    assert table["at_risk"].tolist() == [2, 2]
    assert table["risk"].tolist() == pytest.approx([1 / 2, 3 / 4])
    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    fit = model.at({("death", "log_rate"): np.log(0.2)}, cohort)
    risk = jm.predict_risk(fit, cohort.select(2), 2, [5])["risk"].item()
    assert risk == pytest.approx(1 - np.exp(-0.6))


def test_no_event_is_simulated_in_a_pause():
    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    people = pd.DataFrame({"id": range(4000), "time": 5.0})
    fit = model.at({("death", "log_rate"): np.log(0.3)}, Cohort(people))
    visits = pd.DataFrame({"time": [1, 3], "not_at_risk": [1, 0]})
    cohort, _ = jm.simulate(fit, people, visits=visits, censoring=5, random_seed=1)
    assert not ((cohort.exit_time > 1) & (cohort.exit_time < 3)).any()
    assert np.mean(cohort.status == "death") == pytest.approx(1 - np.exp(-0.9), abs=0.025)


@pytest.fixture(scope="module")
def interrupted():
    """A constant hazard of 0.3, and half the subjects away from year 1 to year 3."""
    rng = np.random.default_rng(3)
    wait, away, x = rng.exponential(1 / 0.3, 1000), np.arange(1000) % 2, rng.normal(size=1000)
    end = wait + 2 * away * (wait > 1)
    whole = pd.DataFrame({"id": range(1000), "start": 0.0, "stop": end.clip(0, 6), "x": x})
    whole["status"], split = end < 6, (away == 1) & (wait > 1)
    parts = whole[~split], whole[split].assign(stop=1, status=False), whole[split].assign(start=3)
    cohort = Cohort.from_episodes(pd.concat(parts))
    model = jm.JointModel(events={"death": jm.Event("x", jm.Exponential())})
    return model.at({("death", "log_rate"): np.log(0.3), ("death", "x"): 0.01}, cohort), cohort


def test_holes_do_not_make_a_right_model_look_wrong(interrupted):
    table = jm.validate(*interrupted, landmark=0.5, times=4).set_index("measure")
    assert table.loc["observed_expected", "estimate"] == pytest.approx(1, abs=0.08)
    residuals = jm.event_residuals(*interrupted)["residual"]
    assert abs(residuals.mean()) < 3 * residuals.sem()
    assert jm.predictive_check(*interrupted, draws=20)["p_value"].min() > 0.05


def test_recurrent_events_are_refused_or_cut_at_the_first(episodes):
    episodes.loc[1, "status"] = 1
    with pytest.raises(DataError, match='after_event="drop"'):
        Cohort.from_episodes(episodes)
    cohort = Cohort.from_episodes(episodes, after_event="drop")
    assert cohort.exit_time.tolist() == [2, 3, 5]
    assert cohort.notes[0] == "Dropped 1 episode after a subject's first event (event: 1)."


def test_a_final_status_in_every_row_is_not_cut_at_the_first(episodes):
    repeated = episodes.assign(status=episodes.groupby("id")["status"].transform("max"))
    with pytest.raises(DataError, match="keep it in the last row") as caught:
        Cohort.from_episodes(repeated)
    assert "after_event" not in str(caught.value)
    twice = pd.concat([repeated, repeated.assign(id=repeated["id"] + "2")])
    with pytest.raises(DataError, match="keep it in the last row"):
        Cohort.from_episodes(twice, after_event="drop")


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (1, "start", 0.5, "must not overlap"),
        (3, "stop", 0.2, "is before 'start'"),
        (0, "start", -1, "is negative"),
        (0, "stop", nan, "is missing"),
        (5, "start", 5, "not at risk"),
    ],
)
def test_refused_episodes(episodes, row, column, value, message):
    episodes = episodes.astype({column: float})
    episodes.loc[row, column] = value
    with pytest.raises(DataError, match=message):
        Cohort.from_episodes(episodes)


def test_a_changing_column_in_both_tables(episodes):
    with pytest.raises(DataError, match="'dose' changes between episodes"):
        Cohort.from_episodes(episodes, pd.DataFrame({"id": ["b"], "time": 2, "dose": 2.0}))


@pytest.fixture
def results():
    rows = [
        (1, 0, "psa", "<0.1", "ng/ml", 1), (1, 0, "alp", "90", "U/l", 1),
        (1, 1, "psa", "2", "ng/ml", 0), (1, 1, "psa", "2.5", "ng/ml", 0),
        (2, 1, "alp", "70", "U/l", 1),
    ]  # fmt: skip
    return pd.DataFrame(rows, columns=["id", "time", "test", "value", "unit", "fasting"])


def test_laboratory_rows(subjects, results):
    cohort = Cohort(subjects, shuffled(results), long=("test", "value"))
    assert cohort.names("measurements") == ["alp", "alp_unit", "psa", "psa_unit", "fasting"]
    assert cohort.visit_time.tolist() == [0, 1, 1, 1]
    np.testing.assert_array_equal(cohort.readings("psa").lower, [-np.inf, 2, 2.5, nan])
    np.testing.assert_array_equal(cohort.readings("alp").lower, [90, nan, nan, 70])
    assert cohort.column("measurements", "fasting").tolist() == [1, 0, 0, 1]


def test_each_test_keeps_its_own_limits(subjects, results):
    results["lod"] = [nan, nan, 2.2, 2.2, nan]
    results.loc[0, "lod"] = 100
    limits = {"psa": {"lower": "lod"}, "alp": {"lower": "lod"}}
    cohort = Cohort(subjects, results, long=("test", "value"), limits=limits)
    np.testing.assert_array_equal(cohort.readings("psa").upper, [0.1, 2.2, 2.5, nan])
    np.testing.assert_array_equal(cohort.readings("alp").lower, [90, nan, nan, 70])


def test_laboratory_rows_by_date_and_in_a_merged_table(subjects, results):
    options = {"long": ("test", "value"), "unit": "days"}
    expected = Cohort(subjects, results, **options).measurements
    merged = subjects.rename(columns={"time": "end"}).merge(results, how="left")
    found = Cohort.from_table(merged, exit_time="end", **options).measurements
    pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    start = pd.Timestamp("2020-02-28")
    dated = results.assign(time=start + pd.to_timedelta(results["time"], "D"))
    people = subjects[["id"]].assign(start=start)
    found = Cohort.from_dates(people, dated, origin="start", date="time", **options).measurements
    pd.testing.assert_frame_equal(found, expected, check_like=True)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("PSA", "differ only by case"),
        ("<b>psa</b>", "markup"),
        ("psa\nrepeat", "line break"),
        (None, "is missing"),
        ("time", "name of another column"),
    ],
)
def test_refused_names_of_tests(subjects, results, test, message):
    results.loc[0, "test"] = test
    with pytest.raises(DataError, match=message):
        Cohort(subjects, results, long=("test", "value"))


def test_a_column_that_no_model_uses_may_hold_anything(subjects, results, merged):
    odd = {"raw": [b"\xb5g", b"a", None, b"a", b"b"], "tags": [[1], [2], [], [3], None]}
    cohort = Cohort(subjects, results.assign(**odd), long=("test", "value"))
    assert cohort.readings("psa").observed.sum() == 3
    odd = merged.assign(raw=b"\xb5g", tags=[[k] for k in range(len(merged) - 1)] + [None])
    assert Cohort.from_table(odd, exit_time="end").names("subjects") == ["age", "centre", "raw"]
    with pytest.raises(DataError, match="from_table"):
        Cohort(odd)


def test_a_repeated_result_is_a_copy(subjects, results):
    twice = pd.concat([results, results[1:2]])
    with pytest.raises(DataError, match='duplicates="drop"'):
        Cohort(subjects, twice, long=("test", "value"))
    cohort = Cohort(subjects, twice, long=("test", "value"), duplicates="drop")
    assert cohort.readings("alp").observed.sum() == 2


def test_arrow_tables(tables, assert_same):
    subjects, *rows = (pa.Table.from_pandas(table) for table in tables)
    as_polars_has_text = pa.array(subjects["status"].to_pylist(), pa.string_view())
    subjects = subjects.set_column(2, "status", as_polars_has_text).replace_schema_metadata()
    assert_same(Cohort(subjects, *rows), Cohort(*tables))
    as_polars_has_labels = pa.DictionaryArray.from_arrays(
        pa.array([1, 0, 1, 0], "uint32"), ["a", "b"]
    )
    cohort = Cohort(subjects.set_column(4, "centre", as_polars_has_labels))
    assert cohort.variable("centre")[1].tolist() == ["b", "a", "b", "a"]


def test_hours_keep_the_time_of_day_across_a_change_of_the_clocks():
    def moments(*texts):
        return pd.to_datetime(list(texts)).tz_localize("Europe/Amsterdam")

    people = pd.DataFrame(
        {"id": [1], "admitted": moments("2024-03-30 22:00"), "left": moments("2024-03-31 10:00")}
    )
    visits = pd.DataFrame({"id": 1, "date": moments("2024-03-30 23:30", "2024-03-31 04:00")})
    cohort = Cohort.from_dates(people, visits, origin="admitted", last_seen="left", unit="hours")
    assert cohort.visit_time == pytest.approx([1.5, 5])
    assert cohort.exit_time == pytest.approx([11])
    assert cohort.in_unit("days").exit_time == pytest.approx([11 / 24])

    model = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())})
    fit = model.at({("death", "log_rate"): np.log(0.01)}, cohort)
    table = jm.predict_risk(fit, cohort, visits["date"][1], horizons=2)
    assert table["time"].item() == pytest.approx(7)
    assert table["date"].item() == pd.Timestamp("2024-03-31 04:00")  # in UTC


def test_hours_need_a_time_of_day_in_every_column():
    admitted = pd.date_range("2024-01-01 08:15", periods=5, freq="D")
    people = pd.DataFrame({"id": range(5), "admitted": admitted, "left": admitted.normalize()})
    options = {"origin": "admitted", "last_seen": "left", "unit": "hours"}
    with pytest.raises(DataError, match=r"\['left'\] has no time of day"):
        Cohort.from_dates(people, **options)
    people["left"] += pd.Timedelta(hours=23, minutes=59)
    assert Cohort.from_dates(people, **options).exit_time == pytest.approx(15 + 44 / 60)


@pytest.mark.parametrize("origin", [0, 70, 2010])
def test_exact_times_among_intervals(origin):
    ends = pd.DataFrame({"left": [1, 3, 2.5, 0.25], "right": [2, None, 2.5, 0.25]}) + origin
    table = ends.assign(id=range(4), entry=origin)
    cohort = Cohort.from_intervals(table, event="onset", entry_time="entry", unit="years")
    cuts = jm.PiecewiseConstant([origin + 2.5])
    model = jm.JointModel(events={"onset": jm.HiddenEvent("1", cuts, sensitivity=1)})
    fit = model.at({("onset", "log_rate"): np.log([0.4, 0.9])}, cohort)
    expected = [np.log(np.exp(-0.4) - np.exp(-0.8)), -1.45, np.log(0.4) - 1, np.log(0.4) - 0.1]
    again = Cohort(cohort.subjects, None, cohort.exams, entry_time="entry", unit="years")
    for own in (cohort, again, cohort.in_unit("days")):
        np.testing.assert_allclose(jm.held_out_score(fit, own).elpd_i, expected, atol=1e-5)


def test_a_row_of_totals_is_no_interval():
    table = pd.DataFrame({"id": ["1", "2", "Total"], "left": [1, 2, 3], "right": [3, 4, 7]})
    with pytest.raises(DataError, match="row of totals"):
        Cohort.from_intervals(table, event="onset")


def test_exact_times_need_exams_that_never_err():
    table = pd.DataFrame({"id": [1, 2], "left": [1, 2], "right": [3, 2]})
    model = jm.JointModel(events={"onset": jm.HiddenEvent("1", sensitivity=0.8)})
    with pytest.raises(DataError, match=r"id 2 has an exact time.*sensitivity=1"):
        model.prior_table(Cohort.from_intervals(table, event="onset"))


def test_exact_times_are_no_planned_exams():
    table = pd.DataFrame({"id": [1, 2], "left": [1, 2], "right": [3, 2]})
    cohort = Cohort.from_intervals(table, event="onset")
    model = jm.JointModel(events={"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)})
    fit = model.at({("onset", "log_rate"): np.log(0.4)}, cohort)
    for check in (jm.score_exams, jm.predictive_check):
        with pytest.raises(DataError, match="use event_residuals"):
            check(fit, cohort)
    assert jm.event_residuals(fit, cohort)["residual"][1] == pytest.approx(1 - 0.8, abs=1e-4)


def test_intervals_are_validated_only_from_entry():
    """A negative exam by a later landmark would give away that the next was positive."""
    onset = np.random.default_rng(0).exponential(4, 1000)
    left = np.floor(onset).clip(0, 6)
    table = pd.DataFrame(
        {"id": range(1000), "left": left, "right": np.where(onset < 6, left + 1, nan)}
    )
    cohort = Cohort.from_intervals(table, event="onset")
    model = jm.JointModel(events={"onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=1)})
    fit = model.at({("onset", "log_rate"): np.log(1 / 4)}, cohort)
    with pytest.raises(DataError, match="validate from the time of entry"):
        jm.validate(fit, cohort, landmark=2, horizons=2)
    ratio = jm.validate(fit, cohort, 0, 3).set_index("measure").loc["observed_expected", "estimate"]
    assert ratio == pytest.approx(np.mean(onset < 3) / (1 - np.exp(-3 / 4)), abs=0.01)


def test_keeping_takes_masks_and_not_positions(tables):
    cohort = Cohort(*tables)
    early = cohort.visit_time < 1
    assert cohort.keeping(visits=early.astype(int)).visit_time.tolist() == [-0.5, 0]
    with pytest.raises(DataError, match="True or False for each of the 7 rows"):
        cohort.keeping(visits=np.flatnonzero(early))


def test_leaving_out_visits_keeps_the_time_not_at_risk(episodes):
    visits = pd.DataFrame({"id": list("abcc"), "time": [1, 1, 0, 2], "y": [5.0, 6, 7, 8]})
    cohort = Cohort.from_episodes(episodes, visits.assign(sex=[0, 1, 1, 1]))
    kept = cohort.keeping(visits=cohort.measurements["y"] < 8)
    assert np.array(kept.pauses).tolist() == [[2], [1], [2.5]]
    assert kept.measurements["y"].dropna().tolist() == [5, 6, 7]
    assert kept.variable("sex")[1].tolist() == [0, 1, 1]


def test_a_baseline_form_in_a_row_with_no_time():
    subjects = pd.DataFrame({"id": [1, 2], "end": [3.0, 4], "status": [1, 0], "age": [60, 70]})
    visits = pd.DataFrame({"id": [1, 1, 2], "time": [0.0, 1, 0], "y": [1.0, 2, 3]})
    cohort = Cohort.from_table(shuffled(pd.concat([subjects, visits])), exit_time="end")
    tidy = Cohort(subjects, visits, exit_time="end")
    pd.testing.assert_frame_equal(cohort.subjects, tidy.subjects, check_dtype=False)
    pd.testing.assert_frame_equal(cohort.measurements[list(visits)], visits)


def test_exact_times_beside_times_in_single_precision():
    subjects = pd.DataFrame({"id": [1, 2, 3], "left": [2.0, 1, 3], "right": [2.0, 2, None]})
    visits = pd.DataFrame({"id": [1], "time": np.float32([1])})
    cohort = Cohort.from_intervals(subjects, visits, event="onset")
    np.testing.assert_allclose(cohort.exact_widths, [2e-8, nan, nan], rtol=1e-6)
