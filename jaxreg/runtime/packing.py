"""Moving a pytree to or from a device in one transfer."""

import math
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.types import Array, PyTree

_MAX_JOINED_SIZE = 2048  # of a leaf; copying more numbers costs as much as a transfer


class TreePacker:
    """Converts between pytrees with the shapes and dtypes of `example` and one float64 vector."""

    def __init__(self, example: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        # For each leaf, its index in the vector, and its shape and dtype if they need restoring.
        self._parts: list[tuple[Any, tuple[int, ...] | None, Any]] = []
        self.size = 0
        for leaf in leaves:
            start, self.size = self.size, self.size + math.prod(leaf.shape)
            index = slice(start, self.size) if leaf.shape else start
            shape = leaf.shape if len(leaf.shape) > 1 else None
            self._parts.append(((..., index), shape, None if leaf.dtype == float else leaf.dtype))

    @staticmethod
    def pack(tree: PyTree) -> Array:
        return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])

    def unpack(self, packed: Array) -> PyTree:
        """Return the pytree, with the leading axes of `packed`. In NumPy its floats are views."""
        leaves = []
        for index, shape, dtype in self._parts:
            leaf = packed[index].reshape(*packed.shape[:-1], *shape) if shape else packed[index]
            leaves.append(leaf if dtype is None else leaf.astype(dtype))
        return jax.tree.unflatten(self._structure, leaves)


class LeafJoiner:
    """Joins the small float64 leaves of pytrees like `example`, as a program's argument."""

    def __init__(self, example: PyTree) -> None:
        leaves = jax.tree.leaves(example)
        self._is_joined = [x.dtype == np.float64 and x.size <= _MAX_JOINED_SIZE for x in leaves]
        self._is_separate = [not is_joined for is_joined in self._is_joined]
        self._packer = TreePacker(list(compress(leaves, self._is_joined)))
        vector = jax.ShapeDtypeStruct((self._packer.size,), np.float64)
        self.types = [vector, *compress(leaves, self._is_separate)]  # of the result of `join`

    def join(self, tree: PyTree) -> list[Array]:
        """Return one NumPy vector, followed by the other leaves."""
        leaves = jax.tree.leaves(tree)
        vector = np.concatenate([*compress(leaves, self._is_joined)] or [()], axis=None)
        return [vector, *compress(leaves, self._is_separate)]

    def split(self, joined: list[Array]) -> list[Array]:
        """Return the leaves in their original order."""
        parts, others = iter(self._packer.unpack(joined[0])), iter(joined[1:])
        return [next(parts if is_joined else others) for is_joined in self._is_joined]
