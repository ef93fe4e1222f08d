"""A record of the user's data at fit time, for reading columns that the model did not use."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from jaxreg.data.column_lookup import find_columns, get_library_name, list_column_names
from jaxreg.data.snapshot import MAX_COPIED_VALUES, ColumnSnapshot
from jaxreg.errors import InputError

# Saving an unused column of a dict costs a pass over it, so their number is limited.
_MAX_SAVED_COLUMNS, _MAX_SAVED_TALL_COLUMNS, _TALL_ROW_COUNT = 100, 8, 10_000
_NOT_SAVED = object()


class Provenance(NamedTuple):
    """The data that a table was read from, and the row selections applied since."""

    row_count: int
    selections: tuple = ()  # row indexers, applied in order
    data: Any = None  # the user's original object, which may gain columns
    saved_data: Any = None
    saved_keywords: Mapping[str, Any] = {}

    @classmethod
    def save(
        cls, data: Any, keywords: Mapping[str, Any], used_names: Collection[str], row_count: int
    ) -> "Provenance":
        if isinstance(data, dict):
            saved_data = _save_mapping(data, used_names, row_count)
        else:  # another mapping, such as an .npz file, may load a column on access
            saved_data = {} if isinstance(data, Mapping) else _copy_lazily(data)
        return cls(row_count, (), data, saved_data, _save_mapping(keywords, used_names, row_count))

    def add_selection(self, rows: Any) -> "Provenance":
        return self._replace(selections=(*self.selections, rows))

    def select(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return the rows of the original column `values` that the table kept."""
        if len(values) != self.row_count:
            raise InputError(
                f"Column {name!r} has {len(values):,} rows, but the data had {self.row_count:,} "
                "when they were fitted."
            )
        return reduce(getitem, self.selections, values)

    def had_column(self, name: str) -> bool:
        return name in list_column_names(self.saved_data, self.saved_keywords)

    def read_column(self, name: str, convert: Callable[[dict[str, Any]], np.ndarray]) -> np.ndarray:
        """Return `convert({name: values})` for an unused column, unless it has changed."""
        if self.data is None and not self.saved_keywords:
            raise InputError(
                f"The fit has no column {name!r}: a stacked or pickled fit keeps only the "
                "columns of its model. Pass labels as an array."
            )
        if not self.had_column(name):
            return convert(find_columns(self.data, self.saved_keywords, [name]))
        saved = convert({name: self._get_saved_column(name)})
        is_present = name in list_column_names(self.data, {})
        if is_present and not are_equal(saved, convert(find_columns(self.data, {}, [name]))):
            raise InputError(f"Column {name!r} has changed since the fit. Fit again.")
        return saved

    def _get_saved_column(self, name: str) -> Any:
        values = find_columns(self.saved_data, self.saved_keywords, [name])[name]
        if values is _NOT_SAVED:
            raise InputError(
                f"The fit did not save column {name!r}, as the dict had too many unused columns. "
                "Fit a smaller dict or a DataFrame."
            )
        return values.copy_rows(slice(None))[name] if isinstance(values, ColumnSnapshot) else values

    def __reduce__(self) -> tuple:  # a pickle omits the user's data
        return Provenance, (self.row_count, self.selections)


def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype == second.dtype == float)


def _copy_lazily(value: Any) -> Any:
    """While a shallow copy exists, pandas and Polars copy on write. Arrow is immutable."""
    is_shared = type(value) is np.ndarray or get_library_name(value) in ("", "pyarrow")
    return value if is_shared else copy.copy(value)


def _save_mapping(columns: Mapping, used_names: Collection[str], row_count: int) -> dict:
    saved, unused_keys = dict.fromkeys(columns, _NOT_SAVED), []
    for key in saved:
        if str(key) in used_names:
            saved[key] = _copy_lazily(columns[key])
        else:
            unused_keys.append(key)
    limit = _MAX_SAVED_TALL_COLUMNS if row_count > _TALL_ROW_COUNT else _MAX_SAVED_COLUMNS
    if len(unused_keys) > limit:  # label columns are the likeliest to be read, so floats go last
        unused_keys.sort(key=lambda key: _is_float64(columns[key]))
    for key in unused_keys[:limit]:
        saved[key] = _save_column(str(key), columns[key])
    return saved


def _save_column(name: str, values: Any) -> Any:
    if _is_float64(values) and values.size > MAX_COPIED_VALUES:
        return ColumnSnapshot({name: values})
    if isinstance(values, list) and values and isinstance(values[0], (list, np.ndarray)):
        return list(map(copy.copy, values))
    return values.copy() if isinstance(values, (np.ndarray, list)) else _copy_lazily(values)


def _is_float64(values: Any) -> bool:
    return type(values) is np.ndarray and values.dtype == np.float64
