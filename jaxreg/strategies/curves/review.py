"""Testing whether an optimum that a search found is plausibly the global one."""

from typing import NamedTuple

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend, bind_static
from jaxreg.backends.solve_task import SolveResult
from jaxreg.core.problem import Problem, Scores
from jaxreg.linalg.curvature import DenseCurvature
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.attempts import create_primary_attempt, improves_on
from jaxreg.strategies.curves.features import compute_moments, compute_ranges
from jaxreg.strategies.curves.point_maps import map_points
from jaxreg.strategies.curves.problems import (
    get_curve,
    get_predictor_columns,
    sum_squares_about_mean,
    to_least_squares,
)
from jaxreg.strategies.curves.symmetries import compare_images
from jaxreg.strategies.interface import FitOptions, PilotSample

_ROUGH_TOLERANCE = 0.01  # standard errors


class Probes(NamedTuple):
    """How far each nonlinear parameter is moved, and the increases of the objective that pass."""

    min_distance: float  # in standard errors
    min_growth: float  # the increase of a quadratic, as a multiple of the objective
    min_ratio: float  # of the increase to that of a quadratic
    max_ratio: float


STANDARD_PROBES = Probes(3.0, 0.0, 1 / 3, 3.0)
STRICT_PROBES = Probes(3.0, 0.0, 1 / 1.5, 1.5)
# If each feature of a curve explains twice the misfit, moving it to another location cannot pay.
DISTANT_PROBES = Probes(10.0, 4.0, 0.5, np.inf)


class OptimumDiagnostics(NamedTuple):
    """A better optimum is implausible if the fit is both quadratic and patternless.

    That does not hold for a periodic function, whose frequencies have aliases.
    """

    relabelled: Array  # the result of `relabel_params`
    reflection: Array  # a start near a possible second optimum, or NaN; see `compare_images`
    is_quadratic: Array  # the objective is roughly so, out to the `Probes`
    is_patternless: Array  # the residuals look like noise
    row_count: Array  # that were reviewed; zero if no narrow feature can be missing
    ranges: Array  # of the predictors
    moments: Array  # of the predictors, which identify the design

    @property
    def is_plausible(self) -> Array:
        return self.is_quadratic & self.is_patternless

    def resembles_sample(self, sample: PilotSample | None, objectives: np.ndarray) -> np.ndarray:
        """Return True for each fit that is typical of `sample`, and passes what its fits pass."""
        if sample is None or not len(objectives):
            return np.zeros(len(objectives), bool)
        mask = self.is_quadratic & (self.is_patternless | sample.has_patterns)
        if sample.moments is not None:
            mask &= self.has_design(sample.moments)
        return mask & sample.covers_fits(self.relabelled, objectives)

    def has_design(self, moments: np.ndarray) -> np.ndarray:
        return np.isclose(self.moments, moments, 1e-9, 0).all(axis=1)

    def overwrite(self, rows: np.ndarray, other: "OptimumDiagnostics") -> None:
        for values, new_values in zip(self, other, strict=True):
            values[rows] = new_values


def review_optima(
    backend: Backend,
    options: FitOptions,
    indices: np.ndarray,
    points: Array,
    user_start: Array,
    probes: Probes = STANDARD_PROBES,
) -> OptimumDiagnostics:
    """Return the diagnostics of the data sets at `indices`, which have one row of each array."""
    if not len(indices):
        return OptimumDiagnostics(user_start, user_start, *np.zeros((5, 0), bool))
    stage = bind_static(_review_optimum, options.linear, options.projected)
    tiled_probes = Probes(*np.repeat(np.array(probes)[:, None], len(indices), axis=1))
    arguments = (points, user_start, options.tile_bounds(len(indices)), tiled_probes)
    return backend.map_problems(stage, indices, arguments, 4, SCREENING_ROW_COUNT, True)


def screen_residuals(backend: Backend, indices: np.ndarray, points: Array) -> np.ndarray:
    """Return True where the residuals of all rows look like noise, which takes one pass."""
    return backend.map_problems(_screen_residuals, indices, points, 1, SCREENING_ROW_COUNT, True)


def solve_from_reflections(
    backend: Backend,
    options: FitOptions,
    indices: np.ndarray,
    fits: SolveResult,
    review: OptimumDiagnostics,
) -> tuple[np.ndarray, SolveResult] | None:
    """Return the rows of `review` whose reflection improves on their regular `fits`, and the
    results there, or None. Both optima of such a pair can be plausible."""
    rows = np.flatnonzero(
        fits.is_regular & review.is_quadratic & ~np.isnan(review.reflection[:, 0])
    )
    if not (len(rows) and options.linear) or options.is_density or options.function.periodic:
        return None
    attempt, starts = create_primary_attempt(options), review.reflection[rows]
    if not options.has_robust_scale:  # most reflections are far worse, as a rough solve shows
        rough = attempt._replace(tolerance=_ROUGH_TOLERANCE).run_on(backend, indices[rows], starts)
        is_worse = rough.objective > (fits.objective + fits.dispersion)[rows]
        is_worse &= rough.status == Status.CONVERGED
        rows, starts = rows[~is_worse], rough.point[~is_worse]
        if not len(rows):
            return None
    result = attempt.run_on(backend, indices[rows], starts)
    if options.has_robust_scale:
        points = (fits.point[rows], result.point)
        is_better = backend.sum_over_rows(_sum_robust_gain, indices[rows], points) > 0
    else:
        is_better = improves_on(result, fits.objective[rows])
    is_better &= result.is_regular
    return (rows[is_better], index_tree(result, is_better)) if is_better.any() else None


def _sum_robust_gain(problem: Problem, points: tuple[Array, Array]) -> tuple[Array, None]:
    """Return how much the second point lowers the loss, under the robust scale of the first."""
    old, new = points
    return problem.compute_objective(old) - problem.compute_objective(new.at[-1].set(old[-1])), None


def _review_optimum(
    linear: tuple[int, ...], projected: tuple[int, ...], problem: Problem, arguments: tuple
) -> OptimumDiagnostics:
    """Return the diagnostics, given the optimum, the user's start, the bounds and the probes."""
    point, reference, bounds, probes = arguments
    size, columns = len(reference), get_predictor_columns(problem)
    scale, objective = problem.compute_convergence_scale(), problem.compute_objective(point)
    scores, dispersion = problem.compute_scores(point), scale.estimate_dispersion(objective, point)
    coefficients, is_nonlinear = point[:size], ~np.isin(np.arange(size), linear)
    nonlinear, weights = np.flatnonzero(is_nonlinear), scores.counts * scores.weights
    information = DenseCurvature(scores.jacobian.compute_gram(weights))
    is_fixed = xp.zeros(size, bool) if bounds.lower is None else bounds.lower == bounds.upper
    if problem.fixed_values is not None:  # such as the coefficient of an aliased column
        is_fixed = is_fixed | ~xp.isnan(problem.fixed_values[:size])
    inverse, deviations = information.compute_covariance(is_fixed)
    covariance = xp.sum(inverse.root[nonlinear, None] * inverse.root, axis=2)
    expected = xp.fmax(probes.min_distance**2 * dispersion / 2, probes.min_growth * objective)
    steps = covariance * xp.sqrt(2 * expected) / deviations[nonlinear, None]

    def compute_increase(step: Array) -> Array:
        """Return the objective's increase, relative to that of a quadratic."""
        probe = problem.project_params(xp.append(coefficients + step, point[size:]), projected)
        # On a sample of the rows, the gradient at the point is not exactly zero.
        slope = -xp.sum(scores.jacobian.rmatvec(scores.counts * scores.slopes) * step)
        return (problem.compute_objective(probe) - objective - slope) / expected

    def is_quadratic_along(steps: Array, needed_mask: Array | None) -> Array:
        ratios = map_points(compute_increase, steps, needed_mask=needed_mask)
        is_close = (ratios > probes.min_ratio) & (ratios < probes.max_ratio)
        return xp.all(is_fixed[np.tile(nonlinear, 2)] | is_close)

    # The objective may be quadratic in a parameter or, as for a potency, in its logarithm.
    steps, is_scaled = xp.concatenate([steps, -steps]), is_nonlinear & (coefficients != 0)
    log_steps = xp.where(is_scaled, coefficients * xp.expm1(steps / coefficients), steps)
    is_quadratic = is_quadratic_along(steps, None)
    is_quadratic_in_log = is_quadratic_along(
        log_steps, xp.broadcast_to(~is_quadratic, (len(steps),))
    )
    is_exact = xp.abs(objective) < 1e-20 * scale.magnitude
    if not problem.traits.is_likelihood:
        # Logarithms count only if the curve varies far more than any fit to noise does.
        variation = sum_squares_about_mean(get_curve(problem).evaluate(coefficients), weights)
        is_quadratic |= is_quadratic_in_log & (variation > 100 * dispersion)
    return OptimumDiagnostics(
        *compare_images(linear, problem, (coefficients, reference, bounds)),
        is_exact | is_quadratic,
        is_exact | ~_has_pattern(problem, scores),
        xp.sum(problem.dataset.counts > 0) * (~is_exact & bool(columns)),
        compute_ranges(problem),
        compute_moments(problem),
    )


def shrink_mean(linear: tuple[int, ...], problem: Problem, point: Array) -> Array:
    """Move the linear parameters slightly, so that no mean lies on an end of the support."""
    squares = to_least_squares(problem).with_dataset(weights=None)
    eta = squares.predictor.evaluate(point)
    average = xp.sum(squares.dataset.apply_weights(eta)) / xp.sum(squares.dataset.counts)
    return squares.with_dataset(y=0.99 * eta + 0.01 * average).project_params(point, linear)


def _screen_residuals(problem: Problem, point: Array) -> Array:
    is_whole = xp.sum(problem.dataset.counts > 0) < SCREENING_ROW_COUNT
    return is_whole & ~_has_pattern(problem, problem.compute_scores(point))


def _has_pattern(problem: Problem, scores: Scores) -> Array:
    """Return True if the scores do not look like noise along the first predictor."""
    columns, is_counted = get_predictor_columns(problem), scores.counts > 0
    x = columns[0].reshape(len(is_counted), -1)[:, 0] if columns else 0
    order = xp.argsort(xp.where(is_counted, x, xp.inf))
    if (components := problem.dataset.components) is not None:  # each has its own pattern
        order = order[xp.argsort(xp.where(is_counted, components, xp.inf)[order], stable=True)]
    if not problem.traits.is_likelihood:
        return _has_residual_pattern(scores, order)
    return _has_score_pattern(scores, order) if columns else xp.zeros((), bool)


def _has_score_pattern(scores: Scores, order: Array) -> Array:
    """A density has no residuals, but each parameter's scores should look like noise too."""
    ordered = scores.jacobian.matrix[order]
    products = ordered[1:] * ordered[:-1]
    return xp.any(products.sum(axis=0) > 3.5 * linalg.compute_column_norms(products))


def _has_residual_pattern(scores: Scores, order: Array) -> Array:
    """Return True if the residuals are autocorrelated in this `order` of the rows."""
    residuals = xp.where(scores.weights > 0, scores.slopes / xp.sqrt(scores.weights), 0)
    root = xp.sqrt(xp.sum(scores.counts > 0))
    correlation = xp.sum(residuals[order[1:]] * residuals[order[:-1]]) / xp.sum(residuals**2)
    return ~(correlation * root < xp.minimum(2 + root / 5, 5))  # more rows allow a higher threshold
