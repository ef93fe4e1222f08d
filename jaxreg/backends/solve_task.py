"""`SolveTask` runs one solver on one problem, and turns its last state into a `SolveResult`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree, Scalar
from jaxreg.backends.approach import approach_optimum
from jaxreg.core.problem import FitStatistics, Problem
from jaxreg.inference.cluster_df import compute_cluster_df
from jaxreg.inference.covariance import compute_meat, compute_sandwich
from jaxreg.solvers.first_order import OptaxState
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.solvers.newton import CONDITION_LIMIT
from jaxreg.solvers.step_rules import NewtonState

_MAX_RECORDED_PARAMS = 2000  # the history of a fit with more keeps only the objective

type ProblemFactory = Callable[[Any, Any], Problem]  # (shared inputs, one data set); hashable
type SharedInputs = tuple[PyTree, SolverOptions]  # the factory's first argument, and the options


class ProblemAdjustment(Protocol):
    """A pytree that modifies the problem for one solve."""

    def adjust_for_steps(self, problem: Problem) -> Problem: ...
    def adjust_for_statistics(self, problem: Problem) -> Problem: ...
    def adjust_rank(self, rank: Array) -> Array: ...


class InstanceInputs(NamedTuple):
    """The inputs of a solve that differ between data sets, besides the data."""

    start: Array | None = None  # None lets the problem choose
    adjustment: ProblemAdjustment | None = None


class CovarianceDetail(NamedTuple):
    """The matrices that only a single fit and the fallback attempts need."""

    root: Array  # the covariance is dispersion·root·rootᵀ
    null: Array  # as in `linalg.Inverse`
    shape_information: Array  # of each auxiliary parameter
    sensitivity: Array | None = None  # as in `FitStatistics`
    sandwich: Array | None = None  # the robust covariance, if one was requested


class SolveResult(NamedTuple):
    """How a solve ended. On the host, every field has a leading axis of data sets."""

    point: Array  # finite values of all parameters, the auxiliary ones last
    status: Array
    iterations: Array
    objective: Array  # the problem's merit, which is usually the objective
    resolution: Array  # smaller differences in `objective` are ties
    deviance: Array
    distance: Array  # from the optimum, in standard errors
    nobs: Array
    rank: Array
    dispersion: Array
    stderr: Array
    df: Array  # of t tests, infinite for z tests; a scalar or one for each coefficient
    nonidentifiable_mask: Array  # coefficients that are aliased, or that an aliased one can offset
    collinear: Array  # coefficients that are nearly nonidentifiable
    flat: Array  # doubling some coefficient would not change the objective
    detail: CovarianceDetail | None
    auxiliary: Array | None = None  # as in `FitStatistics`
    dropped: Array | None = None  # aliased columns of a design, whose coefficients are zero
    node_count: Array | None = None  # of the rule that integrated the likelihood; 1 is Laplace's

    @property
    def is_stationary(self) -> Array:
        """Whether the solver converged, to within a negligible distance of the optimum."""
        return (self.status <= Status.BOUNDARY) & (self.distance < 1e-3)

    @property
    def is_regular(self) -> Array:
        """Whether the point is stationary, and every coefficient is identified."""
        return self.is_stationary & ~self.nonidentifiable_mask.any(axis=-1)

    def overwrite(self, index: np.ndarray, other: "SolveResult") -> None:
        """Copy `other` to the data sets at `index`, with `detail` only if both have it."""
        target = self
        if self.detail is None or other.detail is None:
            target, other = self._replace(detail=None), other._replace(detail=None)
        for old, new in zip(jax.tree.leaves(target), jax.tree.leaves(other), strict=True):
            old[index] = new


class Job(NamedTuple):
    """All that stays constant during the iterations on one data set."""

    problem: Problem
    solver_options: SolverOptions
    instance_inputs: InstanceInputs

    def get_step_problem(self) -> Problem:
        """Return the problem that the solver minimizes."""
        if (adjustment := self.instance_inputs.adjustment) is None:
            return self.problem
        return adjustment.adjust_for_steps(self.problem).precompute(self.solver_options)

    def get_statistics_problem(self) -> Problem:
        """Return the problem from which the deviance and the covariance are computed."""
        if (adjustment := self.instance_inputs.adjustment) is None:
            return self.problem
        return adjustment.adjust_for_statistics(self.problem).precompute(self.solver_options)


def get_shared_problem(shared: Problem, data: None) -> Problem:
    """The `ProblemFactory` for a problem that is already built."""
    return shared


@dataclass(frozen=True)
class SolveTask:
    """A solve on one data set, as pure functions that the loops call. Equal tasks share programs.

    A solver can customize it with `create_result(job, state, cov, detailed)`, which returns
    the `SolveResult`, or with a subclass of `SolveTask` as its attribute `task`.
    """

    problem_factory: ProblemFactory
    solver: Any  # a `Solver`, whose state has the fields that its kind of summary reads
    cov: str = "model"
    detailed: bool = False

    starts_near_optimum: ClassVar[bool] = False  # so a preliminary fit to a sample gains nothing

    def create_job(self, shared: SharedInputs, data: PyTree, inputs: InstanceInputs) -> Job:
        problem, options = self.problem_factory(shared[0], data), shared[1]
        if problem.fixed_values is not None:  # as bounds, so that all data sets share a program
            options = fix_bounds(options, problem.fixed_values)
        return Job(problem.precompute(options), options, inputs)

    def compute_start(self, job: Job) -> Array:
        """Return the initial values of all parameters."""
        return job.get_step_problem().compute_initial_params(job.instance_inputs.start)

    def init_state(self, job: Job) -> PyTree:
        problem = job.get_step_problem()
        start = problem.compute_initial_params(job.instance_inputs.start)
        options = job.solver_options
        is_start_free = job.instance_inputs.start is None or options.warm_start is not None
        if is_start_free and options.lower is None and self.solver.is_plain_newton:
            start = approach_optimum(problem, start, options)
        state = self.solver.init_state(problem, start, options)
        if (fixed := problem.fixed_values) is None:
            return state
        free_count = xp.isnan(fixed[: len(fixed) - problem.auxiliary_count]).sum()
        status = state.convergence_scale.get_initial_status(free_count + problem.auxiliary_count)
        return state._replace(status=status)

    def run_step(self, job: Job, state: PyTree) -> PyTree:
        return self.solver.run_step(job.get_step_problem(), state, job.solver_options)

    def is_running(self, state: PyTree) -> Array:
        return state.status == Status.RUNNING

    def get_record(self, state: PyTree) -> Array:
        """Return the vector that the history of a single fit keeps for this iteration."""
        count = len(state.params) if len(state.params) <= _MAX_RECORDED_PARAMS else 0
        return xp.append(state.params[:count], state.objective)

    def create_result(self, job: Job, state: PyTree) -> PyTree:
        if hasattr(self.solver, "create_result"):
            return self.solver.create_result(job, state, self.cov, self.detailed)
        if not self.solver.is_second_order:
            result = _summarize_first_order(job, state)
        else:
            result = self.summarize_state(job, state, self.compute_statistics(job, state))
            if self.cov != "model":
                is_least_squares = state.convergence_scale.least_squares
                problem = job.get_statistics_problem()
                result = apply_sandwich(result, problem, self.cov, is_least_squares)
        return result if self.detailed else result._replace(detail=None)

    def compute_statistics(self, job: Job, state: NewtonState) -> FitStatistics:
        """Return the sums over rows that `summarize_state` needs."""
        step, solver = state.trial - state.params, self.solver
        problem = job.get_statistics_problem()
        problem = problem.attach_curvature(state.model.curvature, solver.use_qr)
        return problem.compute_statistics(state.trial, step, solver.observed, solver.use_qr)

    def summarize_state(self, job: Job, state: NewtonState, totals: FitStatistics) -> SolveResult:
        """Return the result of a second-order solver, without a pass over the rows."""
        point, use_qr, options = state.trial, self.solver.use_qr, job.solver_options
        size, scale = len(point) - job.problem.auxiliary_count, state.convergence_scale
        curvature = state.model.curvature
        information = curvature[:size, :size] if totals.information is None else totals.information
        lower, upper = options.lower, options.upper
        fixed_mask = xp.zeros(size, bool) if lower is None else (lower == upper)[:size]
        system = linalg.create_curvature(information, use_qr)
        inverse, deviations = system.compute_covariance(fixed_mask)
        inflation = (deviations * system.column_norms) ** 2

        status = _mark_boundary(state.status, point, options)
        status = status if totals.status is None else xp.maximum(status, totals.status)
        is_suspect = xp.asarray(totals.moving_weight is not None and totals.moving_weight > 0)
        if not use_qr:
            is_suspect |= ~(inflation.sum() < CONDITION_LIMIT)
        norms = linalg.create_curvature(curvature, use_qr).column_norms
        negligible = (1e-20 if scale.least_squares else 1e-12) * scale.magnitude
        is_flat = xp.any((((point * norms) ** 2 < negligible) & (point != 0))[:size] & ~fixed_mask)
        if self.solver.is_damped and not use_qr:  # an exact fit may have diverged to a flat limit
            is_suspect |= is_flat
        rank = size - xp.sum(fixed_mask | inverse.aliased)
        if job.instance_inputs.adjustment is not None:
            rank = job.instance_inputs.adjustment.adjust_rank(rank)
        rank = rank if totals.rank is None else totals.rank
        deviance = 2 * state.objective if totals.deviance is None else totals.deviance
        deviance = deviance if job.problem.traits.is_likelihood else xp.maximum(deviance, 0)
        nobs = scale.observation_count if totals.nobs is None else totals.nobs
        df_resid = nobs - rank
        dispersion = _estimate_dispersion(job.problem, deviance, totals, size, df_resid)
        dispersion = dispersion if totals.dispersion is None else totals.dispersion
        variance = scale.estimate_dispersion(state.objective, point)
        status = xp.where(is_suspect & (status <= Status.BOUNDARY), Status.NEEDS_FALLBACK, status)
        detail = CovarianceDetail(inverse.root, inverse.null, norms[size:] ** 2, totals.sensitivity)
        return SolveResult(
            point=point,
            status=status,
            iterations=state.iteration,
            objective=job.problem.compute_merit(point, state.objective),
            resolution=1e-7 * variance + state.noise,
            deviance=deviance,
            distance=_compute_distance(state, variance),
            nobs=nobs,
            rank=rank,
            dispersion=dispersion,
            stderr=xp.sqrt(dispersion) * deviations,
            df=_get_test_df(job.problem, df_resid) if totals.df is None else totals.df,
            nonidentifiable_mask=inverse.null.any(axis=1),
            collinear=inflation > 1e11,
            flat=is_flat,
            detail=detail,
            auxiliary=totals.auxiliary,
            dropped=xp.zeros(size, bool),
        )


@dataclass(frozen=True)
class ExploreTask(SolveTask):
    """A solve that returns only the `point`, `objective` and `resolution` of a `SolveResult`."""

    def create_result(self, job: Job, state: PyTree) -> tuple[Array, Array, Array]:
        variance = state.convergence_scale.estimate_dispersion(state.objective, state.params)
        merit = job.problem.compute_merit(state.params, state.objective)
        return state.params, merit, 1e-7 * variance + state.noise


def fix_bounds(options: SolverOptions, values: Array) -> SolverOptions:
    """Return `options` with both bounds at `values`, except where those are NaN."""
    is_free = xp.isnan(values)
    return options._replace(
        lower=xp.where(is_free, -xp.inf if options.lower is None else options.lower, values),
        upper=xp.where(is_free, xp.inf if options.upper is None else options.upper, values),
    )


def apply_sandwich(
    result: SolveResult, problem: Problem, cov: str, is_least_squares: bool
) -> SolveResult:
    """Return `result`, which needs its `detail`, with the robust covariance `cov`."""
    assert result.detail
    root, nobs, df_resid = result.detail.root, result.nobs, result.nobs - result.rank
    sums = compute_meat(problem.compute_scores(result.point), root, cov)
    covariance, stderr = compute_sandwich(sums, root, cov, (nobs, df_resid, is_least_squares), xp)
    df = result.df if sums.clusters is None else _get_test_df(problem, sums.clusters - 1)
    df, rule = df if sums.df is None else sums.df, problem.dataset.df_rule
    if rule and sums.clusters is not None:
        df = compute_cluster_df(rule, sums.clusters, result.rank, xp)
    detail = result.detail._replace(sandwich=covariance)
    return result._replace(stderr=stderr, df=df, detail=detail)


def _summarize_first_order(job: Job, state: OptaxState) -> SolveResult:
    """There is no information matrix, so there are no standard errors."""
    problem, point, nobs = job.problem, state.params, state.convergence_scale.observation_count
    size = len(point) - problem.auxiliary_count
    totals = problem.compute_statistics(point, xp.zeros_like(point), False, False)
    deviance, empty = problem.compute_deviance(point), xp.zeros((0, 0))
    variance = state.convergence_scale.estimate_dispersion(state.objective, point)
    return SolveResult(
        point=point,
        status=_mark_boundary(state.status, point, job.solver_options),
        iterations=state.iteration,
        objective=state.objective,
        resolution=xp.asarray(1e-7 * variance),
        deviance=deviance,
        distance=_compute_distance(state, variance),
        nobs=nobs,
        rank=xp.asarray(size),
        dispersion=_estimate_dispersion(problem, deviance, totals, size, nobs - size),
        stderr=xp.full(size, xp.nan),
        df=_get_test_df(problem, nobs - size),
        nonidentifiable_mask=xp.zeros(size, bool),
        collinear=xp.zeros(size, bool),
        flat=xp.zeros((), bool),
        detail=CovarianceDetail(empty, empty, state.diagonal[size:]),
        dropped=xp.zeros(size, bool),
    )


def _compute_distance(state: NewtonState | OptaxState, variance: Scalar) -> Array:
    floor = 1e-20 * state.convergence_scale.magnitude  # an exact fit has no variance
    return xp.sqrt(state.decrement / (variance + floor + 1e-300))


def _mark_boundary(status: Array, point: Array, options: SolverOptions) -> Array:
    if options.lower is None:
        return status
    is_on_bound = (point == options.lower) != (point == options.upper)
    return xp.where((status == Status.CONVERGED) & is_on_bound.any(), Status.BOUNDARY, status)


def _get_test_df(problem: Problem, df: Any) -> Array:
    uses_t = problem.known_dispersion is None or problem.traits.uses_t_tests
    return df if uses_t else xp.full((), xp.inf)


def _estimate_dispersion(
    problem: Problem, deviance: Array, totals: FitStatistics, size: int, df_resid: Array
) -> Array:
    if problem.known_dispersion is not None:
        return xp.asarray(problem.known_dispersion, float)
    squares = deviance if totals.pearson is None else problem.compute_pearson(totals.pearson, size)
    return xp.where(df_resid > 0, squares / df_resid, xp.nan)
