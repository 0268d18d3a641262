"""Each kind of trouble in users' tables, put to every public function that takes a cohort."""

import functools
import inspect
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hardening import study
from hardening.calls import (
    CALLS,
    CHOOSING,
    DESCRIBING,
    FITTING,
    PREDICTING,
    SCORING,
    STARTING,
    assert_same,
    ax,
    call,
    contents,
    no_sampling,
)
from hardening.study import changed
from hardening.test_other_tables import OTHERS

import mcicjm as jm

SUBJECTS, VISITS, EXAMS = study.tables()
# Id 6 has no measurement and id 4 no exam. Others have gaps, assay limits and an early reading.
VISITS = VISITS.astype({"psa": object})
VISITS.loc[[1, 5, 13, 17], "psa"] = [None, "< 2", "≤1.5", ">5"]
VISITS.loc[0, "time"] = -100 / 365.25
VISITS, EXAMS = VISITS[VISITS["id"] != 6], EXAMS[EXAMS["id"] != 4]
REFUSAL = (jm.DataError, jm.ModelError)


def cohort(subjects=SUBJECTS, visits=VISITS, exams=EXAMS, **options):
    return jm.Cohort(subjects, visits, exams, unit="years", **options)


def case_of(cohort):
    fit = study.made_up_fit(cohort)
    with no_sampling():
        return study.Case(cohort, fit, study.model(), loo=jm.loo(fit, cohort, samples=4))


@functools.cache
def tidy():
    return case_of(cohort())


@functools.cache
def expected(name):
    return call(name, tidy())


def refusal(name, case):
    try:
        call(name, case)
    except REFUSAL as error:
        return str(error)
    return "nothing was refused"


def public_functions():
    for prefix, module in {"": jm, "plots.": jm.plots, "datasets.": jm.datasets}.items():
        for name in module.__all__:
            found = getattr(module, name)
            if inspect.isfunction(found):
                yield prefix + name, found
            elif inspect.isclass(found):
                for own, method in inspect.getmembers(found, inspect.isroutine):
                    if not own.startswith("_") and hasattr(method, "__code__"):
                        yield f"{name}.{own}", method


def test_no_function_that_takes_data_is_left_out():
    marks = r"Cohort|DataFrame|Profiles|^(cohort|subjects|measurements|scores|table|profile)\b"
    taking = {
        name
        for name, function in public_functions()
        for parameter in inspect.signature(function).parameters.values()
        if re.search(marks, f"{parameter.name}: {parameter.annotation}")
        and parameter.annotation not in ("bool", "str")
    }
    assert taking == {*CALLS, *OTHERS}


@functools.cache
def untidy():
    """All at once: any order, index and dtype, text ids, words, and rows that do not count."""
    rng = np.random.default_rng(0)
    status = SUBJECTS["status"].replace("censored", "moved away").str.upper() + " "
    late = pd.DataFrame({"id": [3], "time": 50.0, "psa": 99.0})
    unread = pd.DataFrame({"id": [3], "time": 0.5, "positive": None})
    words = EXAMS["positive"].map({True: " Positive", False: "NEG"})
    tables = [
        SUBJECTS.assign(status=status).astype({"age": str, "sex": "category"}),
        pd.concat([VISITS, late]).convert_dtypes(),
        pd.concat([EXAMS.assign(positive=words), unread]).astype(object),
    ]
    tables = [
        table.assign(id=[f"pé {id:02d}" for id in table["id"]], **{"free text": "<b>1,5</b>"})
        .reset_index(drop=True)
        .reindex(range(-2, len(table)))
        .sample(frac=1, random_state=rng)
        .sample(frac=1, axis=1, random_state=rng)
        for table in tables
    ]
    before = [table.copy() for table in tables]
    found = cohort(*tables, censored="moved away", after_exit="drop", missing_result="skip")
    return case_of(found), tables, before


@pytest.mark.parametrize("name", CALLS)
def test_untidy_tables_give_the_same_result(name):
    case, tables, before = untidy()
    result = call(name, case)
    if name == "audit":
        result = result[result["column"] != "free text"]
    assert_same(result, expected(name))
    if isinstance(result, pd.DataFrame) and "id" in result:
        assert result["id"].tolist() == [f"pé {id:02d}" for id in expected(name)["id"]]
    for table, original in zip(tables, before, strict=True):
        pd.testing.assert_frame_equal(table, original)


@functools.cache
def in_days():
    found = jm.Cohort.from_dates(
        *study.dated([SUBJECTS, VISITS, EXAMS]), **study.DATES, unit="days"
    )
    return replace(tidy(), cohort=found, year=365.25)


# Columns that are in the cohort's unit of time, or that change with it.
TIMES = ["time", "times", "landmark", "until", "delay", "onset", "onset_lower", "onset_upper"]
TIMES += ["dated", "exam_time"]
DENSITIES = {"compare", "held_out_score", "information_criteria", "loo", "with_log_likelihood"}


@pytest.mark.parametrize("name", [*SCORING, *PREDICTING, *STARTING, "simulation_study"])
def test_dates_counted_in_days_are_converted_to_the_fits_years_or_refused(name):
    if name in ("simulate", "simulation_study", "refit_loo"):
        with pytest.raises(REFUSAL, match=r"in days|different outcomes"):
            call(name, in_days())
        return
    result, wanted = call(name, in_days()), expected(name)
    if name in DENSITIES:
        # The density of an exact time is per day.
        shift = np.where(tidy().cohort.status == "treatment", -np.log(365.25), 0)
        if name == "compare":
            result, wanted = result["elpd"].to_numpy(), wanted["elpd"].to_numpy() + shift.sum()
        elif name == "information_criteria":
            result, wanted = (
                [result["estimate"].to_numpy() + 2 * shift.sum()],
                [*wanted["estimate"]],
            )
        else:
            wanted = np.reshape(contents(wanted), (-1, study.N)) + shift
    elif name in ("accuracy", "score_risks", "validate"):
        result, wanted = (
            table[table.get("measure", table["event"]) != "epce"].drop(
                columns=["time", "landmark", "horizon", "log_score"], errors="ignore"
            )
            for table in (result, wanted)
        )
    elif (name in PREDICTING and name != "plots.patient") or name == "cumulative_incidence":
        result = result.assign(
            **{x: [np.divide(t, 365.25) for t in result[x]] for x in TIMES if x in result}
        )
    elif name == "score_exams":
        result = result.assign(exam_time=result["exam_time"] / 365.25)
    elif name == "plots.patient":
        result, wanted = ([line.get_ydata() for line in x.lines] for x in (result, wanted))
    assert_same(result, wanted, 1e-7)


@pytest.mark.parametrize("name", CALLS)
def test_subjects_stay_whose_records_are_sparse_or_beyond_assay_limits(name):
    result = expected(name)
    if name not in ("derive_endpoint", "simulate"):  # open bounds, and events that never come
        assert not any(isinstance(cell, float) and np.isinf(cell) for cell in contents(result))
    if isinstance(result, pd.DataFrame) and "id" in result:
        lacking = {"marker_residuals": {6}, "score_exams": {4}}.get(name, set())
        assert set(result["id"]) == set(SUBJECTS["id"]) - lacking
        assert result.filter(["mean", "quantile_residual", "value"]).notna().any().all()
    elif hasattr(result, "elpd_i"):
        assert np.isfinite(result.elpd_i).sum() == study.N
    elif name != "audit":
        assert contents(result)


FIRST_VISIT = (VISITS["id"] == 3) & (VISITS["time"] == 0)
# Only the fitted cohort will do for these, so they may refuse another for that reason instead.
NEED_THE_FITTED = {"check_sensitivity", "compare", "information_criteria", "loo"}
WHOLE = {*FITTING, *CHOOSING, *SCORING}
READINGS = WHOLE | {*PREDICTING}
COVARIATES = READINGS | {*STARTING}
OF_PSA = READINGS | {"derive_endpoint", "endpoint_table", "plots.trajectories"}


def positive_at_zero():
    subjects = changed(changed(SUBJECTS, "time", 0.0), "status", "progression")
    exam = pd.DataFrame({"id": [3], "time": 0.0, "positive": True})
    exams = pd.concat([EXAMS[EXAMS["id"] != 3], exam])
    return cohort(subjects, VISITS[(VISITS["id"] != 3) | FIRST_VISIT], exams)


def first_reading(value):
    return cohort(visits=VISITS.assign(psa=VISITS["psa"].astype(object).mask(FIRST_VISIT, value)))


# The trouble, what its refusal says, and the functions that read the part that has it.
TROUBLES = {
    "a bare table": (lambda: SUBJECTS, "a Cohort", {*CALLS} - {"simulate"}),
    "no subjects": (lambda: cohort().take([]), "no subjects|no rows|another for", {*CALLS}),
    "a status with no event": (
        lambda: cohort(changed(SUBJECTS, "status", "moved")),
        r"'moved' in subjects \(id 3\).*censored=",
        WHOLE,
    ),
    "a status against the exams": (
        lambda: cohort(changed(SUBJECTS, "status", "progression")),
        "Id 3 .* no positive result",
        WHOLE,
    ),
    "a record that goes on after a positive": (
        lambda: cohort(exams=changed(EXAMS, "positive", True)),
        "id 3 goes on.*after_positive=",
        WHOLE,
    ),
    "a positive at time 0": (positive_at_zero, "Id 3 .*not the original diagnosis", READINGS),
    "a variable in two tables": (
        lambda: cohort(visits=VISITS.assign(age=50.0)),
        r"measurements\['age'\] differs from subjects",
        COVARIATES - {"simulate"},
    ),
    "a name in no table": (
        lambda: cohort(SUBJECTS.rename(columns={"age": "Age"})),
        "Did you mean 'Age'",
        COVARIATES,
    ),
    "a name with a dot": (
        lambda: cohort(SUBJECTS.rename(columns={"age": "age.years"})),
        r'Q\("age.years"\)',
        COVARIATES,
    ),
    "a decimal comma in a covariate": (
        lambda: cohort(changed(SUBJECTS, "age", "61,5")),
        r"\(id 3\).*decimal=",
        COVARIATES,
    ),
    "a limit in a covariate": (
        lambda: cohort(changed(SUBJECTS, "age", "<50")),
        "only in a marker|held numbers in the fit",
        COVARIATES,
    ),
    "a gap in a covariate": (
        lambda: cohort(changed(SUBJECTS, "age", np.nan)),
        "id 3.*missing=",
        COVARIATES,
    ),
    "an infinite covariate": (
        lambda: cohort(changed(SUBJECTS, "age", np.inf)),
        r"infinite.*\(id 3\)",
        COVARIATES,
    ),
    "an unseen level": (
        lambda: cohort(changed(SUBJECTS, "sex", "x")),
        "'x', which the fit has not seen",
        COVARIATES - {*FITTING, *CHOOSING, "refit_loo"},
    ),
    "zero under a logarithm": (lambda: first_reading(0), "id 3.*logarithm", READINGS),
    "an infinite reading": (lambda: first_reading(np.inf), r"infinite.*\(id 3\)", OF_PSA),
    "a decimal comma in a reading": (lambda: first_reading("1,5"), "decimal=", OF_PSA),
    "a constant covariate": (
        lambda: cohort(SUBJECTS.assign(age=60.0)),
        "same in every row",
        {*FITTING},
    ),
    "an event that never occurs": (
        lambda: cohort(SUBJECTS.replace({"status": {"treatment": "censored"}})),
        "'treatment' never occurs",
        {*FITTING},
    ),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_every_function_that_would_read_it_refuses(trouble):
    make, message, readers = TROUBLES[trouble]
    case = replace(tidy(), cohort=make())
    for name in sorted(readers):
        also = "|not the cohort that was fitted" * (name in NEED_THE_FITTED)
        assert re.search(f"(?s){message}{also}", refusal(name, case)), name


@pytest.mark.parametrize("name", DESCRIBING)
def test_a_column_that_a_function_does_not_read_may_hold_anything(name):
    case = replace(tidy(), cohort=cohort(changed(SUBJECTS, "age", "61,5")))
    assert_same(call(name, case), expected(name))


@pytest.mark.parametrize("name", FITTING)
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (study.model(hazard="age + I(2 * age)"), "I(2 * age)"),
        (
            replace(study.model(), priors={("psa", "sgima"): jm.Prior("HalfNormal", sigma=1)}),
            "('psa', 'sigma')",
        ),
    ],
    ids=["collinear", "a prior for nothing"],
)
def test_models_that_cannot_be_fitted_are_refused_before_sampling(name, model, message):
    with pytest.raises(REFUSAL, match=re.escape(message)):
        call(name, replace(tidy(), model=model))


@pytest.mark.parametrize("name", sorted(READINGS - NEED_THE_FITTED - {"sweep_sensitivity"}))
def test_a_history_that_the_stated_accuracy_rules_out(name):
    model = study.model(sensitivity=1, after_positive="continue")
    values = {key: x for key, x in study.values().items() if key[1] != "sensitivity"}
    fit = tidy().fit.copy()
    fit["posterior"].attrs = model.at(values, cohort())["posterior"].attrs
    early = pd.DataFrame({"id": [3, 3], "time": [0.2, 0.4], "positive": [True, False]})
    case = replace(tidy(), cohort=cohort(exams=pd.concat([EXAMS, early])), fit=fit, model=model)
    with pytest.raises(jm.DataError, match=r"Id 3 .*impossible"):
        call(name, case)


@pytest.mark.parametrize("name", sorted(NEED_THE_FITTED))
def test_other_labels_make_another_cohort(name):
    case = replace(tidy(), cohort=cohort(changed(SUBJECTS, "sex", "m")))
    with pytest.raises(jm.DataError, match=r"not the cohort that was fitted.*'sex'"):
        call(name, case)


ONE = {"draws": 1, "samples": 4}
# Each function that answers for chosen times, given a fit, a cohort and the times.
AT_TIMES = {
    "baseline_hazard": lambda fit, _, times: jm.baseline_hazard(fit, times=times),
    "cumulative_incidence": lambda fit, c, times: jm.cumulative_incidence(fit, None, times, over=c),
    "fitted_trajectories": jm.fitted_trajectories,
    "mean_trajectory": lambda fit, _, times: jm.mean_trajectory(fit, None, times),
    "predict_crossing": lambda fit, c, times: jm.predict_crossing(
        fit, c, 1, times, rule=study.RULE
    ),
    "predict_marker": lambda fit, c, times: jm.predict_marker(fit, c, 1, times),
    "predict_risk": lambda fit, c, times: jm.predict_risk(fit, c, 1, times),
    "score_risks": lambda fit, c, times: jm.score_risks(fit, c, 1, times),
}
UNTIL = {
    "exam_frontier": lambda fit, c, t: jm.exam_frontier(fit, c, 1, until=t[0], every=2, **ONE),
    "plan_exams": lambda fit, c, t: jm.plan_exams(fit, c, 1, threshold=0.1, until=t[0], **ONE),
    "plots.patient": lambda fit, c, t: jm.plots.patient(fit, c, 1, until=t[0], ax=ax()),
}


@pytest.mark.parametrize("name", AT_TIMES | UNTIL)
def test_a_time_past_the_fitted_follow_up_is_answered_with_a_warning(name):
    fit, one = tidy().fit.isel(draw=[0]), tidy().cohort.take(0)
    with pytest.warns(jm.ExtrapolationWarning, match="past the longest follow-up"):
        assert contents((AT_TIMES | UNTIL)[name](fit, one, [8.0]))


@pytest.mark.parametrize("name", AT_TIMES)
def test_a_request_too_large_for_memory_is_refused(name):
    times = np.linspace(2, 4.5, 2_000_000)
    with pytest.raises(REFUSAL, match=r"GB.*fewer"):
        AT_TIMES[name](tidy().fit, tidy().cohort, times)


def seeded_functions():
    return {
        name: function
        for name, function in public_functions()
        if name in CALLS and "random_seed" in inspect.signature(function).parameters
    }


@pytest.mark.parametrize("name", seeded_functions())
def test_a_bad_seed_is_refused(name, monkeypatch):
    owner, _, own = name.rpartition(".")
    function = seeded_functions()[name]

    def with_bad_seed(*args, **options):
        return function(*args, **options | {"random_seed": -1.5})

    monkeypatch.setattr(getattr(jm, owner) if owner else jm, own, with_bad_seed)
    with pytest.raises(jm.ModelError, match="random_seed must be"):
        call(name, tidy())


@pytest.mark.parametrize("name", [*FITTING, *SCORING])
def test_a_misspelt_option_is_refused_where_any_would_be_passed_on(name, monkeypatch):
    function = dict(public_functions())[name]
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    passes_on = inspect.Parameter.VAR_KEYWORD in kinds
    owner, _, own = name.rpartition(".")
    target = getattr(jm, owner) if owner else jm
    monkeypatch.setattr(target, own, lambda *args, **options: function(*args, **options, drawz=5))
    error, message = (jm.ModelError, "Did you mean 'draws'") if passes_on else (TypeError, "drawz")
    with pytest.raises(error, match=message):
        call(name, tidy())
