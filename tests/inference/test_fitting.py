"""What ``fit`` promises besides the right posterior."""

import json
import logging
import signal
import subprocess
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import mcicjm as jm
from mcicjm.inference import compiled, fitting, nuts
from mcicjm.likelihood import Evaluator, interpret


def test_default_fit_converges(fit):
    table = jm.summary(fit)
    assert dict(fit.posterior.sizes).items() >= {"chain": 4, "draw": 1000}.items()
    assert table.r_hat.max() <= 1.01
    assert table.ess_bulk.min() >= 400
    assert not fit.sample_stats.diverging.any()
    assert json.loads(fit.sample_stats.attrs["problems"]) == []
    assert 0.5 < table.lower["progression", "sensitivity"] < 0.6


def test_arviz_reads_a_fit(fit):
    theirs = az.summary(fit, var_names=["psa_sigma"], round_to="none").iloc[0]
    ours = jm.summary(fit).loc["psa", "sigma"]
    names = ["mean", "sd", "ess_bulk", "r_hat"]
    assert_allclose(theirs[names].astype(float), ours[names])
    assert az.rhat(fit)["progression_coef"].sel(progression_term="value(psa)") < 1.01
    assert (az.bfmi(fit)["energy"] > 0.3).all()


def test_posterior_holds_no_sampler_coordinates_or_data(fit):
    assert set(fit.children) == {"posterior", "sample_stats", "subject_draws", "log_prior"}
    assert all(
        name.startswith(("psa_", "progression_", "treatment_", "random_"))
        for name in fit.posterior.data_vars
    )
    assert "subject" not in fit.posterior.dims


def test_a_real_fit_saves_exactly(fit, tmp_path):
    jm.save(fit, tmp_path / "fit.nc")
    loaded = jm.load(tmp_path / "fit.nc")
    assert loaded.equals(fit)
    pd.testing.assert_frame_equal(jm.summary(loaded), jm.summary(fit))


def test_seed_alone_decides_the_draws(model, cohort, quick):
    first, again = quick(model, cohort, chains=3, cores=1), quick(model, cohort, chains=3, cores=2)
    assert first.posterior.equals(again.posterior)
    assert first.subject_draws.equals(again.subject_draws)
    assert not first.posterior.equals(quick(model, cohort, chains=3, random_seed=2).posterior)


def test_short_run_names_parameters_and_remedy(model, cohort):
    with pytest.warns(jm.ConvergenceWarning, match=r"below 400 for \w+: .*draws=1000") as caught:
        model.fit(cohort, draws=30, tune=50, random_seed=1, progress=False)
    assert caught[0].filename == __file__


def test_a_large_model_aims_lower(model, fit, quick):
    large = jm.datasets.simulate_surveillance(500, random_seed=3).cohort
    assert fit.sample_stats.attrs["target_accept"] == 0.9
    assert quick(model, large, target_accept=None).sample_stats.attrs["target_accept"] == 0.8


def test_divergences_get_one_stricter_run(model, cohort, quick, monkeypatch):
    monkeypatch.setattr(fitting, "SMALL_MODEL_TARGETS", (0.02, 0.985))
    assert quick(model, cohort, target_accept=0.02).sample_stats.diverging.any()
    retried = quick(model, cohort, target_accept=None, tune=100)
    assert retried.sample_stats.attrs["target_accept"] == 0.985
    assert not retried.sample_stats.diverging.any()


def test_progress_reaches_a_log(model, cohort, quick, caplog, monkeypatch):
    monkeypatch.setattr(nuts, "LOG_EVERY", 0.0)
    with caplog.at_level(logging.INFO, "mcicjm"):
        quick(model, cohort, progress=True, draws=500)
    assert any("of 1080 draws" in message for message in caplog.messages)
    assert caplog.messages[-1].startswith("Done")


def test_ctrl_c_raises_and_keeps_the_draws(model, cohort, quick, monkeypatch, request):
    # A process started in the background ignores the signal until told otherwise.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    record, calls = nuts._Recorder._record, iter(range(10**9))

    def interrupting(self, *args):
        if next(calls) == 100:
            signal.raise_signal(signal.SIGINT)
        return record(self, *args)

    monkeypatch.setattr(nuts._Recorder, "_record", interrupting)
    with pytest.raises(KeyboardInterrupt, match="idata") as caught:
        quick(model, cohort, draws=20_000, cores=1)
    partial = caught.value.idata
    assert 50 <= partial.posterior.sizes["draw"] < 20_000
    assert np.isfinite(jm.summary(partial)["mean"]).all()


def test_non_finite_start_names_the_subject(model, cohort):
    subjects = cohort.subjects.assign(exposure=np.where(np.arange(80) == 6, 900.0, 0.0))
    events = {**model.events, "treatment": jm.Event("log_psad + value(psa) + offset(exposure)")}
    with pytest.raises(jm.DataError, match=f"events of id {subjects.id[6]} have no finite"):
        jm.JointModel(model.markers, events).fit(
            jm.Cohort(subjects, cohort.measurements, cohort.exams), progress=False
        )


def test_other_data_and_covariates_compile_nothing(model, cohort, quick, monkeypatch):
    model.build(cohort)
    functions, compile_graph = [], compiled._compile
    monkeypatch.setattr(
        compiled, "_compile", lambda *args: functions.append(compile_graph(*args)) or functions[-1]
    )
    events = {**model.events, "treatment": jm.Event("age_c + value(psa)", jm.PSpline(df=6))}
    other = jm.datasets.simulate_surveillance(113, random_seed=4).cohort
    remembered = quick(jm.JointModel(model.markers, events), other)
    assert not functions
    compiled._RECENT.clear()  # as in a new process
    loaded = quick(jm.JointModel(model.markers, events), other)
    assert [function.cache_hits for function in functions] == [1]
    assert loaded.posterior.equals(remembered.posterior)


def test_compiled_density_is_the_pymc_model(model, cohort):
    """Through the rotation, the shifts and the vectorised functions, in value and gradient."""
    prefit = fitting._prepare(*model._prepare(cohort), None, fitting._Clock())
    density, rng = prefit.density, np.random.default_rng(0)
    density.loadings = rng.normal(0, 0.1, (density.n_global, 3))
    density.shifts = rng.normal(0, 0.1, (3, density.size - density.n_global))
    density.refresh()
    plain = interpret(density.values, [prefit.posterior.model.logp()])
    point = prefit.draw(rng, spread=1.0)
    value, gradient = density(point)
    # The sampler's kernel for the hazards, against those that the likelihood's own tests cover.
    posterior = prefit.posterior
    (events,) = interpret(density.values, posterior.as_values([posterior.density.of_events()]))(
        *density.unpack(point)
    )
    assert_allclose(events, Evaluator(posterior.arrays).events(*prefit.state(point)[:2])[0], 1e-12)
    assert_allclose(value, plain(*density.unpack(point))[0], rtol=1e-12)
    for k in [*range(density.n_global), *rng.integers(density.size, size=10)]:
        step = 1e-5 * np.eye(1, density.size, k)[0]
        slope = (density(point + step)[0] - density(point - step)[0]) / 2e-5
        assert_allclose(gradient[k], slope, rtol=1e-5, atol=1e-6)


def test_build_gives_a_pymc_model_at_the_prefit(model, cohort, fit):
    built = model.build(cohort)
    assert isinstance(built, pm.Model)
    assert {v.name for v in built.deterministics} == {*fit.posterior.data_vars, "random_effects"}
    point = built.initial_point()
    (sigma,) = interpret(built.value_vars, built.replace_rvs_by_values([built["psa_sigma"]]))(
        *(point[value.name] for value in built.value_vars)
    )
    assert abs(sigma - fit.posterior.psa_sigma.mean()) < 2 * fit.posterior.psa_sigma.std()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "Did you mean 'random_seed'|no option 'seed'"),
        ({"draws": 0}, "whole number"),
        ({"target_accept": 90}, "between 0 and 1"),
        ({"draws": 10**8}, "GB. Lower draws"),
    ],
)
def test_bad_options_are_refused(model, cohort, options, message):
    with pytest.raises(jm.ModelError, match=message):
        model.fit(cohort, **options)


def test_importing_the_package_is_light():
    heavy = {"pymc", "pytensor", "numba", "arviz", "matplotlib"}
    code = f"import sys, mcicjm; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_fitted_trajectories_refuse_other_records_under_the_same_ids(fit, cohort):
    assert (
        len(jm.fitted_trajectories(fit, cohort.select([2, 5]).in_unit("days"), [1], draws=5)) == 2
    )
    other = jm.datasets.simulate_surveillance(10, random_seed=4).cohort
    with pytest.raises(jm.DataError, match="not the one that was fitted"):
        jm.fitted_trajectories(fit, other)
