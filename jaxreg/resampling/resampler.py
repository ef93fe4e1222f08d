"""Refitting the replicates of one fitted data set, or of many at once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.backends.batched import BatchedBackend, plan_batch_layout, should_share_design
from jaxreg.backends.chunks import join_parts
from jaxreg.backends.interface import bind_static
from jaxreg.errors import InputError
from jaxreg.regression.base import PredictorProblem
from jaxreg.regression.problem import get_regression, is_linear_least_squares
from jaxreg.resampling import schemes
from jaxreg.resampling.cluster_compression import get_linear_predictor
from jaxreg.resampling.preparation import PreparedScheme, SourceFit, get_row_counts, prepare_scheme
from jaxreg.resampling.scheme_selection import Scheme
from jaxreg.runtime import hardware
from jaxreg.runtime.devices import DeviceCopies
from jaxreg.runtime.hardware import BatchLayout, floor_power_of_two
from jaxreg.runtime.jobs import Job, run_jobs
from jaxreg.runtime.out_of_memory_retry import run_with_memory_retry
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.runtime.threads import Progress
from jaxreg.solvers.interfaces import Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.strategies.interface import Estimates, FitOptions
from jaxreg.strategies.standard import fit_problems
from jaxreg.tracing.config import RandomConfig, get_random_config, use_config

_MAX_STACK_VALUES = 1 << 20  # in the stacked inputs that one program reads
_MAX_REMOTE_JOBS = 256  # roughly, per data set, because each job carries the data


class ReplicateChunk(NamedTuple):
    """Consecutive replicates, ready to be fitted."""

    backend: BatchedBackend
    fit_options: FitOptions
    points: np.ndarray  # the parameters of each replicate's source fit
    starts_from_source: bool

    def fix_params(self, values: np.ndarray) -> "ReplicateChunk":
        options = self.fit_options.fix_params(values, self.points.shape[1] - self.fit_options.size)
        return self._replace(fit_options=replace(options, final_step_tolerance=None))

    def refit(self, cov: str | None = None, detailed: bool = False) -> Estimates:
        """Without `cov`, the last evaluation is skipped, so standard errors are approximate."""
        changes: Any = {"needs_stderr": False} if cov is None else {"final_step_tolerance": None}
        options = replace(self.fit_options, **changes)
        backend = replace(self.backend, cov=cov or "model", detailed=detailed)
        starts = self.points[:, : options.size] if self.starts_from_source else None
        estimates = fit_problems(backend, options, starts)
        if options.lower is not None:
            estimates.params[:, (options.lower == options.upper)[: options.size]] = np.nan
        return estimates


type Measure = Callable[[ReplicateChunk], tuple[np.ndarray, ...]]  # one entry per replicate in each
type Selector = Callable[[BatchedBackend], BatchedBackend]  # maps each replicate to a submodel
type _StackEntry = tuple[int, SourceFit, PreparedScheme]


@dataclass(frozen=True)
class Resampler:
    """`source_fits` may be a lazy sequence. One that is None or cannot be resampled gives NaN."""

    fit_options: FitOptions
    scheme: Scheme
    source_fits: Sequence[SourceFit | None]
    cov: str = "model"  # the covariance type that measures may request
    progress: bool | None = None
    executor: Executor | None = None
    workers: int | None = None
    nested: bool = False  # in a study, where one program should serve any number of source fits
    errors: list[InputError] = field(default_factory=list)
    select: Selector | None = None
    random_config: RandomConfig = field(default_factory=get_random_config)

    def run(self, reps: int, measure: Measure, fills: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return arrays of shape (source fits, reps, ...). `fills` has a missing entry of each."""
        count, size = len(self.source_fits), sum(fill.nbytes for fill in fills) / 8
        hardware.check_output_fits(int(count * reps * size), f"{count * reps:,} replicates")
        outputs = [np.full((count * reps, *fill.shape), fill, fill.dtype) for fill in fills]

        def store(sources: np.ndarray, chunk: range, results: tuple[np.ndarray, ...]) -> None:
            stack_index, rep = np.divmod(np.arange(chunk.start, chunk.stop), reps)
            for output, result in zip(outputs, results, strict=True):
                output[sources[stack_index] * reps + rep] = result
            progress.advance(len(chunk))

        def generate_jobs() -> Iterator[Job]:
            for entries in self._group_into_stacks():
                task, total = self._create_task(entries, reps, measure), len(entries) * reps
                sources, layout = np.array([entry[0] for entry in entries]), task.layout
                if self.executor is not None:
                    capacity = max(layout.capacity, total // _MAX_REMOTE_JOBS)
                    layout = layout._replace(capacity=capacity)
                for chunk in layout.split_into_chunks(total):
                    yield Job(task, chunk, partial(store, sources, chunk))

        first = next(filter(None, self.source_fits), None)
        memory = 64 * first.problem.dataset.row_count * self.fit_options.size if first else 1
        with use_config(self.random_config), Progress(count * reps, self.progress) as progress:
            workers = self.workers or hardware.get_worker_count(memory)
            run_jobs(generate_jobs(), workers, self.executor)
        return [output.reshape(count, reps, *output.shape[1:]) for output in outputs]

    def replay(self, source_index: int, rep: int) -> tuple[PreparedScheme, Any]:
        """Return the prepared scheme, and `schemes.replay_draw` for one replicate."""
        source = self.source_fits[source_index]
        assert source
        with use_config(self.random_config):
            if not jax.config.jax_threefry_partitionable:  # its draws depend on the padded shape
                raise InputError(
                    "A replicate that was drawn with jax_threefry_partitionable=False cannot be "
                    "drawn again. Run the bootstrap with JAX's default stream."
                )
            prepared = prepare_scheme(source, self.scheme, hardware.round_up_rows, compress=False)
            replay = bind_static(schemes.replay_draw, prepared.draw)
            return prepared, to_host(run_program(replay, prepared.inputs, np.uint32(rep)))

    @property
    def _is_single(self) -> bool:
        return len(self.source_fits) == 1 and not self.nested

    def _group_into_stacks(self) -> Iterator[list[_StackEntry]]:
        """Yield groups of source fits whose inputs have one structure and shape."""
        pending: dict[tuple, list[_StackEntry]] = {}
        self.errors.clear()
        any_prepared = False
        for index, source in enumerate(self.source_fits):
            if source is None:
                continue
            try:
                prepared, any_prepared = self._prepare_source(source), True
            except InputError as error:
                self.errors.append(error)
                continue
            leaves, structure = jax.tree.flatten(prepared.inputs)
            key: tuple = prepared.draw, structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
            key += source.aliased.tobytes(), source.status == Status.SEPARATED
            pending.setdefault(key, []).append((index, source, prepared))
            if len(pending[key]) == self._choose_stack_size(prepared.inputs):
                yield pending.pop(key)
        if self.errors and not (any_prepared or self.nested):
            raise self.errors[0]
        yield from pending.values()

    def _get_padded_size(self, row_count: int) -> int:
        if self._is_single:
            return hardware.round_up_batch_rows(row_count)
        return max(1 << (row_count - 1).bit_length(), 16)  # few programs serve many sizes

    def _prepare_source(self, source: SourceFit) -> PreparedScheme:
        compress = (self.cov == "model" or self.cov.startswith("CR")) and self.select is None
        draw, inputs, rows, _ = prepare_scheme(source, self.scheme, self._get_padded_size, compress)
        problem, shares_design = inputs.problem, False
        problem = problem.prepare_resampling(source.point) if self._is_single else problem
        is_linear = isinstance(problem, PredictorProblem) and problem.predictor.is_linear
        if self.scheme.name == "block" and self.cov.startswith("HAC") and problem.is_rowwise:
            draw = schemes.CircularBlocks(keeps_order=True)
        elif not self._is_single:
            problem = problem.with_frequencies(get_row_counts(problem))
        elif is_linear and draw is not schemes.shuffle_columns:
            shares_design = should_share_design(problem.dataset.row_count, self.fit_options.size)
            problem = problem.with_layout("shared") if shares_design else problem
        return PreparedScheme(draw, inputs._replace(problem=problem), rows, shares_design)

    def _choose_stack_size(self, inputs: schemes.SchemeInputs) -> int:
        size = sum(leaf.size for leaf in jax.tree.leaves(inputs))
        return 1 if self._is_single else min(floor_power_of_two(_MAX_STACK_VALUES // size), 64)

    def _create_task(self, entries: list[_StackEntry], reps: int, measure: Measure) -> "_Task":
        _, source, (draw, inputs, _, shares_design) = entries[0]
        options, total = self.fit_options, reps * len(self.source_fits)
        row_count = inputs.problem.dataset.row_count
        layout = plan_batch_layout(total, row_count, options.size, shares_design)
        layout = layout._replace(workers=self.workers or layout.workers)
        if self.executor is None:
            layout = layout.merge_small_chunks(total)
        if not self._is_single:
            stack = [prepared.inputs for _, _, prepared in entries]
            stack += [inputs] * (self._choose_stack_size(inputs) - len(stack))
            draw = schemes.StackedScheme(draw)
            inputs = jax.tree.map(lambda *leaves: np.stack(leaves), *stack)
        options = options if self.select else _create_replicate_options(options, source)
        points = np.array([entry[1].point for entry in entries])
        is_warm = source.status != Status.SEPARATED and self.select is None
        fitting = options, points, is_warm, self.select
        return _Task(draw, inputs, layout, row_count, reps, measure, *fitting)


@dataclass(frozen=True)
class _Task:
    """Applies a measure to a range of a stack's replicates, numbered `stack_index * reps + rep`."""

    draw: schemes.DrawFunction
    inputs: schemes.SchemeInputs
    layout: BatchLayout
    row_count: int
    reps: int
    measure: Measure
    fit_options: FitOptions
    points: np.ndarray
    starts_from_source: bool
    select: Selector | None

    @cached_property
    def device_inputs(self) -> DeviceCopies:
        return DeviceCopies(partial(jax.tree.map, np.array, self.inputs))

    def __call__(self, indices: range) -> tuple[np.ndarray, ...]:
        parts = run_with_memory_retry(self._measure_chunk, indices, self.layout)
        return join_parts(parts)

    def _measure_chunk(self, indices: range, layout: BatchLayout) -> tuple[np.ndarray, ...]:
        stack_indices, reps = np.divmod(indices.start + np.arange(layout.capacity), self.reps)
        pool: Any = reps.astype(np.uint32)
        if isinstance(self.draw, schemes.StackedScheme):
            pool = (stack_indices.astype(np.int32), pool)
        inputs, size = self.device_inputs.get_local_copy(), self.row_count * self.fit_options.size
        backend = BatchedBackend(self.draw, inputs, pool, len(indices), layout, size)
        backend = backend if self.select is None else self.select(backend)
        points, is_warm = self.points[stack_indices[: len(indices)]], self.starts_from_source
        return self.measure(ReplicateChunk(backend, self.fit_options, points, is_warm))


def _create_replicate_options(options: FitOptions, source: SourceFit) -> FitOptions:
    """Columns that are aliased in `source` stay dropped. Any other aliasing changes the meaning of
    the remaining coefficients, so `strict` makes those missing too."""
    options, problem = replace(options, contrast_mask=np.ones(options.size, bool)), source.problem
    if source.aliased.any():
        return options.fix_params(np.where(source.aliased, 0, np.nan), problem.auxiliary_count)
    if options.primary_solver != NewtonSolver() or not problem.traits.is_standard_glm:
        return options
    regression = get_regression(problem)
    is_canonical = problem.is_rowwise and regression.family.is_canonical(regression.link)
    if is_linear_least_squares(problem) or not is_canonical:
        return options
    is_convex = options.function is None and options.lower is None and problem.known_dispersion == 1
    warm_start = _create_warm_start(source) if is_convex else None
    return replace(options, final_step_tolerance=1e-3, warm_start=warm_start)


def _create_warm_start(source: SourceFit) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the fit if each row's predictor has a variance below 1, so full steps are safe."""
    if source.root is None:
        return None
    whitened = np.column_stack(get_linear_predictor(source.problem).blocks) @ source.root
    is_safe = np.einsum("ij,ij->i", whitened, whitened).max() < 1
    return (source.point, source.root) if is_safe else None
