"""The two-state recursion (healthy, diseased) that is the whole examination model."""

from __future__ import annotations

import numpy as np

from mcicjm.likelihood.kernels.elementary import exp, log
from mcicjm.likelihood.kernels.op import IndexTable, Indices, Kernel, Matrix, Vector


@Kernel
def onset_step(log_cumulative: Vector) -> tuple[Matrix, Vector]:
    """The log transitions of ``two_state`` over intervals with cumulative hazards D.

    They are -D, log(1 - exp(-D)) and 0. The second result is the slope of the middle one.
    """
    size = len(log_cumulative)
    steps, slopes = np.zeros((3, size)), np.empty(size)
    for at in range(size):
        cumulative = exp(log_cumulative[at])
        survival = exp(-cumulative)
        # For small D the series of (1 - exp(-D)) / D avoids both cancellation and underflow.
        series = 1.0
        for k in range(9, 1, -1):
            series = 1 - cumulative * (1 / k) * series
        small = cumulative < 0.05
        factor = series if small else 1 - survival
        steps[0, at] = -cumulative
        steps[1, at] = log(factor) + (log_cumulative[at] if small else 0.0)
        slopes[at] = survival * (1.0 if small else min(cumulative, 1e3)) / factor
    return steps, slopes


@onset_step.gradient("log_cumulative")
def onset_step_gradient(steps: Matrix, slopes: Vector, seed: Matrix) -> tuple[Vector]:
    d_log = np.empty(len(slopes))
    for at in range(len(slopes)):
        d_log[at] = (seed[0, at] * steps[0, at] if seed[0, at] else 0.0) + seed[1, at] * slopes[at]
    return (d_log,)


@Kernel
def two_state(
    steps: Matrix, log_chances: Vector, results: IndexTable, starts: Indices
) -> tuple[Vector]:
    """The log weight of every history that a case's examinations leave open.

    The rows of ``steps`` are the log probabilities of staying healthy, of falling ill and of
    staying ill over each interval. The examination that ends it has the log probability
    ``log_chances[results[step, 0]]`` if the subject is healthy, and ``[results[step, 1]]`` if
    ill. ``log_chances`` begins with those of being healthy and ill at the start.

    A case with N steps has N + 2 histories: ill from the start, onset in each interval, and never
    ill. An impossible one has weight minus infinity. The likelihood is their ragged logsumexp.
    """
    cases = len(starts) - 1
    histories = np.empty(starts[-1] + 2 * cases)
    for case in range(cases):
        first, last, shift = starts[case], starts[case + 1], 2 * case + 1
        before = log_chances[0]
        for step in range(first, last):
            histories[step + shift] = before + steps[1, step]
            before += steps[0, step] + log_chances[results[step, 0]]
        histories[last + shift] = before
        after = 0.0
        for step in range(last - 1, first - 1, -1):
            after += log_chances[results[step, 1]]
            histories[step + shift] += after
            after += steps[2, step]
        histories[first + shift - 1] = log_chances[1] + after
    return (histories,)


@two_state.gradient("steps", "log_chances")
def two_state_gradient(
    log_chances: Vector, results: IndexTable, starts: Indices, seed: Vector
) -> tuple[Matrix, Vector]:
    d_steps, d_chances = np.empty((3, starts[-1])), np.zeros(len(log_chances))
    for case in range(len(starts) - 1):
        first, last, shift = starts[case], starts[case + 1], 2 * case + 1
        ill = seed[first + shift - 1]
        d_chances[1] += ill
        for step in range(first, last):
            d_steps[1, step], d_steps[2, step] = seed[step + shift], ill
            ill += seed[step + shift]
            d_chances[results[step, 1]] += ill
        healthy = seed[last + shift]
        for step in range(last - 1, first - 1, -1):
            d_steps[0, step] = healthy
            d_chances[results[step, 0]] += healthy
            healthy += seed[step + shift]
        d_chances[0] += healthy
    return d_steps, d_chances
