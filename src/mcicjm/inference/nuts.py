"""Running nutpie on a compiled density."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import nutpie
import pyarrow
from nutpie.compile_pymc import CompiledPyMCModel
from nutpie.sample import in_notebook

from mcicjm.inference.compiled import LogDensity
from mcicjm.log import logger

LOG_EVERY = 10.0  # seconds between lines of progress, where there is no bar
_POLL = 0.1  # seconds between looks at whether to stop
# nutpie's statistics, under ArviZ's names.
_STATISTICS = {
    "diverging": "diverging", "energy": "energy", "energy_error": "energy_error", "logp": "lp",
    "n_steps": "n_steps", "depth": "tree_depth", "maxdepth_reached": "reached_max_treedepth",
    "step_size": "step_size", "mean_tree_accept": "acceptance_rate",
}  # fmt: skip
_DOUBLES = ctypes.POINTER(ctypes.c_double)
_RECORD = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_uint64, ctypes.c_uint64, _DOUBLES, _DOUBLES, ctypes.c_void_p
)


@dataclass(frozen=True)
class Settings:
    draws: int
    tune: int
    chains: int
    cores: int
    target_accept: float
    seed: int
    progress: bool
    thin: int  # whole points are kept at every so-manyth draw


@dataclass(frozen=True)
class Trace:
    """``population`` is (chains, draws, coordinates). ``points`` holds the draws ``kept`` whole."""

    population: np.ndarray
    statistics: dict[str, np.ndarray]
    kept: np.ndarray
    points: list[list[np.ndarray]]


class _Recorder:
    """Hands nutpie each draw's population coordinates, and keeps some whole points itself.

    Memory then does not grow with subjects x draws. A chain runs on one thread, which counts its
    draws; a kept point's ticket goes into the trace, so it cannot be matched to a wrong draw.
    """

    def __init__(self, settings: Settings) -> None:
        self.points: dict[int, np.ndarray] = {}
        self._settings, self._tickets, self._counts = settings, itertools.count(), dict[int, int]()
        self.callback = _RECORD(self._record)

    def _record(self, size: int, width: int, point: Any, row: Any, _: Any) -> int:
        settings, thread = self._settings, threading.get_ident()
        count = self._counts[thread] = self._counts.get(thread, -1) + 1
        draw = count % (settings.tune + settings.draws) - settings.tune
        ctypes.memmove(row, point, 8 * (width - 1))
        row[width - 1] = ticket = next(self._tickets)
        if draw >= 0 and draw % settings.thin == 0:
            self.points[ticket] = np.frombuffer(ctypes.string_at(point, 8 * size))
        return 0


def run_nuts(
    density: LogDensity,
    start: Callable[[int], np.ndarray],
    settings: Settings,
    stopped: Callable[[], bool],
) -> Trace:
    """Sample until the chains end or ``stopped()`` is true, when the draws so far are returned."""
    recorder, width = _Recorder(settings), density.n_global + 1
    model = CompiledPyMCModel(
        dims={},
        compiled_logp_func=density.function,
        compiled_expand_func=SimpleNamespace(
            address=ctypes.cast(recorder.callback, ctypes.c_void_p).value
        ),
        initial_point_func=start,
        shared_data={},
        shared_var_keys={},
        user_data=density.table,
        n_expanded=width,
        shape_info=(["row"], [slice(0, width)], [(width,)]),
        logp_func=density,
        expand_func=recorder,
        _n_dim=density.size,
        _shapes={"row": (width,)},
        _coords={},
    )
    bar = settings.progress and (in_notebook() or sys.stderr.isatty())
    sampler = nutpie.sample(
        model,
        draws=settings.draws,
        tune=settings.tune,
        chains=settings.chains,
        cores=settings.cores,
        seed=settings.seed,
        target_accept=settings.target_accept,
        progress_bar=bar,
        progress_callback=_log_progress() if settings.progress and not bar else None,
        progress_rate=250,
        return_raw_trace=True,
        blocking=False,  # when blocking, nutpie hides Ctrl-C and returns a partial trace
    )
    try:
        result = None
        while result is None:
            with contextlib.suppress(TimeoutError):
                result = sampler.abort() if stopped() else sampler.wait(timeout=_POLL)
    except BaseException:
        sampler.cancel()
        raise
    return _read(result, recorder, settings, width)


def _log_progress() -> Callable[[list[Any]], None]:
    last = time.monotonic()

    def report(chains: list[Any]) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_EVERY:
            last = time.monotonic()
            done, total = (
                sum(getattr(c, k) for c in chains) for k in ("finished_draws", "total_draws")
            )
            logger.info("Sampling: %d of %d draws, tuning included.", done, total)

    return report


def _read(result: Any, recorder: _Recorder, settings: Settings, width: int) -> Trace:
    batches = [
        tuple(map(pyarrow.record_batch, pair))
        for pair in zip(*result.get_arrow_trace(), strict=True)
    ]
    lengths = np.array([max(rows.num_rows - settings.tune, 0) for rows, _ in batches] or [0])
    # After Ctrl-C the chains differ in length. Take the rectangle that holds the most draws.
    length = max(lengths, key=lambda n: n * np.sum(lengths >= n))
    chains = [
        [batch.slice(settings.tune, length) for batch in pair]
        for pair, own in zip(batches, lengths, strict=False)
        if own >= length > 0
    ]
    rows = np.array([rows["row"].flatten().to_numpy() for rows, _ in chains]).reshape(
        len(chains), length, width
    )
    statistics = {
        name: np.array([stats[column].to_numpy(zero_copy_only=False) for _, stats in chains])
        for column, name in _STATISTICS.items()
    }
    kept = np.arange(0, length, settings.thin)
    points = [[recorder.points.pop(int(ticket)) for ticket in chain[kept, -1]] for chain in rows]
    return Trace(rows[:, :, :-1], statistics, kept, points)
