"""JAX's side of those functions of `xp` that `jax.numpy` and `jax.lax` lack or name differently."""

from typing import Any

import jax
from jax import eval_shape, jit, vmap
from jax.lax import cond
from jax.lax import map as map_sequentially
from jax.ops import segment_sum

__all__ = ["cond", "eval_shape", "jit", "map_sequentially", "segment_sum", "vmap"]


def sort_by_keys(operands: tuple[Any, ...], key_count: int) -> tuple[Any, ...]:
    return jax.lax.sort(operands, num_keys=key_count)


def solve_triangular(matrix: Any, values: Any, lower: bool, transpose: bool = False) -> Any:
    return jax.scipy.linalg.solve_triangular(matrix, values, int(transpose), lower)


def block_diag(*blocks: Any) -> Any:
    return jax.scipy.linalg.block_diag(*blocks)


def ndtri(probability: Any) -> Any:
    return jax.scipy.special.ndtri(probability)


def select_tree(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), chosen, otherwise)
