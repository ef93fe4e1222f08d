"""Converting NumPy's masked entries to missing values, without importing pandas."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np


def fill_masked(values: Any) -> Any:
    """Return `values` with NaN, NaT or None in place of masked entries, also in nested sequences.

    `np.asarray` discards masks, so call this first. Input without masks is returned unchanged.
    """
    if "numpy.ma" not in sys.modules or not _contains_masked_array(values):
        return values
    if not isinstance(values, np.ma.MaskedArray):
        return [None if item is np.ma.masked else fill_masked(item) for item in values]
    data, mask = np.asarray(values.data), np.ma.getmaskarray(values)
    if data.dtype.names or not mask.any():
        return data
    if data.dtype.kind in "fcmM":
        fill = np.array("NaT" if data.dtype.kind in "mM" else "nan", data.dtype)
        return np.where(mask, fill, data)
    return np.where(mask, np.array(None), data)


def _contains_masked_array(values: Any) -> bool:
    if not _is_nested_type(type(values)):
        return isinstance(values, np.ma.MaskedArray)
    item_types = set(map(type, values))
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types):
        return True
    return any(map(_is_nested_type, item_types)) and any(map(_contains_masked_array, values))


def _is_nested_type(value_type: type) -> bool:
    return issubclass(value_type, Sequence) and not issubclass(value_type, (str, bytes, range))
