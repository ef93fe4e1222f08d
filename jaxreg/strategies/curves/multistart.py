"""Finding start values for any curve: many candidates, and a few steps from the best of them."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree, split_range
from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend, bind_static
from jaxreg.core.problem import Problem
from jaxreg.strategies.attempts import Attempt, create_exploration
from jaxreg.strategies.curves import components, waves
from jaxreg.strategies.curves.candidates import draw_mutation_mask, generate_candidates
from jaxreg.strategies.curves.features import Feature, move_to_feature
from jaxreg.strategies.curves.point_maps import map_points
from jaxreg.strategies.curves.problems import get_curve, to_least_squares
from jaxreg.strategies.curves.symmetries import compute_label_cost
from jaxreg.strategies.interface import FitOptions

MAX_SEARCH_PARAMS = 30  # random candidates are useless for more
SEARCH_ROW_COUNT = 1024
_CANDIDATE_BATCH_SIZE = 64
_MAX_CONCURRENT_STARTS = 1 << 17  # over all data sets


class SearchBudget(NamedTuple):
    candidate_count: int
    rounds: tuple[tuple[int, int], ...]  # each round's number of best starts, and its step count


FEATURE_BUDGET = SearchBudget(2048, ((32, 12), (4, 40)))
_SMALL_BUDGET = SearchBudget(1024, ((64, 10), (8, 40)))
_LARGE_BUDGET = SearchBudget(8192, ((512, 12), (32, 60)))


def guess_initial_params(backend: Backend, options: FitOptions, start: np.ndarray) -> np.ndarray:
    """Return `start` with its NaNs filled from the best of a few candidates."""
    if components.find_layout(options):
        return components.search_components(backend, options, np.arange(len(start)), start)
    if options.size > MAX_SEARCH_PARAMS:
        return np.where(np.isnan(start), 1.0, start)
    indices = np.arange(backend.dataset_count)
    if options.pilot_sample is None:
        return choose_candidates(backend, options, indices, start)
    points, merits = score_starts(backend, options, indices, start, options.pilot_sample.optima)
    return points[indices, merits.argmin(axis=1)]


def choose_candidates(
    backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Return `start` with its NaNs filled from the best of a few random candidates."""
    stage = bind_static(
        rank_candidates, options.linear, 64 if options.nonlinear_count > 1 else 32, 1
    )
    arguments = (start, np.zeros(len(start), bool), options.tile_bounds(len(start)), None)
    return backend.map_problems(stage, indices, arguments, 8, SCREENING_ROW_COUNT, True)[:, 0]


def score_starts(
    backend: Backend,
    options: FitOptions,
    indices: np.ndarray,
    start: np.ndarray,
    points: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill the NaNs of `start` from each of `points`. Return `_score_point` of the results, by
    data set and point."""
    starts = np.where(np.isnan(start)[:, None], points, start[:, None]).reshape(-1, options.size)
    stage, indices = bind_static(_score_point, options.linear), indices.repeat(len(points))
    arguments = (starts, options.tile_bounds(len(starts)))
    starts, merits = backend.map_problems(stage, indices, arguments, 1, SCREENING_ROW_COUNT, True)
    return starts.reshape(len(start), len(points), -1), merits.reshape(len(start), -1)


def search_starts(
    backend: Backend,
    options: FitOptions,
    indices: np.ndarray,
    best: np.ndarray,
    reference: np.ndarray,
    mutates: bool,
    budget: SearchBudget | None = None,
    feature: Feature | None = None,
) -> np.ndarray:
    """Return starts at least as good as `best`; among ties, the nearest to `reference`.

    If `mutates`, candidates keep most of `best`, which finds a component that it has missed.
    With a `feature`, candidates take its location and width.
    """
    if components.has_peaks(options):
        return components.search_again(backend, options, indices, reference)
    is_easy = options.nonlinear_count <= 2 - options.function.periodic
    candidate_count, rounds = budget or (_SMALL_BUDGET if is_easy else _LARGE_BUDGET)
    starts = []
    for part in split_range(len(indices), _MAX_CONCURRENT_STARTS // rounds[0][0]):
        chunk, base, target = index_tree((indices, best if mutates else None, feature), part)
        points = draw_starts(backend, options, chunk, (candidate_count, rounds[0][0]), base, target)
        points[:, -1] = best[part]
        for count, steps in rounds:
            attempt = create_exploration(options, steps)
            points, objectives, ties = explore_starts(backend, attempt, chunk, points[:, :count])
            # Before the last round, equal optima have not been approached equally closely.
            ties = ties * (1 if count == rounds[-1][0] else 1e4)
            points = sort_best_first(options, points, objectives, ties, reference[part], np)
        starts.append(points[:, 0])
    return np.concatenate(starts)


def draw_starts(
    backend: Backend, options: FitOptions, indices: Array, counts: tuple, base: Any, feature: Any
) -> np.ndarray:
    """Run `rank_candidates` with these two `counts`. `base` and `feature` may be None."""
    mutates = np.full(count := len(indices), base is not None)
    base = np.full((count, options.size), np.nan) if base is None else base
    stage = bind_static(rank_candidates, options.linear, *counts)
    arguments = (base, mutates, options.tile_bounds(count), feature)
    return backend.map_problems(stage, indices, arguments, _CANDIDATE_BATCH_SIZE, SEARCH_ROW_COUNT)


def explore_starts(
    backend: Backend, attempt: Attempt, indices: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each data set and start, the end point, its objective and its resolution."""
    options, shape = attempt.options, starts.shape[:2]
    solver_options = attempt.create_solver_options(backend.tolerance)
    indices, starts = indices.repeat(shape[1]), starts.reshape(-1, options.size)
    ends = backend.explore_starts(attempt.solver, solver_options, indices, starts, SEARCH_ROW_COUNT)
    points, objectives, resolutions = (values.reshape(*shape, -1) for values in ends)
    return points[..., : options.size], objectives[..., 0], resolutions[..., 0]


def sort_best_first(
    options: FitOptions, points: Array, objectives: Array, resolutions: Array, start: Array, xp: Any
) -> Array:
    """Sort each data set's points by objective, and ties for the best by `compute_label_cost`."""
    rows = np.arange(len(points))[:, None]
    best = rows, objectives.argmin(axis=1)[:, None]
    with np.errstate(all="ignore"):
        costs = compute_label_cost(points, points[best], options.nonlinear_mask, start[:, None], xp)
        is_tied = objectives <= objectives[best] + resolutions[best]
    return points[rows, xp.lexsort((objectives, xp.where(is_tied, xp.nan_to_num(costs), np.inf)))]


def rank_candidates(
    linear: tuple[int, ...], count: int, start_count: int, problem: Problem, arguments: tuple
) -> Array:
    """Return the best `start_count` of `count` candidates, with `linear` parameters solved for.

    Candidates keep the finite entries of `base`, except for a few if `mutates`.
    """
    base, mutates, bounds, feature = arguments
    size, squares = len(base), to_least_squares(problem)
    source = problem if problem.traits.is_likelihood else squares
    points = generate_candidates(source, count, size, bounds, bool(linear))
    if feature is not None:
        points = move_to_feature(points, feature)
    if waves.has_frequencies(problem):
        rate = xp.nan if feature is None else feature.rate
        points = waves.assign_frequencies(squares, points, rate)
    if callable(guess := get_curve(problem).function.guess):
        points = points.at[0].set(guess(squares, points[0]))
    is_redrawn = xp.isnan(base) | mutates & draw_mutation_mask(count, size, linear)
    points, objectives = map_points(
        lambda point: _score_point(linear, problem, (point, bounds)),
        xp.where(is_redrawn, points, base),
        _CANDIDATE_BATCH_SIZE,
    )
    if start_count == 1:
        return points[objectives.argmin()][None]
    # Ranking logarithms in single precision is as good, and many times faster.
    scores = -xp.log(objectives - xp.minimum(2 * objectives.min(), 0)).astype(xp.float32)
    return points[xp.top_k(scores, start_count)[1]]


def _score_point(
    linear: tuple[int, ...], problem: Problem, arguments: tuple
) -> tuple[Array, Array]:
    """Return the point with its `linear` parameters solved for, and its merit, which is no NaN."""
    point, bounds = arguments
    point = bounds.clip(to_least_squares(problem).project_params(point, linear))
    params = problem.compute_initial_params(point)
    merit = problem.compute_merit(params, problem.compute_objective(params))
    return point, xp.where(xp.isfinite(merit), merit, xp.inf)
