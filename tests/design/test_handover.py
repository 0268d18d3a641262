"""A fit says what it needs, and notices a cohort in other units."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from evaluation import local_studies as study

import mcicjm as jm
from mcicjm.fits import design_of

FORMAT_1 = Path(__file__).parents[1] / "fits" / "format1.nc"
MODEL = jm.JointModel(
    {"y": jm.Marker("log(bili) ~ time", "time")},
    {"ill": jm.Event("log_psad + psad + age + arm + value(y)", jm.Exponential())},
)


def tables(seed, n=200):
    cohort, rng = study.cohort(n, seed), np.random.default_rng(seed)
    subjects = cohort.subjects.assign(
        log_psad=rng.normal(-2.3, 0.6, n), psad=rng.lognormal(-2, 0.8, n), age=rng.normal(62, 7, n)
    )
    return subjects, cohort.measurements.assign(bili=lambda table: np.exp(table["y"]))


def fit_of(unit="years", per_year=1.0):
    values = {key: value for key, value in study.values().items() if key != ("ill", "x")}
    values |= {("ill", t): 0.01 for t in ("log_psad", "psad", "age", "arm[T.b]", "arm[T.c]")}
    return MODEL.at(values, retimed(1, per_year, unit=unit))


def retimed(seed, factor, **options):
    return jm.Cohort(*(t.assign(time=t["time"] * factor) for t in tables(seed)), **options)


def test_model_of_gives_the_model_and_its_columns(tmp_path):
    jm.save(fit_of(), tmp_path / "fit.nc", subjects=False)
    model = jm.model_of(jm.load(tmp_path / "fit.nc"))
    assert model == MODEL
    assert dataclasses.replace(model, selection=False).events == MODEL.events
    assert model.columns["kind"].to_dict() == {
        **{("subjects", name): "number" for name in ("log_psad", "psad", "age")},
        **{("subjects", name): "category" for name in ("status", "arm")},
        **{
            (table, name): name for table in ("subjects", "measurements") for name in ("id", "time")
        },
        ("measurements", "bili"): "number",
    }
    rows = model.columns.to_dict("index")
    assert rows["subjects", "arm"]["levels"] == ("a", "b", "c")
    assert rows["measurements", "time"]["unit"] == "years"
    ends = [rows["subjects", "age"][end] for end in ("low", "median", "high")]
    assert ends == tables(1)[0]["age"].quantile([0.05, 0.5, 0.95]).round().tolist()


def test_a_fit_keeps_no_value_of_one_patient_and_no_range_of_a_few():
    subjects, visits = tables(1)
    kept = np.concatenate(list(design_of(fit_of()).ranges.values()))
    assert not np.isin(
        kept, [*subjects[["age", "psad", "log_psad"]].stack(), *visits["bili"]]
    ).any()
    assert design_of(study.truth(study.cohort(19, 1))).ranges == {}


@pytest.mark.parametrize("n", [1, 200])
@pytest.mark.parametrize(
    ("name", "change", "advice"),
    [
        ("log_psad", lambda v: v + np.log(100), "logarithm of values .* 100 times too large"),
        ("log_psad", np.exp, "logarithm not been taken"),
        ("psad", lambda v: v * 100, "100 times too large"),
        ("psad", lambda v: v / 1000, "1000 times too small"),
        ("age", lambda v: v * 12, "10 times too large"),
        ("age", lambda v: v - 62, "centred|too small"),
        ("bili", lambda v: v * 1000, "1000 times too large"),
    ],
)
def test_another_unit_is_suggested(n, name, change, advice):
    subjects, visits = tables(2)
    subjects.loc[0, ["log_psad", "psad", "age"]] = [-2.2, 0.14, 62.5]
    own = visits if name == "bili" else subjects
    own[name] = change(own[name])
    cohort = jm.Cohort(subjects, visits).take(range(n))
    if n == 1 and change is np.exp:  # 4 SDs from the mean, which one patient may well be
        assert design_of(fit_of()).conform(cohort)
        return
    with pytest.warns(jm.ExtrapolationWarning, match=f"'{name}' is .*({advice})"):
        jm.predict_risk(fit_of(), cohort, 1, [3])


def test_no_patient_cohort_landmark_or_profile_in_the_right_units_is_warned_of():
    fit, (subjects, visits) = fit_of(), tables(3, 3000)
    subjects.loc[0, "age"] = 30
    design, cohort = design_of(fit), jm.Cohort(subjects, visits)
    odd = {
        f(subjects[c]) for c in ("age", "psad", "log_psad", "time") for f in (np.argmin, np.argmax)
    }
    odd |= set(visits["id"].iloc[[visits["bili"].argmin(), visits["bili"].argmax()]])
    for positions in [*([k] for k in odd), [0] * 30, range(5), range(40), range(3000)]:
        assert len(design.conform(cohort.take(positions))) == len(positions)
    for landmark in (0, 0.1, 0.5, 2):
        design.conform(cohort.until(landmark))
    jm.baseline_hazard(fit, {"age": 0, "log_psad": 5})


@pytest.mark.parametrize(
    ("fitted", "given"),
    [("years", "months"), ("years", "days"), ("days", "years"), ("months", "years")],
)
def test_another_unit_of_time_is_refused_and_stating_it_mends_that(fitted, given):
    per_year = {"years": 1, "months": 12, "days": 365.25}
    design = design_of(fit_of(fitted, per_year[fitted]))
    with pytest.raises(jm.DataError, match="another unit of time") as refusal:
        design.conform(retimed(2, per_year[given]))
    (unit,) = re.findall(r"unit='(\w+)'", str(refusal.value))
    mended = design.conform(retimed(2, per_year[given], unit=unit))
    assert mended.exit_time == pytest.approx(retimed(2, per_year[fitted]).exit_time)


def test_a_fit_with_no_unit_refuses_too_and_warns_once_the_cohort_states_one():
    design = design_of(jm.load(FORMAT_1))
    cohort, _ = jm.datasets.simulate_surveillance(100, random_seed=1)
    days = cohort.in_unit("days")
    with pytest.raises(jm.DataError, match="The fit states no unit"):
        design.conform(jm.Cohort(days.subjects, days.measurements, days.exams))
    with pytest.warns(jm.DataWarning, match="nothing was converted"):
        design.conform(days)
