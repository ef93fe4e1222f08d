"""Keeping fits on one branch where other parameter values give the identical curve.

Absorption and elimination rates can change roles, for example. `symmetries` covers the cases that
only permute parameters or change their signs; a search finds the others.
"""

from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.interface import Backend
from jaxreg.backends.solve_task import SolveResult
from jaxreg.caching.memory import Cache
from jaxreg.strategies.attempts import create_exploration, create_primary_attempt
from jaxreg.strategies.curves import components, multistart
from jaxreg.strategies.curves.symmetries import compute_label_cost
from jaxreg.strategies.interface import Estimates, FitOptions
from jaxreg.tracing.operands import has_parallel_terms

_SEARCH_SIZE, _MAX_STEPS = (256, 32), 30  # candidates, and the best of them that are explored
_MAX_COMPARED_FITS = 512  # among which `_get_pair` looks for the best determined
_PAIRS: Cache[np.ndarray] = Cache(256)  # a symmetry belongs to the function, not to the data
_HAS_PARALLEL_TERMS: Cache[bool] = Cache(256)


def may_have_equivalents(options: FitOptions, is_searched: bool) -> bool:
    """Return True if the form of the mean function justifies a search for equivalent optima."""
    function, is_small = options.function, options.size <= multistart.MAX_SEARCH_PARAMS
    if not (hasattr(function, "periodic") and is_small and options.is_reported):
        return False
    if function.periodic or options.nonlinear_count < 2 or components.has_peaks(options):
        return False
    # A function with loops is opaque, and too costly to search unless its start was searched for.
    if is_searched and function.traced.has_loop:
        return True
    inspect = partial(has_parallel_terms, function.traced, len(function.column_types))
    return _HAS_PARALLEL_TERMS.get(function.traced, inspect)


def find_equal_optimum(backend: Backend, options: FitOptions, fit: SolveResult) -> Array | None:
    """Return other coefficients with the same objective as a single `fit`, if there are any."""
    if not len(pair := _find_pair(backend, options, 0, fit.point[: options.size])):
        return None
    other = create_primary_attempt(options).run_on(backend, np.arange(1), pair[1:])
    is_equal = np.abs(other.objective[0] - fit.objective) <= fit.resolution
    return other.point[0, : options.size] if is_equal else None


def choose_branches(
    backend: Backend, options: FitOptions, estimates: Estimates, user_start: np.ndarray | None
) -> None:
    """Move each fit to the equivalent optimum that `choose_optimum` prefers."""
    if user_start is None or not (backend.dataset_count > 1 or estimates.searched.any()):
        return  # the start chooses
    if not may_have_equivalents(options, bool(estimates.searched.any())):
        return
    result, nonlinear = estimates.solve_result, np.flatnonzero(options.nonlinear_mask)
    with np.errstate(all="ignore"):
        indices = np.flatnonzero(result.is_regular)
        if not len(indices) or not len(pair := _get_pair(backend, options, estimates, indices)):
            return
        points, reference = result.point[indices, : options.size], user_start[indices][:, nonlinear]
        is_permutation = _find_copies(pair)[nonlinear].any(axis=1).all()
        # All images under a permutation have the same nonlinear parameters.
        labels = _map_points(points, pair, 1 if is_permutation else None)[..., nonlinear]
        costs = compute_label_cost(labels, 1, np.zeros(1, bool), reference[:, None], np)
        is_suspect = (costs[:, 1:] < costs[:, :1]).any(axis=1)
        is_suspect |= np.isnan(reference).all(axis=1) & (not is_permutation)
        if not len(indices := indices[is_suspect]):
            return
        starts = _map_points(points[is_suspect], pair, None)
        ends, objectives, ties = _explore_twice(backend, options, indices, starts)
        best = choose_optimum(options, ends, objectives, ties, user_start[indices], np)
        if (has_moved := ~np.isclose(best, ends[:, 0], 1e-3, 0).all(axis=1)).any():
            indices = indices[has_moved]
            moved = create_primary_attempt(options).run_on(backend, indices, best[has_moved])
            is_tied = moved.objective <= result.objective[indices] + moved.resolution
            estimates.store_results(indices, moved, is_tied & moved.is_regular)


def choose_optimum(
    options: FitOptions, points: Array, objectives: Array, resolutions: Array, start: Array, xp: Any
) -> Array:
    """Return each data set's best point. Among ties that is the nearest to the user's `start`, or
    without one, that where the first parameter to take new values (such as a volume) is largest."""
    rows, is_nonlinear = np.arange(len(points)), options.nonlinear_mask
    nearest = multistart.sort_best_first(options, points, objectives, resolutions, start, xp)[:, 0]
    best = objectives.argmin(axis=1)
    is_tied = objectives <= (objectives[rows, best] + resolutions[rows, best])[:, None]
    sizes, reference = xp.abs(points) * is_nonlinear, xp.abs(nearest[:, None]) * is_nonlinear
    is_permutation = xp.isclose(xp.sort(sizes), xp.sort(reference), 1e-2, 0).all(axis=-1)
    # A new value may happen to lie near another parameter's, so the largest gap always counts.
    gaps = xp.abs(sizes[..., None] - reference[:, None]).min(axis=-1) / (sizes + 1e-300)
    gaps = xp.where((is_tied & ~is_permutation)[..., None], gaps, 0).max(axis=1)
    is_new = gaps > xp.minimum(gaps.max(axis=1, keepdims=True) / 2, 1e-2)
    values = xp.where(is_tied, points[rows, :, is_new.argmax(axis=1)], -np.inf)
    is_undecided = is_new.any(axis=1) & (xp.isnan(start) | ~is_nonlinear).all(axis=1)
    return xp.where(is_undecided[:, None], points[rows, values.argmax(axis=1)], nearest)


def _get_pair(backend: Backend, options: FitOptions, estimates: Estimates, indices: Array) -> Array:
    """Run `_find_pair` at the best determined fit, and cache the result if that fit is precise."""
    indices = indices[:: len(indices) // _MAX_COMPARED_FITS + 1]
    errors = np.abs(estimates.stderr[indices] / estimates.params[indices])
    errors = np.nan_to_num(np.median(errors, axis=1), nan=np.inf)
    index = indices[errors.argmin()]
    find = partial(_find_pair, backend, options, index, estimates.params[index])
    bounds = None if options.lower is None else np.array([options.lower, options.upper]).tobytes()
    return _PAIRS.get((options.function, bounds), find) if errors.min() < 0.3 else find()


def _find_pair(backend: Backend, options: FitOptions, index: int, point: np.ndarray) -> np.ndarray:
    """Return the optimum at `point` and an equal one that differs beyond signs, or no rows."""
    indices, nonlinear = np.array([index]), np.flatnonzero(options.nonlinear_mask)
    starts = multistart.draw_starts(backend, options, indices, _SEARCH_SIZE, None, None)
    swaps = [(i, j) for i in nonlinear[:5] for j in nonlinear[:5] if i < j]
    starts[0, -1 - len(swaps) :] = point
    for start, (i, j) in zip(starts[0, -1 - len(swaps) :], swaps, strict=False):
        start[[i, j]] = start[[j, i]]
    ends = _explore_twice(backend, options, indices, starts[:, ::-1])
    points, objectives, resolutions = (values[0] for values in ends)
    is_other = ~np.isclose(np.abs(points), np.abs(points[0]), 1e-2, 0)[:, nonlinear].all(axis=1)
    is_other &= np.abs(objectives - objectives[0]) <= resolutions[0]
    return points[[0, is_other.argmax()] if is_other.any() else []]


def _explore_twice(backend: Backend, options: FitOptions, indices: Array, starts: Array) -> Any:
    """Logarithmic steps suit rates, but only ordinary ones can change the sign of a logarithm."""
    attempt = create_exploration(options, _MAX_STEPS)
    points = multistart.explore_starts(backend, attempt, indices, starts)[0]
    return multistart.explore_starts(backend, attempt._replace(log_steps=False), indices, points)


def _find_copies(pair: np.ndarray) -> np.ndarray:
    """Return whether parameter i of the second optimum has the size of parameter j of the first."""
    return np.isclose(np.abs(pair[1][:, None]), np.abs(pair[0]), 1e-3, 0)


def _map_points(points: Array, pair: np.ndarray, max_count: int | None) -> np.ndarray:
    """Return each point, and `max_count` starts for its image under the symmetry of `pair`."""
    (source, target), is_copy = pair, _find_copies(pair)
    origins = is_copy.argmax(axis=1)
    copies = points[:, origins] * np.sign(target * source[origins])
    # It is not known on which branch a point lies, nor whether a parameter is a logarithm.
    scaled = (points * np.abs(target / source) ** power for power in (1, -1, 2, -2))
    shifted = (points + sign * (target - source) for sign in (1, -1))
    images = islice(chain(scaled, shifted), max_count)
    return np.stack([points, *(np.where(is_copy.any(axis=1), copies, x) for x in images)], axis=1)
