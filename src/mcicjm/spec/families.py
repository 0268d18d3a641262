"""Distributions of a marker's readings around its trajectory."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from mcicjm.errors import DataError
from mcicjm.spec.base import Spec, is_number
from mcicjm.spec.priors import Prior, Unknown, half_t

type Values = Mapping[str, Any]
_LOGISTIC_SCALE = 2.0  # about the SD of the logistic distribution


def _pt() -> Any:
    import pytensor.tensor as pt

    return pt


def _is_count(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y == np.round(y))


class Family(Spec):
    """Base class of marker distributions.

    A new family is a frozen dataclass with ``log_density`` and ``sample``; the rest has defaults
    for a real-valued marker with the identity link. Everywhere ``eta`` is the trajectory on the
    link scale, and ``p`` maps the names in ``parameters`` and ``columns`` to their values.
    """

    #: What a reading must be, to complete the sentence "... must be".
    requirement: ClassVar[str] = "a finite number"
    #: How far along the link scale a quadratic follows its log density. Affects speed only.
    reach: ClassVar[float] = math.inf

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        """Its scalars, fixed or unknown. ``scale`` is the marker's spread on the link scale."""
        return {}

    def columns(self) -> Mapping[str, str | float]:
        """Per-reading data that it needs: a column of the measurements, or a number."""
        return {}

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        """Elementwise log density, in PyTensor."""
        raise NotImplementedError

    def log_tail(self, limit: Any, eta: Any, p: Values, upper: Any) -> Any:
        """Log probability above ``limit`` where ``upper``, else below it. For assay limits."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        """Random readings, in NumPy."""
        raise NotImplementedError

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        """The expected reading."""
        return eta

    def valid(self, y: np.ndarray, p: Values) -> np.ndarray:
        return np.isfinite(y)

    def spread(self, y: np.ndarray, offset: np.ndarray, p: Values) -> tuple[float, float]:
        """Rough centre and scale of the readings on the link scale, for default priors."""
        rough = self.rough_link(y) - offset
        return float(rough.mean()), float(rough.std())

    def rough_link(self, y: np.ndarray) -> np.ndarray:
        return y

    def labels(self) -> Sequence[Any] | None:
        """The values that stand for readings 0, 1, ..., if readings are categories."""
        return None

    def learn(self, labels: Sequence[Any], ordered: bool) -> Family:
        """This family, completed from the distinct values of the marker."""
        return self


class _Symmetric(Family):
    """A symmetric location-scale family, whose readings may lie beyond assay limits."""

    def log_cdf(self, z: Any, p: Values) -> Any:
        raise NotImplementedError

    def log_tail(self, limit: Any, eta: Any, p: Values, upper: Any) -> Any:
        return self.log_cdf(_pt().where(upper, eta - limit, limit - eta) / p["sigma"], p)


@dataclass(frozen=True)
class Gaussian(_Symmetric):
    """Normal errors with standard deviation ``sigma``."""

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        return {"sigma": Unknown(half_t(scale))}

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        constant = _pt().log(p["sigma"]) + 0.5 * math.log(2 * math.pi)
        return (y - eta) ** 2 * (-0.5 / p["sigma"] ** 2) - constant

    def log_cdf(self, z: Any, p: Values) -> Any:
        pt = _pt()
        # Each branch gets a harmless input where the other is taken, or gradients would be NaN.
        low, high = pt.where(z < 0, -z, 0.0), pt.where(z < 0, 0.0, z)
        lower = pt.log(pt.erfcx(low / math.sqrt(2)) / 2) - low**2 / 2
        return pt.where(z < 0, lower, pt.log1p(-pt.erfc(high / math.sqrt(2)) / 2))

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.normal(eta, p["sigma"])


@dataclass(frozen=True)
class StudentT(_Symmetric):
    """Student-t errors with scale ``sigma``. Their SD is ``sigma * sqrt(df / (df - 2))``.

    Parameters
    ----------
    df
        Degrees of freedom: a number, or a prior to estimate them.
    """

    df: float | Prior = Prior("Gamma", alpha=2.0, beta=0.1)  # noqa: RUF009

    def check(self) -> None:
        valid = isinstance(self.df, Prior) or (is_number(self.df) and self.df > 0)
        self.require(valid, "df", "a positive number or a Prior")

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        df = Unknown(self.df) if isinstance(self.df, Prior) else self.df
        return {"sigma": Unknown(half_t(scale)), "df": df}

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt, df = _pt(), p["df"]
        constant = pt.gammaln((df + 1) / 2) - pt.gammaln(df / 2) - pt.log(df * math.pi) / 2
        square = (y - eta) ** 2 * (1 / (df * p["sigma"] ** 2))
        return pt.log1p(square) * (-(df + 1) / 2) + (constant - pt.log(p["sigma"]))

    def log_cdf(self, z: Any, p: Values) -> Any:
        pt, df = _pt(), p["df"]
        # The smaller tail, in a form that is smooth at zero and cancels nowhere.
        root = pt.sqrt(z**2 + df)
        a, x = df / 2, df / (2 * root * (root + pt.where(z < 0, -z, z)))
        # Before betainc underflows, the first terms of its continued fraction take over.
        lead = a * (pt.log(x) + pt.log1p(-x)) + pt.gammaln(df) - 2 * pt.gammaln(a) - pt.log(a)
        far, fraction = lead < -300, 1.0
        small = pt.where(far, x, 0.0)
        for m in (1, 0):
            even = (m + 1) * (a - m - 1) / ((a + 2 * m + 1) * (a + 2 * m + 2))
            odd = (a + m) * (df + m) / ((a + 2 * m) * (a + 2 * m + 1))
            fraction = 1 - odd * small / (1 + even * small / fraction)
        tail = pt.betainc(a, a, pt.where(far, 0.25, x))
        lower = pt.where(far, lead - pt.log(fraction), pt.log(pt.where(z < 0, tail, 0.5)))
        return pt.where(z < 0, lower, pt.log1p(-pt.where(far, 0.0, tail)))

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return eta + p["sigma"] * rng.standard_t(p["df"], eta.shape)


@dataclass(frozen=True)
class Bernoulli(Family):
    """A yes/no marker with the logit link."""

    requirement = '0 or 1, a boolean, or "yes" or "no" (for other labels, write I(x == "label"))'
    reach = 3.0

    def labels(self) -> Sequence[Any]:
        return (0, 1)

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        return -_pt().softplus((1 - 2 * y) * eta)

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.binomial(1, special.expit(eta))

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        return special.expit(eta)

    def spread(self, y: np.ndarray, offset: np.ndarray, p: Values) -> tuple[float, float]:
        return special.logit((y.sum() + 0.5) / (len(y) + 1)) - offset.mean(), _LOGISTIC_SCALE


@dataclass(frozen=True)
class Binomial(Family):
    """Successes out of ``trials`` (a number or a column), with the logit link."""

    trials: str | int
    requirement = "a whole number from 0 to the number of trials"
    reach = 3.0

    def check(self) -> None:
        count = is_number(self.trials) and _is_count(np.array(self.trials)) and self.trials != 0
        self.require(count or isinstance(self.trials, str), "trials", "a count or a column name")

    def columns(self) -> Mapping[str, str | float]:
        return {"trials": self.trials}

    def valid(self, y: np.ndarray, p: Values) -> np.ndarray:
        return _is_count(y) & _is_count(p["trials"]) & (y <= p["trials"])

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt, n = _pt(), p["trials"]
        ways = pt.gammaln(n + 1) - pt.gammaln(y + 1) - pt.gammaln(n - y + 1)
        return y * eta - n * pt.softplus(eta) + ways

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.binomial(np.asarray(p["trials"], int), special.expit(eta))

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        return p["trials"] * special.expit(eta)

    def spread(self, y: np.ndarray, offset: np.ndarray, p: Values) -> tuple[float, float]:
        share = (y.sum() + 0.5) / (p["trials"].sum() + 1)
        return special.logit(share) - offset.mean(), _LOGISTIC_SCALE


@dataclass(frozen=True)
class Poisson(Family):
    """Counts with the log link."""

    requirement = "a whole number, 0 or more"
    reach = 1.0

    def valid(self, y: np.ndarray, p: Values) -> np.ndarray:
        return _is_count(y)

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        return y * eta - _pt().exp(eta) - _pt().gammaln(y + 1)

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.poisson(np.exp(eta))

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        return np.exp(eta)

    def rough_link(self, y: np.ndarray) -> np.ndarray:
        return np.log(y + 0.5)

    def spread(self, y: np.ndarray, offset: np.ndarray, p: Values) -> tuple[float, float]:
        # Among small counts the logs vary less than the rates do, hence the least scale.
        centre = np.log((y.sum() + 0.5) / np.exp(offset).sum())
        return centre, max(float(np.std(self.rough_link(y) - offset)), 1.0)


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Overdispersed counts with the log link and variance ``mean + dispersion * mean**2``."""

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        return {"dispersion": Unknown(half_t(1.0))}

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt, size = _pt(), 1 / p["dispersion"]
        odds = eta + pt.log(p["dispersion"])
        ways = pt.gammaln(y + size) - pt.gammaln(size) - pt.gammaln(y + 1)
        return y * odds - (y + size) * pt.softplus(odds) + ways

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.poisson(rng.gamma(1 / p["dispersion"], p["dispersion"] * np.exp(eta)))


@dataclass(frozen=True)
class Gamma(Family):
    """Positive readings with the log link and variance ``mean**2 / shape``."""

    requirement = "above 0"
    reach = 1.0

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        return {"shape": Unknown(Prior("LogNormal", mu=-2 * math.log(scale) + 1, sigma=3.0))}

    def valid(self, y: np.ndarray, p: Values) -> np.ndarray:
        return y > 0

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt, shape = _pt(), p["shape"]
        ratio = pt.log(y) - eta
        constant = shape * pt.log(shape) - pt.gammaln(shape)
        return shape * (ratio - pt.exp(ratio)) - pt.log(y) + constant

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.gamma(p["shape"], np.exp(eta) / p["shape"])

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        return np.exp(eta)

    def rough_link(self, y: np.ndarray) -> np.ndarray:
        return np.log(y)


@dataclass(frozen=True)
class Beta(Family):
    """Proportions with the logit link and variance ``mean * (1 - mean) / (1 + precision)``."""

    requirement = "strictly between 0 and 1"
    reach = 1.0

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        return {"precision": Unknown(Prior("LogNormal", mu=-2 * math.log(scale) + 2, sigma=3.0))}

    def valid(self, y: np.ndarray, p: Values) -> np.ndarray:
        return (y > 0) & (y < 1)

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt = _pt()
        a, b = p["precision"] * pt.sigmoid(eta), p["precision"] * pt.sigmoid(-eta)
        constant = pt.gammaln(p["precision"]) - pt.gammaln(a) - pt.gammaln(b)
        return (a - 1) * pt.log(y) + (b - 1) * pt.log1p(-y) + constant

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        return rng.beta(p["precision"] * special.expit(eta), p["precision"] * special.expit(-eta))

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        return special.expit(eta)

    def rough_link(self, y: np.ndarray) -> np.ndarray:
        return special.logit(y)


@dataclass(frozen=True)
class Ordinal(Family):
    """Ordered categories with proportional odds: P(above level k) = expit(eta - threshold k).

    The first threshold is 0, so that the formula keeps its intercept.

    Parameters
    ----------
    levels
        The categories from lowest to highest. Numbers need no listing.
    """

    levels: Sequence[Any] | None = None
    requirement = "one of the family's levels"
    reach = 3.0

    def check(self) -> None:
        if self.levels is not None:
            listed = isinstance(self.levels, tuple) and len(set(self.levels)) == len(self.levels)
            self.require(listed and len(self.levels) > 1, "levels", "two or more distinct values")

    def learn(self, labels: Sequence[Any], ordered: bool) -> Family:
        if self.levels is None and not ordered:
            raise DataError(
                f"The order of the categories {list(labels)} is unknown. "
                "List them from lowest to highest in Ordinal(levels=[...])."
            )
        return self if self.levels else dataclasses.replace(self, levels=labels)

    def labels(self) -> Sequence[Any]:
        return self.levels or ()

    def _names(self) -> list[str]:
        shown = [f"{level:g}" if is_number(level) else level for level in self.labels()]
        return [f"threshold[{a}|{b}]" for a, b in itertools.pairwise(shown[1:])]

    def parameters(self, scale: float) -> Mapping[str, float | Unknown]:
        names = self._names()
        pairs = zip(names, [None, *names], strict=False)
        return {name: Unknown(half_t(scale), after=previous) for name, previous in pairs}

    def _thresholds(self, p: Values) -> list[Any]:
        return [0.0, *(p[name] for name in self._names())]

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt, top = _pt(), len(self.labels()) - 1
        cuts, level = pt.stack(self._thresholds(p)).astype("float64"), y.astype("int64")
        # expit(a) - expit(b) = expit(a) expit(-b) (1 - exp(b - a)), which cancels nowhere.
        widths = pt.concatenate([[0.0], pt.log1mexp(cuts[:-1] - cuts[1:]), [0.0]])
        above = pt.softplus(cuts[pt.maximum(level - 1, 0)] - eta) * (y > 0)
        below = pt.softplus(eta - cuts[pt.minimum(level, top - 1)]) * (y < top)
        return widths[level] - above - below

    def sample(self, rng: np.random.Generator, eta: np.ndarray, p: Values) -> np.ndarray:
        latent = rng.logistic(eta)
        return np.sum([latent > cut for cut in self._thresholds(p)], axis=0)

    def mean(self, eta: np.ndarray, p: Values) -> np.ndarray:
        """The expected rank of the category, counted from 0."""
        return np.sum([special.expit(eta - cut) for cut in self._thresholds(p)], axis=0)

    def spread(self, y: np.ndarray, offset: np.ndarray, p: Values) -> tuple[float, float]:
        return Bernoulli().spread(y > 0, offset, p)


@dataclass(frozen=True)
class Categorical(Family):
    """Unordered levels of an incomplete covariate. ``eta`` has a row per level after the first."""

    reach = 3.0

    def log_density(self, y: Any, eta: Any, p: Values) -> Any:
        pt = _pt()
        rows = eta if isinstance(eta, list) else [eta]
        chosen = sum(row * pt.eq(y, level) for level, row in enumerate(rows, start=1))
        total = pt.softplus(rows[0])
        for row in rows[1:]:
            total += pt.softplus(row - total)
        return chosen - total

    def spread(self, y: np.ndarray, offset: np.ndarray, p: Values) -> tuple[float, float]:
        return 0.0, _LOGISTIC_SCALE / 2
