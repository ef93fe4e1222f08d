"""The exceptions and the warning that jaxreg raises."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

import numpy as np

# NumPy's `errstate` and `cached_property` put their frames between those of this package.
_INTERNAL_PATHS = tuple(os.path.dirname(path) + os.sep for path in (__file__, np.__file__))
_INTERNAL_PATHS += (functools.__file__.removesuffix(".py"),)


class InputError(ValueError):
    """The data or an argument cannot be used. The message says what to change."""


class FitError(RuntimeError):
    """A single fit found no estimate.

    Attributes
    ----------
    status : str
        ``"iteration_limit"``, ``"non_finite"`` or ``"too_few_rows"``.
    params : pandas.Series or None
        The last iterate.
    """

    def __init__(self, message: str, status: str = "", params: Any = None) -> None:
        super().__init__(message)
        self.status, self.params = status, params


class FitWarning(UserWarning):
    """A fit's status is not "converged", or some of its results are undefined."""


def warn_fit(message: str) -> None:
    """Issue a `FitWarning` that points at the user's call."""
    warnings.warn(message, FitWarning, skip_file_prefixes=_INTERNAL_PATHS)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        *first, last = map(repr, choices)
        raise InputError(f"{name} must be {', '.join(first)} or {last}, not {value!r}.")


def format_list(values: Collection[Any], limit: int = 20, show: Callable[[Any], str] = str) -> str:
    """Join at most `limit` values for a message, and count the others."""
    text = ", ".join(map(show, islice(values, limit)))
    return text if len(values) <= limit else f"{text} and {len(values) - limit:,} more"


def format_values(values: Collection[Any]) -> str:
    return format_list(values, show=repr) or "none"


def import_extra(module: str, extra: str, feature: str) -> Any:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} need {module.partition('.')[0]}. In a clone of jaxreg, run: "
            f'pip install ".[{extra}]"'
        ) from error
