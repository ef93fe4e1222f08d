"""Classifying a fit that did not end at a regular optimum: unbounded, unidentified, or neither."""

from typing import NamedTuple

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend, Stage, bind_static
from jaxreg.backends.solve_task import SolveResult
from jaxreg.core.problem import Problem
from jaxreg.linalg.curvature import QRCurvature
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.solvers.newton import DIVERGENT_ERROR
from jaxreg.strategies.curves.candidates import generate_candidates
from jaxreg.strategies.curves.multistart import MAX_SEARCH_PARAMS
from jaxreg.strategies.curves.problems import get_curve
from jaxreg.strategies.interface import Estimates, FitOptions

_GENERIC_POINT_COUNT = 32


class Diagnosis(NamedTuple):
    status: Array
    flagged_mask: Array  # parameters without a standard error
    nonidentifiable_mask: Array
    rank: Array


class _Probes(NamedTuple):
    """What evaluations of the objective around a fit show. The masks are over parameters."""

    generic_deficiency: Array | int  # of the Jacobian's rank, at generic parameter values
    is_local_minimum: Array  # no small change of one parameter lowers the objective
    inert_mask: Array  # no value has any effect here
    saturated_mask: Array  # smaller values have an effect, but larger ones have none
    blocked_mask: Array  # a small change leaves the function's domain
    inflated_mask: Array  # linear, and so large that rounding error shows in the mean
    null: Array | None = None  # as in `linalg.Inverse`, of a density's scores


def create_diagnosis_stage(options: FitOptions) -> Stage:
    """Return the stage from a `SolveResult` and the bounds to a `Diagnosis`."""
    return bind_static(_diagnose_fit, options.linear, options.projected, options.can_reach_edge)


def classify_convergence(
    backend: Backend, options: FitOptions, estimates: Estimates, indices: np.ndarray
) -> None:
    """Store the `Diagnosis` of the data sets at `indices` in `estimates`."""
    result, stage = estimates.solve_result._replace(detail=None), create_diagnosis_stage(options)
    arguments = (index_tree(result, indices), options.tile_bounds(len(indices)))
    status, flagged_mask, *identification = backend.map_problems(stage, indices, arguments, 8)
    result.nonidentifiable_mask[indices], result.rank[indices] = identification
    estimates.flag_params(indices, status, flagged_mask)
    if options.contrast_mask is not None:
        is_unknown = flagged_mask & (status == Status.UNIDENTIFIED)[:, None]
        estimates.params[indices] = np.where(is_unknown, np.nan, estimates.params[indices])


def flag_collapsed_densities(options: FitOptions, estimates: Estimates) -> None:
    """Mark densities that shrink onto their rows as unbounded. Their solves stop only when
    rounding the parameters changes the likelihood by more than a standard error would."""
    result = estimates.solve_result
    indices = np.flatnonzero((result.resolution > 1) & np.isfinite(result.objective))
    is_imprecise = ~(result.stderr[indices] < 1e-10 * np.abs(result.point[indices]))
    is_scale = is_imprecise & (options.lower == 0)
    mask = np.where(is_scale.any(axis=1)[:, None], is_scale, is_imprecise)
    estimates.flag_params(indices, Status.UNBOUNDED, mask)
    estimates.params[indices] = np.where(mask, np.where(is_scale, 0, np.nan), result.point[indices])


def _diagnose_fit(
    linear: tuple, projected: tuple, can_reach_edge: bool, problem: Problem, arguments: tuple
) -> Diagnosis:
    """A fit is unbounded if its Jacobian's rank is below the rank at generic parameter values, or
    if it is still diverging. It is unidentified if the rank is as deficient everywhere."""
    result, bounds = arguments
    status, aliased_mask, rank = result.status, result.nonidentifiable_mask, result.rank
    flagged_mask = empty = xp.zeros(size := len(result.stderr), bool)
    if size <= MAX_SEARCH_PARAMS:
        probes = _probe_objective(linear, projected, problem, result, bounds)
    else:
        probes = _Probes(size, empty[0], empty, empty, empty, empty)
    if probes.null is not None:  # a Hessian is too inexact to show every redundancy
        deficiency = xp.minimum(probes.null.any(axis=0).sum(), probes.generic_deficiency)
        aliased_mask = aliased_mask | probes.null.any(axis=1) & (deficiency > 0)
        rank = xp.minimum(rank, size - deficiency)
    magnitudes, is_finite = xp.abs(result.point[:size]), xp.isfinite(result.objective)
    is_close, is_stalled = result.distance < 0.02, status == Status.STALLED
    divergent_mask = ~result.is_stationary & (result.stderr > DIVERGENT_ERROR * magnitudes)
    divergent_mask |= result.collinear & ~is_close
    # Rounding error in the cancelling terms of a divergent fit can stop it early, at no minimum.
    is_imprecise = ~probes.is_local_minimum & (result.stderr > 3 * magnitudes)
    divergent_mask |= is_stalled & ~is_close & (probes.inflated_mask | is_imprecise)
    has_lost_rank = size - rank > xp.maximum(probes.generic_deficiency, probes.inert_mask.sum())
    # A parameter that no values could identify, as with too few doses, drifts but does not diverge.
    is_redundant = aliased_mask & (size - rank <= probes.generic_deficiency)
    divergent_mask |= probes.saturated_mask & ~is_redundant | aliased_mask & has_lost_rank
    divergent_mask &= ~probes.inert_mask
    is_unbounded = is_finite & divergent_mask.any()
    # At a kink, or on the boundary of the function's domain, the gradient need not vanish.
    is_kink = is_stalled & (probes.is_local_minimum | is_close)
    is_kink |= (status == Status.NEEDS_FALLBACK) & is_close
    is_optimum = is_finite & ~is_unbounded & ((status <= Status.BOUNDARY) | is_kink)
    is_blocked = is_optimum & is_kink & probes.blocked_mask.any()
    unknown_mask = aliased_mask | probes.inert_mask
    for condition, new_status, mask in (
        (is_optimum & is_kink, Status.CONVERGED, empty),
        (is_blocked, Status.BOUNDARY, probes.blocked_mask & (not can_reach_edge)),
        (is_optimum & unknown_mask.any(), Status.UNIDENTIFIED, unknown_mask),
        (is_unbounded, Status.UNBOUNDED, divergent_mask | unknown_mask),
    ):
        status = xp.where(condition, new_status, status)
        flagged_mask = xp.where(condition, mask, flagged_mask)
    return Diagnosis(status, flagged_mask, aliased_mask, rank)


def _probe_objective(
    linear: tuple, projected: tuple, problem: Problem, result: SolveResult, bounds: SolverOptions
) -> _Probes:
    point, size = result.point, len(result.stderr)
    coefficients, auxiliary = point[:size], point[size:]
    scale, objective = problem.compute_convergence_scale(), problem.compute_objective(point)
    generic = generate_candidates(problem, _GENERIC_POINT_COUNT, size, bounds, bool(linear))
    is_linear = np.isin(np.arange(size), linear)

    def compute_changes(values: Array, solved: tuple[int, ...] = ()) -> Array:
        """Return the objective's change if each parameter alone takes its entry of `values`."""

        def compute_change(trial: Array) -> Array:
            params = problem.project_params(xp.append(bounds.clip(trial), auxiliary), solved, True)
            return problem.compute_objective(params) - objective

        return xp.vmap(compute_change)(xp.where(xp.eye(size, dtype=bool), values, coefficients))

    noise = 1e-14 * xp.abs(objective) + (1e-20 if scale.least_squares else 1e-13) * scale.magnitude
    distant = xp.concatenate([xp.stack([0 * coefficients, 2 * coefficients]), generic[:8]])
    changes = xp.map_sequentially(compute_changes, distant)
    is_equal = xp.abs(changes) <= noise
    inert_mask = xp.all(is_equal | ~xp.isfinite(changes), axis=0) & is_equal[2:].any(axis=0)
    steps: Array = np.array([1e-2, -1e-2, 1e-5, -1e-5])[:, None] * xp.nan_to_num(result.stderr)
    steps = xp.concatenate([steps, np.array([[1e-8], [-1e-8]]) * coefficients])
    local = xp.map_sequentially(lambda step: compute_changes(coefficients + step, projected), steps)
    can_descend = xp.any(local < -1e-8 * scale.estimate_dispersion(objective, point) - noise)
    return _Probes(
        generic_deficiency=_compute_generic_deficiency(problem, coefficients, generic, is_linear),
        is_local_minimum=~can_descend & xp.any(local > 0),
        inert_mask=inert_mask,
        saturated_mask=is_equal[1] & ~is_equal[0] & ~inert_mask & ~is_linear,
        blocked_mask=xp.any(~xp.isfinite(local[2:]), axis=0),
        inflated_mask=is_linear & (xp.abs(coefficients) > 1e7 * xp.max(xp.abs(problem.dataset.y))),
        null=_invert_gram(problem, coefficients)[0].null if problem.traits.is_likelihood else None,
    )


def _compute_generic_deficiency(
    problem: Problem, coefficients: Array, generic: Array, is_linear: np.ndarray
) -> Array:
    """Return the smallest rank deficiency of the Jacobian over points unrelated to the fit."""
    midpoints = xp.sign(coefficients) * xp.sqrt(xp.abs(coefficients * generic))
    points = xp.where((np.arange(len(generic)) % 4 == 0)[:, None], midpoints, generic)
    points = xp.where(is_linear, 1 + np.random.default_rng(0).random(points.shape), points)

    def compute_deficiency(point: Array) -> Array:
        inverse, is_finite = _invert_gram(problem, point)
        return xp.where(is_finite, inverse.aliased.sum(), len(point))

    return xp.map_sequentially(compute_deficiency, points, batch_size=8).min()


def _invert_gram(problem: Problem, point: Array) -> tuple[linalg.Inverse, Array]:
    """Return the inverse of the Jacobian's cross-product, and whether the Jacobian is finite."""
    jacobian = get_curve(problem).compute_jacobian(point, problem.dataset.active_mask)
    factor = linalg.compute_qr_factor(jacobian.matrix)
    return QRCurvature(factor).invert(xp.zeros(len(point), bool)), xp.isfinite(factor).all()
