"""Bandwidths that minimize the leave-one-out squared error."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.models.local.neighbours import compute_sd, find_first_ties, sample_rows
from jaxreg.models.local.smoother import Smoother

_MAX_SEARCH_ROWS = 4096  # with several predictors
# The search is in the logarithm of the bandwidth over that of the normal reference rule.
_GRID = np.log(2) * np.arange(-4, 6)
_BOUND = 7.0  # in both directions; an irrelevant predictor has no finite optimum
_DIFFERENCE_STEP, _MAX_STEP, _TOLERANCE, _MAX_ITERATIONS = 2e-3, 0.7, 1e-3, 60


class _SearchState(NamedTuple):
    best_point: Array
    best_value: Scalar
    step: Array
    iteration: Scalar
    is_done: Scalar


def cross_validate_bandwidths(smoother: Smoother, y: Array, omitted_counts: Array) -> Array:
    """`omitted_counts` is the number of each row's observations that are left out together."""
    dimension, total = len(smoother.x), smoother.counts.sum()
    if dimension > 1 and len(y) > _MAX_SEARCH_ROWS:
        rows, counts = sample_rows(smoother.counts, _MAX_SEARCH_ROWS)
        x, weights = smoother.x[:, rows], smoother.weights[rows]
        smoother = replace(smoother, x=x, counts=counts, weights=weights)
        y, omitted_counts = y[rows], xp.minimum(omitted_counts[rows], counts)
    x, counts, weights = smoother.x, smoother.counts, smoother.weights
    rate = -1 / (4 + dimension)  # the optimal bandwidth is proportional to nobs**rate
    reference = 1.06 * compute_sd(x, counts) * counts.sum() ** rate
    ties, zeros = find_first_ties(x), xp.zeros(len(y))
    remaining = zeros.at[ties].add(counts) - zeros.at[ties].max(omitted_counts)
    omitted = xp.where(remaining < 1e-9, zeros.at[ties].add(counts * weights), 0)[ties]

    def compute_error(log_ratios: Array) -> Array:
        trial = replace(smoother, scales=reference * xp.exp(log_ratios))
        values = trial.smooth(y, zeros, x, trial.compute_radii(x), omitted)
        errors = (y - values.fitted) / (1 - omitted_counts * weights * values.unit_leverage)
        return xp.sum(xp.where(counts > 0, counts * weights * errors**2, 0))

    return reference * xp.exp(_minimize(compute_error, dimension)) * (total / counts.sum()) ** rate


def _minimize(function: Callable[[Array], Array], size: int) -> Array:
    """Search a coarse grid, as there may be several minima, and then take Newton steps with finite
    differences. Both phases share one loop, so that `function` is compiled once."""
    axes, pairs = np.eye(size), list(combinations(range(size), 2))
    stencil = np.vstack([0 * axes[0], axes, -axes, *(axes[i] + axes[j] for i, j in pairs)])
    grid, capacity = np.outer(_GRID, np.ones(size)), max(len(stencil), len(_GRID))

    def compute_step(point: Array, values: Array) -> tuple[Array, Array]:
        """Return the Newton step and its predicted gain."""
        changes = values - values[0]
        up, down = changes[1 : size + 1], changes[size + 1 : 2 * size + 1]
        slopes, curvature = (up - down) / 2, xp.diag(up + down)
        for k, (i, j) in enumerate(pairs, 2 * size + 1):
            curvature = curvature.at[(i, j), (j, i)].set(changes[k] - up[i] - up[j])
        is_free = ~((xp.abs(point) >= _BOUND) & (point * slopes < 0))
        eigenvalues, vectors = xp.linalg.eigh(curvature * is_free * is_free[:, None])
        lengths = (slopes * is_free) @ vectors / (xp.abs(eigenvalues) + 1e-300) * _DIFFERENCE_STEP
        step = -vectors @ xp.clip(lengths, -_MAX_STEP, _MAX_STEP)
        step = xp.clip(point + xp.nan_to_num(step), -_BOUND, _BOUND) - point
        return step, xp.abs(step @ slopes) / _DIFFERENCE_STEP

    def run_iteration(state: _SearchState) -> _SearchState:
        is_grid, trial = xp.equal(state.iteration, 0), state.best_point + state.step
        offsets = _DIFFERENCE_STEP * np.resize(stencil, (capacity, size))
        points = xp.where(is_grid, np.resize(grid, (capacity, size)), trial + offsets)
        count, unset = xp.where(is_grid, len(grid), len(stencil)), xp.full(capacity, xp.inf)
        values = xp.fori_loop(0, count, lambda k, old: old.at[k].set(function(points[k])), unset)
        values = xp.where(xp.isnan(values), xp.inf, values)
        step, gain = compute_step(trial, values)
        is_better = values[0] <= state.best_value
        step = xp.where(is_better, step, state.step / 4)
        is_short = xp.abs(step).max() < _TOLERANCE
        is_done = is_short | is_better & ~(gain > 1e-10 * values[0])
        best_point = xp.where(is_better, trial, state.best_point)
        return _SearchState(
            xp.where(is_grid, points[values.argmin()], best_point),
            xp.where(is_grid, xp.inf, xp.minimum(values[0], state.best_value)),
            xp.where(is_grid | is_done & ~(is_better & is_short), 0, step),
            state.iteration + 1,
            ~is_grid & (is_done | (state.iteration >= _MAX_ITERATIONS)),
        )

    initial = _SearchState(xp.zeros(size), xp.inf, xp.zeros(size), 0, False)
    final = xp.while_loop(lambda state: ~state.is_done, run_iteration, initial)
    return final.best_point + xp.where(final.iteration > _MAX_ITERATIONS, 0, final.step)
