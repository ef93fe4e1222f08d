"""The order of attempts for a model with separate parameters."""

from dataclasses import dataclass, replace

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend, bind_static
from jaxreg.backends.solve_task import SolveResult
from jaxreg.binding.spec import ModelSpec
from jaxreg.linalg.block_arrow import ArrowVector
from jaxreg.models.separate.initial_params import (
    choose_group_params,
    fill_from_pooled_fit,
    pool_options,
)
from jaxreg.models.separate.mean import SeparateProblemBuilder
from jaxreg.models.separate.problem import GroupedProblem
from jaxreg.models.separate.solver import GroupedSolver
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.strategies.attempts import Attempt
from jaxreg.strategies.curves.components import has_peaks
from jaxreg.strategies.curves.problems import get_data_columns
from jaxreg.strategies.interface import Estimates, FitOptions

_MAX_ITERATIONS, _MAX_RESUMED_ITERATIONS = 200, 1000
_MAX_RESTART_ITERATIONS = 60
_SEARCHED_GROUPS = (0.5, 0, 1, 0.25, 0.75, 0.1, 0.9)  # as shares of the number of groups
_RESUMED_DISTANCE = 0.02  # in standard errors; an unfinished solve that is closer continues
_MAX_EAGER_COVARIANCE_SIZE = 200  # a single fit with more parameters computes it on first use
_LIMIT_FACTORS = np.array([1e150, 1e-150, -1e-150])  # infinity, zero, and the other side of zero


def create_grouped_spec(spec: ModelSpec) -> ModelSpec:
    """Return the standard `spec` of a mean with separate parameters, with their own solver."""
    options = replace(spec.fit_options, strategy=GroupedStrategy(), optimizer=None, dense=True)
    return ModelSpec(spec.mean, SeparateProblemBuilder(**vars(spec.builder)), options)


@dataclass(frozen=True)
class GroupedStrategy:
    """The `FitStrategy`. It reads the masks that `GroupedSolver` documents."""

    def fit_problems(
        self, backend: Backend, options: FitOptions, start: np.ndarray | None
    ) -> Estimates:
        assert start is not None
        attempts, indices = _Attempts(backend, options), np.arange(backend.dataset_count)
        is_guessed, user_start, start = np.isnan(start).any(axis=1), start, start.copy()
        if len(guessed := indices[is_guessed]):
            start[guessed] = attempts.fill_start(guessed, start[guessed], backend.is_single)
        estimates = attempts.estimates = Estimates(attempts.solve(indices, start), options.size)
        estimates.searched[:] = is_guessed
        result, (shared, per_group) = estimates.solve_result, options.function.indices

        has_failed = np.isin(result.status, (Status.ITERATION_LIMIT, Status.NON_FINITE))
        has_failed |= (result.collinear | result.nonidentifiable_mask)[:, shared].any(axis=1)
        has_failed |= result.collinear[:, per_group].any(axis=2).mean(axis=1) >= 0.5
        if has_peaks(pool_options(options)):
            attempts.search_in_groups(indices[is_guessed], user_start)
            has_failed &= ~is_guessed  # whose search of the pooled groups has been run
        if len(failed := indices[has_failed & (result.status < Status.TOO_FEW_ROWS)]):
            unknown = np.full((len(failed), options.size), np.nan)
            was_thorough = backend.is_single and is_guessed.all()
            start = attempts.fill_start(failed, unknown, not was_thorough)
            estimates.searched[attempts.keep_better(failed, attempts.solve(failed, start))] = True
        is_solved = result.status < Status.ITERATION_LIMIT
        is_divergent = result.collinear.any(axis=1)
        attempts.restart_divergent(indices[is_solved & is_divergent])
        attempts.improve_groups(indices[is_solved & (is_guessed | result.flat) & ~is_divergent])

        estimates.flagged_mask[:] = result.nonidentifiable_mask | result.collinear
        if len(unbounded := indices[result.status == Status.UNBOUNDED]):
            arguments = result.point[unbounded], options.tile_bounds(len(unbounded))
            limits = backend.map_problems(_find_limits, unbounded, arguments, 1)
            params = estimates.params[unbounded]
            estimates.params[unbounded] = np.where(result.collinear[unbounded], limits, params)
        estimates.params[result.nonidentifiable_mask] = np.nan
        estimates.stderr[estimates.flagged_mask] = np.nan
        estimates.finalize_statuses()
        return estimates


class _Attempts:
    estimates: Estimates

    def __init__(self, backend: Backend, options: FitOptions) -> None:
        returns_root = not backend.is_single or options.size <= _MAX_EAGER_COVARIANCE_SIZE
        solver = GroupedSolver(options.can_reach_edge, returns_root)
        self._attempt = Attempt(options, solver, _MAX_ITERATIONS)
        self._backend, self._options = backend, options

    def solve(self, indices: np.ndarray, starts: np.ndarray) -> SolveResult:
        result = self._attempt.run_on(self._backend, indices, starts)
        mask = (result.status == Status.ITERATION_LIMIT) & (result.distance < _RESUMED_DISTANCE)
        if mask.any():
            attempt = self._attempt._replace(max_iterations=_MAX_RESUMED_ITERATIONS)
            result.overwrite(mask, attempt.run_on(self._backend, indices[mask], result.point[mask]))
        return result

    def fill_start(
        self,
        indices: np.ndarray,
        start: np.ndarray,
        is_thorough: bool,
        source: Backend | None = None,
    ) -> np.ndarray:
        """The search runs on `source`, which by default has all groups."""
        source = source or self._backend
        points = fill_from_pooled_fit(source, self._options, indices, start, is_thorough)
        return self._choose_params(indices, points, points, np.isnan(start))

    def search_in_groups(self, indices: np.ndarray, start: np.ndarray) -> None:
        """Peaks that overlap in the average spectrum may be resolved in a single one. So while a
        fit has failed or has a pattern in its residuals, search for a start in another group."""
        result, count = self.estimates.solve_result, self._options.function.group_count
        indices = indices[result.status[indices] < Status.TOO_FEW_ROWS]
        for group in dict.fromkeys(round(share * (count - 1)) for share in _SEARCHED_GROUPS):
            if len(indices):
                has_pattern = self._backend.map_problems(
                    _has_pattern, indices, result.point[indices], 1
                )
                indices = indices[has_pattern | (result.status[indices] > Status.BOUNDARY)]
            if not len(indices):
                return
            source = self._backend.transform_problems(bind_static(_select_group, group))
            starts = self.fill_start(indices, start[indices], False, source)
            attempt = self._attempt._replace(max_iterations=_MAX_RESTART_ITERATIONS)
            self.keep_better(indices, attempt.run_on(self._backend, indices, starts))

    def restart_divergent(self, indices: np.ndarray) -> None:
        """A long step may have put a group on a plateau. It diverges only if that happens again."""
        if not len(indices):
            return
        result, per_group = self.estimates.solve_result, self._options.function.indices.per_group
        points = result.point[indices, : self._options.size]
        mask = np.zeros(points.shape, bool)
        mask[:, per_group] = result.collinear[indices][:, per_group].any(axis=2, keepdims=True)
        starts = self._choose_params(indices, np.where(mask, np.nan, points), points, mask)
        self.keep_better(indices, candidate := self.solve(indices, starts))
        self.improve_groups(indices, points, candidate.point[:, : self._options.size])

    def improve_groups(self, indices: np.ndarray, *alternatives: np.ndarray) -> None:
        """Now that the shared parameters are known, look for a better optimum in each group."""
        if not len(indices):
            return
        starts = points = self.estimates.solve_result.point[indices, : self._options.size]
        for alternative in alternatives or [points]:
            starts = self._choose_params(indices, starts, alternative, np.ones(points.shape, bool))
        if (changed := (starts != points).any(axis=1)).any():
            self.keep_better(indices[changed], self.solve(indices[changed], starts[changed]))

    def keep_better(self, indices: np.ndarray, new: SolveResult) -> np.ndarray:
        """Store the results that use more rows or have a lower objective. Return their indices."""
        old = index_tree(self.estimates.solve_result, indices)
        objective = new.objective
        if self._options.has_robust_scale:  # objectives are comparable only at one threshold
            points = np.column_stack([new.point[:, :-1], old.point[:, -1]])
            objective = self._backend.map_problems(_sum_finite_objectives, indices, points, 1)
        is_lower = objective + new.resolution < old.objective
        is_better = np.where(new.nobs == old.nobs, is_lower, new.nobs > old.nobs)
        is_better |= old.status >= Status.ITERATION_LIMIT
        is_better &= new.status < Status.ITERATION_LIMIT
        self.estimates.store_results(indices, new, is_better)
        return indices[is_better]

    def _choose_params(self, indices: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        arguments = (*arrays, self._options.tile_bounds(len(indices)))
        return self._backend.map_problems(choose_group_params, indices, arguments, 1)


def _select_group(group: int, problem: GroupedProblem) -> GroupedProblem:
    return problem.select_groups(xp.arange(problem.function.group_count) == group)


def _has_pattern(problem: GroupedProblem, params: Array) -> Array:
    """Return True if the residuals are autocorrelated along the first predictor, within groups."""
    dataset, (x, *_, codes) = problem.dataset, get_data_columns(problem)
    signs = xp.where(dataset.counts > 0, xp.sign(dataset.y - problem.compute_mean(params)), 0)
    signs = signs[xp.lexsort([x.reshape(len(x), -1)[:, 0], codes, dataset.counts == 0])]
    return xp.sum(signs[1:] * signs[:-1]) > 2 * xp.sqrt(xp.sum(signs**2))


def _sum_finite_objectives(problem: GroupedProblem, params: Array) -> Array:
    objectives = problem.compute_group_objectives(problem.split_vector(params))
    return xp.sum(objectives, where=objectives < xp.inf)


def _find_limits(problem: GroupedProblem, arguments: tuple[Array, SolverOptions]) -> Array:
    """Return the limit that each coefficient can reach alone without a worse fit, or NaN."""
    params, bounds = arguments
    point, size = problem.split_vector(params), len(params) - problem.auxiliary_count
    baseline, count = problem.compute_group_objectives(point), len(point.shared)
    variance = problem.compute_convergence_scale().estimate_dispersion(baseline.sum(), params)

    def compute_increases(mask: Array, factor: Array) -> Array:
        shared = xp.where(mask[:count], xp.sign(point.shared) * factor, point.shared)
        per_group = xp.where(mask[count:], xp.sign(point.per_group) * factor, point.per_group)
        return problem.compute_group_objectives(ArrowVector(shared, per_group)) - baseline

    def find_free_moves(factor: Array) -> Array:
        masks = np.eye(count + point.per_group.shape[1], dtype=bool)
        increases = xp.map_sequentially(lambda mask: compute_increases(mask, factor), masks)
        vector = ArrowVector(increases[:count].sum(axis=1), increases[count:].T)
        return problem.join_vector(vector)[:size] <= 0.05 * variance

    to_infinity, to_zero, beyond_zero = xp.map_sequentially(find_free_moves, _LIMIT_FACTORS)
    limits = xp.where(to_zero & ~beyond_zero & ~to_infinity, 0, xp.nan)
    return bounds.clip(xp.where(to_infinity & ~to_zero, xp.sign(params[:size]) * xp.inf, limits))
