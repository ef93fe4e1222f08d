"""A whole fit as one JAX function, with derivatives from the implicit function theorem.

It follows the standard strategy, as far as that is possible without decisions on the host: a
fixed number of starts, the primary attempt, and the last fallback attempt where that fails.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends import solve_task
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import SupportsRobustScale
from jaxreg.backends.single_loop import run_traced_task
from jaxreg.backends.solve_task import InstanceInputs, SolveResult, SolveTask
from jaxreg.core.problem import Problem
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.strategies import attempts, interface
from jaxreg.strategies.curves import components, equivalents, features, multistart, waves
from jaxreg.strategies.curves.diagnosis import Diagnosis, create_diagnosis_stage
from jaxreg.strategies.curves.problems import get_predictor_columns
from jaxreg.strategies.curves.symmetries import relabel_params
from jaxreg.strategies.interface import FitOptions, TracedFitStrategy, needs_fallback
from jaxreg.tracing.config import use_config
from jaxreg.tracing.derivatives import compute_jvp

_TOLERANCE = 1e-9
_SEARCH_SIZE = (1024, 16)  # candidates, and the best of them that are explored


def fit_differentiably(
    problem: Problem, options: FitOptions, cov: str, start: Array | None, needs_search: bool
) -> SolveResult:
    """Return a result that can be differentiated with respect to the arrays of `problem`.

    If `needs_search`, `start` has NaN for the values to search for.
    """
    constant_problem, start = jax.tree.map(jax.lax.stop_gradient, (problem, start))
    optimum = _find_optimum(constant_problem, options, start, needs_search)
    assert optimum.detail
    size, null = options.size, optimum.detail.null
    is_aliased = jnp.append(null.diagonal() != 0, jnp.zeros(problem.auxiliary_count, bool))
    is_fixed = is_aliased
    if options.lower is not None:
        is_fixed |= (optimum.point == options.lower) | (optimum.point == options.upper)
    point = _attach_derivatives(problem, optimum.point, is_fixed)

    # The standard errors are computed again at that point, so that they have derivatives too.
    solver = replace(options.primary_solver, use_qr=False, linear=())
    task = SolveTask(solve_task.get_shared_problem, solver, cov)
    solver_options = options.create_solver_options(_TOLERANCE)
    bounded = solve_task.fix_bounds(solver_options, jnp.where(is_aliased, optimum.point, jnp.nan))
    job = task.create_job((problem, bounded), None, InstanceInputs())
    scale = problem.compute_convergence_scale()
    state = solver.create_state(scale, point, bounded._replace(lower=None))
    model = solver.compute_derivatives(problem, point, np.False_)
    result = task.create_result(job, state._replace(model=model))

    status, flagged_mask, *_ = _diagnose_optimum(constant_problem, options, optimum)
    status = interface.to_public_status(status, jnp)
    has_estimate = (status <= Status.BOUNDARY) | (status == Status.UNIDENTIFIED)
    is_unknown = flagged_mask & (status == Status.UNIDENTIFIED)
    is_unknown = is_aliased[:size] if options.function is None else is_unknown
    if options.contrast_mask is not None:
        is_unknown |= (null * (is_unknown & options.contrast_mask)).any(axis=1)
    is_precise = jnp.abs(result.stderr / optimum.stderr - 1) < 1e-6 if cov == "model" else True
    stderr = jnp.where(is_precise, result.stderr, optimum.stderr)
    # Under a tiny residual variance, only the model's own solve has usable degrees of freedom.
    keeps_df = cov == "model" and isinstance(options.strategy, TracedFitStrategy)
    return result._replace(
        point=jnp.where(has_estimate & ~is_unknown, point[:size], jnp.nan),
        stderr=jnp.where(has_estimate & ~is_unknown, stderr, jnp.nan),
        deviance=jnp.where(has_estimate, result.deviance, jnp.nan),
        status=status,
        df=optimum.df if keeps_df else result.df,
    )


def _find_optimum(
    problem: Problem, options: FitOptions, start: Array | None, needs_search: bool
) -> SolveResult:
    if isinstance(options.strategy, TracedFitStrategy):
        return options.strategy.fit_traced(problem, options, _TOLERANCE)
    if isinstance(options.strategy, interface.PilotStrategy):
        pilot = options.strategy.create_pilot(problem, options)
        start = _find_optimum(*pilot, start, needs_search).point
    elif needs_search and start is not None:
        start = _search_start(problem, options, start)
    result = _solve_with_fallback(problem, options, start)
    if options.second_start:
        candidate = _solve_with_fallback(problem, options, options.second_start(problem, None))
        is_better = attempts.improves_on(candidate, result.objective)
        is_better &= candidate.status == Status.CONVERGED
        result = xp.select_tree(is_better, candidate, result)
    return _iterate_robust_scale(problem, options, result) if options.has_robust_scale else result


def _run_attempt(
    problem: Problem, attempt: attempts.Attempt, start: Array | None, is_active: Scalar = True
) -> SolveResult:
    task = SolveTask(solve_task.get_shared_problem, attempt.solver, detailed=True)
    shared = (problem, attempt.create_solver_options(_TOLERANCE))
    return run_traced_task(task, task.create_job(shared, None, InstanceInputs(start)), is_active)


def _solve_with_fallback(problem: Problem, options: FitOptions, start: Array | None) -> SolveResult:
    result = _run_attempt(problem, attempts.create_primary_attempt(options), start)
    has_failed = needs_fallback(result.status)
    fallback = attempts.Attempt(options, attempts.list_fallback_attempts(options)[-1].solver, 1000)
    return xp.select_tree(has_failed, _run_attempt(problem, fallback, start, has_failed), result)


def _search_start(problem: Problem, options: FitOptions, user_start: Array) -> Array:
    """Return the best of many starts, as `NonlinearFallback` finds it on the host."""
    if components.has_peaks(options):
        return components.search_traced(options, problem, user_start, _get_bounds(options))
    if options.size > multistart.MAX_SEARCH_PARAMS:
        return jnp.where(jnp.isnan(user_start), 1.0, user_start)
    bounds, linear = _get_bounds(options), options.linear
    exploration = attempts.create_exploration(options, 50)

    def choose_start(sample: Problem, base: Array, feature: features.Feature | None) -> Array:
        arguments = (base, np.bool_(feature is not None), bounds, feature)
        starts = multistart.rank_candidates(linear, *_SEARCH_SIZE, sample, arguments)
        starts = starts if feature is None else starts.at[-1].set(base)
        ends = jax.vmap(partial(_run_attempt, sample, exploration))(starts)
        objectives = jnp.where(jnp.isnan(ends.objective), jnp.inf, ends.objective)
        arrays = (ends.point[:, : options.size], objectives, ends.resolution, user_start)
        batch: Any = (*index_tree(arrays, np.newaxis), jnp)
        if equivalents.may_have_equivalents(options, is_searched=True):
            return equivalents.choose_optimum(options, *batch)[0]
        return multistart.sort_best_first(options, *batch)[0, 0]

    def search_at_feature(start: Array, feature: features.Feature) -> Array:
        sample = features.sample_at_feature(problem, feature, multistart.SEARCH_ROW_COUNT, xp)
        return choose_start(sample, start, feature)

    sample = problem.subsample_rows(multistart.SEARCH_ROW_COUNT, xp)
    start = choose_start(sample, user_start, None)
    if problem.dataset.row_count >= features.MIN_ROW_COUNT and get_predictor_columns(problem):
        ranges = features.compute_ranges(problem)
        sums = features.bin_residuals(problem, (problem.compute_initial_params(start), ranges))[0]
        feature = features.find_feature(sums, ranges, options.function.periodic, jnp)
        start = _run_if(feature.is_significant, partial(search_at_feature, start, feature), start)
    if waves.has_frequencies(problem):
        folded = waves.fold_aliases(linear, problem, (start, jnp.isnan(user_start)))
        ends = jax.vmap(partial(_run_attempt, problem, exploration))(jnp.stack([folded, start]))
        is_folded = waves.fits_as_well(index_tree(ends, 0), index_tree(ends, 1))
        start = ends.point[jnp.where(is_folded, 0, 1), : options.size]
    return relabel_params(linear, sample, (start, user_start, bounds))


def _get_bounds(options: FitOptions) -> SolverOptions:
    return jax.tree.map(lambda rows: jnp.asarray(rows[0]), options.tile_bounds(1))


def _run_if[Tree](condition: Array, compute: Callable[[], Tree], default: Tree) -> Tree:
    """Unlike `cond`, a loop is skipped under vmap too, if no data set needs it."""
    state: tuple[Any, Tree] = (condition, default)
    return jax.lax.while_loop(lambda state: state[0], lambda _: (np.False_, compute()), state)[1]


def _iterate_robust_scale(problem: Problem, options: FitOptions, first: SolveResult) -> SolveResult:
    def solve_again(carry: tuple) -> tuple:
        previous, _, round_count = carry
        result = _solve_with_fallback(problem, options, previous.point[: options.size])
        has_changed = attempts.has_scale_changed(previous.point, result.point, _TOLERANCE)
        return result, has_changed & (result.status <= Status.BOUNDARY), round_count + 1

    result, has_changed, _ = jax.lax.while_loop(
        lambda carry: carry[1] & (carry[2] < attempts.MAX_RESCALING_ROUNDS),
        solve_again,
        (first, first.status <= Status.BOUNDARY, 0),
    )
    return result._replace(status=jnp.where(has_changed, Status.ITERATION_LIMIT, result.status))


def _diagnose_optimum(problem: Problem, options: FitOptions, result: SolveResult) -> Diagnosis:
    status, mask = result.status, result.nonidentifiable_mask
    diagnosis, has_converged = Diagnosis(status, mask, mask, result.rank), status <= Status.BOUNDARY
    if options.function is not None:
        is_suspect = needs_fallback(status) | has_converged & (result.flat | mask.any())
        diagnose = partial(create_diagnosis_stage(options), problem, (result, _get_bounds(options)))
        return _run_if(is_suspect, diagnose, diagnosis)
    # Steps that gain nothing, but still change some rows' predictors, lead to infinity.
    is_separated = (status == Status.NEEDS_FALLBACK) & (result.distance < 1e-3) & options.separable
    status = jnp.where(has_converged & mask.any(), Status.UNIDENTIFIED, status)
    return diagnosis._replace(status=jnp.where(is_separated, Status.SEPARATED, status))


def _compute_equations(problem: Problem, point: Array) -> Array:
    if isinstance(problem, SupportsRobustScale):
        return problem.compute_estimating_equations(point)
    return problem.compute_gradient(point)


@jax.custom_jvp
def _attach_derivatives(problem: Problem, point: Array, is_fixed: Array) -> Array:
    """Return `point`, with the derivatives that it has as a root of `_compute_equations`."""
    return point


@partial(_attach_derivatives.defjvp, symbolic_zeros=True)
@use_config()  # JAX calls the rule after `estimate` has returned
def _differentiate_root(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Only perturbed arrays are differentiated, since a zero dose has an infinite derivative."""
    (problem, _, is_fixed), point = primals, _attach_derivatives(*primals)
    leaves = dict(enumerate(jax.tree.leaves(problem)))
    structure: Any = jax.tree.structure(problem)
    leaf_tangents = enumerate(structure.flatten_up_to(tangents[0]))
    perturbed = {i: leaf for i, leaf in leaf_tangents if not isinstance(leaf, SymbolicZero)}

    def compute_from_leaves(values: dict[int, Array]) -> Array:
        return _compute_equations(structure.unflatten((leaves | values).values()), point)

    change = jax.jvp(compute_from_leaves, ({i: leaves[i] for i in perturbed},), (perturbed,))[1]
    compute_column = partial(compute_jvp, partial(_compute_equations, problem), point)
    identity = jnp.eye(len(point))
    matrix = jax.vmap(compute_column, out_axes=1)(identity)
    matrix = jnp.where(is_fixed | is_fixed[:, None], identity, matrix)
    scale = jax.lax.stop_gradient(jnp.abs(matrix.diagonal()) ** -0.5)  # so that units do not matter
    step = jnp.linalg.solve(matrix * scale * scale[:, None], scale * jnp.where(is_fixed, 0, change))
    return point, -scale * step
