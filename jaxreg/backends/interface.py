"""The `Backend` interface, through which strategies reach the data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.solve_task import InstanceInputs, ProblemFactory, SolveResult
from jaxreg.core.problem import Problem
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import find_regression
from jaxreg.solvers.interfaces import Solver, SolverOptions

SCREENING_ROW_COUNT = 256  # enough for the stages that every fit without start values runs

type Stage = Callable[[Any, Any], Any]  # (problem, arguments) -> results; pure and hashable
type RowSampler = Callable[[Problem, Any, int, Any], Problem]  # (problem, arguments, size, xp)


class Backend(Protocol):
    """Runs solvers and stages on the problems of one or more data sets.

    `indices` select data sets. Arguments and results are NumPy pytrees with a leading axis that
    has one entry for each of `indices`.
    """

    dataset_count: int
    tolerance: float  # the default for convergence, in standard errors
    cov: str  # the kind of covariance behind `SolveResult.stderr`
    detailed: bool  # every `SolveResult` has its `detail`; that of a QR solver always has
    is_single: bool  # it serves one fit, as opposed to a batch
    is_blockwise: bool  # the rows are too many for one program

    def run_solver(
        self, solver: Solver, options: SolverOptions, indices: np.ndarray, inputs: InstanceInputs
    ) -> SolveResult:
        """Iterate `solver` on each data set until it stops."""

    def explore_starts(
        self, solver: Solver, options: SolverOptions, indices: Array, starts: Array, max_rows: int
    ) -> tuple[np.ndarray, ...]:
        """Return the result of an `ExploreTask` from each start. `indices` may repeat."""

    def map_problems(
        self,
        stage: Stage,
        indices: Array,
        arguments: Any,
        cost: int,
        max_rows: int | None = None,
        is_common: bool = False,
    ) -> PyTree:
        """Return `stage(problem, arguments)` for each data set. `indices` may repeat.

        The stage needs `cost` times the memory of an iteration. It sees about `max_rows` rows, and
        under a blockwise backend a sample in any case. If most data sets reach it, `is_common`
        keeps a solver's tiles, in which it must fit.
        """

    def sum_over_rows(self, stage: Stage, indices: np.ndarray, arguments: PyTree) -> PyTree:
        """Return the sums over all rows, of a stage that returns (sums, per-row arrays)."""

    def iterate_row_arrays(self, stage: Stage, indices: np.ndarray) -> Iterator[PyTree]:
        """Yield the result of a stage that returns per-row arrays, for one data set at a time."""

    def transform_problems(self, function: Callable[[Any], Problem]) -> "Backend":
        """Return the backend of `function(problem)`, for a pure and hashable `function`."""

    def sample_rows(
        self, sampler: RowSampler, indices: np.ndarray, arguments: PyTree, row_count: int
    ) -> "Backend":
        """Return a backend whose data sets at `indices` are samples of `row_count` rows."""


@runtime_checkable
class SupportsRobustScale(Protocol):
    """A problem whose last parameter is a scale from a median, which no sum over blocks gives."""

    def estimate_scale(
        self, params: np.ndarray, row_count: int, map_chunks: Callable[[Stage, Any], Iterator[Any]]
    ) -> np.ndarray:
        """Return `params` with the scale of all rows. `map_chunks` is `iterate_chunks`."""

    def compute_estimating_equations(self, params: Array) -> Array:
        """Return the equations that are zero at the estimate, that of the scale included."""


@dataclass(frozen=True)
class _HashablePartial:
    function: Callable[..., Any]
    arguments: tuple

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*self.arguments, *arguments)


def bind_static(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Like `functools.partial`, but compared by value, so that equal ones share a program."""
    return _HashablePartial(function, arguments)


def run_stage(factory: ProblemFactory, stage: Stage, shared: Any, data: Any, arguments: Any) -> Any:
    """Build the problem of one data set, and apply `stage` to it."""
    return stage(factory(shared, data), arguments)


def find_design(problem: Problem) -> LinearPredictor | None:
    """Return the predictor of the problem's regression, if there is one and it is linear."""
    regression = find_regression(problem)
    predictor = regression and regression.predictor
    return predictor if isinstance(predictor, LinearPredictor) else None
