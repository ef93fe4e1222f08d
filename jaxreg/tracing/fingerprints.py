"""Digests that are the same in every process. Stored studies hold them, so they cannot change."""

import builtins
import dataclasses
import functools
import hashlib
import re
import sysconfig
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxreg.tracing.bytecode import list_instructions
from jaxreg.tracing.jaxprs import is_key
from jaxreg.tracing.lazy_evaluation import LAZY_IMPORT

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LEAF_TYPES = (type(None), int, float, str, np.generic, np.ndarray, jax.Array)
# Not every mapping: os.environ, for one, differs between processes.
_DICT_TYPES: Any = (dict, getattr(builtins, "frozendict", dict))


def compute_digest(value: Any) -> str:
    """Return a digest of nested tuples, lists, sets, arrays and objects with a faithful `repr`."""
    hasher = hashlib.sha256()

    def update_hash(value: Any) -> None:
        if isinstance(value, jax.Array) and is_key(value):
            value = jax.random.key_data(value)
        if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
            value = (str(value.dtype), value.shape, np.asarray(value).tobytes())
        if isinstance(value, set | frozenset):
            value = sorted(map(repr, value))
        if isinstance(value, tuple | list):
            hasher.update(b"(")
            for item in value:
                update_hash(item)
            hasher.update(b")")
        else:
            if not isinstance(value, bytes):  # addresses differ between processes
                value = re.sub(r" at 0x\w+", "", repr(value)).encode(errors="backslashreplace")
            hasher.update(b"%d:%b" % (len(value), value))

    update_hash(value)
    return hasher.hexdigest()[:32]


def compute_code_digest(function: Any, call_function: Callable[[], Any] = lambda: None) -> str:
    """Return the digest of a function's bytecode and values, in the format of release 0.2.0.

    It misses the attributes of modules and of most objects, which `reachable_state` includes.
    Containers that change during `call_function()`, such as counters, are left out.
    """
    before, after = _CodeEncoder(set()), _CodeEncoder(set())
    before.encode(function)
    call_function()
    after.encode(function)
    changed_ids = {key for key, _ in after.digests.items() - before.digests.items()}
    return compute_digest(_CodeEncoder(changed_ids).encode(function))


class _CodeEncoder:
    """Encodes a function and the values that it reads as nested lists, for `compute_digest`."""

    def __init__(self, skipped_ids: set[int]) -> None:
        self._visited_ids = skipped_ids
        self.digests: dict[int, str] = {}  # of containers, by id

    def encode(self, value: Any) -> Any:
        if isinstance(value, _LEAF_TYPES):
            return value
        if isinstance(value, LAZY_IMPORT):  # the same before its first use as after
            with suppress(ImportError):
                return self.encode(value.resolve())
        if isinstance(value, tuple):
            return list(map(self.encode, value))
        if isinstance(value, functools.partial):
            return self.encode((value.func, value.args, tuple(value.keywords.items())))
        if id(value) in self._visited_ids:
            return type(value).__name__
        self._visited_ids.add(id(value))
        if isinstance(value, types.FunctionType):
            return self._encode_function(value)
        if isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            attributes = getattr(value, "__dict__", {})
            items: Any = [(name, item) for name, item in attributes.items() if name[0] != "_"]
        elif isinstance(value, (_DICT_TYPES, list)):
            items = value if isinstance(value, list) else value.items()
        elif hasattr(type(value), "to_numpy"):  # a table
            items = [np.asarray(value.to_numpy()).astype(str)]
        else:
            return type(value).__name__
        encoded = self.encode(tuple(items))
        self.digests[id(value)] = compute_digest(encoded)
        return encoded

    def _encode_function(self, function: types.FunctionType) -> Any:
        code = function.__code__
        if code.co_filename.startswith(_LIBRARY_PATHS):
            return function.__module__, function.__qualname__
        instructions, scope = list_instructions(code), function.__globals__
        assigned = {name for op, name in instructions if op in ("STORE_GLOBAL", "STORE_DEREF")}
        variables = {name: scope.get(name) for op, name in instructions if op == "LOAD_GLOBAL"}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variables[name] = cell.cell_contents
        read_only = tuple(item for name, item in variables.items() if name not in assigned)
        defaults = function.__defaults__, function.__kwdefaults__
        return instructions, self.encode((read_only, *defaults))
