"""The part of a library's object that determines its behavior, without its caches."""

import copyreg
import functools
import io
import itertools
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))


def get_library_state(value: Any) -> Any:
    """Return plain values and other objects that stand for `value`.

    If its state cannot be read, the exception that pickling it raises is propagated.
    """
    if _is_stateless(value):
        return None
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, np.ufunc) and value.__name__.endswith("(vectorized)"):
        raise TypeError("np.frompyfunc hides its function")
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.cached_property):
        return value.func
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getdata(value), np.ma.getmaskarray(value)
    package = type(value).__module__.partition(".")[0]
    if package == "pandas" and (state := _get_pandas_state(value)) is not None:
        return state
    if package == "scipy" and (state := _get_distribution_state(value)) is not None:
        return state
    if package in ("jaxreg", "statsmodels") and (state := _get_fit_state(value)) is not None:
        return state
    if package == "jaxreg" and hasattr(type(value), "fingerprint"):  # a trace
        return value.fingerprint
    is_method_wrapper = isinstance(value, staticmethod | classmethod)
    if is_method_wrapper or "__wrapped__" in getattr(value, "__dict__", ()):
        return value.__wrapped__
    return _reduce_object(value)


def _is_stateless(value: Any) -> bool:
    """The global random generators count too, because a study seeds them for each call."""
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    samplers: Any = (np.random.random, random.random)
    singletons = (sys.stdout, sys.stderr, *(sampler.__self__ for sampler in samplers))
    return is_output or isinstance(value, _LOCK_TYPES) or any(value is item for item in singletons)


def _get_pandas_state(value: Any) -> Any:
    """A table's pickle depends on how its columns lie in memory."""
    pd = sys.modules["pandas"]
    if isinstance(value, pd.DataFrame):
        return value.columns, value.index, [column.array for _, column in value.items()]
    if isinstance(value, pd.Series):
        return value.name, value.index, value.array
    if isinstance(value, pd.Categorical):
        return value.categories, value.ordered, value.codes
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return str(value.dtype), np.asarray(value)
    return None


def _get_distribution_state(value: Any) -> Any:
    """The pickle of a SciPy distribution holds its documentation, which varies by version."""
    if hasattr(value, "dist") and hasattr(value, "kwds"):
        return value.dist, value.args, value.kwds
    if type(value).__name__ == f"{getattr(value, 'name', None)}_gen":
        return value.name, value.a, value.b
    return None


def _get_fit_state(value: Any) -> Any:
    """A fit fills caches as its attributes are read."""
    for name in ("stderr", "bse"):
        if hasattr(value, name) and hasattr(value, "params"):
            return value.params, getattr(value, name)
    return None


def _reduce_object(value: Any) -> Any:
    reducer = copyreg.dispatch_table.get(type(value))  # for ufuncs and regular expressions
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if len(parts) > 2 and isinstance(parts[2], dict):
        parts[2] = {
            name: item
            for name, item in parts[2].items()
            if not isinstance(getattr(type(value), str(name), None), functools.cached_property)
        }
    return parts
