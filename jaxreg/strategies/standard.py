"""The standard strategy, which is the same for one data set and for a batch."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.backends.interface import Backend
from jaxreg.backends.mixed_precision import solve_in_float32
from jaxreg.backends.solve_task import InstanceInputs, SolveResult
from jaxreg.errors import InputError
from jaxreg.regression.coefficients import CoefficientFunction
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies import attempts
from jaxreg.strategies.attempts import Attempt, create_primary_attempt
from jaxreg.strategies.curves import components
from jaxreg.strategies.curves.aliasing import fit_without_aliased
from jaxreg.strategies.curves.coefficients import find_initial_params
from jaxreg.strategies.curves.diagnosis import flag_collapsed_densities
from jaxreg.strategies.curves.equivalents import choose_branches
from jaxreg.strategies.curves.fallback import NonlinearFallback
from jaxreg.strategies.designs.fallback import run_design_fallback
from jaxreg.strategies.interface import Estimates, FitOptions, has_usable_data, needs_fallback

_MAX_OPTIMIZER_ITERATIONS = 50_000
_NUMERICAL_BATCH_TOLERANCE = 2e-5  # standard errors; each further digit costs calls of Python
_MAX_COVARIANCE_SIZE = 10_000  # parameters


def fit_problems(backend: Backend, options: FitOptions, start: np.ndarray | None) -> Estimates:
    """Fit every data set of `backend`, by `options.strategy` or else by the standard strategy.

    `start` has a row of coefficients for each data set, with NaN for values to search for. If it
    is None, as is possible for a design matrix, the problem computes its own start.
    """
    if options.strategy is not None:
        return options.strategy.fit_problems(backend, options, start)
    if isinstance(options.function, CoefficientFunction):
        return fit_without_aliased(partial(_fit_by_default, backend), backend, options, start)
    return _fit_by_default(backend, backend, options, start)


def _fit_by_default(
    unrestricted: Backend, backend: Backend, options: FitOptions, start: np.ndarray | None
) -> Estimates:
    """Start values come from `unrestricted`, which is `backend` with no aliased column fixed."""
    indices, user_start, is_guessed = np.arange(backend.dataset_count), start, False
    if start is not None and np.count_nonzero(np.isnan(start)):
        start, is_guessed = find_initial_params(unrestricted, options, start), True
    if options.optimizer is None:
        estimates = Estimates(_run_primary_attempt(backend, options, indices, start), options.size)
    else:
        estimates, indices = _run_optimizer(backend, options, indices, start)
    estimates.searched[:] = is_guessed
    if not options.dense and options.function is None:  # an optimizer cannot detect aliasing
        run_design_fallback(backend, options, estimates, indices[has_usable_data(estimates.status)])
    _iterate_robust_scale(backend, options, estimates, indices)

    if options.dense and (is_guessed or estimates.status.max() > Status.BOUNDARY):
        if start is not None and user_start is not None and options.function is not None:
            NonlinearFallback(backend, options, estimates, user_start).run_attempts(indices, start)
            _iterate_robust_scale(backend, options, estimates, indices)
        elif len(failed := indices[needs_fallback(estimates.status[indices])]):
            run_design_fallback(backend, options, estimates, failed)
    if options.second_start and options.dense:
        _try_second_start(backend, options, estimates)
    choose_branches(backend, options, estimates, user_start)
    if user_start is not None and components.find_layout(options):
        components.order_estimates(backend, options, estimates, user_start)
    if options.is_density:
        flag_collapsed_densities(options, estimates)
    estimates.finalize_statuses()
    return estimates


def evaluate_points(backend: Backend, options: FitOptions, points: np.ndarray) -> SolveResult:
    """Return the standard errors and the distance from the optimum at `points`, without a step."""
    if options.size > _MAX_COVARIANCE_SIZE:
        subject = "The covariance needs" if options.dense else "Standard errors need"
        raise InputError(
            f"{subject} a {options.size:,} × {options.size:,} matrix; the limit is "
            f"{_MAX_COVARIANCE_SIZE:,} parameters. Bootstrap the fit instead."
        )
    attempt = Attempt(options, options.primary_solver, max_iterations=1, tolerance=0)
    return attempt.run_on(backend, np.arange(len(points)), points)


def _run_primary_attempt(
    backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray | None
) -> SolveResult:
    solver, inputs = options.primary_solver, InstanceInputs(start)
    if not backend.is_single and options.least_squares and options.function is None:
        solver = replace(solver, quadratic=True) if solver.is_plain_newton else solver
    is_costly = not backend.is_single and options.has_numerical_derivatives
    accuracy = max(backend.tolerance, _NUMERICAL_BATCH_TOLERANCE * is_costly)
    solver_options = options.add_transforms(options.create_solver_options(accuracy))
    if tolerance := options.final_step_tolerance:
        solver_options = solver_options._replace(
            final_step_tolerance=np.float64(tolerance), warm_start=options.warm_start
        )
    if options.float32:
        return solve_in_float32(backend, solver, solver_options, inputs)
    return backend.run_solver(solver, solver_options, indices, inputs)


def _run_optimizer(
    backend: Backend, options: FitOptions, indices: np.ndarray, start: np.ndarray | None
) -> tuple[Estimates, np.ndarray]:
    """Run the optax optimizer, then if affordable the primary solver, which adds the last digits.

    Also return the indices of the data sets that came close enough to the optimum for that.
    """
    assert options.optimizer
    attempt = Attempt(options, options.optimizer, _MAX_OPTIMIZER_ITERATIONS, tolerance=1e-7)
    result = attempt.run_on(backend, indices, start)
    if not options.dense:
        is_close = (result.status == Status.STALLED) & (result.distance < 1e-4)
        result.status[is_close] = Status.CONVERGED
        return Estimates(result, options.size), indices
    estimates = Estimates(evaluate_points(backend, options, result.point), options.size)
    distance = estimates.solve_result.distance  # infinite where the problem is ill-conditioned
    if len(indices := indices[(distance < 1) | np.isinf(distance)]):
        result = create_primary_attempt(options).run_on(backend, indices, result.point[indices])
        estimates.store_results(indices, result)
    return estimates, indices


def _try_second_start(backend: Backend, options: FitOptions, estimates: Estimates) -> None:
    if len(indices := np.flatnonzero(estimates.status == Status.CONVERGED)):
        starts = backend.map_problems(options.second_start, indices, None, 1)
        candidate = create_primary_attempt(options, 300).run_on(backend, indices, starts)
        is_better = attempts.improves_on(candidate, estimates.solve_result.objective[indices])
        estimates.store_results(indices, candidate, is_better & candidate.is_regular)


def _iterate_robust_scale(
    backend: Backend, options: FitOptions, estimates: Estimates, indices: np.ndarray
) -> None:
    """Solve again, which takes a new scale from the residuals, until the scale converges."""
    if not options.has_robust_scale:
        return
    indices = indices[estimates.status[indices] <= Status.BOUNDARY]
    primary, solver = create_primary_attempt(options, 1000), options.primary_solver
    fallback = primary._replace(solver=replace(solver, use_qr=True), log_steps=False)
    for _ in range(attempts.MAX_RESCALING_ROUNDS):
        if not len(indices):
            return
        starts = estimates.solve_result.point[indices]
        result = primary.run_on(backend, indices, starts)
        if (failed := needs_fallback(result.status)).any():
            result.overwrite(failed, fallback.run_on(backend, indices[failed], starts[failed]))
        estimates.store_results(indices, result)
        has_changed = attempts.has_scale_changed(starts, result.point, backend.tolerance)
        indices = indices[has_changed & (result.status <= Status.BOUNDARY) & (result.distance > 0)]
    estimates.status[indices] = Status.ITERATION_LIMIT
