"""Labels the arrays of a batch by data set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.binding.batches import Batch, GroupedDatasets
from jaxreg.binding.pandas_labels import create_frame, create_product_index, create_series
from jaxreg.report.types import DataFrame, Index, Series
from jaxreg.results.predictions.new_rows import NewRows


class BatchLabels:
    """Where `Fit` returns an array, a stacked batch returns one with a leading axis of data sets,
    and a batch from ``by=`` returns a pandas object whose first index levels are the keys."""

    def __init__(self, batch: Batch[Any]) -> None:
        self._batch, self._keys, self._datasets = batch, batch.labels, batch.datasets

    def label_scalars(self, values: np.ndarray, name: str) -> Series:
        return create_series(np.array(values), self._keys, name)

    def label_vectors(self, values: np.ndarray, names: Sequence[str] | None = None) -> DataFrame:
        """The columns default to the parameters."""
        columns = self._batch.spec.names if names is None else tuple(names)
        return create_frame(np.array(values), self._keys, columns)

    def tabulate(self, columns: Mapping[str, Any], inner: Any, name: str = "param") -> DataFrame:
        """Return a long table from `columns`, each by data set and by label in `inner`."""
        values = np.column_stack([np.ravel(column) for column in columns.values()])
        return create_frame(values, self._create_product_index(inner, name), tuple(columns))

    def label_fitted_rows(self, values: np.ndarray, columns: Any = None) -> Any:
        """`values` are those of `BatchSolution.collect_rows`. `columns` label any second axis."""
        if isinstance(self._datasets, GroupedDatasets):
            return _create_table(values, self.create_row_index(), columns)
        is_complete = ~self._datasets.find_missing_rows()
        stacked = np.full((*is_complete.shape, *values.shape[1:]), np.nan)
        stacked[is_complete] = values
        return stacked

    def label_new_rows(self, values: np.ndarray, rows: NewRows, columns: Any = None) -> Any:
        """`values` are by data set and row. `columns` label any third axis."""
        import pandas as pd

        if not isinstance(self._datasets, GroupedDatasets):
            return values
        if columns is None:
            return pd.DataFrame(values, self._keys, rows.index, copy=False)
        return _create_table(values.reshape(-1, len(columns)), self.create_row_index(rows), columns)

    def create_row_index(self, new_rows: NewRows | None = None) -> Index:
        """Return the key and the label of each new row, or of each fitted one."""
        if new_rows:
            labels = range(new_rows.row_count) if new_rows.index is None else new_rows.index
            return self._create_product_index(labels, "row")
        if isinstance(self._datasets, GroupedDatasets):
            rows = self._datasets.get_row_labels()
        else:
            rows = np.nonzero(~self._datasets.find_missing_rows())[1]
        return _join_indexes(self._keys.repeat(self._datasets.count_complete_rows()), rows, "row")

    def _create_product_index(self, inner: Any, name: str) -> Index:
        import pandas as pd

        if (inner := pd.Index(inner, tupleize_cols=False)).is_unique and not inner.hasnans:
            return create_product_index(self._keys, inner, name)
        rows = inner[np.tile(np.arange(len(inner)), len(self._keys))]
        return _join_indexes(self._keys.repeat(len(inner)), rows, name)


def _join_indexes(keys: Index, inner: Any, name: str) -> Index:
    import pandas as pd

    levels = [
        *map(keys.get_level_values, range(keys.nlevels)),
        pd.Index(inner, tupleize_cols=False),
    ]
    return pd.MultiIndex.from_arrays(levels, names=[*keys.names, name])


def _create_table(values: np.ndarray, index: Index, columns: Any) -> Series | DataFrame:
    import pandas as pd

    if columns is None:
        return create_series(values, index, None)
    return pd.DataFrame(values, index, columns, copy=False)
