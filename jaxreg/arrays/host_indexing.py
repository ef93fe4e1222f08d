"""Indexing with batch axes, by JAX's rules: an index out of bounds is clamped when it reads, and
dropped when it writes. Each function returns data and their number of batch axes."""

import math
from typing import Any

import numpy as np

from jaxreg.arrays.batch_axes import BatchedData, broadcast_batch_shapes

_ALL = slice(None)


def gather(array: BatchedData, key: Any) -> tuple[Any, int]:
    key = key if type(key) is tuple else (key,)
    if (plain_key := _to_plain_key(key, array.depth)) is not None:
        try:
            return array.data[plain_key], array.depth
        except IndexError:
            pass
    return _gather_flat(array, key, None)


def scatter(
    array: BatchedData, key: Any, updates: BatchedData, combine: np.ufunc | None
) -> tuple[np.ndarray, int]:
    """Return a copy with `updates` assigned at `key`, or merged there by the ufunc `combine`."""
    key = key if type(key) is tuple else (key,)
    batch_shape = broadcast_batch_shapes(
        [array, updates, *(item for item in key if isinstance(item, BatchedData))]
    )
    depth, size, batch_size = len(batch_shape), math.prod(array.shape), math.prod(batch_shape)
    # One more element for each data set receives the updates that are out of bounds.
    flat = np.empty((size + 1) * batch_size, array.data.dtype)
    result = flat[: size * batch_size].reshape(array.shape + batch_shape)
    result[...], flat[size * batch_size :] = array.expand_data(depth), 0
    values = updates.expand_data(depth)
    if combine is None and (plain_key := _to_plain_key(key, depth)) is not None:
        try:
            result[plain_key] = values
            return result, depth
        except IndexError:
            pass
    flat_indices = BatchedData(np.arange(size).reshape(array.shape))
    indices = BatchedData(*_gather_flat(flat_indices, key, size))
    targets = indices.expand_data(depth) * batch_size + np.arange(batch_size).reshape(batch_shape)
    targets, values = np.ravel(targets), np.broadcast_to(values, np.shape(targets)).ravel()
    if combine is None:
        flat[targets] = values
    else:
        # With an unpickled dtype, as in a trace from the disk cache, `at` is 30 times slower.
        dtype = np.dtype(flat.dtype.type)
        combine.at(flat.view(dtype), targets, values.astype(dtype, copy=False).view(dtype))
    return result, depth


def _to_plain_key(key: tuple, depth: int) -> tuple | None:
    """Return NumPy's key for data with `depth` batch axes, or None if an index is batched."""
    items = []
    for item in key:
        if isinstance(item, BatchedData):
            if item.depth:
                return None
            item = item.data
        items.append(item)
    return (*items, *(_ALL,) * depth)


def _split_key(key: tuple, ndim: int) -> tuple[tuple, dict[int, BatchedData]]:
    """Return the slices and new axes, and the index arrays by their axis after those."""
    missing_count = ndim - sum(item is not None and item is not ... for item in key)
    basic_key: list[Any] = []
    indices = {}
    for item in key:
        if item is ...:
            basic_key += [_ALL] * missing_count
        elif item is None or isinstance(item, slice):
            basic_key.append(item)
        else:
            index = item if isinstance(item, BatchedData) else BatchedData(np.asarray(item))
            is_mask = index.data.dtype == bool
            indices[len(basic_key)] = BatchedData(np.flatnonzero(index.data)) if is_mask else index
            basic_key.append(_ALL)
    return tuple(basic_key), indices


def _gather_flat(array: BatchedData, key: tuple, fill_value: int | None) -> tuple[Any, int]:
    """Merge the indexed axes and the batch axes into one, so that a single `take` suffices."""
    basic_key, indices = _split_key(key, array.ndim)
    data = np.asarray(array.data)[basic_key]
    if not indices:
        return data, array.depth
    depth, ndim = max(x.depth for x in (array, *indices.values())), data.ndim - array.depth
    flat_index: Any = None
    invalid: Any = False
    for axis, index_array in indices.items():
        length = data.shape[axis]
        index = np.asarray(index_array.expand_data(depth), np.intp)
        if index.size and not 0 <= index.min() <= index.max() < length:
            index = np.where(index < 0, index + length, index)
            invalid = invalid | (index < 0) | (index >= length)
            index = np.clip(index, 0, length - 1)
        flat_index = index if flat_index is None else flat_index * length + index
    if array.depth:
        batch_size = math.prod(array.batch_shape)
        flat_index = flat_index * batch_size + np.arange(batch_size).reshape(array.batch_shape)
    other_axes = [axis for axis in range(ndim) if axis not in indices]
    data = data.transpose([*indices, *range(ndim, data.ndim), *other_axes])
    merged_count = data.ndim - len(other_axes)
    data = data.reshape(math.prod(data.shape[:merged_count]), *data.shape[merged_count:])
    result = np.asarray(data.take(flat_index, 0))
    if fill_value is not None and invalid is not False:
        result[np.broadcast_to(invalid, np.shape(flat_index))] = fill_value
    # NumPy's rule: the indices' axes replace adjacent indexed axes, and otherwise come first.
    index_ndim, first_axis = np.ndim(flat_index) - depth, min(indices)
    start = first_axis if max(indices) - first_axis < len(indices) else 0
    trailing = range(index_ndim + depth, result.ndim)
    batch_axes = range(index_ndim, index_ndim + depth)
    order = (*trailing[:start], *range(index_ndim), *trailing[start:], *batch_axes)
    return result.transpose(order), depth
