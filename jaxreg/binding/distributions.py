"""Resolves the `family` and `link` options of a model."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.caching.memory import Cache
from jaxreg.errors import InputError
from jaxreg.families.builtin import FAMILIES, NegativeBinomial
from jaxreg.families.family import Family
from jaxreg.families.links import LINKS, Link
from jaxreg.runtime.programs import run_program
from jaxreg.tracing.config import use_config
from jaxreg.tracing.foreign.boundary import call_function
from jaxreg.tracing.functions import FrozenFunction
from jaxreg.tracing.host_random import get_key_dtype
from jaxreg.tracing.snapshot import take_snapshot

# The number of scalar arguments of each function that a family or a link can have.
_ARITIES = {"variance": 1, "deviance": 2, "log_density": 3, "sample": 2}
_ARITIES |= {"function": 1, "inverse": 1, "log_mean": 1, "log_complement": 1}
_FROZEN: Cache[Any] = Cache(64)


def choose_family(family: str | Family, theta: float | None) -> Family:
    family = _look_up("family", family, Family, FAMILIES)
    if theta is None:
        return family
    if not isinstance(family, NegativeBinomial):
        raise InputError("theta belongs to family='negative_binomial' only.")
    if not (isinstance(theta, Real) and theta > 0):
        raise InputError(f"theta must be a positive number, or None to estimate it, not {theta!r}.")
    return replace(family, theta=float(theta))


def choose_link(link: str | Link) -> Link:
    return _look_up("link", link, Link, LINKS)


def is_user_defined(record: Any) -> bool:
    """Return whether a family or link has user functions, whose closures may change."""
    return type(record) in (Family, Link) and record is not LINKS.get(record.name)


def freeze_functions[Record: (Family | None, Link | None)](record: Record) -> Record:
    """Replace the user's functions in a family or link by traces, which compare by structure."""
    if record is None or not is_user_defined(record):
        return record
    functions = {name: value for name, value in vars(record).items() if name in _ARITIES and value}
    if (state := take_snapshot(functions)) is None:
        return _trace_functions(record, functions)
    placeholders: dict[str, Any] = dict.fromkeys(functions)
    key = (replace(record, **placeholders), state)
    return _FROZEN.get(key, partial(_trace_functions, record, functions))


def _look_up[T](option: str, choice: Any, expected_type: type[T], built_in: dict[str, Any]) -> T:
    if isinstance(choice, expected_type):
        return choice
    if isinstance(choice, str) and choice in built_in:
        return built_in[choice]
    if hasattr(choice, "keys") or hasattr(choice, "columns"):
        raise InputError(f"A table was passed as the {option}. The data go to fit().")
    names, type_name = ", ".join(map(repr, built_in)), expected_type.__name__
    raise InputError(f"{option} must be one of {names} or a jr.{type_name}, not {choice!r}.")


@use_config()
def _trace_functions(record: Any, functions: dict[str, Any]) -> Any:
    changes: dict[str, Any] = {}
    for name, function in functions.items():
        arguments = [jax.ShapeDtypeStruct((), float)] * _ARITIES[name]
        if name == "sample":
            arguments.insert(0, jax.ShapeDtypeStruct((), get_key_dtype()))
            function = partial(_call_sampler, function)
        subject = f"The {name} of {record!r}"
        changes[name] = FrozenFunction(
            partial(_call_as_float, function), *arguments, subject=subject
        )
    if isinstance(record, Link):
        limits = run_program(changes["inverse"], np.array([-np.inf, np.inf]))
        first, last = np.asarray(limits).tolist()
        first = math.nan if first == last else first  # 1/eta reaches its limit from above only
        changes["limits"] = tuple(math.nan if math.isnan(end) else end for end in (first, last))
    return replace(record, **changes)


def _call_as_float(function: Callable[..., Any], *arguments: Array) -> Array:
    return jnp.asarray(call_function(function, *arguments), float)


def _call_sampler(function: Callable[..., Any], *arguments: Array) -> Any:
    """A sampler takes a JAX key, so this hides it from `call_function`."""
    return function(*arguments)
