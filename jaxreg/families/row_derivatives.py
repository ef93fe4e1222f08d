"""Derivatives of each row's loss, by automatic differentiation."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.families.family import Family, Rows
from jaxreg.tracing.derivatives import differentiate_elementwise
from jaxreg.tracing.staging import run_traced


def trace_by_row[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `traced`, for a function of a static value and `Rows` that treats rows independently.

    The NumPy tier traces it on one row, so that the trace serves any number of rows.
    """

    @wraps(function)
    def call_by_row(static: Any, rows: Rows) -> Any:
        if not xp.is_on_host():
            return function(static, rows)
        fields = {name: getattr(rows, name) for name in ("y", "eta", "weights", "trials")}
        vectors = {name: values for name, values in fields.items() if getattr(values, "ndim", 0)}
        return xp.vmap(lambda row: run_traced(function, static, rows._replace(**row)))(vectors)

    return call_by_row  # type: ignore[return-value]


def _differentiate[T](function: Callable[[Rows], T], rows: Rows, name: str) -> tuple[T, T]:
    """Return `function(rows)` and its elementwise derivative in the field `name`."""
    fields: Any = rows._asdict()
    return differentiate_elementwise(lambda x: function(Rows(**fields | {name: x})), fields[name])


@trace_by_row
def compute_loss_and_slope(family: Family, rows: Rows) -> tuple[Array, Array]:
    return _differentiate(family.compute_loss, rows, "eta")


@trace_by_row
def compute_slope(family: Family, rows: Rows) -> Array:
    """Return the loss's derivative in eta."""
    return compute_loss_and_slope(family, rows)[1]


@trace_by_row
def compute_loss_derivatives(family: Family, rows: Rows) -> tuple[Array, Array, Array]:
    """Return the loss, and its first and second derivatives in eta."""
    values, tangents = _differentiate(partial(compute_loss_and_slope, family), rows, "eta")
    return *values, tangents[1]


@trace_by_row
def compute_information(family: Family, rows: Rows) -> Array:
    """Return the expected second derivative. It is zero for a mean on an edge of the support."""
    information = family.compute_information(rows)
    if family.is_least_squares(rows.link):
        return information
    return xp.where(information < xp.inf, information, 0)


@trace_by_row
def compute_shape_slope(family: Family, rows: Rows) -> Array:
    return _differentiate(family.compute_loss, rows, "shape")[1]


@trace_by_row
def compute_shape_derivatives(family: Family, rows: Rows) -> tuple[Array, Array, Array]:
    """Return ∂loss/∂shape, ∂²loss/∂shape² and ∂²loss/∂shape∂eta."""
    slope = partial(compute_shape_slope, family)
    return *_differentiate(slope, rows, "shape"), _differentiate(slope, rows, "eta")[1]
