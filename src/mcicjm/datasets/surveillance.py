"""A simulated cohort under active surveillance for prostate cancer."""

from __future__ import annotations

from numbers import Integral

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.errors import ModelError
from mcicjm.model import JointModel
from mcicjm.simulation import Simulation, simulate
from mcicjm.spec import Event, HiddenEvent, Marker, Prior, PSpline, StudentT
from mcicjm.spec.seeds import generator

_END = 12.48
_LONGEST_FOLLOW_UP = 10.23
_SPLINE = f"ns(time, knots=[1.36, 2.96], boundary=[0, {_END}])"
_TERMS = ("log_psad", "value(psa)", "change(psa, 1)")
_COVARIANCE = [
    [0.4877, -0.0369, -0.0898, -0.0039],
    [-0.0369, 0.7738, 0.4326, -0.0841],
    [-0.0898, 0.4326, 1.4137, 1.4269],
    [-0.0039, -0.0841, 1.4269, 2.5950],
]
_COEFFICIENTS = {"progression": (0.4143, 0.1629, 1.7889), "treatment": (0.2518, 0.3992, 2.2221)}
_LOG_BASELINES = {
    "progression": [
        -3.023, -2.575, -2.165, -1.868, -1.781, -1.866,
        -2.043, -2.260, -2.507, -2.741, -2.955, -3.147,
    ],
    "treatment": [
        -5.129, -4.552, -4.264, -4.308, -4.474, -4.645,
        -4.803, -4.913, -5.113, -5.372, -5.661, -5.967,
    ],
}  # fmt: skip


def surveillance_model(sensitivity: float | Prior = 0.75) -> JointModel:
    """The model behind `simulate_surveillance`, with the knots of its splines fixed.

    A fit of it has the same parameters as `surveillance_truth`, so the two compare row by row.
    """
    hazard, baseline = " + ".join(_TERMS), PSpline(df=12, end=_END)
    return JointModel(
        markers={"psa": Marker(f"log2_psa ~ {_SPLINE} + age_c", _SPLINE, StudentT(df=3))},
        events={
            "progression": HiddenEvent(hazard, baseline, sensitivity=sensitivity),
            "treatment": Event(hazard, baseline),
        },
    )


def surveillance_truth(sensitivity: float = 0.75) -> xr.DataTree:
    """The parameters behind `simulate_surveillance`, as a fit of one draw.

    Pass it wherever a fit goes: ``hazard_ratios(surveillance_truth())`` has the true ratios.
    """
    if isinstance(sensitivity, Prior):
        raise ModelError("The true sensitivity must be a number above 0 and at most 1.")
    values: dict[tuple[str, str], object] = {
        ("psa", "Intercept"): 2.3536,
        ("psa", _SPLINE): [0.2692, 0.6240, 1.0026],
        ("psa", "age_c"): 0.01552,
        ("psa", "sigma"): 0.14526,
        ("random", "covariance"): _COVARIANCE,
    }
    for event, coefficients in _COEFFICIENTS.items():
        values |= {(event, term): c for term, c in zip(_TERMS, coefficients, strict=True)}
        values[event, "log_baseline"] = _LOG_BASELINES[event]
    # One average patient sets the profile at which curves are shown by default.
    average = pd.DataFrame({"id": [1], "time": _END, "age_c": -0.125, "log_psad": -2.273})
    return surveillance_model(sensitivity).at(values, Cohort(average, unit="years"))


def simulate_surveillance(
    n: int = 500, sensitivity: float = 0.75, random_seed: int | np.random.Generator | None = None
) -> Simulation:
    """Simulate men on active surveillance, whose progression only an imperfect biopsy can find.

    PSA is read quarterly, and biopsies are at years 1, 2, 4, 6, 8 and 10, each time with an error
    of SD 0.036. Censoring is uniform over 10.23 years, and early treatment competes.

    Parameters
    ----------
    n
        The number of subjects.
    sensitivity
        The chance that a biopsy finds a progression.
    random_seed
        The same seed gives the same cohort.

    Returns
    -------
    cohort : Cohort
        The subjects have ``time`` in years, ``status``, ``age_c`` (age - 62) and ``log_psad`` (the
        log of PSA density); the measurements ``log2_psa``; and the exams ``positive``.
    truth : pandas.DataFrame
        By id, the random effects and the true times of ``progression`` and ``treatment``, which
        are infinite if after year 12.48.

    References
    ----------
    The design and its values are those of the simulation study in Yang et al., "A Bayesian Joint
    Modelling for Misclassified Interval-censoring and Competing Risks".
    """
    if not isinstance(n, Integral) or not 1 <= n <= 1_000_000:
        raise ModelError(f"n must be a whole number from 1 to 1,000,000, not {n!r}.")
    rng = generator(random_seed)
    subjects = pd.DataFrame(
        {"age_c": rng.normal(-0.125, 6.867, n), "log_psad": rng.normal(-2.273, 0.604, n)}
    )
    return simulate(
        surveillance_truth(sensitivity),
        subjects,
        visits=np.arange(0, _LONGEST_FOLLOW_UP + 0.25, 0.25),
        exams=[1, 2, 4, 6, 8, 10],
        censoring=rng.uniform(0, _LONGEST_FOLLOW_UP, n),
        jitter=0.036,
        horizon=_END,
        random_seed=rng,
    )
