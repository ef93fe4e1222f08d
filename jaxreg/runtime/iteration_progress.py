"""The progress bar of a single fit. It counts iterations, whose total is unknown."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxreg.errors import InputError
from jaxreg.runtime.threads import Progress


class _State(threading.local):
    progress: Progress | None = None
    has_reported = False


_STATE = _State()


@contextmanager
def track_iterations(show: bool | None) -> Iterator[None]:
    """Show the iterations that this thread reports; with `show=None`, only on long runs."""
    if show not in (None, True, False):
        raise InputError(f"progress must be True, False or None, not {show!r}.")
    unknown_total: Any = math.inf
    previous, _STATE.progress = _STATE.progress, Progress(unknown_total, show, " iterations")
    try:
        with _STATE.progress:
            _STATE.has_reported = False
            yield
            if show and not _STATE.has_reported:  # a direct solution, as of a smoother
                report_iterations()
    finally:
        _STATE.progress = previous


def report_iterations(count: int = 1) -> None:
    """Advance the bar of the enclosing `track_iterations`, if there is one."""
    if count and _STATE.progress is not None:
        _STATE.has_reported = True
        _STATE.progress.advance(count)
