"""The solves that strategies attempt, and the rules for choosing between their results."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.backends.interface import Backend
from jaxreg.backends.solve_task import InstanceInputs, SolveResult
from jaxreg.solvers.interfaces import Solver, SolverOptions
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt
from jaxreg.strategies.interface import FitOptions

MAX_RESCALING_ROUNDS = 500


class Attempt(NamedTuple):
    """One solve of a model."""

    options: FitOptions
    solver: Solver
    max_iterations: int = 60
    tolerance: float | None = None  # in standard errors; None for the backend's
    log_steps: bool | None = None  # step in log|parameter|; None compiles no such steps

    def create_solver_options(self, default_tolerance: float) -> SolverOptions:
        tolerance = default_tolerance if self.tolerance is None else self.tolerance
        options = self.options.create_solver_options(tolerance, self.max_iterations)
        if self.solver == self.options.primary_solver and self.log_steps is None:
            return self.options.add_transforms(options)
        log_steps: Any = None if self.log_steps is None else np.bool_(self.log_steps)
        return options._replace(log_scale_mask=log_steps)

    def run_on(
        self, backend: Backend, indices: Array, starts: Array | None, adjustment: Any = None
    ) -> SolveResult:
        """Solve the data sets at `indices`. Auxiliary parameters in `starts` are ignored."""
        starts = None if starts is None else starts[:, : self.options.size]
        options = self.create_solver_options(backend.tolerance)
        return backend.run_solver(self.solver, options, indices, InstanceInputs(starts, adjustment))


def create_primary_attempt(options: FitOptions, max_iterations: int = 60) -> Attempt:
    """Return the fast attempt, by normal equations, that comes first from any start."""
    return Attempt(options, options.primary_solver, max_iterations)


def list_fallback_attempts(options: FitOptions) -> list[Attempt]:
    """Return the attempts by QR for a failed primary attempt. Each resumes the one before."""
    if options.function is None:
        solver = NewtonSolver() if options.primary_solver.is_damped else options.primary_solver
        max_iterations = 6000 if options.second_start else 300  # Firth's steps converge linearly
        return [Attempt(options, replace(solver, use_qr=True), max_iterations)]
    solver = _create_projecting_solver(options, use_qr=True)
    # Along a ridge of a density, the Hessian is only as singular as the gradient is small.
    tolerance = 1e-12 if options.is_density else None
    # Logarithmic steps follow a valley to a distant optimum or to infinity much faster, but only
    # ordinary steps can change a sign.
    passes = ((40, False), (300, True), (1000, False))
    return [Attempt(options, solver, count, tolerance, log_steps) for count, log_steps in passes]


def create_exploration(options: FitOptions, max_iterations: int) -> Attempt:
    """Return the rough solve by which a search compares its starts."""
    return Attempt(options, _create_projecting_solver(options), max_iterations, 1e-5, True)


def improves_on(candidate: SolveResult, objective: Array) -> Array:
    """Return True where `candidate` is lower than `objective` by more than a tie."""
    return candidate.objective + candidate.resolution < objective


def has_scale_changed(old_point: Array, new_point: Array, tolerance: float) -> Array:
    """Return True where a robust scale, the last parameter, needs another solve."""
    return abs(new_point[..., -1] - old_point[..., -1]) > 3 * tolerance * old_point[..., -1]


def _create_projecting_solver(options: FitOptions, use_qr: bool = False) -> NewtonSolver:
    """Return damped Gauss–Newton steps that solve for the `projected` parameters."""
    solver = replace(options.primary_solver, observed=False, step_rule=LevenbergMarquardt())
    return replace(solver, use_qr=use_qr, linear=options.projected)
