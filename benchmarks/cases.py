"""The models and data that the benchmarks time."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import mcicjm as jm

REFERENCE = Path(__file__).parents[1] / "tests" / "reference"
BILI = jm.Marker("log(bili) ~ time + female", random="time")
DEATH = "female + age_c + value(bili)"


def pbc(subjects=None, visits=None, **options):
    tables = jm.datasets.load_pbc()
    subjects = tables.subjects if subjects is None else subjects
    visits = tables.measurements if visits is None else visits
    return jm.Cohort(subjects, visits, censored=["censored", "transplant"], **options)


def surveillance_model(sensitivity=0.75):
    spline, links = "ns(time, df=3)", "log_psad + value(psa) + change(psa, 1)"
    return jm.JointModel(
        {"psa": jm.Marker(f"log2_psa ~ {spline} + age_c", spline, jm.StudentT(df=3))},
        {
            "progression": jm.HiddenEvent(links, sensitivity=sensitivity),
            "treatment": jm.Event(links),
        },
    )


def comparison(name):
    """A model and cohort that JMbayes2 is timed on too."""
    if name == "surveillance500":
        tables = ("subjects", "measurements", "exams")
        cohort = jm.Cohort(*(pd.read_csv(REFERENCE / name / f"{table}.csv") for table in tables))
        return surveillance_model(), cohort
    markers, death = {"bili": BILI}, DEATH
    if name == "pbc_three_markers":
        markers["albumin"] = jm.Marker("albumin ~ time", random="time")
        markers["hepato"] = jm.Marker("hepato ~ time", family=jm.Bernoulli())
        death += " + value(albumin) + value(hepato)"
    return jm.JointModel(markers, {"death": jm.Event(death)}), pbc()


def features():
    """The one-marker pbc model, and variants that each add one feature."""
    subjects, visits = jm.datasets.load_pbc()
    rng = np.random.default_rng(0)
    visits = visits.assign(
        signs=visits.hepato + visits.spiders,
        count=visits.bili.round(),
        share=visits.bili / 45,
        swollen=(visits.edema > 0).astype(float),
    )
    gaps = rng.random(len(subjects)) < 0.3
    subjects = subjects.assign(
        age_gaps=subjects.age_c.mask(gaps),
        trt_gaps=subjects.trt.mask(gaps),
        entry=subjects.time * rng.uniform(0, 0.3, len(subjects)),
    )
    cohort = pbc(subjects, visits)
    exams = {
        "exams": visits[["id", "time", "ascites"]],
        "result": "ascites",
        "missing_result": "skip",
    }
    limited = pbc(subjects, visits, limits={"bili": {"lower": 1.0}})
    examined = pbc(subjects, visits, **exams)

    def variant(
        marker=BILI, death=DEATH, data=cohort, more=None, hidden=None, missing="refuse", **event
    ):
        events = {"death": jm.Event(death, **event)} | ({"ascites": hidden} if hidden else {})
        return jm.JointModel({"bili": marker, **(more or {})}, events, missing=missing), data

    def family(response, family):
        return variant(jm.Marker(f"{response} ~ time + female", "time", family))

    def gappy(term, death):
        return variant(replace(BILI, formula=f"log(bili) ~ time + {term}"), death, missing="model")

    onset = jm.HiddenEvent(
        "value(bili)",
        sensitivity=0.7,
        specificity=jm.Prior("Beta", alpha=50, beta=1),
        prevalence=jm.Prior("Beta", alpha=2, beta=10),
        after_positive="continue",
    )
    shared = jm.Marker("hepato ~ time", jm.Shared("bili"), jm.Bernoulli())
    return {
        "plain": variant(),
        "Student-t, df estimated": family("log(bili)", jm.StudentT()),
        "Bernoulli": family("hepato", jm.Bernoulli()),
        "binomial": family("signs", jm.Binomial(2)),
        "Poisson, with an offset": variant(
            jm.Marker("count ~ time + female + offset(log(age / 50))", "time", jm.Poisson())
        ),
        "negative binomial": family("platelet", jm.NegativeBinomial()),
        "gamma": family("bili", jm.Gamma()),
        "beta": family("share", jm.Beta()),
        "ordinal": family("stage", jm.Ordinal()),
        "assay limit": variant(data=limited),
        "assay limit, Student-t": variant(replace(BILI, family=jm.StudentT(df=4)), data=limited),
        "second marker": variant(more={"albumin": jm.Marker("albumin ~ time", "time")}),
        "shared random effects": variant(more={"hepato": shared}),
        "random(), Weibull": variant(death="age_c + random(bili)", baseline=jm.Weibull()),
        "frailty": variant(frailty=True),
        "piecewise baseline": variant(baseline=jm.PiecewiseConstant()),
        "strata": variant(death=DEATH + " + strata(trt)"),
        "slope": variant(death=DEATH + " + slope(bili)"),
        "area": variant(death=DEATH + " + area(bili)"),
        "average, lagged": variant(death="age_c + average(bili, lag=1)"),
        "transformed link": variant(death="age_c + expit(value(bili))"),
        "interacted link": variant(death=DEATH + " + value(bili):female"),
        "time-varying effect": variant(death=DEATH + " + age_c:ns(time, df=2)"),
        "time-varying covariate": variant(death=DEATH + " + step(swollen)"),
        "delayed entry": variant(data=pbc(subjects, visits, entry_time="entry")),
        "missing number": gappy("age_gaps", "age_gaps + value(bili)"),
        "missing category": gappy("trt_gaps", "trt_gaps + value(bili)"),
        "missing number at visits": gappy("log(chol)", "age_c + random(bili)"),
        "missing category at visits": gappy("spiders", "age_c + random(bili)"),
        "hidden event, specificity, prevalence": variant(data=examined, hidden=onset),
        "onset()": variant(death=DEATH + " + onset(ascites)", data=examined, hidden=onset),
    }
