"""Separate parameters under a robust loss, with one threshold for all groups."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.traits import ModelTraits
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.family import Rows
from jaxreg.families.row_derivatives import compute_loss_derivatives
from jaxreg.linalg.block_arrow import ArrowCurvature, ArrowVector
from jaxreg.models.nls.robust import RobustProblemBuilder, RobustRegression
from jaxreg.models.separate.mean import SeparateProblemBuilder
from jaxreg.models.separate.problem import GroupedProblem

_UNDAMPED_ITERATIONS = 30  # a median can cycle, so later updates of the threshold are halved


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedRobustProblem(GroupedProblem, RobustRegression):
    traits: ClassVar[ModelTraits] = ModelTraits()

    def update_scale(self, params: Array, iteration: Array) -> Array:
        if self.loss.threshold is not None:
            return params
        new = self.compute_initial_params(params[:-1])
        return xp.where(iteration < _UNDAMPED_ITERATIONS, new, (params + new) / 2)

    def compute_group_information(self, point: ArrowVector) -> ArrowCurvature:
        return self.compute_group_derivatives(point, self._compute_loss_curvatures).curvature

    def sum_pearson_squares(self, params: Array, rank: Array) -> Array:
        return self.compute_pearson(self.sum_loss_moments(params), rank)

    def to_weighted_squares(self, params: Array) -> GroupedProblem:
        rows = self.compute_rows(params)
        sizes = xp.abs(rows.y - rows.eta) * xp.sqrt(rows.weights) / rows.shape[0]
        weights = rows.weights / xp.fmax(sizes, 1)  # Huber's
        squares = replace(self.regression, family=GAUSSIAN).with_dataset(weights=weights)
        return GroupedProblem(squares)

    def pool_groups(self) -> RobustRegression:  # type: ignore[override]
        return RobustRegression(GroupedProblem.pool_groups(self))

    def _compute_loss_curvatures(self, rows: Rows) -> Array:
        return compute_loss_derivatives(self.family, rows)[2]


class SeparateRobustBuilder(SeparateProblemBuilder, RobustProblemBuilder):  # type: ignore[misc]
    traits = GroupedRobustProblem.traits

    def add_groups(self, problem: RobustRegression) -> GroupedProblem:
        return GroupedRobustProblem(problem.regression)
