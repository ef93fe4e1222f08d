"""Order statistics and nearest-neighbour distances of rows that have frequencies (`counts`).

Points are columns: the first axis of `x` and `targets` indexes the predictors.
"""

import operator
from collections.abc import Callable
from functools import reduce

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar

_COUNT_TOLERANCE = 1e-7  # the Bayesian bootstrap's counts are fractions with rounding errors
_DISTANCE_TOLERANCE = 1e-14  # a squared distance may round differently in each evaluation
_UNROLLED_ROWS, _PRESAMPLE_THRESHOLD = 8, 16_384
_GOLDEN_FRACTION = (5**0.5 - 1) / 2


def _compute_order_statistic(values: Array, counts: Array, rank: Array) -> Array:
    """Return the smallest value along the last axis that has `rank` observations at or below it."""

    def evaluate_guess(guess: Array) -> tuple[Array, ...]:
        count, below, above = _partition(values, counts, guess[..., None])
        return count.sum(axis=-1), below.max(axis=-1), above.min(axis=-1)

    lower = xp.where(counts > 0, values, xp.inf).min(axis=-1)
    upper = xp.where(counts > 0, values, -xp.inf).max(axis=-1)
    return _select_rank(evaluate_guess, lower, upper, counts.sum(), rank)


def compute_sd(x: Array, counts: Array) -> Array:
    centred = x - (x @ counts / counts.sum())[:, None]
    return xp.sqrt(centred**2 @ counts / (counts.sum() - 1))


def compute_trimmed_sd(x: Array, counts: Array) -> Array:
    """Trim 10% at each end, as R does, unless the remaining values are all equal."""
    total = xp.round(counts.sum())
    cut = xp.ceil(0.1 * total)
    low, high = _compute_order_statistic(x, counts, xp.stack([cut + 1, total - cut])[:, None])
    clipped, kept = xp.clip(x - low[:, None], 0, (high - low)[:, None]), total - 2 * cut
    first, second = (clipped**power @ counts - cut * (high - low) ** power for power in (1, 2))
    trimmed = xp.sqrt((second - first**2 / kept) / (kept - 1))
    return xp.where(high > low, trimmed, compute_sd(x, counts))


def compute_univariate_radii(x: Array, counts: Array, rank: Array, targets: Array) -> Array:
    """Return the distance to the `rank`-th nearest observation. In the sorted vector `x`, the
    nearest observations are contiguous."""
    totals = _compute_cumulative_sum(counts)
    ends = xp.append(x, xp.inf)[xp.searchsorted(totals, totals - counts + rank - _COUNT_TOLERANCE)]
    after = xp.searchsorted((x + ends) / 2, targets)
    starts = xp.clip(xp.stack([after - 1, after]), 0, len(x) - 1)
    return xp.min(xp.maximum(targets - x[starts], ends[starts] - targets), axis=0)


def compute_multivariate_radii(x: Array, counts: Array, rank: Array, targets: Array) -> Array:
    """Return the distance from each target to its `rank`-th nearest observation.

    A partly unrolled loop over the rows is several times faster than XLA's reductions.
    """
    chunks = split_chunks(x, _UNROLLED_ROWS), split_chunks(counts, _UNROLLED_ROWS)

    def evaluate_guess(guess: Array) -> tuple[Array, ...]:
        guess = guess * (1 + _DISTANCE_TOLERANCE)

        def add_chunk(carry: tuple, chunk: tuple[Array, Array]) -> tuple[tuple, None]:
            for point, count in zip(chunk[0].T, chunk[1], strict=True):
                squares = sum_squares(targets - point[:, None])
                added, below, above = _partition(squares, count, guess)
                carry = carry[0] + added, xp.maximum(carry[1], below), xp.minimum(carry[2], above)
            return carry, None

        return xp.scan(add_chunk, (0 * guess, guess - xp.inf, guess + xp.inf), chunks)[0]

    corner = xp.maximum(targets - x.min(axis=1)[:, None], x.max(axis=1)[:, None] - targets)
    guesses = None
    if len(counts) > _PRESAMPLE_THRESHOLD:  # a bracket from every 32nd row halves the passes
        sample_rank = xp.floor(rank * (counts[::32].sum() / counts.sum()))
        radii = compute_multivariate_radii(x[:, ::32], counts[::32], sample_rank, targets)
        guesses = xp.stack([0.95 * radii**2, 1.05 * radii**2])
    upper, tolerance = 1.001 * sum_squares(corner), 2 * _DISTANCE_TOLERANCE
    return xp.sqrt(_select_rank(evaluate_guess, 0.0, upper, counts.sum(), rank, guesses, tolerance))


def sum_squares(offsets: Array) -> Array:
    return reduce(operator.add, (offset**2 for offset in offsets))


def split_chunks(values: Array, size: int) -> Array:
    """Pad the last axis with zeros and split it into chunks, which a new first axis indexes."""
    padded = xp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)])
    return xp.moveaxis(padded.reshape(*values.shape[:-1], -1, size), -2, 0)


def find_first_ties(points: Array) -> Array:
    """Return, for each of the sorted `points`, the index of the first point that equals it."""
    is_new = xp.any(points != xp.roll(points, 1, axis=1), axis=0)
    return xp.cummax(xp.where(is_new, xp.arange(len(is_new)), 0))


def sample_rows(counts: Array, size: int) -> tuple[Array, Array]:
    """Return the sorted indices and the counts of up to `size` distinct rows.

    One comes from each of `size` equal strata, at an offset that no periodic design can match.
    """
    ranks, strata = xp.cumsum(counts > 0), xp.arange(size + 1)
    edges = strata * xp.maximum(ranks[-1], size) // size
    sampled_ranks = edges[:-1] + (strata[:-1] * _GOLDEN_FRACTION % 1 * xp.diff(edges)).astype(int)
    rows = xp.searchsorted(ranks, xp.minimum(sampled_ranks + 1, ranks[-1]))
    return rows, xp.where(sampled_ranks < ranks[-1], counts[rows], 0)


def _compute_cumulative_sum(values: Array) -> Array:
    """These small matrix products are several times faster than `xp.cumsum`."""
    within = split_chunks(values, 16) @ xp.triu(xp.ones((16, 16)))
    before = xp.cumsum(within[:, -1]) - within[:, -1]
    return (within + before[:, None]).ravel()[: len(values)]


def _partition(values: Array, counts: Array, guess: Array) -> tuple[Array, Array, Array]:
    """Return the counts and the values at or below `guess`, and the values above it."""
    is_below = values <= guess
    below = xp.where(is_below & (counts > 0), values, -xp.inf)
    return xp.where(is_below, counts, 0), below, xp.where(~is_below & (counts > 0), values, xp.inf)


def _select_rank(
    evaluate_guess: Callable[[Array], tuple[Array, ...]],
    lower: Scalar,
    upper: Array,
    total: Array,
    rank: Array,
    first_guesses: Array | None = None,
    tolerance: float = 0,
) -> Array:
    """Regula falsi with the Illinois rule, with a bracket that is rounded to data values. It takes
    about a dozen passes, and is many times faster than a sort."""

    def narrow_bracket(carry: tuple) -> tuple:
        lower, upper, deficit, excess, was_enough, iteration = carry
        guess = lower + (upper - lower) * (deficit / (deficit + excess))
        if first_guesses is not None:
            first = first_guesses[xp.minimum(iteration, 1)]
            guess = xp.where((iteration < 2) & (lower <= first) & (first < upper), first, guess)
        count, below, above = evaluate_guess(xp.where(guess < upper, guess, lower))
        is_enough = count - rank >= -_COUNT_TOLERANCE
        factor, error = xp.where(is_enough == was_enough, 0.5, 1), xp.abs(count - rank + 0.5) + 0.01
        lower, upper = xp.where(is_enough, lower, above), xp.where(is_enough, below, upper)
        deficit = xp.where(is_enough, deficit * factor, error)
        excess = xp.where(is_enough, error, excess * factor)
        return lower, upper, deficit, excess, is_enough, iteration + 1

    def is_wide(carry: tuple) -> Array:
        return xp.any(carry[0] * (1 + tolerance) < carry[1])

    initial = xp.broadcast_arrays(lower, upper, rank + 0.5, total - rank + 0.5, False)
    return xp.while_loop(is_wide, narrow_bracket, (*initial, 0))[1]
