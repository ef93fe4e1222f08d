"""Inferring the roles of a component's parameters from its values on a grid.

So a user's own peak function is placed like a built-in one, whatever its names and its form.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.host_array import as_host_array
from jaxreg.arrays.mode import UnsupportedOnHostError, override_mode
from jaxreg.binding.mean_function import trace_mean
from jaxreg.binding.signature import Signature
from jaxreg.errors import InputError
from jaxreg.regression.components import DECLARED_ROLES, UNKNOWN_ROLE, Role

type Probe = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (points, x) -> a row for each point

_BASE_VALUE = 0.9  # valid as a width, a fraction and an exponent
_GRID = _BASE_VALUE + np.sinh(np.linspace(-4.5, 4.5, 91)) + 1e-3
_WIDTH_POWERS = (0, 1, -1, 2, -2)
_MAX_SHAPE_PARAMS = 4  # every combination of their powers is tested
_HALF_MAXIMUM_WIDTH = 2.355  # of a Gaussian, in standard deviations


def find_roles(curve: Callable[..., Any], alone: Callable[..., Any]) -> Mapping[str, Role]:
    """Return the roles by parameter name. `alone` is a sum with only `curve`."""
    declared = [roles for other, roles in DECLARED_ROLES.items() if other is curve]
    return declared[0] if declared else _infer_roles(alone)


def _infer_roles(alone: Callable[..., Any]) -> Mapping[str, Role]:
    """Return no roles if the function cannot be evaluated with scalar parameters."""
    try:
        signature = Signature.read(alone, None, None, None, None)
        shapes = signature.list_shapes({})
    except InputError:  # it has no parameters
        return {}
    with np.errstate(all="ignore"):
        try:
            trace = trace_mean(signature, shapes, (((), "float"),), len(_GRID))
            roles = _classify_params(partial(_probe_trace, *trace), len(shapes))
        except (InputError, UnsupportedOnHostError):
            roles = _classify_params(partial(_probe_directly, alone), len(shapes))
    return {name.partition(".")[2]: role for (name, _), role in zip(shapes, roles, strict=True)}


def _probe_trace(function: Any, constants: Any, points: Any, x: np.ndarray) -> np.ndarray:
    """A direct call of JAX code would compile each of its operations."""
    with override_mode(on_host=True, targets_numpy=True, depth=0):
        return xp.vmap(partial(function, constants, (as_host_array(x),)))(points).data


def _probe_directly(function: Callable[..., Any], points: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Call it with all of `x`, or else with each element. The result is NaN where both fail."""
    values = np.full((len(points), len(x)), np.nan)
    for row, point in zip(values, points, strict=True):
        for call in (function, np.vectorize(function, otypes=[float])):
            with suppress(Exception):
                row[:] = np.real(call(x.copy(), *point))
                break
    return values


def _classify_params(probe: Probe, size: int) -> list[Role]:
    base, identity = np.full(size, _BASE_VALUE), np.eye(size)
    linear = _find_linear_params(probe, size)
    roles = [Role("linear") if index in linear else UNKNOWN_ROLE for index in range(size)]
    shifted = probe(base + 0.5 * identity, _GRID + 0.5)
    is_location = _are_close(shifted, probe(base[None], _GRID))
    locations = [index for index in np.flatnonzero(is_location) if index not in linear]
    # With a linear background of its own, a peak is not invariant under a shift.
    for amplitude in linear:
        point = np.where(np.isin(range(size), linear), identity[amplitude], base)
        values = probe(point[None], _GRID)[0]
        is_location = _are_close(probe(point + 0.5 * identity, _GRID + 0.5), values)
        candidates = [index for index in np.flatnonzero(is_location) if index not in linear]
        if candidates and np.abs(values[[0, -1]]).max() < 0.2 * np.abs(values).max():
            others = [index for index in range(size) if index not in (*linear, candidates[0])]
            for index, role in zip(others, _classify_shapes(probe, point, others), strict=True):
                roles[index] = role
            roles[amplitude], locations = Role("amplitude"), candidates
    if locations:
        roles[locations[0]] = Role("location")
    return roles


def _find_linear_params(probe: Probe, size: int) -> list[int]:
    """Return the indices of parameters in which the values are jointly affine, chosen greedily."""
    linear: list[int] = []
    x = np.linspace(0.3, 3, len(_GRID))  # in the domain of logarithms and powers
    for index in range(size):
        step = np.isin(range(size), [*linear, index]) * np.sqrt(np.arange(2, size + 2)) / 9
        first, middle, last = probe(_BASE_VALUE - np.arange(3)[:, None] * step, x)
        if _are_close((first + last) / 2, middle) and not _are_close(first, middle):
            linear.append(index)
    return linear


def _classify_shapes(probe: Probe, point: np.ndarray, indices: list[int]) -> list[Role]:
    """Find the powers of 2 by which the parameters at `indices` stretch a peak twofold."""
    roles = [Role("shape", _BASE_VALUE)] * len(indices)
    if not 0 < len(indices) <= _MAX_SHAPE_PARAMS:
        return roles
    powers = np.array(list(product(_WIDTH_POWERS, repeat=len(indices))))
    points = np.tile(point, (len(powers), 1))
    points[:, indices] *= 2.0**powers
    values = np.abs(probe(point[None], _GRID)[0])
    stretched = np.abs(probe(points, 2 * _GRID - _BASE_VALUE))
    is_match = _are_close(stretched / stretched.max(axis=1, keepdims=True), values / values.max())
    if not is_match.any():
        return roles
    extent = max(np.ptp(_GRID[values > values.max() / 2]), 0.1) / _HALF_MAXIMUM_WIDTH
    return [
        Role("width", float(_BASE_VALUE / extent**power), int(power)) if power else role
        for role, power in zip(roles, powers[is_match.argmax()], strict=True)
    ]


def _are_close(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Compare along the last axis. NaN is close to nothing."""
    return np.abs(actual - expected).max(axis=-1) <= 1e-9 * np.abs(expected).max(axis=-1)
