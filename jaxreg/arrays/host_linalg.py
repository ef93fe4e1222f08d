"""NumPy's side of the linear algebra in `xp`. As in JAX, a failure gives NaN and does not raise."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxreg.arrays import host_functions
from jaxreg.arrays.batch_axes import broadcast_batch_shapes, rotate_axes
from jaxreg.arrays.host_array import HostArray, as_host_array, get_depth

_MAX_LOOP_SIZE = 24
# Beyond this, a triangular solver is worth SciPy's import, and its second pool of BLAS threads.
_MAX_GENERAL_SOLVE_SIZE = 400


def matmul(left: Any, right: Any) -> HostArray:
    return as_host_array(left) @ right


def inner(vector: Any, matrix: Any) -> HostArray:
    return as_host_array(matrix) @ vector


def einsum(subscripts: str, *operands: HostArray) -> HostArray:
    batched = subscripts.replace(",", "...,").replace("->", "...->") + "..."
    return HostArray(np.einsum(batched, *(item.data for item in operands)), get_depth(operands))


def norm(value: HostArray, axis: int | None = None, keepdims: bool = False) -> HostArray:
    return (value**2).sum(axis, keepdims=keepdims) ** 0.5


def block_diag(*blocks: Any) -> HostArray:
    ends = np.cumsum([block.shape[1] for block in blocks])
    rows = [
        host_functions.pad(block, ((0, 0), (end - block.shape[1], ends[-1] - end)))
        for block, end in zip(blocks, ends, strict=True)
    ]
    return host_functions.concatenate(rows)


def cholesky(matrix: Any, symmetrize_input: bool = True) -> HostArray:
    symmetric = (matrix + matrix.mT) / 2 if symmetrize_input else matrix
    if not _is_large_batch(symmetric):
        return apply_lapack(np.linalg.cholesky, symmetric)[0]
    data, factor = symmetric.data, np.zeros(symmetric.data.shape)
    for j in range(len(data)):
        column = data[j:, j] - np.einsum("ik...,k...->i...", factor[j:, :j], factor[j, :j])
        np.divide(column, np.sqrt(column[0]), factor[j:, j])
    return HostArray(factor, symmetric.depth)


def eigh(matrix: Any) -> tuple[HostArray, ...]:
    return apply_lapack(np.linalg.eigh, (matrix + matrix.mT) / 2)


def pinv(matrix: Any, hermitian: bool) -> HostArray:
    cutoff = 10 * max(matrix.shape) * np.finfo(float).eps  # JAX's default
    return apply_lapack(partial(np.linalg.pinv, rtol=cutoff, hermitian=hermitian), matrix)[0]


def qr(matrix: Any, mode: Any = "reduced") -> Any:
    factors = apply_lapack(partial(np.linalg.qr, mode=mode), matrix)
    return factors[0] if mode == "r" else factors


def solve(matrix: Any, values: Any) -> HostArray:
    return _solve(np.linalg.solve, as_host_array(matrix), as_host_array(values))


def solve_triangular(matrix: Any, values: Any, lower: bool, transpose: bool = False) -> HostArray:
    matrix, values = as_host_array(matrix), as_host_array(values)
    matrix, lower = (matrix.mT, not lower) if transpose else (matrix, lower)
    if _is_large_batch(matrix):
        order = slice(None, None, 1 if lower else -1)
        return _substitute_forward(matrix[order, order], values[order])[order]
    if matrix.shape[-1] > _MAX_GENERAL_SOLVE_SIZE:
        from scipy import linalg

        solver = partial(linalg.solve_triangular, lower=lower, check_finite=False)
        return _solve(solver, matrix, values)
    if lower:  # reversed, it is upper triangular, where LU does not pivot and only substitutes
        return _solve(_solve_reversed, matrix, values)
    return _solve(lambda factor, columns: np.linalg.solve(np.triu(factor), columns), matrix, values)


def _solve_reversed(factor: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.linalg.solve(np.tril(factor)[..., ::-1, ::-1], columns[..., ::-1, :])[..., ::-1, :]


def _is_large_batch(matrix: HostArray) -> bool:
    """Return True if a loop over the columns is cheaper than a LAPACK call for each matrix."""
    max_size = min(math.prod(matrix.batch_shape) / 4, _MAX_LOOP_SIZE)
    return matrix.ndim == 2 and 0 < len(matrix) <= max_size


def _substitute_forward(factor: HostArray, values: HostArray) -> HostArray:
    batch_shape = broadcast_batch_shapes([factor, values])
    lower, targets = (array.expand_data(len(batch_shape)) for array in (factor, values))
    solution = np.empty(values.shape + batch_shape)
    for i in range(len(lower)):
        partial_sum = np.einsum("k...,k...->...", lower[i, :i], solution[:i])
        np.divide(targets[i] - partial_sum, lower[i, i], solution[i])
    return HostArray(solution, len(batch_shape))


def _solve(solver: Callable[..., Any], matrix: HostArray, values: HostArray) -> HostArray:
    if values.ndim == matrix.ndim - 1:
        return _solve(solver, matrix, values[..., None])[..., 0]
    return apply_lapack(solver, matrix, values)[0]


def apply_lapack(function: Callable[..., Any], *operands: Any) -> tuple[HostArray, ...]:
    depth = get_depth(operands)
    stacks = [as_host_array(operand).to_batch_first(depth) for operand in operands]
    results = _call_or_nan(function, stacks)
    return tuple(HostArray(rotate_axes(result, depth), depth) for result in results)


def _call_or_nan(function: Callable[..., Any], stacks: list[np.ndarray]) -> list[np.ndarray]:
    """Return the results on stacks of matrices, with NaN for each matrix on which it fails."""
    try:
        results = function(*stacks)
        return list(results) if isinstance(results, tuple) else [results]
    except np.linalg.LinAlgError:
        pass
    stack_shape = np.broadcast_shapes(*(stack.shape[:-2] for stack in stacks))
    if not stack_shape:
        identities = [np.eye(*stack.shape) for stack in stacks]
        return [np.full_like(result, np.nan) for result in _call_or_nan(function, identities)]
    stacks = [np.broadcast_to(stack, stack_shape + stack.shape[-2:]) for stack in stacks]
    parts = [_call_or_nan(function, list(matrices)) for matrices in zip(*stacks, strict=True)]
    return [np.stack(results) for results in zip(*parts, strict=True)]
