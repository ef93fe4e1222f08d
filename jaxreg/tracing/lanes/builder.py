"""Translates a lane's jaxpr into a `Graph`, in which small arrays are split into their elements.

Slicing, stacking and transposing them then costs nothing, and constant masks disappear.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxreg.arrays.mode import UnsupportedOnHostError
from jaxreg.tracing.host_program import evaluate_equation, is_nan_guard
from jaxreg.tracing.jaxprs import Equation, Jaxpr, evaluate, get_callee
from jaxreg.tracing.lanes import symbols
from jaxreg.tracing.lanes.axes import is_collective
from jaxreg.tracing.lanes.contractions import multiply_arrays, reduce_axes
from jaxreg.tracing.lanes.elementwise import COSTLY_PRIMITIVES, is_vectorizable
from jaxreg.tracing.lanes.exact_quotients import mark_exact_quotients
from jaxreg.tracing.lanes.expansions import expand_equation
from jaxreg.tracing.lanes.graph import Graph, Kind, LoopBody, Node, collect_nodes
from jaxreg.tracing.lanes.logarithms import split_logarithm
from jaxreg.tracing.lanes.loops import INLINED, Loop, is_small_body, match_uniform_loop
from jaxreg.tracing.lanes.moves import MOVES, move_elements
from jaxreg.tracing.lanes.nan_guards import NanGuards
from jaxreg.tracing.lanes.symbols import Symbol, create_node_array, find_row_axis

SUM_VECTORS_NAME = "_sum_vectors"  # of a jitted function that returns the sum of each operand
_MAX_REPEATED_COST = 3  # up to here, a whole array is computed again rather than stacked
_REDUCTIONS = {
    "reduce_sum": lax.add_p,
    "reduce_prod": lax.mul_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
}


class GraphBuilder:
    """It splits arrays of up to `max_elements`, and takes the CPU's branches if `is_cpu`."""

    def __init__(self, graph: Graph, max_elements: int, is_cpu: bool) -> None:
        self.graph, self.inputs = graph, dict[Node, Any]()
        self.join = partial(symbols.join_symbol, self.graph)
        self._split = partial(symbols.split_symbol, self.graph)
        max_vectors = symbols.MAX_CPU_ROW_VECTORS if is_cpu else symbols.MAX_GPU_ROW_VECTORS
        self._can_split = partial(
            symbols.can_split, max_elements=max_elements, max_vectors=max_vectors
        )
        self._is_cpu, self._depth, self._guards = is_cpu, 0, NanGuards(graph)
        self._loop_marker: tuple[Node, ...] = ()  # an operand that keeps a node inside the loop

    def add_input(self, array: Any, lane_type: Any, is_batched: bool) -> Symbol:
        node = self.graph.add_argument(lane_type.shape, lane_type.dtype, is_batched, 0)
        self.inputs[node] = array
        return Symbol.from_node(node)

    def run(self, closed: Jaxpr, inputs: Sequence[Symbol]) -> list[Symbol]:
        """Return the outputs of `closed`."""
        return evaluate(closed, inputs, self._bind, self._add_constant)

    def _add_constant(self, value: Any) -> Symbol:
        abstract = jax.typeof(value)
        if isinstance(value, jax.core.Tracer) or not symbols.can_split(abstract, 1 << 10):
            return self.add_input(value, abstract, False)
        return Symbol.from_node(self.graph.add_constant(np.asarray(value, abstract.dtype)))

    def _bind(self, equation: Equation, inputs: list[Symbol]) -> Sequence[Symbol]:
        name, params = equation.primitive.name, equation.params
        flags, types = [x.is_batched for x in inputs], [atom.aval for atom in equation.outvars]
        can_split = bool(types) and all(map(self._can_split, [*inputs, *types]))
        if name in INLINED:
            is_sum = params.get("name") == SUM_VECTORS_NAME and not any(t.shape for t in types)
            if is_sum and can_split and len(inputs) == len(types) and any(flags):
                return [reduce_axes(self.graph, lax.add_p, vector, (0,), ()) for vector in inputs]
            if is_nan_guard(equation) and can_split and inputs[0].dtype == np.float64:
                nodes = list(map(self._guards.add_guard, self._split(inputs[0]).flat))
                if None not in nodes:
                    elements = create_node_array(nodes, types[0].shape)
                    return [Symbol(types[0].shape, types[0].dtype, flags[0], None, elements)]
            return self.run(get_callee(equation), inputs)
        if expansion := expand_equation(equation):
            return self.run(expansion, inputs)
        if name == "platform_index" and params["platforms"] == (("cpu",), None):
            return [self._add_constant(np.int32(not self._is_cpu))]
        if name == "cond" and (index := inputs[0].constant) is not None:
            return self.run(params["branches"][int(index)], inputs[1:])
        if name in ("copy", "stop_gradient"):
            return inputs
        if name == "concatenate" and (whole := [x for x in inputs if x.shape == types[0].shape]):
            return whole[:1]  # the others are empty, and could not be split
        if name == "optimization_barrier":
            return self._apply_barrier(equation, inputs)
        if any(flags) and (loop := match_uniform_loop(equation, flags)):
            return self._run_loop(equation, loop, inputs)
        if (constants := self._fold_constants(equation, inputs)) is not None:
            return constants
        parts = self._split_equation(equation, inputs) if can_split else None
        mark_exact_quotients(equation, inputs)
        if parts is None:
            return self._add_equation(equation, inputs)
        is_free = name in MOVES or name == "convert_element_type"
        cost = sum(x.cost for x in inputs) + (not is_free)
        cost += _MAX_REPEATED_COST * (name in COSTLY_PRIMITIVES)
        has_whole = all(x.whole for x in inputs) and cost <= _MAX_REPEATED_COST
        if has_whole or name == "broadcast_in_dim" or not any(flags):
            outputs = self._add_equation(equation, inputs)
        else:
            outputs = [Symbol(item.shape, item.dtype, True) for item in types]
        for output, elements in zip(outputs, parts, strict=True):
            output.elements, output.cost = elements, cost * any(flags)
        return outputs

    def _add_equation(self, equation: Equation, inputs: list[Symbol]) -> list[Symbol]:
        operands, name = list(map(self.join, inputs)), equation.primitive.name
        is_batched = any(x.is_batched for x in operands) and not is_collective(equation)
        is_expanding = name == "broadcast_in_dim" and equation.outvars[0].aval.size > math.prod(
            inputs[0].shape
        )
        if is_expanding or name == "iota":  # before a loop, it would be written to memory
            operands += self._loop_marker
        identity = (equation.primitive, tuple(equation.params.items()))
        node = self.graph.add_node(Kind.EQUATION, equation, operands, (), None, False, identity)
        return [
            Symbol.from_node(self._add_result(node, index, atom.aval, is_batched))
            for index, atom in enumerate(equation.outvars)
        ]

    def _add_result(self, node: Node, index: int, like: Any, is_batched: bool) -> Node:
        return self.graph.add_node(Kind.RESULT, index, [node], like.shape, like.dtype, is_batched)

    def _apply_barrier(self, equation: Equation, inputs: list[Symbol]) -> list[Symbol]:
        """Kernels compute each element once, so only the whole arrays need the barrier.

        Rows of random bits keep it too: in a kernel of their own, twice as many fit a register.
        """
        outputs = []
        for symbol, atom in zip(inputs, equation.invars, strict=True):
            if symbol.dtype == np.uint32 and _has_rows(symbol):
                symbol = Symbol.from_node(self.join(symbol))
            if symbol.whole is not None and symbol.constant is None:
                [guarded] = self._add_equation(
                    equation.replace(invars=[atom], outvars=[atom]), [symbol]
                )
                guarded.elements, symbol = symbol.elements, guarded
            outputs.append(symbol)
        return outputs

    def _fold_constants(self, equation: Equation, inputs: list[Symbol]) -> list[Symbol] | None:
        values, types = [x.constant for x in inputs], [atom.aval for atom in equation.outvars]
        is_short = all(symbols.can_split(t, 1 << 10) and not _has_rows(t) for t in types)
        if not is_short or any(value is None for value in values):
            return None
        try:
            results = evaluate_equation(equation, values)
        except UnsupportedOnHostError:
            return None
        pairs = zip(results, types, strict=True)
        return [self._add_constant(np.broadcast_to(x, t.shape).astype(t.dtype)) for x, t in pairs]

    def _split_equation(self, equation: Equation, inputs: list[Symbol]) -> list[np.ndarray] | None:
        """Return the elements of each result, or None if the equation needs whole arrays."""
        name, params, output = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in MOVES:
            return move_elements(self.graph, equation, inputs)
        if is_vectorizable(equation):
            operands = np.broadcast_arrays(*map(self._split, inputs))
            nodes = map(partial(self._add_operation, equation), *(x.flat for x in operands))
            return [create_node_array(nodes, output.shape)]
        if not any(symbol.is_batched for symbol in inputs):
            return None
        if name in _REDUCTIONS:
            sums_rows = find_row_axis(inputs[0].shape) in params["axes"]
            if not sums_rows or (name == "reduce_sum" and output.dtype == np.float64):
                result = reduce_axes(
                    self.graph, _REDUCTIONS[name], inputs[0], params["axes"], output.shape
                )
                return [self._split(result)]
        if name == "dot_general" and all(x.dtype == np.float64 for x in [*inputs, output]):
            return [multiply_arrays(self.graph, inputs, params["dimension_numbers"], output.shape)]
        return None

    def _add_operation(self, equation: Equation, *operands: Node) -> Node:
        dtype = equation.outvars[0].aval.dtype
        if all(node.kind is Kind.CONSTANT and not node.shape for node in operands):
            with suppress(UnsupportedOnHostError):
                [value] = evaluate_equation(equation, [node.attribute for node in operands])
                return self.graph.add_constant(np.asarray(value, dtype))
        params = tuple(equation.params.items())
        if equation.primitive is lax.log_p and (
            parts := split_logarithm(self.graph, params, *operands)
        ):
            return parts
        return self.graph.add_operation(equation.primitive, params, dtype, *operands)

    def _run_loop(self, equation: Equation, loop: Loop, inputs: list[Symbol]) -> list[Symbol]:
        constants, initial = inputs[: -len(loop.carry_flags)], inputs[-len(loop.carry_flags) :]
        body_constants = constants[loop.condition_const_count :]
        length = equation.params.get("length", math.inf)
        is_short = [self._can_split(x) and not _has_rows(x) for x in initial]
        is_split = list(map(min, is_short, loop.carry_flags))
        is_small = is_small_body(loop.body)
        if is_small and all(is_short) and length <= symbols.MAX_UNROLLED_LENGTH:
            for _ in range(length):
                initial = self.run(loop.body, [*body_constants, *initial])
            return initial

        def flatten_carry(carry: Sequence[Symbol]) -> list[Node]:
            parts = zip(carry, is_split, strict=True)
            return [
                n for x, flag in parts for n in (self._split(x).flat if flag else [self.join(x)])
            ]

        def unflatten_carry(add_node: Any) -> list[Symbol]:
            """`add_node(like, is_batched)` creates the node of a scalar or a whole array."""
            carry = []
            for like, flag, is_batched in zip(initial, is_split, loop.carry_flags, strict=True):
                if flag and like.shape:
                    scalar = jax.ShapeDtypeStruct((), like.dtype)
                    nodes = (add_node(scalar, is_batched) for _ in np.ndindex(like.shape))
                    elements = create_node_array(nodes, like.shape)
                    carry.append(Symbol(like.shape, like.dtype, is_batched, None, elements))
                else:
                    carry.append(Symbol.from_node(add_node(like, is_batched)))
            return carry

        outer, depth = (self._depth, self._loop_marker), self._depth + 1
        carry = unflatten_carry(
            lambda x, flag: self.graph.add_argument(x.shape, x.dtype, flag, depth)
        )
        arguments = tuple(flatten_carry(carry))
        self._depth, self._loop_marker = depth, arguments[:1]
        results = flatten_carry(self.run(loop.body, [*body_constants, *carry]))
        conditions = []
        if loop.condition is not None:
            condition_inputs = [*constants[: loop.condition_const_count], *carry]
            conditions = list(map(self.join, self.run(loop.condition, condition_inputs)))
        self._depth, self._loop_marker = outer
        body = LoopBody(arguments, tuple(results), [*conditions, length][0], depth, is_small)
        captured = collect_nodes([*results, *conditions], depth)[1]
        operands = [*flatten_carry(initial), *captured, *self._loop_marker]
        node, indices = self.graph.add_node(Kind.LOOP, body, operands, (), None), itertools.count()
        return unflatten_carry(lambda like, flag: self._add_result(node, next(indices), like, flag))


def _has_rows(array: Any) -> bool:
    return find_row_axis(array.shape) is not None
