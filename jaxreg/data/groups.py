"""Assigning integer codes to the groups that one or more columns define."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.data.conversion import unwrap_column
from jaxreg.data.label_text import normalize_label
from jaxreg.data.levels import factorize_labels
from jaxreg.errors import InputError


def factorize_groups(columns: Mapping[str, Any], as_tuples: bool) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group code (-1 if missing), and the sorted labels that occur."""
    parts = {name: _factorize_column(name, values) for name, values in columns.items()}
    (first_name, (codes, labels)), *others = parts.items()
    if not as_tuples:
        return codes, labels
    label_codes: list[Any] = [np.arange(len(labels))]
    for name, (next_codes, next_labels) in others:
        if len(next_codes) != len(codes):
            raise InputError(f"Columns {first_name!r} and {name!r} in by= differ in length.")
        # Renumbering after each column keeps the combined code from overflowing.
        present_mask = (codes >= 0) & (next_codes >= 0)
        combined = codes[present_mask] * len(next_labels) + next_codes[present_mask]
        codes = np.full(len(codes), -1)
        codes[present_mask], pairs = pd.factorize(combined, sort=True)
        previous_codes, last_codes = np.divmod(pairs, len(next_labels))
        label_codes = [*(column_codes[previous_codes] for column_codes in label_codes), last_codes]
    levels: list[Any] = [labels for _, labels in parts.values()]
    return codes, pd.MultiIndex(levels=levels, codes=label_codes, names=list(parts))


def _factorize_column(name: str, values: Any) -> tuple[np.ndarray, pd.Index]:
    array = unwrap_column(name, values)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1 or not len(array):
        raise InputError(f"Column {name!r} has shape {array.shape}. Give one label per row.")
    codes, labels = factorize_labels(name, array, keep_form=True)  # they are the caller's keys
    return codes, labels.rename(name)


def find_group(labels: pd.Index, key: Any) -> int:
    """Return the index of `key`, in any Unicode normal form, among `labels`."""
    try:
        index = labels.get_loc(key)
    except KeyError:
        if not isinstance(key, (str, tuple)):
            raise
        index = labels.map(_normalize_key).get_loc(_normalize_key(key))
    if not isinstance(index, int | np.integer):
        raise KeyError(key)
    return int(index)


def _normalize_key(key: Any) -> Any:
    return tuple(map(normalize_label, key)) if isinstance(key, tuple) else normalize_label(key)
