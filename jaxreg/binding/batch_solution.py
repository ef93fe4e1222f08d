"""A solved batch: runs stages at the estimates of its data sets, one chunk at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends import batch_loop, tiles
from jaxreg.backends.batched import BatchedBackend
from jaxreg.backends.chunks import concatenate_trees, index_tree, split_range
from jaxreg.backends.interface import bind_static
from jaxreg.backends.solve_task import ProblemFactory
from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.batches import Batch
from jaxreg.binding.builder import Columns
from jaxreg.binding.problem_factory import ColumnProblemFactory, SharedInputs
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import InitialValues, ModelSpec
from jaxreg.binding.stacks import Stack, StackChunk, StackFitter, has_non_finite
from jaxreg.binding.validation import CompleteRows
from jaxreg.core.problem import Problem
from jaxreg.errors import InputError, format_list
from jaxreg.inference.stages import FitState
from jaxreg.runtime.hardware import BatchLayout, check_output_fits
from jaxreg.runtime.threads import Progress, map_in_threads
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.curves.equivalents import may_have_equivalents
from jaxreg.strategies.interface import Estimates, FitOptions
from jaxreg.strategies.standard import fit_problems

_MAX_CACHED_VALUES = 1 << 23  # in the covariance roots of all data sets


class FittedDataset(NamedTuple):
    """The first argument of a stage: one data set at its estimates."""

    problem: Problem
    fit: FitState  # without the root and the totals of the data
    columns: Columns
    form_state: PyTree  # as from `ProblemBuilder.learn_state`
    row_mask: Array  # false on incomplete rows and on padding


# (data set, its own arguments, the arguments common to all) -> results; pure and hashable
type BatchStage = Callable[[FittedDataset, Any, Any], PyTree]


@dataclass(frozen=True)
class FittedChunk:
    """Some data sets of one stack, none of which has failed."""

    solution: "BatchSolution"
    indices: np.ndarray  # in the batch
    fitter: StackFitter
    layout: BatchLayout
    pool: Columns  # the columns that are not shared, padded to the layout's capacity
    has_missing: bool

    @property
    def spec(self) -> ModelSpec:
        return self.fitter.spec

    @cached_property
    def estimates(self) -> BatchEstimates:
        return index_tree(self.solution.estimates, self.indices)

    def run_stage(
        self, stage: BatchStage, arguments: PyTree = None, common: PyTree = None, slots: Any = None
    ) -> PyTree:
        """Return the stacked results of `stage` on the data sets at `slots`, by default all.

        `arguments` has a leading axis with one entry for each of `slots`, which may repeat.
        """
        slots, estimates = np.arange(len(self.indices)) if slots is None else slots, self.estimates
        direction = estimates.direction if estimates.direction.any() else None
        fit = FitState(estimates.point, direction, None, estimates.deviance, 1.0 * estimates.nobs)
        function, inputs = bind_static(_run_stage, self._factory, stage), index_tree(fit, slots)
        shared = (self._shared_inputs, common)
        return batch_loop.map_and_stack(
            function, self.layout, shared, self.pool, slots, (inputs, arguments)
        )

    def find_row_mask(self) -> np.ndarray:
        """Return the mask of complete rows, by data set and row."""
        return self.run_stage(_get_row_mask)

    def refit(
        self,
        slots: np.ndarray,
        options: FitOptions,
        fixed_values: np.ndarray,
        starts: np.ndarray | None,
        transform: Callable[[Any], Problem] | None = None,
    ) -> BatchEstimates:
        """Refit the data sets at `slots`, each with the parameters fixed that are not NaN in its
        row of `fixed_values`. A pure and hashable `transform` first changes the problem."""
        factory, parts = bind_static(_build_restricted, self._factory, transform), []
        for part in split_range(len(slots), self.layout.capacity):
            pool = index_tree(self.pool, slots[part]), fixed_values[part]
            backend = self._create_backend(factory, pool, part.stop - part.start)
            estimates = fit_problems(backend, options, None if starts is None else starts[part])
            parts.append(BatchEstimates.from_estimates(estimates))
        refits = concatenate_trees(parts)
        # An objective by quadrature is not comparable with one by Laplace's approximation.
        is_incomparable = (self.estimates.node_count[slots] == 1) & (refits.node_count > 1)
        refits.status[is_incomparable] = Status.ITERATION_LIMIT
        return refits

    def repeat_fit(self) -> Estimates:
        """Fit again from the same starts, and keep the `detail` of each result."""
        starts = self.solution.batch.initial_values.flatten(self.spec.mean, self.indices)
        fitter = replace(self.fitter, detailed=True)
        return fitter.fit(self.pool, self.layout, self.has_missing, len(self.indices), starts)

    def _create_backend(self, factory: ProblemFactory, pool: PyTree, count: int) -> BatchedBackend:
        pool, size = tiles.pad_to_capacity(pool, self.layout.capacity), self.spec.fit_options.size
        work = self.fitter.row_count * size
        return BatchedBackend(factory, self._shared_inputs, pool, count, self.layout, work)

    @property
    def _factory(self) -> ColumnProblemFactory:
        is_shared = self.fitter.has_shared_design
        return ColumnProblemFactory(self.fitter.spec.builder, self.has_missing, is_shared)

    @property
    def _shared_inputs(self) -> SharedInputs:
        return SharedInputs(self.spec.mean.constants, self.fitter.shared)


class BatchSolution:
    """The counterpart of `Solution` for many data sets. It keeps only their estimates, so every
    pass reads the caller's arrays, after verifying that they are unchanged."""

    def __init__(self, batch: Batch[Any], estimates: BatchEstimates) -> None:
        self.batch, self.estimates, self.spec = batch, estimates, batch.spec
        self.dataset_count = len(batch.labels)
        self._chunk_cache: dict[tuple, Any] = {}

    @cached_property
    def solved_mask(self) -> np.ndarray:
        return self.estimates.status < Status.ITERATION_LIMIT

    @cached_property
    def representative(self) -> Solution:
        """One solved data set under the batch's spec, against which arguments are validated."""
        batch, estimates = self.batch, self.estimates
        if not self.solved_mask[index := int(estimates.status.argmin())]:
            raise InputError("No data set of this batch has estimates. See their status.")
        rows = CompleteRows(batch.datasets.copy_table(index), keep_levels=True)
        spec = batch.specs_by_row_count.get(rows.table.row_count, batch.spec)
        starts = InitialValues.from_flat(estimates.coefficients[index], spec.mean.shapes)
        return Solution(spec, rows, starts)

    @property
    def may_have_equivalents(self) -> bool:
        starts = self.batch.initial_values.flatten(self.spec.mean, range(1))
        options = self.spec.fit_options
        return starts is not None and may_have_equivalents(options, bool(np.isnan(starts).any()))

    def solve_dataset(self, index: int) -> Solution:
        """Fit one data set again, as a single fit."""
        batch = self.batch
        table, starts = batch.datasets.copy_table(index), batch.initial_values.select_dataset(index)
        if self.estimates.status[index] <= Status.BOUNDARY and self.may_have_equivalents:
            # From the user's start, a single fit could reach an equal optimum on another branch.
            starts = InitialValues.from_flat(self.estimates.params[index], batch.spec.mean.shapes)
        if batch.spec.fit_options.function and not batch.spec.builder.form.designs:
            # This keeps the constants that the batch captured.
            rows = CompleteRows(table)
            spec = batch.specs_by_row_count.get(rows.table.row_count, batch.spec)
            return Solution(spec, rows, starts)
        rows = CompleteRows(table.take(slice(None)))  # drop the levels that this data set lacks
        return Solution(batch.model.bind(rows.table, batch.available, starts), rows, starts)

    def describe_datasets(self, indices: Any) -> str:
        """Name the first few data sets at `indices`, for a message."""
        labels = self.batch.labels
        names = format_list(indices, 5, lambda index: repr(labels[[index]].tolist()[0]))
        return f"data set{'s' * (len(indices) != 1)} {names}"

    def map_chunks[Result](
        self, function: Callable[[FittedChunk], Result], mask: Any = True, row_count: int = 0
    ) -> list[Result]:
        """Return `function(chunk)` for the chunks of the solved data sets that `mask` selects.

        Chunks run in threads. They are small enough for temporary arrays of `row_count` rows.
        """
        batch, mask, results = self.batch, self.solved_mask & mask, []
        batch.datasets.snapshot.verify()

        def run_chunk(job: tuple[Stack, StackFitter, BatchLayout, range]) -> Result:
            with np.errstate(all="ignore"):
                result = function(chunk := self._load_chunk(mask, *job))
            progress.advance(len(chunk.indices))
            return result

        with Progress(int(mask.sum()), None) as progress:
            for stack in batch.stacks:
                spec = batch.specs_by_row_count.get(stack.row_count, batch.spec)
                fitter = StackFitter(spec, batch.model.cov, stack.row_count, stack.shared)
                count, row_size = len(stack.indices), sum(map(math.prod, stack.row_shapes.values()))
                # Most stages form the whole Jacobian, so a shared design saves them no memory.
                sizing = replace(fitter, row_count=max(stack.row_count, row_count), shared={})
                layout = sizing.choose_layout(count, row_size).merge_small_chunks(count)
                jobs = [
                    (stack, fitter, layout, chunk)
                    for chunk in layout.split_into_chunks(count)
                    if mask[stack.indices[chunk.start : chunk.stop]].any()
                ]
                results += map_in_threads(run_chunk, jobs, layout.workers)
        return results

    def collect(
        self,
        function: Callable[[FittedChunk], Array],
        shape: tuple[int, ...] = (),
        mask: Any = True,
        row_count: int = 0,
    ) -> np.ndarray:
        """Return the results of `map_chunks` as one array, with `shape` for each data set that
        `mask` selects. Those of a failed data set are NaN."""
        positions = np.cumsum(np.broadcast_to(mask, self.dataset_count)) - 1
        check_output_fits(int(positions[-1] + 1) * math.prod(shape), "these data sets")
        values = np.full((positions[-1] + 1, *shape), np.nan)

        def store(chunk: FittedChunk) -> None:
            values[positions[chunk.indices]] = function(chunk)

        self.map_chunks(store, mask, row_count)
        return values

    def collect_rows(
        self, function: Callable[[FittedChunk], tuple[Array, Array]], shape: tuple[int, ...] = ()
    ) -> np.ndarray:
        """Return an array with `shape` for each complete row, in the order of the data sets.

        `function` returns a chunk's values by data set and row, and its `row_mask`.
        """
        sizes = self.batch.datasets.count_complete_rows()
        values, offsets = np.full((sizes.sum(), *shape), np.nan), np.cumsum(sizes) - sizes

        def store(chunk: FittedChunk) -> None:
            results, row_mask = function(chunk)
            rows = offsets[chunk.indices, None] + np.cumsum(row_mask, axis=1) - 1
            values[rows[row_mask]] = results[row_mask]

        self.map_chunks(store)
        return values

    def get_or_compute[Result](
        self, chunk: FittedChunk, compute: Callable[[Any], Result]
    ) -> Result:
        """Return `compute(chunk)`, which is cached unless the batch's covariances are large."""
        if self.dataset_count * self.spec.fit_options.size**2 > _MAX_CACHED_VALUES:
            return compute(chunk)
        key = compute, chunk.indices.tobytes()
        if (result := self._chunk_cache.get(key)) is None:
            if sum(len(key[1]) for key in list(self._chunk_cache)) > 16 * self.dataset_count:
                self._chunk_cache.clear()  # other divisions into chunks have filled it
            result = self._chunk_cache[key] = compute(chunk)
        return result

    def _load_chunk(
        self, mask: np.ndarray, stack: Stack, fitter: StackFitter, layout: BatchLayout, chunk: range
    ) -> FittedChunk:
        pool, views = StackChunk(stack, chunk, layout.capacity, None).copy_columns()
        indices = stack.indices[chunk.start : chunk.stop]
        has_missing = has_non_finite({**views, **fitter.shared})
        if not (is_selected := mask[indices]).all():
            indices = indices[is_selected]
            for values in views.values():
                values[: len(indices)] = values[is_selected]
        return FittedChunk(self, indices, fitter, layout, pool, has_missing)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "representative"}
        return state | {"_chunk_cache": {}}


def _run_stage(
    factory: ColumnProblemFactory, stage: BatchStage, shared: tuple, data: Columns, inputs: tuple
) -> PyTree:
    problem = factory(shared[0], data)
    columns, row_mask, _ = factory.mask_missing_rows(shared[0], data)
    state = factory.builder.learn_state(shared[0].constants, columns, xp, row_mask)
    row_mask = xp.ones(len(next(iter(columns.values()))), bool) if row_mask is None else row_mask
    dataset = FittedDataset(problem, inputs[0], columns, state, row_mask)
    return stage(dataset, inputs[1], shared[1])


def _get_row_mask(dataset: FittedDataset, *_: None) -> Array:
    return dataset.row_mask


def _build_restricted(
    factory: ColumnProblemFactory, transform: Any, shared: SharedInputs, data: tuple
) -> Problem:
    problem = factory(shared, data[0])
    return (transform(problem) if transform else problem).fix_params(data[1])
