"""The model from ``build``. tests/slow compares what ``pm.sample`` makes of it with a fit."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from pymc.initial_point import make_initial_point_fn

from mcicjm.inference import fitting
from mcicjm.inference.built import pymc_model
from mcicjm.likelihood import interpret


@pytest.fixture(scope="module")
def prefit(model, cohort):
    return fitting._prepare(*model._prepare(cohort), None, fitting._Clock(), checked=False)


@pytest.fixture
def built(prefit):
    return pymc_model(prefit)


def log_density(built):
    function = interpret(built.value_vars, [built.logp()])
    return lambda point: function(*(point[v.name] for v in built.value_vars))[0]


def test_it_is_the_density_that_fit_samples(prefit, monkeypatch):
    rng, density = np.random.default_rng(0), prefit.density
    # A larger cohort's parameters would move its subjects' coordinates like this.
    monkeypatch.setattr(density, "loadings", rng.normal(0, 0.1, (density.n_global, 3)))
    monkeypatch.setattr(density, "shifts", rng.normal(0, 0.1, (3, density.size - density.n_global)))
    density.refresh()
    built = pymc_model(prefit)
    function = log_density(built)
    point = {name: rng.normal(size=zero.shape) for name, zero in built.initial_point().items()}
    flat = np.r_[point["population"] / 2, point["whitened"].ravel()]
    assert_allclose(function(point), density(flat)[0], rtol=1e-12)


def test_pymcs_jitter_starts_chains_among_the_draws(built, fit):
    jittered = make_initial_point_fn(model=built, jitter_rvs=set(built.free_RVs))
    function = log_density(built)
    starts = [function(jittered(seed)) for seed in range(30)]
    assert min(starts) > fit.sample_stats.lp.min()


def test_it_can_be_drawn_and_printed(built):
    diagram = pm.model_to_mermaid(built)
    assert "population --> progression_coef" in diagram
    assert "subject (80) x effect (2)" in diagram
    assert "psa_sigma = Deterministic(f(population))" in built.str_repr()
    assert r"\text{psa\_sigma}" in built.str_repr("latex")


def test_its_data_and_shapes_cannot_be_changed(built):
    function, start = log_density(built), built.initial_point()
    before = function(start)
    assert not built.data_vars
    with built:
        pm.Data("mine", np.zeros(80), dims="subject")
        pm.set_data({"mine": np.zeros(500)}, coords={"subject": range(500)})
    assert log_density(built)(built.initial_point()) == before
    with pytest.raises(TypeError, match="shape"):
        function(start | {"whitened": np.zeros((2, 500))})
