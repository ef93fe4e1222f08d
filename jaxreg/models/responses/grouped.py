"""Separate parameters with several responses, whose standard deviations all groups share."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.traits import ModelTraits
from jaxreg.models.responses.fit import MultiResponseFit
from jaxreg.models.responses.fits import MultiResponseFits
from jaxreg.models.responses.problem import MultiResponseProblem, MultiResponseProblemBuilder
from jaxreg.models.separate.fit import SeparateFit
from jaxreg.models.separate.fits import SeparateFits
from jaxreg.models.separate.mean import SeparateProblemBuilder
from jaxreg.models.separate.problem import GroupedProblem


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedMultiResponseProblem(GroupedProblem, MultiResponseProblem):
    """The variances couple the groups, so each step holds them at their current values."""

    traits: ClassVar[ModelTraits] = ModelTraits()

    def hold_weights(self, params: Array) -> GroupedProblem:
        return GroupedProblem(self.to_working_regression(params), fixed_values=self.fixed_values)

    def compute_auxiliary(self, params: Array, rank: Array) -> Array:
        return self.compute_deviations(self.compute_variances(params), rank)

    def sum_pearson_squares(self, params: Array, rank: Array) -> Array:
        is_degenerate = xp.isnan(self.compute_auxiliary(params, rank)) & (
            self.count_observations() > 0
        )
        return xp.where(is_degenerate.any(), xp.nan, self.compute_deviance(params))

    def pool_groups(self) -> MultiResponseProblem:  # type: ignore[override]
        return MultiResponseProblem(GroupedProblem.pool_groups(self), self.response_indices)

    def compute_squared_residuals(self, params: Array) -> Array:
        """A group whose mean is not finite must not change the weights of the others."""
        squares = super().compute_squared_residuals(params)
        return xp.where(xp.isfinite(squares), squares, 0)


@dataclass(frozen=True)
class SeparateMultiResponseBuilder(SeparateProblemBuilder, MultiResponseProblemBuilder):  # type: ignore[misc]
    traits = GroupedMultiResponseProblem.traits

    def add_groups(self, problem: MultiResponseProblem) -> GroupedProblem:
        return GroupedMultiResponseProblem(**vars(problem))


class SeparateMultiResponseFits(SeparateFits, MultiResponseFits):
    """The `Fits` with both `separate` and several responses."""


class SeparateMultiResponseFit(SeparateFit, MultiResponseFit):
    """A `Fit` with both `separate` and several responses."""

    batch_type = SeparateMultiResponseFits
