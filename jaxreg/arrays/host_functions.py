"""NumPy's side of the array functions in `xp`. Several shadow builtins, as in `jax.numpy`."""

import builtins
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from jaxreg.arrays import host_array
from jaxreg.arrays.batch_axes import broadcast_batch_shapes
from jaxreg.arrays.host_array import HostArray, align_data, as_host_array, get_depth, map_elements

_MIN_INSPECTED_SIZE = 2048  # from this size, counting the mask's true elements saves time
_UNARY_NAMES = (
    "abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh exp exp2 expm1 floor "
    "isfinite isinf isnan log log10 log1p log2 logical_not negative positive sign sin sinh "
    "sqrt square tan tanh"
).split()
_BINARY_NAMES = (
    "add arctan2 divide equal floor_divide fmax fmin greater greater_equal hypot less less_equal "
    "logical_and logical_or maximum minimum mod multiply not_equal power subtract"
).split()


def wrap_unary(function: Callable[[Any], Any]) -> Callable[[Any], HostArray]:
    def apply(value: Any) -> HostArray:
        if type(value) is HostArray:
            return HostArray(function(value.data), value.depth)
        return HostArray(function(np.asarray(value)))

    return apply


def wrap_per_dataset(function: Callable[..., Any], array_count: int) -> Callable[..., HostArray]:
    """Loop over the batch, for a function that NumPy cannot apply along an axis."""

    def apply(*arguments: Any, **options: Any) -> HostArray:
        arrays = [as_host_array(item) for item in arguments[:array_count]]
        static, batch_shape = arguments[array_count:], broadcast_batch_shapes(arrays)
        stacks = [
            np.broadcast_to(item.to_batch_first(len(batch_shape)), batch_shape + item.shape)
            for item in arrays
        ]
        results = [
            function(*(item[index] for item in stacks), *static, **options)
            for index in np.ndindex(batch_shape)
        ]
        data = np.stack(results, -1).reshape(np.shape(results[0]) + batch_shape)
        return HostArray(data, len(batch_shape))

    return apply


globals().update({name: wrap_unary(getattr(np, name)) for name in _UNARY_NAMES})
globals().update({name: partial(map_elements, getattr(np, name)) for name in _BINARY_NAMES})
sum, max, min, any, all = HostArray.sum, HostArray.max, HostArray.min, HostArray.any, HostArray.all
rsqrt = wrap_unary(lambda data: 1 / np.sqrt(data))
logistic = wrap_unary(lambda data: 1 / (1 + np.exp(-data)))
erfc, ndtri = wrap_unary(special.erfc), wrap_unary(special.ndtri)
interp = wrap_per_dataset(np.interp, 3)
nanquantile = wrap_per_dataset(np.nanquantile, 2)
stop_gradient = as_host_array


def where(condition: Any, chosen: Any, otherwise: Any) -> HostArray:
    """Among the most frequent and the slowest operations, hence its special cases."""
    depth = get_depth((condition, chosen, otherwise))
    mask = align_data(condition, depth)
    first, second = align_data(chosen, depth), align_data(otherwise, depth)
    if getattr(first, "size", 0) + getattr(second, "size", 0) >= _MIN_INSPECTED_SIZE:
        return HostArray(_select_large(np.asarray(mask, bool), first, second), depth)
    data = np.where(mask, first, second)
    return HostArray(data if data.ndim else data[()], depth)


def _select_large(mask: np.ndarray, chosen: Any, otherwise: Any) -> np.ndarray:
    if np.result_type(chosen, otherwise) != np.float64:
        return np.where(mask, chosen, otherwise)
    chosen, otherwise = np.asarray(chosen, float), np.asarray(otherwise, float)
    true_count = np.count_nonzero(mask)
    if true_count in (0, mask.size):  # most conditions guard a rare case
        shape = np.broadcast(mask, chosen, otherwise).shape
        result = chosen if true_count else otherwise
        return result if result.shape == shape else np.broadcast_to(result, shape)
    if builtins.min(true_count, mask.size - true_count) < mask.size / 16:
        return np.where(mask, chosen, otherwise)
    # `np.where` branches, and is several times slower where the CPU cannot predict the mask.
    chosen, otherwise = chosen.view(np.int64), otherwise.view(np.int64)
    if not otherwise.ndim and not otherwise:
        return (chosen * mask).view(float)
    if not chosen.ndim and not chosen:
        return (otherwise * ~mask).view(float)
    bits = (chosen ^ otherwise) * mask
    bits ^= otherwise
    return bits.view(float)


def round(value: Any, decimals: int = 0) -> HostArray:
    return wrap_unary(partial(np.round, decimals=decimals))(value)


def clip(value: Any, lower: Any, upper: Any) -> HostArray:
    return map_elements(np.minimum, map_elements(np.maximum, value, lower), upper)


def nan_to_num(value: Any, **replacements: Any) -> HostArray:
    array = as_host_array(value)
    if np.isfinite(array.data).all():
        return array
    return HostArray(np.nan_to_num(array.data, **replacements), array.depth)


def divmod(value: Any, divisor: Any) -> tuple[HostArray, HostArray]:
    return as_host_array(value) // divisor, as_host_array(value) % divisor


def bitcast_convert_type(value: HostArray, new_dtype: Any) -> HostArray:
    return HostArray(value.data.view(new_dtype), value.depth)


def asarray(value: Any, dtype: Any = None) -> HostArray:
    nested = isinstance(value, list | tuple) and HostArray in map(type, value)
    result = stack(value) if nested else as_host_array(value)
    return result if dtype is None else result.astype(dtype)


array = asarray


def zeros(shape: Any, dtype: Any = float) -> HostArray:
    return HostArray(np.zeros(shape, dtype))


def ones(shape: Any, dtype: Any = float) -> HostArray:
    return HostArray(np.ones(shape, dtype))


def full(shape: Any, value: Any, dtype: Any = None) -> HostArray:
    if type(value) is HostArray:
        return broadcast_to(asarray(value, dtype), shape)
    return HostArray(np.full(shape, value, dtype))


def zeros_like(value: Any, dtype: Any = None) -> HostArray:
    return full_like(value, 0, dtype)


def ones_like(value: Any) -> HostArray:
    return full_like(value, 1)


def full_like(value: Any, fill_value: Any, dtype: Any = None) -> HostArray:
    template = as_host_array(value)
    return full(template.shape, fill_value, dtype or template.dtype)


def eye(size: int, dtype: Any = float) -> HostArray:
    return HostArray(np.eye(size, dtype=dtype))


def arange(*bounds: int, dtype: Any = None) -> HostArray:
    return HostArray(np.arange(*bounds, dtype=dtype))


def _forward_to_method(name: str) -> Callable[..., HostArray]:
    def call_method(value: Any, *arguments: Any, **options: Any) -> HostArray:
        return getattr(as_host_array(value), name)(*arguments, **options)

    return call_method


argmax, diagonal, mean, ravel, reshape = map(
    _forward_to_method, ("argmax", "diagonal", "mean", "ravel", "reshape")
)


def broadcast_to(value: Any, shape: Any) -> HostArray:
    source = as_host_array(value)
    shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if source.shape == shape:
        return source
    return HostArray(np.broadcast_to(source.data, shape + source.batch_shape), source.depth)


def broadcast_arrays(*values: Any) -> list[HostArray]:
    shape = np.broadcast_shapes(*(as_host_array(value).shape for value in values))
    return [broadcast_to(value, shape) for value in values]


def moveaxis(value: HostArray, source: int, destination: int) -> HostArray:
    order = list(range(value.ndim))
    order.insert(destination % value.ndim, order.pop(source))
    return value.transpose(order)


def stack(values: Sequence[Any], axis: int = 0) -> HostArray:
    arrays = [as_host_array(value) for value in values]
    shape, batch_shape = arrays[0].shape, broadcast_batch_shapes(arrays)
    dtype = np.result_type(*{part.data.dtype for part in arrays})
    result = HostArray(np.empty((len(arrays), *shape, *batch_shape), dtype), len(batch_shape))
    for index, part in enumerate(arrays):
        result.data[index] = align_data(part, result.depth)
    return moveaxis(result, 0, axis) if axis else result


def concatenate(values: Sequence[Any], axis: int = 0) -> HostArray:
    arrays = [as_host_array(value) for value in values]
    if len(arrays) == 1:
        return arrays[0]
    axis, batch_shape = axis % arrays[0].ndim, broadcast_batch_shapes(arrays)
    parts = [
        part.data
        if part.batch_shape == batch_shape
        else np.broadcast_to(part.expand_data(len(batch_shape)), part.shape + batch_shape)
        for part in arrays
    ]
    return HostArray(np.concatenate(parts, axis), len(batch_shape))


def append(first: Any, second: Any) -> HostArray:
    return concatenate([ravel(first), ravel(second)])


def hstack(values: Sequence[Any]) -> HostArray:
    arrays = [part if part.ndim else part[None] for part in map(as_host_array, values)]
    return concatenate(arrays, int(arrays[0].ndim > 1))


def column_stack(values: Sequence[Any]) -> HostArray:
    """The result is column-major, so that operations on columns have long inner loops."""
    arrays = map(as_host_array, values)
    return concatenate([part[None] if part.ndim == 1 else part.T for part in arrays]).T


def block(rows: Sequence[Sequence[Any]]) -> HostArray:
    return concatenate([concatenate(row, 1) for row in rows])


def split(value: Any, indices: Any, axis: int = 0) -> list[HostArray]:
    source, axis = host_array.resolve_axis(value, axis)
    return [HostArray(part, source.depth) for part in np.split(source.data, indices, axis)]


def array_split(value: HostArray, count: int, axis: int) -> list[HostArray]:
    return [HostArray(part, value.depth) for part in np.array_split(value.data, count, axis)]


def pad(value: Any, widths: Any, mode: Any = "constant") -> HostArray:
    source = as_host_array(value)
    widths = np.broadcast_to(widths, (source.ndim, 2)).tolist()
    if not np.any(widths):
        return source
    return HostArray(np.pad(source.data, widths + [[0, 0]] * source.depth, mode), source.depth)


def _apply_along_axis(function: Callable[..., Any]) -> Callable[..., HostArray]:
    def apply(value: Any, *arguments: Any, axis: int | None = None) -> HostArray:
        source, axis = host_array.resolve_axis(value, axis)
        return HostArray(function(source.data, *arguments, axis=axis), source.depth)

    return apply


repeat, roll = _apply_along_axis(np.repeat), _apply_along_axis(np.roll)


def cumsum(value: Any, axis: int | None = None, dtype: Any = None) -> HostArray:
    source, axis = host_array.resolve_axis(value, axis)
    return HostArray(np.cumsum(source.data, axis, dtype), source.depth)


def cummax(value: HostArray) -> HostArray:
    return HostArray(np.maximum.accumulate(value.data), value.depth)


def diff(value: Any, axis: int = -1) -> HostArray:
    return _apply_along_axis(np.diff)(value, axis=axis)


def diag(value: Any, offset: int = 0) -> HostArray:
    """Return the matrix with the vector `value` on its diagonal number `offset`, from 0 up."""
    source = as_host_array(value)
    indices = np.arange(len(source))
    matrix = zeros((len(source) + offset,) * 2, source.dtype)
    return matrix.at[indices, indices + offset].set(source)


def triu(value: HostArray) -> HostArray:
    return where(np.triu(np.ones(value.shape[-2:], bool)), value, 0)


def trace(value: HostArray, axis1: int, axis2: int) -> HostArray:
    return value.diagonal(0, axis1, axis2).sum(-1)


def sort(value: Any, axis: int = -1, descending: bool = False) -> HostArray:
    source, axis = host_array.resolve_axis(value, axis)
    data = np.sort(source.data, axis)
    return HostArray(np.flip(data, axis) if descending else data, source.depth)


def argsort(value: Any, axis: int = -1, stable: bool = True) -> HostArray:
    source, axis = host_array.resolve_axis(value, axis)
    return HostArray(np.argsort(source.data, axis, stable=stable), source.depth)


def _broadcast_data(values: Sequence[Any]) -> tuple[Sequence[np.ndarray], int]:
    depth = get_depth(values)
    return np.broadcast_arrays(*(as_host_array(item).expand_data(depth) for item in values)), depth


def lexsort(keys: Sequence[Any]) -> HostArray:
    data, depth = _broadcast_data(list(keys))
    return HostArray(np.lexsort(data, 0), depth)


def sort_by_keys(operands: Sequence[Any], key_count: int, axis: int = 0) -> tuple[HostArray, ...]:
    data, depth = _broadcast_data(operands)
    order = np.lexsort(data[:key_count][::-1], axis)
    return tuple(HostArray(np.take_along_axis(operand, order, axis), depth) for operand in data)


def top_k(value: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """For a vector of floats. Of equal elements the first comes first."""
    indices = argsort(-value)[:count]
    return value[indices], indices


def searchsorted(table: Any, values: Any, side: Any = "left", method: str = "") -> HostArray:
    table = as_host_array(table)
    if table.depth:
        return wrap_per_dataset(np.searchsorted, 2)(table, values, side)
    return wrap_unary(partial(table.data.searchsorted, side=side))(values)


def unique(value: Any, size: int, fill_value: float) -> HostArray:
    ordered = sort(value)
    repeated = append(False, ordered[1:] == ordered[:-1])
    return sort(where(repeated, fill_value, ordered))[:size]


def segment_sum(values: Any, codes: Any, count: int) -> HostArray:
    values, codes = as_host_array(values), as_host_array(codes)
    totals = zeros((count, *values.shape[1:]), values.dtype)
    labels = codes.data
    if codes.depth or not len(labels) or labels[0] < 0 or (labels[1:] < labels[:-1]).any():
        return totals.at[where(codes < 0, count, codes)].add(values)
    starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    sums = HostArray(np.add.reduceat(values.data, starts), values.depth)
    return totals.at[labels[starts]].set(sums)


def _index_window(value: HostArray, start: Any, size: int, axis: int) -> tuple:
    start, limit = as_host_array(start), value.shape[axis] - size
    if start.depth:
        index: Any = clip(start, 0, limit) + np.arange(size)
    else:
        first = builtins.min(builtins.max(int(start.data), 0), limit)
        index = slice(first, first + size)
    return (slice(None),) * axis + (index,)


def dynamic_slice_in_dim(value: Any, start: Any, size: int, axis: int = 0) -> HostArray:
    source = as_host_array(value)
    return source[_index_window(source, start, size, axis)]


def dynamic_update_slice_in_dim(
    value: HostArray, update: HostArray, start_index: Any, axis: int
) -> HostArray:
    return value.at[_index_window(value, start_index, update.shape[axis], axis)].set(update)
