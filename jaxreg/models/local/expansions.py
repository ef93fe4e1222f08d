"""Local moments of one sorted predictor in linear time.

Nearby targets form a group with common coordinates, in which each kernel is a polynomial in a row's
position t: the tricube exactly, on either side of its target, and the Gaussian up to rounding once
exp(−t²/2) is factored out. So all moments follow from sums of powers of t over ranges of rows.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.models.local.polynomials import LocalValues, solve_moments

_TAYLOR_TERMS = 20  # of exp(t·target), for targets within half a bandwidth of the group's centre
_GAUSSIAN_CUTOFF = 10.0  # in bandwidths
_MAX_CHUNKS = 64  # of rows
_ROUNDING_FACTOR = 30  # the rounding error of these moments relative to that of direct sums

type _ChunkReader = Callable[[Array], tuple[Array, Array]]  # from a chunk's index to t and weights


def smooth_univariate(
    x: Array, row_weights: Array, targets: Array, radii: Array, degree: int, is_gaussian: bool
) -> tuple[LocalValues, Array]:
    """Return `solve_moments` at sorted `targets`. `row_weights` stacks its three weights."""
    count, chunk_size = len(targets), max(-(-len(x) // _MAX_CHUNKS), 256)
    group_size = min(2 * chunk_size, count)
    cutoff = radii * (_GAUSSIAN_CUTOFF if is_gaussian else 1)
    edges = xp.searchsorted(x, xp.stack([targets - cutoff, targets, targets + cutoff]), "right")
    # Padding lets a slice begin at any index.
    x = xp.pad(x, (0, chunk_size), "edge")
    row_weights = xp.pad(row_weights, ((0, 0), (0, chunk_size)))
    targets, radii = (xp.pad(values, (0, group_size), "edge") for values in (targets, radii))
    edges = xp.pad(edges, ((0, 0), (0, group_size)), "edge")

    def fit_group(carry: tuple) -> tuple:
        first, results = carry
        z, r, cuts = (_slice_rows(values, first, group_size) for values in (targets, radii, edges))
        target_count = xp.maximum(xp.sum(z - z[0] <= r[0] * (1 if is_gaussian else 0.5)), 1)
        indices = xp.minimum(xp.arange(group_size), target_count - 1)
        z, r, cuts = z[indices], r[indices], cuts[:, indices]
        centre, unit, low, high = (z[0] + z[-1]) / 2, r.max(), cuts.min(), cuts.max()
        z, r = (z - centre) / unit, r / unit

        def read_chunk(index: Array) -> tuple[Array, Array]:
            begin = low + index * chunk_size
            is_inside = begin + xp.arange(chunk_size) < high
            t = xp.where(is_inside, (_slice_rows(x, begin, chunk_size) - centre) / unit, 0)
            return t, xp.where(is_inside, _slice_rows(row_weights, begin, chunk_size), 0)

        shared = read_chunk, -((low - high) // chunk_size), 2 * degree + 1, z
        if is_gaussian:
            moments, total_weight = _compute_gaussian_moments(*shared)
        else:
            moments, total_weight = _compute_tricube_moments(*shared, r, cuts - low, chunk_size)
        extent = xp.minimum(xp.maximum(x[high - 1] - centre, centre - x[low]) / unit, 1)
        sizes = _ROUNDING_FACTOR * total_weight * extent ** (2 * np.arange(degree + 1))[:, None]
        write = partial(xp.dynamic_update_slice_in_dim, start_index=first, axis=0)
        fits = solve_moments(moments, z[None], degree, sizes)
        return first + target_count, jax.tree.map(write, results, fits)

    zeros = LocalValues(*xp.zeros((3, count + group_size))), xp.zeros(count + group_size, bool)
    results = xp.while_loop(lambda carry: carry[0] < count, fit_group, (0, zeros))[1]
    return jax.tree.map(lambda values: values[:count], results)


def _compute_gaussian_moments(
    read_chunk: _ChunkReader, chunk_count: Array, size: int, z: Array
) -> tuple[list[Array], Array]:
    """Return `size` moments of each kind at the targets `z`, and the total weight."""

    def add_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        t, weights = read_chunk(index)
        kernel = xp.exp(-(t**2) / 2)
        sums = weights * xp.stack([kernel, kernel, kernel**2]) @ _compute_powers(t, width)
        return carry[0] + sums, carry[1] + weights[0].sum()

    width = _TAYLOR_TERMS + size
    totals, total_weight = xp.fori_loop(0, chunk_count, add_chunk, (xp.zeros((3, width)), 0.0))
    factorials = np.array([math.factorial(k) for k in range(_TAYLOR_TERMS)], float)
    shifted = totals[:, np.add.outer(np.arange(size), np.arange(_TAYLOR_TERMS))] / factorials
    moments = [
        terms @ _compute_powers(power * z, _TAYLOR_TERMS).T * xp.exp(-power * z**2 / 2)
        for terms, power in zip(shifted, (1, 1, 2), strict=True)
    ]
    return moments, total_weight


def _compute_tricube_moments(
    read_chunk: _ChunkReader,
    chunk_count: Array,
    size: int,
    z: Array,
    radii: Array,
    cuts: Array,
    chunk_size: int,
) -> tuple[list[Array], Array]:
    """`cuts` has the row indices where each target's neighbours begin, pass the target, and end."""
    exponents = (3, 3, 6)  # of 1 − |u|³ in each of the three weights
    widths = [size + 9, size // 2 + 10, size + 18]

    def add_chunk(index: Array, prefixes: Array) -> Array:
        t, weights = read_chunk(index)
        totals = zip(weights @ _compute_powers(t, widths[2]), widths, strict=True)
        sums = xp.concatenate([total[:width] for total, width in totals])
        return prefixes.at[index + 1].set(prefixes[index] + sums)

    prefixes = xp.fori_loop(0, chunk_count, add_chunk, xp.zeros((_MAX_CHUNKS + 2, sum(widths))))

    def sum_prefixes(last_rows: Array) -> Array:
        """Only the chunks that contain `last_rows` are summed row by row."""

        def scan_chunk(index: Array, sums: Array) -> Array:
            (t, weights), rows = read_chunk(index), last_rows - index * chunk_size
            powers = _compute_powers(t, widths[2])
            products = [w[:, None] * powers[:, :n] for w, n in zip(weights, widths, strict=True)]
            running = _accumulate_rows(xp.concatenate(products, axis=1))
            updated = prefixes[index] + running[xp.clip(rows, 0, chunk_size - 1)]
            return xp.where(rows[:, None] >= 0, updated, sums)

        zeros = xp.zeros((len(last_rows), sum(widths)))
        first = xp.maximum(last_rows.min(), 0) // chunk_size
        return xp.fori_loop(first, last_rows.max() // chunk_size + 1, scan_chunk, zeros)

    cumulative = xp.map_sequentially(sum_prefixes, cuts - 1)
    sides = xp.split((cumulative[1:] - cumulative[:-1]).transpose(2, 0, 1), np.cumsum(widths[:-1]))
    slope = xp.stack([-(radii**-3), radii**-3])

    def apply_taper(_: Array, sums: Array) -> Array:
        """Multiply the summands by 1 − |u|³, which invalidates the three highest moments."""
        padded = xp.pad(sums, ((0, 3), (0, 0), (0, 0)))
        cubed = padded[3:] - z * (3 * padded[2:-1] - z * (3 * padded[1:-2] - z * sums))
        return sums - slope * cubed

    tapered = (xp.fori_loop(0, n, apply_taper, s) for n, s in zip(exponents, sides, strict=True))
    return [sums[:size].sum(axis=1) for sums in tapered], prefixes[chunk_count, 0]


def _accumulate_rows(rows: Array) -> Array:
    """On a CPU, a plain loop is twice as fast as XLA's cumulative sum."""

    def scan_rows(rows: Array) -> Array:
        return xp.scan(lambda total, row: (total + row,) * 2, 0 * rows[0], rows)[1]

    return xp.platform_dependent(rows, cpu=scan_rows, default=partial(xp.cumsum, axis=0))


def _compute_powers(t: Array, count: int) -> Array:
    """Return the powers 0 to `count` - 1 on a new last axis, by repeated squaring."""
    result, square = xp.ones((len(t), count)), t[:, None]
    for bit in range((count - 1).bit_length()):
        result *= xp.where((np.arange(count) >> bit) % 2 == 1, square, 1)
        square *= square
    return result


def _slice_rows(values: Array, first: Array, size: int) -> Array:
    return xp.dynamic_slice_in_dim(values, first, size, axis=values.ndim - 1)
