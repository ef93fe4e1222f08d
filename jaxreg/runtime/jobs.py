"""Running a stream of jobs on this process's threads, or on a user's executor."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from jax._src import xla_bridge

from jaxreg.caching.memory import Cache
from jaxreg.errors import InputError
from jaxreg.runtime import operations, payloads
from jaxreg.runtime.operations import ThreadSettings, use_operation, use_thread_settings
from jaxreg.runtime.out_of_memory_retry import cache_reduced_layouts
from jaxreg.runtime.payloads import Payload, StaleModuleError
from jaxreg.runtime.threads import check_cancelled, map_in_threads
from jaxreg.tracing.config import RandomConfig, get_random_config, use_config

_MAX_PENDING, _MAX_PENDING_BYTES = 1024, 256 << 20
_UNPACKED_FUNCTIONS: Cache[Any] = Cache(16)
_SPAWN_ADVICE = "Create the executor with mp_context=multiprocessing.get_context('spawn')."
_is_forked_with_jax = False


class Job(NamedTuple):
    """`on_result(function(argument))`. Only `function` runs on an executor; it may run twice."""

    function: Callable[[Any], Any]
    argument: Any
    on_result: Callable[[Any], None]


def run_jobs(jobs: Iterable[Job], workers: int, executor: Executor | None = None) -> None:
    """Run `jobs` on `executor`, or else on `workers` threads. The iterable is consumed lazily."""
    jobs = iter(jobs)
    if executor is not None:
        _Dispatcher(check_executor(executor)).run(jobs)
        return
    first_jobs, lock = deque(islice(jobs, workers)), threading.Lock()

    def get_next_job() -> Job | None:
        with lock:
            return next(jobs, None)

    def run_worker(_: int) -> None:
        job: Job | None = first_jobs.popleft()
        with cache_reduced_layouts():
            while job is not None:
                job.on_result(job.function(job.argument))
                check_cancelled()
                job = get_next_job()

    map_in_threads(run_worker, range(len(first_jobs)), len(first_jobs))


def check_executor(executor: Any) -> Any:
    """Return `executor`, or raise `InputError` unless it is None or safe to use with JAX."""
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. With "
            "Dask, pass client.get_executor()."
        )
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise InputError(f"This executor forks its workers, which deadlocks JAX. {_SPAWN_ADVICE}")
    if context is not None and context.get_start_method() == "forkserver":
        # The server imports the main script, which may start JAX's threads, and then forks.
        import multiprocessing

        vars(executor)["_mp_context"] = multiprocessing.get_context("spawn")
    return executor


class _Submission(NamedTuple):
    job: Job
    byte_count: int
    is_by_value: bool


class _Dispatcher:
    """Keeps a bounded number of jobs on an executor."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._config = executor, get_random_config()
        self._pending: dict[Future, _Submission] = {}
        self._is_by_value = False
        self._packed: tuple[Any, Payload] | None = None  # the latest function, and its payload

    def run(self, jobs: Iterator[Job]) -> None:
        try:
            for job in jobs:
                self._submit_job(job)
                while self._is_full():
                    self._collect_results()
            while self._pending:
                self._collect_results()
        finally:
            for future in self._pending:
                future.cancel()

    def _is_full(self) -> bool:
        pending = self._pending.values()
        is_large = sum(submission.byte_count for submission in pending) > _MAX_PENDING_BYTES
        return len(pending) >= _MAX_PENDING or (len(pending) > 1 and is_large)

    def _submit_job(self, job: Job) -> None:
        if isinstance(self._executor, ThreadPoolExecutor):
            arguments = (job, operations.get_thread_settings(), operations.get_operation_id())
            future, byte_count = self._executor.submit(_execute_on_thread, *arguments), 1 << 22
        else:
            if self._packed is None or self._packed[0] is not job.function:
                self._packed = job.function, payloads.pack_function(job.function, self._is_by_value)
            payload, argument = self._packed[1], payloads.pack_value(job.argument)
            future = self._executor.submit(_execute_remotely, payload, argument, self._config)
            byte_count = max(len(payload.content) + len(argument), 1 << 18)  # results count too
        self._pending[future] = _Submission(job, byte_count, self._is_by_value)

    def _collect_results(self) -> None:
        for future in wait(self._pending, 0.2, FIRST_COMPLETED).done:
            submission = self._pending.pop(future)
            try:
                submission.job.on_result(future.result())
            except StaleModuleError as error:
                if submission.is_by_value:
                    raise InputError(
                        f"The workers' copy of a module ({error}) is missing or has other values "
                        "than this process's. Import it at the top of your file and not inside a "
                        "function, or pass the values as arguments."
                    ) from None
                if not self._is_by_value:
                    self._is_by_value, self._packed = True, None
                self._submit_job(submission.job)


def _execute_on_thread(job: Job, settings: ThreadSettings, operation_id: object) -> Any:
    with use_thread_settings(settings), use_operation(operation_id):
        return job.function(job.argument)


def _execute_remotely(payload: Payload, argument: bytes, random_config: RandomConfig) -> Any:
    """Run a job in a worker process. Unpacking a function traces it, so the result is cached."""
    if _is_forked_with_jax:
        raise InputError(f"A worker was forked after JAX had started. {_SPAWN_ADVICE}")
    with use_config(random_config), use_operation():
        function = _UNPACKED_FUNCTIONS.get(payload, partial(payloads.unpack_function, payload))
        return function(pickle.loads(argument))


def _record_fork() -> None:
    global _is_forked_with_jax
    _is_forked_with_jax = bool(xla_bridge._backends)  # its accessor takes a lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
