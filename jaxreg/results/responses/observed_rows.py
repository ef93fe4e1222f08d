"""Maps arrays with one entry for each flat row of a fit back to the shapes of the user's data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.binding.observations import read_new_observations
from jaxreg.binding.spec import ModelSpec
from jaxreg.binding.validation import CompleteRows
from jaxreg.data.observations import ResponseLayout
from jaxreg.data.table import Table
from jaxreg.inference.wald import check_finite_numbers
from jaxreg.report.types import DataFrame


@dataclass(frozen=True)
class RowArrangement:
    """The flat rows of a fit or of a prediction."""

    layout: ResponseLayout
    index: Any = None  # of the user's rows in a table
    positions: np.ndarray | None = None  # in an image's flat table, if some rows were dropped

    @classmethod
    def from_fitted_rows(cls, rows: CompleteRows) -> "RowArrangement":
        layout = rows.table.layout
        assert layout
        if layout.shape:
            return cls(layout, positions=rows.labels if len(rows.dropped) else None)
        return cls(layout, rows.labels[: rows.table.row_count // layout.component_count])

    def arrange(self, values: np.ndarray) -> Any:
        """Return an array of the response's shape; for a table of several, a DataFrame."""
        if self.layout.is_multiple and not self.layout.shape:
            return self._create_frame(values)
        return self.layout.restore(self.expand(values))

    def arrange_columns(self, table: DataFrame) -> DataFrame:
        """Return a row for each of the user's rows or pixels, with columns by any responses."""
        import pandas as pd

        frames = [self._create_frame(table[name].to_numpy(float)) for name in table]
        if self.layout.is_multiple:
            result = pd.concat(frames, axis=1, keys=table.columns.rename(None))
        else:
            result = pd.concat(frames, axis=1).set_axis(table.columns, axis=1)
        result.attrs = table.attrs
        return result

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Return `values` with NaN for the dropped rows of an image."""
        if self.positions is None:
            return values
        expanded = np.full(math.prod(self.layout.shape) * self.layout.component_count, np.nan)
        expanded[self.positions] = values
        return expanded

    def _create_frame(self, values: np.ndarray) -> DataFrame:
        import pandas as pd

        responses = map(np.ravel, self.layout.split_responses(self.expand(values)))
        columns = dict(zip(self.layout.names, responses, strict=True))
        return pd.DataFrame(columns, self.index).rename_axis(columns="response")


def flatten_new_rows(
    table: Table, spec: ModelSpec, data: Any, keywords: Mapping[str, Any]
) -> tuple[RowArrangement, dict[str, Any]]:
    """Return the arrangement and the flat columns of new rows, for a fit to the flat `table`."""
    assert table.layout
    layout, columns, index = read_new_observations(
        table.layout, spec, table.columns, data, keywords
    )
    return RowArrangement(layout, index), columns


def repeat_weights(weights: Any, flat_columns: Mapping[str, Any], layout: ResponseLayout) -> Any:
    """Return the user's `weights` of new rows with an entry for each flat row."""
    if weights is None or np.size(weights) == 1:
        return weights
    row_count = len(next(iter(flat_columns.values()))) // layout.component_count
    weights = check_finite_numbers("weights", np.ravel(weights), row_count)
    return np.tile(weights, layout.component_count)


def label_components(sizes: np.ndarray, component_count: int) -> np.ndarray:
    """Return the component of each flat row of consecutive data sets with `sizes` rows."""
    run_lengths = np.repeat(sizes // component_count, component_count)
    return np.tile(np.arange(component_count), len(sizes)).repeat(run_lengths)


@np.errstate(all="ignore")
def compute_response_r2(layout: ResponseLayout, arrays: Any, sizes: np.ndarray) -> np.ndarray:
    """Return the squared correlation of the data with the fit, by data set and response.

    `arrays` are y, the fitted values and the weights, over consecutive data sets with `sizes`
    rows. The real and imaginary parts of a complex response are each centred at their own mean.
    """
    (*pair, weights), count = arrays, layout.component_count
    codes = np.arange(len(sizes)).repeat(sizes) * count + label_components(sizes, count)

    def sum_by_component(values: Any) -> np.ndarray:
        return np.bincount(codes, np.where(weights > 0, weights * values, 0), len(sizes) * count)

    y, fitted = (v - (sum_by_component(v) / sum_by_component(1))[codes] for v in pair)
    starts = np.unique(layout.response_indices, return_index=True)[1]
    cross, first, second = (
        np.add.reduceat(sum_by_component(products).reshape(-1, count), starts, axis=1)
        for products in (y * fitted, y**2, fitted**2)
    )
    return cross**2 / first / second
