"""Keeping Python's garbage collector out of the start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing PyMC and rewriting graphs make many objects and little garbage.

    The collector would spend about a quarter of that time searching them.
    """
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
