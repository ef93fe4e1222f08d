"""Evaluating one data set at many points, in the order that suits the tier."""

from collections.abc import Callable
from functools import partial

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree, Scalar
from jaxreg.runtime.lanes import is_any_lane_set, is_in_wide_tile


def map_points(
    function: Callable[[Array], PyTree],
    points: Array,
    batch_size: int = 0,
    needed_mask: Array | None = None,
) -> PyTree:
    """Return `function` of each row of `points`, for `batch_size` rows at once; by default all.

    The lanes of a wide tile take one point at a time, because only then their kernels fuse.
    They skip a point at which no lane's `needed_mask` is set, and return zeros for it.
    """
    if not (len(points) and is_in_wide_tile()):
        is_one_batch = not 0 < batch_size < len(points)
        if is_one_batch:
            return xp.vmap(function)(points)
        return xp.map_sequentially(function, points, batch_size=batch_size)
    function = jax.jit(function)  # so that it is traced once, not again for its shapes

    order: Array = xp.arange(len(points))
    count: Scalar = len(points)
    if needed_mask is not None:
        is_needed = xp.asarray(is_any_lane_set(needed_mask))
        order, count = xp.argsort(~is_needed), is_needed.sum()

    def store_result(step: Array, stack: PyTree) -> PyTree:
        index = step if needed_mask is None else order[step]
        result = function(jax.lax.dynamic_index_in_dim(points, index, 0, False))
        write = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(write, stack, result)

    shapes = function.eval_shape(points[0])
    stack = jax.tree.map(lambda leaf: xp.zeros((len(points), *leaf.shape), leaf.dtype), shapes)
    return xp.fori_loop(0, count, store_result, stack)
