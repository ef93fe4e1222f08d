"""Elimination of the random effects by QR decomposition, in the notation of `elimination`.

Subtracting cross-products loses twice as many digits as the ratio of the effects' standard
deviation to the errors' has. This slower form loses half as many.
"""

import operator
from typing import NamedTuple

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.grouping import sum_by_group
from jaxreg.models.mixed import elimination
from jaxreg.models.mixed.elimination import (
    CrossProducts,
    DenseProducts,
    Elimination,
    FactorDesign,
    LevelFactor,
)
from jaxreg.profiled.problem import compute_cholesky_by_qr

_DEPENDENCE_TOLERANCE = 1e-22  # the fraction of a column's squared norm that earlier columns leave
_NULL_EIGENVALUE = 1e-11  # of a matrix of cross-products whose diagonal was at most 1


class ReducedRows(NamedTuple):
    """[Z D A] after an orthogonal transformation, without its rows of zeros."""

    levels: list[Array]  # (groups, effects, columns of the level, the outer levels, D and A)
    dense: Array | None  # the other rows in which D is not zero, without Z
    residual: Array  # the R factor of the part of A that neither Z nor D explains


def reduce_rows(products: CrossProducts, rows: elimination.ScaledRows) -> ReducedRows:
    others, row_scale = rows.others, xp.sqrt(rows.counts * rows.copies)[:, None]
    bases = _orthonormalize_levels(rows.levels, rows.counts)

    def project_rows(values: Array) -> tuple[list[Array], Array]:
        """Return the coordinates in the bases of each level's groups, and the residuals."""
        coordinates = []
        for basis in bases:
            coordinates.append(basis.multiply_transposed(values * rows.counts[:, None]))
            values = values - basis.multiply(coordinates[-1])
        return coordinates, values

    (between, within), dense_rows = project_rows(rows.data), None
    if products.dense is not None:
        crosses = [basis.cross_multiply(others, rows.counts) for basis in bases]
        between = [xp.concatenate(pair, axis=2) for pair in zip(crosses, between, strict=True)]
        cross = elimination.flatten_stacks(crosses)
        root, inverse = _factorize_within_products(products.dense, cross)
        explained = xp.zeros((len(root), rows.data.shape[1]))
        for _ in range(2):  # the second pass removes the rounding error of the normal equations
            step = inverse.T @ elimination.multiply_dense_transposed(others, within * row_scale**2)
            explained += step
            within = project_rows(within - elimination.multiply_dense(others, inverse @ step))[1]
        dense_rows = xp.concatenate([root, explained], axis=1)
    levels = []
    for index, basis in enumerate(bases):
        columns = xp.hstack([design.columns for design in rows.levels[index:]])
        coordinates = basis.multiply_transposed(columns * rows.counts[:, None])
        levels.append(xp.concatenate([coordinates, between[index]], axis=2))
    return ReducedRows(levels, dense_rows, linalg.compute_qr_factor(within * row_scale))


def eliminate_effects_by_qr(
    rows: ReducedRows, products: CrossProducts, lambdas: list, capacities: list[int], ridge: Array
) -> tuple[Elimination, Array]:
    """Return the elimination with `ridge`² added to the diagonal of AᵀV⁻¹A, and the upper Cholesky
    factor of that matrix."""
    level_count, width = len(rows.levels), len(ridge)
    dense_size = 0 if rows.dense is None else len(rows.dense)
    # With Λ = top·triangle, and `bottom` the inverse of `triangle`, the dense block's columns keep
    # a bounded norm. Otherwise their derivatives would be large, and would cancel.
    decompositions = [_decompose_lambda(matrix) for matrix in lambdas[level_count:]]
    tops, bottoms, triangles = ([parts[k] for parts in decompositions] for k in range(3))

    def scale_dense(matrix: Array, blocks: list[Array], start: int = 0) -> Array:
        """Return `matrix` with the columns of D, from `start`, times a block for each factor."""
        if not dense_size:
            return matrix
        flat, stop = matrix.reshape(-1, matrix.shape[-1]), start + dense_size
        scaled = elimination.apply_dense_lambdas(
            flat[:, start:stop].T, blocks, capacities[level_count:]
        )
        return xp.hstack([flat[:, :start], scaled.T, flat[:, stop:]]).reshape(matrix.shape)

    # The remaining rows of each eliminated level are passed on to the enclosing groups.
    stacks: list[Array] = []
    factors, log_determinant = [], xp.zeros(())
    for index, (level, stack) in enumerate(zip(products.levels, rows.levels, strict=True)):
        matrix, outer_lambdas = lambdas[index], lambdas[index + 1 : level_count]
        size, outer_size = len(matrix), sum(map(len, outer_lambdas))
        stacks.append(scale_dense(stack, tops, size + outer_size))
        stacks = [xp.concatenate([s[:, :, :size] @ matrix, s[:, :, size:]], axis=2) for s in stacks]
        prior = xp.broadcast_to(np.eye(size, stack.shape[2]), stack.shape)
        stacks[-1] = xp.concatenate([stacks[-1], prior], axis=1)
        codes = [inner.ancestors[index - j - 1] for j, inner in enumerate(products.levels[:index])]
        _, upper, stacks = _orthogonalize_stacks(stacks, codes, size)
        lower, coupling = upper[:, :, :size].swapaxes(1, 2), upper[:, :, size:]
        logs = sum(xp.log(lower[:, j, j]) for j in range(size))
        log_determinant += 2 * xp.sum(level.copies * logs)
        outer = elimination.scale_outer_columns(coupling, outer_lambdas)
        dense = scale_dense(coupling[:, :, outer_size:-width], triangles)
        factors.append(LevelFactor(lower, xp.concatenate([outer, dense], axis=2), level.ancestors))

    pairs = zip(stacks, products.levels, strict=True)
    blocks = [
        elimination.flatten_stacks([s * xp.sqrt(each.copies)[:, None, None] for s, each in pairs]),
        xp.pad(xp.concatenate([rows.residual, xp.diag(ridge)]), ((0, 0), (dense_size, 0))),
    ]
    if products.dense is None or rows.dense is None:
        root = compute_cholesky_by_qr(xp.concatenate(blocks))
        return Elimination(factors, None, log_determinant, root.T @ root), root
    copy_roots = xp.sqrt(xp.where(products.dense.copies > 0, products.dense.copies, 1))
    dense_prior = xp.pad(xp.diag(copy_roots), ((0, 0), (0, width)))
    blocks += [scale_dense(rows.dense, tops), scale_dense(dense_prior, bottoms)]
    triangle = compute_cholesky_by_qr(xp.concatenate(blocks))
    root = triangle[dense_size:, dense_size:]
    dense_lower = scale_dense(triangle[:dense_size, :dense_size], triangles).T / copy_roots
    log_determinant += 2 * products.dense.copies @ xp.log(dense_lower.diagonal())
    return Elimination(factors, dense_lower, log_determinant, root.T @ root), root


def _orthogonalize_stacks(
    stacks: list[Array], codes: list[Array], column_count: int
) -> tuple[Array, Array, list[Array]]:
    """Apply modified Gram–Schmidt to the first `column_count` columns of each group's rows.

    The last stack has one matrix for each group. `codes` assign the matrices of each other stack
    to those groups. Return the last stack's rows of the orthonormal basis, all columns'
    coordinates in that basis, and the other columns' residuals.
    """

    def sum_rows(terms: list[Array]) -> Array:
        *inner_sums, total = (xp.sum(term, axis=1) for term in terms)
        for sums, indices in zip(inner_sums, codes, strict=True):
            total = total.at[indices].add(sums)
        return total

    def broadcast_rows(values: Array) -> list[Array]:
        return [*(values[indices][:, None] for indices in codes), values[:, None]]

    basis, coordinates = [], []
    for index in range(column_count):
        columns = [stack[:, :, :1] for stack in stacks]
        scales = broadcast_rows(xp.rsqrt(sum_rows([column**2 for column in columns])))
        columns = list(map(operator.mul, columns, scales))
        row = sum_rows(list(map(operator.mul, columns, stacks)))
        triples = zip(stacks, columns, broadcast_rows(row), strict=True)
        stacks = [(stack - column * weights)[:, :, 1:] for stack, column, weights in triples]
        basis.append(columns[-1])
        coordinates.append(xp.pad(row, ((0, 0), (index, 0))))
    return xp.concatenate(basis, axis=2), xp.stack(coordinates, axis=1), stacks


def _decompose_lambda(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the two halves of Q, and R, in the QR decomposition of Λ above the identity."""
    size = len(matrix)
    stack = xp.concatenate([matrix, xp.eye(size)])[None]
    basis, triangle, _ = _orthogonalize_stacks([stack], [], size)
    return basis[0, :size], basis[0, size:], triangle[0]


def _orthonormalize_levels(designs: list[FactorDesign], counts: Array) -> list[FactorDesign]:
    """Return orthonormal columns for each group, with zeros for the dependent ones. They are also
    orthogonal to those of the groups within it."""

    def sum_products(design: FactorDesign, left: Array, right: Array) -> Array:
        return sum_by_group(counts * left * right, design.codes, design.capacity)[design.codes]

    bases, earlier = [], list[tuple[FactorDesign, Array]]()
    for design in designs:
        for original in design.columns.T:
            column = original
            for owner, previous in earlier * 2:  # a second pass keeps the orthogonality
                column = column - previous * sum_products(owner, previous, column)
            squares, norms = (sum_products(design, each, each) for each in (column, original))
            is_independent = squares > _DEPENDENCE_TOLERANCE * norms
            earlier.append((design, xp.where(is_independent, column * xp.rsqrt(squares), 0)))
        columns = [column for _, column in earlier[-design.columns.shape[1] :]]
        bases.append(design._replace(columns=xp.stack(columns, axis=1)))
    return bases


def _factorize_within_products(dense: DenseProducts, cross: Array) -> tuple[Array, Array]:
    """Return F and its pseudo-inverse, where FᵀF is DᵀD after projecting out Z. `cross` is D in
    the basis of Z. Eigenvalues that are rounding error become exact zeros."""
    norms = xp.sqrt(dense.dd.diagonal())
    norms = xp.where(norms > 0, norms, 1)
    eigenvalues, vectors = xp.linalg.eigh((dense.dd - cross.T @ cross) / norms / norms[:, None])
    roots = xp.sqrt(xp.where(eigenvalues > _NULL_EIGENVALUE, eigenvalues, 0))
    norms = norms * xp.sqrt(xp.where(dense.copies > 0, dense.copies, 1))
    inverse = vectors * xp.where(roots > 0, 1 / roots, 0) / norms[:, None]
    return roots[:, None] * vectors.T * norms, inverse
