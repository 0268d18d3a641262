"""The search for a threshold rule that reproduces an event from one marker's readings.

A *stretch* is as many readings in a row as a rule needs, and meets every threshold up to its
lowest. So each subject agrees with an interval of thresholds: those above its highest stretch
without an event, up to the stretch at its event. A rule fits where the intervals overlap. For a
relative rule, the readings are first replaced by their change from the baseline or nadir.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from mcicjm.data import CENSORED, Cohort, Readings
from mcicjm.data.baseline_and_nadir import references
from mcicjm.data.endpoints import counting_rows, oriented, within
from mcicjm.data.times import snap
from mcicjm.spec import Threshold
from mcicjm.spec.rules import DIRECTIONS, EXTREMES

LONGEST_RUN = 3
ENOUGH_TO_WARN = 5  # events
ENOUGH_TO_REFUSE = 10  # events, and stretches of readings without one
ENOUGH_FOR_A_PATTERN = 30  # events, where a rule gives only part of them or not their dates
NEARLY = 0.1  # subjects who disagree with a rule, per event
SAME_DATE = 0.1  # how late an event may be recorded, as a share of the usual gap between readings
NEIGHBOURS = 20  # subjects or readings next to a threshold, which show whether it is sharp
SCREENED = 600  # subjects with the event, and without it, on whom a large cohort is first tried


class Scale(NamedTuple):
    """What a rule holds against its threshold: a reading, or its change from a reference."""

    direction: Literal["above", "below"]
    option: Literal["plus", "times"] | None = None
    moves: bool = False

    @property
    def sign(self) -> int:
        return 1 if self.direction == "above" else -1

    @property
    def reference(self) -> str:
        return EXTREMES[self.direction] if self.moves else "baseline"

    @property
    def unchanged(self) -> float:
        """The oriented value that any threshold must exceed."""
        return {None: -np.inf, "plus": 0.0, "times": float(self.sign)}[self.option]


class Form(NamedTuple):
    """A rule without its threshold. Records lack the last ``cut`` readings of the run."""

    scale: Scale
    length: int
    cut: int
    windowed: bool


SCALES = [Scale(direction) for direction in DIRECTIONS] + [
    Scale(direction, option, moves)
    for moves in (False, True)
    for option in ("times", "plus")
    for direction in DIRECTIONS
]
#: Simplest first. Backdating leaves a run's first reading, and an early date all but its last.
FORMS = [
    Form(scale, length, cut, windowed)
    for windowed, length in itertools.product((False, True), range(1, LONGEST_RUN + 1))
    for cut, scale in itertools.product(range(length), SCALES)
    if length > 1 or not windowed
]


@dataclass(frozen=True)
class Match:
    """A rule that accounts for an event, as any threshold in ``span`` does.

    Attributes
    ----------
    certain
        Whether chance is ruled out, so that the event is refused.
    cut
        Whether the records end before the reading that would confirm the rule.
    disagreements
        The number of subjects whose status the rule does not give.
    others
        If the rule gives only some of the cases, the positions of the rest.
    by, groups
        If the threshold differs among subjects: the column that decides it, if one does, and each
        group's rule by its label.
    """

    rule: Threshold
    span: tuple[float, float]
    certain: bool
    on_the_dates: bool
    cut: bool
    disagreements: int = 0
    others: np.ndarray | None = None
    by: str | None = None
    groups: Mapping[Any, Threshold] | None = None

    @property
    def rank(self) -> tuple[bool, int, bool]:
        """The lower, the better: certain, then fewest exceptions, then no guessed groups."""
        unexplained = self.disagreements + (0 if self.others is None else len(self.others))
        return not self.certain, unexplained, self.groups is not None and self.by is None


class Search:
    """One marker's readings up to one event.

    ``times`` has each subject's time of the event or NaN, and its absence is known to ``until``.
    """

    def __init__(
        self,
        cohort: Cohort,
        column: str,
        readings: Readings,
        times: np.ndarray,
        until: np.ndarray,
        hidden: bool,
    ) -> None:
        self.cohort, self.column, self.readings = cohort, column, readings
        self.times, self.until, self.hidden = times, until, hidden
        self.is_case = ~np.isnan(times)
        self.events = int(self.is_case.sum())
        rows = counting_rows(cohort, readings)
        self.rows = rows[cohort.visit_time[rows] <= until[cohort.visit_subject[rows]]]
        self.subject, time = cohort.visit_subject[self.rows], cohort.visit_time[self.rows]
        first = np.diff(self.subject, prepend=-1) != 0
        self.gap = np.where(first, np.nan, np.diff(time, prepend=0))
        self.usual = np.nan if first.all() else float(np.median(self.gap[~first]))
        self.starts = np.flatnonzero(first)
        last = np.flatnonzero(np.diff(self.subject, append=-1) != 0)
        #: The last reading of each subject with the event, and of each without it.
        self.at, self.ends = (last[self.is_case[self.subject[last]] == x] for x in (True, False))
        when = times[self.subject[self.at]]
        self.lag = when - snap(time[self.at], when)
        self.on_date = self.lag <= SAME_DATE * self.usual
        self.backdated = self.on_date.sum() >= (1 - NEARLY) * len(self.at)
        # A record that ends soon after a reading leaves no time to record what that reading showed.
        left = until[self.subject[self.ends]] - time[self.ends]
        ended = np.asarray(cohort.status != CENSORED)[self.subject[self.ends]]
        longest = np.minimum(self.lag.max(initial=0), self.usual)
        self.too_soon = self.ends[(left < longest) | ((left <= longest) & ended & (not hidden))]
        self._values: dict[Scale, np.ndarray] = {}

    @property
    def is_possible(self) -> bool:
        with_readings = len(self.at) >= (1 - NEARLY) * self.events
        return self.events >= ENOUGH_TO_WARN and with_readings and self.usual > 0

    def matches(self) -> Iterator[Match]:
        """The rules that come close to giving the event, simplest first."""
        for form in self._promising() if self.is_possible else ():
            if match := self._try(form, NEARLY):
                yield match

    def _promising(self) -> list[Form]:
        """The forms that come fairly close in a sample, if the cohort is large."""
        if len(self.cohort) <= 4 * SCREENED:
            return FORMS
        order = np.random.default_rng(0).permutation(len(self.cohort))
        chosen = np.sort(np.r_[*(order[self.is_case[order] == x][:SCREENED] for x in (1, 0))])
        rows = np.isin(self.cohort.visit_subject, chosen)
        readings = Readings(self.readings.lower[rows], self.readings.upper[rows])
        outcome = self.times[chosen], self.until[chosen], self.hidden
        sample = Search(self.cohort.take(chosen), self.column, readings, *outcome)
        return [form for form in FORMS if sample._try(form, 2 * NEARLY)]

    def values(self, scale: Scale) -> np.ndarray:
        """What each reading is sure to reach on this scale, oriented; -inf if nothing."""
        if scale not in self._values:
            self._values[scale] = self._on_scale(scale)
        return self._values[scale]

    def _on_scale(self, scale: Scale) -> np.ndarray:
        readings = oriented(self.readings, scale.direction)
        value = readings.lower[self.rows]
        if scale.option is None:
            return value
        reference = references(self.cohort, readings, scale.moves)[0][self.rows]
        with np.errstate(all="ignore"):
            change = value - reference if scale.option == "plus" else value / abs(reference)
            # Rounded, so that 2.3 - 0.3 and 5.4 / 9 are the thresholds that they were meant to be.
            digits = 6 - np.floor(np.log10(abs(change)))
            change = np.where(
                np.isfinite(digits), np.round(change * 10**digits) / 10**digits, change
            )
        valid = np.isfinite(reference) & (change > scale.unchanged)
        if scale.option == "times":
            valid &= (scale.sign * reference >= 0) & (scale.sign * change > 0)
        return np.where(valid, change, -np.inf)

    def _window(self, form: Form) -> float | None:
        if not form.windowed:
            return None
        if form.cut:  # The runs are cut away, so they cannot show how long a gap was allowed.
            return 1.25 * self.usual
        inside = self.gap[np.maximum(self.at[:, None] - np.arange(form.length - 1), 0)]
        return float(np.fmax.reduce(inside, None, initial=self.usual))

    def _intervals(self, form: Form) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Each subject's thresholds (low, high], and the unfinished runs of those with no event.

        None if there are too few stretches without an event to judge by.
        """
        value, at, kept = self.values(form.scale), self.at, form.length - form.cut
        linked = within(self.gap, self._window(form))
        lowest, whole = [value], np.ones(len(value), bool)
        for _ in range(form.length - 1):
            lowest.append(np.where(linked, np.minimum(value, np.roll(lowest[-1], 1)), -np.inf))
            whole = linked & np.roll(whole, 1)
        if whole.sum() - whole[at].sum() < ENOUGH_TO_REFUSE:
            return None
        high = np.where(self.is_case, -np.inf, np.inf)
        high[self.subject[at]] = lowest[kept - 1][at]
        free = lowest[-1].copy()
        # All that shows of a run that was cut is its start, and that the reading before it failed.
        free[at] = lowest[kept][at] if form.cut else -np.inf
        excused = self.ends if form.cut else self.too_soon
        unfinished = lowest[kept - 1][excused]
        if not form.cut:
            free[excused] = -np.inf
        low = np.full(len(high), form.scale.unchanged)
        low[self.subject[self.starts]] = np.maximum.reduceat(free, self.starts)
        return np.maximum(low, form.scale.unchanged), high, unfinished

    def _try(self, form: Form, nearly: float) -> Match | None:
        on_dates, many = bool(self.on_date.all()), self.events >= ENOUGH_FOR_A_PATTERN
        if (form.cut and not self._may_be_cut(form)) or not (found := self._intervals(form)):
            return None
        low, high, unfinished = found
        agreeing, above, up_to = _best_thresholds(low, high)
        # If most records without the event end just as those with it do, the end is what is marked.
        marks_the_end = (unfinished >= up_to).sum() > len(self.ends) / 2
        if not agreeing or (marks_the_end and form.cut):
            return None
        if form.cut and not self.backdated and not self._needs_confirming(form, up_to):
            return None
        wrong = len(low) - agreeing + int((unfinished >= up_to).sum()) * marks_the_end
        match = None
        if wrong <= nearly * self.events * (self.events >= ENOUGH_TO_REFUSE):
            enough = many or (on_dates and self.events >= ENOUGH_TO_REFUSE)
            match = self._match(form, above, up_to, enough and not wrong, disagreements=int(wrong))
        if not wrong or not many or form.cut or marks_the_end:
            return match
        grouped, in_part = self._by_group(form, low, high), self._in_part(form, low, high)
        if grouped and in_part:  # The other cases are then the other group's.
            grouped, in_part = replace(grouped, certain=grouped.certain or in_part.certain), None
        return min(filter(None, [match, grouped, in_part]), key=lambda m: m.rank, default=None)

    def _may_be_cut(self, form: Form) -> bool:
        """Whether the dates allow that records were cut so: at a run's first reading, or early."""
        return (
            form.cut == form.length - 1 if self.backdated else self.events >= ENOUGH_FOR_A_PATTERN
        )

    def _needs_confirming(self, form: Form, threshold: float) -> bool:
        """Whether any run as long as those that end the records was followed by no event."""
        shorter = self._intervals(form._replace(length=form.length - form.cut, cut=0))
        return shorter is not None and bool((shorter[0] >= threshold).any())

    def _in_part(self, form: Form, low: np.ndarray, high: np.ndarray) -> Match | None:
        """A rule that always brings the event, which has other causes too.

        A steep hazard also makes the event sure at high values, but then it is likely just below.
        """
        above = low.max()
        explained = self.is_case & (high > above)
        if explained.sum() < max(NEIGHBOURS, self.events / 3) or np.isinf(high[explained]).all():
            return None
        others = np.flatnonzero(self.is_case & ~explained)
        just_below = np.sort(np.r_[low, high[others]])[-NEIGHBOURS:][0]
        if (high[others] >= just_below).sum() > NEIGHBOURS / 4:
            return None
        on_dates = bool(self.on_date[explained[self.subject[self.at]]].all())
        certain = on_dates and explained.sum() >= max(ENOUGH_FOR_A_PATTERN, self.events / 2)
        return self._match(form, above, high[explained].min(), certain, others=others)

    def _by_group(self, form: Form, low: np.ndarray, high: np.ndarray) -> Match | None:
        """A threshold for each level of a column of subjects, or two for unknown groups."""
        if (low >= high).any():
            return None
        for name, labels, codes in self._groupings:
            spans = [(low[codes == k].max(), high[codes == k].min()) for k in range(len(labels))]
            if all(above < up_to < np.inf for above, up_to in spans):
                rules = [self._rule(form, *span) for span in spans]
                certain = self.events >= ENOUGH_TO_REFUSE * len(labels)
                groups = dict(zip(labels, rules, strict=True))
                return self._match(form, *spans[0], certain, by=name, groups=groups)
        upper = high > low.max()
        if (
            not self.on_date.all()
            or min(upper[self.is_case].sum(), (~upper).sum()) < NEIGHBOURS / 2
        ):
            return None
        spans = [(low[own].max(), high[own].min()) for own in (upper, ~upper)]
        if spans[1][0] >= spans[1][1]:
            return None
        groups = {k: self._rule(form, *span) for k, span in enumerate(spans)}
        return self._match(form, *spans[0], False, groups=groups)

    @functools.cached_property
    def _groupings(self) -> list[tuple[str, list[Any], np.ndarray]]:
        """The complete columns of subjects with a few levels: name, labels and codes."""
        found, subjects = [], self.cohort.subjects
        for name in self.cohort.names("subjects"):
            codes, labels = subjects[name].astype(str).factorize(sort=True)
            if 1 < len(labels) <= 6 and subjects[name].notna().all():
                found.append((name, labels.tolist(), codes))
        return found

    def _rule(self, form: Form, above: float, up_to: float) -> Threshold:
        scale, dating = form.scale, "confirmation"
        if form.cut and (form.cut > 1 or self.backdated):
            dating = "first"
        if self.hidden and (form.cut or form.length == 1):
            dating = "interval"
        options: dict[str, Any] = {scale.option: scale.reference} if scale.option else {}
        options |= {"dating": dating, "consecutive": form.length, "window": self._window(form)}
        threshold = scale.sign * _roundest(float(above), float(up_to)) + 0.0
        return Threshold(self.column, threshold, direction=scale.direction, **options)

    def _match(self, form: Form, above: float, up_to: float, certain: bool, **more: Any) -> Match:
        span = (above, up_to) if form.scale.sign > 0 else (-up_to, -above)
        rule, on_dates = self._rule(form, above, up_to), bool(self.on_date.all())
        return Match(rule, span, bool(certain), on_dates, form.cut > 0, **more)

    def ceiling(self) -> tuple[Scale, float] | None:
        """A level that the readings never pass, with the events dated just where they would have.

        That is what is left when an event is dated before its one qualifying reading, as at the
        midpoint from the reading before, and the record is cut there. No rule can be replayed.
        """
        # A first reading may lie anywhere, since no earlier one could have ended the record.
        later = ~np.isnan(self.gap)
        at, lag = self.at[later[self.at]], self.lag[later[self.at]]
        if not self.is_possible or len(at) < ENOUGH_FOR_A_PATTERN:
            return None
        # A hazard spreads events over the gap after a reading, with quartiles half of it apart.
        early, middle, late = np.quantile(lag / self.usual, [0.25, 0.5, 0.75])
        if late - early > 0.25 or middle <= SAME_DATE:
            return None
        sharpest, found = 1.0, None
        for scale in SCALES:
            value = self.values(scale)
            top = np.sort(value[later & np.isfinite(value)])[::-1]
            if len(top) < 20 * NEIGHBOURS:
                continue
            # Under a ceiling, outer is about a third of inner. In a tail it is about twice.
            outer, inner = top[0] - top[NEIGHBOURS], top[NEIGHBOURS] - top[4 * NEIGHBOURS]
            if 0 < outer < sharpest * inner and np.median(value[at]) >= top[len(top) // 5]:
                sharpest, found = outer / inner, (scale, scale.sign * float(top[0]))
        return found


def _best_thresholds(low: np.ndarray, high: np.ndarray) -> tuple[int, float, float]:
    """The most intervals (low, high] that share a finite point, and what they share."""
    low, high = np.sort(low[low < high]), np.sort(high[low < high])
    candidates = high[np.isfinite(high)]
    if not len(candidates):
        return 0, -np.inf, np.inf
    opened = np.searchsorted(low, candidates)
    count = opened - np.searchsorted(high, candidates)
    best = count.argmax()
    return int(count[best]), float(low[opened[best] - 1]), float(candidates[best])


def _roundest(above: float, up_to: float) -> float:
    """The number in (above, up_to] with the fewest digits."""
    if above < 0 <= up_to:
        return 0.0
    if math.isfinite(above):
        for digits in range(-math.ceil(math.log10(max(abs(above), abs(up_to)))), 16):
            for value in (round(up_to, digits), round((above + up_to) / 2, digits)):
                if above < value <= up_to:
                    return value
    return up_to
