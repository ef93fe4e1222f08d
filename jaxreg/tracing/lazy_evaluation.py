"""Python's lazily evaluated annotations and imports, as they occur in a user's function."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

LAZY_IMPORT: Any = getattr(types, "LazyImportType", ())  # from Python 3.15
_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # GPU checks also run on older CUDA images
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = Format.STRING


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without evaluating annotations, whose names may be undefined."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS)


def copy_without_annotations(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    return copy
