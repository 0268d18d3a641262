"""A quick approximate fit that shapes the sampler's coordinates. It affects speed, not results.

Two steps alternate. The subjects' sites are refitted to the current parameters. Then the
parameters take a Newton step on the log density, averaged over a fixed mirrored pair of draws of
the whitened random effects, which approximates their marginal density. The last Hessian gives the
rotation under which the parameters are nearly independent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_expression

from mcicjm.errors import DataError, ModelError, first_few
from mcicjm.inference.compiled import LogDensity
from mcicjm.inference.graph import Posterior
from mcicjm.likelihood import Evaluator, Sites, interpret
from mcicjm.likelihood.evaluator import refine

MOST_ROUNDS = 30
_STEP = 1e-6  # of the differences for the Hessian, relative to each coordinate's plausible size


class Prefit:
    """Compiles a posterior's density and tunes its coordinates.

    ``extra`` are the free variables that the user added; they stay at their initial values here.
    """

    def __init__(self, posterior: Posterior) -> None:
        self.posterior, model = posterior, posterior.model
        own = [item.variable for item in posterior.coordinates]
        self.extra = [rv for rv in model.free_RVs if rv not in (*own, *posterior.local)]
        if discrete := [rv.name for rv in self.extra if not rv.dtype.startswith("float")]:
            raise ModelError(f"NUTS cannot sample the discrete {first_few(discrete)}. Sum it out.")
        start, self._sizes, self._free = self._starting_values()
        self._point = np.concatenate([np.ravel(value) for value in start])
        shapes = [value.shape for value in start]
        shapes += [
            tuple(len(model.coords[d]) for d in model.named_vars_to_dims[rv.name])
            for rv in posterior.local
        ]
        self.variables = [*own, *self.extra, *posterior.local]
        self.density = LogDensity(model, self.variables, shapes, len(self._point))
        outputs = [posterior.parameters, posterior.effects, *posterior.noise.values()]
        self._state = interpret(self.density.values, posterior.as_values(outputs))

    def _starting_values(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        model, items = self.posterior.model, self.posterior.coordinates
        strategies = model.rvs_to_initial_values | {item.variable: item.start for item in items}
        shifted = strategies | {item.variable: item.start + item.size / 100 for item in items}
        variables = [item.variable for item in items] + self.extra
        expressions = [
            make_initial_point_expression(
                free_rvs=variables,
                rvs_to_transforms=model.rvs_to_transforms,
                initval_strategies=chosen,
                return_transformed=True,
            )
            for chosen in (strategies, shifted)
        ]
        values = interpret([], [*expressions[0], *expressions[1][: len(items)]])()
        start, moved = values[: len(variables)], values[len(variables) :]
        sizes = [100 * np.abs(b - a) for a, b in zip(start, moved, strict=False)]
        free = np.flatnonzero(~np.concatenate([item.held for item in items]))
        return start, np.concatenate(sizes)[free], free

    def state(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """The parameters, random effects and gaps' noise at a point of the sampler."""
        parameters, effects, *noise = self._state(*self.density.unpack(point))
        return parameters, effects, dict(zip(self.posterior.noise, noise, strict=True))

    def run(self) -> None:
        posterior, density, rng = self.posterior, self.density, np.random.default_rng(0)
        self._local = rng.normal(size=density.size - density.n_global)
        sites = Sites(Evaluator(posterior.arrays)) if posterior.arrays.design.effects else None
        for round in range(MOST_ROUNDS):
            if sites:
                sites.update(self.state(np.r_[self._point, self._local])[0], 2 if round else 6)
                posterior.sites.set_value(sites.packed, borrow=True)  # type: ignore[attr-defined]
                density.refresh()
            if not round:
                self._check_start()
            gain, covariance = self._newton_step()
            if round > 1 and gain < 0.2:
                break
        rotation = np.eye(density.n_global)
        rotation[np.ix_(self._free, self._free)] = _root(covariance)
        density.centre.set_value(self._point)
        density.rotation.set_value(rotation)
        self.refine([self.draw(rng, spread=1.0) for _ in range(4)])

    def refine(self, points: Sequence[np.ndarray]) -> None:
        """Make the quadrature accurate at these points of the sampler."""
        arrays = refine(self.posterior.arrays, [self.state(point) for point in points])
        if arrays is not self.posterior.arrays:
            self.posterior.use_quadrature(arrays)
        self.density.refresh()

    def draw(self, rng: np.random.Generator, spread: float) -> np.ndarray:
        """A point from the approximate posterior, with the parameters ``spread`` times as wide."""
        point = rng.normal(size=self.density.size)
        scale = np.full(self.density.n_global, 0.5)
        scale[self._free] = spread
        point[: len(scale)] *= scale
        return point

    def _objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        pair = [self.density(np.concatenate([point, sign * self._local])) for sign in (1, -1)]
        return (pair[0][0] + pair[1][0]) / 2, (pair[0][1][self._free] + pair[1][1][self._free]) / 2

    def _moved(self, change: np.ndarray) -> np.ndarray:
        point = self._point.copy()
        point[self._free] += change
        return point

    def _newton_step(self) -> tuple[float, np.ndarray]:
        value, gradient = self._objective(self._point)
        steps = _STEP * self._sizes
        with np.errstate(all="ignore"):
            hessian = np.array(
                [gradient - self._objective(self._moved(row))[1] for row in np.diag(steps)]
            )
            hessian = np.nan_to_num(hessian / steps[:, None], posinf=0, neginf=0)
        # No coordinate is taken to be less certain than its prior, and none to curve upwards.
        scale = 1 / np.sqrt(np.maximum(np.abs(np.diag(hessian)), self._sizes**-2.0))
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scale, scale))
        least = (axes**2 * (scale / self._sizes)[:, None] ** 2).sum(axis=0) / 2
        covariance = (
            (axes / np.maximum(np.abs(curvatures), least)) @ axes.T * np.outer(scale, scale)
        )
        step = covariance @ np.nan_to_num(gradient)
        step /= max(1, np.abs(step / self._sizes).max())
        for _ in range(20):
            if (reached := self._objective(self._moved(step))[0]) > value:
                self._point = self._moved(step)
                return reached - value, covariance
            step /= 2
        return 0.0, covariance

    def _check_start(self) -> None:
        point = np.r_[self._point, self._local]
        if np.isfinite(self.density(point)[0]):
            return
        posterior = self.posterior
        evaluator = Evaluator(posterior.arrays)
        parts = {
            "readings": evaluator.density.of_readings(),
            "events": evaluator.density.of_events(),
        }
        *at, noise = self.state(point)
        for name, values in zip(
            parts, evaluator.function([*parts.values()])(*at, noise=noise), strict=True
        ):
            if (wrong := ~np.isfinite(values)).any():
                raise DataError(
                    f"The {name} of id {posterior.arrays.table.ids(wrong)} have no finite density "
                    "at the starting values. Look for an extreme value, offset or time in their "
                    "rows, and for a prior that is far from the data."
                )
        raise ModelError(
            "The density or its gradient is not finite at the starting values, though every "
            "subject's is. Check the priors, and anything added through extend=."
        )

    def set_initial_values(self) -> None:
        """Make PyMC's own samplers start from the pre-fit."""
        model: pm.Model = self.posterior.model
        own: list[Any] = [item.variable for item in self.posterior.coordinates]
        function = interpret(self.density.values, self.posterior.as_values(own))
        found = function(*self.density.unpack(np.zeros(self.density.size)))
        for variable, value in zip(own, found, strict=True):
            model.set_initval(variable, value)


def _root(covariance: np.ndarray) -> np.ndarray:
    """The square root that keeps each new coordinate closest to its old one."""
    sd = np.sqrt(np.diag(covariance))
    values, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    return sd[:, None] * ((vectors * np.sqrt(np.abs(values))) @ vectors.T)
