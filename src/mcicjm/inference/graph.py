"""The PyMC model of a design on a cohort."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.traversal import ancestors

from mcicjm.design import Arrays
from mcicjm.design.parameters import PriorPlan
from mcicjm.fits.format import EFFECTS, dimension
from mcicjm.inference import priors
from mcicjm.inference.stand_ins import StandIns
from mcicjm.likelihood import Density, Graph, kernels, selection
from mcicjm.likelihood.graph import Store
from mcicjm.likelihood.splitting import Split


class Posterior:
    """A PyMC model, with handles on the tensors that the pre-fit and the results need.

    Attributes
    ----------
    plain, arrays
        The cohort before and after any ``split`` of its cases by mode.
    coordinates
        The library's own population-level free variables.
    local
        The free variables that grow with the cohort.
    parameters
        The whole vector of the design's layout.
    effects
        The random effects, shaped (effects, cases).
    case_shares
        The posterior of each case within its subject, if some subjects have several. After a
        split it is 1 for the case that has been drawn.
    stand_ins
        The subjects who give the selection term's denominator, if only its sum is needed.
    """

    def __init__(self, arrays: Arrays, plan: PriorPlan, split: Split | None = None) -> None:
        self.plain, self.plan, self.split, design = arrays, plan, split, arrays.design
        self.arrays = arrays = split.arrays if split else arrays
        self.local: list[Any] = []
        with pm.Model(model=None) as self.model:
            free, self.coordinates = priors.add_parameters(plan, design)
            self.model.add_coord("subject", arrays.table.cohort.ids.to_list())
            self.noise = {
                gaps.item.name: self._add_noise(gaps) for gaps in arrays.gaps if len(gaps.source)
            }
            self.graph = Graph(arrays, free, self.noise, priors.data, differentiated=True)
            self.effects, self.parameters, prior = pt.zeros((0, len(arrays.table))), free, None
            self.root: Any = None
            if design.effects:
                prior = self._add_effects(free)
            self.density = Density(self.graph, self.effects, self.root)
            whole = bool(arrays.timeline.before_entry) and not design.incomplete
            self.stand_ins = StandIns.everyone(self.plain) if whole else None
            total, self.case_shares = self.density.total(prior, normalised=not whole)
            if whole:
                total -= self._entry_total(self.graph.data)
            pm.Potential("likelihood", total)
            if split:
                self._draw_cases()
            self._name_results()
        self.own_names = set(self.model.named_vars)

    def _add_noise(self, gaps: Any) -> Any:
        name = gaps.rows.outcome.name
        self.model.add_coord(f"{name}_gap", range(len(gaps.source)))
        self.local.append(pm.Normal(f"{name}_noise", dims=f"{name}_gap"))
        return self.local[-1]

    def _add_effects(self, free: Any) -> Any:
        """Add the random effects, and return each case's log prior density."""
        arrays, design, graph = self.arrays, self.arrays.design, self.graph
        size, cases = len(design.effects), len(arrays.table)
        root, self.parameters, coordinates = priors.add_covariance(self.plan, design, free)
        self.coordinates += coordinates
        self.model.add_coord("effect", [effect.name for effect in design.effects])
        # The density of these coordinates is that of the random effects, which `whiten` gives.
        white = pm.Flat("whitened", dims=("effect", "subject"))
        self.local.append(white)
        if cases > arrays.n_subjects:
            white = white[:, graph.data("case_subject", arrays.table.subject)]
        features = max(design.catalogue.n_trajectory_features, 1)
        self.sites = graph.data(
            "sites", kernels.pack_sites(np.zeros((cases, size, size + features + 1)))
        )
        self.effects, prior, _ = kernels.whiten(root, white, graph.fixed, self.sites)
        self.root, basis = root, self.plan.effect_basis
        if (basis != np.eye(size)).any():
            self.effects = graph.product("effect_basis", basis, self.effects)
            self.root = graph.product("effect_basis", basis, root)
        if self.split:
            self.use_sites(self.split.sites)
            prior += self.split.log_weights(graph, self.effects)
        return prior

    def _draw_cases(self) -> None:
        """Pick each subject's case by a variable of the model, so that its effects are one too."""
        starts, subject = self.arrays.case_starts, self.arrays.table.subject
        several = np.diff(starts) > 1
        self.model.add_coord("split_subject", self.arrays.table.cohort.ids[several].to_list())
        self.local.append(pm.Normal("case_pick", dims="split_subject"))
        uniform = pt.full(len(several), 0.5)[several].set(pt.erfc(self.local[-1] / 2**0.5) / 2)
        passed = disconnected_grad(self.case_shares).cumsum() < subject + uniform[subject]
        ranks = pt.zeros(len(several), "int64")[subject].inc(passed)
        self._drawn = pt.minimum(starts[:-1] + ranks, starts[1:] - 1)
        self.case_shares = pt.zeros(len(subject))[self._drawn].set(1.0)

    def use_sites(self, sites: np.ndarray) -> None:
        """Whiten by these sites, which concern the random effects of the formulas."""
        basis = self.plan.effect_basis
        sites = basis.T @ sites
        sites[:, :, : len(basis)] = sites[:, :, : len(basis)] @ basis
        stored: Any = self.sites
        stored.set_value(kernels.pack_sites(sites), borrow=True)

    def _name_results(self) -> None:
        layout = self.arrays.design.layout
        for name, members in layout.variables().items():
            positions = np.array([layout.position[member.key] for member in members])
            if members[0].label is None:
                pm.Deterministic(name, self.parameters[int(positions[0])])
            else:
                self.model.add_coord(dimension(members[0]), [member.label for member in members])
                pm.Deterministic(name, self.parameters[positions], dims=dimension(members[0]))
        if self.arrays.design.effects and len(self.plain.table) == self.plain.n_subjects:
            effects = self.effects[:, self._drawn] if self.split else self.effects
            pm.Deterministic(EFFECTS, effects.T, dims=("subject", "effect"))

    def effects_are_extended(self) -> bool:
        """Whether a density that was added to the model depends on the random effects."""
        terms = [*self.model.basic_RVs, *self.model.potentials]
        added = [term for term in terms if term.name not in self.own_names]
        return self.effects in ancestors(added)

    def as_values(self, outputs: list[Any]) -> list[Any]:
        """These tensors as functions of the sampler's unconstrained variables."""
        return self.model.replace_rvs_by_values(outputs)

    def _entry_total(self, store: Store) -> Any:
        assert self.stand_ins is not None

        def own(name: str, value: np.ndarray) -> Any:
            return store(f"stand_in_{name}", value)

        graph = Graph(self.stand_ins.of(self.plain), self.graph.parameters, {}, own, True)
        weights = graph.data("weights", self.stand_ins.weights)
        return (weights * selection.log_mean_survival(graph, self.root)).sum()

    def use_quadrature(self, arrays: Arrays) -> None:
        """Swap in the same cohort on other panels."""
        self.arrays = arrays
        if self.split:  # The copies of a case must have the same likelihood.
            splits = np.zeros(len(self.plain.table), int)
            np.maximum.at(splits, self.split.source, arrays.timeline.splits)
            self.plain = self.plain.with_quadrature(splits)
            self.arrays = arrays = arrays.with_quadrature(splits[self.split.source])
        else:
            self.plain = arrays
        graph = Graph(arrays, self.graph.parameters, self.noise, self._replace, True)
        Density(graph, self.effects, self.root).total(pt.zeros(1), normalised=not self.stand_ins)

    def use_stand_ins(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self._entry_total(self._replace)

    def _replace(self, name: str, value: np.ndarray) -> Any:
        stored: Any = self.graph.data(name, value)
        stored.set_value(value.astype(stored.dtype, copy=False), borrow=True)
        return stored
