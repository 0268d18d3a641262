import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from results import handmade
from results.handmade import EFFECTS, INTERCEPTS, SUBJECTS, VISITS
from scipy.special import expit

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.fits import design_of

TIMES = np.array([-1.0, 0.5, 4.0])
# The handmade readings run from 0 to 3. That such times warn is tested in test_own_range.py.
pytestmark = pytest.mark.filterwarnings("ignore:Time (-1|4) is outside the fitted readings")


def marker_fit(marker, values, data=None, **options):
    """A fit with these values, and ones for the parameters that do not matter."""
    model, data = jm.JointModel({"m": marker}, **options), data or handmade.cohort()
    keys = [p.key for p in Design.learn(model, data)[0].layout.parameters]
    return model.at(dict.fromkeys(keys, 1.0) | {("m", k): v for k, v in values.items()}, data)


@pytest.mark.parametrize(
    "profile",
    [{"age": [50, 55]}, [{"age": 50}, {}], pd.DataFrame({"age": [50, 55]}, ["young", "old"])],
)
def test_mean_trajectory_of_several_profiles(profile):
    table = jm.mean_trajectory(handmade.linear_fit(), profile, TIMES)
    assert table.columns.tolist() == ["marker", "profile", "age", "time", "value", "lower", "upper"]
    assert table["age"].tolist() == [50] * 3 + [55] * 3
    assert table["profile"].nunique() == 2
    assert_allclose(table["value"], 1 + table["time"] / 2 + table["age"] / 50)


def test_other_column_names():
    subjects = SUBJECTS.rename(columns={"id": "pid", "time": "t", "status": "end", "age": "status"})
    visits = VISITS.rename(columns={"id": "pid", "time": "t", "dose": "value"})
    data = handmade.cohort(subjects, visits, id="pid", time="t", status="end")
    fit = marker_fit(jm.Marker("y ~ t + status + value"), {}, data)
    table = jm.mean_trajectory(fit, {"status": 2, "value": 3}, 4)
    assert table[["value (covariate)", "value"]].to_numpy().tolist() == [[3, 10]]


@pytest.mark.parametrize(
    ("formula", "family", "expected"),
    [
        ("sign ~ time", jm.Bernoulli(), expit),
        ("I(y > 1) ~ time", jm.Bernoulli(), expit),
        ("sign ~ time", jm.Binomial(5), lambda eta: 5 * expit(eta)),
        ("sign ~ time", jm.Binomial("dose"), lambda eta: 3 * expit(eta)),
        ("y ~ time + offset(log(dose))", jm.Poisson(), lambda eta: 3 * np.exp(eta)),
        ("y ~ time", jm.StudentT(4), lambda eta: eta),
        ("y ~ time", jm.Ordinal(), lambda eta: expit(eta) + expit(eta - 1) + expit(eta - 3)),
    ],
)
def test_the_mean_of_each_kind_of_family(formula, family, expected):
    values = {"time": 0.25} | ({"threshold[2|3]": 3} if isinstance(family, jm.Ordinal) else {})
    fit = marker_fit(jm.Marker(formula, family=family), values)
    profile = {"dose": 3} if "dose" in formula + repr(family) else {}
    assert_allclose(jm.mean_trajectory(fit, profile, TIMES, scale="link")["value"], 1 + TIMES / 4)
    table = jm.mean_trajectory(fit, profile, TIMES)
    assert_allclose(table["value"], expected(1 + TIMES / 4))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"profile": {"agee": 1}}, jm.DataError, "Did you mean 'age'"),
        ({"profile": {"time": 1}}, jm.DataError, "no covariate"),
        ({"profile": {"arm": "none"}}, jm.DataError, "has not seen"),
        ({"profile": {"age": np.nan}}, jm.DataError, "finite number"),
        ({"profile": [1, 2]}, jm.DataError, "must be a dict"),
        ({"scale": "response"}, jm.ModelError, "no scale"),
        ({"marker": "z"}, jm.ModelError, "no marker 'z'"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        jm.mean_trajectory(handmade.linear_fit(), **options)


def test_past_the_follow_up_is_answered_with_a_warning():
    with pytest.warns(jm.ExtrapolationWarning):
        assert jm.mean_trajectory(handmade.linear_fit(), {"age": 0}, 20)["value"].item() == 11


def test_random_effects():
    table = jm.random_effects(handmade.thinned_fit())
    assert_allclose(table["mean"].unstack(), EFFECTS.mean(axis=0))
    assert table.loc[("c", "y:time"), "sd"] == pytest.approx(EFFECTS[:, 2, 1].std(ddof=1))


def by_hand(table, kept):
    """``kept`` lists the draws per subject that the table's draws stand for."""
    subject, draw = table["id"].map("abcd".index).to_numpy(int), np.array(kept)[table["draw"]]
    own, age = EFFECTS[draw, subject], SUBJECTS["age"].to_numpy()[subject]
    return INTERCEPTS[2 * draw] + own[:, 0] + (0.5 + own[:, 1]) * table["time"] + age / 50


@pytest.mark.parametrize(("times", "rows"), [(None, 82), ("visits", 3), (TIMES, 6)])
def test_fitted_trajectories_pair_each_subject_with_its_own_draws(times, rows):
    some = handmade.cohort().take([3, 1])
    table = jm.fitted_trajectories(handmade.thinned_fit(), some, times, by_draw=True)
    assert len(table) == 3 * rows
    assert_allclose(table["value"], by_hand(table, [0, 1, 2]))


def test_fitted_trajectories_of_a_shortened_posterior_in_parts(monkeypatch):
    monkeypatch.setattr("mcicjm.results.trajectories._NUMBERS_AT_ONCE", 10)
    fit = handmade.thinned_fit()
    fit["posterior"].dataset = fit["posterior"].to_dataset().isel(draw=slice(1, None))
    table = jm.fitted_trajectories(fit, handmade.cohort(), TIMES, by_draw=True)
    assert len(table) == 4 * 3 * 2
    assert_allclose(table["value"], by_hand(table, [1, 2]))


def test_a_fit_without_subjects_says_so(tmp_path):
    jm.save(handmade.thinned_fit(), tmp_path / "fit.nc", subjects=False, disclose=True)
    fit = jm.load(tmp_path / "fit.nc")
    assert len(jm.mean_trajectory(fit)) == 101
    for call in (jm.random_effects, lambda fit: jm.fitted_trajectories(fit, handmade.cohort())):
        with pytest.raises(jm.ModelError, match="subjects=False"):
            call(fit)


def test_a_new_subject_has_no_fitted_trajectory():
    other = handmade.cohort(SUBJECTS.replace({"d": "e"}), VISITS.replace({"d": "e"}))
    with pytest.raises(jm.DataError, match=r"no subject with id 'e'.*predict_marker"):
        jm.fitted_trajectories(handmade.thinned_fit(), other)


@pytest.fixture(scope="module")
def gaps():
    """A gap of each kind, with two draws of each. All coefficients are 1."""
    subjects = SUBJECTS.assign(age=[40, np.nan, 60, 70], arm=["new", None, None, "old"])
    visits = VISITS.assign(dose=[1, np.nan, 2, 1, np.nan, 4, 1, 2])
    visits["sign"] = [0, 1, 1, 0, np.nan, np.nan, 0, 1]
    data = handmade.cohort(subjects, visits)
    marker = jm.Marker("y ~ age + arm + log(dose) + sign")
    fit = marker_fit(marker, {"sign": 0.25}, data, missing="model")
    drawn = {
        "age": ([[45], [55]], ["b"], None),
        "arm": ([[0, 1], [1, 1]], ["b", "c"], None),
        "dose": ([[0.1, 0.2], [0.3, 0.4]], ["a", "b"], [1.0, 3.0]),
        "sign": ([[1, 0], [0, 1]], ["b", "c"], [3.0, 0.0]),
    }
    group = handmade.effects_of(fit, np.zeros((2, 4, 3)), [0, 1])
    for k, item in enumerate(design_of(fit).incomplete):
        values, ids, times = drawn[item.name]
        group[f"imputed_{k}"] = (("chain", "draw", f"gap_{k}"), np.array([values], float))
        group.coords[f"gap_{k}_subject"] = (f"gap_{k}", ids)
        if times:
            group.coords[f"gap_{k}_time"] = (f"gap_{k}", times)
    return handmade.with_draws(fit, {("m", "Intercept"): [0, 0]}, group), data


def test_imputed(gaps):
    table = jm.imputed(gaps[0]).set_index("covariate")
    dose = table.loc["dose"]
    assert dose[["id", "time", "scale"]].to_numpy().tolist() == [
        ["a", 1, "log(dose)"],
        ["b", 3, "log(dose)"],
    ]
    assert_allclose(dose["mean"], [0.2, 0.3])
    assert table.loc["arm", ["id", "level", "probability"]].to_numpy().tolist() == [
        ["b", "new", 0.5],
        ["b", "old", 0.5],
        ["c", "new", 0],
        ["c", "old", 1],
    ]
    with pytest.raises(jm.ModelError, match="modelled no covariate"):
        jm.imputed(handmade.thinned_fit())


def test_fitted_trajectories_use_each_draw_of_the_gaps(gaps):
    fit, data = gaps
    table = jm.fitted_trajectories(fit, data.take([2, 1]), by_draw=True)
    c = [61 + np.log(4), 61.25 + np.log(4), 61, 61]
    assert_allclose(table["value"], [*c, 45, 56, 45 + 0.2 + 0.25, 56 + 0.4])
    assert table["time"].tolist() == [0, 0, 2, 2, 0, 0, 3, 3]
    with pytest.raises(jm.ModelError, match="known only at visits"):
        jm.fitted_trajectories(fit, data, [1, 2])
    with pytest.raises(jm.DataError, match="not those that the fit imputed"):
        jm.fitted_trajectories(fit, handmade.cohort())


def test_gaps_are_read_by_subject_and_time_in_any_order(gaps):
    fit, data = gaps
    turned = fit.isel({d: slice(None, None, -1) for d in fit["subject_draws"].dims if "gap" in d})
    assert not turned.identical(fit)
    tables = (jm.fitted_trajectories(own, data, by_draw=True) for own in (fit, turned))
    assert_allclose(*(table["value"] for table in tables))


def test_mean_trajectory_with_modelled_covariates(gaps):
    table = jm.mean_trajectory(gaps[0], {"age": 50, "dose": 3}, [1, 2])
    assert table[["arm", "sign"]].iloc[0].tolist() == ["new", 0]
    assert_allclose(table["value"], 50 + np.log(3))


@pytest.mark.parametrize(("left", "factor"), [("log(y)", 1), ("log(y / age)", 50)])
def test_the_original_scale_has_the_median_of_the_draws(left, factor):
    data = handmade.cohort(visits=VISITS.assign(y=np.arange(1.0, 9)))
    fit = marker_fit(jm.Marker(f"{left} ~ time + age"), {"age": 0}, data)
    effects = handmade.effects_of(fit, np.zeros((3, 4, 1)), [0, 1, 2])
    fit = handmade.with_draws(fit, {("m", "Intercept"): [0, 1, 5]}, effects)
    table = jm.mean_trajectory(fit, {"age": 50}, TIMES, scale="original")
    assert_allclose(table["value"], factor * np.exp(1 + TIMES))
    table = jm.fitted_trajectories(fit, data.select("b"), [2], scale="original", by_draw=True)
    assert table.columns.tolist() == ["id", "marker", "time", "draw", "value"]
    assert_allclose(table["value"], factor * np.exp([2, 3, 7]))
    ax = jm.plots.fitted_trajectories(fit, data, "b", scale="original", ax=Figure().subplots())
    assert ax.get_ylabel() == "y"
    assert_allclose(ax.lines[1].get_ydata(), data.select("b").measurements["y"])
    assert jm.plots.mean_trajectory(fit, scale="original", ax=ax).get_ylabel() == "y"
