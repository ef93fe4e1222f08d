"""Sending a function to a worker so that it reads the same module globals there as here.

Pickle sends a module's functions by name, and the worker imports its own copy of the module. So a
payload carries a digest of what those names refer to. If the worker's differs, the caller sends
the user's modules by value.
"""

import importlib
import pickle
import sys
from collections.abc import Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from jaxreg.errors import InputError
from jaxreg.runtime.pickling import dumps
from jaxreg.tracing.code_origins import get_module_name, get_origin
from jaxreg.tracing.reachable_state import capture_state


class StaleModuleError(Exception):
    """A worker's module is missing, or differs from the caller's."""


class Payload(NamedTuple):
    """A pickled function, with a digest of the objects that the pickle refers to by name."""

    content: bytes
    references: tuple[tuple[str, str], ...]  # a module, and a qualified name in it or ""
    attribute_names: frozenset[str]
    digest: str


def pack_value(value: Any, visited: list[Any] | None = None, by_value: bool = False) -> bytes:
    try:
        return dumps(value, visited, by_value)
    except Exception as error:
        raise InputError(
            f"Your functions cannot be sent to the executor's workers: {error}. Open files, locks "
            "and connections inside a function, not around it."
        ) from error


def pack_function(function: Any, by_value: bool = False) -> Payload:
    visited: list[Any] = []
    content = pack_value(function, visited, by_value)
    state = capture_state(visited)
    imported = [item for item in visited if not (by_value and get_origin(item) == "user")]
    located = map(_locate_object, (*imported, *state.imported_modules))
    references = tuple(dict.fromkeys(filter(None, located)))
    return Payload(content, references, state.names, _hash_references(references, state.names))


def unpack_function(payload: Payload) -> Any:
    try:
        digest = _hash_references(payload.references, payload.attribute_names)
    except (ImportError, AttributeError):
        digest = None
    if digest != payload.digest:
        raise StaleModuleError(", ".join(dict.fromkeys(name for name, _ in payload.references)))
    return pickle.loads(payload.content)


def _locate_object(value: Any) -> tuple[str, str] | None:
    """Return the module and qualified name, or None if cloudpickle always sends it by value."""
    module_name = get_module_name(value)
    reference = module_name, "" if isinstance(value, ModuleType) else value.__qualname__
    if module_name == "__main__" or module_name not in sys.modules:
        return None
    try:
        return reference if _resolve_reference(*reference) is value else None
    except AttributeError:
        return None


def _resolve_reference(module_name: str, name: str) -> Any:
    module = sys.modules.get(module_name) or importlib.import_module(module_name)
    return attrgetter(name)(module) if name else module


def _hash_references(references: Sequence[tuple[str, str]], names: frozenset[str]) -> str:
    objects = [_resolve_reference(*reference) for reference in references]
    return capture_state(objects, names).tree.digest
