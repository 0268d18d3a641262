import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from prediction.cases import (
    EXAMS,
    NEGATIVES,
    READINGS,
    SENSITIVITY,
    SPECIFICITY,
    Solution,
    constant,
    record,
    rich,
    with_draws,
)

import mcicjm as jm
from mcicjm.likelihood import importance

NUMBERS = ["risk", "lower", "upper", "ess"]


def risks(table):
    return table["risk"].to_numpy().reshape(table["event"].nunique(), -1)


@pytest.fixture(scope="module")
def surveillance():
    cohort, _ = jm.datasets.simulate_surveillance(12, random_seed=3)
    return with_draws(jm.datasets.surveillance_truth(), 32, 0.03), cohort


def test_worked_example():
    fit, patient = constant(), record(NEGATIVES, end=2.5)
    first = jm.predict_risk(fit, patient, times=[2.5, 6])
    assert_allclose(risks(first)[0], [0.156134, 0.521844], atol=1e-6)
    assert_allclose(jm.undetected_risk(fit, patient)["risk"], 0.156134, atol=1e-6)
    observed = jm.predict_risk(fit, patient, times=6, kind="observed", exams=[3, 4, 6])
    assert_allclose(observed["risk"], [0.431211, 0.228480], atol=1e-6)
    net = jm.predict_risk(fit, patient, times=6, kind="net")
    assert_allclose(net["risk"], [1 - 0.843866 * np.exp(-0.7), 1 - np.exp(-0.35)], atol=1e-6)
    assert [table["kind"][0] for table in (first, observed, net)] == ["first", "observed", "net"]


def test_risk_is_conditional_on_the_negative_exams():
    table = jm.predict_risk(constant(0.5, 0.05, sensitivity=0.6), record(NEGATIVES), times=6)
    assert table["risk"][0] == pytest.approx(0.866, abs=5e-4)


@pytest.mark.parametrize(
    ("exams", "entry"), [(EXAMS, 0.0), ([(1, True, "plain"), EXAMS[1]], 0.0), (EXAMS, 0.6), ([], 0)]
)
def test_each_kind_solves_the_differential_equations(exams, entry):
    fit, patient = rich(), record(exams, READINGS, 2.5, entry=entry)

    def solved(**options):
        return Solution(READINGS, exams, 2.5, entry, **options)

    first = solved()
    expected = np.transpose([first.advance(time).totals[3:6] for time in (2.5, 4, 7)])
    assert_allclose(risks(jm.predict_risk(fit, patient, times=[2.5, 4, 7])), expected, atol=2e-4)

    planned, positive = solved(), 0.0
    for time in (3, 5):
        healthy, ill = planned.advance(time).totals[:2]
        positive += ill * SENSITIVITY["targeted"] + healthy * (1 - SPECIFICITY)
        planned.examine("targeted")
    totals = planned.advance(6).totals
    table = jm.predict_risk(
        fit, patient, times=6, kind="observed", exams=[1, 3, 5, 8], exam={"type": "targeted"}
    )
    assert_allclose(table["risk"], [positive, *(totals[4:6] + totals[6:])], atol=2e-4)

    alone = [solved(active=active).advance(6).totals for active in [(0, 0), (1, 0), (0, 1)]]
    expected = [alone[0][1], *(1 - totals[:2].sum() for totals in alone[1:])]
    assert_allclose(jm.predict_risk(fit, patient, times=6, kind="net")["risk"], expected, atol=2e-4)


@pytest.mark.parametrize(
    "options", [{}, {"kind": "observed", "exams": [3, 5], "exam": {"type": "plain"}}]
)
def test_every_draw_gives_probabilities(options):
    fit, patient = with_draws(rich(), 12, spread=0.4), record(EXAMS, [(0, 2.0), (1, 3.5)], 2.5)
    times = [2.5, 2.5001, 3, 5, 9, 12]
    table = jm.predict_risk(fit, patient, times=times, by_draw=True, **options)
    values = table["risk"].to_numpy().reshape(3, 6, 12)
    assert ((values >= 0) & (values <= 1)).all()
    assert (np.diff(values, axis=1) >= 0).all()
    assert_allclose(values.sum(axis=0).ravel() + table["event_free"][:72], 1, atol=1e-9)
    assert values[:, -1].std(axis=1).min() > 0


@pytest.mark.parametrize("onset", [1e-20, 500])
def test_extreme_hazards(onset):
    table = jm.predict_risk(constant(onset), record(end=0), times=4)
    expected = np.array([onset, 0.1]) / (onset + 0.1) * -np.expm1(-4 * (onset + 0.1))
    assert_allclose(table["risk"], expected, rtol=1e-6)


def test_weibull_hazards_that_are_infinite_at_zero():
    from scipy import integrate

    model = jm.JointModel(events={name: jm.Event("1", jm.Weibull()) for name in "ab"})
    values = {("a", "log_rate"): -1, ("a", "shape"): 0.5, ("b", "log_rate"): -2, ("b", "shape"): 2}
    table = jm.predict_risk(model.at(values, record(end=9)), record(end=0), times=5)
    # In the square root of time, the first hazard is constant.
    expected, _ = integrate.quad(lambda r: np.exp(-1 - r / np.e - r**4 / np.e**2), 0, 5**0.5)
    assert table["risk"][0] == pytest.approx(expected, abs=1e-4)


def test_strata_and_a_step_that_keeps_its_value_at_the_landmark():
    subjects = pd.DataFrame({"id": [1, 2], "time": 9.0, "status": "censored", "site": ["a", "b"]})
    visits = pd.DataFrame({"id": [1, 1, 1, 2], "time": [0, 1, 3, 0], "dose": [0, 1, 5, 2]})
    cohort = jm.Cohort(subjects, visits)
    model = jm.JointModel(events={"e": jm.Event("step(dose) + strata(site)", jm.Exponential())})
    fit = model.at({("e", "step(dose)"): 0.3, ("e", "log_rate"): [-2, -3]}, cohort)
    table = jm.predict_risk(fit, cohort, 2, [6], steps="hold")
    assert_allclose(table["risk"], -np.expm1(-4 * np.exp([-2 + 0.3, -3 + 0.6])))


def test_result_is_the_same_alone_in_any_batch_and_after_saving(
    surveillance, tmp_path, monkeypatch
):
    fit, cohort = surveillance

    def predict(fit, cohort):
        table = jm.predict_risk(fit, cohort, horizons=[1, 2])
        return table.set_index(["id", "event", "time"]).sort_index()[NUMBERS].dropna()

    together = predict(fit, cohort)
    ids = together.index.unique("id")
    for chosen in (ids[:1], ids[-1:], ids[::2]):
        assert_allclose(predict(fit, cohort.select(chosen)), together.loc[chosen], rtol=1e-9)
    jm.save(fit, tmp_path / "fit.nc")
    monkeypatch.setattr(importance, "BLOCK", 5)
    monkeypatch.setattr(importance, "ANSWERS", 40_000)
    again = predict(jm.load(tmp_path / "fit.nc"), cohort.take(np.arange(len(cohort))[::-1]))
    assert_allclose(again, together, rtol=1e-9)


def test_the_interval_holds_the_doubt_about_the_random_effect():
    from scipy import stats

    model = jm.JointModel({"y": jm.Marker("y ~ 1")}, {"e": jm.Event("value(y)", jm.Exponential())})
    values = {("y", "Intercept"): 0, ("y", "sigma"): 1, ("random", "covariance"): 1}
    fit = model.at(values | {("e", "value(y)"): 0.5, ("e", "log_rate"): -1}, record(end=5))
    table = jm.predict_risk(fit, record(readings=[(0, 2.0)]), times=2, prob=0.8)
    effects = stats.norm.ppf([0.1, 0.9], 1, 0.5**0.5)
    expected = -np.expm1(-2 * np.exp(-1 + 0.5 * effects))
    assert_allclose(table[["lower", "upper"]].iloc[0], expected, atol=1e-3)


def test_later_data_neither_count_nor_refuse():
    fit = rich()
    later = record([*EXAMS, (3, True, "unheard of")], [*READINGS, (4, 9.0)], 5, status="moved")
    found, expected = (
        jm.predict_risk(fit, c, 2.5, 6) for c in (later, record(EXAMS, READINGS, 2.5))
    )
    pd.testing.assert_frame_equal(found, expected)


def test_states():
    subjects = pd.DataFrame(
        {
            "id": list("abcdef"),
            "entry": [0, 0, 0, 0, 4, 0],
            "time": [9, 1, 2, 2.5, 9, 9],
            "status": ["other", "other", "onset", "censored", "censored", "censored"],
        }
    )
    exams = pd.DataFrame({"id": ["c"], "time": 2, "positive": True})
    cohort = jm.Cohort(subjects, exams=exams, entry_time="entry")
    table = jm.predict_risk(constant(), cohort, [3, 3, 3, 3, 3, 7], 6).query("event == 'other'")
    states = ["at risk", "other", "onset", "assumed at risk", "not entered", "past"]
    assert table["state"].tolist() == states
    assert table["risk"].notna().tolist() == [True, False, False, True, False, False]
    assert table["risk"].iloc[0] == table["risk"].iloc[3]
    assert jm.predict_risk(constant(), cohort.select("b"), 3, 6)["risk"].isna().all()


def test_landmarks_by_id_by_column_and_by_position():
    cohort = jm.Cohort(pd.DataFrame({"id": ["b", "a"], "time": 9.0, "seen": [1.0, 2.0]}))
    by_id = pd.Series({"b": 1.0, "a": 2.0})
    for landmark in ("seen", by_id, by_id.to_dict(), by_id[cohort.ids].to_numpy()):
        table = jm.predict_risk(constant(), cohort, landmark, horizons=1)
        assert dict(zip(table["id"], table["time"], strict=True)) == {"a": 3, "b": 2}


def test_another_unit_of_time():
    def in_months(rows):
        return [(12 * time, *rest) for time, *rest in rows]

    fit = rich("years")
    years = jm.predict_risk(fit, record(EXAMS, READINGS, unit="years"), 2.5, [4, 6])
    patient = record(in_months(EXAMS), in_months(READINGS), unit="months")
    months = jm.predict_risk(fit, patient, 30, [48, 72])
    assert_allclose(months[NUMBERS], years[NUMBERS], rtol=1e-8)
    assert_allclose(months["time"], 12 * years["time"])


def test_dates():
    day = pd.Timestamp
    subjects = pd.DataFrame({"id": [1, 2], "start": [day("2020-01-01"), day("2021-01-01")]})
    cohort = jm.Cohort.from_dates(
        subjects.assign(last=day("2023-01-01")), origin="start", last_seen="last", unit="days"
    )
    table = jm.predict_risk(constant(unit="years"), cohort, day("2022-01-01"), day("2024-01-01"))
    assert (table["date"] == day("2024-01-01")).all()
    assert table["landmark"].tolist() == [731, 731, 365, 365]
    healthy = np.exp(-0.2 * np.array([731, 365]) / 365.25)
    assert_allclose(table["risk"][1::2], healthy / 3 * -np.expm1(-0.3 * 730 / 365.25))


def test_a_horizon_past_the_fitted_follow_up_warns():
    with pytest.warns(jm.ExtrapolationWarning, match="past the longest follow-up"):
        table = jm.predict_risk(constant(), record(end=0), times=30)
    assert table["risk"][0] == pytest.approx(2 / 3 * -np.expm1(-9), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either times="),
        ({"times": 1}, "horizons="),
        ({"times": [4, np.nan]}, "finite"),
        ({"times": "2030-01-01"}, "to_datetime"),
        ({"times": pd.Timestamp("2030-01-01")}, "from_dates"),
        ({"times": 4, "landmark": [1, 2]}, "one for each"),
        ({"times": 4, "landmark": {7: 1}}, "no entry for id 1"),
        ({"times": 4, "landmark": "nothing"}, "no column"),
        ({"times": 4, "kind": "frist"}, "Did you mean 'first'"),
        ({"times": 4, "kind": "observed"}, "exams="),
        ({"times": 4, "kind": "observed", "exams": [3]}, "which kind of exam"),
        ({"times": 4, "exams": [3]}, "apply only"),
        ({"times": 4, "prob": 95}, "prob"),
        ({"times": 4, "samples": 0}, "samples"),
        ({"times": np.linspace(3, 9, 1000), "samples": 10**6}, "GB"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((jm.ModelError, jm.DataError), match=message):
        jm.predict_risk(rich(), record(EXAMS, READINGS, 2.5), **options)


def test_a_profile_has_the_risk_of_a_subject_with_no_history():
    table = jm.cumulative_incidence(rich(), times=[2, 6])
    solution = Solution([], [], 0)
    expected = np.transpose([solution.advance(time).totals[3:6] for time in (2, 6)])
    assert_allclose(risks(table), expected, atol=2e-4)


def test_standardising_averages_the_subjects_profiles(surveillance):
    fit, cohort = surveillance
    options = {"times": [3, 6], "by_draw": True}
    found = jm.cumulative_incidence(fit, {"age_c": [-20, 20]}, over=cohort, **options)
    assert "log_psad" not in found
    for k, age in enumerate([-20, 20]):
        newcomers = jm.Cohort(cohort.subjects[["id", "log_psad"]].assign(age_c=age))
        each = jm.predict_risk(fit, newcomers, **options, samples=256)
        expected = each.groupby(["event", "time", "draw"])["risk"].mean()
        assert_allclose(found.loc[found["profile"] == k, "risk"], expected, atol=0.006)
    assert len(jm.cumulative_incidence(fit, times=3, over=cohort)) == 2
