"""A quick approximate fit that shapes the sampler's coordinates. It affects speed, not results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression

from mcicjm.errors import DataError, ModelError, first_few
from mcicjm.inference.compiled import LogDensity
from mcicjm.inference.graph import Posterior
from mcicjm.inference.search import Search
from mcicjm.inference.stand_ins import StandIns, choose_stand_ins
from mcicjm.likelihood import Evaluator, Sites, interpret
from mcicjm.likelihood.evaluator import refine
from mcicjm.likelihood.rivals import has_rivals
from mcicjm.likelihood.splitting import Split, split_modes

MOST_ROUNDS = 40


class Prefit:
    """Compiles a posterior's density and tunes its coordinates.

    ``extra`` are the free variables that the user added; they stay at their initial values here.
    ``unsplit`` names the subjects with modes that the sampler is left to find by itself.
    """

    def __init__(self, posterior: Posterior) -> None:
        self.posterior, model = posterior, posterior.model
        self.unsplit, self._rng = "", np.random.default_rng(0)
        own = [item.variable for item in posterior.coordinates]
        self.extra = [rv for rv in model.free_RVs if rv not in (*own, *posterior.local)]
        if other := [rv.name for rv in self.extra if rv.dtype != "float64"]:
            raise ModelError(
                f"NUTS needs float64 variables, unlike {first_few(other)}. Sum out discrete ones."
            )
        self.variables = [*own, *self.extra, *posterior.local]
        try:
            start, self._sizes, self._free = self._starting_values()
            self._try_additions(start)
        except (IndexError, ValueError, AssertionError) as error:
            raise ModelError(
                f"What extend= added cannot be evaluated: {str(error).splitlines()[0]}. Check its "
                "shapes and positions, which count from 0."
            ) from error
        shapes = [value.shape for value in start]
        self._start = np.concatenate([np.ravel(v) for v in start[: len(own) + len(self.extra)]])
        self.density = LogDensity(model, self.variables, shapes, len(self._start))
        outputs = [posterior.parameters, posterior.effects, *posterior.noise.values()]
        self._state = interpret(self.density.values, posterior.as_values(outputs))

    def _try_additions(self, start: list[np.ndarray]) -> None:
        """Run them as written: once rewritten, an index out of range can land on another value."""
        posterior, model = self.posterior, self.posterior.model
        added = [v for name, v in model.named_vars.items() if name not in posterior.own_names]
        parts = [v for v in added if v in (*model.potentials, *model.deterministics)]
        random = [v for v in added if v in model.basic_RVs]
        parts += [
            parameter
            for v in random
            for parameter in v.owner.inputs
            if isinstance(parameter.type, pt.TensorType)
        ]
        if added:
            tensors = [
                *posterior.as_values(parts),
                *(model.logp(random, sum=False) if random else []),
            ]
            interpret([model.rvs_to_values[v] for v in self.variables], tensors)(*start)

    def _starting_values(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        model, items = self.posterior.model, self.posterior.coordinates
        strategies = model.rvs_to_initial_values | {item.variable: item.start for item in items}
        shifted = strategies | {item.variable: item.start + item.size / 100 for item in items}
        variables = self.variables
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

    def run(self, start: np.ndarray | None = None) -> Split | None:
        """Refit the subjects' sites and step the parameters, in turn, until neither changes.

        Returns the split by mode that the cases turn out to need. A posterior that has been split
        keeps its sites, and should ``start`` from the population coordinates where they were made.
        """
        posterior, density, rng = self.posterior, self.density, self._rng
        start = self._start if start is None else start
        search = self._search = Search(density, start, self._free, self._sizes, rng)
        fitted = posterior.arrays.design.effects and not posterior.split
        sites = Sites(Evaluator(posterior.arrays)) if fitted else None
        for round in range(MOST_ROUNDS):
            if sites:
                vector, _, noise = self.state(search.centre())
                sites.update(vector, 2 if round else 6, noise)
                posterior.use_sites(sites.sites)
                density.refresh()
            if not round:
                self._check_start(search.centre())
            if search.step() < 1 and round > 1:
                break
        search.decorrelate()
        self.refine([self.draw(rng, spread=1.0) for _ in range(4)])
        if not (sites and has_rivals(sites)):
            return None
        vector, _, noise = self.state(np.r_[0 * start, search.centre()[len(start) :]])
        sites.update(vector, 2, noise)
        return split_modes(posterior.arrays, sites, vector, noise)

    def use_few(self) -> None:
        """Let stand-ins take over any selection term, which the caller must then check."""

        def parameters() -> np.ndarray:
            return self.state(self.draw(self._rng, spread=1.5))[0]

        if self.posterior.stand_ins:
            self.posterior.use_stand_ins(choose_stand_ins(self.posterior.plain, parameters))
            self.density.refresh()

    def refine(self, points: Sequence[np.ndarray]) -> None:
        """Make the quadrature accurate at these points of the sampler."""
        arrays = refine(self.posterior.arrays, [self.state(point) for point in points])
        if arrays is not self.posterior.arrays:
            self.posterior.use_quadrature(arrays)
        if self.posterior.stand_ins:
            self.posterior.use_stand_ins(StandIns.everyone(self.posterior.plain))
        self.density.refresh()

    def draw(self, rng: np.random.Generator, spread: float) -> np.ndarray:
        """A point from the approximate posterior, with the parameters ``spread`` times as wide."""
        return self._search.draw(rng, spread)

    def _check_start(self, point: np.ndarray) -> None:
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
