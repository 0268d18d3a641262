"""A family or baseline that is defined again under its name, as by a corrected notebook cell."""

import importlib
import sys

import cloudpickle
import numpy as np
import pytest
import small_study

import mcicjm as jm
from mcicjm.evaluation.runner import run_many
from mcicjm.spec import to_plain
from mcicjm.spec.user_code import code_digest

CELL = """
from dataclasses import dataclass
import mcicjm as jm

SHIFT = {shift}

def halved(square):
    return square / {divisor}

@dataclass(frozen=True)
class Mine(jm.Family):
    def log_density(self, y, eta, p):
        return SHIFT - halved((y - eta) ** 2)
"""
BASELINE = """
import mcicjm as jm

class Raised(jm.Exponential):
    def basis(self, time):
        return {factor} * super().basis(time)
"""
COHORT = jm.Cohort(*jm.datasets.load_pbc()).select([1, 2, 3])
VALUES = {("a", "Intercept"): 3.5, ("random", "covariance"): [[0.1]]}


def run_cell(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace


def family(shift=0, divisor=2, before=""):
    return run_cell(before + CELL.format(shift=shift, divisor=divisor))["Mine"]


def model_with(kind):
    return jm.JointModel({"a": jm.Marker("albumin ~ 1", family=kind())})


def score(fit):
    return float(jm.with_log_likelihood(fit, COHORT)["log_likelihood"]["outcomes"].sum())


def test_new_and_earlier_fits_use_the_new_code():
    earlier = model_with(family()).at(VALUES, COHORT)
    before = score(earlier)
    later = model_with(family(shift=-1)).at(VALUES, COHORT)
    assert score(later) == score(earlier) == pytest.approx(before - len(COHORT.measurements))


def test_a_baseline_uses_its_new_code():
    def log_hazard(factor):
        baseline = run_cell(BASELINE.format(factor=factor))["Raised"]()
        model = jm.JointModel(events={"death": jm.Event("x", baseline)})
        values = {("death", "x"): 0.7, ("death", "log_rate"): -1.0}
        fit = model.at(values, small_study.simulate(np.random.default_rng(0)))
        return np.log(jm.baseline_hazard(fit, times=[1])["hazard"].item())

    assert [log_hazard(1), log_hazard(2)] == pytest.approx([-1, -2])


def test_a_model_with_the_old_code_is_refused_unless_it_is_the_same():
    model = model_with(family())
    family(before="# The cell is run again.\n\n")
    assert np.isfinite(score(model.at(VALUES, COHORT)))
    family(divisor=4)
    for call in (model.fit, model.build, model.sample_prior, lambda c: model.at(VALUES, c)):
        with pytest.raises(jm.ModelError, match="'Mine' has been defined again"):
            call(COHORT)


def test_what_a_studys_folder_knows_of_a_model_follows_its_code():
    def described(**changes):
        return to_plain(model_with(family(**changes)))

    assert described() == described(before="\n\n")
    assert described() != described(shift=1) != described(divisor=3) != described()


def test_a_class_that_comes_back_from_a_worker_keeps_its_code():
    model = model_with(family(shift=-2))
    fit = model.at(VALUES, COHORT)
    before, digest = score(fit), code_digest(type(model.markers["a"].family))
    for _ in range(2):
        again = cloudpickle.loads(cloudpickle.dumps(model))
        assert score(fit) == before
    assert code_digest(type(again.markers["a"].family)) == digest


def test_workers_do_not_keep_a_module_that_was_reloaded(tmp_path, monkeypatch, request):
    def density(instance, **_):
        return instance.log_density(0, 0, {})

    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("my_family"))
    for shift in (1, 22):
        (tmp_path / "my_family.py").write_text(CELL.format(shift=shift, divisor=2))
        module = importlib.reload(importlib.import_module("my_family"))
        assert run_many(density, [module.Mine()] * 2, workers=2) == [shift] * 2
