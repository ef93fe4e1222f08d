"""Generalized estimating equations (Liang and Zeger 1986)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import PER_ROW, STATIC, FitStatistics, Scores
from jaxreg.core.traits import ModelTraits
from jaxreg.linalg.jacobians import ColumnJacobian, Jacobian, create_jacobian
from jaxreg.linalg.reductions import RowMap
from jaxreg.models.gee.correlations import Estimator, Panel, Unstructured, WorkingCorrelation
from jaxreg.models.gee.strips import STRIP_SIZE, plan_strips
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver


class PearsonRows(NamedTuple):
    design: Jacobian
    root_weights: Array  # the square roots of the rows' information
    residuals: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GEEProblem(RegressionWrapper):
    """The correlation α and the scale follow from the coefficients, so they are not parameters.

    The last entry of `params` is the `Estimator` of α, which the solver selects. There is no
    objective: the regression's is used instead, only to detect infeasible points.
    """

    correlation: WorkingCorrelation = field(metadata=STATIC)
    codes: Array = field(metadata=PER_ROW)  # this and the next two are as in `Panel`
    times: Array | None = field(metadata=PER_ROW)
    previous_rows: Array | None = field(metadata=PER_ROW)
    strips: Array | None = None  # from `_split_into_strips`, for a large data set
    strip_capacity: int = field(default=0, metadata=STATIC)  # at least the groups of any strip

    traits: ClassVar[ModelTraits] = ModelTraits(has_dependent_rows=True, can_simulate=False)

    @property
    def auxiliary_count(self) -> int:
        return self.family.auxiliary_count + 1

    def compute_convergence_scale(self) -> ConvergenceScale:
        """Data with more groups than the program has capacity for are invalid."""
        scale = super().compute_convergence_scale()
        is_valid = xp.all(self.codes < self.correlation.group_capacity)
        return replace(scale, magnitude=xp.where(is_valid, scale.magnitude, xp.nan))

    def compute_initial_params(self, coefficients: Array | None) -> Array:
        """Start near the fit under independence, whose residuals give a reliable first α."""
        regression = self.get_independent_objective()
        start = regression.compute_initial_params(coefficients)
        if coefficients is None:
            solver, shape_count = NewtonSolver(observed=False), regression.auxiliary_count
            lower = xp.append(xp.full(len(start) - shape_count, -xp.inf), xp.zeros(shape_count))
            options = SolverOptions(1e-2, 6, lower, xp.full(len(start), xp.inf))
            start = xp.while_loop(
                lambda state: state.status == Status.RUNNING,
                lambda state: solver.run_step(regression, state, options),
                solver.init_state(regression, start, options),
            ).params
        return xp.append(start, 0)

    def get_independent_objective(self) -> Any:
        return self.to_regression()

    def compute_pearson_rows(self, params: Array) -> PearsonRows:
        scores = self.regression.compute_scores(params[:-1])
        has_weight = scores.weights > 0
        roots = xp.sqrt(xp.where(has_weight, scores.weights, 1))
        residuals = xp.where(has_weight, scores.slopes / roots, 0)
        return PearsonRows(scores.jacobian, xp.where(has_weight, roots, 0), residuals)

    def estimate_nuisance(
        self, params: Array, rows: PearsonRows, estimator: Array
    ) -> tuple[Array, Array]:
        """Return the scale and α. `rows` are those at `params`, which XLA would compute again."""
        is_bounded = estimator == Estimator.BOUNDED

        def sum_moments(strip: GEEProblem) -> tuple:
            residuals = (rows if strip is self else strip.compute_pearson_rows(params)).residuals
            panel, scales = strip._panel, xp.where(is_bounded, residuals**2, 1)
            totals = xp.stack([panel.counts @ residuals**2, panel.counts.sum()])
            return totals, *strip._correlation.compute_moments(residuals, scales, panel)

        (sum_of_squares, count), products, weights = self.sum_strips(sum_moments)
        scale = sum_of_squares / count
        weights = xp.where(is_bounded, weights / (scale + 1e-300), weights)
        alpha = self.correlation.estimate_alpha(products / (scale + 1e-300), weights, is_bounded)
        return scale, xp.where(estimator == Estimator.INDEPENDENCE, 0, alpha)

    def whiten_scores(self, rows: PearsonRows, alpha: Array) -> Scores:
        """Return the design and the Pearson residuals, whitened by the working correlation."""
        (design, roots, residuals), panel, correlation = rows, self._panel, self._correlation
        is_active, dataset = panel.counts > 0, self.dataset

        def whiten_block(block: Array) -> Array:
            return xp.where(is_active[:, None], correlation.whiten_rows(block, alpha, panel), 0)

        if isinstance(design, ColumnJacobian) and not isinstance(correlation, Unstructured):
            # Single columns fuse with what follows, and need no copy of the whole design.
            columns = [*(column * roots for column in design.columns), residuals]
            *blocks, residuals = (whiten_block(column[:, None])[:, 0] for column in columns)
        else:
            whitened = whiten_block(xp.column_stack([design.matrix * roots[:, None], residuals]))
            blocks, residuals = [whitened[:, :-1]], whitened[:, -1]
        design, weights = create_jacobian(blocks), 1.0 * is_active
        return Scores(design, residuals, weights, panel.counts, dataset.clusters, dataset.copies)

    def evaluate_equations(
        self, params: Array, rows: PearsonRows, alpha: Array, factored: bool
    ) -> QuadraticModel:
        """Return the derivatives at this α. The gradient is NaN if α is inadmissible."""

        def sum_derivatives(strip: GEEProblem) -> QuadraticModel:
            strip_rows = rows if strip is self else strip.compute_pearson_rows(params)
            design, residuals, _, counts, *_ = strip.whiten_scores(strip_rows, alpha)
            if factored:
                information = linalg.compute_qr_factor(design.matrix * xp.sqrt(counts)[:, None])
            else:
                information = design.compute_gram(counts)
            gradient = -design.rmatvec(counts * residuals)
            model = QuadraticModel(strip.compute_objective(params), gradient, information)
            if not self.family.auxiliary_count:
                return model
            arguments = strip.compute_rows(params), strip.predictor.compute_jacobian(params)
            # The curvature in the shape gets its absolute value after the sum over strips.
            return strip.regression.append_shape_derivatives(model, *arguments, factored, False)

        model = sum_derivatives(self) if factored else self.sum_strips(sum_derivatives)
        if self.family.auxiliary_count and not factored:
            is_shape = np.arange(len(model.gradient)) == len(model.gradient) - 1
            curvature = xp.where(is_shape | is_shape[:, None], 0, model.curvature)
            model = model._replace(curvature=curvature.at[-1, -1].set(abs(model.curvature[-1, -1])))
        curvature = xp.pad(model.curvature, ((0, 1), (0, 1))).at[-1, -1].set(1)
        return QuadraticModel(model.objective, xp.append(model.gradient, 0), curvature)

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        rows = self.compute_pearson_rows(params)
        alpha = self.estimate_nuisance(params, rows, params[-1])[1]
        return self.evaluate_equations(params, rows, alpha, factored)

    def compute_gradient(self, params: Array) -> Array:
        # An equation for the estimator keeps the Jacobian regular, for implicit differentiation.
        estimator = params[-1] - xp.stop_gradient(params[-1])
        return self.compute_derivatives(params, False, False, True).gradient.at[-1].set(estimator)

    def compute_scores(self, params: Array) -> Scores:
        rows = self.compute_pearson_rows(params)
        return self.whiten_scores(rows, self.estimate_nuisance(params, rows, params[-1])[1])

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        scale, alpha = self.estimate_nuisance(params, self.compute_pearson_rows(params), params[-1])
        totals = self.sum_strips(
            lambda strip: RegressionWrapper.compute_statistics(strip, params, step, False, factored)
        )
        status = xp.where(params[-1] == Estimator.MOMENTS, Status.CONVERGED, Status.BOUNDARY)
        auxiliary = xp.append(scale, self.correlation.pack_alpha(alpha))
        return totals._replace(pearson=None, dispersion=scale, status=status, auxiliary=auxiliary)

    def compute_log_likelihood(self, params: Array, *totals: Array) -> Array:
        return xp.full((), xp.nan)

    def map_rows(self, function: RowMap) -> Self:
        return replace(super().map_rows(function), strips=None)

    def pad_rows(self, size: int) -> Self:
        strips, capacity = _split_into_strips(self.codes, self.dataset.frequencies, self.times)
        return replace(super().pad_rows(size), strips=strips, strip_capacity=capacity)

    def sum_strips[Tree](self, function: "Callable[[GEEProblem], Tree]") -> Tree:
        """Sum `function` over strips of whole groups, whose temporaries fit the CPU's cache."""
        if (strips := self.strips) is None:
            return function(self)

        @xp.jit  # so that it is traced once, not again for its shapes
        def evaluate_strip(indices: Array) -> Tree:
            strip = self.map_rows(lambda values: values[indices])
            codes = xp.where(indices < 0, 0, strip.codes - strip.codes[0])
            counts = strip.dataset.counts * (indices >= 0)
            capacity = self.strip_capacity * len(indices) // strips.shape[1]
            correlation = replace(self.correlation, group_capacity=capacity)
            if (previous := strip.previous_rows) is not None:
                previous = xp.where((previous < 0) | (indices < 0), -1, xp.arange(len(indices)) - 1)
            strip = replace(strip, correlation=correlation, codes=codes, previous_rows=previous)
            strip = strip.with_dataset(frequencies=counts, clusters=codes)
            return function(linalg.apply_optimization_barrier(strip))

        def add_strip(total: Tree, get_strip: RowMap) -> Tree:
            return jax.tree.map(xp.add, total, evaluate_strip(get_strip(strips).ravel()))

        zeros = jax.tree.map(xp.zeros_like, xp.eval_shape(evaluate_strip, strips[0]))
        return linalg.fold_strips(add_strip, zeros, len(strips), 1)

    @property
    def _panel(self) -> Panel:
        times, previous_rows = cast(tuple[Array, Array], (self.times, self.previous_rows))
        return Panel(self.codes, self.dataset.counts, times, previous_rows)

    @property
    def _correlation(self) -> WorkingCorrelation:
        capacity = min(self.correlation.group_capacity, self.dataset.row_count)
        return replace(self.correlation, group_capacity=capacity)


def _split_into_strips(
    codes: Array, counts: Array | None, times: Array | None
) -> tuple[Array | None, int]:
    """Return the indices of the active rows by group and time, and a bound on a strip's groups.

    Each row of the result holds whole groups, padded with -1. It is None if there would be few.
    """
    if (
        plan := plan_strips(codes, None if counts is None else counts > 0, times, STRIP_SIZE)
    ) is None:
        return None, 0
    order = np.arange(len(codes), dtype=np.int32)[plan.order]
    count = len(plan.offsets) - 1
    multiple = 1 << (count // 16).bit_length()  # so that few strip counts need a program
    strips = np.full((-(-count // multiple) * multiple, plan.size), -1, np.int32)
    for strip, indices in zip(strips, np.split(order, plan.offsets[1:-1]), strict=False):
        strip[: len(indices)] = indices
    return strips, plan.group_capacity
