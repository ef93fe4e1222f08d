"""Maximum likelihood for a least-squares mean whose errors follow an error model."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import PER_ROW, STATIC, FitStatistics, Scores
from jaxreg.core.traits import ModelTraits
from jaxreg.linalg.jacobians import create_jacobian
from jaxreg.models.error_model.correlation import Correlation
from jaxreg.models.error_model.degrees_of_freedom import (
    compute_coefficient_df,
    compute_covariance_changes,
)
from jaxreg.models.error_model.likelihood import ErrorStructure, Likelihood
from jaxreg.models.error_model.variance import ConstantVariance
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.solvers.indefinite import reflect_eigenvalues
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, Status
from jaxreg.tracing.staging import run_traced

# An error parameter is redundant if the others reproduce it to 1 part in 1e12 over this squared.
_REDUNDANCY_SCALE = 100.0
_DIFFERENCE_STEP = 1e-4  # in standard errors, of the delta method for the reported estimates


def create_traits(variance: ConstantVariance, is_correlated: bool) -> ModelTraits:
    is_constant = variance == ConstantVariance()
    return ModelTraits(
        has_dependent_rows=is_correlated,
        has_leverage=is_constant,
        has_variance_function=not is_constant,
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ErrorModelProblem(RegressionWrapper):
    """The objective is minus the log-likelihood, with σ at its optimum. The auxiliary parameters
    are those of `variance`, then the z of any `correlation`. The deviance is the sum of the squared
    decorrelated residuals."""

    variance: ConstantVariance = field(metadata=STATIC)
    correlation: Correlation | None = field(metadata=PER_ROW)
    typical_mean: Array

    @property
    def traits(self) -> ModelTraits:  # type: ignore[override]
        return create_traits(self.variance, self.correlation is not None)

    @property
    def auxiliary_count(self) -> int:
        return self.variance.starts.shape[1] + (self.correlation is not None)

    @property
    def is_rowwise(self) -> bool:
        return self.correlation is None and self.predictor.rowwise

    @property
    def structure(self) -> ErrorStructure:
        is_sd_known = self.known_dispersion is not None
        return ErrorStructure(self.variance, self.correlation, self.typical_mean, is_sd_known)

    def evaluate_likelihood(self, params: Array) -> Likelihood:
        coefficients, auxiliary = self.split_params(params)
        mean = self.predictor.evaluate(coefficients)
        return Likelihood(self.structure, self.dataset, mean, auxiliary)

    def linearize(self, params: Array) -> tuple[Likelihood, Array]:
        """Return the likelihood, and the Jacobian of the mean as a matrix."""
        coefficients, auxiliary = self.split_params(params)
        mean, jacobian = self.predictor.linearize(coefficients, self.dataset.active_mask)
        return Likelihood(self.structure, self.dataset, mean, auxiliary), jacobian.matrix

    def to_working_regression(self, params: Array) -> RegressionProblem:
        """Return least squares with the weights at `params`, and without the correlation."""
        return self.regression.with_dataset(
            weights=self.evaluate_likelihood(params).root_weights ** 2
        )

    # Solving

    def compute_initial_params(self, coefficients: Array | None) -> Array:
        """Choose the best start of the variance function, and given that of the correlation."""
        coefficients = self.regression.compute_initial_params(coefficients)
        mean, starts = self.predictor.evaluate(coefficients), xp.asarray(self.variance.starts)

        def choose_start(structure: ErrorStructure, candidates: Array) -> Array:
            def compute_objective(candidate: Array) -> Array:
                objective = Likelihood(structure, self.dataset, mean, candidate).objective
                return xp.where(xp.isfinite(objective), objective, xp.inf)

            return candidates[xp.map_sequentially(compute_objective, candidates).argmin()]

        start = starts[0]
        if len(starts) > 1:
            start = choose_start(self.structure._replace(correlation=None), starts)
        if self.correlation is not None:
            candidates = xp.vmap(lambda z: xp.append(start, z))(self.correlation.list_starts())
            start = choose_start(self.structure, candidates)
        return xp.append(coefficients, start)

    def compute_convergence_scale(self) -> ConvergenceScale:
        counts = self.dataset.counts
        is_valid = xp.all(xp.isfinite(self.dataset.y) | (counts == 0))
        return ConvergenceScale(counts.sum(), xp.where(is_valid, 16 * counts.sum(), xp.nan))

    def compute_objective(self, params: Array) -> Array:
        return self.evaluate_likelihood(params).objective

    def compute_gradient(self, params: Array) -> Array:
        return self.compute_derivatives(params, True, False, False).gradient

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        """Whatever the other flags, a `factored` curvature is the Hessian made convex. Any other
        may be indefinite and, like Gauss–Newton's, omits the second derivatives of the mean."""
        likelihood, jacobian = self.linearize(params)
        slopes, counts = likelihood.slopes, likelihood.counts
        gradient = xp.append((counts * slopes.mean) @ jacobian, counts @ slopes.error_params)
        if not factored:
            derivatives = likelihood.concentrate(gradient, likelihood.compute_hessian(jacobian))
            return QuadraticModel(likelihood.objective, *derivatives)
        basis, inverse_basis = _compute_basis(likelihood, jacobian)
        hessian = likelihood.compute_hessian(jacobian @ basis)
        curvature = self._compute_mean_curvature(params, likelihood, basis)
        hessian += xp.pad(curvature, ((0, len(hessian) - len(basis)),) * 2)
        gradient, hessian = likelihood.concentrate(gradient, hessian)
        is_on_bound = xp.append(xp.zeros(len(basis), bool), self._find_active_bounds(params))
        is_coupling = (is_on_bound | is_on_bound[:, None]) & ~xp.eye(len(hessian), dtype=bool)
        factor = _factor_hessian(xp.where(is_coupling, 0, hessian), inverse_basis)
        return QuadraticModel(likelihood.objective, gradient, factor)

    def project_params(self, params: Array, linear: tuple[int, ...], use_qr: bool = False) -> Array:
        return params

    # Summarizing a solution

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        """A variance function gives the observed information, with the error parameters
        eliminated. A correlation alone gives that of generalized least squares, as in R's gls."""
        likelihood, jacobian = self.linearize(params)
        size, sigma = jacobian.shape[1], likelihood.sigma
        dispersion: Any = None  # unless set, the deviance over the residual df
        basis = inverse_basis = xp.eye(size)
        if factored:
            basis, inverse_basis = _compute_basis(likelihood, jacobian)
            jacobian = jacobian @ basis
        hessian = likelihood.compute_hessian(jacobian)
        inverse = self._invert_error_block(hessian, params)
        if self.traits.has_variance_function:
            explained = hessian[:size, size:] @ inverse.root
            information, dispersion = hessian[:size, :size] - explained @ explained.T, sigma**2
            information += self._compute_mean_curvature(params, likelihood, basis)
        else:
            information = hessian[:size, :size]
        information = sigma**2 * information
        information = _factor_hessian(information, inverse_basis) if factored else information
        status = xp.where(inverse.aliased.any(), Status.UNIDENTIFIED, Status.CONVERGED)
        statistics = FitStatistics(
            deviance=likelihood.deviance,
            information=information,
            dispersion=dispersion,
            status=status,
            auxiliary=self.report_estimates(self._get_error_params(likelihood)),
            nobs=likelihood.nobs,
        )
        if self.correlation is None:
            return statistics
        status = xp.maximum(status, Status.BOUNDARY * self.correlation.is_on_boundary(params[-1]))
        status = xp.where(self.correlation.is_singular(params[-1]), Status.UNBOUNDED, status)
        values = xp.full(size, xp.nan) if self.fixed_values is None else self.fixed_values[:size]
        fixed_mask = ~xp.isnan(values)
        root, aliased_mask, _ = linalg.create_curvature(information, factored).invert(fixed_mask)
        df_resid = likelihood.nobs - size + xp.sum(fixed_mask | aliased_mask)
        jacobian, z_stderr = jacobian @ (inverse_basis @ root), xp.sum(inverse.root[-1] ** 2) ** 0.5
        changes = compute_covariance_changes(likelihood, jacobian, root, z_stderr, df_resid)
        if dispersion is None:
            dispersion = self.known_dispersion or likelihood.deviance / df_resid
        df = compute_coefficient_df(changes, root)
        return statistics._replace(status=status, df=df, sensitivity=dispersion * changes)

    def report_estimates(self, error_params: Array) -> Array:
        """Return σ unless it is known, the variance function's estimates, and α."""
        count = self.variance.starts.shape[1]
        sigma, variance_params = xp.exp(error_params[count]), error_params[:count]
        values = self.variance.report_params(sigma, variance_params, self.typical_mean)
        values = values if self.known_dispersion else [sigma, *values]
        if self.correlation is not None:
            values.append(self.correlation.compute_alpha(error_params[-1]))
        return xp.stack(values) if values else xp.zeros(0)

    def compute_auxiliary_stderr(self, params: Array, coefficient_root: Array) -> Array:
        """Return the errors of `report_estimates`, given a root of the coefficients' covariance."""
        likelihood, jacobian = self.linearize(params)
        size, hessian = jacobian.shape[1], likelihood.compute_hessian(jacobian @ coefficient_root)
        root, _, null = self._invert_error_block(hessian, params)
        center = self._get_error_params(likelihood)
        directions = xp.concatenate([root.T, hessian[:size, size:] @ root @ root.T])

        def compute_change(direction: Array) -> Array:
            ends = [self.report_estimates(center + sign * direction) for sign in (1, -1)]
            return (ends[0] - ends[1]) / (2 * _DIFFERENCE_STEP)

        stderr = linalg.compute_column_norms(xp.vmap(compute_change)(_DIFFERENCE_STEP * directions))
        is_redundant = (xp.vmap(compute_change)(_DIFFERENCE_STEP * null.T) != 0).any(axis=0)
        return xp.where(is_redundant | (self.report_estimates(center) == 0), xp.nan, stderr)

    def compute_scores(self, params: Array) -> Scores:
        """With a variance function, each row's score is adjusted for the error parameters."""
        (likelihood, jacobian), dataset = self.linearize(params), self.dataset
        weights, slopes = 1.0 * likelihood.active_mask, likelihood.decorrelated
        if self.traits.has_variance_function:
            size, hessian = jacobian.shape[1], likelihood.compute_hessian(jacobian)
            root, (by_mean, by_params) = (
                self._invert_error_block(hessian, params).root,
                likelihood.slopes,
            )
            scores = (
                by_params @ root @ (root.T @ hessian[size:, :size]) - by_mean[:, None] * jacobian
            )
            matrix, slopes = likelihood.sigma * scores, likelihood.sigma * weights
        else:
            matrix = likelihood.whiten(jacobian)
        arrays = slopes, weights, likelihood.counts, dataset.clusters, dataset.copies
        return Scores(create_jacobian([matrix]), *arrays)

    def compute_deviance(self, params: Array) -> Array:
        return self.evaluate_likelihood(params).deviance

    def compute_log_likelihood(self, params: Array, *totals: Array) -> Array:
        return -self.compute_objective(params)

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        likelihood, zeros = self.evaluate_likelihood(params), xp.zeros(self.dataset.row_count)
        rows = self.regression.create_rows(zeros, zeros[:0])._replace(weights=zeros + 1)
        noise = run_traced(type(self.family).draw_response, self.family, key, rows, dispersion)
        noise = xp.where(likelihood.active_mask, noise, 0)
        if self.correlation is not None:
            noise = self.correlation.correlate(noise, params[-1])
        y = likelihood.mean + noise * xp.exp(likelihood.log_factors)
        return self.with_dataset(y=xp.where(likelihood.active_mask, y, self.dataset.y))

    def _compute_mean_curvature(self, params: Array, likelihood: Likelihood, basis: Array) -> Array:
        """Return the term of the Hessian that `Likelihood.compute_hessian` omits, in `basis`."""
        if not isinstance(self.predictor, NonlinearPredictor):
            return xp.zeros_like(basis)
        slopes, mask = likelihood.counts * likelihood.slopes.mean, self.dataset.active_mask
        return basis.T @ self.predictor.compute_hessian(params[: len(basis)], slopes, mask) @ basis

    def _get_error_params(self, likelihood: Likelihood) -> Array:
        values = xp.append(likelihood.variance_params, xp.log(likelihood.sigma))
        return values if likelihood.z is None else xp.append(values, likelihood.z)

    def _find_active_bounds(self, params: Array) -> Array:
        """Return a mask of the auxiliary parameters on a bound. Only a bound makes z zero."""
        (lower, upper), auxiliary = self.variance.bounds, self.split_params(params)[1]
        is_variance_param = np.arange(len(auxiliary)) < self.variance.starts.shape[1]
        return xp.where(
            is_variance_param, (auxiliary == lower) | (auxiliary == upper), auxiliary == 0
        )

    def _invert_error_block(self, hessian: Array, params: Array) -> linalg.Inverse:
        """Invert the Hessian of the error parameters that are free and not redundant."""
        size, count = len(params) - self.auxiliary_count, self.variance.starts.shape[1]
        is_on_bound, is_known = self._find_active_bounds(params), self.known_dispersion is not None
        masks = [is_on_bound[:count], xp.full(1, is_known, bool), is_on_bound[count:]]
        block = hessian[size:, size:]
        norms = _REDUNDANCY_SCALE * xp.sqrt(xp.abs(linalg.get_diagonal(block)))
        return linalg.invert_semidefinite(block, xp.concatenate(masks), norms)


def _compute_basis(likelihood: Likelihood, jacobian: Array) -> tuple[Array, Array]:
    """Return a matrix that makes the whitened Jacobian orthonormal, and its generalized inverse.

    A Hessian in this basis keeps the accuracy of QR. Aliased columns map to zero.
    """
    weighted = likelihood.whiten(jacobian) * xp.sqrt(likelihood.counts)[:, None]
    factor = linalg.compute_qr_factor(weighted)
    basis = linalg.create_curvature(factor, True).invert(xp.zeros(len(factor), bool)).root
    return basis, (factor @ basis).T @ factor


def _factor_hessian(hessian: Array, inverse_basis: Array) -> Array:
    """Return a root of the convex substitute of `hessian`, whose first columns are in a basis."""
    size, model = len(inverse_basis), QuadraticModel(xp.zeros(()), xp.zeros(len(hessian)), hessian)
    factor = reflect_eigenvalues(model, factored=True).curvature
    return xp.concatenate([factor[:, :size] @ inverse_basis, factor[:, size:]], axis=1)
