"""Digests that identify a program in every process.

Serialization is strict. A value that it does not understand completely, or that embeds a user's
data, has no digest, and so its program never reaches the disk.
"""

import dataclasses
import enum
import functools
import hashlib
import sys
import types
from typing import Any

import jax
import numpy as np
from jax.extend import core

# Their code is identified by `caching.environment`, or by their version.
_VERSIONED_PACKAGES = ("jaxreg", "jax", "jaxlib", "diffrax", "equinox", "lineax", "optimistix")
_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, types.EllipsisType)


class UnserializableKeyError(Exception):
    """A key has no digest."""


def compute_key_digest(key: Any) -> str | None:
    try:
        return hashlib.sha256(repr(serialize_key(key)).encode()).hexdigest()
    except (UnserializableKeyError, RecursionError):
        return None


def serialize_key(value: Any) -> Any:
    """Return nested tuples and lists of plain values.

    A jaxreg class may define `get_cache_key()` to replace its fields, and `embeds_data` to opt out.
    """
    kind = type(value)
    if kind in _PLAIN_TYPES:
        return value
    if kind is tuple or kind is list:
        return [serialize_key(item) for item in value]
    if kind is dict:
        return "dict", serialize_key(list(value.items()))
    if isinstance(value, np.generic | np.dtype):
        return "numpy", repr(value)
    if isinstance(value, type):
        is_builtin = value.__module__ in ("builtins", "numpy")
        return (value.__module__, value.__name__) if is_builtin else _serialize_name(value)
    if kind is jax.tree_util.PyTreeDef:
        return "tree", serialize_key((value.node_data(), value.children()))
    if kind is functools.partial:
        return "partial", serialize_key((value.func, value.args, value.keywords))
    if kind is types.MethodType:
        return "method", serialize_key((value.__func__, value.__self__))
    if kind is types.FunctionType:
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        code, name = value.__code__, _serialize_name(value)
        if getattr(sys.modules[value.__module__], value.__qualname__, None) is value:
            return name
        return name, code.co_firstlineno, code.co_code, serialize_key((closure, value.__defaults__))
    if isinstance(value, core.Primitive):
        return _serialize_primitive(value)
    return _serialize_name(kind), _serialize_fields(value)


def _serialize_fields(value: Any) -> Any:
    kind = type(value)
    if hasattr(kind, "embeds_data") and value.embeds_data:
        raise UnserializableKeyError(f"{kind.__name__} embeds data")
    if hasattr(kind, "get_cache_key"):
        return serialize_key(value.get_cache_key())
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, tuple):
        return serialize_key(list(value))
    if dataclasses.is_dataclass(kind):
        return serialize_key([getattr(value, field.name) for field in dataclasses.fields(kind)])
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib") and not isinstance(value, jax.Array):
        if isinstance(getattr(value, "params", None), dict):  # a high-level primitive
            return serialize_key(value.params)
        if not callable(value) and " at 0x" not in (text := repr(value)):  # shardings and layouts
            return text
    raise UnserializableKeyError(f"{kind.__name__} has no serialization")


def _serialize_name(value: Any) -> tuple:
    # `functools.wraps` copies `__module__`, so a function's globals tell where its code is.
    namespace = getattr(value, "__globals__", {"__name__": value.__module__})
    package = str(namespace.get("__name__")).partition(".")[0]
    if package not in _VERSIONED_PACKAGES or value.__module__ not in sys.modules:
        raise UnserializableKeyError(f"{value.__qualname__} is not from a known package")
    return value.__module__, value.__qualname__, _get_version(package)


def _get_version(package: str) -> str | None:
    return getattr(sys.modules[package], "__version__", None)


def _serialize_primitive(primitive: Any) -> tuple:
    """A callback's target lives in the process, and a user's primitive has rules of its own."""
    if "callback" not in primitive.name and not primitive.name.startswith("debug"):
        for package in _VERSIONED_PACKAGES:
            if package in sys.modules and primitive in _find_primitives(package):
                return primitive.name, package, _get_version(package)
    raise UnserializableKeyError(f"the primitive {primitive.name} is not from a known package")


@functools.cache
def _find_primitives(package: str) -> frozenset:
    modules = (item for name, item in sys.modules.copy().items() if name.startswith(f"{package}."))
    return frozenset(
        value
        for module in modules
        for name, value in getattr(module, "__dict__", {}).copy().items()
        if name.endswith("_p") and isinstance(value, core.Primitive)
    )
