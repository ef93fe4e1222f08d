"""Converts the data arguments of SciPy's `curve_fit` to the columns of a model."""

import copy
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.data.column_lookup import as_mapping, is_column
from jaxreg.data.masks import fill_masked
from jaxreg.errors import InputError
from jaxreg.tracing.config import use_config
from jaxreg.tracing.functions import explain_failure


class CurveData(NamedTuple):
    columns: dict[str, np.ndarray]  # xdata with its rows first, ydata, and perhaps weights
    leading_shape: tuple[int, ...]  # the axes of xdata that the function expects before its rows
    opaque_xdata: tuple  # holds xdata if that has no row axis, and is otherwise empty
    cholesky: np.ndarray | None  # of the covariance of ydata, which has been whitened by it

    @classmethod
    def read(cls, curve: Callable, xdata: Any, ydata: Any, sigma: Any, can_omit: bool) -> Self:
        """`curve` is a function of xdata alone. With `can_omit`, rows with NaN are dropped."""
        x, y = _convert_xdata(xdata), convert_to_floats("ydata", ydata)
        if y.size == 1:  # SciPy broadcasts it
            y = np.full(_count_outputs(curve, x), y.item())
        if y.ndim != 1 or not y.size:
            raise InputError(f"ydata has shape {y.shape}. Give one value a data point.")
        shape = x.shape if isinstance(x, np.ndarray) else ()
        leading_shape = shape[:-1] if shape[-1:] == y.shape else ()
        opaque_xdata: tuple = ()
        if leading_shape:
            rows = np.moveaxis(x, -1, 0).reshape(len(y), -1)
        elif shape[:1] == y.shape:
            rows = x
        else:
            rows, opaque_xdata = np.arange(len(y), dtype=float), (x,)
        sigma = None if sigma is None else _convert_sigma(sigma, len(y))
        if _has_nan({"xdata": x if shape else rows, "ydata": y}, can_omit):
            if opaque_xdata:
                raise InputError("To omit NaN, xdata must be an array with one entry a point.")
            is_complete = ~(np.isnan(y) | np.isnan(rows).reshape(len(y), -1).any(axis=1))
            rows, y = rows[is_complete], y[is_complete]
            sigma = None if sigma is None else sigma[np.ix_(*[is_complete] * sigma.ndim)]
        columns, cholesky = {"xdata": rows, "ydata": y}, None
        if sigma is not None and sigma.ndim == 1:
            if not (is_valid := np.abs(sigma) > 1e-150).all():
                raise InputError(f"sigma must be positive, but contains {sigma[~is_valid][0]:g}.")
            columns["weights"] = sigma**-2.0
        elif sigma is not None:
            cholesky, columns["ydata"] = _whiten_response(sigma, y)
        return cls(columns, leading_shape, opaque_xdata, cholesky)

    @property
    def row_count(self) -> int:
        return len(self.columns["ydata"])


def convert_to_floats(name: str, values: Any) -> np.ndarray:
    """Missing and masked values become NaN. As in SciPy, times keep the unit of their dtype."""
    is_number_list = isinstance(values, list | tuple) and all(map(_is_number, values))
    is_number_array = type(values) is np.ndarray and values.dtype.kind in "fiub"
    if is_number_list or is_number_array or _is_number(values):
        return np.asarray(values, float)
    from jaxreg.data.conversion import convert_column, count_time_units  # imports pandas

    values = values[None] if getattr(values, "shape", None) == () else values
    if (counts := count_time_units(name, values)) is not None:
        return counts
    column = convert_column(name, values)
    if column.kind in ("text", "categorical"):
        raise InputError(f"{name} must hold numbers, but it is {column.kind}.")
    return column.values


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, np.timedelta64)


def _convert_xdata(xdata: Any) -> Any:
    if isinstance(xdata, list | tuple | range | np.ndarray | jax.Array):
        return convert_to_floats("xdata", xdata)
    if isinstance(xdata := as_mapping(xdata), Mapping):
        return {key: _convert_entry(key, value) for key, value in xdata.items()}
    return convert_to_floats("xdata", xdata) if is_column(xdata) else xdata


def _convert_entry(name: Any, value: Any) -> Any:
    """Return an entry of a table or dict as an array, if it is a column or has a mask."""
    if is_column(value):
        from jaxreg.data.conversion import unwrap_column  # imports pandas

        value = np.asarray(unwrap_column(name, value))
    value = fill_masked(value)
    has_times = isinstance(value, np.ndarray) and value.dtype.kind in "mM"
    return convert_to_floats(name, value) if has_times else value


@use_config()
def _count_outputs(curve: Callable[[Any], Any], x: Any) -> int:
    try:  # under a trace, so that a JAX function compiles nothing
        with np.errstate(all="ignore"):
            return jax.eval_shape(lambda: jnp.asarray(curve(copy.deepcopy(x)))).size
    except Exception as error:
        raise explain_failure("The mean function", error) from error


def _has_nan(arrays: dict[str, np.ndarray], can_omit: bool) -> bool:
    """Raise an error for infinite values, and for NaN unless `can_omit`."""
    non_finite_names = [name for name, values in arrays.items() if not np.isfinite(values).all()]
    for name in non_finite_names:
        if np.isinf(arrays[name]).any():
            raise InputError(f"{name} has an infinite value. Correct it, or drop that point.")
        if not can_omit:
            raise InputError(
                f"The input contains nan, in {name}. To drop those points, pass nan_policy='omit' "
                "and leave check_finite out."
            )
    return bool(non_finite_names)


def _convert_sigma(sigma: Any, row_count: int) -> np.ndarray:
    sigma = convert_to_floats("sigma", sigma)
    if sigma.size == 1:
        return np.full(row_count, sigma.item())
    if sigma.shape not in ((row_count,), (row_count, row_count)):
        raise InputError(
            f"sigma has shape {sigma.shape}. For {row_count} data points give one number, "
            f"{row_count} standard deviations, or a {row_count} × {row_count} covariance matrix."
        )
    return sigma


def _whiten_response(covariance: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.linalg import cholesky, solve_triangular  # slow to import

    try:
        lower = cholesky(covariance, lower=True)
    except ValueError:
        raise InputError("As a matrix, sigma must be finite and positive definite.") from None
    return lower, solve_triangular(lower, y, lower=True)
