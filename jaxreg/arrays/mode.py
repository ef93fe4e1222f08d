"""The thread-local state that selects the implementation behind `xp`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class UnsupportedOnHostError(Exception):
    """The NumPy tier cannot evaluate a function, so it has to be compiled."""


class Mode(threading.local):
    on_host = False  # operations run immediately in NumPy
    targets_numpy = False  # on the host, or tracing a function that NumPy will evaluate
    prefers_host = False  # in any tier, programs are compiled only if NumPy cannot run them
    depth = 0  # the number of enclosing `vmap` calls on the host
    tracing_seconds = 0.0  # this thread's CPU time spent on building traces for the host
    # The users' untraced functions that the current evaluation on the host has called.
    host_functions: Any = None
    # Called in every loop iteration on the host. It raises to cancel the evaluation.
    poll: Callable[[], None] = staticmethod(lambda: None)


MODE = Mode()


@contextmanager
def override_mode(**fields: Any) -> Iterator[None]:
    previous = {name: getattr(MODE, name) for name in fields}
    vars(MODE).update(fields)
    try:
        yield
    finally:
        vars(MODE).update(previous)
