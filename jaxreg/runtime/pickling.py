"""Pickling objects that hold lambdas and closures, also through the standard `pickle`."""

import copy
import io
import pickle
import sys
from functools import cache
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any

import jax

from jaxreg.tracing.code_origins import get_module_name, get_origin
from jaxreg.tracing.functions import TracedFunction
from jaxreg.tracing.lazy_evaluation import LAZY_IMPORT, copy_without_annotations

_CACHED_FUNCTION: Any = type(cache(len))  # pickled by name, which a local function lacks
_NAMED_TYPES: Any = (FunctionType, type, ModuleType, _CACHED_FUNCTION)


class Picklable:
    """A base class whose attributes are serialized by cloudpickle, under any pickler."""

    def __getstate__(self) -> dict[str, Any]:
        return _State(vars(self))


class _State(dict):
    def __reduce__(self) -> tuple:
        return pickle.loads, (dumps(self),)

    def __deepcopy__(self, memo: dict) -> dict:
        """A copy shares the functions, so that it too sees their globals change."""
        return copy.deepcopy(dict(self), memo)


def dumps(state: Any, visited: list[Any] | None = None, by_value: bool = False) -> bytes:
    """Pickle with cloudpickle, extended to JAX objects, cached functions and lazy imports.

    `visited` receives the functions, classes and modules that are not a known library's. With
    `by_value`, the user's are pickled by value even if they can be imported.
    """
    import cloudpickle

    registered: list[ModuleType] = []

    def record_visit(value: Any) -> None:
        origin, module = get_origin(value), sys.modules.get(get_module_name(value))
        if visited is not None and origin != "library":
            visited.append(value)
        is_new = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        if by_value and origin == "user" and module and is_new:
            cloudpickle.register_pickle_by_value(module)
            registered.append(module)

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if visited is not None and isinstance(value, _NAMED_TYPES):
                record_visit(value)
            if isinstance(value, _State):  # one stream for all, so shared objects stay shared
                return dict, (), None, None, iter(value.items())
            if isinstance(value, TracedFunction):  # fail when saving, and not only when loading
                retrace, arguments = value.__reduce__()
                retrace(*arguments)
            if isinstance(value, _CACHED_FUNCTION) and (
                "<locals>" in value.__qualname__ or (by_value and get_origin(value) == "user")
            ):
                return cache, (value.__wrapped__,)
            if isinstance(value, jax.custom_vjp):  # whose constructor requires a function
                return object.__new__, (type(value),), vars(value)
            if isinstance(value, LAZY_IMPORT):
                return itemgetter(0), ([value.resolve()],)
            try:
                return super().reducer_override(value)
            except NameError:  # cloudpickle evaluates annotations
                if not isinstance(value, FunctionType):
                    raise
                return super().reducer_override(copy_without_annotations(value))

    try:
        Pickler(file := io.BytesIO()).dump(state)
    finally:
        for module in registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
