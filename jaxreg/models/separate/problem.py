"""A regression in which some parameters of the mean function have a value for each group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.mean_function import MeanFunction
from jaxreg.core.traits import ModelTraits
from jaxreg.families.family import Rows
from jaxreg.families.row_derivatives import compute_loss_and_slope, compute_shape_derivatives
from jaxreg.linalg.block_arrow import ArrowCurvature, ArrowVector
from jaxreg.models.separate.function import GroupedFunction, GroupedPredictor, OffsetFunction
from jaxreg.regression.coefficients import CoefficientFunction, create_predictor
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.regression.wrapper import RegressionWrapper

_MAX_UNSHUFFLED_ROWS = 256


@dataclass(frozen=True)
class _NanFilledFunction:
    """Constant outside its domain, so that the rows of one group cannot rule out a start value."""

    inner: MeanFunction

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __call__(self, constants: tuple[PyTree, Array], columns: tuple, params: Array) -> Array:
        values = self.inner(constants[0], columns, params)
        return xp.where(xp.isnan(values), constants[1], values)


class GroupedDerivatives(NamedTuple):
    objectives: Array  # of each group; infinite if it is outside the function's domain
    gradient: ArrowVector
    curvature: ArrowCurvature  # the expected information


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedProblem(RegressionWrapper):
    """Adds sums by group. In an `ArrowVector`, the family's shape is the last shared parameter.

    It has no fields of its own, so it can be mixed into another `RegressionWrapper`.
    """

    traits: ClassVar[ModelTraits] = ModelTraits(is_standard_glm=True)

    @property
    def predictor(self) -> GroupedPredictor:
        return cast(GroupedPredictor, self.regression.predictor)

    @property
    def function(self) -> GroupedFunction:
        return self.predictor.function

    @property
    def indices(self) -> ArrowVector:
        shared, per_group = self.function.indices
        shape = len(self.function.inner_indices) + np.arange(self.auxiliary_count)
        return ArrowVector(np.append(shared, shape), per_group)

    def split_vector(self, values: Array) -> ArrowVector:
        return ArrowVector(*(xp.asarray(values)[indices] for indices in self.indices))

    def join_vector(self, vector: ArrowVector) -> Array:
        order = np.argsort(np.append(*self.indices))
        return xp.concatenate([vector.shared, vector.per_group.ravel()])[order]

    def sum_by_group(self, values: Array) -> Array:
        return xp.segment_sum(values, self.predictor.columns[-1], self.function.group_count)

    def select_groups(self, group_mask: Array) -> Self:
        return self.with_frequencies(self.dataset.counts * group_mask[self.predictor.columns[-1]])

    def compute_group_objectives(self, point: ArrowVector) -> Array:
        regression, coefficients, shape = self._create_offset_regression(point)
        rows = regression.create_rows(regression.predictor.evaluate(coefficients), shape)
        losses = regression.dataset.apply_weights(self.family.compute_loss(rows))
        return _fill_nonfinite(self.sum_by_group(losses), xp.inf)

    def compute_group_derivatives(
        self, point: ArrowVector, compute_weights: Callable[[Rows], Array] | None = None
    ) -> GroupedDerivatives:
        """`compute_weights` returns each row's curvature, by default its information."""
        regression, coefficients, shape = self._create_offset_regression(point)
        eta, blocks = regression.predictor.linearize(coefficients, self.dataset.active_mask)
        rows, jacobian = regression.create_rows(eta, shape), blocks.matrix
        weigh, indices = regression.dataset.apply_weights, np.array(self.function.separate_indices)
        losses, slopes = compute_loss_and_slope(self.family, rows)
        # A derivative that does not exist in one group must not reach the shared sums.
        slopes, jacobian = _fill_nonfinite(weigh(slopes), 0), _fill_nonfinite(jacobian, 0)
        weights = weigh((compute_weights or self.compute_information)(rows))
        weights = _fill_nonfinite(weights, 0)[:, None]
        shared, separate = jacobian[:, self._shared_inner_indices], jacobian[:, indices]
        factors = xp.column_stack([weights * shared, weights * separate, slopes])
        products = (separate[:, :, None] * factors[:, None]).reshape(len(factors), -1)
        sums, size = self.sum_by_group(xp.column_stack([weigh(losses), products])), shared.shape[1]
        objectives, sums = sums[:, 0], sums[:, 1:].reshape(len(sums), len(indices), -1)
        gradient, corner, border = slopes @ shared, shared.T @ (weights * shared), sums[..., :size]
        if self.auxiliary_count:  # the cross terms of the shape are zero in expectation
            derivatives = compute_shape_derivatives(self.family, rows)[:2]
            first, second = (xp.sum(weigh(derivative)) for derivative in derivatives)
            gradient, border = xp.append(gradient, first), xp.pad(border, ((0, 0), (0, 0), (0, 1)))
            corner = (
                xp.pad(corner, (0, 1))
                .at[-1, -1]
                .set(1 if self.family.is_robust else xp.abs(second))
            )
        curvature = ArrowCurvature(corner, border, sums[..., size:-1])
        gradients = ArrowVector(gradient, sums[..., -1])
        return GroupedDerivatives(_fill_nonfinite(objectives, xp.inf), gradients, curvature)

    def compute_group_information(self, point: ArrowVector) -> ArrowCurvature | None:
        """Return the curvature behind the covariance, or None if it is that of the steps."""
        return None

    def sum_pearson_squares(self, params: Array, rank: Array) -> Array:
        """Return the dispersion times the residual degrees of freedom."""
        return self.regression.sum_pearson_squares(self.compute_rows(params))

    def hold_weights(self, params: Array) -> "GroupedProblem":
        """Return the problem with any weights that couple the groups fixed as at `params`."""
        return self

    def compute_auxiliary(self, params: Array, rank: Array) -> Array | None:
        """Return `FitStatistics.auxiliary`."""
        return None

    def update_scale(self, params: Array, iteration: Array) -> Array:
        """Return `params`, with any robust scale estimated again from their residuals."""
        return params

    def to_weighted_squares(self, params: Array) -> "GroupedProblem | None":
        """Return the least-squares problem that approximates this one near `params`, if any."""
        is_least_squares = self.family.is_least_squares(self.link)
        return GroupedProblem(self.regression) if is_least_squares else None

    def pool_groups(self) -> RegressionProblem:
        """Return the problem with all parameters shared. Its rows are shuffled, because an evenly
        spaced sample of a table sorted by group could have the same dose in each."""
        dataset, predictor = self.dataset, self.predictor
        weight_sum = dataset.apply_weights(xp.ones(dataset.row_count)).sum()
        fill_value = self.link.function(xp.sum(dataset.apply_weights(dataset.y)) / weight_sum)
        function, columns = _NanFilledFunction(self.function.inner), predictor.columns[:-1]
        pooled = NonlinearPredictor(function, (predictor.constants, fill_value), columns)
        if isinstance(inner := self.function.inner, CoefficientFunction):  # it has its own search
            pooled = create_predictor(inner, predictor.constants, columns)
        problem = RegressionProblem(pooled, dataset, self.family, self.link)
        if dataset.row_count <= _MAX_UNSHUFFLED_ROWS or not self.is_rowwise:
            return problem
        order = np.random.default_rng(0).permutation(dataset.row_count)
        return problem.map_rows(lambda values: values[order])

    @property
    def _shared_inner_indices(self) -> np.ndarray:
        return np.delete(np.arange(self.function.width), self.function.separate_indices)

    def _create_offset_regression(
        self, point: ArrowVector
    ) -> tuple[RegressionProblem, Array, Array]:
        """Return the regression on an `OffsetFunction`, its coefficients and the family's shape."""
        (*columns, codes), indices = self.predictor.columns, self._shared_inner_indices
        coefficients = xp.zeros(self.function.width).at[indices].set(point.shared[: len(indices)])
        function = OffsetFunction(self.function.inner, self.function.separate_names)
        columns.append(point.per_group[codes])
        predictor = NonlinearPredictor(function, self.predictor.constants, tuple(columns))
        regression = self.with_predictor(predictor).to_working_regression(coefficients)
        return regression, coefficients, point.shared[len(indices) :]


def _fill_nonfinite(values: Array, fill_value: float) -> Array:
    return xp.where(xp.isfinite(values), values, fill_value)
