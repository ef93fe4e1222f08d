"""Reading xarray Datasets. xarray is imported only by code that already holds one."""

import math
import sys
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data.column_lookup import create_missing_column_error
from jaxreg.errors import InputError, format_values


def is_data_array(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def list_variable_names(dataset: Any) -> list[str]:
    """Return the names of the variables, the coordinates, and the dimensions without one."""
    return list(dict.fromkeys(map(str, (*dataset.variables, *dataset.sizes))))


def align_variables(dataset: Any, names: Collection[str]) -> dict[str, np.ndarray]:
    """Return those of `names` that `dataset` has, as arrays that broadcast against each other."""
    variables = [dataset[name] for name in names if name in list_variable_names(dataset)]
    widest = max(dataset.data_vars.values(), key=lambda array: array.ndim, default=dataset)
    order = dict.fromkeys((*widest.dims, *dataset.sizes))  # that of the response, if it is there
    dims = [dim for dim in order if any(dim in array.dims for array in variables)]
    return {array.name: array.variable.set_dims(dims).values for array in variables}


class Cube(NamedTuple):
    """A Dataset's response, with its dimensions divided into those of a fit and of the batch."""

    dataset: Any
    fit_dims: tuple[Hashable, ...]
    batch_dims: tuple[Hashable, ...]

    @classmethod
    def read(cls, dataset: Any, response_names: Sequence[str], dims: Any = None) -> "Cube":
        """One fit covers `dims`; by default all dimensions of the responses."""
        responses = [_get_variable(dataset, name) for name in response_names]
        all_dims = tuple(dict.fromkeys(dim for response in responses for dim in response.dims))
        if dims is None:
            return cls(dataset, all_dims, ())
        dims = tuple(dims) if isinstance(dims, list | tuple) else (dims,)
        if not dims or any(dims.count(dim) > 1 or dim not in all_dims for dim in dims):
            raise InputError(
                f"dims must name distinct dimensions of the response {response_names[0]!r}, which "
                f"are {format_values(all_dims)}; got {list(dims)}."
            )
        if len(dims) == len(all_dims):
            raise InputError(
                f"dims names every dimension of the response {response_names[0]!r}, which leaves "
                "one data set. Use fit()."
            )
        return cls(dataset, dims, tuple(dim for dim in all_dims if dim not in dims))

    @property
    def batch_sizes(self) -> dict[Hashable, int]:
        return {dim: self.dataset.sizes[dim] for dim in self.batch_dims}

    def read_columns(
        self, names: Collection[str], full_names: Collection[str], flatten: bool
    ) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return arrays over `fit_dims`, and the names of those without an axis of data sets.

        The columns `full_names` are broadcast to the whole shape. With `flatten` all are, and
        `fit_dims` become one axis.
        """
        columns, shared_names, sizes = {}, [], self.dataset.sizes
        for name in names:
            variable = _get_variable(self.dataset, name).variable
            if extra := [d for d in variable.dims if d not in (*self.batch_dims, *self.fit_dims)]:
                raise InputError(
                    f"Variable {name!r} has the dimensions {format_values(extra)}, which the "
                    "response lacks."
                )
            is_stacked = not set(variable.dims).isdisjoint(self.batch_dims)
            is_full = flatten or name in full_names or len(self.fit_dims) == 1
            fit_sizes = {d: sizes[d] if is_full or d in variable.dims else 1 for d in self.fit_dims}
            values = variable.set_dims((self.batch_sizes if is_stacked else {}) | fit_sizes).values
            shape = (math.prod(fit_sizes.values()),) if flatten else tuple(fit_sizes.values())
            columns[name] = values.reshape((-1,) * is_stacked + shape)
            shared_names += [name] * (not is_stacked)
        return columns, shared_names

    def read_start(self, start: Any) -> Any:
        """Return `start` with each DataArray as an array with a leading axis of data sets."""
        if not isinstance(start, Mapping):
            return start
        return {
            name: self._stack_start(name, value) if is_data_array(value) else value
            for name, value in start.items()
        }

    def create_labels(self) -> Any:
        """Return the pandas index of the data sets."""
        import pandas as pd

        indexes = [self.dataset.get_index(dim).to_flat_index() for dim in self.batch_dims]
        if len(indexes) == 1:
            return indexes[0].rename(self.batch_dims[0])
        return pd.MultiIndex.from_product(indexes, names=self.batch_dims)

    def create_template(self) -> Any:
        """Return a DataArray over the batch dimensions with their coordinates, and no data."""
        import xarray as xr

        unused = [dim for dim in self.dataset.sizes if dim not in self.batch_dims]
        coordinates = self.dataset.coords.to_dataset().drop_dims(unused, errors="ignore")
        zeros = np.broadcast_to(np.int8(0), tuple(self.batch_sizes.values()))
        return xr.DataArray(zeros, coordinates.copy(deep=True).coords, self.batch_dims)

    def _stack_start(self, name: str, array: Any) -> np.ndarray:
        if set(array.dims).isdisjoint(self.batch_dims):
            return array.values
        own_sizes = {dim: size for dim, size in array.sizes.items() if dim not in self.batch_dims}
        try:
            for dim in self.batch_dims:
                is_labelled = dim in array.indexes and dim in self.dataset.indexes
                if is_labelled and not array.indexes[dim].equals(self.dataset.indexes[dim]):
                    array = array.sel({dim: self.dataset.indexes[dim].values})
            values = array.variable.set_dims(self.batch_sizes | own_sizes).values
            return values.reshape(math.prod(self.batch_sizes.values()), *own_sizes.values())
        except (KeyError, ValueError):
            raise InputError(
                f"start[{name!r}] does not have a value for every coordinate of the dimensions "
                f"{format_values(self.batch_dims)}."
            ) from None


def _get_variable(dataset: Any, name: str) -> Any:
    if name not in (names := list_variable_names(dataset)):
        raise create_missing_column_error(name, names)
    return dataset[name]
