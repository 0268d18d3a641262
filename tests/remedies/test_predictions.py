"""Advice on predictions and simulations, followed to the letter, gives the closed form."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from remedies.following import (
    FLAT,
    E,
    M,
    S,
    cohort,
    edit,
    option,
    printed,
    refused,
    run,
    same,
    scores,
)
from scipy import stats

import mcicjm as jm

RATE = 0.1
Z = S.assign(z=S.x > 0)
PLAIN = {"exams": None, "censored": "onset"}
NEW = cohort(**PLAIN).select([1, 4])  # both are censored after time 2.5


def death(formula="1", values=(), new=None):
    values = {("death", "log_rate"): np.log(RATE)} | {
        ("death", k): v for k, v in dict(values).items()
    }
    return jm.JointModel(events={"death": jm.Event(formula, FLAT)}).at(
        values, new or cohort(**PLAIN)
    )


def onset(new=None, sensitivity=1):
    model = jm.JointModel(events={"onset": jm.HiddenEvent("1", FLAT, sensitivity=sensitivity)})
    return model.at({("onset", "log_rate"): np.log(RATE)}, new or cohort(censored="death"))


def marker(formula="y ~ 1", values=(), visits=M):
    """Readings with an SD of 1 around 2, and no random effects."""
    values = {("y", k): v for k, v in {"Intercept": 2, "sigma": 1, **dict(values)}.items()}
    return jm.JointModel({"y": jm.Marker(formula, "0")}).at(values, cohort(S, visits, None))


def within(span, rate=RATE):
    return -np.expm1(-rate * np.asarray(span))


def risks(*args, **options):
    return jm.predict_risk(*args, **options)["risk"]


@pytest.mark.parametrize(
    ("words", "bad", "good", "spans"),
    [
        ("as in times=[4, 6]", {"landmark": 2}, {"times": [4, 6]}, [2, 4, 2, 4]),
        ("use horizons=", {"landmark": 2, "times": 1}, {"times": None, "horizons": 1}, [1, 1]),
        ("go in times=", {"landmark": [2, 3, 4], "horizons": 1},
         {"landmark": 2, "times": [3, 4], "horizons": None}, [1, 2, 1, 2]),
        ("A dict or Series is read by id", {"landmark": pd.Series([1, 2]), "times": 5},
         {"landmark": {4: 2, 1: 1}}, [4, 3]),
        ("an array follows the order", {"landmark": pd.Series([1, 2]), "times": 5},
         {"landmark": [1, 2]}, [4, 3]),
        ("Give a number, a column", {"landmark": "2", "times": 5}, {"landmark": "w"},
         5 - S.w[[0, 3]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_landmarks_and_times(words, bad, good, spans):
    refused(words, risks, death(), NEW, **bad)
    same(risks(death(), NEW, **bad | good), within(spans))


def test_dates_as_landmarks():
    day = pd.to_datetime("2020-01-01")
    refused("only for a cohort made by Cohort.from_dates", risks, death(), NEW, day, 5)
    starts = pd.DataFrame({"id": [1, 2], "start": day + pd.to_timedelta([-365, 1], "D")})
    dated = jm.Cohort.from_dates(starts, origin="start")
    refused("as pd.to_datetime gives it", risks, death(), dated, "2020-01-01", 5)
    refused("id 2. Leave out…with cohort.select", risks, death(), dated, day, 5)
    refused("as pd.to_datetime gives them", risks, death(), dated.select(1), day, "2021-01-01")
    found = risks(death(), dated.select(1), day, pd.to_datetime("2021-01-01"))
    same(found, within(366 / 365.25))


def shifted(start, **options):
    subjects, exams = (t.assign(time=t.time + start) for t in (S, E))
    return cohort(
        subjects.assign(entry=start), None, **{"exams": exams, "entry_time": "entry"} | options
    )


def test_times_on_a_calendar():
    idata = death(new=shifted(2010.0625, **PLAIN))
    message = refused("risk within 5 of the start", jm.cumulative_incidence, idata, times=5)
    same(jm.cumulative_incidence(idata, **option(message, "times=2"))["risk"], within(5))
    refused("or times= to extrapolate to", jm.cumulative_incidence, idata, start=2030)
    with pytest.warns(jm.ExtrapolationWarning):
        same(jm.cumulative_incidence(idata, start=2030, times=2035)["risk"], within(5))


def test_a_hidden_event_needs_the_entry():
    idata, patient = (
        onset(shifted(60, censored="death")),
        pd.DataFrame({"id": [1], "time": 63, "e": 61}),
    )
    refused("Cohort(..., entry_time=)", risks, idata, jm.Cohort(patient), times=65)
    same(risks(idata, jm.Cohort(patient, entry_time="e"), times=65), within(4))


def test_another_unit_of_time():
    tables = [t.assign(time=t.time * 365.25) for t in (S, M)]
    in_days = cohort(*tables, **PLAIN, unit=None)
    message = refused("State the cohort's own unit", risks, death(), in_days, 0, 365.25)
    stated = cohort(*tables, **PLAIN, **option(message, "unit="))
    same(risks(death(), stated, 0, 365.25), within(1))
    unstated = death(new=cohort(**PLAIN, unit=None))
    refused("convert every time…say so by stating", risks, unstated, in_days, 0, 365.25)
    same(risks(unstated, cohort(**PLAIN, unit=None), 0, 1), within(1))
    with pytest.warns(jm.DataWarning, match="nothing was converted"):
        same(risks(unstated, stated, 0, 1), within(1))


@pytest.mark.parametrize(
    ("words", "subjects", "visits", "mend"),
    [
        ("as one of 'f', 'm' only if they mean the same", Z.replace({"m": "male"}), None,
         lambda subjects, _: subjects.replace({"male": "m"})),
        ("Code it as in the fit", S.assign(z=np.where(S.x > 0, "yes", "no")), None,
         lambda subjects, _: subjects.assign(z=subjects.z == "yes")),
        ("Give it as a column of subjects", S, M.assign(z=M.id.map(Z.set_index("id").z)[::4]),
         lambda subjects, visits: subjects.assign(z=visits.z.dropna().to_numpy())),
    ],
    ids=["level", "labels", "gaps"],
)  # fmt: skip
def test_covariates_as_in_the_fit(words, subjects, visits, mend):
    idata = death("z + sex", {"z": 0.5, "sex[T.m]": 1}, cohort(Z, **PLAIN))
    refused(words, risks, idata, cohort(subjects, visits, **PLAIN), 2, 3)
    found = risks(idata, cohort(mend(subjects, visits), visits, **PLAIN), 2, 3)
    same(found, within(1, RATE * np.exp((S.x > 0) / 2 + (S.sex == "m"))))


def test_a_new_category_is_left_out():
    idata = death("sex", {"sex[T.m]": 1})
    new = cohort(edit(S, 0, sex="other"), **PLAIN)
    refused("leave those subjects out", risks, idata, new, 0, 1)
    same(risks(idata, new.select([2, 3]), 0, 1), within(1, RATE * np.exp([1, 0])))


def test_risks_that_depend_on_exams():
    kinds = jm.By("type", {"targeted": 0.9, "random": 0.5})
    idata = onset(cohort(exams=E.assign(type="random"), censored="death"), kinds)
    new, asked = jm.Cohort(S[["id"]][:1]), {"landmark": 0, "times": 5}
    refused('apply only to kind="observed"', risks, idata, new, **asked, exams=[2])
    asked["kind"] = "observed"
    refused("their times as exams=, or [] for none", risks, idata, new, **asked)
    refused("exam={'type': ...}, one of 'targeted'", risks, idata, new, **asked, exams=[2])
    message = refused(
        "The times of exams go in exams=", risks, idata, new, **asked, exams=[2], exam=[2]
    )
    asked["exam"] = run(printed(message, '{"type"'))
    same(risks(idata, new, **asked, exams=[2]), 0.9 * within(2))
    same(risks(idata, new, **asked, exams=[]), 0)


def test_undetected_disease_and_plans():
    idata, new = onset(), jm.Cohort(S[["id"]][:1])
    refused("For the future, use predict_risk", jm.undetected_risk, idata, new, 1, 3)
    same(risks(idata, new, 1, 3), within(3))
    message = refused("Give a risk threshold=, as 0.1, or", jm.plan_exams, idata, new, 2)
    same(jm.plan_exams(idata, new, 2, exams=run(printed(message, "[3,")))["detected"], within(6))
    refused("until= and exams= count from the origin", jm.plan_exams, idata, new, 2, exams=[1])
    same(jm.plan_exams(idata, new, 2, exams=[2 + 1])["detected"], within(3))
    asked = {"landmark": 0, "threshold": 0.1, "until": 5}
    refused("Raise every=", jm.plan_exams, idata, new, **asked, every=1e-4)
    same(jm.plan_exams(idata, new, **asked, every=1)["times"][0], [2, 4])


def test_readings_to_come():
    idata = marker("y ~ dose", {"dose": 1})
    refused("See predict_marker and predict_crossing", risks, idata, NEW, 2, 3)
    refused("as in visit={'dose': ...}", jm.predict_marker, idata, NEW, 2, 3)
    same(jm.predict_marker(idata, NEW, 2, 3, visit={"dose": 3})["value"], 5)
    rule = jm.Threshold("y", 50, dating="confirmation", consecutive=1)
    found = jm.predict_crossing(idata, NEW, 2, 3, rule=rule, visit={"dose": 47})
    same(found["risk"], stats.norm.sf(1))


def test_a_threshold_on_the_scale_of_the_column():
    idata, new = marker("log(y) ~ 1"), jm.Cohort(S[["id"]][:1])
    logged, raw = (jm.Threshold("y", x, dating="first", consecutive=1) for x in (-1, np.exp(-1)))
    refused("on the scale of the column", jm.predict_crossing, idata, new, 0, 1, rule=logged)
    same(jm.predict_crossing(idata, new, 0, 1, rule=raw)["risk"], stats.norm.sf(-3))


def test_the_mean_of_a_response_with_no_original_scale():
    idata = marker("I(y / dose) ~ 1")
    message = refused("no original scale", jm.predict_marker, idata, NEW, 2, 3, scale="original")
    same(jm.predict_marker(idata, NEW, 2, 3, **option(message, "scale="))["value"], 2)


def test_a_plan_for_a_step_whose_gaps_are_modelled():
    visits = M.assign(copy=M.dose)
    new = cohort(S, visits, **PLAIN)

    def made(column):
        model = jm.JointModel(
            {"y": jm.Marker("y ~ dose", "0")},
            {"death": jm.Event(f"step({column})", FLAT)},
            missing={"dose": jm.Covariate("1", random="0")},
        )
        values = dict.fromkeys(model.prior_table(new).index, 1) | {("death", "log_rate"): -4}
        return model.at(values, new)

    asked = {"cohort": new.select(1), "landmark": 0, "times": S.time[0]}
    message = refused(
        "a copy of the column in step()", risks, made("dose"), **asked, steps="recorded"
    )
    rates = np.exp(M.dose[:4] - 4)
    same(risks(made("dose"), **asked, **option(message, "steps=")), within(S.time[0], rates[0]))
    same(risks(made("copy"), **asked, steps="recorded"), within(S.time[0], rates.mean()))


def simulated(idata, subjects=S[["id"]], **options):
    return jm.simulate(idata, subjects, random_seed=1, **options)


def test_schedules_of_a_simulation():
    refused("give their times as visits=, or [] for none", simulated, marker())
    same(simulated(marker(), visits=[0, 2]).cohort.visit_time, [0, 2] * len(S))
    refused("censoring= must say when to stop", simulated, marker(), visits=[])
    same(simulated(marker(), visits=[], censoring=3).cohort.exit_time, 3)
    refused("give their times as exams=, or []", simulated, onset())
    seen, truth = simulated(onset(), exams=[5])
    assert list(seen.status == "onset") == list(truth["onset"] <= 5)
    refused("Leave out exams=", simulated, death(), exams=[5], censoring=5)
    seen, truth = simulated(death(), censoring=5)
    same(seen.exit_time, np.minimum(truth["death"], 5))
    message = refused("or a distribution such as", simulated, death(), censoring=[1, 2])
    spread = run(printed(message, "stats.uniform"), stats=stats)
    assert (
        stats.kstest(
            simulated(marker(), visits=[], censoring=spread).cohort.exit_time, spread.cdf
        ).pvalue
        > 0.01
    )


def test_simulating_late_entrants():
    late = S[["id"]].assign(entry=4, end=4 + 2)
    asked = {"subjects": late, "entry_time": "entry"}
    refused("not a length of follow-up", simulated, death(), **asked, censoring=2)
    seen, truth = simulated(death(), **asked, censoring="end")
    same(seen.exit_time, np.minimum(truth["death"], 6))
    refused("Leave out entry_time=", simulated, death(), seen, entry_time="entry", censoring=6)
    same(simulated(death(), seen, censoring=6).cohort.exit_time, seen.exit_time)
    exams = pd.concat([S[["id"]].assign(time=time) for time in (2, 6)])
    refused("remove those rows", simulated, onset(), **asked, exams=exams)
    seen, truth = simulated(onset(), **asked, exams=exams[exams.time >= 4])
    assert list(seen.status == "onset") == list(truth["onset"] <= 6)


def test_simulating_a_cohort_in_another_unit():
    whole = cohort(**PLAIN)
    months = whole.in_unit("months")
    message = refused("schedules in years too", simulated, death(), months, censoring=60)
    converted = run(printed(message, "cohort.in_unit"), cohort=months)
    same(*(simulated(death(), one, censoring=5).cohort for one in (converted, whole)))


@pytest.mark.parametrize("response", ["sqrt(y)", "abs(y)"])
def test_simulating_a_transform_in_a_column_of_its_own(response):
    asked, low = {"visits": np.arange(9)}, {"Intercept": 0}
    refused(
        "a column of their own, and model that", simulated, marker(f"{response} ~ 1", low), **asked
    )
    own = marker("z ~ 1", low, M.assign(z=np.sqrt(M.y)))
    assert stats.kstest(simulated(own, **asked).cohort.measurements.z, "norm").pvalue > 0.01


def two_markers(second="z ~ 1"):
    markers = {"y": jm.Marker("y ~ 1", "0"), "z": jm.Marker(second, "0")}
    values = {(name, term): 1 for name in "yz" for term in ("Intercept", "sigma")}
    return jm.JointModel(markers).at(values, cohort(S, M.assign(z=M.dose), None))


def test_simulating_two_markers():
    refused("Give [] for one that is never measured", simulated, two_markers(), visits={"y": [1]})
    visits = simulated(two_markers(), visits={"y": [1], "z": []}).cohort.measurements
    assert visits[["y", "z"]].count().tolist() == [len(S), 0]
    refused("Give each use a column of its own", simulated, two_markers("log(y) ~ 1"), visits=[1])
    visits = simulated(two_markers("log(z) ~ 1"), visits=np.arange(9)).cohort.measurements
    assert stats.kstest(np.r_[visits.y, np.log(visits.z)] - 1, "norm").pvalue > 0.01


def test_a_marker_that_was_not_measured_is_an_empty_column():
    idata, new = two_markers(), cohort(S, M, None)
    refused("column 'z' in measurements, if only an empty one", scores, idata, new)
    found = scores(idata, cohort(S, M.assign(z=np.nan), None))
    same(found, stats.norm.logpdf(M.y, 1).reshape(-1, 4).sum(axis=1))


def test_the_examples_of_a_rule_and_a_visit():
    visits = M.assign(psa=M.y / 40, fasting=M.dose > 2)
    idata, new = (
        marker("psa ~ fasting", {"fasting": -1.8}, visits),
        jm.Cohort(S[["id"]][:1], visits[:1]),
    )
    message = refused("rule must be a Threshold", jm.predict_crossing, idata, new, 0, 1, rule=0.2)
    asked = {"times": [1, 2], "rule": run(printed(message, "Threshold("))}
    message = refused("one value per", jm.predict_crossing, idata, new, **asked, visit="fasting")
    found = jm.predict_crossing(idata, new, **asked, visit=run(printed(message, '{"fasting"')))
    same(found["risk"], [0, 0.25])


def test_plots_of_one_subject_and_of_one_marker():
    idata, ax = death(), Figure().subplots()
    refused("Choose one with cohort.select(id)", jm.plots.patient, idata, NEW, 2)
    refused("Raise until=", jm.plots.patient, idata, NEW.select(1), 2, until=1)
    jm.plots.patient(idata, NEW.select(1), 2, until=5, ax=ax)
    (curve,) = (line for line in ax.lines if line.get_label() == "death")
    same(curve.get_ydata(), within(curve.get_xdata() - 2))

    refused("Choose one of 'y', 'z' with marker=", jm.plots.mean_trajectory, two_markers())
    ax = jm.plots.mean_trajectory(two_markers(), marker="z", ax=Figure().subplots())
    same(ax.lines[0].get_ydata(), 1)

    plans = jm.plan_exams(onset(), jm.Cohort(S[["id"]][:2]), 0, exams=[2])
    refused("Choose the rows of one id", jm.plots.frontier, plans)
    ax = jm.plots.frontier(plans[plans.id == 1], ax=Figure().subplots())
    delay = 2 / within(2) - 1 / RATE
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, delay]], rtol=1e-3)
