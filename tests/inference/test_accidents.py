"""Ctrl-C, threads and other things that go on in the process around a fit."""

import ast
import gc
import json
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from threadpoolctl import threadpool_info

import mcicjm as jm
from mcicjm.inference import fitting, nuts
from mcicjm.inference.graph import Posterior


@pytest.fixture
def press(monkeypatch):
    """``press(owner, name, call)`` sends Ctrl-C as that call of a function begins."""

    def arrange(owner, name, call=1):
        function, calls = getattr(owner, name), iter(range(1, 10**9))

        def interrupted(*args, **options):
            if next(calls) == call:
                signal.raise_signal(signal.SIGINT)
            return function(*args, **options)

        monkeypatch.setattr(owner, name, interrupted)

    # A process started in the background ignores the signal until told otherwise.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arrange
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def stopped(quick, *args, **options):
    with pytest.raises(jm.SamplingInterrupted) as caught:
        quick(*args, **options)
    return caught.value


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nuts, "_read"),
        (fitting, "to_fit"),
        (fitting, "_quadrature_error"),
        (fitting, "convergence_problems"),
        (fitting, "held_by_priors"),
    ],
)
def test_ctrl_c_after_sampling_keeps_every_draw(model, cohort, quick, press, owner, name):
    whole = quick(model, cohort)
    press(owner, name)
    kept = stopped(quick, model, cohort).idata
    assert kept.equals(whole)
    assert "not been checked" in json.loads(kept.sample_stats.attrs["problems"])[0]


def test_ctrl_c_in_the_second_run_keeps_the_first(model, cohort, quick, press, monkeypatch):
    first = quick(model, cohort, target_accept=0.02, draws=500)
    monkeypatch.setattr(fitting, "SMALL_MODEL_TARGETS", (0.02, 0.999))
    press(nuts._Recorder, "_record", call=2 * 540 + 60)
    error = stopped(quick, model, cohort, target_accept=None, draws=500, cores=1)
    assert error.idata.equals(first)
    assert error.idata.sample_stats.attrs["target_accept"] == 0.02
    assert f"{int(first.sample_stats.diverging.sum())} draws diverged" in str(error)


def test_ctrl_c_after_the_second_run_keeps_that(model, cohort, quick, press, monkeypatch):
    monkeypatch.setattr(fitting, "SMALL_MODEL_TARGETS", (0.02, 0.9))
    press(fitting, "_quadrature_error", call=2)
    error = stopped(quick, model, cohort, target_accept=None)
    assert error.idata.equals(quick(model, cohort))
    assert "diverged" not in str(error)


def test_ctrl_c_while_nodes_are_added_keeps_the_first_run(model, cohort, quick, press, monkeypatch):
    whole = quick(model, cohort)

    def too_coarse(prefit, trace):
        monkeypatch.setattr("mcicjm.likelihood.evaluator.QUADRATURE_TOLERANCE", 1e-9)
        press(Posterior, "_replace", call=8)
        return 1.0

    monkeypatch.setattr(fitting, "_quadrature_error", too_coarse)
    error = stopped(quick, model, cohort)
    assert error.idata.equals(whole)
    assert "need more nodes" in str(error)


def run_python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ctrl_c_in_first_imports_leaves_the_session_working():
    code = """
import signal, sys
import mcicjm as jm

class Pressing:
    at = ["pytensor.tensor.basic", "numba.np.arraymath", "pymc.distributions", "arviz_stats.base"]
    def find_spec(self, name, *_):
        if name in self.at:
            self.at.remove(name)
            signal.raise_signal(signal.SIGINT)

def until_done(call):
    try:
        return call()
    except KeyboardInterrupt:
        print("stopped")
        return until_done(call)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Pressing())
cohort = jm.Cohort(*jm.datasets.load_pbc())
model = jm.JointModel({"a": jm.Marker("albumin ~ 1")})
values = {("a", "Intercept"): 3.5, ("a", "sigma"): 0.3, ("random", "covariance"): [[0.1]]}
fit = model.at(values, cohort)
until_done(lambda: jm.summary(fit))
until_done(lambda: jm.with_log_likelihood(fit, cohort.select([1, 2])))
prior = until_done(lambda: model.sample_prior(cohort, draws=5, random_seed=1))
print(Pressing.at, prior.posterior.sizes["draw"])
"""
    *stops, last = run_python(code).splitlines()
    assert len(stops) >= 3
    assert last == "[] 5"


def test_threads_can_be_the_first_to_load_the_likelihood():
    """Each module that another layer imports is asked for while the package is half loaded."""
    package = Path(jm.__file__).parent
    modules = {
        node.module
        for file in package.rglob("*.py")
        if file.parent.name not in ("likelihood", "kernels", "inference")
        for top in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(top, ast.FunctionDef)
        for node in ast.walk(top)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mcicjm.")
    }
    code = """
import importlib, sys, time
from concurrent.futures import ThreadPoolExecutor
import mcicjm

with ThreadPoolExecutor(len(sys.argv)) as pool:
    loading = [pool.submit(__import__, "mcicjm.likelihood")]
    while "pytensor" not in sys.modules:
        time.sleep(0.001)
    loading += [pool.submit(__import__, name) for name in sys.argv[1:]]
print(len([future.result() for future in loading]))
"""
    assert "mcicjm.likelihood.importance" in modules
    assert int(run_python(code, *sorted(modules))) == len(modules) + 1


def in_turn_and_in_threads(calls, repeats):
    interval, blas = sys.getswitchinterval(), threadpool_info()
    in_turn = [call() for call in calls]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            in_threads = list(pool.map(lambda call: call(), calls * repeats))
    finally:
        sys.setswitchinterval(interval)
    assert gc.isenabled()
    assert threadpool_info() == blas
    return zip(in_turn * repeats, in_threads, strict=True)


@pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning", "ignore::mcicjm.DataWarning")
def test_fits_in_threads_are_those_in_turn(model):
    cohorts = [jm.datasets.simulate_surveillance(n, random_seed=n).cohort for n in (40, 50, 60)]
    short = {"chains": 2, "draws": 10, "tune": 20, "target_accept": 0.8, "progress": False}
    calls = [lambda c=c: model.fit(c, random_seed=1, **short) for c in cohorts]
    calls.append(lambda: model.sample_prior(cohorts[0], draws=10, random_seed=1))
    filters = list(warnings.filters)
    assert all(alone.equals(other) for alone, other in in_turn_and_in_threads(calls, 2))
    assert warnings.filters == filters


def test_questions_in_threads_have_the_answers_in_turn(fit, cohort):
    few, short = cohort.select(cohort.ids[:6]), fit.isel(draw=slice(0, 20, 4))
    plan = {"visits": [0, 1, 2], "exams": [1, 2]}
    calls = [
        lambda: jm.predict_risk(short, few, landmark=0.1, times=[2, 4], random_seed=1),
        lambda: jm.predict_marker(short, few, landmark=0.1, times=[2, 4], random_seed=1),
        lambda: jm.with_log_likelihood(short, few)["log_likelihood"].to_dataset().to_dataframe(),
        lambda: jm.simulate(short, few, **plan, random_seed=1).cohort.measurements,
    ]
    for alone, other in in_turn_and_in_threads(calls, 3):
        pd.testing.assert_frame_equal(alone, other, rtol=1e-12)


@pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")
def test_comparisons_in_threads_leave_warnings_audible(fit, cohort):
    """Each swaps the process's handling of warnings, and would put back another's."""
    filters, show = list(warnings.filters), warnings._showwarnmsg_impl
    calls = [lambda: jm.compare({"only": fit}, cohort, draws=100, samples=16)]
    for alone, other in in_turn_and_in_threads(calls, 3):
        pd.testing.assert_frame_equal(alone, other, rtol=1e-12)
    assert (warnings.filters, warnings._showwarnmsg_impl) == (filters, show)


def test_an_open_pymc_model_is_left_alone(model, cohort, quick):
    outside = quick(model, cohort)
    with pm.Model("mine", coords={"subject": ["a", "b"]}) as mine:
        inside, built = quick(model, cohort), model.build(cohort)
        model.prior_table(cohort)
        model.sample_prior(cohort, draws=5, random_seed=1)
        assert pm.modelcontext(None) is mine
    assert not mine.named_vars
    assert list(mine.coords) == ["subject"]
    assert inside.equals(outside)
    assert built.parent is None
    assert "psa_coef" in built.named_vars


def test_chains_use_the_processors_that_the_container_allows(model, cohort, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    monkeypatch.setattr(fitting, "fit", lambda *_, **options: options["cores"])
    assert model.fit(cohort) == joblib.cpu_count() == 1


def test_data_that_extend_replaces_are_checked(model, cohort):
    def shorten(built):
        pm.set_data({"data_results": built["data_results"].get_value()[:-5]})

    def misdirect(built):
        pm.set_data({"data_results": np.full_like(built["data_results"].get_value(), 10**6)})

    for extend in (shorten, misdirect):
        with pytest.raises(jm.ModelError, match="do not fit together: in two_state"):
            model.fit(cohort, extend=extend, progress=False)
