"""The backend for many data sets: `fit_many`, bootstraps and studies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends import batch_loop, solve_task
from jaxreg.backends.chunks import index_tree, split_range
from jaxreg.backends.interface import Backend, RowSampler, Stage, bind_static, run_stage
from jaxreg.backends.solve_task import ExploreTask, InstanceInputs, ProblemFactory, SolveResult
from jaxreg.core.problem import Problem
from jaxreg.runtime.hardware import BatchLayout, plan_layout
from jaxreg.solvers.interfaces import Solver, SolverOptions

_MAX_SHARED_PRODUCTS = 1 << 22  # numbers in the row-wise products of a shared design


def should_share_design(row_count: int, param_count: int) -> bool:
    """Return True if a design common to all data sets is best multiplied with a tile at once."""
    product_count = row_count * param_count**2 / 2
    return param_count > linalg.FEW_COLUMNS and product_count <= _MAX_SHARED_PRODUCTS


def plan_batch_layout(
    dataset_count: int, row_count: int, param_count: int, is_shared: bool
) -> BatchLayout:
    """Return the layout for fitting data sets of this size, whose design `is_shared`."""
    size = row_count * (2 if is_shared else param_count) + min(param_count, 1000) ** 2
    return plan_layout(dataset_count, size, is_shared)


@dataclass(frozen=True)
class BatchedBackend(Backend):
    """The backend for one chunk of a batch, whose problems are `problem_factory(shared, data)`."""

    problem_factory: ProblemFactory
    shared: PyTree
    pool: PyTree  # the data of each data set, padded to the layout's capacity
    dataset_count: int
    layout: BatchLayout
    design_size: int  # rows times parameters
    cov: str = "model"
    tolerance: float = 1e-7
    detailed: bool = False

    is_single = is_blockwise = False

    def run_solver(
        self, solver: Solver, options: SolverOptions, indices: np.ndarray, inputs: InstanceInputs
    ) -> SolveResult:
        layout = self.layout.shrink_tiles(self.design_size) if solver.use_qr else self.layout
        task_type = getattr(solver, "task", solve_task.SolveTask)
        task = task_type(self.problem_factory, solver, self.cov, solver.use_qr or self.detailed)
        shared = (self.shared, options)
        return batch_loop.iterate_batch(task, layout, shared, self.pool, indices, inputs)

    def explore_starts(
        self, solver: Solver, options: SolverOptions, indices: Array, starts: Array, max_rows: int
    ) -> tuple[np.ndarray, ...]:
        task = ExploreTask(bind_static(_build_subsample, self.problem_factory, max_rows), solver)
        shared, inputs = (self.shared, options), InstanceInputs(starts)
        return batch_loop.iterate_batch(task, self.layout, shared, self.pool, indices, inputs)

    def map_problems(
        self,
        stage: Stage,
        indices: Array,
        arguments: Any,
        cost: int,
        max_rows: int | None = None,
        is_common: bool = False,
    ) -> PyTree:
        layout = self.layout.shrink_tiles(self.design_size * cost)
        if is_common:
            layout = layout._replace(width=self.layout.width, capacity=self.layout.capacity)
        factory = bind_static(_build_subsample, self.problem_factory, max_rows)
        run = bind_static(run_stage, factory, stage)
        return batch_loop.map_and_stack(run, layout, self.shared, self.pool, indices, arguments)

    def sum_over_rows(self, stage: Stage, indices: np.ndarray, arguments: PyTree) -> PyTree:
        return self.map_problems(stage, indices, arguments, 2)[0]

    def iterate_row_arrays(self, stage: Stage, indices: np.ndarray) -> Iterator[PyTree]:
        for chunk in split_range(len(indices), self.layout.shrink_tiles(self.design_size).capacity):
            leaves, structure = jax.tree.flatten(self.map_problems(stage, indices[chunk], None, 1))
            yield from (jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True))

    def transform_problems(self, function: Callable[[Any], Problem]) -> "BatchedBackend":
        factory = bind_static(_build_transformed, self.problem_factory, function)
        return replace(self, problem_factory=factory)

    def sample_rows(
        self, sampler: RowSampler, indices: np.ndarray, arguments: PyTree, row_count: int
    ) -> "BatchedBackend":
        slots = np.zeros(self.layout.capacity, int)
        slots[indices] = np.arange(len(indices))
        factory = bind_static(_build_sample, self.problem_factory, sampler, row_count)
        pool = (self.pool, index_tree(arguments, slots))
        return replace(self, problem_factory=factory, pool=pool)


def _build_subsample(factory: ProblemFactory, size: int | None, shared: Any, data: Any) -> Problem:
    return factory(shared, data).subsample_rows(size, xp)


def _build_transformed(factory: ProblemFactory, function: Callable, shared: Any, data: Any) -> Any:
    return function(factory(shared, data))


def _build_sample(
    factory: ProblemFactory, sampler: RowSampler, size: int, shared: Any, data: tuple
) -> Problem:
    return sampler(factory(shared, data[0]), data[1], size, xp)
