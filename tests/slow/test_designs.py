"""Bias and coverage under default settings, on designs that the library's simulator does not make.

The environment variable COHORTS sets the number of cohorts for each.
"""

import os

import numpy as np
import pandas as pd
import pytest
import study_designs as designs
from scipy import stats

import mcicjm as jm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::mcicjm.errors.ConvergenceWarning"),
]
COHORTS = int(os.environ.get("COHORTS", 8))
EVENTS = {"death": jm.Event("x + value(y)")}
ASSOCIATION = ("death", "value(y)")


def study(name, model, make_cohort, parameters, more=None):
    """``more`` gives further rows of (quantity, truth, estimate, lower, upper) from a fit."""
    rows = []
    for seed in range(COHORTS):
        cohort = make_cohort(np.random.default_rng([2027, seed]))
        fit = model.fit(
            cohort, chains=2, cores=1, draws=250, tune=120, random_seed=seed, progress=False
        )
        table = jm.summary(fit)[["mean", "lower", "upper"]]
        rows += [(": ".join(key), truth, *table.loc[key]) for key, truth in parameters.items()]
        rows += more(fit) if more else []
    rows = pd.DataFrame(rows, columns=["quantity", "truth", "mean", "lower", "upper"])
    rows["covered"] = (rows.lower <= rows.truth) & (rows.truth <= rows.upper)
    table = rows.groupby("quantity", sort=False).agg(
        truth=("truth", "first"),
        mean=("mean", "mean"),
        error=("mean", "sem"),
        covered=("covered", "sum"),
    )
    print(f"\n{name}, {COHORTS} cohorts\n{table.round(4).to_string()}")
    limit = stats.t.isf(0.001, COHORTS - 1)
    assert ((table["mean"] - table.truth).abs() < limit * table.error).all()
    assert (table.covered >= stats.binom.ppf(0.005, COHORTS, 0.95)).all()


@pytest.mark.parametrize("name", ["BY_AGE", "PREVALENT"])
def test_late_entrants_are_survivors(name):
    design = getattr(designs, name)
    end, then = design.entries[1], design.entries[0] + 5
    level, risk = design.slope * (end - design.middle), design.risk(then)

    def more(fit):
        marker = jm.mean_trajectory(fit, {"x": 0}, [end]).iloc[0]
        found = jm.cumulative_incidence(fit, {"x": 0}, [then], draws=100).iloc[0]
        return [
            ("mean at the last entry", level, *marker[["value", "lower", "upper"]]),
            ("five-year risk", risk, *found[["risk", "lower", "upper"]]),
        ]

    truths = {("y", "time"): design.slope, ("y", "x"): 0, ASSOCIATION: 0.7, ("death", "x"): 0.7}
    study(
        name,
        design.model,
        lambda rng: jm.Cohort(*design.tables(rng), entry_time="entry"),
        truths,
        more,
    )


def test_a_peak_just_after_surgery():
    times = np.array([7 / 365.25, 30 / 365.25, 0.25, 1, 5])
    log_hazard = designs.after_surgery(np.random.default_rng(0), 40_000)[1]

    def read(risks):
        later = 1 - (1 - risks[3]) / (1 - risks[2])
        return {
            "7 days": risks[0],
            "30 days": risks[1],
            "day 90 to 1 year": later,
            "5 years": risks[4],
        }

    truths = read(designs.risk_by(times, log_hazard, designs.SURGERY_GRID))

    def more(fit):
        table = jm.cumulative_incidence(fit, {"x": 0}, times, by_draw=True, draws=100)
        found = read(table.pivot(index="time", columns="draw", values="risk").to_numpy())
        return [(k, truths[k], v.mean(), *np.quantile(v, [0.025, 0.975])) for k, v in found.items()]

    model = jm.JointModel(designs.LINE, EVENTS)
    study(
        "surgery",
        model,
        lambda rng: jm.Cohort(*designs.surgery_tables(rng)),
        {ASSOCIATION: 0.5},
        more,
    )


@pytest.mark.parametrize("wrong", ["999", "in another unit"])
def test_one_wild_reading(wrong):
    def make_cohort(rng):
        subjects, visits = designs.creatinine_tables(rng)
        row = rng.choice(visits.index[visits.groupby("id").y.transform("size") >= 5])
        visits.loc[row, "y"] = 999 if wrong == "999" else 88.4 * visits.y[row]
        return jm.Cohort(subjects, visits, genuine="y")

    marker = jm.Marker("y ~ time", random="time", family=jm.StudentT(df=4))
    study(wrong, jm.JointModel({"y": marker}, EVENTS), make_cohort, {ASSOCIATION: 2.3})


def test_a_growing_marker():
    model = jm.JointModel(designs.LINE, EVENTS)
    study("growth", model, lambda rng: jm.Cohort(*designs.height_tables(rng)), {ASSOCIATION: -0.2})


@pytest.mark.parametrize("binary", [False, True])
def test_a_missing_confounder(binary):
    def make_cohort(rng):
        return jm.Cohort(*designs.confounded_tables(rng, binary=binary))

    model = jm.JointModel(designs.LINE, EVENTS, missing="model")
    study(f"confounder, {binary=}", model, make_cohort, {ASSOCIATION: 0, ("death", "x"): 0.8})


def test_a_default_fit_is_the_same_on_any_clock():
    subjects, visits = designs.PREVALENT.tables(np.random.default_rng(1), n=300)
    found = []
    for shift in (0, 60, 2010):
        moved = subjects.assign(entry=subjects.entry + shift, time=subjects.time + shift)
        cohort = jm.Cohort(moved, visits.assign(time=visits.time + shift), entry_time="entry")
        fit = designs.PREVALENT.model.fit(cohort, cores=1, random_seed=1, progress=False)
        assert fit["sample_stats"].attrs["problems"] == "[]"
        times = np.array([3, 6, 9]) + shift
        risks, means = (
            jm.cumulative_incidence(fit, times=times),
            jm.mean_trajectory(fit, times=times),
        )
        found.append([*risks.risk, *means.value])
        sd = np.r_[risks.upper - risks.lower, means.upper - means.lower] / 4
    # Rounding sends the chains different ways, and a risk is a mean of 200 draws.
    assert (np.abs(np.subtract(found[1:], found[0])) < 0.3 * sd).all()
