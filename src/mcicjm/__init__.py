"""Bayesian joint models of biomarkers and hidden, misclassified, competing events."""

from importlib.metadata import version

from mcicjm import datasets
from mcicjm.data import Cohort
from mcicjm.errors import (
    ConvergenceWarning,
    DataError,
    ExtrapolationWarning,
    ModelError,
    SamplingInterrupted,
)
from mcicjm.fits import load, save
from mcicjm.model import JointModel
from mcicjm.results import hazard_ratios, prior_table, summary
from mcicjm.spec import (
    Bernoulli,
    Beta,
    Binomial,
    By,
    Covariate,
    Event,
    Exponential,
    Family,
    Gamma,
    Gaussian,
    HiddenEvent,
    Marker,
    NegativeBinomial,
    Ordinal,
    PiecewiseConstant,
    Poisson,
    Prior,
    PSpline,
    Shared,
    StudentT,
    Unknown,
    Weibull,
)

__version__ = version("mcicjm")

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "By",
    "Cohort",
    "ConvergenceWarning",
    "Covariate",
    "DataError",
    "Event",
    "Exponential",
    "ExtrapolationWarning",
    "Family",
    "Gamma",
    "Gaussian",
    "HiddenEvent",
    "JointModel",
    "Marker",
    "ModelError",
    "NegativeBinomial",
    "Ordinal",
    "PSpline",
    "PiecewiseConstant",
    "Poisson",
    "Prior",
    "SamplingInterrupted",
    "Shared",
    "StudentT",
    "Unknown",
    "Weibull",
    "datasets",
    "hazard_ratios",
    "load",
    "prior_table",
    "save",
    "summary",
]
