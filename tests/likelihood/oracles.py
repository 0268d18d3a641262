"""The library's likelihood at chosen values, and independent computations to compare it with."""

import itertools

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import integrate

import mcicjm as jm
from mcicjm import fits
from mcicjm.design import Design, make_arrays
from mcicjm.likelihood import Evaluator


class Point:
    """A model on a cohort, at the values given and at seeded random ones for the rest."""

    def __init__(self, model, cohort, values=(), *, splits=0, order=7, new=None):
        rng, layout = np.random.default_rng(1), Design.learn(model, cohort)[0].layout
        self.values = {key: _any_value(key[1], rng) for key in layout.position} | dict(values)
        self.idata = model.at(self.values, cohort, knots=cohort)
        self.design = design = fits.design_of(self.idata)
        arrays = make_arrays(design, design.conform(cohort if new is None else new))
        self.arrays = arrays.with_quadrature(np.full(len(arrays.table), splits), order)
        self.evaluator = Evaluator(self.arrays)
        self.density = self.evaluator.density
        self.vector = fits.parameter_draws(self.idata)[0, 0]
        self.by_subject = rng.normal(0, 0.3, (len(design.effects), arrays.n_subjects))
        self.effects = self.by_subject[:, arrays.table.subject]
        self.noise = {gaps.item.name: rng.normal(size=len(gaps.source)) for gaps in arrays.gaps}

    def of(self, submodel):
        return {term: value for (owner, term), value in self.values.items() if owner == submodel}

    def run(self, output):
        return self.evaluator.function([output])(self.vector, self.effects, noise=self.noise)[0]

    def events(self):
        return self.run(self.density.of_events())

    def readings(self):
        return self.run(self.density.of_readings())

    def total(self):
        return self.run(self.density.total(None)[0])

    def check_gradient(self):
        """The total's gradient by every parameter, effect and noise, against differences."""
        evaluator, total = self.evaluator, self.density.total(None)[0]
        inputs = [evaluator.parameters, evaluator.effects, *evaluator.noise.values()]
        gradient = evaluator.function(pt.grad(total, inputs, disconnected_inputs="ignore"))
        value, found = evaluator.function([total]), []
        at = [self.vector.copy(), self.effects.copy(), *(z.copy() for z in self.noise.values())]
        noise = dict(zip(self.noise, at[2:], strict=True))
        for array in at:
            for index in np.ndindex(array.shape):
                centre, sides = array[index], []
                for step in (1e-6, -1e-6):
                    array[index] = centre + step
                    sides.append(value(*at[:2], noise=noise)[0])
                array[index] = centre
                found.append((sides[0] - sides[1]) / 2e-6)
        exact = np.concatenate([part.ravel() for part in gradient(*at[:2], noise=noise)])
        assert np.isfinite(exact).all()
        rounding = 1e-8 * max(abs(sides[0]), 10)
        np.testing.assert_allclose(exact, found, rtol=1e-6, atol=rounding)


def _any_value(term, rng):
    kind = term.partition("[")[0]
    if kind in ("sd", "sigma", "shape", "dispersion", "precision", "df"):
        return rng.uniform(0.7, 1.4)
    if kind in ("log_rate", "log_baseline"):
        return rng.uniform(-2.5, -1.5)
    return rng.uniform(0.03, 0.2) * rng.choice([-1, 1])


def records(rows, **options):
    """A cohort from (exit, status, [(exam time, result, ...), ...]), with any more columns."""
    exams = [(i, *exam) for i, row in enumerate(rows) for exam in row[2]]
    names = ["id", "time", "positive", "kind"][: len(exams[0]) if exams else 3]
    subjects = pd.DataFrame(
        [(i, *row[:2]) for i, row in enumerate(rows)], columns=["id", "time", "status"]
    )
    visits = options.pop("measurements", None)
    return jm.Cohort(
        subjects.assign(**options),
        visits,
        pd.DataFrame(exams, columns=names) if exams else None,
        entry_time="entry" if "entry" in options else None,
        duplicates="keep",
    )


def forward(advance, entry, exit, exams, prevalence):
    """The healthy and ill masses at exit. An exam is (time, result, sensitivity, specificity)."""
    mass, now = np.array([1 - prevalence, prevalence]), entry
    for time, result, sensitivity, specificity in exams:
        positive = np.array([1 - specificity, sensitivity])
        mass, now = advance(mass, now, time) * (positive if result else 1 - positive), time
    return advance(mass, now, exit)


def kolmogorov(onset, others, jumps=()):
    """An ``advance`` that solves the forward equations. ``others(t)`` is (if healthy, if ill)."""

    def slope(root, mass):  # in the fifth root of time, where a Weibull hazard is bounded
        time = max(root**5, 1e-300)
        flow, leave = onset(time) * mass[0], others(time)
        return 5 * root**4 * np.array([-flow - leave[0] * mass[0], flow - leave[1] * mass[1]])

    def advance(mass, lower, upper):
        for a, b in pieces(lower, upper, jumps):
            span = (a**0.2 * (1 + 1e-14), b**0.2 * (1 - 1e-14))
            mass = integrate.solve_ivp(slope, span, mass, "DOP853", rtol=1e-11, atol=1e-14).y[:, -1]
        return mass

    return advance


def pieces(lower, upper, jumps):
    return itertools.pairwise(sorted({lower, upper, *(t for t in jumps if lower < t < upper)}))


def integral(function, lower, upper, jumps=()):
    return sum(
        integrate.quad(function, a, b, epsabs=1e-11, epsrel=1e-11)[0]
        for a, b in pieces(lower, upper, jumps)
    )
