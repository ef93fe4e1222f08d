"""Applying one lane's primitives to all lanes, on the axis that the CPU's vector units can use.

XLA vectorizes along an array's last axis, and `vmap` puts the lanes first. That suits a data set's
rows, but leaves its vectors and matrices of a few parameters to scalar code. Here, arrays with only
short axes get the lanes last.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays.types import Array
from jaxreg.tracing.jaxprs import Equation, bind, list_equations, list_nested

LANE_AXIS = "jaxreg_lanes"  # the name of the axis, for `jax.lax.psum`
_MAX_SHORT_LENGTH = 32

ELEMENTWISE = set(
    "abs add add_any and clamp convert_element_type copy cos div eq erfc exp expm1 floor ge gt "
    "integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt "
    "select_n sign sin sinh cosh sqrt square stop_gradient sub tanh xor".split()
)
# These count their axes from the front, so one more axis at the end changes no parameter.
ALONG_AXES = set(
    "argmax argmin concatenate cumsum reduce_and reduce_max reduce_min reduce_or reduce_sum rev "
    "split squeeze stack unstack".split()
)
_SLICES = {"dynamic_slice": 1, "dynamic_update_slice": 2}  # the operands before the indices

type Shape = tuple[int, ...]  # of one lane's array


class Value(NamedTuple):
    array: Array
    is_batched: bool = False  # it differs between lanes, and so has a lane axis


def is_collective(equation: Equation) -> bool:
    """Return True for a `psum` or an `all_gather` over the lanes, not over a user's `vmap`."""
    key = {"psum": "axes", "all_gather": "axis_name"}.get(equation.primitive.name)
    return key is not None and LANE_AXIS in equation.params[key]


def _contains_collective(equation: Equation) -> bool:
    nested = list_nested([equation])
    return any(is_collective(item) for jaxpr in nested for item in list_equations(jaxpr))


def is_short(shape: Shape) -> bool:
    return max(shape, default=0) <= _MAX_SHORT_LENGTH


def get_lane_axis(shape: Shape) -> int:
    return len(shape) if is_short(shape) else 0


def get_shapes(atoms: Sequence[Any]) -> list[Shape]:
    return [atom.aval.shape for atom in atoms]


class LaneRules:
    """Evaluates the equations of one lane on `width` lanes."""

    def __init__(self, width: int) -> None:
        self._width = width

    def broadcast(self, value: Value, shape: Shape, source_shape: Shape | None = None) -> Array:
        """Return `value` with `shape` and a lane axis. Its `source_shape` is `shape` or ()."""
        source_shape = shape if source_shape is None else source_shape
        return self._broadcast_in_dim(value, source_shape, shape, range(len(source_shape)))

    def _broadcast_in_dim(
        self, value: Value, source_shape: Shape, shape: Shape, dimensions: Sequence[int]
    ) -> Array:
        array, axis = value.array, get_lane_axis(shape)
        dimensions = [j + (axis == 0) for j in dimensions]
        if value.is_batched:
            dimensions.insert(get_lane_axis(source_shape), axis)
        if dimensions != sorted(dimensions):
            array = lax.transpose(array, np.argsort(dimensions))
        full_shape = (*shape[:axis], self._width, *shape[axis:])
        if value.is_batched and np.shape(array) == full_shape:
            return array
        return lax.broadcast_in_dim(array, full_shape, sorted(dimensions))

    def bind(self, equation: Equation, inputs: list[Value]) -> Sequence[Value]:
        if is_collective(equation):
            pairs = zip(inputs, get_shapes(equation.invars), strict=True)
            stacks = (jnp.moveaxis(self.broadcast(x, s), get_lane_axis(s), 0) for x, s in pairs)
            return [Value(x.sum(0) if equation.primitive.name == "psum" else x) for x in stacks]
        flags = [value.is_batched for value in inputs]
        if not any(flags):
            apply = partial(bind, equation, [value.array for value in inputs])
            if _contains_collective(equation):  # it needs the axis, although no operand has it
                apply = jax.vmap(apply, None, None, LANE_AXIS, self._width)
            return list(map(Value, apply()))
        return [Value(array, True) for array in self._bind_batched(equation, inputs)]

    def _bind_batched(self, equation: Equation, inputs: list[Value]) -> Sequence[Array]:
        name, params, first = equation.primitive.name, equation.params, inputs[0]
        shapes, out_shapes = get_shapes(equation.invars), get_shapes(equation.outvars)
        pairs = list(zip(inputs, shapes, strict=True))
        if name in ELEMENTWISE:
            return bind(equation, [self.broadcast(x, out_shapes[0], shape) for x, shape in pairs])
        if name == "broadcast_in_dim":
            dimensions = params["broadcast_dimensions"]
            return [self._broadcast_in_dim(first, shapes[0], out_shapes[0], dimensions)]
        if name in _SLICES and shapes[0] and not any(x.is_batched for x in inputs[_SLICES[name] :]):
            return [self._slice_lanes(equation, inputs)]
        if all(map(is_short, shapes + out_shapes)):
            if name in ALONG_AXES:
                return bind(equation, list(map(self.broadcast, inputs, shapes)))
            if name == "reshape" and params["dimensions"] is None:
                return [lax.reshape(first.array, (*out_shapes[0], self._width))]
            if name == "transpose":
                return [lax.transpose(first.array, (*params["permutation"], len(shapes[0])))]
            if name == "dot_general":
                dtype = equation.outvars[0].aval.dtype
                return [self._compute_dot(inputs, shapes, dtype, *params["dimension_numbers"])]

        def apply_vmap(out_axes: Any) -> list[Array]:
            in_axes = [get_lane_axis(shape) if x.is_batched else None for x, shape in pairs]
            mapped = jax.vmap(
                lambda *arrays: list(bind(equation, arrays)), in_axes, out_axes, LANE_AXIS
            )
            return mapped(*(value.array for value in inputs))

        if name == "dot_general":  # else XLA transposes the long operand instead of the result
            product = lax.optimization_barrier(apply_vmap(0)[0])
            return [jnp.moveaxis(product, 0, get_lane_axis(out_shapes[0]))]
        return apply_vmap(list(map(get_lane_axis, out_shapes)))

    def _slice_lanes(self, equation: Equation, inputs: list[Value]) -> Array:
        """Read or write at one index for all lanes, where `vmap` would gather or scatter."""
        shapes, array_count = get_shapes(equation.invars), _SLICES[equation.primitive.name]
        axis, array = get_lane_axis(shapes[0]), self.broadcast(inputs[0], shapes[0])
        starts = [value.array for value in inputs[array_count:]]
        starts.insert(axis, np.zeros((), equation.invars[-1].aval.dtype))
        if array_count == 2:
            update = self.broadcast(inputs[1], shapes[1])
            update = jnp.moveaxis(update, get_lane_axis(shapes[1]), axis)
            return lax.dynamic_update_slice_p.bind(array, update, *starts)
        shape = equation.outvars[0].aval.shape
        sizes = (*shape[:axis], self._width, *shape[axis:])
        part = lax.dynamic_slice_p.bind(array, *starts, slice_sizes=sizes)
        return jnp.moveaxis(part, axis, get_lane_axis(shape))

    def _compute_dot(
        self, inputs: list[Value], shapes: list[Shape], dtype: Any, contracted: Any, batch: Any
    ) -> Array:
        """Multiply and sum elementwise, because a BLAS call for each lane would cost more."""
        free = [
            [j for j in range(len(shape)) if j not in (*contracted[side], *batch[side])]
            for side, shape in enumerate(shapes)
        ]
        factors = []
        for side, value in enumerate(inputs):
            order = (*contracted[side], *batch[side], *free[side], len(shapes[side]))
            start = len(contracted[side]) + len(batch[side]) + (0 if side else len(free[0]))
            factor = self.broadcast(value, shapes[side]).transpose(order).astype(dtype)
            factors.append(jnp.expand_dims(factor, range(start, start + len(free[1 - side]))))
        return jnp.sum(factors[0] * factors[1], tuple(range(len(contracted[0]))), dtype)
