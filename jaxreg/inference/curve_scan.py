"""Fitted curves tabulated over the whole axis of their predictor, and root finding between nodes.

Arrays have a leading axis of curves, which stand for data sets, groups or both.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

type CurveFunction = Callable[[np.ndarray], np.ndarray]  # elementwise, on (curves, points)

# Ratios of distances, dense near one and extending to 1e±100.
_FACTORS = np.concatenate([np.geomspace(1.4, 2000, 23), 10 ** np.geomspace(3.6, 100, 20)])
_LINEAR_FRACTIONS, _LOG_FRACTIONS = np.linspace(0, 1, 193), np.linspace(0, 1, 50)[1:-1]
NODE_COUNT = len(_LINEAR_FRACTIONS) + len(_LOG_FRACTIONS[::3]) + len(_LOG_FRACTIONS) + 2
NODE_COUNT += 3 * len(_FACTORS)
_PLATEAU_CHANGE = 1e-6  # between the last two nodes, relative to the change since the data


class CurveScan:
    """The `means` of curves at sorted `nodes`, which are dense within the data's range.

    `ranges` has each curve's lowest, highest and smallest positive x. No node lies outside
    `bounds`, which like `ends` and `limits` has the shape (2, curves, 1), for the two sides.
    """

    def __init__(self, compute_means: CurveFunction, ranges: np.ndarray, bounds: np.ndarray):
        self.compute_means, self.bounds = compute_means, bounds
        low, high = _choose_dense_range(ranges, bounds)
        self.nodes = _create_nodes(low, high, ranges[:, 2:]).clip(*bounds)
        self.means = np.array(compute_means(self.nodes))
        self.indices = np.arange(NODE_COUNT)
        self.dense_mask = (self.nodes >= low) & (self.nodes <= high)
        has_value = self.dense_mask & np.isfinite(self.means)
        self.center = (has_value.cumsum(1) * 2 >= has_value.sum(1, keepdims=True)).argmax(1)[
            :, None
        ]
        self.is_defined = has_value.any(axis=1, keepdims=True)
        # The indices of the last finite means, and the x at which the domain or the bounds end.
        self.ends = self._find_run(np.isfinite(self.means), self.center, self.center)
        self.limits = np.stack([self._find_domain_limit(side) for side in (0, 1)])

    def get_nodes(self, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.nodes, indices.clip(0, NODE_COUNT - 1), axis=1)

    def get_means(self, indices: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.means, indices.clip(0, NODE_COUNT - 1), axis=1)

    def create_mask(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Return a mask of the nodes from index `first` to `last`, inclusive."""
        return (self.indices >= first) & (self.indices <= last) & self.is_defined

    def has_plateau(self, end: np.ndarray, inward: int) -> np.ndarray:
        """Return True where the means have converged at the index `end`."""
        last, center = self.get_means(end), self.get_means(self.center)
        return np.abs(last - self.get_means(end + inward)) <= _PLATEAU_CHANGE * abs(last - center)

    @cached_property
    def branch_ends(self) -> np.ndarray:
        """The indices to which the data's range extends before a turning point or a pole."""
        mask = self.dense_mask & self.create_mask(*self.ends)
        first, last = mask.argmax(1)[:, None], NODE_COUNT - 1 - mask[:, ::-1].argmax(1)[:, None]
        variation = np.fmax.reduce(np.where(mask, abs(self.means - self.get_means(first)), 0), 1)
        steps, cells = np.diff(self.means), self.indices[:-1]
        tolerance = 1e-9 * variation[:, None] + 1e-13 * np.abs(self.means[:, 1:])
        directions = np.stack([steps > tolerance, steps < -tolerance])
        # The outermost cells within the range set the direction in which each side must continue.
        right = np.logical_or.accumulate(directions & (cells >= last - 2), axis=2).all(axis=0)
        left = np.logical_or.accumulate((directions & (cells <= first + 1))[..., ::-1], axis=2)
        left = left.all(axis=0)[:, ::-1]
        is_monotone = ~(np.pad(left, ((0, 0), (0, 1))) | np.pad(right, ((0, 0), (1, 0))))
        return self._find_run(is_monotone & self.create_mask(*self.ends), first, last)

    def _find_run(self, mask: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Extend the indices `first` and `last` outward while `mask` is set."""
        left = np.where(~mask & (self.indices < first), self.indices, -1).max(1) + 1
        right = np.where(~mask & (self.indices > last), self.indices, NODE_COUNT).min(1) - 1
        return np.stack([left, right])[..., None]

    def _find_domain_limit(self, side: int) -> np.ndarray:
        """Return the x at which one side ends. A node is moved to any finite edge besides zero."""
        end, outward = self.ends[side], 2 * side - 1
        inner, outer = self.get_nodes(end), self.get_nodes(end + outward)
        is_zero = (inner != outer) & ((inner == 0) | (outer == 0))
        is_zero |= (abs(inner) < 1e-12 * abs(self.get_nodes(self.center))) & (inner != outer)
        # Beyond a plateau, the cause of NaN is overflow.
        is_edge = np.isnan(self.get_means(end + outward)) & ~self.has_plateau(end, -outward)
        is_edge &= self.is_defined & ~is_zero & (abs(inner) < 1e30)
        for _ in range(60 * bool(is_edge.any())):
            is_finite = np.isfinite(self.compute_means(middle := (inner + outer) / 2))
            inner, outer = np.where(is_finite, middle, inner), np.where(is_finite, outer, middle)
        if len(rows := np.flatnonzero(is_edge)):
            end[rows] += outward
            self.nodes[rows, end[rows, 0]] = inner[rows, 0]
            self.means[rows, end[rows, 0]] = self.compute_means(inner)[rows, 0]
        return np.where(is_zero, 0, np.where(is_edge, inner, self.bounds[side]))


def find_roots(
    function: CurveFunction, first: np.ndarray, second: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return where `function` changes sign between `first` and `second`; NaN outside `mask`."""
    from scipy.optimize.elementwise import find_root  # slow to import

    roots, points, indices = np.full(mask.shape, np.nan), first.copy(), np.flatnonzero(mask)
    if not len(indices):
        return roots

    def evaluate(x: np.ndarray, active: np.ndarray) -> np.ndarray:
        active = active.astype(int)
        points.flat[active] = x
        return np.clip(function(points).flat[active], -1e300, 1e300)

    ends = np.sort([first.flat[indices], second.flat[indices]], axis=0)
    tolerances = {"xrtol": 1e-13, "xatol": 1e-150, "fatol": 0}
    result = find_root(evaluate, tuple(ends), args=(indices,), tolerances=tolerances, maxiter=150)
    # Rounding can remove the change of sign from a bracket that has a root at one end.
    nearest = np.where(abs(result.f_bracket[0]) < abs(result.f_bracket[1]), *result.bracket)
    roots.flat[indices] = np.where(np.isnan(result.x), nearest, result.x)
    return roots


def _choose_dense_range(ranges: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the data's range, with any finite bound in place of its end."""
    low, high = np.where(np.isfinite(bounds), bounds, ranges.T[:2, :, None])
    width = np.diff(ranges[:, :2])
    width = np.where(width > 0, width, 1 + abs(low))
    low = np.where((low >= high) & np.isfinite(bounds[1]), high - width, low)
    return low, np.where(low < high, high, low + width)


def _create_nodes(low: np.ndarray, high: np.ndarray, smallest: np.ndarray) -> np.ndarray:
    """Doses spread over decades, and curves often have a singularity at or just below zero."""
    width, largest = high - low, np.maximum(abs(low), abs(high))
    smallest = np.fmin(smallest, largest / 2)
    logarithmic = smallest * (largest / smallest) ** _LOG_FRACTIONS
    linear, distances = low + width * _LINEAR_FRACTIONS, width * _FACTORS / 64
    linear[:, -1:] = high
    parts = [linear, low - distances, high + distances, logarithmic, smallest / _FACTORS]
    parts += [0 * low, smallest * (1 + 1e-3), -logarithmic[:, ::3] / 10]
    return np.sort(np.concatenate(parts, axis=1), axis=1)
