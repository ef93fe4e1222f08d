"""The backend for one data set with too many rows for one program.

Cross-products are the most expensive part of a pass over the rows. So the start is first refined by
BFGS steps, from a curvature that is estimated on part of the rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays.mode import MODE, override_mode
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.bfgs import BfgsState, run_bfgs
from jaxreg.backends.blas import BlasEvaluator, is_wide_glm
from jaxreg.backends.chunks import index_tree
from jaxreg.backends.interface import SupportsRobustScale, bind_static, find_design
from jaxreg.backends.row_blocks import BlockBuilder, RowBlockEvaluator
from jaxreg.backends.single import SingleBackend
from jaxreg.backends.single_loop import iterate_single
from jaxreg.backends.solve_task import InstanceInputs, Job, SolveResult, SolveTask
from jaxreg.backends.width_buckets import join_design_blocks
from jaxreg.caching.memory import Cache
from jaxreg.core.problem import FitStatistics, Problem
from jaxreg.linalg import FEW_COLUMNS
from jaxreg.regression.base import PredictorProblem
from jaxreg.regression.initial_params import compute_constant_start
from jaxreg.regression.problem import STEP_TOLERANCE, get_regression, is_linear_least_squares
from jaxreg.runtime import hardware
from jaxreg.runtime.iteration_progress import report_iterations
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.solvers.damping import INITIAL_DAMPING
from jaxreg.solvers.interfaces import QuadraticModel, SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import NewtonState

_MAX_PADDED_HOST_ROWS = 1 << 17  # for a model that runs in NumPy, more would be a costly copy
_SAMPLE_TOLERANCE = 1e-3  # in standard errors of the fit to the sample
_REFINED_DAMPING = 1e-7  # after that fit; the usual damping would cost another pass
_STATISTICS_SHAPES: Cache[PyTree] = Cache(64)  # only their tree structure is used
# Rows for each column that estimate the curvature of a wide design: for one step, and for BFGS.
_FIRST_ROWS_PER_COLUMN, _SECOND_ROWS_PER_COLUMN = 24, 200
_FLOAT32_DISTANCE = 3e-3  # from the optimum in standard errors; gradients then need float64
_FINAL_STEP_SHARE = 5 / 6  # of the longest final step, as BFGS only estimates its distance
_COLUMNS_PER_STRIDE = 256  # a wider cross-product of all rows costs more passes than it saves


class _Start(NamedTuple):
    compute: Callable[[], Array]  # returns the initial parameters
    damping: float = INITIAL_DAMPING


def create_backend(
    build: BlockBuilder, row_count: int, param_count: int, rowwise: bool, splittable: bool = True
) -> SingleBackend:
    """Return the backend for one data set, whose problem `build(rows)` builds.

    Rows are padded only if the model evaluates each on its own (`rowwise`), and split into blocks
    only if the objective is also a sum over them (`splittable`).
    """
    if rowwise and splittable and exceeds_one_block(row_count, param_count):
        return BlockwiseBackend(build, row_count, param_count)
    size = hardware.round_up_rows(row_count) if rowwise else row_count
    problem = build(slice(None))
    if MODE.prefers_host and row_count > _MAX_PADDED_HOST_ROWS:
        return SingleBackend(problem, row_count, param_count)
    problem = join_design_blocks(problem, size) if find_design(problem) else problem.pad_rows(size)
    return SingleBackend(problem, row_count, param_count)


def exceeds_one_block(row_count: int, param_count: int) -> bool:
    return row_count > hardware.choose_block_rows(param_count)


class BlockwiseBackend(RowBlockEvaluator):
    """Newton's method with one pass over the blocks for each step, from the fit to a sample."""

    def _run_task(
        self, task: SolveTask, options: SolverOptions, inputs: InstanceInputs
    ) -> tuple[SolveResult, np.ndarray]:
        if not task.solver.is_second_order:  # optax's line search needs all rows at once
            problem = jax.device_put(self._build(slice(None)).map_rows(hardware.align_array))
            return iterate_single(task, (problem, options), inputs, self._work)
        is_plain = task.solver.is_plain_newton and inputs.adjustment is None
        is_quadratic = is_plain and is_linear_least_squares(self._problem)
        task = replace(task, solver=replace(task.solver, linear=(), quadratic=is_quadratic))
        job = Job(self._problem, options, inputs)
        if not (is_plain and is_wide_glm(self._problem, self._param_count)):
            return self._run_newton(task, job, None)
        with override_mode(prefers_host=True):  # XLA's idle threads would spin beside BLAS's
            blas = BlasEvaluator(self._build, self.row_count, self._param_count)
            return self._run_newton(task, job, blas)

    def _run_newton(
        self, task: SolveTask, job: Job, blas: BlasEvaluator | None
    ) -> tuple[SolveResult, np.ndarray]:
        for start in self._list_starts(task, job, blas):
            state, records, column_bounds = self._run_loop(task.solver, job, start, blas)
            if state.status != Status.NON_FINITE:
                break
        totals = self._sum_statistics(task, job, state, column_bounds, blas)
        result = run_program(bind_static(type(task).summarize_state, task), job, state, totals)
        return jax.tree.map(lambda leaf: np.array(leaf)[None], result), np.array(records)

    def _list_starts(self, task: SolveTask, job: Job, blas: BlasEvaluator | None) -> list[_Start]:
        """Return a refined start, then simpler ones in case it is infeasible for some rows."""
        options, inputs = job.solver_options, job.instance_inputs
        starts = [_Start(partial(run_program, bind_static(_compute_clipped_start, task), job))]
        if task.starts_near_optimum:
            return starts
        if inputs.start is None and find_design(job.problem):
            constant = _Start(partial(run_program, _compute_constant_start, job))
            starts.insert(0 if blas else 1, constant)
        if blas:
            if options.max_iterations > 1 and options.lower is None and not task.solver.quadratic:
                starts.insert(
                    0, _Start(partial(_refine_with_blas, blas, options, starts[0].compute))
                )
        elif options.max_iterations > 1 and not self._is_resumed(task.solver, inputs):
            loose = options._replace(tolerance=np.float64(_SAMPLE_TOLERANCE))
            sample_task = replace(task, solver=replace(task.solver, quadratic=False))
            result = index_tree(super()._run_task(sample_task, loose, inputs)[0], 0)
            if result.status <= Status.BOUNDARY:
                refine = partial(_refine_initial_params, self, task.solver, job, result)
                starts.insert(0, _Start(refine, _REFINED_DAMPING))
        return starts

    def _is_resumed(self, solver: NewtonSolver, inputs: InstanceInputs) -> bool:
        """Return True if the start is from an earlier solve, so a sample could not improve it."""
        if (start := inputs.start) is None or inputs.adjustment is not None:
            return start is not None
        ends = (point[: len(start)] for _, point, _ in self._runs[-1:])
        return solver.use_qr or any(np.array_equal(start, end) for end in ends)

    def _run_loop(
        self, solver: NewtonSolver, job: Job, start: _Start, blas: BlasEvaluator | None
    ) -> tuple[NewtonState, list[np.ndarray], Array | None]:
        """Return the last state, the record of each step, and the bounds of the columns."""
        params, convex, state, column_bounds = np.asarray(start.compute()), np.False_, None, None
        options, records, decrements = job.solver_options, [], []
        if isinstance(job.problem, SupportsRobustScale):
            params = job.problem.estimate_scale(params, self.row_count, self.iterate_chunks)
            params = np.clip(params, options.lower, options.upper)
        create_state = bind_static(_create_state, solver)
        update_state = bind_static(type(solver).update_state, solver)
        while state is None or state.status == Status.RUNNING:
            if blas:
                scale, model, column_bounds = blas.sum_derivatives(params, convex)
            else:
                scale, model, column_bounds = self.sum_derivatives(solver, job, params, convex)
            if state is None:
                state = to_host(run_program(create_state, job, scale, params))
                state = state._replace(damping=np.float64(start.damping))
            if state.status == Status.RUNNING:
                state = to_host(run_program(update_state, state, model, options))
            decrements.append(state.decrement)
            if _is_separating(job, state, decrements):  # a long step saves some thirty passes
                state = state._replace(trial=state.params + 30 * (state.trial - state.params))
            params, convex = state.trial, state.convex
            records.append(np.append(state.params, state.objective))
            report_iterations()
        return state, records, column_bounds

    def _sum_statistics(
        self, task: SolveTask, job: Job, state: NewtonState, bounds: Any, blas: BlasEvaluator | None
    ) -> FitStatistics:
        """Return the task's statistics, if possible without another pass over the blocks."""
        stage = bind_static(_compute_block_statistics, task)
        arguments = (job.solver_options, job.instance_inputs, state)
        trace = partial(jax.eval_shape, stage, job.problem, arguments)
        shapes = _STATISTICS_SHAPES.get((task, jax.tree.structure(job)), trace)[0]
        if not (leaves := jax.tree.leaves(shapes)):  # as for least squares
            return shapes
        if len(leaves) == 1 and shapes.moving_weight is not None:
            step, regression = state.trial - state.params, blas and get_regression(job.problem)
            if regression and not regression.family.is_canonical(regression.link):
                blas = bounds = None
            with np.errstate(all="ignore"):
                max_change = np.inf if bounds is None else bounds @ np.abs(step)
            if blas and not max_change < STEP_TOLERANCE:
                max_change = blas.compute_max_change(step)
            if max_change < STEP_TOLERANCE:  # the last step moves no row's predictor
                return shapes._replace(moving_weight=np.zeros(()))
        strip_size = self._choose_product_strip_rows(task.solver)
        return self.map_reduce_rows(stage, arguments, task.solver.is_factored, 1, strip_size)[0]


@np.errstate(all="ignore")
def _is_separating(job: Job, state: NewtonState, decrements: list[float]) -> bool:
    """Return True if each step divides the decrement by e, as it does when it moves the
    predictors of separated rows by one unit towards their limit."""
    if not (len(decrements) > 2 and state.status == Status.RUNNING and find_design(job.problem)):
        return False
    is_steady = np.allclose(np.diff(np.log(decrements[-3:])), -1, atol=0.03)
    is_close = bool(state.decrement < 0.05 * state.objective)
    return is_steady and is_close and job.solver_options.lower is None


def _compute_clipped_start(task: SolveTask, job: Job) -> Array:
    return job.solver_options.clip(task.compute_start(job))


def _compute_constant_start(job: Job) -> Array:
    problem = job.get_step_problem()
    coefficients = compute_constant_start(get_regression(problem))
    return job.solver_options.clip(problem.compute_initial_params(coefficients))


def _create_state(solver: NewtonSolver, job: Job, scale: Any, params: Array) -> NewtonState:
    return solver.create_state(job.problem.cap_magnitude(scale), params, job.solver_options)


def _compute_block_statistics(task: SolveTask, block: Problem, arguments: tuple) -> tuple:
    options, inputs, state = arguments
    return task.compute_statistics(Job(block, options, inputs), state), None


@np.errstate(all="ignore")
def _refine_initial_params(
    evaluator: RowBlockEvaluator, solver: NewtonSolver, job: Job, result: SolveResult
) -> Array:
    """Return a start for Newton's method on all rows, from the `result` for a sample."""
    params, options = result.point, job.solver_options
    is_plain = solver.is_plain_newton and not solver.quadratic and options.lower is None
    is_linear = isinstance(job.problem, PredictorProblem) and job.problem.predictor.is_linear
    if not (is_plain and is_linear and len(params) > FEW_COLUMNS):
        return params
    assert result.detail
    root = result.detail.root
    inverse = root @ root.T * result.nobs  # of the Hessian per observation
    for stride in (20, 5):  # Newton steps on a fraction of the blocks
        if evaluator.row_count < 4 * stride * job.problem.dataset.row_count:
            continue
        scale, model, _ = evaluator.sum_derivatives(solver, job, params, np.False_, stride)
        if _has_invertible_curvature(model):
            inverse = np.linalg.inv(model.curvature) * scale.observation_count
            params = params - inverse @ model.gradient / scale.observation_count
    start, distance = BfgsState(params, inverse), _FINAL_STEP_SHARE * options.max_final_step
    refined = run_bfgs(evaluator.sum_gradient, start, result.dispersion, distance)
    return result.point if refined is None else refined.params


@np.errstate(all="ignore")
def _refine_with_blas(
    evaluator: BlasEvaluator, options: SolverOptions, compute_start: Callable[[], Array]
) -> Array:
    """Like `_refine_initial_params`, for so many columns that the sample is too small to fit."""
    params = np.asarray(compute_start())
    rows_per_column = evaluator.row_count // len(params)
    first_stride = max(rows_per_column // _FIRST_ROWS_PER_COLUMN, 1)
    second_stride = max(
        rows_per_column // _SECOND_ROWS_PER_COLUMN, 1 + len(params) // _COLUMNS_PER_STRIDE
    )
    attempts = (first_stride, np.float32), (first_stride, np.float64), (1, np.float64)
    for stride, dtype in dict.fromkeys(attempts):
        scale, model, _ = evaluator.sum_derivatives(params, np.True_, stride, dtype)
        if _has_invertible_curvature(model, dtype):
            break
    else:
        return params
    if second_stride < first_stride:  # the weights change most in the first step
        trial = params - np.linalg.solve(model.curvature, model.gradient)
        stride = min(stride, second_stride)
        trial_model = evaluator.sum_derivatives(trial, np.True_, stride, dtype)[1]
        is_better = trial_model.objective < model.objective
        if is_better and _has_invertible_curvature(trial_model, dtype):
            params, model = trial, trial_model
    inverse = np.linalg.inv(model.curvature) * (nobs := scale.observation_count)
    dispersion = 2 * model.objective / nobs if scale.has_dispersion else 1
    # With a margin, because a second exact cross-product would cost several passes.
    phases: list[tuple] = [(np.float64, _FINAL_STEP_SHARE / 3 * options.max_final_step)]
    if dtype == np.float32:
        phases.insert(0, (dtype, _FLOAT32_DISTANCE))
    state = BfgsState(params, inverse)
    first: tuple | None = (model.gradient, nobs)
    for dtype, distance in phases:
        sum_gradient = partial(evaluator.sum_gradient, dtype=dtype)
        state, first = run_bfgs(sum_gradient, state, dispersion, distance, first) or state, None
    return state.params


def _has_invertible_curvature(model: QuadraticModel, dtype: Any = np.float64) -> bool:
    """The curvature of part of the rows is singular if they lack a rare level."""
    is_finite = np.isfinite(model.objective + model.curvature.sum())
    return is_finite and has_full_rank(model.curvature, 1e-10 if dtype == np.float64 else 1e-4)


def has_full_rank(gram: np.ndarray, min_pivot: float) -> bool:
    """Return True if each Cholesky pivot of `gram`, over its diagonal, exceeds `min_pivot`."""
    try:
        return bool(np.all(np.linalg.cholesky(gram).diagonal() ** 2 > min_pivot * gram.diagonal()))
    except np.linalg.LinAlgError:
        return False
