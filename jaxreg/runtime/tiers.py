"""Tiered execution: a function runs in NumPy until compiling it pays.

The decision is made for each function and set of shapes, from the CPU time that it has taken in
NumPy and the time that the rest of the job would take at that rate.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxreg.arrays.host_array import HostArray, as_host_array
from jaxreg.arrays.mode import MODE, UnsupportedOnHostError, override_mode
from jaxreg.caching import disk
from jaxreg.errors import check_choice
from jaxreg.runtime import devices
from jaxreg.runtime.compiler import start_build
from jaxreg.runtime.operations import ThreadSettings, get_operation_id
from jaxreg.runtime.threads import CancelledError, check_cancelled
from jaxreg.tracing.foreign.host_function import ChangedFunctionError
from jaxreg.tracing.host_random import from_host_data, to_host_data

TIERS = ("auto", "numpy", "compiled")
# Seconds in NumPy from which to compile, in the first, second, and any later operation that uses a
# function. The first is about what compiling takes. Repetition suggests more to come, and a build
# in the background costs the caller only its tracing.
COMPILE_THRESHOLDS = (3.0, 1.0, 0.25)
_LOAD_THRESHOLDS = (0.15, 0.05, 0.02)  # likewise, to load a program from the disk cache
_WAIT_THRESHOLD = 0.75  # seconds per operation, from which a repetition waits for the build
# Array elements in one indivisible call, from which it is compiled at once.
_MAX_HOST_SIZE, _MAX_HOST_SIZE_WITH_ACCELERATOR = 1 << 24, 1 << 21
_MIN_TALL_ROWS = 1 << 17

_logger = logging.getLogger("jaxreg.tiers")
_HOST_LOCK = threading.RLock()
_tier_overrides: list[str] = []


class UseCompiledError(Exception):
    """The caller should run the compiled program. Functions are pure, so it can start over."""


def get_tier() -> str:
    tier = _tier_overrides[-1] if _tier_overrides else os.environ.get("JAXREG_TIER") or "auto"
    check_choice("JAXREG_TIER", tier, TIERS)
    return tier


@contextmanager
def use_tier(tier: str) -> Iterator[None]:
    """Override `JAXREG_TIER` in all threads."""
    _tier_overrides.append(tier)
    try:
        yield
    finally:
        _tier_overrides.pop()


class Program:
    """One function at one set of shapes, with its history in NumPy and its compiled form."""

    def __init__(self, key: Any, build: Callable[[], Any], settings: ThreadSettings) -> None:
        device = settings.device
        target = (device.client.platform_version, device.device_kind, device.id)
        self._entry = disk.Entry(("xla", key, target, device.client.device_count()))
        self._build, self._settings, self._lock = build, settings, threading.Lock()
        self._compiled: Any = None
        self._future: Future | None = None
        self._supports_host = True
        self._calls_python = False  # then XLA would only add the cost of its callbacks
        self._is_on_disk: bool | None = None
        self._host_seconds, self._operation_count, self._last_operation = 0.0, 0, object()

    def uses_host(self, get_size: Callable[[], int]) -> bool:
        """Return whether to try `run_on_host` on a call that touches `get_size()` elements."""
        tier = "numpy" if MODE.prefers_host else get_tier()
        if tier != "auto":
            return tier == "numpy" and self._supports_host
        if self._calls_python and self._supports_host:
            return True
        if self._compiled is not None or self._is_ready() or not self._supports_host:
            return False
        has_accelerator = devices.is_accelerator(self._settings.device)
        limit = _MAX_HOST_SIZE_WITH_ACCELERATOR if has_accelerator else _MAX_HOST_SIZE
        return get_size() < limit

    def run_on_host(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        get_job_ratio: Callable[[], float] = lambda: 1.0,
    ) -> Any:
        """Return `function(*arguments)` as NumPy arrays, or raise `UseCompiledError`.

        `get_job_ratio` returns the work of the whole job over the work started in this call.
        """
        is_automatic, start = get_tier() == "auto" and not self._calls_python, _read_clock()
        is_automatic &= not MODE.prefers_host
        host_functions: list[Any] = []

        def poll() -> None:
            check_cancelled()
            if is_automatic and not host_functions:
                self._consider_compiling((_read_clock() - start) * get_job_ratio())
                if self._is_ready():
                    raise UseCompiledError

        if is_automatic:
            self._count_operation()
        try:
            mode = override_mode(
                on_host=True, targets_numpy=True, depth=0, poll=poll, host_functions=host_functions
            )
            with _hold_host_lock(poll), mode, np.errstate(all="ignore"):
                outputs = function(*jax.tree.map(lambda x: HostArray(to_host_data(x)), arguments))
            outputs = jax.tree.map(_unwrap_output, outputs)
        except (UseCompiledError, CancelledError, ChangedFunctionError):
            raise
        except Exception as error:
            if not (isinstance(error, UnsupportedOnHostError) or is_recoverable(error)):
                raise
            _logger.debug("Compiling %r, because NumPy could not run it: %r", function, error)
            self._supports_host = False
            raise UseCompiledError from None
        seconds = _read_clock() - start
        self._calls_python |= bool(host_functions)
        if is_automatic and not host_functions:
            self._consider_compiling(seconds * get_job_ratio())
            self._host_seconds += seconds
        return outputs

    def get_compiled(self) -> Any:
        """Return the result of `build`, after waiting for it if necessary."""
        if self._compiled is None:
            future = self._start_build()
            while wait([future], 0.1).not_done:
                check_cancelled()
            if future.exception() is not None:
                self._future = None
            self._compiled = future.result()
        return self._compiled

    def _is_ready(self) -> bool:
        return bool(self._future and self._future.done() and not self._future.exception())

    def _count_operation(self) -> None:
        operation = get_operation_id()
        if operation is not self._last_operation:
            is_slow = self._host_seconds > _WAIT_THRESHOLD * self._operation_count > 0
            if is_slow and not (self._future and self._future.done() and self._future.exception()):
                raise UseCompiledError
            self._operation_count, self._last_operation = self._operation_count + 1, operation

    def _consider_compiling(self, job_seconds: float) -> None:
        seconds, stage = self._host_seconds + job_seconds, min(self._operation_count, 3) - 1
        if self._future is not None or seconds < _LOAD_THRESHOLDS[stage]:
            return
        if self._is_on_disk is None:
            self._is_on_disk = self._entry.exists()
        if self._is_on_disk or seconds >= COMPILE_THRESHOLDS[stage]:
            self._start_build()

    def _start_build(self) -> Future:
        with self._lock:
            if self._future is None:
                self._future = start_build(self._entry, self._build, self._settings)
            return self._future


def is_recoverable(error: Exception) -> bool:
    """Return whether to compile after an unexpected error in NumPy.

    A user's function may combine primitives in a way that a rule gets wrong. If the error is the
    user's, tracing raises it again.
    """
    return get_tier() == "auto"


@contextmanager
def _hold_host_lock(poll: Callable[[], None]) -> Iterator[None]:
    """Threads that run short NumPy operations at once spend their time on passing the GIL."""
    while not _HOST_LOCK.acquire(timeout=0.05):
        poll()
    try:
        yield
    finally:
        _HOST_LOCK.release()


def _read_clock() -> float:
    """Return this thread's CPU seconds, without tracing, which is paid only once."""
    return time.thread_time() - MODE.tracing_seconds


def _unwrap_output(leaf: Any) -> Any:
    """Copy, because the data may be a broadcast or a view of an input."""
    data = as_host_array(leaf).data
    is_tall = data.ndim == 2 and len(data) >= _MIN_TALL_ROWS  # transposing it would be slow
    return from_host_data(np.array(data, order="A" if is_tall else "C"))
