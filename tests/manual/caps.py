"""Makes the manual's calls small. They are still the real calls, on less."""

import functools
import inspect
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import joblib

import mcicjm as jm

# LOO and check_sensitivity need 100 draws over all chains.
CAPS = [
    (jm.JointModel, "fit", {"draws": 50, "tune": 50, "chains": 2, "target_accept": 0.9}),
    (jm.datasets, "simulate_surveillance", {"n": 120}),
    (jm, "simulation_study", {"replicates": 2, "max_r_hat": 100}),  # or every fit would "fail"
    (jm, "cross_validate", {"folds": 2}),
    *(
        (jm, name, {"draws": 20})
        for name in (
            "predictive_check",
            "score_risks",
            "score_exams",
            "validate",
            "event_residuals",
        )
    ),
]


def _capped(function, caps):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        for name, cap in caps.items():
            bound.arguments[name] = min(bound.arguments.get(name) or cap, cap)
        return function(*bound.args, **bound.kwargs)

    return call


@contextmanager
def capped():
    with ExitStack() as stack:
        for owner, name, caps in CAPS:
            stack.enter_context(mock.patch.object(owner, name, _capped(getattr(owner, name), caps)))
        # Other processes would not have the caps.
        stack.enter_context(joblib.parallel_config(n_jobs=1))
        stack.enter_context(warnings.catch_warnings(action="error"))
        warnings.simplefilter("ignore", jm.ConvergenceWarning)
        warnings.filterwarnings("ignore", "DataTree.ds is deprecated")  # ArviZ's use of xarray
        yield
