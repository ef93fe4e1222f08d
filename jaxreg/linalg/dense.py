"""Small dense linear algebra that stays fast under vmap.

A batched LAPACK call or matrix product costs more than a whole fit of a few parameters, so
small sizes use elementwise operations, which vectorize across the batch.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.linalg.reductions import add_all

_MAX_ELEMENTWISE_SIZE = 16  # the largest column count that uses elementwise operations
_MAX_ELIMINATED_SIZE = 32  # likewise for a factorization
# A column is aliased if earlier ones reproduce it to 1 part in this many, cancellation included.
_ALIASING_RATIO = 1e12


class Inverse(NamedTuple):
    """An inverse as root·rootᵀ, with zero rows and columns for fixed and aliased parameters."""

    root: Array
    aliased: Array  # a mask of the parameters
    null: Array  # column j: the null vector that belongs to aliased parameter j, or zeros


def apply_inverse(root: Array, vector: Array) -> tuple[Array, Array]:
    """Return H⁻¹v and vᵀH⁻¹v, where H⁻¹ is root·rootᵀ."""
    whitened = matvec(root.T, vector)
    return matvec(root, whitened), xp.sum(whitened**2)


def matvec(matrix: Array, vector: Array) -> Array:
    """Return matrix @ vector."""
    if matrix.shape[1] > _MAX_ELEMENTWISE_SIZE or xp.targets_numpy():
        return matrix @ vector
    return add_all(matrix[:, j] * vector[j] for j in range(matrix.shape[1]))


def get_diagonal(matrix: Array) -> Array:
    if xp.is_on_host():
        return matrix.diagonal()
    return xp.sum(xp.where(xp.eye(len(matrix), dtype=bool), matrix, 0), axis=0)


def compute_column_norms(matrix: Array, xp: ModuleType = xp) -> Array:
    """Return Euclidean norms, even where the squares overflow, as those of exp(rate·year) do."""
    if xp is np:
        squares = np.einsum("i...,i...->...", matrix, matrix)
        if np.all((squares > 1e-280) & (squares < np.inf)):
            return np.sqrt(squares)
    largest = xp.max(xp.abs(matrix), axis=0)
    return largest * xp.sqrt(xp.sum((matrix / xp.where(largest == 0, 1, largest)) ** 2, axis=0))


def unpack_symmetric(packed: Array, size: int) -> Array:
    """Return the symmetric matrix whose lower triangle, row by row, is `packed`."""
    row, column = np.indices((size, size))
    high, low = np.maximum(row, column), np.minimum(row, column)
    return packed[high * (high + 1) // 2 + low]


def compute_qr_factor(matrix: Array) -> Array:
    """Return the square R of a QR decomposition, for which RᵀR = matrixᵀ·matrix."""
    row_count, size = matrix.shape
    matrix = matrix if row_count >= size else xp.pad(matrix, ((0, size - row_count), (0, 0)))
    return xp.linalg.qr(matrix, mode="r")


def compute_inverse_cholesky(matrix: Array, identity: Array) -> Array:
    """Return the upper triangular root of the inverse; NaN unless `matrix` is positive definite."""
    size = len(matrix)
    if size > _MAX_ELIMINATED_SIZE or xp.targets_numpy():
        lower = xp.linalg.cholesky(matrix, symmetrize_input=False)
        return xp.solve_triangular(lower, identity, lower=True).T
    index = xp.arange(size)

    def eliminate_row(j: Array, work: Array) -> Array:
        """Column operations in place: a row of the identity replaces the eliminated row."""
        row, scale = work[j], xp.rsqrt(work[j, j])
        is_pivot = index[:, None] == j
        column = xp.where(is_pivot, 1, work[:, j, None])
        work = xp.where(is_pivot, 0, work)
        reduced = xp.where(index > j, work - column * (row * scale * scale), work)
        return xp.where(index == j, column * scale, reduced)

    return xp.fori_loop(0, size, eliminate_row, matrix)


def invert_semidefinite(matrix: Array, fixed_mask: Array, column_norms: Array) -> Inverse:
    """Invert a positive semidefinite matrix, omitting the fixed and the aliased parameters.

    A parameter is aliased if its pivot is negligible relative to its entry of `column_norms`.
    """
    size = len(matrix)
    if not size:
        return Inverse(matrix, fixed_mask, matrix)

    def get_pivot_row(j: Array, work: Array, column: Array) -> tuple[Array, Array]:
        row = work[j]
        return row, ~(row[j] * _ALIASING_RATIO > xp.sum(column[size:] ** 2))

    scales = xp.where(column_norms > 0, column_norms, 1)
    scaled = xp.where(fixed_mask | fixed_mask[:, None], 0, matrix / scales / scales[:, None])
    return _eliminate_columns(scaled, scales, fixed_mask, get_pivot_row, 1e-5)


def invert_by_gram_schmidt(matrix: Array, fixed_mask: Array) -> Inverse:
    """Invert matrixᵀ·matrix by modified Gram–Schmidt. The columns at `fixed_mask` must be zero."""
    row_count, scales = len(matrix), xp.max(xp.abs(matrix), axis=0)

    def compute_pivot_row(j: Array, work: Array, column: Array) -> tuple[Array, Array]:
        products = xp.sum(column[:row_count] * work[:row_count], axis=0)
        return products, products[j] * _ALIASING_RATIO**2 <= xp.sum(column[row_count:] ** 2)

    scales = xp.where(scales == 0, 1, scales)
    return _eliminate_columns(matrix / scales, scales, fixed_mask, compute_pivot_row, 1e-7)


def _eliminate_columns(
    scaled: Array, scales: Array, fixed_mask: Array, get_pivot_row: Callable, tolerance: float
) -> Inverse:
    """Apply column operations to `scaled` and to an identity below it, which becomes the root.

    `get_pivot_row` returns row j of the reduced Gram matrix, and True if its pivot is negligible.
    Columns go in order, so the later of two aliased ones is dropped. Entries of a null vector below
    `tolerance` times its largest count as rounding error.
    """
    size, index = len(scales), xp.arange(len(scales))

    def eliminate_column(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (work, dropped_mask), column = carry, carry[0][:, j, None]
        row, is_dropped = get_pivot_row(j, work, column)
        scale = xp.where(is_dropped, 1, xp.rsqrt(row[j]))
        work = work - column * xp.where((index > j) & ~is_dropped, row * scale * scale, 0)
        return xp.where(index == j, column * scale, work), dropped_mask | (index == j) & is_dropped

    work = xp.concatenate([scaled, xp.eye(size)])
    work, dropped_mask = xp.fori_loop(0, size, eliminate_column, (work, xp.zeros(size, bool)))
    basis, aliased = work[len(scaled) :], dropped_mask & ~fixed_mask
    is_significant = xp.abs(basis) > tolerance * xp.max(xp.abs(basis), axis=0)
    null, root = xp.where(aliased & is_significant, basis, 0), xp.where(dropped_mask, 0, basis)
    return Inverse(root / scales[:, None], aliased, null / scales[:, None])
