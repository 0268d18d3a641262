"""Accidents whose tests must compile much anew."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from inference.test_user_classes import COHORT, family

import mcicjm as jm

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[1]
FIT = """
import warnings, numpy as np, small_study
warnings.simplefilter("ignore")
cohort = small_study.simulate(np.random.default_rng(0))
fit = small_study.MODELS["right"].fit(cohort, draws=50, random_seed=1, progress=False)
print(float(fit.posterior.death_coef.mean()))
"""


def run(cache, *arguments, **settings):
    path = os.pathsep.join([str(TESTS), *sys.path])
    settings |= {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "PYTHONPATH": path}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_what_the_checks_accept_stays_inside_its_arrays(tmp_path):
    script = TESTS / "likelihood" / "kernel_calls.py"
    accepted, refused, overrun = map(int, run(tmp_path, script, NUMBA_BOUNDSCHECK="1").split())
    print(f"{accepted} spoilt calls ran. Of {refused} that were refused, {overrun} would overrun.")
    assert min(accepted, overrun) > 1000


def test_a_fit_rebuilds_a_truncated_cache(tmp_path):
    first = run(tmp_path, "-c", FIT)
    for pattern in ("*.nbc", "*"):
        for file in filter(Path.is_file, tmp_path.rglob(pattern)):
            os.truncate(file, file.stat().st_size // 2)
        assert run(tmp_path, "-c", FIT) == first


@pytest.mark.filterwarnings("ignore::mcicjm.ConvergenceWarning")
def test_a_fit_is_compiled_from_a_familys_new_code():
    def spread(divisor):
        model = jm.JointModel({"a": jm.Marker("albumin ~ 1", "0", family(divisor=divisor)())})
        fit = model.fit(COHORT, random_seed=1, progress=False)
        return float(fit.posterior.a_coef.std())

    # The density is a normal's, whose variance is half the divisor.
    expected = np.sqrt(np.array([0.02, 0.08]) / 2 / len(COHORT.measurements))
    assert [spread(0.02), spread(0.08)] == pytest.approx(expected, rel=0.1)
