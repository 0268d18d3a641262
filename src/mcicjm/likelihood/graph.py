"""What the parts of the likelihood share: the parameters, the data and the fixed effects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.vm import VMLinker
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design import Arrays
from mcicjm.design.outcomes import Outcome, Rows
from mcicjm.errors import ModelError
from mcicjm.likelihood import kernels

type Store = Callable[[str, np.ndarray], Any]


@node_rewriter([pt.softplus])
def _softplus_on_arrays(fgraph: Any, node: Any) -> list[Tensor]:
    """PyTensor would loop over the elements in Python, which is a hundred times slower."""
    (x,) = node.inputs
    return [pt.maximum(x, 0) + pt.log1p(pt.exp(-pt.abs(x)))]


INTERPRETED = Mode(
    VMLinker(use_cloop=False, c_thunks=False, allow_gc=True),
    RewriteDatabaseQuery(include=["merge", "minimum_compile"]),
).register((in2out(_softplus_on_arrays, name="softplus_on_arrays"), 1))


def interpret(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., list[np.ndarray]]:
    """A function that runs a graph step by step on NumPy and the kernels. Nothing is compiled."""
    function = pytensor.function(
        list(inputs), list(outputs), mode=INTERPRETED, on_unused_input="ignore", accept_inplace=True
    )

    def run(*values: Any) -> list[np.ndarray]:
        # Impossible histories have log(0), and both sides of a switch are evaluated.
        with np.errstate(all="ignore"):
            return function(*values)

    return run


def shared(name: str, value: np.ndarray) -> Any:
    return pytensor.shared(value, name=name, borrow=True)


class Graph:
    """The parts of the likelihood that come before the random effects.

    Parameters
    ----------
    arrays
        The cohort.
    parameters
        The vector that ``arrays.design.layout`` describes.
    noise
        For each incomplete continuous covariate, a standard normal value per gap.
    store
        Makes a named array into a variable. Every number from the design passes through it, so
        that other data, or other terms of the same kinds, give the same graph.
    differentiated
        Whether to choose the kernels that are fastest together with their gradients.

    Attributes
    ----------
    covariates
        The products of baseline covariates by case, with the imputed values in.
    completed
        Each incomplete continuous covariate, by case or by slot.
    fixed
        The fixed part of the trajectories' features.
    """

    def __init__(
        self,
        arrays: Arrays,
        parameters: Tensor,
        noise: Mapping[str, Tensor],
        store: Store = shared,
        differentiated: bool = False,
    ) -> None:
        if pytensor.config.floatX != "float64":
            raise ModelError(
                "The likelihood needs double precision: set PyTensor's floatX=float64."
            )
        self.arrays, self.design, self.parameters = arrays, arrays.design, parameters
        self.differentiated = differentiated
        self._store, self._stored = store, dict[str, Tensor]()
        self.covariates = self.data("covariates", arrays.covariates)
        self.completed: dict[str, Tensor] = {}
        self._noise = noise
        for gaps in arrays.gaps:
            if not gaps.item.per_visit:
                value = self.impute(gaps, self._fixed())
                factor = self.design.latent_factor(gaps.item)
                products = self.design.catalogue.covariates
                uses = [any(part.factor is factor for part in parts) for parts in products]
                uses_it = self.data(f"{gaps.rows.name}_uses", np.array(uses, float))[:, None]
                self.covariates *= uses_it * value + (1 - uses_it)
        self.fixed = self._fixed()

    def data(self, name: str, value: Any) -> Tensor:
        """The variable of this name. Quote users' names in it, so that no two can collide."""
        if name not in self._stored:
            self._stored[name] = self._store(name, np.asarray(value, order="C"))
        return self._stored[name]

    def release(self) -> None:
        """Let go of the data. A graph is cyclic, so they would wait for a garbage collection."""
        for variable in self._stored.values():
            stored: Any = variable
            stored.set_value(np.zeros((0,) * stored.ndim, stored.dtype))

    def combine(self, name: str, terms: np.ndarray, latent: Any) -> Tensor:
        table = self.data(f"{name}_terms", terms)
        return kernels.combine(self.parameters, self.covariates, latent, table)

    def _fixed(self) -> Tensor:
        return self.combine("fixed", self.design.feature_terms(random=False), np.zeros((0, 0)))

    def features(self, effects: Any) -> Tensor:
        """Each case's trajectory coefficients, followed by its random effects."""
        return self.combine("feature", self.design.feature_terms(random=True), effects)

    def scalar(self, submodel: str, term: str) -> Tensor:
        layout, name = self.design.layout, f"{submodel!r}_{term!r}"
        if (submodel, term) in layout.fixed:
            return self.data(f"{name}_value", layout.fixed[submodel, term])
        return self.parameters[self.data(f"{name}_position", layout.position[submodel, term])]

    def scalars(self, outcome: Outcome) -> dict[str, Tensor]:
        return {term: self.scalar(outcome.name, term) for term in outcome.family.parameters(1.0)}

    def of(self, rows: Rows, field: str) -> Tensor:
        return self.data(f"{rows.name}_{field}", getattr(rows, field))

    def predict(self, rows: Rows, features: Tensor) -> list[Tensor]:
        """Each of an outcome's linear predictors at its rows."""
        results, prefix = [], rows.name
        for k, predictor in enumerate(rows.outcome.predictors):
            terms = [self.of(rows, "offset")] if rows.outcome.offsets else []
            for g, (latent, functions) in enumerate(predictor.latent_groups().items()):
                term = kernels.ragged_dot(
                    features,
                    self.data(f"{prefix}_features_{k}_{g}", predictor.rows[functions]),
                    self.data(f"{prefix}_basis_{g}", rows.basis[functions]),
                    self.of(rows, "starts"),
                )
                for name in latent:
                    term *= self.completed[name][self.of(rows, "slot")]
                terms.append(term)
            results.append(pt.add(*terms) if len(terms) > 1 else terms[0])
        return results

    def impute(self, gaps: Any, features: Tensor) -> Tensor:
        """Fill a covariate's gaps from its model. Their density is then that of the noise."""
        name, outcome = gaps.item.name, gaps.rows.outcome
        value = self.data(f"{gaps.rows.name}_known", gaps.known)
        if len(gaps.rows):
            (mean,) = self.predict(gaps.rows, features)
            noise = self._noise[name][self.data(f"{gaps.rows.name}_noise", gaps.noise)]
            places = self.data(f"{gaps.rows.name}_places", gaps.places)
            value = pt.inc_subtensor(
                value[places], mean + self.scalar(outcome.name, "sigma") * noise
            )
        self.completed[name] = value
        return value
