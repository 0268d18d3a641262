"""Frozen descriptions of markers, events and priors. They hold no data and save as JSON."""

from mcicjm.spec.base import Spec, from_plain, to_plain
from mcicjm.spec.baselines import Baseline, Exponential, PiecewiseConstant, PSpline, Weibull
from mcicjm.spec.description import Description
from mcicjm.spec.families import (
    Bernoulli,
    Beta,
    Binomial,
    Family,
    Gamma,
    Gaussian,
    NegativeBinomial,
    Ordinal,
    Poisson,
    StudentT,
)
from mcicjm.spec.priors import Prior, Unknown
from mcicjm.spec.rules import Threshold
from mcicjm.spec.submodels import By, Covariate, Event, HiddenEvent, Marker, Shared

__all__ = [
    "Baseline",
    "Bernoulli",
    "Beta",
    "Binomial",
    "By",
    "Covariate",
    "Description",
    "Event",
    "Exponential",
    "Family",
    "Gamma",
    "Gaussian",
    "HiddenEvent",
    "Marker",
    "NegativeBinomial",
    "Ordinal",
    "PSpline",
    "PiecewiseConstant",
    "Poisson",
    "Prior",
    "Shared",
    "Spec",
    "StudentT",
    "Threshold",
    "Unknown",
    "Weibull",
    "from_plain",
    "to_plain",
]
