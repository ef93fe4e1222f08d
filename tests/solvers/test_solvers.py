"""The solvers on objectives whose minima are known in closed form."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.runtime.programs import run_program, to_host
from jaxreg.solvers.first_order import FirstOrderSolver
from jaxreg.solvers.indefinite import IndefiniteNewtonSolver
from jaxreg.solvers.interfaces import ConvergenceScale, QuadraticModel, SolverOptions, Status
from jaxreg.solvers.newton import NewtonSolver
from jaxreg.solvers.step_rules import LevenbergMarquardt

GAUSS_NEWTON = NewtonSolver(observed=False, step_rule=LevenbergMarquardt())
SECOND_ORDER_SOLVERS = {
    "newton": NewtonSolver(),
    "newton_qr": NewtonSolver(use_qr=True),
    "damped": GAUSS_NEWTON,
    "damped_qr": replace(GAUSS_NEWTON, use_qr=True),
    "indefinite": IndefiniteNewtonSolver(),
    "indefinite_qr": IndefiniteNewtonSolver(use_qr=True),
}
SOLVERS = SECOND_ORDER_SOLVERS | {"lbfgs": FirstOrderSolver()}
RNG = np.random.default_rng(0)
DESIGN, Y = RNG.normal(size=(12, 2)), RNG.normal(size=12)
MINIMUM = np.linalg.lstsq(DESIGN, Y)[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LeastSquares:
    design: np.ndarray
    y: np.ndarray

    def compute_convergence_scale(self):
        return ConvergenceScale(xp.sum(xp.ones_like(self.y)), self.y @ self.y)

    def compute_objective(self, params):
        return xp.sum((self.design @ params - self.y) ** 2) / 2

    def compute_gradient(self, params):
        return (self.design @ params - self.y) @ self.design

    def compute_curvature_diagonal(self, params):
        return xp.sum(self.design**2, axis=0)

    def compute_derivatives(self, params, observed, factored, convex):
        design = self.design
        curvature = linalg.compute_qr_factor(design) if factored else design.T @ design
        objective, gradient = self.compute_objective(params), self.compute_gradient(params)
        return QuadraticModel(objective, gradient, curvature)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hyperbola:
    """Σ √(1 + θ²). From |θ| > 1 a full Newton step moves away from the minimum at zero."""

    def compute_convergence_scale(self):
        return ConvergenceScale(xp.full((), 10.0), xp.ones(()))

    def compute_derivatives(self, params, observed, factored, convex):
        roots = xp.sqrt(1 + params**2)
        return QuadraticModel(roots.sum(), params / roots, xp.diag(roots**-3))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DoubleWell(Hyperbola):
    """Σ (θ² − 1)² / 4, which has a local maximum at zero."""

    def compute_derivatives(self, params, observed, factored, convex):
        objective = xp.sum((params**2 - 1) ** 2) / 4
        return QuadraticModel(objective, params**3 - params, xp.diag(3 * params**2 - 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WrongGradient(Hyperbola):
    def compute_derivatives(self, params, observed, factored, convex):
        model = super().compute_derivatives(params, observed, factored, convex)
        return model._replace(gradient=-model.gradient)


@dataclass(frozen=True)
class RunSolver:
    solver: object

    def __call__(self, problem, start, options):
        return xp.while_loop(
            lambda state: state.status == Status.RUNNING,
            lambda state: self.solver.run_step(problem, state, options),
            self.solver.init_state(problem, start, options),
        )


def run_solver(solver, problem, start=(3.0, -2.0), max_iterations=100, bounds=(None, None)):
    lower, upper = (None if bound is None else np.array(bound, float) for bound in bounds)
    options = SolverOptions(np.float64(1e-8), np.int64(max_iterations), lower, upper)
    return to_host(run_program(RunSolver(solver), problem, np.array(start), options))


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_obeys_the_protocol(name):
    solver = SOLVERS[name]
    assert hash(solver) == hash(replace(solver))
    assert solver.is_second_order == (name in SECOND_ORDER_SOLVERS)
    assert solver.is_plain_newton == (name == "newton")
    assert solver.is_factored == (name in ("newton_qr", "damped_qr"))
    if solver.is_second_order:
        assert solver.is_damped == name.startswith(("damped", "indefinite"))
    state = run_solver(solver, LeastSquares(DESIGN, Y))
    assert state.status == Status.CONVERGED
    assert 0 < state.iteration < 20
    assert_allclose(state.params, MINIMUM, atol=1e-6)
    assert_allclose(state.objective, np.sum((DESIGN @ MINIMUM - Y) ** 2) / 2)


@pytest.mark.parametrize("use_qr", [False, True])
def test_one_newton_step_minimizes_a_quadratic(use_qr):
    state = run_solver(NewtonSolver(use_qr=use_qr), LeastSquares(DESIGN, Y))
    assert state.iteration == 2  # one evaluation at the start, and one that verifies the step
    assert_allclose(state.params, MINIMUM, rtol=0, atol=1e-13 * np.linalg.norm(MINIMUM))


def test_a_short_step_on_a_declared_quadratic_needs_no_verification():
    state = run_solver(NewtonSolver(quadratic=True), LeastSquares(DESIGN, Y), start=(0.0, 0.0))
    assert (state.status, state.iteration) == (Status.CONVERGED, 1)
    assert_allclose(state.trial, MINIMUM)
    assert_allclose(state.objective, np.sum((DESIGN @ MINIMUM - Y) ** 2) / 2)


@pytest.mark.parametrize("name", SECOND_ORDER_SOLVERS)
@pytest.mark.parametrize("upper", [np.inf, 1], ids=["bounded", "fixed"])
def test_an_active_bound_gives_the_conditional_minimum(name, upper):
    bounds = ([1, -np.inf], [upper, np.inf])
    state = run_solver(SOLVERS[name], LeastSquares(DESIGN, Y), bounds=bounds)
    assert state.status == Status.CONVERGED
    expected = np.linalg.lstsq(DESIGN[:, 1:], Y - DESIGN[:, 0])[0]
    assert_allclose(state.trial, [1, *expected], atol=1e-7)


@pytest.mark.parametrize("name", ["newton", "damped"])
def test_step_rule_prevents_overshooting(name):
    rejected = run_solver(SOLVERS[name], Hyperbola(), max_iterations=2)
    assert rejected.status == Status.ITERATION_LIMIT
    assert_array_equal(rejected.params, [3, -2])
    assert rejected.backtracking_factor == 2
    state = run_solver(SOLVERS[name], Hyperbola())
    assert state.status == Status.CONVERGED
    assert_allclose(state.trial, 0, atol=1e-7)


def test_indefinite_solver_leaves_a_stationary_point_that_is_no_minimum():
    state = run_solver(IndefiniteNewtonSolver(), DoubleWell(), start=(0.0, 0.5))
    assert state.status == Status.CONVERGED
    assert_allclose(np.abs(state.trial), 1)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (LeastSquares(DESIGN[:1], Y[:1]), Status.TOO_FEW_ROWS),
        (LeastSquares(DESIGN, Y * np.nan), Status.INVALID),
        (LeastSquares(DESIGN * np.nan, Y), Status.NON_FINITE),
        (LeastSquares(DESIGN[:, [0, 0]], Y), Status.NEEDS_FALLBACK),
        (WrongGradient(), Status.STALLED),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_failures_have_distinct_statuses(problem, expected):
    assert run_solver(NewtonSolver(), problem).status == expected


def test_qr_converges_where_columns_are_aliased():
    state = run_solver(NewtonSolver(use_qr=True), LeastSquares(DESIGN[:, [0, 0]], Y))
    assert state.status == Status.CONVERGED
    assert_allclose(state.trial.sum(), np.linalg.lstsq(DESIGN[:, :1], Y)[0])
