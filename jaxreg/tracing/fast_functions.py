"""Replaces functions in a user's trace by forms whose derivatives cost less."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.tracing.jaxprs import Equation, bind, bind_inline, get_callee
from jaxreg.tracing.normal_tail import compute_log_normal_cdf, compute_normal_cdf

_REPLACEMENTS: dict[str, Callable] = {
    "log_ndtr": compute_log_normal_cdf,
    "ndtr": compute_normal_cdf,
}


def bind_fast_functions(equation: Equation, inputs: list[Array]) -> Sequence[Array]:
    """A rule like `bind`. It computes powers by exp and log, as JAX calls the slow `pow` three
    times for a power and its two derivatives."""
    name = equation.primitive.name
    is_real = all(x.aval.dtype == np.float64 for x in equation.invars)
    if name == "jit" and is_real and len(inputs) == 1:
        source = get_callee(equation).jaxpr.debug_info
        function, _, path = source.func_src_info.partition(" at ")
        # The parts of its derivative keep the function's name, but not those of its arguments.
        is_original = bool(source.arg_names) and len(equation.outvars) == 1
        if function in _REPLACEMENTS and path.startswith(jax.__path__[0] + os.sep) and is_original:
            return [_REPLACEMENTS[function](inputs[0])]
    if name == "jit" and xp.targets_numpy():  # a call is slow to differentiate
        return bind_inline(equation, inputs)
    if name == "pow" and is_real and isinstance(inputs[1], jax.core.Tracer):
        return [_power(*inputs)]
    return bind(equation, inputs)


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    magnitude = jnp.where(exponent == 0, 1, jnp.exp(exponent * jnp.log(jnp.abs(base))))
    half = exponent / 2
    is_even = jnp.floor(half) == half
    sign = jnp.where(is_even, 1, jnp.where(jnp.floor(exponent) == exponent, -1, jnp.nan))
    return jnp.where(base < 0, sign * magnitude, magnitude)


@partial(_power.defjvp, symbolic_zeros=True)
def _differentiate_power(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    (base, exponent), value = primals, _power(*primals)
    at_zero = jnp.where(exponent == 1, 1, jnp.where((exponent > 1) | (exponent == 0), 0, jnp.inf))
    at_zero = jnp.where(exponent == 2, 2 * base, at_zero)  # for the second derivative
    slopes = (
        jnp.where(base == 0, at_zero, exponent * (value / base)),
        jnp.where((value == 0) | (base == 0), 0, value * jnp.log(jnp.abs(base))),
    )
    pairs = zip(slopes, tangents, strict=True)
    return value, sum(slope * dx for slope, dx in pairs if not isinstance(dx, SymbolicZero))
