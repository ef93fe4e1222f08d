"""Rough least-squares fits of a sum of components, some of which may be switched off.

A component is off while its linear parameters are zero and not in the mask of free parameters.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import Problem
from jaxreg.linalg.curvature import DenseCurvature
from jaxreg.linalg.jacobians import Jacobian
from jaxreg.regression.components import ComponentLayout
from jaxreg.regression.problem import find_regression
from jaxreg.solvers.interfaces import SolverOptions
from jaxreg.strategies.curves.problems import get_curve, to_least_squares

_BOXCAR_LENGTH = 2.8  # of the window that best matches a Gaussian, in standard deviations


class _Evaluation(NamedTuple):
    point: Array
    squares: Array  # the weighted sum of squared residuals, infinite in place of NaN
    gram: Array
    products: Array  # of the Jacobian with the weighted residuals


class ResidualPeaks(NamedTuple):
    """Windows of x, with the mean residual in each after projecting out the fit's Jacobian."""

    centres: Array
    widths: Array
    scores: Array  # the signed decrease in the sum of squares from a step of that window's shape
    lengths: Array  # in rows

    def find_strongest(self, sign: int, excluded: Array | bool = False) -> tuple[Array, Array]:
        """Return the centre and the width of the best window with this `sign`."""
        index = xp.argmax(xp.where(excluded, -xp.inf, sign * self.scores))
        return self.centres[index], self.widths[index]


class ComponentFitter:
    """The operations on one data set from which the search for components is composed."""

    def __init__(self, layout: ComponentLayout, problem: Problem, bounds: SolverOptions) -> None:
        self.layout, self.bounds, self.problem = layout, bounds, to_least_squares(problem)
        dataset = self.problem.dataset
        self.weights = dataset.apply_weights(xp.ones(dataset.row_count))
        is_counted, x = self.weights > 0, get_curve(self.problem).columns[0].reshape(-1)
        self.y, self.row_count = xp.where(is_counted, dataset.y, 0), xp.sum(is_counted)
        self.low = xp.min(x.astype(float), where=is_counted, initial=xp.inf)
        self.high = xp.max(x.astype(float), where=is_counted, initial=-xp.inf)
        self.x, self.extent = xp.where(is_counted, x, self.high), self.high - self.low
        self.order = xp.argsort(xp.where(is_counted, x, xp.inf))
        gaps = xp.diff(self.x[self.order])
        self.spacing = xp.min(gaps, where=gaps > 0, initial=xp.inf)
        if (regression := find_regression(problem)) and regression.family.is_robust:
            self.y = self._remove_spikes(self.y)

        peaks = layout.peaks
        self.amplitude_masks = layout.create_masks(peaks, "amplitude")
        self.centre_masks = layout.create_masks(peaks, "location")
        self.width_masks = layout.create_masks(peaks, "width")
        self.is_linear = layout.create_mask("amplitude", "linear")
        self.factors = np.array([role.factor for role in layout.roles])
        self.powers = np.array([float(role.power) for role in layout.roles])

    def get_centres(self, point: Array) -> Array:
        """Return the centre of each peak, or the middle of the data if it is fixed or tied."""
        centres = xp.sum(xp.where(self.centre_masks, point, 0), axis=1)
        return xp.where(self.centre_masks.any(axis=1), centres, self.low + self.extent / 2)

    def get_widths(self, point: Array) -> Array:
        """Return each peak's width as a Gaussian's. A fixed or tied one is taken to be typical."""
        masks = self.width_masks
        if not masks.any():
            return xp.full(len(masks), self.extent / 30)
        masks = np.where(masks.any(axis=1, keepdims=True), masks, masks.any(axis=0))
        widths = xp.abs(point / self.factors) ** (1 / self.powers)
        return xp.sum(xp.where(masks, widths, 0), axis=1) / masks.sum(axis=1)

    def place_peaks(self, point: Array, selected: Array, centres: Scalar, widths: Scalar) -> Array:
        """Move the peaks in the mask `selected` to `centres` and `widths`."""
        centres, widths = (xp.where(selected, value, 0) for value in (centres, widths))
        moved = xp.where(self.spread(selected, self.centre_masks), centres @ self._owners, point)
        scaled = self.factors * (widths @ self._owners) ** self.powers
        return self.bounds.clip(xp.where(self.spread(selected, self.width_masks), scaled, moved))

    def spread(self, selected: Array, masks: np.ndarray) -> Array:
        """Return the union of the rows of `masks` that are `selected`."""
        return xp.any(selected[:, None] & masks, axis=0)

    def switch_off(self, point: Array, selected: Array) -> tuple[Array, Array]:
        """Return `point` without the `selected` peaks, and the mask of the parameters left free."""
        # A peak whose amplitude is fixed or tied can only be moved away from the data.
        is_parked = selected & ~self.amplitude_masks.any(axis=1)
        point = self.place_peaks(point, is_parked, self.low - self.extent / 2, self.extent / 50)
        is_zero = self.spread(selected, self.amplitude_masks)
        return xp.where(is_zero, 0, point), ~(is_zero | self.spread(is_parked, self.centre_masks))

    def linearize(self, point: Array) -> tuple[Array, Jacobian]:
        """Return the residuals and the Jacobian."""
        means, jacobian = self.problem.predictor.linearize(point, self.problem.dataset.active_mask)
        return xp.where(self.weights > 0, self.y - means, 0), jacobian

    def evaluate(self, point: Array) -> _Evaluation:
        residuals, jacobian = self.linearize(point)
        squares = xp.sum(self.weights * residuals**2)
        gram, products = (
            jacobian.compute_gram(self.weights),
            jacobian.rmatvec(self.weights * residuals),
        )
        is_finite = xp.isfinite(squares + xp.sum(products))
        return _Evaluation(point, xp.where(is_finite, squares, xp.inf), gram, products)

    def solve_linear(self, point: Array, free_mask: Array) -> Array:
        """Solve for the free linear parameters, from zero so that no old value cancels."""
        mask = free_mask & self.is_linear
        state = self.evaluate(xp.where(mask, 0, point))
        solution = _solve_masked(state.gram, state.products, mask, 1e-5)
        return xp.where(mask, self.bounds.clip(solution), point)

    def refine(self, point: Array, free_mask: Array, step_count: int) -> tuple[Array, Array]:
        """Return the point after Levenberg–Marquardt steps, and its sum of squares.

        The solvers' unrestricted steps would throw a weak peak out of the data, or merge two into
        a pair that cancels. Here a step moves a peak by at most its width.
        """
        background_mask = self.layout.create_masks(self.layout.backgrounds).any(axis=0)

        def run_step(_: Array, carry: tuple[_Evaluation, Array]) -> tuple[_Evaluation, Array]:
            state, damping = carry
            mask = free_mask & ~self.bounds.find_active_bounds(state.point, -state.products)
            step = _solve_masked(state.gram, state.products, mask, xp.sqrt(damping))
            point = self.bounds.clip(self._limit_step(state.point, step))
            if background_mask.any():  # such as a·exp(b·x), whose valley is curved far from x = 0
                point = self.solve_linear(point, free_mask & background_mask)
            trial = self.evaluate(point)
            is_better = trial.squares < state.squares
            damping = xp.clip(damping * xp.where(is_better, 0.15, 12.0), 1e-10, 1e6)
            return xp.select_tree(is_better, trial, state), damping

        initial = self.evaluate(self.solve_linear(point, free_mask)), xp.full((), 1e-3)
        state = xp.fori_loop(0, step_count, run_step, initial)[0]
        return state.point, state.squares

    def refine_best(self, points: Array, free_mask: Array, step_count: int) -> tuple[Array, Array]:
        """Refine each row of `points`, and return the best result."""
        points, squares = xp.vmap(lambda point: self.refine(point, free_mask, step_count))(points)
        return points[squares.argmin()], squares.min()

    def scan_residuals(self, point: Array, free_mask: Array) -> tuple[ResidualPeaks, Array]:
        """Score windows of all lengths by cumulative sums. Also return the parameters' variances,
        for a residual variance of 1."""
        residuals, jacobian = self.linearize(point)
        curvature = DenseCurvature(jacobian.compute_gram(self.weights))
        norms = curvature.column_norms
        root = curvature.invert(~free_mask | (norms == 0), 1e-6 * norms).root
        basis = jacobian.matrix @ root  # orthonormal under the weights
        residuals = residuals - basis @ ((self.weights * residuals) @ basis)
        columns = xp.column_stack([xp.ones(len(residuals)), residuals, basis])
        totals = xp.cumsum((columns * self.weights[:, None])[self.order], axis=0)
        totals = xp.pad(totals, ((1, 0), (0, 0)))
        first, stop = _list_windows(len(residuals))
        sums, x = totals[stop] - totals[first], self.x[self.order]
        variances = sums[:, 0] * (1 + 1e-3) - xp.sum(sums[:, 2:] ** 2, axis=1)
        scores = sums[:, 1] * xp.abs(sums[:, 1]) / variances
        low, high = x[first], x[stop - 1]
        is_valid = xp.isfinite(scores) & (stop <= self.row_count)
        widths = xp.maximum((high - low) * (1 + 1 / (stop - first - 1)), 2 * self.spacing)
        scores = xp.where(is_valid, scores, 0)
        peaks = ResidualPeaks((low + high) / 2, widths / _BOXCAR_LENGTH, scores, stop - first)
        return peaks, xp.sum(root**2, axis=1)

    def _remove_spikes(self, y: Array) -> Array:
        """Replace outliers by a running median. Least squares would fit a peak to one."""
        neighbours = xp.clip(np.arange(len(y))[:, None] + np.arange(-2, 3), 0, self.row_count - 1)
        medians = xp.sort(y[self.order][neighbours], axis=1)[:, 2][xp.argsort(self.order)]
        deviations = xp.sqrt(self.weights) * xp.abs(y - medians)
        return xp.where(deviations > 5 * xp.sum(deviations) / self.row_count, medians, y)

    @property
    def _owners(self) -> np.ndarray:
        return (self.centre_masks | self.width_masks).astype(float)

    def _limit_step(self, point: Array, step: Array) -> Array:
        if not len(self.layout.peaks):
            return point + step
        is_centre, is_width = self.centre_masks.any(axis=0), self.width_masks.any(axis=0)
        reach = self.get_widths(point) @ self._owners
        centres = point + xp.clip(step, -reach, reach)
        centres = xp.clip(centres, self.low - self.extent / 2, self.high + self.extent / 2)
        widths = point * xp.exp(xp.clip(step / point, -0.7, 0.7))
        ends = [self.factors * end**self.powers for end in (self.spacing / 4, 0.7 * self.extent)]
        widths = xp.clip(widths, xp.minimum(*ends) / 100**self._has_two_widths, xp.maximum(*ends))
        # A shape, such as a mixing fraction, must not run off while its peak is being placed.
        shapes = point + xp.clip(step, -0.3 - 0.3 * xp.abs(point), 0.3 + 0.3 * xp.abs(point))
        others = xp.where(self.layout.create_mask("shape"), shapes, point + step)
        return xp.where(is_centre, centres, xp.where(is_width, widths, others))

    @property
    def _has_two_widths(self) -> np.ndarray:
        """A mask of the widths that may vanish, because their peak has another."""
        return self.width_masks[self.width_masks.sum(axis=1) > 1].any(axis=0)


def _solve_masked(gram: Array, products: Array, mask: Array, ridge: Any) -> Array:
    gram = xp.where(mask & mask[:, None], gram, 0)
    return linalg.solve_normal_equations(gram, xp.where(mask, products, 0), ridge)


@cache
def _list_windows(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the stop index of overlapping windows, at lengths √2 apart."""
    lengths = np.unique((3 * 2 ** np.arange(0, np.log2(max(row_count, 6) / 4), 0.5)).astype(int))
    lengths = np.minimum(lengths, row_count)
    firsts = [np.arange(0, row_count - length + 1, max(length // 3, 1)) for length in lengths]
    stops = [first + length for first, length in zip(firsts, lengths, strict=True)]
    return np.concatenate(firsts), np.concatenate(stops)
