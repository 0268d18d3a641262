"""Covariates that are known at visits or exams, formulas from R, and the advice about them."""

import re

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm


@pytest.fixture
def study(tables):
    subjects, measurements, _ = tables
    return subjects.assign(status=np.resize([0, 1], 60)), measurements


def model(marker="log(psa) ~ time", hazard="value(y)", random="1"):
    events = {"death": jm.Event(hazard, jm.Exponential())}
    return jm.JointModel({"y": jm.Marker(marker, random)}, events)


def refusal(make, *arguments):
    with pytest.raises((jm.ModelError, jm.DataError)) as caught:
        make(*arguments)
    return str(caught.value)


@pytest.mark.parametrize("term", ["age_now", "step(age_now)"])
@pytest.mark.parametrize(("per_year", "rounded"), [(1, False), (1, True), (365.25, False)])
def test_age_at_each_visit_goes_on_rising(study, term, per_year, rounded):
    subjects, visits = study
    age = subjects["age"].to_numpy()[visits["id"] - 1] + visits["time"]
    visits = visits.assign(
        age_now=np.floor(age) if rounded else age, time=visits["time"] * per_year
    )
    subjects = subjects.assign(time=subjects["time"] * per_year)
    said = refusal(model(f"log(psa) ~ {term}").prior_table, jm.Cohort(subjects, visits))
    start, code = re.search(r"which is (.*), and write (I\(.*?\)) ", said).groups()
    subjects["start_value"] = visits.eval(start).groupby(visits["id"]).first().to_numpy()
    cohort = jm.Cohort(subjects, visits)
    values = {("y", "Intercept"): -5, ("y", code): 0.1, ("y", "sigma"): 1}
    values |= {("random", "covariance"): [[1]], ("death", "value(y)"): 0, ("death", "log_rate"): -9}
    fit = model(f"log(psa) ~ {code}").at(values, cohort)
    forecast = jm.predict_marker(fit, cohort.select(1), per_year, [per_year, 5 * per_year])
    assert np.diff(forecast["value"]) == pytest.approx(0.4, abs=1e-4)


def test_a_ready_made_function_of_the_time(study):
    subjects, visits = study
    cohort = jm.Cohort(subjects, visits.assign(squared=visits["time"] ** 2))
    assert "I(time**2)" in refusal(model("log(psa) ~ time + squared").prior_table, cohort)


def test_a_baseline_covariate_with_gaps_is_not_told_to_be_a_step(study):
    subjects, visits = study
    weight = pd.Series(subjects["age"].to_numpy()[visits["id"] - 1]).mask(visits.index % 7 == 0)
    cohort = jm.Cohort(subjects, visits.assign(weight=weight))
    said = refusal(model(hazard="weight").prior_table, cohort)
    code = re.search(r"as with (.*?\.first\(\))", said)[1]
    moved = eval(code, {"measurements": cohort.measurements})
    np.testing.assert_array_equal(moved, subjects["age"])


@pytest.mark.parametrize(
    ("term", "column", "records", "before"),
    [
        ("step(dose, before=0)", "", [2.0, 1.0], [0, 0, 0]),
        ("step(dose, before=first)", "", [2.0, 1.0], [1, 3, 0]),
        ("step(dose, before=0)", "", [1.0, 1.0], [0, 0, 0]),
        ('step(dose, before="none")', "[T.some]", ["some", "some"], [0, 0, 0]),
    ],
)
@pytest.mark.parametrize("everyone", [False, True])
def test_a_value_before_the_first_record(term, column, records, before, everyone):
    subjects = pd.DataFrame({"id": [1, 2, 3], "time": 4.0, "status": [1, 0, 1], "first": [1, 3, 0]})
    visits = pd.DataFrame({"id": [1, 2, 3], "time": [1.0, 2.5, 4], "dose": [*records, records[0]]})
    cohort = jm.Cohort(subjects, visits[: 2 + everyone])
    own = jm.JointModel(events={"death": jm.Event(term, jm.Exponential())})
    name = next(key for key in own.prior_table(cohort).index if "dose" in key[1])
    assert name[1].endswith(column)
    fit = own.at({name: 0.5, ("death", "log_rate"): -2}, cohort)
    after = np.array([1.0 if isinstance(x, str) else x for x in [*records, before[2]]])
    early, late = np.exp(-2 + 0.5 * np.array([before, after]))
    change = np.array([1, 2.5, 4])
    expected = [1, 0, 1] * np.log(late) - early * change - late * (4 - change)
    np.testing.assert_allclose(jm.held_out_score(fit, cohort).elpd_i, expected, atol=1e-9)
    at_entry = jm.cumulative_incidence(fit, times=[1], over=cohort)["risk"].item()
    assert at_entry == pytest.approx(np.mean(1 - np.exp(-early)))


def test_a_step_with_no_first_value_is_told_of_before(study):
    subjects, visits = study
    cohort = jm.Cohort(subjects, visits.assign(dose=visits["psa"].where(visits["time"] > 0)))
    assert "step(dose, before=0)" in refusal(model(hazard="step(dose)").prior_table, cohort)
    said = refusal(model(hazard='step(dose, before="none")').prior_table, cohort)
    assert "'dose' holds numbers" in said


def test_a_column_of_exams_as_a_marker(tables):
    subjects, visits, exams = tables
    rng = np.random.default_rng(2)
    exams = exams.assign(cores=rng.integers(8, 14, len(exams)), ill=rng.integers(0, 5, len(exams)))
    exams.loc[::9, "ill"] = np.nan
    visits = visits.assign(weight=subjects.pop("age").to_numpy()[visits["id"] - 1])
    markers = {
        "psa": jm.Marker("log(psa) ~ time"),
        "ill": jm.Marker("ill ~ time + weight", family=jm.Binomial("cores")),
    }
    hazard = "weight + value(ill)", jm.Exponential()
    events = {
        "progression": jm.HiddenEvent(*hazard, sensitivity=0.8),
        "treatment": jm.Event(*hazard),
    }
    copied = pd.concat([visits, exams.drop(columns="positive")]).drop(columns="weight")
    by_hand = subjects.assign(weight=visits.groupby("id")["weight"].first().to_numpy())
    cohorts = jm.Cohort(subjects, visits, exams), jm.Cohort(by_hand, copied, exams)
    own = jm.JointModel(markers, events)
    pd.testing.assert_frame_equal(*map(own.prior_table, cohorts))
    values = pd.Series(0.01, jm.summary(own.sample_prior(cohorts[1], draws=4), baseline=True).index)
    values[[key for key in values.index if key[1].startswith(("sd", "sigma"))]] = 0.5
    fit = own.at(values, cohorts[1])
    for call in (
        lambda c: jm.held_out_score(fit, c).elpd_i,
        lambda c: jm.predict_risk(fit, c, 1.2, [3])["risk"],
    ):
        np.testing.assert_allclose(*map(call, cohorts), rtol=1e-9)


@pytest.mark.parametrize(
    ("part", "formula", "remedy"),
    [
        ("marker", "log(psa) ~ time + (1 | centre)", "C(centre) in the fixed formula"),
        ("marker", "log(psa) ~ time + (1 + time | id)", "random='1 + time'"),
        ("random", "time || id", "random='time'), whose effects are always correlated"),
        ("random", "~ ns(time, df=2) | id", "random='ns(time, df=2)'"),
        ("hazard", "age + (1 | centre)", "strata(centre) for a baseline in each"),
        ("hazard", "age + cluster(id)", "frailty=True"),
        ("hazard", "Surv(time, status) ~ age", "has only its terms"),
        ("hazard", "as.factor(grade)", "C(x)"),
        ("hazard", "centre %in% z", 'I((x == "a") | (x == "b"))'),
        ("marker", "log(psa) ~ ns(time, knots=c(1, 3))", "knots=[1, 3]"),
        ("marker", "log(psa) ~ ns(time, df=3, Boundary.knots=[0, 8])", "boundary=[0, 10]"),
        ("marker", "log(psa) ~ splines::ns(time, 3)", "package's name"),
        ("marker", "log(psa) ~ time + strata(centre)", "write C(centre)"),
        ("hazard", "strata(sex):strata(centre)", "write strata(sex) + strata(centre)"),
    ],
)
def test_formulas_from_r_get_their_translation(part, formula, remedy):
    said = refusal(lambda: model(**{part: formula}))
    assert remedy in said
    assert "Q(" not in said


def test_bars_and_r_words_in_their_place_pass(study):
    subjects, visits = study
    cohort = jm.Cohort(subjects.assign(**{"a|b c(1, 2)": subjects["age"]}), visits)
    hazard = 'I((grade < 2) | (age > 70)) + Q("a|b c(1, 2)") + C(centre, levels=["b", "a"])'
    assert len(model(hazard=hazard).prior_table(cohort).loc["death"]) == 5


def test_a_number_taken_from_the_response(study):
    cohort = jm.Cohort(*study)
    assert "write I(psa - 1)" in refusal(model("psa - 1 ~ time").prior_table, cohort)
    shifted = cohort.with_column("measurements", "psa", cohort.readings("psa").lower - 1)
    expected = model("psa ~ time").prior_table(shifted)
    pd.testing.assert_frame_equal(model("I(psa - 1) ~ time").prior_table(cohort), expected)


def test_an_effect_by_stratum(study):
    said = refusal(model, "log(psa) ~ time", "age * strata(sex)")
    formula = said.split("write ")[1].rstrip(".")
    terms = model(hazard=formula).prior_table(jm.Cohort(*study)).loc["death"].index
    assert set(terms) == {"age", "age:C(sex)[T.m]", "log_rate[f]", "log_rate[m]"}


def test_a_category_of_the_time(study):
    subjects, visits = study
    cohort = jm.Cohort(subjects, visits.assign(time=np.floor(visits["time"])))
    said = refusal(model("log(psa) ~ C(time)").prior_table, cohort)
    assert "ns(time, df=3)" in said
    steps = said.split("for steps ")[1].rstrip(".")
    assert len(model(f"log(psa) ~ {steps}").prior_table(cohort).loc["y"]) == 4


def test_a_logarithm_of_a_reading_of_0(study):
    subjects, visits = study
    visits.loc[3, "psa"] = 0
    said = refusal(model().prior_table, jm.Cohort(subjects, visits))
    limits = eval(re.search(r"limits=(.*}})", said)[1])
    written = visits.astype({"psa": object}).replace({"psa": {0: "<0.05"}})
    cohorts = jm.Cohort(subjects, visits, limits=limits), jm.Cohort(subjects, written)
    pd.testing.assert_frame_equal(*map(model().prior_table, cohorts))


def test_a_dose_that_is_raised_at_a_steady_pace_is_a_step():
    subjects = pd.DataFrame({"id": [1, 2], "time": [6.0, 5], "status": [1, 0]})
    visits = pd.DataFrame({"id": np.repeat([1, 2], 4), "time": [0, 1, 2, 3] * 2})
    own = jm.JointModel(events={"death": jm.Event("step(x)", jm.Exponential())})
    cohort = jm.Cohort(subjects, visits.assign(x=10 * visits["time"]))
    fit = own.at({("death", "step(x)"): np.log(2) / 10, ("death", "log_rate"): 0}, cohort)
    np.testing.assert_allclose(jm.held_out_score(fit, cohort).elpd_i, [np.log(8) - 31, -23])
    months = jm.Cohort(subjects, visits.assign(x=12 * visits["time"] + visits["id"]))
    assert "runs with the clock" in refusal(own.prior_table, months)
