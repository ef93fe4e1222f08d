"""Errors for the members that have no meaning for several responses or a complex one."""

from collections.abc import Callable
from typing import Any

from jaxreg.errors import InputError
from jaxreg.results.capabilities import UnavailableError

ONE_MEAN_REASON = "it needs one real response a row, and this fit has several or a complex one"


def reject_member(name: str, reason: str = ONE_MEAN_REASON) -> Callable[..., Any]:
    """Return a method that raises an error about the member `name`."""

    def raise_unavailable(self: Any, *arguments: Any, **options: Any) -> Any:
        raise UnavailableError(name, reason)

    return raise_unavailable


def check_cov_type(cov: Any) -> None:
    if isinstance(cov, str) and cov.startswith("HAC"):
        raise InputError(
            "cov='HAC' needs one series, not several responses or a complex one. Give cluster= "
            "with a label for each block of rows."
        )
