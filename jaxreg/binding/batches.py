"""Sets up many data sets as a batch, from stacked arrays or from the groups of a table."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxreg.backends.chunks import to_slice
from jaxreg.binding import stacks
from jaxreg.binding.batch_estimates import BatchEstimates
from jaxreg.binding.interface import BindableModel
from jaxreg.binding.means import FunctionMean
from jaxreg.binding.option_values import read_dict
from jaxreg.binding.spec import InitialValues, ModelSpec
from jaxreg.binding.stacks import Stack, StackChunk, StackFitter
from jaxreg.binding.validation import check_any_dataset
from jaxreg.data.auxiliary_columns import read_auxiliary_groups
from jaxreg.data.observations import OBSERVED_COLUMN, ResponseLayout
from jaxreg.data.provenance import Provenance
from jaxreg.data.snapshot import ColumnSnapshot
from jaxreg.data.table import Table, read_groups, read_table
from jaxreg.errors import InputError
from jaxreg.runtime.hardware import BatchLayout
from jaxreg.runtime.jobs import Job, run_jobs
from jaxreg.runtime.threads import Progress
from jaxreg.strategies.curves.pilot_starts import MIN_BATCH_SIZE, PILOT_SIZE, can_use_pilot


class StackedDatasets:
    """The data sets of stacked arrays, one at a time and as they were when fitted."""

    unlabelled_count = 0

    def __init__(
        self,
        table: Table,
        stacked_names: Collection[str],
        origin: Provenance,
        immutable_names: Collection[str],
    ) -> None:
        self._table, self._stacked_names, self._origin = table, stacked_names, origin
        self._shape = table.columns[next(iter(stacked_names))].shape[:2]
        self.snapshot, self.layout = ColumnSnapshot(table.columns, immutable_names), table.layout
        self.snapshot.detach(table.columns.keys() - stacked_names)

    def get_table(self, index: int) -> Table:
        return stacks.select_dataset(self._table, self._stacked_names, index)

    def copy_table(self, index: int) -> Table:
        """Return a verified table that shares no memory with the caller's data."""
        table = self.get_table(index)
        stacked = self.snapshot.copy_rows(slice(index, index + 1), self._stacked_names)
        return replace(table, columns=table.columns | {name: stacked[name][0] for name in stacked})

    def read_strata(self, strata: Any) -> Callable[[int], np.ndarray]:
        """Return each data set's codes, for a column's name or an array of labels."""
        name = strata if isinstance(strata, str) else "strata"

        def convert(data: dict[str, Any]) -> np.ndarray:
            return read_table(data, {}, data, stacked=True).convert_to_labels(data).columns[name]

        if not isinstance(strata, str):
            codes = convert({name: strata})
        elif name in self._table.columns:
            codes = self._table.convert_to_labels([name]).columns[name]
        else:
            codes = self._origin.read_column(name, convert)
        _check_strata(name, np.isnan(codes))
        if self.layout and name not in self._table.columns:
            axis_count = len(self.layout.shape) or 1
            with suppress(ValueError):  # the next check reports the shape
                codes = self.layout.flatten({name: codes}, [name] * (codes.ndim > axis_count))[name]
        if codes.shape not in (self._shape[1:], self._shape):
            raise InputError(f"The strata have shape {codes.shape}, unlike the response.")
        return np.broadcast_to(codes.copy(), self._shape).__getitem__

    def list_dropped_rows(self) -> list[tuple[int, int]]:
        is_unused = self.find_missing_rows() | (self._table.columns.get(OBSERVED_COLUMN, 1) == 0)
        is_unused = is_unused.reshape(len(is_unused), self._table.component_count, -1).all(axis=1)
        return [(index, row) for index, row in np.argwhere(is_unused).tolist()]

    def count_complete_rows(self) -> np.ndarray:
        return self._shape[1] - self.find_missing_rows().sum(axis=1)

    def find_missing_rows(self) -> np.ndarray:
        """Return a mask by data set and row."""
        self.snapshot.verify()
        is_missing = np.zeros(self._shape, bool)
        for name, values in self._table.columns.items():
            row_axes = range(2 if name in self._stacked_names else 1, values.ndim)
            is_missing |= np.isnan(values).any(axis=tuple(row_axes))
        return is_missing


@dataclass
class GroupedDatasets:
    """The groups of a table, with the methods of `StackedDatasets`."""

    table: Table
    snapshot: ColumnSnapshot
    codes: np.ndarray  # each row's group
    order: np.ndarray  # the complete rows, sorted by group
    dropped_rows: np.ndarray  # in the caller's table
    unlabelled_count: int
    sizes: np.ndarray  # the number of complete rows in each group
    source_rows: np.ndarray  # the index of each row of `order` in the caller's table

    @property
    def layout(self) -> ResponseLayout | None:
        return self.table.layout

    def get_table(self, index: int) -> Table:
        return self.table.take(self._get_rows(index), keep_levels=True)

    def copy_table(self, index: int) -> Table:
        # A group's rows may lie in every chunk, so one copy is cheaper than a check for each group.
        self.snapshot.verify()
        self.snapshot.detach()
        return self.get_table(index)

    def read_strata(self, strata: Any) -> Callable[[int], np.ndarray]:
        codes = read_auxiliary_groups(self.table, strata)
        _check_strata(strata if isinstance(strata, str) else "strata", codes[self.order] < 0)
        return lambda index: codes[self._get_rows(index)]

    def list_dropped_rows(self) -> list[int]:
        return self.dropped_rows.tolist()

    def count_complete_rows(self) -> np.ndarray:
        return self.sizes

    def get_row_labels(self) -> Any:
        """Return the table's labels of the rows of `order`, or else their original indices."""
        return self.source_rows if self.table.index is None else self.table.index[self.order]

    def _get_rows(self, index: int) -> np.ndarray:
        rows, sorted_codes = self._sorted_rows
        return rows[slice(*sorted_codes.searchsorted([index, index + 1]))]

    @cached_property
    def _sorted_rows(self) -> tuple[np.ndarray, np.ndarray]:
        is_complete = len(self.order) == len(self.codes)
        rows = self.order if is_complete else np.argsort(self.codes, kind="stable")
        return rows, self.codes[rows]


def _check_strata(name: str, is_missing: np.ndarray) -> None:
    if is_missing.any():
        raise InputError(f"Column {name!r} has missing values. Give every row a stratum.")


@dataclass(eq=False)
class Batch[M: BindableModel]:
    """Many data sets under one model, ready to fit."""

    model: M
    datasets: StackedDatasets | GroupedDatasets
    available: Sequence[str]  # the columns that a formula's dot stands for
    labels: Any  # the pandas index of the data sets
    initial_values: InitialValues
    spec: ModelSpec
    stacks: list[Stack] = field(default_factory=list)
    specs_by_row_count: dict[int, ModelSpec] = field(default_factory=dict)  # if rows are coupled
    template: Any = None  # a DataArray with the coordinates of the data sets, if they came from one

    def __post_init__(self) -> None:
        check_any_dataset(self.spec, self.datasets.get_table, self.labels, "Data set")

    def add_groups(self, table: Table, order: np.ndarray, sizes: np.ndarray) -> None:
        """`order` lists the complete rows sorted by group, and `sizes` counts them."""
        rowwise = self.spec.builder.form.rowwise
        self.stacks = stacks.stack_groups(table, order, sizes, rowwise)
        if rowwise or not getattr(self.spec.builder.form, "has_fixed_row_count", True):
            return
        for stack in self.stacks:  # each row count needs its own trace
            rows = table.take(order[: stack.row_count], keep_levels=True)
            spec = self.model.bind(rows, self.available, self.initial_values)
            self.specs_by_row_count[stack.row_count] = spec

    def run(self, executor: Executor | None, show_progress: bool | None) -> BatchEstimates:
        has_empty = sum(len(stack.indices) for stack in self.stacks) < len(self.labels)
        estimates = BatchEstimates.allocate(len(self.labels), self.spec, has_empty)

        def store(indices: np.ndarray, chunk_estimates: BatchEstimates) -> None:
            estimates.store(indices, chunk_estimates)
            progress.advance(len(indices))

        def create_job(stack: Stack, fit_chunk: Callable, layout: Any, chunk: range) -> Job:
            indices = stack.indices[to_slice(chunk)]
            return Job(fit_chunk, self._select_chunk(stack, chunk, layout), partial(store, indices))

        with Progress(len(self.labels), show_progress) as progress:
            for stack in self.stacks:
                fitter = StackFitter(
                    self._get_spec(stack), self.model.cov, stack.row_count, stack.shared
                )
                count, row_size = len(stack.indices), sum(map(math.prod, stack.row_shapes.values()))
                layout = fitter.choose_layout(count, row_size)
                layout = layout.merge_small_chunks(count) if executor is None else layout
                if count >= MIN_BATCH_SIZE and layout.capacity >= 2 * PILOT_SIZE:
                    pilot = self._select_chunk(stack, range(0, count, count // PILOT_SIZE), layout)
                    if can_use_pilot(fitter.spec.fit_options, pilot.initial_params, count):
                        fitter = stacks.add_pilot_optima(fitter, layout, pilot)
                fit_chunk = partial(stacks.fit_chunk, fitter, layout)  # one object for all jobs
                chunks = layout.split_into_chunks(count)
                jobs = (create_job(stack, fit_chunk, layout, chunk) for chunk in chunks)
                run_jobs(jobs, layout.workers, executor)
        return estimates

    def _get_spec(self, stack: Stack) -> ModelSpec:
        return self.specs_by_row_count.get(stack.row_count, self.spec)

    def _select_chunk(self, stack: Stack, chunk: range, layout: BatchLayout) -> StackChunk:
        indices = stack.indices[to_slice(chunk)]
        initial_params = self.initial_values.flatten(self._get_spec(stack).mean, indices)
        return StackChunk(stack, chunk, layout.capacity, initial_params)


def create_stacked_batch[M: BindableModel](
    model: M,
    data: Any,
    columns: Mapping[str, Any],
    shared_names: Sequence[str],
    start: Any,
    labels: Any = None,
) -> Batch[M]:
    import pandas as pd

    table, available = model.read(data, columns, read_dict("start", start), True, (), shared_names)
    response_names = model.mean.response_variables
    if table.layout:  # the flat table has none of the columns that were joined
        shared_names = [n for n in shared_names if n not in table.layout.joined_sources]
    count, row_count, names = stacks.find_stacked_columns(table, response_names, shared_names)
    labels = pd.RangeIndex(count) if labels is None else labels
    initial_values = InitialValues.read(start, model.mean, labels)
    spec = stacks.bind_stacked(model, table, names, available, initial_values)
    provenance = Provenance.save(data, columns, table.columns, row_count)
    device_arrays = {} if table.layout else _find_device_arrays(data, columns, names)
    datasets = StackedDatasets(table, names, provenance, device_arrays)
    batch = Batch(model, datasets, available, labels, initial_values, spec)
    if spec.builder.form.rowwise or not stacks.has_non_finite(table.columns):
        batch.stacks = [
            stacks.create_stack(
                table, names, count, row_count, datasets.snapshot.finite_names, device_arrays
            )
        ]
    else:  # a mean that couples rows must not see the incomplete ones
        table = stacks.concatenate_datasets(table, names, count)
        batch.add_groups(table, *_sort_rows(table, np.repeat(np.arange(count), row_count), count))
    return batch


def _find_device_arrays(data: Any, columns: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Return the columns among `names` that are JAX arrays of floats."""
    is_dict = isinstance(data, dict)
    originals = {name: columns.get(name, data.get(name) if is_dict else None) for name in names}
    return {k: x for k, x in originals.items() if isinstance(x, jax.Array) and x.dtype.kind == "f"}


def create_grouped_batch[M: BindableModel](
    model: M, data: Any, columns: Mapping[str, Any], by: str | Sequence[str], start: Any
) -> Batch[M]:
    codes, labels = read_groups(data, columns, by)
    group_names = [by] if isinstance(by, str) else by
    table, available = model.read(data, columns, read_dict("start", start), skip=group_names)
    if table.layout and table.layout.shape:
        raise InputError("by= needs a response with one axis. For images, stack them instead.")
    if len(codes) * table.component_count != table.row_count:
        raise InputError(
            f"Column {by!r} has {len(codes)} rows but the others have "
            f"{table.row_count // table.component_count}. Give all columns the same length."
        )
    codes = np.tile(codes, table.component_count) if table.layout else codes
    order, sizes = _sort_rows(table, codes, len(labels))
    if not len(order):
        raise InputError(f"There are no rows to fit: each lacks its {by!r} or another value.")
    initial_values = InitialValues.read(start, model.mean, labels)
    dropped_rows = np.delete(np.arange(len(codes)), order) if len(order) < len(codes) else order[:0]
    dropped_rows = dropped_rows[dropped_rows < len(codes) // table.component_count]
    unlabelled_count, is_copy = int(np.count_nonzero(codes[dropped_rows] < 0)), False
    source_rows = order
    if isinstance(model.mean, FunctionMean) and not model.mean.learns_levels:
        largest_group = order[sizes[: sizes.argmax()].sum() :][: sizes.max()]
        spec = model.bind(table.take(largest_group, keep_levels=True), available, initial_values)
    else:  # levels come from the complete rows of all groups
        if len(order) < len(codes):
            table, codes, is_copy = table.take(order), codes[order], True
            order = np.arange(len(order))
        spec = model.bind(table, available, initial_values, codes)
    snapshot = ColumnSnapshot(table.columns, table.columns.keys() if is_copy else ())
    datasets = GroupedDatasets(
        table, snapshot, codes, order, dropped_rows, unlabelled_count, sizes, source_rows
    )
    batch = Batch(model, datasets, available, labels, initial_values, spec)
    batch.add_groups(table, order, sizes)
    return batch


def _sort_rows(table: Table, codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the complete rows, stably sorted by group, and the sizes of the `count` groups."""
    is_complete = codes >= 0
    for name, values in table.columns.items():
        if stacks.has_non_finite({name: values}):
            is_complete &= ~np.isnan(values.reshape(len(values), -1)).any(axis=1)
    order = np.flatnonzero(is_complete)
    codes = codes if len(order) == len(codes) else codes[order]
    if np.any(codes[1:] < codes[:-1]):
        # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
        shifts = range(0, max(count - 1, 1).bit_length(), 16)
        order = order[np.lexsort([(codes >> shift).astype(np.uint16) for shift in shifts])]
    return order, np.bincount(codes, minlength=count)
