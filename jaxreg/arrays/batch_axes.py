"""The memory layout of the NumPy tier: visible axes first, then hidden batch axes.

The outermost batch axis is the last. So NumPy's broadcasting and axis numbers need no translation,
and its inner loops run along the batch however short the visible axes are.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

_MIN_BLAS_SIZE = 48  # elements of each product, from which BLAS outweighs the cost of transposing


class BatchedData:
    """The last `depth` axes of `data` are batch axes. One of length 1 is broadcast."""

    __slots__ = ("data", "depth")

    def __init__(self, data: Any, depth: int = 0) -> None:
        self.data, self.depth = data, depth

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape[: -self.depth] if self.depth else self.data.shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.data.shape[-self.depth :] if self.depth else ()

    @property
    def ndim(self) -> int:
        return self.data.ndim - self.depth

    def expand_data(self, depth: int) -> Any:
        """Return the data with exactly `depth` batch axes."""
        if depth == self.depth:
            return self.data
        return self.data.reshape(self.shape + (1,) * (depth - self.depth) + self.batch_shape)

    def to_batch_first(self, depth: int) -> np.ndarray:
        """Return a view in the layout of `numpy.linalg`, with `depth` leading batch axes."""
        return rotate_axes(self.expand_data(depth), self.ndim)


def rotate_axes(data: np.ndarray, count: int) -> np.ndarray:
    """Move the first `count` axes to the end."""
    return data.transpose((*range(count, data.ndim), *range(count)))


def broadcast_batch_shapes(arrays: Iterable[BatchedData]) -> tuple[int, ...]:
    shapes = {array.batch_shape for array in arrays if array.depth}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def multiply_matrices(left: BatchedData, right: BatchedData) -> tuple[Any, int]:
    """Return the data of `left @ right` and their number of batch axes."""
    depth = max(left.depth, right.depth)
    if not depth:
        return np.matmul(left.data, right.data), 0
    if left.ndim <= 2 and right.ndim <= 2:
        # A factor without batch axes multiplies all data sets in one BLAS call.
        if not left.depth:
            columns = right.data.reshape(len(right.data), math.prod(right.data.shape[1:]))
            return (left.data @ columns).reshape(left.shape[:-1] + right.data.shape[1:]), depth
        if not right.depth:
            columns = left.data.reshape(*left.shape, math.prod(left.batch_shape))
            shape = left.shape[:-1] + right.shape[1:] + left.batch_shape
            return (right.data.T @ columns).reshape(shape), depth
    if min(left.ndim, right.ndim) > 1 and left.shape[-2] * right.shape[-1] >= _MIN_BLAS_SIZE:
        ndim = max(left.ndim, right.ndim)
        factors = (
            BatchedData(side.data[(None,) * (ndim - side.ndim)], side.depth).to_batch_first(depth)
            for side in (left, right)
        )
        return rotate_axes(np.matmul(*map(np.ascontiguousarray, factors)), depth), depth
    left_stack, right_stack = ("abcdef"[8 - max(side.ndim, 2) :] for side in (left, right))
    row, column = "m" * (left.ndim > 1), "n" * (right.ndim > 1)
    stack = max(left_stack, right_stack, key=len)
    subscripts = f"{left_stack}{row}k...,{right_stack}k{column}...->{stack}{row}{column}..."
    return np.einsum(subscripts, left.data, right.data), depth
