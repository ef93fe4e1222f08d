"""Fisher scoring for estimating equations whose weights depend on an estimated correlation.

Each step re-estimates the correlation α, as in Liang and Zeger (1986). That fixed-point iteration
can oscillate, or leave the admissible range although a root lies inside it. The solver then
searches for the root of estimate(α) − α from α = 0, solving for the coefficients at each α. If the
search fails too, it repeats both with the problem's next estimator.

The stages are one state machine with one evaluation a step, so a batch needs no nested loop.
"""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.models.gee.problem import GEEProblem
from jaxreg.solvers.interfaces import Objective, SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import NewtonState

# Stage 2k iterates with estimator k, and stage 2k + 1 searches. The last estimator gives α = 0.
_LAST_STAGE = 5
_MAX_STEPS = 40  # of one solve for the coefficients, before the last stage
_MAX_TRIALS = 60  # values of α in one search
_INITIAL_RADIUS = 0.25
_MIN_RELATIVE_RADIUS = 0.02  # of α's distance from 0 or ±1; below it the search fails
_MAX_DEVIANCE_RATIO = 10  # to the deviance at the initial parameters


class SearchPoint(NamedTuple):
    """A correlation at which the coefficients have been solved for."""

    alpha: Array
    params: Array
    residual: Array  # estimate(α) − α


class RootSearch(NamedTuple):
    stage: Array
    alpha: Array  # of the current solve
    accepted: SearchPoint
    radius: Array  # the largest change of α in one trial
    trial_count: Array
    is_solved: Array  # the solve at `alpha` converged in the last step
    is_root: Array  # `alpha` is the root
    step_size: Array  # the multiple of the scoring step that is taken
    first_iteration: Array  # of the current solve
    initial_params: Array


class GEEState(namedtuple("GEEState", (*NewtonState._fields, "search", "max_objective"))):  # type: ignore[misc]
    """A `NewtonState`, a `RootSearch`, and the objective above which a step is rejected."""

    objective = NewtonState.objective


@dataclass(frozen=True)
class GEESolver(NewtonSolver):
    """The last parameter is the index of the estimator. It is zero until the solve has ended."""

    observed: bool = False

    accepts_every_step: ClassVar[bool] = True

    def init_state(self, problem: Objective, start: Array, options: SolverOptions) -> Any:
        assert isinstance(problem, GEEProblem)
        state = self.create_state(problem.compute_convergence_scale(), start, options)
        alpha = xp.zeros(problem.correlation.alpha_size)
        search = _create_search(xp.zeros((), int), alpha, state.trial)
        return GEEState._make((*state, search, state.objective))

    def run_step(self, problem: Objective, state: Any, options: SolverOptions) -> Any:
        assert isinstance(problem, GEEProblem)
        search, params, scale = state.search, state.trial, state.convergence_scale
        rows, is_searching = problem.compute_pearson_rows(params), search.stage % 2 == 1
        estimate = problem.estimate_nuisance(params, rows, search.stage // 2)[1]
        propose = partial(_propose_alpha, search, estimate, params, options)
        search = _select_lazily(search.is_solved, propose, search)
        alpha = xp.where(is_searching, search.alpha, estimate)
        model = problem.evaluate_equations(params, rows, alpha, self.use_qr)
        if not scale.least_squares:
            # Far from the data the weights underflow, which would be mistaken for a solution.
            limit = _MAX_DEVIANCE_RATIO * xp.abs(model.objective) + 1e-9 * scale.magnitude
            limit = xp.where(state.iteration == 0, limit, state.max_objective)
            objective = xp.where(model.objective > limit, xp.inf, model.objective)
            state, model = state._replace(max_objective=limit), model._replace(objective=objective)

        # The coefficients must be more precise than α, which is computed from them.
        tolerance = xp.where(is_searching, 0.01, 1) * options.tolerance
        max_steps = xp.where(search.stage < _LAST_STAGE, _MAX_STEPS, options.max_iterations)
        max_iterations = search.first_iteration + max_steps
        inner = options._replace(tolerance=tolerance, max_iterations=max_iterations)
        updated = self.update_state(state._replace(search=search), model, inner)
        is_inadmissible = xp.isfinite(model.objective) & xp.isnan(model.gradient.sum())
        has_failed = (updated.status != Status.RUNNING) & (updated.status != Status.CONVERGED)
        advance = partial(self._advance_search, state, updated, is_inadmissible, options)
        return _select_lazily(has_failed | is_inadmissible | (search.stage > 0), advance, updated)

    def _advance_search(
        self, previous: Any, state: Any, is_inadmissible: Array, options: SolverOptions
    ) -> Any:
        """Continue the current solve, or after its end begin the next one or finish."""
        search, status = state.search, state.status
        is_searching, is_running = search.stage % 2 == 1, status == Status.RUNNING
        step_size = xp.where(is_searching, _adapt_step_size(previous, state), 1)
        relaxed = state.params + step_size * (state.trial - state.params)
        trial = xp.where(is_running, relaxed, state.trial)

        is_solved = (status == Status.CONVERGED) & is_searching & ~search.is_root
        has_failed = (status != Status.CONVERGED) & (status != Status.NEEDS_FALLBACK) & ~is_running
        has_failed |= is_inadmissible | is_solved & (search.trial_count >= _MAX_TRIALS)
        has_failed &= search.stage < _LAST_STAGE
        retry = _shorten_step(search)
        search = search._replace(is_solved=is_solved, step_size=step_size)
        search = xp.select_tree(has_failed, retry, search)
        start = xp.where(has_failed, retry.accepted.params, trial)
        newton = self.create_state(state.convergence_scale, start, options)
        newton = newton._replace(iteration=state.iteration)
        next_search = search._replace(first_iteration=state.iteration)
        restarted = GEEState._make((*newton, next_search, state.max_objective))
        estimator = xp.where(is_running, 0, search.stage // 2)
        state = state._replace(trial=trial.at[-1].set(1.0 * estimator), search=search)
        return xp.select_tree(has_failed | is_solved, restarted, state)


def _select_lazily[Tree](condition: Any, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Like `xp.select_tree`, but in NumPy call `compute` only if some data set needs its result."""
    if xp.is_on_host() and not condition.data.any():
        return otherwise
    return xp.select_tree(condition, compute(), otherwise)


def _create_search(stage: Array, zeros: Array, params: Array) -> RootSearch:
    false, zero, one = xp.zeros((), bool), xp.zeros((), int), xp.ones(())
    point, radius = SearchPoint(zeros, params, zeros), one * _INITIAL_RADIUS
    return RootSearch(stage, zeros, point, radius, zero, false, false, one, zero, params)


def _propose_alpha(
    search: RootSearch, estimate: Array, params: Array, options: SolverOptions
) -> RootSearch:
    """Accept the solved point, and choose the next α by a secant step within the radius.

    The step always has the direction of the residual, so it finds only stable roots.
    """
    residual, step = estimate - search.alpha, search.alpha - search.accepted.alpha
    change, residual_norm = search.accepted.residual - residual, xp.abs(residual).max()
    slope, step_norm = xp.sum(step * change), xp.abs(step).max()
    expansion = xp.maximum(2 * step_norm / (residual_norm + 1e-300), 1)
    factor = xp.where(slope > 0, slope / (xp.sum(change**2) + 1e-300), expansion)
    has_crossed = xp.sum(residual * search.accepted.residual) < 0
    radius = xp.where(has_crossed, xp.minimum(search.radius, 0.9 * step_norm), search.radius)
    factor = xp.minimum(factor, radius / (residual_norm + 1e-300))
    is_root = residual_norm <= 10 * options.tolerance * _compute_scale(search.alpha) + 1e-13
    alpha = xp.where(is_root, search.alpha, search.alpha + factor * residual)
    accepted = SearchPoint(search.alpha, params, residual)
    return _begin_trial(search, alpha, radius)._replace(accepted=accepted, is_root=is_root)


def _shorten_step(search: RootSearch) -> RootSearch:
    """After a failed solve, return the search at half the step in α, or at the next stage."""
    step = (search.alpha - search.accepted.alpha) / 2
    radius = xp.abs(step).max()
    halved = _begin_trial(search, search.accepted.alpha + step, radius)
    can_continue = radius > _MIN_RELATIVE_RADIUS * _compute_scale(search.accepted.alpha) + 1e-7
    can_continue &= search.trial_count < _MAX_TRIALS
    next_stage = _create_search(search.stage + 1, xp.zeros_like(step), search.initial_params)
    return xp.select_tree(can_continue, halved._replace(step_size=xp.ones(())), next_stage)


def _begin_trial(search: RootSearch, alpha: Array, radius: Array) -> RootSearch:
    search, false = search._replace(alpha=alpha, radius=radius), xp.zeros((), bool)
    return search._replace(trial_count=search.trial_count + 1, is_solved=false, is_root=false)


def _compute_scale(alpha: Array) -> Array:
    largest = xp.abs(alpha).max()
    return xp.minimum(largest, 1 - largest)


def _adapt_step_size(previous: Any, state: Any) -> Array:
    """Return the multiple of the last step at which the equations along it are zero.

    This secant rule replaces damping, which needs an objective to measure a step's gain.
    """
    step = state.params - previous.params
    before, after = -xp.sum(previous.model.gradient * step), -xp.sum(state.model.gradient * step)
    is_usable = (before > 0) & (before > after)
    factor = xp.where(is_usable, before / xp.where(is_usable, before - after, 1), 1)
    return xp.clip(state.search.step_size * factor, 0.02, 2)
