"""The markers' log densities and assay limits, against scipy and mpmath."""

from dataclasses import dataclass

import mpmath
import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from likelihood.oracles import Point
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import mcicjm as jm
from mcicjm import fits
from mcicjm.design import make_arrays
from mcicjm.likelihood import Evaluator

ID = np.array([0, 0, 0, 2, 2, 3, 3, 3, 3])  # subjects 1 and 4 have no rows
TIME = np.array([0, 1, 2, -0.5, 1.5, 0, 1, 2, 3])
X = np.array([0.4, -1, 2, 0.7, 0])
TRIALS = np.array([5, 3, 8, 6, 4, 9, 2, 7, 1])
REAL = np.array([0.3, -1.2, 2.5, 0.1, np.nan, 4, -0.4, 0.9, 1.1])
COUNTS = np.array([0, 3, 1, 2, np.nan, 4, 0, 2, 1])


def cohort_of(**columns):
    subjects = pd.DataFrame({"id": range(5), "time": 4.0, "status": "censored", "x": X})
    return jm.Cohort(subjects, pd.DataFrame({"id": ID, "time": TIME, "n": TRIALS, **columns}))


def by_subject(values):
    return np.bincount(ID, np.nan_to_num(values), 5)


@dataclass(frozen=True)
class Laplace(jm.Family):
    width: float = 1.0

    def parameters(self, scale):
        return {"sigma": jm.Unknown(jm.Prior("HalfNormal", sigma=scale))}

    def log_density(self, y, eta, p):
        return -abs(y - eta) / (self.width * p["sigma"]) - pt.log(2 * self.width * p["sigma"])

    def sample(self, rng, eta, p):
        return rng.laplace(eta, self.width * p["sigma"])


class Ordered:
    def __init__(self, eta, cuts):
        self.cuts, self.eta = np.array([-np.inf, 0, *cuts, np.inf]), eta

    def logpmf(self, y):
        k = np.nan_to_num(y).astype(int)
        chance = expit(self.cuts[k + 1] - self.eta) - expit(self.cuts[k] - self.eta)
        return np.log(chance) + 0 * y

    def mean(self):
        return sum(k * np.exp(self.logpmf(np.full(9, k))) for k in range(len(self.cuts) - 1))


CUTS = {"threshold[1|2]": 0.5, "threshold[2|3]": 1.4, "threshold[3|4]": 3.0}
FAMILIES = [
    (jm.Gaussian(), REAL, lambda eta, p: stats.norm(eta, p["sigma"])),
    (jm.StudentT(3), REAL, lambda eta, p: stats.t(3, eta, p["sigma"])),
    (jm.StudentT(), REAL, lambda eta, p: stats.t(p["df"], eta, p["sigma"])),
    (Laplace(2), REAL, lambda eta, p: stats.laplace(eta, 2 * p["sigma"])),
    (jm.Bernoulli(), COUNTS % 2, lambda eta, p: stats.bernoulli(expit(eta))),
    (jm.Binomial("n"), COUNTS, lambda eta, p: stats.binom(TRIALS, expit(eta))),
    (jm.Binomial(4), COUNTS, lambda eta, p: stats.binom(4, expit(eta))),
    (jm.Poisson(), COUNTS, lambda eta, p: stats.poisson(np.exp(eta))),
    (
        jm.NegativeBinomial(),
        COUNTS,
        lambda eta, p: stats.nbinom(1 / p["dispersion"], 1 / (1 + p["dispersion"] * np.exp(eta))),
    ),
    (jm.Gamma(), np.exp(REAL), lambda eta, p: stats.gamma(p["shape"], 0, np.exp(eta) / p["shape"])),
    (
        jm.Beta(),
        expit(REAL),
        lambda eta, p: stats.beta(p["precision"] * expit(eta), p["precision"] * expit(-eta)),
    ),
    (jm.Ordinal(range(5)), COUNTS, lambda eta, p: Ordered(eta, CUTS.values())),
    (jm.Ordinal(), COUNTS % 2, lambda eta, p: Ordered(eta, [])),
]


@pytest.mark.parametrize(("family", "y", "distribution"), FAMILIES)
def test_each_family(family, y, distribution):
    model = jm.JointModel({"y": jm.Marker("y ~ time + x + offset(log(n))", "time", family)})
    values = {("y", "df"): 4.5} if family == jm.StudentT() else {}
    values |= {("y", k): v for k, v in CUTS.items()} if family == jm.Ordinal(range(5)) else {}
    point = Point(model, cohort_of(y=y), values)
    p, u = point.of("y"), point.effects[:, ID]
    eta = p["Intercept"] + u[0] + (p["time"] + u[1]) * TIME + p["x"] * X[ID] + np.log(TRIALS)
    law = distribution(eta, p)
    expected = law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y)
    assert_allclose(point.readings(), by_subject(expected), rtol=1e-12)
    point.check_gradient()

    family = point.design.markers["y"].family
    p |= {"df": 3} if family == jm.StudentT(3) else {}
    p |= {name: TRIALS if source == "n" else source for name, source in family.columns().items()}
    assert_allclose(family.mean(eta, p), law.mean())
    draws = family.sample(np.random.default_rng(0), np.tile(eta, (20_000, 1)), p)
    assert (abs(draws.mean(axis=0) - law.mean()) < 4 * draws.std(axis=0) / 20_000**0.5).all()
    if hasattr(law, "cdf"):
        upper = law.ppf(0.8)
        assert_allclose((draws <= upper).mean(axis=0), law.cdf(upper), atol=0.012)


def test_a_family_of_the_user_survives_saving(tmp_path):
    cohort = cohort_of(y=REAL)
    point = Point(jm.JointModel({"y": jm.Marker("y ~ time", family=Laplace(2))}), cohort)
    jm.save(point.idata, tmp_path / "fit.nc")
    loaded = jm.load(tmp_path / "fit.nc")
    evaluator = Evaluator(make_arrays(fits.design_of(loaded), cohort))
    run = evaluator.function([evaluator.density.of_readings()])
    assert_allclose(run(fits.parameter_draws(loaded)[0, 0], point.effects)[0], point.readings())


def test_shared_effects_have_loadings():
    markers = {
        "z": jm.Marker("z ~ x", jm.Shared("y"), jm.Bernoulli()),
        "y": jm.Marker("y ~ 1", "time"),
        "w": jm.Marker("w ~ 1", "0 + x"),
    }
    z, w = COUNTS[::-1] % 2, np.roll(REAL, 2)
    point = Point(jm.JointModel(markers), cohort_of(y=REAL, z=z, w=w))
    (a, b, c), u = map(point.of, "yzw"), point.effects[:, ID]
    borrowed = b["loading[Intercept]"] * u[0] + b["loading[time]"] * u[1] * TIME
    parts = [
        stats.norm.logpdf(REAL, a["Intercept"] + u[0] + u[1] * TIME, a["sigma"]),
        stats.bernoulli.logpmf(z, expit(b["Intercept"] + b["x"] * X[ID] + borrowed)),
        stats.norm.logpdf(w, c["Intercept"] + u[2] * X[ID], c["sigma"]),
    ]
    assert_allclose(point.readings(), sum(map(by_subject, parts)), rtol=1e-12)
    point.check_gradient()


def test_a_cohort_without_readings_has_density_one():
    model = jm.JointModel({"y": jm.Marker("y ~ ns(time, df=2)", "time", jm.StudentT())})
    new = jm.Cohort(pd.DataFrame({"id": [7], "time": [1.0]}))
    point = Point(model, cohort_of(y=REAL), new=new)
    assert point.readings() == 0
    point.check_gradient()


def one_reading(text, mean, sigma, family, left="y", **values):
    subjects = pd.DataFrame({"id": [0], "time": 1.0, "status": "censored"})
    cohort = jm.Cohort(subjects, pd.DataFrame({"id": [0], "time": 0.0, "y": text}))
    values |= {"Intercept": mean, "sigma": sigma}
    model = jm.JointModel({"y": jm.Marker(f"{left} ~ 1", "0", family)})
    return Point(model, cohort, {("y", term): value for term, value in values.items()})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((0.032, 0.02, jm.Gaussian()), 0.8159398747),
        ((0.032, 0.02, jm.StudentT(3)), 0.7827744838),
        ((np.log(0.032), 0.5, jm.Gaussian(), "log(y)"), 0.8139573811),
    ],
)
def test_chance_of_lying_below_the_limit(arguments, expected):
    assert np.exp(one_reading("<0.05", *arguments).total()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("family", [jm.Gaussian(), jm.StudentT(3), jm.StudentT()])
@pytest.mark.parametrize(
    ("left", "transform"),
    [("y", lambda y: y), ("log(y)", np.log), ("I(1 / y)", lambda y: 1 / y)],
)
def test_limits_that_differ_by_row(family, left, transform):
    texts = ["<0.5", "1.3", ">2", "0.5 to 0.8", None, "≤0.9", "[2, 5]", "≥0.4", "0.7"]
    lower = np.array([-np.inf, 1.3, 2, 0.5, np.nan, -np.inf, 2, 0.4, 0.7])
    upper = np.array([0.5, 1.3, np.inf, 0.8, np.nan, 0.9, 5, np.inf, 0.7])
    model = jm.JointModel({"y": jm.Marker(f"{left} ~ time", family=family)})
    point = Point(model, cohort_of(y=texts), {("y", "Intercept"): 0.8})
    p = point.of("y")
    eta = p["Intercept"] + p["time"] * TIME + point.effects[0, ID]
    law = stats.t(p.get("df", np.inf if family == jm.Gaussian() else 3), eta, p["sigma"])
    sign = np.sign(transform(2.0) - transform(1.0))
    a, b = (np.where(np.isinf(end), sign * end, transform(abs(end))) for end in (lower, upper))
    chance = np.where(lower == upper, law.pdf(a), abs(law.cdf(b) - law.cdf(a)))
    assert_allclose(point.readings(), by_subject(np.log(chance)), rtol=1e-11)
    point.check_gradient()


def test_limits_as_columns_equal_limits_as_text():
    model = jm.JointModel({"y": jm.Marker("y ~ time")})
    limit = np.where(TIME > 1, 1.0, 0.2)
    plain = cohort_of(y=REAL, lod=limit)
    limits = {"y": {"lower": "lod", "upper": 3}}
    columns = jm.Cohort(plain.subjects, plain.measurements, limits=limits)
    texts = ["0.3", "<0.2", "2.5", "<0.2", None, ">3", "<0.2", "<1", "1.1"]
    assert_allclose(Point(model, columns).readings(), Point(model, cohort_of(y=texts)).readings())


def test_limits_need_a_family_with_tails():
    with pytest.raises(jm.DataError, match="assay limits"):
        one_reading("<3", 0.0, 1.0, Laplace())


def log_chance(lower, upper, mean, sigma, df):
    def tail(z):
        if df is None or mpmath.isinf(z):
            return mpmath.ncdf(-z)
        half = mpmath.betainc(df / 2, 0.5, 0, df / (df + z**2), regularized=True) / 2
        return half if z > 0 else 1 - half

    a, b = (lower - mean) / sigma, (upper - mean) / sigma
    return mpmath.log(tail(a) - tail(b) if a > -b else tail(-b) - tail(-a))


@pytest.mark.parametrize("df", [None, 3.0, 300.0])
@pytest.mark.parametrize(
    ("text", "bounds"), [("<0", (-np.inf, 0)), (">0", (0, np.inf)), ("0 to 1", (0, 1))]
)
def test_far_tails_in_value_and_gradient(df, text, bounds):
    family, extra = (jm.Gaussian(), {}) if df is None else (jm.StudentT(), {"df": df})
    point = one_reading(text, 0.0, 1.0, family, **extra)
    evaluator, total = point.evaluator, point.density.total(None)[0]
    run = evaluator.function([total, pt.grad(total, evaluator.parameters)])
    for mean in [-1e5, -45, -0.3, 0, 0.5, 9, 45, 1e5]:
        point.vector[2] = mean
        value, gradient = run(point.vector, point.effects)
        with mpmath.workdps(60):
            at, step = mpmath.matrix(point.vector[2:].tolist()), mpmath.mpf(10) ** -20

            def exact(x):
                return log_chance(*bounds, x[0], x[1], x[2] if df else None)

            moves = [step * mpmath.eye(len(at))[:, k] for k in range(len(at))]
            slopes = [float((exact(at + move) - exact(at - move)) / (2 * step)) for move in moves]
            assert_allclose(value, float(exact(at)), rtol=1e-9, atol=1e-14)
        assert_allclose(gradient[2:], slopes, rtol=1e-6, atol=1e-9, err_msg=f"at {mean}")
