"""Newton steps on an objective whose Hessian may have negative eigenvalues."""

from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.linalg.curvature import DenseCurvature
from jaxreg.runtime.lanes import is_any_lane_set
from jaxreg.solvers.interfaces import Objective, QuadraticModel, SolverOptions
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt, LineSearch, NewtonState

# Eigenvalues of the Hessian scaled to a unit diagonal: the largest that rounding error can cause,
# and the smallest magnitude at which a negative one indicates a saddle point.
_SINGULAR_EIGENVALUE, _SADDLE_EIGENVALUE = 1e-13, 1e-4
_MIN_ESCAPE_STEP = 0.05  # from a saddle point, in standard errors


def reflect_eigenvalues(model: QuadraticModel, factored: bool) -> QuadraticModel:
    """Make the Hessian's negative eigenvalues positive; if `factored`, return a square root.

    Along their eigenvectors the gradient is kept from vanishing, so no step ends at a saddle point.
    """
    scales = DenseCurvature(model.curvature).column_norms
    scales = xp.where(scales > 0, scales, 1)
    scaled = model.curvature / scales / scales[:, None]
    is_finite = xp.isfinite(scaled).all()
    values, vectors = xp.linalg.eigh(xp.where(is_finite, scaled, 0))
    roots = xp.sqrt(xp.where(xp.abs(values) > _SINGULAR_EIGENVALUE, xp.abs(values), 0))
    slopes = linalg.matvec(vectors.T, model.gradient / scales)
    shifts = xp.where(slopes < 0, -1, 1) * xp.maximum(_MIN_ESCAPE_STEP * roots - xp.abs(slopes), 0)
    shifts = xp.where(values < -_SADDLE_EIGENVALUE, shifts, 0)
    gradient = model.gradient + scales * linalg.matvec(vectors, shifts)
    factor = xp.where(scaled.any(axis=0), roots[:, None] * vectors.T * scales, 0)
    factor = xp.where(is_finite, factor, xp.nan)
    return QuadraticModel(model.objective, gradient, factor if factored else factor.T @ factor)


@dataclass(frozen=True)
class IndefiniteNewtonSolver(NewtonSolver):
    """Reflects the eigenvalues after any blocks of rows have been added up, so the curvature at an
    interior optimum is the Hessian itself."""

    observed: bool = False  # the reflected Hessian never needs a convex substitute
    step_rule: LineSearch | LevenbergMarquardt = field(default_factory=LevenbergMarquardt)

    allows_indefinite: ClassVar[bool] = True

    def compute_derivatives(
        self, problem: Objective, params: Array, convex: Scalar
    ) -> QuadraticModel:
        return problem.compute_derivatives(params, True, False, convex)

    def update_state(
        self, state: NewtonState, trial_model: QuadraticModel, options: SolverOptions
    ) -> NewtonState:
        _, gradient, hessian = trial_model
        root = DenseCurvature(hessian).invert(xp.zeros(len(hessian), bool)).root
        is_definite = xp.isfinite(root).all()
        if options.lower is not None:
            # The curvature across an active bound may have either sign, so decouple the parameter.
            mask, scale = options.find_active_bounds(state.trial, gradient), state.convergence_scale
            sizes = xp.fmax(xp.abs(hessian), gradient**2 / scale.observation_count)
            diagonal = xp.where(xp.eye(len(mask), dtype=bool), xp.nan_to_num(sizes, posinf=1), 0)
            hessian = xp.where((mask | mask[:, None]) & ~is_definite, diagonal, hessian)
        reflect = partial(reflect_eigenvalues, trial_model._replace(curvature=hessian), self.use_qr)
        if self.use_qr:
            model = reflect()
        else:
            is_needed = is_any_lane_set(~is_definite & xp.isfinite(hessian).all())
            model = xp.cond(is_needed, reflect, lambda: trial_model)
            model = xp.select_tree(is_definite, trial_model, model)
            # Near a ridge the smallest eigenvalue is about as small as the gradient: continue until
            # the gradient is much the smaller.
            inflation = xp.sum(root**2 * linalg.get_diagonal(model.curvature)[:, None])
            options = options._replace(tolerance=xp.fmin(options.tolerance, 3e-4 / inflation))
        return super().update_state(state, model, options)
