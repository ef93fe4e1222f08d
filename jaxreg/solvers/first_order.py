"""Any optax optimizer as a solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.solvers.interfaces import ConvergenceScale, Objective, Solver, SolverOptions, Status

if TYPE_CHECKING:
    import optax


class OptaxState(NamedTuple):
    params: Array  # the best point so far
    objective: Array
    decrement: Array  # at `params`, with `diagonal` in place of the curvature
    iterate: Array  # the optimizer's current point, in units of `param_scales`
    param_scales: Array
    diagonal: Array  # of the curvature at the start
    convergence_scale: ConvergenceScale
    optimizer_state: PyTree
    stall_count: Array
    iteration: Array
    status: Array


@dataclass(frozen=True)
class FirstOrderSolver(Solver[OptaxState]):
    """Minimizes the objective per observation, using only gradients.

    The default is L-BFGS on parameters scaled to equal curvature. A user's `optimizer` sees the
    parameters unscaled, because its learning rate was chosen for them.
    """

    optimizer: "optax.GradientTransformation | None" = None

    def init_state(self, problem: Objective, start: Array, options: SolverOptions) -> OptaxState:
        xp.require_compilation("optax works only on JAX arrays")
        start, scale = options.clip(start), problem.compute_convergence_scale()
        diagonal, param_scales = problem.compute_curvature_diagonal(start), jnp.ones_like(start)
        if self.optimizer is None:
            param_scales = jnp.where(diagonal > 0, jnp.sqrt(scale.observation_count / diagonal), 1)
        iterate, infinity = start / param_scales, jnp.full((), jnp.inf, float)
        optimizer_state = self._create_optimizer().init(iterate)
        return OptaxState(
            params=start,
            objective=infinity,
            decrement=infinity,
            iterate=iterate,
            param_scales=param_scales,
            diagonal=diagonal,
            convergence_scale=scale,
            optimizer_state=_cast_like(optimizer_state, optimizer_state),
            stall_count=jnp.zeros((), int),
            iteration=jnp.zeros((), int),
            status=scale.get_initial_status(len(start)),
        )

    def run_step(self, problem: Objective, state: OptaxState, options: SolverOptions) -> OptaxState:
        import optax

        loss, scale = _create_loss(problem, state, options), state.convergence_scale
        iterate, param_scales, previous = state.iterate, state.param_scales, state.optimizer_state
        if self.optimizer is None:  # the line search of L-BFGS has already evaluated this point
            value, slope = optax.value_and_grad_from_state(loss)(iterate, state=previous)
        else:
            value, slope = jax.value_and_grad(loss)(iterate)
        updates, optimizer_state = self._create_optimizer().update(
            slope, previous, iterate, value=value, grad=slope, value_fn=loss
        )
        params, objective = options.clip(iterate * param_scales), value * scale.observation_count
        gradient = slope * scale.observation_count / param_scales
        decrement = jnp.sum(jnp.where(state.diagonal > 0, gradient**2 / state.diagonal, 0))
        sensitivity = jnp.sum(params**2 * state.diagonal)
        noise, decrement_noise = scale.estimate_roundoff(objective, sensitivity)
        allowed = options.tolerance**2 * scale.estimate_dispersion(objective, params)

        progressed = jnp.isfinite(objective) & (objective <= state.objective + noise)
        progressed &= (objective < state.objective - noise) | (decrement < state.decrement)
        converged = progressed & (decrement <= allowed + decrement_noise)
        stall_count = jnp.where(progressed, 0, state.stall_count + 1)
        stalled = stall_count >= (10 if self.optimizer is None else 500)
        current = (params, objective, decrement)
        params, objective, decrement = xp.select_tree(progressed, current, state[:3])
        status = jnp.where(stalled, Status.STALLED, options.get_limit_status(state.iteration))
        status = jnp.where(converged, Status.CONVERGED, status)
        return state._replace(
            params=params,
            objective=objective,
            decrement=decrement,
            iterate=options.clip((iterate + updates) * param_scales) / param_scales,
            optimizer_state=_cast_like(optimizer_state, previous),
            stall_count=stall_count,
            iteration=state.iteration + 1,
            status=jnp.where(objective == jnp.inf, Status.NON_FINITE, status).astype(int),
        )

    def _create_optimizer(self) -> "optax.GradientTransformationExtraArgs":
        import optax  # slow to import, and most fits never need it

        return optax.with_extra_args_support(self.optimizer or optax.lbfgs(memory_size=20))


def _cast_like(tree: PyTree, template: PyTree) -> PyTree:
    """A loop's state must keep its types, so no leaf may be weakly typed."""
    return jax.tree.map(lambda leaf, old: jnp.asarray(leaf, jnp.asarray(old).dtype), tree, template)


def _create_loss(problem: Objective, state: OptaxState, options: SolverOptions) -> Callable:
    """Return the loss of an iterate. It uses the problem's gradient, which is finite at x = 0 in
    functions such as (x/k)**h, where JAX's is NaN."""
    scales, count = state.param_scales, state.convergence_scale.observation_count

    @jax.custom_jvp
    def compute_loss(iterate: Array) -> Array:
        value = problem.compute_objective(options.clip(iterate * scales)) / count
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    @compute_loss.defjvp
    def differentiate_loss(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        params = options.clip(primals[0] * scales)
        gradient = problem.compute_gradient(params)
        gradient = jnp.where(options.find_active_bounds(params, gradient), 0, gradient)
        return compute_loss(*primals), jnp.sum(gradient * scales * tangents[0]) / count

    return compute_loss
