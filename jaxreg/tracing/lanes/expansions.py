"""Primitives rewritten in the plain arithmetic that kernels can contain."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.polynomials import evaluate_polynomial
from jaxreg.arrays.types import Array
from jaxreg.tracing.host_random import get_key_dtype
from jaxreg.tracing.jaxprs import Equation, Jaxpr, list_literals
from jaxreg.tracing.lanes.normal_quantile import compute_erf_inverse
from jaxreg.tracing.lanes.symbols import MAX_UNROLLED_LENGTH, can_split
from jaxreg.tracing.threefry import compute_threefry


def expand_equation(equation: Equation) -> Jaxpr | None:
    """Return an equivalent jaxpr, or None."""
    types = [atom.aval for atom in equation.invars]
    function = _find_expansion(equation.primitive.name, equation.params, types)
    if _is_square_root(equation):
        return jax.make_jaxpr(lambda base, _: jnp.sqrt(base))(*types)
    return function and jax.make_jaxpr(function)(*types)


def _is_square_root(equation: Equation) -> bool:
    exponents = list_literals([], equation.invars[1:]) if equation.primitive.name == "pow" else []
    return any(np.shape(atom.val) == () and atom.val == 0.5 for atom in exponents)


def _find_expansion(name: str, params: dict, types: list) -> Any:
    if name == "polynomial" and len(types) > 2:
        return lambda x, *coefficients: evaluate_polynomial(x, coefficients[::-1])
    if name == "one_minus_square":
        return lambda x: (1 + x) * (1 - x)
    if name == "erf_inv" and types[0].dtype == np.float64 and can_split(types[0], 8):
        return compute_erf_inverse
    # On the CPU, JAX's own rule for the hash is a loop, which runs and compiles slowly.
    if name == "threefry2x32":
        return lambda *words: compute_threefry(*jnp.broadcast_arrays(*words))
    is_one_key = len(types) > 0 and (types[0].dtype, types[0].shape) == (get_key_dtype(), ())
    if not (is_one_key and jax.config.jax_threefry_partitionable):
        return None
    if name == "random_fold_in" and not types[1].shape:
        return lambda key, number: _create_keys(key, number.astype(np.uint32))
    if name == "random_split":
        return lambda key: _create_keys(key, _count_elements(params["shape"]))
    if name == "random_bits" and params.get("num_streams", 1) <= 1 and params["bit_width"] >= 32:
        return partial(_draw_bits, params["bit_width"], params["shape"])
    return None


def _count_elements(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


def _hash_counters(key: Array, counters: Array) -> list[Array]:
    first, second = jax.random.key_data(key)
    return compute_threefry(first, second, jnp.zeros_like(counters), counters)


def _create_keys(key: Array, counters: Array) -> Array:
    words = jnp.stack(_hash_counters(key, counters), axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _draw_bits(bit_width: int, shape: tuple[int, ...], key: Array) -> Array:
    size = math.prod(shape)  # scalar code would hash the numbers beyond a multiple of eight
    counters = _count_elements((size + -size % 8,) if size > MAX_UNROLLED_LENGTH else (size,))
    words = jax.lax.optimization_barrier(_hash_counters(key, counters))
    high, low = (values[:size].reshape(shape) for values in words)
    return high ^ low if bit_width == 32 else high.astype(np.uint64) << 32 | low.astype(np.uint64)
