"""What a solver requires of a problem, and what a backend requires of a solver."""

from abc import abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, NamedTuple, Protocol

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.solvers.transforms import crosses_domain, take_step

EPSILON = 2.0**-52
STATIC = {"static": True}  # the metadata of a pytree's field that is compiled in


class Status(IntEnum):
    """How a fit ended. Users see those up to TOO_FEW_ROWS, in lower case."""

    CONVERGED = 0
    BOUNDARY = 1
    SEPARATED = 2
    UNBOUNDED = 3
    UNIDENTIFIED = 4
    ITERATION_LIMIT = 5  # this and all later statuses have no estimate
    NON_FINITE = 6
    TOO_FEW_ROWS = 7
    RUNNING = 8
    STALLED = 9  # no step lowers the objective, yet the gradient test fails
    NEEDS_FALLBACK = 10  # ill-conditioned or perhaps separated: normal equations cannot decide
    INVALID = 11  # the data are invalid, so no other solver need try


STATUS_NAMES = tuple(status.name.lower() for status in Status if status < Status.RUNNING)


class QuadraticModel(NamedTuple):
    """The objective to second order. If factored, `curvature` is the R of H = RᵀR."""

    objective: Array
    gradient: Array
    curvature: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConvergenceScale:
    """Sums over rows that make a solver's tests independent of the data's units."""

    observation_count: Array  # the sum of the rows' frequencies
    magnitude: Array  # of the response, in the objective's units; NaN if the data are invalid
    has_dispersion: bool = field(default=False, metadata=STATIC)  # as a factor of the objective
    least_squares: bool = field(default=False, metadata=STATIC)
    auxiliary_count: int = field(default=0, metadata=STATIC)  # parameters that consume no row
    has_robust_scale: bool = field(default=False, metadata=STATIC)  # as the last parameter
    noise: float = field(default=0.0, metadata=STATIC)  # the relative error of a user's function

    epsilon: ClassVar[float] = EPSILON  # of the arithmetic that computes the objective

    def get_initial_status(self, param_count: Scalar) -> Array:
        status = xp.where(xp.isnan(self.magnitude), Status.INVALID, Status.RUNNING)
        has_too_few_rows = self.observation_count < param_count - self.auxiliary_count
        return xp.where(has_too_few_rows, Status.TOO_FEW_ROWS, status).astype(int)

    def estimate_dispersion(self, objective: Array, params: Array) -> Scalar:
        """Return the increase of twice the objective at one standard error from the optimum."""
        if self.has_robust_scale:
            return params[-1] ** 2
        if not self.has_dispersion:
            return 1
        return 2 * xp.abs(objective) / xp.maximum(self.observation_count - len(params), 1)

    def estimate_roundoff(self, objective: Array, sensitivity: Scalar) -> tuple[Array, Array]:
        """Return the rounding errors of the objective and of the Newton decrement.

        `sensitivity` is Σ θⱼ²·Hⱼⱼ, which measures how far rounding the parameters moves the fit.
        """
        size, epsilon = self.magnitude + sensitivity, max(self.epsilon, self.noise)
        decrement_error = (4 * epsilon) ** 2 * size
        cancellation = xp.sqrt(xp.abs(objective)) * xp.sqrt(size)
        cancellation += 0 if self.least_squares else self.magnitude
        objective_error = 16 * epsilon * (xp.abs(objective) + cancellation) + decrement_error
        return objective_error, decrement_error


class SolverOptions(NamedTuple):
    """The options of one solve. They are program arguments, so changing them compiles nothing."""

    tolerance: Scalar  # the error allowed in the estimates, in standard errors
    max_iterations: Scalar
    lower: Array | None = None  # equal bounds fix a parameter
    upper: Array | None = None
    log_scale_mask: Array | None = None  # parameters that step in log|value|, unless projected
    # The longest final step, in standard errors. Set it only where convergence is quadratic and no
    # standard error is needed.
    final_step_tolerance: Scalar | None = None
    # With `final_step_tolerance`, for a convex objective: a nearby problem's optimum, and the root
    # of its inverse Hessian. They give the first step, and the objective is then never evaluated.
    warm_start: tuple[Array, Array] | None = None
    transforms: Array | None = None  # codes of the scales along which the coefficients step

    @property
    def max_final_step(self) -> Scalar:
        """The longest step, in standard errors, with which a solve to `tolerance` may end."""
        return 30 * self.tolerance

    def get_limit_status(self, iteration: Array) -> Array:
        return xp.where(iteration >= self.max_iterations, Status.ITERATION_LIMIT, Status.RUNNING)

    def is_final_step(self, decrement: Array, rate: Array, dispersion: Scalar) -> Array:
        """Return True if the full step ends within the tolerance of the optimum.

        decrement / dispersion is the step's squared length in standard errors. If steps shrink by
        `rate`, the remaining distance is rate / (1 − rate) times that length.
        """
        allowed = self.tolerance**2 * dispersion
        is_final = decrement <= self.max_final_step**2 * dispersion
        is_final &= decrement * rate**2 <= allowed * (1 - rate) ** 2
        if self.final_step_tolerance is None:
            return is_final
        is_short = decrement <= self.final_step_tolerance**2 * dispersion
        return is_final | is_short & (decrement * rate**4 <= allowed)

    def clip(self, params: Array) -> Array:
        return params if self.lower is None else xp.clip(params, self.lower, self.upper)

    def take_step(self, params: Array, step: Array) -> tuple[Array, Array]:
        """Return the end point of `step` before clipping, and `step` as `transforms` limit it."""
        if self.transforms is None:
            return params + step, step
        return take_step(params, step, self.transforms, xp)

    def add_final_step(self, params: Array, step: Array) -> Array:
        """Return the estimate. So short a step is the same on any scale, unless it changes sign."""
        estimate = self.clip(params + step)
        if self.transforms is None:
            return estimate
        return xp.where(crosses_domain(params, estimate, self.transforms, xp), params, estimate)

    def find_active_bounds(self, params: Array, gradient: Array) -> Array:
        """Return a mask of the parameters on a bound that the descent direction would cross."""
        if self.lower is None:
            return xp.zeros(params.shape, bool)
        return (params <= self.lower) & (gradient >= 0) | (params >= self.upper) & (gradient <= 0)


class Objective(Protocol):
    """The part of a `Problem` that solvers use. That class documents the methods."""

    def compute_convergence_scale(self) -> ConvergenceScale: ...
    def compute_objective(self, params: Array) -> Array: ...
    def compute_gradient(self, params: Array) -> Array: ...
    def compute_curvature_diagonal(self, params: Array) -> Array: ...
    def project_params(self, params: Array, linear: tuple[int, ...], use_qr: bool) -> Array: ...
    def compute_derivatives(
        self, params: Array, observed: bool, factored: bool, convex: Scalar
    ) -> QuadraticModel: ...


class Solver[State]:
    """An iteration, as a hashable value. A backend calls `run_step` while the status is RUNNING.

    `State` is a pytree with `params`, `objective`, `status` and `iteration`. Shared code tests the
    attributes below, never the solver's class.
    """

    # It has `create_state`, `compute_derivatives` and `update_state`, as `NewtonSolver` does.
    is_second_order: ClassVar[bool] = False
    allows_indefinite: ClassVar[bool] = False  # it accepts a Hessian with negative eigenvalues
    use_qr: bool = False  # it solves by QR, not by normal equations

    @property
    def is_factored(self) -> bool:
        """True if `compute_derivatives` returns the curvature as a factor R."""
        return self.use_qr and not self.allows_indefinite

    @property
    def is_plain_newton(self) -> bool:
        """True for Newton's method with a line search, normal equations and no projection."""
        return False

    @abstractmethod
    def init_state(self, problem: Objective, start: Array, options: SolverOptions) -> State:
        """Return the state before the first step from the parameters `start`."""

    @abstractmethod
    def run_step(self, problem: Objective, state: State, options: SolverOptions) -> State:
        """Return the state after one iteration."""
