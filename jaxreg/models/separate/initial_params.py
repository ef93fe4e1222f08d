"""Start values for separate parameters: from a fit to the pooled groups, then group by group."""

from dataclasses import replace

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend, bind_static
from jaxreg.backends.solve_task import fix_bounds
from jaxreg.core.problem import Problem
from jaxreg.linalg.block_arrow import solve_with_root
from jaxreg.models.separate.problem import GroupedProblem
from jaxreg.models.separate.steps import split_bounds
from jaxreg.regression.coefficients import CoefficientFunction
from jaxreg.regression.problem import RegressionProblem
from jaxreg.solvers.interfaces import SolverOptions
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt
from jaxreg.strategies.curves import multistart
from jaxreg.strategies.curves.candidates import generate_candidates
from jaxreg.strategies.curves.coefficients import find_initial_params
from jaxreg.strategies.curves.components import has_peaks
from jaxreg.strategies.curves.multistart import search_starts
from jaxreg.strategies.curves.problems import get_curve, get_data_columns
from jaxreg.strategies.curves.symmetries import relabel_params
from jaxreg.strategies.interface import FitOptions

_CANDIDATE_COUNT = 12  # of each of four kinds
# Few steps, because very different groups can make the pooled fit diverge.
_SHORT_BUDGET = multistart.SearchBudget(128, ((6, 7),))


def fill_from_pooled_fit(
    backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray, is_thorough: bool
) -> np.ndarray:
    """Return `start`, which has a row for each of `indices`, with its NaNs filled."""
    function, backend = options.function, backend.transform_problems(_pool_groups)
    first, pooled = function.first_indices, pool_options(options)
    points = np.full((backend.dataset_count, pooled.size), np.nan)
    points[indices] = reference = start[:, first]
    if has_peaks(pooled) and pooled.least_squares and function.rowwise:
        backend = backend.transform_problems(_average_replicates)
    if isinstance(function.inner, CoefficientFunction) or has_peaks(pooled):  # both search
        points = find_initial_params(backend, pooled, points)[indices]
        return np.where(np.isnan(start), points[:, function.inner_indices], start)
    can_search = pooled.size <= multistart.MAX_SEARCH_PARAMS
    if not (can_search and np.isnan(reference).all()):
        points = multistart.guess_initial_params(backend, pooled, points)
    points = points[indices]
    if can_search:
        is_thorough |= function.inner.periodic or pooled.nonlinear_count > 2
        budget = None if is_thorough else _SHORT_BUDGET
        points = search_starts(backend, pooled, indices, points, reference, False, budget)
    stage = bind_static(relabel_params, pooled.linear)
    arguments = points, reference, pooled.tile_bounds(len(indices))
    points = backend.map_problems(stage, indices, arguments, 4, SCREENING_ROW_COUNT)
    return np.where(np.isnan(start), points[:, function.inner_indices], start)


def pool_options(options: FitOptions) -> FitOptions:
    """Return the options of the fit in which all parameters are shared."""
    inner, first = options.function.inner, options.function.first_indices
    lower, upper = (
        None if bounds is None else np.append(bounds[first], bounds[options.size :])
        for bounds in (options.lower, options.upper)
    )
    pooled = replace(options, size=len(first), function=inner, lower=lower, upper=upper)
    transforms = None if options.transforms is None else options.transforms[first]
    solver = NewtonSolver(False, LevenbergMarquardt())
    return replace(pooled, primary_solver=solver, strategy=None, transforms=transforms)


def _pool_groups(problem: GroupedProblem) -> Problem:
    return problem.pool_groups()


def _average_replicates(problem: RegressionProblem) -> RegressionProblem:
    """Merge the rows that have equal predictors, as spectra on one grid do. That keeps the optimum
    of least squares, and the groups' differences no longer look like noise that hides peaks."""
    columns = [c.reshape(len(c), -1) for c in get_curve(problem).columns]
    order = xp.lexsort([column[:, j] for column in columns for j in range(column.shape[1])])
    problem, keys = problem.map_rows(lambda values: values[order]), xp.hstack(columns)[order]
    is_first, dataset = xp.append(True, (keys[1:] != keys[:-1]).any(axis=1)), problem.dataset
    codes, ones = xp.cumsum(is_first) - 1, xp.ones(len(order))
    terms = xp.column_stack([dataset.apply_weights(values) for values in (ones, dataset.y)])
    weights, totals = xp.segment_sum(terms, codes, len(order))[codes].T
    is_kept, weights = is_first & (weights > 0), xp.where(weights > 0, weights, 1)
    return problem.with_dataset(y=totals / weights, weights=weights, frequencies=1.0 * is_kept)


def choose_group_params(
    problem: GroupedProblem, arguments: tuple[Array, Array, Array, SolverOptions]
) -> Array:
    """With the shared parameters fixed, give each group the best of its values in `coefficients`
    (unless NaN), its values in `alternative`, and some candidates. Only groups with a parameter
    in `free_mask` change."""
    coefficients, alternative, free_mask, options = arguments
    if problem.fixed_values is not None:
        options = fix_bounds(options, problem.fixed_values[: len(coefficients)])
    filled = xp.where(xp.isnan(coefficients), alternative, coefficients)
    point = problem.split_vector(params := xp.nan_to_num(problem.compute_initial_params(filled)))
    problem = problem.hold_weights(params)
    function, indices = problem.function, problem.indices.per_group
    lower, upper = (bounds.per_group for bounds in split_bounds(problem, options))
    is_linear = np.isin(function.separate_indices, function.inner.linear)
    is_missing = xp.isnan(coefficients[indices]).any(axis=1)
    squares = problem.to_weighted_squares(params) if is_linear.any() else None
    candidates = _list_candidates(problem, coefficients[indices], point.per_group[0])[:, None]
    if squares is not None and is_linear.all():  # every candidate leads to the same solution
        candidates = candidates[:1]
    alternative = xp.where(is_missing[:, None], candidates[0], alternative[indices])

    def try_candidate(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        values = xp.clip(xp.where(index < 0, alternative, candidates[index]), lower, upper)
        if squares is not None:
            trial = point._replace(per_group=values)
            _, gradient, curvature = squares.compute_group_derivatives(trial)
            root = curvature.invert_blocks(xp.broadcast_to(~is_linear, values.shape)).root
            values = xp.clip(values + solve_with_root(root, gradient.per_group)[0], lower, upper)
        objectives = problem.compute_group_objectives(point._replace(per_group=values))
        improves = objectives + 1e-6 * xp.abs(objectives) < best[1]
        return xp.where(improves[:, None], values, best[0]), xp.where(improves, objectives, best[1])

    initial = point.per_group, xp.where(is_missing, xp.inf, problem.compute_group_objectives(point))
    best = xp.fori_loop(-1, len(candidates), try_candidate, initial)[0]
    best = xp.where(free_mask[indices].any(axis=1, keepdims=True), best, point.per_group)
    return problem.join_vector(point._replace(per_group=best))[: len(coefficients)]


def _list_candidates(problem: GroupedProblem, per_group: Array, default: Array) -> Array:
    """Return quantiles of the groups' values with their median first, multiples of that median,
    points along the first predictor, and the multistart search's draws."""
    size, count, pooled = len(default), _CANDIDATE_COUNT, problem.pool_groups()
    levels = (np.arange(count) + 0.5) / count
    quantiles = xp.nanquantile(per_group, levels, axis=0, method="nearest")
    quantiles = xp.where(xp.isnan(quantiles), default, quantiles)
    median, is_counted = quantiles[count // 2], problem.dataset.counts > 0
    x = get_data_columns(problem)[0].reshape(len(is_counted), -1)[:, 0]
    low = xp.min(x, where=is_counted, initial=xp.inf)
    high = xp.max(x, where=is_counted, initial=-xp.inf)
    x_values = xp.broadcast_to((low + levels * (high - low))[:, None], quantiles.shape)
    multiples = median * np.append(np.geomspace(1 / 500, 500, count - 1), -1)[:, None]
    values = xp.concatenate([multiples.at[count // 2 - 1].set(median / 1.9), x_values])
    sample = pooled.subsample_rows(SCREENING_ROW_COUNT, xp)
    draws = generate_candidates(sample, count, size, SolverOptions(0, 0), True)
    one_at_a_time = [xp.where(np.arange(size) == j, values, median) for j in range(size)]
    return xp.concatenate([median[None], quantiles, *one_at_a_time, draws])
