"""Many fits at once, on joblib."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from mcicjm.errors import DataError, ModelError
from mcicjm.log import logger
from mcicjm.model import JointModel
from mcicjm.runtime import TURN, one_blas_thread
from mcicjm.spec.base import users_classes
from mcicjm.spec.user_code import code_digest

_PACKAGE = str(Path(__file__).parents[1])
_CODE_IN_WORKERS: dict[str, str] = {}  # digests of users' classes, by name


def run_many[Item, Result](
    task: Callable[..., Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    counted: str | None = None,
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
    counted
        What to call the items in a line that is logged as each ends. By default nothing is logged.
    **fit_options
        For ``JointModel.fit``. ``cores`` caps each call's share.
    """
    items, results = list(items), {}
    for position, result in as_finished(task, items, workers=workers, **fit_options):
        results[position] = result
        if counted:
            logger.info("Fitted %d of %d %s.", len(results), len(items), counted)
    return [results[position] for position in range(len(results))]


def as_finished[Item, Result](
    task: Callable[..., Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    **fit_options: Any,
) -> Iterator[tuple[int, Result]]:
    """As ``run_many``, but yield each item's position and result as soon as there is one."""
    import joblib

    items, given = list(items), set()
    workers, share = _divide(len(items), workers, fit_options.get("cores"))
    options = {**fit_options, "cores": share, "progress": False}
    _retire_outdated_workers()
    parallel = joblib.Parallel(
        workers, return_as="generator_unordered", batch_size=1, max_nbytes=None
    )
    calls = (joblib.delayed(_call)(task, k, item, options) for k, item in enumerate(items))
    for position, result, heard in parallel(calls):
        yield position, result
        for category, message in heard:
            if message not in given:
                given.add(message)
                warnings.warn(message, category, skip_file_prefixes=(_PACKAGE,))


def check_fit_options(model: JointModel, fit_options: Mapping[str, Any]) -> None:
    """Refuse here what every worker's ``fit`` would refuse."""
    # A fit checks its options before it looks at the cohort.
    with contextlib.suppress(DataError):
        model.fit(None, **fit_options)  # type: ignore[arg-type]


def _retire_outdated_workers() -> None:
    """Workers outlive a call, and would keep a class's module as it was when they imported it."""
    from joblib.externals.loky import get_reusable_executor

    now = {kind.__name__: code_digest(kind) for kind in users_classes()}
    if any(now[name] != code for name, code in _CODE_IN_WORKERS.items()):
        get_reusable_executor(reuse=True).shutdown()
    _CODE_IN_WORKERS.update(now)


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


def _call(task: Callable[..., Any], position: int, item: Any, options: dict[str, Any]) -> Any:
    # The warning filters belong to the process, so it runs one task at a time.
    with TURN, one_blas_thread(), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", UserWarning)
        result = task(item, **options)
    return position, result, [(warning.category, str(warning.message)) for warning in heard]
