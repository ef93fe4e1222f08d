"""Passes over a design with many columns, on the CPU.

XLA has no symmetric matrix product, and takes twice as long as BLAS. So the problem gives only
each row's derivatives with respect to its predictor, and BLAS multiplies them with the design.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise, starmap
from typing import Any, Self

import jax
import numpy as np

from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends.chunks import split_range
from jaxreg.backends.interface import find_design
from jaxreg.backends.row_blocks import MAX_CACHED_SIZE, BlockBuilder
from jaxreg.core.problem import Problem
from jaxreg.regression.problem import RegressionProblem
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.runtime.threads import check_cancelled
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel

_MIN_COLUMNS = 96
_BLOCK_SIZE = 1 << 22  # numbers
_MIN_BLOCK_ROWS = 2048
_STRIP_ROWS = 2048  # that are weighted at once

_add_trees = partial(jax.tree.map, np.add)


def is_wide_glm(problem: Problem, param_count: int) -> bool:
    """Return True if `BlasEvaluator` supports `problem` and is faster for it."""
    is_plain = problem.traits.is_standard_glm and not problem.auxiliary_count
    is_wide = param_count >= _MIN_COLUMNS and find_design(problem) is not None
    return is_plain and is_wide and not hardware.is_on_accelerator()


class BlasEvaluator:
    """Sums the derivatives of a GLM over the blocks that `build(rows)` builds."""

    def __init__(self, build: BlockBuilder, row_count: int, param_count: int) -> None:
        self._build, self.row_count = build, row_count
        self._block_rows = max(_BLOCK_SIZE // param_count, _MIN_BLOCK_ROWS)
        self._cached_row_count = MAX_CACHED_SIZE // param_count
        self._cached_blocks: dict[int, _Block] = {}  # by first row

    @np.errstate(all="ignore")
    def sum_derivatives(
        self, params: Array, convex: Scalar, stride: int = 1, dtype: Any = np.float64
    ) -> tuple[ConvergenceScale, QuadraticModel, Array]:
        """Return the sums for Newton's method, and bounds on the columns' absolute values.

        The curvature is estimated from one row in `stride`, and `dtype` is the least precision of
        all products. The bounds are valid only if the curvature is exact.
        """
        min_weights = []

        def evaluate_block(block: _Block) -> tuple[ConvergenceScale, QuadraticModel]:
            scale, model = block.run_on_rows(_differentiate_rows, params, dtype, convex)
            weights, is_active = model.curvature, block.rows.dataset.counts > 0
            min_weights.append(weights.min(where=is_active, initial=np.inf))
            curvature = block.compute_gram(weights, stride, dtype)
            gradient = block.rmatvec(model.gradient, dtype)
            return scale, QuadraticModel(model.objective, gradient, curvature)

        scale, model = reduce(_add_trees, map(evaluate_block, self._iterate_blocks()))
        min_weight = np.min(min_weights)  # no row's term exceeds the diagonal, if none is negative
        return scale, model, np.sqrt(model.curvature.diagonal() / np.maximum(min_weight, 0))

    @np.errstate(all="ignore")
    def sum_gradient(self, params: Array, dtype: Any = np.float64) -> tuple[Array, Array]:
        """Return the gradient and the number of observations."""

        def evaluate_block(block: _Block) -> tuple[Array, Array]:
            slopes = block.run_on_rows(_compute_slopes, params, dtype)
            return block.rmatvec(slopes, dtype), block.rows.dataset.counts.sum()

        return reduce(_add_trees, map(evaluate_block, self._iterate_blocks()))

    @np.errstate(all="ignore")
    def compute_max_change(self, step: Array) -> float:
        """Return the largest change of any row's predictor under `step`."""
        return np.max([np.abs(block.matvec(step)).max() for block in self._iterate_blocks()])

    def _iterate_blocks(self) -> Iterator["_Block"]:
        for rows in split_range(self.row_count, self._block_rows):
            check_cancelled()
            if (block := self._cached_blocks.get(rows.start)) is None:
                is_cached = rows.stop <= self._cached_row_count
                block = _Block(self._build(rows), is_cached)
                if is_cached:
                    self._cached_blocks[rows.start] = block
            yield block


class _Block:
    """A block's design, and its `rows` without the design."""

    def __init__(self, problem: RegressionProblem, is_cached: bool) -> None:
        predictor, self._row_count = find_design(problem), problem.dataset.row_count
        assert predictor
        counts = problem.dataset.frequencies
        rows = problem.with_dataset(
            frequencies=np.ones(self._row_count) if counts is None else counts
        )
        self.rows = rows.with_regression(predictor=_IdentityPredictor())
        self._parts = [block.reshape(len(block), -1) for block in predictor.blocks]
        self._offset = 0 if predictor.offset is None else predictor.offset
        self._is_cached = is_cached

    def run_on_rows(self, function: Callable, params: Array, dtype: Any, *arguments: Any) -> Any:
        """Return `function(rows, eta, *arguments)` at the predictor `eta` of `params`."""
        eta = np.zeros(self._row_count) + self._offset + self.matvec(params, dtype)
        return to_host(run_program(function, self.rows, eta, *arguments))

    def matvec(self, vector: Array, dtype: Any = np.float64) -> Any:
        """Parts with zero coefficients, as at the start, are not read."""
        pairs = ((part, vector[columns]) for part, columns in self._list_parts(dtype))
        return sum(part.dot(values.astype(part.dtype)) for part, values in pairs if values.any())

    def rmatvec(self, values: Array, dtype: Any) -> np.ndarray:
        parts = [part for part, _ in self._list_parts(dtype)]
        values = values.astype(parts[0].dtype, copy=False)
        return np.concatenate([values @ part for part in parts], dtype=float)

    def compute_gram(self, weights: Array, stride: int, dtype: Any) -> np.ndarray:
        """Return XᵀWX, from one random row of each `stride` consecutive ones."""
        parts, row_count = self._list_parts(dtype), self._row_count
        size = parts[-1][1].stop
        is_constant = weights.min() == weights.max()
        if is_constant and stride == 1 and len(parts) <= 2:  # then no copy is needed
            first, last = parts[0][0], parts[-1][0]
            gram = last.T @ last
            if len(parts) == 2:
                cross = first.T @ last
                gram = np.block([[first.T @ first, cross], [cross.T, gram]])
            return weights[0] * gram.astype(float)
        strips: list = split_range(row_count, _STRIP_ROWS)
        if stride > 1:  # evenly spaced rows could coincide with a period of the design
            indices = np.arange(0, row_count, stride)
            indices += np.random.default_rng(0).integers(stride, size=len(indices))
            indices = indices[indices < row_count]
            strips = [indices[rows] for rows in split_range(len(indices), _STRIP_ROWS)]
        total, buffer = np.zeros((size, size)), np.empty((_STRIP_ROWS, size), dtype)
        for rows in strips:
            roots = np.sqrt(np.abs(weights[rows])).astype(dtype)[:, None]
            scaled = buffer[: len(roots)]
            for part, columns in parts:
                np.multiply(part[rows], roots, out=scaled[:, columns], dtype=dtype)
            total += scaled.T @ scaled  # NumPy detects the symmetric product
            if len(concave := scaled[weights[rows] < 0]):
                total -= 2 * (concave.T @ concave)
        return stride * total

    def _list_parts(self, dtype: Any) -> list[tuple[np.ndarray, slice]]:
        """Return each part and its columns. A copy in float32 pays only if it is read again."""
        parts = self._float32_parts if dtype == np.float32 and self._is_cached else self._parts
        edges = accumulate([part.shape[1] for part in parts], initial=0)
        return list(zip(parts, starmap(slice, pairwise(edges)), strict=True))

    @cached_property
    def _float32_parts(self) -> list[np.ndarray]:
        return [part.astype(np.float32) for part in self._parts]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _IdentityPredictor:
    """A predictor with one parameter for each row. It is also its own Jacobian, whose Gram
    matrices are diagonal and are returned as vectors."""

    is_linear, noise = True, 0.0

    def evaluate(self, params: Array) -> Array:
        return params

    def linearize(self, params: Array, mask: Array | None) -> tuple[Array, Self]:
        return params, self

    def pull_back(self, params: Array, values: Array, row_mask: Array | None) -> Array:
        return values

    def map_rows(self, function: Callable) -> Self:
        return self

    rmatvec = compute_gram = evaluate


def _compute_slopes(rows: Problem, eta: Array) -> Array:
    return rows.compute_gradient(eta)


def _differentiate_rows(rows: Problem, eta: Array, convex: Array) -> tuple:
    return rows.compute_convergence_scale(), rows.compute_derivatives(eta, True, False, convex)
