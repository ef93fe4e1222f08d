"""The negative log-likelihood of normal errors with a variance function and a correlation.

Its parameters are the coefficients, then the *error parameters*: those of the variance function,
log σ, and the correlation's z. Derivatives in a row's mean have closed forms, and the predictor's
Jacobian joins them, as in a GLM.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.dataset import Dataset
from jaxreg.models.error_model.correlation import Correlation, Precision
from jaxreg.models.error_model.variance import ConstantVariance, compute_log_density

MIN_RELATIVE_VARIANCE = 1e-30  # of the errors to the response; it keeps an exact fit's log finite


class ErrorStructure(NamedTuple):
    """What the likelihood needs, besides the data and the parameters."""

    variance: ConstantVariance
    correlation: Correlation | None
    typical_mean: Array
    is_sd_known: bool  # σ is one


class RowSlopes(NamedTuple):
    """The derivatives of one observation's term of the objective, by row."""

    mean: Array
    error_params: Array  # (rows, error parameters)


class Likelihood:
    """The likelihood at one point, with σ at its optimum. `params` excludes the coefficients."""

    def __init__(
        self, structure: ErrorStructure, dataset: Dataset, mean: Array, params: Array
    ) -> None:
        self.structure, (variance, correlation, typical_mean, is_sd_known) = structure, structure
        self.variance_params = params
        self.z: Any = None  # unless there is a correlation
        if correlation is not None:
            self.variance_params, self.z = params[:-1], params[-1]
        self.active_mask = dataset.counts > 0
        if variance.vanishes_at_zero and correlation is None:
            # Such a response has probability one, whatever the parameters.
            self.active_mask &= (mean != 0) | (dataset.y != 0)
        self.counts = xp.where(self.active_mask, dataset.counts, 0)
        self.nobs = xp.sum(self.counts)
        self.mean = xp.where(self.active_mask, mean, typical_mean)
        log_factors = variance.compute_log_factor(self.mean, self.variance_params, typical_mean)
        if dataset.weights is not None:
            log_factors = log_factors - xp.log(dataset.weights) / 2
        self.log_factors = xp.where(self.active_mask, log_factors, 0)  # of SD over σ
        self.root_weights = xp.where(self.active_mask, xp.exp(-log_factors), 0)
        y = xp.where(self.active_mask, dataset.y, 0)
        self.pearson = self.root_weights * (y - self.mean)
        decorrelated, self.log_determinants = self._decorrelate(self.pearson[:, None])
        self.decorrelated = xp.where(self.active_mask, decorrelated[:, 0], 0)
        self.deviance = xp.sum(self.counts * self.decorrelated**2)
        self.magnitude = xp.sum(self.counts * (self.root_weights * y) ** 2)
        squares = self.deviance + MIN_RELATIVE_VARIANCE * self.magnitude
        self.sigma = xp.ones(()) if is_sd_known else xp.sqrt(squares / self.nobs)

    @property
    def objective(self) -> Array:
        log_sd = self.log_factors + xp.log(self.sigma) + self.log_determinants / 2
        return -xp.sum(self.counts * compute_log_density(self.decorrelated / self.sigma, log_sd))

    def whiten(self, matrix: Array) -> Array:
        """Return `matrix` with its rows scaled and decorrelated like the residuals."""
        whitened = self._decorrelate(matrix * self.root_weights[:, None])[0]
        return xp.where(self.active_mask[:, None], whitened, 0)

    @cached_property
    def precision(self) -> Precision:
        if self.structure.correlation is None:
            return Precision(lambda values, order: values, (xp.zeros(()),) * 3)
        return self.structure.correlation.compute_precision(self.z)

    @cached_property
    def slopes(self) -> RowSlopes:
        (by_mean, *by_params), _ = self._log_sd_derivatives
        columns = [slope * self._log_sd_slopes for slope in by_params]
        if self.z is not None:
            terms = self._standardized * self._multiply_standardized(1)
            columns.append((self.precision.log_determinants[1] + terms) / 2)
        mean = by_mean * self._log_sd_slopes - self._weighted * self.root_weights / self.sigma
        error_params = xp.where(self.active_mask[:, None], xp.column_stack(columns), 0)
        return RowSlopes(xp.where(self.active_mask, mean, 0), error_params)

    def compute_hessian(self, jacobian: Array) -> Array:
        """Return the Hessian of all parameters, less the second derivatives of the mean."""
        (first, second), counts = self._log_sd_derivatives, self.counts
        standardized, inverse_sd = self._standardized, self.root_weights / self.sigma
        # Minus the derivatives of the standardized residuals.
        by_mean = inverse_sd + standardized * first[0]
        changes = xp.column_stack(
            [by_mean[:, None] * jacobian, *(standardized * d for d in first[1:])]
        )
        weighted_changes = changes.T * counts
        hessian = weighted_changes @ self.precision.multiply(changes, 0)

        def compute_row_curvature(i: int, j: int) -> Array:
            """The rest of the second derivative in variables j ≤ i, where 0 is the mean."""
            change = standardized * first[j] + inverse_sd * ((i == 0) + (j == 0))
            return counts * (
                second[i][j] * self._log_sd_slopes + self._weighted * first[i] * change
            )

        indices = range(1, len(first))
        mixed = xp.stack([compute_row_curvature(i, 0) for i in indices]) @ jacobian
        sums = {(i, j): compute_row_curvature(i, j).sum() for i in indices for j in indices[:i]}
        corner = xp.stack(
            [xp.stack([sums[max(i, j), min(i, j)] for j in indices]) for i in indices]
        )
        gram = (jacobian.T * compute_row_curvature(0, 0)) @ jacobian
        hessian += xp.block([[gram, mixed.T], [mixed, corner]])
        if self.z is None:
            return hessian
        cross = -weighted_changes @ self._multiply_standardized(1)
        terms = self.precision.log_determinants[2] + standardized * self._multiply_standardized(2)
        last = xp.sum(counts * terms) / 2
        return xp.block([[hessian, cross[:, None]], [cross[None], last[None, None]]])

    def concentrate(self, gradient: Array, hessian: Array) -> tuple[Array, Array]:
        """Remove log σ from the derivatives of all parameters."""
        index = len(hessian) - 1 - (self.z is not None)
        kept = np.delete(np.arange(len(hessian)), index)
        column, reduced = hessian[kept, index], hessian[kept][:, kept]
        if not self.structure.is_sd_known:
            reduced = reduced - column * column[:, None] / (2 * self.nobs)
        return gradient[kept], reduced

    def _decorrelate(self, values: Array) -> tuple[Array, Scalar]:
        correlation = self.structure.correlation
        return (values, 0.0) if correlation is None else correlation.decorrelate(values, self.z)

    @cached_property
    def _log_sd_derivatives(self) -> tuple[list, list]:
        """`LogFactorDerivatives`, with log σ as the last variable."""
        variance, _, typical_mean, _ = self.structure
        first, second = variance.differentiate(self.mean, self.variance_params, typical_mean)
        return [*first, 1.0], [*second, [0.0] * (len(first) + 1)]

    @cached_property
    def _standardized(self) -> Array:
        return self.pearson / self.sigma

    @cached_property
    def _weighted(self) -> Array:
        return self._multiply_standardized(0)

    @cached_property
    def _log_sd_slopes(self) -> Array:
        """The derivative of the objective in each row's log SD."""
        return 1 - self._weighted * self._standardized

    def _multiply_standardized(self, order: int) -> Array:
        return self.precision.multiply(self._standardized[:, None], order)[:, 0]
