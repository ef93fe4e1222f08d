"""Levenberg–Marquardt steps in which each group has its own damping, and accepts or rejects its own
step. A group that diverges or stalls therefore does not slow the others down."""

from typing import NamedTuple

import jax

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.linalg.block_arrow import ArrowVector, batched_matvec, predict_gain, solve_with_root
from jaxreg.models.separate.problem import GroupedDerivatives, GroupedProblem
from jaxreg.solvers.damping import INITIAL_DAMPING, evaluate_step
from jaxreg.solvers.interfaces import ConvergenceScale, SolverOptions, Status

MAX_STALLED_ITERATIONS = 12
_MIN_TOLERANCE = 1e-7  # the slowest of many groups sets the iteration count
_ADDITIVE_ITERATIONS = 20  # later steps are in log|parameter|, which follows a valley faster


class State(NamedTuple):
    params: Array
    objective: Array
    convergence_scale: ConvergenceScale
    group_mask: Array  # the groups whose objective was finite at the start
    metric: ArrowVector  # a decaying maximum of the norms of the Jacobian's columns
    max_shared_norms: Array  # their overall maximum, for the shared parameters
    # The next three have an entry for each group, and a last one for the shared parameters.
    damping: Array
    progress_baseline: Array  # the Newton decrement at the last iteration that made progress
    stall_count: Array
    iteration: Array
    status: Array

    @property
    def variance(self) -> Array:
        """Approximately the increase of twice the objective at one standard error."""
        scale = self.convergence_scale
        params = self.params if scale.has_robust_scale else self.params[:0]
        return scale.estimate_dispersion(self.objective, params) + 1e-24 * scale.magnitude


def split_bounds(
    problem: GroupedProblem, options: SolverOptions
) -> tuple[ArrowVector, ArrowVector]:
    """Return the lower and the upper bounds."""
    if options.lower is None or options.upper is None:
        infinite = xp.full(sum(indices.size for indices in problem.indices), xp.inf)
        return problem.split_vector(-infinite), problem.split_vector(infinite)
    return problem.split_vector(options.lower), problem.split_vector(options.upper)


def find_active_bounds(lower: Array, upper: Array, params: Array, gradient: Array) -> Array:
    return SolverOptions(0, 0, lower, upper).find_active_bounds(params, gradient)


def compute_group_decrements(derivatives: GroupedDerivatives, fixed_mask: Array) -> Array:
    root = derivatives.curvature.invert_blocks(fixed_mask).root
    return solve_with_root(root, derivatives.gradient.per_group)[1]


def init_state(problem: GroupedProblem, start: Array, options: SolverOptions) -> State:
    start, scale = options.clip(xp.nan_to_num(start)), problem.compute_convergence_scale()
    point, count = problem.split_vector(start), problem.function.group_count + 1
    objectives = problem.compute_group_objectives(point)
    group_mask, status = objectives < xp.inf, scale.get_initial_status(problem.function.width)
    has_rows = problem.sum_by_group(problem.dataset.counts) > 0
    is_infeasible = ~xp.any(group_mask & has_rows) & (status == Status.RUNNING)
    return State(
        params=start,
        objective=xp.where(is_infeasible, xp.inf, xp.sum(objectives, where=group_mask)),
        convergence_scale=scale,
        group_mask=group_mask,
        metric=jax.tree.map(xp.zeros_like, point),
        max_shared_norms=xp.zeros_like(point.shared),
        damping=xp.full(count, INITIAL_DAMPING, float),
        progress_baseline=xp.full(count, xp.inf, float),
        stall_count=xp.zeros(count, int),
        iteration=xp.zeros((), int),
        status=xp.where(is_infeasible, Status.NON_FINITE, status).astype(int),
    )


def run_step(problem: GroupedProblem, state: State, options: SolverOptions) -> State:
    """Step in each group's parameters, and then in the shared ones."""
    problem = problem.select_groups(state.group_mask)
    state = state._replace(params=problem.update_scale(state.params, state.iteration))
    problem = problem.hold_weights(state.params)
    point, (lower, upper) = problem.split_vector(state.params), split_bounds(problem, options)
    objectives, gradient, curvature = derivatives = problem.compute_group_derivatives(point)
    norms, bounds, old = curvature.column_norms, (lower.per_group, upper.per_group), point.per_group
    active_mask = find_active_bounds(*bounds, old, gradient.per_group)
    metric = jax.tree.map(lambda now, before: xp.maximum(now, 0.7 * before), norms, state.metric)
    sensitivity = xp.sum((old * norms.per_group) ** 2, axis=1)
    noise, floor = state.convergence_scale.estimate_roundoff(objectives, sensitivity)
    reduced = curvature.eliminate(active_mask, xp.sqrt(state.damping[:-1, None]) * metric.per_group)

    step = solve_with_root(reduced.blocks.root, gradient.per_group)[0]
    ratio = step / old
    is_relative = (state.iteration >= _ADDITIVE_ITERATIONS) & (ratio > -1) & (ratio < 1)
    new = xp.clip(xp.where(is_relative, old * xp.exp(ratio), old + step), *bounds)
    step = xp.where((new == lower.per_group) | (new == upper.per_group), new - old, step)
    gains = objectives - problem.compute_group_objectives(point._replace(per_group=new))
    predicted = predict_gain(gradient.per_group, curvature.blocks, step)
    accepted, damping = evaluate_step(gains, predicted, noise, state.damping[:-1])
    point = point._replace(per_group=xp.where(accepted[:, None], new, old))
    gains, step = xp.where(accepted, gains, 0), xp.where(accepted[:, None], step, 0)

    shared_gradient = gradient.shared + xp.sum(curvature.border * step[..., None], axis=(0, 1))
    fixed_mask = find_active_bounds(lower.shared, upper.shared, point.shared, shared_gradient)

    def solve_shared(ridge: Array) -> tuple[Array, Array]:
        matrix, scales = reduced.corner + xp.diag(ridge), xp.sqrt(norms.shared**2 + ridge)
        root = linalg.invert_semidefinite(matrix, fixed_mask, scales).root
        return solve_with_root(root, shared_gradient)

    ridges = xp.stack([state.damping[-1], 0])[:, None] * metric.shared**2
    (step, _), (_, decrement) = xp.vmap(solve_shared)(ridges)  # damped, and undamped
    shared = xp.clip(point.shared + step, lower.shared, upper.shared)
    shift = batched_matvec(reduced.coupling, shared - point.shared)
    moved = xp.clip(point.per_group + shift, *bounds)
    trial, trial_objectives = _choose_per_group(problem, shared, moved, point.per_group, noise)
    gain = xp.sum(objectives - gains - trial_objectives)
    predicted = predict_gain(shared_gradient, reduced.corner, shared - point.shared)
    accepted, last = evaluate_step(gain, predicted, xp.linalg.norm(noise), state.damping[-1])
    gains = xp.append(gains, xp.where(accepted, gain, 0))

    state = state._replace(
        params=problem.join_vector(xp.select_tree(accepted, trial, point)),
        objective=objectives.sum() - gains.sum(),
        metric=metric,
        max_shared_norms=xp.maximum(state.max_shared_norms, norms.shared),
        damping=xp.append(damping, last),
        iteration=state.iteration + 1,
    )
    decrements = xp.append(compute_group_decrements(derivatives, active_mask), decrement)
    return _update_status(state, gains, decrements, floor.max(), options)


def _choose_per_group(
    problem: GroupedProblem, shared: Array, moved: Array, unmoved: Array, noise: Array
) -> tuple[ArrowVector, Array]:
    """A group moves with the shared parameters unless that raises its objective."""
    new, old = xp.map_sequentially(
        lambda values: problem.compute_group_objectives(ArrowVector(shared, values)),
        xp.stack([moved, unmoved]),
    )
    moves = new <= old + noise
    return ArrowVector(shared, xp.where(moves[:, None], moved, unmoved)), xp.where(moves, new, old)


def _update_status(
    state: State, gains: Array, decrements: Array, floor: Array, options: SolverOptions
) -> State:
    variance, baseline = state.variance, state.progress_baseline
    has_progress = (gains > 1e-7 * variance + floor) | (decrements < 0.5 * baseline)
    baseline = xp.where(has_progress, xp.fmin(decrements, baseline), baseline)
    stall_count = xp.where(has_progress, 0, state.stall_count + 1)
    is_close = decrements <= xp.maximum(options.tolerance, _MIN_TOLERANCE) ** 2 * variance + floor
    is_done = xp.all(is_close | (stall_count >= MAX_STALLED_ITERATIONS))

    status = xp.where(is_done, Status.CONVERGED, options.get_limit_status(state.iteration))
    state = state._replace(progress_baseline=baseline, stall_count=stall_count)
    return state._replace(status=status.astype(int))
