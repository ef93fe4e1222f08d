"""The base of problems that contain a `RegressionProblem`, such as penalized and mixed models."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.dataset import Dataset
from jaxreg.core.problem import PER_ROW, FitStatistics, Scores
from jaxreg.families.family import Family, Rows
from jaxreg.families.links import Link
from jaxreg.regression.base import FamilyProblem
from jaxreg.regression.initial_params import compute_initial_params
from jaxreg.regression.predictors import Predictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel


@dataclass(frozen=True)
class RegressionWrapper(FamilyProblem):
    """Delegates to `regression`. A subclass sets `traits`, and overrides what its model changes.

    It may append parameters by overriding `auxiliary_count`. It must then define the derivatives,
    since those of `regression` do not cover them.
    """

    regression: RegressionProblem = field(metadata=PER_ROW)

    @property
    def dataset(self) -> Dataset:
        return self.regression.dataset

    @property
    def predictor(self) -> Predictor:
        return self.regression.predictor

    @property
    def family(self) -> Family:
        return self.regression.family

    @property
    def link(self) -> Link:
        return self.regression.link

    def with_regression(self, **changes: Any) -> Self:
        """Return the problem with these fields of its `regression` replaced."""
        return replace(self, regression=replace(self.regression, **changes))

    def with_dataset(self, **changes: Array | None) -> Self:
        return replace(self, regression=self.regression.with_dataset(**changes))

    def with_predictor(self, predictor: Predictor) -> Self:
        return self.with_regression(predictor=predictor)

    def fix_params(self, values: Array) -> Self:
        regression = self.regression.fix_params(self.get_regression_params(values))
        return replace(self, regression=regression, fixed_values=values)

    def get_regression_params(self, params: Array) -> Array:
        """Return `params` without those that this problem appends."""
        extra_count = self.auxiliary_count - self.regression.auxiliary_count
        return params[: len(params) - extra_count] if extra_count else params

    def to_regression(self) -> RegressionProblem:
        return self.regression.to_regression()

    def to_working_regression(self, params: Array) -> RegressionProblem:
        """Return the regression with this problem's residuals and scores at `params`. Override it
        if the rows' weights or predictors depend on the parameters."""
        return self.regression

    def to_least_squares(self) -> RegressionProblem:
        return self.regression.to_least_squares()

    def create_rows(self, eta: Array, shape: Array) -> Rows:
        return self.regression.create_rows(eta, self.get_regression_params(shape))

    def compute_initial_params(self, coefficients: Array | None) -> Array:
        return compute_initial_params(self, coefficients)

    def compute_convergence_scale(self) -> ConvergenceScale:
        scale = self.regression.compute_convergence_scale()
        return replace(scale, auxiliary_count=self.auxiliary_count)

    def compute_objective(self, params: Array) -> Array:
        return self.regression.compute_objective(self.get_regression_params(params))

    def compute_gradient(self, params: Array) -> Array:
        return self.regression.compute_gradient(params)

    def compute_curvature_diagonal(self, params: Array) -> Array:
        return self.regression.compute_curvature_diagonal(params)

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        return self.regression.compute_derivatives(params, observed, factored, convex)

    def project_params(self, params: Array, linear: tuple[int, ...], use_qr: bool = False) -> Array:
        return self.regression.project_params(params, linear, use_qr)

    def compute_scores(self, params: Array) -> Scores:
        return self.regression.compute_scores(self.get_regression_params(params))

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        params, step = map(self.get_regression_params, (params, step))
        return self.regression.compute_statistics(params, step, observed, factored)


@dataclass(frozen=True)
class WorkingRegressionWrapper(RegressionWrapper):
    """A least-squares objective with the gradient of `to_working_regression` at each point."""

    def compute_deviance(self, params: Array) -> Array:
        return 2 * self.compute_objective(params)

    def compute_gradient(self, params: Array) -> Array:
        return self.to_working_regression(params).compute_gradient(params)

    def compute_curvature_diagonal(self, params: Array) -> Array:
        return self.to_working_regression(params).compute_curvature_diagonal(params)

    def project_params(self, params: Array, linear: tuple[int, ...], use_qr: bool = False) -> Array:
        """The working regression depends on every parameter, so this is one step, not a solve."""
        if not linear:
            return params
        return self.to_working_regression(params).project_params(params, linear, use_qr)

    def compute_scores(self, params: Array) -> Scores:
        return self.to_working_regression(params).compute_scores(params)
