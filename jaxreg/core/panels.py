"""Ordering the rows of groups by time, and removing the correlation within groups."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.grouping import sum_by_group
from jaxreg.errors import InputError
from jaxreg.linalg import apply_optimization_barrier


def link_rows(
    codes: Array, times: Array | None, active_mask: Array | None, xp: ModuleType
) -> tuple[Array, Array]:
    """Return each row's time, by default its rank in its group, and its preceding row or -1."""
    indices = xp.arange(len(codes))
    if active_mask is not None:  # each inactive row becomes a group of its own
        codes = xp.where(active_mask, codes, len(codes) + indices)
    order = xp.lexsort((indices if times is None else times, codes))
    ranks, codes = xp.argsort(order), codes[order]
    has_previous = xp.append(False, codes[1:] == codes[:-1])
    if times is None:
        times = 1.0 * (indices - xp.searchsorted(codes, codes))[ranks]
    return times, xp.where(has_previous, xp.roll(order, 1), -1)[ranks]


def find_repeated_times(times: Array, previous_rows: Array) -> Array:
    """Return a mask of the rows whose time equals that of their preceding row."""
    return (previous_rows >= 0) & (times == times[previous_rows])


def reject_repeated_times(
    mask: np.ndarray, times: Array, names: tuple, describe_row: Callable[[int], str]
) -> None:
    """Raise InputError for the first row in `mask`. `names` are the time and group columns."""
    if mask.any():
        row, (time, groups) = int(mask.argmax()), names
        scope = f" in its group of {groups!r}" if groups else ", and the model has no groups="
        raise InputError(
            f"In {describe_row(row)}, {time!r} is {times.ravel()[row]:g} for the second time"
            f"{scope}. This correlation needs distinct times."
        )


def whiten_series(values: Array, rho: Array, previous_rows: Array) -> Array:
    """Decorrelate `values` of shape (rows, k). `rho` is each row's correlation with its preceding
    row, and zero for the first row of a group."""
    rho = rho[:, None]
    return (values - rho * values[previous_rows]) * xp.rsqrt(1 - rho**2)


def whiten_groups(
    values: Array, codes: Array, sizes: Array, within: Array, between: Array
) -> Array:
    """Decorrelate exchangeable `values` of shape (rows, k), given the size of each group and the
    eigenvalues of its correlation matrix: 1 - α `within`, and 1 + (size - 1)·α `between`."""
    shrinkage = apply_optimization_barrier((1 - xp.sqrt(within / between)) / sizes)
    shifts = sum_by_group(values, codes, len(sizes)) * shrinkage[:, None]
    return (values - shifts[codes]) * apply_optimization_barrier(xp.rsqrt(within))
