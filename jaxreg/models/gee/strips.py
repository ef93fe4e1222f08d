"""Dividing a large panel into strips of whole groups."""

from typing import NamedTuple

import numpy as np

STRIP_SIZE = 1 << 15  # rows; in fewer, launching kernels would cost more than the cache saves
MIN_STRIP_COUNT = 8


class StripPlan(NamedTuple):
    order: np.ndarray | slice  # selects the active rows, sorted by group and time
    offsets: np.ndarray  # of each strip's first row in that order, then the row count
    size: int  # at least the rows of any strip
    group_capacity: int  # at least the range of the codes of any strip


def sort_panel(codes: np.ndarray, times: np.ndarray | None) -> np.ndarray | slice:
    """Return the stable order of the rows by group and time, as a slice if they are sorted."""
    is_tie_sorted = True if times is None else times[1:] >= times[:-1]
    if ((codes[1:] > codes[:-1]) | (codes[1:] == codes[:-1]) & is_tie_sorted).all():
        return slice(None)
    return np.lexsort((codes,) if times is None else (times, codes))


def plan_strips(
    codes: np.ndarray, mask: np.ndarray | None, times: np.ndarray | None, size: int
) -> StripPlan | None:
    """Return strips of the rows in `mask`, or None if there would be few. Large groups increase
    their `size`."""
    if len(codes) < MIN_STRIP_COUNT * size:
        return None
    order = sort_panel(codes, times)
    if mask is not None and not mask.all():
        order = np.flatnonzero(mask) if isinstance(order, slice) else order[mask[order]]
    codes = codes[order]
    group_offsets = np.flatnonzero(np.r_[True, codes[1:] != codes[:-1], True])
    max_group_size = int(np.diff(group_offsets).max())
    size <<= (8 * max_group_size // size).bit_length()
    if MIN_STRIP_COUNT * size > len(codes):
        return None
    targets = np.append(np.arange(0, len(codes), size - max_group_size), len(codes))
    offsets = np.unique(group_offsets[np.searchsorted(group_offsets, targets)])
    group_count, multiple = (
        int((codes[offsets[1:] - 1] - codes[offsets[:-1]]).max()) + 1,
        max(size // 16, 1),
    )
    return StripPlan(order, offsets, size, -(-group_count // multiple) * multiple)
