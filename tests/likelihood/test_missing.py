"""Incomplete covariates, against explicit enumeration of every completion."""

import itertools

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from likelihood.oracles import Point
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp

import mcicjm as jm
from mcicjm.likelihood import Sites, kernels

NAN, FLAT = np.nan, jm.Exponential()
SUBJECTS = pd.DataFrame(
    {
        "id": range(6),
        "time": [3, 2.5, 4, 1, 2, 3.5],
        "status": ["death", "censored", "death", "death", "censored", "ill"],
        "age": [0.2, -1, 0.5, 1.3, 0, 0.8],
        "c": [NAN, 1.5, NAN, 0.6, 2.2, NAN],
        "b": [NAN, 1, 0, NAN, NAN, 1],
        "g": [None, "p", "q", "r", None, None],
    }
)
VISITS = pd.DataFrame(
    {
        "id": [0, 0, 0, 1, 1, 2, 2, 2, 4, 5],
        "time": [0, 1, 2, 0, 2, 0, 1, 3, 1, 0.5],
        "y": [0.3, 1.1, NAN, -0.4, 0.2, 1.5, NAN, 0.7, -1, 0.1],
        "z": [1, 0, 1, NAN, 1, 0, NAN, 1, 0, NAN],
        "v": [NAN, 1, NAN, 0, NAN, 1, NAN, 0, NAN, 1],
        "k": ["p", None, "q", "r", None, None, None, "r", "q", None],
        "w": [NAN, 0.4, 1.2, NAN, NAN, -0.3, NAN, 0.9, 0.1, NAN],
    }
)
EXAMS = pd.DataFrame({"id": [0, 0, 2, 5], "time": [1, 2, 3, 3.5], "positive": [0, 0, 0, 1]})
COHORT = jm.Cohort(SUBJECTS, VISITS, EXAMS)
LEVELS = {"b": [0, 1], "g": "pqr", "v": [0, 1], "k": "pqr"}


def linear(point, submodel, row):
    """A submodel's coefficients times the columns that their names spell."""

    def factor(name):
        column, _, level = name.removesuffix("]").partition("[")
        return row[column] == level.removeprefix("T.") if level else row[column]

    terms = point.of(submodel).items()
    return sum(
        value * np.prod([factor(name) for name in term.split(":")])
        for term, value in terms
        if term != "sigma" and not term.startswith("loading")
    )


def completions(point, row, names, effect, noise):
    """Each way to fill these covariates in, with the log density of those not given by noise."""
    if not names:
        yield row, 0.0
        return
    name, rest = names[0], names[1:]
    if name in LEVELS:
        owners = [f"p({name}={level})" for level in LEVELS[name][1:]]
        chances = log_softmax([0, *(linear(point, o, row) + effect(o) for o in owners)])
        pairs = zip(LEVELS[name], chances, strict=True)
        options = [({name: v}, p) for v, p in pairs if pd.isna(row[name]) or row[name] == v]
    else:
        owner, term = f"p({name})", "log(c)" if name == "c" else name
        mean, sd = linear(point, owner, row) + effect(owner), point.values[owner, "sigma"]
        if pd.isna(row[name]):
            options = [({term: mean + sd * noise(name)}, 0.0)]
        else:
            value = np.log(row[name]) if name == "c" else row[name]
            options = [({term: value}, stats.norm.logpdf(value, mean, sd))]
    for filled, own in options:
        for done, others in completions(point, row | filled, rest, effect, noise):
            yield done, own + others


def enumerate_subject(point, i, effects):
    """One subject's log density. The hazards are constant, since y is linked by its effect."""
    order = [item.name for item in point.design.incomplete]
    baseline, varying = ([n for n in order if n in table] for table in (SUBJECTS, VISITS))
    u = dict(zip([effect.owner for effect in point.design.effects], effects, strict=True))
    read = VISITS[[*point.design.markers]].notna()
    formulas = point.design.model.markers
    needed = {n: read[[m for m in read if n in formulas[m].formula]].any(axis=1) for n in varying}

    def effect(owner):
        loadings = {m: point.values.get((owner, f"loading[{m}:Intercept]"), 0.0) for m in u}
        return u.get(owner, 0.0) + sum(loading * u[m] for m, loading in loadings.items())

    def visit_density(row, j):
        visit = VISITS.loc[j]
        modelled = any(needed[name][j] or pd.notna(visit[name]) for name in varying)
        if not modelled and not read.loc[j].any():
            return 0.0

        def noise(name):
            (gaps,) = (gaps for gaps in point.arrays.gaps if gaps.item.name == name)
            return point.noise[name][list(gaps.source).index(j)]

        terms = []
        for filled, total in completions(point, row | dict(visit), varying, effect, noise):
            if pd.notna(visit.y):
                mean = linear(point, "y", filled) + u["y"]
                total += stats.norm.logpdf(visit.y, mean, point.values["y", "sigma"])
            if "z" in u and pd.notna(visit.z):
                total += stats.bernoulli.logpmf(visit.z, expit(linear(point, "z", filled) + u["z"]))
            terms.append(total)
        return logsumexp(terms)

    def noise(name):
        return point.noise[name][SUBJECTS[name][:i].isna().sum()]

    own, terms = dict(SUBJECTS.loc[i]) | {"Intercept": 1, "log_rate": 1}, []
    for row, total in completions(point, own, baseline, effect, noise):
        total += sum(visit_density(row, j) for j in VISITS.index[VISITS.id == i])
        if "value(y)" in point.design.model.events["death"].formula:
            row = row | {"value(y)": linear(point, "y", row) + u["y"]}
        ill, death = (np.exp(linear(point, event, row)) for event in ("ill", "death"))
        total += (row["status"] == "death") * np.log(death) - death * row["time"]
        healthy, sick, now = 1.0, 0.0, 0.0
        for exam in EXAMS[EXAMS.id == i].itertuples():
            stays, now = np.exp(-ill * (exam.time - now)), exam.time
            sick = (sick + healthy * (1 - stays)) * (0.8 if exam.positive else 0.2)
            healthy *= stays * (not exam.positive)
        terms.append(total + np.log(healthy + sick))
    return logsumexp(terms)


def make_model(y, death, ill="1", z=None, missing="model"):
    markers = {"y": jm.Marker(f"y ~ {y}")}
    markers |= {"z": jm.Marker(f"z ~ {z}", family=jm.Bernoulli())} if z else {}
    events = {"ill": jm.HiddenEvent(ill, FLAT, sensitivity=0.8), "death": jm.Event(death, FLAT)}
    return jm.JointModel(markers, events, missing=missing)


GIVEN = {
    "c": jm.Covariate("age"),
    "b": jm.Covariate("log(c) * age"),
    "w": jm.Covariate("b + log(c):time"),
    "v": jm.Covariate("w", random="0"),
}
MODELS = {
    "continuous": make_model("log(c) * age", "log(c) + value(y)", "log(c):age"),
    "binary": make_model("b * time", "b + age", "b"),
    "categorical": make_model("g", "value(y):g"),
    "hazard only": make_model("time", "g * log(c)"),
    "all baseline": make_model("b * log(c) + g", "value(y) + g:b", "log(c):g"),
    "varying continuous": make_model("w * time", "age", z="w"),
    "varying binary": make_model("v * age", "1", z="v"),
    "varying categorical": make_model("k + time", "1"),
    "all at once": make_model("v * w + log(c):w + b:v", "b + log(c)", "b", z="k + v:log(c)"),
    "given": make_model("v * w + b", "log(c) * b", missing=GIVEN),
}


@pytest.mark.parametrize("name", MODELS)
def test_equals_enumeration(name):
    point = Point(MODELS[name], COHORT)
    expected = [enumerate_subject(point, i, point.by_subject[:, i]) for i in range(6)]
    cases, starts = point.readings() + point.events(), point.arrays.case_starts
    found = [logsumexp(cases[a:b]) for a, b in itertools.pairwise(starts)]
    assert_allclose(found, expected, rtol=1e-12)
    assert_allclose(point.total(), sum(expected), rtol=1e-12)
    point.check_gradient()


@pytest.mark.parametrize("i", [1, 3, 4])
def test_one_subject_alone(i):
    """Subject 1 has no baseline gap, and subject 3 no visit."""
    model = MODELS["all baseline"]
    point = Point(model, COHORT, new=COHORT.select([i]))
    assert_allclose(point.total(), enumerate_subject(point, i, point.by_subject[:, 0]))
    Point(MODELS["all at once"], COHORT, new=COHORT.select([i])).check_gradient()


def test_whitening_each_completion_is_a_change_of_variables():
    """The sampler's density, integrated over its coordinate, is the marginal likelihood."""
    values = {("y", "b"): 2.0, ("y", "sigma"): 0.4, ("random", "sd[y:Intercept]"): 0.9}
    point = Point(make_model("b", "b + value(y)"), COHORT, values, new=COHORT.select([0]))
    evaluator, sites, white = point.evaluator, Sites(point.evaluator), pt.dmatrix()
    sites.update(point.vector, rounds=3)
    effects, prior, _ = kernels.whiten(
        [[0.9]], white, evaluator.graph.fixed, kernels.pack_sites(sites.sites)
    )
    to_effects = evaluator.function([effects], [white])
    total = evaluator.function([point.density.total(prior)[0]], [white])

    def sampled(z):
        z = np.full((1, 2), z)
        return total(point.vector, to_effects(point.vector, point.effects, z)[0], z)[0]

    grid = np.linspace(-8, 8, 81)
    direct = [enumerate_subject(point, 0, [u]) + stats.norm.logpdf(u, 0, 0.9) for u in grid / 2]
    assert np.ptp(sites.mean) > 1
    found = logsumexp([sampled(z) for z in grid])
    assert found == pytest.approx(logsumexp(direct) - np.log(2), abs=1e-8)


def test_an_imputed_covariate_keeps_its_digits_in_any_unit():
    model, small = make_model("1", "c"), SUBJECTS.assign(c=SUBJECTS.c * 1e-15)
    usual = Point(model, COHORT)
    values = {("p(c)", term): value * 1e-15 for term, value in usual.of("p(c)").items()}
    values |= {("death", "c"): usual.values["death", "c"] * 1e15}
    assert_allclose(Point(model, jm.Cohort(small, VISITS, EXAMS), values).events(), usual.events())


def test_a_grouped_number_predicts_as_a_number():
    point = Point(make_model("C(age > 0.3) + b", "1"), COHORT)
    assert list(point.of("p(b=1)")) == ["Intercept", "age"]


@pytest.mark.parametrize("term", ["C(c > 1)", "ns(c, df=2)", "c + log(c)", "I(c * age)"])
def test_an_incomplete_number_must_enter_linearly(term):
    with pytest.raises(jm.ModelError, match="one scale"):
        Point(make_model(term, "1"), COHORT)


def test_too_many_completions_are_refused():
    subjects = SUBJECTS.assign(**{f"g{k}": SUBJECTS.g for k in range(4)})
    with pytest.raises(jm.DataError, match="more than 64 ways"):
        Point(make_model("g0 + g1 + g2 + g3", "1"), jm.Cohort(subjects, VISITS, EXAMS))
