"""A log-density with random parameters: its declaration, its problem and its builder."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.dataset import Dataset
from jaxreg.core.problem import PER_ROW
from jaxreg.families.samplers import create_row_keys
from jaxreg.models.mixed.degrees_of_freedom import WorkingRows
from jaxreg.models.mle.density import Density
from jaxreg.models.mle.problem import DensityProblem
from jaxreg.models.random_params.builder import RandomParamsBuilder
from jaxreg.models.random_params.function import LocalPredictor
from jaxreg.models.random_params.losses import (
    LogDensities,
)
from jaxreg.models.random_params.mean import RandomMean
from jaxreg.models.random_params.problem import RandomParamsProblem
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.tracing.staging import traced


@dataclass(frozen=True)
class RandomDensityMean(RandomMean, Density):
    @property
    def _evaluates_by_row(self) -> bool:
        return True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RandomDensity(RandomParamsProblem):
    """The function gives each row's log-density."""

    density: DensityProblem = field(metadata=PER_ROW)

    @property
    def dataset(self) -> Dataset:
        return self.density.dataset

    @property
    def predictor(self) -> NonlinearPredictor:
        return self.density.predictor

    @property
    def distribution(self) -> LogDensities:
        return LogDensities()

    def with_dataset(self, **changes: Array | None) -> Self:
        return replace(self, density=self.density.with_dataset(**changes))

    def with_predictor(self, predictor: NonlinearPredictor) -> Self:  # type: ignore[override]
        return replace(self, density=self.density.with_predictor(predictor))

    def create_pooled_problem(self) -> DensityProblem:
        return self.density

    def compute_pooled_params(self, coefficients: Array | None) -> Array:
        return self.density.compute_initial_params(coefficients)

    def linearize_rows(self, params: Array) -> WorkingRows:
        """A row's information is taken as the square of its score, at the modes."""
        weights = self.dataset.apply_weights(xp.ones(self.dataset.row_count))
        effects = self.predict_effects(params)[0]
        return self.create_working_rows(self.split_params(params)[0], effects, weights)

    def compute_mean(self, params: Array) -> Array:
        return self.density.compute_mean(self.split_params(params)[0])

    def simulate_response(self, key: Array, params: Array, dispersion: Array) -> Self:
        drawn, density = _draw_density_response(self, key, params), self.density
        columns = (*drawn, *density.predictor.columns[density.response_count :])
        problem = self.with_predictor(replace(density.predictor, columns=columns))
        return problem.with_dataset(y=drawn[0].reshape(self.dataset.row_count, -1)[:, 0])


@traced
def _draw_density_response(problem: RandomDensity, key: Array, params: Array) -> list[Array]:
    (effect_key, response_key), sampler = jax.random.split(key), problem.density.sampler
    assert sampler
    effects = problem.random.draw_effects(effect_key, problem.compute_loadings(params))
    local = problem.shift_local_params(problem.split_params(params)[0], effects)
    predictor: LocalPredictor = problem.local_predictor
    function = predictor.function
    draw = replace(sampler.function, density=function.inner)

    def draw_row(key: Array, row: tuple, local: Array) -> list[Array]:
        keys, columns = jax.tree.map(lambda values: values[None], (key, row))
        return [x[0] for x in draw(sampler.constants, keys, columns, function.to_natural(local))]

    return xp.vmap(draw_row)(create_row_keys(response_key, len(local)), predictor.columns, local)


class RandomDensityBuilder(RandomParamsBuilder):
    def add_effects(self, pooled: Any, **fields: Any) -> RandomParamsProblem:
        return RandomDensity(pooled, **fields)
