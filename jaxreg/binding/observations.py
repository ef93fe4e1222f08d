"""Recognizing and reading several responses, complex responses, and images."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxreg.binding.builder import Weighting
from jaxreg.binding.examples import ExampleSource
from jaxreg.binding.mean_function import get_column_types, trace_mean
from jaxreg.binding.means import FunctionMean
from jaxreg.binding.signature import Signature
from jaxreg.binding.spec import ModelSpec
from jaxreg.binding.stacks import select_dataset
from jaxreg.data.column_lookup import find_columns, get_shared_index, is_column, is_dataset
from jaxreg.data.labelled_arrays import align_variables
from jaxreg.data.masks import fill_masked
from jaxreg.data.observations import (
    COMPONENT_COLUMN,
    OBSERVED_COLUMN,
    JoinedNames,
    ResponseLayout,
    Shape,
    list_source_names,
    restore_categoricals,
)
from jaxreg.data.provenance import Provenance
from jaxreg.data.table import Table, read_table, require_numeric
from jaxreg.errors import InputError
from jaxreg.families.family import Family


class ObservationReader:
    """Reads the columns `used` as a flat table, if the response is not one real value a row."""

    def __init__(
        self, layout: ResponseLayout, used: Collection[str], stacked_names: Collection[str]
    ) -> None:
        self.layout, self.used, self.stacked_names = layout, used, stacked_names

    @classmethod
    def detect(
        cls,
        mean: FunctionMean,
        family: Family | None,
        weighting: Weighting,
        sources: tuple[Any, Mapping[str, Any]],
        used: Collection[str],
        shared_names: Collection[str] | None,
    ) -> "ObservationReader | None":
        """Return None for an ordinary response. `shared_names` is None unless data are stacked."""
        response_names = list_source_names([mean.y])
        is_stacked = shared_names is not None and response_names[0] not in shared_names
        allows_complex = family is not None and family.support == (-np.inf, np.inf)
        try:
            responses = list(find_columns(*sources, response_names).values())
        except InputError:
            if isinstance(mean.y, JoinedNames):
                raise
            return None  # `read_table` reports the first missing column
        complex_mask = tuple(allows_complex and _is_complex(values) for values in responses)
        has_components = isinstance(mean.y, JoinedNames) or any(complex_mask)
        response_shape = max(map(_get_shape, responses), key=len)
        if not has_components and len(response_shape) <= 1 + is_stacked:
            return None

        columns = find_columns(*sources, list_source_names(used))
        shapes = {name: _get_shape(values) for name, values in columns.items()}
        leading = response_shape[: is_stacked and len(response_shape) > 1]
        shape = response_shape[len(leading) :]
        candidates = [name for name in shapes if leading and name not in (shared_names or ())]
        stacked_names = [n for n in candidates if shapes[n][:2] == response_shape[:2]]
        row_shapes = {name: shapes[name][name in stacked_names :] for name in shapes}
        names = (*mean.response_variables, weighting.weights, weighting.known_sd)
        layout = ResponseLayout(mean.y, complex_mask, tuple(filter(None, names)))

        def read_first_dataset() -> Table:
            table = read_table(columns, {}, mean.signature.columns, stacked=True)
            return select_dataset(table, stacked_names, 0)

        if len(shape) < 2 or _is_table(mean, family, shape, row_shapes, read_first_dataset):
            if not has_components:
                return None
            _check_table_shapes(layout, shape, row_shapes)
            return cls(layout, used, stacked_names)

        stacked_names = [name for name in candidates if len(shapes[name]) == len(response_shape)]
        _check_image_shapes(mean, response_shape, leading, shapes, stacked_names)
        predictor_shapes = (shapes[n][n in stacked_names :] for n in mean.signature.columns)
        layout = replace(layout, shape=shape, predictor_shapes=tuple(predictor_shapes))
        return cls(layout, used, stacked_names)

    def read(
        self,
        data: Any,
        keywords: Mapping[str, Any],
        skip: Collection[str],
        find_labels: Callable[[], Collection[str]],
        stacked: bool,
    ) -> Table:
        """Return the flat table. `find_labels` returns the columns that are used as labels.

        Keywords other than those in `skip` must be used.
        """
        layout, source_names = self.layout, list_source_names(self.used)
        columns, observed = find_columns(data, keywords, source_names), layout.observation_columns
        complex_columns = {
            name: _convert_complex(name, columns[name])
            for name in list_source_names(observed)
            if any(layout.complex_mask) and _is_complex(columns[name])
        }
        real_parts = {name: values.real for name, values in complex_columns.items()}
        unused = {
            name: values for name, values in keywords.items() if name not in {*columns, *skip}
        }
        table = read_table(columns | real_parts, unused, source_names, stacked=True)
        table = table.convert_to_labels(find_labels()) if table.exact_values else table
        if layout.is_multiple or complex_columns:
            _check_components(layout, table, complex_columns)

        arrays = table.columns | complex_columns
        count = max((len(arrays[name]) for name in self.stacked_names), default=0)
        for name in self.stacked_names:
            arrays[name] = np.broadcast_to(arrays[name], (count, *arrays[name].shape[1:]))
        flat = layout.flatten(arrays, self.stacked_names)
        names = [name for name in (*self.used, COMPONENT_COLUMN, OBSERVED_COLUMN) if name in flat]
        index = None if layout.shape else get_shared_index(columns)
        if index is not None and not self.stacked_names:
            index = index.take(np.tile(np.arange(len(index)), layout.component_count))
        flat = {name: flat[name] for name in names}
        table = replace(table, columns=flat, index=index, exact_values={}, layout=layout)
        if stacked:
            return table
        row_count = table.row_count // layout.component_count
        provenance = Provenance.save(data, keywords, source_names, row_count)
        if layout.component_count > 1:
            provenance = provenance.add_selection(np.arange(table.row_count) % row_count)
        return replace(table, provenance=provenance)


def read_new_observations(
    layout: ResponseLayout,
    spec: ModelSpec,
    fitted_names: Collection[str],
    data: Any,
    keywords: Mapping[str, Any],
) -> tuple[ResponseLayout, dict[str, Any], Any]:
    """Flatten the rows to predict. Return their layout, the flat columns, and any pandas index.

    `fitted_names` are the columns of the flat table of the fit.
    """
    from jaxreg.data.conversion import unwrap_column  # imports pandas

    names = [name for name in spec.builder.form.variables if name != COMPONENT_COLUMN]
    weight_names = [name for name in layout.observation_columns if name != layout.response]
    if is_dataset(data):
        data = align_variables(data, [*names, *list_source_names(weight_names)])
    elif len(names) == 1 and (isinstance(data, np.ndarray | jax.Array | list) or is_column(data)):
        data = {names[0]: data}
    for name in keywords.keys() - {*names, *list_source_names(fitted_names)}:
        raise InputError(f"The model does not use the keyword column {name!r}.")
    columns = find_columns(data, keywords, names)
    with suppress(InputError):  # prediction intervals use them if they are there
        columns |= find_columns(data, keywords, list_source_names(weight_names))
    arrays = {name: unwrap_column(name, values) for name, values in columns.items()}
    shapes = {name: values.shape for name, values in arrays.items()}
    if layout.shape:
        try:
            shape = np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise InputError(f"The shapes of the new columns do not broadcast: {shapes}.") from None
        predictor_shapes = tuple(shapes[name] for name in names)[: len(layout.predictor_shapes)]
        is_same_grid = (shape, predictor_shapes) == (layout.shape, layout.predictor_shapes)
        if not (spec.builder.form.rowwise or is_same_grid):
            raise InputError(
                "The function couples the values of the response, so new predictors need the "
                f"fitted shapes {layout.predictor_shapes}; got {predictor_shapes}."
            )
        layout = replace(layout, shape=shape)
    elif len({shape[0] for shape in shapes.values()}) > 1:
        raise InputError(f"The new columns have shapes {shapes}. Give all the same length.")
    flat = layout.flatten({name: np.asarray(values) for name, values in arrays.items()})
    index = None if layout.shape else get_shared_index(columns)
    return layout, restore_categoricals(flat, arrays), index


def _get_shape(values: Any) -> Shape:
    if hasattr(values, "shape"):
        return tuple(values.shape)
    if isinstance(values, list | tuple):
        return (len(values), *_get_shape(values[0])) if len(values) else (0,)
    return (len(values),) if hasattr(values, "__len__") and not isinstance(values, str) else ()


def _is_complex(values: Any) -> bool:
    if isinstance(values, list | tuple):
        types = set(map(type, values))
        if any(issubclass(item_type, list | tuple | np.ndarray) for item_type in types):
            return any(map(_is_complex, values))
        return any(issubclass(item_type, complex | np.complexfloating) for item_type in types)
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "O":
        return _is_complex(np.ravel(values).tolist())
    return getattr(dtype, "kind", "") == "c"


def _convert_complex(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(fill_masked(values))
        if array.dtype == object:
            import pandas as pd

            array = np.where(pd.isna(array), np.nan, array)
        return array.astype(complex)
    except (TypeError, ValueError):
        raise InputError(f"Column {name!r} must be an array of complex numbers.") from None


def _is_table(
    mean: FunctionMean,
    family: Family | None,
    shape: Shape,
    row_shapes: Mapping[str, Shape],
    read_first_dataset: Callable[[], Table],
) -> bool:
    """Return True if a response of this `shape` has rows on its first axis, and is no image."""
    if any(other[:1] != shape[:1] for other in row_shapes.values()):
        return False
    if shape[1:] == (1,) or (shape[1:] == (2,) and family and family.support == (0, 1)):
        return True
    if mean.y in mean.signature.columns:
        return _takes_matrix(mean.signature, read_first_dataset())
    is_multiple = isinstance(mean.y, JoinedNames)
    return not is_multiple and all(len(row_shapes[name]) == 1 for name in mean.predictors)


def _takes_matrix(signature: Signature, table: Table) -> bool:
    """Return False if a log-density needs vectors, and does not reduce its response's columns."""

    def can_trace(table: Table) -> bool:
        types = get_column_types(table, signature.columns)
        try:
            shapes = signature.list_shapes({})
            trace_mean(signature, shapes, types, table.row_count, ExampleSource(table))
        except InputError:
            return False
        return True

    if can_trace(table):
        return True
    try:
        vectors = map(np.ravel, np.broadcast_arrays(*table.columns.values()))
    except ValueError:
        return True
    return not can_trace(replace(table, columns=dict(zip(table.columns, vectors, strict=True))))


def _check_table_shapes(
    layout: ResponseLayout, shape: Shape, row_shapes: Mapping[str, Shape]
) -> None:
    observed_names = list_source_names(layout.observation_columns)
    for name, other in row_shapes.items():
        if other[:1] != shape[:1]:
            raise InputError(
                f"Column {name!r} has shape {other}, but the response has shape {shape}. Give all "
                "columns the same length."
            )
        if name in observed_names and other[1:] not in ((), (1,)):
            raise InputError(
                f"Column {name!r} has shape {other}, not one value a row. For many data sets use "
                "fit_many."
            )


def _check_image_shapes(
    mean: FunctionMean,
    response_shape: Shape,
    leading: Shape,
    shapes: Mapping[str, Shape],
    stacked_names: Collection[str],
) -> None:
    shape = response_shape[len(leading) :]
    axis_counts = [len(shapes[name]) - (name in stacked_names) for name in mean.predictors]
    if axis_counts and max(axis_counts) < len(shape):
        advice = (
            "Reshape it to have one leading axis of data sets, or pass an xarray Dataset"
            if leading
            else "For many data sets use fit_many"
        )
        raise InputError(
            f"The response {mean.y!r} has shape {response_shape}, with more axes than any "
            f"predictor. {advice}. For one fit to all values, give the predictors {len(shape)} "
            "axes, as np.meshgrid and np.ogrid do."
        )
    response_names = list_source_names(mean.response_variables)
    for name, other in shapes.items():
        target = response_shape if name in stacked_names else shape
        pairs = zip(other[::-1], target[::-1], strict=False)
        broadcasts = len(other) <= len(target) and all(size in (1, full) for size, full in pairs)
        if not broadcasts or (name in response_names and other != target):
            raise InputError(
                f"Column {name!r} has shape {other}, which does not match the shape {target} of "
                f"the response {response_names[0]!r}. Predictors must broadcast to that shape."
            )


def _check_components(layout: ResponseLayout, table: Table, complex_names: Collection[str]) -> None:
    for column in layout.observation_columns:
        sources = getattr(column, "names", (column,) * len(layout.names))
        for name, response, is_complex in zip(
            sources, layout.names, layout.complex_mask, strict=True
        ):
            require_numeric(table, name)
            if name in complex_names and not is_complex:
                raise InputError(
                    f"Column {name!r} is complex, but the response {response!r} is not."
                )
