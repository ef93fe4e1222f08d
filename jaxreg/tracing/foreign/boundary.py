"""The point at which jaxreg's traced code calls a user's function."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

# Takes the user's function, its positional arguments and its keyword arguments.
type Adapter = Callable[[Callable[..., Any], tuple, dict[str, Any]], Any]


class _State(threading.local):
    adapter: Adapter | None = None


_STATE = _State()


def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`, where the arguments may be pytrees of tracers.

    Under `trace_mean` or `trace_user_function`, `function` need not be written with JAX. One of
    jaxreg's own functions is called directly, so that it may wrap a further `call_function`.
    """
    if _STATE.adapter is None or _is_internal(function):
        return function(*args, **kwargs)
    return call_adapted(function, *args, **kwargs)


def call_adapted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Like `call_function`, but treat `function` as the user's even if jaxreg defines it."""
    adapter = _STATE.adapter or call_directly
    with use_adapter(None):
        return adapter(function, args, kwargs)


def call_directly(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The adapter of a JAX function."""
    return function(*args, **kwargs)


@contextmanager
def use_adapter(adapter: Adapter | None) -> Iterator[None]:
    previous, _STATE.adapter = _STATE.adapter, adapter
    try:
        yield
    finally:
        _STATE.adapter = previous


def _is_internal(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    # `functools.wraps` copies `__module__`, but not the globals.
    namespace = getattr(function, "__globals__", {"__name__": type(function).__module__})
    return str(namespace.get("__name__")).partition(".")[0] == "jaxreg"
