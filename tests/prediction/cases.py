"""Small fits at chosen values, and an independent solution of the richest one."""

import numpy as np
import pandas as pd
from scipy import integrate, stats

import mcicjm as jm


def record(exams=(), readings=(), end=None, status="censored", id=1, unit=None, **columns):
    """One subject. Exams are (time, positive[, type]) and readings are (time, y)."""
    subjects = pd.DataFrame({"id": [id], **columns})
    if end is not None:
        subjects = subjects.assign(time=end, status=status)
    exams = [(*exam, "plain")[:3] for exam in exams]
    return jm.Cohort(
        subjects,
        pd.DataFrame(list(readings), columns=["time", "y"], dtype=float).assign(id=id),
        pd.DataFrame(exams, columns=["time", "positive", "type"]).assign(id=id),
        unit=unit,
        entry_time="entry" if "entry" in columns else None,
    )


def constant(onset=0.2, other=0.1, unit=None, **accuracy):
    """Constant hazards and no random effects."""
    accuracy = {"sensitivity": 0.75} | accuracy
    events = {
        "onset": jm.HiddenEvent("1", jm.Exponential(), **accuracy),
        "other": jm.Event("1", jm.Exponential()),
    }
    values = {("onset", "log_rate"): np.log(onset), ("other", "log_rate"): np.log(other)}
    return jm.JointModel(events=events).at(values, record(end=12, unit=unit))


NEGATIVES = [(1, False), (2, False)]
SENSITIVITY, SPECIFICITY, PREVALENCE = {"plain": 0.6, "targeted": 0.85}, 0.95, 0.1


def rich(unit=None):
    """A marker, a Weibull onset with fallible exams, and two events that onset makes likelier."""
    model = jm.JointModel(
        markers={"y": jm.Marker("y ~ time")},
        events={
            "onset": jm.HiddenEvent(
                "value(y)",
                jm.Weibull(),
                sensitivity=jm.By("type", SENSITIVITY),
                specificity=SPECIFICITY,
                prevalence=PREVALENCE,
                after_positive="continue",
            ),
            "death": jm.Event("value(y) + onset(onset)", jm.Exponential()),
            "surgery": jm.Event("onset(onset)", jm.PiecewiseConstant([3.3])),
        },
    )
    values = {
        ("y", "Intercept"): 0.0, ("y", "time"): 0.15, ("y", "sigma"): 0.5,
        ("random", "covariance"): 0.64,
        ("onset", "value(y)"): 0.7, ("onset", "log_rate"): -2.2, ("onset", "shape"): 1.3,
        ("death", "value(y)"): 0.4, ("death", "onset(onset)"): 1.2, ("death", "log_rate"): -3.0,
        ("surgery", "onset(onset)"): 0.5, ("surgery", "log_rate"): [-3.0, -2.3],
    }  # fmt: skip
    return model.at(values, record(end=12, unit=unit))


READINGS = [(0, 0.3), (1, 0.9)]
EXAMS = [(1, False, "plain"), (2, False, "targeted")]


class Solution:
    """The ``rich`` model by Kolmogorov's equations, on a grid of the random intercept.

    The states are healthy, ill, time ill, the three first events, and the two events after onset.
    """

    def __init__(self, readings, exams, landmark, entry=0.0, active=(1, 1)):
        self.u, self.time, self.active = np.linspace(-5, 5, 81), entry, (1, 1)
        self.weights = stats.norm.pdf(self.u, 0, 0.8) * (self.u[1] - self.u[0])
        for time, y in readings:
            self.weights *= stats.norm.pdf(y, self.u + 0.15 * time, 0.5)
        # Entrants are survivors.
        survival = np.exp(-integrate.quad_vec(lambda t: sum(self.rates(t)[:3]), 0, entry)[0])
        self.weights *= survival / np.average(survival, weights=stats.norm.pdf(self.u, 0, 0.8))
        self.state = np.zeros((8, len(self.u)))
        self.state[:2] = self.weights * [[1 - PREVALENCE], [PREVALENCE]]
        for time, positive, kind in exams:
            self.advance(time).examine(kind, positive)
        self.advance(landmark)
        self.likelihood = self.state[:2].sum()
        self.state[3:] = 0
        self.state[3] = self.state[1]
        self.state /= self.likelihood
        self.active = active

    def rates(self, t):
        level = self.u + 0.15 * t
        onset = 1.3 * t**0.3 * np.exp(-2.2 + 0.7 * level)
        death = np.exp(-3 + 0.4 * level) * self.active[0]
        surgery = np.exp(-3.0 if t <= 3.3 else -2.3) * self.active[1]
        return onset, death, surgery, death * np.exp(1.2), surgery * np.exp(0.5)

    def advance(self, end):
        def slope(t, flat):
            a, d, z = flat.reshape(8, -1)[:3]
            onset, death, surgery, *after = self.rates(t)
            flows = [a * onset, a * death, a * surgery, d * after[0], d * after[1]]
            changes = [-sum(flows[:3]), flows[0] - sum(flows[3:]), d - z * sum(after)]
            return np.concatenate([*changes, *flows])

        for stop in [3.3, end] if self.time < 3.3 < end else [end] * bool(end > self.time):
            path = integrate.solve_ivp(
                slope, (self.time, stop), self.state.ravel(), rtol=1e-9, atol=1e-14
            )
            self.state, self.time = path.y[:, -1].reshape(8, -1), stop
        return self

    def examine(self, kind, positive=False):
        chances = np.array([1 - SPECIFICITY, SENSITIVITY[kind], SENSITIVITY[kind]])[:, None]
        self.state[:3] *= chances if positive else 1 - chances

    @property
    def totals(self):
        return self.state.sum(axis=1)


def with_draws(idata, count, spread=0.1, seed=0):
    """A fit of several draws, scattered about a fit of one."""
    design = jm.fits.design_of(idata)
    vectors = np.repeat(jm.fits.parameter_draws(idata), count, axis=1)
    vectors[:, :, 2:] *= np.exp(
        np.random.default_rng(seed).normal(0, spread, vectors[:, :, 2:].shape)
    )
    return jm.fits.make_fit(design, vectors)
