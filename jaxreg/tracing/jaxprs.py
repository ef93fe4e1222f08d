"""The traversal of jaxprs, on which every analysis and transformation in this package is built.

`interpret` is the one loop over equations that passes values along. `evaluate` adds the handling of
constants and nested calls, and `list_equations` serves analyses that need no values.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree

type Equation = Any  # `core.JaxprEqn`, whose annotations omit the shapes and dtypes of variables
type Jaxpr = Any  # open or closed: before jax 0.12 these are two classes
type Rule = Callable[[Equation, list[Any]], Sequence[Any]]  # from operands to results

JIT = frozenset({"jit"})
HOST_CALLBACK = "jaxreg_host_callback"  # the primitive that calls a function that is not traced
# The primitives that call one nested jaxpr once, on their own operands.
CALLS = JIT | {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}


def bind(equation: Equation, inputs: Sequence[Any]) -> Sequence[Any]:
    """Apply the equation's primitive to `inputs`. This is the default rule."""
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def interpret(
    jaxpr: Jaxpr, inputs: Sequence[Any], rule: Rule, read_literal: Callable[[Any], Any]
) -> list[Any]:
    """Apply `rule` to each equation in order. `inputs` are the constants, then the arguments."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [read_literal(atom) if is_literal(atom) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def evaluate(
    jaxpr: Jaxpr,
    arguments: Sequence[Any],
    rule: Rule = bind,
    wrap_constant: Callable[[Any], Any] = lambda value: value,
    inlined: Collection[str] = (),
) -> list[Any]:
    """Return the outputs of `jaxpr` under `rule`, whose values may be arrays or abstract.

    `wrap_constant` converts each constant and literal to such a value. Calls by the primitives
    named in `inlined` are replaced by their bodies, so `rule` does not see them.
    """

    def apply_rule(equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        if equation.primitive.name in inlined:
            return evaluate(get_callee(equation), inputs, rule, wrap_constant, inlined)
        return rule(equation, inputs)

    body: Jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    inputs = [*map(wrap_constant, getattr(jaxpr, "consts", body.constvars)), *arguments]
    return interpret(body, inputs, apply_rule, lambda atom: wrap_constant(atom.val))


def propagate_flags(jaxpr: Jaxpr, flags: Sequence[bool]) -> list[bool]:
    """Return, for each output, whether it may depend on an input whose flag is set."""

    def propagate(equation: Equation, inputs: list[bool]) -> list[bool]:
        return [any(inputs)] * len(equation.outvars)

    return evaluate(jaxpr, flags, propagate, lambda _: False)


def list_equations(jaxpr: Jaxpr) -> list[Equation]:
    """Return the equations of `jaxpr`, followed by those of its nested jaxprs at every depth."""
    return [*jaxpr.eqns, *(e for nested in list_nested(jaxpr.eqns) for e in list_equations(nested))]


def list_nested(equations: Sequence[Equation]) -> list[Jaxpr]:
    """Return the jaxprs in the parameters of `equations`: bodies, branches and callees."""
    return [nested for equation in equations for nested in core.jaxprs_in_params(equation.params)]


def list_literals(equations: Sequence[Equation], outputs: Sequence[Any] = ()) -> list[Any]:
    """Return the literals among the operands of `equations` and then among `outputs`."""
    operands = (atom for equation in equations for atom in equation.invars)
    return list(filter(is_literal, [*operands, *outputs]))


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def get_callee(equation: Equation) -> Jaxpr:
    """Return the jaxpr that an equation with a primitive in `CALLS` calls."""
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def uses_primitive(jaxpr: Jaxpr, *names: str) -> bool:
    """Return True if any of the primitives `names` occurs at any depth."""
    return any(equation.primitive.name in names for equation in list_equations(jaxpr))


def bind_inline(equation: Equation, inputs: Sequence[Any]) -> Sequence[Any]:
    """A rule like `bind`, with each jitted call replaced by its body."""
    if equation.primitive.name == "jit":
        return evaluate(get_callee(equation), inputs, inlined=JIT)
    return bind(equation, inputs)


def bind_draws_once(equation: Equation, inputs: Sequence[Any]) -> Sequence[Any]:
    """A rule like `bind` that keeps XLA from recomputing a random draw for each of its uses."""
    outputs = bind(equation, inputs)
    if equation.primitive.name != "jit" or xp.targets_numpy():
        return outputs
    has_key = any(is_key(atom.aval) for atom in equation.invars)
    return jax.lax.optimization_barrier(outputs) if has_key else outputs


def is_key(array: Any) -> bool:
    """Return True if an array, or its abstract type, has the dtype of random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def bind_nested(equation: Equation, inputs: Sequence[Any], rule: Rule) -> Sequence[Any]:
    """Like `bind`, with `rule` applied inside the equation's loop body, branches or callee."""

    def rewrite_param(value: Any) -> Any:
        if isinstance(value, core.ClosedJaxpr):
            return rewrite_jaxpr(value, rule)
        if isinstance(value, core.Jaxpr):
            return rewrite_jaxpr(core.ClosedJaxpr(value, ()), rule).jaxpr
        return value

    params = {
        name: tuple(map(rewrite_param, value)) if name == "branches" else rewrite_param(value)
        for name, value in equation.params.items()
    }
    return bind(equation.replace(params=params), inputs)


def rewrite_jaxpr(closed: Jaxpr, rule: Rule) -> Jaxpr:
    """Return the jaxpr of the operations that `evaluate` applies under `rule`."""
    return jax.make_jaxpr(lambda *inputs: evaluate(closed, inputs, rule))(*closed.in_avals)


def simplify_function(function: Callable[[Array], PyTree], example: Array) -> Callable[..., PyTree]:
    """Return `function` without jitted calls and unused operations, which is quicker to transform.

    Its argument is one array with the shape and dtype of `example`.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    live = {atom for atom in closed.jaxpr.outvars if not is_literal(atom)}
    for equation in reversed(closed.jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            live.update(atom for atom in equation.invars if not is_literal(atom))

    def bind_if_used(equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        is_used = not live.isdisjoint(equation.outvars)
        return bind_inline(equation, inputs) if is_used else [None] * len(equation.outvars)

    structure = jax.tree.structure(shapes)
    return lambda value: jax.tree.unflatten(structure, evaluate(closed, [value], bind_if_used))
