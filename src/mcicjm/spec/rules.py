"""Endpoints that are defined by a rule on a marker's readings."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Literal

from mcicjm.errors import ModelError
from mcicjm.spec.base import Spec, is_number

DATINGS = ("confirmation", "first", "interval")
DIRECTIONS: tuple[Literal["above", "below"], ...] = ("above", "below")
#: The reference that follows the readings, for a rule in each direction.
EXTREMES: dict[str, Literal["nadir", "peak"]] = {"above": "nadir", "below": "peak"}


@dataclass(frozen=True)
class Threshold(Spec):
    """An endpoint that is met by the first run of consecutive readings at or beyond a threshold.

    A visit with no reading of the marker is skipped: it neither continues a run nor breaks one.
    Only readings from the subject's entry onwards can qualify.

    With ``plus`` or ``times``, the threshold is relative to the subject's own earlier readings. The
    ``"baseline"`` is the last reading at or before entry, or else the first after it. The
    ``"nadir"`` is the lowest reading so far from the baseline on, and the ``"peak"`` the highest.
    Beyond an assay limit, a reading qualifies only if the reported bounds prove the change.

    Parameters
    ----------
    marker
        The column of measurements.
    threshold
        On the scale of that column, before any transform in a formula. A reading equal to it
        qualifies.
    plus
        ``"baseline"``, ``"nadir"`` or ``"peak"``: readings are held against the threshold plus that
        reference. A fall has a negative threshold.
    times
        Likewise, against the threshold times that reference. A fall of 40% has the threshold 0.6.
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
    >>> phoenix = Threshold("psa", 2, plus="nadir", consecutive=1, dating="confirmation")
    >>> doubling = Threshold("creatinine", 2, times="baseline", dating="first")
    >>> decline = Threshold("egfr", 0.6, times="baseline", direction="below", dating="first")
    """

    marker: str
    threshold: float
    _: KW_ONLY
    plus: Literal["baseline", "nadir", "peak"] | None = None
    times: Literal["baseline", "nadir", "peak"] | None = None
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
        for option in ("plus", "times"):
            valid = getattr(self, option) in (None, "baseline", *EXTREMES.values())
            self.require(valid, option, '"baseline", "nadir", "peak" or None')
        if self.reference:
            self._check_change()

    def _check_change(self) -> None:
        if self.plus and self.times:
            raise ModelError("Threshold takes plus= or times=, not both.")
        unchanged = 1 if self.times else 0
        if self.sign * (self.threshold - unchanged) <= 0 or (self.times and self.threshold <= 0):
            example = (
                'A rise of 25% is 1.25, and a fall of 40% is 0.6 with direction="below".'
                if self.times
                else 'A rise of 2 is 2, and a fall of 2 is -2 with direction="below".'
            )
            raise ModelError(
                f"Threshold: {self.threshold:g} {'times' if self.times else 'plus'} the "
                f"{self.reference} is no level {self.direction} it. {example}"
            )
        if self.reference not in ("baseline", EXTREMES[self.direction]):
            raise ModelError(
                'Threshold: a rise is counted from the "baseline" or the "nadir", and a fall from '
                'the "baseline" or the "peak".'
            )

    @property
    def reference(self) -> str | None:
        """What the threshold is relative to, if anything."""
        return self.plus or self.times

    @property
    def moves(self) -> bool:
        """Whether later readings can change the reference."""
        return self.reference in EXTREMES.values()

    @property
    def sign(self) -> int:
        """1 if high readings qualify, and -1 if low ones do."""
        return 1 if self.direction == "above" else -1

    def __repr__(self) -> str:
        options = f"{'plus' if self.plus else 'times'}={self.reference!r}, " * bool(self.reference)
        options += f"dating={self.dating!r}, direction={self.direction!r}"
        options += f", consecutive={self.consecutive}"
        options += f", window={self.window!r}" * (self.window is not None)
        return f"Threshold({self.marker!r}, {self.threshold!r}, {options})"
