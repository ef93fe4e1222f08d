"""The solver loop of the NumPy tier, and its vectorization over a batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.host_array import HostArray, as_host_array
from jaxreg.arrays.mode import MODE
from jaxreg.arrays.types import PyTree
from jaxreg.backends.solve_task import Job, SolveTask
from jaxreg.runtime.hardware import HOST_CHUNK_SIZE, BatchLayout

_COMPACTION_RATIO = 0.8  # remove finished data sets once at most this fraction is running


def iterate_on_host(
    task: SolveTask, job: Job, state: PyTree, on_step: Callable[[PyTree], None] | None = None
) -> PyTree:
    """Step until no data set is running. Under `vmap`, finished ones are removed to save work."""
    while (running := as_host_array(task.is_running(state))).data.any():
        MODE.poll()
        if running.depth and (count := running.data.sum()) <= _COMPACTION_RATIO * running.data.size:
            indices = np.flatnonzero(running.data)
            # A single data set needs no batch axis, and is faster without one.
            select = partial(_select_datasets, indices if count > 1 else indices[0])
            finished = iterate_on_host(task, *jax.tree.map(select, (job, state)))
            merge = partial(_merge_datasets, indices, running.data.size)
            return jax.tree.map(merge, state, finished)
        state = xp.select_tree(running, task.run_step(job, state), state)
        if on_step:
            on_step(state)
    return state


def run_task(task: SolveTask, shared: PyTree, data: PyTree, inputs: PyTree) -> PyTree:
    """Return the task's result for one data set. `ChunkedMap` vectorizes it."""
    job = task.create_job(shared, data, inputs)
    return task.create_result(job, iterate_on_host(task, job, task.init_state(job)))


class ChunkedMap:
    """Applies `function(shared, data, inputs)` to a queue, one vectorized chunk at a time."""

    def __init__(self, function: Callable[..., PyTree], layout: BatchLayout) -> None:
        self._function, self._layout, self._progress = function, layout, 1.0

    def __call__(self, shared: Any, pool: Any, indices: HostArray, inputs: Any, size: Any) -> Any:
        count, results = int(size.data), []
        chunk_count = min(-(-count * self._layout.work_per_dataset // HOST_CHUNK_SIZE), count)
        # The slots give vmap the length of a chunk, even if `pool` and `inputs` hold no array.
        run_chunk = xp.vmap(lambda slot, *arguments: self._function(*arguments), (0, None, 0, 0))
        for slots in np.array_split(np.arange(count), chunk_count):
            self._progress = slots[0] / count or len(slots) / count
            MODE.poll()
            self._progress = (slots[-1] + 1) / count
            data = _take_batch_last(pool, indices.data[slots])
            results.append(run_chunk(slots, shared, data, _take_batch_last(inputs, slots)))
        return jax.tree.map(lambda *parts: xp.concatenate(parts), *results)

    def get_job_ratio(self) -> float:
        """Return the ratio of the whole job's work to the work that has been started."""
        return self._layout.job_chunk_count / self._progress


@cache
def raise_malloc_thresholds() -> None:
    """Keep glibc from unmapping a chunk's temporaries, whose page faults cost up to a quarter.

    Its thresholds rise to the largest block of up to 32 MB that has been freed; see mallopt(3).
    """
    np.empty(31 << 20, np.uint8)


def _take_batch_last(tree: PyTree, indices: np.ndarray) -> PyTree:
    """Select along the first axis, which is made the fastest in memory."""

    def take_leaf(leaf: HostArray) -> np.ndarray:
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(leaf.data[indices], 0, -1)), -1, 0)

    return jax.tree.map(take_leaf, tree)


def _select_datasets(indices: np.ndarray, leaf: Any) -> Any:
    if type(leaf) is not HostArray or not leaf.depth:
        return leaf
    return HostArray(leaf.data.take(indices, -1, mode="clip"), np.ndim(indices))


def _merge_datasets(indices: np.ndarray, count: int, old_leaf: Any, new_leaf: Any) -> HostArray:
    old, new = as_host_array(old_leaf), as_host_array(new_leaf)
    data = np.empty((*old.shape, count), np.result_type(old.dtype, new.dtype))
    data[...] = old.expand_data(1)
    data[..., indices] = new.expand_data(1)
    return HostArray(data, 1)
