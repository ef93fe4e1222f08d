"""Built-in curves whose optimum is finite but singular, which the general diagnosis would report
as unbounded: a Voigt profile with one zero width, and an oral dose with equal rates."""

from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend
from jaxreg.core.problem import Problem
from jaxreg.regression.guesses import Guess
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.attempts import list_fallback_attempts
from jaxreg.strategies.curves.components import find_layout
from jaxreg.strategies.curves.features import compute_ranges
from jaxreg.strategies.interface import Estimates, FitOptions, needs_fallback

_NEGLIGIBLE_SHARE = 1e-4  # of a peak's other width, or of a shape's interval
_EQUAL_RATE_TOLERANCE = 1e-3


def solve_on_bounds(
    backend: Backend, options: FitOptions, estimates: Estimates, indices: np.ndarray
) -> np.ndarray:
    """Move widths and shapes onto the bounds that steps on a log or logit scale only approach.

    Return the `indices` that remain, without those that have an optimum there.
    """
    layout, best = find_layout(options), estimates.solve_result
    if layout is None or options.lower is None or options.upper is None:
        return indices
    is_suspect = needs_fallback(best.status[indices]) | best.flat[indices]
    remaining, indices = indices, indices[is_suspect]
    points = best.point[indices, : options.size]
    lower, upper = options.lower[: options.size], options.upper[: options.size]
    scales = np.tile(np.where(layout.create_mask("shape"), upper - lower, 0), (len(indices), 1))
    for peak in layout.peaks:
        if len(widths := peak.list_indices("width")) > 1:
            scales[:, widths] = points[:, widths].max(axis=1, keepdims=True)
    margins = _NEGLIGIBLE_SHARE * np.where(np.isfinite(scales), scales, 0)
    starts = np.where(points - lower < margins, lower, points)
    starts = np.where(upper - points < margins, upper, starts)
    moved_mask = np.abs(starts - points) > 0
    if not (is_moved := moved_mask.any(axis=1)).any():
        return remaining
    indices, moved_mask = indices[is_moved], moved_mask[is_moved]
    result = list_fallback_attempts(options)[0].run_on(backend, indices, starts[is_moved])
    # A Gaussian width has no derivative at zero, which is not a loss of rank.
    result.nonidentifiable_mask[moved_mask] = False
    is_kept = result.objective <= best.objective[indices] + result.resolution
    is_kept &= (result.status == Status.BOUNDARY) & np.isfinite(result.stderr).all(axis=1)
    is_kept &= ~result.nonidentifiable_mask.any(axis=1)
    estimates.store_results(indices, result, is_kept)
    return np.setdiff1d(remaining, indices[is_kept])


def flag_equal_rates(
    backend: Backend, options: FitOptions, estimates: Estimates, unbounded: np.ndarray
) -> np.ndarray:
    """Mark the fits whose exchangeable rates coincide as unidentified, and return the others.

    The two branches meet there, so the Jacobian is singular at estimates that are finite.
    """
    guess: Any = getattr(options.function, "guess", None)
    is_whole = isinstance(guess, Guess) and len(guess.names) == options.size
    if not (is_whole and (pair := guess.exchangeable_indices) and len(unbounded)):
        return unbounded
    first, second = estimates.solve_result.point[unbounded][:, pair].T
    durations = backend.map_problems(_find_duration, unbounded, None, 1, SCREENING_ROW_COUNT)
    is_equal = np.abs(first - second) < _EQUAL_RATE_TOLERANCE * first
    is_equal &= (first * durations > 0.01) & (first * durations < 1e3)  # else both diverge
    equal = unbounded[is_equal]
    estimates.flag_params(equal, Status.UNIDENTIFIED, np.ones((len(equal), options.size), bool))
    return unbounded[~is_equal]


def _find_duration(problem: Problem, _: None) -> Array:
    return compute_ranges(problem)[1, 0]
