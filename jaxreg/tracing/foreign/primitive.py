"""The JAX primitive that calls a `HostFunction`. Its derivatives are the same primitive.

Operands have `depth` leading batch axes, each of full length or of length 1. The result has these
and one more. `indices` lists the operands with respect to which it is a derivative; the last
operand is then the result for `indices[:-1]`, which finite differences start from.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxreg.arrays.batch_axes import rotate_axes
from jaxreg.arrays.host_array import HostArray, get_depth
from jaxreg.arrays.mode import MODE
from jaxreg.arrays.types import Array
from jaxreg.tracing.foreign.host_function import HostFunction
from jaxreg.tracing.foreign.packing import list_tracers
from jaxreg.tracing.host_primitives import RULES
from jaxreg.tracing.jaxprs import HOST_CALLBACK

_PRIMITIVE = core.Primitive(HOST_CALLBACK)


def call_on_host(host: HostFunction, _: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Given `host`, this is the adapter of a function that cannot be traced."""
    evaluator, operands = host.evaluator, list_tracers(args, kwargs)
    depth = int(evaluator.mode != "coupled")
    if depth:
        pairs = zip(operands, evaluator.row_axes, strict=True)
        operands = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    host = host.resize(tuple(operand.shape[depth:] for operand in operands))
    packed = _PRIMITIVE.bind(*operands, host=host, indices=(), depth=depth)
    return host.evaluator.results.unpack(packed)


@_PRIMITIVE.def_abstract_eval
def _infer_type(*operands: Any, host: HostFunction, indices: tuple, depth: int) -> Any:
    shape = jnp.broadcast_shapes(*(operand.shape[:depth] for operand in operands))
    return jax.core.ShapedArray((*shape, host.get_size(indices)), np.dtype(float))


def _evaluate_arrays(*operands: Any, host: HostFunction, indices: tuple, depth: int) -> np.ndarray:
    if not indices:
        host.check_unchanged()
    return host.evaluate([np.asarray(operand) for operand in operands], indices, depth)


def _bind_callback(*operands: Array, **params: Any) -> Array:
    result = _infer_type(*operands, **params)
    result_type = jax.ShapeDtypeStruct(result.shape, result.dtype)
    return jax.pure_callback(lambda *xs: _evaluate_arrays(*xs, **params), result_type, *operands)


def _apply_in_numpy(
    *operands: HostArray, host: HostFunction, indices: tuple, depth: int
) -> HostArray:
    if host not in MODE.host_functions:
        host.check_unchanged()
        MODE.host_functions.append(host)
    hidden = get_depth(operands)
    arrays = [HostArray(np.asarray(x.data), x.depth).to_batch_first(hidden) for x in operands]
    values = host.evaluate(arrays, indices, hidden + depth)
    return HostArray(np.ascontiguousarray(rotate_axes(values, hidden)), hidden)


def _compute_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, host: HostFunction, **params: Any
) -> tuple[Array, Any]:
    values, terms = _PRIMITIVE.bind(*primals, host=host, **params), []
    operands, depth = primals[: len(host.shapes)], params["depth"]
    for index, tangent in enumerate(tangents[: len(operands)]):
        if type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0:
            continue
        indices = (*params["indices"], index)
        slopes = _PRIMITIVE.bind(*operands, values, host=host, indices=indices, depth=depth)
        if host.shapes[index]:
            slopes = slopes.reshape(*values.shape[:-1], -1, values.shape[-1])
            terms.append((slopes * tangent.reshape(*tangent.shape[:depth], -1, 1)).sum(axis=-2))
        else:
            terms.append(slopes * tangent[..., None])
    return values, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(values)


def _add_batch_axis(
    operands: Sequence[Array], axes: Sequence[int | None], *, depth: int, **params: Any
) -> tuple[Array, int]:
    pairs = zip(operands, axes, strict=True)
    moved = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs
    ]
    return _PRIMITIVE.bind(*moved, depth=depth + 1, **params), 0


_PRIMITIVE.def_impl(lambda *operands, **params: jnp.asarray(_evaluate_arrays(*operands, **params)))
ad.primitive_jvps[_PRIMITIVE] = _compute_jvp
batching.primitive_batchers[_PRIMITIVE] = _add_batch_axis
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_bind_callback, False), cacheable=False)
RULES[HOST_CALLBACK] = _apply_in_numpy
