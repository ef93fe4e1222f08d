"""The compiled loops over a batch.

A vmapped loop runs until its slowest data set ends, and a whole batch does not fit the cache. So a
tile of a few lanes iterates, and lanes that have finished are refilled from a queue, all inside
one program. The number of data sets is an argument, so changing it compiles nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.chunks import index_tree, split_range
from jaxreg.backends.solve_task import Job, SolveTask
from jaxreg.runtime.compiler import Executable, compile_function
from jaxreg.runtime.devices import reserve_accelerator
from jaxreg.runtime.hardware import BatchLayout, is_on_accelerator
from jaxreg.runtime.lanes import compile_lanes, map_lanes
from jaxreg.runtime.packing import TreePacker
from jaxreg.runtime.threads import check_cancelled
from jaxreg.tracing.lanes.axes import LANE_AXIS

_REFILL_COST = 0.7  # in iterations of the tile; finished lanes wait until they have wasted as much


class Queue(NamedTuple):
    """The data sets of one call, padded to the layout's capacity."""

    pool: PyTree  # the data of all data sets of the chunk
    indices: Array  # into the pool, one for each slot
    inputs: PyTree  # one entry for each slot
    size: Any  # the number of slots in use; a scalar array

    def get_entry(self, slot: Array | int) -> tuple[PyTree, PyTree]:
        """Return the data and the inputs in `slot`."""
        slot = jnp.minimum(slot, self.size - 1)
        return _gather_rows(self.pool, self.indices[slot]), _gather_rows(self.inputs, slot)


class _Lanes(NamedTuple):
    slots: Array  # of the queue; a slot beyond its size marks an empty lane
    is_new: Array  # the lane's state has yet to be initialized
    states: PyTree
    next_slot: Array
    results: Array  # packed, one row for each slot


def create_queues(
    layout: BatchLayout, pool: PyTree, indices: np.ndarray, inputs: PyTree, size: int = 0
) -> list[Queue]:
    """Return queues of at most `size` data sets, by default the layout's capacity."""
    queues = []
    for chunk in split_range(len(indices), size or layout.capacity):
        entries = pad_to_capacity(index_tree((indices, inputs), chunk), layout.capacity)
        queues.append(Queue(pool, entries[0], entries[1], np.int64(chunk.stop - chunk.start)))
    return queues


def pad_to_capacity(tree: PyTree, capacity: int) -> PyTree:
    """Return `tree` with the first axis of each leaf padded with zeros."""

    def pad_leaf(values: np.ndarray) -> np.ndarray:
        if len(values) == capacity:
            return values
        padded = np.zeros((capacity, *values.shape[1:]), values.dtype)
        padded[: len(values)] = values
        return padded

    return jax.tree.map(pad_leaf, tree)


@dataclass(frozen=True)
class TileProgram:
    advance_queue: Executable
    create_lanes: Callable[[], _Lanes]
    packing: TreePacker
    unpack_on_device: Executable | None = None

    @cached_property
    def _initial_lanes(self) -> _Lanes:
        """Cached, because transferring their many leaves for each chunk would hold the GIL."""
        return jax.device_put(self.create_lanes())

    def run_queue(self, shared: PyTree, queue: Queue, step_budget: int) -> PyTree:
        """Return the queue's results. One call of the program takes at most `step_budget` steps."""
        # Wide lanes, cached beside every program, would eventually fill an accelerator's memory.
        lanes, has_work = self.create_lanes() if is_on_accelerator() else self._initial_lanes, True
        while has_work:
            check_cancelled()
            with reserve_accelerator(queue.pool):
                lanes, has_work = self.advance_queue(shared, queue, lanes, np.int64(step_budget))
                has_work = bool(has_work)
        if self.unpack_on_device is not None:
            leaves = jax.device_get(self.unpack_on_device(lanes.results))
            return jax.tree.map(lambda leaf: _make_writable(leaf)[: queue.size], leaves)
        return self.packing.unpack(np.array(np.asarray(lanes.results)[: queue.size]))


def compile_task(task: SolveTask, width: int, shared: PyTree, queue: Queue) -> TileProgram:
    """Compile the loop of `task` for a tile of `width` lanes."""

    def run_without_steps(shared: PyTree, queue: Queue) -> tuple[PyTree, PyTree]:
        job = task.create_job(shared, *queue.get_entry(0))
        state = task.init_state(job)
        return state, task.create_result(job, state)

    state, result = jax.eval_shape(run_without_steps, shared, queue)
    packing = TreePacker(result)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
    create = partial(_create_lanes, shapes, width, (len(queue.indices), packing.size))
    advance = compile_lanes(partial(_run_tile, task), shared, queue, create(), np.int64(0))
    if is_on_accelerator():  # wide lanes would take long to transfer
        # So would the host's strided reads and casts of a large chunk's packed rows.
        packed = jax.ShapeDtypeStruct((len(queue.indices), packing.size), float)
        unpack = compile_function(packing.unpack, packed)
        return TileProgram(advance, compile_function(partial(create, jnp)), packing, unpack)
    return TileProgram(advance, create, packing)


def compile_map(function: Callable, width: int, shared: PyTree, queue: Queue) -> Executable:
    """Compile `function(shared, data, inputs)` for a queue, `width` data sets at a time."""
    return compile_lanes(partial(_map_queue, function, width), shared, queue)


def _make_writable(values: np.ndarray) -> np.ndarray:
    """JAX marks a transferred array read-only for the sake of its cache, which is discarded."""
    if not values.flags.owndata:  # a view of a device's buffer
        return values.copy()
    values.flags.writeable = True
    return values


def _create_lanes(state: PyTree, width: int, results_shape: tuple, xp: Any = np) -> _Lanes:
    states = jax.tree.map(lambda leaf: xp.zeros((width, *leaf.shape), leaf.dtype), state)
    results = xp.zeros(results_shape)
    return _Lanes(xp.arange(width), xp.ones(width, bool), states, xp.int64(width), results)


def _run_tile(task: SolveTask, shared: PyTree, queue: Queue, lanes: _Lanes, budget: Array) -> tuple:
    """Run at most `budget` iterations of the tile. Return the lanes, and whether work remains."""
    width = len(lanes.slots)

    def count_lanes(is_counted: Array) -> Array:
        return jax.lax.psum(is_counted.astype(int), LANE_AXIS)

    def run_steps(
        job: Job, state: PyTree, is_occupied: Array, can_refill: Array, budget: Array
    ) -> tuple:
        """Step until a refill is worth its cost."""

        def should_continue(carry: tuple) -> Array:
            _, busy_count, (wasted_steps, budget) = carry
            is_efficient = ~can_refill | (wasted_steps + width - busy_count < _REFILL_COST * width)
            return (busy_count > 0) & (budget > 0) & is_efficient

        def run_step(carry: tuple) -> tuple:
            state, busy_count, counters = carry
            state = xp.select_tree(task.is_running(state), task.run_step(job, state), state)
            counters += jnp.stack([width - busy_count, -1])  # one array, so that one kernel adds
            return state, count_lanes(is_occupied & task.is_running(state)), counters

        carry = (state, count_lanes(is_occupied & task.is_running(state)), jnp.stack([0, budget]))
        state, _, (_, budget) = jax.lax.while_loop(should_continue, run_step, carry)
        return state, budget

    def run_and_refill(index: Array, carry: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
        """The carry has the fields of the lane at `index`."""
        (slot, is_new, state, next_slot, results), budget = carry
        job = task.create_job(shared, *queue.get_entry(slot))
        state, is_occupied = xp.select_tree(is_new, task.init_state(job), state), slot < queue.size
        state, budget = run_steps(job, state, is_occupied, next_slot < queue.size, budget)
        is_done = is_occupied & ~task.is_running(state)
        target = jnp.where(is_done, slot, len(results))
        result = TreePacker.pack(task.create_result(job, state))
        done_mask, targets, rows = jax.lax.all_gather((is_done, target, result), LANE_AXIS)
        done_counts = jnp.cumsum(done_mask)
        slot = jnp.where(is_done, next_slot + _gather_rows(done_counts, index) - 1, slot)
        results = results.at[targets].set(rows, mode="drop")
        return _Lanes(slot, is_done, state, next_slot + done_counts[-1], results), budget

    def run_lane(own: tuple, common: tuple) -> tuple:
        def should_continue(carry: tuple[_Lanes, Array]) -> Array:
            return (count_lanes(carry[0].slots < queue.size) > 0) & (carry[1] > 0)

        body, initial = partial(run_and_refill, own[0]), (_Lanes(*own[1:], *common), budget)
        lane = jax.lax.while_loop(should_continue, body, initial)[0]
        return lane[:3], lane[3:]

    own, common = map_lanes(run_lane, width, (jnp.arange(width), *lanes[:3]), lanes[3:])
    return _Lanes(*own, *common), jnp.any(own[0] < queue.size)


def _map_queue(function: Callable, width: int, shared: PyTree, queue: Queue) -> PyTree:
    capacity = len(queue.indices)

    @jax.jit  # so that it is traced once, not again for its shapes
    def map_tile(slots: Array) -> PyTree:
        def run_lane(slot: Array, _: None) -> tuple[PyTree, None]:
            return function(shared, *queue.get_entry(slot)), None

        return map_lanes(run_lane, width, slots, None)[0]

    def store_tile(index: Array, stack: PyTree) -> PyTree:
        first = jnp.minimum(index * width, capacity - width)
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(write, stack, map_tile(first + jnp.arange(width)))

    shapes = map_tile.eval_shape(jnp.arange(width))
    stack = jax.tree.map(lambda leaf: jnp.zeros((capacity, *leaf.shape[1:]), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, -(-queue.size // width), store_tile, stack)


def _gather_rows(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.at[index].get(mode="promise_in_bounds"), tree)
