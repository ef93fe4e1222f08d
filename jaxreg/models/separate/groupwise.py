"""Evaluating a function that couples its rows, such as an ODE solver, on each group's own rows.

A trace has a fixed row count, so the groups are gathered into buckets of equal size. If repeating
a group's last row changes none of its means, one padded bucket serves all sizes.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.binding.builder import Columns, FunctionForm
from jaxreg.binding.mean_function import MeanFunction
from jaxreg.binding.means import ResolvedMean
from jaxreg.core.grouping import sum_by_group
from jaxreg.data.table import PooledTable, Table
from jaxreg.models.separate.groups import Groups
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.runtime.programs import run_program

type Retrace = Callable[..., tuple[Any, PyTree]]  # as `FunctionForm.resize` describes it
type Offsets = tuple[tuple[int, ...], Array]  # indices of parameters, and what each row adds


class Bucket(NamedTuple):
    function: MeanFunction  # traced on `row_count` rows
    row_count: int
    group_count: int  # the most that any data set has


class _Inputs(NamedTuple):
    """The constants of a `GroupwiseFunction`."""

    constants: tuple[PyTree, ...]  # of each bucket's function
    rows: tuple[Array, ...]  # for each bucket, the row indices with shape (groups, rows)
    slots: Array  # each row's index among all buckets' means, or -1 if no bucket has its group


@dataclass(frozen=True)
class GroupwiseFunction:
    """It has the attributes of the function of its first bucket, which is the longest."""

    buckets: tuple[Bucket, ...]
    is_padded: bool

    rowwise, accepts_row, reverses_by_row = False, False, False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "buckets")[0].function, name)

    @property
    def column_types(self) -> tuple:
        return (*self.buckets[0].function.column_types, ((), "label"))

    def __call__(
        self, inputs: _Inputs, columns: tuple, params: Any, offsets: Offsets | None = None
    ) -> Array:
        """With `offsets`, each group adds those of its first row to `params`."""

        def evaluate_bucket(bucket: Bucket, constants: PyTree, rows: Array) -> Array:
            def evaluate_group(rows: Array) -> Array:
                values = add_offsets(params, offsets[0], offsets[1][rows[0]]) if offsets else params
                arrays = tuple(xp.asarray(column)[rows] for column in columns)
                return bucket.function(constants, arrays, values)

            return xp.vmap(evaluate_group)(rows).ravel()

        means = map(evaluate_bucket, self.buckets, inputs.constants, inputs.rows)
        return xp.concatenate([*means, xp.full(1, xp.nan)])[inputs.slots]

    def assign_rows(self, codes: Array, group_count: int, xp: ModuleType) -> tuple[tuple, Array]:
        """Return the `rows` and the `slots` of `_Inputs`, given each row's group."""
        sizes = sum_by_group(xp.ones(len(codes)), codes, group_count, xp).astype(int)
        order, starts = xp.argsort(codes, stable=True), xp.cumsum(sizes) - sizes
        positions, slots = xp.argsort(order) - starts[codes], xp.full(len(codes), -1)
        all_rows, first_slot = [], 0
        for _, length, count in self.buckets:
            is_member = (sizes > 0) & (sizes <= length) if self.is_padded else sizes == length
            ranks, members = xp.cumsum(is_member) - 1, xp.argsort(~is_member, stable=True)[:count]
            members = xp.where(is_member[members], members, members[0])
            steps = xp.minimum(xp.arange(length), xp.maximum(sizes[members, None] - 1, 0))
            all_rows.append(order[xp.minimum(starts[members, None] + steps, len(codes) - 1)])
            new_slots = first_slot + ranks[codes] * length + positions
            slots = xp.where((is_member & (ranks < count))[codes], new_slots, slots)
            first_slot += length * count
        return tuple(all_rows), slots


@dataclass(frozen=True)
class GroupwiseForm(FunctionForm):
    """Its constants and its state have an entry for each bucket."""

    function: GroupwiseFunction  # type: ignore[assignment]
    _: KW_ONLY
    plain: FunctionForm  # of one group
    groups: Groups

    has_fixed_row_count = False

    @property
    def group_column(self) -> str:
        return self.groups.column

    def learn_state(
        self, constants: PyTree, columns: Columns, counts: Array | None, xp: Any
    ) -> PyTree:
        return tuple(self.plain.learn_state(values, columns, counts, xp) for values in constants)

    def read_arguments(self, columns: Columns, state: PyTree, xp: Any) -> tuple[PyTree, tuple]:
        arguments = [self.plain.read_arguments(columns, values, xp) for values in state]
        codes = self.groups.find_codes(columns, xp)[0]
        layout = self.function.assign_rows(codes, len(self.groups), xp)
        return _Inputs(tuple(constants for constants, _ in arguments), *layout), arguments[0][1]

    def resize(
        self, state: PyTree, columns: Columns, row_count: int, retrace: Retrace
    ) -> tuple["GroupwiseForm", PyTree]:
        function, buckets, states = self.function, [], []
        sizes = np.bincount(self.groups.find_codes(columns, np)[0])[None]
        for length, count in _count_groups(sizes, function.is_padded):
            form, values = retrace(self.plain, state[0], function.buckets[0].row_count, length)
            buckets.append(Bucket(form.function, length, count))
            states.append(values)
        return replace(self, function=replace(function, buckets=tuple(buckets))), tuple(states)


def add_offsets(params: Any, indices: tuple[int, ...], offsets: Array) -> list[Array]:
    """Return `params` as a list of scalars, with `offsets` added to those at `indices`."""
    values = list(params)
    for j, index in enumerate(indices):
        values[index] = values[index] + offsets[j]
    return values


def bind_by_group(
    bind: Callable[[Table], ResolvedMean], table: Table, groups: Groups
) -> ResolvedMean:
    """Return the mean with all parameters shared. `bind` resolves it for the rows of a table."""
    keys = groups.find_codes(table.columns, np)[0].astype(np.int64)
    if isinstance(table, PooledTable) and table.dataset_indices is not None:
        keys += len(groups) * table.dataset_indices.astype(np.int64)
    is_complete = np.ones(len(keys), bool)
    for values in table.columns.values():
        is_complete &= ~np.isnan(values.reshape(len(keys), -1)).any(axis=1)
    is_complete |= not is_complete.any()  # the caller reports that
    sizes = np.bincount(keys[is_complete], minlength=(keys.max() // len(groups) + 1) * len(groups))

    def bind_size(size: int) -> tuple[ResolvedMean, Table]:
        rows = np.flatnonzero(is_complete & (keys == np.argmax(sizes == size)))
        return bind(group := table.take(rows, keep_levels=True)), group

    lengths = np.unique(sizes[sizes > 0])[::-1].tolist()
    longest = bind_size(lengths[0])[0]
    if longest.form.rowwise and (pooled := bind(table)).form.rowwise:
        return pooled
    means, is_padded = [longest], False
    if lengths[1:]:
        shorter, group = bind_size(lengths[1])
        is_padded = table.component_count == 1 and _ignores_padding(
            longest, lengths[0], shorter, group
        )
        means += [] if is_padded else [shorter, *(bind_size(size)[0] for size in lengths[2:])]
    counts = _count_groups(sizes.reshape(-1, len(groups)), is_padded)
    forms: list[Any] = [mean.form for mean in means]
    buckets = tuple(Bucket(form.function, *pair) for form, pair in zip(forms, counts, strict=True))
    function, variables = GroupwiseFunction(buckets, is_padded), forms[0].variables
    names = (*variables, groups.column), forms[0].response_name
    form = GroupwiseForm(function, *names, plain=forms[0], groups=groups)
    return longest._replace(form=form, constants=tuple(mean.constants for mean in means))


def _count_groups(sizes: np.ndarray, is_padded: bool) -> list[tuple[int, int]]:
    """Return each bucket's row and group counts. `sizes` has the shape (data sets, groups)."""
    if is_padded:
        return [(int(sizes.max()), int((sizes > 0).sum(axis=1).max()))]
    lengths = np.unique(sizes[sizes > 0])[::-1].tolist()
    return [(length, int((sizes == length).sum(axis=1).max())) for length in lengths]


def _ignores_padding(
    longest: ResolvedMean, row_count: int, shorter: ResolvedMean, group: Table
) -> bool:
    """Return True if `group` has the same means when its last row is repeated to `row_count`."""
    assert longest.start is not None
    start = np.nan_to_num(longest.start[0], nan=1)
    # At a start of zero, a term that couples the rows could vanish.
    params = np.where(start == 0, 0.1, start) * np.random.default_rng(0).uniform(0.9, 1, len(start))
    params = params if longest.limits is None else np.clip(params, *longest.limits)

    def evaluate(mean: ResolvedMean, table: Table) -> np.ndarray:
        state = mean.form.learn_state(mean.constants, group.columns, None, np)
        predictor = mean.form.build_predictor(table.columns, state, np)
        return np.asarray(run_program(_evaluate_predictor, predictor, params))[: group.row_count]

    padded = group.take(np.minimum(np.arange(row_count), group.row_count - 1), keep_levels=True)
    expected, actual = evaluate(shorter, group), evaluate(longest, padded)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(actual - expected).max() < 1e-10 * np.ptp(expected) < np.inf)


def _evaluate_predictor(predictor: NonlinearPredictor, params: Array) -> Array:
    return predictor.evaluate(params)
