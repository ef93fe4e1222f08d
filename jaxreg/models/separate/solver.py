"""The solver for separate parameters, and its diagnosis of each parameter."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.solve_task import CovarianceDetail, Job, SolveResult, apply_sandwich
from jaxreg.linalg.block_arrow import (
    ArrowCurvature,
    ArrowInverse,
    ArrowVector,
    batched_matmul,
    solve_with_root,
)
from jaxreg.models.separate import steps
from jaxreg.models.separate.problem import GroupedDerivatives, GroupedProblem
from jaxreg.models.separate.steps import MAX_STALLED_ITERATIONS, State
from jaxreg.solvers.interfaces import Solver, SolverOptions, Status

# Both are squared distances in standard errors.
_STATIONARY_DECREMENT = 0.02**2  # from the optimum
_FLAT_EFFECT = 1e-8  # by which doubling a parameter moves the fit


class _Diagnosis(NamedTuple):
    inverse: ArrowInverse
    deviations: ArrowVector
    nonidentifiable_mask: ArrowVector
    divergent_mask: ArrowVector
    rank: Array
    nonstationary_mask: Array  # for each group, and last for the shared parameters
    decrement: Array  # of the shared parameters


@dataclass(frozen=True)
class GroupedSolver(Solver[State]):
    """In its result, `nonidentifiable_mask` marks unidentified parameters and `collinear` marks
    divergent ones. Both mark those of a group that was omitted for its non-finite objective."""

    has_edges: bool  # a fitted mean can reach an end of the family's support
    returns_root: bool = True  # a detailed result has the root of the full covariance

    init_state = staticmethod(steps.init_state)  # type: ignore[assignment]
    run_step = staticmethod(steps.run_step)  # type: ignore[assignment]

    def create_result(self, job: Job, state: State, cov: str, detailed: bool) -> SolveResult:
        assert isinstance(job.problem, GroupedProblem)
        problem, options = job.problem.select_groups(state.group_mask), job.solver_options
        point, scale = problem.split_vector(state.params), state.convergence_scale
        derivatives = problem.compute_group_derivatives(point)
        diagnosis = _diagnose_params(problem, state, derivatives, options)
        nobs, size = problem.dataset.counts.sum(), len(state.params) - problem.auxiliary_count
        df, dispersion = xp.full((), xp.inf), xp.asarray(problem.known_dispersion or 1, float)
        if problem.known_dispersion is None:
            pearson = problem.sum_pearson_squares(state.params, diagnosis.rank)
            df = nobs - diagnosis.rank
            dispersion = xp.where(df > 0, pearson / df, xp.nan)
        is_omitted = xp.broadcast_to(~state.group_mask[:, None], point.per_group.shape)
        is_omitted = problem.join_vector(ArrowVector(xp.zeros_like(point.shared, bool), is_omitted))
        root = xp.zeros((0, 0))
        if cov != "model" or (detailed and self.returns_root):
            root = _assemble_root(problem.indices, diagnosis.inverse)[:size, :size]
        shape_norms = problem.split_params(derivatives.curvature.column_norms.shared)[1]
        result = SolveResult(
            point=state.params,
            status=self._classify_state(state, diagnosis, options),
            iterations=state.iteration,
            objective=xp.where(state.objective < xp.inf, derivatives.objectives.sum(), xp.inf),
            resolution=1e-6 * state.variance + scale.estimate_roundoff(state.objective, 0)[0],
            deviance=problem.compute_deviance(state.params),
            distance=xp.sqrt(diagnosis.decrement / (state.variance + 1e-300)),
            nobs=nobs,
            rank=diagnosis.rank,
            dispersion=dispersion,
            stderr=xp.sqrt(dispersion) * problem.join_vector(diagnosis.deviations)[:size],
            df=df,
            nonidentifiable_mask=(problem.join_vector(diagnosis.nonidentifiable_mask) | is_omitted)[
                :size
            ],
            collinear=(problem.join_vector(diagnosis.divergent_mask) | is_omitted)[:size],
            flat=xp.any(diagnosis.nonstationary_mask),
            detail=CovarianceDetail(root, xp.zeros((0, 0)), shape_norms**2),
            auxiliary=problem.compute_auxiliary(state.params, diagnosis.rank),
        )
        if cov != "model":
            result = apply_sandwich(result, problem, cov, scale.least_squares)
        return result if detailed else result._replace(detail=None)

    def _classify_state(self, state: State, diagnosis: _Diagnosis, options: SolverOptions) -> Array:
        on_boundary = is_on_edge = self.has_edges & diagnosis.nonstationary_mask.any()
        if options.lower is not None:
            params = state.params
            on_boundary = is_on_edge | xp.any(
                (params == options.lower) != (params == options.upper)
            )
        status = xp.where(on_boundary, Status.BOUNDARY, Status.CONVERGED)
        is_unidentified = _has_any(diagnosis.nonidentifiable_mask) | ~state.group_mask.all()
        status = xp.where(is_unidentified, Status.UNIDENTIFIED, status)
        status = xp.where(_has_any(diagnosis.divergent_mask), Status.UNBOUNDED, status)
        is_unfinished = diagnosis.nonstationary_mask[-1] & ~diagnosis.divergent_mask.shared.any()
        is_unfinished &= state.stall_count[-1] < MAX_STALLED_ITERATIONS
        # Along a valley each block looks stationary, so only the solver's own test is conclusive.
        is_unfinished |= (
            (state.status == Status.ITERATION_LIMIT) & (status <= Status.BOUNDARY) & ~is_on_edge
        )
        status = xp.where(is_unfinished, Status.ITERATION_LIMIT, status)
        return xp.where(state.status > Status.ITERATION_LIMIT, state.status, status)


def _diagnose_params(
    problem: GroupedProblem, state: State, derivatives: GroupedDerivatives, options: SolverOptions
) -> _Diagnosis:
    """A group's parameter is divergent if it has lost an effect that it has at the values of the
    best determined group. If it has no effect there either, it is unidentified."""
    (_, gradient, curvature), variance = derivatives, state.variance
    point, bounds = problem.split_vector(state.params), steps.split_bounds(problem, options)
    is_fixed, norms = jax.tree.map(xp.equal, *bounds), curvature.column_norms
    is_active = jax.tree.map(steps.find_active_bounds, *bounds, point, gradient)
    has_no_effect = jax.tree.map(lambda v, n: (v * n) ** 2 <= _FLAT_EFFECT * variance, point, norms)
    blocks = curvature.invert_blocks(is_fixed.per_group)
    precision = point.per_group**2 / xp.sum(blocks.root**2, axis=2)
    precision = xp.where(blocks.aliased.any(axis=1, keepdims=True), 0, xp.nan_to_num(precision))
    best = xp.broadcast_to(point.per_group[precision.min(axis=1).argmax()], point.per_group.shape)
    reference = problem.compute_group_derivatives(point._replace(per_group=best)).curvature
    is_flat = has_no_effect.per_group & ~is_fixed.per_group
    is_flat &= norms.per_group < 1e-4 * reference.column_norms.per_group

    omitted_mask = is_fixed._replace(per_group=is_fixed.per_group | is_flat)
    inverse, deviations = curvature.compute_covariance(omitted_mask)
    (blocks, coupling, _), shared_null = inverse.elimination, inverse.shared.null
    root = linalg.invert_semidefinite(curvature.corner, is_active.shared, norms.shared).root
    decrement = solve_with_root(root, gradient.shared)[1]
    decrements = steps.compute_group_decrements(derivatives, is_active.per_group | is_flat)
    is_moving = xp.append(decrements, decrement) > _STATIONARY_DECREMENT * variance
    is_imprecise = jax.tree.map(lambda sd, v: sd**2 * variance > 9 * v**2, deviations, point)

    is_aliased, alias_counts = blocks.null.any(axis=2), blocks.aliased.sum(axis=1)
    has_lost_rank = alias_counts > reference.invert_blocks(is_fixed.per_group).aliased.sum(axis=1)
    is_divergent = is_flat | is_aliased & has_lost_rank[:, None]
    is_divergent |= is_imprecise.per_group & is_moving[:-1, None]
    is_stalled = state.stall_count[:-1] >= MAX_STALLED_ITERATIONS
    is_drifting = is_moving[:-1] & ~is_stalled & ~is_moving[-1]
    is_divergent |= (is_drifting & ~is_divergent.any(axis=1))[:, None] & ~is_fixed.per_group
    offsets = batched_matmul(coupling, shared_null) * norms.per_group[..., None]
    sizes = xp.max(xp.abs(shared_null) * norms.shared[:, None], axis=0, initial=0)
    is_aliased |= xp.any(xp.abs(offsets) > 1e-7 * sizes, axis=2)
    is_shared_flat = has_no_effect.shared & (norms.shared < 1e-4 * state.max_shared_norms)
    is_shared_divergent = (is_shared_flat | is_imprecise.shared & is_moving[-1]) & ~is_active.shared
    free_count = xp.sum(~problem.split_params(is_fixed.shared)[0]) + xp.sum(~is_fixed.per_group)
    rank = free_count - alias_counts.sum() - inverse.shared.aliased.sum()
    is_shared_aliased = shared_null.any(axis=1) & ~is_shared_divergent
    aliased = ArrowVector(is_shared_aliased, is_aliased & ~is_divergent)
    divergent = ArrowVector(is_shared_divergent, is_divergent & state.group_mask[:, None])
    if (information := problem.compute_group_information(point)) is not None:
        inverse, deviations, is_singular = _invert_information(information, omitted_mask)
        aliased = jax.tree.map(
            lambda old, new, other: old | new & ~other, aliased, is_singular, divergent
        )
    return _Diagnosis(inverse, deviations, aliased, divergent, rank, is_moving, decrement)


def _invert_information(
    information: ArrowCurvature, omitted_mask: ArrowVector
) -> tuple[ArrowInverse, ArrowVector, ArrowVector]:
    """Also return a mask of the parameters without positive curvature, as where a robust loss is
    linear in all rows of a group."""
    is_flat = jax.tree.map(
        lambda n, omitted: ~(n > 0) & ~omitted, information.column_norms, omitted_mask
    )
    inverse, deviations = information.compute_covariance(
        jax.tree.map(xp.logical_or, omitted_mask, is_flat)
    )
    is_aliased = ArrowVector(
        inverse.shared.null.any(axis=1), inverse.elimination.blocks.null.any(axis=2)
    )
    return inverse, deviations, jax.tree.map(xp.logical_or, is_flat, is_aliased)


def _assemble_root(indices: ArrowVector, inverse: ArrowInverse) -> Array:
    shared, per_group = indices
    root = xp.zeros((shared.size + per_group.size,) * 2)
    root = root.at[per_group[:, :, None], per_group[:, None]].set(inverse.elimination.blocks.root)
    root = root.at[per_group[:, :, None], shared].set(inverse.border_root)
    return root.at[shared[:, None], shared].set(inverse.shared.root)


def _has_any(mask: ArrowVector) -> Array:
    return xp.any(mask.shared) | xp.any(mask.per_group)
