"""Converting between a function's arguments and results, which are pytrees, and flat arrays."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from jaxreg.arrays.types import Array


def list_tracers(args: tuple, kwargs: Mapping[str, Any]) -> list[Array]:
    """Return the traced leaves of a call's arguments, which are its operands."""
    leaves = jax.tree.leaves((args, list(kwargs.values())))
    return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]


@dataclass(frozen=True, eq=False)
class ArgumentLayout:
    """The arguments of a call, apart from its operands."""

    structure: Any  # of the positional arguments followed by the keyword arguments
    constants: dict[int, Any]  # by the index of the leaf
    keywords: tuple[str, ...]

    @classmethod
    def read(cls, args: tuple, kwargs: Mapping[str, Any]) -> Self:
        leaves, structure = jax.tree.flatten((*args, *kwargs.values()))
        constants = {i: x for i, x in enumerate(leaves) if not isinstance(x, jax.core.Tracer)}
        return cls(structure, constants, tuple(kwargs))

    def restore(self, operands: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        """Return the positional and the keyword arguments."""
        leaves = list(operands)
        for index, value in self.constants.items():
            leaves.insert(index, value)
        values = self.structure.unflatten(leaves)
        count = len(values) - len(self.keywords)
        return values[:count], dict(zip(self.keywords, values[count:], strict=True))

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` as a function of the operands."""

        def call_restored(*operands: Any) -> Any:
            args, kwargs = self.restore(operands)
            return function(*args, **kwargs)

        is_flat = self.structure == jax.tree.structure((0,) * self.structure.num_leaves)
        return function if is_flat and not (self.constants or self.keywords) else call_restored


def list_results(result: Any) -> list[Any]:
    """Return the arrays of a result. A list of numbers is one array, unlike a tuple of them."""
    if isinstance(result, Mapping):
        return list(result.values())
    is_nested_list = isinstance(result, list) and any(getattr(x, "ndim", 0) for x in result[:1])
    return list(result) if is_nested_list or isinstance(result, tuple) else [result]


@dataclass(frozen=True)
class ResultLayout:
    """The structure of a result, whose arrays are packed into one real vector."""

    keys: tuple[Any, ...] | None  # of a dict
    is_tuple: bool
    shapes: tuple[tuple[int, ...], ...]  # without the row axis, if the function is rowwise
    dtypes: tuple[type, ...]  # float or complex

    @classmethod
    def read(cls, result: Any) -> Self:
        """Raise a `TypeError` unless `result` holds only numbers."""
        parts, keys = list_results(result), tuple(result) if isinstance(result, Mapping) else None
        arrays = [np.asarray(part) for part in parts]
        if not arrays or any(array.dtype.kind not in "biufc" for array in arrays):
            raise TypeError(f"it must return numbers, but returned a {type(result).__name__}")
        dtypes = tuple(complex if array.dtype.kind == "c" else float for array in arrays)
        is_tuple = keys is None and parts[0] is not result
        return cls(keys, is_tuple, tuple(array.shape for array in arrays), dtypes)

    @property
    def is_array(self) -> bool:
        return self.keys is None and not self.is_tuple

    @cached_property
    def size(self) -> int:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(math.prod(shape) * (1 + (dtype is complex)) for shape, dtype in pairs)

    def allocate(self, leading_shape: tuple[int, ...]) -> list[np.ndarray]:
        """Return an array of NaN for each part of the result."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return [np.full((*leading_shape, *shape), np.nan, dtype) for shape, dtype in pairs]

    def pack(self, arrays: Sequence[np.ndarray], leading_shape: tuple[int, ...]) -> np.ndarray:
        """Join the results of `allocate`. Real and imaginary parts alternate."""
        parts = [array.reshape(*leading_shape, -1).view(float) for array in arrays]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def unpack(self, packed: Array) -> Any:
        """Under a trace, return the result whose vector is on the last axis of `packed`."""
        arrays, start, axis = [], 0, packed.ndim - 1
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stride = 1 + (dtype is complex)
            stop = start + stride * math.prod(shape)
            parts = [
                jax.lax.slice_in_dim(packed, start + j, stop, stride, axis) for j in range(stride)
            ]
            array = jax.lax.complex(*parts) if dtype is complex else parts[0]
            arrays.append(array.reshape((*packed.shape[:-1], *shape)))
            start = stop
        if self.keys is not None:
            return dict(zip(self.keys, arrays, strict=True))
        return tuple(arrays) if self.is_tuple else arrays[0]
