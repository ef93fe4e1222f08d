"""Least squares and GLMs: a sum of losses, each a function of one row's predictor.

Autodiff differentiates a row's loss in its scalar predictor, and the predictor in the parameters.
Matrix products join the two, which is many times faster than `jax.hessian` of the sum.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self, cast

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.dataset import Dataset
from jaxreg.core.problem import PER_ROW, STATIC, FitStatistics, Problem, Scores
from jaxreg.core.traits import ModelTraits
from jaxreg.families import row_derivatives
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.family import Family, Rows
from jaxreg.families.links import LINKS, Link
from jaxreg.linalg.jacobians import Jacobian
from jaxreg.regression.base import FamilyProblem
from jaxreg.regression.initial_params import compute_initial_params, shrink_from_edges
from jaxreg.regression.predictors import LinearPredictor, NonlinearPredictor, Predictor
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel
from jaxreg.tracing.derivatives import differentiate_elementwise

# Under a canonical link, a converged step that changes a predictor by more suggests separation.
STEP_TOLERANCE = 0.1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RegressionProblem(FamilyProblem):
    """The objective is the weighted sum of the family's losses, usually half the deviance."""

    predictor: Predictor = field(metadata=PER_ROW)
    dataset: Dataset
    family: Family = field(metadata=STATIC)
    link: Link = field(metadata=STATIC)

    traits: ClassVar[ModelTraits] = ModelTraits(is_standard_glm=True, is_row_additive=True)

    @property
    def regression(self) -> "RegressionProblem":
        """Itself, so that it can be used like a `RegressionWrapper`."""
        return self

    def with_regression(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def to_regression(self) -> "RegressionProblem":
        """Return the problem without `fixed_values`."""
        return RegressionProblem(self.predictor, self.dataset, self.family, self.link)

    def to_working_regression(self, params: Array) -> "RegressionProblem":
        return self

    def to_constant_model(self) -> "RegressionProblem":
        """Return the problem whose only coefficient is the mean itself."""
        predictor = LinearPredictor((xp.ones(self.dataset.row_count),), None, True)
        dataset = self.dataset.replace(separated_mask=None)
        return RegressionProblem(predictor, dataset, self.family, LINKS["identity"])

    def to_least_squares(self) -> "RegressionProblem":
        """Return the weighted least-squares problem whose response is the link of `y`."""
        if self.family.is_least_squares(self.link):
            return self
        rows = self.create_rows(self.dataset.y, xp.zeros(self.auxiliary_count))  # eta is replaced
        eta = self.link.function(shrink_from_edges(self.family, rows.y, rows.weights))
        is_finite, information = xp.isfinite(eta), self.compute_information(rows._replace(eta=eta))
        weights = xp.where(is_finite, rows.weights * information, 0)
        dataset = self.dataset.replace(y=xp.where(is_finite, eta, 0), weights=weights)
        return replace(self, dataset=dataset, family=GAUSSIAN, link=LINKS["identity"])

    def compute_initial_params(self, coefficients: Array | None) -> Array:
        return compute_initial_params(self, coefficients)

    def compute_convergence_scale(self) -> ConvergenceScale:
        dataset, family = self.dataset, self.family
        is_valid = family.is_in_support(dataset.y) & xp.isfinite(dataset.y)
        magnitudes = xp.where(is_valid, family.compute_magnitude(dataset.y), xp.nan)
        least_squares = family.is_least_squares(self.link) or family.is_robust
        return ConvergenceScale(
            observation_count=xp.sum(dataset.counts),
            magnitude=self._sum_rows(magnitudes),
            has_dispersion=least_squares or self.known_dispersion is None,
            least_squares=least_squares,
            auxiliary_count=self.auxiliary_count,
            has_robust_scale=family.is_robust,
            noise=self.predictor.noise,
        )

    def compute_objective(self, params: Array) -> Array:
        return self._sum_rows(self.family.compute_loss(self.compute_rows(params)))

    def compute_gradient(self, params: Array) -> Array:
        dataset, family, rows = self.dataset, self.family, self.compute_rows(params)
        slopes = dataset.apply_weights(row_derivatives.compute_slope(family, rows))
        coefficients = self.split_params(params)[0]
        gradient = self.predictor.pull_back(coefficients, slopes, dataset.active_mask)
        if not self.auxiliary_count:
            return gradient
        shape_slopes = row_derivatives.compute_shape_slope(family, rows)
        return xp.append(gradient, self._sum_rows(shape_slopes))

    def compute_curvature_diagonal(self, params: Array) -> Array:
        dataset, rows = self.dataset, self.compute_rows(params)
        weights = dataset.apply_weights(self.compute_information(rows))
        coefficients = self.split_params(params)[0]
        diagonal = self.predictor.compute_gram_diagonal(coefficients, weights, dataset.active_mask)
        if not self.auxiliary_count:
            return diagonal
        shape_slopes = row_derivatives.compute_shape_slope(self.family, rows)
        return xp.append(diagonal, self._sum_rows(shape_slopes**2))

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        family, row_mask = self.family, self.dataset.active_mask
        coefficients, shape = self.split_params(params)
        eta, jacobian = self.predictor.linearize(coefficients, row_mask)
        rows = self.create_rows(eta, shape)
        if observed:
            losses, slopes, weights = row_derivatives.compute_loss_derivatives(family, rows)
            if factored:  # QR needs positive weights
                weights = xp.maximum(xp.abs(weights), 1e-3 * self.compute_information(rows))
            elif not family.is_canonical(self.link):
                weights = xp.where(convex, xp.abs(weights), weights)
        else:
            losses, slopes = row_derivatives.compute_loss_and_slope(family, rows)
            weights = self.compute_information(rows)
        slopes = self.dataset.apply_weights(slopes)
        curvature = self.compute_curvature(jacobian, weights, factored)
        if observed and not factored and isinstance(self.predictor, NonlinearPredictor):
            predictor_hessian = self.predictor.compute_hessian(coefficients, slopes, row_mask)
            curvature += xp.where(convex, 0, predictor_hessian)
        model = QuadraticModel(self._sum_rows(losses), jacobian.rmatvec(slopes), curvature)
        if not family.auxiliary_count:
            return model
        is_convex = xp.logical_or(convex, not observed)
        return self.append_shape_derivatives(model, rows, jacobian, factored, is_convex)

    def append_shape_derivatives(
        self, model: QuadraticModel, rows: Rows, jacobian: Jacobian, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        """Extend `model` to the family's shape. The cross terms are zero in expectation."""
        slopes, second, mixed = row_derivatives.compute_shape_derivatives(self.family, rows)
        is_expected = True if factored else convex
        cross = xp.where(is_expected, 0, jacobian.rmatvec(self.dataset.apply_weights(mixed)))
        corner = 1.0 if self.family.is_robust else self._sum_rows(second)
        corner = xp.where(is_expected, xp.abs(corner), corner)
        corner = (xp.sqrt(corner) if factored else corner)[None, None]
        curvature = xp.block([[model.curvature, cross[:, None]], [cross[None], corner]])
        gradient = xp.append(model.gradient, self._sum_rows(slopes))
        return QuadraticModel(model.objective, gradient, curvature)

    def project_params(self, params: Array, linear: tuple[int, ...], use_qr: bool = False) -> Array:
        """For least squares only. Starting from zero avoids cancelling a value far from the fit."""
        if not linear:
            return params
        dataset, indices = self.dataset, np.array(linear)
        params = params.at[indices].set(0)
        coefficients = self.split_params(params)[0]
        eta, jacobian = self.predictor.linearize(coefficients, dataset.active_mask, linear)
        weights, residuals = dataset.apply_weights(xp.ones(dataset.row_count)), dataset.y - eta
        if use_qr:
            matrix = xp.column_stack([jacobian.matrix, xp.where(weights > 0, residuals, 0)])
            solution = linalg.solve_least_squares(matrix * xp.sqrt(weights)[:, None])
        else:
            products = jacobian.rmatvec(dataset.apply_weights(residuals))
            solution = linalg.solve_normal_equations(jacobian.compute_gram(weights), products, 1e-7)
        return params.at[indices].set(solution)

    def compute_scores(self, params: Array) -> Scores:
        rows = self.compute_rows(params)
        return self.create_scores(params, rows, self.compute_information(rows))

    def create_scores(self, params: Array, rows: Rows, hessian_weights: Array) -> Scores:
        """Return the scores, with `hessian_weights` as each row's information before weighting."""
        dataset, row_mask = self.dataset, self.dataset.active_mask
        # Each value is that of one observation: weighted and masked, but not times its frequency.
        inactive_mask = None if row_mask is None else ~row_mask
        observations = dataset.replace(frequencies=None, separated_mask=inactive_mask)
        jacobian = self.predictor.compute_jacobian(self.split_params(params)[0], row_mask)
        slopes = observations.apply_weights(-row_derivatives.compute_slope(self.family, rows))
        weights = observations.apply_weights(hessian_weights)
        return Scores(jacobian, slopes, weights, dataset.counts, dataset.clusters, dataset.copies)

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        family, rows = self.family, self.compute_rows(params)
        coefficients = self.split_params(params)[0]
        jacobian = self.predictor.compute_jacobian(coefficients, self.dataset.active_mask)
        pearson = information = None
        if self.known_dispersion is None and not family.is_least_squares(self.link):
            pearson = self.sum_pearson_squares(rows)
        is_information = family.is_canonical(self.link) and (factored or self.predictor.is_linear)
        if observed and not is_information:
            information = self.compute_curvature(jacobian, self.compute_information(rows), factored)
        moving = self._find_moving_rows(rows, jacobian, coefficients, self.split_params(step)[0])
        deviance = self.compute_deviance(params) if family.loss_is_not_deviance else None
        moving = None if moving is None else self._sum_rows(moving)
        return FitStatistics(deviance, pearson, information, moving)

    def sum_pearson_squares(self, rows: Rows) -> Array:
        squares, variances = (rows.y - rows.mean) ** 2, self.family.compute_variance(rows)
        return self._sum_rows(xp.where(squares > 0, squares / variances, 0))

    def _sum_rows(self, values: Array) -> Array:
        return xp.sum(self.dataset.apply_weights(values))

    def _find_moving_rows(
        self, rows: Rows, jacobian: Jacobian, coefficients: Array, step: Array
    ) -> Array | None:
        """Return a mask of the rows whose predictor a converged Newton step still changes.

        That step solves Σ (g + h·change)·x = 0. If no term changes sign, then by Stiemke's lemma
        no direction separates the data. h/g is at most 1 under a canonical link, and below 1000
        under the other built-in ones.
        """
        family, y, change = self.family, rows.y, jacobian.matvec(step)
        has_asymptote = math.isfinite(self.link.limits[0])
        if has_asymptote and self.predictor.is_linear:
            return xp.abs(change) > (STEP_TOLERANCE if family.is_canonical(self.link) else 1e-3)
        if not family.has_edges:
            return xp.abs(change) > 1e-3 if has_asymptote else None
        if not self.predictor.is_linear:  # terms that cancel exactly at an edge give a zero step
            terms = jacobian.transform_columns(xp.diag(coefficients))
            change = xp.maximum(xp.abs(change), 1e-10 * terms.compute_squared_row_norms() ** 0.5)
        mean_change = differentiate_elementwise(self.link.inverse, rows.eta)[1] * change
        on_edge = (y == family.support[0]) | (y == family.support[1])
        return on_edge & (xp.abs(mean_change) > 1e-3 * xp.abs(rows.mean - y) + 1e-15 * y)


def find_regression(problem: Problem) -> RegressionProblem | None:
    """Return the regression that `problem` is or contains, or None if it has no family."""
    return getattr(problem, "regression", None)


def get_regression(problem: Problem) -> RegressionProblem:
    """Return the regression that `problem` is known to be or to contain."""
    if (regression := find_regression(problem)) is None:
        raise TypeError(f"{type(problem).__name__} has no family or link.")
    return regression


def get_working_regression(problem: Problem, params: Array) -> RegressionProblem:
    """Return the regression with the residuals and scores that `problem` has at `params`."""
    return cast(RegressionProblem, problem).to_working_regression(params)


def is_linear_least_squares(problem: Problem) -> bool:
    if not problem.traits.is_standard_glm:
        return False
    regression = get_regression(problem)
    return regression.predictor.is_linear and regression.family.is_least_squares(regression.link)
