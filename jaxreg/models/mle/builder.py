"""From named columns to a `DensityProblem`."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple, Self

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.builder import Columns, FunctionForm, ProblemBuilder
from jaxreg.binding.parameter_designs import ParameterDesigns
from jaxreg.binding.solution import Solution
from jaxreg.binding.status_messages import describe_limits
from jaxreg.core.traits import ModelTraits
from jaxreg.models.mle.problem import DensityProblem
from jaxreg.regression.coefficients import create_predictor
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.solvers.interfaces import Status
from jaxreg.tracing.functions import Constants, TracedFunction


@dataclass(frozen=True)
class Sampler:
    """Draws the response's columns, from a key for each row and the density's columns."""

    traced: TracedFunction
    density: Any  # a `MeanFunction`, or a `CoefficientFunction` of one

    def __call__(self, constants: Constants, keys: Array, columns: tuple, params: Array) -> list:
        def draw_row(key: Array, row: tuple) -> list[Array]:
            drawn = self.traced(constants, key, *self.density.convert_inputs(row, params))
            return [new.reshape(old.shape) for new, old in zip(drawn, row, strict=False)]

        return xp.vmap(draw_row)(keys, columns)


class DensityState(NamedTuple):
    """The values that each of the user's functions closed over."""

    density: PyTree
    mean: PyTree
    sampler: PyTree


@dataclass(frozen=True)
class DensityForm(FunctionForm):
    """If it `has_mean`, its `function` and `variables` are those of the mean, for predictions."""

    density: Any  # as in `Sampler`
    density_columns: tuple[str, ...]
    response_count: int
    has_mean: bool
    sampler: Sampler | None

    @property
    def rowwise(self) -> bool:
        return self.density.rowwise

    @property
    def has_predictor(self) -> bool:
        return not set(self.variables) <= set(self.density_columns[: self.response_count])

    def build_predictor(
        self, columns: Columns, state: PyTree, xp: ModuleType
    ) -> NonlinearPredictor:
        constants, arrays = self.read_arguments(columns, state, xp)
        return create_predictor(self.function, constants.mean, arrays)

    def with_designs(self, designs: ParameterDesigns) -> Self:
        responses = self.density_columns[: self.response_count]
        designs = replace(designs, argument_names=self.density_columns[self.response_count :])
        form, density = super().with_designs(designs), designs.wrap_function(self.density)
        sampler = self.sampler and replace(self.sampler, density=density)
        return replace(
            form, variables=form.variables or responses, density=density, sampler=sampler
        )

    def read_density_arguments(
        self, columns: Columns, state: PyTree, xp: ModuleType
    ) -> tuple[DensityState, tuple[Array, ...]]:
        """Return the constants of all three functions, and the columns that `density` takes."""
        arrays = tuple(columns[name] for name in self.density_columns)
        if self.designs is None:
            return state, arrays
        return state.constants, (*arrays, *self.designs.compute_matrices(columns, state, xp))

    def read_response(self, columns: Columns, state: PyTree, xp: ModuleType) -> tuple[Array, None]:
        y = columns[self.response_name]
        return y.reshape(len(y), -1)[:, 0], None


@dataclass(frozen=True)
class DensityProblemBuilder(ProblemBuilder):
    form: DensityForm

    @property
    def traits(self) -> ModelTraits:
        return replace(DensityProblem.traits, can_simulate=self.form.sampler is not None)

    def build_problem(
        self, columns: Columns, state: PyTree, xp: ModuleType, row_mask: Array | None = None
    ) -> DensityProblem:
        form, dataset = self.form, self.build_dataset(columns, state, xp, row_mask)
        state, arrays = form.read_density_arguments(columns, state, xp)
        return DensityProblem(
            create_predictor(form.density, state.density, arrays),
            dataset,
            form.response_count,
            NonlinearPredictor(form.function, state.mean, ()) if form.has_mean else None,
            NonlinearPredictor(form.sampler, state.sampler, ()) if form.sampler else None,
        )

    def describe_status(self, solution: Solution) -> str | None:
        if solution.status == Status.NON_FINITE:
            return (
                "The log-density or its derivatives are not finite at any start that was tried. "
                "Check that every response is possible under it, or give start values."
            )
        if solution.status == Status.UNBOUNDED:
            return (
                "The fit is unbounded: the likelihood has no maximum, and increases as these go to "
                f"a limit: {describe_limits(solution)}. Add bounds or use a simpler model."
            )
        return None
