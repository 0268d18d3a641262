"""Priors, named after PyMC's distributions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mcicjm.errors import ModelError
from mcicjm.spec.base import Spec, is_number


@dataclass(frozen=True, init=False, repr=False)
class Prior(Spec):
    """A continuous PyMC distribution, by name, with numbers as its parameters.

    Examples
    --------
    >>> Prior("Uniform", lower=0.5, upper=0.9)
    Uniform(lower=0.5, upper=0.9)
    """

    distribution: str
    parameters: Mapping[str, float]

    def __init__(self, distribution: str, *unnamed: Any, **parameters: Any) -> None:
        if unnamed:
            raise ModelError(
                'Name the parameters of a prior, as in Prior("Normal", mu=0, sigma=1).'
            )
        object.__setattr__(self, "distribution", distribution)
        object.__setattr__(self, "parameters", parameters.get("parameters", parameters))
        self.__post_init__()

    def check(self) -> None:
        is_name = isinstance(self.distribution, str) and self.distribution.isidentifier()
        self.require(is_name, "distribution", 'a name such as "Normal"')
        self.require(all(map(is_number, self.parameters.values())), "parameters", "finite numbers")

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value:.6g}" for name, value in self.parameters.items())
        return f"{self.distribution}({shown})"


@dataclass(frozen=True)
class Unknown:
    """A scalar that a family or baseline wants estimated.

    Parameters
    ----------
    prior
        Its default prior.
    lower, upper
        Its range. A prior that reaches outside is refused.
    after
        The name of an earlier scalar. If given, the prior is that of the step up from it.
    """

    prior: Prior
    lower: float = 0.0
    upper: float = math.inf
    after: str | None = None


def half_t(scale: float) -> Prior:
    return Prior("HalfStudentT", nu=3.0, sigma=scale)
