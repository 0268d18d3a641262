"""The terms that link a hazard to a marker: linear operators on its trajectory."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from mcicjm.design.expressions import OPERATORS, called, constants, parse, variable_name
from mcicjm.design.frames import Frame, ordered_key
from mcicjm.errors import ModelError
from mcicjm.spec.base import is_number

type Breaks = list[tuple[np.ndarray, np.ndarray]]

#: What may be applied to a link, under NumPy's and under PyTensor's names.
TRANSFORMS: dict[str, tuple[Callable[..., Any], str]] = {
    "exp": (np.exp, "exp"),
    "expit": (special.expit, "sigmoid"),
    "abs": (np.abs, "abs"),
    "square": (np.square, "square"),
}
_ARGUMENTS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "value": lambda *, lag=0: (None, lag),
    "slope": lambda *, lag=0: (None, lag),
    "change": lambda window, *, lag=0: (window, lag),
    "area": lambda window=None, *, lag=0: (window, lag),
    "average": lambda window=None, *, lag=0: (window, lag),
}


@dataclass(frozen=True)
class Reference:
    """``random(marker)`` or ``onset(event)``."""

    code: str
    function: str
    target: str


@dataclass(frozen=True)
class Link:
    """An operator on a marker's trajectory at time t - lag, perhaps inside a transform."""

    code: str
    marker: str
    operator: str
    window: float | None
    lag: float
    transform: str | None

    def apply(
        self, basis: Callable[[Frame], np.ndarray], frame: Frame, breaks: Breaks
    ) -> np.ndarray:
        """The operator on each function of a basis, which gives arrays of (functions, rows)."""
        assert frame.time is not None
        time = frame.time - self.lag

        def at(when: np.ndarray, **more: Any) -> np.ndarray:
            return basis(frame.replace(time=when, **more))

        if self.operator == "value":
            return at(time)
        if self.operator == "change":
            return at(time) - at(time - self.window)
        if self.operator == "slope":
            return _slope(at, time, frame, breaks)
        start = frame.table.clock.start
        end = np.maximum(time, start)
        begin = np.maximum(time - (self.window or np.inf), start)
        area = _integral(basis, frame, begin, end, breaks)
        if self.operator == "area":
            return area
        return np.where(end > begin, area / np.where(end > begin, end - begin, 1), at(end))

    def of_constant(self) -> float | None:
        """What it makes of a trajectory that is always 1, if that is constant too."""
        return {"value": 1.0, "average": 1.0, "change": 0.0, "slope": 0.0}.get(self.operator)

    def shifts(self) -> list[float]:
        """How much later than in the trajectory a jump shows up in this term."""
        return [self.lag, self.lag + self.window] if self.window else [self.lag]

    def spread(
        self, centre: float, scale: float, moves: float, duration: float
    ) -> tuple[float, float]:
        """A rough mean and SD, if a subject's marker ``moves`` so far in a typical follow-up."""
        span = min(self.window or duration / 2, duration)
        centre, scale = {
            "change": (0.0, moves * span / duration),
            "slope": (0.0, moves / duration),
            "area": (centre * span, scale * span),
        }.get(self.operator, (centre, scale))
        if self.transform is None:
            return centre, scale
        # Within two SDs, since exp() of the tails would set the scale by itself.
        with np.errstate(all="ignore"):
            values = TRANSFORMS[self.transform][0](centre + scale * np.linspace(-1.7, 1.7, 35))
            mean, sd = float(values.mean()), float(values.std())
        if not 0 < sd < np.inf:
            raise ModelError(
                f"The term {self.code!r} overflows or is constant for a marker near {centre:.3g}. "
                "Rescale the marker, or drop the transform."
            )
        return mean, sd


def _slope(at: Callable[..., np.ndarray], time: np.ndarray, frame: Frame, breaks: Breaks) -> Any:
    """Central differences, with a step that reaches across neither the start nor a break."""
    step = np.full(len(time), 1e-5 * frame.table.clock.span)
    cases, start = np.arange(len(frame.table)), frame.table.clock.start
    keys = np.sort(np.concatenate([ordered_key(*pair) for pair in [(cases, start), *breaks]]))
    after = np.searchsorted(keys, ordered_key(frame.case, time))
    centre = time
    for near in (keys[np.maximum(after - 1, 0)], keys[np.minimum(after, len(keys) - 1)]):
        close = (near.real == frame.case) & (np.abs(time - near.imag) < 2 * step)
        side = np.where((time > near.imag) | ((time == start) & (near.imag == start)), 1, -1)
        centre = np.where(close, near.imag + 2 * side * step, centre)
    left, right = (at(centre + shift, step_time=time) for shift in (-step, step))
    slope = (right - left) / (2 * step)
    if (centre != time).any():
        slope += (time - centre) * (left - 2 * at(centre, step_time=time) + right) / step**2
    return slope


def _integral(
    basis: Callable[[Frame], np.ndarray],
    frame: Frame,
    begin: np.ndarray,
    end: np.ndarray,
    breaks: Breaks,
) -> np.ndarray:
    """Running Gauss-Legendre sums over each case's ends, breaks and a regular grid."""
    table = frame.table
    start, span = table.clock.start, table.clock.span
    latest = np.full(len(table), start)
    np.maximum.at(latest, frame.case, end)
    # Finer at the start, where terms such as sqrt(time) bend, and coarser far past the follow-up.
    beyond = np.arange(16 * np.log2(max((latest.max(initial=start) - start) / span, 1)))
    grid = start + span * np.r_[0.5 ** np.arange(20, 5, -1), np.arange(32) / 32, 2 ** (beyond / 16)]
    case, step = np.nonzero(grid < latest[:, None])
    inner = [(c[kept], t[kept]) for c, t in breaks for kept in [(t > start) & (t < latest[c])]]
    pairs = [(frame.case, begin), (frame.case, end), (case, grid[step]), *inner]
    keys, where = np.unique(np.concatenate([ordered_key(*p) for p in pairs]), return_inverse=True)
    same = np.flatnonzero(np.diff(keys.real) == 0)
    case, low, width = keys.real[same].astype(int), keys.imag[same], np.diff(keys.imag)[same]
    pieces = sum(
        basis(table.at(case, low + width * (node + 1) / 2)) * (width * weight / 2)
        for node, weight in zip(*np.polynomial.legendre.leggauss(3), strict=True)
    )
    running = np.zeros((np.shape(pieces)[0], len(keys)))
    running[:, same + 1] = pieces
    # Each case starts again from zero, or the others' areas would swamp its digits.
    firsts = np.flatnonzero(np.diff(keys.real, prepend=-1))
    running[:, firsts[1:]] = -np.add.reduceat(running, firsts, axis=1)[:, :-1]
    running = running.cumsum(axis=1)
    return running[:, where[len(end) : 2 * len(end)]] - running[:, where[: len(end)]]


def read_special(code: str) -> Link | Reference | None:
    """The link or reference that a factor of a hazard formula stands for, if it is one."""
    node, transform = parse(code), None
    if isinstance(node, ast.Call) and called(node) in TRANSFORMS and len(node.args) == 1:
        node, transform = node.args[0], called(node)
    name = called(node)
    if name not in OPERATORS and (transform or name not in ("random", "onset")):
        return None
    assert isinstance(node, ast.Call)
    target = variable_name(node.args[0]) if node.args else None
    if name not in OPERATORS:
        if target is None or len(node.args) > 1 or node.keywords:
            raise ModelError(f"In the term {code!r}: {name}() takes one name.")
        return Reference(code, str(name), target)
    args, options = constants(node)
    try:
        window, lag = _ARGUMENTS[name](*args, **options)
    except TypeError:
        target = None
    if target is None:
        usage = str(inspect.signature(_ARGUMENTS[name])).replace("*, ", "")[1:]
        raise ModelError(f"In the term {code!r}: write {name}(marker, {usage}.")
    unlimited = window is None and name != "change"
    if not (is_number(lag) and lag >= 0 and (unlimited or (is_number(window) and window > 0))):
        raise ModelError(f"In the term {code!r}: a window must be above 0, and a lag 0 or more.")
    return Link(code, target, name, window, lag, transform)
