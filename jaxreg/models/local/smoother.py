"""A linear smoother, evaluated on blocks of target points so that memory use stays linear."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.linalg import apply_optimization_barrier
from jaxreg.models.local import neighbours
from jaxreg.models.local.expansions import smooth_univariate
from jaxreg.models.local.neighbours import sum_squares
from jaxreg.models.local.polynomials import (
    LocalValues,
    compute_equivalent_kernel,
    compute_monomials,
    solve_moments,
)

MAX_DIRECT_ROWS = 2048  # above this, one predictor is smoothed in linear time
_MAX_PAIRS = 1 << 19  # of a target and a row that are in memory at once
_CHUNK_ROWS = 1024  # their moments are summed within the cache


def count_neighbours(span: Scalar, total: Scalar, xp: ModuleType) -> Array:
    return xp.minimum(xp.floor(total * span + 1e-5), total)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Smoother:
    """Points are columns: `x`, which is sorted, and `targets` have a row for each predictor."""

    x: Array
    counts: Array
    weights: Array  # of one observation of each row
    scales: Array  # the unit of distance of each predictor: its spread or its bandwidth
    span: Array | None  # of a tricube kernel; None for the Gaussian kernel
    degree: int = field(metadata={"static": True})

    def with_robustness(self, robustness: Array) -> "Smoother":
        """The lower limit gives the unweighted fit where all neighbours are outliers."""
        return replace(self, weights=self.weights * xp.maximum(robustness, 1e-30))

    def compute_radii(self, targets: Array) -> Array:
        """Return the width of the kernel at each target, in units of `scales`."""
        if self.span is None:
            return xp.ones(targets.shape[1])
        counts, rank = self.counts, count_neighbours(self.span, self.counts.sum(), xp)
        if len(self.x) == 1:
            radii = neighbours.compute_univariate_radii(self.x[0], counts, rank, targets[0])
            radii /= self.scales
        else:
            x, points = ((p - self.x[:, :1]) / self.scales[:, None] for p in (self.x, targets))
            compute = partial(neighbours.compute_multivariate_radii, x, counts, rank)
            radii = _map_blocks(compute, 256, points)
        # Slightly wider, so that neighbours that all tie at the radius still have an average.
        return xp.maximum(radii * xp.sqrt(xp.maximum(self.span, 1)) * (1 + 1e-11), 1e-100)

    def compute_operator(self, targets: Array) -> Array:
        """Return the matrix that maps the response to the fitted values at a few targets."""
        return self._map_targets(lambda *block: self._compute_hat_rows(*block)[0].T, targets).T

    def compute_fitted(self, y: Array, targets: Array) -> Array:
        """Fit at a few targets from the moments about each, unless those lose too many digits."""

        def fit_block(block: Array, radii: Array) -> Array:
            offsets = self._compute_offsets(block, xp.ones(len(radii)))  # the same in all resamples
            kernel = self._evaluate_kernel(sum_squares(offsets) * radii[:, None] ** -2)
            weights = apply_optimization_barrier(kernel * (self.counts * self.weights))
            products, basis = (compute_monomials(offsets, k * self.degree) for k in (2, 1))
            sums = xp.einsum("tn,ktn->kt", weights, xp.concatenate([products, basis * y]))
            moments = xp.split(sums, [len(products)])
            values, is_accurate = solve_moments([*moments, moments[0]], 0 * block, self.degree)

            def refit(carry: tuple) -> tuple[Array, Array]:
                loop_radii = xp.where(carry[1], 1, radii)  # stops XLA from hoisting the work
                return self._compute_hat_rows(block, loop_radii)[0] @ y, xp.asarray(True)

            # Under vmap a loop, unlike a branch, is skipped if no data set needs it.
            initial = values.fitted, is_accurate.all()
            return xp.while_loop(lambda carry: ~carry[1], refit, initial)[0]

        return self._map_targets(fit_block, targets)

    def smooth(
        self, y: Array, variances: Array, targets: Array, radii: Array, omitted: Array | None = None
    ) -> LocalValues:
        """Fit at sorted `targets`, given the `variances` of single observations.

        `omitted` is the weight of the rows at each target that cross-validation leaves out. If they
        almost determine the fit, it is computed without them and has zero leverage.
        """
        totals, is_counted = self.counts * self.weights, self.counts > 0
        variances = xp.where(is_counted, variances, 0)
        row_weights = (totals, totals * y, totals * self.weights * variances)
        if len(self.x) == 1 and len(y) > MAX_DIRECT_ROWS:
            inputs = self.x[0], xp.stack(row_weights), targets[0], radii * self.scales
            values, is_accurate = smooth_univariate(*inputs, self.degree, self.span is None)
        else:
            fit_block = partial(self._fit_by_moments, row_weights)
            values, is_accurate = _map_blocks(fit_block, 64, targets, radii)
        if omitted is not None:
            is_accurate &= ~(omitted * values.unit_leverage > 1 - 1e-5)
        first_ties, count = neighbours.find_first_ties(targets), len(is_accurate)

        def refit(carry: tuple[LocalValues, Array]) -> tuple[LocalValues, Array]:
            values, is_pending = carry
            indices = xp.top_k(is_pending.astype(xp.float32), min(4, count))[1]
            omit_mask = None if omitted is None else omitted[indices] > 0
            rows, leverage = self._compute_hat_rows(targets[:, indices], radii[indices], omit_mask)
            variance = rows**2 @ (variances / xp.where(is_counted, self.counts, 1))
            refitted = LocalValues(rows @ y, leverage, variance)
            values = jax.tree.map(lambda old, new: old.at[indices].set(new), values, refitted)
            return values, is_pending.at[indices].set(False)

        is_pending = ~is_accurate & (first_ties == xp.arange(count))
        values = xp.while_loop(lambda carry: carry[1].any(), refit, (values, is_pending))[0]
        return jax.tree.map(lambda array: array[first_ties], values)

    def _map_targets(self, function: Callable[[Array, Array], Array], targets: Array) -> Array:
        block_size = min(max(_MAX_PAIRS // len(self.counts), 1), 16)
        return _map_blocks(function, block_size, targets, self.compute_radii(targets))

    def _fit_by_moments(self, row_weights: tuple, targets: Array, radii: Array) -> tuple:
        """About a common centre, the moments of all targets are matrix products."""
        centre, unit = targets.mean(axis=1, keepdims=True), self.scales[:, None] * radii.max()
        factors = 1 / (self.scales[:, None, None] * radii)

        def sum_moments(chunk: tuple[Array, tuple]) -> list[Array]:
            x, (first, second, third) = chunk
            # With the rows on the kernel's first axis, XLA's products are three times faster.
            kernel = self._evaluate_kernel(sum_squares((x[..., None] - targets[:, None]) * factors))
            pairs, basis = (compute_monomials((x - centre) / unit, k * self.degree) for k in (2, 1))
            return [pairs * first @ kernel, basis * second @ kernel, pairs * third @ kernel**2]

        if len(self.counts) <= MAX_DIRECT_ROWS:
            moments = sum_moments((self.x, row_weights))
        else:
            split = partial(neighbours.split_chunks, size=_CHUNK_ROWS)
            chunks = jax.tree.map(split, (self.x, row_weights))
            moments = [sums.sum(axis=0) for sums in xp.map_sequentially(sum_moments, chunks)]
        return solve_moments(moments, (targets - centre) / unit, self.degree)

    def _compute_hat_rows(
        self, targets: Array, radii: Array, omit_mask: Array | None = None
    ) -> tuple[Array, Array]:
        totals, offsets = self.counts * self.weights, self._compute_offsets(targets, radii)
        squares = xp.where(totals > 0, sum_squares(offsets), xp.inf)
        if omit_mask is not None:
            squares = xp.where(omit_mask[:, None] & (squares == 0), xp.inf, squares)
        if self.span is None:  # far from all rows, every weight would underflow
            squares -= squares.min(axis=1, keepdims=True)
        weights = self._evaluate_kernel(squares) * totals
        rows, leverage = compute_equivalent_kernel(offsets, weights, self.degree)
        return rows, leverage if omit_mask is None else xp.where(omit_mask, 0, leverage)

    def _compute_offsets(self, targets: Array, radii: Array) -> Array:
        factors = 1 / (self.scales[:, None] * radii)
        return (self.x[:, None] - targets[..., None]) * factors[..., None]

    def _evaluate_kernel(self, squares: Array) -> Array:
        if self.span is None:
            return xp.exp(-squares / 2)
        return xp.maximum(1 - squares * xp.sqrt(squares), 0) ** 3


def _map_blocks(function: Callable[..., Any], max_size: int, *arrays: Array) -> Any:
    """Apply `function` to blocks of the last axis of `arrays`, and join the results there."""
    count = arrays[0].shape[-1]
    block_count = -(-count // max_size)
    if block_count == 1:
        return function(*arrays)
    size = -(-count // block_count)
    indices = xp.minimum(xp.arange(block_count * size), count - 1).reshape(block_count, size)
    results = xp.map_sequentially(lambda i: function(*(array[..., i] for array in arrays)), indices)
    return jax.tree.map(
        lambda leaf: xp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)[..., :count], results
    )
