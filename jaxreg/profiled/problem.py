"""The base of problems that solve for their coefficients at given variance parameters.

The solver projects the coefficients, and so sees only the profiled criterion.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, cast

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import STATIC
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, SolverOptions
from jaxreg.tracing.jaxprs import simplify_function

_MAX_FORWARD_PARAMS = 3  # up to this count, forward mode alone compiles and runs faster
_SADDLE_CURVATURE, _MIN_SADDLE_STEP = 1e-3, 0.02  # a clearly negative curvature; a step along it


@dataclass(frozen=True)
class ProfiledProblem[Summary](RegressionWrapper):
    """The auxiliary parameters are the family's shape and the variance parameters."""

    cached_summary: Summary | None = field(default=None, kw_only=True)
    # Use a slower form of the criterion, which has less rounding error.
    is_precise: bool = field(default=False, kw_only=True, metadata=STATIC)

    # Whether every QR solve uses that form, or only a solve after `needs_precision`.
    is_precise_under_qr: ClassVar[bool] = False

    @abstractmethod
    def compute_summary(self) -> Summary:
        """Return the statistics of the rows that do not depend on the variance parameters."""

    @abstractmethod
    def compute_default_params(self, coefficients: Array | None) -> Array:
        """Return initial values of all parameters. `coefficients` may hold NaN."""

    @abstractmethod
    def solve_coefficients(self, params: Array) -> Array:
        """Return the optimal coefficients at the auxiliary parameters of `params`."""

    @abstractmethod
    def differentiate_criterion(self, params: Array, use_qr: bool = False) -> QuadraticModel:
        """Return the criterion, in units of log-likelihood, and its auxiliary derivatives."""

    @abstractmethod
    def propose_restarts(self, params: Array) -> Array:
        """Return rows of auxiliary parameters from which a solver may reach a lower minimum than
        the one at `params`. Rows that are not worth a solve are NaN."""

    def needs_precision(self, params: Array, has_stalled: Array) -> Array:
        """Return True if a solve that ended at `params` should continue in the precise form."""
        return xp.zeros((), bool)

    def compute_min_curvature(self, eigenvalues: Array) -> Array:
        """Return the curvature assigned to a flat direction, given the Hessian's `eigenvalues`."""
        return 3e-7 * eigenvalues.max() + 1e-7

    @property
    def coefficient_count(self) -> int:
        return cast(LinearPredictor, self.predictor).column_count

    @property
    def design(self) -> Array:
        return cast(LinearPredictor, self.predictor).compute_jacobian(None).matrix

    @property
    def summary(self) -> Summary:
        return self.compute_summary() if self.cached_summary is None else self.cached_summary

    def with_summary(self) -> Self:
        return replace(self, cached_summary=self.summary)

    def with_precision(self) -> Self:
        return replace(self, is_precise=True, cached_summary=None)

    def precompute(self, options: SolverOptions) -> Self:
        fixed_values = xp.where(options.lower == options.upper, options.lower, xp.nan)
        return replace(self, fixed_values=fixed_values, cached_summary=None).with_summary()

    def get_fixed_coefficients(self) -> tuple[Array, Array]:
        """Return a mask of the fixed coefficients, and their values, with zero for the others."""
        size = self.coefficient_count
        values = xp.full(size, xp.nan) if self.fixed_values is None else self.fixed_values[:size]
        return ~xp.isnan(values), xp.nan_to_num(values)

    def compute_initial_params(self, coefficients: Array | None) -> Array:
        """For a restart, `coefficients` holds all parameters, with NaN for the defaults."""
        if coefficients is None or len(coefficients) == self.coefficient_count:
            return self.compute_default_params(coefficients)
        defaults = self.compute_default_params(coefficients[: self.coefficient_count])
        return xp.where(xp.isnan(coefficients), defaults, coefficients)

    def compute_convergence_scale(self) -> ConvergenceScale:
        scale = super().compute_convergence_scale()
        magnitude = xp.where(xp.isnan(scale.magnitude), xp.nan, 100 * scale.observation_count)
        return replace(scale, magnitude=magnitude, has_dispersion=False, least_squares=False)

    def project_params(self, params: Array, linear: tuple[int, ...], use_qr: bool = False) -> Array:
        return xp.append(self.solve_coefficients(params), self.split_params(params)[1])

    def compute_objective(self, params: Array) -> Array:
        return self.differentiate_criterion(params).objective

    def compute_gradient(self, params: Array) -> Array:
        """Return the equations that the estimate solves."""
        # Zero, but it keeps the Jacobian invertible if a variance parameter is unidentified.
        ridge = 1e-10 * self.split_params(params - xp.stop_gradient(params))[1]
        errors = self.split_params(params)[0] - self.solve_coefficients(params)
        return xp.append(errors, self.differentiate_criterion(params).gradient + ridge)

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        """The Hessian is made convex, and large enough that no step is longer than one."""
        value, gradient, hessian = self.differentiate_criterion(params, factored)
        eigenvalues, axes = xp.linalg.eigh(hessian)
        slopes = gradient @ axes
        # Where the criterion is concave the slope is kept from vanishing, so no saddle attracts.
        shortfall = xp.maximum(-_MIN_SADDLE_STEP * eigenvalues - xp.abs(slopes), 0)
        shortfall = xp.where(eigenvalues < -_SADDLE_CURVATURE, shortfall, 0)
        gradient = gradient + axes @ xp.where(slopes < 0, -shortfall, shortfall)
        eigenvalues = xp.maximum(xp.abs(eigenvalues), xp.abs(slopes))
        roots = xp.sqrt(xp.maximum(eigenvalues, self.compute_min_curvature(eigenvalues)))
        coefficients = self.split_params(params)[0]
        factor = xp.block_diag(xp.diag(1 / (1 + xp.abs(coefficients))), roots[:, None] * axes.T)
        gradient = xp.append(xp.zeros_like(coefficients), gradient)
        return QuadraticModel(value, gradient, factor if factored else factor.T @ factor)


def compute_cholesky_by_qr(rows: Array) -> Array:
    """Return the upper Cholesky factor of rowsᵀ·rows, without forming that product."""
    factor = linalg.compute_qr_factor(rows)
    return factor * xp.where(factor.diagonal() < 0, -1, 1)[:, None]


def differentiate_twice(
    function: Callable[[Array], Array], point: Array, is_sequential: bool = False
) -> QuadraticModel:
    """Return a scalar function's value, gradient and Hessian at `point`, from one trace of it.

    With `is_sequential`, it takes one forward pass after another, and so stores no intermediates.
    """
    function, size = simplify_function(function, point), len(point)

    def compute_gradient(point: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(function)(point)
        return gradient, (value, gradient)

    def differentiate_along(direction: Array) -> tuple:
        return jax.jvp(lambda x: jax.jvp(function, (x,), (direction,)), (point,), (direction,))

    if size > _MAX_FORWARD_PARAMS and not is_sequential:
        hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(point)
        return QuadraticModel(value, gradient, hessian)
    if size == 1:  # vmap would take a third of the time of tracing
        (value, slope), (_, curvature) = differentiate_along(np.ones(1))
        return QuadraticModel(value, slope[None], curvature[None, None])
    # The curvatures along each axis and each sum of two axes determine the Hessian.
    identity, (rows, columns) = np.eye(size), np.tril_indices(size)
    directions = np.maximum(identity[rows], identity[columns])
    if is_sequential:
        (values, slopes), (_, curvatures) = xp.map_sequentially(differentiate_along, directions)
    else:
        (values, slopes), (_, curvatures) = xp.vmap(differentiate_along)(directions)
    curvatures = linalg.unpack_symmetric(curvatures, size)
    diagonal = linalg.get_diagonal(curvatures)
    hessian = xp.where(identity == 1, curvatures, (curvatures - diagonal - diagonal[:, None]) / 2)
    return QuadraticModel(values[0], slopes[np.flatnonzero(rows == columns)], hessian)
