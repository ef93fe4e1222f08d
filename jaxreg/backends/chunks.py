"""Splitting, indexing and joining arrays along their first axis, on the host."""

from typing import Any

import jax
import numpy as np


def split_range(length: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of `chunk_size` that cover `length`; the last may be shorter."""
    return [slice(first, min(first + chunk_size, length)) for first in range(0, length, chunk_size)]


def to_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def index_tree[Tree](tree: Tree, index: Any) -> Tree:
    """Return `tree` with each leaf indexed along its first axis."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [leaf[index] for leaf in leaves])


def concatenate_trees[Tree](trees: list[Tree]) -> Tree:
    """Return one tree whose leaves are writable concatenations of those of `trees`."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def join_parts[Tree](parts: list[Tree]) -> Tree:
    """Like `concatenate_trees`, but a single part is not copied."""
    return concatenate_trees(parts) if len(parts) > 1 else parts[0]
