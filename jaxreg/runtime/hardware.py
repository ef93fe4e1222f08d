"""Decisions that depend on the hardware: sizes of tiles, chunks and blocks, threads, and devices.

A batch of data sets is split into chunks, each the work of one call. A tile is the part of a chunk
that iterates at once. A block is a range of the rows of one large data set.
"""

import ctypes
import math
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxreg.errors import InputError
from jaxreg.runtime import devices

_MAX_TEMPORARY_BYTES = 512 << 20  # of all workers together, on the CPU
# Array elements that NumPy processes at once: enough to outweigh Python's cost for each operation.
HOST_CHUNK_SIZE = 1 << 19
_THREADS_PER_DEVICE = 4  # preparing and collecting a chunk takes longer than running it
_MIN_ACCELERATOR_WORK = 1 << 22  # array elements


class BatchLayout(NamedTuple):
    """How a batch of data sets is divided among tiles, chunks and threads."""

    width: int  # data sets in a tile
    capacity: int  # the most data sets in a chunk
    workers: int  # threads that run separate chunks
    work_per_dataset: int  # about how many array elements one data set touches in an iteration
    job_chunk_count: float = 1  # about how many chunks the whole job has
    chunk_workers: int = 1  # threads that share the compiled calls of one chunk

    def merge_small_chunks(self, count: int) -> Self:
        """Make a small batch one chunk, because in NumPy every chunk has the same fixed cost."""
        max_count = min(self.capacity, HOST_CHUNK_SIZE // self.work_per_dataset)
        if is_on_accelerator() or count > max_count:
            return self
        return self._replace(workers=1, chunk_workers=self.workers)

    def split_into_chunks(self, count: int) -> list[range]:
        """Split `count` data sets into equal chunks, if possible a multiple of `workers`."""
        if is_on_accelerator() and count >= 2 * self.workers * self.capacity:  # so none is padded
            return [
                range(count)[first : first + self.capacity]
                for first in range(0, count, self.capacity)
            ]
        chunk_count = _round_up_to_multiple(-(-count // self.capacity), self.workers)
        chunk_count = min(chunk_count, -(-count // self.width))
        edges = [count * i // chunk_count for i in range(chunk_count + 1)]
        return [range(edges[i], edges[i + 1]) for i in range(chunk_count)]

    def shrink_tiles(self, work_per_dataset: int) -> Self:
        """Return the layout for a costlier stage that few data sets reach, such as a fallback."""
        size, max_width = (_get_tile_size() // 4, 1024) if is_on_accelerator() else (1 << 15, 16)
        width = min(floor_power_of_two(size // work_per_dataset), self.width, max_width)
        capacity = min(self.capacity, 32 * width)
        return self._replace(width=width, capacity=capacity, work_per_dataset=work_per_dataset)


def plan_layout(count: int, work_per_dataset: int, matrix_products: bool = False) -> BatchLayout:
    """Return a layout for `count` data sets, whose tiles fit the CPU's cache or fill a GPU.

    With `matrix_products`, a whole tile is multiplied by a shared matrix, which needs wider tiles.
    """

    def choose_width(tile_size: int, max_width: int, extra_lanes: int = 0) -> int:
        width = min(floor_power_of_two(tile_size // work_per_dataset), max_width)
        return _read_count_variable("JAXREG_TILE") or width + extra_lanes * (width >= 32)

    if is_on_accelerator():
        padded_count = max(_round_up_to_power(count, 4), 256)
        width = choose_width(_get_tile_size(), min(1 << 16, padded_count))
        capacity = max(min(2 * width, padded_count), width)
    else:
        max_width = 64 if work_per_dataset <= 4096 else 1  # a large data set fills the vector units
        tile_size = max(1 << 14, 8 * work_per_dataset)  # kernels vectorize from eight lanes
        # At a power of two, a kernel's many arrays would compete for the same cache sets.
        width = (
            choose_width(1 << 18, 32) if matrix_products else choose_width(tile_size, max_width, 8)
        )
        capacity = max(min(floor_power_of_two((1 << 21) // work_per_dataset), 8192), width)
    worker_count = get_worker_count(8 * work_per_dataset * (capacity + 8 * width))
    return BatchLayout(width, capacity, worker_count, work_per_dataset, max(count / capacity, 1))


def get_worker_count(bytes_per_worker: int = 1) -> int:
    """Return the number of threads to use. On the CPU their temporaries limit it too."""
    if count := _read_count_variable("JAXREG_THREADS"):
        return count
    if accelerators := devices.get_accelerators():
        return _THREADS_PER_DEVICE * len(accelerators)
    return max(min(count_host_threads(), _MAX_TEMPORARY_BYTES // bytes_per_worker), 1)


def count_host_threads() -> int:
    """Return the number of threads for work that stays on the CPU."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _read_count_variable("JAXREG_THREADS") or cores or 1


def round_up_rows(row_count: int) -> int:
    """Return a single fit's padded row count: 64, 256, 1024, 2048, 4096, ..., so that a new count
    seldom compiles. Beyond 32,768, where padding costs more, there are four sizes per doubling."""
    if row_count > 1 << 15:
        return round_up_groups(row_count)
    return max(_round_up_to_power(row_count, 4 if row_count <= 1024 else 2), 64)


def round_up_batch_rows(row_count: int) -> int:
    """Return the padded row count of a data set in a batch, with eight sizes per doubling."""
    return _round_up_to_multiple(row_count, floor_power_of_two(row_count // 8))


def round_up_groups(count: int | np.integer) -> int:
    """Return a padded count of at least 4, with four sizes per doubling."""
    return _round_up_to_multiple(max(int(count), 1), max(floor_power_of_two(int(count) // 4), 4))


def choose_block_rows(param_count: int, row_count: int = 0) -> int:
    """Return the rows in a block. Given the total `row_count`, an accelerator takes more."""
    rows = min(max(floor_power_of_two((1 << 19) // param_count), 2048), 1 << 16)
    if not (row_count and is_on_accelerator()):
        return rows
    # Eight blocks or more, to share among devices. The device count must not change the sums.
    return max(rows, floor_power_of_two(min(_get_tile_size() // 4 // param_count, row_count // 8)))


def choose_strip_rows(param_count: int) -> int | None:
    """Return how many rows of a block fit the CPU's cache together with their temporaries."""
    return None if is_on_accelerator() else floor_power_of_two(8192 // max(param_count, 4))


def choose_steps_per_call(work_per_step: int) -> int:
    """Return a limit at which a call ends within about a second, so that Ctrl-C takes effect."""
    return max((1 << (32 if is_on_accelerator() else 27)) // max(work_per_step, 1), 1)


def check_output_fits(value_count: int, subject: str, remedy: str = "") -> None:
    """Raise `InputError` if `value_count` floats would take more than half of physical memory."""
    memory = get_physical_memory()
    if 16 * value_count > memory:
        raise InputError(
            f"The results of {subject} need {8 * value_count / 1e9:,.1f} GB, over half of the "
            f"{memory / 1e9:,.1f} GB of memory. Ask for fewer{remedy and ', or ' + remedy}."
        )


@cache
def get_physical_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # Windows has no `sysconf`
        return float("inf")


def floor_power_of_two(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an uninitialized float64 array that XLA can read on the CPU without copying it."""
    size = math.prod(shape)
    buffer = np.empty(size + 8)
    offset = -buffer.ctypes.data % 64 // 8
    return buffer[offset : offset + size].reshape(shape)


def align_array(values: np.ndarray) -> np.ndarray:
    """Return `values` aligned for XLA. NumPy copies an array several times faster than JAX."""
    if values.flags.c_contiguous and not values.ctypes.data % 64:
        return values
    copy = allocate_aligned(values.shape)
    copy[...] = values
    return copy


def trim_heap() -> None:
    """Return freed pages to the system. glibc keeps them, but maps each large array anew."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def is_on_accelerator() -> bool:
    return bool(devices.get_accelerators())


def select_device(work: int) -> AbstractContextManager:
    """Return a context that keeps a job of few array elements on the CPU, where it ends sooner."""
    if work < _MIN_ACCELERATOR_WORK and is_on_accelerator() and devices.has_platform("cpu"):
        return jax.default_device("cpu")
    return nullcontext()


def _get_tile_size() -> int:
    """Return the array elements in an accelerator's tile. With its temporaries and its chunk, a
    tile takes about 16 times as many, and a device's threads leave half the memory to the user."""
    size = devices.get_memory_limit() // (2 * _THREADS_PER_DEVICE * 16 * 8)
    return min(floor_power_of_two(size), 1 << 26)


def _round_up_to_multiple(number: int, step: int) -> int:
    return -(-number // step) * step


def _round_up_to_power(number: int, base: int) -> int:
    power = 1
    while power < number:
        power *= base
    return power


def _read_count_variable(name: str) -> int | None:
    text = os.environ.get(name)
    if text and not (text.isdigit() and int(text) > 0):
        raise InputError(f"{name} must be a positive whole number, not {text!r}.")
    return int(text) if text else None
