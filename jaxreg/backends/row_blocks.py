"""Passes over the rows of one large data set, block by block."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree, Scalar
from jaxreg.backends.chunks import concatenate_trees, index_tree, split_range
from jaxreg.backends.interface import Stage, SupportsRobustScale, bind_static, find_design
from jaxreg.backends.single import SingleBackend
from jaxreg.backends.solve_task import InstanceInputs, Job, SolveResult
from jaxreg.core.problem import Problem
from jaxreg.linalg import FEW_COLUMNS, apply_optimization_barrier
from jaxreg.regression.problem import get_regression
from jaxreg.runtime import hardware
from jaxreg.runtime.compiler import compile_function
from jaxreg.runtime.devices import DeviceBlocks
from jaxreg.runtime.lanes import compile_lanes, map_lanes
from jaxreg.runtime.operations import use_operation
from jaxreg.runtime.out_of_memory_retry import SHRINK_FACTOR, raise_unless_retryable
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.runtime.threads import check_cancelled, map_in_threads
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, Solver, SolverOptions
from jaxreg.solvers.newton import NewtonSolver

type BlockBuilder = Callable[[Any], Any]  # a slice or an array of row indices -> their problem

MAX_CACHED_SIZE = 1 << 23  # numbers in the blocks that are built only once for all passes
_MERGED_BLOCKS = 4  # in one call on few columns, where Python would take half of the time
_MAX_GROUPS = 64  # of blocks; each group is one thread's unit of work
_CHUNK_COUNT = 32  # for callers that need several copies of a chunk's arrays on the host
_MAX_STRIP_COLUMNS = 64  # the cross-products of more columns are faster from a whole block
_MIN_BLOCK_ROWS = 256
_ALIGNMENT = 8  # numbers; XLA copies an input that is not aligned to 64 bytes


class RowBlockEvaluator(SingleBackend):
    """Threads evaluate blocks of rows that are built on demand, so no whole design is stored.

    The inherited `_problem` is a stratified sample of the rows.
    """

    is_blockwise = True

    def __init__(self, build: BlockBuilder, row_count: int, param_count: int) -> None:
        with hardware.select_device(row_count * param_count):
            self._block_rows = hardware.choose_block_rows(param_count, row_count)
        size = hardware.floor_power_of_two(max(512 * param_count, 4096))
        size = min(size, hardware.choose_block_rows(param_count))
        edges = np.arange(size + 1) * row_count // size
        sample = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        super().__init__(build(sample).pad_rows(size), row_count, param_count)
        self._build, self._work = build, row_count * param_count
        self._device_blocks: DeviceBlocks | None = None
        self._prepared_blocks: dict[tuple[int, int], Problem] | None = None
        # Each iteration is a pass over the data, and standard errors are small anyway.
        self.tolerance = min(5e-9 * row_count**0.5, 5e-6)

    def build_problem(self, rows: slice | np.ndarray) -> Any:
        return self._build(rows)

    def list_blocks(self) -> list[slice]:
        return split_range(self.row_count, self._block_rows)

    def iterate_chunks(self, stage: Stage, arguments: PyTree) -> Iterator[tuple[slice, PyTree]]:
        blocks_per_chunk = max(self.row_count // (_CHUNK_COUNT * self._block_rows), 2)
        for chunk in split_range(self.row_count, blocks_per_chunk * self._block_rows):
            yield chunk, self.map_reduce_rows(stage, arguments, chunk=chunk)[1]

    def run_solver(
        self, solver: Solver, options: SolverOptions, indices: np.ndarray, inputs: InstanceInputs
    ) -> SolveResult:
        with hardware.select_device(self._work):  # an accelerator receives each block only once
            self._device_blocks = DeviceBlocks(8 * (self._work + 4 * self.row_count))
        self._prepared_blocks = {}
        try:
            return super().run_solver(solver, options, indices, inputs)
        finally:
            self._device_blocks = self._prepared_blocks = None

    def map_reduce_rows(
        self,
        stage: Stage,
        arguments: PyTree,
        factored: bool = False,
        stride: int = 1,
        strip_size: int | None = None,
        chunk: slice = slice(None),
    ) -> tuple[PyTree, PyTree]:
        """Run `stage` on every `stride`-th block of a `chunk` of the rows.

        If `factored`, matrices are R factors, which are merged by QR. With `strip_size`, the stage
        returns only sums, and runs on strips of that many rows, which fit the cache.
        """
        add = partial(jax.tree.map, _merge_factors if factored else np.add)
        first, stop, _ = chunk.indices(self.row_count)
        function = bind_static(_run_without_overlap, stage)
        compile_stage: Callable[..., Any] = compile_function
        if strip_size:
            function, compile_stage = bind_static(_sum_strips, stage, strip_size), compile_lanes

        def build_block(end: int) -> Problem:
            if not strip_size:
                return self._build(slice(end - block_rows, end)).map_rows(hardware.align_array)
            return self._prepare_block(end - block_rows, end)

        def run_block(overlap: int, block: Problem) -> tuple[PyTree, PyTree]:
            inputs = (block, np.int64(overlap), arguments)
            return to_host(run_program(function, *inputs, build=compile_stage))

        def run_group(device_blocks: DeviceBlocks, starts: range) -> tuple[PyTree, list[PyTree]]:
            total, row_arrays = None, []
            for start in starts:
                check_cancelled()
                # The last block overlaps its predecessor, so that all blocks have one shape.
                overlap = max(start + block_rows - stop, 0)
                build = partial(build_block, start + block_rows - overlap)
                index = start // block_rows
                sums, arrays = device_blocks.run(partial(run_block, overlap), index, build)
                total = sums if total is None else add(total, sums)
                row_arrays.append(index_tree(arrays, slice(overlap, None)))
            return total, row_arrays

        while True:
            block_rows = self._block_rows
            if strip_size and self._param_count <= FEW_COLUMNS and stride == 1:
                block_rows *= (
                    _MERGED_BLOCKS if stop - first >= 2 * _MERGED_BLOCKS * block_rows else 1
                )
            # The groups depend only on the data, so that sums round alike on any number of threads.
            starts = range(first, stop, stride * block_rows)
            group_count = max(min(_MAX_GROUPS, (1 << 24) // self._param_count**2), 2)
            parts = split_range(len(starts), -(-len(starts) // group_count))
            groups = [starts[part] for part in parts]
            block_size = self._block_rows * self._param_count
            try:
                with hardware.select_device(self._work), use_operation():
                    run = partial(run_group, self._device_blocks or DeviceBlocks(None))
                    worker_count = hardware.get_worker_count(40 * block_size)
                    results = map_in_threads(run, groups, worker_count)
                row_arrays = [arrays for _, group in results for arrays in group]
                return reduce(add, [total for total, _ in results]), concatenate_trees(row_arrays)
            except (RuntimeError, ValueError) as error:
                size, self._device_blocks, self._prepared_blocks = self._block_rows, None, None
                raise_unless_retryable(error, size > _MIN_BLOCK_ROWS, f"{size} rows")
                self._block_rows = max(size // SHRINK_FACTOR, _MIN_BLOCK_ROWS)

    def sum_derivatives(
        self, solver: NewtonSolver, job: Job, params: Array, convex: Scalar, stride: int = 1
    ) -> tuple[ConvergenceScale, QuadraticModel, Array | None]:
        """Return the sums of `_compute_block_derivatives` over every `stride`-th block."""
        stage = bind_static(_compute_block_derivatives, solver)
        arguments = (job.solver_options, job.instance_inputs, params, convex)
        strip_size = self._choose_product_strip_rows(solver)
        return self.map_reduce_rows(stage, arguments, solver.is_factored, stride, strip_size)[0]

    def sum_gradient(self, params: Array) -> tuple[Array, Array]:
        """Return the gradient and the number of observations."""
        strip_size = self._choose_strip_rows()
        return self.map_reduce_rows(_compute_block_gradient, params, strip_size=strip_size)[0]

    def _prepare_block(self, start: int, stop: int) -> Problem:
        """Return a block for `_sum_strips`. During a solve, the first ones are cached."""
        blocks = self._prepared_blocks
        if blocks is not None and (start, stop) in blocks:
            return blocks[start, stop]
        block = self._build(slice(start, stop)).map_rows(prepare_strips)
        if blocks is not None and stop * self._param_count <= MAX_CACHED_SIZE:
            blocks[start, stop] = block
        return block

    def _choose_strip_rows(self) -> int | None:
        with hardware.select_device(self._work):
            rows = hardware.choose_strip_rows(self._param_count)
        if rows and self._param_count <= FEW_COLUMNS:  # one kernel, which stores few temporaries
            rows *= 2
        return rows if rows and self._block_rows % rows == 0 else None

    def _choose_product_strip_rows(self, solver: Solver) -> int | None:
        """Like `_choose_strip_rows`, for a pass that forms cross-products."""
        is_narrow = self._param_count <= _MAX_STRIP_COLUMNS and not solver.is_factored
        return self._choose_strip_rows() if is_narrow else None

    def _subsample_rows(self, max_rows: int | None) -> Problem:
        size = max_rows or self._problem.dataset.row_count
        return self._build(slice(None)).subsample_rows(size, np)


def _compute_block_derivatives(solver: NewtonSolver, block: Problem, arguments: tuple) -> tuple:
    options, inputs, params, convex = arguments
    problem = Job(block, options, inputs).get_step_problem()
    # A robust problem caps the magnitude by a median. The sample does that, after the summation.
    uncapped = get_regression(problem) if isinstance(problem, SupportsRobustScale) else problem
    scale = uncapped.compute_convergence_scale()
    model = solver.compute_derivatives(problem, params, convex)
    return (scale, model, _compute_column_bounds(problem)), None


def _compute_block_gradient(block: Problem, params: Array) -> tuple[tuple[Array, Array], None]:
    return (block.compute_gradient(params), block.dataset.counts.sum()), None


def _compute_column_bounds(problem: Problem) -> Array | None:
    """For a canonical GLM that can be separated, return each column's largest absolute value.

    The sum of these over the blocks is an upper bound for all rows.
    """
    design = find_design(problem)
    if not (design and problem.traits.is_standard_glm and problem.known_dispersion == 1):
        return None
    family, link = get_regression(problem).family, get_regression(problem).link
    if not family.is_canonical(link) or family.is_least_squares(link):
        return None
    return xp.hstack([xp.abs(block).max(axis=0) for block in design.blocks])


def _merge_factors(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.qr(np.concatenate([left, right]), "r") if np.ndim(left) == 2 else left + right


def _run_without_overlap(stage: Stage, block: Problem, overlap: Array, arguments: PyTree) -> PyTree:
    counts = xp.where(xp.arange(block.dataset.row_count) < overlap, 0, block.dataset.counts)
    return stage(block.with_frequencies(counts), arguments)


def _sum_strips(
    stage: Stage, strip_size: int, block: Problem, overlap: Array, arguments: PyTree
) -> PyTree:
    """Unlike `linalg.fold_strips`, it reads the inputs from `prepare_strips`, and always loops."""
    row_count = block.dataset.row_count
    if xp.is_on_host():  # NumPy gains more from long operations than from the cache
        rows = block.map_rows(partial(read_strip, first=0, rows=row_count))
        return _run_without_overlap(stage, rows, overlap, arguments)

    def sum_lane(strips: list[Array], _: None) -> tuple[PyTree, None]:
        arrays = iter(strips)
        rows = block.map_rows(lambda _: next(arrays))
        return stage(rows.with_frequencies(next(arrays) * rows.dataset.counts), arguments)

    @xp.jit  # so that it is traced once, not again for its shapes
    def sum_strip(first: Array) -> PyTree:
        strips: list[Array] = []

        def collect_strip(values: PyTree) -> Array:
            strips.append(read_strip(values, first, strip_size))
            return strips[-1]

        block.map_rows(collect_strip)
        strips.append(xp.where(xp.arange(strip_size) < overlap - first, 0.0, 1.0))
        # A single lane, whose row arithmetic and row sums become one vectorized kernel.
        lanes = index_tree(apply_optimization_barrier(strips), np.newaxis)
        return index_tree(map_lanes(sum_lane, 1, lanes, None)[0], 0)

    def add_strip(index: Array, total: PyTree) -> PyTree:
        return jax.tree.map(xp.add, total, sum_strip(index * strip_size))

    first_index = overlap // strip_size
    zeros = jax.tree.map(xp.zeros_like, xp.eval_shape(sum_strip, first_index))
    return jax.lax.fori_loop(first_index, row_count // strip_size, add_strip, zeros), None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OffsetArray:
    """An array that begins `offset` numbers into an aligned vector."""

    vector: Array
    offset: Any
    row_shape: tuple[int, ...] = field(metadata={"static": True})

    def __len__(self) -> int:
        return (len(self.vector) - _ALIGNMENT) // math.prod(self.row_shape)


def prepare_strips(values: np.ndarray) -> PyTree:
    """Return an input for `read_strip` that XLA reads in place, by extending a view if possible."""
    if values.dtype != np.float64:
        return hardware.align_array(values)
    base: Any = values.base
    padded_size = values.size + _ALIGNMENT
    is_view = isinstance(base, np.ndarray) and base.dtype == np.float64
    if is_view and all(part.flags.c_contiguous and part.flags.aligned for part in (values, base)):
        offset = values.ctypes.data // 8 % _ALIGNMENT
        first = (values.ctypes.data - base.ctypes.data) // 8 - offset
        if 0 <= first <= base.size - padded_size:
            vector = base.reshape(-1)[first : first + padded_size]
            return _OffsetArray(vector, np.int64(offset), values.shape[1:])
    vector = hardware.allocate_aligned((padded_size,))
    vector[: values.size].reshape(values.shape)[...] = values
    return _OffsetArray(vector, np.int64(0), values.shape[1:])


def read_strip(values: PyTree, first: Array | int, rows: int) -> Array:
    """Return `rows` rows from the row `first` on."""
    if not isinstance(values, _OffsetArray):
        return xp.dynamic_slice_in_dim(values, first, rows)
    width = math.prod(values.row_shape)
    strip = xp.dynamic_slice_in_dim(values.vector, values.offset + first * width, rows * width)
    return strip.reshape(rows, *values.row_shape)
