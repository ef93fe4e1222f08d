"""Running the policy of `restarts`, on the host or as one JAX function."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend
from jaxreg.backends.single_loop import run_traced_task
from jaxreg.backends.solve_task import InstanceInputs, SolveResult, get_shared_problem
from jaxreg.profiled import restarts
from jaxreg.profiled.problem import ProfiledProblem
from jaxreg.profiled.restarts import RestartQueue, ScanningSolver, ScanResult
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.strategies.designs.fallback import run_design_fallback
from jaxreg.strategies.interface import Estimates, FitOptions, needs_fallback

# On one small data set, a step from many restarts at once costs little more than a step from one.
_MIN_SCREENED_RESTARTS, _MAX_SCREENED_ROWS = 3, 1000
_SCREENING_TOLERANCE = 1e-4  # in standard errors


def create_profiled_options(options: FitOptions, count: int, bound: float = math.inf) -> FitOptions:
    """Return `options` for a `ProfiledProblem` with `count` variance parameters within ±`bound`."""
    bounds, unbounded = np.full(count, bound), np.full(options.size, np.inf)
    lower = np.append(-unbounded if options.lower is None else options.lower, -bounds)
    upper = np.append(unbounded if options.upper is None else options.upper, bounds)
    solver = NewtonSolver(observed=False, linear=tuple(range(options.size)))
    options = replace(options, primary_solver=solver, strategy=ProfiledStrategy())
    return replace(options, least_squares=False, lower=lower, upper=upper)


@dataclass(frozen=True)
class ProfiledStrategy:
    def fit_problems(
        self, backend: Backend, options: FitOptions, initial_params: np.ndarray | None
    ) -> Estimates:
        indices, inputs = np.arange(backend.dataset_count), InstanceInputs(initial_params)
        backend = cast(Backend, _RestartingBackend(backend, options))
        solver_options = options.create_solver_options(backend.tolerance)
        result = backend.run_solver(options.primary_solver, solver_options, indices, inputs)
        estimates = Estimates(result, options.size)
        if len(indices := indices[needs_fallback(estimates.status)]):
            run_design_fallback(backend, options, estimates, indices)
        estimates.status[:] = restarts.flag_unidentified(result, np)
        estimates.finalize_statuses()
        return estimates

    def fit_traced(
        self, problem: ProfiledProblem, options: FitOptions, tolerance: float
    ) -> SolveResult:
        """Return the best optimum, without derivatives. The precise form is the only fallback."""
        solver = ScanningSolver(**vars(options.primary_solver))
        defaults = options.create_solver_options(tolerance)
        start = jnp.full(options.size + problem.auxiliary_count, jnp.nan)
        first = _search_traced(problem, (solver, defaults), start, jnp.asarray(True))
        is_retried = first.needs_precision | needs_fallback(first.result.status)
        start = jnp.where(first.needs_precision, first.point, start)
        second = _search_traced(problem, solver.to_precise(defaults), start, is_retried)
        result = xp.select_tree(is_retried, second.result, first.result)
        return result._replace(status=restarts.flag_unidentified(result, jnp))


class _RestartingBackend:
    """A `Backend` whose `run_solver` returns the best of the optima that the scans lead to."""

    def __init__(self, backend: Backend, options: FitOptions) -> None:
        self._backend: Any = backend
        self._options = options

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def run_solver(
        self, solver: NewtonSolver, options: SolverOptions, indices: Array, inputs: InstanceInputs
    ) -> SolveResult:
        scanning = ScanningSolver(**vars(solver))
        # Starts have their full length, so that a restart needs no other program.
        starts = np.full((len(indices), np.size(cast(Array, self._options.lower))), np.nan)
        if inputs.start is not None:
            starts[:, : inputs.start.shape[1]] = inputs.start
        # An adjustment would summarize the rows at every step, so only separation justifies one.
        inputs = InstanceInputs(starts, inputs.adjustment if self._options.separable else None)
        best = self._search_restarts(scanning, options, indices, inputs)
        if (mask := best.needs_precision).any():
            inputs = InstanceInputs(best.point[mask], index_tree(inputs.adjustment, mask))
            result = self._search_restarts(*scanning.to_precise(options), indices[mask], inputs)[0]
            if not solver.use_qr:  # the fallback reports aliased columns
                result.status[result.nonidentifiable_mask.any(axis=1)] = Status.NEEDS_FALLBACK
            best.result.overwrite(mask, result)
        return best.result

    def _search_restarts(
        self, solver: ScanningSolver, options: SolverOptions, indices: Array, inputs: InstanceInputs
    ) -> ScanResult:
        backend, adjustment = self._backend, inputs.adjustment
        best = backend.run_solver(solver, options, indices, inputs)
        queue = RestartQueue.create(best.restarts.shape, np)
        can_screen = backend.is_single and backend.row_count <= _MAX_SCREENED_ROWS
        can_screen &= adjustment is None and solver.use_qr == solver.is_precise
        while (queue := queue.refill_restarts(best.restarts, np)).pending_mask.any():
            active = np.flatnonzero(queue.pending_mask.any(axis=1))
            if can_screen and queue.pending_mask.sum() >= _MIN_SCREENED_RESTARTS:
                starts = self._screen_restarts(solver, options, best.result, queue)
                queue.pending_mask[:] = False
                if starts is None:
                    break
            else:
                starts, queue = queue.pop_start(best.point, np)
            inputs = InstanceInputs(starts[active], index_tree(adjustment, active))
            candidate = backend.run_solver(solver, options, indices[active], inputs)
            is_improved = restarts.is_better(candidate.result, index_tree(best.result, active))
            active, candidate = active[is_improved], index_tree(candidate, is_improved)
            best.result.overwrite(active, candidate.result)
            best.restarts[active], best.needs_precision[active] = candidate[1:]
        return best

    def _screen_restarts(
        self, solver: ScanningSolver, options: SolverOptions, best: SolveResult, queue: RestartQueue
    ) -> Array | None:
        """Descend roughly from all pending restarts at once. Return the lowest end as a start, or
        None if it cannot improve on `best`."""
        proposals = queue.restarts[queue.pending_mask]
        backend, size, indices = self._backend, self._options.size, np.zeros(len(proposals), int)
        if solver.is_precise:
            backend = backend.transform_problems(ProfiledProblem.with_precision)
        starts = np.hstack([best.point[indices, :size], proposals])
        options = options._replace(tolerance=np.float64(_SCREENING_TOLERANCE))
        points, objectives, _ = backend.explore_starts(solver, options, indices, starts, None)
        lowest = np.nan_to_num(objectives, nan=np.inf).argmin(keepdims=True)
        is_lower = objectives[lowest] < best.objective - best.resolution
        start = np.hstack([best.point[:, :size], points[lowest, size:]])
        return start if is_lower | (best.status > Status.BOUNDARY) else None


def _search_traced(
    problem: ProfiledProblem, attempt: restarts.Attempt, start: Array, is_active: Array
) -> ScanResult:
    """Solve from `start`, then from each proposed restart. Return zeros unless `is_active`."""
    solver, options = attempt
    task = restarts.ScanningTask(get_shared_problem, solver, detailed=True)
    prepared = task.create_job((problem, options), None, InstanceInputs())

    @jax.jit  # so that it is traced once
    def solve_from(start: Array) -> ScanResult:
        job = prepared._replace(instance_inputs=InstanceInputs(start))
        return run_traced_task(task, job, is_active)

    def solve_next(carry: tuple) -> tuple:
        _, best, start, queue = carry
        candidate = solve_from(start)
        is_improved = (queue.round_count == 0) | restarts.is_better(candidate.result, best.result)
        best = xp.select_tree(is_improved, candidate, best)
        queue = queue.refill_restarts(best.restarts, jnp)
        return queue.pending_mask.any(), best, *queue.pop_start(best.point, jnp)

    zeros = jax.tree.map(jnp.zeros_like, solve_from.eval_shape(start))
    carry = is_active, zeros, start, RestartQueue.create(zeros.restarts.shape, jnp)
    return jax.lax.while_loop(lambda carry: carry[0], solve_next, carry)[1]
