"""A Python function that a trace calls on the host, with its numerical derivatives."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from jaxreg.arrays.mode import MODE, override_mode
from jaxreg.errors import InputError
from jaxreg.tracing.foreign import differences
from jaxreg.tracing.foreign.boundary import use_adapter
from jaxreg.tracing.foreign.evaluation import (
    Evaluator,
    Operands,
    are_close,
    get_batch_shape,
    select_sets,
)

REPEAT_TOLERANCE = 1e-7  # a function may start an iteration from its previous result
_TOLERANCE, _NESTED_TOLERANCE = 5e-8, 2e-9  # of a derivative, and of one that is differentiated
_CALL_LOCK = threading.RLock()  # the function need not be thread-safe


class ChangedFunctionError(InputError):
    """A function no longer returns what it did when it was traced."""


@contextmanager
def prepare_real_calls() -> Iterator[None]:
    """Let the user's function run as it would outside jaxreg, without floating-point warnings."""
    mode = override_mode(on_host=False, targets_numpy=False, depth=0)
    with _CALL_LOCK, mode, use_adapter(None), np.errstate(all="ignore"):
        yield


@dataclass(frozen=True, eq=False, repr=False)
class HostFunction:
    """An `Evaluator`, and what probing it has shown. Tuples have an entry for each operand."""

    evaluator: Evaluator
    shapes: tuple[tuple[int, ...], ...]  # without the row axis
    bounds: tuple[np.ndarray, ...]  # each of shape (size, 2)
    linear_masks: tuple[np.ndarray, ...]  # the elements in which it is jointly linear
    noise: float  # the error of its values, relative to the largest
    is_periodic: bool
    reference: tuple[Evaluator, Operands, np.ndarray]  # one call, and its values

    def __repr__(self) -> str:
        """It enters digests, which are the same in every process."""
        return f"HostFunction({self.evaluator.mode}, {self.shapes})"

    def get_size(self, indices: Sequence[int]) -> int:
        """Return the length of the derivative with respect to the operands at `indices`."""
        sizes = [math.prod(self.shapes[index]) for index in indices]
        return self.evaluator.results.size * math.prod(sizes)

    def resize(self, shapes: tuple[tuple[int, ...], ...]) -> Self:
        """Return the function for operands of these `shapes`, which may have other rows."""
        if shapes == self.shapes:
            return self
        pairs = (zip(*pair, strict=True) for pair in zip(self.shapes, shapes, strict=True))
        lengths = {old: new for pair in pairs for old, new in pair if old != new}
        if self.evaluator.mode != "coupled" or [*map(type, lengths.values())] != [int]:
            raise TypeError(f"The function was probed with arguments of the shapes {self.shapes}.")
        results = self.evaluator.results
        resized = tuple(tuple(lengths.get(n, n) for n in shape) for shape in results.shapes)
        return replace(
            self,
            evaluator=replace(self.evaluator, results=replace(results, shapes=resized)),
            shapes=shapes,
            bounds=tuple(
                np.resize(ends, (math.prod(shape), 2))
                for ends, shape in zip(self.bounds, shapes, strict=True)
            ),
            linear_masks=tuple(map(np.resize, self.linear_masks, shapes)),
        )

    def is_unchanged(self) -> bool:
        """Return False if an object that the function reads has been edited."""
        evaluator, operands, expected = self.reference
        with prepare_real_calls():
            return are_close(evaluator(operands), expected, REPEAT_TOLERANCE)

    def check_unchanged(self) -> None:
        if not self.is_unchanged():
            name = getattr(self.evaluator.function, "__name__", "")
            raise ChangedFunctionError(
                f"The function {name!r} no longer returns what it did when it was fitted: an "
                "array or another object that it reads has changed. Restore that, or fit again."
            )

    def evaluate(self, arrays: Operands, indices: tuple[int, ...], depth: int) -> np.ndarray:
        """Return the values, or their derivative with respect to the operands at `indices`.

        The `arrays` have `depth` leading batch axes, as has the result. For a derivative they end
        with the result for `indices[:-1]`.
        """
        shape = np.broadcast_shapes(*(array.shape[:depth] for array in arrays))
        if 0 in shape:
            return np.empty((*shape, self.get_size(indices)))
        # The axes along which no parameter varies are merged into the rows of one call.
        pairs = zip(arrays, self.evaluator.row_axes, strict=False)
        params = [array for array, row_axis in pairs if row_axis is None]
        has_rows = len(params) < len(self.shapes)
        rows = [j for j in range(depth) if has_rows and all(x.shape[j] == 1 for x in params)]
        groups = [j for j in range(depth) if j not in rows], rows
        operands = [_merge_axes(array, shape, groups) for array in arrays]
        with prepare_real_calls():
            if indices:
                values = self._differentiate(operands[:-1], operands[-1], indices, _TOLERANCE)
            else:
                values = self.evaluator(operands)
        order = [*groups[0], *rows]
        values = values.reshape(*(shape[j] for j in order), -1)
        return values.transpose(*np.argsort(order), depth)

    def _evaluate_nested(self, operands: Operands, indices: tuple[int, ...]) -> np.ndarray:
        if not indices:
            MODE.poll()
            return self.evaluator(operands)
        values = self._evaluate_nested(operands, indices[:-1])
        return self._differentiate(operands, values, indices, _NESTED_TOLERANCE)

    def _differentiate(
        self, operands: Operands, values: np.ndarray, indices: tuple[int, ...], tolerance: float
    ) -> np.ndarray:
        """Differentiate `values`, the result for `indices[:-1]`, in each element of an operand."""
        index, (count, row_count) = indices[-1], get_batch_shape([*operands, values])
        is_row = self.evaluator.row_axes[index] is not None
        shape = (count, row_count if is_row else 1)
        elements = np.broadcast_to(operands[index], shape + self.shapes[index]).reshape(*shape, -1)
        values = np.broadcast_to(values, (count, row_count, values.shape[2]))

        def evaluate_at(element: int, sets: np.ndarray, points: np.ndarray) -> np.ndarray:
            moved, selected = elements[sets], select_sets(operands, sets)
            moved[:, :, element] = points[:, :, 0]
            selected[index] = moved.reshape(moved.shape[:2] + self.shapes[index])
            return self._evaluate_nested(selected, indices[:-1])

        noise, columns = self.noise, []
        for _ in indices[1:]:
            noise = 10 * noise ** (2 / 3)
        for element, (lower, upper) in enumerate(self.bounds[index]):
            evaluate, points = partial(evaluate_at, element), elements[:, :, element, None]
            section = differences.Section(evaluate, points, values, noise, lower, upper)
            if len(indices) == 1 and self.linear_masks[index].flat[element]:
                columns.append(differences.differentiate_linear(section))
            elif tolerance < _TOLERANCE or is_row:
                columns.append(differences.differentiate(section, tolerance))
            else:
                columns.append(differences.differentiate_batch(section, tolerance))
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=2)


def _merge_axes(
    array: np.ndarray, batch_shape: tuple[int, ...], groups: tuple[list[int], list[int]]
) -> np.ndarray:
    """Merge each group of batch axes into one, whose length is 1 if `array` is shared along it."""
    depth = len(batch_shape)
    target, lengths = list(array.shape), []
    for axes in groups:
        if any(array.shape[j] > 1 for j in axes):
            for j in axes:
                target[j] = batch_shape[j]
        lengths.append(math.prod(target[j] for j in axes))
    expanded = array if tuple(target) == array.shape else np.broadcast_to(array, target)
    ordered = expanded.transpose(*groups[0], *groups[1], *range(depth, array.ndim))
    return ordered.reshape(*lengths, *array.shape[depth:])
