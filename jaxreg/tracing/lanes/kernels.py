"""Runs a `Kernel` on all lanes, as one loop with many results.

XLA's CPU compiler makes a loop of each result of elementwise code, except in the combiner of a
reduction. So there, a kernel is the combiner of a reduction over two copies of its inputs, and
ignores the accumulator. LLVM drops the first application, and vectorizes the second.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call

from jaxreg.arrays.types import Array
from jaxreg.tracing.lanes.axes import Shape
from jaxreg.tracing.lanes.elementwise import apply_primitive, apply_vectorized
from jaxreg.tracing.lanes.graph import Kind, Node
from jaxreg.tracing.lanes.schedule import Kernel

MAX_INPUTS = 76  # XLA fuses no more operands into a reduction
_MIN_OPERATIONS = 6  # with fewer, XLA does better by fusing them with their neighbours
_MAX_UNROLLED_OPERATIONS, _MAX_UNROLLED_ROWS = 900, 12
_SUM_LENGTH = 8  # LLVM unrolls a reduction of this length, and then vectorizes the loop around it

type Program = Callable[[list[Array]], list[Array]]  # elementwise, on arrays of one shape


def run_scalar_kernel(kernel: Kernel, inputs: list[Array], width: int, is_cpu: bool) -> list[Array]:
    """Each input is a scalar or has an entry for each lane."""
    inputs = [jnp.broadcast_to(values, (width,)) for values in inputs]
    is_fused = is_cpu and len(kernel.nodes) >= _MIN_OPERATIONS
    program = partial(_evaluate_operations, kernel, is_fused)
    return _run_fused(program, inputs, kernel.outputs) if is_fused else program(inputs)


def run_row_kernel(
    kernel: Kernel, inputs: list[Array], shape: Shape, axis: int, is_cpu: bool
) -> list[Array]:
    """The inputs broadcast to `shape`, which has the rows at `axis` and the lanes at the other."""
    is_fused = is_cpu and len(kernel.nodes) >= _MIN_OPERATIONS
    program = partial(_evaluate_operations, kernel, is_fused)
    if is_fused and has_only_sums(kernel):
        return _sum_rows(_add_strips(kernel, program, inputs, shape, axis), axis, is_cpu)
    inputs = [jnp.broadcast_to(values, shape) for values in inputs]
    results = _run_fused(program, inputs, kernel.outputs) if is_fused else program(inputs)
    pairs = list(zip(kernel.outputs, results, strict=True))
    sums = iter(_sum_rows([x for node, x in pairs if node.kind is Kind.SUM], axis, is_cpu))
    return [next(sums) if node.kind is Kind.SUM else values for node, values in pairs]


def has_only_sums(kernel: Kernel) -> bool:
    return all(node.kind is Kind.SUM for node in kernel.outputs)


def as_single_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA's CPU compiler for one call in place of many. It declines if a library is called."""
    return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")


@cache
def supports_kernels() -> bool:
    """Return True if XLA's CPU compiler applies a combiner as `_run_fused` assumes."""

    def run(first: Array, second: Array) -> list[Array]:
        return _run_fused(lambda x: [x[0] + x[1], x[0] * x[1]], [first, second], [first, second])

    values = np.arange(16.0)
    compiled = jax.jit(run).lower(values, values + 1).compile()
    return np.array_equal(compiled(values, values + 1), [2 * values + 1, values * (values + 1)])


def _evaluate_operations(kernel: Kernel, is_fused: bool, inputs: list[Array]) -> list[Array]:
    """Return the outputs. Those of sums are their terms."""
    values: dict[Node, Any] = dict(zip(kernel.inputs, inputs, strict=True))
    apply = apply_vectorized if is_fused else apply_primitive
    divisors, reciprocals = Counter(map(_find_divisor, kernel.nodes)), {}
    shares_divisors = len(kernel.nodes) >= _MIN_OPERATIONS
    scale = 4 if is_fused else 1  # a CPU would flush the reciprocal of a huge divisor to zero
    for node in kernel.nodes:
        operands = _read_operands(node, values, inputs[0].shape)
        if node.kind is Kind.SUM:
            values[node] = operands[0]
        elif shares_divisors and (divisor := _find_divisor(node)) and divisors[divisor] > 1:
            if divisor not in reciprocals:
                reciprocals[divisor] = scale / operands[-1]
            reciprocal = reciprocals[divisor]
            factor = operands[0] / scale if operands[1:] else reciprocal / scale**2
            values[node] = factor * reciprocal
        else:
            values[node] = apply(*node.attribute, *operands)
    return [values[node] for node in kernel.outputs]


def _find_divisor(node: Node) -> Node | None:
    """Return y of a row vector x / y or y⁻², as a quotient and its derivatives share it."""
    if (
        node.kind is not Kind.OPERATION
        or not node.shape
        or node.dtype != np.float64
        or node.is_exact
    ):
        return None
    is_quotient = node.attribute in ((lax.div_p, ()), (lax.integer_pow_p, (("y", -2),)))
    return node.operands[-1] if is_quotient else None


def _read_operands(node: Node, values: Mapping[Node, Array], shape: Shape) -> list[Array]:
    def read_constant(constant: Node) -> Array:
        return lax.broadcast(constant.attribute, shape) if shape else constant.attribute

    return [values[x] if x in values else read_constant(x) for x in node.operands]


def _run_fused(program: Program, inputs: list[Array], outputs: Sequence[Any]) -> list[Array]:
    """Return `program(inputs)`, whose results have the dtypes of `outputs`."""
    # A reduction has a result of the same dtype for each operand, so either side may need padding.
    missing = Counter(item.dtype for item in outputs) - Counter(x.dtype for x in inputs)
    shape = (2, *inputs[0].shape)
    operands = [lax.broadcast(values, (2,)) for values in inputs]
    operands += [jnp.zeros(shape, dtype) for dtype in missing.elements()]
    zeros = [np.zeros((), operand.dtype) for operand in operands]
    free_slots = {
        dtype: iter([j for j, zero in enumerate(zeros) if zero.dtype == dtype])
        for dtype in {item.dtype for item in outputs}
    }
    slots = [next(free_slots[item.dtype]) for item in outputs]

    def combine(_: list[Array], elements: list[Array]) -> list[Array]:
        results = dict(zip(slots, program(elements[: len(inputs)]), strict=True))
        return [results.get(slot, zero) for slot, zero in enumerate(zeros)]

    # StableHLO prunes unused results wrongly if the combiner mixes dtypes, so all must be in use.
    results = lax.optimization_barrier(lax.reduce(operands, zeros, combine, (0,)))
    return [results[slot] for slot in slots]


def _add_strips(
    kernel: Kernel, program: Program, inputs: list[Array], shape: Shape, axis: int
) -> list[Array]:
    """Return the terms of the sums, added over a few strips of rows so that fewer are stored."""
    row_count = shape[axis]
    row_input_count = sum(bool(node.shape) for node in kernel.inputs)
    count = min(_MAX_UNROLLED_OPERATIONS // len(kernel.nodes), _MAX_UNROLLED_ROWS)
    count = max(min(count, 1 + (MAX_INPUTS - len(inputs)) // row_input_count), 1)
    length = -(-row_count // count)
    count = -(-row_count // length)
    # The last strip overlaps its predecessor, and the repeated rows are masked.
    starts = [min(index * length, row_count - length) for index in range(count)]
    overlap, strip_shape = count * length - row_count, (*shape[:axis], length, *shape[axis + 1 :])
    operands: list[Array] = []
    slots: list[list[int]] = [[] for _ in starts]
    for node, values in zip(kernel.inputs, inputs, strict=True):
        for strip_slots, start in zip(slots, starts, strict=True):
            if node.shape or not start:
                stop = start + length
                strip = lax.slice_in_dim(values, start, stop, axis=axis) if node.shape else values
                operands.append(jnp.broadcast_to(strip, strip_shape))
            strip_slots.append(len(operands) - 1)
    if overlap:
        operands.append(lax.broadcasted_iota(np.float64, strip_shape, axis))

    def add_terms(values: list[Array]) -> list[Array]:
        terms = [program([values[slot] for slot in strip_slots]) for strip_slots in slots]
        if overlap:
            terms[-1] = [lax.select(values[-1] >= overlap, x, np.zeros(())) for x in terms[-1]]
        return [reduce(lax.add, strips) for strips in zip(*terms, strict=True)]

    return _run_fused(add_terms, operands, kernel.outputs)


def _sum_rows(terms: list[Array], axis: int, is_cpu: bool) -> list[Array]:
    """Sum each matrix along `axis`. On the CPU, only short reductions vectorize."""
    if not (terms and is_cpu):
        return terms and _add_along(terms, axis)
    while terms[0].shape[axis] > _SUM_LENGTH:
        shape = terms[0].shape
        padding = [(0, -shape[j] % _SUM_LENGTH if j == axis else 0, 0) for j in range(2)]
        groups = (*shape[:axis], _SUM_LENGTH, -1, *shape[axis + 1 :])
        padded = (lax.pad(x, np.zeros(()), padding).reshape(groups) for x in terms)
        terms = [x for batch in batched(padded, _SUM_LENGTH) for x in _add_along(batch, axis)]
    return [x for batch in batched(terms, _SUM_LENGTH) for x in _add_along(batch, axis)]


def _add_along(arrays: Sequence[Array], axis: int) -> list[Array]:
    zeros = [np.zeros(())] * len(arrays)
    return lax.reduce([*arrays], zeros, lambda x, y: list(map(lax.add, x, y)), (axis,))
