"""Least squares on each row's distance from the curve.

Each row's correction of its predictors is eliminated by a projection onto the curve. The solver
therefore sees only the coefficients, and its time and memory are linear in the rows.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import PER_ROW, STATIC, FitStatistics
from jaxreg.core.traits import ModelTraits
from jaxreg.linalg.reductions import add_all
from jaxreg.models.orthogonal.projection import ScaledCurve
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.regression.wrapper import WorkingRegressionWrapper
from jaxreg.solvers.interfaces import QuadraticModel
from jaxreg.tracing.staging import run_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OrthogonalProblem(WorkingRegressionWrapper):
    """`regression` has the observed predictors, and weights from the response's known SDs."""

    x_sd: tuple[Array, ...] = field(metadata=PER_ROW)
    x_indices: tuple[int, ...] = field(metadata=STATIC)  # of their columns in the predictor

    traits: ClassVar[ModelTraits] = ModelTraits(is_standard_glm=True, is_row_additive=True)

    def create_curve(self, params: Array) -> ScaledCurve:
        predictor, dataset = self.predictor, self.dataset
        assert isinstance(predictor, NonlinearPredictor)
        assert dataset.weights is not None
        x_sd = dict(zip(self.x_indices, self.x_sd, strict=True))
        return ScaledCurve(predictor, params, dataset.y, dataset.weights**-0.5, x_sd)

    def to_working_regression(self, params: Array) -> RegressionProblem:
        """Return the regression on the tangents at the rows' projections. Its weighted residuals
        are the signed distances, and its Jacobian is theirs."""
        point = (curve := self.create_curve(params)).project_rows()
        steps, distances = point.steps, point.squared_distances
        # At a kink or an end of the domain, the nearest point has no tangent normal to the row.
        noise = 1e-8 * distances + 100 * curve.estimate_roundoff(point) ** 2
        is_corner = (point.compute_inner_products(steps, steps) > noise) & (point.residuals != 0)
        divisors = xp.where(is_corner, point.residuals, 1)
        residuals = xp.where(is_corner, distances / divisors, point.tangent_residuals)
        ratios = xp.where(is_corner, distances / divisors**2, point.variance_ratios)
        y = curve.y + curve.y_sd * (residuals - point.residuals)
        dataset = self.dataset.replace(y=y, weights=self.dataset.weights / ratios)
        predictor = curve.shift_predictor(point.offsets)
        return replace(self.regression, predictor=predictor, dataset=dataset)

    def compute_objective(self, params: Array) -> Array:
        return self.to_working_regression(params).compute_objective(params)

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        """The curvature is always Gauss–Newton's, from which ODRPACK takes its covariance too."""
        return self.to_working_regression(params).compute_derivatives(params, False, factored, True)

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        return FitStatistics()

    def compute_log_likelihood(
        self, params: Array, deviance: Array, nobs: Array, weight_sum: Array
    ) -> Array:
        """Return the joint log-density of responses and predictors, at the estimated true ones."""
        curve = self.create_curve(params)
        logs = (xp.where(sd > 0, xp.log(2 * np.pi * sd**2), 0) for sd in (curve.y_sd, *self.x_sd))
        constant = xp.sum(self.dataset.replace(weights=None).apply_weights(add_all(logs)))
        return -constant / 2 - self.compute_objective(params)

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        """Add errors to both coordinates of each row's projection."""
        curve, shape = self.create_curve(params), (self.dataset.row_count, 1 + len(self.x_sd))
        point, errors = curve.project_rows(), run_traced(jax.random.normal, key, shape).T
        return self._shift_rows(curve, point.offsets + errors[1:], errors[0] - point.residuals)

    def compute_residuals(self, params: Array) -> Array:
        """Return the signed distances, in the units of the response's SDs."""
        working = self.to_working_regression(params)
        rows = working.compute_rows(params)
        return (rows.y - rows.mean) * xp.sqrt(rows.weights / self.dataset.weights)

    def with_residuals(self, params: Array, fitted: Array, residuals: Array) -> Self:
        """Move each row along the normal through its projection, to the distance `residuals`."""
        point = (curve := self.create_curve(params)).project_rows()
        errors = residuals / (curve.y_sd * xp.sqrt(point.variance_ratios))
        offsets = point.offsets - errors * point.slopes
        return self._shift_rows(curve, offsets, errors - point.residuals)

    def _shift_rows(self, curve: ScaledCurve, x_offsets: Array, y_offsets: Array) -> Self:
        problem = self.with_predictor(curve.shift_predictor(x_offsets))
        y = xp.where(self.dataset.counts > 0, curve.y + curve.y_sd * y_offsets, curve.y)
        return problem.with_dataset(y=y)
