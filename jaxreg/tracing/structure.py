"""Hashable encodings of jaxprs, which are equal if the jaxprs apply the same operations.

Stored studies hold digests of these encodings, so their format must not change.
"""

from collections.abc import Hashable
from functools import partial
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxreg.tracing.jaxprs import Jaxpr, is_key, is_literal, uses_primitive

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def is_liftable(atom: Any) -> bool:
    """Return True for a float64 scalar literal that is passed to the program as an argument.

    Multiples of 0.5 up to 4 stay literals, because XLA simplifies x**2.0 and 1.0*x.
    """
    if not is_literal(atom) or atom.aval.shape or atom.aval.dtype != np.float64:
        return False
    return not (abs(atom.val) <= 4 and float(2 * atom.val).is_integer())


def encode_jaxpr(jaxpr: Jaxpr, lift_numbers: bool = False) -> Hashable:
    """With `lift_numbers`, the values of the liftable literals at the top level are left out."""
    indices = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def encode_atom(atom: Any) -> Hashable:
        if not is_literal(atom):
            return indices[atom]
        is_lifted = lift_numbers and is_liftable(atom)
        return "lifted" if is_lifted else encode_value(np.asarray(atom.val))

    parts: list[Hashable] = [tuple((atom.aval.shape, atom.aval.dtype) for atom in indices)]
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in _CUSTOM_DERIVATIVES:  # their rules are new in every trace
            params = {"call_jaxpr": params["call_jaxpr"]}
        operands = tuple(map(encode_atom, equation.invars))
        parts.append((equation.primitive, operands, encode_value(params)))
        for variable in equation.outvars:
            indices[variable] = len(indices)
    return (*parts, tuple(map(encode_atom, jaxpr.outvars)))


def encode_value(value: Any) -> Hashable:
    """Encode a constant, or a parameter of an equation."""
    if isinstance(value, core.ClosedJaxpr):
        constants = [item if is_key(item) else np.asarray(item) for item in value.consts]
        return encode_jaxpr(value.jaxpr), encode_value(constants)
    if isinstance(value, core.Jaxpr):
        return encode_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(encode_value, value))
    if isinstance(value, dict):
        return encode_value(list(value.items()))
    if isinstance(getattr(value, "callback_func", None), FunctionType):
        return _CallbackKey(value)
    if isinstance(value, jax.Array):
        value = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, which costs a compilation and is never stale
    return value


def encode_custom_rules(closed: Jaxpr, data_count: int) -> Hashable:
    """Encode the derivative's jaxpr, which shows custom rules as the function's does not.

    The first `data_count` inputs are data, and the others are parameters.
    """
    if not uses_primitive(closed.jaxpr, *_CUSTOM_DERIVATIVES):
        return None
    float_indices = [i for i, aval in enumerate(closed.in_avals) if aval.dtype == np.float64]

    def differentiate(indices: list[int], *arguments: Any) -> Any:
        def call_with(*values: Any) -> Any:
            inputs = dict(enumerate(arguments)) | dict(zip(indices, values, strict=True))
            return core.jaxpr_as_fun(closed)(*inputs.values())

        primals = tuple(arguments[i] for i in indices)
        return jax.jvp(call_with, primals, primals)

    try:
        return encode_value(jax.make_jaxpr(partial(differentiate, float_indices))(*closed.in_avals))
    except Exception:  # a rule may reject tangents of the data, such as the times of an ODE
        param_indices = [i for i in float_indices if i >= data_count]
        return encode_value(jax.make_jaxpr(partial(differentiate, param_indices))(*closed.in_avals))


class _CallbackKey:
    """Compares equal for lambdas that each trace creates from the same code and variables."""

    def __init__(self, callback: Any) -> None:
        self._callback, function = callback, callback.callback_func
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        # The references keep the ids from being reused.
        self._scope = [function.__globals__, function.__defaults__, function.__kwdefaults__, *cells]
        self._key = (function.__code__, callback.in_tree, *map(id, self._scope))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CallbackKey) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self._callback)
