"""Problems with a predictor, and problems with a predictor, a family and a link."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.families import row_derivatives
from jaxreg.families.family import Family, Rows
from jaxreg.families.links import Link
from jaxreg.linalg.jacobians import Jacobian, JacobianLayout
from jaxreg.regression.predictors import LinearPredictor, NonlinearPredictor, Predictor
from jaxreg.solvers.interfaces import ConvergenceScale
from jaxreg.tracing.staging import run_traced


@dataclass(frozen=True)
class PredictorProblem(Problem):
    """A problem with a `PER_ROW` field `predictor`: a design matrix, or a user's function."""

    if TYPE_CHECKING:  # a field or a property of the subclass

        @property
        def predictor(self) -> Predictor: ...

    @property
    def is_rowwise(self) -> bool:
        return self.predictor.rowwise

    def compute_convergence_scale(self) -> ConvergenceScale:
        return replace(super().compute_convergence_scale(), noise=self.predictor.noise)

    def with_predictor(self, predictor: Predictor) -> Self:
        return replace(self, predictor=predictor)  # type: ignore[call-arg]

    def with_layout(self, layout: JacobianLayout) -> Self:
        return self.with_predictor(replace(self.predictor, layout=layout))

    def fix_params(self, values: Array) -> Self:
        problem = replace(self, fixed_values=values)
        if isinstance(self.predictor, NonlinearPredictor):
            return problem.with_predictor(self.predictor.fix_params(self.split_params(values)[0]))
        return problem

    def find_required_rows(self, counts: Array, xp: ModuleType) -> list[Array]:
        """Return the extremes of a function's columns, which may be a group's only rows."""
        columns = self.predictor.columns if isinstance(self.predictor, NonlinearPredictor) else ()
        signed = (sign * column for column in columns if column.ndim == 1 for sign in (1, -1))
        return [xp.argmax(xp.where(counts > 0, values, -xp.inf)) for values in signed]


@dataclass(frozen=True)
class FamilyProblem(PredictorProblem):
    """What `RegressionProblem` and `RegressionWrapper` derive from `compute_rows`."""

    if TYPE_CHECKING:  # fields or properties of the subclass

        @property
        def family(self) -> Family: ...
        @property
        def link(self) -> Link: ...

    @abstractmethod
    def to_least_squares(self) -> "FamilyProblem":
        """Return a weighted least-squares approximation, from which to find start values."""

    @property
    def auxiliary_count(self) -> int:
        return self.family.auxiliary_count

    @property
    def known_dispersion(self) -> float | None:
        return self.family.dispersion

    @property
    def offset(self) -> Array:
        """The part of a linear predictor that the free coefficients do not contribute."""
        predictor = self.predictor
        assert isinstance(predictor, LinearPredictor)
        if self.fixed_values is not None:
            return predictor.evaluate(xp.nan_to_num(self.split_params(self.fixed_values)[0]))
        return xp.zeros(self.dataset.row_count) if predictor.offset is None else predictor.offset

    def create_rows(self, eta: Array, shape: Array) -> Rows:
        """Return the family's view of the data, at the predictor values `eta`."""
        dataset = self.dataset
        weights: Any = 1.0 if dataset.weights is None else dataset.weights
        return Rows(dataset.y, eta, self.link, shape, weights, dataset.trials)

    def compute_rows(self, params: Array) -> Rows:
        coefficients, shape = self.split_params(params)
        return self.create_rows(self.predictor.evaluate(coefficients), shape)

    def compute_information(self, rows: Rows) -> Array:
        return row_derivatives.compute_information(self.family, rows)

    def compute_curvature(self, jacobian: Jacobian, row_curvatures: Array, factored: bool) -> Array:
        """Return JᵀWJ, or its factor R, where W is `row_curvatures` times the data's weights."""
        weights = self.dataset.apply_weights(row_curvatures)
        if factored:
            return linalg.compute_qr_factor(jacobian.matrix * xp.sqrt(weights)[:, None])
        return jacobian.compute_gram(weights)

    def compute_mean(self, params: Array) -> Array:
        return self.compute_rows(params).mean

    def compute_deviance(self, params: Array) -> Array:
        half_deviances = self.family.compute_half_deviance(self.compute_rows(params))
        return 2 * xp.sum(self.dataset.apply_weights(half_deviances))

    def compute_log_likelihood(
        self, params: Array, deviance: Array, nobs: Array, weight_sum: Array
    ) -> Array:
        """Return NaN if the family has no likelihood."""
        if not self.family.has_likelihood:
            return xp.full((), xp.nan)
        terms = self.family.compute_loglik(self.compute_rows(params), deviance, nobs, weight_sum)
        terms = xp.broadcast_to(terms, self.dataset.y.shape)  # the same in all unweighted rows
        return xp.sum(self.dataset.replace(weights=None).apply_weights(terms))

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        family, rows = self.family, self.compute_rows(params)
        y = run_traced(type(family).draw_response, family, key, rows, dispersion)
        return self.with_dataset(y=y)

    def compute_residuals(self, params: Array) -> Array:
        """Return the residuals to resample, whose variances are inverse to the data's weights."""
        return self.dataset.y - self.compute_mean(params)

    def with_residuals(self, params: Array, fitted: Array, residuals: Array) -> Self:
        """Return the problem that has `residuals` at `params`, where its means are `fitted`."""
        return self.with_dataset(y=fitted + residuals)

    def with_separation(self, direction: Array) -> Self:
        changes = self.predictor.compute_jacobian(direction).matvec(direction)
        return self.with_dataset(separated_mask=xp.abs(changes) > 0.5)
