"""Default fits against other programs' posteriors, and their convergence."""

import dataclasses
from pathlib import Path

import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import mcicjm as jm

pytestmark = pytest.mark.slow
REFERENCE = Path(__file__).parents[1] / "reference"


def surveillance(sensitivity=0.75, per_year=1, spline="ns(time, df=3)"):
    tables = [
        pd.read_csv(REFERENCE / "surveillance500" / f"{name}.csv")
        for name in ("subjects", "measurements", "exams")
    ]
    links = f"log_psad + value(psa) + change(psa, {per_year})"
    model = jm.JointModel(
        {"psa": jm.Marker(f"log2_psa ~ {spline} + age_c", spline, jm.StudentT(df=3))},
        {
            "progression": jm.HiddenEvent(links, sensitivity=sensitivity),
            "treatment": jm.Event(links),
        },
    )
    return model, jm.Cohort(*(table.assign(time=table.time * per_year) for table in tables))


def pbc(**more):
    markers = {"bili": jm.Marker("log(bili) ~ time + female", random="time"), **more}
    death = jm.Event(" + ".join(["female + age_c", *(f"value({name})" for name in markers)]))
    cohort = jm.Cohort(*jm.datasets.load_pbc(), censored=["censored", "transplant"])
    return jm.JointModel(markers, {"death": death}), cohort


def converged(model, cohort):
    fit = model.fit(cohort, random_seed=1, progress=False)
    table, steps = jm.summary(fit), float(fit.sample_stats.n_steps.mean())
    print(f"R-hat {table.r_hat.max():.4f}, ESS {table.ess_bulk.min():.0f}, steps {steps:.1f}")
    assert table.r_hat.max() <= 1.01
    assert table.ess_bulk.min() >= 400
    assert not fit.sample_stats.diverging.any()
    assert steps < 40
    return table


def assert_agrees(table, file, within):
    reference = pd.read_csv(REFERENCE / file, index_col=["submodel", "term"])
    table = table.loc[reference.index]
    shift, ratio = (table["mean"] - reference["mean"]).abs() / reference.sd, table.sd / reference.sd
    print(f"means within {shift.max():.3f} SD, SDs within {(ratio - 1).abs().max():.1%}")
    assert shift.max() < within
    assert_allclose(ratio, 1, atol=0.15)


def test_surveillance():
    assert_agrees(converged(*surveillance()), "surveillance500/posterior.csv", 0.25)


def test_surveillance_on_the_references_knots():
    """The default knots are blurred, which gives a spline's coefficients another meaning."""
    spline = "ns(time, knots=[1.483809, 3.554783], boundary=[0, 10.22296])"
    table = converged(*surveillance(spline=spline))
    table = table.rename(lambda term: term.replace(spline, "ns(time, df=3)"), level="term")
    assert_agrees(table, "surveillance500/posterior.csv", 0.25)


def test_surveillance_in_days():
    table = converged(*surveillance(per_year=365.25))
    table = table.rename({"change(psa, 365.25)": "change(psa, 1)"})
    assert_agrees(table, "surveillance500/posterior.csv", 0.25)


def test_surveillance_with_a_prior_on_sensitivity():
    table = converged(*surveillance(jm.Prior("Uniform", lower=0.5, upper=0.9)))
    assert (
        table.lower["progression", "sensitivity"] < 0.75 < table.upper["progression", "sensitivity"]
    )


def test_pbc_one_marker():
    assert_agrees(converged(*pbc()), "pbc/one_marker.csv", 0.5)


def test_pbc_in_days():
    model, cohort = pbc()
    days = [
        table.assign(time=table.time * 365.25) for table in (cohort.subjects, cohort.measurements)
    ]
    table = converged(model, jm.Cohort(*days))
    table.loc[("bili", "time"), ["mean", "sd"]] *= 365.25
    assert_agrees(table, "pbc/one_marker.csv", 0.5)


def test_pbc_three_markers():
    albumin = jm.Marker("albumin ~ time", random="time")
    hepato = jm.Marker("hepato ~ time", family=jm.Bernoulli())
    assert_agrees(converged(*pbc(albumin=albumin, hepato=hepato)), "pbc/three_markers.csv", 0.5)


@pytest.mark.filterwarnings("ignore")
def test_pymc_samples_the_built_model():
    model, cohort = pbc()
    model = dataclasses.replace(model, events={})
    ours = jm.summary(model.fit(cohort, random_seed=1, progress=False)).loc["bili", "time"]
    with model.build(cohort):
        theirs = pm.sample(500, tune=300, chains=2, random_seed=1, progressbar=False)
    slope = theirs.posterior["bili_coef"].sel(bili_term="time")
    assert abs(slope.mean() - ours["mean"]) < 0.25 * ours["sd"]
    assert_allclose(slope.std(), ours["sd"], rtol=0.15)
