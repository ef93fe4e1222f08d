"""The `FitStrategy` interface, with its input `FitOptions` and its result `Estimates`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend
from jaxreg.backends.solve_task import SolveResult
from jaxreg.core.problem import Problem
from jaxreg.solvers.first_order import FirstOrderSolver
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.transforms import get_domain


class FitStrategy(Protocol):
    """The order of attempts of a model for which the standard one does not work."""

    def fit_problems(
        self, backend: Backend, options: "FitOptions", start: np.ndarray | None, /
    ) -> "Estimates":
        """Fit every data set. `start` has a row for each, with NaN for values to search for."""


@runtime_checkable
class TracedFitStrategy(Protocol):
    """A `FitStrategy` that also has a form for `Model.estimate`."""

    def fit_traced(self, problem: Problem, options: "FitOptions", tolerance: float) -> SolveResult:
        """Fit one problem under a JAX trace. The result need not be differentiable."""


@runtime_checkable
class PilotStrategy(Protocol):
    """A `FitStrategy` that starts from a simpler problem's fit. So does `Model.estimate`."""

    def create_pilot(self, problem: Any, options: "FitOptions") -> tuple[Problem, "FitOptions"]:
        """Return a problem with the same coefficients, and the options with which to fit it."""


class PilotSample(NamedTuple):
    """The results of fitting a few of a batch's data sets first."""

    optima: np.ndarray  # from which its other data sets reached their own
    lower: np.ndarray  # of the coefficients and then the objective, in a typical fit
    upper: np.ndarray
    has_patterns: bool = False  # in the residuals at many optima, so the model fits imperfectly
    moments: np.ndarray | None = None  # of the design at which a typical fit needs no wide search
    clear_limits: np.ndarray | None = None  # within which a fit needs no review

    def covers_fits(self, params: np.ndarray, objectives: np.ndarray) -> np.ndarray:
        """Return True for each fit that resembles those on which `optima` were tested."""
        values = np.column_stack([params, objectives])
        return ((values >= self.lower) & (values <= self.upper)).all(axis=1)


@dataclass(frozen=True)
class FitOptions:
    """How to fit one model."""

    size: int  # the number of coefficients
    primary_solver: NewtonSolver = field(default_factory=NewtonSolver)
    optimizer: FirstOrderSolver | None = None  # runs before the primary solver
    dense: bool = True  # an information matrix is affordable at every step
    function: Any = None  # the mean function or the log-density; None for a design matrix
    least_squares: bool = False
    lower: np.ndarray | None = None  # of all parameters, the auxiliary ones included
    upper: np.ndarray | None = None
    # If one of these columns is aliased, the coefficients that it can offset are NaN too.
    contrast_mask: np.ndarray | None = None
    penalized: np.ndarray | None = None  # a mask of columns
    can_reach_edge: bool = False  # a fitted mean can reach an end of the family's support
    separable: bool = True  # estimates can be infinite
    second_start: Any = None  # a `Stage`, for a design whose objective may have two optima
    # Replaces `iterate_geometries`, where the constraints of separation are too many to list.
    generate_geometries: Any = None
    final_step_tolerance: float | None = None  # see `SolverOptions`
    warm_start: tuple[np.ndarray, np.ndarray] | None = None  # see `SolverOptions`
    has_robust_scale: bool = False  # each solve takes the last parameter from its initial residuals
    strategy: FitStrategy | None = None  # replaces the standard one
    float32: bool = False  # for the primary attempt
    is_reported: bool = True  # if False, limits of parameters and equivalent optima are not sought
    is_density: bool = False  # `function` is a log-density
    needs_stderr: bool = True  # if False, a strategy may skip the standard errors
    pilot_sample: PilotSample | None = None  # its optima fill missing start values
    transforms: np.ndarray | None = None  # codes of the coefficients; the bounds hold their domains

    @property
    def linear(self) -> tuple[int, ...]:
        """The indices of the parameters that enter the mean function linearly."""
        return self.function.linear if self.size <= 100 else ()

    @property
    def nonlinear_mask(self) -> np.ndarray:
        return ~np.isin(np.arange(self.size), self.linear)

    @property
    def has_numerical_derivatives(self) -> bool:
        return self.function is not None and bool(self.function.traced.has_numerical_derivatives)

    @property
    def nonlinear_count(self) -> int:
        return self.size - len(self.linear)

    @property
    def projected(self) -> tuple[int, ...]:
        """The `linear` parameters that every step may solve for."""
        if not self.least_squares:
            return ()
        if self.lower is None or self.upper is None:
            return self.linear
        return tuple(j for j in self.linear if np.isinf(self.lower[j]) and np.isinf(self.upper[j]))

    def fix_params(self, values: np.ndarray, auxiliary_count: int) -> "FitOptions":
        """Return options that fix each coefficient at its entry of `values`, unless that is NaN."""
        values = np.append(values, np.full(auxiliary_count, np.nan))
        lower = np.where(np.isnan(values), -np.inf if self.lower is None else self.lower, values)
        upper = np.where(np.isnan(values), np.inf if self.upper is None else self.upper, values)
        return replace(self, lower=lower, upper=upper)

    def tile_bounds(self, count: int) -> SolverOptions:
        """Return the coefficients' bounds, as a stage's argument for `count` data sets."""
        ends = (self.lower, self.upper)
        rows = [None if end is None else np.tile(end[: self.size], (count, 1)) for end in ends]
        return SolverOptions(None, None, *rows)  # type: ignore[arg-type]

    def create_solver_options(self, tolerance: float, max_iterations: int = 60) -> SolverOptions:
        """Return solver options with the model's bounds. `tolerance` is in standard errors."""
        limits = np.float64(tolerance), np.int64(max_iterations)
        return SolverOptions(*limits, self.lower, self.upper)

    def add_transforms(self, options: SolverOptions) -> SolverOptions:
        """Return `options` for the primary solver, which steps on the scales of `transforms`.

        Such steps need no bounds to stay in the domains, but they never reach an optimum at an end
        of one. The fallback attempts do, by natural steps within the bounds.
        """
        if self.transforms is None:
            return options
        if self._has_only_domain_bounds:
            options = options._replace(lower=None, upper=None)
        return options._replace(transforms=self.transforms)

    @cached_property
    def _has_only_domain_bounds(self) -> bool:
        return np.array_equal((self.lower, self.upper), get_domain(self.transforms))  # type: ignore[arg-type]


class Estimates:
    """The best result so far for each data set of a backend, and what is reported of it."""

    def __init__(self, result: SolveResult, size: int) -> None:
        self.solve_result = result
        self.params = result.point[:, :size].copy()  # as reported, with NaN and infinities
        self.flagged_mask = np.zeros(self.params.shape, bool)  # parameters that a warning names
        self.direction = np.zeros(self.params.shape)  # in which a separated fit goes to infinity
        self.searched = np.zeros(len(self.params), bool)  # a search found the start

    @property
    def status(self) -> np.ndarray:
        return self.solve_result.status

    @property
    def stderr(self) -> np.ndarray:
        return self.solve_result.stderr

    def store_results(self, indices: Array, result: SolveResult, mask: Array | None = None) -> None:
        """Replace the results of the data sets at `indices`; with `mask`, only where it is set."""
        if mask is not None:
            indices, result = indices[mask], index_tree(result, mask)
        if (old := self.solve_result.detail) and not old.root.size:  # as an optimizer leaves it
            detail = result.detail if len(indices) == len(self.params) else None
            self.solve_result = self.solve_result._replace(detail=detail)
        self.solve_result.overwrite(indices, result)
        self.params[indices] = result.point[:, : self.params.shape[1]]
        self.flagged_mask[indices] = False

    def flag_params(self, indices: Any, status: Status | np.ndarray, mask: np.ndarray) -> None:
        """Set the status, and remove the standard errors of the parameters in `mask`."""
        self.status[indices], self.flagged_mask[indices] = status, mask
        self.stderr[indices] = np.where(mask, np.nan, self.stderr[indices])

    def finalize_statuses(self) -> None:
        """Replace internal statuses by public ones, and the values of failed fits by NaN."""
        result, status = self.solve_result, self.status
        if status.max() >= Status.ITERATION_LIMIT:
            status[:] = to_public_status(status, np)
            arrays = self.params, self.stderr, result.deviance, result.dispersion, result.auxiliary
            for values in arrays:
                if values is not None:
                    values[status >= Status.ITERATION_LIMIT] = np.nan


def to_public_status(status: np.ndarray, xp: Any) -> np.ndarray:
    """Return the status that users see. `xp` is NumPy or `jax.numpy`."""
    status = xp.where(status == Status.INVALID, Status.NON_FINITE, status)
    return xp.where(status >= Status.RUNNING, Status.ITERATION_LIMIT, status)


def has_usable_data(status: np.ndarray) -> np.ndarray:
    """Return False where no attempt can succeed."""
    return (status != Status.TOO_FEW_ROWS) & (status != Status.INVALID)


def needs_fallback(status: np.ndarray) -> np.ndarray:
    """Return True where a solve has failed, and a fallback attempt might succeed."""
    return (status > Status.BOUNDARY) & has_usable_data(status)
