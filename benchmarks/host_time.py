"""The host's time outside compiled programs, with the CPU standing in for an accelerator."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax
import numpy as np

from jaxreg.runtime import devices
from jaxreg.runtime.compiler import Executable
from jaxreg.runtime.tiers import use_tier


@contextmanager
def simulate_accelerator(memory_bytes: int) -> Iterator[None]:
    """Give the CPU an accelerator's large chunks, and one thread."""
    properties = {"is_accelerator": lambda _: True, "get_memory_limit": lambda: memory_bytes}
    with (
        mock.patch.multiple(devices, **properties, has_platform=lambda _: False),
        mock.patch.dict(os.environ, JAXREG_THREADS="1"),
    ):
        yield


def measure_host_seconds(run: Callable[[], Any], rounds: int = 3) -> float:
    """Return the median CPU time of this thread in a warm `run`, less that in compiled calls."""
    compiled_seconds, call = [], Executable.__call__

    def call_and_wait(*arguments: Any) -> Any:
        start = time.thread_time()
        outputs = jax.block_until_ready(call(*arguments))
        compiled_seconds.append(time.thread_time() - start)
        return outputs

    def measure_once() -> float:
        compiled_seconds.clear()
        start = time.thread_time()
        run()
        return time.thread_time() - start - sum(compiled_seconds)

    with use_tier("compiled"), simulate_accelerator(80 << 30):
        run()
        with mock.patch.object(Executable, "__call__", call_and_wait):
            return float(np.median([measure_once() for _ in range(rounds)]))
