"""Many fits at once, on joblib."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

from mcicjm.errors import ModelError

# PyTensor and the warning filters are not thread-safe, so a process fits one model at a time.
_ONE_AT_A_TIME = threading.RLock()


def run_many[Item, Result](
    task: Callable[..., Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    **fit_options: Any,
) -> list[Result]:
    """Call ``task(item, **fit_options)`` for every item, and return the results in order.

    The calls run in local processes, or wherever ``joblib.parallel_config`` sends them. Warnings
    that they give are given again here, once each. Compiled code is cached on disk, so a worker
    compiles a kind of model at most once.

    Parameters
    ----------
    task
        A function that can be pickled. It also receives ``cores``, its share of the processors,
        and ``progress=False``. Seeds belong in the items, so that workers make no difference.
    items
        One for each call.
    workers
        How many calls run at once. By default, what ``parallel_config`` says, or else one per
        processor. With 1 they run in this process.
    **fit_options
        For ``JointModel.fit``. ``cores`` caps each call's share.
    """
    import joblib

    items = list(items)
    workers, share = _divide(len(items), workers, fit_options.get("cores"))
    options = {"progress": False, **fit_options, "cores": share}
    outcomes = joblib.Parallel(n_jobs=workers, batch_size=1, max_nbytes=None)(
        joblib.delayed(_call)(task, item, options) for item in items
    )
    for category, message in dict.fromkeys(said for _, heard in outcomes for said in heard):
        warnings.warn(message, category, stacklevel=3)
    return [result for result, _ in outcomes]


def _divide(n_items: int, workers: int | None, cores: int | None) -> tuple[int, int]:
    """The number of calls that run at once, and the processors that each may use."""
    import joblib

    for name, count in {"workers": workers, "cores": cores}.items():
        if count is not None and (not isinstance(count, Integral) or count < 1):
            raise ModelError(f"{name} must be a whole number, 1 or more, not {count!r}.")
    backend, configured = joblib.parallel.get_active_backend()
    if client := getattr(backend, "client", None):
        # A Dask worker's threads take turns, so the call that is running may use them all.
        share = min(client.nthreads().values(), default=1)
        return workers or -1, min(share, cores or share)
    processors = joblib.cpu_count()
    if workers is None:
        workers = joblib.effective_n_jobs(configured) if configured else processors // (cores or 1)
    workers = max(1, min(workers, n_items, processors))
    return workers, min(processors // workers, cores or processors)


def _call(task: Callable[..., Any], item: Any, options: dict[str, Any]) -> tuple[Any, list[Any]]:
    from threadpoolctl import threadpool_limits

    # One BLAS thread everywhere also keeps sums, and so draws, the same in and out of workers.
    with _ONE_AT_A_TIME, threadpool_limits(1), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", UserWarning)
        result = task(item, **options)
    return result, [(warning.category, str(warning.message)) for warning in heard]
