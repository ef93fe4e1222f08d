"""Least squares in which each response has its own variance, estimated by maximum likelihood.

At given coefficients, response k has the variance vₖ = RSSₖ/nₖ. The remaining likelihood depends
only on their geometric mean g = Π vₖ^(nₖ/n), so the objective is n·g/2. That is half the sum of
squares under the weights g/vₖ, and has the same gradient, so it is solved as least squares is.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.solution import Solution
from jaxreg.core.problem import STATIC, FitStatistics
from jaxreg.core.traits import ModelTraits
from jaxreg.errors import format_values
from jaxreg.regression.problem import RegressionProblem
from jaxreg.regression.wrapper import WorkingRegressionWrapper
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, Status

# Added to each variance, relative to the response's mean square, so that an exact fit of one
# response leaves the others a positive weight.
VARIANCE_FLOOR = 1e-22
_EXACT = 1e-16  # a relative variance that counts as zero


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MultiResponseProblem(WorkingRegressionWrapper):
    """`regression` has the user's weights, without those that balance the responses."""

    response_indices: tuple[int, ...] = field(metadata=STATIC)  # by component

    traits: ClassVar[ModelTraits] = ModelTraits()

    def to_least_squares(self) -> RegressionProblem:
        """Weight each response by its mean square, which needs no parameters."""
        return self._apply_variances(self._compute_magnitudes())

    def to_working_regression(self, params: Array) -> RegressionProblem:
        return self._apply_variances(self.compute_variances(params))

    def compute_convergence_scale(self) -> ConvergenceScale:
        return self.to_least_squares().compute_convergence_scale()

    def compute_objective(self, params: Array) -> Array:
        variance = self._compute_geometric_mean(self.compute_variances(params))
        return xp.sum(self.dataset.counts) * variance / 2

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        if observed:
            working = self.to_working_regression(params)
            model = working.compute_derivatives(params, observed, factored, convex)
            return model._replace(objective=self.compute_objective(params))
        # The variances come from the same evaluation of the function as the Jacobian.
        means, jacobian = self.predictor.linearize(params, self.dataset.active_mask)
        errors = means - self.dataset.y
        variances = self._average_by_response(errors**2) + self._compute_floors()
        working = self._apply_variances(variances)
        return QuadraticModel(
            xp.sum(self.dataset.counts) * self._compute_geometric_mean(variances) / 2,
            jacobian.rmatvec(working.dataset.apply_weights(errors)),
            working.compute_curvature(jacobian, xp.ones(len(errors)), factored),
        )

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        variances = self.compute_variances(params)
        totals = self._apply_variances(variances).compute_statistics(
            params, step, observed, factored
        )
        counts = self.count_observations()
        deviations = self.compute_deviations(variances, len(params))
        is_degenerate = xp.any(xp.isnan(deviations) & (counts > 0) & xp.isfinite(variances))
        deviance = xp.sum(counts) * self._compute_geometric_mean(variances)
        return totals._replace(
            auxiliary=deviations,
            pearson=xp.where(is_degenerate, xp.nan, deviance),
            status=xp.where(is_degenerate, Status.UNIDENTIFIED, Status.CONVERGED).astype(int),
        )

    def compute_log_likelihood(
        self, params: Array, deviance: Array, nobs: Array, weight_sum: Array
    ) -> Array:
        return self.to_working_regression(params).compute_log_likelihood(
            params, deviance, nobs, weight_sum
        )

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        return self.with_dataset(
            y=self.to_working_regression(params)
            .simulate_response(key, params, dispersion)
            .dataset.y
        )

    def compute_squared_residuals(self, params: Array) -> Array:
        return (self.dataset.y - self.predictor.evaluate(params)) ** 2

    def compute_variances(self, params: Array) -> Array:
        variances = self._average_by_response(self.compute_squared_residuals(params))
        return variances + self._compute_floors()

    def compute_deviations(self, variances: Array, param_count: Scalar) -> Array:
        """Return the SDs, with NaN for a response that is empty or that the parameters interpolate.

        The likelihood is unbounded in the latter case.
        """
        counts, is_exact = (
            self.count_observations(),
            variances < _EXACT * self._compute_magnitudes(),
        )
        is_undefined = (counts == 0) | is_exact & (counts <= param_count)
        return xp.where(is_undefined, xp.nan, xp.sqrt(variances))

    def _apply_variances(self, variances: Array) -> RegressionProblem:
        factors, weights = self._compute_geometric_mean(variances) / variances, self.dataset.weights
        row_factors: Any = sum(mask * factors[k] for k, mask in enumerate(self._list_masks()))
        weights = row_factors if weights is None else row_factors * weights
        return self.regression.with_dataset(weights=weights)

    def _compute_floors(self) -> Array:
        return VARIANCE_FLOOR * self._compute_magnitudes()

    def _compute_magnitudes(self) -> Array:
        magnitudes = self._average_by_response(self.dataset.y**2)
        return xp.where(magnitudes == 0, 1, magnitudes)

    def _compute_geometric_mean(self, variances: Array) -> Array:
        counts = self.count_observations()
        return xp.exp(xp.sum(counts * xp.log(variances)) / xp.sum(counts))

    def _average_by_response(self, values: Array) -> Array:
        counts = self.count_observations()
        sums = self._sum_by_response(self.dataset.apply_weights(values))
        return sums / xp.where(counts > 0, counts, 1)

    def count_observations(self) -> Array:
        return self._sum_by_response(self.dataset.counts)

    def _sum_by_response(self, values: Array) -> Array:
        return xp.stack([xp.sum(xp.where(mask, values, 0)) for mask in self._list_masks()])

    def _list_masks(self) -> list[Array]:
        """Return the rows of each response, whose components are consecutive."""
        components: Any = self.dataset.components
        edges = np.searchsorted(self.response_indices, np.arange(self.response_indices[-1] + 2))
        return [(components >= low) & (components < high) for low, high in pairwise(edges.tolist())]


@dataclass(frozen=True, kw_only=True)
class MultiResponseProblemBuilder(ProblemBuilder):
    response_names: tuple[str, ...]
    response_indices: tuple[int, ...]

    traits = MultiResponseProblem.traits

    @property
    def auxiliary_names(self) -> tuple[str, ...]:
        return tuple(f"sd[{name}]" for name in self.response_names)

    def describe_status(self, solution: Solution) -> str | None:
        result, has_failed = solution.solve_result, solution.status >= Status.ITERATION_LIMIT
        is_undefined = np.isnan(np.asarray(result.auxiliary, float))
        if has_failed or not (np.isnan(result.dispersion) and is_undefined.any()):
            return super().describe_status(solution)
        names = format_values(np.array(self.response_names)[is_undefined].tolist())
        return (
            f"The residual SD of {names} cannot be estimated: it has so few observations that "
            "the function fits them exactly, and the likelihood is unbounded. Give known_sd."
        )

    def build_problem(self, *args: Any, **kwargs: Any) -> MultiResponseProblem:
        regression = self.build_regression(*args, **kwargs)
        return MultiResponseProblem(regression, self.response_indices)
