"""Simulation studies, and the runner under them. These tests fit the smallest kind of model."""

import json
import subprocess
import sys
import warnings
from dataclasses import dataclass, replace
from functools import partial

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import small_study
import xarray as xr
from small_study import MODELS, TRUTH, run, simulate

import mcicjm as jm
from mcicjm.design import Design
from mcicjm.evaluation.runner import _divide, run_many
from mcicjm.evaluation.studies.identity import effective_options, own_code
from mcicjm.evaluation.studies.simulations import _true_values
from mcicjm.fits import parameter_draws
from mcicjm.plots import studies as plots


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def study(folder):
    return run(folder=folder)


def assert_same(one, other):
    for table in (jm.Study.summary, jm.Study.baseline_summary):
        pd.testing.assert_frame_equal(table(one), table(other), check_exact=True)
    pd.testing.assert_frame_equal(*(s.fits.drop(columns="cpu_seconds") for s in (one, other)))


@pytest.mark.parametrize("processors", [1, 2, 7, 64])
def test_workers_times_chains_never_exceed_the_processors(monkeypatch, processors):
    monkeypatch.setattr(joblib, "cpu_count", lambda: processors)
    for items in (1, 3, 100):
        for asked in [(None, None), (None, 4), (2, None), (100, 100)]:
            workers, cores = _divide(items, *asked)
            assert 1 <= workers * cores <= processors
    assert _divide(100, None, None) == (processors, 1)
    assert _divide(1, None, None) == (1, processors)
    with joblib.parallel_config(n_jobs=1):
        assert _divide(100, None, None) == (1, processors)


def test_results_keep_their_order_and_warnings_reach_the_caller_once():
    def task(item, cores, progress, draws):
        warnings.warn("careful", jm.ConvergenceWarning, stacklevel=1)
        return item * draws

    with joblib.parallel_config("threading"), pytest.warns(jm.ConvergenceWarning) as heard:
        assert run_many(task, range(5), workers=2, draws=2) == [0, 2, 4, 6, 8]
    assert len(heard) == 1


def test_the_summary_is_that_of_the_estimates(study):
    rows = study.estimates.query("model == 'shrunk' and term == 'x'")
    error, found = rows["estimate"].to_numpy() - 0.7, study.summary().loc["shrunk", "death", "x"]
    assert found["bias"] == pytest.approx(error.mean())
    assert found["bias_se"] == pytest.approx(error.std(ddof=1) / np.sqrt(3))
    assert found["mse"] == pytest.approx((error**2).mean())
    assert found["relative_bias"] == pytest.approx(error.mean() / 0.7)
    assert (found["fits"], found["coverage"]) == (3, 0)
    assert abs(study.summary().loc["right", "death", "x"]["bias"]) < 0.25
    hazards = study.baseline_summary().loc["right"]
    assert hazards["truth"].to_numpy() == pytest.approx(np.exp(-1))
    level = study.summary().loc["right", "death", "log_rate"]
    assert hazards["bias"].to_numpy() == pytest.approx(level["bias"], abs=0.02)
    assert "shrunk" in repr(study)


def test_a_dask_cluster_gives_the_same_tables(study):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
        distributed.get_task_stream(client) as stream,
        joblib.parallel_config(backend="dask"),
    ):
        remote = run(workers=None)
    assert len({task["worker"] for task in stream.data}) == 2
    assert_same(remote, study)


def test_a_study_killed_halfway_resumes_to_the_same_tables(study, tmp_path):
    killed = subprocess.run([sys.executable, small_study.__file__, tmp_path], check=False)
    assert killed.returncode == 9
    before = jm.load_study(tmp_path).fits
    resumed = run(folder=tmp_path)
    assert len(before) == 3
    assert list(resumed.fits["cpu_seconds"][:3]) == list(before["cpu_seconds"])
    assert_same(resumed, study)


def read_otherwise(random_seed):
    """The tables are as they were, and only what the cohort is told of them differs."""
    return jm.Cohort(simulate(random_seed).subjects, duplicates="keep")


def third_differs(random_seed):
    cohort, third = simulate(random_seed), simulate(np.random.default_rng([0, 2, 0]))
    return cohort.take(range(79)) if (cohort.exit_time == third.exit_time).all() else cohort


@pytest.mark.parametrize(
    ("differs", "change"),
    [
        ("random_seed", {"random_seed": 1}),
        ("fit_options", {"draws": 301}),
        ("models", {"models": dict(reversed(MODELS.items()))}),
        ("cohorts", {"simulate": lambda random_seed: simulate(random_seed).take(range(79))}),
        ("times", {"times": [1]}),
        ("prob", {"prob": 0.9}),
        ("fit_options", {"extend": lambda built: pm.Normal("more")}),
        ("cohorts", {"simulate": read_otherwise}),
        ("replicate 2", {"simulate": third_differs}),
        (
            "truth",
            {
                "truth": MODELS["right"].at(
                    jm.summary(TRUTH)["mean"].to_dict(), simulate(np.random.default_rng(0))
                )
            },
        ),
    ],
)
def test_another_study_may_not_use_the_folder(study, folder, differs, change):
    with pytest.raises(jm.ModelError, match=f"another study.*{differs}"):
        run(folder=folder, **change)


def evidence(built, observed=1.2, sd=0.1):
    pm.Normal("published", built["death_coef"][0], sd, observed=observed)


def from_file(path):
    return lambda built: evidence(built, np.loadtxt(path))


def custom(width):
    def logp(value, mean):
        return -(((value - mean) / width) ** 2)

    return lambda built: pm.CustomDist("own", built["death_coef"][0], logp=logp, observed=1.0)


def bounded(upper):
    return lambda built: pm.Truncated("own", pm.Gumbel.dist(0, 1), upper=upper)


def penalty(kind):
    return lambda built: kind("penalty", -(built["death_coef"][0] ** 2))


def test_a_folder_tells_extensions_by_what_they_add(tmp_path):
    """Each pair has the same text, or none."""

    def identity(extend):
        cohorts = [simulate(np.random.default_rng(0))]
        return json.dumps(effective_options({"extend": extend}, [MODELS["right"]], cohorts))

    (path := tmp_path / "estimate.txt").write_text("1.3")
    extensions = [evidence, partial(evidence, sd=0.2), from_file(path), custom(1), custom(2)]
    extensions += [bounded(1), bounded(2), penalty(pm.Potential), penalty(pm.Deterministic)]
    found = [identity(extend) for extend in extensions]
    assert len(set(found)) == len(found)
    assert [identity(extend) for extend in extensions] == found
    path.write_text("1.2")
    assert identity(from_file(path)) == found[0]


def test_a_study_resumes_only_under_its_own_extension(tmp_path):
    options = {"folder": tmp_path, "models": {"right": MODELS["right"]}}
    first = run(1, extend=partial(evidence, observed=1.2), **options)
    with pytest.raises(jm.ModelError, match=r"another study.*fit_options"):
        run(1, extend=partial(evidence, observed=0.2), **options)
    pd.testing.assert_frame_equal(run(1, extend=evidence, **options).fits, first.fits)


def test_fits_under_different_extensions_do_not_join():
    cohort, options = simulate(np.random.default_rng(0)), {"draws": 5, "chains": 1, "tune": 20}
    with warnings.catch_warnings(action="ignore"):
        one, again, other = (
            MODELS["right"].fit(
                cohort, extend=partial(evidence, sd=sd), random_seed=k, progress=False, **options
            )
            for k, sd in enumerate([0.1, 0.1, 0.2])
        )
    assert parameter_draws(xr.concat([one, again], "chain")).shape[:2] == (2, 5)
    with pytest.raises(jm.ModelError, match="different models"):
        jm.summary(xr.concat([one, other], "chain"))


def test_a_family_of_ones_own_counts_by_its_code():
    def model(shift):
        @dataclass(frozen=True)
        class Shifted(jm.Gaussian):
            def log_density(self, y, eta, p):
                return super().log_density(y - shift, eta, p)

        return jm.JointModel({"y": jm.Marker("y ~ 1", family=Shifted())})

    assert [*own_code(model(0))] == [*own_code(model(0))] != [*own_code(model(1))]


def test_fewer_replicates_are_read_without_fitting(study, folder):
    pd.testing.assert_frame_equal(run(2, folder=folder).fits, study.fits[:4])


def test_failed_fits_are_counted_and_left_out(study, folder, tmp_path):
    def first_has_no_events(random_seed):
        cohort = simulate(random_seed)
        is_first = (cohort.exit_time == simulate(np.random.default_rng([0, 0, 0])).exit_time).all()
        return cohort.with_outcome(cohort.exit_time, "censored") if is_first else cohort

    with pytest.warns(jm.ConvergenceWarning, match="2 of 4 fits failed"):
        found = run(2, first_has_no_events)
    assert list(found.counts()["error"]) == [1, 1]
    assert (found.summary()["fits"] == 1).all()
    strict = jm.load_study(folder, max_r_hat=study.fits["r_hat"].nlargest(2).mean())
    assert strict.counts()["unconverged"].sum() == 1
    assert strict.summary()["fits"].sum() == 2 * 5
    (tmp_path / "study.json").write_text((folder / "study.json").read_text())
    assert jm.load_study(tmp_path).summary().empty


def test_mistakes_are_refused_before_any_fit(tmp_path):
    (tmp_path / "study.json").write_text(json.dumps([]))
    misspelt = {"m": jm.JointModel(events={"death": jm.Event("z")})}
    for message, options in {
        "holds no simulation study": {"folder": tmp_path},
        "no option 'drawz'": {"drawz": 5},
        "same cohort": {"simulate": lambda random_seed: simulate(np.random.default_rng(0))},
        "Model 'm'": {"models": misspelt},
        "random_seed must": {"random_seed": None},
    }.items():
        with pytest.raises((jm.ModelError, jm.DataError), match=message):
            run(**options)


def test_parameters_that_change_their_meaning_have_no_truth():
    def model(baseline):
        return jm.JointModel(events={"death": jm.Event("x", baseline)})

    cohort = simulate(np.random.default_rng(0))
    weibull = _true_values(Design.learn(model(jm.Weibull()), cohort)[0], TRUTH)
    assert weibull == {("death", "x"): 0.7}

    cohorts = [jm.datasets.simulate_surveillance(30, random_seed=k).cohort for k in (0, 1)]
    fixed = jm.datasets.surveillance_model(jm.Prior("Uniform", lower=0.5, upper=0.9))
    design = Design.learn(fixed, cohorts[0])[0]
    values = _true_values(design, jm.datasets.surveillance_truth())
    assert {p.key for p in design.layout.parameters} <= values.keys()
    assert values["progression", "sensitivity"] == 0.75
    learnt = replace(fixed, markers={"psa": jm.Marker("log2_psa ~ ns(time, df=2) + age_c")})
    design = Design.learn(learnt, cohorts[0])[0]
    truth = learnt.at({p.key: 0.6 for p in design.layout.parameters}, cohorts[1], knots=cohorts[1])
    scored = {term for name, term in _true_values(design, truth) if name == "psa"}
    assert scored == {"age_c", "sigma"}


def test_plots(study):
    ax = plots.study_coverage(study, terms=[("death", "x")])
    assert list(ax.lines[-1].get_ydata()) == [0]
    for measure in ("bias", "relative_bias", "width"):
        assert len(plots.study_estimates(study, measure).patches) == 2 * 2
        boxes = plots.study_baselines(study, measure).patches
        assert len(boxes) == 2 * study.hazards["time"].nunique()
    plt.close("all")


def test_run_many_counts_its_items_only_if_asked(caplog):
    with caplog.at_level("INFO", "mcicjm"):
        run_many(lambda item, **_: item, "ab", workers=1)
        run_many(lambda item, **_: item, "ab", workers=1, counted="refits")
    assert caplog.messages == ["Fitted 1 of 2 refits.", "Fitted 2 of 2 refits."]
