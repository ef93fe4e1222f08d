"""Rewriting third-party JAX code so that it supports forward derivatives and batching.

Fits take forward derivatives, which a `custom_vjp` forbids. They also try parameters far from the
optimum, where diffrax and other libraries built on Equinox would raise and so end a whole batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxreg.tracing import jaxprs
from jaxreg.tracing.jaxprs import Equation, Jaxpr, bind, evaluate, get_callee, uses_primitive

_JACOBIAN_BATCH_SIZE = 64  # rows that are computed at once


def adapt_jaxpr(closed: Jaxpr) -> Jaxpr:
    """Return the jaxpr with every `custom_vjp`, runtime check and callback adapted."""
    return jaxprs.rewrite_jaxpr(closed, _bind_adapted) if _needs_adapter(closed.jaxpr) else closed


def _needs_adapter(jaxpr: Jaxpr) -> bool:
    return uses_primitive(jaxpr, "custom_vjp_call", "pure_callback")


def _bind_adapted(equation: Equation, inputs: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "custom_vjp_call":
        if _is_checkpointed_loop(get_callee(equation).jaxpr):
            return evaluate(get_callee(equation), inputs, _bind_adapted)
        return _create_custom_jvp(equation, _compute_jvp_from_vjp)(*inputs)
    if name == "custom_jvp_call" and _needs_adapter(get_callee(equation).jaxpr):
        return _create_custom_jvp(equation, _compute_adapted_jvp)(*inputs)
    if name == "jit" and params["name"] == "branched_error_if_impl":
        return evaluate(get_callee(equation), inputs, _bind_check, inlined={"custom_jvp_call"})
    if name == "pure_callback" and params["vmap_method"] is None:
        return bind(equation.replace(params=params | {"vmap_method": "sequential"}), inputs)
    if any(map(_needs_adapter, jaxprs.list_nested([equation]))):
        return jaxprs.bind_nested(equation, inputs, _bind_adapted)
    return bind(equation, inputs)


def _is_checkpointed_loop(jaxpr: Jaxpr) -> bool:
    """Equinox's checkpointed loop, behind diffrax's default adjoint, has the plain loop's
    derivative. In forward mode that takes one pass for each parameter, not one for each row."""
    return any("checkpointed-no-vjp" in str(e.source_info.name_stack) for e in jaxpr.eqns)


def _bind_check(equation: Equation, inputs: list[Any]) -> Sequence[Any]:
    """The rule inside `equinox.error_if`: only the batch element that fails the check gets NaN."""
    name = equation.primitive.name
    if name in ("unvmap_any", "unvmap_max"):
        return [jnp.max(inputs[0]) if jnp.size(inputs[0]) else jnp.zeros((), inputs[0].dtype)]
    if name == "cond" and any(map(_is_inexact, equation.outvars)):
        unchecked = evaluate(equation.params["branches"][0], inputs[1:])
        return [
            jnp.where(inputs[0], jnp.nan, value) if _is_inexact(variable) else value
            for value, variable in zip(unchecked, equation.outvars, strict=True)
        ]
    return bind(equation, inputs)


def _is_inexact(variable: Any) -> bool:
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.inexact))


def _create_custom_jvp(equation: Equation, compute_jvp: Callable[..., list[Any]]) -> Any:
    """Return the call as a `custom_jvp`, whose floating-point tangents come from `compute_jvp`."""
    float_indices = [j for j, variable in enumerate(equation.outvars) if _is_inexact(variable)]

    @jax.custom_jvp
    def function(*inputs: Any) -> list[Any]:
        return evaluate(get_callee(equation), inputs, _bind_adapted)

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[list[Any], list[Any]]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def call_with(values: list[Any]) -> list[Any]:
            inputs = dict(enumerate(primals)) | dict(zip(active, values, strict=True))
            outputs = bind(equation, list(inputs.values()))
            return [outputs[j] for j in float_indices]

        jvp = compute_jvp(call_with, [primals[i] for i in active], [tangents[i] for i in active])
        by_index = dict(zip(float_indices, jvp, strict=True))
        return function(*primals), [
            by_index[j] if j in by_index else SymbolicZero(variable.aval.to_tangent_aval())
            for j, variable in enumerate(equation.outvars)
        ]

    return function


def _compute_adapted_jvp(function: Any, primals: list[Any], tangents: list[Any]) -> list[Any]:
    """Apply the function's JVP rule, which is adapted too because it may call the function."""
    closed = jax.make_jaxpr(lambda seeds: jax.jvp(function, (primals,), (seeds,))[1])(tangents)
    return evaluate(closed, tangents, _bind_adapted)


def _compute_jvp_from_vjp(function: Any, primals: list[Any], tangents: list[Any]) -> list[Any]:
    """Transpose the function's VJP rule, which is linear in its cotangents."""
    zeros = [jnp.zeros(output.shape, output.dtype) for output in jax.eval_shape(function, primals)]
    closed = jax.make_jaxpr(lambda seeds: jax.vjp(function, primals)[1](seeds)[0])(zeros)
    pull_back = partial(evaluate, closed, rule=_bind_adapted)
    if not uses_primitive(closed.jaxpr, "while", "pure_callback"):
        return jax.vjp(pull_back, zeros)[1](tangents)[0]
    # These primitives have no reverse mode, so each output takes a separate pass.
    flat, unflatten = ravel_pytree(zeros)

    def compute_row(index: Any) -> Any:
        return ravel_pytree(pull_back(unflatten(flat.at[index].set(1))))[0]

    batch_size = min(len(flat), _JACOBIAN_BATCH_SIZE)
    jacobian = jax.lax.map(compute_row, jnp.arange(len(flat)), batch_size=batch_size)
    return unflatten(jacobian @ ravel_pytree(tangents)[0])
