"""Adapts a mean function to the flat table of several responses, complex values or an image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp

from jaxreg.arrays.types import Array
from jaxreg.binding.means import DeclaredMean, FunctionMean, ResolvedMean
from jaxreg.binding.signature import Signature
from jaxreg.data.observations import COMPONENT_COLUMN, ResponseLayout, Shape
from jaxreg.data.table import Table
from jaxreg.errors import InputError, format_values


@dataclass(frozen=True, eq=False, kw_only=True)
class FlatSignature(Signature):
    """Takes flat columns, and returns the mean of each flat row's component.

    A trace on all rows, as for an ODE, calls the function once, with the user's own arrays. A
    row-wise trace calls it for each observation, so that rows may be padded, sampled and split.
    """

    layout: ResponseLayout

    @property
    def roots(self) -> tuple:
        layout = self.layout
        structure = layout.names, layout.is_multiple, layout.complex_mask
        return *super().roots, (*structure, layout.shape, layout.predictor_shapes)

    def evaluate(self, columns: Sequence[Array], params: Mapping[str, Array]) -> Any:
        layout, rows = self.layout, columns[0].shape[:1]
        count, is_rowwise = layout.component_count, not (rows and _is_concrete(rows[0]))
        predictors = columns[count > 1 :]
        if is_rowwise:
            outputs = super().evaluate(predictors, params)
            if count == 1 and not layout.is_multiple:
                return outputs
            means, *others = self._split_components(outputs, rows)
            for index, other in enumerate(others, 1):
                means = jnp.where(columns[0].reshape(rows) == index, other, means)
            return means

        # Without the whole grid, `bind_mean` accepts only a function that proves to be row-wise.
        is_grid = bool(layout.shape) and math.prod(layout.shape) * count == rows[0]
        shape = layout.shape if is_grid else (rows[0] // count,)
        predictors = [column[: rows[0] // count] for column in predictors]
        if is_grid:
            pairs = zip(predictors, layout.predictor_shapes, strict=False)
            predictors = [_undo_broadcast(x.reshape(shape), original) for x, original in pairs]
        components = self._split_components(super().evaluate(predictors, params), shape)
        return jnp.concatenate([component.reshape(-1) for component in components])

    def _split_components(self, outputs: Any, shape: Shape) -> list[Array]:
        """Check that `outputs` match the responses, and return their real components."""
        layout, components = self.layout, []
        outputs = self._list_outputs(outputs) if layout.is_multiple else [outputs]
        for name, is_complex, output in zip(
            layout.names, layout.complex_mask, outputs, strict=True
        ):
            if isinstance(output, tuple | list | Mapping):
                raise InputError(
                    f"The {self.noun} returns a {type(output).__name__} for the response {name!r}. "
                    "For several responses, list their columns in y."
                )
            output = jnp.asarray(output)
            if jnp.iscomplexobj(output) != is_complex:
                kinds = ("complex", "real") if is_complex else ("real", "complex")
                raise InputError(
                    f"The response {name!r} is {kinds[0]}, but the {self.noun} returns {kinds[1]} "
                    "values for it."
                )
            try:
                output = jnp.broadcast_to(output, shape)
            except (TypeError, ValueError):
                raise InputError(
                    f"The {self.noun} returns shape {output.shape} for the response {name!r}, "
                    f"which has shape {shape}."
                ) from None
            components += [output.real, output.imag] if is_complex else [output]
        return components

    def _list_outputs(self, outputs: Any) -> Sequence[Any]:
        names = self.layout.names
        if isinstance(outputs, Mapping):
            if set(outputs) == set(names):
                return [outputs[name] for name in names]
            actual = f"a dict of {format_values(outputs)}"
        elif isinstance(outputs, tuple | list):
            if len(outputs) == len(names):
                return outputs
            actual = f"a {type(outputs).__name__} of length {len(outputs)}"
        elif len(names) == 1:
            return [outputs]
        else:
            actual = "one array"
        raise InputError(
            f"y names the responses {format_values(names)}, but the {self.noun} returns {actual}. "
            "Return a tuple with one array for each response."
        )


def bind_mean(mean: DeclaredMean, table: Table, *arguments: Any) -> ResolvedMean:
    """Call `mean.bind`, with the function adapted to the table's layout if it has one."""
    if (layout := table.layout) is None:
        return mean.bind(table, *arguments)
    assert isinstance(mean, FunctionMean)
    values = {item.name: getattr(mean.signature, item.name) for item in fields(Signature)}
    if layout.component_count > 1:  # first, where the search for start values can skip it
        values["columns"] = (COMPONENT_COLUMN, *mean.signature.columns)
    resolved = replace(mean, signature=FlatSignature(**values, layout=layout)).bind(
        table, *arguments
    )
    grid_size = math.prod(layout.shape) * layout.component_count
    if layout.shape and not resolved.form.rowwise and table.row_count != grid_size:
        raise InputError(
            f"The {mean.signature.noun} couples the values of the response, so it needs the whole "
            f"grid of shape {layout.shape}, with no missing value in a predictor."
        )
    return resolved


def _is_concrete(row_count: Any) -> bool:
    """A row-wise function is traced with a symbolic row count, and then with one row."""
    return isinstance(row_count, int) and row_count > 1


def _undo_broadcast(values: Array, shape: Shape) -> Array:
    padded = (1,) * (values.ndim - len(shape)) + shape
    return values[tuple(map(slice, padded))].reshape(shape)
