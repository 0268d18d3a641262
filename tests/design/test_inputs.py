"""Users' tables, from a description to the likelihood."""

import numpy as np
import pandas as pd
import pytest

import mcicjm as jm
from mcicjm.design import Design, make_arrays, plan_priors
from mcicjm.design.parameters import ONE
from mcicjm.likelihood import Evaluator

RICH = {
    "marker": "log(psa) ~ ns(time, df=2) + center(age) + centre",
    "hazard": "sex + ns(age, df=2) + value(psa)",
}


def log_likelihood(design, cohort):
    """By the subjects' age, which identifies them, at arbitrary parameters and effects."""
    cohort = design.conform(cohort)
    parameters = np.random.default_rng(0).uniform(0.1, 0.3, len(design.layout))
    parameters[:2] = np.arange(2) == ONE
    age = cohort.variable("age")[1].to_numpy()
    evaluator = Evaluator(make_arrays(design, cohort))
    run = evaluator.function([evaluator.density.of_readings() + evaluator.density.of_events()])
    return pd.Series(run(parameters, 0.1 * np.array([np.sin(age), np.cos(age)]))[0], age)


def shuffled(tables, rng):
    return [
        t.sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng) for t in tables
    ]


def with_ids(convert):
    return lambda tables, rng: [t.assign(id=convert(t["id"])) for t in shuffled(tables, rng)]


def in_words(tables, rng):
    subjects, measurements, exams = tables
    status = rng.choice(["", " "], len(subjects)) + subjects["status"].str.upper()
    results = exams["positive"].map({True: "Positive ", False: "neg"})
    return subjects.assign(status=status), measurements, exams.assign(positive=results)


RESTATEMENTS = {
    "shuffled": shuffled,
    "text ids": with_ids(lambda id: "é " + id.astype(str)),
    "categorical ids": with_ids(lambda id: (1000 - id).astype("category")),
    "float ids": with_ids(lambda id: id * 1.0),
    "nullable": lambda tables, rng: [t.convert_dtypes() for t in tables],
    "objects": lambda tables, rng: [t.astype(object) for t in tables],
    "text": lambda tables, rng: [t.astype(str) for t in tables],
    "categorical": lambda tables, rng: [t.astype("category") for t in tables],
    "empty rows": lambda tables, rng: [t.reindex(range(-2, len(t))).assign(x=None) for t in tables],
    "words": in_words,
    "covariates at visits": lambda tables, rng: [
        tables[0].drop(columns=["age", "sex"]),
        tables[1].merge(tables[0][["id", "age", "sex"]]),
        tables[2],
    ],
}


@pytest.mark.parametrize("name", RESTATEMENTS)
def test_restating_the_tables_changes_nothing(tables, model_of, name):
    model, tidy = model_of(**RICH), jm.Cohort(*tables)
    restated = jm.Cohort(*RESTATEMENTS[name](tables, np.random.default_rng(1)))
    pd.testing.assert_frame_equal(model.prior_table(restated), model.prior_table(tidy))
    ours, expected = (log_likelihood(*Design.learn(model, c)) for c in (restated, tidy))
    pd.testing.assert_series_equal(ours.sort_index(), expected.sort_index(), rtol=1e-10)


@pytest.mark.parametrize("baseline", [jm.PSpline(df=6), jm.Weibull(), jm.PiecewiseConstant(3)])
@pytest.mark.parametrize("seed", range(2))
def test_units_change_neither_priors_nor_likelihood(tables, model_of, baseline, seed):
    """The same quantiles of the default priors must give the same likelihood, up to Jacobians."""
    subjects, measurements, exams = tables

    def at_prior_quantiles(per_year, per_psa, per_age, shift):
        cohort = jm.Cohort(
            subjects.assign(
                time=subjects["time"] * per_year, age=subjects["age"] * per_age + shift
            ),
            measurements.assign(
                time=measurements["time"] * per_year, psa=measurements["psa"] * per_psa
            ),
            exams.assign(time=exams["time"] * per_year),
        )
        hazard = f"age + value(psa) + change(psa, {per_year}) + area(psa)"
        model = model_of("psa ~ time + I(time**2) + age", hazard, baseline=baseline)
        arrays = make_arrays(*Design.learn(model, cohort))
        plan, design, rng = plan_priors(arrays), arrays.design, np.random.default_rng(0)
        vector = (np.arange(len(design.layout)) == ONE) * 1.0
        for source in plan.sources:
            given, step = source.unknown.prior.parameters, rng.uniform(0.02, 0.1)
            value = given.get("mu", 0) + given.get("sigma", 1) * step
            value = np.exp(value) if source.unknown.prior.distribution == "LogNormal" else value
            for place, weight in source.moves.items():
                vector[place] += weight * value
        for moves in (moves for wiggles in plan.wiggles for moves in wiggles.moves):
            vector[list(moves)] += 0.1 * rng.normal() * np.array(list(moves.values()))
        effects = vector[design.sds, None] * rng.normal(size=(2, len(cohort)))
        evaluator = Evaluator(arrays)
        density = evaluator.density
        readings, events = evaluator.function([density.of_readings(), density.of_events()])(
            vector, effects
        )
        exact = np.asarray(cohort.status == "treatment")
        return readings + 6 * np.log(per_psa), events + exact * np.log(per_year)

    rng = np.random.default_rng(seed)
    units = [365.25, 12][seed], [1e6, 1e-5][seed], 10 ** rng.uniform(-3, 3), rng.uniform(0, 100)
    np.testing.assert_allclose(
        at_prior_quantiles(*units), at_prior_quantiles(1, 1, 1, 0), rtol=1e-6
    )


def test_new_data_reuse_what_the_fit_learnt(tables, cohort, model_of):
    design = Design.from_json(Design.learn(model_of(**RICH), cohort)[0].to_json())
    whole = log_likelihood(*Design.learn(model_of(**RICH), cohort))
    for ids in ([1], [2], cohort.ids[cohort.subjects["centre"] == "c"]):
        part = jm.Cohort(*(t[t["id"].isin(ids)] for t in tables), unit="years")
        for new in (part, part.in_unit("days")):
            found = log_likelihood(design, new)
            np.testing.assert_allclose(found, whole[found.index], rtol=1e-9)

    for column, value, message in [
        ("centre", "d", "'d', which the fit has not seen"),
        ("centre", 1, "which the fit has not seen"),
        ("age", "old", "held numbers in the fit"),
        ("age", np.nan, "'age' is missing"),
    ]:
        with pytest.raises(jm.DataError, match=message):
            make_arrays(
                design, design.conform(cohort.select(1).with_column("subjects", column, [value]))
            )


def test_subjects_without_rows_stay_and_every_observed_value_is_used(tables, model_of):
    subjects, measurements, exams = tables
    measurements = measurements[measurements["id"] != 1].copy()
    measurements.loc[measurements.index[:3], "psa"] = np.nan
    measurements.loc[measurements.index[6], "time"] = -1.0
    cohort = jm.Cohort(subjects, measurements, exams[exams["id"] != 1])
    design, _ = Design.learn(model_of(**RICH), cohort)
    assert len(make_arrays(design, cohort).rows[0]) == len(measurements) - 3
    assert np.isfinite(log_likelihood(design, cohort)).sum() == len(subjects)


def test_one_error_lists_problems_of_every_kind(tables, model_of):
    subjects, measurements, exams = tables
    subjects = subjects.assign(
        status=subjects["status"].replace("treatment", "died"),
        year=subjects["year"].mask(subjects["id"] == 4),
    )
    cohort = jm.Cohort(subjects, measurements.assign(psa=0.0), exams)
    with pytest.raises(jm.DataError) as refusal:
        model_of("log(psa) ~ tim + log(age - 60)", "year + value(pas)").prior_table(cohort)
    for part in ["censored=", "'log(psa)'", "'tim'", "log(age - 60)", "'pas'", 'missing="model"']:
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("table", "column", "value", "message"),
    [
        (0, "age", np.inf, "infinite"),
        (0, "age", ["<50", "61", "70"] * 20, "only in a marker"),
        (0, "age", "61,5", "decimal="),
        (0, "age", 60, "same in every row"),
        (0, "sex", ["f", "m", "m."] * 20, "differ only by"),
        (0, "sex", ["f", "m", "\uff4d"] * 20, "differ only by"),
        (0, "sex", "f", "only level"),
        (0, "status", "censored", "goes on after a positive"),
        (0, "status", "progression", "no positive result"),
        (1, "age", 60, "differs from subjects"),
        (1, "psa", np.nan, "no observed value"),
        (1, "psa", -1, "logarithm"),
    ],
)
def test_refused_columns(tables, model_of, table, column, value, message):
    tables = list(tables)
    tables[table] = tables[table].assign(**{column: value})
    with pytest.raises((jm.DataError, jm.ModelError), match=message):
        model_of(hazard="sex").prior_table(jm.Cohort(*tables))


def test_cohorts_with_nothing_to_fit(cohort, model_of):
    with pytest.raises(jm.DataError, match="no subjects"):
        model_of().prior_table(cohort.take([]))
    with pytest.raises(jm.DataError, match="'treatment' never occurs"):
        model_of().prior_table(cohort.take(np.flatnonzero(cohort.status != "treatment")))
    with pytest.raises(jm.DataError, match="Expected a Cohort"):
        model_of().prior_table(cohort.subjects)


def with_first_exam_positive(tables, time=None):
    """Subject 3, who is treated later, has a positive exam and then a negative one."""
    exams = tables[2].copy()
    exams.loc[2, ["time", "positive"]] = exams.loc[2, "time"] if time is None else time, True
    return jm.Cohort(*tables[:2], exams)


def test_after_a_positive(tables, model_of):
    cohort = with_first_exam_positive(tables)
    with pytest.raises(jm.DataError, match=r'id 3 goes on.*after_positive="stop"'):
        model_of().prior_table(cohort)
    _, stopped = Design.learn(model_of(exam={"after_positive": "stop"}), cohort)
    assert (stopped.status[2], stopped.exit_time[2]) == ("progression", cohort.exit_time[2] / 2)
    assert "Stopped 1 subject" in stopped.notes[-1]
    _, whole = Design.learn(model_of(exam={"after_positive": "continue"}), cohort)
    assert (whole.status[2], whole.exit_time[2]) == ("treatment", cohort.exit_time[2])


@pytest.mark.parametrize(
    ("time", "impossible", "cure", "message"),
    [
        (None, {"sensitivity": 1}, {"specificity": 0.99}, "irreversible"),
        (0.0, {}, {"prevalence": 0.05}, "not the original diagnosis"),
    ],
)
def test_impossible_histories(tables, model_of, time, impossible, cure, message):
    cohort, exam = (
        with_first_exam_positive(tables, time),
        {"after_positive": "continue"} | impossible,
    )
    with pytest.raises(jm.DataError, match=f"Id 3 .*{message}"):
        model_of(exam=exam).prior_table(cohort)
    assert np.isfinite(
        log_likelihood(*Design.learn(model_of(exam=exam | cure, **RICH), cohort))
    ).all()
