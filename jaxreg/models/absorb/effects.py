"""Newton's method for the absorbed effects, alone or together with the coefficients."""

import math
from typing import NamedTuple, cast

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.families import row_derivatives
from jaxreg.families.family import Rows
from jaxreg.linalg.dense import apply_inverse, get_diagonal, invert_semidefinite
from jaxreg.models.absorb.kernels import call_kernel
from jaxreg.models.absorb.projection import remove_effects
from jaxreg.regression.initial_params import shrink_from_edges
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem

_MAX_ITERATIONS, _MIN_STEP_LENGTH = 200, 1e-12
_MAX_CHANGE = 4  # of a predictor in one step, under a link whose tails are flat
# A step proves separation if it moves a row towards its limit by the first amount, and no row
# otherwise by the second. The rows that it moves by the third are separated.
_DIVERGENT_CHANGE, _NEGLIGIBLE_CHANGE, _SEPARATED_CHANGE = 1e-2, 1e-7, 1e-4


class Iterate(NamedTuple):
    """A fit in which the effects are implicit in the predictor."""

    coefficients: Array
    eta: Array
    within: Array  # the design minus its projection on the effects, under the last step's weights
    separated_mask: Array
    limits: Array  # 1 or -1 for a coefficient that diverges under separation, and else 0


class EffectSolver(NamedTuple):
    """The steps on one data set, whose `regression` has no effects."""

    regression: RegressionProblem
    codes: tuple[Array, ...]
    shape: Array  # the family's parameters, which stay fixed

    @property
    def predictor(self) -> LinearPredictor:
        return cast(LinearPredictor, self.regression.predictor)

    def compute_sides(self) -> Array:
        """Return -1 or 1 for a response at the lower or upper limit of the link, and else 0."""
        y, (low, high) = self.regression.dataset.y, self.regression.family.support
        if not self.regression.family.has_edges:
            return xp.zeros(len(y), bool)
        return 1.0 * (y == high) - 1.0 * (y == low)

    def stack_columns(self, *others: Array) -> Array:
        """Return the design's columns and `others` as rows, which NumPy traverses fastest."""
        blocks = (*self.predictor.blocks, *others)
        return xp.concatenate([block.reshape(len(block), -1).T for block in blocks])

    def project(self, weights: Array, response: Array) -> tuple[Array, Array]:
        """Return the design and `response` minus their weighted projections on the effects.

        A column that the effects span becomes exactly zero.
        """
        columns = self.stack_columns(response)
        residuals = call_kernel(remove_effects, columns.shape, weights, columns, *self.codes)
        within = residuals[:-1]
        is_absorbed = xp.sqrt(within**2 @ weights) <= compute_noise_levels(columns[:-1], weights)
        return (within * ~is_absorbed[:, None]).T, residuals[-1]

    def compute_start(self, fixed_values: Array) -> Iterate:
        """Return the least-squares fit to the link of y, or a constant if that fits better."""
        regression, fixed_mask = self.regression, ~xp.isnan(fixed_values)
        fixed_values, dataset = xp.nan_to_num(fixed_values), regression.to_least_squares().dataset
        weights, offset = (
            dataset.apply_weights(xp.ones(dataset.row_count)),
            self.predictor.offset,
        )
        within, residuals = self.project(
            weights, dataset.y if offset is None else dataset.y - offset
        )
        residuals = xp.where(weights > 0, residuals, xp.nan_to_num(residuals))
        step = _solve_normal_equations(
            within, weights, residuals - within @ fixed_values, fixed_mask
        )
        eta = dataset.y - residuals + within @ (fixed_values + step)
        is_separated = xp.zeros(dataset.row_count, bool)
        start = Iterate(fixed_values + step, eta, within, is_separated, xp.zeros(len(step)))
        if regression.family.is_least_squares(regression.link):
            return start
        weights = regression.dataset.apply_weights(xp.ones(dataset.row_count))
        eta, total = regression.predictor.evaluate(fixed_values), xp.sum(weights)
        mean = xp.sum(regression.dataset.apply_weights(regression.dataset.y)) / total
        level = regression.link.function(shrink_from_edges(regression.family, mean, total))
        constant = start._replace(
            coefficients=fixed_values, eta=eta + level - weights @ eta / total
        )
        constant_loss = self._sum_losses(start, constant.eta)
        is_better = self._sum_losses(start, start.eta) <= constant_loss
        is_better |= ~xp.isfinite(constant_loss)
        return xp.select_tree(is_better, start, constant)

    def optimize(self, start: Iterate, fixed_mask: Array | None, is_optimal: Scalar) -> Iterate:
        """Return the optimum over the effects and the coefficients outside `fixed_mask`, or for
        None over the effects alone. Its `eta` is NaN if the iteration fails."""

        def run_step(state: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
            return *self._take_step(state[0], fixed_mask), state[2] + 1

        iterate, has_converged, _ = xp.while_loop(
            lambda state: ~state[1] & (state[2] < _MAX_ITERATIONS),
            run_step,
            (start, xp.asarray(is_optimal), xp.zeros((), int)),
        )
        return iterate._replace(eta=xp.where(has_converged, iterate.eta, xp.nan))

    def apply_weights(self, iterate: Iterate, values: Array) -> Array:
        """Return `values` times the data's weights, with zero for the separated rows."""
        return xp.where(iterate.separated_mask, 0, self.regression.dataset.apply_weights(values))

    def compute_newton_weights(self, rows: Rows) -> tuple[Array, Array, Array]:
        """Return the rows' losses, their slopes, and positive second derivatives."""
        family = self.regression.family
        losses, slopes, curvatures = row_derivatives.compute_loss_derivatives(family, rows)
        is_canonical = family.is_canonical(rows.link)
        minimum = 0 if is_canonical else 1e-3 * self.regression.compute_information(rows)
        return losses, slopes, xp.maximum(curvatures, minimum)

    def _take_step(self, iterate: Iterate, fixed_mask: Array | None) -> tuple[Iterate, Array]:
        """Return the next iterate, and whether to stop."""
        regression, eta = self.regression, iterate.eta
        rows = regression.create_rows(eta, self.shape)
        losses, slopes, curvatures = self.compute_newton_weights(rows)
        weights = self.apply_weights(iterate, curvatures)
        residuals = xp.where(weights > 1e-200, -slopes / curvatures, 0)
        within, remainder = self.project(weights, residuals)
        step, changes = xp.zeros(within.shape[1]), residuals - remainder
        if fixed_mask is not None:
            step = _solve_normal_equations(within, weights, remainder, fixed_mask)
            changes = changes + within @ step
        is_active = (regression.dataset.counts > 0) & ~iterate.separated_mask
        advances = xp.where(is_active, xp.maximum(changes * self.compute_sides(), 0), 0)
        other_change = xp.max(xp.where(is_active, xp.abs(changes), 0) - advances)
        is_diverging = xp.max(advances) > _DIVERGENT_CHANGE

        squares, magnitude = weights @ residuals**2, weights @ xp.where(is_active, eta, 0) ** 2
        tolerance = squares * (1e-14 / xp.maximum(xp.sum(is_active), 1) + 1e-20) + 1e-26 * magnitude
        decrement = weights @ changes**2
        length = xp.ones(())
        if math.isfinite(regression.link.limits[0]):
            length = xp.minimum(1, _MAX_CHANGE / other_change)
        loss = xp.sum(self.apply_weights(iterate, losses))
        length = self._search_line(iterate, changes, length, loss, magnitude)
        iterate = iterate._replace(
            coefficients=iterate.coefficients + length * step,
            eta=eta + length * changes,
            within=within,
        )
        if fixed_mask is None:
            return iterate, ~(decrement > tolerance) | xp.isnan(length)
        is_separated = is_diverging & (other_change < _NEGLIGIBLE_CHANGE)
        largest_changes = xp.abs(step) * xp.max(xp.abs(within * is_active[:, None]), axis=0)
        is_infinite = is_separated & (largest_changes > _SEPARATED_CHANGE) & (iterate.limits == 0)
        iterate = iterate._replace(
            separated_mask=iterate.separated_mask | is_separated & (advances > _SEPARATED_CHANGE),
            limits=xp.where(is_infinite, xp.sign(step), iterate.limits),
        )
        return iterate, ~((decrement > tolerance) | is_diverging) | xp.isnan(length)

    def _search_line(
        self, iterate: Iterate, changes: Array, length: Array, loss: Array, magnitude: Array
    ) -> Array:
        """Halve `length` until the step does not increase `loss`. Return NaN if none does."""
        limit = loss + 1e-12 * (xp.abs(loss) + magnitude)

        def is_rejected(length: Array) -> Array:
            is_accepted = self._sum_losses(iterate, iterate.eta + length * changes) <= limit
            return ~is_accepted & (length > _MIN_STEP_LENGTH)

        length = xp.where(xp.isfinite(loss), length, xp.nan)
        length = xp.while_loop(is_rejected, lambda length: length / 2, length)
        return xp.where(length > _MIN_STEP_LENGTH, length, xp.nan)

    def _sum_losses(self, iterate: Iterate, eta: Array) -> Array:
        losses = self.regression.family.compute_loss(self.regression.create_rows(eta, self.shape))
        return xp.sum(self.apply_weights(iterate, losses))


def compute_noise_levels(columns: Array, weights: Array) -> Array:
    """Return for each column the weighted norm below which its within part is solver error."""
    total = xp.sum(weights)
    means = columns @ weights / xp.where(total > 0, total, 1)
    return xp.sqrt(1e-17 * ((columns - means[:, None]) ** 2 @ weights) + 1e-25 * total * means**2)


def _solve_normal_equations(
    design: Array, weights: Array, response: Array, fixed_mask: Array
) -> Array:
    """Return the least-squares coefficients, with zero for fixed and aliased columns."""
    weighted = design.T * weights
    gram = weighted @ design
    inverse = invert_semidefinite(gram, fixed_mask, xp.sqrt(get_diagonal(gram)))
    return apply_inverse(inverse.root, weighted @ response)[0]
