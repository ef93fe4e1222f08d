"""Tracing a user's function of the parameters, such as an ED50, and evaluating it in batches."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.interface import bind_static
from jaxreg.binding.spec import ModelSpec
from jaxreg.core.parameters import ParameterLayout
from jaxreg.errors import InputError, format_values
from jaxreg.runtime.hardware import floor_power_of_two
from jaxreg.runtime.programs import run_program
from jaxreg.tracing.config import use_config
from jaxreg.tracing.derivatives import compute_jvp
from jaxreg.tracing.foreign.boundary import call_adapted
from jaxreg.tracing.functions import trace_user_function
from jaxreg.tracing.lazy_evaluation import get_signature
from jaxreg.tracing.staging import traced

MAX_GRADIENT_SIZE = 1 << 18  # elements of the gradients that one call computes


class Quantity(NamedTuple):
    """A vector of `size` values, `function(constants, coefficients)`."""

    function: Callable[[PyTree, Array], Array]
    constants: PyTree
    size: int
    # True if it takes distant finite parameters in place of infinite ones, as a prediction does.
    takes_limits: bool = False

    def evaluate(self, params: np.ndarray, differentiate: bool = False) -> np.ndarray:
        """Return the values, or else their gradients, for each vector in the last axis."""
        flat = params.reshape(-1, params.shape[-1])
        step = min(floor_power_of_two(MAX_GRADIENT_SIZE // (self.size * flat.shape[1])), 4096)
        function = bind_static(_compute_jacobian, self.function) if differentiate else self.function
        stage, parts = bind_static(_vectorize, function), []
        for start in range(0, len(flat), step):
            chunk = flat.take(np.arange(start, start + step), 0, mode="clip")
            parts.append(np.asarray(run_program(stage, self.constants, chunk))[: len(flat) - start])
        return np.concatenate(parts).reshape(*params.shape[:-1], *parts[0].shape[1:])


def _vectorize(function: Callable, constants: PyTree, params: Array) -> Array:
    return xp.vmap(function, (None, 0))(constants, params)


@traced
def _compute_jacobian(function: Callable, constants: PyTree, params: Array) -> Array:
    jvp = partial(compute_jvp, partial(function, constants), params)
    return xp.vmap(jvp, out_axes=1)(np.eye(len(params)))


@use_config()
def trace_quantity(
    function: Callable, layout: ParameterLayout, point: np.ndarray | None = None
) -> tuple[Quantity, tuple[str, ...]]:
    """Return `function` as a `Quantity`, and the names of its values. See `Fit.delta`.

    If it is not JAX code, it is probed near the parameters `point`.
    """
    if not callable(function):
        example = "lambda p: p['a'] / p['b']"
        raise InputError(f"Give a function of the parameters, such as {example}, not {function!r}.")
    arguments = get_signature(function).parameters
    required = [name for name, argument in arguments.items() if argument.default is argument.empty]
    default_name = getattr(function, "__name__", "value").replace("<lambda>", "value")
    result_shapes: dict[str, tuple[int, ...]] = {}

    def compute_values(vector: Array) -> dict[Any, Any]:
        params = _ParameterDict(layout, vector)
        if any(argument.kind == argument.VAR_KEYWORD for argument in arguments.values()):
            values = function(**params)
        elif len(required) == 1 and required[0] not in params:
            values = function(params)
        else:
            values = function(**{name: params[name] for name in required})
        return dict(values) if isinstance(values, Mapping) else {default_name: values}

    def evaluate(vector: Array) -> Array:
        values = call_adapted(compute_values, vector)
        arrays = {str(name): jnp.asarray(value, float) for name, value in values.items()}
        result_shapes.update({name: array.shape for name, array in arrays.items()})
        return jnp.concatenate([array.ravel() for array in arrays.values()])

    subject, vector_type = (
        "The function of the parameters",
        jax.ShapeDtypeStruct((layout.size,), float),
    )
    program, constants = trace_user_function(subject, evaluate, vector_type, start=point)
    names = ParameterLayout(tuple(result_shapes.items())).names
    return Quantity(program, constants, len(names)), names


def resolve_quantity(
    spec: ModelSpec, function: Callable | None, point: np.ndarray | None = None
) -> tuple[Quantity | None, tuple]:
    """Return `trace_quantity`, or without a `function`, None and the names of the parameters."""
    return (
        (None, spec.names) if function is None else trace_quantity(function, spec.parameters, point)
    )


class _ParameterDict(dict):
    """Parameters by name. An element is also available by its reported name or its index."""

    def __init__(self, layout: ParameterLayout, vector: Array) -> None:
        tree, self._further = layout.expand(vector)
        super().__init__(tree)
        self._vector, self._names = vector, layout.names

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._further

    def __missing__(self, key: Any) -> Array:
        if key in self._further:
            return self._further[key]
        if key in self._names:
            return self._vector[self._names.index(key)]
        if isinstance(key, int) and -len(self._names) <= key < len(self._names):
            return self._vector[key]
        raise InputError(
            f"There is no parameter {key!r}. Use {format_values(self._further or self)}."
        )
