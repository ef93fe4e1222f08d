"""Detecting other local minima of a criterion from its values along lines through one minimum."""

from collections.abc import Callable

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array

_MAX_EXCESS = 4.0  # in log-likelihood: a basin whose best probe is higher is not searched
_MAX_VECTORIZED_COST = 1 << 12  # up to which all probes of a line are evaluated at once


def find_other_basins(
    criterion: Callable[[Array], Array], minimum: Array, lines: tuple[Array, ...], cost: int
) -> Array:
    """Return for each line the best probe that lies in another basin than `minimum`, or NaN.

    `lines` holds the probes, with the shape (lines, probes, parameters); their increasing
    coordinates along each line; and those of `minimum`. One evaluation reads `cost` numbers.
    """
    points, grids, positions = lines
    batch_size = points.shape[1] if cost <= _MAX_VECTORIZED_COST else 1
    flat = points.reshape(-1, points.shape[2])
    values = xp.map_sequentially(criterion, flat, batch_size=batch_size).reshape(points.shape[:2])
    excesses = xp.where(xp.isnan(values), xp.inf, values) - criterion(minimum)
    return xp.vmap(_select_probe)(points, grids, excesses, positions)


def _select_probe(points: Array, grid: Array, excesses: Array, position: Array) -> Array:
    """Return the lowest of the `points` at which the criterion decreases away from `position`."""
    is_above = grid > position
    previous = xp.append(0, xp.where(is_above, excesses, 0)[:-1])
    following = xp.append(xp.where(is_above, 0, excesses)[1:], 0)
    is_decreasing = excesses < xp.where(is_above, previous, following) - 1e-6
    # The criterion may keep decreasing beyond the last probe.
    is_eligible = (xp.arange(len(grid)) == len(grid) - 1) | (excesses < _MAX_EXCESS)
    scores = xp.where(is_decreasing & is_eligible, excesses, xp.inf)
    return xp.where(scores.min() < xp.inf, points[xp.argmax(-scores)], xp.nan)
