"""Using JAX's transformations in the NumPy tier: trace a small function once, then evaluate the
trace in NumPy. Derivatives, samplers and users' functions take this path; solvers do not."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreg.arrays.host_array import HostArray, as_host_array
from jaxreg.arrays.mode import MODE, override_mode
from jaxreg.arrays.types import PyTree
from jaxreg.caching import disk
from jaxreg.caching.memory import Cache
from jaxreg.tracing.config import get_random_config, use_config
from jaxreg.tracing.host_program import HostProgram, translate_jaxpr
from jaxreg.tracing.host_random import HOST_KEY_DTYPE, get_key_dtype

HOST_PROGRAMS: Cache[tuple[HostProgram, Any]] = Cache(1024)
_ARRAY_TYPES = (HostArray, np.ndarray, np.generic)


def run_traced(function: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """Return `function(*arguments)`, which may use any of JAX, in either tier.

    `function` is hashable and closes over no arrays. Leaves of `arguments` that are not arrays
    are static, so each new value is traced again.
    """
    if not MODE.on_host:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [as_host_array(leaf) for leaf in leaves if isinstance(leaf, _ARRAY_TYPES)]
    # A pair describes an array, and a triple a static value.
    signature = [
        (leaf.shape, leaf.dtype) if isinstance(leaf, _ARRAY_TYPES) else (type(leaf), leaf, None)
        for leaf in leaves
    ]
    key: Any = (function, structure, tuple(signature))
    load_program = functools.partial(_load_program, key)
    program, output_structure = HOST_PROGRAMS.get((key, get_random_config()), load_program)
    return output_structure.unflatten(program(*arrays))


def traced[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function or method so that it is called through `run_traced`."""

    @functools.wraps(function)
    def call_traced(*arguments: Any) -> Any:
        return run_traced(function, *arguments)

    return call_traced  # type: ignore[return-value]


@use_config()
def _load_program(key: tuple) -> tuple[HostProgram, Any]:
    start = time.thread_time()
    try:
        return disk.Entry(("numpy", key)).load_or_build(functools.partial(_trace_program, *key))
    finally:
        MODE.tracing_seconds += time.thread_time() - start


def _trace_program(function: Any, structure: Any, signature: tuple) -> tuple[HostProgram, Any]:
    def call_flat(*arrays: Any) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if len(entry) == 2 else entry[1] for entry in signature]
        return function(*structure.unflatten(leaves))

    types = [
        jax.ShapeDtypeStruct(shape, get_key_dtype() if dtype == HOST_KEY_DTYPE else dtype)
        for shape, dtype in (entry for entry in signature if len(entry) == 2)
    ]
    with override_mode(on_host=False):
        closed, shapes = jax.make_jaxpr(call_flat, return_shape=True)(*types)
        return translate_jaxpr(closed), jax.tree.structure(shapes)
