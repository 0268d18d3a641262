"""Inverse censoring weights, for events whose times are seen.

A subject's status at a time v is known if an event came by then, or if it was followed until then.
It gets the weight 1 / G, with G its chance of staying uncensored until just before the event or v.
The others get 0. In a tie, events come before censoring.

G is exp(-exp(z'b) L(t)), where L jumps at the times of censoring. Its likelihood is exact under
ties, and with no covariates z it is greatest at the reverse Kaplan-Meier curve. Each category,
such as a centre with its own closing date, has a G of its own.
"""

from __future__ import annotations

import numpy as np

from mcicjm.evaluation.scores.cases import Cases, Covariates

RIDGE = 0.5  # keeps b finite where a covariate separates the censored from the others
# Weights cannot stand in for subjects who had next to no chance of being followed for long enough.
LEAST_CHANCE, MOST_UNLIKELY = 0.01, 0.02


class _Censoring:
    """The model of censoring, fitted by Newton's method in the log jumps of L and the slopes b.

    Attributes
    ----------
    passed
        For each subject, how many of the distinct times of censoring it outlasted.
    ratio, spent
        Its hazard ratio exp(z'b), and its cumulative hazard over those times, which is -log G.
    own
        If it was censored, the derivative of that step's log chance by its log hazard. Else 0.
    """

    def __init__(self, end: np.ndarray, censored: np.ndarray, covariates: np.ndarray) -> None:
        times, self.censored, self.z = np.unique(end[censored]), censored, covariates
        self.passed, self.count = np.searchsorted(times, end), len(times)
        leaving = self._at_times(np.ones(len(end)))
        self.jumps = np.log1p(leaving / self.outlasting(np.ones(len(end))))
        self.slopes = np.zeros(covariates.shape[1])
        for _ in range(100):
            self._evaluate()
            gradient = self._at_times(self.own) - self.jumps * self.outlasting(self.ratio)
            d_slopes = (self.own - self.spent) @ self.z - RIDGE * self.slopes
            steps = self._solve(gradient, d_slopes)
            if (longest := np.abs(np.concatenate(steps)).max(initial=0)) < 1e-10:
                break
            self.jumps = self.jumps * np.exp(steps[0] / max(longest, 1))
            self.slopes = self.slopes + steps[1] / max(longest, 1)

    def _by_count(self, values: np.ndarray) -> np.ndarray:
        """For each value of ``passed``, the sum over the subjects who have it."""
        columns = values.reshape(len(values), values.size // len(values)).T
        sums = [np.bincount(self.passed, column, self.count + 1) for column in columns]
        return np.transpose(sums).reshape(self.count + 1, *values.shape[1:])

    def _at_times(self, values: np.ndarray) -> np.ndarray:
        """For each time, the sum over those censored then."""
        return self._by_count((values.T * self.censored).T)[:-1]

    def outlasting(self, values: np.ndarray) -> np.ndarray:
        """For each time, the sum over those who were followed past it."""
        return self._by_count(values)[::-1].cumsum(axis=0)[::-1][1:]

    def _evaluate(self) -> None:
        """The weights, and the information about the log jumps and the slopes."""
        self.ratio = np.exp(self.z @ self.slopes)
        self.spent = self.ratio * np.r_[0, self.jumps.cumsum()][self.passed]
        last = np.minimum(self.ratio * np.r_[self.jumps, 1][self.passed], 500)
        self.own = self.censored * last / np.expm1(last)
        bend = self.own * (self.own + last - 1)
        self._diagonal = self._at_times(bend) + self.jumps * self.outlasting(self.ratio)
        self._cross = self._at_times(bend[:, None] * self.z)
        self._cross += self.jumps[:, None] * self.outlasting(self.ratio[:, None] * self.z)
        self._corner = self.z.T * (bend + self.spent) @ self.z + RIDGE * np.eye(len(self.slopes))

    def _solve(self, jumps: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse information times a vector, or times each column of a matrix."""
        scaled = self._cross / self._diagonal[:, None]
        second = np.linalg.solve(self._corner - self._cross.T @ scaled, slopes - scaled.T @ jumps)
        return (jumps.T / self._diagonal).T - scaled @ second, second

    def influence(self, d_log_weight: np.ndarray) -> np.ndarray:
        """Each subject's influence on some measures through the estimate of G.

        The argument has the measures' derivatives by each log weight. It and the result are shaped
        (measures, subjects).
        """
        d_jumps = self.jumps[:, None] * self.outlasting((d_log_weight * self.ratio).T)
        jumps, slopes = self._solve(d_jumps, (d_log_weight * self.spent @ self.z).T)
        none = np.zeros((1, len(d_log_weight)))
        outlasted = np.r_[none, (self.jumps[:, None] * jumps).cumsum(axis=0)][self.passed].T
        through_jumps = self.own * np.r_[jumps, none][self.passed].T - self.ratio * outlasted
        return through_jumps + (self.z @ slopes).T * (self.own - self.spent)


class _Weighted(Cases):
    """``models`` has the rows of each category, and its model of censoring."""

    def __init__(
        self, case: np.ndarray, weight: np.ndarray, models: list[tuple[np.ndarray, _Censoring]]
    ) -> None:
        super().__init__(case, weight)
        self._models = models

    def errors(self, d_ill: np.ndarray, d_well: np.ndarray) -> np.ndarray:
        errors = super().errors(d_ill, d_well)
        for rows, model in self._models:
            errors[:, rows] += model.influence(errors[:, rows])
        return errors


def weighted_cases(
    end: np.ndarray, ended: np.ndarray, case: np.ndarray, time: float, covariates: Covariates
) -> Cases:
    """The cases at ``time``, of records that stop at ``end``.

    ``ended`` says where an event stopped one, and ``case`` where that was the event in question.
    """
    censored, end = ~ended & (end < time), np.minimum(end, time)
    chance, weight, models = case.astype(float), np.empty(len(end)), []
    for label, rows in covariates.categories.items():
        lost, last = censored[rows], end[rows].max()
        if (end[rows][lost] == last).any():
            return Cases.unknown(
                len(end),
                f"Nobody{label and f' of {label}'} is followed until {time:g}: the last is "
                f"censored at {last:g}. Choose an earlier time{label and ', or merge categories'}.",
            )
        model = _Censoring(end[rows], lost, covariates.numbers[rows])
        unlikely = np.exp(-model.ratio * model.jumps.sum()) < LEAST_CHANCE
        if covariates.numbers.size and unlikely.mean() > MOST_UNLIKELY:
            return Cases.unknown(
                len(end),
                f"By the covariates in censoring=, {unlikely.sum():,} subjects had almost no "
                f"chance of being followed until {time:g}. Choose an earlier time.",
            )
        weight[rows] = own = np.exp(model.spent * ~lost) * ~lost
        # The censored get the share of cases among those who outlasted them. With no weight that
        # counts in no measure, but it makes the plain mean of the column the cumulative incidence.
        share = model.outlasting(own * case[rows]) / model.outlasting(own)
        chance[rows[lost]] = share[model.passed[lost]]
        models.append((rows, model))
    return _Weighted(chance, weight, models)
