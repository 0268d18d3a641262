"""Endpoints that are defined by a rule on a marker's readings."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Literal

from mcicjm.errors import ModelError
from mcicjm.spec.base import Spec, is_number

DATINGS = ("confirmation", "first", "interval")
DIRECTIONS: tuple[Literal["above", "below"], ...] = ("above", "below")


@dataclass(frozen=True)
class Threshold(Spec):
    """An endpoint that is met by the first run of consecutive readings at or beyond a threshold.

    A visit with no reading of the marker is skipped: it neither continues a run nor breaks one.
    Only readings from the subject's entry onwards count.

    Parameters
    ----------
    marker
        The column of measurements.
    threshold
        On the scale of that column, before any transform in a formula. A reading equal to it
        qualifies.
    dating
        When the endpoint is said to happen: at the last reading of the run (``"confirmation"``),
        at its first (``"first"``), or between the reading before the run and its first
        (``"interval"``). Studies differ, so there is no default.
    direction
        Whether readings ``"above"`` or ``"below"`` the threshold qualify.
    consecutive
        How many qualifying readings in a row meet the rule.
    window
        The longest time from one reading of a run to the next, in the cohort's unit. A qualifying
        reading that comes later than that starts a new run. By default any gap is allowed.

    Examples
    --------
    >>> rule = Threshold("psa", 0.2, dating="confirmation")
    """

    marker: str
    threshold: float
    _: KW_ONLY
    dating: Literal["confirmation", "first", "interval"] = None  # type: ignore[assignment]
    direction: Literal["above", "below"] = "above"
    consecutive: int = 2
    window: float | None = None

    def check(self) -> None:
        self.require(isinstance(self.marker, str), "marker", "a column of measurements")
        self.require(is_number(self.threshold), "threshold", "a finite number")
        if self.dating is None:
            raise ModelError(
                'Threshold needs a dating convention: dating="confirmation" (the last reading of '
                'the run), "first" (its first) or "interval" (between that and the one before).'
            )
        self.require(self.dating in DATINGS, "dating", '"confirmation", "first" or "interval"')
        self.require(self.direction in DIRECTIONS, "direction", '"above" or "below"')
        whole = isinstance(self.consecutive, Integral) and is_number(self.consecutive)
        self.require(whole and self.consecutive >= 1, "consecutive", "a whole number, 1 or more")
        valid = self.window is None or (is_number(self.window) and self.window > 0)
        self.require(valid, "window", "a time above 0, or None")

    def __repr__(self) -> str:
        options = f"dating={self.dating!r}, direction={self.direction!r}"
        options += f", consecutive={self.consecutive}"
        options += f", window={self.window!r}" * (self.window is not None)
        return f"Threshold({self.marker!r}, {self.threshold!r}, {options})"
