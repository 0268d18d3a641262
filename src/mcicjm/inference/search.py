"""Newton's method for a Gaussian approximation of a density with many per-subject coordinates.

The mode of such a density says little about its scales. So the objective is the density averaged
over a mirrored pair of points, one SD either side of the per-subject coordinates' mean, which
stands in for the marginal density of the parameters. Hessians come from differences of gradients.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mcicjm.inference.compiled import LogDensity

_STEP = 1e-6  # of those differences, relative to each coordinate's plausible size
_LEAST_COUPLING, _MOST_COUPLINGS = 0.1, 8
_MOST_LOST = 0.9


class Search:
    """Moves the population coordinates ``free``, whose plausible changes are ``sizes``."""

    def __init__(
        self,
        density: LogDensity,
        start: np.ndarray,
        free: np.ndarray,
        sizes: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._density, self._point, self._free, self._sizes = density, start.copy(), free, sizes
        self._patterns = rng.choice(
            np.array([-1, 1], np.int8), (9, density.size - density.n_global)
        )
        self._mean = np.zeros(self._patterns.shape[1])
        self._precision = self._mean + 1

    def centre(self) -> np.ndarray:
        return np.r_[self._point, self._mean]

    def draw(self, rng: np.random.Generator, spread: float) -> np.ndarray:
        """A random point in the coordinates that ``decorrelate`` has set."""
        scale = np.full(len(self._point), 0.5)
        scale[self._free] = spread
        w = scale * rng.uniform(-(3**0.5), 3**0.5, len(scale))
        local = self._mean + rng.normal(size=len(self._mean)) / np.sqrt(self._precision)
        # The approximation can fail badly in one tail, as for a frailty's SD, and a chain that
        # starts there may never leave.
        least = self._density(np.r_[0 * w, local])[0] - 2 * np.sum(scale**2) - 20
        for _ in range(10):
            if self._density(np.r_[w, local])[0] > least:
                break
            w /= 2
        return np.r_[w, local]

    def _pair(self, change: Any, shift: Any, pattern: int) -> list[tuple[float, np.ndarray]]:
        point, offset = self._point.copy(), self._patterns[pattern] / np.sqrt(self._precision)
        point[self._free] += change
        mean = self._mean + shift
        return [self._density(np.concatenate([point, mean + s * offset])) for s in (1, -1)]

    def _objective(self, change: Any = 0, shift: Any = 0) -> tuple[float, np.ndarray, np.ndarray]:
        """Its value after a move, and its gradients by the parameters and by the mean."""
        (first, a), (second, b) = self._pair(change, shift, pattern=0)
        gradient = (a + b) / 2 if np.isfinite(first + second) else np.zeros(len(a))
        return (first + second) / 2, gradient[self._free], gradient[len(self._point) :]

    def _curvature(self) -> tuple[np.ndarray, np.ndarray]:
        """The parameters' covariance given the mean, and how they change the mean's gradient."""
        _, gradient, local = self._objective()
        steps = _STEP * self._sizes
        hessian, cross = np.empty((len(steps), len(steps))), np.empty((len(steps), len(local)))
        for k, change in enumerate(np.diag(steps)):
            _, moved, moved_local = self._objective(change)
            hessian[k], cross[k] = (gradient - moved) / steps[k], (moved_local - local) / steps[k]
        # No direction is taken to curve upwards, or to be much vaguer than its prior.
        scale = 1 / np.sqrt(np.maximum(np.abs(np.diag(hessian)), self._sizes**-2.0))
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scale, scale))
        least = (axes**2 * (scale / self._sizes)[:, None] ** 2).sum(axis=0) / 2
        covariance = (axes / np.maximum(np.abs(curvatures), least)) @ axes.T
        return covariance * np.outer(scale, scale), cross

    def _advance(self, step: np.ndarray, shift: np.ndarray) -> float:
        """Take as much of a move as raises the objective. Returns the gain."""
        value, length = self._objective()[0], 1 / max(1, np.abs(step / self._sizes).max())
        for _ in range(12):
            if (reached := self._objective(length * step, length * shift)[0]) > value:
                self._point[self._free] += length * step
                self._mean += length * shift
                return reached - value
            length /= 2
        return 0.0

    def step(self) -> float:
        """One step of the parameters alone, which is safe far from the peak. Returns the gain."""
        return self._advance(self._curvature()[0] @ self._objective()[1], 0 * self._mean)

    def _fit_precision(self) -> None:
        """Estimate the diagonal of the per-subject Hessian from random patterns of signs."""
        head, estimates = len(self._point), []
        for pattern in range(1, len(self._patterns)):
            (first, a), (second, b) = self._pair(0, 0, pattern)
            if np.isfinite(first + second):
                estimates.append((b - a)[head:] / 2 * self._patterns[pattern])
        if estimates:
            estimate = np.mean(estimates, axis=0) * np.sqrt(self._precision)
            self._precision = np.clip(estimate, 1, 10 * self._precision)

    def _solve(self, target: np.ndarray, local: np.ndarray) -> np.ndarray:
        """The per-subject Hessian's inverse times ``target``, by a few conjugate gradients."""
        solution, residual = np.zeros_like(target), target.copy()
        direction = residual / self._precision
        size = residual @ direction
        for _ in range(3 if size > 0 else 0):
            step = 1e-5 / np.abs(direction).max()
            product = (local - self._objective(0, step * direction)[2]) / step
            if (curvature := direction @ product) <= 0:
                break
            solution += size / curvature * direction
            residual -= size / curvature * product
            size, previous = residual @ (residual / self._precision), size
            if size < 1e-3 * previous:
                break
            direction = residual / self._precision + size / previous * direction
        return solution

    def decorrelate(self) -> None:
        """Step parameters and mean together, and give the density the resulting linear map."""
        for _ in range(4):
            self._fit_precision()
            _, gradient, local = self._objective()
            covariance, cross = self._curvature()
            root = _root(covariance)
            cross = root.T @ cross
            # Only a few combinations of the parameters move the subjects' coordinates noticeably.
            strengths, axes = np.linalg.eigh(cross / self._precision @ cross.T)
            axes = axes[:, strengths > _LEAST_COUPLING][:, -_MOST_COUPLINGS:]
            cross = axes.T @ cross
            shifts = np.array([self._solve(row, local) for row in cross]).reshape(cross.shape)
            # The share of their information that is lost by not knowing those coordinates.
            lost, turn = np.linalg.eigh((shifts @ cross.T + cross @ shifts.T) / 2)
            kept = np.clip(lost, 0, _MOST_LOST)
            axes, shifts = axes @ turn, turn.T @ shifts * (kept / np.maximum(lost, 1e-9))[:, None]
            widening = np.eye(len(root)) + axes * ((1 - kept) ** -0.5 - 1) @ axes.T
            rotation, loadings = root @ widening, widening @ axes
            w = rotation.T @ gradient + loadings @ (shifts @ local)
            if self._advance(rotation @ w, self._solve(local, local) + w @ loadings @ shifts) < 2:
                break
        density = self._density
        density.centre, density.rotation = self._point, np.eye(len(self._point))
        density.rotation[np.ix_(self._free, self._free)] = rotation
        density.loadings = np.zeros((len(self._point), len(shifts)))
        density.loadings[self._free], density.shifts = loadings, shifts
        density.refresh()


def _root(covariance: np.ndarray) -> np.ndarray:
    """The square root that keeps each new coordinate closest to its old one."""
    sd = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    return sd[:, None] * ((vectors * np.sqrt(np.abs(values))) @ vectors.T)
