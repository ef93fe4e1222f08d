"""Running a float64 computation in float32.

Casting the inputs is not enough: one float64 constant, in the library or in a user's function,
would promote all that follows it. So the float64 trace is replayed with every dtype narrowed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.runtime.hardware import is_on_accelerator
from jaxreg.tracing.jaxprs import CALLS, HOST_CALLBACK, Equation, Jaxpr, bind, evaluate, list_nested

_NARROWER = {np.dtype(float): np.dtype(np.float32), np.dtype(complex): np.dtype(np.complex64)}
_WIDER = {narrow: wide for wide, narrow in _NARROWER.items()}
_FIXED_DTYPE_PRIMITIVES = ("bitcast_convert_type", "ffi_call", "pure_callback", "io_callback")


class Float32Tree(NamedTuple):
    """A pytree in float32, with the float64 types at which functions of it are traced."""

    values: PyTree
    types: PyTree

    @classmethod
    def from_float64(cls, tree: PyTree) -> Self:
        xp.require_compilation("float32 arithmetic replays a trace")
        return cls(jax.tree.map(_cast_to_float32, tree), jax.eval_shape(lambda: tree))

    @classmethod
    def from_result(cls, tree: PyTree) -> Self:
        """Wrap a result of `run_in_float32`."""
        return cls(tree, jax.eval_shape(cast_to_float64, tree))


def run_in_float32(function: Callable[..., PyTree], *arguments: Float32Tree) -> PyTree:
    """Return `function(*arguments)` in float32.

    Derivatives must be taken inside `function`, because the replay drops custom rules.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*(a.types for a in arguments))
    outputs = _replay_jaxpr(closed, jax.tree.leaves([argument.values for argument in arguments]))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, outputs))


def cast_to_float64(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: _cast(leaf, _WIDER.get(leaf.dtype, leaf.dtype)), tree)


def _cast_to_float32(value: Any) -> Array:
    dtype = jax.typeof(value).dtype
    return _cast(value, _NARROWER.get(dtype, dtype))


def _cast(value: Any, dtype: Any) -> Array:
    if isinstance(value, jax.core.Tracer) or jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return value if value.dtype == dtype else value.astype(dtype)
    with np.errstate(over="ignore"):  # such as 1e300, which stands for infinity anyway
        return np.array(value, dtype)


def _replay_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Array]) -> list[Array]:
    return evaluate(jaxpr, inputs, _bind_in_float32, _cast_to_float32, CALLS)


def _bind_in_float32(equation: Equation, inputs: list[Array]) -> Sequence[Array]:
    name, params = equation.primitive.name, dict(equation.params)
    if name in ("scan", "reduce"):
        params["jaxpr"] = _retrace_in_float32(params["jaxpr"])
    elif name == "cond":
        params["branches"] = tuple(map(_retrace_in_float32, params["branches"]))
    elif name in (*_FIXED_DTYPE_PRIMITIVES, HOST_CALLBACK) or list_nested([equation]):
        # Among these is `while`, which may wait for a tolerance that float32 never reaches.
        wide_inputs = map(_cast, inputs, (atom.aval.dtype for atom in equation.invars))
        return [_cast_to_float32(output) for output in bind(equation, list(wide_inputs))]
    for key, value in params.items():
        if isinstance(value, np.dtype):
            params[key] = _NARROWER.get(value, value)
    # By default a GPU would keep only ten bits of each factor. A CPU would lose its fast kernels.
    if name == "dot_general" and is_on_accelerator():
        params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return bind(equation.replace(params=params), inputs)


def _retrace_in_float32(closed: Jaxpr) -> Jaxpr:
    avals = closed.in_avals
    types = [jax.ShapeDtypeStruct(a.shape, _NARROWER.get(a.dtype, a.dtype)) for a in avals]
    return jax.make_jaxpr(lambda *inputs: _replay_jaxpr(closed, inputs))(*types)
