"""Testing whether a function treats each row independently, so that rows may be padded or split."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.export

from jaxreg.arrays.types import PyTree
from jaxreg.tracing.config import bypass_trace_caches
from jaxreg.tracing.jaxprs import HOST_CALLBACK, Equation, list_equations
from jaxreg.tracing.length_dependence import record_length_uses

# These keep rows independent whenever every output has the row axis exactly once.
_ROWWISE_PRIMITIVES = frozenset(
    "abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bessel_i0e "
    "bessel_i1e bitcast_convert_type broadcast_in_dim cbrt ceil clamp complex concatenate conj "
    "convert_element_type copy cos cosh cospi digamma div dot_general dynamic_slice eq erf erf_inv "
    "erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p "
    "log2 logistic lt max min mul ne neg not one_minus_square or polygamma polynomial pow real "
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum regularized_incomplete_beta "
    "rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh "
    "sinpi slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack xor "
    "zeta jaxreg_faddeeva".split()
)


@cache
def get_symbolic_row_count() -> Any:
    return jax.export.symbolic_shape("rows")[0]


def is_rowwise(function: Callable[..., Any], *arguments: PyTree) -> bool:
    """Return True if a trace proves that each output row depends only on the same input row.

    The length of the row axis in `arguments` is `get_symbolic_row_count()`.
    """
    row_count = get_symbolic_row_count()
    try:
        with bypass_trace_caches(), record_length_uses(row_count) as length_uses:
            closed = jax.make_jaxpr(lambda *inputs: function(*inputs))(*arguments)
    except Exception:  # it needs the length, for example to match an array that it closes over
        return False
    if length_uses or any(aval.shape[:1] != (row_count,) for aval in closed.out_avals):
        return False
    return all(map(_is_rowwise_equation, list_equations(closed.jaxpr)))


def _is_rowwise_equation(equation: Equation) -> bool:
    name, params, row_count = equation.primitive.name, equation.params, get_symbolic_row_count()
    inputs = [_list_symbolic_lengths(atom) for atom in equation.invars]
    outputs = [_list_symbolic_lengths(atom) for atom in equation.outvars]
    if not any(inputs) and not any(outputs):
        return name != "dim_as_value"
    if name == "scan":  # its body is checked like any other code, unless it runs along the rows
        return isinstance(params["length"], int)
    if name in ("jit", "custom_jvp_call", "custom_vjp_call", "closed_call"):
        return True
    if not all(lengths == [row_count] for lengths in outputs):
        return False
    if name == "gather":  # whole columns of a matrix, or entries of a table with no row axis
        return not inputs[0] or (not inputs[1] and row_count in params["slice_sizes"])
    if name == "reshape":
        return equation.invars[0].aval.shape[0] == equation.outvars[0].aval.shape[0] == row_count
    return name in _ROWWISE_PRIMITIVES or name == HOST_CALLBACK  # whose batch axis has the rows


def _list_symbolic_lengths(atom: Any) -> list[Any]:
    return [size for size in getattr(atom.aval, "shape", ()) if not isinstance(size, int)]
