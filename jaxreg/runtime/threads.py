"""Running jobs in parallel, with a progress bar and prompt cancellation by Ctrl-C.

XLA uses one core for small operations, but compiled calls from separate threads run at once.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import chain
from typing import Any, Self

from jaxreg.runtime import devices, operations
from jaxreg.runtime.operations import use_operation, use_thread_settings

_BAR_DELAY_SECONDS = 2.0  # before a bar appears by default
_local = threading.local()


class CancelledError(Exception):
    """The run that this worker belongs to was interrupted or has failed."""


class Progress:
    """The scope of one operation, with a bar on stderr. `show=None` shows it on long runs only."""

    def __init__(self, total: int, show: bool | None, unit: str = "fit") -> None:
        self._total, self._show, self._unit = total, show, unit
        self._completed: float = 0  # an integer, so that a count of iterations prints as one
        self._bar_time = time.monotonic() + _BAR_DELAY_SECONDS
        self._bar: Any = None
        self._lock, self._operation = threading.Lock(), use_operation()

    def __enter__(self) -> Self:
        self._operation.__enter__()
        if self._show:
            self._open_bar()
        return self

    def __exit__(self, *exception: object) -> None:
        self._operation.__exit__(None, None, None)
        with self._lock:
            self._show = False
            if self._bar is not None:
                self._bar.close()

    def advance(self, amount: float) -> None:
        with self._lock:
            if self._show is False:
                return
            self._completed += amount
            if self._bar is not None:
                self._bar.update(amount)
            elif self._completed < 0.8 * self._total and time.monotonic() > self._bar_time:
                self._open_bar()

    def _open_bar(self) -> None:
        from tqdm.auto import tqdm

        is_interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._bar = tqdm(
            total=self._total,
            initial=self._completed,
            unit=self._unit,
            unit_scale=math.isfinite(self._total),
            mininterval=0.2 if is_interactive else 10,
        )


def check_cancelled() -> None:
    """Raise `CancelledError` if this worker's run was interrupted or has failed."""
    if getattr(_local, "stop", None) and _local.stop.is_set():
        raise CancelledError


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], workers: int
) -> list[Result]:
    """Return `function(job)` for each job, in order. Threads take the accelerators round-robin.

    An error is raised once all threads have stopped, so that none writes a file or an array later.
    `KeyboardInterrupt` does not wait for them.
    """
    workers = min(workers, len(jobs))
    if workers <= 1:
        return [function(job) for job in jobs]
    results: list[Any] = [None] * len(jobs)
    queue, stop = iter(range(workers, len(jobs))), threading.Event()
    settings, operation_id = operations.get_thread_settings(), operations.get_operation_id()
    targets = devices.get_accelerators() or (settings.device,)  # of the calling thread alone

    def run_worker(worker: int) -> None:
        _local.stop = stop
        worker_settings = settings._replace(device=targets[worker % len(targets)])
        with use_thread_settings(worker_settings), use_operation(operation_id):
            for index in chain([worker], queue):
                check_cancelled()
                results[index] = function(jobs[index])

    pool = ThreadPoolExecutor(workers, "jaxreg")
    try:
        pending = {pool.submit(run_worker, worker) for worker in range(workers)}
        while pending:
            done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if pending:
                check_cancelled()  # of an enclosing run, which waits for this one
    except Exception:
        stop.set()
        pool.shutdown()
        raise
    finally:
        stop.set()
        pool.shutdown(wait=False)
    return results
