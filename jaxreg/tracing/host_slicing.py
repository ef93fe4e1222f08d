"""NumPy rules for JAX's primitives that reshape, slice, gather and scatter."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial, reduce
from itertools import accumulate, repeat
from operator import and_
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxreg.arrays import host_functions
from jaxreg.arrays.host_array import HostArray
from jaxreg.arrays.host_functions import broadcast_to, clip, where
from jaxreg.arrays.mode import UnsupportedOnHostError
from jaxreg.tracing.host_primitives import RULES, register_rule


def _create_range(length: int, axis: int, ndim: int) -> np.ndarray:
    return np.arange(length).reshape([length if j == axis else 1 for j in range(ndim)])


@register_rule
def _apply_broadcast_in_dim(
    value: HostArray, *, shape: tuple, broadcast_dimensions: tuple
) -> HostArray:
    order, key = _plan_broadcast(broadcast_dimensions, len(shape))
    ordered = value.transpose(order) if len(order) > 1 else value
    return broadcast_to(HostArray(ordered.data[key], value.depth), shape)


@cache
def _plan_broadcast(dimensions: tuple, ndim: int) -> tuple[tuple, tuple]:
    """Return the order of the operand's axes, and the key that inserts the new axes."""
    key = tuple(slice(None) if axis in dimensions else None for axis in range(ndim))
    return tuple(np.argsort(dimensions).tolist()), key


@register_rule
def _apply_reshape(value: HostArray, *, new_sizes: tuple, dimensions: tuple | None) -> HostArray:
    return (value.transpose(dimensions) if dimensions else value).reshape(new_sizes)


@register_rule
@lru_cache(maxsize=64)
def _apply_iota(*, dtype: Any, shape: tuple, dimension: int) -> HostArray:
    indices = _create_range(shape[dimension], dimension, len(shape)).astype(dtype)
    return HostArray(np.broadcast_to(indices, shape))


@register_rule
def _apply_slice(
    value: HostArray, *, start_indices: tuple, limit_indices: tuple, strides: tuple | None
) -> HostArray:
    key = tuple(map(slice, start_indices, limit_indices, strides or repeat(1)))
    return HostArray(value.data[key], value.depth)


@register_rule
def _apply_pad(value: HostArray, fill_value: HostArray, *, padding_config: tuple) -> HostArray:
    """Each axis has low, high and interior padding. A negative amount crops."""
    shape, target, crop = [], [], []
    for length, (low, high, interior) in zip(value.shape, padding_config, strict=True):
        start = max(low, 0)
        stop = start + length + max(length - 1, 0) * interior
        shape.append(stop + max(high, 0))
        target.append(slice(start, stop, interior + 1))
        crop.append(slice(start - low, stop + high))
    return broadcast_to(fill_value, shape).at[tuple(target)].set(value)[tuple(crop)]


def _index_window(value: HostArray, starts: Sequence[HostArray], sizes: Sequence[int]) -> tuple:
    """Return the key of a window, which is shifted as necessary to lie within `value`."""
    windows = [
        (clip(start.astype(int), 0, length - size), size)
        for start, length, size in zip(starts, value.shape, sizes, strict=True)
    ]
    if not any(start.depth for start, _ in windows):
        return tuple(slice(int(start.data), int(start.data) + size) for start, size in windows)
    ndim = len(windows)
    return tuple(start + _create_range(size, j, ndim) for j, (start, size) in enumerate(windows))


def _index_windows(
    shape: tuple[int, ...], starts: HostArray, dimensions: tuple, sizes: Sequence[int]
) -> tuple[tuple, Any]:
    """Return an index for each axis of `shape`, and whether each window was within bounds.

    `dimensions` are the dimension numbers of XLA's gather or scatter, which have the same order.
    `sizes` has the window's length along each axis.
    """
    if not (shape and all(shape) and starts.shape[-1]):
        raise UnsupportedOnHostError("indexing a scalar or an empty array has no NumPy rule")
    window_axes, collapsed_axes, start_axes, batch_axes, start_batch_axes = dimensions
    ndim = len(window_axes) + starts.ndim - 1
    outer_axes = [axis for axis in range(ndim) if axis not in window_axes]
    expand_key = tuple(None if axis in window_axes else slice(None) for axis in range(ndim))
    remaining_window_axes, indices, valid = iter(window_axes), [], []
    for axis, (length, size) in enumerate(zip(shape, sizes, strict=True)):
        index: Any = np.zeros((1,) * ndim, int)
        if axis in batch_axes:
            outer_axis = outer_axes[start_batch_axes[batch_axes.index(axis)]]
            index = _create_range(length, outer_axis, ndim)
        elif axis not in collapsed_axes:
            index = _create_range(size, next(remaining_window_axes), ndim)
        if axis in start_axes:
            start = starts[..., start_axes.index(axis)].astype(int)[expand_key]
            valid.append((start >= 0) & (start <= length - size))
            index = clip(start, 0, length - size) + index
        indices.append(index)
    return tuple(indices), reduce(and_, valid, np.True_)


@register_rule
def _apply_gather(
    *operands: HostArray, dimension_numbers: tuple, slice_sizes: tuple, mode: Any, fill_value: Any
) -> HostArray:
    value, starts = operands
    key, valid = _index_windows(value.shape, starts, dimension_numbers, slice_sizes)
    if mode == GatherScatterMode.FILL_OR_DROP and not valid.data.all():
        return where(valid, value[key], np.asarray(fill_value, value.dtype))
    return value[key]


def _scatter(combine: Any, *operands: HostArray, dimension_numbers: tuple, mode: Any) -> HostArray:
    value, starts, updates = operands
    window_axes, inserted_axes, _, batch_axes, _ = dimension_numbers
    lengths, unit_axes = (updates.shape[j] for j in window_axes), (*inserted_axes, *batch_axes)
    sizes = [1 if axis in unit_axes else next(lengths) for axis in range(value.ndim)]
    key, valid = _index_windows(value.shape, starts, dimension_numbers, sizes)
    if mode != GatherScatterMode.CLIP:
        key = (where(valid, key[0], len(value)), *key[1:])
    return value.at[key].update(updates, combine)


_SCATTERS = {"": None, "-add": np.add, "-sub": np.subtract, "-max": np.maximum, "-min": np.minimum}
RULES |= {f"scatter{name}": partial(_scatter, ufunc) for name, ufunc in _SCATTERS.items()}
RULES |= {
    "concatenate": lambda *operands, dimension: host_functions.concatenate(operands, dimension),
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_index_window(x, starts, slice_sizes)],
    "dynamic_update_slice": lambda x, y, *starts: x.at[_index_window(x, starts, y.shape)].set(y),
    "empty": lambda *, dtype, shape=(): host_functions.zeros(shape, dtype),
    "rev": lambda x, *, dimensions: HostArray(np.flip(x.data, tuple(dimensions)), x.depth),
    "split": lambda x, *, sizes, axis: host_functions.split(x, list(accumulate(sizes[:-1])), axis),
    "squeeze": lambda x, *, dimensions: HostArray(x.data.squeeze(tuple(dimensions)), x.depth),
    "stack": lambda *operands, axis: host_functions.stack(operands, axis),
    "tile": lambda x, *, reps: HostArray(np.tile(x.data, (*reps, *(1,) * x.depth)), x.depth),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: list(host_functions.moveaxis(x, axis, 0) if axis else x),
}
RULES["empty2"] = RULES["empty"]
