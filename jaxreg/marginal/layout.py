"""Arranging rows in rectangular arrays, with one line for each independent cluster.

Clusters are ranked by size and split into a few classes, each padded to its largest. Sums within a
cluster are then sums along an axis, and the padding stays proportional to the data.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.grouping import sum_by_group

_CLASS_COST = 2000  # a further class lengthens the program, so it must save this many slots


class SizeClass(NamedTuple):
    cluster_count: int
    width: int  # rows


type Layout = tuple[SizeClass, ...]  # from the largest clusters to the smallest


def plan_layout(sizes: np.ndarray) -> Layout:
    """Return a layout for clusters whose row counts, in descending order, are at most `sizes`."""
    starts = [0, len(sizes)]
    min_saving = max(_CLASS_COST, sizes.sum() // 4)
    while True:
        indices = np.arange(len(sizes))
        classes = np.searchsorted(starts, indices, "right")
        first, last = np.take(starts, classes - 1), np.take(starts, classes)
        savings = (sizes[first] - sizes) * (last - indices)
        if savings.max() < min_saving:
            pairs = zip(np.diff(starts).tolist(), sizes[starts[:-1]].tolist(), strict=True)
            return tuple(SizeClass(*pair) for pair in pairs)
        starts = sorted([*starts, int(savings.argmax())])


def rank_cluster_sizes(codes: np.ndarray, dataset_indices: np.ndarray | None) -> np.ndarray:
    """Return the largest size that the cluster of each rank has in any data set."""
    datasets = np.zeros(len(codes), np.int64) if dataset_indices is None else dataset_indices
    labels, sizes = np.unique(datasets.astype(np.int64) * len(codes) + codes, return_counts=True)
    datasets = labels // max(len(codes), 1)
    sizes = sizes[np.lexsort((-sizes, datasets))]
    ranks = np.arange(len(sizes)) - np.searchsorted(datasets, datasets)
    envelope = np.ones(ranks.max(initial=0) + 1, np.int64)
    np.maximum.at(envelope, ranks, sizes)
    return envelope


def assign_slots(codes: Array, row_mask: Array | None, layout: Layout, xp: ModuleType) -> Array:
    """Return each row's index in the flattened classes, or -1 if the layout has no room for it.

    `codes` number the clusters from zero. Within a cluster, rows keep their order.
    """
    counts, widths = np.array(layout).T
    capacity, widths = int(counts.sum()), widths.repeat(counts)
    offsets, is_valid = np.cumsum(widths) - widths, codes < capacity
    codes = xp.where(is_valid if row_mask is None else is_valid & row_mask, codes, capacity)
    sizes = sum_by_group(xp.ones(len(codes)), codes, capacity + 1, xp).astype(int)
    ranks = _invert_permutation(xp.argsort(codes, stable=True), xp)
    positions = ranks - (xp.cumsum(sizes) - sizes)[codes]
    lines = xp.minimum(codes, capacity - 1)
    if len(layout) > 1:
        lines = _invert_permutation(xp.argsort(-sizes[:-1], stable=True), xp)[lines]
    is_valid &= positions < xp.asarray(widths)[lines]
    return xp.where(is_valid, xp.asarray(offsets)[lines] + positions, -1).astype(np.int32)


def iterate_classes(slots: Array, row_mask: Array, layout: Layout) -> Iterator[tuple[Array, Array]]:
    """Yield for each class the row of each slot, and a mask of the slots that are no padding.

    Padding repeats a cluster's previous row, at which the user's function is known to be defined.
    """
    total, offset = sum(count * width for count, width in layout), 0
    numbers = xp.where(row_mask & (slots >= 0), xp.arange(len(slots)) + 1.0, 0)
    rows = xp.segment_sum(numbers, xp.maximum(slots, 0), total).astype(xp.int32) - 1
    for count, width in layout:
        block = rows[offset : (offset := offset + count * width)].reshape(count, width)
        yield xp.maximum(xp.vmap(xp.cummax)(block), 0), block >= 0


def _invert_permutation(order: Array, xp: ModuleType) -> Array:
    return sum_by_group(xp.arange(len(order)) * 1.0, order, len(order), xp).astype(int)
