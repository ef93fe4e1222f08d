"""Evaluates a `Graph` on all lanes of a tile."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays.types import Array
from jaxreg.tracing.jaxprs import Equation
from jaxreg.tracing.lanes import kernels
from jaxreg.tracing.lanes.axes import LaneRules, Value, get_lane_axis
from jaxreg.tracing.lanes.elementwise import LIBRARY_CALLS, apply_primitive
from jaxreg.tracing.lanes.graph import Kind, LoopBody, Node, collect_nodes
from jaxreg.tracing.lanes.kernels import as_single_kernel
from jaxreg.tracing.lanes.loops import is_small_body
from jaxreg.tracing.lanes.schedule import Kernel, schedule_nodes
from jaxreg.tracing.lanes.symbols import get_element_shape, to_slices

MIN_VECTOR_WIDTH = 8  # lanes; a narrower tile is vectorized along its rows
_MAX_SEPARATE_CARRIES = 48
_MAX_TRANSPOSED_ROWS = 512  # longer rows fill the vector units themselves

type Values = ChainMap[Any, Any]  # by node, and its other forms by (node, row axis or None)


class GraphExecutor:
    def __init__(self, width: int, is_cpu: bool) -> None:
        self._width, self._is_cpu, self._rules = width, is_cpu, LaneRules(width)
        # A CPU adds vectors of lanes. A GPU fuses more into sums along the last axis.
        self._sum_axis = 0 if is_cpu else 1

    def evaluate(self, targets: Sequence[Node], values: Values, depth: int = 0) -> list[Value]:
        """Return `targets`, given the `values` of the arguments and of all outer nodes."""
        max_inputs = kernels.MAX_INPUTS if self._is_cpu else math.inf
        for step in schedule_nodes(collect_nodes(targets, depth)[0], targets, max_inputs):
            if isinstance(step, Kernel):
                values.update(zip(step.outputs, self._run_kernel(step, values), strict=True))
            elif step.kind is not Kind.ARGUMENT:
                values[step] = self._run_node(step, values)
        return [Value(values[node], node.is_batched) for node in targets]

    def broadcast(self, value: Value, shape: tuple[int, ...]) -> Array:
        """Return `value` with a lane axis."""
        return self._rules.broadcast(value, shape)

    def _run_node(self, node: Node, values: Values) -> Any:
        operands = [Value(values[operand], operand.is_batched) for operand in node.operands]
        match node.kind:
            case Kind.CONSTANT:
                return node.attribute
            case Kind.OPERATION:  # the same in all lanes
                inputs = (jnp.broadcast_to(value.array, node.shape) for value in operands)
                return apply_primitive(*node.attribute, *inputs)
            case Kind.SUM:
                return jnp.sum(operands[0].array)
            case Kind.ELEMENT:
                return self._select_element(node, values)
            case Kind.STACK:
                return self._stack_elements(node, operands)
            case Kind.EQUATION:
                return self._run_equation(node.attribute, operands[: len(node.attribute.invars)])
            case Kind.LOOP:
                return self._run_loop(node, operands, values)
        return operands[0].array[node.attribute]

    def _run_equation(self, equation: Equation, operands: list[Value]) -> list[Array]:
        name, flags = equation.primitive.name, [value.is_batched for value in operands]

        def bind_arrays(arrays: list[Array]) -> list[Array]:
            results = self._rules.bind(equation, list(map(Value, arrays, flags)))
            return [result.array for result in results]

        arrays = [value.array for value in operands]
        if self._is_cpu and name == "scan" and is_small_body(equation.params["jaxpr"]):
            return as_single_kernel(bind_arrays)(arrays)
        # XLA would fuse a library call, such as `sin`, into a kernel and make it scalar.
        is_call = self._is_cpu and name in LIBRARY_CALLS and any(flags)
        return lax.optimization_barrier(bind_arrays(arrays)) if is_call else bind_arrays(arrays)

    def _select_element(self, node: Node, values: Values) -> Array:
        index, source = list(to_slices(node.attribute)), node.operands[0]
        if node.is_batched:
            index.insert(get_lane_axis(source.shape), slice(None))
        if not (self._is_cpu and node.is_batched and source.kind is Kind.RESULT):
            return values[source][tuple(index)]
        # XLA would fuse the source's equation into a kernel, which LLVM then leaves scalar.
        if (source, None) not in values:
            values[source, None] = lax.optimization_barrier(values[source])
        return values[source, None][tuple(index)]

    def _stack_elements(self, node: Node, operands: list[Value]) -> Array:
        row_axis, shape = node.attribute, get_element_shape(node.shape)
        rows = () if row_axis is None else (node.shape[row_axis],)
        if node.is_batched:
            pairs = zip(operands, node.operands, strict=True)
            arrays = [self._rules.broadcast(value, rows, x.shape) for value, x in pairs]
        else:
            arrays = [jnp.broadcast_to(value.array, rows) for value in operands]
        if row_axis is None:
            return jnp.stack(arrays).reshape(*shape, *arrays[0].shape)
        # Each element gets the axes of the result, so that nothing needs transposing afterwards.
        lane_axis, lanes = get_lane_axis(node.shape), (self._width,) * node.is_batched
        axes = [j + (bool(lanes) and lane_axis == 0) for j in range(len(shape))]
        lengths = [node.shape[j] if j == row_axis else 1 for j in range(len(shape))]
        arrays = [x.reshape(*lengths[:lane_axis], *lanes, *lengths[lane_axis:]) for x in arrays]
        for axis, length in reversed(list(zip(axes, shape, strict=True))):
            groups = (arrays[first : first + length] for first in range(0, len(arrays), length))
            arrays = [lax.concatenate(group, axis) for group in groups]
        return arrays[0]

    def _run_kernel(self, kernel: Kernel, values: Values) -> list[Array]:
        if not kernel.shape:
            inputs = [values[node] for node in kernel.inputs]
            return kernels.run_scalar_kernel(kernel, inputs, self._width, self._is_cpu)
        axis = 1 - get_lane_axis(kernel.shape)
        if kernels.has_only_sums(kernel) and self._may_transpose(kernel.shape):
            axis = self._sum_axis
        shape = (*kernel.shape, self._width) if axis == 0 else (self._width, *kernel.shape)
        inputs = [self._orient(node, axis, values) for node in kernel.inputs]
        return kernels.run_row_kernel(kernel, inputs, shape, axis, self._is_cpu)

    def _may_transpose(self, shape: tuple[int, ...]) -> bool:
        is_short = len(shape) == 1 and shape[0] <= _MAX_TRANSPOSED_ROWS
        return is_short and self._width >= MIN_VECTOR_WIDTH

    def _orient(self, node: Node, row_axis: int, values: Values) -> Array:
        """Return a scalar or a row vector as a matrix with its rows, if any, along `row_axis`."""
        if (node, row_axis) not in values:
            array = values[node]
            if node.shape and node.is_batched:
                array = array.T if get_lane_axis(node.shape) == row_axis else array
            elif node.shape or node.is_batched:
                array = jnp.expand_dims(array, 1 - row_axis if node.shape else row_axis)
            is_guarded = self._is_cpu and node.shape  # as in `_select_element`
            values[node, row_axis] = lax.optimization_barrier(array) if is_guarded else array
        return values[node, row_axis]

    def _run_loop(self, node: Node, operands: list[Value], values: Values) -> list[Array]:
        body: LoopBody = node.attribute
        # Rows are transposed once, before the loop. XLA drops what no kernel uses.
        for captured in node.operands[len(body.arguments) :]:
            if captured.is_batched and self._may_transpose(captured.shape):
                self._orient(captured, self._sum_axis, values)

        # XLA would copy each of the lanes' scalars, except the few that a GPU updates in place.
        needs_stacks = self._is_cpu or len(body.arguments) > _MAX_SEPARATE_CARRIES
        groups = defaultdict(list)
        for index, argument in enumerate(body.arguments):
            is_stacked = needs_stacks and argument.is_batched and not argument.shape
            dtype = np.dtype(int) if argument.dtype == np.bool_ else argument.dtype
            groups[str(dtype) if is_stacked else index].append(index)

        def pack_carry(items: Sequence[Value]) -> list[Array]:
            pairs = zip(items, body.arguments, strict=False)
            arrays = [
                self.broadcast(x, like.shape) if like.is_batched else x.array for x, like in pairs
            ]
            parts = ([arrays[index] for index in group] for group in groups.values())
            return [jnp.stack(part) if len(part) > 1 else part[0] for part in parts]

        def unpack_carry(carry: list[Array]) -> list[Array]:
            arrays: dict[int, Array] = {}
            for group, array in zip(groups.values(), carry, strict=True):
                arrays.update(zip(group, jnp.unstack(array) if group[1:] else [array], strict=True))
            # A stack holds masks as integers.
            return [
                arrays[index] if arrays[index].dtype == like.dtype else arrays[index] != 0
                for index, like in enumerate(body.arguments)
            ]

        def evaluate(targets: Sequence[Node], carry: list[Array]) -> list[Value]:
            arguments = dict(zip(body.arguments, unpack_carry(carry), strict=True))
            return self.evaluate(targets, values.new_child(arguments), body.depth)

        def run_body(carry: list[Array]) -> list[Array]:
            return pack_carry(evaluate(body.results, carry))

        initial, condition = pack_carry(operands), body.condition
        if isinstance(condition, Node):
            final = lax.while_loop(lambda x: evaluate([condition], x)[0].array, run_body, initial)
        else:
            repeat = partial(lax.fori_loop, 0, condition, lambda _, carry: run_body(carry))
            is_single_kernel = self._is_cpu and body.is_small
            final = as_single_kernel(repeat)(initial) if is_single_kernel else repeat(initial)
        return unpack_carry(final)
