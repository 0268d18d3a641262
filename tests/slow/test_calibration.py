"""Simulation-based calibration of a joint model with a hidden event.

Parameters are drawn from the prior, a cohort from the parameters, and a posterior from the cohort.
If the prior, the simulator, the likelihood and the sampler all agree, then the true value of any
quantity has a uniform rank among its posterior draws. The prior is drawn here with NumPy alone, and
nothing in it comes from the data: every prior is stated, and so is the spline's last knot.

The criterion: for each quantity, Kolmogorov-Smirnov tests of the ranks (for a posterior in the
wrong place) and of their distances from the middle (for one of the wrong width). With Bonferroni's
correction, a calibrated library fails with a chance of at most 1%.
"""

import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.interpolate import BSpline

import mcicjm as jm
from mcicjm.evaluation.runner import run_many
from mcicjm.fits.diagnostics import mixing
from mcicjm.inference.fitting import SMALL_MODEL_TARGETS

pytestmark = pytest.mark.slow
REPLICATES, FAMILY_WISE_ERROR = 300, 0.01
KEPT, THIN, TUNE = 99, 5, 150  # 99 draws give 100 ranks, so central intervals are exact

END, DF = 5.0, 6
SUBJECTS = pd.DataFrame({"id": range(60), "x": np.linspace(0, 2, 60)})
STUDY = {"visits": range(5), "exams": range(1, 6), "compliance": {"exams": 0.8}}
STUDY |= {"censoring": stats.uniform(3, END - 3)}
NORMAL = {
    ("y", "Intercept"): (1.0, 0.5),
    ("y", "time"): (0.1, 0.15),
    ("onset", "x"): (0.3, 0.5),
    ("onset", "value(y)"): (0.5, 0.4),
    ("onset", "level"): (-2.8, 0.6),
    ("onset", "trend"): (0.0, 1.0),
    ("death", "value(y)"): (0.3, 0.4),
    ("death", "log_rate"): (-3.0, 0.6),
}
MODEL = jm.JointModel(
    {"y": jm.Marker("y ~ time", random="time")},
    {
        "onset": jm.HiddenEvent(
            "x + value(y)", jm.PSpline(DF, END), sensitivity=jm.Prior("Beta", alpha=6, beta=3)
        ),
        "death": jm.Event("value(y)", jm.Exponential()),
    },
    priors={
        **{key: jm.Prior("Normal", mu=mu, sigma=sd) for key, (mu, sd) in NORMAL.items()},
        ("y", "sigma"): jm.Prior("Gamma", alpha=8, beta=20),
        ("onset", "smoothing"): jm.Prior("Gamma", alpha=3, beta=30),
        ("random", "sd[y:Intercept]"): jm.Prior("Gamma", alpha=6, beta=8),
        ("random", "sd[y:time]"): jm.Prior("HalfNormal", sigma=0.25),
        ("random", "correlation"): jm.Prior("LKJ", eta=2),
    },
)
WEIGHTS, CORRELATION = ("onset", "log_baseline"), ("random", "corr[y:Intercept, y:time]")

SPACING = END / (DF - 3)
KNOTS = np.clip(np.arange(-3, DF + 1) * SPACING, 0, END)
PLACES = (KNOTS[1:-3] + KNOTS[2:-2] + KNOTS[3:-1]) / 3  # of the weights, in time
STEP = 0.05
GRID = np.arange(STEP / 2, END, STEP)
BASIS = BSpline(KNOTS, np.eye(DF), 3)


def line_of(weights):
    """The mean and the rise of the least-squares line through each log baseline hazard."""
    share = (np.arange(5000) + 0.5) / 5000
    rise, mean = np.polyfit(share - 0.5, BASIS(share * END), 1)
    return weights @ mean, weights @ rise


def draw_prior(rng, size):
    """Parameters under the keys of ``JointModel.at``, with draws on the first axis."""
    drawn = {key: rng.normal(mu, sd, size) for key, (mu, sd) in NORMAL.items()}
    drawn["y", "sigma"] = rng.gamma(8, 1 / 20, size)
    drawn["random", "sd[y:Intercept]"] = rng.gamma(6, 1 / 8, size)
    drawn["random", "sd[y:time]"] = np.abs(rng.normal(0, 0.25, size))
    drawn[CORRELATION] = 2 * rng.beta(2, 2, size) - 1  # LKJ(2), for two effects
    drawn["onset", "sensitivity"] = rng.beta(6, 3, size)

    # The weights' slope, per knot spacing, is a random walk. The line is then set apart from it.
    smoothing = rng.gamma(3, 1 / 30, (size, 1)) * (9 / (DF - 3)) ** 1.5
    slopes = np.c_[np.zeros(size), rng.normal(0, smoothing, (size, DF - 2))].cumsum(axis=1)
    walk = np.c_[np.zeros(size), slopes * np.diff(PLACES) / SPACING].cumsum(axis=1)
    mean, rise = line_of(walk)
    level, trend = drawn.pop(("onset", "level")), drawn.pop(("onset", "trend"))
    drawn[WEIGHTS] = walk + (level - mean)[:, None] + np.outer(trend - rise, PLACES / END - 0.5)
    return drawn


def draw_effects(rng, drawn):
    """Random effects, shaped (draws, subjects, 2)."""
    correlation = drawn[CORRELATION][:, None]
    first, second = rng.normal(size=(2, len(correlation), len(SUBJECTS)))
    second = correlation * first + np.sqrt(1 - correlation**2) * second
    sds = [drawn["random", f"sd[y:{term}]"][:, None] for term in ("Intercept", "time")]
    return np.stack([sds[0] * first, sds[1] * second], axis=-1)


def log_likelihoods(drawn, effects, cohort):
    """Of the readings and of the events, given the random effects.

    Any function of the parameters and the data has uniform ranks, so a coarse grid does no harm.
    """
    p = {key: value[:, None, None] for key, value in drawn.items() if key != WEIGHTS}
    start, slope = p["y", "Intercept"] + effects[..., :1], p["y", "time"] + effects[..., 1:]
    who, when, y = (cohort.measurements[name].to_numpy() for name in ("id", "time", "y"))
    fitted = start[:, who, 0] + slope[:, who, 0] * when
    readings = stats.norm.logpdf(y, fitted, p["y", "sigma"][..., 0]).sum(axis=1)

    def log_death(times):
        return p["death", "log_rate"] + p["death", "value(y)"] * (start + slope * times)

    exit = cohort.exit_time[:, None]
    followed, found = exit > GRID, cohort.status == "onset"
    events = log_death(exit)[:, cohort.status == "death", 0].sum(axis=1)
    events -= STEP * (np.exp(log_death(GRID)) * followed).sum(axis=(1, 2))

    log_onset = (drawn[WEIGHTS] @ BASIS(GRID).T)[:, None] + p["onset", "x"] * SUBJECTS[["x"]].values
    hazard = STEP * np.exp(log_onset + p["onset", "value(y)"] * (start + slope * GRID)) * followed
    healthy = np.exp(-hazard.cumsum(axis=2))
    misses, negative = np.zeros(followed.shape), ~cohort.exam_positive
    np.add.at(misses, cohort.exam_subject[negative], cohort.exam_time[negative, None] > GRID)
    sensitivity = p["onset", "sensitivity"]
    ill = (-np.diff(healthy, prepend=1) * (1 - sensitivity) ** misses).sum(axis=2)
    results = np.where(found, ill * sensitivity[..., 0], ill + healthy[..., -1])
    with np.errstate(divide="ignore"):  # a draw of the prior can make a record all but impossible
        return readings, events + np.log(results).sum(axis=1)


def quantities(drawn, effects, cohort):
    """What is ranked, with a row per draw."""
    found = {": ".join(key): drawn[key] for key in sorted(drawn.keys() - {WEIGHTS})}
    found["onset: level"], found["onset: trend"] = line_of(drawn[WEIGHTS])
    # The smoothing SD is not in the posterior, but the wiggles that it governs are.
    slopes = np.diff(drawn[WEIGHTS]) / np.diff(PLACES)
    found["onset: log roughness"] = np.log(np.linalg.norm(np.diff(slopes), axis=1))
    found["one subject: intercept"], found["one subject: slope"] = effects[:, 0].T
    readings, events = log_likelihoods(drawn, effects, cohort)
    found["log-likelihood: readings"], found["log-likelihood: events"] = readings, events
    return pd.DataFrame(found)


def thinned_draws(fit):
    """The parameters, under the keys of ``draw_prior``, and the random effects."""
    kept = {"chain": 0, "draw": np.arange(THIN - 1, KEPT * THIN, THIN)}
    posterior = fit["posterior"].to_dataset().sel(kept)
    drawn = {
        (name, term): posterior[f"{name}_coef"].sel({f"{name}_term": term}).values
        for name in ("y", "onset", "death")
        for term in posterior[f"{name}_term"].values
    }
    for key in [("y", "sigma"), ("onset", "sensitivity"), ("death", "log_rate"), WEIGHTS]:
        drawn[key] = posterior["_".join(key)].values
    for term in ("Intercept", "time"):
        drawn["random", f"sd[y:{term}]"] = posterior["random_sd"].loc[:, f"y:{term}"].values
    drawn[CORRELATION] = posterior["random_corr"].values[:, 0]
    effects = fit["subject_draws"]["random_effects"].sel(kept)
    return drawn, effects.transpose("draw", "subject", "effect").values


class Replicate(NamedTuple):
    truth: pd.DataFrame
    posterior: pd.DataFrame
    prior: pd.DataFrame
    counts: dict


def replicate(seed, **options):
    """One fit. Whatever comes of it is kept, converged or not.

    A cohort that lacks one of the events cannot be fitted, so the parameters and the cohort are
    drawn again. That rule looks at the data alone. Ranks are uniform given any one cohort, and so
    they stay uniform over any set of cohorts.
    """
    rng, redrawn, started = np.random.default_rng([2026, seed]), 0, time.process_time()
    while True:
        true = draw_prior(rng, 1)
        chosen = MODEL.at({key: value[0] for key, value in true.items()}, jm.Cohort(SUBJECTS))
        cohort, hidden = jm.simulate(chosen, SUBJECTS, **STUDY, random_seed=rng)
        if {"onset", "death"} <= set(cohort.status):
            break
        redrawn += 1
    with warnings.catch_warnings():
        # One short chain always gets the first, and some cohorts get the second by chance.
        warnings.simplefilter("ignore", jm.ConvergenceWarning)
        warnings.simplefilter("ignore", jm.DataWarning)
        fit = MODEL.fit(cohort, chains=1, tune=TUNE, draws=KEPT * THIN, random_seed=rng, **options)
    sampler, ignorant = fit["sample_stats"], draw_prior(rng, KEPT)
    return Replicate(
        quantities(true, hidden[["y:Intercept", "y:time"]].to_numpy()[None], cohort),
        quantities(*thinned_draws(fit), cohort),
        quantities(ignorant, draw_effects(rng, ignorant), cohort),
        {
            "cohorts drawn again for lack of an event": redrawn,
            "fits sampled again after a divergence": sampler.attrs["target_accept"]
            in SMALL_MODEL_TARGETS[1:],
            "fits with a divergence in the end": bool(sampler["diverging"].any()),
            "divergent draws in the end": int(sampler["diverging"].sum()),
            "CPU seconds": time.process_time() - started,
        },
    )


class Study(NamedTuple):
    """The arrays are shaped (replicates, draws, quantities)."""

    names: pd.Index
    truth: np.ndarray
    posterior: np.ndarray
    prior: np.ndarray
    counts: pd.Series


@pytest.fixture(scope="module")
def study(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        # Workers import this module by the name that pytest gave it, which starts at the root.
        patch.syspath_prepend(pytestconfig.rootpath)
        *tables, counts = zip(*run_many(replicate, range(REPLICATES)), strict=True)
    return Study(tables[0][0].columns, *map(np.array, tables), pd.DataFrame(counts).sum())


def judge(study, draws):
    """Per quantity: the two p-values, the coverage, and whether the criterion rejects the draws."""
    ranks = (draws < study.truth).sum(axis=1)
    # Spread evenly within each rank, these are exactly uniform on (0, 1).
    places = (ranks + np.random.default_rng(0).random(ranks.shape)) / (KEPT + 1)
    distances = np.abs(2 * places - 1)
    table = pd.DataFrame(index=study.names)
    table["p place"] = stats.ks_1samp(places, stats.uniform.cdf).pvalue
    table["p width"] = stats.ks_1samp(distances, stats.uniform.cdf).pvalue
    rejected = (table < FAMILY_WISE_ERROR / table.size).any(axis=1)
    coverage = {f"in {prob:.0%}": (distances < prob).mean(axis=0) for prob in (0.5, 0.9)}
    return table.assign(**coverage, rejected=rejected)


def test_ranks_are_uniform(study):
    table = judge(study, study.posterior)
    of_parameters = ~study.names.str.startswith("log-likelihood")
    posterior, prior = study.posterior[..., of_parameters], study.prior[..., of_parameters]
    contraction = 1 - posterior.var(axis=1, ddof=1).mean(axis=0) / prior.var(axis=(0, 1))
    table.loc[of_parameters, "contraction"] = contraction
    ess = [mixing(draws[None], tail=False)["ess_bulk"] for draws in study.posterior]
    table["median ESS"] = np.median(ess, axis=0).round().astype(int)
    print(f"\n{len(study.truth)} replicates, each ranked among {KEPT} of {KEPT * THIN} draws")
    print(f"A p-value below {FAMILY_WISE_ERROR / (2 * len(table)):.2g} fails")
    formats = dict.fromkeys(["p place", "p width"], "{:.2g}".format)
    shown = table.drop(columns="rejected")
    print(shown.to_string(formatters=formats, float_format="{:.2f}".format, na_rep=""))
    print(study.counts.round().astype(int).to_string())
    assert list(table.index[table["rejected"]]) == []


@pytest.mark.parametrize(("shift", "width"), [(0.6, 1), (-0.6, 1), (0, 2), (0, 0.5)])
def test_distorted_posteriors_are_rejected(study, shift, width):
    """The criterion has the power to see these faults, in every quantity."""
    mean, sd = (f(study.posterior, axis=1, keepdims=True) for f in (np.mean, np.std))
    table = judge(study, mean + shift * sd + width * (study.posterior - mean))
    print(f"\nShifted by {shift} SD, {width} times as wide: {table['rejected'].sum()} rejected")
    assert list(table.index[~table["rejected"]]) == []


def test_a_sampler_that_ignores_the_data_is_rejected(study):
    """Among draws of the prior, parameters rank uniformly. Only the log-likelihoods can tell."""
    rejected = judge(study, study.prior)["rejected"]
    assert rejected[["log-likelihood: readings", "log-likelihood: events"]].all()
