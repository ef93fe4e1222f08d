"""The limits of the parameters of a curve that has no finite optimum.

A parameter diverges if the fitted curve can be reproduced as it is scaled without bound in exactly
one direction, or if it must keep moving to compensate for one that does.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import Backend, bind_static
from jaxreg.backends.solve_task import fix_bounds
from jaxreg.core.problem import Problem
from jaxreg.families.builtin import GAUSSIAN
from jaxreg.families.links import LINKS
from jaxreg.regression.problem import RegressionProblem, get_regression
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt
from jaxreg.strategies.curves.multistart import MAX_SEARCH_PARAMS, SEARCH_ROW_COUNT
from jaxreg.strategies.curves.problems import get_curve, to_least_squares
from jaxreg.strategies.interface import Estimates, FitOptions

_MIN_STEP_COUNT = 5  # enough to leave any gap between doses
_STEADY_RATIO = 0.92  # of two increments; towards a finite limit it is about 0.7
# Cumulative scale factors. The first two steps are equal, so that increments can be compared.
_SCALE_FACTORS = 2.0 ** np.array([0.5, 1, 3, 7, 12, 40, 100])
_ITERATIONS_PER_STEP = 4


def report_limits(
    backend: Backend, options: FitOptions, estimates: Estimates, indices: np.ndarray
) -> None:
    """Replace an unbounded fit's divergent parameters by limits, and undetermined ones by NaN."""
    fitted, flagged_mask = estimates.solve_result.point[indices], estimates.flagged_mask[indices]
    points = fitted[:, : options.size]
    limits = np.full(points.shape, np.nan)
    if options.size <= MAX_SEARCH_PARAMS and options.is_reported:
        paths = _follow_paths(backend, options, indices, fitted, flagged_mask & (points != 0))
        limits, is_dependent = _find_limits(paths, ~options.nonlinear_mask)
        flagged_mask |= is_dependent
    if options.lower is not None and options.upper is not None:
        limits = np.clip(limits, options.lower[: options.size], options.upper[: options.size])
    estimates.flag_params(indices, Status.UNBOUNDED, flagged_mask)
    estimates.params[indices] = np.where(flagged_mask, limits, points)


class ScalingPaths(NamedTuple):
    """The leading axes are the data set, the side (up, down) and the parameter that is scaled."""

    step_count: np.ndarray  # of the steps that reproduce the curve
    points: np.ndarray  # before and after each step; NaN where the step fails
    column_norms: np.ndarray  # of the Jacobian at those points, in units of the tolerance
    is_signed: np.ndarray  # the curve changes if the parameter's last value changes sign
    response_scale: np.ndarray  # one for each data set


@np.errstate(all="ignore")
def _follow_paths(
    backend: Backend, options: FitOptions, indices: np.ndarray, fitted: np.ndarray, mask: np.ndarray
) -> ScalingPaths:
    """Return the paths from the points `fitted`, for the parameters in `mask`."""
    stage = bind_static(_reproduce_curve, replace(options, least_squares=True).projected)
    shape = (len(indices), 2, options.size)
    points, norms = np.full((2, *shape, len(_SCALE_FACTORS) + 1, options.size), np.nan)
    points[..., 0, :] = fitted[:, None, None, : options.size]
    counts = np.zeros(shape, int)
    paths = ScalingPaths(counts, points, norms, counts > 0, np.ones(len(indices)))
    factors = np.concatenate([[1 / _SCALE_FACTORS[0], 1], _SCALE_FACTORS])
    increments = np.diff([np.log(factors), 1 / factors])
    active = np.nonzero(np.broadcast_to(mask[:, None], shape))
    for step, ratios in enumerate((increments[:, 1:] / increments[:, :-1]).T):
        rows, sides, scaled = active
        if not len(rows):
            break
        last, previous = points[*active, step], points[*active, max(step - 1, 0)]
        # Starts for parameters that follow the factor's logarithm, its reciprocal or its power.
        power = last * np.where(last * previous > 0, last / previous, 1) ** ratios[0]
        starts = np.stack([*(last + ratio * (last - previous) for ratio in ratios), power], axis=1)
        fixed_values, factor = np.full(last.shape, np.nan), _SCALE_FACTORS[step] ** (1 - 2 * sides)
        fixed_values[np.arange(len(rows)), scaled] = fitted[rows, scaled] * factor
        arguments = (fitted[rows], fixed_values, starts, options.tile_bounds(len(rows)))
        results = backend.map_problems(stage, indices[rows], arguments, 4, SEARCH_ROW_COUNT)
        is_kept, new_points, new_norms, is_signed, paths.response_scale[rows] = results
        active = (rows[is_kept], sides[is_kept], scaled[is_kept])
        points[*active, step + 1] = new_points[is_kept]
        norms[*active, step + 1] = new_norms[is_kept]
        paths.step_count[active], paths.is_signed[active] = step + 1, is_signed[is_kept]
    return paths


def _reproduce_curve(projected: tuple[int, ...], problem: Problem, arguments: tuple) -> tuple:
    """Return whether the free parameters can reproduce the fitted curve, followed by this step's
    entries of `ScalingPaths`."""
    fitted, fixed_values, starts, bounds = arguments
    target, tolerance = _create_target_problem(problem, fitted)
    linear = projected if target.link == LINKS["identity"] else ()
    is_free, fixed_values = xp.isnan(fixed_values), bounds.clip(fixed_values)
    options = SolverOptions(0.0, _ITERATIONS_PER_STEP, bounds.lower, bounds.upper)
    options = fix_bounds(options, fixed_values)._replace(log_scale_mask=xp.asarray(True))
    constrained = target.with_regression(predictor=get_curve(target).fix_params(fixed_values))
    starts = xp.vmap(lambda start: options.clip(constrained.project_params(start, linear)))(starts)
    objectives = xp.nan_to_num(xp.vmap(constrained.compute_objective)(starts), nan=xp.inf)
    solver = NewtonSolver(False, LevenbergMarquardt(), use_qr=True, linear=linear)
    scale = target.compute_convergence_scale()
    state = solver.create_state(scale, starts[objectives.argmin()], options)
    run_step = partial(solver.run_step, constrained, options=options)
    state = xp.fori_loop(0, _ITERATIONS_PER_STEP, lambda _, state: run_step(state), state)
    point, dataset = state.params, target.dataset
    jacobian = target.predictor.compute_jacobian(point, dataset.active_mask).matrix
    weights = xp.sqrt(dataset.apply_weights(xp.ones(dataset.row_count)) / tolerance)
    objective = xp.fmin(state.objective, objectives.min())  # a derivative alone may overflow
    return (
        objective <= tolerance + xp.nan_to_num(state.noise, posinf=0),
        point,
        linalg.compute_column_norms(jacobian * weights[:, None]),
        ~(target.compute_objective(xp.where(is_free, point, -point)) <= 4 * tolerance),
        xp.max(xp.abs(problem.dataset.y)),
    )


def _create_target_problem(problem: Problem, point: Array) -> tuple[RegressionProblem, Array]:
    """Return least squares with the fitted curve as the response, and a negligible objective."""
    if problem.traits.is_likelihood:
        log_density = get_curve(problem).evaluate(point)
        return to_least_squares(problem).with_dataset(y=log_density), xp.asarray(0.1)
    regression = get_regression(problem)
    if regression.family.is_robust:
        squares = to_least_squares(problem)
    else:
        squares = regression.with_regression(family=GAUSSIAN, fixed_values=None)
    coefficients, scale = regression.split_params(point)[0], squares.compute_convergence_scale()
    variance = scale.estimate_dispersion(squares.compute_objective(coefficients), coefficients)
    target = squares.with_dataset(y=squares.compute_mean(coefficients))
    return target, 0.1 * variance + 1e-9 * scale.magnitude


@np.errstate(all="ignore")
def _find_limits(paths: ScalingPaths, is_linear: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the limits, and which parameters depend on a divergent one."""
    points, step_count = paths.points[:, 0, 0, 0], paths.step_count
    ends = np.take_along_axis(paths.points, step_count[..., None, None], axis=3)[..., 0, :]
    amplitudes = np.abs(ends[..., is_linear]) / paths.response_scale[:, None, None, None]
    extremeness = np.abs(np.log(np.maximum(amplitudes, 1e-300))).sum(axis=-1)
    is_unbounded = _find_unbounded_sides(paths, extremeness)
    is_small = ~is_linear | (np.abs(points) < 1e-3 * paths.response_scale[:, None])
    is_unbounded[:, 1] &= is_small
    compensated, is_moving, is_unsteady = _follow_divergence(paths, is_unbounded)
    compensated[(compensated == 0) & ~is_small] = np.nan

    # A parameter that needs compensation only further out has a range of equal values here.
    shifts = np.abs(ends - points[:, None, None]) * paths.column_norms[..., 1, :]
    is_other = ~np.eye(len(is_linear), dtype=bool)
    is_deferred = is_unbounded[..., None] & is_linear & (shifts > 10) & is_other
    is_unbounded &= is_moving.any(axis=-1) | ~is_deferred.any(axis=-1)
    is_dependent = (is_moving | is_unsteady | is_deferred).any(axis=(1, 2))
    keeps_effect = is_unbounded[..., None] & (paths.column_norms[..., 2, :] * np.abs(ends) > 3)
    is_determined = keeps_effect.any(axis=(1, 2)) & ~(step_count.any(axis=1) | is_dependent)
    conditions = [*is_unbounded.swapaxes(0, 1), is_determined]
    return np.select(conditions, [np.sign(points) * np.inf, 0, points], compensated), is_dependent


def _find_unbounded_sides(paths: ScalingPaths, extremeness: np.ndarray) -> np.ndarray:
    """Return, for each side and parameter, whether the curve is reproduced at any scale."""
    is_unbounded = paths.step_count >= _MIN_STEP_COUNT
    is_complete = paths.step_count == len(_SCALE_FACTORS)
    # Rounding error or overflow also ends a path, on the side where the amplitudes are extreme.
    is_extreme = extremeness - extremeness[:, ::-1] > np.log(1e3)
    for test in (is_extreme, is_complete):
        is_unbounded = np.where(test.any(axis=1, keepdims=True), test, is_unbounded)
    is_unbounded[:, 1] &= paths.is_signed[:, 1] | is_extreme[:, 1]  # else zero is a valid value
    return is_unbounded & ~is_unbounded[:, ::-1] & ~is_complete[:, ::-1]


def _follow_divergence(paths: ScalingPaths, is_unbounded: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the limits that compensate for the unbounded sides, or NaN; and for each such side,
    the parameters that move with it and those whose effect keeps changing."""
    # Three points of each path, in outward order. The inward side has less rounding error.
    is_long = paths.step_count >= _MIN_STEP_COUNT
    is_inward = is_long[:, ::-1, :, None, None]
    points = np.where(is_inward, paths.points[:, ::-1, :, 2::-1], paths.points[..., :3, :])
    norms = paths.column_norms
    norms = np.where(is_inward, norms[:, ::-1, :, 2:0:-1], norms[..., 1:3, :])
    (first, second, third), (before, after) = np.moveaxis(points, 3, 0), np.moveaxis(norms, 3, 0)

    is_driver = is_unbounded & is_long.any(axis=1, keepdims=True)
    is_driven = is_driver[..., None] & ~np.eye(is_unbounded.shape[2], dtype=bool)
    effects = np.abs(third - second) * after
    is_moving = is_driven & (effects > 0.3 + 0.1 * np.diagonal(effects, 0, 2, 3)[..., None])
    grows = is_moving & ((third - second) / (second - first) > _STEADY_RATIO)
    decay = np.log(third / second)
    vanishes = is_moving & ~grows & (decay < 0) & (decay / np.log(second / first) > _STEADY_RATIO)
    votes = [grows & (third > second), grows & (third < second), vanishes]
    votes = [vote.any(axis=(1, 2)) for vote in votes]
    limits = np.where(np.sum(votes, axis=0) == 1, np.select(votes, [np.inf, -np.inf, 0]), np.nan)
    return limits, is_moving, is_driven & ((after <= 0.75 * before) | (after > 1.3 * before))
