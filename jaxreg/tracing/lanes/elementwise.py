"""The elementwise primitives that a kernel may contain, in forms that LLVM vectorizes.

One call of a library function would make a whole kernel scalar. A primitive that XLA expands
late, such as `lgamma`, would abort the compiler there. Both kinds stay outside kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.arrays.polynomials import evaluate_polynomial
from jaxreg.arrays.types import Array
from jaxreg.tracing.jaxprs import Equation
from jaxreg.tracing.normal_tail import compute_normal_cdf

COSTLY_PRIMITIVES = set("cos erfc exp expm1 log log1p logistic sin tanh".split())
LIBRARY_CALLS = set(
    "acos asin atan atan2 cbrt cos cosh erf erfc expm1 pow sin sinh tan tanh".split()
)
_PLAIN_PRIMITIVES = set(
    "abs add add_any and bitcast_convert_type clamp convert_element_type div eq floor ge gt "
    "integer_pow is_finite le lt max min mul ne neg not or rsqrt select_n shift_left "
    "shift_right_logical sign sqrt square sub xor".split()
)
# Their sum is π/2. The first two have 33 bits, so their products with up to 2²⁰ turns are exact.
_HALF_PI_PARTS = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_MANTISSA_BITS = 52
_LOWEST_MANTISSA = np.float64(math.sqrt(0.5)).view(np.int64)
_ONE = np.float64(1).view(np.int64)
_INTEGER_BASE = np.float64(2**_MANTISSA_BITS)  # its last bit has the value 1


def is_vectorizable(equation: Equation) -> bool:
    name, first, result = equation.primitive.name, equation.invars[:1], equation.outvars[0].aval
    is_resized = name == "bitcast_convert_type" and first[0].aval.shape != result.shape
    return name in _PLAIN_PRIMITIVES | COSTLY_PRIMITIVES and not is_resized


def apply_primitive(primitive: Any, params: tuple, *operands: Array) -> Array:
    return primitive.bind(*operands, **dict(params))


def apply_vectorized(primitive: Any, params: tuple, *operands: Array) -> Array:
    """Like `apply_primitive`, without the functions for which XLA emits calls on the CPU."""
    if replacement := _REPLACEMENTS.get(primitive.name):
        return replacement(*operands)
    return apply_primitive(primitive, params, *operands)


def compute_log(value: Array, excess: Array | None = None) -> Array:
    """Return log(value), to two units in the last place. `excess` is value − 1 before rounding."""
    # value = 2^exponent · (1 + fraction), with 1 + fraction between √½ and √2
    bits = lax.bitcast_convert_type(value, np.int64) + (_ONE - _LOWEST_MANTISSA)
    biased = lax.shift_right_logical(bits, jnp.full_like(bits, _MANTISSA_BITS))
    exponent = _to_float(biased | _INTEGER_BASE.view(np.int64)) - (_INTEGER_BASE + 1023)
    fraction: Any = _to_float((bits & (2**_MANTISSA_BITS - 1)) + _LOWEST_MANTISSA) - 1
    fraction = fraction if excess is None else lax.select(exponent == 0, excess, fraction)
    # log(1 + fraction) = 2·artanh(ratio), and 2·ratio = fraction − ratio·fraction
    ratio = fraction / (2 + fraction)
    square = ratio * ratio
    series = evaluate_polynomial(square, [2 / power for power in range(21, 1, -2)])
    result = exponent * math.log(2) + (fraction - ratio * (fraction - square * series))
    limit = lax.select(value == 0, jnp.full_like(value, -np.inf), jnp.full_like(value, np.nan))
    return lax.select(value > 0, lax.select(value < np.inf, result, value), limit)


def compute_expm1(x: Array) -> Array:
    series = evaluate_polynomial(x, [1 / math.factorial(power) for power in range(14, 0, -1)])
    return lax.select(abs(x) < 0.4, x * series, lax.exp(x) - 1)


def compute_tanh(x: Array) -> Array:
    excess = compute_expm1(-2 * abs(x))
    return lax.sign(x) * (-excess / (2 + excess))


def compute_sine(x: Array, quarter_turns: int) -> Array:
    """Return sin(x + quarter_turns·π/2). Beyond |x| = 1e6, the error is that of rounding x."""
    turns = lax.floor(x * (2 / math.pi) + 0.5)
    angle = x
    for part in _HALF_PI_PARTS:
        angle = angle - turns * part
    angle = lax.clamp(-1.0, angle, 1.0)  # rounding leaves no digit of the angle of a huge x
    terms = [(-1) ** (power // 2) / math.factorial(power) for power in range(17, -1, -1)]
    sine = angle * evaluate_polynomial(angle * angle, terms[::2])
    cosine = evaluate_polynomial(angle * angle, terms[1::2])
    quadrant = turns + quarter_turns - 4 * lax.floor((turns + quarter_turns) / 4)
    value = lax.select(abs(quadrant - 2) == 1, cosine, sine)
    return lax.select(quadrant >= 2, -value, value)


def _to_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, np.float64)


_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "cos": lambda x: compute_sine(x, 1),
    "erfc": lambda x: 2 * compute_normal_cdf(-math.sqrt(2) * x),
    "expm1": compute_expm1,
    "log": compute_log,
    "log1p": lambda x: compute_log(1 + x, x),
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    # XLA would turn 1 / sqrt(x) back into rsqrt. The reciprocal of a huge negative x would be -0.
    "rsqrt": lambda x: lax.sqrt(lax.select(x < 0, x, 1 / x)),
    "sin": lambda x: compute_sine(x, 0),
    "square": lambda x: x * x,
    "tanh": compute_tanh,
}
