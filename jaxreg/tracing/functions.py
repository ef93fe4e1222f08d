"""Turning a user's Python function into a value that can key compiled programs.

JAX caches on a function's identity. So it misses a changed global, and compiles a new but
identical lambda again. Two traced functions are equal if they apply the same operations, and the
values that a function closed over are passed to it as ordinary arguments.
"""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.types import Array, PyTree
from jaxreg.errors import InputError
from jaxreg.tracing import jaxprs, staging
from jaxreg.tracing.adapters import adapt_jaxpr
from jaxreg.tracing.config import RandomConfig, bypass_trace_caches, get_random_config, use_config
from jaxreg.tracing.fingerprints import compute_digest
from jaxreg.tracing.foreign.boundary import Adapter
from jaxreg.tracing.foreign.closures import may_trace_differently
from jaxreg.tracing.foreign.examples import Example
from jaxreg.tracing.foreign.host_function import HostFunction
from jaxreg.tracing.foreign.planning import AdaptedFunction, plan_adapters
from jaxreg.tracing.jaxprs import Jaxpr, Rule, bind, list_equations, list_literals
from jaxreg.tracing.structure import encode_custom_rules, encode_jaxpr, encode_value, is_liftable


class Constants(NamedTuple):
    """The values that a function closed over when it was traced."""

    numbers: np.ndarray | None  # the scalar literals that `is_liftable` selects
    arrays: tuple[Array, ...]


class TracedFunction:
    """A jaxpr, compared by structure. Call it as ``traced(constants, *arguments)``.

    Only this package reads `jaxpr`. Other code uses the properties below.
    """

    def __init__(self, jaxpr: Jaxpr, output_shapes: PyTree, key: Hashable, source: tuple) -> None:
        self.jaxpr, self.output_shapes, self._source = jaxpr, output_shapes, source
        self._key, self._hash = key, hash(key)

    def __call__(self, constants: Constants, *arguments: PyTree, rule: Rule = bind) -> PyTree:
        return self._interpret(rule, constants, arguments)

    @staging.traced
    def _interpret(self, rule: Rule, constants: Constants, arguments: tuple) -> PyTree:
        numbers = iter(() if constants.numbers is None else constants.numbers)
        inputs = [*constants.arrays, *jax.tree.leaves(arguments)]
        outputs = jaxprs.interpret(
            self.jaxpr, inputs, rule, lambda atom: next(numbers) if is_liftable(atom) else atom.val
        )
        return jax.tree.unflatten(jax.tree.structure(self.output_shapes), outputs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TracedFunction) and self._key == other._key)

    def __reduce__(self) -> tuple:
        """A jaxpr cannot be pickled, so the function is traced again when it is loaded."""
        return _retrace_function, (self.fingerprint, *self._source)

    def get_cache_key(self) -> Hashable:
        return self._key

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is the same in every process with this version of JAX."""
        return compute_digest(self._key)

    @cached_property
    def input_types(self) -> list[Any]:
        """The `shape` and `dtype` of each leaf of the arguments."""
        return [variable.aval for variable in self.jaxpr.invars]

    @cached_property
    def has_loop(self) -> bool:
        return jaxprs.uses_primitive(self.jaxpr, "scan", "while")

    @cached_property
    def has_while_loop(self) -> bool:
        """True if a loop has no fixed length, which rules out reverse-mode derivatives."""
        return jaxprs.uses_primitive(self.jaxpr, "while")

    @cached_property
    def has_branches(self) -> bool:
        """True if the function may have a kink or a jump."""
        names = "abs ceil clamp cond floor ge gt le lt max min reduce_max reduce_min rem round sign"
        return jaxprs.uses_primitive(self.jaxpr, *names.split())

    @cached_property
    def has_trigonometry(self) -> bool:
        is_periodic = any(host.is_periodic for host in self.host_functions)
        return is_periodic or jaxprs.uses_primitive(self.jaxpr, "sin", "cos", "tan")

    @cached_property
    def host_functions(self) -> list[HostFunction]:
        """The Python functions that it calls on the host, because they could not be traced."""
        equations = list_equations(self.jaxpr)
        return [e.params["host"] for e in equations if e.primitive.name == jaxprs.HOST_CALLBACK]

    @cached_property
    def noise(self) -> float:
        """The relative error of a function that it calls on the host, such as an ODE solver's."""
        return max((host.noise for host in self.host_functions), default=0.0)

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """How it calls each of the user's functions; empty if all of them are JAX code."""
        return self._source[0].adapters if isinstance(self._source[0], AdaptedFunction) else ()

    @property
    def has_numerical_derivatives(self) -> bool:
        return bool(self.host_functions)

    @cached_property
    def has_callback(self) -> bool:
        """True if the function calls Python, so that the trace omits some of its dependencies."""
        names = "pure_callback", "io_callback", jaxprs.HOST_CALLBACK
        return jaxprs.uses_primitive(self.jaxpr, *names)

    @property
    def embeds_data(self) -> bool:
        """True if an array is a constant of a nested jaxpr, where it cannot be an argument."""
        equations = list_equations(self.jaxpr)
        constants = [atom for nested in jaxprs.list_nested(equations) for atom in nested.constvars]
        return any(atom.aval.shape for atom in constants + list_literals(equations))

    def calls_jit(self, name: str) -> bool:
        """Return True if a jitted function with this `__name__` is called at any depth."""
        equations = list_equations(self.jaxpr)
        return any(e.primitive.name == "jit" and e.params["name"] == name for e in equations)

    def find_dependent_outputs(self, index: int) -> PyTree:
        """Return, for each output, whether it may depend on leaf `index` of the arguments."""
        flags = [other == index for other in range(len(self.input_types))]
        outputs = jaxprs.propagate_flags(self.jaxpr, flags)
        return jax.tree.unflatten(jax.tree.structure(self.output_shapes), outputs)


class FrozenFunction:
    """An elementwise function together with its constants at construction, compared by value."""

    def __init__(
        self, function: Callable[..., Any], *arguments: PyTree, subject: str = "The function"
    ) -> None:
        self._traced, self._constants = trace_user_function(subject, function, *arguments)
        self._key = (self._traced, encode_value(jax.tree.leaves(self._constants)))

    @staging.traced
    def __call__(self, *arguments: Any) -> Any:
        function = partial(self._traced, self._constants)
        return (jnp.vectorize(function) if any(map(jnp.ndim, arguments)) else function)(*arguments)

    @property
    def fingerprint(self) -> str:
        return compute_digest((self._traced.fingerprint, self._key[1]))

    def get_cache_key(self) -> Hashable:
        return self._key

    @property
    def has_numerical_derivatives(self) -> bool:
        return self._traced.has_numerical_derivatives

    @property
    def embeds_data(self) -> bool:
        return bool(self._constants.arrays)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenFunction) and self._key == other._key


def trace_function(
    function: Callable[..., Any], *arguments: PyTree, cache_key: object = None
) -> tuple[TracedFunction, Constants]:
    """Trace `function`, bypassing JAX's caches. Leaves are arrays or `jax.ShapeDtypeStruct`.

    Calls with the same `cache_key` share the traces of nested functions.
    """
    with bypass_trace_caches(cache_key):
        closed, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
        closed = adapt_jaxpr(closed)
        jaxpr = closed.jaxpr
        _copy_embedded_arrays(jaxpr)
        literals = list_literals(jaxpr.eqns, jaxpr.outvars)
        numbers = [float(literal.val) for literal in literals if is_liftable(literal)]
        arrays = tuple(map(_detach_constant, closed.consts))
        rules = encode_custom_rules(closed, len(jax.tree.leaves(arguments[:-1])))
        key = (encode_jaxpr(jaxpr, lift_numbers=True), jax.tree.structure(shapes), rules)
        traced = TracedFunction(jaxpr, shapes, key, (function, arguments, get_random_config()))
    return traced, Constants(np.array(numbers) if numbers else None, arrays)


def trace_user_function(
    subject: str, function: Callable[..., Any], *arguments: PyTree, start: Any = None
) -> tuple[TracedFunction, Constants]:
    """Like `trace_function`, but the functions that reach `call_function` need not be JAX code.

    Such a function is probed near `start`, the flattened arguments, or else at guesses. A failure
    raises an `InputError` that names `subject`.
    """
    with suppress(Exception):  # the attempt below raises it again, if no adapter prevents it
        if not may_trace_differently(function):
            return trace_function(function, *arguments)
    try:
        shapes = [leaf.shape for leaf in jax.tree.leaves(arguments)]
        start = np.full(sum(map(math.prod, shapes)), np.nan) if start is None else start
        adapters = plan_adapters(subject, function, arguments, Example((), shapes, start))
        return trace_function(
            AdaptedFunction(function, adapters) if adapters else function, *arguments
        )
    except InputError:
        raise
    except Exception as error:
        raise explain_failure(subject, error) from error


def has_same_operations(
    first: tuple[TracedFunction, Constants], second: tuple[TracedFunction, Constants]
) -> bool:
    """Return True if two traces have the same primitives and constants, apart from broadcasts."""

    def summarize(traced: TracedFunction, constants: Constants) -> tuple[list[str], str]:
        equations = list_equations(traced.jaxpr)
        names = [e.primitive.name for e in equations if e.primitive.name != "broadcast_in_dim"]
        literals = [atom.val for atom in list_literals(equations)]
        return names, compute_digest((literals, constants.arrays))

    return summarize(*first) == summarize(*second)


def _copy_embedded_arrays(jaxpr: Jaxpr) -> None:
    """JAX keeps views of the user's arrays, so editing one would change a finished trace."""
    for literal in list_literals(jaxpr.eqns, jaxpr.outvars):
        if isinstance(literal.val, np.ndarray):
            literal.val = literal.val.copy()
    for nested in jaxprs.list_nested(jaxpr.eqns):
        constants = getattr(nested, "consts", [])
        constants[:] = [c.copy() if isinstance(c, np.ndarray) else c for c in constants]
        _copy_embedded_arrays(nested)


def _detach_constant(constant: Any) -> Array:
    """Return an array that later edits do not change, and that commits no program to a device."""
    if not isinstance(constant, jax.Array):
        return np.array(constant)
    is_concrete = not isinstance(constant, jax.core.Tracer) and not jaxprs.is_key(constant)
    return np.asarray(constant) if is_concrete and constant.committed else constant


def _retrace_function(
    fingerprint: str, function: Callable[..., Any], arguments: tuple, random_config: RandomConfig
) -> TracedFunction:
    with use_config(random_config):
        traced = trace_function(function, *arguments)[0]
    if traced.fingerprint != fingerprint:
        raise InputError(
            "A function no longer computes what it did when it was first used. Give every process "
            "the same version of JAX and of your modules, and leave its globals unchanged."
        )
    return traced


def explain_failure(subject: str, error: Exception) -> InputError:
    """Return an error that says what to change in `subject`, whose tracing raised `error`."""
    if isinstance(error, jax.errors.TracerBoolConversionError):
        advice = (
            "branches on its inputs with if, and, or, min or max. Use jnp.where, jnp.minimum or "
            "jnp.maximum from jax.numpy"
        )
    elif isinstance(error, jax.errors.JAXTypeError) or "Only scalar arrays" in str(error):
        advice = (
            "uses numpy, scipy or math on its inputs, which JAX cannot trace. Use jax.numpy "
            "(import jax.numpy as jnp; jnp.exp for np.exp or math.exp) and jax.scipy"
        )
    else:
        first_line = str(error).partition("\n")[0].rstrip(".")
        advice = f"failed with {type(error).__name__}: {first_line}. It gets jax.numpy arrays"
    return InputError(f"{subject} {advice}.")
