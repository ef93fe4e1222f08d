"""Cheap steps that bring a batch's GLM so close to its optimum that one iteration remains.

A design's cross-products cost several gradients, and less in float32. So Newton steps run in
float32, and chord steps then reuse their last curvature. The result is only a start: the solver
still decides the estimate, its errors and its status, in float64.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.linalg.curvature import DenseCurvature
from jaxreg.linalg.dense import apply_inverse
from jaxreg.linalg.jacobians import Jacobian
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.runtime.float32_replay import Float32Tree, cast_to_float64, run_in_float32
from jaxreg.runtime.hardware import is_on_accelerator
from jaxreg.runtime.lanes import is_any_lane_set
from jaxreg.solvers.interfaces import SolverOptions

_MAX_STEPS = 8  # of each kind
_MAX_INFLATION = 1e6  # float32 leaves no digit in the inverse of a more collinear design

type _Evaluator = Callable[[Array, Array], tuple[Array, Array]]  # (params, root) -> gradient, root


class _Iterate(NamedTuple):
    params: Array  # the last point at which the decrement fell
    step: Array  # from there; zero if it failed
    root: Array  # of the inverse curvature
    decrement: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _JoinedPredictor(LinearPredictor):
    """It carries its Jacobian, which is cheaper to cast to float32 than to build again."""

    jacobian: Jacobian = field(kw_only=True)

    def compute_jacobian(self, params: Array | None, row_mask: Array | None = None) -> Jacobian:
        return self.jacobian


def approach_optimum(problem: Problem, start: Array, options: SolverOptions) -> Array:
    """Return a point that is closer to the optimum than `start`, or else `start`."""
    float32_problem = _create_float32_problem(problem)
    if options.warm_start is not None:
        start, root = options.warm_start
        for _ in range(1 if float32_problem else 2):
            start -= apply_inverse(root, problem.compute_gradient(start))[0]
    if float32_problem is None:
        return start

    def bind_float32(evaluate: Callable[..., tuple[Array, Array]]) -> _Evaluator:
        return lambda *arrays: cast_to_float64(
            run_in_float32(evaluate, float32_problem, *map(Float32Tree.from_float64, arrays))
        )

    size, infinity = len(start), xp.full((), xp.inf, float)
    iterate = _Iterate(start, xp.zeros(size), xp.full((size, size), xp.nan, float), infinity)
    iterate = _run_steps(bind_float32(_evaluate_curvature), iterate, lambda length, _: length < 1)
    # With a margin, so that the solver's first step is its final one.
    evaluate: _Evaluator = partial(_evaluate_gradient, problem)
    max_distance = options.max_final_step / 3
    if options.final_step_tolerance is not None:
        evaluate, max_distance = bind_float32(_evaluate_gradient), options.final_step_tolerance / 2
    iterate = _run_steps(evaluate, iterate, lambda length, rate: length * rate < max_distance)
    return iterate.params + iterate.step


def _create_float32_problem(problem: Any) -> Float32Tree | None:
    """Return None unless `problem` is a logistic or Poisson regression of many columns."""
    if type(problem) is not RegressionProblem or xp.targets_numpy() or is_on_accelerator():
        return None
    design = problem.predictor
    if not isinstance(design, LinearPredictor) or design.layout == "tiled":
        return None
    # Steps without a line search need a convex objective that is finite everywhere.
    family, link = problem.family, problem.link
    is_safe = family.is_canonical(link) and tuple(link.limits) == tuple(family.support)
    if not is_safe or problem.auxiliary_count or design.column_count <= linalg.FEW_COLUMNS:
        return None
    joined = _JoinedPredictor(**vars(design), jacobian=design.compute_jacobian(None))
    return Float32Tree.from_float64(problem.with_predictor(joined))


def _evaluate_curvature(problem: Problem, params: Array, _: Array) -> tuple[Array, Array]:
    _, gradient, matrix = problem.compute_derivatives(params, True, False, True)
    curvature = DenseCurvature(matrix)
    inverse, deviations = curvature.compute_covariance(xp.zeros(len(params), bool))
    is_accurate = xp.sum((deviations * curvature.column_norms) ** 2) < _MAX_INFLATION
    return xp.where(is_accurate, gradient, xp.nan), inverse.root


def _evaluate_gradient(problem: Problem, params: Array, root: Array) -> tuple[Array, Array]:
    return problem.compute_gradient(params), root


def _run_steps(
    evaluate: _Evaluator, initial: _Iterate, is_final: Callable[[Array, Array], Array]
) -> _Iterate:
    """Step while the decrement halves, until `is_final(length, ratio to the previous length)`."""

    def run_step(carry: tuple) -> tuple:
        old, is_running, count, _ = carry
        params = old.params + old.step
        gradient, root = evaluate(params, old.root)
        ascent, decrement = apply_inverse(root, gradient)
        is_better = is_running & (decrement < old.decrement / 2)
        old = old._replace(step=xp.where(is_running, 0, old.step))
        new = xp.select_tree(is_better, _Iterate(params, -ascent, root, decrement), old)
        is_running = is_better & ~is_final(xp.sqrt(decrement), xp.sqrt(decrement / old.decrement))
        return new, is_running, count + 1, is_any_lane_set(is_running) & (count < _MAX_STEPS)

    carry = (initial, xp.ones((), bool), 1, True)
    return xp.while_loop(lambda carry: carry[-1], run_step, carry)[0]
