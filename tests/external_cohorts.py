"""External cohorts with a known truth, simulated without the library, and fits to judge on them.

A marker has a random intercept and slope, and is read every half year. The event's hazard follows
its true value. Censoring is uniform, and takes about half of the subjects inside the window.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import mcicjm as jm

LANDMARK, TIME, RATE, SENSITIVITY = 2.5, 5.5, 0.08, 0.75
GRID, VISITS, EXAMS = np.linspace(0, 12, 241), np.arange(0, 9, 0.5), [1, 2, 4, 6, 8]
SLOPE_SD, NOISE = 0.25, 0.5


@dataclass(frozen=True)
class Scenario:
    """``link`` is the true association, and the fit's is 0.7. The true hazard is ``level`` times
    the fit's. ``triggered`` adds an exam at each visit whose reading is above 1. ``shift`` and
    ``drift`` move the marker's level and slope away from the fit's, and readings are ``every`` so
    many half years."""

    hidden: bool
    link: float = 0.7
    level: float = 1.0
    competing: bool = False
    triggered: bool = False
    shift: float = 0.0
    drift: float = 0.0
    every: int = 1

    def fit(self):
        hazard = "value(y)", jm.Exponential()
        event = (
            jm.HiddenEvent(*hazard, sensitivity=SENSITIVITY) if self.hidden else jm.Event(*hazard)
        )
        events = {"event": event} | ({"other": jm.Event(*hazard)} if self.competing else {})
        values = {
            ("y", "Intercept"): 0.0, ("y", "time"): 0.05, ("y", "sigma"): NOISE,
            ("random", "covariance"): np.diag([1, SLOPE_SD**2]),
            ("event", "value(y)"): 0.7, ("event", "log_rate"): np.log(RATE / self.level),
        }  # fmt: skip
        if self.competing:
            values |= {("other", "value(y)"): -0.3, ("other", "log_rate"): np.log(0.06)}
        model = jm.JointModel({"y": jm.Marker("y ~ time", random="time")}, events)
        return model.at(values, jm.Cohort(pd.DataFrame({"id": [0], "time": 12.0})))

    def simulate(self, n, seed, censoring=(2.0, 7.5)):
        """The cohort, and each subject's time of being a case for each event, or infinity."""
        rng = np.random.default_rng(seed)
        intercept, slope = rng.normal(size=(2, n, 1))

        def marker(times):
            return intercept + self.shift + (0.05 + self.drift + SLOPE_SD * slope) * times

        def draw(rate, link):
            middles = (GRID[1:] + GRID[:-1]) / 2
            spent = np.c_[np.zeros(n), rate * np.exp(link * marker(middles)).cumsum(1) * GRID[1]]
            levels = rng.exponential(size=n)
            return np.array([np.interp(x, h, GRID, right=np.inf) for x, h in zip(levels, spent)])  # noqa: B905

        onset = found = draw(RATE, self.link)
        other = draw(0.06, -0.3) if self.competing else np.full(n, np.inf)
        readings = marker(VISITS) + NOISE * rng.normal(size=(n, len(VISITS)))
        held = np.isin(VISITS, EXAMS) | (self.triggered & (readings > 1) & (VISITS > LANDMARK))
        positive = held & (onset[:, None] <= VISITS) & (rng.random(held.shape) < SENSITIVITY)
        if self.hidden:
            found = np.where(positive.any(axis=1), VISITS[positive.argmax(axis=1)], np.inf)
        ends = np.c_[found, other, rng.uniform(*censoring, n)]
        status = np.array(["event", "other", "censored"])[ends.argmin(axis=1)]
        subjects = pd.DataFrame({"id": range(n), "time": ends.min(axis=1), "status": status})
        followed = ends.min(axis=1)[:, None] >= VISITS

        def rows(chosen, **columns):
            subject, visit = np.nonzero(chosen)
            values = {name: column[chosen] for name, column in columns.items()}
            return pd.DataFrame({"id": subject, "time": VISITS[visit]} | values)

        exams = rows(followed & held, positive=positive) if self.hidden else None
        first = {"event": np.where(onset < other, onset, np.inf)}
        first["other"] = np.where(other < onset, other, np.inf)
        read = followed & (np.arange(len(VISITS)) % self.every == 0)
        return jm.Cohort(subjects, rows(read, y=readings), exams), pd.DataFrame(first)


def plain_measures(risk, case):
    """The measures of ``validate`` by their textbook definitions, when every status is known."""
    columns = np.c_[np.ones(len(risk)), special.logit(risk)]
    fitted = optimize.root(lambda b: (case - special.expit(columns @ b)) @ columns, [0, 0.5])
    return {
        "auc": stats.mannwhitneyu(risk[case], risk[~case])[0] / case.sum() / (~case).sum(),
        "brier": np.mean((case - risk) ** 2),
        "null_brier": case.var(),
        "observed_expected": case.mean() / risk.mean(),
        "calibration_slope": fitted.x[1],
    }


def true_measures(fit, cohort, first):
    """By event and measure, those of the subjects at risk at the landmark, from the true times."""
    times = np.linspace(LANDMARK, TIME, 13)[[*range(1, 12, 2), 12]]
    at_risk = cohort.take(np.flatnonzero(cohort.exit_time > LANDMARK))
    risks = jm.predict_risk(fit, at_risk, LANDMARK, times, samples=16)
    found = {}
    for event, rows in risks.groupby("event"):
        risk = rows["risk"].to_numpy().reshape(-1, len(times))
        case = first[event].to_numpy()[at_risk.ids, None] <= times
        own = plain_measures(risk[:, -1], case[:, -1])
        own["integrated_brier"] = np.mean((case - risk)[:, :-1] ** 2)
        found |= {(event, name): value for name, value in own.items()}
    return pd.Series(found).rename_axis(["event", "measure"])


SCENARIOS = {
    f"{'hidden' if hidden else 'exact'}, {name}": Scenario(hidden, **changes)
    for hidden in (False, True)
    for name, changes in {
        "right model": {},
        "useless marker": {"link": 0.0},
        "hazard doubled": {"level": 2.0},
        "hazard halved": {"level": 0.5},
        "competing event": {"competing": True},
        "triggered exams": {"triggered": True},
        "triggered exams, wrong model": {
            "triggered": True,
            "link": 0.35,
            "shift": 0.5,
            "drift": 0.1,
        },
    }.items()
    if hidden or "triggered" not in changes
}
SCENARIOS["hidden, another marker"] = Scenario(True, shift=-1.5, drift=0.5, every=4)


def replicate(scenario, seed, n=1000):
    """``validate`` on one cohort, beside the measures from that cohort's true times."""
    (cohort, first), fit = scenario.simulate(n, seed), scenario.fit()
    table = jm.validate(fit, cohort, LANDMARK, TIME, samples=16).set_index(["event", "measure"])
    lost = (cohort.status == "censored") & (cohort.exit_time < TIME)
    censored = lost[cohort.exit_time > LANDMARK].mean()
    return table.assign(true=true_measures(fit, cohort, first), censored=censored).reset_index()


def summarise(replicates):
    """By event and measure. The population's value is the mean of the cohorts' true ones."""
    keys = ["event", "measure"]
    population = replicates.groupby(keys)["true"].transform("mean")
    table = replicates.assign(
        error=replicates["estimate"] - replicates["true"],
        covered=population.between(replicates["lower"], replicates["upper"]),
    ).groupby(keys)
    means = table[["censored", "true", "estimate", "error", "se", "covered"]].mean()
    return means.assign(error_se=table["error"].sem(), sd=table["estimate"].std())
