"""The normal distribution function and its logarithm, from one polynomial and without branches.

JAX's versions evaluate five polynomials, and their derivatives evaluate them again.
"""

import math
from functools import partial

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.polynomials import evaluate_polynomial
from jaxreg.arrays.types import Array

_PEAK_DENSITY, _SHIFT = 1 / math.sqrt(2 * math.pi), 4
# A Chebyshev fit of (a + 4)·exp(a²/2)·Φ(−a) in (a − 4) / (a + 4), with relative error 5e-16.
# fmt: off
_COEFFICIENTS = (
    -1.7737405043949108e-09, -1.2845818869925269e-09, 1.6536044775506402e-08,
    1.9608339140939514e-08, -7.98985075256226e-08, -1.6231917680473566e-07, 2.662327898883562e-07,
    1.0270948807114341e-06, -6.2620687669596e-07, -5.9229798276747605e-06, 7.152737509308815e-07,
    3.514564458582385e-05, -1.9079074883936755e-06, -0.0002310951507876874, 0.00013334425890372837,
    0.0016308184878823643, -0.0034796923628903557, -0.007540188969137313, 0.0603965748907624,
    -0.1865218579595672, 0.38713740074221653, -0.6078966419718931, 0.7552851304157515,
)
# fmt: on


@jax.custom_jvp
def compute_normal_cdf(z: Array) -> Array:
    """Return Φ(z), under a trace."""
    tail = xp.exp(-0.5 * z * z) * _compute_scaled_tail(z)
    return xp.where(z > 0, 1 - tail, tail)


@compute_normal_cdf.defjvp
def _differentiate_cdf(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (z,), (dz,) = primals, tangents
    return compute_normal_cdf(z), _PEAK_DENSITY * xp.exp(-0.5 * z * z) * dz


def compute_log_normal_cdf(z: Array, sign: int = 1) -> Array:
    """Return log Φ(sign·z). Both signs share most of their operations."""
    return _compute_log_and_slope(z, sign)[0] if xp.is_on_host() else _compute_log(z, sign)


def _compute_scaled_tail(z: Array) -> Array:
    """Return exp(z²/2)·Φ(−|z|)."""
    reciprocal = 1 / (xp.abs(z) + _SHIFT)
    return reciprocal * evaluate_polynomial(1 - 2 * _SHIFT * reciprocal, _COEFFICIENTS)


def _compute_log_and_slope(z: Array, sign: int) -> tuple[Array, Array]:
    """Return log Φ and φ/Φ at sign·z."""
    exponent, scaled = -0.5 * z * z, _compute_scaled_tail(z)
    is_upper, scale = sign * z > 0, xp.exp(exponent)
    # One logarithm serves both sides. Beside the exponent, the error of `scaled` − 1 is negligible.
    excess = xp.where(is_upper, -scale * scaled, xp.maximum(scaled, 1e-15) - 1)
    slope = _PEAK_DENSITY * xp.where(is_upper, scale, 1) / xp.where(is_upper, 1 + excess, scaled)
    return xp.log1p(excess) + xp.where(is_upper, 0, exponent), slope


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_pair(z: Array, sign: int) -> tuple[Array, Array]:
    return _compute_log_and_slope(z, sign)


@_compute_pair.defjvp
def _differentiate_pair(sign: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    z, dz = primals[0], tangents[0] if sign > 0 else -tangents[0]
    value, slope = _compute_pair(z, sign)
    # Far below zero the sum cancels, and the curvature is 1 − 1/z² + 6/z⁴.
    is_far = sign * z < -500
    inverse_square = 1 / xp.where(is_far, z * z, 1)
    curvature = slope * xp.where(slope == 0, 0, slope + sign * z)
    curvature = xp.where(is_far, 1 - inverse_square * (1 - 6 * inverse_square), curvature)
    return (value, slope), (slope * dz, -curvature * dz)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_log(z: Array, sign: int) -> Array:
    """A call with a single result, which Taylor arithmetic can expand."""
    return _compute_log_and_slope(z, sign)[0]


@_compute_log.defjvp
def _differentiate_log(sign: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, slope = _compute_pair(*primals, sign)
    return value, (slope if sign > 0 else -slope) * tangents[0]
