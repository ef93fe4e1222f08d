"""The problems and results of `NLS` under a robust loss or `x_sd`, alone or with `separate`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax

from jaxreg.binding.builder import ProblemBuilder, Weighting
from jaxreg.binding.spec import ModelSpec
from jaxreg.core.traits import ModelTraits
from jaxreg.models.nls.grouped_robust import SeparateRobustBuilder
from jaxreg.models.nls.robust import RobustLoss, RobustProblemBuilder
from jaxreg.models.orthogonal.builder import (
    OrthogonalProblemBuilder,
    OrthogonalWeighting,
    check_predictors,
)
from jaxreg.models.orthogonal.fit import OrthogonalFit
from jaxreg.models.orthogonal.fits import OrthogonalFits
from jaxreg.models.orthogonal.problem import OrthogonalProblem
from jaxreg.models.orthogonal.strategy import OrthogonalStrategy
from jaxreg.models.separate.fit import SeparateFit
from jaxreg.models.separate.fits import SeparateFits
from jaxreg.models.separate.mean import SeparateProblemBuilder
from jaxreg.models.separate.problem import GroupedProblem
from jaxreg.results.fit import Fit


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedOrthogonalProblem(GroupedProblem, OrthogonalProblem):
    traits: ClassVar[ModelTraits] = GroupedProblem.traits

    def to_least_squares(self) -> GroupedProblem:  # type: ignore[override]
        return GroupedProblem(self.regression, fixed_values=self.fixed_values)


class SeparateOrthogonalBuilder(SeparateProblemBuilder, OrthogonalProblemBuilder):  # type: ignore[misc]
    def add_groups(self, problem: OrthogonalProblem) -> GroupedProblem:
        return GroupedOrthogonalProblem(**vars(problem))


class SeparateOrthogonalFits(SeparateFits, OrthogonalFits):
    """The `Fits` of a model with both `separate` and `x_sd`."""


class SeparateOrthogonalFit(SeparateFit, OrthogonalFit):
    """A `Fit` with both `separate` and `x_sd`."""

    batch_type = SeparateOrthogonalFits


def apply_variant(spec: ModelSpec) -> ModelSpec:
    """Return the least-squares `spec` with the builder and options of its loss or its `x_sd`."""
    builder, options = spec.builder, spec.fit_options
    is_separate = isinstance(builder, SeparateProblemBuilder)
    builder_type: type[ProblemBuilder]
    if isinstance(builder.weighting, OrthogonalWeighting):
        check_predictors(builder)
        builder_type = SeparateOrthogonalBuilder if is_separate else OrthogonalProblemBuilder
        options = replace(options, strategy=OrthogonalStrategy(options.strategy))
    elif isinstance(builder.family, RobustLoss):
        builder_type = SeparateRobustBuilder if is_separate else RobustProblemBuilder
        options = replace(options, has_robust_scale=builder.family.threshold is None)
    else:
        return spec
    return ModelSpec(spec.mean, builder_type(**vars(builder)), options)


def choose_fit_type(weighting: Weighting, fit_type: type[Fit]) -> type[Fit]:
    """Return `fit_type`, or its counterpart for `x_sd`."""
    if not isinstance(weighting, OrthogonalWeighting):
        return fit_type
    return SeparateOrthogonalFit if fit_type is SeparateFit else OrthogonalFit
