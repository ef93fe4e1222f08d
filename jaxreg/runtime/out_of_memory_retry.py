"""Retrying in smaller chunks when a device runs out of memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxreg.runtime import devices
from jaxreg.runtime.hardware import BatchLayout

SHRINK_FACTOR = 4  # large, because each new size costs a compilation
_local = threading.local()


def run_with_memory_retry[Result](
    run: Callable[[range, BatchLayout], Result], chunk: range, layout: BatchLayout
) -> list[Result]:
    """Return `run(part, layout)` for consecutive parts of `chunk`, within `layout.capacity`.

    The layout shrinks each time that `run` runs out of memory.
    """
    reduced_layouts, planned, results = getattr(_local, "reduced_layouts", {}), layout, []
    layout = reduced_layouts.get(planned, planned)
    while chunk:
        try:
            results.append(run(chunk[: layout.capacity], layout))
            chunk = chunk[layout.capacity :]
        except (RuntimeError, ValueError) as error:
            raise_unless_retryable(error, layout.capacity > 1, "a single data set")
            width, capacity = (max(size // SHRINK_FACTOR, 1) for size in layout[:2])
            layout = reduced_layouts[planned] = layout._replace(width=width, capacity=capacity)
    return results


@contextmanager
def cache_reduced_layouts() -> Iterator[None]:
    """Within this context, the thread does not retry a layout that has run out of memory.

    A later operation does, because the memory may have been in use for something else.
    """
    outer = getattr(_local, "reduced_layouts", None)
    _local.reduced_layouts = {} if outer is None else outer
    try:
        yield
    finally:
        if outer is None:
            del _local.reduced_layouts


def raise_unless_retryable(error: Exception, can_shrink: bool, smallest_unit: str) -> None:
    """Return only if `error` reports a lack of memory and `can_shrink` is true."""
    if not any(text in str(error) for text in ("RESOURCE_EXHAUSTED", "Out of memory")):
        raise error
    if not can_shrink:
        device = devices.get_default_device()
        advice = ", or run under jax.default_device('cpu')" * devices.is_accelerator(device)
        raise MemoryError(
            f"The device {device} has too little memory even for {smallest_unit} at a time. Free "
            f"some of it{advice}."
        ) from error
