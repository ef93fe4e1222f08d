"""Log-gamma differences in plain arithmetic, so that they are fast to differentiate twice."""

import math
from typing import Any

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar

_SHIFT = 8  # Stirling's series is accurate to 1e-14 for arguments of at least this size


def log1p_ratio(x: Array) -> Array:
    """Return log(1 + x) / x, smooth through zero."""
    is_small = xp.abs(x) < 0.01
    series: Any = 0.0
    for power in range(9, 0, -1):
        series = 1 / power - x * series
    safe = xp.where(is_small, 1, x)
    return xp.where(is_small, series, xp.log1p(safe) / safe)


def compute_log_rising_factorial(count: Array, alpha: Scalar) -> Array:
    """Return log Γ(count + θ) − log Γ(θ) − count·log θ for θ = 1/alpha; smooth at alpha = 0."""
    inverse = alpha / (1 + _SHIFT * alpha)  # 1 / (θ + shift)
    ratio = count * inverse
    product = math.prod(1 + count * (alpha / (1 + k * alpha)) for k in range(_SHIFT))
    return (
        count * (log1p_ratio(ratio) - 1 + xp.log1p(_SHIFT * alpha))
        + (count - 0.5) * xp.log1p(ratio)
        + _compute_stirling_error(inverse / (1 + ratio))
        - _compute_stirling_error(inverse)
        - xp.log(product)
    )


def compute_log_factorial_excess(count: Array) -> Array:
    """Return log(count!) − count·log(count) + count, without the cancellation at large counts."""
    is_small = count < _SHIFT
    shifted = xp.where(is_small, count + _SHIFT, count)
    logarithm = xp.log(shifted)
    excess = (math.log(2 * math.pi) + logarithm) / 2 + _compute_stirling_error(1 / shifted)
    product = math.prod(count + k for k in range(1, _SHIFT + 1))
    correction = shifted * logarithm - _SHIFT - xp.log(product) - xlogy(count, count)
    return excess + xp.where(is_small, correction, 0)


def compute_poisson_half_deviance(count: Array, mean: Array) -> Array:
    return xlogy(count, count / mean) - (count - mean)


def xlogy(factor: Array, value: Array) -> Array:
    """Return factor·log(value), or zero where `factor` is zero."""
    return factor * xp.log(xp.where(factor == 0, 1, value))


def _compute_stirling_error(inverse: Scalar) -> Array:
    """Return log(z!) − log(√(2πz)·(z/e)^z), given 1/z."""
    series: Any = 0.0
    for coefficient in (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = coefficient + inverse**2 * series
    return inverse * series
