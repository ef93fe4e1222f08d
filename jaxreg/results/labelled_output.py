"""The estimates of a batch as an xarray Dataset."""

from typing import Any

import numpy as np

from jaxreg.errors import InputError, format_values
from jaxreg.report.types import DataFrame, Series


def convert_to_xarray(params: DataFrame, stderr: DataFrame, status: Series, template: Any) -> Any:
    """`template` is a DataArray with the coordinates of the data sets, or None for their labels."""
    try:
        import xarray as xr
    except ImportError:
        raise ImportError("to_xarray() needs xarray: pip install 'jaxreg[xarray]'") from None

    items = [(name, params[name].to_numpy()) for name in params]
    items += [(f"{name}_stderr", stderr[name].to_numpy()) for name in stderr]
    items.append(("status", status.to_numpy().astype(str)))
    positions = np.arange(len(status))
    if template is None:
        index = status.index.rename("dataset") if status.index.names == [None] else status.index
        # Combinations of labels that do not occur get NaN as their position.
        template = type(status)(positions, index).to_xarray()
        positions = np.nan_to_num(template.values, nan=-1).astype(int)
    names = [*{*template.dims, *template.coords}, *(name for name, _ in items)]
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(
            f"to_xarray() would have several variables or coordinates named "
            f"{format_values(repeated)}. Rename the parameter or the coordinate."
        )

    def arrange_values(values: np.ndarray) -> tuple:
        padded = np.append(values, "" if values.dtype.kind == "U" else np.nan)
        return template.dims, padded[positions].reshape(template.shape)

    return xr.Dataset({name: arrange_values(values) for name, values in items}, template.coords)
