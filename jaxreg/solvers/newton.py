"""Newton and Gauss–Newton iterations.

A step evaluates the derivatives once, at the trial point, and `update_state` does the rest.
Derivatives add up over rows, so a backend can evaluate a large data set block by block.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.linalg.curvature import Step
from jaxreg.linalg.reductions import apply_optimization_barrier
from jaxreg.solvers import interfaces
from jaxreg.solvers.damping import INITIAL_DAMPING, is_sufficient_gain
from jaxreg.solvers.interfaces import Objective, QuadraticModel, Solver, SolverOptions, Status
from jaxreg.solvers.step_rules import LevenbergMarquardt, Linearization, LineSearch, NewtonState

CONDITION_LIMIT = 1e7  # normal equations keep nine digits up to this sum of inflation factors
DIVERGENT_ERROR = 1e3  # a ratio of standard error to estimate that suggests divergence
_DIVERGENT_GAIN = 1e-3  # the least gain that counts as progress then, in units of the dispersion
_MAX_STALLED_ITERATIONS = 30


@dataclass(frozen=True)
class NewtonSolver(Solver[NewtonState]):
    """Second-order steps. The defaults give Newton's method with a backtracking line search."""

    observed: bool = True  # use the Hessian; else the expected information, as in Gauss–Newton
    step_rule: LineSearch | LevenbergMarquardt = field(default_factory=LineSearch)
    use_qr: bool = False
    linear: tuple[int, ...] = ()  # parameters solved for at every trial (variable projection)
    quadratic: bool = False  # the objective is quadratic, so a short step needs no verification

    is_second_order: ClassVar[bool] = True
    accepts_every_step: ClassVar[bool] = False  # if finite: for equations that have no objective

    @property
    def is_damped(self) -> bool:
        return self.step_rule.is_damped

    @property
    def is_plain_newton(self) -> bool:
        return self == NewtonSolver(quadratic=self.quadratic)

    def init_state(self, problem: Objective, start: Array, options: SolverOptions) -> NewtonState:
        return self.create_state(problem.compute_convergence_scale(), start, options)

    def run_step(
        self, problem: Objective, state: NewtonState, options: SolverOptions
    ) -> NewtonState:
        if self.linear:
            trial = problem.project_params(state.trial, self.linear, self.use_qr)
            state = state._replace(trial=options.clip(trial))
        trial_model = self.compute_derivatives(problem, state.trial, state.convex)
        if options.warm_start is not None:
            trial_model = trial_model._replace(objective=xp.zeros(()))
        return self.update_state(state, trial_model, options)

    def compute_derivatives(
        self, problem: Objective, params: Array, convex: Scalar
    ) -> QuadraticModel:
        return problem.compute_derivatives(params, self.observed, self.use_qr, convex)

    def create_state(
        self, convergence_scale: interfaces.ConvergenceScale, start: Array, options: SolverOptions
    ) -> NewtonState:
        start, size = options.clip(start), len(start)
        zero, infinity = xp.zeros(()), xp.full((), xp.inf, float)
        return NewtonState(
            params=start,
            model=QuadraticModel(infinity, xp.zeros(size), xp.zeros((size, size))),
            trial=start,
            convergence_scale=convergence_scale,
            scale=xp.zeros(size),
            damping=zero + INITIAL_DAMPING,
            backtracking_factor=zero + 1,
            predicted=zero,
            noise=zero,
            decrement=infinity,
            progress_baseline=xp.stack([infinity, infinity]),
            stall_count=xp.zeros((), int),
            convex=xp.zeros((), bool),
            iteration=xp.zeros((), int),
            status=convergence_scale.get_initial_status(size),
        )

    def update_state(
        self, state: NewtonState, trial_model: QuadraticModel, options: SolverOptions
    ) -> NewtonState:
        """Accept or reject the trial point, given its derivatives, and choose the next trial."""
        objective, gradient, matrix = trial_model
        gain = state.objective - objective
        accepted = xp.isfinite(objective + gradient.sum() + matrix.sum())
        if not self.accepts_every_step and options.warm_start is None:
            accepted &= is_sufficient_gain(gain, state.predicted, state.noise)
        nonlinear_mask = np.array([index not in self.linear for index in range(len(gradient))])
        if self.linear and self.is_damped:
            is_diverging = self._is_amplitude_diverging(state, gain, ~nonlinear_mask)
            accepted &= ~is_diverging
            stall_count = xp.where(is_diverging, _MAX_STALLED_ITERATIONS, state.stall_count)
            state = state._replace(stall_count=stall_count)
        accepted = apply_optimization_barrier(accepted)
        candidates = (state.trial, trial_model), (state.params, state.model)
        params, model = xp.select_tree(accepted, *candidates)
        column_norms = linalg.create_curvature(model.curvature, self.use_qr).column_norms
        state = state._replace(
            params=params,
            model=model,
            scale=xp.where(accepted, xp.maximum(column_norms, 0.7 * state.scale), state.scale),
            backtracking_factor=xp.where(accepted, 1, 2 * state.backtracking_factor),
            damping=self.step_rule.adapt_damping(state, gain, accepted),
            iteration=state.iteration + 1,
        )
        state = apply_optimization_barrier(state)
        curvature = linalg.create_curvature(state.model.curvature, self.use_qr)
        system = Linearization(curvature, column_norms, nonlinear_mask)
        state, full_step = apply_optimization_barrier(self._propose_trial(state, system, options))
        return self._classify_convergence(state, full_step, column_norms, accepted, options)

    def _is_amplitude_diverging(self, state: NewtonState, gain: Array, is_linear: Array) -> Array:
        """Return True if the trial inflates a linear parameter for a negligible gain.

        Following such a parameter further would end in fitting rounding error.
        """
        dispersion = state.convergence_scale.estimate_dispersion(state.objective, state.params)
        growth = xp.abs(state.trial) - 1.5 * xp.abs(state.params)
        effects = growth * linalg.create_curvature(state.model.curvature, self.use_qr).column_norms
        is_inflated = xp.any((effects > xp.sqrt(dispersion)) & is_linear)
        return is_inflated & (xp.abs(gain) < xp.minimum(1e-4 * dispersion, 1e-2 * state.decrement))

    def _propose_trial(
        self, state: NewtonState, system: Linearization, options: SolverOptions
    ) -> tuple[NewtonState, Step[Array]]:
        """Return the state with its next trial point, and the full Newton step."""
        step, full_step, damping = self.step_rule.propose_step(state, system, options)
        params, (trial, step) = state.params, options.take_step(state.params, step)
        if options.log_scale_mask is not None:
            log_scale_mask = options.log_scale_mask & system.nonlinear_mask & (params != 0)
            trial = xp.where(log_scale_mask, params * xp.exp(xp.clip(step / params, -3, 3)), trial)
        if options.lower is not None:
            trial = options.clip(trial)
            on_bound = (trial == options.lower) | (trial == options.upper)
            step = xp.where(on_bound, trial - params, step)
        slope = xp.sum(state.model.gradient * step)
        predicted = -slope - system.curvature.compute_quadratic_form(step) / 2
        return state._replace(trial=trial, predicted=predicted, damping=damping), full_step

    def _classify_convergence(
        self, state: NewtonState, step: Step, norms: Array, accepted: Array, options: SolverOptions
    ) -> NewtonState:
        """Set the status, given the full Newton `step` and the Jacobian's column `norms`."""
        objective, params, scale = state.objective, state.params, state.convergence_scale
        direction, decrement, deviations = step
        dispersion = scale.estimate_dispersion(objective, params)
        sensitivity = xp.sum((params * norms) ** 2)
        noise, decrement_noise = scale.estimate_roundoff(objective, sensitivity)
        rate = xp.sqrt(decrement / state.decrement)
        is_close = options.is_final_step(decrement, rate, dispersion)
        if self.quadratic and not self.use_qr:
            is_exact = decrement < 1.99 * objective  # little cancels in the new objective
            is_close |= is_exact
            minimum = objective - xp.where(is_exact, decrement / 2, 0)
            state = state._replace(model=state.model._replace(objective=minimum))
            decrement = xp.where(is_exact, 0, decrement)
        is_noise = (decrement <= noise) & (rate >= 1) & ~state.convex
        converged = accepted & (is_close | (decrement <= decrement_noise) | is_noise)

        min_gain, may_recover = 1e-6 * dispersion, self.use_qr
        baseline_objective, baseline_decrement = state.progress_baseline
        if self.use_qr and self.is_damped:
            # A parameter that tends to infinity gains ever less, for hundreds of steps.
            diverges = xp.any(deviations * xp.sqrt(dispersion) > DIVERGENT_ERROR * xp.abs(params))
            min_gain = xp.where(diverges, _DIVERGENT_GAIN * dispersion, min_gain)
            may_recover = ~diverges | (objective < baseline_objective - 1e-7 * dispersion)
        progressed = objective < baseline_objective - noise - min_gain
        progressed |= decrement < 0.5 * baseline_decrement
        stall_count = xp.where(progressed, 0, state.stall_count + 1)
        stalled = stall_count >= xp.where(may_recover, _MAX_STALLED_ITERATIONS, 12)
        converged |= stalled & (decrement <= 1e-10 * dispersion + noise)

        inflation = xp.sum((norms * deviations) ** 2)
        is_singular = ~(inflation < (xp.inf if self.use_qr else CONDITION_LIMIT))
        # An unusable Hessian is first replaced by a convex substitute at the same point.
        retry = is_singular & ~state.convex if self.observed and not self.use_qr else False
        needs_fallback = is_singular & ~xp.asarray(retry) & (converged | (not self.is_damped))
        status = xp.where(stalled, Status.STALLED, options.get_limit_status(state.iteration))
        status = xp.where(converged & ~is_singular, Status.CONVERGED, status)
        status = xp.where(needs_fallback, Status.NEEDS_FALLBACK, status)
        status = xp.where(objective == xp.inf, Status.NON_FINITE, status)

        decisions = (status, is_close & ~is_singular, progressed)
        status, is_close, progressed = apply_optimization_barrier(decisions)
        estimate = xp.where(is_close, options.add_final_step(params, direction), params)
        baseline = xp.stack([objective, xp.fmin(decrement, baseline_decrement)])
        trial = xp.where(retry, params, state.trial)
        return state._replace(
            trial=xp.where(status == Status.RUNNING, trial, estimate),
            predicted=xp.where(retry, 0, state.predicted),
            noise=noise,
            decrement=xp.where(is_singular, xp.inf, decrement),
            progress_baseline=xp.where(progressed, baseline, state.progress_baseline),
            stall_count=stall_count,
            convex=xp.asarray(retry),
            status=status.astype(int),
        )
