"""What belongs to the whole Python process: Ctrl-C, threads, BLAS and the garbage collector."""

from __future__ import annotations

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType

from threadpoolctl import threadpool_limits

#: PyTensor's rewriting, its settings and its functions' storage are not thread-safe, and nor are
#: the warning filters. Threads take turns at them. Never wait for a turn while importing.
TURN = threading.RLock()


@contextmanager
def interrupts_held() -> Iterator[list[KeyboardInterrupt]]:
    """Let the block finish before Ctrl-C takes effect. The list holds any that is waiting."""
    waiting: list[KeyboardInterrupt] = []
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield waiting
        return

    def hold(number: int, frame: FrameType | None) -> None:
        try:
            usual(number, frame)
        except KeyboardInterrupt as interrupt:
            waiting.append(interrupt)

    signal.signal(signal.SIGINT, hold)
    try:
        yield waiting
    finally:
        signal.signal(signal.SIGINT, usual)
    if waiting:
        raise waiting[0]


class _Shared:
    """A setting of the process that holds from the first thread's entry to the last one's exit."""

    def __init__(self, setting: Callable[[], AbstractContextManager[object]]) -> None:
        self._setting, self._users = setting, 0
        self._lock, self._undo = threading.Lock(), ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            # Every entry applies it, since libraries may have been loaded in between.
            self._undo.enter_context(self._setting())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


@contextmanager
def _without_collector() -> Iterator[None]:
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


#: Our matrices are small, so BLAS threads would only compete with the chains. With one, sums and
#: so draws are also the same in every thread and worker.
one_blas_thread = _Shared(lambda: threadpool_limits(1))
#: Importing PyMC and rewriting graphs make many objects and little garbage. The collector would
#: spend about a quarter of that time searching them.
collector_paused = _Shared(_without_collector)


@contextmanager
def importing() -> Iterator[None]:
    """For a large library's first import. Cut short, it would fail until Python is restarted."""
    with interrupts_held(), collector_paused():
        yield
