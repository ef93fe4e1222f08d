"""Firth's (1993) penalty, half the log-determinant of the information, for a design matrix."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.core.problem import FitStatistics
from jaxreg.core.traits import ModelTraits
from jaxreg.families.family import Family, Rows
from jaxreg.families.row_derivatives import compute_information, trace_by_row
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.solvers.interfaces import QuadraticModel, SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.tracing.derivatives import differentiate_elementwise


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FirthRegression(RegressionWrapper):
    """Its estimates are always finite. The penalty is not additive over blocks of rows."""

    traits: ClassVar[ModelTraits] = ModelTraits()

    def compute_objective(self, params: Array) -> Array:
        return self.compute_derivatives(params, False, False, True).objective

    def compute_gradient(self, params: Array) -> Array:
        return self.compute_derivatives(params, False, False, True).gradient

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        """With I = XᵀWX, the derivative of log det I in a row's weight is xᵀI⁻¹x."""
        rows, design = self.compute_rows(params), self.predictor.compute_jacobian(params)
        weights, weight_slopes = _differentiate_information(self.family, rows)
        information = self.compute_curvature(design, weights, factored)
        inverse = linalg.create_curvature(information, factored).invert(xp.zeros(len(params), bool))
        variances = design.transform_columns(inverse.root).compute_squared_row_norms()
        penalty = xp.sum(xp.log(xp.where(inverse.aliased, 1, linalg.get_diagonal(inverse.root))))
        gradient = self.regression.compute_gradient(params)
        gradient -= design.rmatvec(self.dataset.apply_weights(weight_slopes * variances)) / 2
        # The penalty acts like additional trials, in proportion to each row's leverage.
        curvature = self.compute_curvature(design, weights * (1 + weights * variances), factored)
        objective = self.regression.compute_objective(params) + penalty
        return QuadraticModel(objective, gradient, curvature)

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        rows, design = self.compute_rows(params), self.predictor.compute_jacobian(params)
        information = self.compute_curvature(design, self.compute_information(rows), factored)
        return FitStatistics(self.compute_deviance(params), information=information)


class FirthProblemBuilder(ProblemBuilder):
    traits = FirthRegression.traits

    def build_problem(self, *args: Any, **kwargs: Any) -> FirthRegression:
        return FirthRegression(self.build_regression(*args, **kwargs))


def compute_unpenalized_start(problem: FirthRegression, inputs: None) -> Array:
    """Take a few steps without the penalty: high leverage can leave a second maximum there."""
    regression, solver, options = problem.to_regression(), NewtonSolver(), SolverOptions(1e-3, 8)
    return xp.while_loop(
        lambda state: state.status == Status.RUNNING,
        lambda state: solver.run_step(regression, state, options),
        solver.init_state(regression, regression.compute_initial_params(None), options),
    ).params


@trace_by_row
def _differentiate_information(family: Family, rows: Rows) -> tuple[Array, Array]:
    return differentiate_elementwise(
        lambda eta: compute_information(family, rows._replace(eta=eta)), rows.eta
    )
