"""Fitting an error model: least squares finds the mean, and maximum likelihood starts there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend
from jaxreg.backends.solve_task import SolveResult
from jaxreg.models.error_model.correlation import SINGULAR_Z
from jaxreg.models.error_model.problem import ErrorModelProblem
from jaxreg.regression.problem import RegressionProblem
from jaxreg.solvers.indefinite import IndefiniteNewtonSolver
from jaxreg.solvers.interfaces import Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt
from jaxreg.strategies.attempts import Attempt, improves_on
from jaxreg.strategies.curves.diagnosis import classify_convergence
from jaxreg.strategies.curves.limits import report_limits
from jaxreg.strategies.designs.fallback import report_deficiency
from jaxreg.strategies.interface import Estimates, FitOptions, has_usable_data, needs_fallback
from jaxreg.strategies.standard import fit_problems

_QR_SOLVER = NewtonSolver(observed=False, step_rule=LevenbergMarquardt(), use_qr=True)
_EXACT_FIT_RATIO = 1e-24  # of the deviance to the sum of the squared responses
_MAX_WEIGHT_RATIO = 100.0  # between rows, of the fitted weights over those of relative errors
NEGLIGIBLE_RATIO = 1e-7  # of a row's SD or mean to those of others

type Starts = Iterator[tuple[np.ndarray, Any]]  # for all data sets, and whether they were searched


class Review(NamedTuple):
    has_doubtful_start: Array  # another start may lead to a better optimum
    has_exact_fit: Array
    has_zero_sd: Array
    has_singular_correlation: Array


@dataclass(frozen=True)
class ErrorModelStrategy:
    least_squares: FitOptions  # those of the model without its error model
    has_variance_function: bool
    is_exchangeable: bool

    def fit_problems(
        self, backend: Backend, options: FitOptions, start: np.ndarray | None
    ) -> Estimates:
        indices = np.arange(backend.dataset_count)
        starts = self._generate_starts(backend, options, start)
        points, is_searched = next(starts)
        estimates = Estimates(_maximize_likelihood(backend, options, indices, points), options.size)
        estimates.searched[:] = is_searched
        if self.has_variance_function:
            _try_other_starts(backend, options, estimates, starts)
        if self.is_exchangeable:
            _exclude_negative_limit(backend, options, estimates, points)
        _classify_irregular(backend, options, estimates)
        estimates.finalize_statuses()
        return estimates

    def create_pilot(
        self, problem: ErrorModelProblem, options: FitOptions
    ) -> tuple[RegressionProblem, FitOptions]:
        return self._pilot_transforms[0](problem), self._create_pilot_options(options)

    @property
    def _pilot_transforms(self) -> Sequence[Callable[[ErrorModelProblem], RegressionProblem]]:
        """Plain least squares neglects the small means, so it can miss a slow component, or give
        them a sign that no step can change across an SD of zero. So relative errors come first."""
        return [_weight_by_response] * self.has_variance_function + [_get_regression]

    def _create_pilot_options(self, options: FitOptions) -> FitOptions:
        """Return those of least squares with the bounds of `options`, which may be a refit's."""
        lower, upper = np.array([options.lower, options.upper])[:, : options.size]
        bounds: Any = {"lower": lower, "upper": upper} if np.isfinite([lower, upper]).any() else {}
        return replace(self.least_squares, is_reported=False, **bounds)

    def _generate_starts(
        self, backend: Backend, options: FitOptions, start: np.ndarray | None
    ) -> Starts:
        pilot_options = self._create_pilot_options(options)
        for transform in self._pilot_transforms:
            pilot = fit_problems(backend.transform_problems(transform), pilot_options, start)
            yield pilot.solve_result.point, pilot.searched
        if start is not None and not np.isnan(start).any():
            yield start, False


def review_solution(problem: ErrorModelProblem, params: Array) -> Review:
    likelihood, correlation = problem.evaluate_likelihood(params), problem.correlation
    mask, mean, root_weights = likelihood.active_mask, likelihood.mean, likelihood.root_weights
    has_mixed_signs = xp.any(mask & (mean < 0)) & xp.any(mask & (mean > 0))
    has_wrong_sign = xp.all(~mask | (mean * problem.dataset.y <= 0))
    squares = xp.sum(likelihood.counts * likelihood.pearson**2)
    is_exact = (squares <= _EXACT_FIT_RATIO * likelihood.magnitude) & (not problem.known_dispersion)
    has_zero_sd = (
        NEGLIGIBLE_RATIO * xp.max(root_weights) > xp.where(mask, root_weights, xp.inf).min()
    )
    if problem.variance.vanishes_at_zero:  # under a small power, the SD itself shrinks slowly
        is_zero = mask & (xp.abs(mean) < NEGLIGIBLE_RATIO * problem.typical_mean)
        has_zero_sd |= has_mixed_signs & is_zero.any()
    is_singular = xp.zeros((), bool) if correlation is None else correlation.is_singular(params[-1])
    ratios = xp.where(mask, root_weights**2 / _weight_by_response(problem).dataset.weights, 0)
    is_relative = xp.max(ratios) < _MAX_WEIGHT_RATIO * xp.where(mask, ratios, xp.inf).min()
    return Review(
        has_mixed_signs | has_wrong_sign | ~is_relative, is_exact, has_zero_sd, is_singular
    )


def _review_solutions(backend: Backend, estimates: Estimates, indices: np.ndarray) -> Review:
    return backend.map_problems(review_solution, indices, estimates.solve_result.point[indices], 1)


def _try_other_starts(
    backend: Backend, options: FitOptions, estimates: Estimates, starts: Starts
) -> None:
    """Refit each data set from the next of `starts`, for as long as its optimum is doubtful."""
    indices = np.arange(backend.dataset_count)
    while True:
        status = estimates.status[indices]
        is_doubtful = _review_solutions(backend, estimates, indices).has_doubtful_start
        indices = indices[(is_doubtful | (status > Status.BOUNDARY)) & has_usable_data(status)]
        if not len(indices) or (candidate := next(starts, None)) is None:
            return
        result = _maximize_likelihood(backend, options, indices, candidate[0][indices])
        best = index_tree(estimates.solve_result, indices)
        is_better = improves_on(result, np.nan_to_num(best.objective, nan=np.inf))
        # A regular optimum is preferred to a path along which the likelihood is unbounded.
        is_better = np.where(result.is_regular == best.is_regular, is_better, result.is_regular)
        estimates.store_results(indices, result, is_better)


def _exclude_negative_limit(
    backend: Backend, options: FitOptions, estimates: Estimates, starts: np.ndarray
) -> None:
    """If the mean can fit the sums of the largest groups, the likelihood is unbounded at the lowest
    exchangeable correlation. Where a solve has gone there, refit with a correlation from zero."""
    if len(indices := np.flatnonzero(estimates.solve_result.point[:, -1] < SINGULAR_Z)):
        options = replace(options, lower=np.append(np.asarray(options.lower)[:-1], 0))
        result = _maximize_likelihood(backend, options, indices, starts[indices])
        estimates.store_results(indices, result)


def _maximize_likelihood(
    backend: Backend, options: FitOptions, indices: np.ndarray, starts: np.ndarray
) -> SolveResult:
    result = Attempt(options, IndefiniteNewtonSolver(), 100).run_on(backend, indices, starts)
    if (failed := needs_fallback(result.status)).any():
        attempt = Attempt(options, _QR_SOLVER, 300)
        result.overwrite(failed, attempt.run_on(backend, indices[failed], starts[failed]))
    return result


def _classify_irregular(backend: Backend, options: FitOptions, estimates: Estimates) -> None:
    """Tell an unbounded likelihood from unidentified or divergent coefficients."""
    result, status = estimates.solve_result, estimates.status
    is_irregular = ~result.is_regular | result.flat | (result.resolution > 1e-3)
    indices = np.flatnonzero(is_irregular & has_usable_data(status) & np.isfinite(result.objective))
    if not len(indices):
        return
    review = _review_solutions(backend, estimates, indices)
    is_unbounded = review.has_exact_fit | review.has_singular_correlation
    is_unbounded |= review.has_zero_sd & ~(result.distance[indices] < 1e-3)
    estimates.flag_params(indices[is_unbounded], Status.UNBOUNDED, np.ones(options.size, bool))
    indices = indices[~is_unbounded]
    if options.function is None:
        _report_aliased_columns(backend, options, estimates, indices)
    elif len(indices):
        classify_convergence(backend, options, estimates, indices)
        if len(indices := indices[status[indices] == Status.UNBOUNDED]):
            report_limits(backend, options, estimates, indices)


def _report_aliased_columns(
    backend: Backend, options: FitOptions, estimates: Estimates, indices: np.ndarray
) -> None:
    result = estimates.solve_result
    is_aliased = result.nonidentifiable_mask[indices].any(axis=1) & result.is_stationary[indices]
    if len(indices := indices[is_aliased]):  # only the results of a QR solver have null spaces
        detail = (
            Attempt(options, _QR_SOLVER, 1).run_on(backend, indices, result.point[indices]).detail
        )
        assert detail
        for index, null in zip(indices, detail.null, strict=True):
            report_deficiency(options, estimates, index, (null, None))


def _get_regression(problem: ErrorModelProblem) -> RegressionProblem:
    return problem.regression


def _weight_by_response(problem: ErrorModelProblem) -> RegressionProblem:
    """Return least squares on relative errors. Responses near zero get a bounded weight."""
    dataset = problem.dataset
    counts = xp.where(dataset.y != 0, dataset.counts, 0)
    logs, counts = xp.log(xp.where(counts > 0, xp.abs(dataset.y), 1)), counts / counts.sum()
    center = counts @ logs
    floor = xp.exp(center - 1.3 * xp.sqrt(counts @ (logs - center) ** 2))  # about the first decile
    weights = 1 / (1 + (dataset.y / xp.where(floor > 0, floor, 1)) ** 2)
    weights = weights if dataset.weights is None else weights * dataset.weights
    return problem.regression.with_dataset(weights=weights)
