"""What the parts of the likelihood share: the parameters, the data and the fixed effects."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import PerformLinker
from pytensor.tensor import TensorVariable as Tensor

from mcicjm.design import Arrays
from mcicjm.design.outcomes import Outcome, Rows
from mcicjm.design.parameters import ONE, ZERO
from mcicjm.errors import ModelError
from mcicjm.likelihood import kernels
from mcicjm.runtime import TURN

type Store = Callable[[str, np.ndarray], Any]


@node_rewriter([pt.softplus])
def _softplus_on_arrays(fgraph: Any, node: Any) -> list[Tensor]:
    """PyTensor would loop over the elements in Python, which is a hundred times slower."""
    (x,) = node.inputs
    return [pt.maximum(x, 0) + pt.log1p(pt.exp(-pt.abs(x)))]


@node_rewriter([OpFromGraph])
def _inline(fgraph: Any, node: Any) -> list[Any]:
    """An inner graph, such as that which draws from a half-t, would be compiled as C++."""
    return inline_ofg_node(node)


# PyTensor's other linkers build and cache a C++ module, even where they do not use it.
INTERPRETED = Mode(
    PerformLinker(allow_gc=True),
    RewriteDatabaseQuery(include=["merge", "minimum_compile"]),
).register((in2out(_inline, _softplus_on_arrays, name="for_interpreting"), 1))


def interpret(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., list[np.ndarray]]:
    """A function that runs a graph step by step on NumPy and the kernels. Nothing is compiled."""
    options: Any = {"mode": INTERPRETED, "on_unused_input": "ignore", "accept_inplace": True}
    with TURN:
        function = pytensor.function(list(inputs), list(outputs), **options)
    in_use = threading.Lock()  # all calls share the function's storage

    def run(*values: Any) -> list[np.ndarray]:
        # Impossible histories have log(0), and both sides of a switch are evaluated.
        with in_use, np.errstate(all="ignore"):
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
        The fixed part of the trajectories' features, with gaps imputed at random effects of 0.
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
        self.completed: dict[str, Tensor] = {}
        self._noise = noise
        self._fill_covariates(self.fixed_features)
        self.fixed = self.fixed_features()

    def _fill_covariates(self, features: Callable[[], Tensor]) -> None:
        """Impute the baseline covariates in turn, each from the features given those before it."""
        self.covariates = self.data("covariates", self.arrays.covariates)
        for gaps in self.arrays.gaps:
            if not gaps.item.per_visit:
                value = self.impute(gaps, features())
                factor = self.design.latent_factor(gaps.item)
                products = self.design.catalogue.covariates
                uses = [any(part.factor is factor for part in parts) for parts in products]
                uses_it = self.data(f"{gaps.rows.name}_uses", np.array(uses, float))[:, None]
                self.covariates *= uses_it * value + (1 - uses_it)

    def complete(self, effects: Any) -> Tensor:
        """Impute every gap given the random effects, and return the cases' features."""
        if any(gaps.rows.outcome.predictors[0].loadings for gaps in self.arrays.gaps):
            self._fill_covariates(lambda: self.features(effects))
        features = self.features(effects)
        for gaps in self.arrays.gaps:
            if gaps.item.per_visit:
                self.impute(gaps, features)
        return features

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

    def combine(self, name: str, terms: np.ndarray, latent: Any, copies: int = 1) -> Tensor:
        """The sums of ``terms``. The cases of ``latent`` and of the result may come in copies."""
        if copies == 1:
            table = self.data(f"{name}_terms", terms)
            return kernels.combine(self.parameters, self.covariates, latent, table)
        # Each copy becomes rows of its own, so that all can share the covariates.
        copy, many = np.tile(np.arange(copies), len(terms)), terms.repeat(copies, axis=0)
        many[:, 0] = many[:, 0] * copies + copy
        many[:, 3] = np.where(many[:, 3] < 0, many[:, 3], many[:, 3] * copies + copy)
        table = self.data(f"{name}_copied_terms", many[np.argsort(many[:, 0], kind="stable")])
        cases = self.covariates.shape[1]
        sums = kernels.combine(self.parameters, self.covariates, latent.reshape((-1, cases)), table)
        return sums.reshape((-1, copies * cases))

    def product(self, name: str, matrix: np.ndarray, values: Tensor) -> Tensor:
        """A small matrix of data times ``values``."""
        rows, columns = np.nonzero(matrix)
        terms = np.c_[rows, np.arange(len(rows)), 0 * rows, columns]
        weights, table = self.data(name, matrix[rows, columns]), self.data(f"{name}_terms", terms)
        return kernels.combine(weights, pt.ones((1, values.shape[1])), values, table)

    def fixed_features(self) -> Tensor:
        """Like ``fixed``, with the gaps as they have been imputed so far."""
        return self.combine("fixed", self.design.feature_terms(random=False), np.zeros((0, 0)))

    def features(self, effects: Any, copies: int = 1) -> Tensor:
        """Each case's trajectory coefficients, followed by its random effects."""
        return self.combine("feature", self.design.feature_terms(random=True), effects, copies)

    def covariance_root(self) -> Tensor:
        """``Design.covariance_factor``, for parameters that include the correlations."""
        design = self.design
        rows, columns = np.array(design.pairs, int).reshape(-1, 2).T
        places = np.where(np.eye(len(design.effects)), ONE, ZERO)
        places[rows, columns] = places[columns, rows] = design.n_free + np.arange(len(rows))
        sds, correlations = (self.parameters[pt.constant(at)] for at in (design.sds, places))
        return sds[:, None] * pt.linalg.cholesky(correlations)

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
