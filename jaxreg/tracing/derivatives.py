"""Derivatives, with zero times infinity taken as zero.

At x = 0, (x/k)**h and exp(h*log(x)) have finite derivatives in k and h, which the chain rule
returns as 0·∞ = NaN. Replacing the final NaN by 0 would also lose the other terms of the sum, so
the replacement is applied to each product within the derivative's computation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.tracing.host_program import NAN_GUARD_NAME
from jaxreg.tracing.jaxprs import JIT, Equation, bind, bind_nested, evaluate
from jaxreg.tracing.staging import run_traced

type _Tagged = tuple[Array, bool]  # a value, and whether it depends on the (co)tangent


def differentiate_elementwise(function: Callable[[Array], PyTree], point: Array) -> PyTree:
    """Return the values and the derivatives of a function that acts on each element alone.

    In the NumPy tier, `function` must be hashable and close over no arrays.
    """
    if xp.is_on_host():
        return xp.vmap(partial(run_traced, differentiate_elementwise, function))(point)
    return jax.jvp(function, (point,), (jnp.ones_like(point),))


def compute_jvp(function: Callable[[Array], Array], point: Array, direction: Array) -> Array:
    """Return the derivative of `function` at `point` along `direction`."""
    return _apply_guarded(lambda tangent: jax.jvp(function, (point,), (tangent,))[1], direction)


def compute_value_and_jvp(
    function: Callable[[Array], Array], point: Array, direction: Array
) -> Array:
    """Return the value stacked on the result of `compute_jvp`, from one evaluation."""
    return _apply_guarded(lambda dx: jnp.stack(jax.jvp(function, (point,), (dx,))), direction)


def compute_partial(function: Callable[[Any], Array], index: int, scalars: list[Array]) -> Array:
    """Return the derivative of `function(scalars)` with respect to `scalars[index]`."""

    def call_with(value: Array) -> Array:
        return function([*scalars[:index], value, *scalars[index + 1 :]])

    return compute_jvp(call_with, scalars[index], jnp.ones(()))


def compute_vjp(function: Callable[[Array], Array], point: Array, weights: Array) -> Array:
    """Return the gradient of `weights @ function(point)`, in reverse mode.

    The guards also remove the NaN of a branch that `where` does not select.
    """
    return _apply_guarded(lambda cotangent: jax.vjp(function, point)[1](cotangent)[0], weights)


def _apply_guarded(linear_map: Callable[[Array], Array], vector: Array) -> Array:
    """Return `linear_map(vector)`, with a guard on each product that depends on `vector`."""

    def bind_tagged(equation: Equation, inputs: list[_Tagged]) -> list[_Tagged]:
        values, is_dependent = [value for value, _ in inputs], any(flag for _, flag in inputs)
        outputs = (_bind_guarded if is_dependent else bind)(equation, values)
        return [(output, is_dependent) for output in outputs]

    closed = jax.make_jaxpr(linear_map)(vector)
    return evaluate(closed, [(vector, True)], bind_tagged, lambda value: (value, False), JIT)[0][0]


def _bind_guarded(equation: Equation, inputs: list[Array]) -> Sequence[Array]:
    name = equation.primitive.name
    if name in ("scan", "while", "cond", "jit"):  # any product inside may depend on the tangent
        return bind_nested(equation, inputs, _bind_guarded)
    outputs = bind(equation, inputs)
    if name not in _NAN_GUARDS or not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact):
        return outputs
    constants = (operand for operand in inputs if isinstance(operand, float | np.ndarray))
    if any(np.all(np.isfinite(constant) & (constant != 0)) for constant in constants):
        return outputs
    return [guard_product(outputs[0], inputs[0], inputs[1], name)]


def guard_product(result: Array, left: Array, right: Array, operation: str = "mul") -> Array:
    """Return the `result` of a product or a quotient, with zero for 0·∞."""
    return _NAN_GUARDS[operation](result, left, right)


def _replace_nan(operation: str, result: Array, left: Array, right: Array) -> Array:
    is_zero = (left == 0) | ((right == 0) if operation == "mul" else jnp.isinf(right))
    # Only a NaN is replaced: a product that equals zero can still have a slope, as x·b has at 0.
    return jnp.where(is_zero & (result != result), jnp.zeros_like(result), result)


def _create_nan_guard(operation: str) -> Callable[..., Array]:
    """As one named call, the guard is quick to trace, and each tier can shorten it."""

    def guard(result: Array, left: Array, right: Array) -> Array:
        return _replace_nan(operation, result, left, right)

    guard.__name__ = NAN_GUARD_NAME
    return jax.jit(guard)


_NAN_GUARDS = {operation: _create_nan_guard(operation) for operation in ("mul", "div")}
