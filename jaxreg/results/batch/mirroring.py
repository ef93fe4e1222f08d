"""Keeps each member of `Fits` consistent with the member of the model's `Fit`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from jaxreg.results.capabilities import UnavailableError
from jaxreg.results.fit import Fit


def mirrors[Method: Callable[..., Any]](*dependencies: str) -> Callable[[Method], Method]:
    """Return a decorator for a member of `Fits` that has a namesake in `Fit`.

    The member is unavailable if the model's `Fit` overrides the namesake or one of its
    `dependencies`, and declares no `batch_type` that does the same. A new model then gets an
    error, and never the numbers of another model.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call_if_mirrored(self: Any, /, *arguments: Any, **options: Any) -> Any:
            check_mirrored(self._fit_type, method.__name__, *dependencies)
            return method(self, *arguments, **options)

        return cast(Method, call_if_mirrored)

    return decorate


def check_mirrored(fit_type: type[Fit], member: str, *dependencies: str) -> None:
    mirrored = next(base for base in fit_type.__mro__ if "batch_type" in vars(base))
    for name in (member, *dependencies):
        if getattr(fit_type, name, None) is not getattr(mirrored, name, None):
            raise create_single_fit_error(member)


def create_single_fit_error(member: str) -> UnavailableError:
    reason = f"this model computes it for one data set at a time. Use fits[key].{member}"
    return UnavailableError(member, reason)
