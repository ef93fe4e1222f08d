"""Fitting in float32, with a status as reliable as in float64.

Rounding can spoil a float32 fit undetectably, as when a predictor has lost its last digits. So
float32 steps only approach the optimum, and steps with a float64 gradient confirm it. A data set
that fails to be confirmed is fitted in float64 from its start.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree, Scalar
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import Backend, find_design
from jaxreg.backends.solve_task import InstanceInputs, Job, SharedInputs, SolveResult, SolveTask
from jaxreg.core.problem import FitStatistics, Problem
from jaxreg.linalg.curvature import DenseCurvature
from jaxreg.regression.problem import get_regression
from jaxreg.runtime.float32_replay import Float32Tree, cast_to_float64, run_in_float32
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import NewtonState

_FLOAT32_TOLERANCE = 1e-4  # in standard errors
_CONFIRMATION_TOLERANCE = 3e-5  # so that `max_final_step` is about a thousandth
_CONFIRMATION_STEPS = 4
_MAX_INFORMATION_ERROR = 1e-3  # of a matrix from float32, relative, in any direction
_DIVERGENT_STEP = 0.01  # relative to the parameter


def solve_in_float32(
    backend: Backend, solver: NewtonSolver, options: SolverOptions, inputs: InstanceInputs
) -> SolveResult:
    """Like `backend.run_solver` on all data sets."""
    indices, fields = np.arange(backend.dataset_count), vars(solver)
    loose_options = options._replace(tolerance=np.float64(_FLOAT32_TOLERANCE))
    initial = backend.run_solver(_Float32Solver(**fields), loose_options, indices, inputs)
    tolerance, max_steps = np.float64(_CONFIRMATION_TOLERANCE), np.int64(_CONFIRMATION_STEPS)
    final_options = SolverOptions(tolerance, max_steps, options.lower, options.upper)
    final_options = final_options._replace(transforms=options.transforms)
    final_solver = replace(_ConfirmationSolver(**fields), quadratic=False)
    result = backend.run_solver(final_solver, final_options, indices, InstanceInputs(initial.point))
    result.iterations[:] += initial.iterations
    if (has_failed := result.status > Status.BOUNDARY).any():
        indices, inputs = index_tree((indices, inputs), has_failed)
        result.overwrite(has_failed, backend.run_solver(solver, options, indices, inputs))
    return result


class _Float32Result(NamedTuple):
    point: Array
    status: Array
    iterations: Array


@dataclass(frozen=True)
class Float32Task(SolveTask):
    """A solve with its data, its state and all its arithmetic in float32."""

    def create_job(self, shared: SharedInputs, data: PyTree, inputs: InstanceInputs) -> Any:
        return Float32Tree.from_float64(super().create_job(shared, data, inputs))

    def init_state(self, job: Any) -> NewtonState:
        return run_in_float32(super().init_state, job)

    def run_step(self, job: Any, state: NewtonState) -> NewtonState:
        return run_in_float32(super().run_step, job, Float32Tree.from_result(state))

    def create_result(self, job: Job, state: NewtonState) -> PyTree:
        return self.summarize_state(job, state, None)

    def compute_statistics(self, job: Job, state: NewtonState) -> PyTree:
        return None

    def summarize_state(self, job: Job, state: NewtonState, totals: Any) -> PyTree:
        return _Float32Result(state.trial.astype(float), state.status, state.iteration)


@dataclass(frozen=True)
class ConfirmationTask(SolveTask):
    """Steps with a float64 gradient, from the end point of a `Float32Task`."""

    starts_near_optimum: ClassVar[bool] = True

    def compute_start(self, job: Job) -> Array:
        """A parameter that was on a bound in float32 is put exactly on that bound."""
        params = job.instance_inputs.start
        assert params is not None
        for bound in (job.solver_options.lower, job.solver_options.upper):
            if bound is not None:
                params = xp.where(params.astype("f4") == bound.astype("f4"), bound, params)
        return params

    def init_state(self, job: Job) -> NewtonState:
        return self.solver.init_state(job.problem, self.compute_start(job), job.solver_options)

    def run_step(self, job: Job, state: NewtonState) -> NewtonState:
        if not self._allows_float32_curvature(job.problem, len(state.trial)):
            return super().run_step(job, state)
        model = self.solver.compute_derivatives(job.problem, state.trial, state.convex)
        model = model._replace(curvature=_compute_checked_information(job.problem, state.trial))
        return self.solver.update_state(state, model, job.solver_options)

    def summarize_state(self, job: Job, state: NewtonState, totals: FitStatistics) -> SolveResult:
        minimum = state.objective - xp.where(state.decrement < xp.inf, state.decrement / 2, 0)
        state = state._replace(model=state.model._replace(objective=minimum))
        result = super().summarize_state(job, state, totals)
        if find_design(job.problem):
            return result
        # The steps of a divergent parameter are small only relative to its standard error.
        is_diverging = xp.abs(state.trial - state.params) > _DIVERGENT_STEP * xp.abs(state.params)
        status = xp.where(is_diverging.any(), Status.NEEDS_FALLBACK, result.status)
        return result._replace(status=status)

    def _allows_float32_curvature(self, problem: Problem, size: int) -> bool:
        """Return True if the curvature is expensive, is the information, and needs few digits.

        Float32 is precise enough for model-based standard errors, but not for leverages or a
        sandwich covariance.
        """
        is_plain = problem.traits.is_standard_glm and not problem.auxiliary_count
        if self.cov != "model" or self.detailed or size <= linalg.FEW_COLUMNS or not is_plain:
            return False
        regression = get_regression(problem)
        is_canonical = regression.family.is_canonical(regression.link)
        return not self.solver.observed or (regression.predictor.is_linear and is_canonical)


def _compute_checked_information(problem: Problem, params: Array) -> Array:
    """Return the information from float32, or NaN if a test product differs from float64."""

    def compute_with_root(problem: Problem, params: Array) -> tuple[Array, Array]:
        matrix = problem.compute_derivatives(params, False, False, True).curvature
        return matrix, DenseCurvature(matrix).invert(linalg.get_diagonal(matrix) == 0).root

    arguments = map(Float32Tree.from_float64, (problem, params))
    matrix, root = cast_to_float64(run_in_float32(compute_with_root, *arguments))
    probe = linalg.matvec(root, 1 + np.cos(np.arange(len(params))) / 2)
    scores = problem.compute_scores(params)
    weighted = scores.counts * scores.weights * scores.jacobian.matvec(probe)
    error = scores.jacobian.rmatvec(weighted) - linalg.matvec(matrix, probe)
    is_accurate = xp.abs(linalg.matvec(root.T, error)).max() < _MAX_INFORMATION_ERROR
    return xp.where(is_accurate, matrix, xp.nan)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Float32ConvergenceScale(ConvergenceScale):
    epsilon: ClassVar[float] = 2.0**-23


@dataclass(frozen=True)
class _Float32Solver(NewtonSolver):
    task: ClassVar[type[SolveTask]] = Float32Task

    def create_state(self, scale: Any, start: Array, options: SolverOptions) -> NewtonState:
        return super().create_state(_Float32ConvergenceScale(**vars(scale)), start, options)

    def compute_derivatives(self, problem: Any, params: Array, convex: Scalar) -> QuadraticModel:
        arguments = map(Float32Tree.from_float64, (problem, params, convex))
        return cast_to_float64(run_in_float32(super().compute_derivatives, *arguments))


@dataclass(frozen=True)
class _ConfirmationSolver(NewtonSolver):
    task: ClassVar[type[SolveTask]] = ConfirmationTask
