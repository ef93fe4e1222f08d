"""The array namespace of all numerical code, with the names and semantics of `jax.numpy`.

Each function dispatches when it is called: to `host_functions`, `host_linalg` or `host_control`
in the NumPy tier, and otherwise to JAX. So one source runs untraced and also compiles.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import host_control, host_functions, host_linalg, jax_functions
from jaxreg.arrays.mode import MODE, UnsupportedOnHostError

inf, nan, pi = np.inf, np.nan, np.pi
float32, int32, int64, uint32, uint64 = np.float32, np.int32, np.int64, np.uint32, np.uint64


def is_on_host() -> bool:
    """Return True if operations run immediately in NumPy."""
    return MODE.on_host


def targets_numpy() -> bool:
    """Return True on the host and in traces for it, where fewer and larger operations are best."""
    return MODE.targets_numpy


def require_compilation(reason: str) -> None:
    """Make the calling function run as a compiled program."""
    if MODE.targets_numpy:
        raise UnsupportedOnHostError(reason)


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    on_jax = _find_function(name, jax_functions, jnp, jnp.linalg, jax.lax)
    on_host = _find_function(name, host_functions, host_linalg, host_control)

    def dispatch(*arguments: Any, **options: Any) -> Any:
        return (on_host if MODE.on_host else on_jax)(*arguments, **options)

    dispatch.__name__ = dispatch.__qualname__ = name  # so that it is pickled by name
    return globals().setdefault(name, dispatch)


def _find_function(name: str, *modules: Any) -> Any:
    for module in modules:
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"xp.{name} needs an implementation in {modules[0].__name__}.")


_LINALG_NAMES = ("cholesky", "eigh", "norm", "pinv", "qr", "solve")
linalg = SimpleNamespace(**{name: __getattr__(name) for name in _LINALG_NAMES})
