"""The problems of each kind of response: normal errors, a family, and a user's log-density."""

from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import FitStatistics
from jaxreg.models.error_model.problem import ErrorModelProblem
from jaxreg.models.error_model.variance import ConstantVariance
from jaxreg.models.mixed.degrees_of_freedom import WorkingRows
from jaxreg.models.mixed.generalized_problem import GeneralizedMixedProblem
from jaxreg.models.random_params.losses import (
    MIN_RELATIVE_VARIANCE,
    FamilyResponses,
    NormalErrors,
)
from jaxreg.models.random_params.problem import RandomParamsProblem
from jaxreg.regression.base import PredictorProblem
from jaxreg.tracing.staging import traced

_EXACT_FIT_RATIO = 10 * MIN_RELATIVE_VARIANCE  # of σ² to the mean square of the response


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RandomRegression(RandomParamsProblem, GeneralizedMixedProblem):  # type: ignore[misc]
    """The function gives the linear predictor of a family."""

    @property
    def distribution(self) -> FamilyResponses | NormalErrors:
        return FamilyResponses(self.family, self.link)

    @property
    def has_dispersion(self) -> bool:
        return self.family.dispersion is None

    def create_pooled_problem(self) -> PredictorProblem:
        return self.regression

    def compute_constant(self) -> Array:
        linear = self.regression.with_predictor(self.regression.to_constant_model().predictor)
        return GeneralizedMixedProblem(linear, random=self.random).compute_constant()

    def linearize_rows(self, params: Array) -> WorkingRows:
        coefficients, auxiliary = self.split_params(params)
        dispersion = self.family.dispersion or xp.exp(auxiliary[self.loss.auxiliary_count - 1])
        weights = self.dataset.apply_weights(self.compute_row_information(params)) / dispersion
        effects = xp.zeros((len(weights), len(self.random.targets)))
        return self.create_working_rows(coefficients, effects, weights)

    def compute_row_information(self, params: Array) -> Array:
        """Return it at effects of zero, without the weights and the dispersion."""
        return self.compute_information(self.compute_rows(params))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RandomNormalRegression(RandomRegression):
    """The function gives the mean of normal errors, whose SD may depend on it."""

    errors: NormalErrors

    @property
    def distribution(self) -> NormalErrors:
        return self.errors

    def create_pooled_problem(self) -> PredictorProblem:
        variance, typical_mean = self.errors.variance, self.errors.typical_mean
        if variance == ConstantVariance():
            return self.regression
        return ErrorModelProblem(self.regression, variance, None, typical_mean)

    def compute_constant(self) -> Array:
        return xp.zeros(())

    def compute_pooled_params(self, coefficients: Array | None) -> Array:
        if not isinstance(pooled := self.create_pooled_problem(), ErrorModelProblem):
            return super().compute_pooled_params(coefficients)
        params = pooled.compute_initial_params(coefficients)
        if self.errors.is_sd_known:
            return params
        return xp.append(params, 2 * xp.log(pooled.evaluate_likelihood(params).sigma))

    def compute_row_information(self, params: Array) -> Array:
        errors, (coefficients, auxiliary) = self.errors, self.split_params(params)
        if errors.variance == ConstantVariance():
            return xp.ones(self.dataset.row_count)
        means, values = (
            self.predictor.evaluate(coefficients),
            auxiliary[: errors.variance.starts.shape[1]],
        )
        return xp.exp(-2 * errors.variance.compute_log_factor(means, values, errors.typical_mean))

    def report_auxiliary(self, values: Array) -> Array:
        """Return the estimates of the variance function, and then any unknown σ²."""
        errors, count = self.errors, self.errors.variance.starts.shape[1]
        sigma = xp.ones(()) if errors.is_sd_known else xp.exp(values[-1] / 2)
        reported = errors.variance.report_params(sigma, values[:count], errors.typical_mean)
        reported += [sigma**2] * (not errors.is_sd_known)
        return xp.stack(reported) if reported else xp.zeros(0)

    def find_fixed_auxiliary(self, params: Array) -> Array:
        variance, values = self.errors.variance, self.split_params(params)[1]
        is_on_bound = (values == variance.bounds[0]) | (values == variance.bounds[1])
        is_on_bound &= np.arange(len(values)) < variance.starts.shape[1]
        return super().find_fixed_auxiliary(params) | is_on_bound

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        statistics = super().compute_statistics(params, step, observed, factored)
        if not self.errors.is_sd_known:
            squares = self.dataset.y**2 * self.compute_row_information(params)
            squares = self.dataset.apply_weights(xp.where(squares < xp.inf, squares, 0))
            variance = xp.exp(params[-self.loading_count - 1])
            is_exact = variance * xp.sum(self.dataset.counts) < _EXACT_FIT_RATIO * xp.sum(squares)
            statistics = statistics._replace(dispersion=xp.where(is_exact, 0.0, 1.0))
        if not self.errors.variance.vanishes_at_zero:
            return statistics
        mask = self.errors.find_active_rows(self.dataset, self.compute_mean(params))
        return statistics._replace(nobs=xp.sum(xp.where(mask, self.dataset.counts, 0)))

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        return self.with_dataset(y=_draw_normal_response(self, key, params))


@traced
def _draw_normal_response(problem: RandomNormalRegression, key: Array, params: Array) -> Array:
    (effect_key, error_key), errors = jax.random.split(key), problem.errors
    effects = problem.random.draw_effects(effect_key, problem.compute_loadings(params))
    coefficients, auxiliary = problem.split_params(params)
    means, count = problem.add_effects(coefficients, effects), errors.variance.starts.shape[1]
    logs = errors.variance.compute_log_factor(means, auxiliary[:count], errors.typical_mean)
    logs += 0 if errors.is_sd_known else auxiliary[count] / 2
    logs -= 0 if problem.dataset.weights is None else xp.log(problem.dataset.weights) / 2
    y = means + xp.exp(logs) * jax.random.normal(error_key, means.shape)
    return xp.where(errors.find_active_rows(problem.dataset, means), y, problem.dataset.y)
