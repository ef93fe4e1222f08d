"""NumPy rules for JAX's arithmetic, reductions, linear algebra and control flow.

A rule takes `HostArray` operands, and the primitive's parameters as keyword-only arguments.
`host_slicing` and `host_random` add their rules to `RULES`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special

from jaxreg.arrays import host_control, host_functions, host_linalg
from jaxreg.arrays.host_array import HostArray, map_elements
from jaxreg.arrays.host_functions import where, wrap_unary
from jaxreg.arrays.mode import MODE, UnsupportedOnHostError
from jaxreg.arrays.polynomials import evaluate_polynomial

type Program = Callable[..., list[HostArray]]  # a nested jaxpr, after translation
RULES: dict[str, Callable[..., Any]] = {}


def register_rule(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Register `_apply_<primitive>` under the primitive's name."""
    RULES[rule.__name__.removeprefix("_apply_")] = rule
    return rule


def _convert_signedness(value: HostArray, kind: str) -> HostArray:
    return HostArray(value.data.view(f"{kind}{value.dtype.itemsize}"), value.depth)


def _shift_right(kind: str, value: HostArray, count: HostArray) -> HostArray:
    shifted = _convert_signedness(value, kind) >> _convert_signedness(count, kind)
    return _convert_signedness(shifted, value.dtype.kind)


def _divide(numerator: HostArray, denominator: HostArray) -> HostArray:
    if numerator.dtype.kind in "fc":
        return numerator / denominator
    return (numerator - map_elements(np.fmod, numerator, denominator)) // denominator  # truncates


def _create_complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    """Multiplying by 1j would turn the real part of an infinite value into NaN."""
    result = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, 1j))
    result.real, result.imag = real, imaginary
    return result


def _select_case(index: HostArray, *cases: HostArray) -> HostArray:
    if index.dtype != bool:
        indices = range(len(cases))
        return reduce(lambda result, n: where(index == n, cases[n], result), indices, cases[0])
    true_count = np.count_nonzero(index.data)
    if true_count in (0, index.data.size):  # both cases have the shape and dtype of the result
        return cases[1] if true_count else cases[0]
    return where(index, cases[1], cases[0])


def _compute_sinpi(data: np.ndarray) -> np.ndarray:
    nearest = np.round(data)
    return np.sin(np.pi * (data - nearest)) * (1 - 2 * (nearest % 2))


def _compute_lgamma(data: np.ndarray) -> np.ndarray:
    return special.gammaln(np.where(data == -np.inf, np.inf, data))  # XLA's limit, not SciPy's


def _compute_order_key(data: np.ndarray) -> np.ndarray:
    """Return integers that sort as IEEE 754's total order does, in which NaNs have a rank."""
    if data.dtype.kind != "f":
        return data
    bits = data.view(np.int64)
    return np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)


def _compare_in_total_order(compare: Callable[..., Any], *operands: HostArray) -> HostArray:
    return compare(*map(wrap_unary(_compute_order_key), operands))


def _evaluate_polynomial(x: HostArray, *coefficients: HostArray) -> HostArray:
    value = evaluate_polynomial(x, coefficients[::-1])
    return value if len(coefficients) > 1 else host_functions.broadcast_arrays(value, x)[0]


RULES |= {
    name: getattr(host_functions, name)
    for name in "abs cbrt ceil cos cosh exp exp2 expm1 floor log log1p log2 logistic rsqrt sign "
    "sin sinh sqrt square tan tanh".split()
}
RULES |= {
    f"a{name}": getattr(host_functions, f"arc{name}")
    for name in "cos cosh sin sinh tan tan2 tanh".split()
}
RULES |= {name: getattr(operator, name) for name in "add eq ge gt le lt mul ne neg sub xor".split()}
RULES |= {
    "add_any": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": _divide,
    "pow": partial(map_elements, np.power),
    "rem": partial(map_elements, np.fmod),
    "max": partial(map_elements, np.maximum),
    "min": partial(map_elements, np.minimum),
    "nextafter": partial(map_elements, np.nextafter),
    "real": wrap_unary(np.real),
    "imag": wrap_unary(np.imag),
    "conj": wrap_unary(np.conj),
    "complex": partial(map_elements, _create_complex),
    "is_finite": wrap_unary(np.isfinite),
    "sinpi": wrap_unary(_compute_sinpi),
    "cospi": wrap_unary(lambda data: _compute_sinpi(0.5 - np.abs(data - 2 * np.round(data / 2)))),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "fmuladd": lambda a, b, c: a * b + c,
    "clamp": lambda lower, x, upper: host_functions.clip(x, lower, upper),
    "shift_left": operator.lshift,
    "shift_right_logical": partial(_shift_right, "u"),
    "shift_right_arithmetic": partial(_shift_right, "i"),
    "select_n": _select_case,
    "polynomial": _evaluate_polynomial,
    "cholesky": partial(host_linalg.cholesky, symmetrize_input=False),
    "lgamma": wrap_unary(_compute_lgamma),
    "integer_pow": lambda x, *, y: x ** int(y),
    "convert_element_type": lambda x, *, new_dtype: x.astype(new_dtype),
    "select_result": lambda results, *, index: results[index],
    "sort": lambda *xs, dimension, num_keys: host_functions.sort_by_keys(xs, num_keys, dimension),
}
RULES |= {f"{op}_to": partial(_compare_in_total_order, RULES[op]) for op in ("eq", "le", "lt")}
_SCIPY_NAMES = {
    **{name: name for name in ("digamma", "erf", "erfc", "polygamma", "zeta")},
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "erf_inv": "erfinv",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "regularized_incomplete_beta": "betainc",
}
RULES |= {op: partial(map_elements, getattr(special, name)) for op, name in _SCIPY_NAMES.items()}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "or": "any", "and": "all"}
_ACCUMULATIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _reduce_axes(method: str, value: HostArray, *, axes: Sequence[int]) -> HostArray:
    if method in ("any", "all") and value.dtype != bool:
        raise UnsupportedOnHostError("a bitwise reduction has no NumPy rule")
    return getattr(value, method)(tuple(axes), value.dtype)


def _accumulate(ufunc: np.ufunc, value: HostArray, *, axis: int, reverse: bool) -> HostArray:
    order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
    return HostArray(ufunc.accumulate(value.data[order], axis, value.dtype)[order], value.depth)


def _find_extremum(method: str, value: HostArray, *, axes: tuple, index_dtype: Any) -> HostArray:
    return getattr(value, method)(axes[0]).astype(index_dtype)


RULES |= {f"reduce_{name}": partial(_reduce_axes, method) for name, method in _REDUCTIONS.items()}
RULES |= {f"cum{name}": partial(_accumulate, ufunc) for name, ufunc in _ACCUMULATIONS.items()}
RULES |= {name: partial(_find_extremum, name) for name in ("argmax", "argmin")}


@register_rule
def _apply_replace_nan(value: HostArray, *others: HostArray, jaxpr: Program) -> HostArray:
    """The rule of a call that changes only the NaNs of its first operand."""
    return jaxpr(value, *others)[0] if np.count_nonzero(np.isnan(value.data)) else value


@register_rule
def _apply_round(value: HostArray, *, rounding_method: int) -> HostArray:
    data, rounded = value.data, np.round(value.data)
    if not rounding_method:  # ties go away from zero, and not to even numbers
        truncated = np.trunc(data)
        rounded = np.where(np.abs(data - truncated) == 0.5, truncated + np.sign(data), rounded)
    return HostArray(rounded, value.depth)


@register_rule
def _apply_bitcast_convert_type(value: HostArray, *, new_dtype: np.dtype) -> HostArray:
    if value.dtype.itemsize != new_dtype.itemsize:
        raise UnsupportedOnHostError("a bit cast to another width has no NumPy rule")
    return host_functions.bitcast_convert_type(value, new_dtype)


@register_rule
def _apply_dot_general(
    left: HostArray, right: HostArray, *, dimension_numbers: tuple, preferred_element_type: Any
) -> HostArray:
    def to_matrices(value: HostArray, side: int) -> tuple[HostArray, list[int], list[int]]:
        """Return shape (stack, free, contracted), and the original sizes of the first two."""
        contracted, stacked = (axes[side] for axes in dimension_numbers)
        free = [axis for axis in range(value.ndim) if axis not in (*contracted, *stacked)]
        sizes = [[value.shape[axis] for axis in axes] for axes in (stacked, free, contracted)]
        ordered = value.astype(preferred_element_type or value.dtype)
        ordered = ordered.transpose((*stacked, *free, *contracted))
        return ordered.reshape(*map(math.prod, sizes[not stacked :])), sizes[0], sizes[1]

    (left, stack, rows), (right, _, columns) = to_matrices(left, 0), to_matrices(right, 1)
    return (left @ right.mT).reshape([*stack, *rows, *columns])


@register_rule
def _apply_triangular_solve(
    a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> HostArray:
    matrix = where(np.eye(a.shape[-1], dtype=bool), 1, a) if unit_diagonal else a
    if left_side:
        return host_linalg.solve_triangular(matrix, b, lower, transpose_a)
    return host_linalg.solve_triangular(matrix, b.mT, lower, not transpose_a).mT


@register_rule
def _apply_eigh(matrix: HostArray, *, lower: bool, sort_eigenvalues: bool) -> Sequence[HostArray]:
    triangle = np.tri(matrix.shape[-1], dtype=bool)
    return host_linalg.eigh(where(triangle if lower else triangle.T, matrix, matrix.mT))[::-1]


@register_rule
def _apply_qr(matrix: HostArray, *, pivoting: bool, full_matrices: bool) -> Sequence[HostArray]:
    if pivoting:
        raise UnsupportedOnHostError("a pivoted QR decomposition has no NumPy rule")
    return host_linalg.qr(matrix, "complete" if full_matrices else "reduced")


@register_rule
def _apply_platform_index(*, platforms: Sequence[Any]) -> HostArray:
    index = next(n for n, names in enumerate(platforms) if names is None or "cpu" in names)
    return HostArray(np.int32(index))


@register_rule
def _apply_cond(index: HostArray, *operands: HostArray, branches: list[Program]) -> list[HostArray]:
    first, *others = np.unique(index.data)
    results = branches[first](*operands)
    for other in others:
        results = host_control.select_tree(index == other, branches[other](*operands), results)
    return results


@register_rule
def _apply_while(
    *inputs: Any, cond_jaxpr: Program, cond_nconsts: int, body_jaxpr: Program, body_nconsts: int
) -> list[HostArray]:
    carry_start = cond_nconsts + body_nconsts
    carry = list(inputs[carry_start:])
    # After `jax.vmap` the condition is an array, with an element for each leading index.
    while (active := cond_jaxpr(*inputs[:cond_nconsts], *carry)[0]).data.any():
        MODE.poll()
        updated = body_jaxpr(*inputs[cond_nconsts:carry_start], *carry)
        carry = [
            _select_case(active.reshape(active.shape + (1,) * (old.ndim - active.ndim)), old, new)
            for old, new in zip(carry, updated, strict=True)
        ]
    return carry


@register_rule
def _apply_scan(
    *inputs: HostArray, jaxpr: Program, length: int, reverse: bool, counts: tuple[int, int]
) -> list[HostArray]:
    if not length:
        raise UnsupportedOnHostError("a scan of length 0 has no NumPy rule")
    (constant_count, carry_count), order = counts, slice(None, None, -1 if reverse else 1)

    def run_body(carry: list[HostArray], items: list[HostArray]) -> tuple[list, list]:
        results = jaxpr(*inputs[:constant_count], *carry, *items)
        return results[:carry_count], results[carry_count:]

    initial = list(inputs[constant_count:][:carry_count])
    sequences = [items[order] for items in inputs[constant_count + carry_count :]]
    carry, outputs = host_control.scan(run_body, initial, sequences, length)
    return [*carry, *(output[order] for output in outputs)]
