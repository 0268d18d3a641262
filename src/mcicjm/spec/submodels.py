"""The parts of a joint model: markers, events and models of incomplete covariates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from mcicjm.errors import ModelError
from mcicjm.spec.base import Spec, is_number
from mcicjm.spec.baselines import Baseline, PSpline
from mcicjm.spec.families import Family, Gaussian
from mcicjm.spec.priors import Prior


@dataclass(frozen=True)
class Shared(Spec):
    """As a marker's ``random``: borrow another marker's random effects, each times a loading."""

    marker: str

    def check(self) -> None:
        self.require(isinstance(self.marker, str), "marker", "the name of a marker")


@dataclass(frozen=True)
class Marker(Spec):
    """A mixed model of one repeated measurement.

    Parameters
    ----------
    formula
        The response and the fixed effects, as in ``"log(bili) ~ ns(time, df=3) + age"``.
    random
        The random effects by subject, as in ``"time"`` (with an intercept), ``"0 + time"``
        (without) or ``"0"`` (none); or ``Shared("other")``.
    family
        The distribution of a reading around the trajectory.
    """

    formula: str
    random: str | Shared = "1"
    family: Family = Gaussian()  # noqa: RUF009

    def check(self) -> None:
        sides = self.formula.split("~") if isinstance(self.formula, str) else []
        self.require(len(sides) > 1 and sides[0].strip(), "formula", 'text like "psa ~ time"')
        self.require(isinstance(self.random, str | Shared), "random", 'text like "time", or Shared')
        self.require(isinstance(self.family, Family), "family", "a family such as Gaussian()")


@dataclass(frozen=True)
class Event(Spec):
    """An event whose time is seen exactly, with a proportional cause-specific hazard.

    Parameters
    ----------
    formula
        Covariates and links to markers, as in ``"age + value(psa)"``; ``"1"`` for none.
    baseline
        The baseline hazard.
    frailty
        Whether each subject's log hazard has a normal random effect of its own.
    distinct
        Declares that the event is not defined by a rule on a marker of the model, even if such a
        rule happens to reproduce it. Otherwise ``fit`` refuses an event that a rule reproduces.
    """

    formula: str = "1"
    baseline: Baseline = PSpline()  # noqa: RUF009
    frailty: bool = False
    distinct: bool = field(default=False, kw_only=True)

    def check(self) -> None:
        self.require(isinstance(self.formula, str), "formula", 'text like "age + value(psa)"')
        self.require(isinstance(self.baseline, Baseline), "baseline", "one such as PSpline()")
        self.require(isinstance(self.frailty, bool), "frailty", "True or False")
        self.require(isinstance(self.distinct, bool), "distinct", "True or False")


def _is_chance(value: Any) -> bool:
    return isinstance(value, Prior) or (is_number(value) and 0 < value <= 1)


@dataclass(frozen=True)
class By(Spec):
    """An accuracy that differs between kinds of examination.

    Parameters
    ----------
    column
        The column of the exams that gives the kind.
    values
        A number or a prior for each kind.
    """

    column: str
    values: Mapping[Any, float | Prior]

    def check(self) -> None:
        self.require(isinstance(self.column, str), "column", "a column of the exams")
        listed = isinstance(self.values, Mapping) and self.values
        valid = listed and all(map(_is_chance, self.values.values()))
        self.require(valid, "values", "a dict of numbers above 0 and at most 1, or Priors")


@dataclass(frozen=True)
class HiddenEvent(Event):
    """An irreversible onset that only examinations can find.

    Parameters
    ----------
    formula, baseline, frailty, distinct
        The hazard of onset, as for ``Event``.
    sensitivity
        The chance of a positive result after onset: a number, a ``Prior`` or a ``By``. The data
        can hardly tell it, so it has no default.
    specificity
        The chance of a negative result before onset, given in the same way.
    prevalence
        The chance that onset came before entry, and so before any listed examination.
    after_positive
        What to do with a record that goes on after a positive result: ``"stop"`` cuts it there,
        and ``"continue"`` uses all of it.
    """

    _: KW_ONLY
    sensitivity: float | Prior | By = None  # type: ignore[assignment]
    specificity: float | Prior | By = 1.0
    prevalence: float | Prior = 0.0
    after_positive: Literal["stop", "continue"] | None = None

    def check(self) -> None:
        super().check()
        if self.sensitivity is None:
            raise ModelError(
                "HiddenEvent needs a sensitivity, since the data can hardly tell it: a number (1 "
                'for a perfect test) or a prior such as Prior("Uniform", lower=0.5, upper=0.9).'
            )
        for option in ("sensitivity", "specificity"):
            value = getattr(self, option)
            valid = isinstance(value, By) or _is_chance(value)
            self.require(valid, option, "above 0 and at most 1, a Prior or a By")
        valid = self.prevalence == 0 or (_is_chance(self.prevalence) and self.prevalence != 1)
        self.require(valid, "prevalence", "at least 0 and below 1, or a Prior")
        valid = self.after_positive in ("stop", "continue", None)
        self.require(valid, "after_positive", '"stop" or "continue"')

    def accuracy(self, option: str) -> dict[str, float | Prior]:
        """The values of one option under their names in ``summary``, one for each kind of exam."""
        value = getattr(self, option)
        if isinstance(value, By):
            return {f"{option}[{kind}]": item for kind, item in value.values.items()}
        return {option: value}


@dataclass(frozen=True)
class Covariate(Spec):
    """The model of an incomplete covariate, in place of the default.

    Parameters
    ----------
    formula
        Its predictors, as in ``"age + sex"``.
    random
        The random effects of a covariate that changes between visits.
    """

    formula: str
    random: str = "1"

    def check(self) -> None:
        self.require(isinstance(self.formula, str), "formula", 'text like "age + sex"')
        self.require(isinstance(self.random, str), "random", 'text like "1" or "time"')
