"""Maximum likelihood from the log-density of each row."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import jax

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.dataset import Dataset
from jaxreg.core.problem import PER_ROW, STATIC, FitStatistics, Scores
from jaxreg.core.traits import ModelTraits
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.links import LINKS
from jaxreg.families.samplers import create_row_keys
from jaxreg.linalg.reductions import sum_vectors
from jaxreg.regression.base import PredictorProblem
from jaxreg.regression.coefficients import CoefficientPredictor
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.solvers.indefinite import reflect_eigenvalues
from jaxreg.solvers.interfaces import QuadraticModel
from jaxreg.tracing.derivatives import compute_jvp, compute_vjp
from jaxreg.tracing.staging import run_traced, traced

_HESSIAN_BATCH_SIZE = 16  # columns


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DensityProblem(PredictorProblem):
    """The `predictor` is the log-density, so its Jacobian holds the rows' scores. Its first
    `response_count` columns are the response, and `dataset.y` repeats the first of them."""

    predictor: NonlinearPredictor = field(metadata=PER_ROW)
    dataset: Dataset
    response_count: int = field(metadata=STATIC)
    mean: NonlinearPredictor | None  # like `sampler`, it takes its columns from `predictor`
    sampler: NonlinearPredictor | None

    traits: ClassVar[ModelTraits] = ModelTraits(
        is_row_additive=True, is_likelihood=True, has_leverage=False
    )

    def compute_initial_params(self, coefficients: Array | None) -> Array:
        assert coefficients is not None  # given, or found by the search
        return coefficients

    def compute_objective(self, params: Array) -> Array:
        return -xp.sum(self.dataset.apply_weights(self.predictor.evaluate(params)))

    @traced
    def compute_gradient(self, params: Array) -> Array:
        predictor, weights = self.predictor, -self._row_weights
        if predictor.function.forward_only:
            return predictor.compute_jacobian(params, self.dataset.active_mask).rmatvec(weights)
        return compute_vjp(predictor.evaluate, params, weights)

    @traced
    def compute_hessian(self, params: Array) -> Array:
        compute_column = partial(compute_jvp, self.compute_gradient, params)
        basis = xp.eye(len(params))
        if len(params) <= 4 * _HESSIAN_BATCH_SIZE:
            hessian = xp.vmap(compute_column)(basis)
        else:
            hessian = xp.map_sequentially(compute_column, basis, batch_size=_HESSIAN_BATCH_SIZE)
        return (hessian + hessian.T) / 2

    def compute_curvature_diagonal(self, params: Array) -> Array:
        jacobian = self.predictor.compute_jacobian(params, self.dataset.active_mask)
        return self._row_weights @ jacobian.matrix**2

    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel:
        predictor, size, is_by_row = (
            self.predictor,
            len(params),
            self.predictor.function.reverses_by_row,
        )
        if is_by_row and isinstance(predictor, CoefficientPredictor) and predictor.is_narrow:
            reduced, values = predictor.reduce(params)
            total, *terms = (
                -self.dataset.apply_weights(t) for t in reduced.differentiate_twice(values)
            )
            objective, first, second = xp.sum(total), terms[: len(values)], terms[len(values) :]
            gradient, hessian = predictor.sum_derivatives(first, second)
        elif is_by_row and size <= linalg.FEW_COLUMNS:
            terms = predictor.differentiate_twice(params)
            terms = [-self.dataset.apply_weights(term) for term in terms]
            objective, *sums = sum_vectors(linalg.apply_optimization_barrier(terms))
            gradient, pairs = xp.stack(sums[:size]), xp.stack(sums[size:])
            hessian = linalg.unpack_symmetric(pairs, size)
        else:
            objective, gradient = self.compute_objective(params), self.compute_gradient(params)
            hessian = self.compute_hessian(params)
        model = QuadraticModel(objective, gradient, hessian)
        return model if observed and not factored else reflect_eigenvalues(model, factored)

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        model = self.compute_derivatives(params, True, factored, False) if observed else None
        return FitStatistics(information=None if model is None else model.curvature)

    def compute_scores(self, params: Array) -> Scores:
        dataset = self.dataset
        weights = (dataset.counts > 0) * (1.0 if dataset.weights is None else dataset.weights)
        jacobian = self.predictor.compute_jacobian(params, dataset.active_mask)
        return Scores(jacobian, weights, weights, dataset.counts, dataset.clusters, dataset.copies)

    def compute_mean(self, params: Array) -> Array:
        if self.mean is None:
            return xp.full(self.dataset.row_count, xp.nan)
        columns = self.predictor.columns[self.response_count :] or self.predictor.columns
        return replace(self.mean, columns=columns).evaluate(params)

    def compute_log_likelihood(self, params: Array, *totals: Array) -> Array:
        return -self.compute_objective(params)

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        assert self.sampler
        row_count, columns = self.dataset.row_count, self.predictor.columns
        keys = run_traced(create_row_keys, key, row_count)
        drawn = self.sampler.function(self.sampler.constants, keys, columns, params)
        predictor = replace(self.predictor, columns=(*drawn, *columns[self.response_count :]))
        return self.with_predictor(predictor).with_dataset(y=drawn[0].reshape(row_count, -1)[:, 0])

    def to_least_squares(self) -> RegressionProblem:
        """Return least squares on the log-density, which tests two points for equivalence."""
        dataset = self.dataset.replace(y=xp.zeros(self.dataset.row_count))
        return RegressionProblem(self.predictor, dataset, GAUSSIAN, LINKS["identity"])

    @property
    def _row_weights(self) -> Array:
        return self.dataset.apply_weights(xp.ones(self.dataset.row_count))
