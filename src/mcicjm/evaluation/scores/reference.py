"""The reference model: who was a case, from hazards that are fitted to the validation cohort.

Each event has a hazard of its own from the landmark on, constant within each of a few bins:

    log h(t) = spline(t) + spline(logit p) + b t logit p + g'paths(t) + covariates

Here p is the risk being judged, and the paths are those of ``marker_paths``. All coefficients are
free, with weak normal priors about no effect. An onset before the landmark has the same terms and a
level of its own, over the time in which exams could have missed it. Exams have the stated accuracy.
The likelihood is the joint model's, averaged over a subject's paths, and it is maximised.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import optimize

from mcicjm.data.times import snap
from mcicjm.evaluation.scores.cases import Cases, curve_basis, log_odds, standardised
from mcicjm.evaluation.scores.later_records import NUDGE, LaterRecords
from mcicjm.evaluation.scores.marker_paths import MIDDLES
from mcicjm.likelihood.kernels.recursion import onset_step, two_state, two_state_gradient

BINS, LATER_BINS = 8, 4  # up to the time, and after it
# Prior SDs of log hazard ratios, per SD of a column.
LEVEL, SLOPE, BEND, PAST, ONSET = 3.0, 1.5, 0.25, 0.7, 1.5
_FEWEST_TRIALS = 1e-6  # with which an interval runs from 0 to 1
_NOTHING, _STEP = -60.0, 1e-5  # the log of an empty step's length; the step of a derivative


class _Steps:
    """Each subject's time, cut at the bins, its exams, the ends of its watches and ``times``.

    Arrays are shaped (subjects, steps). Step 0 stands for all that came before the landmark.
    """

    def __init__(self, records: LaterRecords, time: float, times: np.ndarray) -> None:
        start, exams = records.events.landmark, snap(records.exam_time, time)
        last = records.last_telling(time)
        far = np.quantile(last[last > time], 0.9, method="higher") if (last > time).any() else time
        later = np.linspace(time, far, LATER_BINS + 1)[1:]
        self.edges = np.unique(np.r_[np.linspace(start, time, BINS + 1), later])
        shared = np.tile(np.union1d(self.edges, times), (len(records), 1))
        exams = exams[:, : (exams <= far).sum(axis=1).max()]
        exit, watches = snap(records.exit, time), snap(records.watches, time)
        cuts = np.c_[shared, exit, watches[:, (watches != exit[:, None]).any(axis=0)], exams]
        order = cuts.argsort(axis=1, kind="stable")
        self.upper = np.take_along_axis(cuts, order, axis=1).clip(start, far)
        self.length = np.diff(self.upper, prepend=start)
        self.bin = np.searchsorted(self.edges, self.upper)
        self.watched = self.upper <= watches.T[:, :, None]
        # The step that ends with each subject's exact event, if there is one.
        self.final = np.arange(cuts.shape[1]) == (self.upper < exit[:, None]).sum(1)[:, None]
        self.final &= (records.cause >= 0)[:, None]
        self.happened = self.final & (records.cause == np.c_[: len(self.watched)])[:, :, None]
        self.alive = self.final.cumsum(axis=1) == self.final
        held = exams <= far
        chances = np.zeros((*cuts.shape, *records.exam_chances.shape[2:]))
        chances[:, cuts.shape[1] - held.shape[1] :][held] = records.exam_chances[
            :, : held.shape[1]
        ][held]
        self.chances = np.take_along_axis(chances, order[:, :, None, None], axis=1)
        self.found = (records.positive[:, : held.shape[1]] & held).any(axis=1)
        self.examined = np.where(held, exams, start).max(axis=1, initial=start) - start


def _columns(
    records: LaterRecords, edges: np.ndarray, risks: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A log hazard's terms, shaped (subjects, paths, bins, terms), and their prior SDs.

    Bin 0 is the time before the landmark.
    """
    middles = np.r_[edges[0], (edges[1:] + edges[:-1]) / 2]
    past, clock = np.arange(len(middles))[:, None] == 0, curve_basis(middles[1:], 4, middles)
    terms = [(np.ones(1), LEVEL), (clock[:, :1], SLOPE), (clock[:, 1:], BEND), (past, PAST)]
    for risk in risks:
        line = standardised(log_odds(risk))[:, None, None, None]
        bends = curve_basis(log_odds(risk), 3)[:, None, None, 1:]
        terms += [(line, SLOPE), (bends, BEND), (line * np.c_[clock[:, :1], past], BEND)]
    terms.append((covariates[:, None, None], SLOPE))
    share = (middles - edges[0]) / (records.paths_until[:, None] - edges[0])
    place = np.interp(share, MIDDLES, np.arange(len(MIDDLES)))
    near = (1 - abs(place[:, None] - np.c_[: records.paths.shape[3]])).clip(0)
    for curve in np.moveaxis(records.paths, 2, 0):
        terms.append((standardised(curve @ near).clip(-6, 6)[..., None], SLOPE))
    shape = *records.paths.shape[:2], len(middles)
    columns = [np.broadcast_to(values, (*shape, values.shape[-1])) for values, _ in terms]
    spread = np.repeat([sd for _, sd in terms], [values.shape[-1] for values in columns])
    return np.concatenate(columns, axis=-1), spread


class _Likelihood:
    """The reference model at one parameter vector. Arrays are shaped (subjects, paths, steps).

    ``version`` chooses a nudged accuracy of the exams.
    """

    def __init__(self, model: ReferenceModel, parameters: np.ndarray, version: int = 0) -> None:
        self.model, steps = model, model.steps
        slopes, self.effects = model.split(parameters)
        linear = (model.columns @ slopes.T + model.levels).clip(-40, 15 - model.log_span)
        log_rates = linear.reshape(-1, len(slopes)).T[:, model.place]
        exact = len(self.effects)
        self.spent = np.exp(log_rates[:exact]) * steps.length[:, None]
        self.seen = self.spent * steps.watched[:, :, None]
        log_paths = (log_rates[:exact] * steps.happened[:, :, None] - self.seen).sum(axis=(0, 3))
        if model.records.events.hidden is None:
            histories = np.full((*log_paths.shape, steps.length.shape[1] + 2), -np.inf)
            histories[..., -1] = 0
        else:
            histories = self._histories(log_rates[-1], version)
        histories += log_paths[..., None]
        top = histories.max(axis=(1, 2), keepdims=True)
        weights = np.exp(histories - top)
        total = weights.sum(axis=(1, 2), keepdims=True)
        #: The posterior of each path with each history: a dummy, onset in each step, and none.
        self.shares, self.log_likelihood = weights / total, (top + np.log(total)).sum()

    def _histories(self, log_rate: np.ndarray, version: int) -> np.ndarray:
        """The log chance of the exam results together with an onset in each step, or with none."""
        model, steps = self.model, self.model.steps
        nudged = np.isin(np.arange(steps.chances.shape[-1]), [0, version]).astype(float)
        length = steps.length.copy()
        length[:, 0] = model.records.exposure @ nudged @ [1, np.exp(-model.levels[-1])]
        log_length = np.log(np.maximum(length, np.exp(_NOTHING + model.log_span)))
        log_cumulative = np.minimum(log_rate + log_length[:, None], 15)
        self._moves, self._slopes = onset_step.run(log_cumulative.ravel())
        moves = self._moves.copy()
        if self.effects.any():
            # After onset, which is put halfway through its step, the other hazards are changed.
            excess = np.tensordot(np.expm1(self.effects), self.seen, 1)
            at_exit = np.tensordot(self.effects, steps.happened, 1)[:, None]
            moves[1:] += np.reshape([at_exit - excess / 2, at_exit - excess], (2, -1))
        self._chances = np.r_[0, -np.inf, (steps.chances @ nudged).ravel()]
        (histories,) = two_state.run(moves, self._chances, *model.tables)
        return histories.reshape(*log_rate.shape[:2], -1)

    def scores(self) -> np.ndarray:
        """Each subject's gradient of its log-likelihood."""
        model, steps = self.model, self.model.steps
        by_path = self.shares.sum(axis=2, keepdims=True)
        d_rates = by_path * (steps.happened[:, :, None] - self.seen)
        d_effects = np.zeros((len(self.effects), len(by_path)))
        if model.records.events.hidden is not None:
            d_moves, _ = two_state_gradient.run(self._chances, *model.tables, self.shares.ravel())
            d_onset = d_moves[0] * self._moves[0] + d_moves[1] * self._slopes
            falls, stays = d_moves[1:].reshape(2, *d_rates.shape[1:])
            if model.changed.any():
                ill = (falls / 2 + stays) * self.seen
                d_rates -= np.expm1(self.effects)[:, None, None, None] * ill
                d_effects = ((falls + stays).sum(axis=1) * steps.happened).sum(axis=2)
                d_effects -= np.exp(self.effects)[:, None] * ill.sum(axis=(2, 3))
            d_rates = np.r_[d_rates, d_onset.reshape(1, *falls.shape)]
        count, *_, terms = model.columns.shape
        size = model.columns.size // terms
        by_bin = np.array([np.bincount(model.place.ravel(), d.ravel(), size) for d in d_rates])
        by_bin = by_bin.reshape(len(d_rates), count, -1).swapaxes(0, 1)
        d_slopes = by_bin @ model.columns.reshape(count, -1, terms)
        return np.c_[d_slopes.reshape(count, -1), d_effects[model.changed].T]

    def chances(self, event: str) -> np.ndarray:
        """Each subject's chance of being a case by each time, shaped (times, subjects)."""
        model, steps, events = self.model, self.model.steps, self.model.records.events
        onset = self.shares[..., 1:-1]
        healthy = self.shares.sum(axis=2, keepdims=True) - onset.cumsum(axis=2)
        # Exact events that nobody was watching for may have come unrecorded.
        unseen = (self.spent - self.seen) * steps.alive[:, None]
        total = unseen.sum(axis=0)
        none, falling = np.exp(-total.cumsum(axis=2)), -np.expm1(-total)
        leaving = np.concatenate([np.ones((*none.shape[:2], 1)), none[..., :-1]], axis=2) * falling
        arriving = onset * (none + leaving / 2) * steps.alive[:, None]
        if event == events.hidden:
            return model.by_times(arriving)
        own = events.exact.index(event)
        came = (healthy + onset / 2) * leaving * unseen[own] / np.maximum(total, 1e-300)
        remaining = healthy * none
        if not events.first:
            after = unseen * np.exp(self.effects)[:, None, None, None]
            total, ill = after.sum(axis=0), np.zeros(none.shape[:2])
            share, half = after[own] / np.maximum(total, 1e-300), np.exp(-total / 2)
            for k in range(none.shape[2]):
                stays = (ill * half[..., k] + arriving[..., k]) * half[..., k]
                came[..., k] += (ill + arriving[..., k] - stays) * share[..., k]
                remaining[..., k] += stays
                ill = stays
        return model.by_times(came + remaining * steps.happened[own][:, None])


class ReferenceModel:
    """The model fitted for one event's ``risks`` at ``time``. It gives the cases at ``times``.

    ``risks`` has a row for each set of predictions that is judged.
    """

    def __init__(
        self,
        records: LaterRecords,
        event: str,
        risks: np.ndarray,
        covariates: np.ndarray,
        time: float,
        times: np.ndarray,
    ) -> None:
        events, steps = records.events, _Steps(records, time, times)
        self.records, self.event, self.steps = records, event, steps
        self.columns, spread = _columns(records, steps.edges, risks, covariates)
        count, paths, bins, _ = self.columns.shape
        self.place = np.arange(count * paths).reshape(count, paths, 1) * bins + steps.bin[:, None]
        self._within = (steps.upper[:, :, None] <= times).astype(float)
        exams = 2 + np.arange(2 * steps.bin.size).reshape(count, 1, -1, 2)
        self.tables = (
            exams.repeat(paths, axis=1).reshape(-1, 2),
            np.arange(count * paths + 1) * steps.bin.shape[1],
        )
        # Each hazard's prior is centred on its crude rate.
        counts = steps.happened.sum(axis=(1, 2))
        waited = (steps.length * steps.watched).sum(axis=(1, 2))
        if events.hidden is not None:
            counts, waited = np.r_[counts, steps.found.sum()], np.r_[waited, steps.examined.sum()]
        self.log_span = np.log(time - events.landmark)
        self.levels = np.log((counts + 0.5) / (waited + time - events.landmark))
        self._seen = bool(counts[[*events.exact, events.hidden].index(event)])
        self.changed = np.array(events.changed, bool)
        spread = np.r_[np.tile(spread, len(counts)), np.full(self.changed.sum(), ONSET)]
        self._precision = spread**-2.0
        self.parameters = self._maximise()
        self._best = _Likelihood(self, self.parameters)
        # With no such event on record, any case would come from the prior alone.
        self.case = self._best.chances(event).clip(0, 1) * self._seen

    def split(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each hazard's coefficients, the hidden one last, and what onset adds to the others."""
        size, effects = len(parameters) - self.changed.sum(), np.zeros(len(self.changed))
        effects[self.changed] = parameters[size:].clip(-15, 15)
        return parameters[:size].reshape(len(self.levels), -1), effects

    def by_times(self, masses: np.ndarray) -> np.ndarray:
        """Chances by subject, path and step, summed up to each time, as (times, subjects)."""
        return (masses.sum(axis=1)[:, None] @ self._within)[:, 0].T

    def _maximise(self) -> np.ndarray:
        """By BFGS, in coordinates that the scores at the start make about standard normal."""
        scores = _Likelihood(self, np.zeros(len(self._precision))).scores()
        scale = np.linalg.cholesky(np.linalg.inv(scores.T @ scores + np.diag(self._precision)))

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scale @ point
            found, pull = _Likelihood(self, parameters), self._precision * parameters
            gradient = pull - found.scores().sum(axis=0)
            return pull @ parameters / 2 - found.log_likelihood, gradient @ scale

        options = {"gtol": 1e-5}
        found = optimize.minimize(
            loss, np.zeros(len(scale)), jac=True, method="BFGS", options=options
        )
        self.converged = bool(np.abs(found.jac).max() < 0.01)
        return scale @ found.x

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The two factors of the delta method, by finite differences.

        The first has the derivatives of the chances of being a case, shaped (times, subjects,
        quantities). The quantities are the parameters, and then each uncertain accuracy of the
        exams, in posterior SDs. The second splits each quantity's error into independent terms:
        one for each subject, for each prior and for each accuracy.
        """
        size, versions = len(self.parameters), range(1, self.steps.chances.shape[-1])
        scores, case = self._best.scores(), self._best.chances(self.event)
        moves = [(self.parameters + _STEP * unit, 0, _STEP) for unit in np.eye(size)]
        moves += [(self.parameters, version, NUDGE) for version in versions]
        d_scores, d_case = np.empty((size, len(moves))), np.empty((*case.shape, len(moves)))
        for k, (parameters, version, step) in enumerate(moves):
            moved = _Likelihood(self, parameters, version)
            d_scores[:, k] = (moved.scores() - scores).sum(axis=0) / step
            d_case[..., k] = (moved.chances(self.event) - case) / step
        information = np.diag(self._precision) - (d_scores[:, :size] + d_scores[:, :size].T) / 2
        pushes = np.c_[(scores - scores.mean(axis=0)).T, np.diag(self._precision**0.5)]
        shares = np.linalg.solve(information, np.c_[pushes, d_scores[:, size:]])
        nudges = np.c_[np.zeros((len(versions), pushes.shape[1])), np.eye(len(versions))]
        return d_case * self._seen, np.r_[shares, nudges]

    def errors(self, which: int, d_case: np.ndarray) -> np.ndarray:
        """The shares of measures' errors that come from this model, for one of the times."""
        derivatives, shares = self._derivatives
        return d_case @ derivatives[which] @ shares


class _Inferred(Cases):
    """The cases that a reference model gives at ``time``, which is number ``which`` of its own."""

    def __init__(self, model: ReferenceModel, which: int, time: float) -> None:
        super().__init__(model.case[which], np.ones(len(model.records)))
        self._model, self._which, self._time = model, which, time

    def trials(self, among: np.ndarray | bool) -> float:
        shown = self._model.records.chance_of_showing(self._model.event, self._time)
        return max((shown * among).sum(), _FEWEST_TRIALS)

    def errors(self, d_ill: np.ndarray, d_well: np.ndarray) -> np.ndarray:
        errors = self._model.errors(self._which, d_ill - d_well)
        errors[:, : len(self.case)] += super().errors(d_ill, d_well)
        return errors


def inferred_cases(
    records: LaterRecords, event: str, risks: np.ndarray, covariates: np.ndarray, times: np.ndarray
) -> list[Cases]:
    """The cases at each of the rising times. The risks are those for the last."""
    events, time, exams = records.events, times[-1], records.exam_time
    needs_exams = events.hidden is not None and events.first
    last = {
        f"watched for {name!r} until": records.watches[:, k].max()
        for k, name in enumerate(events.exact)
    }
    if needs_exams:
        last["examined at or after"] = exams[np.isfinite(exams)].max(initial=events.landmark)
    notes = [
        f"Nobody is {what} {time:g}, so the records cannot tell who is a case. Choose a time up to "
        f"{end:g}."
        for what, end in last.items()
        if snap(end, time) < time
    ]
    if not notes:
        model = ReferenceModel(records, event, risks, covariates, time, times)
        if model.converged:
            return [_Inferred(model, which, own) for which, own in enumerate(times)]
        notes = ["The reference model did not converge. Judge more subjects at once."]
    return [Cases.unknown(len(records), notes[0])] * len(times)
