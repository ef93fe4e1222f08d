"""Classifying code as a known library's, another installed package's, or the user's."""

import site
import sys
import sysconfig
from types import FunctionType, ModuleType
from typing import Any, Literal

Origin = Literal["library", "installed", "user"]

_STANDARD_PATH = sysconfig.get_path("stdlib")
_INSTALLED_PATHS = (*site.getsitepackages(), site.getusersitepackages())
# These hold none of the user's configuration, and their private state differs between processes.
_LIBRARIES = frozenset(
    "diffrax equinox formulaic jax jaxlib jaxreg lineax matplotlib numba numpy optax optimistix "
    "pandas patsy polars pyarrow scipy sklearn statsmodels".split()
)


def get_module_name(value: Any) -> str:
    """Return the name of a module, or of the one that defines a function or class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # `functools.wraps` overwrites `__module__`
        return str(value.__globals__.get("__name__", value.__module__))
    return str(getattr(value, "__module__", None))


def get_package_name(value: Any) -> str:
    return get_module_name(value).partition(".")[0]


def get_origin(value: Any) -> Origin:
    """Classify a module, function or class. "installed" is any other package in site-packages."""
    package = get_package_name(value)
    if package in _LIBRARIES:
        return "library"
    module = value if isinstance(value, ModuleType) else sys.modules.get(get_module_name(value))
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    if package != "__main__" and path.startswith(_INSTALLED_PATHS):
        return "installed"
    is_standard = package in sys.stdlib_module_names and (not path or _STANDARD_PATH in path)
    return "library" if is_standard else "user"
