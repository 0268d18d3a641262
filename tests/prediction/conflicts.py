"""Student-t records whose readings conflict, and their integrals by brute force in NumPy.

Each marker is a polynomial in time whose coefficients are all random, with mean zero. The hazard
is ``exp(log_rate + alpha * the sum of the markers)``, and the risk is that of the next two years.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

import mcicjm as jm

TERMS = ["time", "I(time**2)", "I(time**3)"]
SDS = [1.0, 0.3, 0.05, 0.006]
HORIZON, SENSITIVITY = 2.0, 0.7


@dataclass(frozen=True)
class Setting:
    """``effects`` is per marker. Readings under ``limit`` are known only to be so."""

    effects: int = 1
    sigma: float = 0.1
    df: float = 3
    markers: int = 1
    hidden: bool = False
    limit: float = -np.inf
    alpha: float = 0.8
    log_rate: float = -2.5
    level: float = 0.0
    sd: float = 1.0

    @property
    def names(self):
        return ["y", "w"][: self.markers]

    @property
    def covariance(self):
        sds = self.sd * np.tile(SDS[: self.effects], self.markers)
        return np.outer(sds, sds) * (0.8 * np.eye(len(sds)) + 0.2)

    def cohort(self, records):
        """A record is its times, and then the readings of each marker. It ends at the last."""
        visits = pd.concat(
            pd.DataFrame({"id": k, "time": times, **dict(zip(self.names, ys, strict=True))})
            for k, (times, *ys) in enumerate(records)
        ).reset_index(drop=True)
        if np.isfinite(self.limit):
            visits["y"] = [f"<{self.limit}" if y < self.limit else str(y) for y in visits["y"]]
        ends = visits.groupby("id")["time"].max().reset_index()
        exams = pd.concat([ends.assign(time=ends["time"] / 2), ends]).assign(positive=False)
        tables = ends.assign(status="censored"), visits, exams if self.hidden else None
        return jm.Cohort(*tables, genuine="y")

    def fit(self):
        terms = TERMS[: self.effects - 1]
        right, family = " + ".join(terms) or "1", jm.StudentT(df=jm.Prior("Gamma", alpha=2, beta=1))
        markers = {name: jm.Marker(f"{name} ~ {right}", right, family) for name in self.names}
        links = " + ".join(f"value({name})" for name in self.names)
        event = jm.Event(links, jm.Exponential())
        if self.hidden:
            event = jm.HiddenEvent(links, jm.Exponential(), sensitivity=SENSITIVITY)
        values = {("e", "log_rate"): self.log_rate, ("random", "covariance"): self.covariance}
        for name in self.names:
            values |= {(name, term.replace("**", " ** ")): 0 for term in terms}
            values |= {(name, "Intercept"): self.level, (name, "sigma"): self.sigma}
            values |= {(name, "df"): self.df, ("e", f"value({name})"): self.alpha}
        template = [(np.arange(21.0), *np.tile(np.sin(np.arange(21)), (self.markers, 1)))]
        return jm.JointModel(markers, {"e": event}).at(values, self.cohort(template))

    def exact(self, record):
        """The log-likelihood and the risk."""
        times, *readings = (np.asarray(values, float) for values in record)
        if self.effects > 2:
            effects, log_weights = self._scale_mixture(times, *readings)
        else:
            grids = [self._grid(times, y) for y in readings]
            effects, log_weights = grids[0] if self.markers == 1 else self._pairs(grids, times[-1])
        kept = log_weights > log_weights.max() - 60
        path = effects[kept].reshape(kept.sum(), self.markers, -1).sum(axis=1)
        nodes, weights = np.polynomial.legendre.leggauss(12)

        def survival(end):
            powers = np.vander((nodes + 1) * end / 2, self.effects, increasing=True)
            level = path @ powers.T + self.level * self.markers
            return np.exp(-np.exp(self.log_rate + self.alpha * level) @ weights * end / 2)

        end, missed = times[-1], (1 - SENSITIVITY) * self.hidden
        seen = survival(end)
        if self.hidden:
            half = survival(end / 2)
            seen = seen + (1 - half) * missed**2 + (half - seen) * missed
        mass = np.exp(log_weights[kept] - log_weights.max())
        risk = 1 - mass @ survival(end + HORIZON) / (mass @ seen)
        return np.log(mass @ seen) + log_weights.max(), risk

    def _grid(self, times, readings):
        """One marker's effects on a grid, and the log of each cell's prior times likelihood."""
        covariance = self.covariance[: self.effects, : self.effects]
        steps = min(self.sigma, 0.4) / np.array([3, 3 * times[-1]])
        steps /= 5 if self.effects * self.markers == 1 else 1
        reach = 7 * np.sqrt(np.diag(covariance))
        axes = [np.arange(-r, r, step) for r, step in zip(reach, steps, strict=False)]
        cells = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, self.effects)
        total = stats.multivariate_normal(cov=covariance).logpdf(cells)
        for time, y in zip(times, readings, strict=True):
            z = max(y, self.limit) - self.level - cells @ time ** np.arange(self.effects)
            z /= self.sigma
            if y < self.limit:
                total += np.log(special.stdtr(self.df, z))
            else:
                total += stats.t.logpdf(0, self.df, scale=self.sigma)
                total -= (self.df + 1) / 2 * np.log1p(z**2 / self.df)
        return cells, total + np.log(steps[: self.effects]).sum()

    def _pairs(self, grids, end, count=300_000):
        """Pairs of the markers' cells, weighted for their correlation: all, or else a sample."""
        rng, parts, total = np.random.default_rng(0), [], 0.0
        size = len(grids[0][0])
        own = stats.multivariate_normal(cov=self.covariance[: self.effects, : self.effects])
        for k, (cells, log_mass) in enumerate(grids):
            if self.effects == 1:
                chosen = np.divmod(np.arange(size**2), size)[k]
            else:
                # Survival may favour cells that the readings do not, whatever the other marker is.
                hazard = end * np.exp(self.log_rate + self.alpha * cells @ [1, end / 2])
                tilted = [log_mass * 0.7, *(log_mass - hazard * other for other in (1, 10, 100))]
                expected = special.softmax(tilted, axis=1).mean(axis=0) * count
                chosen = rng.permutation(np.searchsorted(expected.cumsum(), np.arange(count) + 0.5))
                total -= np.log(expected[chosen] / np.sqrt(count))
            parts.append(cells[chosen])
            total += log_mass[chosen] - own.logpdf(cells[chosen])
        effects = np.hstack(parts)
        return effects, total + stats.multivariate_normal(cov=self.covariance).logpdf(effects)

    def _scale_mixture(self, times, readings, count=2**18):
        """A t is a normal with a gamma precision. Given those, the effects are exactly normal."""
        rng, size = np.random.default_rng(0), len(times)
        design = np.vander(times, self.effects, increasing=True)
        design = design @ (chol := np.linalg.cholesky(self.covariance))
        outer = (design[:, :, None] * design[:, None]).reshape(size, -1)
        edges, y = np.linspace(-14, 3, 69), readings - self.level
        chances = np.full((size, 68), 1 / 68)
        for draws in (count // 8, count // 8, count // 8, count):
            cells = np.array([rng.choice(68, draws, p=row) for row in chances]).T
            scales = np.exp(edges[cells] + rng.random(cells.shape) / 4)
            total = stats.gamma.logpdf(scales, self.df / 2, scale=2 / self.df) + np.log(scales)
            total = (total - np.log(4 * chances[np.arange(size), cells])).sum(axis=1)
            w = scales / self.sigma**2
            precision = (w @ outer).reshape(draws, self.effects, -1) + np.eye(self.effects)
            root = np.linalg.cholesky(precision)
            half = np.linalg.solve(root, ((w * y) @ design)[:, :, None])
            total += (np.log(w / 2 / np.pi) - w * y**2).sum(axis=1) / 2 - np.log(draws)
            total += (half**2).sum(axis=(1, 2)) / 2 - np.log(root.diagonal(0, 1, 2)).sum(axis=1)
            flat = special.softmax(0.7 * total)
            chances = np.array([np.bincount(c, flat, 68) for c in cells.T]) * 0.9 + 0.1 / 68
        white = np.linalg.solve(root.mT, half + rng.standard_normal(half.shape))[:, :, 0]
        return white @ chol.T, total


def hard_readings(rng, setting, kind, size):
    """Times, and one marker's readings with a conflict of this kind."""
    times = np.linspace(0, 4, size) if size > 1 else np.array([2.0])
    truth = rng.normal(0, SDS[: setting.effects]) * 0.7
    y = np.polyval(truth[::-1], times) + setting.sigma * rng.standard_normal(size)
    jump = rng.choice([-1, 1]) * rng.uniform(1.5, 3.5)
    moved = {
        "lone": np.ones(size),
        "shift": np.arange(size) >= size // 2,
        "last": np.arange(size) == size - 1,
        "alternate": np.arange(size) % 2,
        "scattered": rng.standard_normal(size) / 2,
        "none": np.zeros(size),
    }[kind]
    y = y + jump * moved
    if kind == "lone":
        y += np.sign(jump) * rng.uniform(3, 5.5) - y.mean()
    return times, y


KINDS = [("lone", 1), ("lone", 2), ("shift", 2), ("last", 3), ("shift", 4), ("alternate", 4),
         ("scattered", 5), ("last", 5), ("shift", 6), ("none", 6), ("shift", 20), ("alternate", 12),
         ("scattered", 9)]  # fmt: skip
SETTINGS = [
    Setting(), Setting(sigma=0.03, df=4), Setting(sigma=0.5), Setting(hidden=True, df=4),
    Setting(limit=-0.5), Setting(alpha=2.0), Setting(markers=2), Setting(2),
    Setting(2, 0.05, 4), Setting(2, 0.4), Setting(2, hidden=True), Setting(2, limit=-0.5, df=4),
    Setting(2, markers=2), Setting(2, 0.3, 4, markers=2, hidden=True), Setting(4),
    Setting(4, 0.3, 4),
]  # fmt: skip


def battery(setting, seed):
    rng, records = np.random.default_rng([seed, SETTINGS.index(setting)]), []
    for kind, size in KINDS:
        if setting.effects <= 2 or size <= 6:
            pairs = [hard_readings(rng, setting, kind, size) for _ in setting.names]
            records.append((pairs[0][0], *(y for _, y in pairs)))
    return records
