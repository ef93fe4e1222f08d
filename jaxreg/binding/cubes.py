"""Fitting an xarray Dataset: as one data set, or with a fit for each point of some dimensions."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxreg.binding.batches import Batch, create_stacked_batch
from jaxreg.binding.interface import BindableModel
from jaxreg.binding.means import FormulaMean
from jaxreg.data.column_lookup import is_dataset
from jaxreg.data.labelled_arrays import Cube, is_data_array, list_variable_names
from jaxreg.data.observations import list_source_names
from jaxreg.errors import InputError


def read_dataset(
    model: BindableModel, dataset: Any, keywords: Mapping[str, Any], start_names: Collection[str]
) -> dict[str, np.ndarray]:
    """Return the columns of one fit to all of `dataset`."""
    cube = _create_cube(model, dataset, keywords, None)
    columns = _read_columns(model, cube, start_names)[0]
    if len(cube.fit_dims) == 1:  # any other variable can then serve as clusters or strata
        is_formula = isinstance(model.mean, FormulaMean)  # whose dot omits the coordinates
        variables = (cube.dataset.data_vars if is_formula else cube.dataset.variables).items()
        columns = {k: v.values for k, v in variables if v.dims == cube.fit_dims} | columns
    return columns


def is_stacked_dataset(model: BindableModel, dataset: Any, start: Any) -> bool:
    """Return True if the model's variables have the layout of stacked arrays, which needs no
    `dims`: the response has the dimensions (data sets, rows), and the others those or (rows,)."""
    mean, available = model.mean, list_variable_names(dataset)
    responses = list_source_names(mean.response_variables)
    if not responses or not set(responses) <= set(available):
        return False
    dims = dataset[responses[0]].dims
    names = list_source_names(mean.list_variables(available, mean.flatten_start(start)))
    used_dims = {dataset[name].dims for name in names if name in available}
    return len(dims) == 2 and used_dims <= {dims, dims[1:]}


def create_cube_batch[M: BindableModel](
    model: M, dataset: Any, keywords: Mapping[str, Any], dims: Any, start: Any
) -> Batch[M]:
    """Return the batch with a fit over `dims` for each point of the other dimensions."""
    if not is_dataset(dataset):
        advice = " Call to_dataset(name=...) on it." * is_data_array(dataset)
        raise InputError(f"dims needs an xarray Dataset, not {type(dataset).__name__}.{advice}")
    if dims is None:
        raise InputError("fit_many needs dims=, the dimensions of the Dataset that one fit covers.")
    cube = _create_cube(model, dataset, keywords, dims)
    start = cube.read_start(start)
    columns, shared_names = _read_columns(model, cube, model.mean.flatten_start(start))
    batch = create_stacked_batch(model, columns, {}, shared_names, start, cube.create_labels())
    batch.template = cube.create_template()
    return batch


def _create_cube(
    model: BindableModel, dataset: Any, keywords: Mapping[str, Any], dims: Any
) -> Cube:
    variables = {}
    for name, values in keywords.items():
        if name in list_variable_names(dataset):
            raise InputError(f"Column {name!r} is both in the data and a keyword. Give one.")
        is_vector = len(dataset.sizes) == 1 and np.shape(values) == tuple(dataset.sizes.values())
        if not (is_data_array(values) or is_vector):
            raise InputError(
                f"With a Dataset, the keyword column {name!r} must be a DataArray, whose "
                "dimensions have names."
            )
        variables[name] = values if is_data_array(values) else (tuple(dataset.sizes), values)
    dataset = dataset.assign(variables) if variables else dataset
    return Cube.read(dataset, list_source_names(model.mean.response_variables), dims)


def _read_columns(
    model: BindableModel, cube: Cube, start_names: Collection[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    mean, weighting_names = model.mean, list_source_names(model.weighting.columns)
    is_formula = isinstance(mean, FormulaMean)
    # A coordinate that only labels the data sets is no column, so a parameter may have its name.
    hidden_names = {*weighting_names, *cube.batch_dims}
    available = [name for name in list_variable_names(cube.dataset) if name not in hidden_names]
    available = [name for name in available if name in cube.dataset.data_vars or not is_formula]
    names = list_source_names([*mean.list_variables(available, start_names), *weighting_names])
    return cube.read_columns(names, list_source_names(mean.response_variables), is_formula)
