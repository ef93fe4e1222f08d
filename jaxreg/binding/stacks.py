"""Sorts many data sets into stacks of one shape, and fits a chunk of a stack."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.batched import BatchedBackend, plan_batch_layout, should_share_design
from jaxreg.backends.chunks import index_tree, join_parts, to_slice
from jaxreg.backends.tiles import pad_to_capacity
from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.builder import Columns, FormulaForm, ProblemBuilder
from jaxreg.binding.interface import BindableModel
from jaxreg.binding.problem_factory import ColumnProblemFactory, SharedInputs
from jaxreg.binding.spec import InitialValues, ModelSpec
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.runtime import devices, hardware
from jaxreg.runtime.hardware import BatchLayout
from jaxreg.runtime.out_of_memory_retry import run_with_memory_retry
from jaxreg.runtime.programs import run_program
from jaxreg.strategies.curves.pilot_starts import create_pilot_sample
from jaxreg.strategies.interface import Estimates
from jaxreg.strategies.standard import evaluate_points, fit_problems

Buffers = dict[str, np.ndarray]  # columns with a leading axis of data sets
_LARGE_BATCH_ROWS = 1 << 18  # from here on, less padding is worth more compiled programs


class Stack(NamedTuple):
    """Data sets with `row_count` rows each. NaN marks missing values and padding."""

    indices: np.ndarray  # of the data sets in the batch
    row_count: int
    shared: Columns
    write_chunk: Callable[[range, Buffers], None]  # writes the columns that are not shared
    row_shapes: Mapping[str, tuple[int, ...]]  # of those columns
    arrays: Columns | None = None  # those columns, if the caller stacked them
    is_finite: bool = False  # all columns are known to be
    device_arrays: Columns | None = None  # the originals of those `arrays` that were JAX's


@dataclass(frozen=True)
class StackFitter:
    """Fits one model to stacks of one shape."""

    spec: ModelSpec
    cov: str
    row_count: int
    shared: Columns
    detailed: bool = False
    row_mask: np.ndarray | None = None  # false on the rows that pad every data set

    @property
    def has_shared_design(self) -> bool:
        form = self.spec.builder.form
        is_shared = isinstance(form, FormulaForm) and set(form.variables) <= self.shared.keys()
        return is_shared and should_share_design(self.row_count, self.spec.fit_options.size)

    def choose_layout(self, count: int, row_size: int) -> BatchLayout:
        """`row_size` is the number of values in one row of the columns that are not shared."""
        width = max(self.spec.fit_options.size, row_size)
        is_shared = self.has_shared_design and row_size <= 4
        return plan_batch_layout(count, self.row_count, width, is_shared)

    def pad_rows(
        self, stacked: Columns, builder: ProblemBuilder, row_count: int
    ) -> tuple["StackFitter", Columns]:
        """Return the fitter and the columns with `row_count` rows, for a `builder` of that size."""
        rows = np.minimum(np.arange(row_count), self.row_count - 1)
        shared = {name: values[rows] for name, values in self.shared.items()}
        spec, row_mask = replace(self.spec, builder=builder), np.arange(row_count) < self.row_count
        fitter = StackFitter(spec, self.cov, row_count, shared, self.detailed, row_mask)
        is_padded = row_count != self.row_count
        return fitter, run_program(_take_rows, stacked, rows) if is_padded else stacked

    def create_backend(
        self, stacked: Columns, layout: BatchLayout, has_missing: bool, count: int
    ) -> BatchedBackend:
        """Return the backend of the first `count` data sets of the `stacked` columns."""
        spec, work = self.spec, self.row_count * self.spec.fit_options.size
        factory = ColumnProblemFactory(spec.builder, has_missing, self.has_shared_design)
        shared = SharedInputs(spec.mean.constants, self.shared, self.row_mask)
        arguments = factory, shared, stacked, count, layout, work, self.cov
        return BatchedBackend(*arguments, detailed=self.detailed)

    def fit(
        self, stacked: Columns, layout: BatchLayout, has_missing: bool, count: int, starts: Any
    ) -> Estimates:
        """Fit the first `count` data sets of the `stacked` columns."""
        backend = self.create_backend(stacked, layout, has_missing, count)
        options = replace(self.spec.fit_options, contrast_mask=self.spec.builder.contrast_mask)
        estimates = fit_problems(backend, options, starts)
        if not options.dense and (is_missing := np.isnan(estimates.stderr).all(axis=1)).any():
            stderr = evaluate_points(backend, options, estimates.solve_result.point).stderr
            estimates.stderr[is_missing] = stderr[is_missing]
        return estimates


def _take_rows(stacked: Columns, rows: np.ndarray) -> Columns:
    return {name: values[:, rows] for name, values in stacked.items()}


class StackChunk(NamedTuple):
    """A range of a stack's data sets. Columns are copied where it runs, or when it is pickled."""

    stack: Stack
    indices: range  # in the stack
    capacity: int
    initial_params: np.ndarray | None

    def copy_columns(self) -> tuple[Buffers, Buffers]:
        """Return the columns padded to the capacity, and views of them without the padding."""
        padded = {
            name: hardware.allocate_aligned((self.capacity, self.stack.row_count, *shape))
            for name, shape in self.stack.row_shapes.items()
        }
        views = {name: values[: len(self.indices)] for name, values in padded.items()}
        self.stack.write_chunk(self.indices, views)
        return padded, views

    def read_columns(self) -> tuple[Columns, Buffers]:
        """Like `copy_columns`, but an accelerator reads the caller's arrays where they are."""
        stack, first = self.stack, self.indices.start
        if not (stack.arrays and hardware.is_on_accelerator()):
            return self.copy_columns()
        padded = {
            name: _slice_on_device(stack.device_arrays[name], first, self.capacity)
            if stack.device_arrays and name in stack.device_arrays
            else pad_to_capacity(values[first : first + self.capacity], self.capacity)
            for name, values in stack.arrays.items()
        }
        return padded, index_tree(dict(stack.arrays), to_slice(self.indices))

    def __reduce__(self) -> tuple:
        write_chunk = partial(_write_columns, self.copy_columns()[1])
        stack = self.stack._replace(
            indices=np.empty(0), shared={}, write_chunk=write_chunk, arrays=None, device_arrays=None
        )
        return StackChunk, (stack, range(len(self.indices)), self.capacity, self.initial_params)


@partial(jax.jit, static_argnums=2)
def _slice_on_device(values: Array, first: Array | int, capacity: int) -> Array:
    return jnp.take(values, first + jnp.arange(capacity), 0, mode="clip").astype(float)


def _write_columns(columns: Columns, indices: range, buffers: Buffers) -> None:
    for name, buffer in buffers.items():
        buffer[...] = columns[name][to_slice(indices)]


def fit_chunk(fitter: StackFitter, layout: BatchLayout, chunk: StackChunk) -> BatchEstimates:
    """Fit a chunk, in smaller parts if the device runs out of memory."""
    padded, views = chunk.read_columns()
    has_missing = not chunk.stack.is_finite and has_non_finite({**views, **fitter.shared})

    def fit_part(part: range, layout: BatchLayout) -> BatchEstimates:
        columns, slots = padded, part.start + np.arange(layout.capacity)
        if layout.capacity < chunk.capacity:
            columns = {name: values.take(slots, 0, mode="clip") for name, values in padded.items()}
        params = chunk.initial_params
        params = None if params is None else params[part.start : part.stop]
        pool = jax.device_put(columns, devices.get_default_device())
        estimates = fitter.fit(pool, layout, has_missing, len(part), params)
        return BatchEstimates.from_estimates(estimates)

    return join_parts(run_with_memory_retry(fit_part, range(len(chunk.indices)), layout))


def add_pilot_optima(fitter: StackFitter, layout: BatchLayout, pilot: StackChunk) -> StackFitter:
    """Return a fitter that takes missing start values from the optima of `pilot`, if they serve."""
    spec, (padded, views) = fitter.spec, pilot.copy_columns()
    assert pilot.initial_params is not None
    has_missing = not pilot.stack.is_finite and has_non_finite({**views, **fitter.shared})
    backend = fitter.create_backend(jax.device_put(padded), layout, has_missing, len(pilot.indices))
    result = fit_problems(backend, spec.fit_options, pilot.initial_params).solve_result
    sample = create_pilot_sample(backend, spec.fit_options, pilot.initial_params, result)
    options = replace(spec.fit_options, pilot_sample=sample)
    return replace(fitter, spec=replace(spec, fit_options=options))


def has_non_finite(columns: Columns) -> bool:
    with np.errstate(all="ignore"):
        return not all(np.isfinite(values.sum()) for values in columns.values())


def find_stacked_columns(
    table: Table, response_names: Sequence[str], shared_names: Collection[str]
) -> tuple[int, int, list[str]]:
    """Return the numbers of data sets and rows, and the names of the stacked columns."""
    for name in shared_names:
        if name not in table.columns:
            raise InputError(f"shared names {name!r}, which is not a column that the model uses.")
    responses = (table.columns[name] for name in response_names if name not in shared_names)
    if not (shapes := [values.shape for values in responses if values.ndim > 1]):
        raise InputError(
            f"fit_many needs the response {response_names[0]!r} with shape (data sets, rows), or a "
            "table with by= naming its groups."
        )
    (count, row_count), stacked_names = shapes[0][:2], []
    for name, values in table.columns.items():
        if name not in shared_names and values.shape[:2] == (count, row_count):
            stacked_names.append(name)
        elif len(values) != row_count:
            raise InputError(
                f"Column {name!r} has shape {values.shape}, but the response has {count} data sets "
                f"of {row_count} rows. It must start with ({row_count},) if shared or ({count}, "
                f"{row_count}) if stacked."
            )
    return count, row_count, stacked_names


def select_dataset(table: Table, stacked_names: Collection[str], index: int) -> Table:
    def select(columns: Columns) -> Buffers:
        return {k: values[index] if k in stacked_names else values for k, values in columns.items()}

    columns, exact_values = select(table.columns), select(table.exact_values)
    return replace(table, columns=columns, index=None, exact_values=exact_values)


def concatenate_datasets(table: Table, stacked_names: Collection[str], count: int) -> Table:
    """Return a table with the rows of all `count` data sets."""
    columns = {}
    for name, values in table.columns.items():
        if name not in stacked_names:
            values = np.broadcast_to(values, (count, *values.shape))
        columns[name] = values.reshape(-1, *values.shape[2:])
    return replace(table, columns=columns, index=None, exact_values={})


def bind_stacked(
    model: BindableModel,
    table: Table,
    stacked_names: Collection[str],
    available: Sequence[str],
    initial_values: InitialValues,
) -> ModelSpec:
    """Bind to the first data set, or to all if the model needs their values, as for levels."""
    first = select_dataset(table, stacked_names, 0)
    if not model.needs_all_datasets:
        return model.bind(first, available, initial_values)
    count = len(table.columns[next(iter(stacked_names))])
    vectors = {name: table.columns[name] for name, v in first.columns.items() if v.ndim == 1}
    pooled = concatenate_datasets(replace(table, columns=vectors), stacked_names, count).columns
    columns = {  # of matrix columns only the shape matters
        name: pooled.get(name, np.broadcast_to(values[0], (count * len(values), *values.shape[1:])))
        for name, values in first.columns.items()
    }
    dataset_indices = np.repeat(np.arange(count), first.row_count)
    return model.bind(replace(first, columns=columns), available, initial_values, dataset_indices)


def create_stack(
    table: Table,
    stacked_names: Collection[str],
    count: int,
    row_count: int,
    finite_names: Collection[str],
    device_arrays: Columns,
) -> Stack:
    write_chunk = partial(_write_columns, table.columns)
    shared = {name: values for name, values in table.columns.items() if name not in stacked_names}
    row_shapes = {name: table.columns[name].shape[2:] for name in stacked_names}
    arrays = {name: table.columns[name] for name in stacked_names}
    is_finite = all(name in finite_names for name in table.columns)
    fields = (row_count, shared, write_chunk, row_shapes, arrays, is_finite, device_arrays)
    return Stack(np.arange(count), *fields)


def stack_groups(table: Table, order: np.ndarray, sizes: np.ndarray, rowwise: bool) -> list[Stack]:
    """Stack groups of similar size. `order` lists the complete rows, sorted by group."""
    offsets, is_large = np.cumsum(sizes) - sizes, sizes.sum() >= _LARGE_BATCH_ROWS
    distinct_sizes, size_codes = np.unique(sizes, return_inverse=True)
    row_shapes = {name: values.shape[1:] for name, values in table.columns.items()}
    if not rowwise:  # padding would change the means
        buckets = distinct_sizes
    elif is_large:
        buckets = np.ceil(np.log2(np.maximum(distinct_sizes, 16)))
    else:
        buckets = np.array([hardware.round_up_rows(int(size)) for size in distinct_sizes])

    def stack_bucket(bucket: float) -> Stack:
        indices = np.flatnonzero((buckets == bucket)[size_codes] & (sizes > 0))
        row_count = int(sizes[indices].max())
        if rowwise and not is_large:
            row_count = hardware.round_up_batch_rows(row_count)

        def write_chunk(chunk: range, buffers: Buffers) -> None:
            groups, slots = indices[to_slice(chunk), None], np.arange(row_count)
            rows, padding = order.take(offsets[groups] + slots, mode="clip"), slots >= sizes[groups]
            for name, buffer in buffers.items():
                table.columns[name].take(rows, axis=0, out=buffer, mode="clip")
                buffer[padding] = np.nan

        return Stack(indices, row_count, {}, write_chunk, row_shapes)

    return [stack_bucket(bucket) for bucket in np.unique(buckets[distinct_sizes > 0])]
