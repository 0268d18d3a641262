import numpy as np
import patsy
import pytest

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.design.formulas import products
from mcicjm.design.splines import natural_spline

INPUT_ERRORS = (jm.DataError, jm.ModelError)


@pytest.mark.parametrize(
    "formula",
    [
        "time * sex + age",
        "0 + centre + centre:time",
        "sex * centre * time",
        "sex:centre",
        "0 + sex:centre",
        "(age + sex + time)**2 - age:time",
        "C(grade) * centre",
        "C(grade, Treatment(2)) + C(centre, Treatment(reference='c')):time",
        "C(centre, levels=['c', 'a', 'b'])",
        "center(time) + I(time**2) + np.log(age) + Q('alk.phos')",
    ],
)
def test_columns_are_those_of_patsy(cohort, model_of, formula):
    design, _ = Design.learn(model_of(f"psa ~ {formula}", "1"), cohort)
    columns = design.markers["psa"].predictors[0].fixed
    ours = products([column.parts for column in columns], design.table(cohort).slots())
    visits = cohort.measurements.merge(cohort.subjects.drop(columns="time"), on="id")
    theirs = patsy.dmatrix(formula, visits, return_type="dataframe")
    names = [column.name for column in columns]
    assert sorted(names) == sorted(theirs)
    np.testing.assert_allclose(ours.T, theirs[names], atol=1e-12)


def test_the_natural_spline_is_that_of_r():
    basis = natural_spline(np.array([5.0, -2, -1, 0]), [1.36, 2.96], [0, 12.48])
    np.testing.assert_allclose(basis[0], [0.366032, 0.461510, -0.144315], atol=1e-6)
    np.testing.assert_allclose(np.diff(basis[1:], 2, axis=0), 0, atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("psa ~ time +", "cannot be read"),
        ("psa ~ time\0", "cannot be read"),
        ("psa ~ time^2", r"I\(x\*\*2\)"),
        ("psa ~ time**2", r"I\(x\*\*2\)"),
        ("psa ~ time / 12", r"I\(a / b\)"),
        ("psa ~ time - age", r"I\(a - b\)"),
        ("psa ~ time + (1 | id)", "random="),
        ("psa ~ tim", "Did you mean 'time'"),
        ("pas ~ time", "Did you mean 'psa'"),
        ("psa ~ alk.phos", r'Q\("alk.phos"\)'),
        ("psa ~ bs(time, df=4)", r"ns\(x, df=3\)"),
        ("psa ~ factor(grade)", r"C\(x\)"),
        ("psa ~ ns(time)", "give df="),
        ("psa ~ ns(time, knots=[3, 1])", "must rise"),
        ("psa ~ ns(time, knots='a')", "knots must be numbers"),
        ("psa ~ ns(time, df=k)", "f-string"),
        ("psa ~ C(grade, Sum(reference=2))", "Treatment"),
        ("psa ~ C(grade, reference=None)", "Treatment"),
        ("psa ~ C(grade, Treatment(7))", "no level '7'"),
        ("psa ~ I(sex == 'F')", "no level 'F'"),
        ("psa ~ I('F' == sex)", "no level 'F'"),
        ("psa ~ I(age > 60 & grade > 1)", "in brackets"),
        ("psa ~ log(sex)", "numbers"),
        ("psa ~ log(time)", "first at time 0"),
        ("psa ~ center(log(age - 100))", "logarithm"),
        ("log(psa - 3) ~ time", "logarithm"),
        ("log(psa) ~ time + psa", "predict itself"),
        ("psa ~ status", "predict itself"),
        ("psa + age ~ time", "one response"),
        ("psa ~ value(psa)", "event's formula"),
        pytest.param(f"psa ~ I(time * {10**400})", "too large", id="huge number"),
        pytest.param("psa ~ " + "*".join(f"x{k}" for k in range(40)), "thousands", id="product"),
    ],
)
def test_slips(cohort, model_of, formula, message):
    with pytest.raises(INPUT_ERRORS, match=message):
        model_of(formula).prior_table(cohort)


@pytest.mark.parametrize(
    "term",
    [
        "print(1)",
        "__import__('math')",
        "np.linalg.inv(age)",
        "age.sum()",
        "I(age.__class__)",
        "I(age[0])",
        "I((lambda: 1)())",
        "I([x for x in age])",
        "I(x := 1)",
        "ns(time, df=print(1))",
        "C(sex, levels=[print(1)])",
        "change(psa, print(1))",
    ],
)
def test_only_listed_syntax_is_allowed(term, capsys):
    with pytest.raises(jm.ModelError):
        jm.JointModel(events={"death": jm.Event(term)})
    assert not capsys.readouterr().out


def test_names_never_come_from_the_caller(cohort, model_of):
    weight = np.ones(len(cohort))  # noqa: F841
    with pytest.raises(jm.DataError, match="column 'weight'"):
        model_of(hazard="weight").prior_table(cohort)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marker": "psa ~ time + age + I(2 * age)"}, "collinear"),
        ({"marker": "psa ~ time + I(age > 0)"}, "same in every row"),
        ({"marker": "psa ~ year + I(year**2) + I(year**3)"}, r"center\(\)"),
        ({"random": "time + I(2 * time)"}, "collinear"),
        ({"random": "sex"}, "variances cannot be told apart"),
        ({"random": "0"}, "too simple"),
        ({"hazard": "slope(psa) + change(psa, 1)"}, "too simple"),
        ({"hazard": "time"}, "the baseline hazard"),
        ({"hazard": "centre + strata(centre)"}, "the baseline hazard"),
        ({"hazard": "psa"}, "known only at visits"),
    ],
)
def test_unidentified_models_are_refused(cohort, model_of, options, message):
    with pytest.raises(INPUT_ERRORS, match=message):
        model_of(**options).prior_table(cohort)


@pytest.mark.parametrize(("unit", "factor"), [("years", 1), ("days", 1e6), ("months", 1e-6)])
@pytest.mark.parametrize(
    "options",
    [
        {"marker": "psa ~ time * year + I(year**2)", "hazard": "year + I(year**2) + value(psa)"},
        {"marker": "psa ~ time + I(time**2) + I(time**3) + I(time**4)"},
        {"marker": "psa ~ time", "hazard": "value(psa) * year + value(psa):sex + slope(psa)"},
        {"marker": "psa ~ time", "hazard": "value(psa) + slope(psa) + area(psa) + age:time"},
        {"marker": "psa ~ 0 + centre + time", "random": "0 + sex", "hazard": "random(psa)"},
        {"marker": "psa ~ ns(time, df=3)", "random": "ns(time, df=3)", "baseline": jm.Weibull()},
    ],
)
def test_valid_models_are_accepted_in_any_unit(cohort, model_of, options, unit, factor):
    psa = cohort.measurements["psa"] * factor
    cohort = cohort.with_column("measurements", "psa", psa).in_unit(unit)
    priors = model_of(**options).prior_table(cohort)["prior"]
    assert not priors.str.contains("nan|inf").any()


@pytest.mark.parametrize(
    ("term", "expected"), [("I(abs(time - 1) < 0.001)", [0.999, 1, 1.001]), ("I(0 < time)", [0])]
)
def test_every_jump_in_time_is_found(cohort, model_of, term, expected):
    design, _ = Design.learn(model_of(f"psa ~ {term}"), cohort)
    found = design.factors()[0].breaks(design.table(cohort), cohort.exit_time)
    case, time = np.concatenate(found, axis=1)
    for subject in range(len(cohort)):
        assert np.unique(time[case == subject].round(9)).tolist() == expected


def test_a_level_seen_only_where_the_marker_is_missing_is_known(tables, model_of):
    subjects, visits, exams = tables
    visits = visits.assign(drug=np.resize(["a", "b", None, "a", "c"], len(visits)))
    visits["psa"] = visits["psa"].mask(visits["drug"] == "c")
    model = model_of("psa ~ time + drug", "1", missing="model")
    design, _ = Design.learn(model, jm.Cohort(subjects, visits, exams))
    assert ("psa", "drug[T.c]") in design.layout.position
