"""Predictive checks and residuals must pass a true model under informative drop-out."""

import json
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from evaluation import local_studies as study
from scipy import stats

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.evaluation.studies.checks import _as_if_true, _has_seen
from mcicjm.evaluation.studies.replicates import Replicator
from mcicjm.fits import design_of, make_fit, parameter_draws
from mcicjm.fits.totals import FINGERPRINT, TOTALS, cohort_totals, fingerprints
from mcicjm.plots import checks as plots

MODEL = jm.JointModel(
    markers={"y": jm.Marker("y ~ time", "time")},
    events={
        "onset": jm.HiddenEvent("value(y)", jm.Exponential(), sensitivity=0.7),
        "death": jm.Event("x + value(y)", jm.Exponential()),
    },
)
VALUES = {
    ("y", "Intercept"): 0.0,
    ("y", "time"): 0.3,
    ("y", "sigma"): 0.3,
    ("random", "covariance"): [[0.5, 0], [0, 0.2]],
    ("onset", "log_rate"): -2.0,
    ("onset", "value(y)"): 0.8,
    ("death", "log_rate"): -2.5,
    ("death", "x"): 0.7,
    ("death", "value(y)"): 0.8,
}
PLAN = {"visits": np.arange(0, 8, 0.5), "exams": [1, 2, 4, 6], "censoring": stats.uniform(0, 8)}


def subjects(n, **more):
    x = np.random.default_rng(0).normal(size=n)
    return pd.DataFrame({"id": np.arange(n), "time": 8.0, "x": x, **more})


def at(changes=(), model=MODEL):
    return model.at(VALUES | dict(changes), jm.Cohort(subjects(20)))


def with_effects(fit, truth):
    """The fit, holding each subject's true random effects."""
    names = [effect.name for effect in design_of(fit).effects]
    values = (("chain", "draw", "subject", "effect"), truth[names].to_numpy()[None, None])
    coords = {"chain": [0], "draw": [0], "subject": truth.index.to_numpy(), "effect": names}
    fit = fit.copy()
    fit["subject_draws"] = xr.Dataset({"random_effects": values}, coords)
    return fit


def p_values(table):
    return table.groupby(["check", "name"])["p_value"].first()


@pytest.fixture(scope="module")
def simulated():
    return jm.simulate(at(), subjects(400), **PLAN, jitter=0.04, random_seed=1)


@pytest.fixture(scope="module")
def checked(simulated):
    return jm.predictive_check(at(), simulated.cohort, draws=30)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_a_true_model_passes_although_those_who_remain_are_a_selection(checked):
    assert len(p_values(checked)) == 6
    assert checked["observed"].between(checked["lower"], checked["upper"]).mean() > 0.8
    # One of six curves is the most extreme in a sixth of cohorts. The slow test has the rates.
    assert (p_values(checked) == 1 / 31).sum() <= 1
    last = checked[checked["check"] == "trend"].iloc[-1]
    assert last["upper"] < 0.3 * last["x"] - 1


@pytest.mark.slow
def test_p_values_are_uniform_under_the_true_parameters():
    found = []
    for seed in range(20):
        cohort, _ = jm.simulate(at(), subjects(300), **PLAN, jitter=0.04, random_seed=100 + seed)
        found.append(p_values(jm.predictive_check(at(), cohort, draws=20, random_seed=seed)))
    found = pd.DataFrame(found)
    assert found.mean().to_numpy() == pytest.approx(11 / 21, abs=3 * 0.29 / np.sqrt(20))
    assert (found < 0.05).to_numpy().mean() < 0.11


def test_a_model_that_ignores_the_drop_out_is_flagged(simulated):
    unlinked = at({("onset", "value(y)"): 0.0, ("death", "value(y)"): 0.0})
    found = p_values(jm.predictive_check(unlinked, simulated.cohort, draws=20))
    assert found["trend", "y"] == found["distribution", "y"] == 1 / 21


@pytest.mark.parametrize("entry", [None, "entry"])
def test_replicates_have_as_many_visits_exams_and_events_as_new_studies(entry):
    people = subjects(2000, entry=np.arange(2000) % 4 * 0.7)

    def sizes(cohort):
        rows = np.array([len(cohort.visit_time), len(cohort.exam_time)]) / len(cohort)
        return [*rows, cohort.exit_time.mean(), (cohort.status == "censored").mean()]

    fit, rng = at(), np.random.default_rng(0)
    new = [
        jm.simulate(fit, people, **PLAN, jitter=0.04, entry_time=entry, random_seed=rng).cohort
        for _ in range(3)
    ]
    again = [Replicator(design_of(fit), c)(parameter_draws(fit)[0, 0], rng) for c in new]
    expected = np.mean([sizes(cohort) for cohort in new], axis=0)
    assert np.mean([sizes(cohort) for cohort in again], axis=0) == pytest.approx(expected, rel=0.04)


def test_limits_counts_steps_gaps_and_an_endpoint_are_replicated(caplog):
    people, rng = subjects(150, arm=["a", "b", "c"] * 50), np.random.default_rng(2)
    visits = people[["id"]].merge(pd.DataFrame({"time": np.arange(6.0)}), how="cross")
    visits = visits.assign(
        n=rng.integers(3, 9, 900), dose=(visits["id"] % 2) * 1.0 * (visits["time"] > 0)
    )
    model = jm.JointModel(
        markers={
            "y": jm.Marker("log(y) ~ time + arm"),
            "k": jm.Marker("k ~ x", "0", jm.Binomial("n")),
        },
        events={"death": jm.Event("step(dose) + value(y)", jm.Weibull())},
        endpoints={"relapse": jm.Threshold("y", 4.0, dating="confirmation")},
        missing="model",
    )
    gappy = people.assign(arm=people["arm"].mask(people["id"] % 10 == 0))
    frame = jm.Cohort(gappy, visits.assign(y=np.nan, k=np.nan))
    keys = [p.key for p in Design.learn(model, frame)[0].layout.parameters]
    values = dict.fromkeys(keys, 0.3) | {("death", "log_rate"): -2.5, ("death", "shape"): 1.2}
    fit, limits = model.at(values, frame), {"y": {"lower": 1.3}}
    cohort, _ = jm.simulate(fit, people, visits=visits, limits=limits, random_seed=3)
    cohort = cohort.with_column("subjects", "arm", gappy["arm"])
    caplog.clear()
    with caplog.at_level("INFO", "mcicjm"):
        table = jm.predictive_check(fit, cohort)
    assert "Derived" not in caplog.text
    assert {("incidence", "relapse"), ("trend", "k")} <= set(p_values(table).index)
    assert table["observed"].between(table["lower"], table["upper"]).mean() > 0.75
    assert table.query("check == 'distribution' and name == 'y'")["x"].min() == np.log(1.3)


def test_prior_draws_follow_the_priors_and_can_be_checked(simulated):
    priors = {
        ("y", "time"): jm.Prior("Normal", mu=2, sigma=0.5),
        ("random", "correlation"): jm.Prior("LKJ", eta=3),
    }
    cohort = simulated.cohort.take(range(60))
    prior = replace(MODEL, priors=priors).sample_prior(cohort, draws=1500, random_seed=1)
    design, draws = design_of(prior), parameter_draws(prior)[0]
    slopes = draws[:, design.layout.position["y", "time"]]
    assert stats.kstest(slopes, stats.norm(2, 0.5).cdf).pvalue > 0.01
    assert stats.kstest(draws[:, design.n_free], stats.beta(3, 3, -1, 2).cdf).pvalue > 0.01
    table = jm.predictive_check(prior, cohort, draws=20).query("check == 'incidence'")
    assert (table["upper"] - table["lower"]).max() > 0.7


def test_the_order_of_the_subjects_makes_no_difference(simulated, checked):
    backwards = simulated.cohort.take(np.arange(400)[::-1])
    pd.testing.assert_frame_equal(jm.predictive_check(at(), backwards, draws=30), checked)


def test_a_point_that_few_replicates_reach_has_no_interval(simulated):
    table = jm.predictive_check(at({("death", "log_rate"): 2.0}), simulated.cohort, draws=20)
    trend = table.query("check == 'trend'")[["predicted", "lower", "upper"]]
    assert trend.iloc[0].notna().all()
    assert trend.iloc[-1].isna().all()


def test_quantile_residuals_are_normal_only_under_the_true_family(simulated):
    cohort, truth = simulated
    table = jm.marker_residuals(with_effects(at(), truth), cohort)
    exact = table["residual"] / 0.3
    assert stats.kstest(table["quantile_residual"], "norm").pvalue > 0.01
    assert (table["quantile_residual"] - exact).abs().median() < 0.05
    heavy = replace(MODEL, markers={"y": jm.Marker("y ~ time", "time", jm.StudentT(df=2))})
    table = jm.marker_residuals(with_effects(at(model=heavy), truth), cohort)
    assert stats.kstest(table["quantile_residual"], "norm").pvalue < 0.001


def test_quantile_residuals_of_counts_and_censored_readings_are_normal():
    markers = {"y": jm.Marker("y ~ 1", "0"), "k": jm.Marker("k ~ 1", "0", jm.Poisson())}
    values = {("y", "Intercept"): 0, ("y", "sigma"): 1, ("k", "Intercept"): -0.5}
    fit = jm.JointModel(markers).at(values, jm.Cohort(subjects(5)))
    limits = {"y": {"lower": 0.0}}
    cohort, _ = jm.simulate(fit, subjects(300), visits=[0, 1, 2], limits=limits, random_seed=4)
    for name, table in jm.marker_residuals(fit, cohort).groupby("marker"):
        assert stats.kstest(table["quantile_residual"], "norm").pvalue > 0.01
        assert table["observed"].isna().any() == (name == "y")


def test_martingale_residuals_match_closed_forms():
    events = {
        "onset": jm.HiddenEvent("1", jm.Exponential(), sensitivity=1),
        "death": jm.Event("1", jm.Weibull()),
    }
    people = pd.DataFrame({"id": [1, 2], "time": [3.0, 2.5], "status": ["onset", "death"]})
    exams = pd.DataFrame({"id": [1, 1, 2], "time": [1, 3, 2], "positive": [0, 1, 0]})
    values = {("onset", "log_rate"): np.log(0.2), ("death", "log_rate"): np.log(0.1)}
    cohort = jm.Cohort(people, exams=exams)
    fit = jm.JointModel(events=events).at(values | {("death", "shape"): 1.5}, cohort)
    onset_time = 1 + stats.truncexpon(0.4, scale=5).mean()
    expected = [1 - 0.2 * onset_time, -0.2 * 2, -0.1 * 3**1.5, 1 - 0.1 * 2.5**1.5]
    assert jm.event_residuals(fit, cohort)["residual"].to_numpy() == pytest.approx(expected)


def test_martingale_residuals_show_a_covariate_that_was_left_out(simulated):
    cohort, truth = simulated

    def score(fit):
        residual = jm.event_residuals(with_effects(fit, truth), cohort, event="death")["residual"]
        return stats.ttest_1samp(residual * cohort.subjects["x"], 0).statistic

    assert abs(score(at())) < 2.5
    assert score(at({("death", "x"): 0.0})) > 4


def test_plots(checked, simulated):
    cohort, fit = simulated.cohort, with_effects(at(), simulated.truth)
    assert len(plots.predictive_check(checked)) == 6
    ax = plots.predictive_check(checked, "incidence", "death")
    assert list(ax.lines[-1].get_ydata()) == list(checked.query("name == 'death'")["observed"])
    for against in ("time", "fitted", "normal"):
        ax = plots.marker_residuals(fit, cohort, against)
        assert len(ax.lines[1].get_ydata()) == len(cohort.visit_time)
    ax = plots.event_residuals(fit, cohort, "x", event="onset")
    assert list(ax.lines[1].get_xdata()) == list(cohort.subjects["x"])
    with pytest.raises(jm.ModelError, match="6 panel"):
        plots.predictive_check(checked, ax=ax)


def test_refusals(simulated):
    with pytest.raises(jm.ModelError, match="Raise draws"):
        jm.predictive_check(at(), simulated.cohort, draws=5)
    with pytest.raises(jm.DataError, match="status"):
        jm.predictive_check(at(), jm.Cohort(subjects(30)))


def test_residuals_of_new_subjects_ignore_the_fits_own_although_their_ids_are_the_same(simulated):
    fit = MODEL.at(VALUES, simulated.cohort)
    other, truth = jm.simulate(fit, subjects(400), **PLAN, random_seed=2)
    table = jm.marker_residuals(with_effects(fit, simulated.truth), other)
    pd.testing.assert_frame_equal(table, jm.marker_residuals(fit, other))
    assert stats.kstest(table["quantile_residual"], "norm").pvalue > 0.01
    drawn = jm.event_residuals(fit, other)["residual"]
    known = jm.event_residuals(with_effects(MODEL.at(VALUES, other), truth), other)["residual"]
    assert np.corrcoef(drawn, known)[0, 1] > 0.9
    assert abs(stats.ttest_1samp(drawn, 0).statistic) < 2.5


def test_residuals_of_new_subjects_whose_covariates_have_gaps():
    people, rng = subjects(200, arm=["a", "b"] * 100), np.random.default_rng(3)
    visits = people[["id"]].merge(pd.DataFrame({"time": np.arange(4.0)}), how="cross")
    visits["lab"] = rng.choice(["p", "q"], 800)
    signal = (people["x"] + 2 * (people["arm"] == "b") + rng.normal(0, 0.5, 200)).to_numpy()
    visits["y"] = signal.repeat(4) + 2 * (visits["lab"] == "q") + rng.normal(0, 0.3, 800)
    for table, name in [(people, "x"), (people, "arm"), (visits, "lab")]:
        table[name] = table[name].mask(rng.random(len(table)) < 0.2)
    cohort = jm.Cohort(people, visits)
    model = jm.JointModel({"y": jm.Marker("y ~ x + arm + lab")}, missing="model")
    keys = [p.key for p in Design.learn(model, cohort)[0].layout.parameters]
    values = {key: 1.0 if key[1] == "sigma" else 0.5 * key[1].startswith("sd") for key in keys}
    values |= {("y", "x"): 1, ("y", "arm[T.b]"): 2, ("y", "lab[T.q]"): 2, ("y", "sigma"): 0.3}
    fit = model.at(values, cohort)
    table = pd.concat([jm.marker_residuals(fit, cohort, random_seed=seed) for seed in range(3)])
    assert table["observed"].tolist() == visits["y"].tolist() * 3
    assert stats.kstest(table["quantile_residual"], "norm").statistic < 1.36 / np.sqrt(800)


def test_each_of_many_categories_has_a_mean_residual_of_its_own(simulated):
    centre = pd.Series(np.arange(400) % 25).map("centre {:02d}".format)
    cohort = simulated.cohort.with_column("subjects", "centre", centre)
    means = plots.event_residuals(at(), cohort, "centre", event="death").containers[0].lines[0]
    residual = jm.event_residuals(at(), cohort, event="death")["residual"]
    assert list(means.get_ydata()) == pytest.approx(list(residual.groupby(centre).mean()))
    assert means.get_linestyle() == "None"


def test_p_values_of_the_fitted_cohort_do_not_pile_up_near_one():
    """The posterior of a rate is known, so no sampler is needed."""
    model, found = jm.JointModel(events={"death": jm.Event("1", jm.Exponential())}), []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        time = rng.exponential(8, 100)
        people = subjects(100, status=time < 2).assign(time=np.minimum(time, 2))
        design, cohort = Design.learn(model, jm.Cohort(people))
        rates = rng.gamma(people["status"].sum(), 1 / people["time"].sum(), 50)
        fit = make_fit(design, np.c_[np.ones(50), np.zeros(50), np.log(rates)][None])
        fit["posterior"].attrs[TOTALS] = json.dumps(cohort_totals(design, cohort))
        found.append(jm.predictive_check(fit, cohort, draws=20, random_seed=seed)["p_value"][0])
    assert np.mean(found) == pytest.approx(11 / 21, abs=2 * 0.29 / np.sqrt(12))


def test_a_part_of_the_fitted_cohort_is_known_by_its_records_and_not_by_its_ids(simulated):
    cohort, truth = simulated
    fit = with_effects(study.scattered(at(), {("death", "log_rate"): 0.3}, 20), truth)
    marks = fingerprints(design_of(fit), design_of(fit).conform(cohort))
    fit["subject_draws"].coords[FINGERPRINT] = ("subject", marks)
    others = jm.simulate(at(), subjects(60), **PLAN, random_seed=5).cohort

    def check(own, **options):
        return p_values(jm.predictive_check(fit, own, draws=20, **options))

    part = cohort.take(np.arange(60))
    assert check(part).equals(check(part, fitted=True))
    assert not check(part).equals(check(part, fitted=False))
    assert check(others).equals(check(others, fitted=False))
    with pytest.raises(jm.ModelError, match="True, False or None"):
        check(part, fitted="yes")


def test_a_recalibrated_fit_varies_only_what_its_cohort_has_not_taught_it(tmp_path):
    cohort, keys = study.cohort(150, 1, extra=study.doubled), [("ill", "log_rate"), ("y", "time")]
    original = study.scattered(study.truth(cohort), dict(zip(keys, [0.5, 0.002], strict=True)), 60)
    jm.save(jm.recalibrate(original, cohort, random_seed=1), tmp_path / "f.nc", subjects=False)
    fit = jm.load(tmp_path / "f.nc").isel(draw=slice(0, None, 2))
    design = design_of(fit)
    assert _has_seen(fit, design.conform(cohort))
    assert not _has_seen(fit, design.conform(study.cohort(150, 2, extra=study.doubled)))
    rate, slope = (design.layout.position[key] for key in keys)
    vectors, posterior = _as_if_true(fit, None, np.random.default_rng(0)), parameter_draws(fit)[0]
    assert vectors[:, slope] == pytest.approx(posterior[:, slope])
    assert vectors[:, rate].std() < 0.1 * posterior[:, rate].std()
