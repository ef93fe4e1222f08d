"""Weighted least squares on the dummy columns of several factors, in memory linear in the rows.

The factor with the most levels is eliminated exactly. The Schur complement of the others is solved
by conjugate gradients, or by a sparse factorization if the levels are poorly connected.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxreg.models.absorb.graph import StackedFactor, stack_factors
from jaxreg.runtime.hardware import get_worker_count
from jaxreg.runtime.threads import map_in_threads

type Preconditioner = Callable[[np.ndarray], np.ndarray]

_TOLERANCE = 1e-24  # of the squared, scaled residual, for a column of unit norm
_FAILURE_RATIO = 1e6  # to that tolerance, from which a final residual is a failure
_JACOBI_ITERATIONS, _REFINEMENT_ITERATIONS, _TREE_ITERATIONS, _MAX_ITERATIONS = 40, 20, 1000, 10_000
_ENTRIES_PER_ROW, _MIN_ENTRIES = 32, 1 << 23  # the budget of a sparse matrix or its factors
_MIN_THREADED_ROWS = 1 << 17
_OPERATIONS_PER_ENTRY = 16  # of that budget, up to which a factorization is tried first


def remove_effects(weights: np.ndarray, columns: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    """Return the residuals of `columns`, which are by data set, column and row.

    A data set gets NaN if a weighted row is not finite, or if the solver does not converge.
    """
    stacked, residuals = stack_factors(factors), np.array(columns.swapaxes(0, 1), order="C")
    flat = residuals.reshape(len(residuals), -1)
    effects = solve_effects(weights, residuals, stacked)

    def subtract_effects(index: int) -> None:
        for factor, factor_effects in zip(stacked, effects, strict=True):
            flat[index] -= factor_effects[index].take(factor.codes, mode="clip")

    _map_columns(subtract_effects, flat)
    return residuals.swapaxes(0, 1)


def solve_effects(
    weights: np.ndarray, columns: np.ndarray, factors: Sequence[StackedFactor]
) -> list[np.ndarray]:
    """Return one solution for each factor, by column and level.

    `weights` are by data set and row, and `columns` by column, data set and row.
    """
    column_count, dataset_count, _ = columns.shape
    totals, is_valid = weights.sum(axis=1), np.ones(dataset_count, bool)
    if not np.isfinite(totals.sum() + columns.sum()):  # NaN must not reach other data sets
        is_finite = np.isfinite(columns).all(axis=0) & np.isfinite(weights)
        is_valid = (is_finite | (weights == 0)).all(axis=1)
        weights, columns = np.where(is_finite, weights, 0), np.where(is_finite, columns, 0)
        totals = weights.sum(axis=1)
    weights = (weights / np.where(totals > 0, totals, 1)[:, None]).ravel()
    index = int(np.argmax([factor.level_count for factor in factors]))
    largest, others = factors[index], [*factors[:index], *factors[index + 1 :]]
    inverse_totals = _invert_positive(largest.sum_rows(weights))
    flat = columns.reshape(column_count, -1)
    means = _map_columns(lambda j: largest.sum_rows(weights * flat[j]), flat) * inverse_totals
    effects = []
    if others:
        system = _SchurSystem(weights, largest, inverse_totals, others, dataset_count)
        solution, has_converged = system.solve(flat, means)
        is_valid &= has_converged
        means -= (system.cross @ solution).T * inverse_totals
        effects = np.split(solution.T, system.offsets[1:-1], axis=1)
    effects.insert(index, means)
    return [
        np.where(np.repeat(is_valid, values.shape[1] // dataset_count), values, np.nan)
        for values in effects
    ]


def _map_columns(function: Callable[[int], Any], columns: np.ndarray) -> Any:
    """Return `function(index)` for each of the `columns`, from threads if they are long."""
    worker_count = get_worker_count(32 * columns.shape[1])
    is_long = columns.shape[1] >= _MIN_THREADED_ROWS
    function = np.errstate(all="ignore")(function)
    return map_in_threads(function, range(len(columns)), worker_count if is_long else 1)


class _SchurSystem:
    """The normal equations of the `others`, after eliminating the `largest` factor."""

    def __init__(
        self,
        weights: np.ndarray,
        largest: StackedFactor,
        inverse_totals: np.ndarray,
        others: list[StackedFactor],
        dataset_count: int,
    ) -> None:
        from scipy import sparse

        self._weights, self._largest, self._others = weights, largest, others
        self._inverse_totals, self._dataset_count = inverse_totals, dataset_count
        self.offsets = np.cumsum([0, *(factor.level_count for factor in others)])
        self._level_datasets = np.concatenate(
            [np.repeat(np.arange(dataset_count), count // dataset_count) for _, count in others]
        )
        self._totals = np.concatenate([factor.sum_rows(weights) for factor in others])

        def tabulate(first: StackedFactor, second: StackedFactor) -> Any:
            shape = first.level_count, second.level_count
            if first is second:
                return sparse.diags_array(first.sum_rows(weights), format="csr")
            if shape[0] * shape[1] <= 2 * len(weights):  # a dense table needs no sort
                cells = first.codes * shape[1] + second.codes
                table = np.bincount(cells, weights, shape[0] * shape[1])
                return (
                    sparse.csr_array(table.reshape(shape)) if others[1:] else table.reshape(shape)
                )
            indices = tuple(factor.codes.astype(np.int32) for factor in (first, second))
            return sparse.csr_array((weights, indices), shape)  # 32 bits are faster to multiply

        if others[1:]:
            self.cross = sparse.hstack([tabulate(largest, factor) for factor in others], "csr")
            blocks = [[tabulate(first, second) for second in others] for first in others]
            self._gram = sparse.block_array(blocks, format="csr")
        else:
            self.cross, self._gram = tabulate(largest, others[0]), tabulate(*others * 2)
        self._transposed = self.cross.T
        diagonal = self._totals - self._transposed**2 @ inverse_totals
        # The levels that the largest factor spans keep an effect of zero.
        self._inverse_diagonal = _invert_positive(diagonal * (diagonal > 1e-12 * self._totals))

    def solve(self, columns: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the effects by level and column, and whether each data set has converged."""
        targets, scales = np.empty((2, len(self._totals), len(columns)))

        def sum_column(index: int) -> None:
            column = columns[index]
            centered = column - means[index].take(self._largest.codes, mode="clip")
            weighted = self._weights * centered
            sums = [factor.sum_rows(weighted) for factor in self._others]
            # The second term is the rounding error of a column that is constant within levels.
            squares = self._sum_products(weighted, centered)
            squares += 1e-6 * self._sum_products(self._weights * column, column)
            targets[:, index] = np.concatenate(sums)
            scales[:, index] = np.sqrt(np.where(squares > 0, squares, 1))[self._level_datasets]

        _map_columns(sum_column, columns)
        targets /= scales  # so that one tolerance serves all data sets and columns
        solution, residuals = np.zeros_like(targets), targets
        if not self._iterate(solution, residuals, self._scale_levels, _JACOBI_ITERATIONS):
            self._solve_poorly_connected(solution, residuals)
        errors = self._measure_errors(solution, residuals, by_dataset=True)
        return solution * scales, (errors <= _FAILURE_RATIO).all(axis=0)

    def _solve_poorly_connected(self, solution: np.ndarray, residuals: np.ndarray) -> None:
        """Factorize the Schur complement if that is cheap, or if a tree's iterations stall."""
        from scipy import sparse

        cross = sparse.csr_array(self.cross)
        budget = max(_ENTRIES_PER_ROW * len(self._weights), _MIN_ENTRIES)
        product_count = np.sum(np.diff(cross.indptr).astype(float) ** 2)
        iterate = partial(self._iterate, solution, residuals)
        if min(product_count, len(self._totals) ** 2 / self._dataset_count) > budget:
            iterate(self._scale_levels, _MAX_ITERATIONS)
            return
        scaled = cross.multiply(self._inverse_totals[:, None]).tocsr()
        matrix = (self._gram - cross.T @ scaled).tocsr()
        totals = np.where(self._totals > 0, self._totals, 1)
        envelope = _Envelope(matrix, 1e-13 * totals)
        is_cheap = envelope.operation_count <= _OPERATIONS_PER_ENTRY * budget
        if is_cheap and iterate(envelope.factorize(), _REFINEMENT_ITERATIONS, is_exact=True):
            return
        factor_indices = np.repeat(np.arange(len(self._others)), np.diff(self.offsets))
        precondition = _factorize_tree(matrix, 1e-8 * totals, factor_indices)
        if iterate(precondition, _TREE_ITERATIONS):
            return
        if not is_cheap and envelope.entry_count <= budget:
            iterate(envelope.factorize(), _REFINEMENT_ITERATIONS, is_exact=True)
        iterate(precondition, _MAX_ITERATIONS)

    def _iterate(
        self,
        solution: np.ndarray,
        residuals: np.ndarray,
        precondition: Preconditioner,
        max_iterations: int,
        is_exact: bool = False,
    ) -> bool:
        """Update the two arrays by conjugate gradients. Return True if all columns converge.

        If the preconditioner `is_exact`, take its full steps instead: it amplifies rounding error
        in the null space, which leaves the fit unchanged but would distort the step lengths.
        """
        directions, products = np.zeros_like(solution), np.zeros(solution.shape[1])
        for _ in range(max_iterations):
            if not (is_active := self._measure_errors(solution, residuals) > 1).any():
                return True
            steps, previous = precondition(residuals), products
            products = np.einsum("ij,ij->j", residuals, steps) * is_active
            momentum = 0 if is_exact else products * _invert_positive(previous)
            directions = steps + directions * momentum
            means = (self.cross @ directions) * self._inverse_totals[:, None]
            images = self._gram @ directions - self._transposed @ means
            curvatures = np.einsum("ij,ij->j", directions, images)
            lengths = is_active if is_exact else products * _invert_positive(curvatures)
            solution += lengths * directions
            residuals -= lengths * images
        return False

    def _measure_errors(
        self, solution: np.ndarray, residuals: np.ndarray, by_dataset: bool = False
    ) -> np.ndarray:
        """Return each column's squared residual over the tolerance plus its rounding error."""
        squares = residuals**2 * _invert_positive(self._totals)[:, None]
        noise = 1e-29 * solution**2 * self._totals[:, None]
        if not by_dataset:
            return squares.sum(axis=0) / (_TOLERANCE + noise.sum(axis=0))
        sums = [np.bincount(self._level_datasets, column) for column in squares.T]
        return sums / (_TOLERANCE + noise.sum(axis=0))[:, None]

    def _scale_levels(self, residuals: np.ndarray) -> np.ndarray:
        return residuals * self._inverse_diagonal[:, None]

    def _sum_products(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return each data set's inner product of two vectors of rows."""
        return np.vecdot(*(values.reshape(self._dataset_count, -1) for values in (first, second)))


class _Envelope:
    """A matrix in an order that gives it a narrow envelope, which bounds its factors' fill-in."""

    def __init__(self, matrix: Any, ridge: np.ndarray) -> None:
        from scipy import sparse
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        matrix = matrix + sparse.diags_array(ridge)
        degrees = np.diff(matrix.indptr)
        is_dense = degrees > 8 * degrees.mean() + 50  # such as years; they are eliminated last
        order = np.flatnonzero(~is_dense)
        order = order[reverse_cuthill_mckee(matrix[order][:, order], symmetric_mode=True)]
        self._order = order = np.append(order, np.flatnonzero(is_dense))
        self._matrix = matrix = matrix[order][:, order]
        first_columns = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
        heights = np.cumsum(np.bincount(first_columns, minlength=len(order)) - 1.0)
        self.entry_count, self.operation_count = heights.sum(), heights @ heights

    def factorize(self) -> Preconditioner:
        solve, inverse_order = _factorize_symmetric(self._matrix, "NATURAL"), self._order.argsort()
        return lambda residuals: solve(residuals[self._order])[inverse_order]


def _factorize_tree(matrix: Any, ridge: np.ndarray, factor_indices: np.ndarray) -> Preconditioner:
    """Return a solver for the diagonal and a maximum spanning tree within each factor. It has no
    fill-in, and is exact on the chains that are attached to a well-connected core."""
    from scipy import sparse
    from scipy.sparse.csgraph import minimum_spanning_tree

    edges = sparse.triu(matrix, 1, "coo")
    edges.data *= factor_indices[edges.row] == factor_indices[edges.col]
    edges.eliminate_zeros()
    tree = minimum_spanning_tree(edges)  # the entries are negative
    diagonal = sparse.diags_array(matrix.diagonal() + ridge)
    return _factorize_symmetric(tree + tree.T + diagonal, "MMD_AT_PLUS_A")


def _factorize_symmetric(matrix: Any, ordering: str) -> Preconditioner:
    from scipy.sparse.linalg import splu

    return splu(matrix.tocsc(), ordering, 0, options={"SymmetricMode": True}).solve


def _invert_positive(values: np.ndarray) -> np.ndarray:
    """Return the reciprocals, with zero for values that are not positive."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 1e-300)
