"""The restart policy that finds the global minimum of a profiled criterion.

Each solve ends with a cheap scan, in which the problem proposes restarts in other basins. Most
data sets have none, and cost no further solve. The functions here take one data set's JAX arrays,
or NumPy arrays with a leading axis of data sets.
"""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends import solve_task
from jaxreg.backends.solve_task import InstanceInputs, Job, SolveResult, SolveTask
from jaxreg.profiled.problem import ProfiledProblem
from jaxreg.solvers.interfaces import SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver

_MAX_ROUNDS = 4  # of restarts; a round has new restarts only after a better optimum
_MAX_PRECISE_ITERATIONS = 300
_STALL_TOLERANCE = 1e-3  # in standard errors
type Attempt = tuple[ScanningSolver, SolverOptions]


class ScanResult(NamedTuple):
    result: SolveResult
    restarts: Array  # (restarts, auxiliary parameters), with NaN in the rows not worth a solve
    needs_precision: Array

    @property
    def point(self) -> Array:
        return self.result.point


@dataclass(frozen=True)
class ScanningTask(SolveTask):
    """Ends with a scan. Its start includes the auxiliary parameters, as NaN for the default."""

    def create_job(self, shared: tuple, data: PyTree, inputs: InstanceInputs) -> Job:
        problem = cast(ProfiledProblem, self.problem_factory(shared[0], data))
        if self.solver.is_precise or (self.solver.use_qr and problem.is_precise_under_qr):
            problem = problem.with_precision()
        task = SolveTask(solve_task.get_shared_problem, self.solver)
        return task.create_job((problem, shared[1]), None, inputs)

    def create_result(self, job: Job, state: Any) -> Any:
        if self.solver.use_qr:  # the last attempt, which rounding error can stop on a plateau
            is_close = (state.status == Status.STALLED) & (state.decrement < _STALL_TOLERANCE**2)
            state = state._replace(status=xp.where(is_close, Status.CONVERGED, state.status))
        result = super().create_result(job, state)
        if self.cov == "model":  # a problem marks an undetermined variance by its df
            result = result._replace(stderr=xp.where(xp.isnan(result.df), xp.nan, result.stderr))
        problem, status = cast(ProfiledProblem, job.get_step_problem()), result.status
        needs_precision = problem.needs_precision(result.point, _has_stalled(state.status))
        is_scanned = (status <= Status.BOUNDARY) | _has_stalled(status)
        is_scanned |= (status == Status.NEEDS_FALLBACK) & self.solver.use_qr
        restarts = problem.propose_restarts(result.point)
        restarts = xp.where(is_scanned & ~needs_precision, restarts, xp.nan)
        return ScanResult(result, restarts, needs_precision)


@dataclass(frozen=True)
class ScanningSolver(NewtonSolver):
    is_precise: bool = False  # use the problem's slower form, which has less rounding error

    task: ClassVar[type[SolveTask]] = ScanningTask

    def to_precise(self, options: SolverOptions) -> Attempt:
        """Return the solver and the options of the attempt that follows `needs_precision`."""
        options = options._replace(max_iterations=np.int64(_MAX_PRECISE_ITERATIONS))
        return replace(self, use_qr=True, is_precise=True), options


class RestartQueue(NamedTuple):
    """The restarts of the current round, which are solved in order."""

    restarts: Array
    pending_mask: Array
    round_count: Array

    @classmethod
    def create(cls, shape: tuple[int, ...], xp: ModuleType) -> "RestartQueue":
        """Return an empty queue for `ScanResult.restarts` of this shape."""
        pending_mask, round_count = xp.zeros(shape[:-1], bool), xp.zeros(shape[:-2], int)
        return cls(xp.full(shape, xp.nan, float), pending_mask, round_count)

    def refill_restarts(self, proposals: Array, xp: ModuleType) -> "RestartQueue":
        """After a round, queue the best result's `proposals` that were not in that round."""
        is_empty = ~self.pending_mask.any(axis=-1) & (self.round_count < _MAX_ROUNDS)
        new_mask = ~xp.isnan(proposals).any(axis=-1) & (proposals != self.restarts).any(axis=-1)
        restarts = xp.where(is_empty[..., None, None], proposals, self.restarts)
        pending_mask = self.pending_mask | is_empty[..., None] & new_mask
        return RestartQueue(restarts, pending_mask, self.round_count + is_empty)

    def pop_start(self, params: Array, xp: ModuleType) -> "tuple[Array, RestartQueue]":
        """Return the coefficients of `params` with the next restart, and the remaining queue."""
        index = self.pending_mask.argmax(axis=-1)[..., None]
        restart = xp.take_along_axis(self.restarts, index[..., None], axis=-2)[..., 0, :]
        start = xp.concatenate([params[..., : -restart.shape[-1]], restart], axis=-1)
        pending_mask = self.pending_mask & (xp.arange(self.pending_mask.shape[-1]) != index)
        return start, self._replace(pending_mask=pending_mask)


def is_better(candidate: SolveResult, best: SolveResult) -> Array:
    """A tie keeps the earlier optimum, unless the solver did not converge to that one."""
    gain = best.objective - candidate.objective
    is_more_complete = (best.status > Status.BOUNDARY) & (candidate.status <= Status.BOUNDARY)
    return (gain > 10 * best.resolution) | is_more_complete & (gain > -10 * best.resolution)


def flag_unidentified(result: SolveResult, xp: ModuleType) -> Array:
    """Return the status, as UNIDENTIFIED where a variance component is NaN."""
    is_unidentified = (result.status <= Status.BOUNDARY) & xp.isnan(result.auxiliary).any(axis=-1)
    return xp.where(is_unidentified, Status.UNIDENTIFIED, result.status)


def _has_stalled(status: Array) -> Array:
    return (status == Status.STALLED) | (status == Status.ITERATION_LIMIT)
