"""Running a task or a function on a batch: in NumPy (`host_loop`) or compiled (`tiles`).

`shared` is common to all data sets. `pool` has the data of each, and `indices` select from it.
`inputs` has one entry for each of `indices`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax

from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends import host_loop, tiles
from jaxreg.backends.chunks import concatenate_trees, index_tree, join_parts
from jaxreg.backends.solve_task import SolveTask
from jaxreg.runtime.hardware import BatchLayout, choose_steps_per_call, is_on_accelerator
from jaxreg.runtime.programs import get_program, to_host
from jaxreg.runtime.threads import check_cancelled, map_in_threads
from jaxreg.runtime.tiers import Program, UseCompiledError


def iterate_batch(
    task: SolveTask, layout: BatchLayout, shared: Any, pool: Any, indices: Array, inputs: Any
) -> PyTree:
    """Return the stacked results of `task`."""
    results = []
    host_loop.raise_malloc_thresholds()
    for queue in tiles.create_queues(layout, pool, indices, inputs):
        program = get_program(tiles.compile_task, (task, layout.width), (shared, queue))
        with suppress(UseCompiledError):
            run_task = partial(host_loop.run_task, task)
            results.append(_run_on_host(program, run_task, layout, shared, queue))
            continue
        step_budget = choose_steps_per_call(layout.width * layout.work_per_dataset)
        run = partial(program.get_compiled().run_queue, shared, step_budget=step_budget)
        results += map_in_threads(run, _split_queue(layout, queue), layout.chunk_workers)
    return join_parts(results)


def map_batch(
    function: Callable, layout: BatchLayout, shared: Any, pool: Any, indices: Array, inputs: Any
) -> list[tuple[PyTree, int]]:
    """Return `function(shared, data, inputs)` for each data set, as pairs of a stack and a count.

    A stack is padded to the layout's capacity, and may be on a device.
    """
    parts = []
    host_loop.raise_malloc_thresholds()
    for queue in tiles.create_queues(layout, pool, indices, inputs):
        check_cancelled()
        program = get_program(tiles.compile_map, (function, layout.width), (shared, queue))
        with suppress(UseCompiledError):
            results = _run_on_host(program, function, layout, shared, queue)
            parts.append((tiles.pad_to_capacity(results, layout.capacity), int(queue.size)))
            continue
        run = partial(_run_compiled, program.get_compiled(), shared)
        parts += map_in_threads(run, _split_queue(layout, queue), layout.chunk_workers)
    return parts


def map_and_stack(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return the results of `map_batch` as NumPy arrays, with one entry for each data set."""
    parts = map_batch(function, *arguments)
    return concatenate_trees([index_tree(to_host(stack), slice(count)) for stack, count in parts])


def _split_queue(layout: BatchLayout, queue: tiles.Queue) -> list[tiles.Queue]:
    """Return a queue for each of the chunk's workers, as far as each can fill a tile."""
    size = int(queue.size)
    if (part_count := min(layout.chunk_workers, -(-size // layout.width))) == 1:
        return [queue]
    indices, inputs = index_tree((queue.indices, queue.inputs), slice(size))
    return tiles.create_queues(layout, queue.pool, indices, inputs, -(-size // part_count))


def _run_compiled(executable: Callable, shared: PyTree, queue: tiles.Queue) -> tuple[PyTree, int]:
    return jax.block_until_ready(executable(shared, queue)), int(queue.size)


def _run_on_host(
    program: Program, function: Callable, layout: BatchLayout, shared: PyTree, queue: tiles.Queue
) -> PyTree:
    # On a CPU, NumPy can take any queue in pieces while its program compiles.
    work = layout.work_per_dataset * (queue.size if is_on_accelerator() else 1)
    if not program.uses_host(lambda: work):
        raise UseCompiledError
    chunked = host_loop.ChunkedMap(function, layout)
    return program.run_on_host(chunked, (shared, *queue), chunked.get_job_ratio)
