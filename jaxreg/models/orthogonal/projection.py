"""Projecting each row onto the curve, in the metric of the row's standard deviations.

All quantities are standardized: offsets by the predictors' SDs, and residuals by the response's.
Arrays have the rows on their last axis, after any axis of predictors with errors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.solvers.interfaces import EPSILON

_MAX_ITERATIONS = 50
_MAX_SCAN_RADIUS = 6.0  # in SDs of the predictor
_MAX_SCAN_ROUNDS = 6
_SCAN_GRID = np.linspace(0, 1, 9)[:, None]


class CurvePoint(NamedTuple):
    """A point on the curve for each row."""

    offsets: Array  # from the observed predictors
    residuals: Array  # of the response
    slopes: Array  # of the mean in the offsets

    @property
    def squared_distances(self) -> Array:
        return _fill_nan(self.residuals**2 + xp.sum(self.offsets**2, axis=0))

    @property
    def tangent_residuals(self) -> Array:
        """The residuals from the tangent at this point, at the observed predictors."""
        return self.residuals + xp.sum(self.slopes * self.offsets, axis=0)

    @property
    def variance_ratios(self) -> Array:
        """The variances of `tangent_residuals`, over those of the responses."""
        return 1 + xp.sum(self.slopes**2, axis=0)

    @property
    def steps(self) -> Array:
        """The Gauss–Newton steps, to the nearest point on the tangent."""
        return self.slopes * (self.tangent_residuals / self.variance_ratios) - self.offsets

    def compute_inner_products(self, left: Array, right: Array) -> Array:
        """Return the inner products of two steps, in the metric of the tangent."""
        rises = (xp.sum(self.slopes * step, axis=0) for step in (left, right))
        return xp.sum(left * right, axis=0) + next(rises) * next(rises)


class _Descent(NamedTuple):
    point: CurvePoint
    steps: Array
    step_lengths: Array
    final_step_counts: Array
    is_active: Array
    iteration: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledCurve:
    """The curve at fixed coefficients, relative to each row's observations."""

    predictor: NonlinearPredictor
    coefficients: Array
    y: Array
    y_sd: Array
    x_sd: dict[int, Array]  # by the index of the predictor's column

    def shift_predictor(self, offsets: Array) -> NonlinearPredictor:
        columns = list(self.predictor.columns)
        for axis, (index, sd) in enumerate(self.x_sd.items()):
            columns[index] = columns[index] + (sd * offsets[axis]).reshape(columns[index].shape)
        return replace(self.predictor, columns=tuple(columns))

    def linearize(self, offsets: Array) -> CurvePoint:
        predictor, indices = self.shift_predictor(offsets), tuple(self.x_sd)
        means, derivatives = predictor.differentiate_columns(self.coefficients, indices)
        pairs = zip(derivatives, self.x_sd.values(), strict=True)
        slopes = xp.stack([derivative * sd for derivative, sd in pairs]) / self.y_sd
        slopes = xp.where(xp.isfinite(slopes), slopes, 0)  # as of a root at zero
        return CurvePoint(offsets, (self.y - means) / self.y_sd, slopes)

    def project_rows(self) -> CurvePoint:
        """Return the nearest point to each row. Under a trace it is differentiable."""
        if xp.is_on_host():
            return self._find_nearest_points()
        offsets = jax.lax.stop_gradient(self)._find_nearest_points().offsets

        def compute_gradients(offsets: Array) -> Array:
            point = self.linearize(offsets)
            return offsets - point.residuals * point.slopes

        root = jax.lax.custom_root(compute_gradients, offsets, lambda _, x: x, _solve_by_row)
        return self.linearize(root)

    def estimate_roundoff(self, point: CurvePoint) -> Array:
        """Return the rounding error of the residuals, including that from the predictors."""
        sizes = xp.abs(self.y) / self.y_sd
        for axis, (index, sd) in enumerate(self.x_sd.items()):
            x = self.predictor.columns[index].reshape(-1)
            sizes = sizes + xp.abs(point.slopes[axis] * x) / xp.where(sd > 0, sd, 1)
        return 16 * EPSILON * sizes

    def _find_nearest_points(self) -> CurvePoint:
        """A steep or curved function has several local minima, so a scan follows the descent."""
        point = self._descend(self.linearize(xp.zeros((len(self.x_sd), len(self.y)))))
        for axis in range(len(self.x_sd)):
            point = self._restart_if_nearer(point, *self._scan_axis(point, axis))
        return point

    def _descend(self, start: CurvePoint) -> CurvePoint:
        """Take Gauss–Newton steps with secant lengths, which need no second derivatives."""

        def create_state(
            point: CurvePoint, steps: Array, lengths: Array, *counts: Array
        ) -> _Descent:
            final_counts, iteration = counts
            decrements = point.compute_inner_products(steps, steps) * xp.minimum(lengths, 1) ** 2
            distances = point.squared_distances
            # Numerical derivatives limit the accuracy, so only two steps follow a small one.
            final_counts = final_counts + (decrements <= 1e-13 * distances)
            is_active = decrements > 1e-21 * distances + self.estimate_roundoff(point) ** 2
            return _Descent(
                point, steps, lengths, final_counts, is_active & (final_counts < 3), iteration
            )

        def run_step(state: _Descent) -> _Descent:
            point, steps, lengths, final_counts, is_active, iteration = state
            trial = self.linearize(point.offsets + xp.where(is_active, lengths * steps, 0))
            new_steps, distances = trial.steps, point.squared_distances
            noise = 2 * self.estimate_roundoff(point) * xp.abs(point.residuals) + 1e-15 * distances
            is_accepted = is_active & (trial.squared_distances <= distances + noise)
            ratios = point.compute_inner_products(steps, steps)
            ratios = ratios / point.compute_inner_products(steps, steps - new_steps)
            secant = xp.minimum(lengths * xp.where(ratios > 0, xp.clip(ratios, 0.1, 10), 2), 100)
            lengths = xp.where(is_accepted, secant, xp.where(is_active, lengths / 4, lengths))
            point, steps = _select_rows(is_accepted, (trial, new_steps), (point, steps))
            return create_state(point, steps, lengths, final_counts, iteration + 1)

        ones = xp.ones(len(self.y))
        first = create_state(start, start.steps, ones, 0 * ones, xp.zeros((), int))
        return xp.while_loop(
            lambda state: state.is_active.any() & (state.iteration < _MAX_ITERATIONS),
            run_step,
            first,
        ).point

    def _scan_axis(self, point: CurvePoint, axis: int) -> tuple[Array, Array]:
        """Return offsets along one predictor, and a mask of the rows where they beat `point`.

        Each round evaluates a grid, and refines the nearest segment of the polyline through it.
        """
        unit, target = np.eye(len(self.x_sd))[axis][:, None], (1 - 1e-6) * point.squared_distances

        def compute_residuals(positions: Array) -> Array:
            means = self.shift_predictor(unit * positions).evaluate(self.coefficients)
            return (self.y - means) / self.y_sd

        def refine_grid(state: tuple) -> tuple:
            low, width, best, is_found, is_active, round_index = state
            grid, width = low + _SCAN_GRID * width, width / (len(_SCAN_GRID) - 1)
            residuals = xp.vmap(compute_residuals)(grid)
            distance, position = _find_minima(_fill_nan(grid**2 + residuals**2), grid)
            is_nearer = is_active & (distance < target)
            left, rises = grid[:-1], residuals[1:] - residuals[:-1]
            shares = -(left * width + residuals[:-1] * rises) / (width**2 + rises**2)
            shares = xp.clip(shares, 0, 1)
            chords = (left + shares * width) ** 2 + (residuals[:-1] + shares * rises) ** 2
            # Near `point` the descent has been, unless the curve crosses the response there.
            is_new = xp.abs(left + width / 2 - point.offsets[axis]) > width
            is_new |= residuals[1:] * residuals[:-1] < 0
            chord, low = _find_minima(xp.where(is_new, _fill_nan(chords), xp.inf), left)
            is_active &= ~is_nearer & (chord < target)
            best = xp.where(is_nearer, position, best)
            return low, width, best, is_found | is_nearer, is_active, round_index + 1

        radius = xp.minimum(xp.sqrt(target), _MAX_SCAN_RADIUS)
        is_active = (radius > 0) & (list(self.x_sd.values())[axis] > 0)
        is_found = xp.zeros(len(self.y), bool)
        first = -radius, 2 * radius, xp.zeros(len(self.y)), is_found, is_active, xp.zeros((), int)
        last = xp.while_loop(lambda s: s[4].any() & (s[5] < _MAX_SCAN_ROUNDS), refine_grid, first)
        return unit * last[2], last[3]

    def _restart_if_nearer(self, point: CurvePoint, offsets: Array, is_nearer: Array) -> CurvePoint:
        """Unlike `cond`, a loop is skipped under vmap too, if no data set needs it."""

        def restart(state: tuple[CurvePoint, Array]) -> tuple[CurvePoint, Array]:
            start = _select_rows(is_nearer, self.linearize(offsets), point)
            return self._descend(start), xp.zeros((), bool)

        return xp.while_loop(lambda state: state[1], restart, (point, is_nearer.any()))[0]


def _fill_nan(distances: Array) -> Array:
    """A point outside the function's domain is infinitely far."""
    return xp.where(xp.isnan(distances), xp.inf, distances)


def _select_rows[Tree](mask: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda left, right: xp.where(mask, left, right), chosen, otherwise)


def _find_minima(values: Array, positions: Array) -> tuple[Array, Array]:
    """Return the minimum of each column of `values`, and its entry of `positions`."""
    minima = xp.min(values, axis=0)
    return minima, xp.max(xp.where(values == minima, positions, -xp.inf), axis=0)


def _solve_by_row(multiply: Callable[[Array], Array], values: Array) -> Array:
    """Invert the linear map `multiply`, which has a block for each row."""
    units = xp.broadcast_to(xp.eye(len(values))[..., None], (len(values), *values.shape))
    blocks = xp.vmap(multiply)(units).T
    return xp.linalg.solve(blocks, values.T[..., None])[..., 0].T
