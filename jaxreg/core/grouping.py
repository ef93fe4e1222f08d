"""Numbering groups and summing over them, on the host or under a trace."""

from types import ModuleType

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array


def number_groups(labels: Array, row_mask: Array | None, xp: ModuleType) -> Array:
    """Return codes from 0 in label order. Rows outside `row_mask` are ignored, and get code 0."""
    if xp is np:
        if np.all(labels[1:] >= labels[:-1]):  # the usual case, which needs no sort
            codes: Array = _number_sorted_labels(labels)
        else:  # like `np.unique`, in half its memory
            order = np.argsort(labels)
            ranks = _number_sorted_labels(labels[order])
            codes = np.empty_like(ranks)
            codes[order] = ranks
            del order, ranks
        if row_mask is not None:
            codes = np.cumsum(np.bincount(codes, row_mask) > 0)[codes] - 1
    else:
        ordered = xp.sort(labels if row_mask is None else xp.where(row_mask, labels, xp.inf))
        ranks = xp.append(0, xp.cumsum(ordered[1:] != ordered[:-1]))
        codes = ranks[xp.searchsorted(ordered, labels)]
    return xp.asarray(codes if row_mask is None else xp.where(row_mask, codes, 0), np.int32)


def _number_sorted_labels(labels: np.ndarray) -> np.ndarray:
    """NaN, which is sorted last, is one label."""
    codes, previous = np.zeros(len(labels), np.int32), labels[:-1]
    np.cumsum((labels[1:] != previous) & (previous == previous), dtype=np.int32, out=codes[1:])
    return codes


def sum_by_group(values: Array, codes: Array, size: int, xp: ModuleType = xp) -> Array:
    """Return the sum for each of `size` codes. With `xp=np`, `values` must be a vector."""
    return np.bincount(codes, values, size) if xp is np else xp.segment_sum(values, codes, size)


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return True if each code of `inner` occurs with only one label of `outer`."""
    if inner is outer:
        return True
    parent_labels = np.zeros(inner.max(initial=0) + 1, outer.dtype)
    parent_labels[inner] = outer
    return bool(np.array_equal(parent_labels[inner], outer))
