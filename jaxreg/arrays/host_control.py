"""NumPy's side of the control flow in `xp`: Python loops, and `vmap` as one more batch axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.arrays.host_array import HostArray, as_host_array
from jaxreg.arrays.host_functions import concatenate, stack, where
from jaxreg.arrays.mode import MODE


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: int = 0) -> Callable[..., Any]:
    """`in_axes` is 0, or a tuple with 0 or None for each argument."""

    def call_batched(*arguments: Any) -> Any:
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(arguments)
        depth, lengths = MODE.depth + 1, []

        def hide_axis(leaf: Any) -> HostArray:
            array = as_host_array(leaf)
            data, ndim = array.expand_data(depth - 1), array.ndim
            lengths.append(len(data))
            return HostArray(data.transpose((*range(1, ndim), 0, *range(ndim, data.ndim))), depth)

        inputs = [
            argument if axis is None else jax.tree.map(hide_axis, argument)
            for argument, axis in zip(arguments, axes, strict=True)
        ]
        MODE.depth = depth
        try:
            outputs = function(*inputs)
        finally:
            MODE.depth = depth - 1
        return jax.tree.map(partial(_expose_axis, depth, lengths[0], out_axes), outputs)

    return call_batched


def _expose_axis(depth: int, length: int, axis: int, leaf: Any) -> HostArray:
    array = as_host_array(leaf)
    data, ndim = array.expand_data(depth), array.ndim
    batch_shape = data.shape[ndim + 1 :]
    while batch_shape[:1] == (1,):  # without these, a shared result is seen to be shared
        batch_shape = batch_shape[1:]
    data = data.reshape(data.shape[: ndim + 1] + batch_shape)
    if data.shape[ndim] != length:
        data = np.broadcast_to(data, (*array.shape, length, *batch_shape))
    order = (*range(axis), ndim, *range(axis, ndim), *range(ndim + 1, data.ndim))
    return HostArray(data.transpose(order), len(batch_shape))


def select_tree(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`where` over two pytrees, for a scalar condition."""
    mask = as_host_array(condition).data
    if mask.all():
        return chosen
    return jax.tree.map(partial(where, condition), chosen, otherwise) if mask.any() else otherwise


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`if_true` runs only if some data set needs it."""
    if not as_host_array(condition).data.any():
        return if_false()
    return select_tree(condition, if_true(), if_false())


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    carry = jax.tree.map(as_host_array, carry)
    while (active := as_host_array(condition(carry))).data.any():
        MODE.poll()
        carry = select_tree(active, jax.tree.map(as_host_array, body(carry)), carry)
    return carry


def fori_loop(start: Any, stop: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    start, stop = as_host_array(start), as_host_array(stop)
    if start.depth or stop.depth:
        return while_loop(
            lambda state: state[0] < stop,
            lambda state: (state[0] + 1, body(*state)),
            (start, carry),
        )[1]
    carry = jax.tree.map(as_host_array, carry)
    for index in np.arange(start.data, stop.data):
        MODE.poll()
        carry = body(index, carry)
    return carry


def scan(body: Callable, carry: Any, inputs: Any = None, length: int | None = None) -> Any:
    carry, (leaves, structure) = jax.tree.map(as_host_array, carry), jax.tree.flatten(inputs)
    leaves, outputs = [as_host_array(leaf) for leaf in leaves], []
    for index in range(len(leaves[0]) if length is None else length):
        MODE.poll()
        carry, output = body(carry, jax.tree.unflatten(structure, [leaf[index] for leaf in leaves]))
        outputs.append(output)
    return carry, jax.tree.map(lambda *parts: stack(parts), *outputs)


def map_sequentially(function: Callable[[Any], Any], inputs: Any, batch_size: int = 1) -> Any:
    if batch_size == 1:
        return scan(lambda _, item: (None, function(item)), None, inputs)[1]
    outputs = []
    for first in range(0, len(jax.tree.leaves(inputs)[0]), batch_size):
        MODE.poll()
        chunk = jax.tree.map(lambda leaf, first=first: leaf[first : first + batch_size], inputs)
        outputs.append(vmap(function)(chunk))
    return jax.tree.map(lambda *parts: concatenate(parts), *outputs)


def platform_dependent(*arguments: Any, cpu: Callable[..., Any], default: Any) -> Any:
    return cpu(*arguments)


def eval_shape(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*jax.tree.map(as_host_array, arguments))


def jit[Function](function: Function, **options: Any) -> Function:
    return function
