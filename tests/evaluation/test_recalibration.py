"""Recalibration gives the distribution that it states, by closed forms and by brute force."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from evaluation import local_studies as study
from scipy import special, stats

import mcicjm as jm
from mcicjm.fits import design_of, parameter_draws

RATE, LINK, LEVEL = ("ill", "log_rate"), ("ill", "value(y)"), ("y", "Intercept")


def draws_of(fit, key):
    return parameter_draws(fit)[..., design_of(fit).layout.position[key]].ravel()


def ranks(values, grid, log_density):
    """Each value's place in its own row's distribution, on the normal scale."""
    mass = special.softmax(log_density, axis=1)
    below = mass.cumsum(axis=1) - mass / 2
    return special.ndtri([np.interp(v, grid, own) for v, own in zip(values, below, strict=True)])


def assert_standard_normal(z, tolerance=0.08):
    assert z.mean() == pytest.approx(0, abs=tolerance)
    assert z.std() == pytest.approx(1, abs=tolerance)
    assert stats.kstest(z, "norm").statistic < tolerance


@pytest.mark.filterwarnings("ignore:The new level")
@pytest.mark.parametrize("n", [12, 400])
def test_each_draw_gets_a_level_from_the_closed_form_given_that_draw(n):
    cohort = study.cohort(n, 1, extra=study.doubled)
    model = jm.JointModel(events={"ill": jm.Event("x", jm.Exponential())})
    one = model.at({RATE: -2.0, ("ill", "x"): 0.5}, cohort)
    fit = study.scattered(one, {RATE: 0.4, ("ill", "x"): 0.3}, 600)
    local = jm.recalibrate(fit, cohort, random_seed=1)
    old, slope = draws_of(fit, RATE)[:, None], draws_of(fit, ("ill", "x"))
    assert (draws_of(local, ("ill", "x")) == slope).all()
    grid, events = np.linspace(-8, 2, 4001), np.sum(cohort.status == "ill")
    at_risk = np.exp(np.outer(slope, cohort.subjects["x"])) @ cohort.exit_time
    log_density = events * grid - np.outer(at_risk, np.exp(grid)) - (grid - old) ** 2 / 8
    assert_standard_normal(ranks(draws_of(local, RATE), grid, log_density))
    ratio = local["recalibration"]["hazard_ratio"].sel(hazard_ratio_of="ill")
    assert np.ravel(ratio) == pytest.approx(np.exp(draws_of(local, RATE) - old[:, 0]))


def brute_force(cohort, rates, link, level, sensitivity):
    """The log-likelihood by log rate, for a marker ``level + u`` with a standard normal u."""
    u = np.linspace(-5, 5, 81)
    hazard = np.exp(rates[:, None, None] + link * (level + u))
    who, y = cohort.visit_subject, cohort.measurements["y"].to_numpy()
    readings = np.zeros((len(cohort), len(u)))
    np.add.at(readings, who, -((y[:, None] - level - u) ** 2) / 2)
    entry, exit = cohort.entry_time[:, None], cohort.exit_time[:, None]
    prior = stats.norm.pdf(u) * np.exp(-hazard * entry)
    if sensitivity is None:
        record = np.where(cohort.status[:, None] == "ill", hazard, 1) * np.exp(
            -hazard * (exit - entry)
        )
    else:
        healthy, ill, last = np.ones(prior.shape), np.zeros(prior.shape), entry.copy()
        number = cohort.exams.groupby("id").cumcount().to_numpy()
        for k in range(number.max() + 1):
            own, found = cohort.exam_subject[number == k], cohort.exam_positive[number == k, None]
            time = cohort.exam_time[number == k, None]
            stays = healthy[:, own] * np.exp(-hazard * (time - last[own]))
            ill[:, own] += healthy[:, own] - stays
            ill[:, own] *= np.where(found, sensitivity, 1 - sensitivity)
            healthy[:, own], last[own] = stays * ~found, time
        record = healthy + ill
    return np.log((prior * record * np.exp(readings)).sum(axis=2) / prior.sum(axis=2)).sum(axis=1)


def intercept_fit(cohort, hidden, draws):
    events = study.model(hidden, formula="value(y)").events
    values = {LEVEL: 1.0, ("y", "sigma"): 1, ("random", "covariance"): 1, LINK: 0.7, RATE: -3.0}
    one = jm.JointModel({"y": jm.Marker("y ~ 1")}, events).at(values, cohort)
    return study.scattered(one, {RATE: 0.2, LINK: 0.15, LEVEL: 0.1}, draws)


@pytest.mark.parametrize("hidden", [False, True])
def test_levels_match_brute_force_with_delayed_entry_or_an_uncertain_local_exam(hidden):
    cohort = study.cohort(80 if hidden else 160, 2, hidden, study.doubled, late=not hidden)
    fit = intercept_fit(cohort, hidden, 200)
    exam = {"sensitivity": jm.Prior("Uniform", lower=0.5, upper=0.9)} if hidden else {}
    local = jm.recalibrate(fit, cohort, random_seed=1, **exam)
    accuracy = draws_of(local, ("ill", "sensitivity")) if hidden else [None] * 200
    if hidden:
        assert stats.kstest(accuracy, stats.uniform(0.5, 0.4).cdf).pvalue > 0.01
    coarse, grid = np.linspace(-4.5, -0.5, 9), np.linspace(-4.5, -0.5, 801)
    given = zip(draws_of(fit, LINK), draws_of(fit, LEVEL), accuracy, strict=True)
    values = [brute_force(cohort, coarse, *own) for own in given]
    log_density = np.array([np.polyval(np.polyfit(coarse, own, 6), grid) for own in values])
    log_density -= (grid - draws_of(fit, RATE)[:, None]) ** 2 / 8
    assert_standard_normal(ranks(draws_of(local, RATE), grid, log_density), 0.1)


def test_level_association_and_marker_together_match_a_grid():
    cohort = study.cohort(100, 3, extra=study.doubled, shift=0.4)
    fit = intercept_fit(cohort, False, 1)
    local = jm.recalibrate(fit, cohort, association=True, markers="y", random_seed=1)
    found = np.array([draws_of(local, key) for key in (RATE, LINK, LEVEL)])
    rates, links, levels = (own.mean() + own.std() * np.linspace(-4, 4, 13) for own in found)
    rates = np.linspace(rates[0], rates[-1], 25)
    values = [[brute_force(cohort, rates, a, m, None) for m in levels] for a in links]
    grids = np.meshgrid(links, levels, rates, indexing="ij")
    points = np.reshape([grids[2], grids[0], grids[1]], (3, -1))
    weights = special.softmax(np.ravel(values))  # the priors are all but flat here
    covariance = np.cov(points, aweights=weights, ddof=0)
    sds = np.sqrt(np.diag(covariance))
    assert (found.mean(axis=1) - points @ weights) / sds == pytest.approx(0, abs=0.2)
    assert found.std(axis=1) == pytest.approx(sds, rel=0.1)
    assert np.corrcoef(found) == pytest.approx(covariance / np.outer(sds, sds), abs=0.12)


def test_a_stronger_association_does_not_drag_the_level_of_a_marker_far_from_zero():
    cohort = study.cohort(500, 4, extra=lambda t, x, marker, arm: 0.5 * (marker - 1.5), shift=50)
    changed = {LEVEL: 51.0, RATE: np.log(study.RATE) - 50 * study.LINK}
    fit = study.model().at(study.values() | changed, cohort)
    local = jm.recalibrate(fit, cohort, association="ill", draws=200, random_seed=1)
    link, ratio = draws_of(local, LINK), np.log(local["recalibration"]["hazard_ratio"]).values
    assert abs(link.mean() - 1.2) < 2.5 * link.std() < 0.25
    assert abs(ratio.mean()) < 0.3
    assert ratio.std() < 1.5 / np.sum(cohort.status == "ill") ** 0.5


def test_each_stratum_gets_its_level_and_an_absent_one_follows_the_others():
    cohort = study.cohort(900, 5, extra=lambda t, x, marker, arm: np.log(np.choose(arm, [2, 5, 1])))
    values = {key: value for key, value in study.values().items() if key != RATE}
    values["ill", "log_rate"] = [np.log(study.RATE)] * 3
    fit = study.model(formula="x + value(y) + strata(arm)").at(values, cohort)
    two = cohort.take(np.flatnonzero(cohort.subjects["arm"] != "c"))
    local = jm.recalibrate(fit, two, draws=300, random_seed=1)
    logs = np.log(local["recalibration"]["hazard_ratio"].to_numpy()[0])
    assert (np.abs(logs.mean(axis=0)[:2] - np.log([2, 5])) < 2.5 * logs.std(axis=0)[:2]).all()
    assert logs[:, 2].mean() == pytest.approx(logs[:, :2].mean(), abs=0.1)
    assert logs[:, 2].std() == pytest.approx(0.5 * 1.5**0.5, rel=0.15)


def test_a_fit_of_format_1_becomes_a_normal_fit(tmp_path):
    fit = jm.load(Path(__file__).parents[1] / "fits" / "format1.nc")
    cohort, _ = jm.datasets.simulate_surveillance(150, sensitivity=0.6, random_seed=1)
    local = jm.recalibrate(fit, cohort, events="progression", sensitivity=0.6, random_seed=1)
    jm.save(local, tmp_path / "local.nc", subjects=False, disclose=True)
    again = jm.load(tmp_path / "local.nc")
    assert again["recalibration"].equals(local["recalibration"])
    assert jm.model_of(again).events["progression"].sensitivity == 0.6
    assert ("progression", "change in level") in jm.prior_table(again).index
    pd.testing.assert_frame_equal(jm.summary(again), jm.summary(fit))
    old, new = (own["posterior"]["progression_log_baseline"] for own in (fit, again))
    ratio = np.log(again["recalibration"]["hazard_ratio"].to_numpy())
    assert new.to_numpy() - old.to_numpy() - ratio == pytest.approx(0, abs=1e-9)
    risks = [jm.predict_risk(own, cohort.take([0, 1]), 0, [3]) for own in (local, again)]
    pd.testing.assert_frame_equal(*risks)


def test_too_few_events_are_refused_or_warned_of():
    cohort = study.cohort(60, 6)
    events = dict(study.model().events) | {"death": jm.Event("1", jm.Exponential())}
    model = jm.JointModel(study.model().markers, events)
    fit = model.at(study.values() | {("death", "log_rate"): -3.0}, cohort)
    with pytest.raises(jm.DataError, match=r"no 'death'.*events=\['ill'\]"):
        jm.recalibrate(fit, cohort)
    local = jm.recalibrate(fit, cohort, events=["ill"], draws=20, random_seed=1)
    assert (draws_of(local, ("death", "log_rate")) == -3).all()
    with pytest.warns(jm.DataWarning, match=r"rest on \d local event"):
        jm.recalibrate(fit, cohort.take(range(10)), events="ill", draws=20, random_seed=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": "il"}, "Did you mean 'ill'"),
        ({"events": False}, "Nothing is left"),
        ({"events": False, "markers": True, "association": True}, "no event with a link"),
        ({"markers": 1.5}, "True, False or names"),
        ({"sensitivity": 75}, "at most 1"),
        ({"sensitivity": jm.Prior("Normal", mu=0.9, sigma=0.2)}, "between 0 and 1"),
        ({"draws": 0}, "draws must be"),
    ],
)
def test_bad_options(options, message):
    cohort = study.cohort(40, 7, hidden=True)
    with pytest.raises(jm.ModelError, match=message):
        jm.recalibrate(study.truth(cohort, hidden=True), cohort, **options)
