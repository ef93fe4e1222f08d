"""Removing tracers and proxies that a function has stored, as one that caches its last call does.

They would break its later calls, including those that the user makes.
"""

from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import jax

from jaxreg.tracing.code_origins import get_origin
from jaxreg.tracing.foreign.closures import list_reachable
from jaxreg.tracing.foreign.proxy import ArrayProxy

_MISSING = object()


class SavedState:
    """Shallow copies of the variables, attributes and containers that a function can assign to."""

    def __init__(self, function: Any) -> None:
        self._dicts: list[tuple[dict, dict]] = []
        self._lists: list[tuple[list, list]] = []
        self._cells: list[tuple[CellType, Any]] = []
        for value in list_reachable(function):
            self._save(value.__self__ if type(value) is MethodType else value)

    def _save(self, value: Any) -> None:
        if isinstance(value, list):
            self._lists.append((value, list(value)))
        elif isinstance(value, dict):
            self._dicts.append((value, dict(value)))
        elif type(value) is FunctionType:
            if get_origin(value) == "user":
                self._save(value.__dict__)
                self._save(value.__globals__)
                for cell in value.__closure__ or ():
                    with suppress(ValueError):  # an empty cell
                        self._cells.append((cell, cell.cell_contents))
        elif get_origin(type(value)) == "user":
            self._save(getattr(value, "__dict__", None))

    def discard_leaks(self) -> bool:
        """Restore whatever now holds a tracer or a proxy, and return True if anything did."""
        has_leak = False
        for current, saved in self._dicts:
            changed = [
                k for k, value in list(current.items()) if value is not saved.get(k, _MISSING)
            ]
            if any(_has_placeholder(current[key]) for key in changed):
                has_leak = True
                for key in changed:  # all of them, since a cached value belongs to its arguments
                    if key in saved:
                        current[key] = saved[key]
                    else:
                        del current[key]
        for items, saved_items in self._lists:
            replaced = [new for new, old in zip(items, saved_items, strict=False) if new is not old]
            if _has_placeholder([*replaced, *items[len(saved_items) :]]):
                items[:], has_leak = saved_items, True
        for cell, value in self._cells:
            if cell.cell_contents is not value and _has_placeholder(cell.cell_contents):
                cell.cell_contents, has_leak = value, True
        return has_leak


def _has_placeholder(value: Any) -> bool:
    if issubclass(type(value), ArrayProxy | jax.core.Tracer):
        return True
    if isinstance(value, dict):
        return any(map(_has_placeholder, value.values()))
    return isinstance(value, tuple | list) and any(map(_has_placeholder, value))
