"""The backend for one data set that is small enough for one program."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends import batch_loop, interface, solve_task, width_buckets
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend, RowSampler, Stage, bind_static, find_design
from jaxreg.backends.single_loop import iterate_single
from jaxreg.backends.solve_task import InstanceInputs, SolveResult, SolveTask, get_shared_problem
from jaxreg.core.problem import Problem
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import find_regression, get_regression
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.solvers.interfaces import Solver, SolverOptions

_MIN_SUMMED_ROWS = 1024  # smaller data sets are padded, so that they share one program


class SingleBackend(Backend):
    """The backend for one problem, whose rows beyond `row_count` are padding.

    Its additional methods give a fit access to its rows and to its history.
    """

    dataset_count, tolerance, cov = 1, 1e-9, "model"
    detailed, is_single, is_blockwise = True, True, False

    def __init__(self, problem: Problem, row_count: int, param_count: int) -> None:
        if regression := find_regression(problem):  # one row may depend on fewer parameters
            param_count = getattr(regression.predictor, "width", param_count)
        self._problem, self.row_count, self._param_count = problem, row_count, param_count
        self._work = problem.dataset.row_count * param_count
        self._runs: list[tuple] = []  # the start, the end point and the records of each solve

    def run_solver(
        self, solver: Solver, options: SolverOptions, indices: np.ndarray, inputs: InstanceInputs
    ) -> SolveResult:
        start = None if inputs.start is None else inputs.start[0]
        inputs = InstanceInputs(start, inputs.adjustment and index_tree(inputs.adjustment, 0))
        task = getattr(solver, "task", SolveTask)(get_shared_problem, solver, detailed=True)
        with hardware.select_device(self._work):
            result, records = self._run_task(task, options, inputs)
        self._runs.append((start, result.point[0].copy(), records))
        return result

    def _run_task(
        self, task: SolveTask, options: SolverOptions, inputs: InstanceInputs
    ) -> tuple[SolveResult, np.ndarray]:
        if width := width_buckets.choose_width(self._problem, task.solver, options, inputs):
            return width_buckets.iterate_widened(task, self._problem, options, inputs, width)
        return iterate_single(task, (self._problem, options), inputs, self._work)

    def explore_starts(
        self, solver: Solver, options: SolverOptions, indices: Array, starts: Array, max_rows: int
    ) -> tuple[np.ndarray, ...]:
        problem = self._subsample_rows(max_rows)
        task = solve_task.ExploreTask(get_shared_problem, solver)
        work, inputs = problem.dataset.row_count * self._param_count, InstanceInputs(starts)
        with hardware.select_device(work):
            layout = hardware.BatchLayout(8, 512, 1, work)
            return batch_loop.iterate_batch(task, layout, (problem, options), None, indices, inputs)

    def map_problems(
        self,
        stage: Stage,
        indices: Array,
        arguments: Any,
        cost: int,
        max_rows: int | None = None,
        is_common: bool = False,
    ) -> PyTree:
        problem = self._subsample_rows(max_rows)
        work = problem.dataset.row_count * self._param_count
        with hardware.select_device(work):
            if len(indices) > 1:
                layout = hardware.BatchLayout(8, 64, 1, work * cost)
                function = bind_static(interface.run_stage, get_shared_problem, stage)
                return batch_loop.map_and_stack(function, layout, problem, None, indices, arguments)
            results = run_program(stage, problem, index_tree(arguments, 0))
        return jax.tree.map(lambda leaf: np.array(leaf)[None], results)

    def sum_over_rows(self, stage: Stage, indices: np.ndarray, arguments: PyTree) -> PyTree:
        backend, problem = self, self._problem
        if self.row_count <= problem.dataset.row_count < _MIN_SUMMED_ROWS and problem.is_rowwise:
            padded = problem.pad_rows(_MIN_SUMMED_ROWS)
            backend = SingleBackend(padded, self.row_count, self._param_count)
        return index_tree(backend.map_reduce_rows(stage, index_tree(arguments, 0))[0], np.newaxis)

    def iterate_row_arrays(self, stage: Stage, indices: np.ndarray) -> Iterator[PyTree]:
        yield self.map_reduce_rows(bind_static(_run_without_sums, stage), None)[1]

    def transform_problems(self, function: Callable[[Any], Problem]) -> "SingleBackend":
        problem = to_host(run_program(function, self._problem))
        return SingleBackend(problem, self.row_count, self._param_count)

    def sample_rows(
        self, sampler: RowSampler, indices: np.ndarray, arguments: PyTree, row_count: int
    ) -> "SingleBackend":
        if self.row_count <= row_count:
            return self
        sample = sampler(self.build_problem(slice(None)), index_tree(arguments, 0), row_count, np)
        return SingleBackend(sample, sample.dataset.row_count, self._param_count)

    @property
    @np.errstate(all="ignore")
    def has_finite_design(self) -> bool:
        """Whether the design has a finite sum. Without a design, all arrays are tested."""
        arrays = jax.tree.leaves(find_design(self._problem) or self._problem)
        return all(np.isfinite(np.asarray(array).sum()) for array in arrays)

    def build_problem(self, rows: slice | np.ndarray) -> Any:
        """Return the problem of these rows, without padding."""
        return self._problem.map_rows(lambda values: values[: self.row_count][rows])

    def collapse_design(self, coefficients: np.ndarray) -> "SingleBackend":
        """Return a backend whose design has the one column X·`coefficients`."""
        design = find_design(self._problem)
        assert design
        product = np.column_stack(design.blocks) @ coefficients
        predictor = LinearPredictor((product,), design.offset, False)
        problem = get_regression(self._problem).with_regression(predictor=predictor)
        return SingleBackend(problem, self.row_count, 1)

    def map_reduce_rows(self, stage: Stage, arguments: PyTree) -> tuple[PyTree, PyTree]:
        """Run a stage that returns (sums over rows, per-row arrays) on all rows."""
        with hardware.select_device(self._work):
            sums, row_arrays = to_host(run_program(stage, self._problem, arguments))
        return sums, index_tree(row_arrays, slice(self.row_count))

    def iterate_chunks(self, stage: Stage, arguments: PyTree) -> Iterator[tuple[slice, PyTree]]:
        """Yield chunks of rows, each with its per-row arrays from `map_reduce_rows`."""
        yield slice(None), self.map_reduce_rows(stage, arguments)[1]

    def list_blocks(self) -> list[slice]:
        """Return slices that cover the rows, each small enough for `build_problem`."""
        return [slice(0, self.row_count)]

    def copy_history(self, other: "SingleBackend") -> None:
        self._runs = list(other._runs)

    def get_history(self, end: np.ndarray) -> np.ndarray:
        """Return the records of the chain of solves that led to the point `end`."""
        chain = []
        for start, point, records in reversed(self._runs):
            has_moved = len(records) > 1 or start is None or (point[: len(start)] != start).any()
            if has_moved and np.array_equal(point[: len(end)], end):
                chain.append(records)
                if start is None:
                    break
                end = start
        return np.concatenate(chain[::-1]) if chain else self._runs[-1][2]

    def _subsample_rows(self, max_rows: int | None) -> Problem:
        problem, padded_count = self._problem, self._problem.dataset.row_count
        screening_count = interface.SCREENING_ROW_COUNT
        if max_rows == screening_count > padded_count and problem.is_rowwise:
            return problem.pad_rows(screening_count)  # so that small data share one program
        if max_rows and 2 * self.row_count < padded_count <= max_rows > screening_count:
            # The search passes over the rows thousands of times, so it gets little padding.
            problem = self.build_problem(slice(None))
            return problem.pad_rows(hardware.round_up_batch_rows(self.row_count))
        return problem.subsample_rows(max_rows, np)


def _run_without_sums(stage: Stage, problem: Problem, arguments: None) -> tuple[None, PyTree]:
    return None, stage(problem, arguments)
