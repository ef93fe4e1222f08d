"""The Faddeeva function w(z) = exp(−z²)·erfc(−iz), and the Voigt profile that it defines.

It is one primitive on real arrays, because JAX's `wofz` is a long trace in complex arithmetic.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from scipy import special

from jaxreg.arrays.host_array import HostArray, map_elements
from jaxreg.arrays.types import Array
from jaxreg.tracing.host_primitives import register_rule

# Beyond this many standard deviations from the pole, the derivative of w loses digits to
# cancellation, and three-point Gauss–Hermite quadrature has a relative error below 1e-12.
_QUADRATURE_DISTANCE = 200.0

faddeeva_p = core.Primitive("jaxreg_faddeeva")
faddeeva_p.multiple_results = True


def compute_faddeeva(real: Any, imag: Any) -> list[Array]:
    """Return the real and imaginary parts of w(`real` + i·`imag`)."""
    dtype = jnp.result_type(real, imag, float)
    return faddeeva_p.bind(*(part.astype(dtype) for part in jnp.broadcast_arrays(real, imag)))


def compute_voigt(x: Any, sigma: Any, gamma: Any) -> Array:
    """Return the density of a normal variable with SD `sigma` plus a Cauchy one with scale `gamma`.

    One of the two widths may be zero.
    """
    is_far = x * x + gamma * gamma > (_QUADRATURE_DISTANCE * sigma) ** 2
    # Each branch gets safe operands where it is not selected, so that derivatives stay finite.
    scale = math.sqrt(2) * jnp.abs(jnp.where(sigma == 0, 1.0, sigma))
    near = compute_faddeeva(x / scale, gamma / scale)[0] / (math.sqrt(math.pi) * scale)
    # The nodes are 0 and ±√3·sigma. Joining the last two makes the slope at sigma = 0 exactly zero.
    variance, square = sigma * sigma, jnp.where(is_far, x * x + gamma * gamma, 1.0)
    variance = jnp.where(is_far, variance, 0.0)
    shifted = square + 3 * variance
    far = (2 / square + 1 / (shifted - 12 * x * x * (variance / shifted))) / 3
    return jnp.where(is_far, far * (gamma / math.pi), near)


def _evaluate_in_jax(real: Array, imag: Array) -> list[Array]:
    from jax.scipy.special import wofz

    value = wofz(jax.lax.complex(real, imag))
    return [value.real, value.imag]


def _evaluate_eagerly(real: Array, imag: Array) -> list[Array]:
    value = special.wofz(np.asarray(real) + 1j * np.asarray(imag))
    return [jnp.asarray(value.real), jnp.asarray(value.imag)]


@register_rule
def _apply_jaxreg_faddeeva(real: HostArray, imag: HostArray) -> list[HostArray]:
    value = map_elements(lambda x, y: special.wofz(x + 1j * y), real, imag)
    return [HostArray(part, value.depth) for part in (value.data.real, value.data.imag)]


def _compute_jvp(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
    """w′(z) = 2i/√π − 2z·w(z)."""
    (x, y), (u, v) = primals, faddeeva_p.bind(*primals)
    dx, dy = map(ad.instantiate_zeros, tangents)
    real, imag = 2 * (y * v - x * u), 2 * (1 / math.sqrt(math.pi) - x * v - y * u)
    return [u, v], [real * dx - imag * dy, imag * dx + real * dy]


def _apply_batched(operands: tuple, axes: tuple) -> tuple[list[Array], list[int]]:
    pairs = zip(operands, axes, strict=True)
    parts = [part[None] if axis is None else jnp.moveaxis(part, axis, 0) for part, axis in pairs]
    return compute_faddeeva(*parts), [0, 0]


faddeeva_p.def_impl(_evaluate_eagerly)
faddeeva_p.def_abstract_eval(lambda real, imag: [real.update(weak_type=False)] * 2)
mlir.register_lowering(faddeeva_p, mlir.lower_fun(_evaluate_in_jax, multiple_results=True))
ad.primitive_jvps[faddeeva_p] = _compute_jvp
batching.primitive_batchers[faddeeva_p] = _apply_batched
