"""`vmap_lanes`, the entry point of this package."""

import math
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxreg.arrays.types import Array, PyTree
from jaxreg.tracing.jaxprs import Equation, Jaxpr, list_equations
from jaxreg.tracing.lanes.axes import ALONG_AXES, ELEMENTWISE, LANE_AXIS, get_lane_axis
from jaxreg.tracing.lanes.builder import GraphBuilder
from jaxreg.tracing.lanes.execution import MIN_VECTOR_WIDTH, GraphExecutor
from jaxreg.tracing.lanes.graph import Graph, TooManyOperationsError
from jaxreg.tracing.lanes.kernels import supports_kernels

# The first pass compiles a loop on few bytes with an emitter that does not vectorize kernels. The
# second wakes a pool of threads, although every core already has a tile.
CPU_COMPILER_OPTIONS = {
    "xla_disable_hlo_passes": "small-while-loop-hoisting,cpu-parallel-task-assigner"
}
_UNEXPORTED = {"all_gather", "psum", "platform_index", "random_wrap", "random_unwrap", "tile"}
_MAX_ELEMENTS = 256  # of an array that is split into scalars
# Beyond these, compiling the scalars takes longer than they save. A GPU saves more.
_MAX_CPU_OPERATIONS, _MAX_GPU_OPERATIONS = 4000, 16_000


def vmap_lanes(
    function: Callable[..., Any], width: int, batched: PyTree, shared: PyTree, is_cpu: bool = True
) -> PyTree:
    """Apply `function(batched, shared)` to `width` lanes, the first axis of each batched leaf.

    `function` returns a pair of pytrees: one for each lane, which is stacked on the first axis,
    and one that is the same in all lanes. The result is valid only on the CPU if `is_cpu`.
    """
    lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batched)
    trace_lane = jax.make_jaxpr(function, axis_env=[(LANE_AXIS, width)], return_shape=True)
    closed, shapes = trace_lane(lane, shared)
    batched, shared = jax.tree.leaves(batched), jax.tree.leaves(shared)
    stacked_count = len(jax.tree.leaves(shapes[0]))
    if all(map(_belongs_to_jax, list_equations(closed.jaxpr))):
        results = _run_as_graph(closed, width, batched, shared, stacked_count, is_cpu)
    else:
        # Other libraries' primitives, such as diffrax's, depend on what `vmap` leaves unbatched.
        in_axes = [0] * len(batched) + [None] * len(shared)
        out_axes = [0] * stacked_count + [None] * (len(closed.out_avals) - stacked_count)
        mapped = jax.vmap(core.jaxpr_as_fun(closed), in_axes, out_axes, axis_name=LANE_AXIS)
        results = mapped(*batched, *shared)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run_as_graph(
    closed: Jaxpr, width: int, batched: list, shared: list, stacked_count: int, is_cpu: bool
) -> list[Array]:
    arrays = [jnp.moveaxis(x, 0, get_lane_axis(x.shape[1:])) for x in batched] + shared
    flags = [True] * len(batched) + [False] * len(shared)
    sizes = [_MAX_ELEMENTS, 1] if width >= MIN_VECTOR_WIDTH else [1]
    max_operations = _MAX_CPU_OPERATIONS if is_cpu else _MAX_GPU_OPERATIONS
    for max_elements in sizes if not is_cpu or supports_kernels() else [0]:
        builder = GraphBuilder(
            Graph(max_operations if max_elements > 1 else math.inf), max_elements, is_cpu
        )
        inputs = list(map(builder.add_input, arrays, closed.in_avals, flags))
        with suppress(TooManyOperationsError):
            targets = list(map(builder.join, builder.run(closed, inputs)))
            break
    executor = GraphExecutor(width, is_cpu)
    outputs = executor.evaluate(targets, ChainMap(builder.inputs))
    stacked = [
        jnp.moveaxis(executor.broadcast(value, node.shape), get_lane_axis(node.shape), 0)
        for value, node in zip(outputs[:stacked_count], targets, strict=False)
    ]
    return stacked + [value.array for value in outputs[stacked_count:]]


def _belongs_to_jax(equation: Equation) -> bool:
    if equation.primitive.name == "call_hi_primitive":  # such as `searchsorted`
        return type(equation.params["_prim"]).__module__.startswith("jax.")
    return _is_builtin(equation.primitive)


@cache
def _is_builtin(primitive: core.Primitive) -> bool:
    exports = (item for m in (lax, lax.linalg, core.primitives) for item in vars(m).values())
    is_listed = primitive.name in ELEMENTWISE | ALONG_AXES | _UNEXPORTED
    return is_listed or any(primitive is item for item in exports)
