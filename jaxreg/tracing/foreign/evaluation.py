"""Calling a Python function on the host, for a batch of argument sets.

Each operand has two leading axes, for the sets and for the rows; one of length 1 is shared. Unless
the function is rowwise, its columns are ordinary operands and the second axis has length 1.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from jaxreg.arrays.batch_axes import rotate_axes
from jaxreg.arrays.host_array import as_host_array
from jaxreg.tracing.foreign.broadcasting import MIN_BATCH_SIZE, call_broadcast
from jaxreg.tracing.foreign.leaks import SavedState
from jaxreg.tracing.foreign.packing import ArgumentLayout, ResultLayout, list_results
from jaxreg.tracing.foreign.proxy import unwrap

type Operands = Sequence[np.ndarray]
# The function takes all rows at once, any selection of rows, or the scalars of one row.
type RowMode = Literal["coupled", "vector", "scalar"]
# The rows of few sets may be new rows to predict, or those of all data sets at a common start.
# Many sets are trial points, which any failed row rejects.
_MAX_BISECTED_COUNT = 2
_CHECKED_SET_COUNT = 3


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Call it with operands for an array of shape (sets, rows, `results.size`).

    Where the function raises an exception, the values are NaN.
    """

    function: Callable[..., Any]
    arguments: ArgumentLayout
    results: ResultLayout
    mode: RowMode
    row_axes: tuple[int | None, ...]  # where the function expects the rows of each operand

    @cached_property
    def _flat_function(self) -> Callable[..., Any]:
        return self.arguments.bind(self.function)

    def __call__(self, operands: Operands) -> np.ndarray:
        shape = count, row_count = get_batch_shape(operands)
        if self.mode == "scalar":
            flat = (count * row_count, 1)
            operands = [
                np.broadcast_to(x, shape + x.shape[2:]).reshape(flat + x.shape[2:])
                if x.shape[:2] != (1, 1)
                else x
                for x in operands
            ]
        return self._evaluate_sets(operands).reshape(count, row_count, -1)

    def _evaluate_sets(self, operands: Operands) -> np.ndarray:
        shape = get_batch_shape(operands)
        if shape[0] < MIN_BATCH_SIZE:
            return self._call_separately(operands)
        values, is_pending = self._call_broadcast(operands)
        if is_pending.all() and (elementwise := self._call_elementwise(operands)) is not None:
            return elementwise
        if len(indices := np.flatnonzero(is_pending)):
            is_groupable = self.mode == "vector" and shape[1] == 1
            call = self._call_by_group if is_groupable else self._call_separately
            values[indices] = call(select_sets(operands, indices))
        return values

    def _orient_operands(self, operands: Operands) -> list[np.ndarray]:
        """Return each operand as the function takes it, behind the axis of the sets."""
        return [
            x[:, 0] if axis is None or self.mode == "scalar" else np.moveaxis(x, 1, 1 + axis)
            for x, axis in zip(self._broadcast_rows(operands), self.row_axes, strict=True)
        ]

    def _broadcast_rows(self, operands: Operands) -> list[np.ndarray]:
        row_count = get_batch_shape(operands)[1]
        return [
            x if axis is None or x.shape[1] == row_count else x.repeat(row_count, 1)
            for x, axis in zip(operands, self.row_axes, strict=True)
        ]

    def _call_broadcast(self, operands: Operands) -> tuple[np.ndarray, np.ndarray]:
        """Return the values that shared calls give, and a mask of the sets that they omit."""
        shape = get_batch_shape(operands)
        targets, is_pending = self.results.allocate(shape), np.ones(shape[0], bool)
        oriented, checked = self._orient_operands(operands), []
        saved_state = SavedState(self.function)
        for indices, result in call_broadcast(self._flat_function, oriented, shape[0]):
            try:
                for target, part in zip(targets, list_results(result), strict=True):
                    array = as_host_array(unwrap(part))
                    data = array.expand_data(1).astype(
                        target.dtype, casting="same_kind", copy=False
                    )
                    data = data[(None,) * (target.ndim - data.ndim)]
                    target[indices] = rotate_axes(data, data.ndim - 1)
            except (TypeError, ValueError):
                continue
            is_pending[indices] = False
            checked.append(indices[-1])
        values = self.results.pack(targets, shape)
        if saved_state.discard_leaks():
            is_pending[:] = True
        elif checked:
            expected = self._call_separately(select_sets(operands, np.array(checked)))
            is_pending |= not are_close(values[checked], expected, 1e-12)
        return values, is_pending

    def _call_elementwise(self, operands: Operands) -> np.ndarray | None:
        """Make one call with a value of each parameter for each row, as `scipy.stats` accepts.

        Return None unless it reproduces separate calls for some sets with finite values.
        """
        shape = count, row_count = get_batch_shape(operands)
        is_scalar = self.results.is_array and self.results.size == 1
        if self.mode != "vector" or not is_scalar or any(x.ndim > 2 for x in operands):
            return None
        columns = [np.broadcast_to(x, shape).flatten() for x in operands]
        try:
            # A loop over the rows would return a square array, so the first call is small.
            if np.shape(self._flat_function(*(x[:3].copy() for x in columns))) != (3,):
                return None
            result = np.asarray(self._flat_function(*columns))
            values = result.astype(float, casting="same_kind").reshape(count, row_count, 1)
        except Exception:
            return None
        if not len(finite := np.flatnonzero(np.isfinite(values).all(axis=(1, 2)))):
            return None
        checked = finite[np.linspace(0, len(finite) - 1, _CHECKED_SET_COUNT, dtype=int)]
        expected = self._try_sets(select_sets(operands, checked))[0]
        pairs = zip(values[checked], expected, strict=False)
        return values if all(are_close(*pair, 1e-12) for pair in pairs) else None

    def _call_separately(self, operands: Operands) -> np.ndarray:
        values, failed_indices = self._try_sets(operands)
        if self.mode == "vector" and values.shape[1] > 1 and len(values) <= _MAX_BISECTED_COUNT:
            for index in failed_indices:
                values[index] = self._bisect_rows(select_sets(operands, np.array([index])))
        return values

    def _try_sets(self, operands: Operands) -> tuple[np.ndarray, list[int]]:
        """Call the function once for each set. Also return the indices at which it raised."""
        shape = get_batch_shape(operands)
        targets, failed_indices = self.results.allocate(shape), []
        # Each call gets its own copies, since the function may edit them.
        copies = [
            x.copy() if len(x) == shape[0] else x.repeat(shape[0], 0)
            for x in self._orient_operands(operands)
        ]
        function, copy_to = self._flat_function, np.copyto
        outputs: Any = targets[0]
        if not self.results.is_array:
            outputs, copy_to = zip(*targets, strict=True), _copy_parts  # type: ignore[assignment]
        for index, output, arguments in zip(itertools.count(), outputs, zip(*copies, strict=True)):
            try:
                copy_to(output, function(*arguments))
            except Exception:
                failed_indices.append(index)
        return self.results.pack(targets, shape), failed_indices

    def _bisect_rows(self, operands: Operands) -> np.ndarray:
        """After one set has failed, evaluate those of its rows that do not cause the failure."""
        row_count = get_batch_shape(operands)[1]
        rows = np.unique([0, row_count // 2, row_count - 1])
        if all(self._try_sets(select_rows(operands, rows[[j]]))[1] for j in range(len(rows))):
            return np.full((1, row_count, self.results.size), np.nan)  # the parameters cause it
        halves = np.array_split(np.arange(row_count), 2)
        return np.hstack([self._call_separately(select_rows(operands, half)) for half in halves])

    def _call_by_group(self, operands: Operands) -> np.ndarray:
        """If each row has its own parameters, make one call for the rows that have equal ones."""
        count = get_batch_shape(operands)[0]
        is_row = [axis is not None for axis in self.row_axes]
        pairs = list(zip(operands, is_row, strict=True))
        keys = [x.reshape(count, -1) for x, flag in pairs if not flag and len(x) == count]
        table = np.hstack([np.zeros((count, 1)), *keys])
        order = np.lexsort(table.T)
        starts = 1 + np.flatnonzero((table[order[1:]] != table[order[:-1]]).any(axis=1))
        if len(starts) > count // 4:
            return self._call_separately(operands)
        values = np.empty((count, 1, self.results.size))
        for indices in np.split(order, starts):
            group = [
                x if len(x) == 1 else x[indices].swapaxes(0, 1) if flag else x[indices[:1]]
                for x, flag in pairs
            ]
            values[indices] = self._call_separately(group).swapaxes(0, 1)
        return values


def _copy_parts(targets: Sequence[np.ndarray], result: Any) -> None:
    for target, part in zip(targets, list_results(result), strict=True):
        np.copyto(target, part)


def get_batch_shape(operands: Operands) -> tuple[int, int]:
    """Return the numbers of sets and of rows."""
    return max(len(x) for x in operands), max(x.shape[1] for x in operands)


def select_sets(operands: Operands, indices: np.ndarray) -> list[np.ndarray]:
    return [x if len(x) == 1 else x[indices] for x in operands]


def select_rows(operands: Operands, indices: np.ndarray) -> list[np.ndarray]:
    return [x if x.shape[1] == 1 else x[:, indices] for x in operands]


def are_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Compare to within `tolerance` times the largest finite value. NaN equals NaN."""
    if actual.shape != expected.shape:
        return False
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    is_equal = (np.abs(actual - expected) <= tolerance * scale) | (actual == expected)
    return bool(np.all(is_equal | (np.isnan(actual) & np.isnan(expected))))
