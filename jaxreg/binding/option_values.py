"""Reads and validates the values in `start`, `bounds`, `fixed` and `transforms`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg.core.parameters import TRANSFORM_DOMAINS
from jaxreg.errors import InputError, format_list

Bounds = tuple[np.ndarray, np.ndarray]  # lower and upper
MEAN = "mean function"


def check_names(option: str, names: Iterable[str], known: Sequence[str], noun: str = MEAN) -> None:
    """Raise an error if the user's `option` has `names` that are not `known` parameters."""
    for name in names:
        if name not in known:
            raise InputError(
                f"{option} names {name!r}, which is not a parameter of the {noun}. Its "
                f"parameters are: {format_list(known, 60)}."
            )


def read_dict(option: str, value: Any) -> dict[str, Any]:
    if value is not None and not hasattr(value, "keys"):
        raise InputError(f"{option} must be a dict by parameter name, not {value!r}.")
    return {} if value is None else dict(value)


def read_initial_value(option: str, value: Any) -> np.ndarray:
    """Return a float64 copy in which NaN, which requests a search, replaces infinities."""
    array = _read_floats(option, value)
    return np.where(np.isfinite(array), array, np.nan)


def read_finite_floats(option: str, value: Any) -> np.ndarray:
    """Return a float64 copy, or raise an error that names the `option`."""
    if not np.isfinite(array := _read_floats(option, value)).all():
        raise InputError(f"{option} must be finite, not {value!r}.")
    return array


def read_constant(name: str, value: Any) -> Any:
    """Python integers keep their type, since they may be exponents or sizes."""
    array = read_finite_floats(f"fixed[{name!r}]", value)
    return value if isinstance(value, int) else array if array.ndim else float(array)


def read_interval(name: str, pair: Any) -> Bounds:
    with suppress(TypeError, ValueError):
        ends = zip(pair, (-np.inf, np.inf), strict=True)
        low, high = (np.array(default if end is None else end, float) for end, default in ends)
        if np.all(low < high):
            return low, high
    raise InputError(
        f"bounds[{name!r}] must be (low, high) with low < high and None for an open end, not "
        f"{pair!r}. To hold a parameter at one value, use fixed."
    )


def read_transform(name: str, transform: Any) -> str | None:
    """Return None for the natural scale, which overrides a built-in curve's default."""
    if isinstance(transform, str | None) and transform in (None, "identity", *TRANSFORM_DOMAINS):
        return None if transform == "identity" else transform
    raise InputError(f"transforms[{name!r}] must be 'log', 'logit' or None, not {transform!r}.")


def describe_domain_violation(
    name: str, transform: str, options: Mapping[str, Mapping[str, Any]]
) -> str | None:
    """Return a message if one of `options` puts `name` outside the domain of its `transform`."""
    low, high = TRANSFORM_DOMAINS[transform]
    for option, values in options.items():
        if (value := values.get(name)) is None:
            continue
        if option == "bounds":  # an open end means the end of the domain
            lower, upper = value
            is_outside = (np.isfinite(lower) & (lower < low)) | (lower >= high)
            is_outside = is_outside | (np.isfinite(upper) & (upper > high)) | (upper <= low)
            value = f"({lower}, {upper})"
        else:
            is_outside = (value <= low) | (value >= high)
        if np.any(is_outside):
            return (
                f"{option}[{name!r}] is {value}, outside the domain ({low:g}, {high:g}) of its "
                f"{transform!r} transform. Give it on the natural scale."
            )
    return None


def _read_floats(option: str, value: Any) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if not np.iscomplexobj(value):
            return np.array(value, dtype=float)
    raise InputError(f"{option} must be a number or an array of numbers, not {value!r}.")
