"""The immutable array of the NumPy tier. Code for one data set runs on a batch, as under vmap."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxreg.arrays import host_indexing
from jaxreg.arrays.batch_axes import BatchedData, multiply_matrices

_ALL = slice(None)
_allocate = object.__new__


def _create_operator(function: Any, reflected: bool = False) -> Callable[..., "HostArray"]:
    """On NumPy's scalars, Python's operators are many times faster than ufuncs."""

    def apply_operator(self: "HostArray", other: Any) -> "HostArray":
        depth, left, kind = self.depth, self.data, type(other)
        if kind is not HostArray:
            right = align_data(other, depth) if kind is np.ndarray else other
        elif other.depth == depth:
            right = other.data
        elif other.depth < depth:
            right = align_data(other, depth)
        else:
            depth = other.depth
            left, right = align_data(self, depth), other.data
        result = _allocate(HostArray)  # calling `__init__` would cost as much as a small operation
        result.data = function(right, left) if reflected else function(left, right)
        result.depth = depth
        return result

    return apply_operator


def _create_operators(function: Any) -> tuple[Callable[..., "HostArray"], ...]:
    return _create_operator(function), _create_operator(function, reflected=True)


def _create_reduction(ufunc: np.ufunc) -> Callable[..., "HostArray"]:
    def reduce(
        array: Any,
        axis: Any = None,
        dtype: Any = None,
        keepdims: bool = False,
        where: Any = None,
        **initial: Any,
    ) -> "HostArray":
        array = as_host_array(array)
        if where is not None:
            array = map_elements(np.where, where, array, initial.get("initial", ufunc.identity))
        axes = normalize_axes(axis, array.ndim)
        data = ufunc.reduce(array.data, axes, dtype, keepdims=keepdims, **initial)
        return HostArray(data, array.depth)

    return reduce


class HostArray(BatchedData):
    """An array with hidden batch axes, and those methods of `jax.Array` that jaxreg uses."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy's operators defer to the reflected ones below
    __hash__ = None  # type: ignore[assignment]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def T(self) -> "HostArray":
        return self.transpose()

    @property
    def mT(self) -> "HostArray":
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> "_Indexer":
        return _Indexer(self)

    __add__, __radd__ = _create_operators(operator.add)
    __sub__, __rsub__ = _create_operators(operator.sub)
    __mul__, __rmul__ = _create_operators(operator.mul)
    __truediv__, __rtruediv__ = _create_operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _create_operators(np.floor_divide)
    __mod__, __rmod__ = _create_operators(np.remainder)
    __and__, __rand__ = _create_operators(operator.and_)
    __or__, __ror__ = _create_operators(operator.or_)
    __xor__, __rxor__ = _create_operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _create_operators(np.left_shift)
    __rshift__, __rrshift__ = _create_operators(np.right_shift)
    __lt__, __gt__ = _create_operators(operator.lt)
    __le__, __ge__ = _create_operators(operator.le)
    __eq__, __ne__ = map(_create_operator, (operator.eq, operator.ne))  # type: ignore[assignment]
    _power, __rpow__ = _create_operators(np.power)

    sum, prod = map(_create_reduction, (np.add, np.multiply))
    max, min = map(_create_reduction, (np.maximum, np.minimum))
    any, all = map(_create_reduction, (np.logical_or, np.logical_and))

    def __pow__(self, exponent: Any) -> "HostArray":
        """Integer exponents use multiplications, which are many times faster than `np.power`."""
        if type(exponent) is not int or not exponent:
            return self._power(exponent)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 1:
            return self
        square = (self * self) ** (exponent // 2)
        return square * self if exponent % 2 else square

    def __neg__(self) -> "HostArray":
        return HostArray(np.negative(self.data), self.depth)

    def __invert__(self) -> "HostArray":
        return HostArray(~self.data, self.depth)

    def __abs__(self) -> "HostArray":
        return HostArray(np.abs(self.data), self.depth)

    def __matmul__(self, other: Any) -> "HostArray":
        return HostArray(*multiply_matrices(self, as_host_array(other)))

    def __rmatmul__(self, other: Any) -> "HostArray":
        return as_host_array(other) @ self

    def __bool__(self) -> bool:
        raise TypeError("Python cannot branch on an array, because the code must also trace.")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A scalar has no length.")
        return len(self.data)

    def __iter__(self) -> Iterator["HostArray"]:
        return (HostArray(self.data[index], self.depth) for index in range(len(self)))

    def __getitem__(self, key: Any) -> "HostArray":
        if type(key) is int or type(key) is slice or key is None:
            return HostArray(self.data[key], self.depth)
        return HostArray(*host_indexing.gather(self, key))

    def __repr__(self) -> str:
        return f"HostArray({self.data!r}, depth={self.depth})"

    def astype(self, dtype: Any) -> "HostArray":
        data, dtype = self.data, np.dtype(dtype)
        if data.dtype == dtype:
            return self
        if data.dtype.kind == "f" and dtype.kind in "iu":  # XLA saturates, and maps NaN to 0
            limits = np.iinfo(dtype)
            if not limits.min <= data.min(initial=0) <= data.max(initial=0) < limits.max:
                bounded = np.clip(np.nan_to_num(data), limits.min, np.nextafter(limits.max, 0))
                return HostArray(bounded.astype(dtype), self.depth)
        return HostArray(data.astype(dtype), self.depth)

    def reshape(self, *shape: Any) -> "HostArray":
        if len(shape) == 1 and isinstance(shape[0], tuple | list):
            shape = tuple(shape[0])
        return HostArray(self.data.reshape(shape + self.batch_shape), self.depth)

    def ravel(self) -> "HostArray":
        return self.reshape(self.size)

    def transpose(self, *axes: Any) -> "HostArray":
        if len(axes) == 1 and isinstance(axes[0], tuple | list):
            axes = tuple(axes[0])
        order = (*(axes or reversed(range(self.ndim))), *range(self.ndim, self.data.ndim))
        return HostArray(self.data.transpose(order), self.depth)

    def swapaxes(self, first: int, second: int) -> "HostArray":
        return HostArray(self.data.swapaxes(first % self.ndim, second % self.ndim), self.depth)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "HostArray":
        data = self.data.diagonal(offset, axis1 % self.ndim, axis2 % self.ndim)
        return HostArray(np.moveaxis(data, -1, self.ndim - 2) if self.depth else data, self.depth)

    def mean(self, axis: Any = None, keepdims: bool = False) -> "HostArray":
        axes = normalize_axes(axis, self.ndim)
        return HostArray(self.data.mean(axes, keepdims=keepdims), self.depth)

    def argmax(self, axis: int | None = None) -> "HostArray":
        array, axis = resolve_axis(self, axis)
        return HostArray(array.data.argmax(axis), self.depth)

    def argmin(self, axis: int | None = None) -> "HostArray":
        array, axis = resolve_axis(self, axis)
        return HostArray(array.data.argmin(axis), self.depth)


class _Indexer:
    """Implements `array.at[key].set(values)` and its relatives, as in JAX."""

    def __init__(self, array: HostArray, key: Any = None) -> None:
        self._array, self._key = array, key

    def __getitem__(self, key: Any) -> "_Indexer":
        return _Indexer(self._array, key)

    def get(self, **hints: Any) -> HostArray:
        return self._array[self._key]

    def set(self, values: Any, **hints: Any) -> HostArray:
        return self.update(values, None)

    def add(self, values: Any, **hints: Any) -> HostArray:
        return self.update(values, np.add)

    def max(self, values: Any, **hints: Any) -> HostArray:
        return self.update(values, np.maximum)

    def update(self, values: Any, combine: np.ufunc | None) -> HostArray:
        updates = as_host_array(values)
        return HostArray(*host_indexing.scatter(self._array, self._key, updates, combine))


def as_host_array(value: Any) -> HostArray:
    return value if type(value) is HostArray else HostArray(np.asarray(value))


def get_depth(values: Sequence[Any]) -> int:
    depth = 0
    for value in values:
        if type(value) is HostArray and value.depth > depth:
            depth = value.depth
    return depth


def align_data(value: Any, depth: int) -> Any:
    """Return data that broadcast correctly against data with `depth` batch axes."""
    if type(value) is HostArray:
        if value.depth == depth or value.data.ndim == value.depth:
            return value.data
        return value.data[(_ALL,) * value.ndim + (None,) * (depth - value.depth)]
    if depth and type(value) is np.ndarray and value.ndim:
        return value[(..., *(None,) * depth)]
    return value


def map_elements(function: Callable[..., Any], *operands: Any) -> HostArray:
    """Apply an elementwise NumPy function with broadcasting."""
    depth = get_depth(operands)
    return HostArray(function(*[align_data(operand, depth) for operand in operands]), depth)


def normalize_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    return tuple(j % ndim for j in axis) if isinstance(axis, tuple) else (axis % ndim,)


def resolve_axis(value: Any, axis: int | None) -> tuple[HostArray, int]:
    """Return the array and a non-negative axis. As in NumPy, None flattens the array."""
    array = as_host_array(value)
    return (array.ravel(), 0) if axis is None else (array, axis % array.ndim)
