"""The weighted median, on the host or under a trace."""

from types import ModuleType

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array

_MAX_SORTED_ROWS = 2048  # above this count, XLA's sort takes ten times as long as radix selection
_DIGIT_BITS = 11


def compute_weighted_median(values: Array, counts: Array | None, xp: ModuleType = xp) -> Array:
    """Return the median of `values`, each repeated `counts` times, which may be fractional or zero.

    With `xp=np`, `counts` may be None for ones.
    """
    if counts is None:
        return xp.median(values)
    if xp is np:
        levels = 0.5 + np.array([-1, 1]) * 1e-13  # the two middle values, if the count is even
        return np.quantile(values, levels, weights=counts, method="inverted_cdf").mean()
    if len(values) > _MAX_SORTED_ROWS:
        return _select_median_by_radix(values, counts)
    ordered, ordered_counts = xp.sort_by_keys((xp.where(counts > 0, values, 0), counts), 1)
    cumulative, half = xp.cumsum(ordered_counts), xp.sum(ordered_counts) / 2
    return (ordered[xp.sum(cumulative < half)] + ordered[xp.sum(cumulative <= half)]) / 2


def _select_median_by_radix(values: Array, counts: Array) -> Array:
    """Map the floats to integer keys in the same order, and find one digit of the key per pass."""
    bits = xp.bitcast_convert_type(xp.stop_gradient(values), xp.uint64)
    keys, half = xp.where(bits >> 63 == 1, ~bits, bits | xp.uint64(1 << 63)), xp.sum(counts) / 2
    radix = 1 << _DIGIT_BITS

    def append_digit(carry: tuple[Array, Array], shift: Array) -> tuple[tuple[Array, Array], None]:
        prefix, count_below = carry
        digits = xp.minimum((keys >> shift) - (prefix << _DIGIT_BITS), radix).astype(xp.int32)
        histogram = xp.segment_sum(counts, digits, radix)  # keys with other prefixes fall outside
        digit = xp.minimum(xp.sum(count_below + xp.cumsum(histogram) < half), radix - 1)
        count_below += xp.sum(xp.where(xp.arange(radix) < digit, histogram, 0))
        return (prefix << _DIGIT_BITS | digit.astype(xp.uint64), count_below), None

    shifts = xp.arange(0, 64, _DIGIT_BITS, dtype=xp.uint64)[::-1]
    key = xp.scan(append_digit, (xp.uint64(0), xp.zeros(())), shifts)[0][0]
    low = xp.where((keys >= key) & (counts > 0), values, xp.inf).min()
    high = xp.where((keys > key) & (counts > 0), values, xp.inf).min()
    return xp.where(xp.sum(xp.where(keys <= key, counts, 0)) > half, low, (low + high) / 2)
